"""What counts as a line of a log, and what is masked in one."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayfleet.protocol.lines import last_lines, lines_of, whole_lines
from rayfleet_actors.head.artifacts import log_reading
from rayfleet_actors.protocol.masking import Masker, masked

LOGS = st.text("aé\r\n", max_size=24).map(str.encode)
seeded = settings(derandomize=True, max_examples=300)


def cut(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


class Kept:
    """A log whose first bytes rotation has dropped."""

    def __init__(self, data, dropped):
        self._whole = bytes(dropped) + data
        self._dropped = dropped

    def size(self, key):
        return len(self._whole)

    def read(self, key, offset, limit):
        start = max(offset, self._dropped)
        return start, self._whole[start : start + limit]


@pytest.mark.parametrize(
    ("log", "lines"),
    [
        (b"a\r\n\r\nb\r\r\nc", ["a", "", "b", "c"]),
        (b"start\n\r1%\r2%\n", ["start", "1%", "2%"]),
        (b"1%\r2%\r\ndone\r", ["1%", "2%", "done"]),
        (b"\r1%\r  \r\r2%", ["1%", "  ", "2%"]),
    ],
)
def test_a_redraw_is_a_line_and_crlf_is_one_end(log, lines):
    assert list(lines_of([log])) == lines


@seeded
@given(LOGS, st.integers(1, 9))
def test_lines_do_not_depend_on_where_chunks_end(log, size):
    assert list(lines_of(cut(log, size))) == list(lines_of([log]))


@seeded
@given(LOGS, st.integers(0, 24))
def test_pages_of_whole_lines_can_be_read_each_by_itself(log, written):
    page = whole_lines(log[:written])

    assert [*lines_of([page]), *lines_of([log[len(page) :]])] == list(lines_of([log]))


@seeded
@given(LOGS, st.integers(0, 6), st.integers(1, 9), st.sampled_from([0, 5]))
def test_a_tail_has_the_last_lines_however_it_is_searched(log, count, step, dropped):
    wanted = list(lines_of([log]))[-count:] if count else []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(log_reading, "_TAIL_STEP", step)
        start = log_reading.start_of_tail(Kept(log, dropped), None, count)

    assert list(lines_of([log[start - dropped :]])) == wanted
    assert list(lines_of([last_lines(log, count)])) == wanted


def test_a_quoted_log_is_short_and_cannot_command_a_terminal():
    log = (
        b"early\n" * 50 + b"1%\r2%\r\n\x1b[31mred\x1b[0m\x1b]0;title\x07\x1bc\xff\n" + b"x" * 9000 + b"!\n\n"
    )

    *_, bar, coloured, long = lines = log_reading.last_words(Kept(log, 0), None)

    assert (len(lines), bar, coloured) == (20, "2%", "red\\x1bc\ufffd")
    assert len(long) < 600 and long.endswith("x!")


KEY = "first-line\r\n  second  line \nab\n"


@pytest.mark.parametrize(
    ("printed", "shown"),
    [
        (KEY, "***\n"),
        ("first-line\r second line ab\n", "***\r *** ab\n"),  # unquoted, in a shell
        ("first-line second line ab\n", "***\n"),
        ("2: second  line\n", "2: ***\n"),
        ("a second and a line, ab\n", "a second and a line, ab\n"),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 100])
def test_each_line_of_a_secret_is_masked_however_it_is_written(printed, shown, size):
    masker = Masker([KEY])

    assert b"".join(map(masker.feed, cut(printed.encode(), size))) + masker.feed(b"", True) == shown.encode()


def test_a_long_word_of_a_secret_is_masked_by_itself():
    assert masked("user\nc0rrect-h0rse\n", ["user c0rrect-h0rse"]) == "user\n***\n"
