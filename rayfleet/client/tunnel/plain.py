"""A tunnel for Windows, whose ssh has no control master and cannot put itself in the background.

It is an ssh that runs `sleep` on the head. After that, ssh ends as soon as no connection goes through it.
Two commands may open one each at the same moment, and the one that is not recorded ends in that way too.
"""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import psutil

from rayfleet.client.tunnel import starting
from rayfleet.errors import FleetError
from rayfleet.formats.connection import SshAccess, clusters_folder
from rayfleet.storage.versions import Format, from_known_fields

_FORMAT = Format("record of a tunnel")
_LOOK_SECONDS = 0.05
_APART: dict[str, Any]  # from this terminal, and its Ctrl-C

if sys.platform == "win32":
    _APART = {"creationflags": subprocess.CREATE_NO_WINDOW | subprocess.CREATE_NEW_PROCESS_GROUP}
else:
    _APART = {"start_new_session": True}


@dataclass(frozen=True)
class _Record:
    port: int
    pid: int
    started_at: float  # tells the ssh from a later process with its id

    def process(self) -> psutil.Process | None:
        with suppress(psutil.Error):
            process = psutil.Process(self.pid)
            if process.create_time() == self.started_at and process.status() != psutil.STATUS_ZOMBIE:
                return process
        return None


def open_tunnel(access: SshAccess, head_port: int) -> int:
    """Open or reuse a tunnel to this port of the head's loopback, and return its local port."""
    file = _file_of(access, head_port)
    record = _read(file)
    if record and record.process():
        return record.port
    record = _start(access, starting.free_port(record.port if record else 0), head_port)
    with suppress(PermissionError):  # Windows replaces no file that another command is reading
        _FORMAT.write(file, asdict(record))
    return record.port


def close_tunnel(access: SshAccess, head_port: int) -> None:
    file = _file_of(access, head_port)
    record = _read(file)
    if record and (process := record.process()):
        with suppress(psutil.NoSuchProcess):
            process.terminate()
    file.unlink(missing_ok=True)


def _file_of(access: SshAccess, head_port: int) -> Path:
    return clusters_folder().with_name("tunnels") / f"{starting.name_of(access, head_port)}.json"


def _read(file: Path) -> _Record | None:
    try:
        return from_known_fields(_Record, _FORMAT.read(file))
    except (OSError, ValueError, TypeError, FleetError):
        return None


def _start(access: SshAccess, port: int, head_port: int) -> _Record:
    command = [*access.command("-T", *starting.forward(port, head_port)), f"sleep {starting.LINGER_SECONDS}"]
    give_up_at = time.monotonic() + starting.START_SECONDS
    with starting.ssh_streams() as streams:
        # Started from the home folder, as Windows cannot remove the one in which a process stands.
        ssh = psutil.Popen(command, cwd=Path.home(), **streams, **_APART)
        try:
            while not _listens(ssh, port):
                if ssh.poll() is not None or time.monotonic() > give_up_at:
                    raise subprocess.SubprocessError
                time.sleep(_LOOK_SECONDS)
        except BaseException:
            with suppress(psutil.NoSuchProcess):
                ssh.kill()
            raise
    return _Record(port, ssh.pid, ssh.create_time())


def _listens(ssh: psutil.Process, port: int) -> bool:
    """Ask about ssh's own sockets. A program that had taken the port would be sent the token."""
    try:
        sockets = ssh.net_connections("tcp4")
    except psutil.Error:
        return False
    return any(each.status == psutil.CONN_LISTEN and each.laddr[1:] == (port,) for each in sockets)
