"""The tar of an action's outputs."""

import io
import random
import tarfile

import pytest

from rayfleet.errors import Conflict
from rayfleet.storage.manifests import Entry, Piece
from rayfleet_actors.head.artifacts import archives
from rayfleet_actors.head.artifacts.archives import Span, TarLayout
from rigs.library import Upload, files_of_tar

PACK = random.Random(0).randbytes(3000)
ENTRIES = [
    Entry("out", "folder", 0o750, 1_700_000_000_123_456_789),
    Entry("out/" + "long é \udcff\n" * 20, "file", 0o600, -(10**9), pieces=(Piece("", "pack", 5, 512),)),
    Entry("out/empty", "file"),
    Entry("out/two", "file", 0o755, pieces=(Piece("", "pack", 2000, 700), Piece("", "pack", 0, 1))),
    Entry("latest", "link", target="out/" + "x" * 200),
]


def read(layout, start, end):
    parts = layout.parts(start, end)
    return b"".join(PACK[part.offset :][: part.size] if isinstance(part, Span) else part for part in parts)


def test_the_tar_has_every_entry_with_its_name_mode_time_and_bytes():
    layout = TarLayout(ENTRIES)
    whole = read(layout, 0, layout.size)

    with tarfile.open(fileobj=io.BytesIO(whole)) as tar:
        members = [(member.name, member.mode, member.mtime, member.linkname) for member in tar]

    assert members == [(one.path, one.mode, one.modified_ns // 10**9, one.target) for one in ENTRIES]
    assert list(files_of_tar(whole).values()) == [PACK[5:517], b"", PACK[2000:2700] + PACK[:1]]


def test_any_range_of_the_tar_is_that_part_of_the_whole():
    layout = TarLayout(ENTRIES)
    whole = read(layout, 0, layout.size)
    chance = random.Random(1)

    for _ in range(200):
        start = chance.choice([chance.randrange(layout.size + 600), 512 * chance.randrange(20)])
        end = start + chance.choice([1, 512, chance.randrange(4000)])
        assert read(layout, start, end) == whole[start:end]


def test_the_tar_is_the_same_after_a_restart(world, monkeypatch):
    monkeypatch.setattr(archives, "CHUNK_BYTES", 700)
    world.start("train")
    assert world.wait(world.library.archives.of("train")) is None
    world.save("train", Upload(model=PACK, copy=PACK, notes=b"short"))
    before = world.tar("train")

    world.restart_scheduler()

    assert world.tar("train") == before
    assert files_of_tar(before) == {"model": PACK, "copy": PACK, "notes": b"short"}


def test_a_tar_outlasts_its_replacement_while_it_is_read(world):
    world.start("train")
    world.save("train", Upload(model=b"first"), sequence=1)
    archive = world.wait(world.library.archives.of("train"))
    world.save("train", Upload(model=b"second"), sequence=2)

    world.collect(after=500)
    assert files_of_tar(world.wait(archive.read(0))) == {"model": b"first"}
    assert world.wait(world.library.archives.of("train")).version != archive.version

    world.collect(after=601)
    with pytest.raises(Conflict, match="fetch them again"):
        world.wait(archive.read(0))
