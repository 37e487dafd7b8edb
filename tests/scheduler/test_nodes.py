import pytest

from rayfleet.errors import Conflict, InvalidInput
from rigs.catalog import HEAD, TYPES, worker_type
from rigs.world import World


def workers(world):
    return [(node["name"], node["state"]) for node in world.scheduler.nodes() if not node["head"]]


def test_a_node_stays_while_its_action_sleeps_and_goes_after_it(world):
    (id,) = world.submit({"gpu_memory": "4GiB"})
    world.run(200)
    world.finish(id)
    assert workers(world) == [(None, "ready")]
    world.run(30)
    assert (workers(world), world.launched.total()) == ([], 1)


def test_stopping_the_only_pending_action_withdraws_its_claim(world):
    (id,) = world.submit({"gpu_memory": "4GiB"})
    world.run(2)
    world.scheduler.stop(id)
    world.run(1)
    assert world.scheduler.claim_wishes() == {}


def test_a_type_that_proved_too_small_is_not_launched_again_even_after_a_restart():
    world = World([HEAD, worker_type("liar", [24], 0.5), worker_type("honest", [24], 2.0)])
    world.real_card_mib["liar"] = 12 * 1024
    (id,) = world.submit({"gpu_memory": "20GiB"})
    world.run(60)
    assert world.scheduler.action(id)["node"].startswith("honest")
    world.restart_scheduler()
    world.submit({"gpu_memory": "20GiB"})
    world.run(60)
    assert +world.launched == {"liar": 1, "honest": 2}


def test_a_shortage_moves_on_to_the_next_type_and_why_gives_the_cause(world):
    world.shortages = {"small": "InsufficientInstanceCapacity", "big": "VcpuLimitExceeded"}
    (id,) = world.submit({"gpu_memory": "4GiB"})
    world.run()
    assert "InsufficientInstanceCapacity" in world.scheduler.why(id)
    del world.shortages["big"]
    world.run()
    assert world.scheduler.action(id)["node"].startswith("big")


def test_a_claim_whose_node_went_to_plain_ray_work_is_planned_again():
    world = World([HEAD, worker_type("cheap", [16], 0.5, max_workers=1), worker_type("dear", [16], 2.0)])
    (id,) = world.submit({"gpu_memory": "4GiB"})
    world.run(3)
    world.workers()[0].plain_work = True
    world.run(100)
    assert world.scheduler.action(id)["node"].startswith("dear")


def test_a_lost_node_requeues_without_a_retry_unless_told_to_fail(world):
    again, once = world.submit({"gpu_memory": "4GiB"}, {"gpu_memory": "4GiB", "on_node_loss": "fail"})
    world.run()
    world.destroy(world.workers()[0])
    world.run()
    assert world.scheduler.state(again) == ("running", 2)
    assert world.states(once) == ["failed"]
    assert "was lost" in world.scheduler.why(once)


def test_a_cut_off_node_is_terminated_before_its_action_runs_elsewhere(world):
    (id,) = world.submit({"gpu_memory": "4GiB"})
    world.run()
    (vm,) = world.workers()
    vm.cut_off, vm.alive, world.cloud_down_until = True, False, world.now + 200
    world.run(190)
    assert (world.scheduler.state(id), world.machine_orders.terminate) == (("running", 1), [vm.id])
    world.run(40)
    assert [(other is vm, key.number) for other, key in world.processes()] == [(False, 2)]


def test_a_node_that_returns_stops_its_stale_attempts_before_it_takes_new_ones(world):
    (id,) = world.submit({"gpu_memory": "10GiB"})
    world.run()
    (vm,) = world.workers()
    world.store.write("DELETE FROM actions")  # as if the store had been moved away
    world.restart_scheduler()
    (new,) = world.submit({"gpu_memory": "10GiB"})
    world.tick()
    world.listen(vm.id)
    world.send(vm.id)
    assert [(key.action, process.stopping) for key, process in vm.processes.items()] == [(id, True)]
    world.run(5)
    assert [key.action for key in vm.processes] == [new]


