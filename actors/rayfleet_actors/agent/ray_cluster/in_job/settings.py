"""What the agent tells the programs of this package, in one variable."""

from __future__ import annotations

import json
import os
from typing import Any, NamedTuple

VARIABLE = "RAYFLEET_RAY"
HEAD_NAME = "head"


class Head(NamedTuple):
    dashboard_port: int
    least_workers: int
    most_workers: int
    worker: dict[str, int]  # the resources of each
    idle_timeout: float
    share_cards: bool | None
    places: list[str]  # the absolute paths of the action's folders


class Settings(NamedTuple):
    address: str  # of the cluster's head, as HOST:PORT
    host: str  # this node's address
    name: str  # by which the autoscaler knows this node
    resources: dict[str, int]  # by Ray's names
    temp: str  # short, since Ray's sockets are below it
    storage: str | None  # the folder to which `temp` is a link, unless it is a folder itself
    head: Head | None

    @property
    def messages(self) -> str:
        """The file whose lines the keeper passes on to the action's log."""
        return f"{self.temp}/messages"

    def dump(self) -> str:
        return json.dumps({**self._asdict(), "head": self.head and self.head._asdict()})


def load() -> Settings:
    fields: dict[str, Any] = json.loads(os.environ[VARIABLE])
    head = fields.pop("head")
    return Settings(head=head and Head(**head), **fields)


def worker_name(number: int) -> str:
    return f"worker-{number}"
