"""What a terminal has shown lately, from which a client goes on after a break, or begins. It does no I/O."""

import re

MOST_BYTES = 4 * 2**20
REPLAY_BYTES = 2**14
_LONGEST_ESCAPE = 64
_MODES = re.compile(rb"\x1b\[\?([0-9;]{1,48})([hl])")
_OTHER_SCREEN = {b"47", b"1047", b"1049"}  # on which full-screen programs draw
# A program sets these once, and relies on them from then on: cursor keys, the cursor, the mouse and pasting.
_LASTING = _OTHER_SCREEN | {b"1", b"25", b"1000", b"1002", b"1003", b"1006", b"2004"}
# A terminal would answer these again, as if the answers were typed, or would ring or fill its clipboard.
_ONLY_ONCE = re.compile(
    rb"\x1b\[[0-9;?>=]*(?:[cnt]|\$p)|\x1b\[(?:>0?q|\?u)|\x1b[\]P_][^\x07\x1b]*(?:\x07|\x1b\\)|\x07"
)


class Screen:
    """The latest output of a terminal. An offset counts all that the terminal has ever shown."""

    def __init__(self, offset: int = 0) -> None:
        self.end = offset
        self._kept = bytearray()
        self._modes: dict[bytes, bytes] = {}  # `h` or `l`, by number
        self._switched_at = offset  # to the other screen, or back

    @property
    def start(self) -> int:
        return self.end - len(self._kept)

    def add(self, output: bytes) -> None:
        old_size = len(self._kept)
        self._kept += output
        self.end += len(output)
        for found in _MODES.finditer(self._kept, max(0, old_size - _LONGEST_ESCAPE)):
            self._note_modes(found)
        del self._kept[:-MOST_BYTES]

    def _note_modes(self, found: re.Match[bytes]) -> None:
        numbers = _LASTING.intersection(map(bytes, found[1].split(b";")))
        self._modes.update(dict.fromkeys(numbers, bytes(found[2])))
        if numbers & _OTHER_SCREEN:
            self._switched_at = self.start + found.end()

    def since(self, offset: int) -> tuple[int, bytes]:
        """Give how many bytes after this offset are gone, and all those that are not."""
        return max(0, self.start - offset), bytes(self._kept[max(0, offset - self.start) :])

    def replay(self) -> bytes:
        """Give what brings a fresh terminal up to date: the modes in force, and the latest lines."""
        _, recent = self.since(max(self._switched_at, self.end - REPLAY_BYTES))
        if len(recent) == REPLAY_BYTES:  # it may begin in the middle of a character or an escape
            recent = re.split(rb"[\r\n]", recent, maxsplit=1)[-1]
        usual = {number: b"h" if number == b"25" else b"l" for number in self._modes}
        modes = [b"\x1b[?" + number + to for number, to in self._modes.items() if to != usual[number]]
        return b"".join(modes) + _ONLY_ONCE.sub(b"", recent)
