"""The one extractor, under the rules of each of its users."""

import io
import os
import stat
import tarfile
import threading
import zipfile

import pytest

from rayfleet.storage.archives import BadArchive, DamagedArchive, Rules, unpack


def tar_with(*entries, **options):
    """Each entry is a name, its content, and any other fields of its header."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", **options) as archive:
        for name, content, fields in entries:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            for field, value in fields.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(content) if content else None)
    return buffer


def link(name, target, kind=tarfile.SYMTYPE):
    return name, b"", {"type": kind, "linkname": target}


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "folder").mkdir()
    return tmp_path / "folder"


def test_private_files_and_folders_stay_private_unless_modes_are_dropped(tmp_path, folder):
    archive = tar_with(
        ("keys", b"", {"type": tarfile.DIRTYPE, "mode": 0o500}), ("keys/key", b"x", {"mode": 0o400, "uid": 7})
    )

    unpack(archive, folder, Rules())
    unpack(archive, tmp_path, Rules(keep_modes=False))

    assert (mode_of(folder / "keys"), mode_of(folder / "keys/key")) == (0o700, 0o600)
    assert mode_of(tmp_path / "keys/key") == 0o644
    assert (folder / "keys/key").stat().st_uid == os.geteuid()


def test_a_time_is_kept_unless_it_is_zero_or_absurd(folder):
    times = {"dated": 1000, "zero": 0, "absurd": 1e30}

    unpack(tar_with(*((name, b"x", {"mtime": at}) for name, at in times.items())), folder, Rules())

    assert [name for name in times if (folder / name).stat().st_mtime < 10**9] == ["dated"]


def test_a_hard_link_becomes_a_copy_and_reaches_nothing_outside_the_archive(tmp_path, folder):
    (tmp_path / "private").write_text("secret")
    archive = tar_with(("./a", b"text", {}), link("b", "a", tarfile.LNKTYPE), ("c", b"after", {}))

    assert unpack(archive, folder, Rules()) == [folder / name for name in "abc"]
    assert [(folder / name).read_text() for name in "abc"] == ["text", "text", "after"]
    assert (folder / "b").stat().st_nlink == 1
    with pytest.raises(DamagedArchive):
        unpack(tar_with(link("d", "../private", tarfile.LNKTYPE)), folder, Rules())
    assert not (folder / "d").exists()


def test_nothing_is_written_through_a_link_that_was_in_the_folder_before(tmp_path, folder):
    (tmp_path / "other").write_text("untouched")
    (folder / "model").symlink_to(tmp_path / "other")
    (folder / "up").symlink_to(tmp_path)
    (folder / "mine").write_text("kept")
    archive = tar_with(("model", b"new", {}), ("up/other", b"new", {}), link("mine", "/"), ("/abs", b"x", {}))
    left_out = []

    made = unpack(archive, folder, Rules(left_out=left_out.append))

    assert (made, left_out) == ([folder / "model", folder / "abs"], ["up/other", "mine"])
    assert (tmp_path / "other").read_text() == "untouched"
    assert [(folder / name).read_text() for name in ("model", "mine")] == ["new", "kept"]


def test_a_link_that_may_leave_the_folder_is_still_never_written_through(tmp_path, folder):
    with pytest.raises(BadArchive, match="leads outside"):
        unpack(tar_with(link("up", ".."), link("up/planted", "x")), folder, Rules(links_may_leave=True))

    assert os.listdir(tmp_path) == ["folder"]


def test_special_files_are_skipped_and_only_the_names_asked_for_are_unpacked(folder):
    archive = tar_with(("pipe", b"", {"type": tarfile.FIFOTYPE}), ("a", b"x", {}), ("b", b"x", {}))

    unpack(archive, folder, Rules(only=["pipe", "b"]))

    assert os.listdir(folder) == ["b"]


def test_a_negative_size_is_damage(folder):
    archive = tar_with(("a", b"x", {}), ("b", b"", {"size": -512}), format=tarfile.GNU_FORMAT)

    with pytest.raises(DamagedArchive):
        unpack(archive, folder, Rules())


def test_a_zip_from_windows_or_a_mac_unpacks_as_it_was_meant(folder):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name in ("src\\main.py", "empty/", "__MACOSX/._main.py"):
            archive.writestr(name, "")

    assert unpack(buffer, folder, Rules()) == [folder / "src/main.py"]
    assert sorted(os.listdir(folder)) == ["empty", "src"]


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_cancelling_stops_in_the_middle_of_a_large_file(kind, folder):
    size, cancelled = 8 * 2**20, threading.Event()
    buffer = tar_with(("large", bytes(size), {}), ("next", b"x", {}))
    if kind == "zip":
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr("large", bytes(size))
            archive.writestr("next", "x")

    class CancelsOnceWriting(io.BytesIO):
        def read(self, size=-1):
            if (folder / "large").exists():
                cancelled.set()
            return super().read(size)

    assert unpack(CancelsOnceWriting(buffer.getvalue()), folder, Rules(), cancelled) == []
    assert os.listdir(folder) == ["large"] and (folder / "large").stat().st_size < size
