"""A fleet whose agents are of different releases keeps working, and replaces those that fall short."""

from dataclasses import replace

from rayfleet_actors.protocol.versions import AGENT_ABILITIES, PROTOCOL
from rigs.catalog import HEAD, worker_type
from rigs.world import World

ALL_BUT_STREAMS = tuple(ability for ability in AGENT_ABILITIES if ability != "streams")


def workers(world):
    return [node for node in world.scheduler.nodes() if not node["head"]]


def upgrade_the_head(world, abilities=ALL_BUT_STREAMS):
    """Restart the scheduler, and have the agents that are there already fall behind it."""
    for vm in world.vms.values():
        vm.protocol = 1
        vm.abilities = abilities
    world.now += 1
    world.restart_scheduler()


def test_a_node_shows_the_protocol_of_its_agent_once_that_has_reported(world):
    world.submit({})
    world.run(4)
    assert [node["protocol"] for node in workers(world)] == [None]
    world.run()
    assert [node["protocol"] for node in workers(world)] == [PROTOCOL]


def test_an_older_agent_that_lacks_nothing_takes_new_work(world):
    world.submit({})
    world.run()
    upgrade_the_head(world, AGENT_ABILITIES)
    (new,) = world.submit({})
    world.run()

    assert world.states(new) == ["running"]
    assert [(node["protocol"], node["actions"], node["reason"]) for node in workers(world)] == [(1, 2, None)]


def test_a_node_whose_agent_lacks_an_ability_finishes_its_work_takes_no_more_and_is_ended(world):
    (old,) = world.submit({"gpu_memory": "1GiB"})
    world.run()
    (machine,) = world.workers()
    upgrade_the_head(world)
    (new,) = world.submit({"gpu_memory": "1GiB"})
    world.run(100)

    assert world.scheduler.state(old) == world.scheduler.state(new) == ("running", 1)
    assert world.scheduler.action(new)["node"] != machine.id
    (view,) = [node for node in workers(world) if node["id"] == machine.id]
    assert "lacks streams; it is replaced once it is empty" in view["reason"]

    world.finish(old)
    assert machine.id not in world.vms


def test_at_max_workers_new_work_waits_for_the_replacement():
    world = World([HEAD, worker_type("only", [16], max_workers=1)])
    (old,) = world.submit({})
    world.run()
    upgrade_the_head(world)
    (new,) = world.submit({})
    world.run()
    view = world.scheduler.action(new)
    assert view["reason_code"] == "node_closed"
    assert "lacks streams" in view["reason"]

    world.finish(old)
    world.run()
    assert world.states(old, new) == ["succeeded", "running"]
    assert [node["protocol"] for node in workers(world)] == [PROTOCOL]


def test_a_launch_that_was_not_delivered_before_the_upgrade_goes_to_another_node(world):
    world.submit({})
    world.run()
    (machine,) = world.workers()
    (undelivered,) = world.submit({})
    upgrade_the_head(world)
    world.run()

    view = world.scheduler.action(undelivered)
    assert (view["state"], view["attempts"][0]["reason_code"]) == ("running", "node_outdated")
    assert undelivered not in [key.action for key in machine.processes]


def test_a_node_that_a_user_added_is_replaced_under_its_name_for_the_rest_of_its_time(world):
    world.scheduler.add_node("small", "dev", keep_for=500)
    world.run()
    (before,) = workers(world)
    upgrade_the_head(world)
    (id,) = world.submit({"node": "dev"})
    world.run(40)

    (after,) = workers(world)
    assert after["id"] != before["id"]
    assert (after["name"], after["keep_until"], after["protocol"]) == ("dev", before["keep_until"], PROTOCOL)
    assert world.scheduler.state(id) == ("running", 1)


def test_an_added_node_that_is_drained_to_hasten_its_replacement_is_replaced(world):
    world.scheduler.add_node("small", "dev")
    (id,) = world.submit({"node": "dev"})
    world.run()
    upgrade_the_head(world)
    world.run(2)
    world.scheduler.operate_node("drain", "dev")
    world.run(40)

    assert world.scheduler.state(id) == ("running", 2)
    assert [(node["name"], node["protocol"]) for node in workers(world)] == [("dev", PROTOCOL)]


def test_if_new_nodes_also_come_with_an_older_agent_they_are_not_rented_for_ever():
    world = World([HEAD, worker_type("only", [16])])
    world.new_agents_abilities = ALL_BUT_STREAMS
    world.scheduler.add_node("only", "dev")
    (id,) = world.submit({})
    world.run(300)

    assert (world.launched.total(), world.workers()) == (1, [])
    assert "came with an older agent, which lacks streams" in world.scheduler.why(id)


def test_a_machine_that_ray_keeps_up_with_an_older_agent_is_not_claimed_again():
    world = World([HEAD, worker_type("only", [16], min_workers=1)])
    world.new_agents_abilities = ALL_BUT_STREAMS
    (id,) = world.submit({})
    world.run(300)

    states = [event["data"]["state"] for event in world.scheduler.events(0)]
    assert (states.count("claiming"), world.launched.total()) == (1, 2)
    assert "came with an older agent, which lacks streams" in world.scheduler.why(id)


def test_the_head_is_never_ended_for_its_agent():
    head = replace(worker_type("head", [16], max_workers=0), head=True)
    world = World([head])
    world.run(3)
    upgrade_the_head(world)
    (id,) = world.submit({})
    world.run()

    (view,) = world.scheduler.nodes()
    assert (view["state"], world.states(id)) == ("closed", ["pending"])
    assert "run `rayfleet up` again" in view["reason"]
