"""What the scheduler makes of the environments that nodes have, or are uploading."""

from dataclasses import replace

import pytest

from rayfleet.specs.action import ActionSpec
from rayfleet_actors.protocol.environments import environment_name
from rigs.world import World

WITH_TORCH = {"gpu_memory": "1GiB", "requirements": ["torch"]}


@pytest.mark.parametrize("holder", [0, 1])
def test_the_node_that_has_the_environment_is_preferred(holder):
    world = World(fleet={"linger": 1000})
    world.submit({"gpu_memory": "10GiB", "node": "small"}, {"gpu_memory": "12GiB", "node": "small"})
    world.run(30)
    vm = world.workers()[holder]
    user = world.scheduler.actions()[0]["user"]
    vm.cached = [environment_name(ActionSpec.parse(WITH_TORCH), user)]
    world.run(1)

    (id,) = world.submit(WITH_TORCH)

    assert world.scheduler.action(id)["node"] == vm.id


def test_an_empty_node_is_kept_until_its_upload_has_ended(monkeypatch):
    world = World(fleet={"linger": 10})
    (id,) = world.submit(WITH_TORCH)
    world.run(30)
    (vm,) = world.workers()
    usual = vm.report

    def while_uploading(**options):
        report = usual(**options)
        return replace(report, node=replace(report.node, is_sharing=True))

    with monkeypatch.context() as uploading:
        uploading.setattr(vm, "report", while_uploading)
        world.run(1)
        world.finish(id)
        world.run(300)
        assert world.workers() == [vm]
    world.run(300)

    assert world.workers() == []
