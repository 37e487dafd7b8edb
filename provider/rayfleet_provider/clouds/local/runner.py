"""Ray's command runner for a node on this machine."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from rayfleet.storage.files import private_folder
from rayfleet_provider.clouds.local.shell import LOOPBACK, LocalShell
from rayfleet_provider.node.shell import Ports


class LocalRunner:
    def __init__(self, shell: Callable[[], LocalShell]) -> None:
        self._shell = shell  # raises once the node is gone

    def run(
        self,
        cmd: str | None = None,
        *,
        port_forward: Any = None,
        with_output: bool = False,
        environment_variables: dict[str, object] | None = None,
        **_: Any,
    ) -> bytes:
        shell = self._shell()
        _forward_all(shell, port_forward)
        if not cmd:
            threading.Event().wait()  # `ray dashboard` only forwards, until interrupted
        assert cmd is not None
        if cmd.rpartition("; ")[2] == "uptime":  # Ray's test of SSH; this machine may lack the program
            cmd = f"{cmd} 2>/dev/null || true"
        variables = {name: json.dumps(value) for name, value in (environment_variables or {}).items()}
        sys.stdout.flush()
        done = subprocess.run(
            ["bash", "-c", cmd],
            env=shell.environment() | variables,
            cwd=shell.home,
            stdout=subprocess.PIPE if with_output else None,
        )
        if done.returncode:
            shown = cmd.removeprefix(shell.preamble())
            raise click.ClickException(f"Command failed with exit code {done.returncode}: {shown}")
        return done.stdout or b""

    def run_init(self, **_: Any) -> None:
        pass

    def run_rsync_up(self, source: str, target: str, options: dict[str, Any] | None = None) -> None:
        _copy(source, self._on_node(target), options or {})

    def run_rsync_down(self, source: str, target: str, options: dict[str, Any] | None = None) -> None:
        _copy(self._on_node(source), target, options or {})

    def remote_shell_command_str(self) -> str:
        return f"cd {shlex.quote(str(self._shell().home))}\n"

    def _on_node(self, path: str) -> str:
        return os.path.join(self._shell().home, "" if path == "~" else path.removeprefix("~/"))


def _copy(source: str, target: str, options: dict[str, Any]) -> None:
    """Copy a file or a folder to where `rsync -a` would."""
    origin = Path(source)
    destination = Path(target)
    if not source.endswith("/") and (origin.is_dir() or destination.is_dir() or target.endswith("/")):
        destination /= origin.name
    if origin.resolve() == destination.resolve():
        return
    if origin.is_dir():
        _copy_folder(origin, destination, options)
    else:
        _copy_file(origin, destination)


def _copy_file(origin: Path, destination: Path) -> None:
    private_folder(destination.parent)
    draft = destination.with_name(f".{destination.name}.part")  # the autoscaler may be reading it
    shutil.copy2(origin, draft)
    draft.replace(destination)


def _copy_folder(origin: Path, destination: Path, options: dict[str, Any]) -> None:
    """Copy a folder's contents. rsync is needed only for its filters."""
    filters = [f"--exclude={pattern}" for pattern in options.get("rsync_exclude") or ()]
    filters += [f"--filter=dir-merge,- {name}" for name in options.get("rsync_filter") or ()]
    private_folder(destination)
    if shutil.which("rsync"):
        subprocess.run(
            ["rsync", "-a", *filters, "--", f"{origin.absolute()}/", destination.absolute()], check=True
        )
    elif filters:
        raise click.ClickException("rsync_exclude and rsync_filter need rsync; install it")
    else:
        shutil.copytree(origin, destination, dirs_exist_ok=True)


def _forward_all(shell: LocalShell, port_forward: Any) -> None:
    """Forward the ports that Ray asks for, as one pair or a list of pairs."""
    pairs = [port_forward] if isinstance(port_forward, tuple) else port_forward
    for local, remote in pairs or ():
        _forward(local, shell.ports.dashboard if remote == Ports.dashboard else remote)


def _forward(port: int, to: int) -> None:
    """Forward a port as `ssh -L` does, for as long as this command runs."""
    if port == to:
        return
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError as error:
        raise click.ClickException(f"Port {port} is taken ({error.strerror}); use {LOOPBACK}:{to}") from None

    def pump(source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while block := source.recv(2**16):
                sink.sendall(block)
            sink.shutdown(socket.SHUT_WR)

    def serve() -> None:
        while True:
            near = listener.accept()[0]
            with contextlib.suppress(OSError):
                far = socket.create_connection((LOOPBACK, to))
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
