"""This node's containers, for the teardown and the watchdog. Every call blocks."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

from rayfleet_actors.agent.launchers.containers.children import children_of_node
from rayfleet_actors.agent.launchers.containers.engine import (
    Engine,
    EngineError,
    labelled,
    remove_container,
    socket_in_use,
)
from rayfleet_actors.agent.launchers.containers.labels import NODE
from rayfleet_actors.agent.supervisor.folders import NodeFolder


def _own(client: Any, mark: str, running: bool = False) -> list[str]:
    found = labelled(client, f"{NODE}={mark}", running=running) + children_of_node(client, mark, running)
    return [container["Id"] for container in found]


def any_running(folder: NodeFolder) -> bool:
    with closing(Engine(socket_in_use(folder))) as engine, suppress(EngineError):
        return bool(engine.using(lambda client: _own(client, folder.mark, running=True)))
    return False


def remove_everything(folder: NodeFolder, socket: str | None = None) -> list[str]:
    """Remove the node's containers and built images, and return what went wrong.

    Pulled images stay, as they serve the next cluster too.
    """

    def remove(client: Any) -> None:
        for _ in range(2):  # an action may start one more while it is being removed
            with ThreadPoolExecutor(8) as threads:
                list(threads.map(partial(remove_container, client), _own(client, folder.mark)))
        for image in client.images(f"rayfleet-requirements-{folder.mark}", quiet=True):
            client.remove_image(image, force=True)

    with closing(Engine(socket or socket_in_use(folder))) as engine:
        try:
            if os.access(engine.socket, os.W_OK):
                engine.using(remove)
        except EngineError as error:
            return [str(error)]
    return []
