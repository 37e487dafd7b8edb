"""`rayfleet ssh`, the printed settings, and what is said when there is no way in."""

import asyncio
import os
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from rayfleet.cli import ssh_settings
from rayfleet.client.action import Action
from rayfleet.client.ssh import check_open_to_ssh
from rayfleet.errors import Conflict, InvalidInput
from rayfleet.formats.connection import Connection
from rayfleet_actors.head.pools.kubernetes.streams import Streams
from rayfleet_actors.protocol.messages import StreamTarget
from rigs import other_systems
from rigs.openssh import OpenSsh
from rigs.waiting import until

slow = pytest.mark.slow


@slow
def test_rayfleet_ssh_keeps_words_apart_and_exits_with_the_commands_code(process):
    words = ("sh", "-c", 'cat; echo "$1"; exit 3', "sh", "a  b; $HOME")

    done = process.client.rayfleet("ssh", process.action.id[:8], "--", *words, input="given\n", code=3)

    assert (done.stdout, done.stderr) == ("given\na  b; $HOME\n", "")


@slow
def test_the_command_and_the_proxy_use_nothing_that_windows_lacks(process):
    id = process.action.id
    as_on_windows = [sys.executable, "-P", other_systems.__file__, "win32", "-m", "rayfleet"]
    proxy = f"ProxyCommand={shlex.join([*as_on_windows, 'ssh-proxy', id])}"

    done = process.client.run([*as_on_windows, "ssh", id, "-o", proxy, "--", "cat; exit 3"], 3, "given")

    assert done.stdout == "given"


@slow
def test_the_settings_work_from_odd_paths_with_no_variable_set_and_hold_no_token(
    rig, fleet, tmp_path, monkeypatch
):
    odd = tmp_path / '100% o\'dd "$(touch x)" #%h'
    odd.mkdir()
    (odd / "venv").symlink_to(sys.prefix)
    monkeypatch.setenv("RAYFLEET_HOME", str(odd / "home"))
    Connection("lab", "local", rig.port, 0, 0, rig.token).save()
    (tmp_path / "lab").write_text("not a cluster file")
    client = OpenSsh(tmp_path, {"RAYFLEET_HOME": str(odd / "home")})
    printed = client.run([odd / "venv/bin/python", "-m", "rayfleet", "ssh-config", "--suffix", "lab"]).stdout
    client.config.write_text(printed)
    action = fleet.submit(["sleep", "600"], name="Fine.Tune")
    action.wait(120, until="running")

    done = client("ssh", "Fine.Tune.lab", "echo $RAYFLEET_ACTION_ID", env={"PATH": os.environ["PATH"]})

    assert (done.stdout, done.stderr) == (f"{action.id}\n", "")
    assert "--cluster lab" in printed
    assert "100%% o" in printed.partition(" -m ")[0]
    assert rig.token not in printed
    action.stop()


@slow
def test_only_its_owner_enters_an_action_and_a_token_may_come_from_a_file(rig, process, tmp_path):
    client = OpenSsh(tmp_path, rig.environment)
    (tmp_path / "token").write_text(
        client.rayfleet("token", "create", "guest").stdout, "utf-16", newline="\r\n"
    )
    client.config.write_text(client.rayfleet("ssh-config", "--token-file", "token").stdout)

    assert "only they or an admin" in client("ssh", process.host, "true", code=255).stderr


@slow
def test_a_missing_action_is_named_and_a_hosts_name_reaches_no_shell(client):
    assert "absent" in client("ssh", "absent.rayfleet", "true", code=255).stderr
    assert "proxycommand" in client("ssh", "-G", "a.rayfleet").stdout
    assert "proxycommand" not in client("ssh", "-G", "a';id;'.rayfleet", code=None).stdout


@slow
def test_a_connection_ends_with_its_action_and_says_so(fleet, client):
    action = fleet.submit(["sleep", "600"])
    action.wait(120, until="running")
    with client.sharing_one_connection(f"{action.id}.rayfleet") as master:
        action.stop()

        assert b"no longer running" in master.stderr.readline()
        assert master.wait() == 255


@slow
def test_a_client_that_exits_leaves_no_stream_to_count_against_the_limit(rig, process):
    streams = rig.agents[process.action.node].real._streams._open
    before = set(streams)

    # Not through a pipe, whose end would wait for the proxy's.
    with process.client.started("-S", "none", process.host, "true", stderr=subprocess.DEVNULL) as session:
        assert session.wait() == 0

    until(lambda: set(streams) <= before, "the stream's end", timeout=30)


@slow
def test_a_pending_or_ended_action_is_refused_with_what_to_do(fleet):
    first = fleet.submit(["sleep", "600"])
    waiting = fleet.submit(["true"], after=[first.id])

    with pytest.raises(Conflict, match=f"is pending.*rayfleet wait {waiting.id} --until running"):
        check_open_to_ssh(waiting)
    first.stop()
    first.wait(120)
    with pytest.raises(Conflict, match=r"has ended \(stopped\)"):
        check_open_to_ssh(first)


def test_an_older_head_is_named_as_the_cause():
    class OlderHead:
        def json(self, method, path):
            return {"protocol": 4}

    with pytest.raises(InvalidInput, match="too old for SSH; upgrade the head"):
        check_open_to_ssh(Action(OlderHead(), "train"))


@slow
def test_an_older_agent_is_named_as_the_cause(rig, process, monkeypatch):
    agent = rig.agents[process.action.node].real
    open_stream = agent.open_stream
    monkeypatch.setattr(
        agent, "open_stream", lambda key, target: open_stream(key, replace(target, ssh=False))
    )

    done = process.client("ssh", "-S", "none", process.host, "true", code=255)

    assert "too old for SSH. Use `rayfleet exec`" in done.stderr


@slow
def test_a_failure_that_is_kept_open_can_be_entered(fleet, client):
    action = fleet.submit("exit 1", keep_on_failure="10m", env={"CLUE": "here"})
    until(lambda: action.view["kept_until"])

    assert client("ssh", f"{action.id}.rayfleet", "echo $CLUE").stdout == "here\n"
    action.stop()


def test_a_pod_is_refused_with_what_works_instead():
    pods = Streams(api=None, spawn=None)

    with pytest.raises(Conflict, match=r"Kubernetes pod.*rayfleet exec"):
        asyncio.run(pods.open("pod", StreamTarget(ssh=True)))


def test_on_windows_the_proxy_is_quoted_for_no_shell(monkeypatch):
    monkeypatch.setattr(sys, "executable", r"C:\Program Files\100%\python.exe")

    text = ssh_settings.config_text(["--cluster", "lab"], "rayfleet", platform="win32")

    python = r'"C:\Program Files\100%%\python.exe"'
    proxy = '-P -m rayfleet ssh-proxy --cluster lab --suffix rayfleet -- "%n"'
    assert f"    ProxyCommand {python} {proxy}" in text.splitlines()
    assert "    UserKnownHostsFile /dev/null" in text.splitlines()


@pytest.mark.parametrize(
    ("words", "suffix"),
    [([], "*"), ([], "a b"), ([], "a\nHost b"), ([], ""), (["--home", "/a\nUser b"], "lab")],
)
def test_what_would_change_the_settings_meaning_is_refused(words, suffix):
    with pytest.raises(InvalidInput):
        ssh_settings.config_text(words, suffix)


@slow
def test_neither_the_agent_nor_the_command_loads_asyncssh_before_it_is_needed():
    script = "import sys, rayfleet.cli.ssh, rayfleet_actors.agent.node; sys.exit('asyncssh' in sys.modules)"

    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
