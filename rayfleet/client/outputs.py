"""Fetches an action's outputs. Whatever their archive contains, nothing lands outside the folder."""

import tempfile
import warnings
from pathlib import Path
from typing import IO

from rayfleet.client.session import Session
from rayfleet.errors import FleetError, InvalidInput
from rayfleet.storage.archives import DamagedArchive, Rules, unpack


def download(session: Session, action_path: str, folder: Path) -> list[Path]:
    """Save the action's outputs in the folder, and return their paths."""
    left_out: list[str] = []
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as archive:  # there, as the usual place may be too small
            if not _fetch(session, action_path, archive):
                return []
            files = unpack(archive, folder, Rules(keep_times=False, left_out=left_out.append))
    except OSError as error:
        raise InvalidInput(
            f"Cannot write {error.filename or folder}: {error.strerror}. Choose another folder."
        ) from None
    except DamagedArchive as error:
        raise FleetError(f"The saved outputs are damaged ({error}); restart the action.") from None
    for name in left_out:
        warnings.warn(f"An output was left out: {name!r} is not a file inside the folder", stacklevel=3)
    return files


def _fetch(session: Session, action_path: str, archive: IO[bytes]) -> bool:
    """Download the archive in parts, so that an outage costs only one. Returns whether there is any."""
    version = None
    while True:
        reply = session.send("GET", f"{action_path}/outputs", query={"offset": archive.tell()})
        if reply.status == 204:
            return False
        if version not in (None, reply.headers["etag"]):  # a later attempt has replaced them
            archive.truncate(archive.seek(0))
        else:
            archive.write(reply.body)
            if not reply.body or archive.tell() >= int(reply.headers["rayfleet-size"]):
                return archive.tell() > 0
        version = reply.headers["etag"]
