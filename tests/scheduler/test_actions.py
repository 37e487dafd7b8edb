import pytest

from rayfleet.errors import ActionTooLarge, Conflict, InvalidInput, LimitExceeded, NotFound
from rayfleet_actors.head.scheduler.actions import intake
from rayfleet_actors.protocol.messages import LogChunk
from rigs.catalog import HEAD, worker_type
from rigs.world import World


def test_the_same_id_and_spec_twice_is_one_action(world):
    assert world.submit({"id": "a", "gpu_memory": "1GiB"}) == world.submit({"id": "a", "gpu_memory": "1024m"})
    assert world.scheduler.counts()["pending"] == 1
    with pytest.raises(Conflict, match="another spec"):
        world.submit({"id": "a", "gpu_memory": "2GiB"})


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"gpu_memory": 6}, r"\[1\].gpu_memory: 6 has no unit"),
        ({"gpu_memory": "100GiB"}, "24GiB"),
        ({"gpu_memory": "40GiB"}, "With split: true"),
        ({"command": None}, r"\[1\].command: is required"),
        ({"volumes": ["data:/a"]}, "give an image"),
        ({"secrets": ["HF_TOKEN"]}, "rayfleet secret set HF_TOKEN"),
        ({"pool": "kubernetes"}, "provider.fleet.kubernetes"),
        ({"code": "sha256:" + "0" * 64}, "not on the head"),
        ({"after": "nobody"}, "no action 'nobody'"),
        ({"group": "alone"}, "submit them together"),
        ({"kind": "jupiter"}, "jupyter"),
    ],
)
def test_one_bad_action_refuses_its_whole_batch(world, bad, message):
    with pytest.raises(InvalidInput, match=message):
        world.submit({}, bad)
    world.run()
    assert world.scheduler.actions() == []
    assert not world.workers()


def test_a_full_queue_refuses_more_but_still_answers_a_repeat(world, monkeypatch):
    monkeypatch.setattr(intake, "MOST_LIVE", 2)
    world.submit({"id": "a"}, {"id": "b"})
    with pytest.raises(LimitExceeded, match="at most 2"):
        world.submit({"id": "c"})
    assert world.submit({"id": "b"}) == ["b"]


def test_a_failure_is_retried_as_often_as_asked_with_a_growing_pause(world):
    (id,) = world.submit({"retries": 3})
    world.run()
    world.finish(id, 3)
    world.finish(id, 3)
    world.run(2)
    ((vm, key),) = world.processes()
    world.exit(vm, key, 3)
    world.run(1)
    assert world.scheduler.why(id) == "Trying again in 2s, after exited with code 3."
    world.run(4)
    world.finish(id, 4)
    view = world.scheduler.action(id)
    assert (view["state"], view["attempt"], view["exit_code"]) == ("failed", 4, 4)
    assert [attempt["exit_code"] for attempt in view["attempts"]] == [3, 3, 3, 4]


def test_a_stopped_action_holds_its_slice_until_its_processes_are_gone():
    world = World([HEAD, worker_type("one", [16], max_workers=1)])
    first, second = world.submit({"gpu_memory": "10GiB"}, {"gpu_memory": "10GiB"})
    world.run()
    world.scheduler.stop(first)
    assert world.states(first, second) == ["running", "pending"]
    world.run(3)
    assert world.states(first, second) == ["stopped", "running"]


def test_an_action_that_finishes_before_the_order_to_stop_has_succeeded(world):
    (id,) = world.submit({})
    world.run()
    world.exit(*world.processes()[0])
    world.scheduler.stop(id)
    world.run(2)
    assert world.states(id) == ["succeeded"]


def test_a_restart_with_a_changed_spec_is_a_new_attempt(world):
    (id,) = world.submit({"gpu_memory": "4GiB"})
    world.run()
    with pytest.raises(ActionTooLarge):
        world.scheduler.restart(id, {"gpu_memory": "1TiB"})
    world.scheduler.restart(id, {"gpu_memory": "8GiB"})
    world.restart_scheduler()
    world.run(5)
    launch = world.launch_of(id)
    assert (launch.key.number, launch.slices[0]["memory_mib"]) == (2, 8192)


def test_what_is_kept_running_starts_again_after_any_exit(world):
    (id,) = world.submit({"keep_running": True})
    world.run()
    world.finish(id, 0)
    assert world.scheduler.state(id) == ("running", 2)


def test_a_pipeline_runs_in_order_and_a_failure_stops_all_that_depends_on_it(world):
    ids = world.submit({"name": "prepare"}, {"name": "train", "after": "prepare"}, {"after": "train"})
    world.run()
    assert world.scheduler.why(ids[1]) == f"Waiting for {ids[0]} to succeed."
    world.restart_scheduler()
    world.finish(ids[0])
    world.finish(ids[1], 1)
    assert world.states(*ids) == ["succeeded", "failed", "stopped"]
    assert world.scheduler.action(ids[2])["reason"] == f"{ids[1]}, which it depends on, failed"


def test_a_pipeline_deeper_than_the_call_stack_is_stopped_whole(world):
    world.submit({"id": "s0"}, *({"id": f"s{n}", "after": f"s{n - 1}"} for n in range(1, 1200)))
    world.scheduler.stop("s0")
    assert world.scheduler.counts()["stopped"] == 1200


