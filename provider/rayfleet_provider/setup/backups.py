"""The backups on the user's machine: which one a new head gets, and whether its tokens can be trusted.

A token may be revoked on any head that runs with a backup's contents. So a note beside each backup names the
head that may have done so, and only a backup that has no such head keeps its tokens.
"""

import os
import tarfile
import time
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rayfleet.errors import FleetError, NewerFormat
from rayfleet.formats import connection
from rayfleet.formats.connection import BUCKET_HISTORY_FILE, HISTORY_FILE, cluster_folder
from rayfleet.specs.units import format_seconds
from rayfleet.storage.files import sync_to_disk
from rayfleet.storage.versions import Format, from_known_fields
from rayfleet_provider.notices import warn
from rayfleet_provider.setup.steps import run_here

HANDOVER_FILE = "handover.tar"  # from a replaced head: its queue is for the next head only
NOTE = Format("note of a backup")
_ANY_HEAD = "unknown"


@dataclass(frozen=True)
class Note:
    size: int  # this and the next tell whether it is still about the same file
    modified_ns: int
    digest: str | None
    open_on: str | None  # the head that may have moved on from this backup


@dataclass(frozen=True)
class Backup:
    path: Path

    @property
    def is_final(self) -> bool:
        return self.path.name == HISTORY_FILE

    @property
    def saved_at(self) -> float:
        """The time of its first member, or of the file if it is too damaged to have one."""
        try:
            with tarfile.open(self.path, "r:") as tar:
                first = tar.next()
        except tarfile.TarError:
            first = None
        return float(first.mtime) if first else self.path.stat().st_mtime

    @property
    def age(self) -> str:
        return format_seconds(round(max(time.time() - self.saved_at, 1)))

    @property
    def _note_file(self) -> Path:
        return self.path.with_suffix(".json")

    def note(self) -> Note:
        """Read the note, after writing one if the first release, or the user, has put this file here."""
        status = self.path.stat()
        try:
            note = from_known_fields(Note, NOTE.read(self._note_file))
            if (note.size, note.modified_ns) == (status.st_size, status.st_mtime_ns):
                return note
        except NewerFormat:
            raise
        except (FileNotFoundError, ValueError, TypeError):
            pass
        # Every `up`, of any release, rewrites the cluster file.
        cluster_file = self.path.with_name(connection.CLUSTER_FILE)
        no_up_since = cluster_file.exists() and cluster_file.stat().st_mtime < self.saved_at
        return self._write(Note(status.st_size, status.st_mtime_ns, None, None if no_up_since else _ANY_HEAD))

    def _write(self, note: Note) -> Note:
        NOTE.write(self._note_file, asdict(note), durable=True)
        return note

    def give_to(self, head: str) -> bool:
        """Note that a head is about to get this backup, and say whether it may keep the tokens."""
        note = self.note()
        is_trusted = note.open_on in (None, head)
        self._write(replace(note, open_on=head if is_trusted else _ANY_HEAD))
        return is_trusted

    def note_unchanged_by(self, head: str) -> None:
        """Note that a head has ended without having moved on from this backup."""
        if self.path.exists() and (note := self.note()).open_on == head:
            self._write(replace(note, open_on=None))

    def replace_with(self, file: Path, digest: str | None, open_on: str | None) -> None:
        """Move a whole archive here. The one that it replaces is set aside if it has results of its own."""
        if self.path.exists() and (loss := self._what_is_only_here(file)):
            self._set_aside(loss)
        status = file.stat()
        self._write(Note(status.st_size, status.st_mtime_ns, digest, open_on))
        os.replace(file, self.path)
        sync_to_disk(self.path.parent)

    def _what_is_only_here(self, newer: Path) -> str | None:
        try:
            loss = run_here("compare", self.path, newer)["loss"]
        except FleetError as error:
            return f"could not be compared with the new one ({error})"
        return f"has {loss}, which the new one lacks, as the head was started without it" if loss else None

    def _set_aside(self, why: str) -> None:
        stamp = time.strftime("%Y%m%d-%H%M%S", time.localtime(self.saved_at))
        kept = self.path.with_name(f"{self.path.stem}-{stamp}.tar")
        while kept.exists():
            kept = kept.with_stem(f"{kept.stem}+")
        self.path.rename(kept)
        warn(
            f"The older backup {why}.\nIt is kept as {kept}. To use it, swap it with {HISTORY_FILE} while "
            "the cluster is down."
        )

    def move_to(self, other: "Backup") -> None:
        note = self.note()
        other.replace_with(self.path, note.digest, note.open_on)
        self._note_file.unlink()


def history(name: str) -> Backup:
    return Backup(cluster_folder(name) / HISTORY_FILE)


def handover(name: str) -> Backup:
    return Backup(cluster_folder(name) / HANDOVER_FILE)


def existing(name: str) -> list[Backup]:
    """List a cluster's backups. A new head gets the first."""
    return [backup for backup in (handover(name), history(name)) if backup.path.exists()]


def retire_handover(name: str) -> None:
    """Make a handover the ordinary backup, as it is the newest, and its queue must not run a second time."""
    if handover(name).path.exists():
        handover(name).move_to(history(name))


def keep(name: str, file: Path, digest: str, head: str, *, final: bool) -> Backup:
    """Keep an archive that has just come, whole, from a head that still runs."""
    retire_handover(name)
    backup = history(name) if final else handover(name)
    backup.replace_with(file, digest, open_on=head)
    (cluster_folder(name) / BUCKET_HISTORY_FILE).unlink(missing_ok=True)
    return backup
