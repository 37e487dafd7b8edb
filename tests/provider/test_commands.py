"""The commands that reach a node."""

import json
import socket
import subprocess

import psutil
import pytest
import yaml

from rayfleet_provider import FleetProvider
from rayfleet_provider.cloud import Instance, State
from rayfleet_provider.clouds.local import LocalCloud
from rayfleet_provider.node.processes import kill_all, marked_processes, marking
from rayfleet_provider.setup import lifecycle
from rayfleet_provider.setup.runner import FleetRunner
from rigs.cluster import example
from rigs.memory_cloud import MemoryCloud, worker_tags
from rigs.waiting import until

WORKER = Instance("m1", State.RUNNING, worker_tags("small"), "10.0.0.1")


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_HOME", str(tmp_path))


class Recorder:
    def run(self, cmd, **options):
        return cmd, options


def sent(cloud, cmd, **options):
    return FleetRunner(Recorder(), cloud, lambda: WORKER).run(cmd, **options)


def test_ray_exec_stop_powers_off_a_rented_machine_and_never_one_that_we_own():
    cloud = MemoryCloud()
    assert sent(cloud, "work; sudo shutdown -h now")[0].endswith("work; sudo shutdown -h now")

    cloud.rented = False
    cmd, options = sent(cloud, "work; sudo shutdown -h now", shutdown_after_run=True)
    assert cmd.endswith("work") and options == {}


def test_a_start_command_gets_our_labels_beside_the_users():
    _, options = sent(
        MemoryCloud(), "ray start", environment_variables={"RAY_OVERRIDE_LABELS": {"team": "a"}}
    )

    labels = options["environment_variables"]["RAY_OVERRIDE_LABELS"]
    assert labels == {"team": "a", "rayfleet/node-id": "m1", "rayfleet/node-type": "small"}


@pytest.mark.slow
def test_a_rented_worker_that_is_never_set_up_powers_itself_off(tmp_path):
    cloud = MemoryCloud()
    timeouts = {"join_timeout": "1s", "orphan_timeout": "1s"}
    cloud.provider |= {"on_head": True, "fleet": timeouts, "power_off_command": f"touch {tmp_path}/off"}
    first_command, _ = sent(cloud, "uptime", run_env="host")

    script = marking(mark := 2**56 + 1) + "uptime() { true; }; " + first_command
    sleep = tmp_path / "sleep"  # notes the time asked for, and takes little of it
    sleep.write_text(f'#!/bin/sh\necho "$1" >>{tmp_path}/slept; exec /bin/sleep 0.2\n')
    sleep.chmod(0o755)
    variables = {"HOME": tmp_path, "PATH": f"{tmp_path}:/usr/bin:/bin"}
    try:
        subprocess.run(["bash", "-c", script], env=variables, check=True)
        until((tmp_path / "off").exists)
        assert sum(map(float, (tmp_path / "slept").read_text().split())) >= 2  # both timeouts
    finally:
        kill_all(lambda: marked_processes(mark))


@pytest.mark.slow
def test_a_local_worker_whose_processes_were_all_killed_is_lost_but_a_head_waits_to_be_restarted():
    cloud = LocalCloud({"cloud": "local"}, "demo")
    [worker] = cloud.launch({}, worker_tags("small"), 1, zone="local", key="a")
    [first] = cloud.launch({}, {"ray-node-type": "head"}, 1, zone="local", key="b")
    try:
        stray = int(cloud.shell(worker).run("env -i setsid sleep 600 >/dev/null 2>&1 & echo $!"))
        assert psutil.Process(stray) in marked_processes(cloud.shell(worker).mark)
        for each in (worker, first):
            kill_all(lambda each=each: marked_processes(cloud.shell(each).mark))

        assert {each.id: each.state for each in cloud.instances()} == {
            worker.id: State.DEAD,
            first.id: State.RUNNING,
        }
    finally:
        cloud.terminate([worker.id, first.id])


def test_down_without_a_head_says_how_to_remove_the_work_on_kubernetes(capsys):
    down = FleetProvider({"cloud": "local", "fleet": {"kubernetes": {"namespace": "ml"}}}, "demo")

    for _ in range(2):
        assert down.nodes_for_teardown({"ray-node-type": "head"}) == []

    assert capsys.readouterr().err.count("kubectl --namespace=ml delete") == 1


def test_a_local_head_is_told_where_the_users_own_files_are(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    cluster = {"provider": {"fleet": {"kubernetes": {"kubeconfig": "~/config"}, "listen": 8443}}}

    fleet = LocalCloud({}, "demo").prepare_for_head(cluster)["provider"]["fleet"]

    assert fleet == {"kubernetes": {"kubeconfig": f"{tmp_path}/config"}, "listen": 8443}


@pytest.mark.slow
def test_rayfleet_down_shows_a_warning_although_it_hides_the_rest_of_rays_output(
    tmp_path, capsys, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    file = tmp_path / "cluster.yaml"
    file.write_text(yaml.safe_dump(example(fleet={"kubernetes": {"namespace": "ml"}})))

    lifecycle.down(file)

    assert "kubectl --namespace=ml delete" in capsys.readouterr().err


@pytest.mark.slow
def test_ray_dashboard_forwards_to_wherever_a_local_clusters_dashboard_is(tmp_path):
    cloud = LocalCloud({"cloud": "local"}, "demo")
    with socket.create_server(("127.0.0.1", 0)) as dashboard, socket.socket() as near:
        near.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        near.bind(("127.0.0.1", 0))  # holds the number, without listening
        [instance] = cloud.launch({}, {"ray-node-type": "head"}, 1, zone="local", key="a")
        try:
            ports = json.loads((file := tmp_path / "clusters/demo/ports.json").read_text())
            ports["ports"]["dashboard"] = dashboard.getsockname()[1]
            file.write_text(json.dumps(ports))

            cloud.command_runner(instance, {}).run("true", port_forward=[(near.getsockname()[1], 8265)])

            with socket.create_connection(near.getsockname()) as browser, dashboard.accept()[0] as served:
                browser.sendall(b"GET")
                assert served.recv(3) == b"GET"
        finally:
            cloud.terminate([instance.id])
