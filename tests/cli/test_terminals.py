"""`shell`, `attach`, `run -it` and `exec -it`: the real command on a real terminal, with bash and pdb."""

import re
import shutil
import signal
import sys
from contextlib import ExitStack

import pytest

import rayfleet
from rigs.agent import pids_of, unique_sleep
from rigs.images import image
from rigs.needs import need
from rigs.sdk import one_node_fleet
from rigs.terminal import BadLine, Window
from rigs.waiting import until

PROMPT = "here> "
DETACH = "\x1dd"


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    with one_node_fleet(tmp_path_factory.mktemp("fleet")) as rig:
        yield rig


@pytest.fixture
def window(rig):
    """Starts `rayfleet` on a terminal."""
    with ExitStack() as windows:
        yield lambda *words, **options: windows.enter_context(Window("-m", "rayfleet", *words, **options))


@pytest.fixture(scope="module")
def with_bash():
    with image(programs=["bash"]) as name:
        yield name


@pytest.fixture(params=["process", "container"])
def where(request, tmp_path):
    """The flags that make an action one of each launcher."""
    if request.param == "container":
        return ["--image", request.getfixturevalue("with_bash")]
    return ["-e", f"HOME={tmp_path}", "-e", "SHELL=/bin/bash"]


def at_the_prompt(shell):
    """Wait until a new shell takes commands, and give the id of its action."""
    shell.expect("Submitted ")
    id = shell.expect(".")
    set_prompt(shell)
    return id


def set_prompt(shell):
    shell.type("PS1='here''> '\r")
    shell.expect(PROMPT)


@pytest.mark.slow
def test_a_shell_is_sized_controls_its_jobs_and_gives_its_exit_code(window, where, rig):
    sleep = f"/bin/{unique_sleep()}"
    shell = window("shell", "--gpu-memory", "1GiB", *where, columns=132, rows=43)
    id = at_the_prompt(shell)
    shell.type('echo "$(stty size), $TERM, $RAYFLEET_GPU_MEMORY_MIB, ${BASH:+bash}"\r')
    shell.expect("43 132, xterm, 1024, bash")

    shell.resize(90, 20)
    shell.type(f"stty size; {sleep}\r")
    shell.expect("20 90")
    until(lambda: pids_of(sleep))
    shell.type("\x1a")
    shell.expect("Stopped")
    shell.type("kill -KILL %1; sh -c 'echo in $((1 + 1)); exec sleep 600'\r")
    shell.expect("in 2")
    shell.type("\x03")
    shell.expect(PROMPT)
    shell.type("echo 'größe' $?; exit 7\r")

    assert shell.exit_code() == 7
    assert shell.text.count("größe 130") == 1
    assert "Ctrl-] then d detaches. Its timeout ends it in " in shell.text
    assert rig.fleet.action(id).view["spec"]["timeout"] == 8 * 3600


@pytest.mark.slow
def test_a_shell_outlives_its_line_the_scheduler_and_the_agent_with_nothing_lost_or_doubled(
    window, where, rig
):
    lines = [f"line {number}" for number in range(60)]
    with BadLine(rig.port) as line:
        shell = window("shell", *where, env={"RAYFLEET_CLUSTER": line.url})
        at_the_prompt(shell)
        shell.type("stty -echo; echo go $((1 + 1)); cat\r")
        shell.expect("go 2\r\n")
        line.loss = 0.3
        troubles = {20: rig.restart_scheduler, 40: lambda: rig.restart_agent("head-0")}
        for number, text in enumerate(lines):
            troubles.get(number, lambda: None)()
            shell.type(f"{text}\r")
            if number % 10 == 0:
                until(lambda text=text: f"{text}\r\n" in shell.text)
        shell.type("the end\r")
        echoed = shell.expect("the end")
        line.loss = 0
        shell.type("\x04")
        shell.expect(PROMPT)
        shell.type("exit\r")

        assert shell.exit_code() == 0
    assert re.findall(r"line \d+", echoed) == lines
    assert line.cuts


