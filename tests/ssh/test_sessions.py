"""Commands, shells and forwards, through OpenSSH's real client."""

import asyncio
import fcntl
import os
import pty
import random
import signal
import socket
import struct
import sys
import termios
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import asyncssh
import pytest

from rigs.fleet import free_port
from rigs.waiting import until

pytestmark = pytest.mark.slow


def is_alive(entered, pid):
    state = entered.ssh(f"cat /proc/{pid}/stat", code=None).stdout.rpartition(") ")[2]
    return state[:1] not in ("", "Z")


def test_a_command_runs_as_the_attempt_does(either):
    lines = either.out("echo $FLAVOUR $RAYFLEET_ACTION_ID; cat train.py; id -u").splitlines()

    user = "4321" if either.in_container else str(os.getuid())
    assert lines == [f"mint {either.action.id}", "print('training')", user]


def test_the_exit_code_and_both_outputs_come_back_apart(either):
    done = either.ssh("echo out; echo err >&2; exit 7", code=7)

    assert (done.stdout, done.stderr) == ("out\n", "err\n")
    either.ssh("kill -9 $$", code=137)


def test_bytes_pass_unchanged_up_to_the_end_of_the_input(either):
    data = random.Random(1).randbytes(6 * 2**20)  # more than the windows hold

    assert either.ssh("cat; echo ended", input=data).stdout == data + b"ended\n"


def test_a_shell_without_a_terminal_answers_each_line_as_it_comes(either):
    with either.client.started("-T", either.host, text=True, bufsize=1) as shell:
        for line, answer in (("word=kept; tty", "not a tty\n"), ("echo $word", "kept\n")):
            shell.stdin.write(f"{line}\n")
            assert shell.stdout.readline() == answer
        shell.stdin.close()

        assert shell.wait() == 0


def test_a_clients_variables_are_passed_on_but_not_its_locale(process):
    words = ("-S", "none", "-o", "SetEnv=MINE=1 LC_ALL=xx_XX", process.host, "echo $MINE $LC_ALL")

    assert "xx_XX" not in (said := process.client("ssh", *words).stdout)
    assert said.startswith("1")


def test_a_lost_client_costs_a_session_its_pipes_and_leaves_its_background_server(either):
    script = "sleep 600 >/dev/null 2>&1 </dev/null & echo $! $$; while echo more; do sleep 0.05; done"
    with either.client.started("-S", "none", either.host, script, text=True) as session:
        server, shell = session.stdout.readline().split()

    until(lambda: not is_alive(either, shell))
    assert is_alive(either, server)
    either.ssh(f"kill {server}")


def test_a_lost_client_hangs_its_terminal_up_and_leaves_what_ignores_that(either):
    script = "trap '' HUP; sleep 600 & trap - HUP; echo $! $$; sleep 600; exit"
    with either.client.started("-tt", "-S", "none", either.host, script, text=True) as session:
        server, shell = session.stdout.readline().split()

    until(lambda: not is_alive(either, shell))
    assert is_alive(either, server)
    either.ssh(f"kill {server}")


def test_a_command_is_held_up_while_its_client_reads_nothing(process):
    flood = "head -c 200000000 /dev/zero; touch flooded"
    with process.client.started(process.host, flood) as session:
        session.stdout.read(1)

        assert process.out("sleep 0.5; ls flooded 2>/dev/null | wc -l") == "0"


