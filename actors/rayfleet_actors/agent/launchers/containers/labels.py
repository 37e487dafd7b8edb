"""The labels by which a node knows its own containers, and what it keeps in them."""

import json
from contextlib import suppress
from typing import Any, NamedTuple

from rayfleet.errors import NewerFormat
from rayfleet.storage.versions import Format
from rayfleet_actors.agent.launchers.launcher import Binding

NODE = "rayfleet.node"
ACTION = "rayfleet.action"
ATTEMPT = "rayfleet.attempt"
FACTS = "rayfleet.facts"
PARENT = "rayfleet.parent"  # on a container that an action started

_FORMAT = Format("label of a container")


class Origin(NamedTuple):
    """What a container was made with, which a restart in that container needs to know."""

    made_for: str  # the name of its first attempt
    workspace: str
    ports: list[Binding]
    fingerprint: str

    def to_label(self) -> str:
        return json.dumps(_FORMAT.stamp(self._asdict()))

    @classmethod
    def from_labels(cls, labels: dict[str, Any]) -> "Origin | None":
        """Read a container's origin. It is None for a helper, and where the label cannot be read."""
        with suppress(NewerFormat, ValueError, KeyError, TypeError):
            facts = _FORMAT.upgrade(json.loads(labels[FACTS]), FACTS)
            ports = [Binding(*binding) for binding in facts["ports"]]
            return cls(facts["made_for"], facts["workspace"], ports, facts["fingerprint"])
        return None