@pytest.mark.parametrize("group", [None, "g"])
def test_actions_that_wait_for_each_other_are_refused(world, group):
    with pytest.raises(InvalidInput, match="for ever"):
        world.submit(
            {"id": "a", "after": "b", "group": group},
            {"id": "b", "after": [] if group else "a", "group": group},
        )


def test_a_group_knows_its_ranks_and_starts_again_together(world):
    ids = world.submit(*[{"gpus": 1, "group": "ddp", "retries": 1}] * 2)
    world.run()
    first, second = (world.launch_of(id).env for id in ids)
    assert [(env["RANK"], env["WORLD_SIZE"]) for env in (first, second)] == [("0", "2"), ("1", "2")]
    assert (first["MASTER_ADDR"], first["MASTER_PORT"]) == ("10.0.0.1", second["MASTER_PORT"])
    world.finish(ids[0], 1)
    world.run(7)
    assert [world.scheduler.state(id) for id in ids] == [("running", 2)] * 2
    world.finish(ids[0], 1)
    world.run(4)
    assert world.states(*ids) == ["failed", "stopped"]


def test_a_higher_priority_preempts_without_using_a_retry():
    world = World([HEAD, worker_type("one", [16], max_workers=1)])
    (low,) = world.submit({"gpus": 1, "preemptible": True})
    world.run()
    (high,) = world.submit({"gpus": 1, "priority": 1})
    world.run(5)
    assert world.states(low, high) == ["pending", "running"]
    world.finish(high)
    assert world.scheduler.state(low) == ("running", 2)


def test_auto_starts_from_a_whole_card_then_learns_also_for_those_waiting():
    world = World([HEAD, worker_type("one", [16], max_workers=1)])
    first, *rest = world.submit(*[{"gpu_memory": "auto", "name": "sweep"}] * 4)
    world.run()
    assert world.launch_of(first).slices[0]["memory_mib"] == 16384
    world.finish(first, peak={"card_memory_mib": 3000})
    assert [world.launch_of(id).spec.gpu_memory for id in rest] == [3840] * 3


@pytest.mark.parametrize("outcome", ["overrun", "gpu_out_of_memory"])
def test_auto_retries_larger_until_no_card_is_larger(world, outcome):
    (id,) = world.submit({"gpu_memory": "auto", "gpu_memory_guess": "7GiB", "profile": "p"})
    sizes = []
    for _ in range(3):
        world.run()
        sizes.append(world.launch_of(id).slices[0]["memory_mib"] // 1024)
        world.finish(id, 1, outcome=outcome)
    assert sizes == [7, 14, 24]
    assert world.states(id) == ["failed"]


def test_show_advises_one_who_asked_for_far_too_much(world):
    (id,) = world.submit({"gpu_memory": "12GiB"})
    world.run()
    world.finish(id, peak={"card_memory_mib": 1000})
    assert "ask for gpu_memory: 1.75GiB" in world.scheduler.action(id)["advice"]


def test_a_lease_lasts_while_it_is_renewed(world):
    (id,) = world.scheduler.submit([{"gpu_memory": "4GiB"}], lease=True)
    for _ in range(5):
        world.run(5)
        world.scheduler.renew(id)
    assert world.scheduler.lease(id)["claim"]
    world.run(12)
    assert world.scheduler.why(id).endswith("its owner is gone.")


def test_an_action_is_found_by_name_or_by_the_start_of_its_id(world):
    world.submit({"id": "train-1", "name": "bert"}, {"id": "train-2", "labels": {'a.b"': "c"}})
    assert world.scheduler.action("bert")["id"] == "train-1"
    assert [view["id"] for view in world.scheduler.actions(labels={'a.b"': "c"})] == ["train-2"]
    with pytest.raises(Conflict, match="several"):
        world.scheduler.action("train")
    with pytest.raises(NotFound):
        world.scheduler.action("%")


def test_each_change_of_state_is_one_event_in_order(world):
    (id,) = world.submit({})
    world.run()
    world.finish(id)
    states = [event["data"]["state"] for event in world.scheduler.events(0) if event["subject"] == id]
    assert states == ["pending", "starting", "running", "succeeded"]


def test_a_lease_outlasts_a_stall_of_the_scheduler(world):
    (id,) = world.scheduler.submit([{"gpu_memory": "4GiB"}], lease=True)
    world.now += 60
    world.run(2)
    assert world.states(id) == ["pending"]


def test_restarting_a_finished_step_holds_back_the_one_queued_after_it(world):
    first, second = world.submit({"name": "first"}, {"after": "first", "node": "big"})
    world.run()
    world.finish(first)
    world.scheduler.restart(first)
    world.run()
    assert world.states(first, second) == ["running", "pending"]


def test_a_log_that_cannot_be_written_does_not_keep_an_action_from_ending(world):
    (id,) = world.submit({})
    world.run()
    ((vm, key),) = world.processes()
    world.exit(vm, key)
    report = vm.report()
    report.logs.append(LogChunk(key, 0, b"last words"))
    world.scheduler.hear(vm.id, report)
    view = world.scheduler.action(id)
    assert (view["state"], "log is lost" in view["notices"][0]) == ("succeeded", True)
