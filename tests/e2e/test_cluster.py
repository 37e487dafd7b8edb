"""Actions, leases and nodes on the shared cluster."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rayfleet
from rayfleet_actors.agent.tracker.cards import count_real_cards
from rigs.shared import IDLE_TIMEOUT, no_workers
from rigs.waiting import until

pytestmark = pytest.mark.cluster
HERE = Path(__file__).parent


@pytest.fixture
def cluster(shared_cluster):
    return shared_cluster


@pytest.fixture
def fleet(shared_fleet):
    return shared_fleet


def wait_until_running(fleet, actions):
    results = fleet.wait(actions, 180, until="running")
    assert [result.state for result in results] == ["running"] * len(results), results
    return results


def workers(fleet):
    return [node for node in fleet.nodes() if not node["head"]]


def end_in_four_ways(cluster, fleet, folder):
    """Run an action that succeeds, one that fails, one that cannot start and one that times out."""
    script = 'echo "$RAYFLEET_GPU_UUIDS"; echo weights > "$RAYFLEET_OUTPUT_DIR/model"'
    (folder / "train.sh").write_text(script)
    writer = fleet.submit(command="sh train.sh", code=folder, gpu_memory="256MiB")
    missing = fleet.submit(command=["no-such-program"], gpu_memory="256MiB")
    slow = fleet.submit(command="sleep 600", timeout="1s", gpu_memory="256MiB")
    command = ("sh", "-c", "echo oops; exit 7")
    failing = cluster.rayfleet("run", "--gpu-memory", "256MiB", "--", *command, check=False)
    assert (failing.returncode, failing.stdout) == (7, "oops\n")
    endings = [(result.state, result.exit_code) for result in fleet.wait([writer, missing, slow], 60)]
    assert endings == [("succeeded", 0), ("failed", 127), ("failed", 143)]
    assert "no-such-program" in missing.reason
    assert "timeout" in slow.reason
    return writer


def test_actions_share_a_card_end_as_they_should_and_outlast_their_node(cluster, fleet, tmp_path):
    cost_before = fleet.cost()["total"]
    with pytest.raises(rayfleet.ActionTooLarge, match="24GiB"):
        fleet.submit(command="true", gpu_memory="100GiB")
    assert (workers(fleet), cluster.workers()) == ([], [])

    sleepers = fleet.submit_many([{"command": "sleep 600", "gpu_memory": "5GiB", "labels": {"k": "v"}}] * 3)
    results = wait_until_running(fleet, sleepers)
    idle_timeouts_are_over = time.monotonic() + 3 * IDLE_TIMEOUT
    (node,) = json.loads(cluster.rayfleet("nodes", "--json").stdout)[1:]
    (card,) = node["gpus"]
    assert (node["type"], card["reserved_mib"]) == ("small", 15 * 1024)
    assert {(result.node, result.gpus[0]["uuid"]) for result in results} == {(node["id"], card["uuid"])}

    writer = end_in_four_ways(cluster, fleet, tmp_path)

    time.sleep(max(idle_timeouts_are_over - time.monotonic(), 0))  # Ray must not take the node for idle
    assert [(action.state, action.attempt) for action in sleepers] == [("running", 1)] * 3
    assert [worker.id for worker in cluster.workers()] == [node["id"]]
    cluster.rayfleet("stop", "--label", "k=v")
    endings = {(result.state, result.reason) for result in fleet.wait(sleepers, 60)}
    assert endings == {("stopped", "stopped on request")}
    assert not any(each["reserved_mib"] for worker in workers(fleet) for each in worker["gpus"])

    no_workers(cluster)
    assert cluster.rayfleet("logs", writer.id).stdout == card["uuid"] + "\n"
    cluster.rayfleet("get", writer.id, tmp_path / "results")
    assert (tmp_path / "results" / "model").read_text() == "weights\n"
    assert fleet.cost()["total"] - cost_before > writer.cost > 0


def test_stopping_the_only_pending_action_withdraws_its_claim(cluster, fleet):
    before = max((event["number"] for event in fleet.events()), default=0)
    action = fleet.submit(command="sleep 600", gpu_memory="20GiB")
    until(cluster.workers, "Ray to act on the claim")
    assert "big" in action.why()
    action.stop()
    no_workers(cluster)
    states = [event["data"]["state"] for event in fleet.events(before)]
    assert states == ["pending", "claiming", "stopped", "withdrawn"]


def test_leftovers_of_two_cards_do_not_add_up_and_a_large_slice_gets_a_large_card(cluster, fleet):
    *two, third = fleet.submit_many([{"command": "sleep 600", "gpu_memory": "10GiB", "node": "pair"}] * 3)
    large = fleet.submit(command="sleep 600", gpu_memory="20GiB")
    first, second, _ = wait_until_running(fleet, [*two, large])
    assert first.node == second.node
    assert {first.gpus[0]["index"], second.gpus[0]["index"]} == {0, 1}
    assert sorted(worker.type for worker in cluster.workers()) == ["big", "pair"]
    assert "max_workers" in cluster.rayfleet("why", third.id).stdout
    two[0].stop()
    assert wait_until_running(fleet, [third])[0].gpus == first.gpus


def test_a_named_node_is_added_stopped_restarted_and_deleted(cluster, fleet):
    def states():
        return [(node["name"], node["state"]) for node in workers(fleet)]

    cluster.rayfleet("nodes", "add", "small", "--name", "dev", "--for", "1h")
    first = fleet.submit(command="true", node="dev").wait(180)
    cluster.rayfleet("nodes", "stop", "dev")
    until(lambda: states() == [("dev", "stopped")], "it to stop")
    assert cluster.workers()[0].processes() == []
    cluster.rayfleet("nodes", "restart", "dev")
    second = fleet.submit(command="true", node="dev").wait(180)
    assert (first.state, second.state, second.node) == ("succeeded", "succeeded", first.node)
    cluster.rayfleet("nodes", "delete", "dev")


def test_an_action_outlives_its_scheduler_and_agent_and_is_requeued_when_its_node_is_lost(
    cluster, fleet, tmp_path
):
    count = f"i=0; while [ ! -e {tmp_path}/end ]; do echo $i; i=$((i+1)); sleep 0.1; done; exit 5"
    counter = fleet.submit(command=count, gpu_memory="4GiB")
    sleeper = fleet.submit(command="sleep 600", gpu_memory="4GiB")
    (before, _) = wait_until_running(fleet, [counter, sleeper])
    (worker,) = cluster.workers()
    with ThreadPoolExecutor() as pool:
        try:
            lines = pool.submit(lambda: list(counter.logs(follow=True)))
            result = pool.submit(counter.wait, 200)
            cluster.head.kill_one("ray::SchedulerActor")
            worker.kill_one("ray::AgentActor")
            assert fleet.submit(command="true", gpu_memory="1GiB").wait(120).node == before.node
        finally:
            (tmp_path / "end").touch()
    after = result.result()
    assert (after.state, after.exit_code, after.attempt, after.gpus) == ("failed", 5, 1, before.gpus)
    assert lines.result() == [str(number) for number in range(len(lines.result()))] != []

    worker.kill()
    until(lambda: (sleeper.state, sleeper.attempt) == ("running", 2), "the next attempt", timeout=180)
    assert "was lost" in sleeper.view["attempts"][0]["reason"]
    assert [other.id for other in cluster.workers()] == [sleeper.node] != [worker.id]


def a_ray_job_gets_slices_and_its_plain_gpu_task_gets_another_node(cluster, fleet):
    output = cluster.job("python", HERE / "job.py")
    seen = json.loads(output.partition("SEEN ")[2].splitlines()[0])
    lease = fleet.action(seen["lease"]).wait(60)
    index = count_real_cards() + lease.gpus[0]["index"]
    assert seen["model"] == {"node": lease.node, "cards": str(index), "leases": [lease.id]}
    assert lease.reason == "its owner is gone"
    assert 200 < lease.view["peak"]["memory_mib"] < 600  # the actor's, and not the raylet's other workers'
    assert lease.view["gpu_limit"] == "soft"
    assert 0.2 < float(seen["variables"]["RAYFLEET_CAP_FRACTION"]) < 0.25
    assert seen["variables"]["PYTHONPATH"].endswith("/agent/python:/of/the/job")
    action = fleet.action(seen["action"])
    assert (action.state, action.gpus) == ("running", lease.gpus)
    assert seen["plain"]["node"] not in (action.node, cluster.head.id)


def away_from_the_head_the_sdk_works_through_ray(cluster):
    said = cluster.exec(f"{sys.executable} {HERE / 'job_through_ray.py'}")
    assert "ended: its owner is gone" in said


def test_programs_on_ray_get_leases_that_end_with_their_owners(cluster, fleet):
    """The two programs run side by side, since each mostly waits for a lease to run out."""
    with ThreadPoolExecutor() as pool:
        through_ray = pool.submit(away_from_the_head_the_sdk_works_through_ray, cluster)
        a_ray_job_gets_slices_and_its_plain_gpu_task_gets_another_node(cluster, fleet)
    through_ray.result()
