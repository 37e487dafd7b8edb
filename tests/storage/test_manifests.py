"""Manifests as they are stored and checked, and the views of a snapshot."""

import gzip
import json
import posixpath
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayfleet.errors import InvalidInput, LimitExceeded, NewerFormat
from rayfleet.storage import manifests
from rayfleet.storage.manifests import (
    PIECE_BYTES,
    Entry,
    Manifest,
    Piece,
    check_entries,
    digest_of,
    read_summary,
)
from rayfleet.storage.selection import only
from rayfleet.storage.snapshots import merged

PACK = "a" * 64
SAMPLE = Manifest(
    (
        Entry("d", "folder", 0o755),
        Entry("d/one", "file", 0o644, 5, pieces=(Piece("1" * 64, PACK, 0, 3),)),
        Entry("two", "file", pieces=(Piece("2" * 64, PACK, 3, 4),)),
        Entry("latest", "link", 0o777, target="d"),
    ),
    {PACK: 7},
)
SAMPLE_TREE = "61692e32ead56556ede47742623672009e05df5d43d690fbe8e8085dfad31101"
SAMPLE_ROWS = [
    {"format": 1, "tree": SAMPLE_TREE, "size": 7, "files": 3, "objects": 1},
    [PACK, 7],
    ["d", "folder", 493, 0, "", []],
    ["d/one", "file", 420, 5, "", [["1" * 64, 0, 0, 3]]],
    ["two", "file", 420, 0, "", [["2" * 64, 0, 3, 4]]],
    ["latest", "link", 511, 0, "d", []],
]


def stored(rows):
    return gzip.compress("".join(f"{json.dumps(row)}\n" for row in rows).encode())


def tree_of(*paths):
    """Make a manifest in which each file holds its own path. `a -> b` is a link, and `a/` a folder."""
    entries = {}
    objects = {}
    for text in paths:
        path, _, target = text.partition(" -> ")
        names = path.split("/")
        for folder in ("/".join(names[:count]) for count in range(1, len(names))):
            entries.setdefault(folder, Entry(folder, "folder"))
        if target:
            entries[path] = Entry(path, "link", target=target)
        elif names[-1]:
            name = digest_of(path.encode())
            objects[name] = len(path)
            entries[path] = Entry(path, "file", pieces=(Piece(name, name, 0, len(path)),))
    return Manifest(tuple(entries.values()), objects)


def origins(view, snapshot):
    """Give, for each file of a view, the path that it has in the snapshot."""
    paths = {entry.pieces: entry.path for entry in snapshot.entries}
    return {entry.path: paths[entry.pieces] for entry in view.entries if entry.kind == "file"}


def test_format_1_reads_and_writes_as_it_always_has():
    assert Manifest.load(stored(SAMPLE_ROWS)) == SAMPLE
    assert list(map(json.loads, gzip.decompress(SAMPLE.dump()).splitlines())) == SAMPLE_ROWS
    assert read_summary(SAMPLE.dump()) == SAMPLE.summary
    assert Manifest.load_own(SAMPLE.dump()) == SAMPLE
    assert Manifest.load_own(SAMPLE.dump()).summary == SAMPLE.summary


def test_a_file_of_very_many_pieces_is_stored_in_short_lines():
    pieces = tuple(Piece(f"{number:064x}", PACK, number, 1) for number in range(3001))
    manifest = Manifest((Entry("huge", "file", pieces=pieces), Entry("next", "file")), {PACK: 3001})
    last_differs = (*pieces[:-1], pieces[0])

    assert Manifest.load(manifest.dump()) == manifest
    assert (
        manifest.with_entries([Entry("huge", "file", pieces=last_differs), Entry("next", "file")]).tree
        != manifest.tree
    )


