"""Lets the agent of the first release speak today's protocol.

This runs on a worker that still has that release installed, and travels there inside the agent's actor. The
modules that it loads by name are that release's, so nothing in today's code can change them.
"""

import asyncio
import copy
import dataclasses
import os
from collections.abc import Mapping
from importlib import import_module
from typing import Any

import ray

from rayfleet_actors.protocol.plain import Reply, plain, reply_with_error, reply_with_value
from rayfleet_actors.protocol.versions import FIRST_RELEASE_ABILITIES

_GREETING = {"protocol": 1, "abilities": FIRST_RELEASE_ABILITIES}


class FirstReleaseService:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._messages = import_module("rayfleet_actors.messages")
        self._errors = import_module("rayfleet.specs.errors")
        self._state = import_module("rayfleet.specs.files").state_folder()
        catalog = import_module("rayfleet.specs.catalog")
        self._config = _build(
            self._messages.AgentConfig,
            config,
            node_type=catalog.NodeType.load(_fields_of(catalog.NodeType, config["node_type"])),
            # That release reads `storage` only as text, and its agent has no use for it.
            settings=_parse_known(self._messages.FleetSettings, {**config["settings"], "storage": None}),
        )
        agent_class = import_module("rayfleet_actors.agent.node").NodeAgent
        self._agent = agent_class(self._config, _Head(), self._state)

    async def start(self) -> None:
        self._mend_records()
        await self._agent.start()

    def _mend_records(self) -> None:
        """That agent stores `gpus: all` as -1 for an `auto` action, and cannot start on such a record."""
        folders = import_module("rayfleet_actors.agent.folders")
        node = folders.NodeFolder(self._state)
        for name in os.listdir(node.attempts):
            spec = folders.read_record(node.attempt(name)).get("spec", {})
            if spec.get("gpus") == -1:
                folders.add_to_record(node.attempt(name), spec=spec | {"gpus": "all"})

    async def answer(self, method: str, arguments: Mapping[str, Any]) -> Reply:
        try:
            return reply_with_value(await self._carry_out(method, arguments))
        except self._errors.FleetError as error:
            return reply_with_error(error)

    async def _carry_out(self, method: str, arguments: Mapping[str, Any]) -> Any:
        if method == "greet":
            return _GREETING
        if method == "check_node":
            check_node = import_module("rayfleet_actors.checks").check_node
            return await asyncio.to_thread(check_node, self._config, self._state)
        if not hasattr(self._agent, method):
            raise self._errors.Conflict(
                f"This release of rayfleet has no call {method!r}. Run `rayfleet up` to upgrade every node."
            )
        rebuilt = {name: self._argument(name, value) for name, value in arguments.items()}
        result = plain(await getattr(self._agent, method)(**rebuilt))
        if method in ("attach", "poll") and result["node"]:
            result["node"] |= _GREETING
        return result

    def _argument(self, name: str, value: Any) -> Any:
        messages = self._messages
        if name == "key":
            return messages.AttemptKey(*value)
        if name == "target":
            return _build(messages.StreamTarget, value)
        if name == "orders":
            return messages.Orders(
                launch=[self._launch(launch) for launch in value["launch"]],
                stop=[messages.AttemptKey(*key) for key in value["stop"]],
                forget=[messages.AttemptKey(*key) for key in value["forget"]],
            )
        return value

    def _launch(self, launch: Mapping[str, Any]) -> Any:
        messages = self._messages
        return _build(
            messages.Launch,
            launch,
            key=messages.AttemptKey(*launch["key"]),
            spec=_parse_known(messages.ActionSpec, launch["spec"]),
            submitter=_build(messages.Submitter, launch["submitter"]),
        )


class _Head:
    """What that agent asks of the scheduler, with that release's errors."""

    def __init__(self) -> None:
        self._errors = import_module("rayfleet.specs.errors")
        self._catalog = import_module("rayfleet.specs.catalog")
        self._scheduler: Any = None

    async def read_code(self, digest: str, offset: int) -> Any:
        return await self._call("read_code", digest=digest, offset=offset)

    async def read_outputs(self, action: str, offset: int) -> Any:
        return await self._call("read_outputs", action=action, offset=offset)

    async def write_outputs(self, key: tuple[str, int], offset: int, data: bytes, last: bool) -> None:
        await self._call("write_outputs", key=key, offset=offset, data=data, last=last)

    async def _call(self, method: str, **arguments: object) -> Any:
        try:
            if self._scheduler is None:
                name, namespace = self._catalog.SCHEDULER_ACTOR, self._catalog.NAMESPACE
                self._scheduler = await asyncio.to_thread(ray.get_actor, name, namespace)
            reply = await self._scheduler.request.remote(method, plain(arguments))
        except ray.exceptions.RayTaskError:
            raise
        except (ray.exceptions.RayError, ValueError) as error:
            self._scheduler = None
            raise self._errors.Unavailable("The scheduler is not answering; it may be restarting.") from error
        if "errors" in reply:
            known = next(name for name in reply["errors"] if hasattr(self._errors, name))
            raise getattr(self._errors, known)(reply["message"])
        return reply["value"]


def _fields_of(kind: Any, data: Mapping[str, Any]) -> dict[str, Any]:
    return {field.name: data[field.name] for field in dataclasses.fields(kind) if field.name in data}


def _build(kind: Any, data: Mapping[str, Any], **rebuilt: object) -> Any:
    return kind(**_fields_of(kind, data) | rebuilt)


def _parse_known(model: Any, data: Mapping[str, Any]) -> Any:
    """Parse a spec without the fields, at any depth, that were added after that release."""
    try:
        return model.parse(data)
    except import_module("rayfleet.specs.fields").InvalidFields as error:
        unknown = [path for path, message in error.problems if message.startswith("unknown field")]
        if not unknown:
            raise
    trimmed = copy.deepcopy(dict(data))
    for *parents, name in unknown:
        section = trimmed
        for parent in parents:
            section = section[parent]
        del section[name]
    return _parse_known(model, trimmed)
