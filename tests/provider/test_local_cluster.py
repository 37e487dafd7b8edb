"""The local cloud under stock `ray up` and `ray down`. Each test proves several things, to save time."""

import ipaddress
import subprocess
import sys

import psutil
import pytest

import rayfleet
from rayfleet.errors import NotFound
from rayfleet.formats import connection
from rayfleet.formats.connection import Connection
from rayfleet_provider.clouds.local import ports
from rigs import stand_in
from rigs.cluster import example, local_cluster
from rigs.shared import no_workers
from rigs.waiting import until

pytestmark = pytest.mark.cluster

# Written for real machines: the same fixed ports in every cluster.
OWN_START_COMMANDS = {
    "head_start_ray_commands": [
        "ray stop",
        "ulimit -n 4096; ray start --head --port=6379 --object-manager-port=8076 --dashboard-host=0.0.0.0"
        " --autoscaling-config=~/ray_bootstrap_config.yaml",
    ],
    "worker_start_ray_commands": [
        "ray stop",
        "ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076",
    ],
}
FIXED_PORTS = {6379, 8076}
STAND_IN_COMMANDS = {
    "head_start_ray_commands": [
        "ray stop",
        f'python {stand_in.__file__} gcs_server "${{RAY_ADDRESS##*:}}"',
        f'python {stand_in.__file__} raylet/raylet "$RAYFLEET_API_PORT"',
        "false",  # ends `ray up` before it starts the scheduler, which needs a Ray
    ],
}


