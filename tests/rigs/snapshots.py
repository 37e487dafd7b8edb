"""Snapshots that no attempt had to make."""

from rayfleet.storage.scanning import scan
from rayfleet.storage.snapshots import Snapshot
from rayfleet.storage.uploading import upload
from rigs.repository import write_files


def snapshot_of(head, folder, files=None, attempt=1, **fields):
    """Store a folder, with these files added to its `outputs` and `work`, as a snapshot."""
    for top in ("outputs", "work"):
        write_files(folder / top, {})
    summary = upload(scan(write_files(folder, files or {})), head.repository, keep_times=True).summary
    return Snapshot(summary.tree, summary.size, summary.files, attempt, taken_at=0, **fields)
