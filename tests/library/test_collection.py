"""Collection spares all that is named or in use, and frees the rest."""

import asyncio
import threading

import pytest

from rayfleet.errors import StoreError, Unavailable
from rayfleet.storage.manifests import digest_of
from rayfleet_actors.head.artifacts.layout import object_name
from rayfleet_actors.head.store.database import SEAL_FILE
from rigs.library import HOUR, LibraryWorld, Upload

FIRST = Upload(model=b"first", vocabulary=b"shared")
SECOND = Upload(model=b"second", vocabulary=b"shared")
DAY = 24 * HOUR


def replace_first(world):
    world.start("train")
    world.save("train", FIRST, sequence=1)
    world.save("train", SECOND, sequence=2)


def test_a_replaced_snapshot_is_freed_at_once_but_for_what_the_new_one_shares(world):
    replace_first(world)

    world.wait(world.library.collector.free_what_was_let_go())

    assert world.stored() == SECOND.sizes.keys()
    assert world.library.usage().kept == sum(SECOND.sizes.values())


def test_a_replaced_snapshot_stays_for_as_long_as_its_download_goes_on(world):
    world.start("train")
    world.save("train", FIRST, sequence=1)
    world.find(FIRST.tree)
    world.save("train", SECOND, sequence=2)

    for _ in range(5):
        world.restart_scheduler()
        world.collect(after=300)
        assert world.get(digest_of(b"first")) == b"first"

    world.collect(after=601)
    assert world.stored() == SECOND.sizes.keys()


def test_an_upload_keeps_an_object_that_it_was_told_not_to_send(world):
    world.start("train")
    other = Upload(copy=b"first")
    world.commit(FIRST)
    assert world.put(other) == {other.manifest}

    world.save("train", FIRST, sequence=1)
    world.save("train", SECOND, sequence=2)
    world.collect()

    world.wait(world.library.commit_tree(other.manifest))
    assert world.files(other.tree) == {"outputs/copy": b"first"}


def test_inputs_stay_until_the_last_action_that_names_them_is_dropped(world):
    world.commit(FIRST)
    world.ended("early", inputs={"data": f"tree:{FIRST.tree}"})
    world.now += 20 * DAY
    world.ended("late", inputs={"data": f"tree:{FIRST.tree}"})

    for left in (["late"], []):
        world.now += 20 * DAY
        world.scheduler.prune()
        world.collect()
        assert (world.ids(), world.has(FIRST)) == (left, bool(left))


def test_a_tree_stays_while_a_service_names_it(world):
    world.commit(FIRST)
    world.inventory.keepers.append(lambda: {FIRST.tree})

    world.collect(after=DAY)

    assert world.has(FIRST)


def test_age_does_not_drop_an_action_whose_outputs_a_live_one_is_to_read(world):
    world.ended("prep", FIRST)
    world.start("slow")
    world.submit({"id": "train", "inputs": {"tokens": "action:prep"}, "after": ["slow"]})
    world.now += 40 * DAY

    world.scheduler.prune()
    world.collect()

    assert (world.ids(), world.has(FIRST)) == (["prep", "slow", "train"], True)


def test_nothing_is_deleted_while_the_copy_may_still_name_it(world):
    async def fenced():
        raise Unavailable("another head has taken over")

    replace_first(world)
    world.copied = fenced

    with pytest.raises(Unavailable):
        world.collect()

    assert world.has(FIRST)
    del world.copied
    world.restart_scheduler()
    world.collect()
    assert world.stored() == SECOND.sizes.keys()


def test_nothing_is_deleted_while_the_head_is_sealed(world):
    async def seal():
        (world.folder / SEAL_FILE).touch()

    replace_first(world)
    world.copied = seal

    with pytest.raises(StoreError):
        world.collect()

    assert world.has(FIRST)


