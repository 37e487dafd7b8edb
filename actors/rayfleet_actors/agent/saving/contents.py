"""What a file's name and bytes tell: whether it is a log, and whether it was written to its end."""

import json
import os
import posixpath
import re
from typing import NamedTuple

from rayfleet.storage.scanning import Found
from rayfleet_actors.agent.saving.checkpoints import WRITTEN_LAST, checkpoint_around

_LOG_NAME = re.compile(r".*\.(log|out|err|csv|tsv|jsonl|ndjson|wandb)|.*tfevents.*|std(out|err)", re.S)
_MAY_BE_LOG = ("", ".txt", ".json")  # Tune's result.json and MLflow's metrics are lines, too
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")
_WEIGHTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".npy", ".npz", ".pkl", ".h5", ".keras")
_STURDY_NAME = re.compile(r".*(\.lock|\.lck|\.pid|-wal|-shm|-journal)|lock", re.S | re.I)
ONE_WRITE_BYTES = 4096  # a smaller file is there whole or not at all
_GLIMPSE_BYTES = 4096
_LONGEST_LINE = 2**20
_MOST_JSON_BYTES = 16 * 2**20
_ZIP_END = b"PK\x05\x06"
_ZIP_END_WITHIN = 2**16 + 22  # a comment may follow it


def _read(found: Found, offset: int, size: int) -> bytes:
    """Read a part of a file. One that is gone reads as empty."""
    try:
        descriptor = os.open(found.source, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            return os.pread(descriptor, size, offset)
        finally:
            os.close(descriptor)
    except OSError:
        return b""


def _before(found: Found, end: int, size: int) -> bytes:
    return _read(found, max(0, end - size), min(end, size))


def _suffix(found: Found) -> str:
    return posixpath.splitext(found.path)[1].lower()


def is_named_as_log(path: str) -> bool:
    return bool(_LOG_NAME.fullmatch(posixpath.basename(path)))


def is_named_as_weights(found: Found) -> bool:
    return _suffix(found) in _WEIGHTS


def is_sturdy(found: Found) -> bool:
    """Whether a file is made to be used after a crash at any moment: a lock, or a database of SQLite."""
    name = posixpath.basename(found.path)
    return bool(_STURDY_NAME.fullmatch(name)) or _read(found, 0, 16) == b"SQLite format 3\0"


def is_whole(found: Found) -> bool | None:
    """Tell whether a file has its end, if it is in a format that shows this."""
    if found.size == 0:
        return False if found.path.endswith(f"/{WRITTEN_LAST}") else None
    start = _read(found, 0, 16)
    if start.startswith(b"PK\x03\x04"):  # as from torch.save, numpy.savez and Keras
        return _ZIP_END in _before(found, found.size, _ZIP_END_WITHIN)
    if _suffix(found) == ".safetensors" and start[8:9] == b"{":
        return _has_all_tensors(found, header_bytes=int.from_bytes(start[:8], "little"))
    if _suffix(found) == ".json" and start.startswith((b"{", b"[")) and found.size <= _MOST_JSON_BYTES:
        text = _read(found, 0, found.size)
        is_open = text.count(b"{") + text.count(b"[") > text.count(b"}") + text.count(b"]")
        return not is_open or _is_json(text)
    return None


def _has_all_tensors(found: Found, header_bytes: int) -> bool | None:
    if 8 + header_bytes > found.size:
        return False
    try:
        header = json.loads(_read(found, 8, min(header_bytes, _MOST_JSON_BYTES)))
        ends = [tensor["data_offsets"][1] for name, tensor in header.items() if name != "__metadata__"]
        return bool(found.size >= 8 + header_bytes + max(ends, default=0))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def _is_json(text: bytes) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def to_last_row(found: Found) -> Found:
    """Shorten a table that is being written to its last whole line, so that more can be appended to it."""
    if _suffix(found) not in _TABLES:
        return found
    _, newline, unfinished = _before(found, found.size, _LONGEST_LINE).rpartition(b"\n")
    return found._replace(size=found.size - len(unfinished)) if newline else found


def _has_lines(found: Found) -> bool:
    if _suffix(found) not in _MAY_BE_LOG or checkpoint_around(found.path):
        return False
    start = _read(found, 0, _GLIMPSE_BYTES)
    if _suffix(found) == ".json":
        first_line, newline, _ = start.partition(b"\n")
        return bool(newline) and _is_json(first_line)
    return b"\0" not in start and (b"\n" in start or b"\r" in start)


class _Sighting(NamedTuple):
    found: Found
    end: bytes  # its last bytes
    grew: bool | None  # whether its latest change only added to it; None until it is seen to change


class Logs:
    """Tells logs from other files. Half-written weights only grow too, so a log must also look like one."""

    def __init__(self) -> None:
        self._seen: dict[str, _Sighting] = {}

    def among(self, files: list[Found], *, presume: bool = False) -> set[str]:
        """Name the logs. Text with no telling name must be seen to grow, unless that is to be presumed."""
        earlier = self._seen
        self._seen = {}
        logs = set()
        for found in files:
            is_named = is_named_as_log(found.path)
            if found.kind != "file" or not (is_named or _has_lines(found)):
                continue
            grew = _has_only_grown(found, earlier.get(found.path))
            self._seen[found.path] = _Sighting(found, _before(found, found.size, 64), grew)
            if grew or (grew is None and (is_named or presume)):
                logs.add(found.path)
        return logs


def _has_only_grown(found: Found, earlier: _Sighting | None) -> bool | None:
    if earlier is None:
        return None
    before = earlier.found
    if (found.inode, found.size, found.modified_ns) == (before.inode, before.size, before.modified_ns):
        return earlier.grew
    is_no_shorter = found.inode == before.inode and found.size >= before.size
    if not (is_no_shorter and _before(found, before.size, len(earlier.end)) == earlier.end):
        return False
    # A counter looks the same if it was met empty, or if its end was read just after its next write.
    # A log may be met with a new time and nothing more, as a write sets the time before the size.
    is_evidence = 0 < before.size < found.size
    return True if is_evidence else earlier.grew
