"""The head's copy in `fleet.storage`, as `down` needs it. Without a bucket, every method does nothing."""

import json
import time
from typing import NamedTuple

from rayfleet.errors import FleetError
from rayfleet.formats.connection import BUCKET_HISTORY_FILE, cluster_folder
from rayfleet.specs.settings import FleetSettings
from rayfleet.specs.units import format_seconds
from rayfleet_provider import notices
from rayfleet_provider.cloud import Config
from rayfleet_provider.node.shell import NodeShell
from rayfleet_provider.setup import steps, transfer


class Copied(NamedTuple):
    at: float
    placed: int | None  # attempts that it has on nodes
    lacks_objects: bool  # some that it names had yet to leave the head's disk

    @property
    def is_complete(self) -> bool:
        return self.placed == 0 and not self.lacks_objects

    @property
    def age(self) -> str:
        return format_seconds(round(max(time.time() - self.at, 1)))


class BucketCopy:
    def __init__(self, name: str, provider: Config) -> None:
        self._name = name
        storage = FleetSettings.of({"provider": provider}).storage
        self._setting = json.dumps(storage.dump()) if storage else ""
        self._needs_mark = self.is_used

    @property
    def is_used(self) -> bool:
        return bool(self._setting)

    def fetch(self) -> Copied | None:
        """Keep a copy that is not final as this machine's history, and sum it up."""
        if not self.is_used:
            return None
        folder = cluster_folder(self._name)
        try:
            with transfer.draft_in(folder) as draft:
                found = steps.run_here("from-copy", self._name, self._setting, draft)
                if not found:
                    return None
                draft.replace(folder / BUCKET_HISTORY_FILE)
        except (FleetError, OSError) as error:
            notices.warn(f"Could not read the head's copy in the bucket: {error}")
            return None
        return Copied(found["at"], found["placed"], found["lacks_objects"])

    def mark_from(self, shell: NodeShell, at: float) -> None:
        """Have a head whose Ray has stopped mark the copy as final. This machine may lack the credentials."""
        if not self.is_used:
            return
        try:
            steps.run_on(shell, steps.command("mark-final", self._name, self._setting, at))
        except FleetError:
            return  # `mark_from_here` tries next, and says what a failure means
        self._needs_mark = False

    def mark_from_here(self) -> None:
        if not self._needs_mark:
            return
        self._needs_mark = False
        try:
            steps.run_here("mark-final", self._name, self._setting, str(time.time()))
        except FleetError as error:
            notices.warn(
                f"Could not mark the bucket's copy as shut down: {error}\nRun `down` again once this machine "
                "can reach the bucket. Otherwise the next `up` may start services and live actions again."
            )
