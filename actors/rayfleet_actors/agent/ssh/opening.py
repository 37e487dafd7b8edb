"""The agent's way in. asyncssh is slow to load, so that waits for the first client."""

import asyncio
import importlib
from collections.abc import Callable

from rayfleet_actors.agent.launchers.launcher import Running, Stream
from rayfleet_actors.agent.ssh.deputy import install_deputy


async def open_ssh(running: Callable[[], Running | None], progress_folder: str) -> Stream:
    """Start a server for one connection. `running` gives None once the attempt has ended."""
    attempt = running()
    in_container = attempt is not None and attempt.container is not None
    deputy = await asyncio.to_thread(install_deputy, progress_folder, in_container)
    await asyncio.to_thread(importlib.import_module, "rayfleet_actors.agent.ssh.server")
    from rayfleet_actors.agent.ssh.server import SshStream

    stream = SshStream(running, deputy)
    await stream.start()
    return stream
