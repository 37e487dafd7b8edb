"""Numbers and dates in a table that could be read in two ways."""

import pytest

from rayfleet.errors import InvalidInput
from rayfleet.formats.tables import read_actions, read_nodes

HEADER = "name;cpus;gpu_memory (MiB);submit_at;duration"


@pytest.fixture
def read(tmp_path):
    def read(*rows, delimiter=";", header=HEADER):
        (tmp_path / "table.csv").write_text("\n".join([header, *rows]).replace(";", delimiter))
        return read_actions(tmp_path / "table.csv", timed=True).rows

    return read


@pytest.mark.parametrize(
    ("rows", "delimiter", "words"),
    [
        (["a;0,5;10.240;0;1"], ";", "line 2: gpu_memory: '10.240' can be read in two ways"),
        (["a;1;10.240;0;1"], ",", "write 10240 or 10.24"),
        (["a;1;512;0;3.600"], ";", "write 3600 or 3.6"),
        (["a;1;512;0;3.125", "b;0,5;512;0;1"], "\t", "write 3125 or 3.1250"),
        (["a;0.5;512;0;3,600"], ";", "duration: '3,600'"),
        (["a;1;512;46082,5;1", "b;1;512;46083;1"], ";", "46082.5 is ambiguous.*date serial"),
        (["a;1;512;20260301;1"], ";", "20260301 is ambiguous"),
        (["a;1;512;01/03/2026 14:30;1"], ";", "ISO form, such as 2026-03-01 14:30:00"),
        (["a;1;512;1.3.2026;1"], ";", "ISO form"),
        (["a;1;512;2026-03-01;1", "b;1;512;Mar 2, 2026;1"], ";", "line 3.*ISO form"),
    ],
)
def test_what_could_be_read_in_two_ways_is_refused_with_the_form_to_write(read, rows, delimiter, words):
    with pytest.raises(InvalidInput, match=words):
        read(*rows, delimiter=delimiter)


@pytest.mark.parametrize(
    ("cpus", "duration", "delimiter", "seconds"),
    [
        ("1", "3.125", ",", 3.125),
        ("0.5", "3.125", ";", 3.125),
        ("0,5", "3,125", "\t", 3.125),
        ("0.5", "3,125", "\t", 3125),
        ("1", "0.125", ";", 0.125),
        ("1", "1.200,5", ";", 1200.5),
        ("1", "1.200.000", ";", 1_200_000),
    ],
)
def test_the_tables_other_numbers_settle_which_mark_is_decimal(read, cpus, duration, delimiter, seconds):
    [row] = read(f"a;{cpus};512;0;{duration}", delimiter=delimiter)

    assert row.duration == seconds


def test_seconds_are_not_taken_for_dates_when_the_column_says_so_or_starts_early(read):
    assert read("a;1;512;46082;1", header=HEADER.replace("_at", "_at (s)"))[0].submit_at == 46082
    assert read("a;1;512;0;1", "b;1;512;46082;1")[1].submit_at == 46082


def test_each_card_of_a_node_is_judged_too(tmp_path):
    (tmp_path / "nodes.csv").write_text("name;cpus;memory;gpu_memory\nn;8;1GiB;8GiB|16.384MiB")

    with pytest.raises(InvalidInput, match="write 16384 or"):
        read_nodes(tmp_path / "nodes.csv")
