"""The life of an action's Ray cluster, with a real Ray on stand-in cards. The last test ends it."""

import glob
import ipaddress
import json
import os
import socket
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import pytest

from rigs.cuda import FakeCuda
from rigs.nvml import FakeCard
from rigs.own_ray import beside, fleet_with_two_cards, live_workers, log_of, printed, while_it_runs
from rigs.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.cluster]

# It evaluates what the test writes to a file. After TERM it needs a worker once more, to save.
DRIVER = """
import json, os, pathlib, signal, subprocess, sys, time
import numpy, ray
from ray.autoscaler.sdk import request_resources

ray.init()
told = []
signal.signal(signal.SIGTERM, lambda *_: told.append(True))
kept = {}

@ray.remote(num_gpus=1, max_restarts=-1, max_task_retries=-1)
class OnSlice:
    def variable(self, name):
        return os.environ[name]

    def start(self, command):
        self.program = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)
        return self.program.stdout.readline().strip()

@ray.remote(num_gpus=1, max_retries=0)
def large_array():
    return numpy.ones(2**20)

question, answer = (pathlib.Path(sys.argv[1], name) for name in ("question", "answer"))
while not told:
    if question.exists():
        value = eval(question.read_text())
        question.write_text(json.dumps(value, default=str))
        question.rename(answer)
    time.sleep(0.05)
time.sleep(1)
print("saved by", ray.get(kept["last"].variable.remote("RAYFLEET_ACTION_ID")))
sys.exit(7)
"""
IDLE_SECONDS = 2
# The kernel may hand these out as any port. So they are taken first, and Ray must not complain of that.
RAYS_DEFAULT_PORTS = (44217, 44227, 52365)


class Cluster:
    def __init__(self, rig, cuda, folder):
        self.rig = rig
        self.cuda = cuda
        self._folder = folder
        ray = {"workers": "0-2", "gpu_memory": "1GiB", "idle_timeout": IDLE_SECONDS}
        command = [sys.executable, "-c", DRIVER, str(folder)]
        self.action = rig.fleet.submit(command, ray=ray, gpu_limit="hard", env=cuda.environment)

    def ask(self, expression):
        answer = self._folder / "answer"
        answer.unlink(missing_ok=True)
        (self._folder / "draft").write_text(expression)
        (self._folder / "draft").rename(self._folder / "question")
        while_it_runs(self.action, answer.exists, expression)
        return json.loads(answer.read_text())

    def worker_of(self, name):
        """Give the id of the worker that has this actor, which is made if need be, and takes a GPU."""
        self.ask(f"{name!r} in kept or kept.update({name}=OnSlice.remote())")
        return self.variable(name, "RAYFLEET_ACTION_ID")

    def variable(self, actor, name):
        return self.ask(f"ray.get(kept[{actor!r}].variable.remote({name!r}))")

    def has_workers(self, ids):
        def are_there():
            return {worker["id"] for worker in live_workers(self.action)} == set(ids)

        while_it_runs(self.action, are_there, f"the workers {ids}")

    def processes(self, action=None):
        """Those of the head and its workers, or of one of them."""
        ids = [action] if action else [self.action.id, *(part["id"] for part in self.action.view["parts"])]
        programs = psutil.process_iter(["environ", "status"])
        return [
            each
            for each in programs
            if (each.info["environ"] or {}).get("RAYFLEET_ACTION_ID") in ids
            and each.info["status"] != "zombie"
        ]


@contextmanager
def taken(ports):
    with ExitStack() as stack:
        for port in ports:
            with suppress(OSError):  # something else has it
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
        yield


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("life")
    (folder / "fleet").mkdir()
    with (
        taken(RAYS_DEFAULT_PORTS),
        FakeCuda(folder, [FakeCard(), FakeCard()], context_mib=100) as cuda,
        fleet_with_two_cards(folder / "fleet", simulated=False) as rig,
    ):
        cluster = Cluster(rig, cuda, folder)
        cluster.ask("None")
        yield cluster


def test_it_begins_without_workers_and_offers_nothing_of_the_machine_that_it_did_not_ask_for(cluster):
    resources = cluster.ask("ray.cluster_resources()")

    assert live_workers(cluster.action) == []
    assert (resources["CPU"], resources.get("GPU")) == (1, None)
    assert resources["memory"] + resources["object_store_memory"] == 4 * 2**30


def test_its_dashboard_is_one_port_forward_away_and_takes_only_its_own_token(cluster):
    action = cluster.action
    port = action.view["ports"][-1]["port"]
    token = beside(action, "printenv", "RAY_AUTH_TOKEN")

    with action.port_forward(port) as forward, httpx.Client(timeout=60, trust_env=False) as http:
        url = f"http://127.0.0.1:{forward.port}/api/jobs/"
        answers = [http.get(url, headers={"authorization": f"Bearer {each}"}) for each in (token, "other")]

    assert [answer.status_code for answer in answers] == [200, 403]
    assert f"rayfleet port-forward {action.id} 8265:{port}" in log_of(action)
    assert token not in log_of(action)


