"""`rayfleet rm`, and retention.size."""

import pytest

from rayfleet.errors import Conflict, NoRoom, NotFound
from rayfleet.specs.units import MIB
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.library import HOUR, LibraryWorld, Upload


def outputs(mark, share=0.3):
    return Upload(model=mark.encode().ljust(int(share * MIB)))


def removals(world):
    events = [event for event in world.scheduler.events(0) if event["type"] == "action.removed"]
    return [(event["subject"], event["data"]["cause"]) for event in events]


@pytest.fixture
def limited(tmp_path):
    with LibraryWorld(tmp_path, retention={"size": "1MiB"}) as world:
        yield world


def test_removing_an_action_frees_its_logs_inputs_and_outputs_even_if_just_fetched(world):
    data = world.commit(outputs("data"))
    model = world.ended("train", outputs("model"), inputs={"data": f"tree:{data.tree}"})
    world.logs.append(AttemptKey("train", 1), 0, b"trained\n")
    world.files(model.tree)

    assert world.remove("train", "train") == ["train"]

    assert (world.ids(), world.stored(), world.library.usage().kept) == ([], set(), 0)
    assert list((world.folder / "logs").iterdir()) == []
    assert removals(world) == [("train", "requested")]


def test_removal_leaves_what_other_actions_read_or_resumed_from(world):
    tokens = world.ended("prep", outputs("tokens"))
    model = world.ended("first", outputs("model"))
    world.ended("second", inputs={"tokens": "action:prep"}, resume_from="first")

    world.remove("prep", "first")

    assert world.has(tokens) and world.has(model)


def test_removal_leaves_an_input_that_a_new_submission_has_just_found(world):
    data = world.commit(outputs("data"))
    world.ended("first", inputs={"data": f"tree:{data.tree}"})
    world.find(data.tree)

    world.remove("first")

    world.start("second", inputs={"data": f"tree:{data.tree}"})


def test_removal_is_refused_whole_for_an_action_that_is_live_needed_or_unknown(world):
    world.ended("spare")
    world.ended("prep", outputs("tokens"))
    world.start("train", inputs={"tokens": "action:prep"})

    with pytest.raises(Conflict, match="train is running; run `rayfleet stop train`"):
        world.remove("spare", "train")
    with pytest.raises(Conflict, match="train needs the outputs of prep"):
        world.remove("spare", "prep")
    with pytest.raises(NotFound, match="nothing"):
        world.remove("spare", "nothing")

    assert world.ids() == ["spare", "prep", "train"]


def test_a_group_is_removed_only_whole(world):
    world.submit({"id": "rank0", "group": "job"}, {"id": "rank1", "group": "job"})
    world.scheduler.stop("rank0")

    with pytest.raises(Conflict, match="together with rank1"):
        world.remove("rank0")
    assert world.remove("rank0", "rank1") == ["rank0", "rank1"]


def test_the_bill_is_the_same_after_a_removal(world):
    world.ended("train", project="vision", gpu_memory="4GiB", labels={"team": "a"})
    before = [world.scheduler.cost(by) for by in ("action", "project", "label:team")]

    world.remove("train")

    assert [world.scheduler.cost(by) for by in ("action", "project", "label:team")] == before
    assert before[1]["lines"][0]["dollars"] > 0


def test_what_the_bill_keeps_of_a_removed_action_is_dropped_with_age(world):
    world.ended("train")
    world.remove("train")
    world.now += 31 * 24 * HOUR

    world.scheduler.prune()

    assert world.store.rows("SELECT * FROM removed_attempts") == []


def test_the_id_of_a_removed_action_is_refused_for_as_long_as_its_node_would_refuse_it(world):
    world.ended("train")
    world.remove("train")

    with pytest.raises(Conflict, match="removed"):
        world.submit({"id": "train"})
    world.now += 601
    assert world.submit({"id": "train"}) == ["train"]


def test_past_the_limit_the_oldest_actions_that_hold_bytes_go_and_no_more(limited, caplog):
    limited.ended("empty")
    kept = [limited.ended(id, outputs(id)) for id in ("old", "middle", "new")][1:]
    limited.now += 2 * HOUR

    limited.commit(outputs("more"))

    assert limited.ids() == ["empty", "middle", "new"]
    assert all(map(limited.has, kept))
    assert limited.library.usage().kept <= MIB
    assert removals(limited) == [("old", "retention_size")]
    assert "Removed old" in caplog.text


def test_an_action_whose_bytes_would_all_stay_is_not_removed_for_room(limited):
    code = limited.write_code(b"code")
    limited.ended("shares", outputs("shared"), code=code)
    limited.ended("own", outputs("own", 0.6), code=code)
    limited.start("live", resume_from="shares", code=code)
    limited.now += 2 * HOUR

    limited.commit(outputs("more"))

    assert limited.ids() == ["shares", "live"]


def test_all_that_share_an_input_go_together_when_that_is_what_frees_room(limited):
    data = limited.commit(outputs("data", 0.8))
    for id in ("first", "second"):
        limited.ended(id, inputs={"data": f"tree:{data.tree}"})
    limited.now += 2 * HOUR

    limited.commit(outputs("more"))

    assert limited.ids() == []


@pytest.mark.parametrize("cause", ["live", "fresh", "needed", "being fetched", "in a live group"])
def test_results_that_must_stay_are_not_removed_for_room(limited, cause):
    group = {"group": "job"} if cause == "in a live group" else {}
    limited.submit({"id": "first", **group}, {"id": "slow", **group})
    limited.run(30)
    model = limited.save("first", outputs("model", 0.8))
    if cause != "live":
        limited.finish("first")
    if cause == "needed":
        limited.submit({"inputs": {"model": "action:first"}, "after": ["slow"]})
    limited.now += HOUR - 60 if cause == "fresh" else 2 * HOUR
    if cause == "being fetched":
        limited.find(model.tree)

    with pytest.raises(NoRoom, match=r"retention.size is 1MiB.*rayfleet rm"):
        limited.put(outputs("more"))

    assert limited.has(model)


def test_nothing_is_removed_for_an_upload_that_would_not_fit_anyway(limited):
    limited.ended("old", outputs("old"))
    limited.now += 2 * HOUR

    with pytest.raises(NoRoom, match="no room for 2MiB more"):
        limited.put(outputs("huge", 2))

    assert limited.ids() == ["old"]


def test_replaced_snapshots_and_abandoned_uploads_go_before_any_result(limited):
    limited.ended("old", outputs("old", 0.2))
    limited.start("train")
    limited.now += 2 * HOUR
    limited.put(outputs("abandoned"))
    limited.now += 601

    for step in range(5):
        limited.save("train", outputs(f"step {step}"), sequence=step)

    assert limited.ids() == ["old", "train"]


def test_a_lowered_limit_takes_effect_without_an_upload(tmp_path):
    with LibraryWorld(tmp_path) as world:
        for id in ("old", "new"):
            world.ended(id, outputs(id, 0.7))

    with LibraryWorld(tmp_path, retention={"size": "1MiB"}) as world:
        world.collect(after=2 * HOUR)
        assert world.ids() == ["new"]
