"""Numbered formats for the JSON records that outlive a release, and the migrations between them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypeVar

from rayfleet.errors import NewerFormat
from rayfleet.storage.files import replace_file

Record = dict[str, Any]
Migration = Callable[[Record], Record]

_STAMP = "format"
_Dataclass = TypeVar("_Dataclass")


@dataclass(frozen=True)
class Format:
    """One kind of stored record. To change it, append a migration: the first turns format 1 into 2."""

    name: str
    migrations: Sequence[Migration] = ()

    @property
    def current(self) -> int:
        return 1 + len(self.migrations)

    def stamp(self, record: Mapping[str, Any]) -> Record:
        return {_STAMP: self.current, **record}

    def upgrade(self, stored: object, where: object) -> Record:
        """Bring a stored record to the current format, in memory, and drop its stamp.

        Raises NewerFormat, which names `where` it was found, or ValueError if it is no record at all.
        """
        if not isinstance(stored, dict):
            raise ValueError(f"the {self.name} is not a JSON object")
        record = dict(stored)
        found = record.pop(_STAMP, 1)  # the first release left some records unstamped
        if not isinstance(found, int) or found < 1:
            raise ValueError(f"the {self.name} has no valid format number")
        if found > self.current:
            raise NewerFormat(f"The {self.name} {where}", found, self.current)
        for migrate in self.migrations[found - 1 :]:
            record = migrate(record)
        return record

    def read(self, path: Path) -> Record:
        """Read a file. An older one is migrated in one atomic step, after a copy is kept beside it."""
        content = path.read_bytes()
        stored = json.loads(content)
        record = self.upgrade(stored, path)
        found = stored.get(_STAMP, 1)
        if found < self.current:
            replace_file(path.with_name(f"{path.name}.format-{found}"), content, durable=True)
            self.write(path, record, durable=True)
        return record

    def write(self, path: Path, record: Mapping[str, Any], *, durable: bool = False) -> None:
        replace_file(path, json.dumps(self.stamp(record)).encode(), durable=durable)


def from_known_fields(kind: type[_Dataclass], record: Mapping[str, Any]) -> _Dataclass:
    """Build a dataclass from a record, ignoring the keys that a later release has added."""
    known = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in record.items() if name in known})
