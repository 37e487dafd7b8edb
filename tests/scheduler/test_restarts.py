"""What a restart does to the inputs of a group, and what it costs in a long history."""

from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.store.history import History
from rayfleet_actors.head.store.references import References

FIRST, SECOND = "1" * 64, "2" * 64


def save(world, id, tree):
    References(world.store).put_snapshot(id, Snapshot(tree, size=500, files=2, attempt=1, taken_at=world.now))


def test_all_of_a_restarted_group_read_the_same_outputs(world):
    member = {"group": "ring", "inputs": {"tokens": "action:prep"}}
    prep, *ring = world.submit({"name": "prep"}, member, member)
    world.run()
    save(world, prep, FIRST)
    world.finish(prep)
    save(world, prep, SECOND)

    world.scheduler.restart(ring[0])
    world.run()

    assert [world.launch_of(id).inputs[0].tree for id in ring] == [SECOND, SECOND]


def test_a_restart_downstream_does_not_load_the_other_pipelines_of_the_history(world, monkeypatch):
    pipelines = [world.submit({"name": "prep"}, {"after": ["prep"]}) for _ in range(3)]
    for prep, _ in pipelines:
        world.scheduler.stop(prep)
    world.restart_scheduler()
    loaded = set()
    load = History._load_action

    def note(*arguments):
        action = load(*arguments)
        loaded.add(action.id)
        return action

    monkeypatch.setattr(History, "_load_action", note)

    assert world.scheduler.restart(pipelines[1][0], downstream=True) == pipelines[1]
    assert loaded == set(pipelines[1])
