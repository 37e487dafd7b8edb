"""Finds the deputy, a small static program that acts for the agent inside an attempt.

Its C is in native/. As one of the attempt's own processes it sees that attempt's files and network with that
attempt's rights, and needs nothing of its image.
"""

import hashlib
import os
import platform
from pathlib import Path

from rayfleet.errors import Conflict
from rayfleet.specs.container_rules import PROGRESS_FOLDER
from rayfleet.storage.files import replace_file


def built_deputy(machine: str) -> Path:
    return Path(__file__).with_name("built") / f"deputy-{machine}.elf"


def install_deputy(progress_folder: str, in_container: bool) -> str:
    """Copy it to the folder that every container mounts, and give its path as an attempt sees it. Blocks."""
    machine = platform.machine()
    if not built_deputy(machine).exists():
        raise Conflict(f"This rayfleet was built without its program for SSH on {machine}; install it again.")
    if os.statvfs(progress_folder).f_flag & os.ST_NOEXEC:
        raise Conflict(
            f"SSH runs a program from the node's {progress_folder}, which is mounted noexec. "
            "Mount it without that, or use `rayfleet exec`."
        )
    program = built_deputy(machine).read_bytes()
    # Named by its content, so that an upgrade never gives an agent another release's.
    copy = Path(progress_folder, f"ssh-deputy-{hashlib.sha256(program).hexdigest()[:16]}")
    if not copy.exists():
        replace_file(copy, program, durable=True)
    copy.chmod(0o755)  # a container may run as any user
    return f"{PROGRESS_FOLDER}/{copy.name}" if in_container else str(copy)
