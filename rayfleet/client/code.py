"""Packs a local folder as a tar.gz that is named by its content, and so is uploaded once."""

import gzip
import hashlib
import io
import os
import stat
import tarfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from rayfleet.client.ignoring import Rules
from rayfleet.client.session import Session
from rayfleet.errors import InvalidInput, LimitExceeded
from rayfleet.protocol.wire import MOST_CODE_BYTES
from rayfleet.specs.units import MIB
from rayfleet.storage.platforms import changed_ns, mode_of, slashed

MOST_FILES = 100_000
_NEVER_SENT = (".git", "__pycache__")
_FIXED_TIME = 946_684_800  # the year 2000: tools that write a zip refuse 1970
_SETTLED_NS = 2 * 10**9  # a file changed more recently could change again within its clock's step
_MOST_REMEMBERED = 64
_LONG_UPLOAD_BYTES = 4 * MIB
_digests: dict[int, str] = {}  # by the hash of a listing, so that a sweep packs its folder once


class _Entry(NamedTuple):
    name: str
    source: Path
    mode: int
    size: int
    changed_ns: int
    link: str = ""


def send_code(
    session: Session | None,
    folder: Path,
    check: Callable[[set[str]], None] | None = None,
    before_long_upload: Callable[[], None] | None = None,
) -> str:
    """Upload the folder unless the head has it, and return its digest. With no session, only pack it.

    `check` is first given the paths that will be sent.
    """
    if not os.path.isdir(folder):
        raise InvalidInput(f"code: {folder} is not a folder; give one, or the URL of an archive")
    try:
        root = folder.resolve()
        entries = _listing(root)
        if check:
            check({entry.name for entry in entries})
        key = hash(tuple(entries))
        digest = _digests.get(key)
        if digest and _is_there(session, digest):
            return digest
        if before_long_upload and sum(entry.size for entry in entries) > _LONG_UPLOAD_BYTES:
            before_long_upload()
        settled = all(entry.changed_ns < time.time_ns() - _SETTLED_NS for entry in entries)
        archive = _pack(entries)
    except OSError as error:
        raise InvalidInput(
            f"code: cannot read {error.filename or folder} ({error.strerror or error}); "
            "mend that, or list it in .rayfleetignore"
        ) from None
    digest = f"sha256:{hashlib.sha256(archive).hexdigest()}"
    if session and not _is_there(session, digest):
        session.send("PUT", f"/v1/code/{digest}", archive)
    if len(_digests) >= _MOST_REMEMBERED:
        _digests.clear()
    if settled:
        _digests[key] = digest
    return digest


def _is_there(session: Session | None, digest: str) -> bool:
    return session is None or bool(session.json("GET", f"/v1/code/{digest}")["present"])


def _listing(root: Path) -> list[_Entry]:
    entries = []
    size = 0
    for entry in _walk(root, root, "", Rules.above(root), (root,)):
        entries.append(entry)
        size += entry.size
        if size > MOST_CODE_BYTES or len(entries) > MOST_FILES:
            largest = sorted(entries, key=lambda entry: -entry.size)[:3]
            named = ", ".join(f"{entry.name} ({entry.size // MIB} MiB)" for entry in largest)
            raise LimitExceeded(
                f"code: {root} holds over {MOST_CODE_BYTES // MIB} MiB or {MOST_FILES} files, among them "
                f"{named}. List what the action does not need in .gitignore or, if it is committed, "
                "in .rayfleetignore."
            )
    return entries


def _is_left_out(path: Path, is_folder: bool, rules: Rules) -> bool:
    if path.name in _NEVER_SENT or rules.ignores(path, is_folder) or not os.path.exists(path):
        return True
    return is_folder and os.path.isfile(path / "pyvenv.cfg")  # a virtual environment works only where it is


def _walk(root: Path, folder: Path, prefix: str, rules: Rules, above: tuple[Path, ...]) -> Iterator[_Entry]:
    """Yield what is sent of a folder. `above` has the real paths that led here, so that no link loops."""
    rules = rules.within(folder)
    for path in sorted(folder.iterdir()):
        is_folder = os.path.isdir(path)
        if _is_left_out(path, is_folder, rules):
            continue
        name = prefix + path.name
        status = path.stat()
        is_link = path.is_symlink()
        real = path.resolve() if is_link else above[-1] / path.name
        inner = rules.beyond_git() if is_link else rules
        if is_link and real.is_relative_to(root):
            yield _Entry(name, path, stat.S_IFLNK, 0, 0, slashed(os.path.relpath(real, folder)))
        elif is_link and is_folder and inner.ignores(path, is_folder):
            continue  # for Git a link is a file, which `data/` does not match, but here it becomes a folder
        elif is_folder and real not in above:  # a link that leaves the folder is sent as what it points to
            yield _Entry(name, path, stat.S_IFDIR, 0, 0)
            yield from _walk(root, path, f"{name}/", inner, (*above, real))
        elif stat.S_ISREG(status.st_mode):
            yield _Entry(name, path, mode_of(path, status), status.st_size, changed_ns(status))


def _pack(entries: list[_Entry]) -> bytes:
    """Make the archive. Times and owners are left out, so that the same content gives the same bytes."""
    packed = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=packed, mode="wb", compresslevel=3, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w") as archive,
    ):
        for entry in entries:
            member = tarfile.TarInfo(entry.name)
            member.mtime = _FIXED_TIME
            member.size = entry.size
            member.linkname = entry.link
            if stat.S_ISREG(entry.mode):
                member.mode = 0o755 if entry.mode & stat.S_IXUSR else 0o644
                with entry.source.open("rb") as content:
                    archive.addfile(member, content)
            else:
                member.mode = 0o755
                member.type = tarfile.SYMTYPE if entry.link else tarfile.DIRTYPE
                archive.addfile(member)
    return packed.getvalue()
