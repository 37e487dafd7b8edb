"""What the scheduler decides about inputs and saved outputs."""

import pytest

from rayfleet.errors import Conflict, InvalidInput
from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.scheduler.core import SHUTDOWN_SECONDS
from rayfleet_actors.head.store.references import References
from rayfleet_actors.protocol.data import Input
from rayfleet_actors.protocol.messages import AttemptStatus
from rigs.world import World

FIRST, SECOND = "1" * 64, "2" * 64


def save(world, id, tree=FIRST):
    """Do what the library does when an agent has saved a snapshot."""
    snapshot = Snapshot(tree, size=500, files=2, attempt=world.scheduler.state(id)[1], taken_at=world.now)
    References(world.store).put_snapshot(id, snapshot)


def pipeline(world):
    ids = world.submit({"name": "prep"}, {"name": "train", "inputs": {"tokens": "action:prep"}})
    world.run()
    return ids


def test_an_action_waits_for_the_one_whose_outputs_it_reads_and_gets_them(world):
    prep, train = pipeline(world)
    assert world.scheduler.action(train)["reason_code"] == "dependency"
    save(world, prep)
    world.finish(prep)

    assert world.launch_of(train).inputs == [Input("tokens", FIRST, is_snapshot=True, size=500)]


def test_every_attempt_reads_the_same_outputs_until_a_restart(world):
    prep, train = pipeline(world)
    save(world, prep)
    world.finish(prep)
    save(world, prep, SECOND)

    world.finish(train, None, outcome="lost")
    assert world.launch_of(train).inputs[0].tree == FIRST
    world.scheduler.restart(train)
    world.run()
    assert world.launch_of(train).inputs[0].tree == SECOND


def test_actions_that_share_a_name_each_get_a_folder(world):
    *runs, report = world.submit({"name": "run"}, {"name": "run"}, {"inputs": {"all": "action:run"}})
    world.run()
    for run in runs:
        save(world, run)
        world.finish(run)

    assert [each.name for each in world.launch_of(report).inputs] == [f"all/{run}" for run in runs]


def test_an_action_may_read_the_previous_run_of_its_own_name(world):
    (earlier,) = world.submit({"name": "nightly"})
    world.run()
    save(world, earlier)
    world.finish(earlier)

    (later,) = world.submit({"name": "nightly", "inputs": {"before": "action:nightly"}})
    world.run()
    assert world.launch_of(later).inputs[0].tree == FIRST


def test_a_reader_fails_without_starting_if_its_source_kept_nothing(world):
    prep, train = pipeline(world)
    world.finish(prep)

    view = world.scheduler.action(train)
    assert (view["state"], view["reason_code"], view["attempts"]) == ("failed", "input_gone", [])
    with pytest.raises(InvalidInput, match=f"inputs.tokens: {prep} kept no outputs"):
        world.submit({"inputs": {"tokens": "action:prep"}})


@pytest.mark.parametrize(
    ("fields", "complaint"),
    [
        ({"inputs": {"a": "action:nobody"}}, "inputs.a: there is no action 'nobody'"),
        ({"inputs": {"a": f"tree:{FIRST}"}}, "inputs.a: that data is not on the head"),
        ({"inputs": {"a": "../corpus"}}, "must be sent by the SDK or CLI"),
        ({"inputs": {"a": "ftp://host/file"}}, "URL of an unknown kind"),
        ({"inputs": {"../a": "s3://b/c"}}, "leaves the working folder"),
        ({"inputs": {"/etc/a": "s3://b/c"}}, "leaves the working folder"),
        ({"inputs": {"./": "s3://b/c"}}, "cannot be the working folder"),
        ({"inputs": {"a": "s3://b/c", "./a/": "s3://b/d"}}, "given twice"),
        ({"inputs": {"a": "s3://b/c", "a-b": "s3://b/c", "a/b": "s3://b/d"}}, "'a/b' lies in 'a'"),
        ({"inputs": {"a": "s3://b/c"}, "outputs": "a/*.pt"}, "is in the input 'a'"),
        ({"outputs": "out/../../x"}, "leaves the working folder"),
        ({"outputs": "$RAYFLEET_OUTPUT_DIR/model"}, "is always kept"),
        ({"sync": "1ms"}, "0.1s or more, or off"),
        ({"resume_from": "nobody"}, "resume_from: there is no action"),
    ],
)
def test_bad_data_is_refused_at_submission(world, fields, complaint):
    with pytest.raises(InvalidInput, match=complaint):
        world.submit(fields)
    assert world.scheduler.actions() == []


def test_a_url_is_passed_on_with_the_size_that_was_looked_up(world):
    world.scheduler.size_of_url = {"s3://team/raw/": 77}.get
    (id,) = world.submit({"inputs": {"raw": "s3://team/raw/"}})
    world.run()
    assert world.launch_of(id).inputs == [Input("raw", url="s3://team/raw/", size=77)]


def test_resume_from_takes_the_outputs_as_they_are_at_submission(world):
    (first,) = world.submit({})
    world.run()
    with pytest.raises(InvalidInput, match="has no saved outputs"):
        world.submit({"resume_from": first})
    save(world, first)
    (second,) = world.submit({"resume_from": first})
    save(world, first, SECOND)
    world.run()

    assert world.launch_of(second).snapshot.tree == FIRST
    assert world.scheduler.action(second)["saved"]["attempt"] == 0