@pytest.mark.parametrize(
    ("entry", "objects"),
    [
        (Entry("a", "file", pieces=(Piece("1" * 64, PACK, 5, 3),)), {PACK: 7}),
        (Entry("a", "file", pieces=(Piece("1" * 64, PACK, -1, 3),)), {PACK: 7}),
        (Entry("a", "file", pieces=(Piece("1" * 64, PACK, 0, 0),)), {PACK: 7}),
        (Entry("a", "file", pieces=(Piece("1" * 64, PACK, 0, 1.5),)), {PACK: 7}),
        (Entry("a", "file", pieces=(Piece("1" * 64, PACK, 0, 7),)), {PACK: 7}),
        (Entry("a", "file", pieces=(Piece("1" * 64, PACK, 0, PIECE_BYTES + 1),)), {PACK: 2**40}),
        (Entry("a", "file", pieces=(Piece("1" * 63, PACK, 0, 3),)), {PACK: 7}),
        (Entry("a", "file", pieces=(Piece("1" * 64, "../store", 0, 3),)), {"../store": 7}),
        (Entry("a", "folder", pieces=(Piece("1" * 64, PACK, 0, 3),)), {PACK: 7}),
        (Entry("a", "file"), {PACK: 7}),
        (Entry("a", "device"), {}),
        (Entry("a", "file", mode=0o4755), {}),
        (Entry("a", "file", modified_ns=2**70), {}),
        (Entry("a", "file", target="b"), {}),
        (Entry("a" * 5000, "file"), {}),
        (Entry("\ud800", "file"), {}),
    ],
)
def test_a_manifest_with_an_impossible_entry_is_refused(entry, objects):
    with pytest.raises(InvalidInput, match="not valid"):
        read_summary(Manifest((entry,), objects).dump())


@pytest.mark.parametrize("claim", [{"tree": "0" * 64}, {"size": 1}, {"files": 2}, {"objects": 2}])
def test_a_header_that_lies_is_refused(claim):
    with pytest.raises(InvalidInput):
        read_summary(stored([SAMPLE_ROWS[0] | claim, *SAMPLE_ROWS[1:]]))


def test_a_newer_format_is_named():
    with pytest.raises(NewerFormat):
        read_summary(stored([{"format": 2}]))


@pytest.mark.parametrize(
    "data", [b"", b"junk", SAMPLE.dump()[:-5], gzip.compress(b"[" * 100_000), stored([None])], ids=len
)
def test_what_is_no_manifest_is_refused(data):
    with pytest.raises(InvalidInput):
        read_summary(data)


@settings(max_examples=60)
@given(
    st.integers(0, len(SAMPLE_ROWS) - 1),
    st.integers(0, 5),
    st.sampled_from([None, True, -1, 2.5, "x", [], [[]], [[None] * 4], {}, {"pieces": 1}]),
    st.booleans(),
)
def test_any_value_in_any_place_is_refused_in_words_or_changes_nothing(line, column, value, whole_line):
    rows = json.loads(json.dumps(SAMPLE_ROWS))
    row = rows[line]
    keys = list(row) if isinstance(row, dict) else range(len(row))
    row[keys[column % len(keys)]] = value
    if whole_line:
        rows[line] = value

    try:
        manifest = Manifest.load(stored(rows))
    except (InvalidInput, LimitExceeded):
        return
    assert manifest == SAMPLE


def test_a_manifest_that_unpacks_to_a_great_deal_is_refused_in_little_memory(monkeypatch):
    one_line = gzip.compress(b" " * 2**20) * 1000
    tracemalloc.start()
    try:
        with pytest.raises(LimitExceeded):
            read_summary(one_line)
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()

    monkeypatch.setattr(manifests, "_MOST_TEXT_BYTES", 300)
    with pytest.raises(LimitExceeded):
        read_summary(SAMPLE.dump())


