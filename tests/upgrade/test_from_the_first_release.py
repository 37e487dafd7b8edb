"""A fleet of the first release is upgraded to the checkout, under a live action, as its users would do it.

The machines are real SSH hosts, each with an installation of its own. So after `up --no-restart` the head
runs the checkout while the worker really has the first release; a full `up` then upgrades the worker too.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest

import rayfleet
from rayfleet_actors.protocol.versions import PROTOCOL
from rigs import first_release, hosts
from rigs.cluster import Cluster, example, temporary_home
from rigs.waiting import until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]

SECRET = "a secret from before the upgrade"
PATIENCE = 180
FEW_CPUS = ("--cpus", "0.1")  # the worker has only this machine's cores, for all these actions at once

# It counts until it is told to end. `auto` with `all` is the size that the first release stores wrongly.
LONG_RUN = (
    *("--gpu-memory", "auto", "--gpu-memory-guess", "2GiB", "--gpus", "all", "--command"),
    'n=0; until [ -e ~/finish ]; do echo $((n+=1)); sleep 0.2; done; echo $n > "$RAYFLEET_OUTPUT_DIR/count"',
)
# It ends while no scheduler runs, so its outputs are on their way as the new one starts.
ENDS_MEANWHILE = 'until [ -e ~/meanwhile ]; do sleep 0.1; done; echo kept > "$RAYFLEET_OUTPUT_DIR/result"'
LEAVES_HISTORY = 'echo said; echo model > "$RAYFLEET_OUTPUT_DIR/result"'
USES_EVERYTHING = 'test "$KEY" = "$(cat expected)" && cp before/result "$RAYFLEET_OUTPUT_DIR/result"'


class Upgrade:
    """The cluster, and the command lines of both releases."""

    def __init__(self, network, home):
        self.head, self.worker = network.hosts
        self.home = home
        self.cluster = Cluster(cluster_file(network), home)
        self._old_programs = first_release.install(home / "first-release")

    def old(self, *arguments, **options):
        command = [self._old_programs / "rayfleet", "--cluster", self.cluster.file, *arguments]
        return self.cluster.run(*command, **options).stdout.strip()

    def new(self, *arguments, **options):
        return self.cluster.rayfleet(*arguments, **options).stdout.strip()

    def connect(self, **options):
        return rayfleet.connect(self.cluster.file, **options)

    def state_file(self, host, pattern):
        [path] = host.home.glob(f".rayfleet/nodes/*/{pattern}")
        return path

    def supervisor(self):
        return self.state_file(self.worker, "agent/supervisor.lock").read_text()

    def worker_has_first_release(self):
        packages = ".rayfleet-env/venv/lib/*/site-packages"
        return any(self.worker.home.glob(f"{packages}/rayfleet_actors/remote.py"))

    def output(self, action, name):
        folder = self.home / "outputs" / action.id
        action.download(folder)
        return (folder / name).read_text().strip()

    def print_logs(self):
        for host in (self.head, self.worker):
            logs = [*host.folder.glob("ray/session_latest/logs/worker-*.err")]
            logs += host.home.glob(".rayfleet/nodes/*/scheduler.log")
            for log in logs:
                print(f"==> {log} <==\n{log.read_text(errors='replace')[-4000:]}")


def cluster_file(network):
    head, worker = (host.address for host in network.hosts)
    types = {
        "head": {"node_config": {"hosts": [head]}},
        "gpu": {"node_config": {"hosts": [worker], "simulated_gpus": ["16GiB"]}},
    }
    config = example(
        "upgraded", types=types, fleet={"prices": {"gpu": 1.0}, "linger": "1h"}, auth=network.auth
    )
    config["provider"]["cloud"] = "ssh"
    return config


@pytest.fixture
def upgrade():
    with hosts.network(2) as network, temporary_home() as home:
        upgrade = Upgrade(network, home)
        yield upgrade
        upgrade.print_logs()


def test_a_fleet_of_the_first_release_is_upgraded_under_a_live_action(upgrade):
    before = work_with_the_first_release(upgrade)
    supervisor = upgrade.supervisor()

    upgrade_the_head_alone(upgrade)
    assert upgrade.worker_has_first_release()
    check_that_all_works(upgrade, before, protocol=1)
    check_what_ended_meanwhile(upgrade)
    check_the_copy_of_the_old_store(upgrade)
    waiting = check_that_the_old_worker_takes_nothing_new(upgrade)
    check_the_old_sdk_on_the_worker(upgrade)

    upgrade.new("up", "--yes")
    assert not upgrade.worker_has_first_release()
    check_that_all_works(upgrade, before, protocol=PROTOCOL)
    check_a_new_action(upgrade, waiting)
    check_the_old_command_line(upgrade)
    assert upgrade.supervisor() == supervisor

    finish_the_live_action(upgrade)
    check_that_the_empty_supervisor_is_replaced(upgrade, supervisor)
    upgrade.new("down", "--yes")
    assert (upgrade.head.processes(), upgrade.worker.processes()) == ([], [])
    saved = {action["id"]: action["state"] for action in json.loads(upgrade.new("ps", "--all", "--json"))}
    assert (saved["done"], saved["long"]) == ("succeeded", "succeeded")


def work_with_the_first_release(upgrade):
    """Leave history, a secret, a token, a service and live actions. Returns what must outlast the upgrade."""
    old = upgrade.old
    old("up", "--yes")
    old("submit", *FEW_CPUS, "--id", "long", "--profile", "counting", *LONG_RUN)
    old("submit", *FEW_CPUS, "--id", "follower", "--after", "long", "--", "true")
    old("submit", *FEW_CPUS, "--id", "meanwhile", "--command", ENDS_MEANWHILE)
    old("submit", *FEW_CPUS, "--id", "broken", "--command", "exit 3")
    old("secret", "set", "KEY", input=SECRET)
    old("run", *FEW_CPUS, "--id", "done", "--command", LEAVES_HISTORY)
    old("wait", "long", "meanwhile", "--until", "running")
    service_file = first_release.sources() / "examples/service/service.yaml"
    before = {
        "token": json.loads(old("token", "create", "ci", "--json"))["token"],
        "service_url": old("service", "deploy", "-f", service_file),
        "service_token": old("service", "show", "line", "--token"),
        "history": [json.loads(old("show", id, "--json")) for id in ("done", "broken")],
    }
    assert predict(before) == {"y": 7}
    return before


def predict(before):
    headers = {"Authorization": f"Bearer {before['service_token']}"}
    try:
        answer = httpx.get(f"{before['service_url']}/predict?x=2", headers=headers, timeout=PATIENCE)
    except httpx.TransportError:  # the gateway is being replaced
        return None
    return answer.is_success and answer.json()


def upgrade_the_head_alone(upgrade):
    """Freeze the old scheduler first, so that an action has unsaved outputs when it is replaced."""
    frozen = upgrade.head.run("pgrep -f ^ray::SchedulerActor").strip()
    upgrade.head.run(f"kill -STOP {frozen}")
    (upgrade.worker.home / "meanwhile").touch()
    until(lambda: list(upgrade.worker.home.glob(".rayfleet/nodes/**/meanwhile.1.outputs/result")))
    upgrade.new("up", "--yes", "--no-restart")
    assert frozen not in upgrade.head.run("pgrep -f ^ray::SchedulerActor").split()


def check_that_all_works(upgrade, before, protocol):
    with upgrade.connect() as fleet:

        def workers():
            return [(node["state"], node["protocol"]) for node in fleet.nodes() if not node["head"]]

        state = "ready" if protocol == PROTOCOL else "closed"  # an older agent takes no new action
        until(lambda: workers() == [(state, protocol)], "the worker's agent", PATIENCE)
        check_the_history(upgrade, fleet, before)
        check_the_live_action(upgrade, fleet)
    assert until(lambda: predict(before), "the service", PATIENCE, every=0.5) == {"y": 7}
    users = upgrade.new("ps", "--json", env={"RAYFLEET_TOKEN": before["token"]})
    assert "long" in [action["id"] for action in json.loads(users)]
    findings = json.loads(upgrade.new("doctor", "--json", check=False))
    assert "simulated" in json.dumps(findings)


def check_the_history(upgrade, fleet, before):
    done, broken = fleet.action("done"), fleet.action("broken")
    for action, was in zip((done, broken), before["history"], strict=True):
        assert contains(action.view, was)
    assert [action.view["reason_code"] for action in (done, broken)] == ["completed", "command_failed"]
    assert list(done.logs()) == ["said"]
    assert upgrade.output(done, "result") == "model"


def contains(now, was):
    """Whether a view still says all that it said. It may have gained keys."""
    if isinstance(was, dict):
        return all(contains(now[key], value) for key, value in was.items())
    if isinstance(was, list):
        return len(now) == len(was) and all(map(contains, now, was))
    assert now == was
    return True


def check_the_live_action(upgrade, fleet):
    long = fleet.action("long")
    assert (long.view["state"], long.view["attempt"]) == ("running", 1)
    lines = len(list(long.logs()))
    until(lambda: len(list(long.logs())) > lines, "its log to grow", every=0.2)
    assert upgrade.new("exec", "long", "--", "printenv", "RAYFLEET_ACTION_ID") == "long"
    assert fleet.action("follower").view["reason_code"] == "dependency"


def check_that_the_old_worker_takes_nothing_new(upgrade):
    """It cannot fetch inputs, nor save outputs while an action runs. Returns the action that waits."""
    code = upgrade.home / "code"
    code.mkdir()
    (code / "expected").write_text(SECRET)
    with upgrade.connect() as fleet:
        fields = {"code": code, "secrets": ["KEY"], "inputs": {"before": "action:done"}}
        action = fleet.submit(USES_EVERYTHING, gpu_memory="2GiB", cpus=0.1, **fields)
        assert action.view["reason_code"] == "node_closed"
        assert "lacks data" in action.why()
        return action.id


def check_a_new_action(upgrade, id):
    """Its code comes from the head, its secret and its input are from before, and its outputs go back."""
    with upgrade.connect() as fleet:
        action = fleet.action(id)
        result = action.wait(timeout=PATIENCE)
        assert result.state == "succeeded", result.reason
        assert upgrade.output(action, "result") == "model"


def check_what_ended_meanwhile(upgrade):
    with upgrade.connect() as fleet:
        action = fleet.action("meanwhile")
        result = action.wait(timeout=PATIENCE)
        assert (result.state, result.attempt) == ("succeeded", 1), result.reason
        assert upgrade.output(action, "result") == "kept"


def check_the_copy_of_the_old_store(upgrade):
    with closing(sqlite3.connect(upgrade.state_file(upgrade.head, "head/fleet.db.format-1"))) as copy:
        assert copy.execute("PRAGMA user_version").fetchall() == [(1,)]
        assert copy.execute("SELECT state FROM actions WHERE id = 'long'").fetchall() == [("running",)]


def check_the_old_command_line(upgrade):
    """A teammate who has not upgraded yet goes on working."""
    assert upgrade.old("run", *FEW_CPUS, "--gpu-memory", "1GiB", "--", "echo", "still works") == "still works"
    assert "long" in upgrade.old("ps") and "gpu" in upgrade.old("nodes")
    upgrade.old("get", "done", upgrade.home / "fetched")
    assert (upgrade.home / "fetched" / "result").read_text() == "model\n"


def check_the_old_sdk_on_the_worker(upgrade):
    """It reaches the scheduler through Ray, which loads the new actor's class there."""
    job = Path(__file__).with_name("job_on_a_worker.py")
    assert "the worker sees it running" in upgrade.cluster.exec(f"python {job} {upgrade.worker.address}")


def finish_the_live_action(upgrade):
    (upgrade.worker.home / "finish").touch()
    with upgrade.connect() as fleet:
        long = fleet.action("long")
        result = long.wait(timeout=PATIENCE)
        assert (result.state, result.attempt) == ("succeeded", 1), result.reason
        count = int(upgrade.output(long, "count"))
        assert list(long.logs()) == [str(number) for number in range(1, count + 1)]
        assert fleet.action("follower").wait(timeout=PATIENCE).state == "succeeded"
    assert "follower" in upgrade.cluster.exec('cat "$RAYFLEET_STATE_DIR/scheduler.log"')


def check_that_the_empty_supervisor_is_replaced(upgrade, old_supervisor):
    upgrade.new("service", "delete", "line")
    until(lambda: upgrade.supervisor() not in ("", old_supervisor), "a new supervisor", PATIENCE)
    assert upgrade.new("run", "--gpu-memory", "1GiB", "--", "echo", "afresh") == "afresh"