def test_a_lost_node_costs_the_work_since_the_last_snapshot(world):
    (id,) = world.submit({"gpus": 1})
    world.run(200)
    save(world, id)
    world.now += 3600
    world.destroy(world.workers()[0])
    world.run(30)

    view = world.scheduler.action(id)
    lost = view["attempts"][0]["lost"]
    price = world.config.catalog[world.workers()[0].type.name].price
    assert 3600 <= lost["seconds"] < 3610
    assert lost["cost"] == pytest.approx(price, rel=0.01)
    assert world.launch_of(id).snapshot.tree == FIRST


@pytest.mark.parametrize(("saves", "state"), [(True, "running"), (False, "pending")])
def test_losses_in_quick_succession_bring_a_pause_unless_each_attempt_saved(saves, state):
    world = World(fleet={"max_losses": 10})
    (id,) = world.submit({})
    for _ in range(5):
        world.run(15)
        if saves:
            save(world, id)
        world.finish(id, None, outcome="lost")

    assert world.states(id) == [state]


def test_an_attempt_that_saved_at_its_end_lost_nothing(world):
    (id,) = world.submit({})
    world.run()
    world.finish(id, 1)
    assert world.scheduler.action(id)["attempts"][0]["lost"] is None


def test_a_node_is_kept_visibly_for_unsaved_outputs_until_their_owner_gives_them_up(world):
    (id,) = world.submit({})
    world.run()
    ((vm, key),) = world.processes()
    del vm.processes[key]
    vm.note(AttemptStatus(key, "running", reason="no room", started_at=world.now, unsaved_until=9000))
    world.scheduler.stop(id)
    world.run(100)

    view = world.scheduler.action(id)
    assert (view["state"], view["reason"], view["unsaved_until"]) == ("running", "no room", 9000)
    assert id in world.scheduler.nodes()[1]["reason"]
    assert [event["type"] for event in world.scheduler.events(0)].count("action.unsaved") == 1
    assert not vm.discarded

    world.scheduler.stop(id, discard_outputs=True)
    world.restart_scheduler()
    world.run(2)
    assert vm.discarded == {key}


def test_restarting_downstream_revives_only_what_can_then_go_on(world):
    ids = world.submit(
        {"id": "root"},
        {"id": "other"},
        {"id": "left", "after": "root"},
        {"id": "right", "after": "root"},
        {"id": "join", "after": ["left", "right"]},
        {"id": "blocked", "after": ["root", "other"]},
        {"id": "unwanted", "after": "root"},
    )
    world.run()
    world.scheduler.stop("unwanted")
    world.finish("root", 1)
    world.finish("other", 1)

    assert world.scheduler.restart("root", downstream=True) == ["root", "left", "right", "join"]
    world.run()
    assert world.states(*ids) == ["running", "failed", "pending", "pending", "pending", "stopped", "stopped"]


def test_restarting_downstream_leaves_the_actions_of_other_users(world):
    world.submit({"id": "root"}, user="ada")
    world.submit({"id": "theirs", "after": "root"}, user="bob")
    world.scheduler.stop("root")
    assert world.scheduler.restart("root", downstream=True, user="ada") == ["root"]


def test_a_shutdown_stops_everything_and_takes_nothing_until_it_lapses(world):
    ids = world.submit({"id": "a", "keep_running": True}, {"after": "a"})
    world.run()
    world.scheduler.shut_down()
    world.run()

    endings = {(view["state"], view["reason_code"]) for view in map(world.scheduler.action, ids)}
    assert endings == {("stopped", "cluster_shut_down")}
    with pytest.raises(Conflict, match="being shut down"):
        world.submit({})

    world.run(SHUTDOWN_SECONDS)
    (id,) = world.submit({})
    world.run()
    assert world.states(id) == ["running"]


@pytest.mark.parametrize("given_up_by", ["its deadline", "its owner"])
def test_a_silent_agent_does_not_cost_a_stopped_action_its_unsaved_outputs(world, given_up_by):
    (id,) = world.submit({"gpus": 1})
    world.run()
    ((vm, key),) = world.processes()
    del vm.processes[key]
    vm.note(AttemptStatus(key, "running", started_at=world.now, unsaved_until=world.now + 86400))
    world.scheduler.stop(id)
    world.run(2)

    vm.cut_off = True  # while Ray still sees the node
    world.run(2)
    world.now += 2000
    world.run(5)
    assert vm.id in world.vms

    if given_up_by == "its owner":
        world.scheduler.stop(id, discard_outputs=True)
    else:
        world.now += 86400 - 2000
    world.run(5)
    assert vm.id not in world.vms


def test_a_first_attempt_gets_what_an_unheard_one_of_its_number_has_saved(world):
    (id,) = world.submit({"gpus": 1})
    save(world, id)  # as a lost head's worker may, if it returns after the takeover
    world.run()
    assert world.launch_of(id).snapshot.tree == FIRST
