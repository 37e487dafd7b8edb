"""What the supervisor keeps of a terminal's output and input."""

import os
import random

from rayfleet_actors.agent.supervisor import keyboards, screens
from rayfleet_actors.agent.supervisor.keyboards import Keyboard
from rayfleet_actors.agent.supervisor.screens import Screen


def screen_of(*outputs):
    screen = Screen()
    for output in outputs:
        screen.add(output)
    return screen


def test_a_reader_gets_all_since_its_offset_or_is_told_how_much_is_gone(monkeypatch):
    monkeypatch.setattr(screens, "MOST_BYTES", 100)
    chance = random.Random(0)
    screen = Screen()
    everything = b""
    for _ in range(200):
        output = chance.randbytes(chance.randrange(150))
        screen.add(output)
        everything += output
        offset = chance.randrange(max(0, len(everything) - 200), len(everything) + 1)

        skipped, rest = screen.since(offset)

        assert everything[offset + skipped :] == rest
        assert len(rest) == min(100, len(everything) - offset)


def test_a_replay_begins_with_a_whole_line_and_asks_the_terminal_nothing():
    queries = b"\x1b[6n\x1b[c\x1b[>c\x1b]11;?\x07\x1b]52;c;aGk=\x1b\\\x1b[?2026$p\x07"
    screen = screen_of("é".encode() * screens.REPLAY_BYTES, b"\nsaid\x1b[1m", queries, b"$ ")

    assert screen.replay() == b"said\x1b[1m$ "


def test_a_replay_sets_the_modes_of_long_ago_even_one_that_came_in_pieces(monkeypatch):
    monkeypatch.setattr(screens, "MOST_BYTES", 100)
    screen = screen_of(b"$ top\n\x1b[?10", b"49h\x1b[?25l\x1b[?2004h\x1b[?2004l", b"x" * 1000)

    assert screen.replay() == b"\x1b[?1049h\x1b[?25l" + b"x" * 100


def test_a_replay_leaves_out_a_full_screen_program_that_has_ended():
    assert screen_of(b"\x1b[?1049h\x1b[5;5Hdrawn\x1b[?1049l", b"$ ").replay() == b"$ "


def test_keys_arrive_once_and_in_order_however_they_are_repeated_or_held_up(monkeypatch):
    monkeypatch.setattr(keyboards, "MOST_WAITING", 20)
    chance = random.Random(0)
    keys = chance.randbytes(3000)
    keyboard = Keyboard()
    reading, writing = os.pipe()
    known = 0
    while known < len(keys):
        late = chance.randrange(known + 1)
        keyboard.take("ann", late, keys[late : late + 5])  # a request that was given up long ago
        answer = keyboard.take("ann", known, keys[known : known + chance.randrange(30)])
        known = chance.choice([known, answer])  # the answer may be lost
        assert len(keyboard.waiting) <= 20
        if chance.random() < 0.5:
            keyboard.pass_on(writing)
    keyboard.pass_on(writing)
    os.close(writing)

    with open(reading, "rb") as arrived:
        assert arrived.read() == keys


def test_each_typist_counts_for_itself():
    keyboard = Keyboard()

    assert [keyboard.take(typist, 0, b"ls") for typist in ("ann", "bob", "ann")] == [2, 2, 2]
    assert keyboard.waiting == b"lsls"