@pytest.mark.parametrize("restart", [World.restart_scheduler, World.restart_head])
def test_after_a_restart_actions_go_on_and_nothing_is_bought_or_released(world, restart):
    (id,) = world.submit({"gpu_memory": "4GiB"})
    world.run()
    restart(world)
    (new,) = world.submit({"gpu_memory": "4GiB"})
    world.run(60)
    assert [world.scheduler.state(each) for each in (id, new)] == [("running", 1)] * 2
    assert world.launched.total() == 1


def test_a_spot_notice_signals_and_requeues_elsewhere(world):
    (id,) = world.submit({"gpu_memory": "4GiB"})
    world.run()
    (vm,) = world.workers()
    vm.notice = "terminate"
    world.run(30)
    view = world.scheduler.action(id)
    assert (view["state"], view["attempt"], vm.id in world.vms) == ("running", 2, False)
    assert "reclaimed" in view["attempts"][0]["reason"]


@pytest.mark.parametrize("keep", [{"keep_for": 100}, {"idle": 100}])
def test_an_added_node_is_kept_for_its_lease_or_its_own_idle_time(world, keep):
    world.scheduler.add_node("small", "dev", **keep)
    world.run(90)
    assert workers(world) == [("dev", "ready")]
    world.run(60)
    assert workers(world) == []


def test_a_named_node_is_stopped_restarted_drained_and_deleted(world):
    world.scheduler.add_node("small", "dev")
    (id,) = world.submit({"node": "dev"})
    world.run()
    machine = world.scheduler.action(id)["node"]
    for operation, state, action in [
        ("stop", "stopped", "pending"),
        ("restart", "ready", "running"),
        ("restart", "ready", "running"),
        ("drain", "draining", "pending"),
    ]:
        world.scheduler.operate_node(operation, "dev")
        world.run(40)
        assert (workers(world), world.states(id)) == ([("dev", state)], [action]), operation
        assert [vm.id for vm in world.workers()] == [machine]
    world.scheduler.operate_node("delete", "dev")
    world.run()
    assert (workers(world), world.states(id)) == ([], ["failed"])


def test_adding_a_node_respects_the_limits():
    world = World(TYPES, {"max_hourly_cost": 2.2})
    world.scheduler.add_node("big", "a")
    with pytest.raises(Conflict, match="max_workers of 1"):
        world.scheduler.add_node("big")
    with pytest.raises(Conflict, match="max_hourly_cost"):
        world.scheduler.add_node("small")
    with pytest.raises(Conflict, match="taken"):
        world.scheduler.add_node("small", "a")
    with pytest.raises(InvalidInput, match="did you mean 'small'"):
        world.scheduler.add_node("smal")


def test_a_dry_run_prices_the_launches_and_launches_nothing(world):
    specs = [{"command": "x", "gpu_memory": size} for size in ("5GiB", "5GiB", "5GiB")]
    preview = world.scheduler.dry_run(specs)
    world.run()
    assert (preview["launches"], preview["hourly_cost"]) == ({"small": 1}, 0.53)
    assert (world.scheduler.actions(), world.workers()) == ([], [])


def test_the_lines_of_the_bill_add_up_to_the_time_rented(world):
    ids = world.submit({"gpu_memory": "8GiB", "project": "a"}, {"gpu_memory": "4GiB", "project": "b"})
    world.run(360)
    for id in ids:
        world.finish(id)
    world.run(40)
    cost = world.scheduler.cost("project")
    lines = {line["key"]: line["dollars"] for line in cost["lines"]}
    assert cost["total"] == pytest.approx(0.53 * 385 / 3600, rel=0.03) == sum(lines.values())
    assert lines["a"] == pytest.approx(world.scheduler.action(ids[0])["cost"])
    assert lines["a"] == pytest.approx(2 * lines["b"], rel=0.03)


