"""Outputs as the first release stored and served them: one tar for each action."""

import posixpath
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from backports import tarfile

from rayfleet.client.session import Session
from rayfleet.errors import FleetError
from rayfleet.storage.archives import DamagedArchive, Rules, unpack
from rayfleet.storage.manifests import Entry, Manifest


@contextmanager
def fetch_archive(session: Session, id: str, folder: Path) -> Iterator[IO[bytes] | None]:
    """Download the tar to a nameless file in the folder, as the usual place may be too small."""
    with tempfile.TemporaryFile(dir=folder) as archive:
        yield archive if _fetch(session, id, archive) else None


def unpack_archive(
    archive: IO[bytes], folder: Path, choose: Callable[[Manifest], Manifest] | None
) -> tuple[list[Path], list[str]]:
    """Unpack all, or what is chosen from its listing. Returns the files, and the unsafe names left out."""
    left_out: list[str] = []
    try:
        names = {entry.path for entry in choose(_listing(archive)).entries} if choose else None
        files = unpack(archive, folder, Rules(keep_times=False, only=names, left_out=left_out.append))
    except (DamagedArchive, tarfile.TarError) as error:
        raise FleetError(f"The saved outputs are damaged ({error}); restart the action.") from None
    return files, left_out


def _listing(archive: IO[bytes]) -> Manifest:
    archive.seek(0)
    entries = []
    with tarfile.open(fileobj=archive) as members:
        for member in members:
            if member.size < 0:  # tarfile would go back, and read the same header for ever
                raise DamagedArchive("an entry has a negative size")
            entries.append(Entry(posixpath.normpath(member.name), "folder" if member.isdir() else "file"))
    return Manifest(tuple(entries), {})


def _fetch(session: Session, id: str, archive: IO[bytes]) -> bool:
    """Download the archive in parts, so that an outage costs only one. Returns whether there is any."""
    version = None
    while True:
        reply = session.send("GET", f"/v1/actions/{id}/outputs", query={"offset": archive.tell()})
        if reply.status == 204:
            return False
        if version not in (None, reply.headers["etag"]):  # a later attempt has replaced them
            archive.truncate(archive.seek(0))
        else:
            archive.write(reply.body)
            if not reply.body or archive.tell() >= int(reply.headers["rayfleet-size"]):
                return archive.tell() > 0
        version = reply.headers["etag"]
