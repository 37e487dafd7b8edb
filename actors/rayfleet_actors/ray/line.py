"""The line to a named actor, over which a Caller sends its calls."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

import psutil
import ray
from tenacity import Retrying, retry_if_result, stop_after_delay, wait_fixed

from rayfleet.errors import Unavailable
from rayfleet.protocol.catalog import NAMESPACE
from rayfleet_actors.protocol.plain import Reply
from rayfleet_actors.ray import _ray

_ENDING_SECONDS = 10


class Line:
    """Finds the actor when it is first needed, and again after any failure, as a namesake may replace it."""

    def __init__(self, title: str, find: Callable[[], Any], actor: Any = None) -> None:
        self._title = title
        self._find = find
        self._actor = actor
        self._finding = asyncio.Lock()

    @classmethod
    def to_named(cls, name: str, actor: Any = None) -> "Line":
        return cls(f"The actor {name}", partial(ray.get_actor, name, NAMESPACE), actor)

    async def send(self, method: str, arguments: dict[str, Any]) -> Reply:
        try:
            actor = self._actor or await self._found()
            reply: Reply = await actor.request.remote(method, arguments)
        except ray.exceptions.RayTaskError:
            raise
        except (ray.exceptions.RayError, ValueError) as error:  # the latter: no actor has the name
            self._actor = None
            raise Unavailable(f"{self._title} is not answering; it may be restarting.") from error
        return reply

    def hang_up(self) -> None:
        self._actor = None

    async def end_actor(self) -> None:
        """End the actor for good. Its successor may take its name."""
        actor, self._actor = self._actor, None
        if actor:
            await asyncio.to_thread(ray.kill, actor)

    async def _found(self) -> Any:
        async with self._finding:
            if self._actor is None:
                self._actor = await asyncio.to_thread(self._find)
            return self._actor


def is_of_first_release(actor: Any) -> bool:
    """Such an actor takes pickled classes that no later release has."""
    return not hasattr(actor, "request")


def find_named_actor(name: str) -> Any | None:
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None


def end_named_actor(name: str) -> None:
    """End an actor, if there is one. Blocks until its name is free and, on this node, its process is gone."""
    actor = find_named_actor(name)
    if actor is None:
        return
    process = _process_here(actor)
    ray.kill(actor)
    while_found = Retrying(
        retry=retry_if_result(bool),
        wait=wait_fixed(0.05),
        stop=stop_after_delay(_ENDING_SECONDS),
        retry_error_callback=lambda _: None,
    )
    while_found(find_named_actor, name)
    if process:
        _make_sure_of_its_end(name, process)


def _process_here(actor: Any) -> psutil.Process | None:
    place = _ray.process_of(actor)
    if place is None:
        return None
    node_id, pid = place
    if node_id != ray.get_runtime_context().get_node_id():
        return None
    try:
        return psutil.Process(pid)
    except psutil.NoSuchProcess:
        return None


def _make_sure_of_its_end(name: str, process: psutil.Process) -> None:
    """Ray frees a busy actor's name first. Until it has exited, it keeps its port and can still write."""
    try:
        process.kill()
        process.wait(_ENDING_SECONDS)
    except psutil.NoSuchProcess:
        return
    except psutil.TimeoutExpired:
        raise Unavailable(
            f"The previous {name} (process {process.pid} on the head) does not end. "
            "Check the head's disk, and run `rayfleet up` again."
        ) from None
