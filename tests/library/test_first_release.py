"""Code and outputs as the first release stored and sends them."""

import contextlib
import io
import itertools
import os
import shutil
import tarfile

import pytest

from rayfleet.errors import Conflict, InvalidInput, NoRoom, StoreError
from rayfleet.specs.units import MIB
from rayfleet.storage.downloading import read_manifest
from rayfleet.storage.manifests import PIECE_BYTES, digest_of
from rayfleet_actors.head.artifacts.for_agents import ForAgents
from rayfleet_actors.head.artifacts.storeroom import Storeroom
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.disks import small_disk
from rigs.library import HOUR, LibraryWorld, Upload, files_of_tar

pytestmark = pytest.mark.slow

FILES = {"model.pt": b"weights", "odd \udcff\nname": b"odd", "empty": b""}
IMPORTED = {f"outputs/{name}": data for name, data in FILES.items()}


def tar_of(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w|") as tar:
        link = tarfile.TarInfo("latest")
        link.type = tarfile.SYMTYPE
        link.linkname = "model.pt"
        tar.addfile(link)
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            member.mtime = 1_700_000_000.5
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def leave(world, path, data):
    file = world.folder / "blobs-1" / path
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(data)
    return file


def leave_outputs(world, action, tar, attempt=1, url=None):
    name = f"outputs/{action}@{attempt}@17ab@{len(tar)}@"
    return leave(world, f"{name}.url", url.encode()) if url else leave(world, f"{name}.tar", tar)


def upgraded(world, tar, url=None):
    """Give the tree of an action that ended under the first release."""
    world.ended("train")
    leave_outputs(world, "train", tar, url=url)
    world.restart_scheduler()
    return world.library.snapshot("train").tree


def old_files(world):
    return [file.name for file in (world.folder / "blobs-1").rglob("*") if file.is_file()]


def settle(world):
    world.wait(world.library.move_in())
    world.collect()


def test_old_outputs_are_counted_and_given_out_as_they_are_until_they_are_imported(world):
    tar = tar_of(FILES)
    upgraded(world, tar)

    assert world.scheduler.action("train")["has_outputs"]
    assert world.library.usage().kept == len(tar)
    assert world.tar("train") == tar


def test_old_outputs_become_a_snapshot_on_first_use_and_the_tar_then_goes(world):
    tree = upgraded(world, tar_of(FILES))

    assert world.files(tree) == IMPORTED
    world.collect()

    assert old_files(world) == []
    assert read_manifest(world, tree).entries[1][:5] == ("outputs/latest", "link", 0o644, 0, "model.pt")
    assert (world.library.snapshot("train").size, world.library.snapshot("train").files) == (10, 4)
    assert files_of_tar(world.tar("train")) == FILES


def test_a_download_of_the_old_tar_outlasts_its_import(world):
    tar = tar_of(FILES)
    upgraded(world, tar)
    version = world.wait(world.library.archives.of("train")).version

    settle(world)

    assert (world.wait(world.library.archives.of("train")).version, world.tar("train")) == (version, tar)
    world.collect(after=601)
    assert old_files(world) == []


def test_old_outputs_serve_a_restart_an_input_and_resume_from(world):
    tree = upgraded(world, tar_of(FILES))

    world.start("reads", inputs={"model": "action:train"})
    world.start("resumes", resume_from="train")
    world.scheduler.restart("train")
    world.run(3)

    assert world.launch_of("reads").inputs[0].tree == tree
    assert [world.launch_of(id).snapshot.tree for id in ("resumes", "train")] == [tree, tree]
    assert world.files(tree) == IMPORTED


def test_old_code_is_usable_at_once_and_freed_when_nothing_names_it(world):
    used, unused = (f"sha256:{digest_of(content)}" for content in (b"used", b"unused"))
    for content in (b"used", b"unused"):
        leave(world, f"code/{digest_of(content)}.tar.gz", content)
    world.restart_scheduler()

    world.start("train", code=used)
    assert world.wait(world.library.code.read(unused, 0)) == b"unused"
    assert world.get(digest_of(b"used")) == b"used"
    settle(world)
    world.collect(after=7 * HOUR)

    assert (old_files(world), world.stored()) == ([], {digest_of(b"used")})


def test_old_outputs_are_deleted_with_their_action_even_if_never_imported(world):
    upgraded(world, tar_of(FILES))
    world.tar("train")

    world.remove("train")

    assert (old_files(world), world.library.usage().kept) == ([], 0)


def test_old_outputs_count_towards_the_limit(tmp_path):
    with LibraryWorld(tmp_path, retention={"size": "1MiB"}) as world:
        upgraded(world, tar_of({"model": bytes(MIB // 2)}))
        with pytest.raises(NoRoom):
            world.put(Upload(more=bytes(MIB // 2)))

        world.now += 2 * HOUR
        world.put(Upload(more=bytes(MIB // 2)))

        assert (world.ids(), old_files(world)) == ([], [])


def test_only_the_latest_tar_counts_and_files_that_are_not_ours_are_left_alone(world):
    world.ended("train")
    leave_outputs(world, "train", tar_of({"model": b"earlier"}), attempt=9)
    leave_outputs(world, "train", tar_of(FILES), attempt=10)
    strangers = [
        leave(world, f"outputs/{name}", b"") for name in ("train@x@ab@1@.tar", "train@11@ab@1@.tar.bak")
    ]
    world.restart_scheduler()

    settle(world)

    assert world.files(world.library.snapshot("train").tree) == IMPORTED
    assert sorted(old_files(world)) == sorted(file.name for file in strangers)


@pytest.mark.parametrize("at", [0, 512, 2052])
def test_a_damaged_tar_is_never_deleted_and_can_still_be_fetched(world, at, caplog):
    whole = tar_of(FILES)
    tar = whole[:at] + b"damage" + whole[at + 6 :] if at < 2000 else whole[:at]
    tree = upgraded(world, tar)

    settle(world)

    with pytest.raises(InvalidInput, match="not a whole tar"):
        world.find(tree)
    assert world.tar("train") == tar
    assert caplog.text.count("stays in its old place") == 1


class Killed(BaseException):
    pass


def kill_at(step, world, monkeypatch):
    """End the scheduler just before or after its n-th write to the store, or piece of work in a thread."""
    steps = itertools.count()
    write, run = world.store.write, Storeroom.run

    def count():
        if next(steps) >= step:
            raise Killed

    def counted_write(*arguments):
        count()
        return write(*arguments)

    async def counted_run(*arguments):
        count()
        result = await run(*arguments)
        count()
        return result

    monkeypatch.setattr(world.store, "write", counted_write)
    monkeypatch.setattr(Storeroom, "run", counted_run)
    return steps


@pytest.mark.parametrize("with_bucket", [False, True])
def test_the_import_survives_a_kill_at_any_step(tmp_path, folder_as_bucket, with_bucket):
    code = f"sha256:{digest_of(b'code')}"
    for step in itertools.count():
        for folder in ("head", "bucket"):
            shutil.rmtree(tmp_path / folder, ignore_errors=True)
        with LibraryWorld(tmp_path / "head", storage=folder_as_bucket if with_bucket else None) as world:
            world.ended("train")
            world.store.write("UPDATE actions SET code = ?", (code,))
            leave_outputs(world, "train", tar_of(FILES))
            leave(world, f"code/{digest_of(b'code')}.tar.gz", b"code")
            with pytest.MonkeyPatch.context() as patch, contextlib.suppress(Killed):
                steps = kill_at(step, world, patch)
                world.restart_scheduler()
                settle(world)

            world.restart_scheduler()
            assert world.wait(world.library.code.read(code, 0)) == b"code"
            assert files_of_tar(world.tar("train")) == FILES
            settle(world)
            world.collect(after=HOUR)
            assert world.files(world.library.snapshot("train").tree) == IMPORTED
            assert (old_files(world), len(world.stored())) == ([], 3)
        if next(steps) <= step:
            break
    assert step > 20


def test_old_outputs_that_fill_the_disk_are_imported_without_room_for_a_copy(tmp_path):
    model = os.urandom(PIECE_BYTES + MIB)
    with small_disk(tmp_path / "disk", 19 * MIB) as disk, LibraryWorld(disk) as world:
        tree = upgraded(world, tar_of({"model.pt": model}))

        assert world.files(tree) == {"outputs/model.pt": model}
        world.collect()
        assert old_files(world) == []
        assert files_of_tar(world.tar("train")) == {"model.pt": model}


@pytest.mark.parametrize("kind", ["s3_bucket", "gcs_bucket"])
def test_old_outputs_in_a_bucket_open_and_are_deleted_only_once_imported(tmp_path, kind, request):
    bucket = request.getfixturevalue(kind)
    files = FILES | {"large": os.urandom(PIECE_BYTES + 5)}
    tar = tar_of(files)
    key = "fleet/train/attempt-1-17ab.tar"
    bucket.put(key, tar)
    with LibraryWorld(tmp_path, storage=bucket.setting) as world:
        tree = upgraded(world, tar, url=f"{bucket.url}/{key}")
        assert world.tar("train") == tar

        assert world.files(tree) == {f"outputs/{name}": data for name, data in files.items()}
        assert key in bucket.keys()  # noqa: SIM118
        world.collect(after=601)
        assert (bucket.keys("fleet/train"), old_files(world)) == ([], [])

        world.remove("train")
        assert bucket.keys() == []


def send(world, attempt, data, offset=0, last=True):
    head = ForAgents(world.library, sources=None, set_workers=None)
    world.wait(head.write_outputs(AttemptKey("train", attempt), offset, data, last))


def restart(world):
    world.scheduler.restart("train")
    world.run(5)


def test_an_old_agents_outputs_are_replaced_only_by_whole_ones_and_repeated_parts_do_no_harm(world):
    tar = tar_of(FILES)
    world.start("train")
    send(world, 1, tar_of({"model": b"old"}))
    restart(world)
    for _ in range(2):
        send(world, 2, tar[:700], last=False)
    assert files_of_tar(world.tar("train")) == {"model": b"old"}

    world.restart_scheduler()
    with pytest.raises(Conflict, match="missing"):
        send(world, 2, tar[800:], offset=800)
    for _ in range(2):
        send(world, 2, tar[700:], offset=700)

    assert world.wait(ForAgents(world.library, None, None).read_outputs("train", 10)) == tar[10:]
    assert world.files(world.library.snapshot("train").tree) == IMPORTED
    world.collect(after=601)
    assert old_files(world) == []


def test_an_old_agents_replaced_attempt_cannot_overwrite_later_outputs(world):
    world.start("train")
    restart(world)
    later = world.save("train", Upload(model=b"later"), attempt=2)

    send(world, 1, tar_of(FILES))

    assert (world.library.snapshot("train").tree, old_files(world)) == (later.tree, [])


def test_an_old_agents_outputs_go_on_to_the_bucket(world_with_bucket):
    world = world_with_bucket
    world.start("train")

    send(world, 1, tar_of(FILES))

    assert len(world.stored()) == 2


def test_an_old_agent_is_told_of_a_full_disk_by_the_error_that_it_knows(world, monkeypatch):
    world.start("train")
    monkeypatch.setattr(world.library.storeroom, "room_on_disk", lambda: 0)

    with pytest.raises(StoreError, match="nearly full"):
        send(world, 1, tar_of(FILES))
