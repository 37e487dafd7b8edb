"""What an upload knows from the one before, so that it need not read the files that have not changed."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from rayfleet.errors import FleetError
from rayfleet.storage.files import replace_file
from rayfleet.storage.manifests import Manifest
from rayfleet.storage.scanning import Found, Scan
from rayfleet.storage.versions import Format

_FORMAT = Format("record of an upload")
_SECOND_NS = 10**9
_FINE_STEP_NS = _SECOND_NS // 20  # Linux stamps files from a clock that ticks every 10 ms at worst
_COARSE_STEP_NS = 2 * _SECOND_NS  # of file systems that keep whole seconds


@dataclass(frozen=True)
class Remembered:
    manifest: Manifest
    marks: dict[str, str] = field(default_factory=dict)  # by path: how each file looked when it was read

    @classmethod
    def of(cls, manifest: Manifest, scan: Scan) -> "Remembered":
        """Note that the scanned files have this content, as they do after an upload or a download."""
        files = (found for found in scan.found if found.kind == "file")
        settled = (found for found in files if _had_settled(found, scan.began_ns))
        return cls(manifest, {found.path: _mark(found) for found in settled})

    def is_unchanged(self, found: Found) -> bool:
        return self.marks.get(found.path) == _mark(found)

    def save(self, file: Path) -> None:
        header = json.dumps(_FORMAT.stamp({"marks": self.marks}))
        replace_file(file, header.encode() + b"\n" + self.manifest.dump())

    @classmethod
    def load(cls, file: Path) -> "Remembered | None":
        """Read what was saved. It only saves work, so one that is absent, damaged or newer gives None."""
        try:
            header, _, manifest = file.read_bytes().partition(b"\n")
            record = _FORMAT.upgrade(json.loads(header), file)
            return cls(Manifest.load_own(manifest), dict(record["marks"]))
        except (OSError, ValueError, KeyError, TypeError, FleetError):
            return None


def _mark(found: Found) -> str:
    return f"{found.size} {found.modified_ns} {found.changed_ns} {found.inode}"


def _had_settled(found: Found, scanned_ns: int) -> bool:
    """Tell whether a later write must show. One within the same step of the clock leaves the same times."""
    written_ns = found.changed_ns or found.modified_ns
    step_ns = _FINE_STEP_NS if written_ns % _SECOND_NS else _COARSE_STEP_NS
    return written_ns + step_ns < scanned_ns