def alive(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def listening_sockets(processes):
    """The address and the port of each."""
    pids = {process.pid for process in processes}
    listeners = [each for each in psutil.net_connections("tcp") if each.status == "LISTEN"]
    ends = [each.laddr for each in listeners if each.pid in pids]
    return {(ipaddress.ip_address(ip.removeprefix("::ffff:")), port) for ip, port in ends}


def process_in(file):
    pid = until(lambda: file.exists() and file.read_text().strip(), file.name, timeout=180)
    return psutil.Process(int(pid))


def start_during_a_shortage(cluster, fleet, command):
    """Return a running action that the shortage has moved on to the next cheapest type."""
    with cluster.shortage("small"):
        stuck = fleet.submit("true", gpu_memory="4GiB", node="small")
        action = fleet.submit(command, gpu_memory="4GiB")
        result = action.wait(180, until="running")
        assert [(worker.id, worker.type) for worker in cluster.workers()] == [(result.node, "pair")]
        assert "capacity" in stuck.why()
        stuck.stop()
        stuck.wait(60)
    return action


def test_an_action_gets_past_a_shortage_and_keeps_its_machine_through_up_again_and_a_new_head(
    shared_cluster, shared_fleet, tmp_path
):
    """The provider remembers a shortage for minutes. The new head forgets it, which spares the next test."""
    cluster = shared_cluster
    fleet = shared_fleet
    config = cluster.config
    wait = f"until test -e {tmp_path}/finish; do sleep 0.2; done"
    command = f"echo $$ >> {tmp_path}/pid; echo before; {wait}; echo after"
    action = start_during_a_shortage(cluster, fleet, command)
    process = process_in(tmp_path / "pid")
    [worker] = cluster.workers()
    first_head = cluster.head

    def is_claimed():
        return [node["state"] for node in fleet.nodes() if node["id"] == worker.id] == ["ready"]

    def up_again(*flags):
        cluster.write(config)
        cluster.up(*flags)
        until(is_claimed, "the worker to be claimed again", timeout=180, every=0.2)
        assert alive([process]) and cluster.workers() == [worker]
        assert fleet.action(action.id).state == "running"

    [raylet] = worker.processes("raylet/raylet")
    config["provider"]["fleet"]["prices"]["small"] = 0.75
    up_again("--no-restart")
    assert alive([raylet])
    assert {each["name"]: each["price"] for each in fleet.node_types()}["small"] == 0.75

    up_again()
    assert cluster.head == first_head and not alive([raylet])

    config["available_node_types"]["head"]["node_config"]["cpus"] = 2
    up_again()
    assert cluster.head.id != first_head.id and first_head.processes() == []

    (tmp_path / "finish").touch()
    result = action.wait(timeout=120)
    assert (result.state, result.attempt, list(action.logs())) == ("succeeded", 1, ["before", "after"])
    no_workers(cluster)


def lone_head_with_a_mount(folder, start_commands):
    """A cluster file whose set-up copies a mounted note to ~/set-up."""
    (folder / "data").mkdir(exist_ok=True)
    (folder / "data" / "note").write_text("mounted")
    return example(
        "second",
        max_workers=0,
        types={},
        file_mounts={"~/data": str(folder / "data")},
        setup_commands=["cp ~/data/note ~/set-up"],
        **start_commands,
    )


@pytest.fixture
def bystander():
    """A process that Ray's own `ray stop` would kill for its name."""
    with subprocess.Popen([sys.executable, "-c", "input()", "monitor.py"], stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


def processes_of(cluster):
    return [process for node in cluster.nodes() for process in node.processes()]


def start_stand_ins(cluster):
    """Bring up a head that has stand-ins for Ray's processes, and return them."""
    assert cluster.up(check=False).returncode != 0
    reserved = ports.read(cluster.folder)
    record = Connection(
        cluster.name, "local", reserved["api"], reserved["gateway"], reserved["dashboard"], token=None
    )
    record.save()  # as an `up` that went on to the end would
    [raylet] = cluster.head.processes("raylet/raylet")
    [gcs_server] = cluster.head.processes("gcs_server")
    return [raylet, gcs_server]


def check_that_they_keep_apart(first, second):
    first_sockets = listening_sockets(processes_of(first))
    second_sockets = listening_sockets(processes_of(second))
    assert {address.is_loopback for address, _ in first_sockets} == {True}
    assert len(second_sockets) == 2

    first_ports = {port for _, port in first_sockets} | set(ports.read(first.folder).values())
    second_ports = set(ports.read(second.folder).values())
    assert {port for _, port in second_sockets} < second_ports
    assert first_ports.isdisjoint(second_ports)
    assert second.head.logs not in [node.logs for node in first.nodes()]


def check_that_it_works_with_its_own_start_commands(cluster):
    sockets = listening_sockets(processes_of(cluster))
    assert {address.is_loopback for address, _ in sockets} == {True}
    used_ports = {port for _, port in sockets}
    reserved = ports.read(cluster.folder)
    assert {reserved["ray"], reserved["dashboard"], reserved["api"]} <= used_ports
    assert used_ports.isdisjoint(FIXED_PORTS)
    with rayfleet.connect() as fleet:
        action = fleet.submit(["cat", str(cluster.head.state.parent / "home" / "set-up")])
        assert action.wait(timeout=120).state == "succeeded"
        assert list(action.logs()) == ["mounted"]


@pytest.mark.cluster(last=True)
def test_two_clusters_keep_apart_and_down_ends_all_of_one_and_nothing_else(
    bystander, shared_cluster, tmp_path
):
    """Two cores carry one Ray, so the second cluster has stand-ins until the first is down."""
    first = shared_cluster
    escape = f"env -i setsid sh -c 'echo $$ > {tmp_path}/escaped; exec sleep 600' &"
    stray = f"env -i setsid -f sh -c 'echo $$ > {tmp_path}/stray; exec sleep 600' >/dev/null 2>&1"
    with rayfleet.connect(first.file) as fleet:
        saving = "trap 'echo saved > $RAYFLEET_OUTPUT_DIR/model; exit' TERM"
        command = f"{escape} {saving}; echo $$ > {tmp_path}/action; sleep 600 & wait"
        fleet.submit(command, id="saves-on-term", gpu_memory="1GiB")
    without_ray = lone_head_with_a_mount(tmp_path, STAND_IN_COMMANDS)
    with local_cluster(without_ray, home=first.home, up=False) as second:
        of_second = start_stand_ins(second)
        wait = f"until test -s {tmp_path}/action; do sleep 0.2; done"
        assert " small" in first.exec(f"{stray}; {wait}; ray status")
        check_that_they_keep_apart(first, second)
        hidden = [process_in(tmp_path / name) for name in ("action", "escaped", "stray")]
        of_first = processes_of(first)
        folders = [folder for node in first.nodes() for folder in (node.state, node.logs)]

        first.down()

        assert alive([*hidden, *of_first]) == []
        assert [folder for folder in folders if folder.exists()] == []
        with pytest.raises(NotFound):
            rayfleet.connect(first.file)
        first.rayfleet("get", "saves-on-term", tmp_path / "results")
        assert (tmp_path / "results/model").read_text() == "saved\n"
        assert alive(of_second) == of_second
        assert connection.last().name == "second"

        second.head.kill()  # the stand-ins have the ports that Ray needs
        second.write(lone_head_with_a_mount(tmp_path, OWN_START_COMMANDS))
        second.up()
        check_that_it_works_with_its_own_start_commands(second)
    assert bystander.poll() is None
