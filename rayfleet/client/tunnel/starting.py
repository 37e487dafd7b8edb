"""What it takes to start either kind of tunnel."""

import hashlib
import socket
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rayfleet.client.session import Unreachable
from rayfleet.errors import InvalidInput
from rayfleet.formats.connection import SshAccess

LINGER_SECONDS = 30 * 60
START_SECONDS = 60


def name_of(access: SshAccess, head_port: int) -> str:
    return hashlib.sha256(repr((access, head_port)).encode()).hexdigest()[:20]


def forward(port: int, head_port: int) -> list[str]:
    return ["-L", f"127.0.0.1:{port}:127.0.0.1:{head_port}"]


def free_port(preferred: int) -> int:
    """Find a free port: the same as last time if possible, so that an open dashboard keeps working."""
    try:
        probe = socket.create_server(("127.0.0.1", preferred))
    except OSError:
        probe = socket.create_server(("127.0.0.1", 0))
    with probe:
        return int(probe.getsockname()[1])


@contextmanager
def ssh_streams() -> Iterator[dict[str, Any]]:
    """Give the streams for an ssh that is started inside, and explain its failure by what it has said."""
    with tempfile.TemporaryFile() as said:  # a pipe would stay open for as long as the tunnel
        try:
            yield {"stdin": subprocess.DEVNULL, "stdout": said, "stderr": said}
        except FileNotFoundError:
            raise InvalidInput("This cluster is reached through ssh. Install OpenSSH's client.") from None
        except subprocess.SubprocessError:
            said.seek(0)
            cause = said.read().decode(errors="replace").strip()[-300:] or "no answer"
            raise Unreachable(
                f"Cannot reach the head by ssh ({cause}). Check the network, and that the cluster is up.",
                sent=False,
            ) from None
