"""Downloading, against a repository in memory. Pieces and packs are scaled down."""

import os
import stat

import pytest

from rayfleet.errors import Conflict, InvalidInput, NotFound, Unavailable
from rayfleet.storage.downloading import Damaged, download, read_manifest
from rayfleet.storage.manifests import Entry, Manifest, Piece, digest_of
from rayfleet.storage.scanning import scan
from rayfleet.storage.selection import only
from rayfleet.storage.transfers import Cancelled
from rayfleet.storage.uploading import upload
from rigs.repository import PIECE, SMALL, MemoryRepository, files_in, noise, scale_down, write_files

FILES = {
    "empty": b"",
    "model/weights": noise(5 * PIECE + 7, 1),
    **{f"shards/{number:02}": noise(SMALL // 4, 100 + number) for number in range(40)},
}
SIZE = sum(map(len, FILES.values()))


@pytest.fixture(autouse=True)
def _scaled(monkeypatch):
    scale_down(monkeypatch)


@pytest.fixture
def repository():
    return MemoryRepository()


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "folder", FILES)


@pytest.fixture
def manifest(folder, repository):
    return upload(scan(folder), repository)


@pytest.fixture
def target(tmp_path):
    yield tmp_path / "target"
    for inner, _, _ in os.walk(tmp_path):
        os.chmod(inner, 0o700)


def mode_of(path):
    return stat.S_IMODE(path.lstat().st_mode)


def link(path, target):
    return Entry(path, "link", target=target)


def test_each_object_is_fetched_with_one_request(manifest, repository, target):
    seen = []
    result = download(manifest, repository, target, progress=seen.append)

    assert files_in(target) == FILES
    assert len(repository.gets) == len(manifest.objects)
    assert seen[-2] == (SIZE, SIZE, SIZE)
    assert result.moved == SIZE


def test_a_selection_fetches_only_its_own_ranges(manifest, repository, target):
    download(only(manifest, ["shards/0[015]"]), repository, target)

    assert sorted(files_in(target)) == ["shards/00", "shards/01", "shards/05"]
    assert repository.fetched == 3 * SMALL // 4


def test_one_huge_object_is_fetched_in_bounded_ranges(repository, target):
    data = noise(5 * PIECE)
    name = digest_of(data)
    repository.objects[name] = data
    starts = range(0, len(data), SMALL)
    pieces = tuple(Piece(digest_of(data[start:][:SMALL]), name, start, SMALL) for start in starts)

    download(Manifest((Entry("a", "file", pieces=pieces),), {name: len(data)}), repository, target)

    assert files_in(target) == {"a": data}
    assert [size for _, _, size in repository.gets] == [PIECE] * 5


def test_a_single_file_is_written_at_the_target(folder, repository, target):
    manifest = upload(scan(folder / "model/weights"), repository)

    download(manifest, repository, target / "copy")

    assert files_in(target) == {"copy": FILES["model/weights"]}


def test_a_tree_is_found_by_any_id_that_the_source_knows(manifest, repository):
    repository.trees["0" * 64] = repository.trees[manifest.tree]

    assert read_manifest(repository, "0" * 64) == manifest
    with pytest.raises(NotFound):
        read_manifest(repository, "1" * 64)


@pytest.mark.parametrize("name", ["model/weights", "shards/03"])
@pytest.mark.parametrize(
    "damage", [lambda data: bytes(len(data)), lambda data: data[:5]], ids=["wrong", "short"]
)
def test_damaged_bytes_never_get_a_files_name(manifest, repository, target, name, damage):
    (entry,) = (entry for entry in manifest.entries if entry.path == name)
    damaged = entry.pieces[0].object
    repository.objects[damaged] = damage(repository.objects[damaged])

    with pytest.raises(Damaged, match=damaged):
        download(manifest, repository, target)

    assert not (target / name).exists()


def test_a_broken_download_shows_no_half_file_and_resumes_where_it_was(manifest, repository, target):
    repository.breaks_after = 3
    with pytest.raises(Unavailable):
        download(manifest, repository, target)
    assert all(data == FILES[name] for name, data in files_in(target).items() if name in FILES)

    repository.breaks_after = None
    download(manifest, repository, target)

    assert files_in(target) == FILES
    assert repository.fetched == SIZE


def test_a_cancelled_download_stops(manifest, repository, target):
    with pytest.raises(Cancelled):
        download(manifest, repository, target, cancelled=lambda: True)

    assert repository.fetched == 0


def test_only_what_differs_in_the_target_is_fetched_and_other_files_stay(manifest, repository, target):
    weights = FILES["model/weights"]
    stale = {"shards/07": bytes(SMALL // 4), "model/weights": bytes(PIECE) + weights[PIECE:] + b"more"}
    write_files(target, FILES | stale | {"empty": "not yet", "shards/mine": "mine"})

    download(manifest, repository, target)

    assert files_in(target) == FILES | {"shards/mine": b"mine"}
    assert repository.fetched == PIECE + SMALL // 4


def test_a_tree_that_has_the_draft_of_one_of_its_own_files_comes_back_whole(manifest, repository, target):
    repository.breaks_after = 3
    with pytest.raises(Unavailable):
        download(manifest, repository, target)
    repository.breaks_after = None
    files = files_in(write_files(target, FILES))
    assert len(files) == len(FILES) + 1

    download(upload(scan(target), repository), repository, target.with_name("again"))

    assert files_in(target.with_name("again")) == files


def test_read_only_trees_share_their_unchanged_files(folder, manifest, repository, target):
    older = target.with_name("older")
    download(manifest, repository, older, read_only=True)
    changed = {"model/weights": FILES["model/weights"] + b"more"}
    (write_files(folder, changed) / "shards/01").rename(folder / "moved")
    (folder / "shards/02").chmod(0o700)
    newer = upload(scan(folder), repository, base=manifest)
    repository.reset_counts()

    download(newer, repository, target, reuse=[(manifest, older)], read_only=True)

    assert files_in(target) == files_in(folder)
    assert files_in(older) == FILES
    assert repository.fetched == 7 + len(b"more")
    assert (target / "moved").samefile(older / "shards/01")
    assert [mode_of(target / name) for name in ("shards", "shards/00", "shards/02")] == [0o555, 0o444, 0o555]
    assert mode_of(older / "shards/02") == 0o444


def test_a_writable_tree_copies_what_it_reuses_and_checks_it(folder, manifest, repository, target):
    write_files(folder, {"shards/05": bytes(SMALL // 4)})
    (folder / "shards/20").unlink()

    download(manifest, repository, target, reuse=[(manifest, folder)])

    assert files_in(target) == FILES
    assert repository.fetched == 2 * SMALL // 4
    assert (target / "shards/00").stat().st_nlink == 1


def test_modes_are_kept_and_times_if_asked(folder, repository, target):
    (folder / "model/weights").chmod(0o4750)
    (folder / "latest").symlink_to("model")
    timed = ["model/weights", "model", "latest", "empty"]
    for name in timed:
        os.utime(folder / name, ns=(1, 1234567890), follow_symlinks=False)
    manifest = upload(scan(folder), repository, keep_times=True)

    download(manifest, repository, target)
    assert (target / "empty").stat().st_mtime_ns != 1234567890
    download(manifest, repository, target, keep_times=True)

    assert mode_of(target / "model/weights") == 0o750
    assert {(target / name).lstat().st_mtime_ns for name in timed} == {1234567890}


@pytest.mark.parametrize(
    "entries",
    [
        [Entry("../outside/a", "file")],
        [Entry("..", "folder"), Entry("../a", "file")],
        [Entry("a", "folder"), Entry("a/..", "folder"), Entry("a/../..", "folder")],
        [Entry("", "folder"), Entry("/a", "file")],
        [link("a", "../outside"), Entry("a/b", "file")],
        [link("a", "../outside"), Entry("a", "folder"), Entry("a/b", "file")],
        [Entry("é", "folder"), link("\udcc3\udca9", "../outside")],
        [link(".", "outside")],
        [Entry(".", "file"), Entry("a", "file")],
        [Entry("a\0b", "file")],
        [link("a", "")],
    ],
    ids=lambda entries: ascii([entry.path for entry in entries]),
)
def test_a_manifest_that_could_write_elsewhere_is_refused_before_anything_is_made(entries, target):
    manifest = Manifest(tuple(entries), {})

    with pytest.raises(InvalidInput):
        download(manifest, MemoryRepository(), target, keep_outer_links=True)
    with pytest.raises(InvalidInput):
        Manifest.load(manifest.dump())
    assert list(target.parent.iterdir()) == []


def test_links_already_in_the_target_are_replaced_and_not_written_through(manifest, repository, target):
    theirs = {"precious": b"precious", "shared": FILES["shards/01"]}
    outside = write_files(target.with_name("outside"), theirs)
    (outside / "shared").chmod(0o600)
    (target / "shards").mkdir(parents=True)
    (target / "model").symlink_to(outside)
    (target / "empty").symlink_to(outside / "precious")
    (target / "shards/00").hardlink_to(outside / "precious")
    (target / "shards/01").hardlink_to(outside / "shared")

    download(manifest, repository, target)

    assert files_in(target) == FILES
    assert files_in(outside) == theirs
    assert mode_of(outside / "shared") == 0o600


def test_a_folder_where_a_file_belongs_is_left_alone(manifest, repository, target):
    write_files(target, {"empty/mine": "mine"})

    with pytest.raises(Conflict, match="empty is a folder"):
        download(manifest, repository, target)

    assert (target / "empty/mine").read_text() == "mine"


def test_links_that_leave_the_folder_are_reported_unless_they_are_to_be_kept(target):
    inner = [link("d/top", ".."), link("latest", "d/top/d"), link("loop", "loop")]
    outer = [
        link("absolute", "/absent"),
        link("d/far", "../.."),
        link("sly", "d/top/.."),
        link("via", "sly/a"),
    ]
    manifest = Manifest((Entry("d", "folder"), *inner, *outer), {})

    def links():
        return {str(path.relative_to(target)) for path in [*target.iterdir(), *(target / "d").iterdir()]} - {
            "d"
        }

    assert download(manifest, MemoryRepository(), target).left_out == [entry.path for entry in outer]
    assert links() == {entry.path for entry in inner}
    assert download(manifest, MemoryRepository(), target, keep_outer_links=True).left_out == []
    assert links() == {entry.path for entry in inner + outer}
