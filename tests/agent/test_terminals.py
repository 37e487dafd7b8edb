"""Commands on a terminal beside processes and containers."""

import asyncio

import pytest

from rayfleet.protocol.terminals import USERS_SHELL, Size, Terminal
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
