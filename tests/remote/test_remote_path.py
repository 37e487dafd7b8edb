"""`ray up` over real SSH, an action sent through the tunnel to an autoscaled worker, and `ray down`."""

import contextlib
import platform
import shutil
import sys
from pathlib import Path

import httpx
import pytest

import rayfleet
from rigs import hosts
from rigs.aws import aws_rig
from rigs.cluster import Cluster, example, temporary_home
from rigs.waiting import until

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(600)]

WHERE = "uname -n; python -c 'import rayfleet_actors; print(rayfleet_actors.__file__)'"
SERVICE = Path(__file__).parents[2] / "examples/service/service.yaml"


@contextlib.contextmanager
def remote_cluster(config, network):
    """Whatever `ray down` leaves ends with the hosts."""
    with temporary_home() as home:
        cluster = Cluster({**config, "auth": network.auth}, home)
        try:
            cluster.started = cluster.up()
            yield cluster
        except BaseException:
            for log in network.folder.glob("*/ray/session_latest/logs/monitor.*"):
                print(f"==> {log} <==\n{log.read_text(errors='replace')[-4000:]}")
            raise


def ssh_file(name, network, **fields):
    head, *workers = (host.address for host in network.hosts)
    gpu = {"node_config": {"hosts": workers, "simulated_gpus": ["16GiB"]}}
    config = example(name, types={"head": {"node_config": {"hosts": [head]}}, "gpu": gpu}, **fields)
    config["provider"]["cloud"] = "ssh"
    return config


def run_on_a_worker(fleet, **fields):
    """Returns the machine's name. The action ran with the rayfleet that was shipped."""
    action = fleet.submit(WHERE, **fields)
    result = action.wait(timeout=300)
    assert result.state == "succeeded", (result.reason, list(action.logs()))
    machine, module = action.logs()
    assert "/.rayfleet-env/venv/" in module
    return machine


def serve_and_watch(cluster):
    """The gateway and the dashboard listen on the head's loopback, so each needs its tunnel."""
    url = cluster.rayfleet("service", "deploy", "-f", SERVICE).stdout.strip()
    token = cluster.rayfleet("service", "show", "line", "--token").stdout.strip()
    assert httpx.get(f"{url}/predict?x=2").status_code == 401
    answer = httpx.get(f"{url}/predict?x=2", headers={"Authorization": f"Bearer {token}"}, timeout=120)
    assert answer.json() == {"y": 7}
    assert "<title>rayfleet" in httpx.get(cluster.rayfleet("dashboard", "--no-open").stdout.strip()).text


def claims(network):
    return [file for host in network.hosts for file in host.home.glob(".rayfleet/claims/*")]


def test_machines_over_ssh_are_claimed_used_and_left_running_with_nothing_of_ours():
    with hosts.network(2) as network, remote_cluster(ssh_file("lab", network), network) as cluster:
        head, worker = network.hosts
        # A teammate has the file and the key, but neither the record nor the token.
        for folder in (".rayfleet", ".ray"):
            shutil.rmtree(cluster.home / folder)
        cluster.run(sys.executable, "-m", "rayfleet_provider.locate", cluster.file)
        assert cluster.connection.ssh.host == head.address

        with rayfleet.connect(cluster.file) as fleet:
            assert run_on_a_worker(fleet, gpu_memory="4GiB") == "host3"
            with fleet.executor(1, gpu_memory="4GiB") as pool:
                assert pool.submit(platform.node).result(timeout=300) == "host3"
            fleet.submit(["sleep", "600"], gpu_memory="4GiB").wait(timeout=120, until="running")
        serve_and_watch(cluster)
        assert "sleep 600" in worker.processes() and len(claims(network)) == 2
        logs = [log for log in network.folder.glob("*/ray/session_latest/logs/*") if log.is_file()]
        # Ray says this when it has guessed its address by aiming a socket at a public one.
        assert "external connectivity" not in cluster.started.stdout + cluster.started.stderr
        assert logs and [log for log in logs if b"external connectivity" in log.read_bytes()] == []
        # As if the team ran something of its own there, which Ray's `ray stop` would kill for its name.
        head.run("bash -c 'exec -a monitor.py sleep 600' >/dev/null 2>&1 &")

        cluster.down()

        assert (head.processes(), worker.processes()) == (["monitor.py 600"], [])
        assert claims(network) == [] and not (head.home / "ray_bootstrap_key.pem").exists()
        assert (cluster.folder / "backup.tar").stat().st_size > 0


def test_ec2_instances_are_rented_used_and_all_terminated_and_a_worker_without_a_head_powers_off():
    with hosts.network() as network, aws_rig(host=network.address, real_time=True) as ec2:
        spare = [network.add_host(ec2.environment) for _ in range(2)]
        worker = spare[1]
        ec2.on_launch = lambda instance_id: spare.pop(0).address
        powered_off = network.folder / "powered-off"
        machine = {**ec2.node_config, "KeyName": "ours"}
        types = {
            "head": {"node_config": {**machine, "InstanceType": "m5.large"}},
            "cpu": {"node_config": {**machine, "InstanceType": "m5.xlarge"}, "max_workers": 1},
        }
        config = example("rented", types=types, idle_timeout_minutes=10)
        config["provider"] = {
            **ec2.provider,
            "power_off_command": f"uname -n > {powered_off}",  # a recorder in place of `shutdown`
            "fleet": {"orphan_timeout": "2s"},
        }
        with remote_cluster(config, network) as cluster:
            with rayfleet.connect(cluster.file) as fleet:
                assert run_on_a_worker(fleet, node="cpu") == "host3"
                assert {node["id"] for node in fleet.nodes()} == ec2.alive()
            assert len(ec2.alive()) == 2 and not powered_off.exists()

            network.hosts[0].run("ip route add blackhole " + worker.address)
            assert until(lambda: powered_off.exists() and powered_off.read_text(), timeout=120) == "host3\n"

            cluster.down()
            assert ec2.alive() == set()
            assert (cluster.folder / "backup.tar").exists()


def test_with_rays_docker_section_actions_run_in_its_container_and_images_beside_it():
    with hosts.network(2) as network:
        config = ssh_file("boxed", network, docker=network.docker_section())
        worker = network.hosts[1]
        with remote_cluster(config, network) as cluster:
            with rayfleet.connect(cluster.file) as fleet:
                assert run_on_a_worker(fleet, gpu_memory="4GiB") == "host3"
                beside = fleet.submit(
                    'echo kept > "$RAYFLEET_OUTPUT_DIR/note"; sleep 600',
                    image=hosts.IMAGE,
                    pull="never",
                    volumes=["/usr:/usr:ro"],
                    node="gpu",
                )
                assert beside.wait(timeout=120, until="running").state == "running", beside.why()
            assert len(worker.run("docker ps -q").split()) == 2
            until(lambda: list(worker.home.glob(".rayfleet/nodes/**/note")), "the output, on the host's disk")
            assert not (worker.home / ".rayfleet-env").exists()

            cluster.down()

            assert [host.run("docker ps -aq") for host in network.hosts] == ["", ""]
            assert claims(network) == [] and (cluster.folder / "backup.tar").exists()
