"""The node's Docker engine."""

import asyncio
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

import docker
import requests

from rayfleet_actors.agent.errors import LaunchFailed

USUAL_SOCKET = "/var/run/docker.sock"
TIMEOUT = 120.0
_THREADS = 64
_T = TypeVar("_T")


class EngineError(LaunchFailed):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None: no answer


class Engine:
    def __init__(self) -> None:
        self._host = os.environ.get("DOCKER_HOST") or f"unix://{USUAL_SOCKET}"
        self.socket = self._host.removeprefix("unix://")
        self._client: Any = None
        self._connecting = threading.Lock()
        self._threads = ThreadPoolExecutor(_THREADS, "docker")  # its own, so that pulls delay no sample

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if self._client:
            self._client.close()

    def using(self, work: Callable[[Any], _T]) -> _T:
        """Do work with the Docker SDK's low-level client, and turn its errors into ours. Blocks."""
        if not self._host.startswith("unix://"):
            raise EngineError("DOCKER_HOST must be a unix:// socket, as containers mount the node's folders")
        try:
            with self._connecting:
                self._client = self._client or docker.APIClient(
                    self._host, version="auto", timeout=TIMEOUT, max_pool_size=_THREADS
                )
            return work(self._client)
        except docker.errors.APIError as error:
            raise EngineError(f"Docker: {error.explanation or error}", error.status_code) from None
        except (docker.errors.InvalidRepository, docker.errors.InvalidArgument) as error:
            raise EngineError(f"Docker: {error}", 400) from None
        except (docker.errors.DockerException, requests.RequestException) as error:
            raise EngineError(
                f"Docker does not answer at {self.socket}; start it on the node and let this user reach it "
                f"({str(error)[-160:]})"
            ) from None

    async def run(self, work: Callable[[Any], _T]) -> _T:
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
