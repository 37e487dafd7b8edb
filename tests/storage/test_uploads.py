"""Scanning and uploading, against a repository in memory. Pieces and packs are scaled down."""

import os
import time
from contextlib import nullcontext
from dataclasses import replace

import pytest

from rayfleet.errors import Conflict, LimitExceeded, NoRoom, Unavailable
from rayfleet.storage import manifests, uploading
from rayfleet.storage.downloading import download, read_manifest
from rayfleet.storage.reading import open_source
from rayfleet.storage.remembered import Remembered
from rayfleet.storage.scanning import joined, scan
from rayfleet.storage.transfers import Cancelled
from rayfleet.storage.uploading import FileChanged, commit_tree, describe, upload
from rigs.repository import PIECE, SMALL, MemoryRepository, files_in, noise, scale_down, write_files

FILES = {
    "empty": b"",
    "model/weights": noise(5 * PIECE + 7, 1),
    "model/exact": noise(PIECE, 2),
    **{f"shards/{number:03}": noise(SMALL // 4, 100 + number) for number in range(120)},
}


@pytest.fixture(autouse=True)
def _scaled(monkeypatch):
    scale_down(monkeypatch)


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path / "folder", FILES)


@pytest.fixture
def repository():
    return MemoryRepository()


def settled(folder):
    """Scan as if the files had been written long ago."""
    return replace(scan(folder), began_ns=time.time_ns() + 10**10)


def stored_files(repository, manifest, tmp_path):
    download(read_manifest(repository, manifest.tree), repository, tmp_path / manifest.tree)
    return files_in(tmp_path / manifest.tree)


def content_sent(repository):
    return sum(
        len(repository.objects[name]) for name in repository.puts if name not in repository.trees.values()
    )


def watching(opened):
    def open_file(found):
        opened.append(found.path)
        return open_source(found)

    return open_file


def links_of(listing):
    return {found.path: found.target for found in listing.found if found.kind == "link"}


def test_a_folder_comes_back_as_it_was_and_small_files_share_objects(folder, repository, tmp_path):
    manifest = upload(scan(folder), repository)

    assert stored_files(repository, manifest, tmp_path) == FILES
    assert content_sent(repository) == manifest.summary.size
    assert len(repository.puts) < 20


def test_each_byte_is_read_once(folder, repository):
    opened = []
    manifest = upload(scan(folder), repository, open_file=watching(opened))

    assert len(opened) == sum(len(entry.pieces) for entry in manifest.entries)


def test_small_files_beyond_what_memory_holds_are_read_again(folder, repository, tmp_path, monkeypatch):
    monkeypatch.setattr(uploading, "_HELD_BYTES", 0)

    assert stored_files(repository, upload(scan(folder), repository), tmp_path) == FILES


def test_equal_content_is_sent_once(tmp_path, repository):
    files = {"a": bytes(4 * PIECE), "b": bytes(PIECE), "c": b"same", "d": b"same"}
    manifest = upload(scan(write_files(tmp_path / "folder", files)), repository)

    assert content_sent(repository) == PIECE + 4
    assert stored_files(repository, manifest, tmp_path) == files


@pytest.mark.parametrize(
    ("name", "size"), [("shards/050", 30), ("model/exact", PIECE), ("new", 3 * PIECE + 5)]
)
def test_changing_one_file_reads_and_sends_that_file_alone(folder, repository, tmp_path, name, size):
    first = settled(folder)
    earlier = Remembered.of(upload(first, repository), first)
    repository.reset_counts()
    (folder / name).unlink(missing_ok=True)
    os.utime(write_files(folder, {name: noise(size, 7)}) / name, (1, 1))
    opened = []

    manifest = upload(scan(folder), repository, base=earlier, open_file=watching(opened))

    assert set(opened) == {name}
    assert content_sent(repository) == size
    assert stored_files(repository, manifest, tmp_path) == FILES | {name: noise(size, 7)}


def test_a_tree_that_is_there_in_other_packs_is_not_sent_again(folder, repository):
    base = upload(scan(folder), repository)
    write_files(folder, {"shards/050": b"changed"})
    stored = upload(scan(folder), repository, base=base)
    listing = settled(folder)
    described = Remembered.of(describe(listing), listing)
    repository.reset_counts()

    assert upload(listing, repository) == stored
    assert upload(listing, repository, base=described) == stored
    assert described.manifest.tree == stored.tree
    assert repository.sent == 0


def test_a_log_that_grows_sends_only_what_was_added_and_keeps_few_pieces(tmp_path, repository):
    log = noise(PIECE + 3 * SMALL)
    folder = write_files(tmp_path / "folder", {"log": log})
    manifest = upload(scan(folder), repository, keep_times=True)
    sent = []
    for step in range(40):
        repository.reset_counts()
        log += noise(9, step)
        write_files(folder, {"log": log})
        manifest = upload(scan(folder), repository, base=manifest, keep_times=True)
        sent.append(content_sent(repository))

    assert sent.count(9) == 39
    assert len(manifest.entries[0].pieces) < 15
    assert stored_files(repository, manifest, tmp_path) == {"log": log}


def test_a_file_that_grows_after_the_scan_is_stored_as_it_was(folder, repository, tmp_path):
    listing = scan(folder)
    with (folder / "model/weights").open("ab") as file:
        file.write(b"more")

    assert stored_files(repository, upload(listing, repository), tmp_path) == FILES


@pytest.mark.parametrize("name", ["model/weights", "shards/007"])
@pytest.mark.parametrize("becomes", ["short", "nothing", "pipe", "link", "folder"])
def test_a_file_that_shrinks_or_goes_after_the_scan_ends_the_upload(tmp_path, repository, name, becomes):
    path = write_files(tmp_path / "folder", {name: FILES[name], "other": FILES["model/weights"]}) / name
    listing = scan(tmp_path / "folder")
    path.unlink()
    {
        "short": lambda: path.write_bytes(FILES[name][:-1]),
        "nothing": lambda: None,
        "pipe": lambda: os.mkfifo(path),
        "link": lambda: path.symlink_to("../other"),
        "folder": path.mkdir,
    }[becomes]()

    with pytest.raises(FileChanged, match=name):
        upload(listing, repository)
    assert repository.trees == {}


def test_a_held_descriptor_is_read_after_its_file_has_gone(tmp_path, repository):
    folder = write_files(tmp_path / "folder", {"weights": FILES["model/weights"]})
    listing = scan(folder)
    with (folder / "weights").open("rb") as held:
        (folder / "weights").unlink()
        manifest = upload(listing, repository, open_file=lambda found: nullcontext(held))

    assert stored_files(repository, manifest, tmp_path) == {"weights": FILES["model/weights"]}


@pytest.mark.parametrize("finished", [2, 8])
def test_a_broken_upload_resumes_without_sending_any_object_twice(folder, repository, tmp_path, finished):
    repository.breaks_after = finished
    with pytest.raises(Unavailable):
        upload(scan(folder), repository)
    assert repository.trees == {}

    repository.breaks_after = None
    manifest = upload(scan(folder), repository)

    assert content_sent(repository) == manifest.summary.size
    assert stored_files(repository, manifest, tmp_path) == FILES


def test_objects_of_the_base_that_were_collected_are_sent_again(folder, repository, tmp_path):
    listing = settled(folder)
    earlier = Remembered.of(upload(listing, repository), listing)
    repository.trees.clear()
    for name in sorted(repository.objects)[::2]:
        del repository.objects[name]

    assert stored_files(repository, upload(listing, repository, base=earlier), tmp_path) == FILES


def test_objects_collected_during_an_upload_are_sent_again(folder, tmp_path):
    class Forgetful(MemoryRepository):
        has_forgotten = False

        def commit(self, manifest):
            if not self.has_forgotten:
                self.has_forgotten = True
                del self.objects[self.puts[0]], self.objects[self.puts[-2]]
            super().commit(manifest)

    repository = Forgetful()

    assert stored_files(repository, upload(scan(folder), repository), tmp_path) == FILES


def test_a_long_upload_keeps_naming_what_it_has_sent(folder, monkeypatch):
    announced = []

    class Listening(MemoryRepository):
        def missing(self, sizes):
            announced.append(set(sizes))
            return super().missing(sizes)

    monkeypatch.setattr(uploading, "RENEW_SECONDS", 0)
    manifest = upload(scan(folder), Listening())

    assert set(manifest.objects) in announced


def test_one_small_file_does_not_keep_a_dead_pack(folder, repository):
    base = upload(scan(folder), repository)
    for path in sorted((folder / "shards").iterdir())[1:]:
        path.unlink()

    manifest = upload(scan(folder), repository, base=base)

    assert sum(manifest.objects.values()) == manifest.summary.size


def test_a_tree_exists_only_once_it_is_committed(folder, repository):
    manifest = upload(scan(folder), repository, commit=False)
    assert repository.trees == {}

    lost = repository.objects.popitem()
    with pytest.raises(Conflict):
        commit_tree(manifest, repository)
    repository.objects.update([lost])
    commit_tree(manifest, repository)

    assert read_manifest(repository, manifest.tree) == manifest


def test_a_full_repository_or_a_cancellation_leaves_no_tree(folder, repository):
    with pytest.raises(Cancelled):
        upload(scan(folder), repository, cancelled=lambda: repository.sent > 0)
    repository.room = repository.sent
    with pytest.raises(NoRoom):
        upload(scan(folder), repository)

    assert repository.trees == {}


def test_progress_rises_to_the_total_and_counts_what_travelled(folder, repository):
    seen = []
    size = upload(scan(folder), repository, progress=seen.append).summary.size

    assert seen == sorted(seen)
    assert seen[-1] == (size, size, size)
    assert seen[-2].done > size - 100


def test_times_are_part_of_a_tree_only_if_they_are_kept(folder, repository):
    before = [upload(scan(folder), repository, keep_times=keep).tree for keep in (False, True)]
    os.utime(folder / "empty", (5, 5))
    after = [upload(scan(folder), repository, keep_times=keep).tree for keep in (False, True)]

    assert after[0] == before[0]
    assert after[1] != before[1]


def test_a_write_within_the_clocks_step_is_not_missed(tmp_path, repository):
    folder = write_files(tmp_path / "folder", {"a": "old"})
    listing = scan(folder)
    listing = replace(listing, began_ns=listing.found[0].changed_ns + 1000)
    earlier = Remembered.of(upload(listing, repository), listing)
    write_files(folder, {"a": "new"})

    manifest = upload(listing, repository, base=earlier)  # as a scan within the same step would see it

    assert stored_files(repository, manifest, tmp_path) == {"a": b"new"}


def test_a_new_mode_makes_a_new_tree_although_nothing_is_read(folder, repository):
    listing = settled(folder)
    earlier = Remembered.of(upload(listing, repository), listing)
    listing.found[0] = listing.found[0]._replace(mode=0o700)

    assert upload(listing, repository, base=earlier, open_file=pytest.fail).entries[0].mode == 0o700


def test_what_is_remembered_outlasts_the_process_and_damage_only_loses_it(folder, repository, tmp_path):
    listing = settled(folder)
    earlier = Remembered.of(upload(listing, repository), listing)
    file = tmp_path / "record"
    earlier.save(file)
    saved = file.read_bytes()
    repository.reset_counts()

    assert upload(listing, repository, base=Remembered.load(file), open_file=pytest.fail) == earlier.manifest
    assert (repository.sent, repository.fetched) == (0, 0)
    for damaged in (b"", b"[]\n", saved[:-9], saved.replace(b'"format": 1', b'"format": 9')):
        file.write_bytes(damaged)
        assert Remembered.load(file) is None
    assert Remembered.load(tmp_path / "absent") is None


def test_names_may_be_any_bytes_and_special_files_are_left_out(tmp_path, repository):
    files = dict.fromkeys(["a b/new\nline", os.fsdecode(b"\xff\xfe"), "é", "-" * 255, "back\\slash"], b"x")
    folder = write_files(tmp_path / "folder", files)
    os.mkfifo(folder / "pipe")

    assert stored_files(repository, upload(scan(folder), repository), tmp_path) == files
    with pytest.raises(OSError, match="neither a file nor a folder"):
        scan(folder / "pipe")


def test_scans_under_prefixes_join_into_one_tree(tmp_path):
    write_files(tmp_path, {"one/a": "a", "b": "b"})

    listing = joined([scan(tmp_path / "one", "work/out"), scan(tmp_path / "b", "work/b")])

    assert [found.path for found in listing.found] == ["work", "work/out", "work/out/a", "work/b"]


def test_an_input_keeps_its_inner_links_and_takes_in_what_outer_ones_point_to(tmp_path, repository):
    write_files(tmp_path, {"blobs/1f": "weights", "other/deep/a": "a", "input/real": "real"})
    folder = tmp_path / "input"
    (folder / "model").symlink_to("../blobs/1f")
    (folder / "more").symlink_to(tmp_path / "other")
    (tmp_path / "other/deep/up").symlink_to("..")
    (tmp_path / "other/back").symlink_to(folder / "real")
    inner = {"inner": "./real", "absolute": folder / "real", "round": "../input/real", "dangling": "absent"}
    for name, target in inner.items():
        (folder / name).symlink_to(target)

    listing = scan(folder, follow_outer_links=True)

    assert links_of(listing) == {
        "inner": "./real",
        "absolute": "real",
        "round": "real",
        "dangling": "absent",
        "more/deep/up": "..",
        "more/back": "../real",
    }
    files = stored_files(repository, upload(listing, repository), tmp_path)
    assert files == {"real": b"real", "model": b"weights", "more/deep/a": b"a"}
    assert links_of(scan(folder))["model"] == "../blobs/1f"


def test_outer_links_that_loop_or_dangle_are_reported(tmp_path):
    folder = write_files(tmp_path / "input", {})
    (folder / "parent").symlink_to("..")
    (folder / "gone").symlink_to("../absent")

    listing = scan(folder, follow_outer_links=True)

    reasons = {os.path.basename(source): reason for source, reason in listing.unreadable}
    assert listing.found == []
    assert "contains the link itself" in reasons["parent"]
    assert "cannot be found" in reasons["gone"]


def test_a_folder_that_cannot_be_listed_is_reported_and_left_out(folder, monkeypatch):
    listdir = os.listdir

    def guarded(path):  # root, as which tests may run, can read anything
        if path.endswith("shards"):
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", guarded)
    listing = scan(folder)

    assert listing.unreadable == [(str(folder / "shards"), "Permission denied")]
    assert [found.path for found in listing.found] == ["empty", "model", "model/exact", "model/weights"]


def test_too_many_entries_are_refused_with_the_limit(folder, monkeypatch):
    monkeypatch.setattr(manifests, "MOST_ENTRIES", 100)

    with pytest.raises(LimitExceeded, match="more than 100 files and folders"):
        scan(folder)
