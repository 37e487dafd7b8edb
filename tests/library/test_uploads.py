"""Offers, commits, snapshots and code."""

import asyncio
import gc
import itertools
import time

import pytest

from rayfleet.errors import Conflict, InvalidInput, LimitExceeded, NotFound, Unavailable
from rayfleet.storage.manifests import PIECE_BYTES, Entry, Manifest, Piece, digest_of
from rayfleet_actors.head.artifacts.layout import object_name
from rayfleet_actors.head.artifacts.library import MOST_OBJECTS
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.library import HOUR, Upload

FIRST = Upload(model=b"first", vocabulary=b"shared")
SECOND = Upload(model=b"second", vocabulary=b"shared")
MODEL = digest_of(b"first")


def test_only_what_is_not_there_yet_is_sent_and_each_object_counts_once(world):
    world.commit(FIRST)

    assert world.put(SECOND) == {digest_of(b"second"), SECOND.manifest}
    assert world.files(FIRST.tree) == {"outputs/model": b"first", "outputs/vocabulary": b"shared"}
    assert world.library.usage() == (sum((FIRST.sizes | SECOND.sizes).values()), None)


def test_an_upload_that_broke_off_is_resumed_hours_later_by_another_scheduler(world):
    world.wait(world.library.offer_objects(FIRST.sizes))
    world.objects.write(object_name(MODEL), b"first")
    world.restart_scheduler()
    world.collect(after=5 * HOUR)

    assert world.put(FIRST) == FIRST.sizes.keys() - {MODEL}


@pytest.mark.parametrize("arrived", [None, b"fir", b"first and more"])
def test_a_tree_is_refused_while_an_object_has_not_arrived_whole(world, arrived):
    world.put(FIRST)
    world.objects.delete([object_name(MODEL)])
    if arrived:
        world.objects.write(object_name(MODEL), arrived)

    with pytest.raises(Conflict, match=MODEL):
        world.wait(world.library.commit_tree(FIRST.manifest))

    assert world.find(FIRST.tree) is None
    assert world.put(FIRST) == {MODEL}


def test_a_manifest_that_is_absent_forged_or_no_manifest_is_refused(world):
    world.objects.write(object_name(FIRST.manifest), SECOND.contents[SECOND.manifest])
    world.objects.write(object_name(MODEL), b"first")

    with pytest.raises(Conflict, match="has not arrived"):
        world.wait(world.library.commit_tree(SECOND.manifest))
    with pytest.raises(InvalidInput, match="does not match"):
        world.wait(world.library.commit_tree(FIRST.manifest))
    with pytest.raises(InvalidInput, match="not valid"):
        world.wait(world.library.commit_tree(MODEL))


@pytest.mark.parametrize(
    "sizes",
    [{"../fleet.db": 1}, {"A" * 64: 1}, {"a" * 64 + "\n": 1}, {"a" * 64: -1}, {"a" * 64: 2**70}, {MODEL: 6}],
)
def test_an_offer_with_a_bad_name_or_size_changes_nothing(world, sizes):
    world.commit(FIRST)
    before = world.library.usage()

    with pytest.raises(InvalidInput):
        world.wait(world.library.offer_objects({"b" * 64: 1} | sizes))

    assert world.library.usage() == before


def test_one_call_takes_a_limited_number_of_objects(world):
    with pytest.raises(LimitExceeded, match="at most 10000"):
        world.wait(world.library.locate_objects([MODEL] * (MOST_OBJECTS + 1)))


def test_an_object_that_was_only_offered_cannot_be_located(world):
    world.wait(world.library.offer_objects(FIRST.sizes))

    with pytest.raises(NotFound):
        world.get(MODEL)


def test_a_late_or_repeated_snapshot_does_not_replace_a_newer_one(world):
    world.start("train")
    world.save("train", SECOND, sequence=2)
    world.save("train", FIRST, sequence=1)
    world.save("train", SECOND, sequence=2)
    world.collect()

    assert world.library.snapshot("train") == SECOND.snapshot(sequence=2)
    assert world.stored() == SECOND.sizes.keys()


