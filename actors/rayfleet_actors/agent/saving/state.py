"""What a later agent must know to go on saving an attempt. It has a file of its own, beside the record."""

import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from rayfleet.errors import FleetError
from rayfleet.storage.shapes import checked
from rayfleet.storage.versions import Format
from rayfleet_actors.agent.saving.writers import Writers
from rayfleet_actors.agent.supervisor.clocks import Stamp, monotonic_of
from rayfleet_actors.protocol.plain import plain

_FORMAT = Format("state of saving")


@dataclass(frozen=True)
class State:
    # What to save. It is here too for the sake of an attempt whose record cannot be read.
    patterns: list[str] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    working_folder: str | None = None  # relative to the workspace's

    restored: bool = False  # it began with an earlier attempt's outputs
    sequence: int = 0  # of the last snapshot that it offered
    taken_at: float = 0  # of the last that the head is known to have
    rescued_at: float = 0  # when files were first saved unasked, as a kept failure is saved again
    writers: Writers | None = None  # just before it was told to end
    unsaved_until: float | None = None
    unsaved_stamp: Stamp | None = None  # of the same moment
    unsaved_reason: str | None = None

    def unsaved_for(self) -> float | None:
        """Give the seconds that are left before unsaved outputs are given up, once that wait has begun."""
        if self.unsaved_until is None:
            return None
        return monotonic_of(self.unsaved_until, self.unsaved_stamp) - time.monotonic()

    def save(self, folder: str) -> None:
        with suppress(OSError):  # a full disk must not keep outputs from leaving it
            _FORMAT.write(Path(folder, "saving"), plain(self))

    @classmethod
    def load(cls, folder: str) -> "State":
        """Read the state. Without one, everything is saved anew, and a wait for room begins again."""
        with suppress(FleetError, OSError, ValueError):
            return checked(cls, _FORMAT.read(Path(folder, "saving")))
        return cls()
