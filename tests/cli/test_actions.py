"""The commands, against the real scheduler, API and agents."""

import json
import os
import pty
import signal
import sys
import urllib.request
from pathlib import Path

import pytest

from rigs.fleet import free_port
from rigs.images import image
from rigs.waiting import until

pytestmark = pytest.mark.usefixtures("rig")


def running(cli, *flags, command=("sleep", "600")):
    id = cli.out("submit", *flags, "--", *command)
    cli("wait", id, "--until", "running")
    return id


def test_run_puts_only_the_log_on_stdout_and_exits_with_the_actions_code(cli):
    script = r'printf "$RAYFLEET_GPU_MEMORY_MIB \377\033[1m"; exit 7'

    result = cli("run", "--gpu-memory", "5GiB", "sh", "-c", script, code=7)

    assert result.stdout_bytes == b"5120 \xff\x1b[1m"
    assert "5GiB of simulated card 0" in result.stderr
    assert " failed" in result.stderr


def test_run_of_a_missing_command_fails_and_says_why(cli):
    assert "no-such-program" in cli("run", "no-such-program", code=127).stderr


def test_a_gpu_flag_after_the_command_is_pointed_out_unless_a_card_was_asked_for(cli):
    late = ("true", "--gpu-memory", "6GiB")

    assert "--gpu-memory follows the command" in cli("submit", *late).stderr
    assert "follows the command" not in cli("submit", "--gpus", "1", *late).stderr


@pytest.mark.parametrize(
    ("flags", "preemptible"),
    [
        (("--preemptible", "false", "--"), False),
        (("--preemptible=False",), False),
        (("--project", "--preemptible", "--preemptible", "true"), True),
        (("--preemptible",), True),
    ],
)
def test_a_switch_may_be_given_a_value_which_is_not_taken_for_the_command(cli, flags, preemptible):
    command = ["echo", "--preemptible", "false"]

    spec = cli.json("show", cli.out("submit", *flags, *command))["spec"]

    assert (spec["preemptible"], spec["command"]) == (preemptible, command)


def test_show_gives_durations_exactly_and_with_their_unit(cli):
    id = cli.out("submit", "--timeout", "8h", "--stop-grace", "1h1s", "--cpus", "2", "true")

    lines = [line.split() for line in cli.out("show", id).split("\n")]

    for field in (["timeout", "8h"], ["stop_grace", "3601s"], ["cpus", "2"]):
        assert field in lines


def test_ps_lists_what_show_gives_and_the_ended_only_on_request(cli):
    ended = cli.out("submit", "--label", "case=ps", "true")
    cli("wait", ended)
    live = running(cli, "--gpu-memory", "6 GB", "--name", "[red]模型", "--label", "case=ps")

    [listed] = cli.json("ps")

    assert listed.keys() == cli.json("show", live).keys()
    assert (listed["id"], listed["gpus"][0]["memory_mib"]) == (live, 6144)
    assert cli.out("ps", "-aq", "--label", "case=ps").split() == [ended, live]
    assert cli.out("ps", "-q", "--state", "succeeded,failed", "--label", "case=ps") == ended
    assert cli.out("ps").split("\n")[1].split()[:4] == [live, "[red]模型", "running", "6GiB"]
    assert "6GiB of card 0" in cli.out("show", "[red]模型")


def test_a_sweep_from_a_file_is_awaited_and_fetched_by_label(cli):
    Path("jobs/src").mkdir(parents=True)
    Path("jobs/src/step.sh").write_text('echo "$LR" | tee "$RAYFLEET_OUTPUT_DIR/lr"')
    Path("jobs/sweep.yaml").write_text(
        "- &first {command: [sh, step.sh], code: src, gpu_memory: 1GiB, env: {LR: 0.10}}\n"
        "- {<<: *first, env: {LR: 1e-3}}\n"
    )

    ids = cli.out("submit", "-f", "jobs/sweep.yaml", "--label", "sweep=lr").split("\n")
    ended = cli.json("wait", "--label", "sweep=lr")
    cli("get", "--label", "sweep=lr", "all")
    cli("get", ids[0], "one")

    assert [(view["id"], view["state"]) for view in ended] == [(id, "succeeded") for id in ids]
    assert [Path("all", id, "lr").read_text() for id in ids] == ["0.10\n", "1e-3\n"]
    assert Path("one/lr").read_text() == "0.10\n"
    assert cli.json("logs", ids[1]) == "1e-3"


def test_the_schedulers_refusal_names_the_line_and_nothing_is_submitted(cli):
    file = "- {command: a, name: refused}\n- command: b\n  shm_size: 1GiB\n"

    assert "line 3: shm_size: applies to containers only" in cli.error("submit", "-f", "-", input=file)
    assert "24GiB" in cli.error("submit", "--gpu-memory", "100GiB", "true")
    assert "no action 'refused'" in cli.error("show", "refused")


def test_a_dry_run_prices_what_it_would_launch_and_submits_nothing(cli):
    plan = cli("submit", "--dry-run", "--gpu-memory", "20GiB", "true").stdout

    assert "1 x big" in plan
    assert "$2.00 an hour" in plan
    assert cli.json("ps") == []


def test_wait_tells_a_timeout_from_a_failure_and_from_a_misspelt_label(cli):
    first = running(cli)
    second = cli.out("submit", "--after", first, "true")

    assert first in cli.out("why", second)
    assert "still running" in cli("wait", first, "--timeout", "0.1s", code=124).stderr
    assert "No action matches" in cli.error("wait", "--label", "no=such")
    assert cli.out("stop", first, second).split() == [second, first]
    assert {view["state"] for view in cli.json("wait", first, second, code=1)} == {"stopped"}