def test_an_attempt_may_save_until_a_later_one_is_placed(world):
    world.ended("train")
    world.shortages.update(dict.fromkeys(world.config.catalog, "none left"))
    world.run(400)
    world.scheduler.restart("train")
    world.save("train", FIRST, sequence=1)
    world.shortages.clear()
    world.run(300)

    world.save("train", SECOND, sequence=2)

    assert world.scheduler.state("train") == ("running", 2)
    assert world.library.snapshot("train").tree == FIRST.tree


def test_a_snapshot_of_an_unknown_attempt_is_put_off_during_a_takeover_and_then_refused(world):
    world.start("train")
    world.copy_store()
    world.lose_head()

    for action, attempt in [("other", 1), ("train", 2)]:
        with pytest.raises(Unavailable, match="taking over"):
            world.save(action, FIRST, attempt)
    world.run(600)
    with pytest.raises(NotFound):
        world.save("other", FIRST)


def test_a_snapshot_waits_for_the_adoption_of_an_attempt_that_the_copy_shows_as_waiting(world_with_bucket):
    world = world_with_bucket
    world.submit({"id": "train", "gpus": 1})
    world.copy_store()
    world.run()
    world.lose_head()

    with pytest.raises(Unavailable, match="taking over"):
        world.save("train", FIRST)
    world.run()
    world.save("train", FIRST)
    assert world.library.snapshot("train").tree == FIRST.tree


def test_a_snapshot_needs_a_committed_tree(world):
    world.start("train")

    with pytest.raises(Conflict, match="upload them again"):
        world.wait(world.library.save_snapshot(AttemptKey("train", 1), FIRST.snapshot()))


def test_nothing_is_acknowledged_before_the_copy_has_it_even_when_repeated(world):
    async def refuse():
        raise Unavailable("the bucket is away")

    world.start("train")
    world.save("train", FIRST)
    world.copied = refuse

    with pytest.raises(Unavailable):
        world.wait(world.library.save_snapshot(AttemptKey("train", 1), FIRST.snapshot()))
    with pytest.raises(Unavailable):
        world.commit(SECOND)
    with pytest.raises(Unavailable):
        world.write_code(b"code")


def test_code_is_kept_while_it_is_named_or_fresh(world):
    used, unused, of_a_service = map(world.write_code, (b"used", b"unused", b"service"))
    world.inventory.keepers.append(lambda: {of_a_service})
    world.ended("train", code=used)
    world.now += 7 * HOUR
    fresh = world.write_code(b"fresh")

    world.collect()

    assert list(map(world.library.has_code, (used, unused, of_a_service, fresh))) == [True, False, True, True]
    assert world.wait(world.library.code.read(used, 1)) == b"sed"
    with pytest.raises(NotFound, match="submit it again"):
        world.wait(world.library.code.read(unused, 0))


def test_code_that_does_not_match_its_digest_leaves_nothing_behind(world):
    async def parts():
        yield b"other"

    with pytest.raises(InvalidInput, match="SHA-256"):
        world.wait(world.library.write_code(f"sha256:{MODEL}", parts()))

    assert (world.stored(), list((world.folder / "drafts/code").iterdir())) == (set(), [])


@pytest.mark.slow
def test_a_terabyte_is_committed_and_freed_in_small_steps(world, monkeypatch, request):
    gc.disable()  # or one step would pay for collecting what all the earlier tests have left
    request.addfinalizer(gc.enable)
    names = [digest_of(str(number).encode()) for number in range(65_536)]
    pieces = tuple(Piece(name, name, 0, PIECE_BYTES) for name in names)
    data = Manifest((Entry(".", "file", pieces=pieces),), dict.fromkeys(names, PIECE_BYTES)).dump()
    manifest = digest_of(data)
    world.objects.write(object_name(manifest), data)
    monkeypatch.setattr(world.objects, "size", lambda name: len(data) if manifest in name else PIECE_BYTES)
    turns = []

    async def watched(work):
        task = asyncio.ensure_future(work)
        while not task.done():
            turns.append(time.thread_time())
            await asyncio.sleep(0.001)
        await task

    world.wait(watched(world.library.commit_tree(manifest)))
    assert world.library.usage().kept == 2**40 + len(data)
    world.now += 7 * HOUR
    world.wait(watched(world.library.tidy()))

    assert world.library.usage().kept == 0
    steps = [later - earlier for earlier, later in itertools.pairwise(turns)]
    assert max(steps) < sum(steps) / 20
