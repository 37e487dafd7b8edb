"""Terminals of processes and containers: their own, and those of commands beside them."""

import asyncio
from types import SimpleNamespace

import pytest

from rayfleet.protocol.terminals import USERS_SHELL, Size, Terminal
from rayfleet_actors.agent.launchers.containers import commands
from rigs.agent import pids_of, unique_sleep
from rigs.waiting import until

PROMPT = "ready> "
SHELL = ["env", f"PS1={PROMPT}", "sh", "-i"]


class Beside:
    """A command on a terminal, beside an attempt."""

    def __init__(self, node, key, command, terminal=None, env=None):
        self.node = node
        self.screen = ""
        node.running(key)
        running = node.agent._attempts[key].running
        self.command = node.call(running.exec(command, terminal or Terminal(), env))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.node.call(self.command.close())

    def type(self, text):
        self.node.call(self.command.write(text.encode()))

    def read(self):
        piece = self.node.call(asyncio.wait_for(self.command.read(), 60))
        self.screen += piece.out.decode()
        return piece

    def expect(self, text):
        while text not in self.screen:
            assert not self.read().closed, self.screen
        self.screen = self.screen.partition(text)[2]

    def exit_code(self):
        while not (piece := self.read()).closed:
            pass
        return piece.exit_code


@pytest.fixture
def key(either):
    return either.launch(["sleep", "600"], env={"OWN": "the attempt's"}, stop_grace="10m")


def test_a_command_finds_its_terminal_sized_and_in_control_with_the_attempts_variables(either, key):
    line = 'stty size </dev/tty; echo "$TERM, $OWN, $EXTRA" >&2; exit 7'

    with Beside(either, key, ["sh", "-c", line], Terminal(Size(132, 43), "vt220"), {"EXTRA": "more"}) as it:
        assert it.exit_code() == 7

    assert it.screen == "43 132\r\nvt220, the attempt's, more\r\n"


def test_a_shell_is_resized_and_controls_its_jobs(either, key):
    sleep = unique_sleep()
    with Beside(either, key, SHELL) as shell:
        shell.expect(PROMPT)
        either.call(shell.command.resize(Size(100, 50)))
        shell.type(f"stty size; {sleep}\n")
        shell.expect("50 100")
        until(lambda: pids_of(sleep))

        shell.type("\x1a")
        shell.expect("Stopped")
        shell.type("kill -KILL %1; sh -c 'echo in $((1 + 1)); exec sleep 600'\n")
        shell.expect("in 2")
        shell.type("\x03")
        shell.expect(PROMPT)
        shell.type("exit\n")

        assert shell.exit_code() == 130


def test_ctrl_p_is_not_held_back(either, key):
    line = "stty raw; echo go; head -c 1 | od -An -tx1"
    with Beside(either, key, ["sh", "-c", line]) as it:
        it.expect("go")
        it.type("\x10")
        it.expect("10")


def test_a_long_paste_arrives_whole(either, key):
    with Beside(either, key, ["sh", "-c", "stty raw -echo; echo go; head -c 300000 | wc -c"]) as it:
        it.expect("go")
        it.type("x" * 300_000)
        it.expect("300000")


def test_closing_hangs_up_but_spares_what_ignores_that_as_under_nohup(either, key):
    spared, hung_up = f"/bin/{unique_sleep()}", f"/bin/{unique_sleep()}"  # or busybox runs them as itself
    with Beside(either, key, USERS_SHELL) as shell:
        shell.type(f"(trap '' HUP; exec {spared}) & {hung_up}\n")
        until(lambda: pids_of(spared) and pids_of(hung_up))

    until(lambda: not pids_of(hung_up))
    assert pids_of(spared)
    either.stop(key)
    assert not pids_of(spared)


def test_an_open_shell_does_not_make_a_stop_take_its_grace(either, key):
    with Beside(either, key, USERS_SHELL) as shell:
        shell.type("echo $((6 * 7))\n")
        shell.expect("42")

        assert either.stop(key).outcome == "stopped"
        assert shell.exit_code() is not None


def test_a_missing_command_says_so_on_the_terminal(either, key):
    with Beside(either, key, ["no-such-program"]) as it:
        assert it.exit_code() == 127

    assert "no-such-program" in it.screen


@pytest.mark.slow
def test_an_agent_that_may_not_signal_a_containers_process_hangs_it_up_from_inside(containers, monkeypatch):
    def refuse(pid, number):
        raise PermissionError

    monkeypatch.setattr(commands, "os", SimpleNamespace(kill=refuse))
    sleep = unique_sleep()
    with Beside(containers, containers.launch(["sleep", "600"]), ["/bin/env", *f"/bin/{sleep}".split()]):
        until(lambda: pids_of(f"/bin/{sleep}"))

    until(lambda: not pids_of(f"/bin/{sleep}"))


def test_keys_wait_for_a_program_that_does_not_read_and_none_is_lost(either):
    gate = 'until [ -e "$RAYFLEET_OUTPUT_DIR/go" ]; do sleep 0.02; done'
    key = either.launch(f"stty raw -echo; echo go; {gate}; head -c 300000 | wc -c", tty=True)
    either.printed(key, "go")
    keys = b"x" * 300_000

    def type_from(offset):
        return either.call(either.agent.write_terminal(key, "ann", offset, keys[offset:]))

    offset = type_from(0)
    either.talk(key, command=["sh", "-c", 'touch "$RAYFLEET_OUTPUT_DIR/go"'])
    while offset < len(keys):
        offset = type_from(offset)

    assert either.ended(key).exit_code == 0
    assert either.log(key).split() == ["go", "300000"]


def test_a_program_that_closes_its_terminal_is_not_hung_up(node):
    line = "exec </dev/null >/dev/null 2>&1; sleep 0.2; exit 4"

    assert node.run(line, tty=True).exit_code == 4


def test_a_program_in_a_shell_gets_its_grace_before_the_shell_is_hung_up(either):
    save = 'sleep 0.2; echo 7 > "$RAYFLEET_OUTPUT_DIR/step"; exit'
    train = """sh -c 'trap "$SAVE" TERM; echo up $((1 + 1)); while :; do sleep 0.05; done'\r"""
    key = either.launch(USERS_SHELL, tty=True, env={"SAVE": save}, stop_grace="10m")
    either.running(key)
    either.call(either.agent.write_terminal(key, "ann", 0, train.encode()))
    either.printed(key, "up 2")

    assert either.stop(key).outcome == "stopped"
    assert either.head.files_of(key.action) == {"step": b"7\n"}