@pytest.mark.slow
def test_a_detached_shell_says_that_it_is_billed_and_is_attached_again(window, where, rig, cli):
    shell = window("shell", *where, "--timeout", "2h", "--stop-grace", "10m")
    id = at_the_prompt(shell)
    shell.type(r"WORD=kept; printf '\e[6nsaid %s\n' before" + "\r")
    shell.expect("said before")
    shell.type(DETACH)

    assert shell.exit_code() == 0
    assert "runs on, and is billed" in shell.text
    assert "(a shell)" in cli.out("ps", id)
    assert f"rayfleet attach {id}" in shell.text

    again = window("attach", id, columns=70, rows=25)
    again.expect("said before")
    again.type('until [ "$(stty size)" = "25 70" ]; do sleep 0.02; done; echo "still $WORD"\r')
    again.expect("still kept")
    rig.fleet.action(id).stop()

    assert again.exit_code() != 0
    assert f"{id} stopped" in again.text
    assert "\x1b[6n" not in again.text  # the terminal would answer it again, as if that were typed


@pytest.mark.slow
def test_a_full_screen_program_is_left_tidily_and_is_drawn_again(window, tmp_path):
    need(shutil.which("vim"), "apt-get install vim")
    notes = tmp_path / "notes"
    notes.write_text("first words\n")
    editor = window("run", "-it", "-n", "editor", "--", "vim", "--clean", "-n", notes)
    editor.expect("first words")
    editor.type(DETACH)

    assert editor.exit_code() == 0
    assert editor.text.rindex("\x1b[?1049l") > editor.text.rindex("\x1b[?1049h")

    again = window("attach", "editor")
    again.expect("\x1b[?1049h")
    again.expect("first words")  # as it was
    again.expect("first words")  # and as vim draws it now
    again.type("Aand more\x1b:wq\r")

    assert again.exit_code() == 0
    assert notes.read_text() == "first wordsand more\n"


@pytest.mark.slow
def test_a_breakpoint_opens_pdb_and_ctrl_c_is_the_programs(window, rig, tmp_path):
    (tmp_path / "corpus").mkdir()
    (tmp_path / "corpus/words").write_text("forty-two")
    program = (
        "import time\n"
        "text = open('corpus/words').read()\n"
        "breakpoint()\n"
        "print('training')\n"
        "while True:\n"
        "    time.sleep(0.01)\n"
    )
    run = window("run", "-it", "-i", "corpus", "--", sys.executable, "-c", program)
    run.expect("(Pdb) ")
    run.type("p text.upper()\r")
    run.expect("'FORTY-TWO'")
    run.type("continue\r")
    run.expect("training")
    run.type("\x03")
    run.expect("Program interrupted")
    run.type("import os; os._exit(3)\r")

    assert run.exit_code() == 3


@pytest.mark.slow
def test_ctrl_z_cannot_strand_a_command_that_has_no_shell(window, where):
    run = window("run", "-ti", *where, "--", "sh", "-c", "stty size; read word; echo got $word")
    run.expect("30 100")
    run.type("\x1a")
    run.expect("^Z")
    run.type("it\r")

    assert run.exit_code() == 0
    assert "got it" in run.text


@pytest.mark.slow
def test_all_output_comes_once_however_soon_the_command_ends(window, where):
    run = window("run", "-it", *where, "--", "sh", "-c", "seq 100000 | sed s/^/n/")

    assert run.exit_code() == 0
    assert re.findall(r"n(\d+)\r", run.text) == [str(number) for number in range(1, 100001)]


@pytest.mark.slow
def test_a_secret_is_echoed_key_by_key_but_is_masked_in_the_log(window, rig, cli):
    cli("secret", "set", "WORD", input="correct-horse")
    run = window(
        "run", "-it", "-n", "echo", "--secret", "WORD", "--", "sh", "-c", "echo go; read _; echo done"
    )
    run.expect("go")
    run.type("correct")
    run.expect("correct")
    run.type("-horse")
    run.expect("-horse")
    run.type("\r")

    assert run.exit_code() == 0
    assert "correct-horse\r\ndone\r" in run.text
    assert list(rig.fleet.action("echo").logs()) == ["go", "***", "done"]


@pytest.mark.slow
def test_a_closed_window_or_a_signal_leaves_the_shell_running_and_the_terminal_restored(window, rig):
    shell = window("shell")
    id = at_the_prompt(shell)
    shell.close()
    shell.process.wait(60)

    again = window("attach", id)
    again.expect(PROMPT)
    again.process.send_signal(signal.SIGTERM)

    assert again.exit_code() == 128 + signal.SIGTERM
    assert rig.fleet.action(id).state == "running"


