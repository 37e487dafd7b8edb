"""Files that only their owner can read, and that are never seen half written."""

import os
import sys
import tempfile
from pathlib import Path


def private_folder(path: Path) -> Path:
    if not path.is_dir():
        if path.parent != path:  # the top is missing only on Windows, for a drive that is not there
            private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


def replace_file(path: Path, data: bytes, *, durable: bool = False) -> None:
    """Write a file in one atomic step. `durable` also waits for the disk, to outlast a power cut."""
    descriptor, draft = tempfile.mkstemp(dir=private_folder(path.parent), prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        os.unlink(draft)
        raise
    if durable:
        sync_to_disk(path.parent)


def sync_to_disk(path: Path) -> None:
    """Wait until a file's bytes, or a folder's names, are on the disk."""
    flags = os.O_RDONLY
    if sys.platform == "win32":  # which opens no folder, and syncs only a file that is open for writing
        if path.is_dir():
            return
        flags = os.O_RDWR
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def state_folder() -> Path:
    """Give the folder where this node keeps what outlives its processes. The provider sets it."""
    return private_folder(Path(os.environ.get("RAYFLEET_STATE_DIR") or "~/.rayfleet/node").expanduser())
