import getpass
import json
import os
import shutil
import socket
import subprocess
from pathlib import Path

import pynvml
import pytest
import yaml
from click.testing import CliRunner
from docker import APIClient

from rayfleet.cli.root import root
from rayfleet.formats.connection import Connection
from rayfleet_actors.agent import checks
from rigs.images import need_docker
from rigs.needs import need
from rigs.nvml import FakeCard
from rigs.waiting import until

EXAMPLE = Path(__file__).parents[2] / "cluster_configs/local.yaml"


@pytest.fixture
def no_docker(monkeypatch, tmp_path):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none")


@pytest.fixture
def doctor(monkeypatch, tmp_path, driver, no_docker):
    monkeypatch.setenv("RAYFLEET_HOME", str(tmp_path / "home"))
    nvml = driver()

    def run(*arguments):
        result = CliRunner().invoke(root, ["doctor", "--json", *map(str, arguments)], catch_exceptions=False)
        report = json.loads(result.stdout)
        assert result.exit_code == (0 if report["ok"] else 1)
        assert all(check["fix"] for check in report["checks"] if check["status"] in ("warn", "fail"))
        return report["checks"]

    run.nvml = nvml
    return run


@pytest.fixture
def cluster_file(tmp_path):
    def write(provider=None, **sections):
        cluster = yaml.safe_load(EXAMPLE.read_text()) | sections
        cluster["provider"] |= {"fleet": {"disk_threshold": 1}} | (provider or {})
        (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(cluster))
        return tmp_path / "cluster.yaml"

    return write


def only(found, name):
    return [
        (check["status"], f"{check['detail']}; {check['fix']}") for check in found if check["check"] == name
    ]


def test_a_sound_file_and_machine_pass_and_nothing_is_left_behind(doctor, cluster_file, tmp_path):
    found = doctor(cluster_file())

    assert "fail" not in {check["status"] for check in found}
    assert "Tesla T4, 16320MiB allocatable (driver 570" in only(found, "cards")[0][1]
    assert only(found, "docker")[0][0] == "warn"
    assert not (tmp_path / "home").exists()


def test_a_mistake_in_the_file_is_shown_with_its_line_and_the_machine_is_still_checked(doctor, cluster_file):
    file = cluster_file({"fleet": {"lingr": "5s"}})

    [(status, text)] = only(found := doctor(file), "cluster file")

    assert status == "fail" and ", line " in text and "did you mean 'linger'" in text
    assert only(found, "cards")
    assert "fix:  did you mean 'linger'?" in CliRunner().invoke(root, ["doctor", str(file)]).stdout


def test_a_missing_file_or_mount_fails_and_having_no_cluster_does_not(doctor, cluster_file, tmp_path):
    assert only(doctor(tmp_path / "absent.yaml"), "cluster file")[0][0] == "fail"
    assert only(doctor(cluster_file(file_mounts={"~/a": "/no/such"})), "cluster file")[0][0] == "fail"
    assert only(doctor(), "cluster file")[0][0] == "skip"


