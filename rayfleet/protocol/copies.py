"""The names of the store's copy in the bucket, and which of its objects a restore needs.

Commits are numbered along a history. A *whole* has the store as of one commit, and *changes* have a run of
commits. A *final* mark says that the cluster was shut down after one commit, so any later commit voids it.
"""

import json
import re
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

from rayfleet.errors import StoreError
from rayfleet.storage.objects import Objects
from rayfleet.storage.versions import Format

PREFIX = "copy"
_FOLDER = f"{PREFIX}/store"
_NAME = re.compile(rf"{_FOLDER}/(\d+)-(\w+)/(\d+)-(\d+)\.(whole|changes|final)")
_MARK = Format("mark of a shutdown")

Kind = Literal["whole", "changes", "final"]


class Part(NamedTuple):
    epoch: int
    epoch_id: str
    first: int  # commit
    last: int
    kind: Kind
    written_at: float = 0

    @property
    def name(self) -> str:
        return f"{_FOLDER}/{self.epoch:08}-{self.epoch_id}/{self.first:012}-{self.last:012}.{self.kind}"

    def is_covered_by(self, whole: "Part") -> bool:
        """Tell whether no restore needs this part once that whole is in the bucket."""
        if self.epoch_id != whole.epoch_id:
            return self.epoch < whole.epoch
        return self.last <= whole.last if self.kind == "changes" else self.last < whole.last


@dataclass(frozen=True)
class Chain:
    """The newest whole, and the changes that follow it. Those may overlap."""

    whole: Part
    changes: list[Part]
    final: Part | None

    @property
    def end(self) -> int:
        return max(part.last for part in (self.whole, *self.changes))

    @property
    def written_at(self) -> float:
        return max(part.written_at for part in (self.whole, *self.changes))


def list_parts(objects: Objects) -> list[Part]:
    parts = []
    for listed in objects.listing(_FOLDER):
        if match := _NAME.fullmatch(listed.name):
            epoch, epoch_id, first, last, kind = match.groups()
            parts.append(
                Part(int(epoch), epoch_id, int(first), int(last), cast(Kind, kind), listed.modified_at)
            )
    return parts


def find_chain(objects: Objects) -> Chain | None:
    """Find what a restore would read, or give None if the bucket has no copy."""
    parts = list_parts(objects)
    if not parts:
        return None
    newest_epoch = max(parts).epoch_id
    parts = sorted(part for part in parts if part.epoch_id == newest_epoch)
    wholes = [part for part in parts if part.kind == "whole"]
    if not wholes:
        raise damaged(objects, "it has no whole store")
    whole = wholes[-1]
    changes = [part for part in parts if part.kind == "changes" and part.last > whole.last]
    end = Chain(whole, changes, None).end
    final = next((part for part in parts if part.kind == "final" and part.last == end), None)
    return Chain(whole, changes, final)


def damaged(objects: Objects, cause: str) -> StoreError:
    return StoreError(
        f"The head's copy in {objects}/{PREFIX} is damaged: {cause}. Put the missing objects back, or move "
        "that folder away to start without it. Then run `rayfleet up` again."
    )


def mark_final(objects: Objects, at: float) -> None:
    """Mark the copy as that of a cluster that was shut down, so that a restore of it runs nothing again."""
    chain = find_chain(objects)
    if chain and not chain.final:
        mark = chain.whole._replace(first=chain.end, last=chain.end, kind="final")
        objects.write(mark.name, json.dumps(_MARK.stamp({"at": at})).encode())


def shut_down_at(objects: Objects, mark: Part) -> float:
    try:
        return float(_MARK.upgrade(json.loads(objects.read(mark.name)), f"{objects}/{mark.name}")["at"])
    except (KeyError, TypeError, json.JSONDecodeError, UnicodeError):
        return mark.written_at
