"""A tunnel that is a control master of ssh, which ends by itself once nothing has used it for a while."""

import fcntl
import os
import socket
import stat
import subprocess
import sys
from pathlib import Path

from rayfleet.client.tunnel import starting
from rayfleet.errors import InvalidInput
from rayfleet.formats.connection import SshAccess

assert sys.platform != "win32"  # which also tells mypy


def open_tunnel(access: SshAccess, head_port: int) -> int:
    """Open or reuse a tunnel to this port of the head's loopback, and return its local port."""
    control = _control_socket(access, head_port)
    with control.with_suffix(".port").open("a+") as record:
        fcntl.flock(record, fcntl.LOCK_EX)
        record.seek(0)
        port = int(record.read() or 0)
        # The port alone proves nothing: another program may have taken it since.
        if port and _is_live(control):
            return port
        control.unlink(missing_ok=True)
        port = starting.free_port(port)
        record.truncate(0)
        record.write(str(port))
        record.flush()
        _start(access, control, starting.forward(port, head_port))
        return port


def close_tunnel(access: SshAccess, head_port: int) -> None:
    control = _control_socket(access, head_port)
    if _is_live(control):
        subprocess.run(access.command("-S", str(control), "-O", "exit"), capture_output=True, timeout=30)
    control.with_suffix(".port").unlink(missing_ok=True)


def _start(access: SshAccess, control: Path, forward: list[str]) -> None:
    persist = f"ControlPersist={starting.LINGER_SECONDS}"
    command = access.command("-fNM", "-S", str(control), "-o", persist, *forward)
    with starting.ssh_streams() as streams:
        subprocess.run(command, start_new_session=True, timeout=starting.START_SECONDS, check=True, **streams)


def _control_socket(access: SshAccess, head_port: int) -> Path:
    folder = Path(f"/tmp/rayfleet-{os.getuid()}")  # not in the home folder: a socket's path must be short
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise InvalidInput(f"{folder} must be a folder that only you can use; remove it")
    return folder / starting.name_of(access, head_port)


def _is_live(control: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(control)) == 0
