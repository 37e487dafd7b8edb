"""Which machines the bill charges to plain Ray work."""

from dataclasses import replace

import pytest

from rigs.catalog import HEAD, worker_type
from rigs.world import World

DEAR = worker_type("dear", [16], price=3600, max_workers=1)  # a dollar a second


class DatedWorld(World):
    """Its cloud says when each machine was launched, as the real ones do."""

    def _list_machines(self):
        report = super()._list_machines()
        machines = [replace(each, launched_at=self.vms[each.id].launched_at) for each in report.machines]
        return replace(report, machines=machines)


def lines(world):
    return {line["key"]: line["dollars"] for line in world.scheduler.cost()["lines"]}


def settled_world(type=DEAR):
    world = DatedWorld((HEAD, type))
    world.run(40)
    return world


def test_a_node_that_plain_ray_had_rented_is_its_own_from_boot_to_end():
    world = World((HEAD, DEAR))
    world.plain_demand["dear"] = 1
    world.run(30)
    world.workers()[0].plain_work = False
    world.run(30)

    assert world.workers() == []
    assert lines(world) == {"plain Ray": pytest.approx(42, abs=3), "idle": 0}


def test_so_is_one_that_it_is_never_seen_to_use():
    world = settled_world()
    world.plain_demand["dear"] = 1
    world.run(2)
    world.plain_demand.clear()
    world.run(30)

    assert lines(world)["plain Ray"] > 10 and lines(world)["idle"] == 0


def test_a_node_that_passes_from_the_fleet_to_plain_ray_is_billed_to_each_in_turn():
    world = settled_world()
    world.submit({"id": "a", "gpu_memory": "16GiB"})
    world.run(30)
    world.finish("a")
    world.plain_demand["dear"] = 1
    world.run(50)

    bill = lines(world)
    assert world.launched["dear"] == 1
    assert bill["a"] > 20 and bill["plain Ray"] > 30 and bill["idle"] > 10
    assert sum(bill.values()) == pytest.approx(world.scheduler.cost()["total"])


@pytest.mark.parametrize("min_workers", [0, 1])
def test_neither_min_workers_nor_the_machine_of_a_withdrawn_claim_is_plain_rays(min_workers):
    world = settled_world(replace(DEAR, min_workers=min_workers))
    for vm in world.workers():
        world.destroy(vm)
    if not min_workers:
        world.submit({"id": "a", "gpu_memory": "16GiB"})
        world.run(2)
        world.scheduler.stop("a")
    world.run(40)

    assert list(lines(world)) == ["idle"] and lines(world)["idle"] > 10