def test_a_broken_driver_and_an_unusable_card_come_with_their_fixes(doctor, cluster_file):
    doctor.nvml.change(0, state="mig")
    assert "-mig 0" in dict(only(doctor(cluster_file()), "cards"))["fail"]

    doctor.nvml.set_error(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    assert "reboot" in dict(only(doctor(cluster_file()), "cards"))["fail"]


def test_no_driver_fails_only_on_a_node_that_should_have_cards(driver, config, tmp_path, no_docker):
    driver(error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)

    statuses = [only(checks.check_node(config(cards), tmp_path), "cards")[0][0] for cards in (0, 1)]

    assert statuses == ["ok", "fail"]


def test_a_full_disk_and_a_taken_port_range_fail(doctor, cluster_file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        fleet = {"disk_threshold": 0.000001, "ports": {"range": f"{port}-{port}"}}
        found = doctor(cluster_file({"fleet": fleet}))

    assert "disk_threshold" in dict(only(found, "disk"))["fail"]
    assert "ports.range" in dict(only(found, "ports"))["fail"]


def test_a_cluster_that_is_recorded_but_does_not_answer_fails(doctor, cluster_file):
    file = cluster_file(cluster_name="silent")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        Connection("silent", "local", closed.getsockname()[1], 1, 1, "token").save()
        found = doctor(file, "--timeout=0s")

    assert "rayfleet up" in dict(only(found, "cluster"))["fail"]


@pytest.mark.slow
def test_cards_without_dockers_nvidia_runtime_fail(driver, config, tmp_path, monkeypatch):
    need_docker()
    driver(FakeCard())
    real = APIClient.info
    monkeypatch.setattr(APIClient, "info", lambda client: real(client) | {"Runtimes": {}})
    monkeypatch.setenv("PATH", str(tmp_path))

    found = checks.check_node(config(1), tmp_path)
    assert only(found, "docker")[0][0] == "ok"
    assert "nvidia-ctk" in dict(only(found, "nvidia runtime"))["fail"]

    (tmp_path / "nvidia-container-runtime-hook").touch(0o755)
    assert only(checks.check_node(config(1), tmp_path), "nvidia runtime")[0][0] == "ok"


@pytest.mark.slow
def test_a_clouds_credentials_are_tried_without_creating_anything(doctor, cluster_file):
    from rigs.aws import aws_rig

    with aws_rig() as ec2:
        types = {"head": {"node_config": ec2.node_config, "resources": {}}}
        file = cluster_file(ec2.provider, available_node_types=types, auth={"ssh_user": "ubuntu"})

        found = doctor(file)
        assert only(found, "credentials")[0][0] == "ok"
        assert "provider.fleet.prices" in dict(only(found, "node type"))["warn"]
        assert only(found, "docker")[0][0] == "skip"  # no action runs on this machine
        assert all(call.startswith(("Describe", "Get")) for call in ec2.calls)

        ec2.refuse("*", 401, "AuthFailure")
        assert "AuthFailure" in dict(only(doctor(file), "credentials"))["fail"]


@pytest.mark.slow
def test_ssh_hosts_are_logged_in_to(doctor, cluster_file, tmp_path):
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    need(sshd and shutil.which("rsync"), "apt-get install openssh-server rsync")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    key, allowed = tmp_path / "key", tmp_path / "key.pub"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    # The server is the proxy command, so no socket is opened.
    server = (
        f"{sshd} -i -f /dev/null -h {key} -o AuthorizedKeysFile={allowed} -o StrictModes=no -o UsePAM=yes"
    )
    file = cluster_file(
        {"cloud": "ssh", "head_ip": "127.0.0.2", "worker_ips": ["127.0.0.3"]},
        auth={"ssh_user": getpass.getuser(), "ssh_private_key": str(key), "ssh_proxy_command": server},
        available_node_types={name: {"node_config": {}, "resources": {}} for name in ("head", "worker")},
        max_workers=1,
    )

    assert [status for status, _ in only(doctor(file), "credentials")] == ["ok", "ok"]
    allowed.write_text("")
    assert "Permission denied" in dict(only(doctor(file), "credentials"))["fail"]
    key.chmod(0o644)
    assert "chmod 600" in dict(only(doctor(file), "ssh"))["fail"]


@pytest.mark.slow
def test_the_nodes_of_a_running_cluster_are_checked(doctor, tmp_path, monkeypatch):
    from rigs.fleet import InProcessFleet

    with InProcessFleet(tmp_path, fleet={"disk_threshold": 1}) as rig:
        monkeypatch.setenv("RAYFLEET_TOKEN", rig.token)
        rig.call(rig.scheduler.add_node, "small")
        until(
            lambda: any(node["gpus"] and node["state"] == "ready" for node in rig.call(rig.scheduler.nodes))
        )

        found = [check for check in doctor("--cluster", rig.url) if check["where"] == "small-1"]

    assert "16GiB allocatable (simulated)" in dict(only(found, "cards"))["ok"]


@pytest.mark.slow
def test_the_bucket_is_tried_without_writing_to_it(doctor, cluster_file, s3_bucket):
    def finding_for(url):
        fleet = {"disk_threshold": 1, "storage": s3_bucket.setting | {"url": url}}
        [finding] = only(doctor(cluster_file({"fleet": fleet})), "storage")
        return finding

    assert finding_for(s3_bucket.url)[0] == "ok"
    assert finding_for("s3://absent") == (
        "fail",
        "the bucket of s3://absent does not exist; create it, or correct its name",
    )
    assert s3_bucket.keys() == []