def test_a_task_has_the_slices_card_under_its_limit_and_is_measured_as_its_worker(cluster):
    worker = cluster.rig.fleet.action(cluster.worker_of("first"))

    assert cluster.variable("first", "CUDA_VISIBLE_DEVICES") == worker.view["gpus"][0]["uuid"]
    fills = cluster.cuda.command("fill=100", "hold")
    assert cluster.ask(f"ray.get(kept['first'].start.remote({fills}))") == "filled 900"
    until(lambda: worker.view["usage"].get("gpu_memory_mib") == 1000, "the worker's use")
    assert worker.view["gpu_limit"] == "preload"


def test_it_listens_only_on_loopback_and_on_no_port_that_another_ray_would_want(cluster):
    cluster.worker_of("first")
    sockets = [each for process in cluster.processes() for each in process.net_connections()]
    listening = [each.laddr for each in sockets if each.status == psutil.CONN_LISTEN]
    given = {port["port"] for port in cluster.action.view["ports"]}
    with open("/proc/sys/net/ipv4/ip_local_port_range") as file:
        first_free = int(file.read().split()[0])

    def is_loopback(text):
        address = ipaddress.ip_address(text)
        return (getattr(address, "ipv4_mapped", None) or address).is_loopback

    assert [each for each in listening if not is_loopback(each.ip)] == []
    assert {each.port for each in listening if each.port < first_free} == given
    folder = cluster.ask("ray._private.worker._global_node.get_logs_dir_path()")
    logs = {file.name: file.read_text().lower() for file in Path(folder).glob("*.log")}
    assert {"monitor.log", "dashboard.log", "dashboard_agent.log"} <= logs.keys()
    assert [name for name, text in logs.items() if "address already in use" in text] == []


def test_a_lost_worker_is_replaced_also_after_restarts_of_the_agent_and_the_scheduler(cluster):
    lost = cluster.worker_of("first")
    cluster.rig.restart_agent("head-0")
    cluster.rig.restart_scheduler()
    assert cluster.worker_of("first") == lost

    (raylet,) = [each for each in cluster.processes(lost) if each.name() == "raylet"]
    raylet.kill()
    printed(cluster.action, f"({lost}) is lost")

    replacement = cluster.worker_of("first")
    assert replacement != lost
    cluster.has_workers([replacement])
    assert "raylet ended with signal 9" in log_of(cluster.rig.fleet.action(lost))


def test_an_idle_worker_leaves_but_not_one_that_has_the_only_copy_of_an_object(cluster):
    busy = cluster.worker_of("first")
    cluster.ask("kept.update(array=large_array.remote())")
    cluster.ask("ray.wait([kept['array']], fetch_local=False)")
    (holder,) = {worker["id"] for worker in live_workers(cluster.action)} - {busy}

    cluster.ask("ray.kill(kept.pop('first'))")
    cluster.has_workers([holder])  # which has had no work for longer than the one that left

    assert cluster.ask("ray.get(kept['array']).sum()") == 2**20
    assert cluster.rig.fleet.action(busy).view["reason_code"] == "worker_retired"


def test_demand_that_no_worker_could_meet_is_said_in_the_log(cluster):
    cluster.ask("request_resources(bundles=[{'CPU': 3}])")

    printed(cluster.action, "Ray waits for 3 CPU, but a worker has 1 CPU, 1 GPU")
    cluster.ask("request_resources(bundles=[])")


def test_a_command_beside_it_finds_its_ray(cluster):
    asks = "import ray; ray.init(); print(ray.get_runtime_context().gcs_address)"

    assert cluster.ask("os.environ['RAY_ADDRESS']") in beside(cluster.action, sys.executable, "-c", asks)


def test_a_stop_leaves_the_program_its_ray_until_it_has_saved_and_then_nothing_remains(cluster):
    worker = cluster.worker_of("last")
    temps = {json.loads(each.info["environ"]["RAYFLEET_RAY"])["temp"] for each in cluster.processes()}
    folders = [*temps, *map(os.path.realpath, temps)]
    assert all(glob.glob(f"{folder}/session_latest") for folder in folders)

    cluster.action.stop()

    assert cluster.action.wait(120).exit_code == 7
    assert f"saved by {worker}" in log_of(cluster.action)
    until(lambda: not live_workers(cluster.action), "the workers' end")
    assert cluster.processes() == []
    assert [folder for folder in folders if os.path.lexists(folder)] == []
