import dataclasses
import getpass
import os
import shutil
import socket
import subprocess
import sys

import pytest

import rayfleet
from rayfleet.client import tunnel
from rayfleet.client.session import Unreachable
from rayfleet.client.tunnel import master, plain
from rayfleet.formats import connection
from rigs.fleet import free_port
from rigs.needs import need
from rigs.waiting import until


@pytest.fixture(autouse=True)
def home(own_home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("RAYFLEET_HOME", "RAYFLEET_API_PORT", "RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def record(rig):
    record = connection.Connection("rig", "local", rig.port, 1, 2, rig.token)
    record.save()
    return record


def test_a_cluster_is_found_by_its_file_its_name_its_url_or_as_the_last_one_up(rig, record, tmp_path):
    (file := tmp_path / "cluster.yaml").write_text("cluster_name: rig")
    for given in (file, str(file), "~/cluster.yaml", "rig", rig.url, f"{rig.url}/", None):
        assert rayfleet.connect(given).name == "rig"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_rays_token_is_read_whatever_editor_saved_it(rig, tmp_path, monkeypatch, encoding):
    (tmp_path / "token").write_text(f"{rig.token}\r\n", encoding=encoding)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))

    assert rayfleet.connect(rig.url).name == "rig"


def test_on_a_head_its_own_cluster_comes_before_the_variable(rig, tmp_path, monkeypatch):
    (tmp_path / ".ray").mkdir()
    (tmp_path / ".ray/auth_token").write_text(f"{rig.token}\n")
    monkeypatch.setenv("RAYFLEET_CLUSTER", "missing.yaml")
    with pytest.raises(rayfleet.InvalidInput, match=r"missing\.yaml"):
        rayfleet.connect()

    monkeypatch.setenv("RAYFLEET_API_PORT", str(rig.port))
    assert rayfleet.connect().name == "rig"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (None, "No cluster is up"),
        ("http://head.invalid:8443", "unencrypted"),
        ("ray://127.0.0.1:10001", "not a cluster's URL"),
        ("https://127.0.0.1:port", "not a cluster's URL"),
    ],
)
def test_a_cluster_that_cannot_be_meant_is_refused_with_the_fix(given, words):
    with pytest.raises(rayfleet.FleetError, match=words):
        rayfleet.connect(given)


def test_a_url_where_nothing_listens_is_unavailable():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(rayfleet.Unavailable, match="Connection refused"):
            rayfleet.connect(f"http://127.0.0.1:{unused.getsockname()[1]}", timeout=0.1)


def test_a_wait_follows_a_rewritten_record_and_ends_when_the_cluster_is_brought_down(rig, record):
    fleet = rayfleet.connect()
    action = fleet.submit("true")
    rig.stop_scheduler()
    old_port, rig.port = rig.port, free_port()
    try:
        with pytest.raises(rayfleet.WaitTimeout, match="not answering"):
            action.wait(0.1)
        dataclasses.replace(record, api_port=rig.port).save()
        rig.start_scheduler()
        assert action.wait(60).state == "succeeded"

        rig.stop_scheduler()
        connection.forget("rig")
        with pytest.raises(rayfleet.NotFound, match="is not up"):
            action.wait()
        with pytest.raises(rayfleet.NotFound, match="is not up"):
            rayfleet.connect("rig")
    finally:
        rig.port = old_port
        rig.restart_scheduler()


def test_reading_and_submitting_load_no_heavy_library(rig):
    script = (
        "import sys, rayfleet; fleet = rayfleet.connect(); fleet.submit('true').wait(60); fleet.actions()\n"
        "print(*{'pydantic', 'ray', 'numpy', 'httpx', 'yaml', 'tenacity'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], env=os.environ | rig.environment) == b"\n"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", [master, plain], ids=["as a control master", "as on Windows"])
def test_a_head_that_ssh_cannot_reach_is_named_with_what_ssh_said(kind):
    need(shutil.which("ssh"), "apt-get install openssh-client")
    access = connection.SshAccess("head.invalid", "user", None, "false")

    with pytest.raises(Unreachable, match=r"by ssh .*(Connection closed|Broken pipe)"):
        kind.open_tunnel(access, 1)
    kind.close_tunnel(access, 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [master, plain], ids=["as a control master", "as on Windows"])
def test_a_remote_head_is_reached_through_one_tunnel_which_is_reopened_when_it_breaks(
    record, tmp_path, monkeypatch, kind
):
    monkeypatch.setattr(tunnel, "open_tunnel", kind.open_tunnel)
    sshd = shutil.which("sshd", path="/usr/sbin:/usr/bin")
    need(sshd and shutil.which("ssh"), "apt-get install openssh-server openssh-client")
    if os.getuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)
    key, logins = tmp_path / "key", tmp_path / "sshd.log"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    (tmp_path / "sshd_config").write_text(
        f"HostKey {key}\nAuthorizedKeysFile {key}.pub\nStrictModes no\nUsePAM no\n"
        "KexAlgorithms curve25519-sha256\n"
        # A `sleep` would outlast its connection, and so the test.
        "ForceCommand tail --pid $PPID -f /dev/null\n"
    )
    access = connection.SshAccess(
        "head.invalid", getpass.getuser(), str(key), f"{sshd} -i -f {tmp_path}/sshd_config -E {logins}"
    )
    dataclasses.replace(record, ssh=access).save()
    try:
        fleet = rayfleet.connect()
        port = fleet._endpoint().port
        assert rayfleet.connect()._endpoint().port == port != record.api_port
        assert logins.read_text().count("Accepted publickey") == 1

        kind.close_tunnel(access, record.api_port)
        until(lambda: not is_listening(port))
        assert fleet.nodes()[0]["head"]
        (tmp_path / "sent").write_text("through the tunnel")
        action = fleet.submit("cp sent $RAYFLEET_OUTPUT_DIR", inputs=tmp_path / "sent")
        action.wait(60)
        assert [file.read_text() for file in action.download(tmp_path / "back")] == ["through the tunnel"]
        assert logins.read_text().count("Accepted publickey") == 2
    finally:
        kind.close_tunnel(access, record.api_port)