def test_every_report_gives_the_reason_code_beside_the_sentence(cli):
    first = running(cli)
    second = cli.out("submit", "--after", first, "true")

    assert [view["reason_code"] for view in cli.json("ps")] == [None, "dependency"]
    assert cli.json("why", second)["reason_code"] == "dependency"
    assert ["reason", "code", "dependency"] in [line.split() for line in cli.out("show", second).split("\n")]

    cli("stop", first)
    assert cli.json("show", first)["reason_code"] == "stop_requested"
    assert "reason_code=stop_requested" in cli.out("events", first)
    cli("restart", first)
    assert "(stop_requested)" in cli.out("show", first)


def test_a_wrong_id_among_several_stops_none(cli):
    id = running(cli)

    cli.error("stop", id, "no-such-id")

    assert cli.json("show", id)["state"] == "running"


def test_restart_changes_the_fields_given_and_keeps_the_others(cli):
    id = cli.out(
        "submit", "-e", "A=1", "-e", "B=1", "--gpu-memory", "1g", "echo $A$B $RAYFLEET_GPU_MEMORY_MIB"
    )
    cli("wait", id)

    assert cli.out("restart", id, "-e", "B=2", "--gpu-memory", "2g") == id
    assert cli.out("logs", "-f", id) == "11 1024\n12 2048"
    assert cli.out("logs", id, "--attempt", "1") == "11 1024"
    assert cli.out("logs", id, "--tail", "1") == "12 2048"
    assert "--retries:" in cli.error("restart", id, "--retries", "some")
    assert "with an image" in cli.error("restart", id, "--same-container")


@pytest.mark.slow
def test_restart_in_the_same_container_finds_its_files_again(cli):
    with image() as name:
        cli("run", "--id", "counter", "--image", name, "echo x >> /count; wc -l < /count")

        cli("restart", "counter", "--same-container")

        assert cli.out("logs", "-f", "counter").split() == ["1", "2"]


def test_exec_passes_input_output_and_the_exit_code(cli):
    id = running(cli)

    result = cli(
        "exec", id, "--", "sh", "-c", "cat; echo $RAYFLEET_ACTION_ID >&2; exit 4", input="in", code=4
    )

    assert (result.stdout, result.stderr) == ("in", f"{id}\n")


def test_port_forward_reaches_an_actions_server(cli, spawn):
    Path("page.txt").write_text("served")
    port = str(free_port())
    id = running(cli, command=(sys.executable, "-um", "http.server", port, "--bind", "127.0.0.1"))
    until(lambda: "Serving" in cli.out("logs", id))

    address = spawn("port-forward", id, port).stdout.readline().decode().strip()

    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/page.txt") as reply:
        assert reply.read() == b"served"


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM])
def test_interrupting_run_stops_its_action(cli, spawn, interruption):
    id = f"interrupted-{interruption}"
    heeded = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = spawn("run", "--id", id, "echo up; exec sleep 600", **heeded)
    assert process.stdout.readline() == b"up\n"

    process.send_signal(interruption)

    assert b"Traceback" not in process.communicate()[1]
    assert process.returncode == 130
    assert cli.json("show", id)["state"] == "stopped"


def test_a_closed_pipe_ends_logs_quietly_and_leaves_the_action(cli, spawn):
    id = running(cli, command=["while :; do echo more; sleep 0.1; done"])
    process = spawn("logs", "-f", id)
    process.stdout.readline()

    process.stdout.close()

    assert process.stderr.read() == b""
    assert cli.json("show", id)["state"] == "running"


def test_ps_loads_nothing_heavy(spawn):
    output, imports = spawn("ps", "--json", python=("-X", "importtime")).communicate()

    loaded = {line.rpartition("|")[2].strip() for line in imports.decode().splitlines()}
    assert json.loads(output) == []
    assert "click" in loaded
    assert not loaded & {"ray", "pydantic", "numpy", "rich", "yaml", "httpx", "asyncio", "tenacity"}


def test_the_help_loads_nothing_heavy(spawn):
    _, imports = spawn("--help", python=("-X", "importtime")).communicate()

    loaded = {line.rpartition("|")[2].strip() for line in imports.decode().splitlines()}
    assert "click" in loaded
    assert not loaded & {"ray", "pydantic", "numpy", "rich", "yaml", "httpx", "asyncio", "tenacity"}


def test_watch_follows_the_fleet_and_gives_the_terminal_back(cli, spawn):
    screen, terminal = pty.openpty()
    heeded = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    process = spawn("ps", "--watch", stdout=terminal, **heeded)
    seen = bytearray()

    def shows(text):
        while text not in seen:
            seen.extend(os.read(screen, 65536))

    shows(b"Ctrl-C ends")
    shows(running(cli).encode())
    process.send_signal(signal.SIGINT)
    shows(b"\x1b[?25h\x1b[?1049l")

    assert process.wait() == 130
    os.close(screen)
    os.close(terminal)


def test_the_shell_completes_commands_flags_and_ids(cli, monkeypatch):
    id = running(cli)
    assert "_RAYFLEET_COMPLETE" in cli.out("completion", "bash")
    monkeypatch.setenv("_RAYFLEET_COMPLETE", "bash_complete")

    def offered(line):
        monkeypatch.setenv("COMP_WORDS", f"rayfleet {line}")
        monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
        return [item.partition(",")[2] for item in cli.out().split()]

    assert offered("su") == ["submit"]
    assert offered("run --gpu-mo") == ["--gpu-model"]
    assert offered(f"logs {id[:8]}") == [id]
    monkeypatch.delenv("_RAYFLEET_COMPLETE")
