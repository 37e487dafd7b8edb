"""Streams a backup from a head to this machine, and from here to a new head."""

import fcntl
import hashlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import IO

from rayfleet.errors import Conflict, NoRoom
from rayfleet.protocol.backups import BEGIN, END, END_LINE_BYTES
from rayfleet.specs.units import MIB, format_bytes
from rayfleet.storage.files import private_folder
from rayfleet_provider import notices
from rayfleet_provider.errors import CloudError
from rayfleet_provider.node.shell import NodeShell
from rayfleet_provider.setup import steps
from rayfleet_provider.setup.backups import Backup

_DRAFT = ".backup.part"
_BEGIN_LINE = re.compile(rf"{BEGIN}(\d+)\n".encode())
_SPARE_BYTES = 16 * MIB
_CHUNK_BYTES = MIB

# Its command writes only to a file, and says nothing meanwhile.
_FROM_THE_FIRST_RELEASE = """
file="$RAYFLEET_STATE_DIR/backup.tar"; rm -f "$file"; trap 'rm -f "$file"' EXIT
python -m rayfleet_actors.backup "$file" {flag} >&2 & packing=$!
while kill -0 $packing 2>/dev/null; do echo; sleep 0.2; done
wait $packing && echo "{begin}$(($(wc -c <"$file")))" && python -c '
import hashlib, sys
content = hashlib.sha256()
while data := sys.stdin.buffer.read(2**20):
    content.update(data)
    sys.stdout.buffer.write(data)
sys.stdout.buffer.write(b"{end}" + content.hexdigest().encode() + b"\\n")
' <"$file"
"""


def check_room(folder: Path, size: int) -> None:
    free = shutil.disk_usage(private_folder(folder)).free
    needed = size + _SPARE_BYTES
    if free < needed:
        raise NoRoom(
            f"its backup needs {format_bytes(needed)} in {folder}, which has {format_bytes(free)} free. "
            "Free some space there, or remove results with `rayfleet rm`."
        )


@contextmanager
def draft_in(folder: Path) -> Iterator[Path]:
    """Give the file for an archive that is on its way. With one name, drafts cannot pile up."""
    descriptor = os.open(private_folder(folder), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise Conflict("Another `up` or `down` is saving this cluster's head. Wait for it.") from None
    draft = folder / _DRAFT
    try:
        draft.unlink(missing_ok=True)
        draft.touch(mode=0o600)
        yield draft
    finally:
        draft.unlink(missing_ok=True)
        os.close(descriptor)


def fetch(shell: NodeShell, draft: Path, *, final: bool, first_release: bool) -> str:
    """Seal the head's store, and copy its folder into a file. Returns the digest of the verified archive."""
    flags = ["--final"] if final else []
    if first_release:
        script = _FROM_THE_FIRST_RELEASE.format(flag=" ".join(flags), begin=BEGIN, end=END)
    else:
        script = steps.command("send", *flags)
    with closing(shell.stream(script, silence=steps.SILENCE_SECONDS)) as output, draft.open("wb") as file:
        size, rest = _await_beginning(output)
        check_room(draft.parent, size)
        digest = _write(_shown("Saving the head", size, itertools.chain([rest], output)), file)
        file.flush()
        os.fsync(file.fileno())
    return digest


def _await_beginning(output: Iterator[bytes]) -> tuple[int, bytes]:
    """Skip to the archive. Returns its rough size, and those of its bytes that were already read."""
    seen = b""
    for chunk in output:
        seen = seen[-100:] + chunk
        if line := _BEGIN_LINE.search(seen):
            return int(line[1]), seen[line.end() :]
    raise CloudError("the head sent no archive")


def _write(chunks: Iterator[bytes], file: IO[bytes]) -> str:
    """Write all but the last line, which must have the digest of the rest."""
    content = hashlib.sha256()
    kept_back = b""
    for chunk in chunks:
        data = kept_back + chunk
        kept_back = data[-END_LINE_BYTES:]
        body = memoryview(data)[:-END_LINE_BYTES]
        content.update(body)
        file.write(body)
    if kept_back != f"{END}{content.hexdigest()}\n".encode():
        raise CloudError("the archive did not arrive whole")
    return content.hexdigest()


def send(shell: NodeShell, backup: Backup, *, keep_tokens: bool) -> int:
    """Unpack a backup on a new head. Returns the number of tokens that were dropped."""
    note = backup.note()
    flags = [f"--digest={note.digest}"] if note.digest else []
    flags += ["--final"] if backup.is_final else []
    flags += [] if keep_tokens else ["--drop-tokens"]
    with backup.path.open("rb") as file:
        chunks = _shown("Restoring the backup", note.size, iter(lambda: file.read(_CHUNK_BYTES), b""))
        answer = steps.run_on(shell, steps.command("receive", backup.path.absolute(), *flags), chunks)
    return int(answer["dropped_tokens"])


def _shown(doing: str, size: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
    progress = notices.Progress()
    done = 0
    for chunk in chunks:
        done += len(chunk)
        progress.show(f"{doing}: {format_bytes(min(done, size))} of {format_bytes(size)}")
        yield chunk
