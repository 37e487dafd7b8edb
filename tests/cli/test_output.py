import click
from hypothesis import given, settings
from hypothesis import strategies as st

from rayfleet.cli import progress
from rayfleet.cli.bars import bar
from rayfleet.cli.following import _for_a_terminal
from rayfleet.cli.output import dollars, size, table
from rigs.views import card
from rigs.waiting import until


def test_a_bar_shows_use_within_each_slice_then_strangers_then_room(capsys):
    drawn = bar(card(0, 32, ("a", 8, 6), ("b", 4, None), foreign_mib=2048))

    assert click.unstyle(drawn) == "█" * 6 + "▒" * 2 + "▒" * 4 + "▓" * 2 + "·" * 18


@settings(max_examples=30)
@given(st.lists(st.tuples(st.just("a"), st.integers(1, 9), st.none() | st.floats(0, 20)), max_size=40))
def test_a_bar_has_one_width_whatever_the_card_holds(slices):
    assert len(click.unstyle(bar(card(0, 80, *slices)))) == 32


def test_a_table_aligns_wide_letters_and_shows_control_characters_as_text():
    drawn = table(("NAME", "NOTE"), [("模型", "[bold]a\x1b[2J\nb"), ("abcde", None)])

    assert click.unstyle(drawn).split("\n") == ["NAME   NOTE", "模型   [bold]a\\x1b[2J\\nb", "abcde  -"]


def test_an_unknown_figure_is_not_shown_as_zero():
    assert [size(None), size(0), size(300), size(6656)] == ["-", "0GiB", "300MiB", "6.5GiB"]
    assert [dollars(None), dollars(0), dollars(0.0123), dollars(1234.5)] == [
        *("unknown", "$0.00", "$0.0123", "$1,234.50")
    ]


def test_a_log_may_colour_a_terminal_but_not_set_its_clipboard():
    chunks = [b"\x1b[31mred\r\x1b", b"]52;c;eA==\x07"]

    assert b"".join(_for_a_terminal(chunks)) == b"\x1b[31mred\r^[]52;c;eA==\x07"


def test_a_long_wait_is_reported_on_stderr_without_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    with progress.Progress("waiting for a node"):
        said = until(lambda: capsys.readouterr().err)

    assert said.endswith("] waiting for a node\n")
