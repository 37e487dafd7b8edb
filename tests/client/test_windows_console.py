"""The Windows side of the local terminal, against a stand-in for kernel32."""

from rigs.other_systems import run_as

PROGRAM = r"""
import ctypes, struct, types

INPUT, OUTPUT = 7, 11
modes = {INPUT: 0x01F7, OUTPUT: 0x0003}  # as a new console has them
events = []

def key(unit, is_down=True, repeats=1):
    return struct.pack("<HxxiHHHHI", 1, is_down, repeats, 0, 0, unit, 0)

def get_mode(handle, mode):
    ctypes.memmove(mode, struct.pack("<I", modes[handle.value]), 4)
    return 1

def set_mode(handle, mode):
    modes[handle.value] = mode
    return 1

def read_input(handle, records, most, count):
    assert events, "this call would block"
    ctypes.memmove(records, b"".join(events), 20 * len(events))
    ctypes.memmove(count, struct.pack("<I", len(events)), 4)
    events.clear()
    return 1

ctypes.WinDLL = lambda name: types.SimpleNamespace(
    GetStdHandle=lambda which: {-10: INPUT, -11: OUTPUT}[which],
    GetConsoleMode=get_mode,
    SetConsoleMode=set_mode,
    WaitForSingleObject=lambda handle, milliseconds: 0 if events else 0x102,
    ReadConsoleInputW=read_input,
)
from rayfleet.client import local_terminal

before = dict(modes)
assert local_terminal.is_there()
try:
    with local_terminal.raw():
        assert modes == {INPUT: 0x03F0, OUTPUT: 0x000F}, modes
        assert local_terminal.read(0) == b""
        focus = struct.pack("<Hxxi12x", 0x10, True)
        shift = key(0)
        events += [focus, shift, key(3), key(3, is_down=False), key(ord("é"), repeats=2), key(0xD83D)]
        assert local_terminal.read(0) == "\x03éé".encode()
        events += [key(0xDE00)]
        assert local_terminal.read(0) == "😀".encode()
        raise KeyboardInterrupt
except KeyboardInterrupt:
    assert modes == before
    print("restored")
"""


def test_a_console_is_made_raw_gives_its_keys_as_utf8_and_is_restored(tmp_path):
    program = tmp_path / "program.py"
    program.write_text(PROGRAM)

    done = run_as("win32", program)

    assert (done.stdout, done.stderr) == ("restored\n", "")
