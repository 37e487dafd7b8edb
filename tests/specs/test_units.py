import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfleet.errors import InvalidInput
from rayfleet.specs.units import format_mib, format_seconds, parse_mib, parse_seconds


@pytest.mark.parametrize(
    "text", ["6GiB", "6 GB", "6g", "6144Mi", " 6.0 gib ", "6\N{NO-BREAK SPACE}GiB", "6291456k"]
)
def test_every_unit_is_binary(text):
    assert parse_mib(text) == 6144


@pytest.mark.parametrize("value", [6, "6144", "-1g", "1,5GiB", "6 gigs", "1e9g", "", True, "9999999999999t"])
def test_what_is_not_clearly_a_size_is_refused(value):
    with pytest.raises(InvalidInput):
        parse_mib(value)


@given(st.integers(0, 2**40))
def test_a_written_size_reads_back_exactly(mib):
    assert parse_mib(format_mib(mib)) == mib


@pytest.mark.parametrize(
    ("value", "seconds"), [("1m5s", 65), ("1.5 hours", 5400), (30, 30), ("250ms", 0.25), ("7D", 604800)]
)
def test_durations_read_as_people_write_them(value, seconds):
    assert parse_seconds(value) == seconds


@pytest.mark.parametrize("value", ["-1s", -1, "1m5", "soon", "1:30", float("nan"), float("inf"), True])
def test_what_is_not_clearly_a_duration_is_refused(value):
    with pytest.raises(InvalidInput):
        parse_seconds(value)


def test_a_duration_is_shown_in_its_two_largest_units():
    assert [format_seconds(s) for s in (0.5, 65, 3600, 90061)] == ["0.5s", "1m5s", "1h", "1d1h"]
