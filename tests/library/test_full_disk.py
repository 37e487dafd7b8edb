"""The head on a real, small file system."""

import os
import shutil
import sys

import pytest

import rayfleet
from rayfleet.errors import NoRoom, StoreError
from rayfleet.specs.units import MIB
from rayfleet_actors.head.artifacts.disk import BALLAST_FILE
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.disks import fill, small_disk
from rigs.fleet import InProcessFleet
from rigs.library import HOUR, LibraryWorld, Upload
from rigs.waiting import until

pytestmark = pytest.mark.slow

DISK = 40 * MIB
SLEEP = ["sleep", "600"]


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path / "head", DISK) as disk:
        yield disk


def free(disk):
    return shutil.disk_usage(disk).free


def workers(rig):
    return [node for node in rig.agents if not node.startswith("head")]


def test_a_loud_log_stops_first_then_data_and_the_store_still_has_room(disk):
    with LibraryWorld(disk) as world:
        world.start("train")
        with pytest.raises(StoreError, match="nearly full"):
            for number in range(1, 100):
                world.logs.append(AttemptKey("loud", number), 0, bytes(MIB))
        assert free(disk) >= DISK // 5

        world.logs.append(AttemptKey("quiet", 1), 0, b"still heard\n")
        world.save("train", Upload(model=bytes(3 * MIB)))
        with pytest.raises(NoRoom, match=r"no room for 3MiB more: the head's disk .* `rayfleet rm`"):
            world.put(Upload(model=os.urandom(3 * MIB)))
        assert free(disk) >= DISK // 10


def test_a_full_disk_costs_no_result_but_does_cost_what_nothing_names(disk):
    with LibraryWorld(disk) as world:
        result = world.ended("old", Upload(model=os.urandom(15 * MIB)))
        abandoned = Upload(model=os.urandom(15 * MIB))
        world.put(abandoned)
        world.now += 2 * HOUR

        world.commit(Upload(model=os.urandom(15 * MIB)))
        with pytest.raises(NoRoom):
            world.put(abandoned)

        assert world.has(result)


def test_uploads_under_way_are_not_promised_the_same_room_and_what_has_arrived_counts_once(disk):
    with LibraryWorld(disk) as world:
        world.put(Upload(part=os.urandom(15 * MIB)))
        world.wait(world.library.offer_objects({"a" * 64: 15 * MIB}))

        with pytest.raises(NoRoom):
            world.wait(world.library.offer_objects({"b" * 64: 15 * MIB}))


def test_a_loud_action_can_be_stopped_and_is_told_that_its_log_was_cut(tmp_path, disk):
    loud = [sys.executable, "-c", "import time\nfor _ in range(60_000): print('x' * 999)\ntime.sleep(600)"]
    with InProcessFleet(tmp_path) as rig, rayfleet.connect(rig.url, token=rig.token) as fleet:
        action = fleet.submit(command=loud)
        [notice] = until(lambda: rig.call(rig.scheduler.action, action.id)["notices"])

        action.stop()

        until(lambda: rig.call(rig.scheduler.action, action.id)["state"] == "stopped")
        assert free(disk) > DISK // 10
        assert "Part of its log is lost" in notice


def test_stopping_deleting_nodes_removing_and_pruning_work_on_a_disk_that_a_stranger_filled(tmp_path, disk):
    with InProcessFleet(tmp_path) as rig, rayfleet.connect(rig.url, token=rig.token) as fleet:
        action = fleet.submit(command=SLEEP, gpu_memory="1GiB")
        until(lambda: rig.call(rig.scheduler.action, action.id)["state"] == "running")
        [node] = workers(rig)

        def on_a_full_disk(step, *arguments):
            rig.call(rig.runtime.store.db.execute, "PRAGMA wal_checkpoint(TRUNCATE)")  # leaves no slack
            return rig.call(lambda: (fill(disk), step(*arguments))[1])

        on_a_full_disk(rig.scheduler.stop, action.id)
        until(lambda: rig.call(rig.scheduler.action, action.id)["state"] == "stopped")
        on_a_full_disk(rig.scheduler.operate_node, "delete", node)
        until(lambda: not workers(rig))
        on_a_full_disk(rig.scheduler.prune)
        assert on_a_full_disk(rig.runtime.remove, [action.id]) == [action.id]

        rig.stop_scheduler()
        filling = fill(disk)
        rig.start_scheduler()
        filling.unlink()
        until(lambda: (disk / BALLAST_FILE).stat().st_size == int(DISK * 0.08))


def test_a_removal_that_needs_more_than_a_slice_gets_the_whole_ballast(tmp_path, disk):
    with InProcessFleet(tmp_path) as rig:
        [first] = rig.call(rig.scheduler.submit, [{"command": SLEEP}])
        ids = rig.call(rig.scheduler.submit, [{"command": SLEEP, "after": [first]}] * 1500)
        rig.call(rig.scheduler.stop, first)
        until(lambda: rig.call(rig.scheduler.state, ids[-1])[0] == "stopped")
        rig.call(rig.runtime.store.db.execute, "PRAGMA wal_checkpoint(TRUNCATE)")
        fill(disk)

        assert rig.call(rig.runtime.remove, ids) == ids
        assert not (disk / BALLAST_FILE).exists()
