"""Where the library's bytes lie: in the head's folder, in a bucket, and as the first release left them."""

import hashlib
import re
from pathlib import Path
from typing import NamedTuple

from rayfleet.errors import NewerFormat

DATA_FOLDER = "data"  # in the head's folder: stands in for the bucket where there is none
DRAFTS_FOLDER = "drafts"  # in the head's folder: uploads that are not yet whole
OBJECTS = "objects"  # in the data folder or the bucket

OLD_CODE = "blobs-1/code"
OLD_OUTPUTS = "blobs-1/outputs"
OLD_DRAFTS = "blobs-1/drafts"

DIGEST = re.compile(r"[0-9a-f]{64}")
_OUTPUTS_FILE = re.compile(r"([^@]+)@([0-9]+)@([^@]+)@([0-9]+)@\.(tar|url)")


def object_name(digest: str) -> str:
    return f"{OBJECTS}/{digest}"


class OldOutputs(NamedTuple):
    """One tar of an action's outputs, as the first release keeps it. Its file's name says all this."""

    action: str
    attempt: int
    version: str
    size: int
    suffix: str  # `tar` is the archive itself; `url` has its address in a bucket

    @property
    def file_name(self) -> str:
        return f"{self.action}@{self.attempt}@{self.version}@{self.size}@.{self.suffix}"

    @property
    def origin(self) -> str:
        return f"{OLD_OUTPUTS}/{self.file_name}"

    @property
    def tree(self) -> str:
        """The id of the tree that it becomes, and until then of the object that stands for the tar."""
        return hashlib.sha256(self.origin.encode()).hexdigest()

    @classmethod
    def named(cls, file_name: str) -> "OldOutputs | None":
        """Read a file's name. Gives None for a file that is not ours."""
        match = _OUTPUTS_FILE.fullmatch(file_name)
        if match is None:
            return None
        action, attempt, version, size, suffix = match.groups()
        return cls(action, int(attempt), version, int(size), suffix)

    @classmethod
    def at(cls, origin: str | None) -> "OldOutputs | None":
        folder, _, file_name = (origin or "").rpartition("/")
        return cls.named(file_name) if folder == OLD_OUTPUTS else None


def refuse_newer_layout(head: Path) -> None:
    """Refuse a later release's folder. Passing over it would make its outputs seem lost."""
    for folder in head.glob("blobs-*"):
        number = folder.name.removeprefix("blobs-")
        if number.isdecimal() and int(number) > 1:
            raise NewerFormat(f"The folder of code and outputs {folder}", int(number), 1)