def test_an_object_that_is_offered_while_it_is_being_deleted_is_asked_for_again(world, monkeypatch):
    replace_first(world)
    delete = world.objects.delete
    has_begun, may_end = threading.Event(), threading.Event()

    def slow_delete(names):
        has_begun.set()
        may_end.wait()
        delete(names)

    async def offer_meanwhile():
        collection = asyncio.create_task(world.library.tidy())
        await asyncio.to_thread(has_begun.wait)
        offer = asyncio.create_task(world.library.offer_objects(FIRST.sizes))
        await asyncio.sleep(0)
        may_end.set()
        await collection
        return await offer

    monkeypatch.setattr(world.objects, "delete", slow_delete)

    assert world.wait(offer_meanwhile()).keys() == {digest_of(b"first"), FIRST.manifest}


def test_an_object_whose_deletion_got_no_answer_is_not_relied_on_for_a_while(world, monkeypatch):
    def no_answer(names):
        raise Unavailable("timed out")

    replace_first(world)
    monkeypatch.setattr(world.objects, "delete", no_answer)
    with pytest.raises(Unavailable):
        world.collect()

    with pytest.raises(Unavailable, match="still be deleting"):
        world.put(FIRST)
    world.now += 61
    assert world.put(FIRST) == set()


def test_a_restored_head_takes_a_commit_of_objects_that_it_never_heard_of(world):
    world.start("train")
    world.copy_store()
    world.put(FIRST)
    world.lose_head()
    world.collect()

    world.wait(world.library.commit_tree(FIRST.manifest))

    assert world.files(FIRST.tree)["outputs/model"] == b"first"


def test_nothing_is_collected_while_a_restored_head_may_still_adopt_what_names_it(world_with_bucket):
    world = world_with_bucket
    world.commit(FIRST)
    world.now += DAY
    world.start("other")
    world.copy_store()
    world.start("train", inputs={"data": f"tree:{FIRST.tree}"})
    world.lose_head()

    world.collect()
    world.run(60)
    world.collect()

    assert world.states("train") == ["running"]
    assert world.has(FIRST)


def test_objects_that_the_store_does_not_know_are_announced_and_deleted_a_week_later(world, caplog):
    world.objects.write(object_name(digest_of(b"stray")), b"stray")
    world.objects.write("objects/notes.txt", b"not ours")

    world.wait(world.library.take_stock())

    assert world.scheduler.events(0)[-1]["data"] == {"objects": 1, "bytes": 5}
    assert "deleted in 7 days" in caplog.text
    world.collect(after=6 * DAY)
    assert len(world.stored()) == 2
    world.collect(after=2 * DAY)
    assert world.stored() == {"notes.txt"}


@pytest.mark.slow
def test_data_on_the_head_moves_to_a_bucket_that_is_added_later(tmp_path, s3_bucket):
    with LibraryWorld(tmp_path) as world:
        code = world.write_code(b"code")
        world.ended("train", FIRST, code=code)

    with LibraryWorld(tmp_path, storage=s3_bucket.setting) as world:
        assert world.library.has_code(code)
        assert world.files(FIRST.tree)["outputs/model"] == b"first"
        world.wait(world.library.move_in())
        assert world.stored() == {*FIRST.sizes, digest_of(b"code")}
        assert list((tmp_path / "data/objects").iterdir()) == []


@pytest.mark.slow
def test_a_bucket_that_is_taken_away_again_loses_nothing_that_was_still_on_the_head(
    tmp_path, s3_bucket, caplog
):
    with LibraryWorld(tmp_path) as world:
        world.ended("early", FIRST)
    with LibraryWorld(tmp_path, storage=s3_bucket.setting) as world:
        world.commit(SECOND)

    with LibraryWorld(tmp_path) as world:
        world.wait(world.library.move_in())

        assert "It is not moved" in caplog.text
        assert world.files(FIRST.tree)["outputs/model"] == b"first"
        assert world.find(SECOND.tree) is None
        assert world.put(SECOND) == {digest_of(b"second"), SECOND.manifest}