@pytest.mark.slow
def test_the_user_can_detach_while_the_cluster_does_not_answer(window, rig):
    with BadLine(rig.port) as line:
        shell = window("shell", env={"RAYFLEET_CLUSTER": line.url})
        at_the_prompt(shell)
        line.down = True
        shell.expect("no answer; it runs on")
        shell.type(DETACH)

        assert shell.exit_code() == 0


@pytest.mark.slow
def test_a_retry_is_announced_and_attached_to(window):
    line = 'echo "attempt $RAYFLEET_ATTEMPT here"; read code; exit $code'
    run = window("run", "-it", "--retries", "1", "--", "sh", "-c", line)
    run.expect("attempt 1 here")
    run.type("5\r")
    run.expect("Attempt 1 has ended (exited with code 5)")
    run.expect("attempt 2 here")
    run.type("0\r")

    assert run.exit_code() == 0


@pytest.mark.slow
def test_exec_opens_a_shell_beside_an_action_and_leaving_hangs_it_up(window, where, cli):
    sleep = f"/bin/{unique_sleep()}"
    id = cli.out("submit", *where, "-e", "OWN=its own", "--", "sleep", "600")
    cli("wait", id, "--until", "running")
    shell = window("exec", "-it", id)
    set_prompt(shell)
    shell.resize(90, 20)
    shell.type('echo "$(stty size), $OWN, ${BASH:+bash}"; exit 9\r')

    assert shell.exit_code() == 9
    assert "20 90, its own, bash" in shell.text

    command = window("exec", "-it", id, "--", *sleep.split())
    until(lambda: pids_of(sleep))
    command.type(DETACH)

    assert command.exit_code() == 129
    until(lambda: not pids_of(sleep))


@pytest.mark.slow
def test_the_sdk_attaches_and_execs(rig):
    action = rig.fleet.submit(["sh", "-c", "echo waiting; read word; echo $word$word"], tty=True)
    program = (
        f"import rayfleet; action = rayfleet.connect().action({action.id!r}); action.wait(until='running'); "
        "print('code', action.exec('tty; exit 4', tty=True)); print('ended', action.attach())"
    )
    with Window("-c", program) as python:
        python.expect("/dev/pts/")
        python.expect("code 4")
        python.expect("waiting")
        python.type("ha\r")

        assert python.exit_code() == 0
        assert "haha" in python.text
        assert "ended True" in python.text


@pytest.mark.slow
def test_attach_refuses_others_and_actions_that_have_no_terminal(window, rig):
    mine = rig.fleet.submit(["cat"], tty=True)
    plain = rig.fleet.submit(["sleep", "600"])
    mine.wait(until="running")
    token = rig.fleet.create_token("ann", "submit")["token"]
    other = window("attach", mine.id, env={"RAYFLEET_TOKEN": token})
    without = window("attach", plain.id)

    assert other.exit_code() == 1
    assert "only they or an admin" in other.text
    assert without.exit_code() == 2
    assert f"rayfleet exec -it {plain.id}" in without.text
    as_ann = {"headers": {"authorization": f"Bearer {token}"}}
    path = f"/v1/actions/{mine.id}/terminal"
    assert rig.http.post(f"{path}?attempt=1&typist=a&offset=0", content=b"x", **as_ann).status_code == 403
    assert rig.http.put(f"{path}/size?attempt=1", json={"columns": 1, "rows": 1}, **as_ann).status_code == 403


@pytest.mark.slow
def test_a_shell_on_a_lost_or_drained_node_does_not_start_again(cli, tmp_path, monkeypatch):
    from rigs.fleet import InProcessFleet

    with InProcessFleet(tmp_path) as rig, rayfleet.connect(rig.url, token=rig.token) as fleet:
        for name, value in rig.environment.items():
            monkeypatch.setenv(name, value)
        for trouble in (rig.lose_node, lambda node: cli("nodes", "delete", "-y", node)):
            with Window("-m", "rayfleet", "shell", "--gpu-memory", "1GiB") as shell:
                action = fleet.action(at_the_prompt(shell))
                trouble(action.node)

                assert shell.exit_code() != 0
                assert (action.wait(60).state, action.attempt) == ("failed", 1)
                assert f"{action.id} failed" in shell.text


