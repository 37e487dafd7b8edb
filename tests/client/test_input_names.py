"""How `inputs` may be written, and what this machine remembers of them."""

import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from rayfleet.client import upload_records
from rayfleet.client.inputs import local_path, named_inputs
from rayfleet.errors import InvalidInput
from rayfleet.specs.units import format_bytes
from rayfleet.storage.manifests import Manifest
from rayfleet.storage.remembered import Remembered

JOBS = Path("/nowhere/jobs")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("corpus=../text", {"corpus": "/nowhere/jobs/../text"}),
        ("../corpus/", {"corpus": "/nowhere/jobs/../corpus"}),
        (".", {"jobs": "/nowhere/jobs"}),
        ("~/sets/a.csv", {"a.csv": "/nowhere/home/sets/a.csv"}),
        (["a=~/x", "b=s3://b/k=1"], {"a": "/nowhere/home/x", "b": "s3://b/k=1"}),
        ("s3://bucket/raw/", {"raw": "s3://bucket/raw/"}),
        ("gs://bucket", {"bucket": "gs://bucket"}),
        ("https://host/a%20b.csv?key=1/2", {"a b.csv": "https://host/a%20b.csv?key=1/2"}),
        ("action:prep", {"prep": "action:prep"}),
        ("./action:prep", {"action:prep": "/nowhere/jobs/action:prep"}),
        ({"x": "./s3://bucket"}, {"x": "/nowhere/jobs/s3:/bucket"}),
        ({Path("x"): Path("action:prep")}, {"x": "/nowhere/jobs/action:prep"}),
        ({"year": 2024}, {"year": "/nowhere/jobs/2024"}),
        ([{"a": "x"}, "y"], {"a": "/nowhere/jobs/x", "y": "/nowhere/jobs/y"}),
        ({"tokens": SimpleNamespace(id="a1", name="prep")}, {"tokens": "action:a1"}),
        (SimpleNamespace(id="a1", name="prep"), {"prep": "action:a1"}),
    ],
)
def test_inputs_are_read_as_people_write_them(written, meant, monkeypatch):
    monkeypatch.setenv("HOME", "/nowhere/home")

    assert named_inputs(written, JOBS) == meant
    assert named_inputs(meant, Path()) == meant


def test_a_path_that_exists_may_have_an_equals_sign(tmp_path):
    (tmp_path / "year=2024").mkdir()
    assert named_inputs("year=2024", tmp_path) == {"year=2024": f"{tmp_path}/year=2024"}


@pytest.mark.parametrize(
    ("written", "words"), [(["a/data", "b/data"], "two are named"), ("/", "NAME=SOURCE")]
)
def test_an_input_without_a_name_of_its_own_is_refused(written, words):
    with pytest.raises(InvalidInput, match=words):
        named_inputs(written, JOBS)


def test_what_is_on_the_cluster_is_no_local_path():
    for source in ("action:a", f"tree:{'0' * 64}", f"snapshot:{'0' * 64}", "ftp://host/a", "", None, True):
        assert local_path(source) is None


def test_only_the_latest_uploads_are_remembered(monkeypatch):
    monkeypatch.setattr(upload_records, "MOST_RECORDS", 2)
    sources = [JOBS / name for name in "abc"]
    for age, source in enumerate(sources):
        upload_records.remember(source, Remembered(Manifest((), {})), None)
        os.utime(upload_records._file_of(source), (100 - age, 100 - age))

    def remembered():
        upload_records.forget_oldest()
        return [upload_records.recall(source) is not None for source in sources]

    assert remembered() == [True, True, False]
    monkeypatch.setattr(upload_records, "MOST_BYTES", 1)
    assert remembered() == [True, False, False]


def test_sizes_are_written_in_their_largest_unit():
    sizes = [0, 1023, 1536, 2**20 - 1, 3 * 2**30, 2**51]
    assert list(map(format_bytes, sizes)) == ["0B", "1023B", "1.5KiB", "1MiB", "3GiB", "2048TiB"]