def test_a_terminal_has_its_size_follows_a_resize_and_takes_ctrl_c(either):
    ours, theirs = pty.openpty()
    heard = bytearray()

    def resize(rows, columns):
        fcntl.ioctl(ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def hear(text):
        while text not in heard:
            heard.extend(os.read(ours, 4096))

    resize(31, 101)
    script = "trap 'exit 9' INT; while sleep 0.05; do echo $TERM $(stty size); done"
    env = either.client.environment | {"TERM": "vt220"}
    with either.client.started("-t", either.host, script, stdin=theirs, stdout=theirs, env=env) as session:
        os.close(theirs)
        hear(b"vt220 31 101")
        resize(50, 132)
        session.send_signal(signal.SIGWINCH)
        hear(b"vt220 50 132")
        os.write(ours, b"\x03")

        assert session.wait() == 9
    os.close(ours)


def test_a_signal_from_the_client_reaches_the_command_after_its_input_has_ended(either):
    """OpenSSH's client sends none, but libraries do."""

    async def signalled():
        proxy = [sys.executable, "-m", "rayfleet", "ssh-proxy", either.action.id]
        variables = [
            f"{name}={either.client.environment[name]}" for name in ("RAYFLEET_CLUSTER", "RAYFLEET_TOKEN")
        ]
        options = {"known_hosts": None, "config": None, "client_keys": None, "agent_path": None}
        async with asyncssh.connect("action", proxy_command=["env", *variables, *proxy], **options) as line:
            script = "trap 'exit 5' USR1; cat; echo ready; while :; do sleep 0.05; done"
            command = await line.create_process(script)
            command.stdin.write_eof()
            await command.stdout.readline()
            command.send_signal("USR1")
            return (await command.wait()).exit_status

    assert asyncio.run(signalled()) == 5


def test_one_connection_carries_many_sessions_at_once(process):
    meet = "touch met/{0}; until [ $(ls met | wc -l) = 20 ]; do sleep 0.2; done; echo {0}"
    process.ssh("mkdir met")

    with ThreadPoolExecutor(20) as threads:
        answers = list(threads.map(process.out, map(meet.format, range(20))))

    assert answers == list(map(str, range(20)))


def test_a_connection_lives_through_keep_alives_and_new_keys(process):
    options = ("-S", "none", "-o", "ServerAliveInterval=1", "-o", "RekeyLimit=256K")

    done = process.client("ssh", *options, "-vvv", process.host, "sleep 1.5; head -c 2000000 /dev/zero")

    assert len(done.stdout) == 2000000
    assert "receive packet: type 82" in done.stderr or "receive packet: type 81" in done.stderr
    assert done.stderr.count("SSH2_MSG_NEWKEYS received") > 1


@contextmanager
def web_server_on_its_loopback(entered):
    """Yields the port of a server that only the action's own `localhost` reaches."""
    port = free_port()
    with entered.client.started(entered.host, f"busybox httpd -f -p 127.0.0.1:{port} & read line; kill $!"):
        until(lambda: f":{port:04X} " in entered.out("cat /proc/net/tcp"))
        yield port


def fetch(connection):
    with connection:
        connection.sendall(b"GET /train.py HTTP/1.0\r\n\r\n")
        return connection.makefile("rb").read()


def test_local_and_socks_forwards_reach_the_actions_own_localhost(either):
    local = free_port()
    socks = free_port()
    with web_server_on_its_loopback(either) as port:
        forwards = ("-L", f"127.0.0.1:{local}:localhost:{port}", "-D", f"127.0.0.1:{socks}")
        either.client("ssh", "-O", "forward", *forwards, either.host)

        assert fetch(socket.create_connection(("127.0.0.1", local))).endswith(b"print('training')\n")

        proxied = socket.create_connection(("127.0.0.1", socks))
        proxied.sendall(struct.pack("!BBH4sx", 4, 1, port, socket.inet_aton("127.0.0.1")))
        assert proxied.recv(8, socket.MSG_WAITALL)[1] == 90  # granted
        assert fetch(proxied).endswith(b"print('training')\n")


def test_a_forward_to_a_socket_file_goes_on_after_one_side_has_ended(process, tmp_path):
    data = random.Random(2).randbytes(3 * 2**20)
    local = free_port()
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "s"))
        listener.listen()
        process.client("ssh", "-O", "forward", "-L", f"127.0.0.1:{local}:{tmp_path}/s", process.host)
        with socket.create_connection(("127.0.0.1", local)) as near, listener.accept()[0] as far:
            far.sendall(b"that is all")
            far.shutdown(socket.SHUT_WR)
            assert near.makefile("rb").read() == b"that is all"

            with ThreadPoolExecutor() as threads:
                received = threads.submit(far.makefile("rb").read)
                near.sendall(data)
                near.shutdown(socket.SHUT_WR)
                assert received.result() == data


def test_a_forward_to_a_closed_port_is_refused_with_the_cause(process):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        words = ("-S", "none", "-v", "-W", f"127.0.0.1:{closed.getsockname()[1]}", process.host)

        assert "Connection refused" in process.client("ssh", *words, code=255).stderr


def test_a_remote_forward_is_refused(process):
    done = process.client("ssh", "-O", "forward", "-R", f"0:127.0.0.1:{free_port()}", process.host, code=255)

    assert "forwarding failed" in done.stderr
