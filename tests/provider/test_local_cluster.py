"""The local cloud under stock `ray up` and `ray down`. Each cluster proves several things, to save time."""

import ipaddress
import os
import shutil
import subprocess
import sys

import psutil
import pytest

import rayfleet
from rayfleet.errors import NotFound
from rigs.cluster import example, local_cluster, temporary_home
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
WITHOUT_PRIVILEGE = [
    "setpriv",
    "--securebits=+noroot,+noroot_locked",
    "--bounding-set=-all",
    "--inh-caps=-all",
]


def alive(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def listening_addresses(processes):
    pids = {process.pid for process in processes}
    sockets = [each for each in psutil.net_connections("tcp") if each.pid in pids and each.status == "LISTEN"]
    return {ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:")) for each in sockets}


def process_in(file):
    return psutil.Process(
        int(until(lambda: file.exists() and file.read_text().strip(), file.name, timeout=180))
    )


def test_two_clusters_run_side_by_side_and_down_ends_all_of_one_and_nothing_else(tmp_path):
    # Ray's own `ray stop` would kill this for its name.
    bystander = subprocess.Popen([sys.executable, "-c", "input()", "monitor.py"], stdin=subprocess.PIPE)
    (tmp_path / "data").mkdir()
    (tmp_path / "data" / "note").write_text("mounted")
    second_file = example(
        "second",
        max_workers=0,
        types={},
        file_mounts={"~/data": str(tmp_path / "data")},
        setup_commands=["cp ~/data/note ~/set-up"],
        **OWN_START_COMMANDS,
    )
    with (
        bystander,
        temporary_home() as home,
        local_cluster(example("first"), home=home, up=False) as first,
        local_cluster(second_file, home=home, up=False) as second,
    ):
        if os.getuid() == 0 and shutil.which("setpriv"):
            first.prefix = WITHOUT_PRIVILEGE
        first.up()
        escape = f"env -i setsid sh -c 'echo $$ > {tmp_path}/escaped; exec sleep 600' &"
        with rayfleet.connect(first.file) as fleet:
            fleet.submit(f"{escape} echo $$ > {tmp_path}/action; exec sleep 600", gpu_memory="1GiB")
        second.up()
        stray = f"env -i setsid -f sh -c 'echo $$ > {tmp_path}/stray; exec sleep 600' >/dev/null 2>&1"
        assert " small" in first.exec(
            f"{stray}; until test -s {tmp_path}/action; do sleep 0.2; done; ray status"
        )

        hidden = [process_in(tmp_path / name) for name in ("action", "escaped", "stray")]
        of_first = [process for node in first.nodes() for process in node.processes()]
        of_second = second.head.processes("raylet/raylet") + second.head.processes("gcs_server")
        folders = [folder for node in first.nodes() for folder in (node.state, node.logs)]
        addresses = listening_addresses([*of_first, *second.head.processes()])
        assert addresses and all(address.is_loopback for address in addresses)

        first.down()

        assert alive([*hidden, *of_first]) == []
        assert [folder for folder in folders if folder.exists()] == []
        with pytest.raises(NotFound):
            rayfleet.connect(first.file)
        assert of_second and alive(of_second) == of_second and bystander.poll() is None
        with rayfleet.connect() as fleet:
            action = fleet.submit(["cat", str(second.head.state.parent / "home" / "set-up")])
            assert action.wait(timeout=120).state == "succeeded"
            assert list(action.logs()) == ["mounted"]
        bystander.kill()


def test_up_again_keeps_a_running_action_and_its_machine_even_when_the_head_is_replaced(tmp_path):
    config = example("again", idle_timeout_minutes=0.05, fleet={"linger": "1s"})
    config["available_node_types"]["small"]["node_config"]["out_of_capacity"] = True
    with local_cluster(config) as cluster, rayfleet.connect(cluster.file) as fleet:
        wait = f"until test -e {tmp_path}/finish; do sleep 0.2; done"
        action = fleet.submit(
            f"echo $$ >> {tmp_path}/pid; echo before; {wait}; echo after", gpu_memory="1GiB"
        )
        process = process_in(tmp_path / "pid")
        [worker], first_head = cluster.workers(), cluster.head
        assert worker.type == "big", "the cheaper type is out of capacity"

        def up_again(*flags):
            cluster.up(*flags)
            until(
                lambda: [node["state"] for node in fleet.nodes() if node["id"] == worker.id] == ["ready"],
                "the worker to be claimed again",
                timeout=180,
                every=0.5,
            )
            assert alive([process]) and cluster.workers() == [worker]
            assert fleet.action(action.id).state == "running"

        [raylet] = worker.processes("raylet/raylet")
        config["provider"]["fleet"]["prices"]["small"] = 0.75
        cluster.write(config)
        up_again("--no-restart")
        assert alive([raylet])
        assert {each["name"]: each["price"] for each in fleet.node_types()}["small"] == 0.75

        up_again()
        assert cluster.head == first_head and not alive([raylet])

        config["available_node_types"]["head"]["node_config"]["cpus"] = 2
        cluster.write(config)
        up_again()
        assert cluster.head.id != first_head.id and first_head.processes() == []

        (tmp_path / "finish").touch()
        result = action.wait(timeout=120)
        assert (result.state, result.attempt, list(action.logs())) == ("succeeded", 1, ["before", "after"])
        until(lambda: not cluster.workers(), "the worker to be given back", timeout=120)