def test_without_a_terminal_each_says_what_to_do_instead_and_nothing_is_submitted(cli, monkeypatch):
    monkeypatch.setattr("os.isatty", lambda descriptor: False)

    assert "rayfleet run --script" in cli.error("shell", "--gpu-memory", "1GiB")
    assert "use --tty" in cli.error("run", "-it", "--", "python")
    assert "rayfleet logs -f train" in cli.error("attach", "train")
    assert "add -it for a shell" in cli.error("exec", "train")


@pytest.mark.parametrize("words", [["submit", "-it"], ["run", "-i", "-t"]])
def test_dockers_way_to_ask_for_a_terminal_is_not_taken_for_an_input(cli, words):
    assert "rayfleet run -it" in cli.error(*words, "--", "python")


@pytest.mark.slow
def test_tty_without_a_local_terminal_follows_the_log(rig, cli, monkeypatch):
    monkeypatch.setattr("os.isatty", lambda descriptor: False)

    assert cli.out("run", "--tty", "--", "sh", "-c", "stty size; echo $TERM").split() == [
        "24",
        "80",
        "xterm-256color",
    ]


@pytest.mark.slow
def test_run_says_that_a_failure_is_kept_and_how_to_get_in_and_so_do_the_reports(rig, cli, tmp_path):
    line = 'echo it broke; echo 7 > "$RAYFLEET_OUTPUT_DIR/step"; exit 3'
    run = cli("run", "--id", "broken", "--keep-on-failure", "1h", "--", line, code=3)
    told = [run.stderr, cli.out("show", "broken"), cli.out("why", "broken"), cli.out("ps")]

    assert run.stdout == "it broke\n"
    for text in told:
        assert re.search(r"failed: exited with code 3\. It is kept, and billed, until .* UTC", text)
        assert "`rayfleet exec -it broken`" in text
    assert "it broke" in cli.out("why", "broken")
    assert cli.out("exec", "broken", "--no-stdin", "--", 'cat "$RAYFLEET_OUTPUT_DIR/step"') == "7"
    cli("get", "broken", tmp_path / "got")
    assert (tmp_path / "got/step").read_text() == "7\n"

    cli("stop", "broken")
    ended = rig.fleet.action("broken").wait(60)
    assert (ended.state, ended.exit_code, ended.reason_code) == ("failed", 3, "command_failed")


@pytest.mark.slow
def test_run_returns_when_a_further_rank_fails_and_is_kept(rig, cli):
    script = '[ "$RANK" = 1 ] || sleep 600; echo it broke; exit 7'
    run = cli("run", "--nodes", 2, "--keep-on-failure", "1h", "--script", script, code=7)

    assert "it broke" in run.stdout
    assert "failed: exited with code 7. It is kept" in run.stderr


@pytest.mark.slow
def test_the_routes_refuse_what_is_no_terminal_with_the_cause(rig):
    plain, own = rig.fleet.submit_many([{"command": "sleep 600"}, {"command": "cat", "tty": True}])
    rig.fleet.wait([plain, own], 60, until="running")
    size = {"columns": 80, "rows": 24}
    streams = f"/v1/actions/{plain.id}/streams"
    terminal = f"/v1/actions/{own.id}/terminal"
    refusals = {
        "is for a command": rig.http.post(streams, json={"port": 80, "terminal": size}),
        "term": rig.http.post(streams, json={"command": "sh", "terminal": size | {"term": "a b"}}),
        "rows": rig.http.put(f"{terminal}/size?attempt=1", json=size | {"rows": 10**6}),
        "cursor": rig.http.get(f"{terminal}?attempt=1&cursor=-1"),
        "no attempt 2": rig.http.get(f"{terminal}?attempt=2"),
        "has no terminal": rig.http.get(f"/v1/actions/{plain.id}/terminal?attempt=1"),
        "1 MiB": rig.http.post(f"{terminal}?attempt=1&typist=a&offset=0", content=bytes(2**20 + 1)),
    }

    for cause, answer in refusals.items():
        assert 400 <= answer.status_code < 500 and cause in answer.text, answer.text
