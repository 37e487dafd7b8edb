"""Fetching an action's outputs. Whatever their archive holds, nothing lands outside the folder."""

import os
import shutil
import tarfile
import tempfile
import warnings
from pathlib import Path
from typing import IO

from rayfleet.client.session import Session
from rayfleet.errors import FleetError, InvalidInput


def download(session: Session, action_path: str, folder: Path) -> list[Path]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as archive:  # there, as the usual place may be too small
            return _unpack(archive, folder) if _fetch(session, action_path, archive) else []
    except OSError as error:
        raise InvalidInput(
            f"Cannot write {error.filename or folder}: {error.strerror}. Choose another folder."
        ) from None
    except tarfile.TarError as error:
        raise FleetError(f"The saved outputs are damaged ({error}); restart the action.") from None


def _fetch(session: Session, action_path: str, archive: IO[bytes]) -> bool:
    """In parts, so that an outage costs one of them."""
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


def _unpack(archive: IO[bytes], folder: Path) -> list[Path]:
    """Not by tarfile's own filter, which Debian 12's Python lacks."""
    archive.seek(0)
    root, files = os.path.realpath(folder), []
    with tarfile.open(fileobj=archive) as members:
        # Links come last, so that nothing is written through one.
        for member in sorted(members, key=tarfile.TarInfo.issym):
            target = folder / member.name.lstrip("/")
            if not _is_safe(member, target, root):
                _left_out(member.name)
            elif member.isdir():
                target.mkdir(parents=True, exist_ok=True)
            else:
                _write(members, member, target)
                files.append(target)
    for link in [file for file in files if not _inside(file, root)]:  # one link may lead through another
        link.unlink()
        files.remove(link)
        _left_out(link.name)
    return files


def _is_safe(member: tarfile.TarInfo, target: Path, root: str) -> bool:
    if member.isdir():
        return _inside(target, root)
    leads_inside = member.isreg() or (member.issym() and _inside(target.parent / member.linkname, root))
    return leads_inside and target.name != ".." and _inside(target.parent, root)


def _inside(path: Path, root: str) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(root)


def _left_out(name: str) -> None:
    warnings.warn(f"An output was left out: {name!r} is not a file inside the folder", stacklevel=5)


def _write(members: tarfile.TarFile, member: tarfile.TarInfo, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    target.unlink(missing_ok=True)  # or the new content would go through an old link
    if member.issym():
        target.symlink_to(member.linkname)
    elif content := members.extractfile(member):
        with target.open("wb") as copy:
            shutil.copyfileobj(content, copy)
        target.chmod(member.mode & 0o755 | 0o600)
