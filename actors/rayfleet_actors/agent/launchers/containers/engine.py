"""The node's Docker engine. Every call to it has a deadline."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import docker
import requests

from rayfleet.specs.container_rules import USUAL_SOCKET
from rayfleet.specs.units import format_seconds
from rayfleet_actors.agent.launchers.containers import failures
from rayfleet_actors.agent.launchers.containers.failures import EngineError as EngineError
from rayfleet_actors.agent.launchers.containers.user_settings import BadSettings, chosen_socket
from rayfleet_actors.agent.supervisor.folders import NodeFolder

TIMEOUT = 120.0
_THREADS = 64
_T = TypeVar("_T")


def socket_in_use(folder: NodeFolder) -> str:
    """Find the engine that has a node's containers, which the `docker` command may have left since."""
    try:
        recorded = Path(folder.used_docker).read_text()
    except OSError:
        with suppress(BadSettings):
            return chosen_socket()
        return USUAL_SOCKET
    # Earlier releases left the file empty, and knew no contexts.
    return recorded or os.environ.get("DOCKER_HOST", "").removeprefix("unix://") or USUAL_SOCKET


def is_rootless(info: dict[str, Any]) -> bool:
    return "name=rootless" in (info.get("SecurityOptions") or ())


class Engine:
    def __init__(self, socket: str, timeout: float | None = None) -> None:
        self.socket = socket
        self._timeout = timeout or TIMEOUT
        self._client: Any = None
        self._threads = ThreadPoolExecutor(_THREADS, "docker")  # its own, so that it delays no sample

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._client:
            self._client.close()

    def move_to(self, socket: str) -> None:
        self.socket = socket
        self._client = None

    def using(self, work: Callable[[Any], _T]) -> _T:
        """Do work with the Docker SDK's low-level client, and turn its errors into ours. Blocks."""
        socket = self.socket
        try:
            return work(self._client or self._connect(socket))
        except docker.errors.APIError as error:
            raise failures.refusal(str(error.explanation or error), error.status_code) from None
        except (docker.errors.InvalidRepository, docker.errors.InvalidArgument) as error:
            raise EngineError(f"Docker: {error}", 400) from None
        except (docker.errors.DockerException, requests.RequestException) as error:
            raise failures.silence(socket, str(error)) from None

    def _connect(self, socket: str) -> Any:
        # Under no lock, behind which each caller would wait for a frozen engine in turn.
        client = docker.APIClient(
            f"unix://{socket}", version="auto", timeout=self._timeout, max_pool_size=_THREADS
        )
        if socket == self.socket:
            self._client = client
        return client

    @asynccontextmanager
    async def deadline(self, seconds: float | None = None) -> AsyncIterator[None]:
        """Take the engine for frozen unless the block ends in time."""
        seconds = seconds or self._timeout
        try:
            async with asyncio.timeout(seconds):
                yield
        except TimeoutError:
            raise failures.silence(self.socket, f"it was silent for {format_seconds(seconds)}") from None

    async def run(self, work: Callable[[Any], _T], seconds: float | None = None) -> _T:
        async with self.deadline(seconds):  # which covers the wait for a thread too
            return await asyncio.get_running_loop().run_in_executor(self._threads, self.using, work)

    async def call(self, method: str, *arguments: Any, **options: Any) -> Any:
        return await self.run(lambda client: getattr(client, method)(*arguments, **options))

    async def unless_gone(self, method: str, *arguments: Any, **options: Any) -> Any:
        """Make a call, but return None if there is no such container or image."""
        try:
            return await self.call(method, *arguments, **options)
        except EngineError as error:
            if error.status != 404:
                raise
            return None

    async def labelled(self, *labels: str) -> list[dict[str, Any]]:
        return await self.run(lambda client: labelled(client, *labels))

    async def create(self, config: dict[str, Any], name: str | None = None) -> str:
        """Create a container, and return its id."""
        created = await self.call("create_container_from_config", config, name)
        return str(created["Id"])

    async def stop(self, container: str, grace: int) -> None:
        """Stop a container, if it is still there. Docker answers only once it has ended."""
        try:
            await self.run(lambda client: client.stop(container, grace), grace + self._timeout)
        except EngineError as error:
            if error.status != 404:
                raise

    async def remove(self, container: str) -> None:
        await self.run(partial(remove_container, container=container))


def labelled(client: Any, *labels: str, running: bool = False) -> list[dict[str, Any]]:
    """List the containers with all of these labels, the newest first."""
    return list(client.containers(all=not running, filters={"label": list(labels)}))


def remove_container(client: Any, container: str) -> None:
    """Remove a container with its unnamed volumes. Named ones stay."""
    try:
        client.remove_container(container, v=True, force=True)
    except docker.errors.APIError as error:
        if error.status_code not in (404, 409):  # gone, or going
            raise


def upgrade_request(path: str, body: str = "") -> str:
    """Write a request after whose answer the connection carries a container's streams."""
    return (
        f"POST {path} HTTP/1.1\r\nHost: docker\r\nConnection: Upgrade\r\nUpgrade: tcp\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    )
