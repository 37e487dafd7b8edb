"""Shared environments are a cache: they outlive the scheduler, but never cost a result."""

import pytest

import rayfleet
from rayfleet.errors import NoRoom
from rayfleet.specs.units import MIB
from rayfleet_actors.head.artifacts.environments import KEPT_SECONDS
from rayfleet_actors.head.artifacts.layout import object_name
from rayfleet_actors.head.store import backup, packing
from rayfleet_actors.head.store.database import HEAD_FOLDER
from rayfleet_actors.protocol.environments import CLAIM_SECONDS, EnvironmentClaim, EnvironmentOffer
from rigs.fleet import InProcessFleet
from rigs.library import HOUR, LibraryWorld, Upload
from rigs.packages import ON_THIS_PYTHON, Index
from rigs.waiting import until

BUILD = EnvironmentOffer(may_build=True)
WAIT = EnvironmentOffer()


def of_size(mib, letter):
    return Upload(file=letter.encode() * int(mib * MIB))


@pytest.fixture
def small(tmp_path):
    with LibraryWorld(tmp_path, retention={"size": "3MiB"}) as world:
        yield world


def claim(world, node="a", key="torch"):
    return world.library.environments.claim(EnvironmentClaim(key, node, "small"))


def send(world, upload):
    world.wait(world.library.collector.make_room_for_environment(upload.summary.size))
    for name in world.wait(world.library.offer_objects(upload.sizes, is_environment=True)):
        world.objects.write(object_name(name), upload.contents[name])
    return upload


def commit(world, upload):
    world.wait(world.library.commit_tree(send(world, upload).manifest, is_environment=True))
    return upload


def share(world, upload, key="torch"):
    commit(world, upload)
    world.library.environments.keep(EnvironmentClaim(key, "a", "small"), upload.tree, for_its_type=False)
    return upload


def test_one_node_builds_until_it_falls_silent(world):
    assert [claim(world, "a"), claim(world, "b")] == [BUILD, WAIT]
    world.now += CLAIM_SECONDS - 1
    assert claim(world, "a") == BUILD
    world.now += CLAIM_SECONDS - 1
    assert claim(world, "b") == WAIT
    world.now += 2
    assert [claim(world, "b"), claim(world, "a")] == [BUILD, WAIT]


def test_after_a_build_that_gave_nothing_no_node_waits_for_another(world):
    claim(world, "a")
    world.library.environments.release(EnvironmentClaim("torch", "a", "small"), for_all=True)

    assert [claim(world, node) for node in "bc"] == [BUILD, BUILD]


def test_an_environment_outlives_the_scheduler_and_goes_a_week_after_its_last_use(world):
    stored = share(world, Upload(torch=b"torch"))

    for _ in range(2):
        world.restart_scheduler()
        world.collect(after=KEPT_SECONDS - HOUR)
        assert claim(world, "b") == EnvironmentOffer(stored.tree) and world.has(stored)
    world.collect(after=KEPT_SECONDS + 1)

    assert claim(world, "b") == BUILD and world.stored() == set()


def test_of_two_builds_the_first_stays(world):
    first = share(world, Upload(torch=b"first"))
    share(world, Upload(torch=b"second"))
    world.collect(after=HOUR)

    assert claim(world).tree == first.tree and world.stored() == first.sizes.keys()


@pytest.mark.parametrize("store", [share, commit, send])
def test_an_environment_goes_before_any_result_even_while_it_is_uploaded(small, store):
    old = small.ended("old", of_size(1, "o"))
    small.now += 2 * HOUR
    environment = store(small, of_size(1.5, "e"))

    new = small.ended("new", of_size(1, "n"))

    assert small.has(old) and small.has(new) and not small.has(environment)
    assert claim(small) == BUILD


def test_a_committed_environment_waits_to_be_kept_while_there_is_room(world):
    world.now += 2 * HOUR  # as no real clock is within an hour of zero
    environment = commit(world, Upload(torch=b"torch"))

    world.collect(after=60)

    assert world.find(environment.tree)


def test_an_upload_keeps_its_hour_when_an_environment_has_the_same_tree(small):
    awaited = small.commit(of_size(1.4, "a"))
    commit(small, awaited)

    with pytest.raises(NoRoom):
        small.put(of_size(2, "n"))

    assert small.has(awaited)


def test_no_result_goes_for_an_environment_and_no_environment_in_vain(small):
    old = small.ended("old", of_size(1.5, "o"))
    kept = share(small, of_size(1, "k"), key="kept")
    small.now += 2 * HOUR

    with pytest.raises(NoRoom, match=r"retention\.size"):
        share(small, of_size(2, "e"))
    with pytest.raises(NoRoom):
        small.wait(small.library.offer_objects(of_size(2, "e").sizes, is_environment=True))

    assert small.has(old) and small.has(kept)


def test_the_least_recently_used_environment_makes_room_for_a_new_one(small):
    used, unused = (share(small, of_size(1, letter), key=letter) for letter in "uv")
    small.now += HOUR
    claim(small, key="u")
    small.now += HOUR

    new = share(small, of_size(1.5, "n"))

    assert small.has(used) and small.has(new) and not small.has(unused)


def test_a_damaged_environment_is_deleted_at_once_but_for_what_a_result_has_too(world):
    result = world.ended("train", Upload(model=b"common"))
    stored = share(world, Upload(torch=b"torch", other=b"common"))
    world.find(stored.tree)

    world.wait(world.library.collector.discard_environment(stored.tree))

    assert world.stored() == result.sizes.keys() and claim(world) == BUILD


def test_a_backup_leaves_out_what_only_environments_have_and_nobody_misses_it(world, caplog):
    result = world.ended("train", Upload(model=b"common"))
    stored = share(world, Upload(torch=b"torch", other=b"common"))

    packed = {entry.name.rpartition("/")[2] for entry in packing.contents(world.folder)}
    assert packed & world.stored() == result.sizes.keys()

    world.objects.delete([object_name(name) for name in world.stored() - packed])
    world.wait(world.library.take_stock())
    assert "missing" not in caplog.text and world.find(stored.tree) is None


def test_just_after_a_restore_an_upload_sends_what_the_backup_left_out(tmp_path):
    with LibraryWorld(tmp_path / "old") as old:
        share(old, Upload(torch=b"common"))
        backup.save(old.folder, tmp_path / backup.RESTORE_FILE, final=False)
    backup.restore(tmp_path)

    with LibraryWorld(tmp_path / HEAD_FOLDER) as new:
        result = new.ended("train", Upload(model=b"common"))

        assert new.has(result)


@pytest.mark.slow
def test_an_environment_travels_through_a_bucket_and_past_a_restart(tmp_path, s3_bucket, monkeypatch):
    monkeypatch.setenv("PATH", ON_THIS_PYTHON.path)
    with InProcessFleet(tmp_path, fleet={"storage": s3_bucket.setting}) as rig, Index() as index:
        for name, value in (rig.environment | {"PIP_INDEX_URL": index.url}).items():
            monkeypatch.setenv(name, value)
        index.add("tiny")

        def printed_on(node):
            with rayfleet.connect() as fleet:
                action = fleet.submit("tiny", requirements=["tiny"], node=node)
                action.wait(60)
                return "".join(action.logs()).strip()

        assert printed_on("small") == "1.0"
        until(lambda: rig.call(rig.runtime.library.environments.oldest_first))
        rig.restart_scheduler()
        index.add("tiny", "2.0")

        assert printed_on("big") == "1.0"