def test_on_a_clash_the_output_folder_keeps_the_name_and_nothing_is_lost():
    snapshot = tree_of(
        *("work/a", "work/a.work", "work/both/x", "work/both/y", "work/file", "work/folder/inner"),
        *("outputs/a", "outputs/both/x", "outputs/file/inner", "outputs/folder"),
    )

    assert origins(merged(snapshot), snapshot) == {
        "a": "outputs/a",
        "a.work": "work/a.work",
        "a.work-2": "work/a",
        "both/x": "outputs/both/x",
        "both/x.work": "work/both/x",
        "both/y": "work/both/y",
        "file/inner": "outputs/file/inner",
        "file.work": "work/file",
        "folder": "outputs/folder",
        "folder.work/inner": "work/folder/inner",
    }


def test_a_longest_name_that_clashes_still_fits():
    snapshot = tree_of(f"work/{'n' * 255}", f"outputs/{'n' * 255}")

    assert list(origins(merged(snapshot), snapshot)) == ["n" * 255, "n" * 250 + ".work"]


_PATHS = st.lists(st.sampled_from(["a", "b", "a.work", "a.work-2"]), min_size=1, max_size=3).map("/".join)


@settings(max_examples=60)
@given(st.sets(_PATHS, max_size=6), st.sets(_PATHS, max_size=6))
def test_a_merged_snapshot_is_a_valid_tree_with_every_file(outputs, work):
    paths = [*(f"work/{path}" for path in sorted(work)), *(f"outputs/{path}" for path in sorted(outputs))]
    files = [path for path in paths if not any(other.startswith(f"{path}/") for other in paths)]
    snapshot = tree_of(*files)

    view = merged(snapshot)

    check_entries(view.entries)
    found = origins(view, snapshot)
    assert sorted(found.values()) == sorted(files)
    assert all(
        origin == posixpath.join("outputs", path) for path, origin in found.items() if "outputs" in origin
    )


@pytest.mark.parametrize(
    ("link", "becomes"),
    [
        ("outputs/d/l -> /rayfleet/snapshot/outputs/model", "../model"),
        ("outputs/l -> /rayfleet/snapshot/work/model", "model.work"),
        ("outputs/d/l -> /rayfleet/snapshot/work", ".."),
        ("outputs/l -> ../work/out/a", "out/a"),
        ("work/l -> model", "model.work"),
        ("work/l -> ./out/", "./out/"),
        ("work/l -> corpus/absent", "corpus/absent"),
        ("work/l -> /rayfleet/snapshots/a", "/rayfleet/snapshots/a"),
        ("work/l -> /elsewhere/work/model", "/elsewhere/work/model"),
        ("work/l -> ../../a", "../../a"),
    ],
)
def test_a_link_into_the_snapshot_leads_to_the_same_entry_once_merged(link, becomes):
    view = merged(tree_of("outputs/model", "work/model", "work/out/a", link))

    assert [entry.target for entry in view.entries if entry.kind == "link"] == [becomes]


RESULTS = [
    "a.json",
    "#1",
    "x\ny/b.json",
    "out/c.json",
    "out/checkpoint-1/deep/model",
    "other/out/checkpoint-2",
]


@pytest.mark.parametrize(
    ("globs", "chosen"),
    [
        ([], RESULTS),
        (["*.json"], ["a.json", "x\ny/b.json", "out/c.json"]),
        (["./*.json"], ["a.json"]),
        (["out/checkpoint-*"], ["out/checkpoint-1/deep/model"]),
        (["out/*"], ["out/c.json", "out/checkpoint-1/deep/model"]),
        (["model", "#1"], ["#1", "out/checkpoint-1/deep/model"]),
        (["./out/", "!deep"], ["out/c.json"]),
        (["!checkpoint-*", "!*.json"], ["#1"]),
        (["absent"], []),
    ],
)
def test_patterns_choose_as_people_expect(globs, chosen):
    selection = only(tree_of(*RESULTS), globs)

    check_entries(selection.entries)
    assert [entry.path for entry in selection.entries if entry.kind == "file"] == chosen
    assert len(selection.objects) == len(chosen)
