import os
import random
import re
import subprocess
import sys
import unicodedata

import pytest

from rayfleet.storage import names
from rayfleet.storage.manifests import Entry, Manifest, Piece, check_entries
from rayfleet.storage.names import Disk, fit

WINDOWS = Disk(folds=True, forbidden=names._NOT_ON_WINDOWS, has_links=False)
MAC = Disk(folds=True, forbidden=names._NOT_UNICODE)
PIECES = (Piece("0" * 64, "0" * 64, 0, 1),)


def tree(*paths):
    """Make a manifest of `folder/`, `link->target` and `file`."""
    entries = []
    for path in paths:
        if path.endswith("/"):
            entries.append(Entry(path[:-1], "folder"))
        elif "->" in path:
            entries.append(Entry(path.split("->")[0], "link", target=path.split("->")[1]))
        else:
            entries.append(Entry(path, "file", pieces=PIECES))
    return Manifest(tuple(entries), {"0" * 64: 1})


def paths_of(manifest, folder, disk):
    fitted = fit(manifest, manifest, folder, disk)
    return [re.sub("~[0-9a-f]{8}", "~", entry.path) for entry in fitted.manifest.entries]


def test_this_machines_disk_holds_every_name_and_the_trial_leaves_nothing(tmp_path):
    assert Disk.of(tmp_path / "not/yet/there") == Disk()
    assert list(tmp_path.iterdir()) == []


def test_a_locale_without_accents_does_not_change_what_a_disk_holds(tmp_path):
    program = "import pathlib, rayfleet.storage.names as names; print(names.Disk.of(pathlib.Path()).folds)"
    in_ascii = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}

    folds = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, env=in_ascii, text=True)

    assert folds.strip() == str(Disk.of(tmp_path).folds)


@pytest.mark.parametrize(
    ("name", "on_windows"),
    [
        ("2026-01-01T12:30:00.log", "2026-01-01T12_30_00~.log"),
        ("..\\..\\outside.txt", ".._.._outside~.txt"),
        ("C:evil", "C_evil~"),
        ("aux.tar.gz", "_.tar~.gz"),
        ("NUL", "_~"),
        ("ends.", "ends_~"),
        ("ends ", "ends_~"),
        ("line\nbreak", "line_break~"),
        ("latin-\udce9", "latin-_~"),
        ("CHECKP~1.PT", "CHECKP_~1~.PT"),
        ("auxiliary.txt", "auxiliary.txt"),
        (".config", ".config"),
        ("notes~1", "notes~1"),
        ("größe.csv", "größe.csv"),
    ],
)
def test_a_name_is_changed_only_if_windows_cannot_hold_it(tmp_path, name, on_windows):
    assert paths_of(tree(name), tmp_path, WINDOWS) == [on_windows]


def test_names_that_would_be_one_file_are_kept_apart_with_all_inside_them(tmp_path):
    made = tree("Out/", "Out/x", "out/", "out/x", "\u00e9.txt", "e\u0301.txt")

    assert paths_of(made, tmp_path, MAC) == ["Out", "Out/x", "out~", "out~/x", "\u00e9.txt", "e\u0301~.txt"]


def test_a_file_that_is_there_under_another_case_is_not_replaced(tmp_path):
    (tmp_path / "model.pt").touch()

    assert paths_of(tree("Model.pt", "model.pt"), tmp_path, MAC) == ["Model~.pt", "model.pt"]
    assert paths_of(tree("MODEL.pt"), tmp_path, MAC) == ["MODEL~.pt"]


def test_a_link_follows_its_renamed_end(tmp_path):
    made = tree("A", "a", "in/", "in/last->../a")

    *_, renamed, _, link = fit(made, made, tmp_path, MAC).manifest.entries

    assert link.target == f"../{renamed.path}" != "../a"


def test_without_links_one_to_a_file_is_a_copy_and_others_are_left_out(tmp_path):
    whole = tree("step/", "step/w", "best->step/w", "latest->step", "loop->loop", "outer->/etc/passwd")
    links = whole.with_entries(entry for entry in whole.entries if entry.kind == "link")

    fitted = fit(links, whole, tmp_path, WINDOWS)

    assert fitted.manifest == tree("best")
    assert fitted.left_out == ["latest", "loop", "outer"]


@pytest.mark.parametrize("seed", range(20))
def test_any_names_get_places_of_their_own_which_a_second_download_finds_again(tmp_path, seed):
    choose = random.Random(seed)
    parts = ["a", "A", ":", "_", ".", " ", "\\", "con", "\u00e9", "e\u0301", "\udcff", "x" * 80]
    drawn = {"".join(choose.choices(parts, k=choose.randint(1, 3))) for _ in range(150)}
    made = tree(*sorted(drawn - {".", ".."}))

    first = fit(made, made, tmp_path, WINDOWS).manifest
    for entry in first.entries:
        (tmp_path / entry.path).touch()

    check_entries(first.entries)
    folded = {unicodedata.normalize("NFC", entry.path).lower() for entry in first.entries}
    assert len(folded) == len(made.entries)
    assert not any(WINDOWS.forbids(entry.path) for entry in first.entries)
    assert fit(made, made, tmp_path, WINDOWS).manifest == first
