"""SSH tunnels to a head. They outlive the command that opened them, so that the next one is quick."""

import fcntl
import hashlib
import os
import socket
import stat
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from rayfleet.client.session import Unreachable
from rayfleet.errors import InvalidInput
from rayfleet.formats.connection import SshAccess

_IDLE_TIME = "30m"  # ssh ends by itself once nothing has been connected through it for this long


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
        port = _free_port(port)
        record.truncate(0)
        record.write(str(port))
        record.flush()
        _start(access, control, f"127.0.0.1:{port}:127.0.0.1:{head_port}")
        return port


def close_tunnel(access: SshAccess, head_port: int) -> None:
    control = _control_socket(access, head_port)
    if _is_live(control):
        subprocess.run(access.command("-S", str(control), "-O", "exit"), capture_output=True, timeout=30)
    control.with_suffix(".port").unlink(missing_ok=True)


def _start(access: SshAccess, control: Path, forward: str) -> None:
    command = access.command("-fNM", "-S", str(control), "-o", f"ControlPersist={_IDLE_TIME}", "-L", forward)
    with tempfile.TemporaryFile() as said:  # a pipe would stay open for as long as the tunnel
        try:
            subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=said,
                stderr=said,
                start_new_session=True,
                timeout=60,
                check=True,
            )
        except FileNotFoundError:
            raise InvalidInput("This cluster is reached through ssh. Install OpenSSH's client.") from None
        except subprocess.SubprocessError:
            said.seek(0)
            cause = said.read().decode(errors="replace").strip()[-300:] or "no answer"
            raise Unreachable(
                f"Cannot reach the head by ssh ({cause}). Check the network, and that the cluster is up.",
                sent=False,
            ) from None


def _control_socket(access: SshAccess, head_port: int) -> Path:
    folder = Path(f"/tmp/rayfleet-{os.getuid()}")  # not in the home folder: a socket's path must be short
    folder.mkdir(mode=0o700, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise InvalidInput(f"{folder} must be a folder that only you can use; remove it")
    return folder / hashlib.sha256(repr((access, head_port)).encode()).hexdigest()[:20]


def _is_live(control: Path) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        return probe.connect_ex(str(control)) == 0


def _free_port(preferred: int) -> int:
    """Find a free port: the same as last time if possible, so that an open dashboard keeps working."""
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with suppress(OSError):
            probe.bind(("127.0.0.1", preferred))
        if not probe.getsockname()[1]:
            probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])
