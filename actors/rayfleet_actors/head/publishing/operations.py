"""Carries out one message of the operations topic, once."""

import json
import time
import zlib
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from rayfleet.errors import FleetError, InvalidInput, Unavailable
from rayfleet.protocol.wire import MOST_BODY_BYTES
from rayfleet.specs.action_types import Id, Label
from rayfleet.specs.fields import Seconds, Spec, suggestion
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.head.scheduler.core import Scheduler
from rayfleet_actors.head.store.naming import own_first

DEAD_LETTER = "operation.dead_letter"
_KEPT_BYTES = 64 * 1024


class Received(NamedTuple):
    topic: str
    partition: int
    offset: int
    value: bytes
    sent_at: float | None = None
    damage: str | None = None  # why its record cannot be decoded


class _Operation(Spec):
    version: Literal[1] = 1
    cluster: str
    operation: str
    id: Id | None = None
    user: Label = "kafka"

    def run(self, scheduler: Scheduler) -> dict[str, Any]:
        raise NotImplementedError

    async def look_up(self, runtime: Runtime) -> None:
        """Check the URLs that it names."""


class _Submit(_Operation):
    action: dict[str, Any] | None = None
    actions: list[dict[str, Any]] = []

    def run(self, scheduler: Scheduler) -> dict[str, Any]:
        if (self.action is None) == (not self.actions):
            raise InvalidInput("give either action, with an action's fields, or actions, with a list of them")
        return {"actions": scheduler.submit(self._specs(), user=self.user)}

    async def look_up(self, runtime: Runtime) -> None:
        await runtime.sources.check(self._specs())

    def _specs(self) -> list[dict[str, Any]]:
        return self.actions if self.action is None else [self.action]


class _OnAction(_Operation):
    action: Label

    def find(self, scheduler: Scheduler) -> str:
        """Give the id of the action that is meant: the user's own, if several answer to the name."""
        return scheduler.action(own_first(scheduler.store, self.action, self.user))["id"]


class _Stop(_OnAction):
    def run(self, scheduler: Scheduler) -> dict[str, Any]:
        id = self.find(scheduler)
        scheduler.stop(id, f"stopped by {self.user}")
        return {"actions": [id]}


class _Restart(_OnAction):
    changes: dict[str, Any] = {}
    same_container: bool = False

    def run(self, scheduler: Scheduler) -> dict[str, Any]:
        id = self.find(scheduler)
        scheduler.restart(id, self.changes, self.same_container)
        return {"actions": [id]}

    async def look_up(self, runtime: Runtime) -> None:
        await runtime.sources.check_restart(self.find(runtime.scheduler), self.changes)


class _AddNode(_Operation):
    type: Label
    name: Id | None = None
    keep_for: Annotated[Seconds, Field(gt=0)] | None = None
    idle: Seconds | None = None

    def run(self, scheduler: Scheduler) -> dict[str, Any]:
        return {"node": scheduler.add_node(self.type, self.name, self.keep_for, self.idle)}


class _OperateNode(_Operation):
    node: Label
    force: bool = False

    def run(self, scheduler: Scheduler) -> dict[str, Any]:
        scheduler.operate_node(self.operation.removeprefix("node."), self.node, self.force)
        return {"node": self.node}


_OPERATIONS: dict[str, type[_Operation]] = {
    "submit": _Submit,
    "stop": _Stop,
    "restart": _Restart,
    "node.add": _AddNode,
    **{f"node.{name}": _OperateNode for name in ("stop", "restart", "drain", "delete")},
}


async def look_up(runtime: Runtime, received: Received) -> str | None:
    """Say why a message's URL inputs are refused, if they are. Its other mistakes are for `carry_out`."""
    try:
        operation = _parse(_decode(received))
    except FleetError:
        return None
    try:
        if operation.cluster == runtime.config.cluster:
            await operation.look_up(runtime)
    except Unavailable:
        raise
    except FleetError as error:
        return str(error)
    return None


def carry_out(
    scheduler: Scheduler, received: Received, refusal: str | None = None, *, keeps_id: bool = False
) -> None:
    """Carry out a message, or record its `refusal`, unless it is for another cluster or was handled before.

    Its effect, its result and the mark that it was handled are stored together, or not at all.
    With `keeps_id`, only its place is marked, so that it can be sent again under the same id.
    """
    source = {"topic": received.topic, "partition": received.partition, "offset": received.offset}
    # With the checksum, a topic that is made anew and counts from 0 again is not taken for a repeat.
    place = key = f"{received.topic}/{received.partition}/{received.offset}/{zlib.crc32(received.value):08x}"
    operation = None
    result: dict[str, Any] = {}
    try:
        fields = _decode(received)
        if isinstance(fields.get("cluster"), str) and fields["cluster"] != scheduler.config.cluster:
            return
        operation = _parse(fields)
        key = operation.id or key
    except FleetError as error:
        result = {"ok": False, "error": str(error)}
    handled = scheduler.store.shelf("operations")
    if handled.get(key) is not None or handled.get(place) is not None:
        return
    if scheduler.is_shutting_down:
        raise Unavailable("The cluster is being shut down, so operations wait in their topic.")
    with scheduler.atomically():
        if operation:
            result = {"ok": False, "error": refusal} if refusal else _run(operation, scheduler)
        name = operation.operation if operation else None
        scheduler.announce("operation.result", key, {**result, "operation": name, **source})
        if not result["ok"]:
            message = received.value[:_KEPT_BYTES].decode(errors="backslashreplace")
            scheduler.announce(DEAD_LETTER, key, {"error": result["error"], "message": message, **source})
        handled.put(place if keeps_id else key, time.time())


def _run(operation: _Operation, scheduler: Scheduler) -> dict[str, Any]:
    try:
        return {"ok": True, **operation.run(scheduler)}
    except Unavailable:
        raise  # not the message's fault: it is read again
    except FleetError as error:
        return {"ok": False, "error": str(error)}


def _decode(received: Received) -> dict[str, Any]:
    if received.damage:
        raise InvalidInput(f"the record cannot be decoded ({received.damage}); send it again")
    value = received.value
    if len(value) > MOST_BODY_BYTES:
        raise InvalidInput(f"the message is over {MOST_BODY_BYTES >> 20} MiB; send several")
    try:
        fields = json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"the message is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidInput("the message must be a JSON object with cluster and operation")
    return fields


def _parse(fields: dict[str, Any]) -> _Operation:
    name = str(fields.get("operation"))
    if name not in _OPERATIONS:
        raise InvalidInput(f"operation: {name[:40]!a} is unknown; {suggestion(name, list(_OPERATIONS))}")
    return _OPERATIONS[name].parse(fields)