def test_removing_a_type_that_a_claim_waits_for_moves_on_to_another(world):
    (id,) = world.submit({"gpu_memory": "4GiB"})
    world.tick()
    world.change_types([HEAD, TYPES[2]])
    world.run()
    assert world.scheduler.action(id)["node"].startswith("big")


def test_a_node_from_before_its_type_changed_says_nothing_of_the_new_ones():
    world = World([HEAD, worker_type("gpu", [16])])
    (old,) = world.submit({"gpu_memory": "4GiB"})
    world.run()
    world.change_types([HEAD, worker_type("gpu", [24])])
    world.run()
    (new,) = world.submit({"gpu_memory": "20GiB"})
    world.run()
    assert [world.scheduler.state(id) for id in (old, new)] == [("running", 1)] * 2
    world.finish(old)
    assert [vm.cards[0].capacity_mib for vm in world.workers()] == [24 * 1024]


def test_a_named_node_may_take_minutes_to_rejoin_a_restarted_head(world):
    world.scheduler.add_node("small", "dev")
    world.run()
    (vm,) = world.workers()
    world.restart_head()
    vm.cut_off = True
    world.run(200)
    vm.cut_off = False
    world.run()
    assert (workers(world), world.workers()) == ([("dev", "ready")], [vm])


def test_a_stopped_node_comes_back_after_its_lease_with_the_action_that_names_its_id(world):
    world.scheduler.add_node("small", "dev", keep_for=30)
    world.run()
    (vm,) = world.workers()
    (id,) = world.submit({"node": vm.id})
    world.scheduler.operate_node("stop", "dev")
    world.run(60)
    world.scheduler.operate_node("restart", "dev")
    world.run()
    assert (world.states(id), world.workers()) == (["running"], [vm])


def test_a_spare_that_is_slow_to_resume_is_waited_for(world):
    (first,) = world.submit({})
    world.run()
    world.finish(first)
    world.run(10)
    (vm,) = world.workers()
    world.stop(vm)
    world.run(1)
    vm.stopped, vm.cut_off, vm.launched_at = False, True, world.now + 100
    world.submit({})
    world.run(100)
    assert (workers(world), world.launched.total()) == ([(None, "starting")], 1)


def test_a_silent_agent_costs_no_running_action_but_its_node_can_be_deleted(world):
    (id,) = world.submit({})
    world.run()
    (vm,) = world.workers()
    vm.cut_off = True
    world.run(1500)
    assert (world.scheduler.state(id), world.workers()) == (("running", 1), [vm])
    world.scheduler.operate_node("delete", vm.id)
    world.run()
    assert (world.scheduler.state(id), vm.id in world.vms) == (("running", 2), False)


def test_a_type_whose_agent_never_starts_is_paused_and_why_says_so(world):
    world.listen = lambda node: None
    (id,) = world.submit({"node": "small"})
    world.run(600)
    assert world.launched.total() == 1
    assert "its agent did not answer" in world.scheduler.why(id)


def test_an_action_whose_node_went_while_it_waited_for_another_fails(world):
    world.scheduler.add_node("small", "dev", keep_for=30)
    first, second = world.submit({"name": "first", "node": "big"}, {"after": "first", "node": "dev"})
    world.run(100)
    world.finish(first)
    assert world.scheduler.why(second) == "It failed: node dev, which it asks for, is gone."


def test_one_listing_that_omits_a_node_which_still_answers_requeues_nothing(world):
    (id,) = world.submit({})
    world.run()
    world.report.machines.pop()
    world.tick()
    assert world.scheduler.state(id) == ("running", 1)


def test_an_added_node_answers_to_the_name_that_it_was_given(world):
    name = world.scheduler.add_node("small")
    world.run()
    (id,) = world.submit({"node": name})
    assert (workers(world), world.states(id)) == ([(name, "ready")], ["starting"])
