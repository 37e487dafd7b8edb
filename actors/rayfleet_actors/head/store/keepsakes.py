"""What a node keeps of an attempt's records, for a head that is restored from a copy without them."""

import json
from typing import NamedTuple

from pydantic import TypeAdapter

from rayfleet.storage.snapshots import Snapshot
from rayfleet.storage.versions import Format
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.head.store.references import InputRow

_FORMAT = Format("attempt's keepsake")
_SNAPSHOT: TypeAdapter[Snapshot | None] = TypeAdapter(Snapshot | None)


class Keepsake(NamedTuple):
    action: Action  # with its attempt, as they were at the launch
    inputs: list[InputRow]
    snapshot: Snapshot | None

    def dump(self) -> str:
        assert self.action.attempt
        record = {
            "spec": self.action.spec_json,
            "action": self.action.dump(),
            "attempt": self.action.attempt.dump(),
            "inputs": self.inputs,
            "snapshot": self.snapshot and vars(self.snapshot),
        }
        return json.dumps(_FORMAT.stamp(record))

    @classmethod
    def load(cls, text: str) -> "Keepsake":
        """Raises ValueError if it cannot be read."""
        try:
            record = _FORMAT.upgrade(json.loads(text), "of a node")
            action = Action.load(0, record["spec"], record["action"], record["attempt"])
            inputs = [InputRow(*row) for row in record["inputs"]]
            return cls(action, inputs, _SNAPSHOT.validate_python(record["snapshot"]))
        except (LookupError, TypeError) as error:
            raise ValueError(f"it has the wrong shape: {error!r}") from error
