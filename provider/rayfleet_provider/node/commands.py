"""What the provider runs on a node: `python -m rayfleet_provider.on_node ray|watch|end ...`.

On a node the `ray` command leads here for `start` and `stop`. Ray's own `stop` kills by name across the whole
machine: other clusters, and any action that happens to be called monitor.py.
"""

import contextlib
import ipaddress
import os
import re
import resource
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from rayfleet.storage.files import state_folder
from rayfleet_provider.node import _ray
from rayfleet_provider.node.processes import MARK_VARIABLE, bears, kill_all, marked_processes

START_OPTIONS_VARIABLE = "RAYFLEET_RAY_START_OPTIONS"  # the local cloud's ports and folders
ADDRESS_VARIABLE = "RAYFLEET_NODE_ADDRESS"
_SESSIONS = "ray.sessions"
_TEARDOWN_SECONDS = 120


def ray_script(python: str) -> str:
    """Make the `ray` command of a node. `python` is shell text."""
    return (
        "#!/bin/sh\n"
        f'case "$1" in start|stop) exec {python} -P -m rayfleet_provider.on_node ray "$@";; esac\n'
        f'exec {python} -P -c \'import sys, ray.scripts.scripts as s; sys.argv[0] = "ray"; s.main()\' "$@"\n'
    )


def start_ray(arguments: list[str]) -> None:
    """Start Ray in a session of its own, which is how `stop_ray` tells it from the actions."""
    _start_session()
    with (state_folder() / _SESSIONS).open("a") as sessions:
        print(os.getpid(), file=sessions)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 65536), most_files))
    # At its usual 95%, Ray would kill the agent again and again. The agent stops an action before this.
    os.environ.setdefault("RAY_memory_usage_threshold", "0.99")
    if local_options := os.environ.get(START_OPTIONS_VARIABLE):
        # They come last, and so replace the fixed ports of a start command written for real machines.
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        _ray.start_ray([*arguments, *shlex.split(local_options)], "127.0.0.1")
    else:
        _ray.start_ray(arguments, _own_address())


def _start_session() -> None:
    if os.getpgrp() == os.getpid():  # a group's leader cannot start a session, so its child goes on instead
        child = os.fork()
        if child:
            _, status = os.waitpid(child, 0)
            sys.exit(os.waitstatus_to_exitcode(status))
    os.setsid()


def _own_address() -> str | None:
    """Find the address by which the cloud knows this node, if the machine has it.

    Ray would take the address of the default route, which the other nodes may be unable to reach.
    """
    with contextlib.suppress(KeyError, OSError), socket.socket() as probe:
        address = socket.gethostbyname(os.environ[ADDRESS_VARIABLE])
        probe.bind((address, 0))
        if not ipaddress.ip_address(address).is_loopback:
            return address
    return None


def stop_ray(state: Path, mark: int) -> None:
    """End the node's processes that `start_ray` began, and leave the actions running."""
    try:
        content = (state / _SESSIONS).read_bytes()
    except FileNotFoundError:
        return
    # A power cut can leave other bytes among the numbers, which must not keep the node from ending.
    sessions = {int(number) for number in re.findall(rb"\d+", content)}

    def of_ray() -> list[psutil.Process]:
        found = []
        for process in marked_processes(mark):
            with contextlib.suppress(OSError):
                if os.getsid(process.pid) in sessions:
                    found.append(process)
        return found

    with contextlib.suppress(psutil.Error):
        by_name = {process.name(): process for process in of_ray()}
        # A worker says goodbye, so that it is missed at once. A head must not: its autoscaler would react.
        if "raylet" in by_name and "gcs_server" not in by_name:
            by_name["raylet"].terminate()
            by_name["raylet"].wait(0.5)
    kill_all(of_ray)
    (state / _SESSIONS).unlink(missing_ok=True)


def end_node(state: Path, mark: int) -> list[psutil.Process]:
    """End Ray, then the actions and their containers, then whatever is left. Returns the survivors."""
    stop_ray(state, mark)
    if state.is_dir() and any(state.iterdir()):
        with contextlib.suppress(subprocess.TimeoutExpired):
            subprocess.run(
                [sys.executable, "-m", "rayfleet_actors.agent.teardown"],
                env={**os.environ, "RAYFLEET_STATE_DIR": str(state)},
                stdin=subprocess.DEVNULL,
                timeout=_TEARDOWN_SECONDS,
                cwd="/",
            )
    return kill_all(lambda: marked_processes(mark))


def start_watchdog(state: Path, mark: int, arguments: list[str]) -> None:
    """Start the watchdog in place of the last one, which may be watching a head that is gone."""
    record = state / "watchdog.pid"
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        previous = psutil.Process(int(record.read_text()))
        if bears(previous.pid, mark) and "rayfleet_actors.agent.watchdog" in previous.cmdline():
            previous.kill()
    with (state / "watchdog.log").open("ab") as log:
        command = [sys.executable, "-m", "rayfleet_actors.agent.watchdog", *arguments]
        watchdog = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
    record.write_text(str(watchdog.pid))


def main(verb: str, *arguments: str) -> None:
    state = state_folder()
    mark = int(os.environ[MARK_VARIABLE])
    if verb == "watch":
        start_watchdog(state, mark, list(arguments))
    elif verb == "end":
        if survivors := end_node(state, mark):
            sys.exit(f"These processes would not end: {[process.pid for process in survivors]}")
        shutil.rmtree(state, ignore_errors=True)
    elif arguments[0] == "stop":
        stop_ray(state, mark)
        print("Stopped this node's Ray processes.")
    else:
        start_ray(list(arguments))
