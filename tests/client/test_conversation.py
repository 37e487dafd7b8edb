"""The keys that leave a terminal, and what is undone on leaving."""

import pytest

from rayfleet.client.conversation import LeavingKeys, Traces


@pytest.mark.parametrize(
    ("typed", "passed_on", "leaves"),
    [
        ([b"d]\x10\x11"], b"d]\x10\x11", False),
        ([b"ls\x1ddrest"], b"ls", True),
        ([b"\x1d", b"\x04"], b"", True),
        ([b"\x1d", b"\x1dd"], b"\x1dd", False),
        ([b"\x1d", b"x"], b"\x1dx", False),
    ],
)
def test_only_ctrl_bracket_then_d_leaves(typed, passed_on, leaves):
    leaving = LeavingKeys()

    assert b"".join(map(leaving.without, typed)) == passed_on
    assert leaving.were_typed == leaves


def undoing(*outputs):
    traces = Traces()
    for output in outputs:
        traces.note(output)
    return traces.undoing()


def test_the_other_screen_is_left_only_if_it_is_shown_and_plain_text_needs_no_undoing():
    assert undoing(b"plain\r\n") == b""
    assert undoing(b"\x1b[?10", b"49h", b"x" * 100).startswith(b"\x1b[?1049l")
    assert b"1049" not in undoing(b"\x1b[?1049h", b"\x1b[?1049l")
    assert b"\x1b[?25h" in undoing(b"\x1b[?25l")


def test_what_is_said_next_begins_on_a_line_of_its_own():
    assert undoing(b"done\r\n$ ") == b"\r\n"
    assert not undoing(b"done\r\n\x1b[0m").endswith(b"\n")
    assert undoing() == b""
