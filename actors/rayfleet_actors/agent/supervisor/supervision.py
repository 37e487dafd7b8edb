"""The agent's line to the supervisor."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rayfleet.errors import Unavailable
from rayfleet_actors.agent.supervisor.family import Families
from rayfleet_actors.agent.supervisor.folders import FORMAT, NodeFolder, short_path

_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from rayfleet_actors.agent.supervisor.daemon import main; main(sys.argv[2])"
)
_TRIES = 20


class Watch:
    """What the supervisor says of one attempt."""

    def __init__(
        self, on_log: Callable[[int], None], pid: int | None = None, env: dict[str, str] | None = None
    ) -> None:
        self.on_log, self.pid, self.env = on_log, pid, env
        self.started_at: float | None = None
        self.exit: dict[str, Any] | None = None  # None when `over`: the supervisor died
        self.answered = asyncio.Event()
        self.over = asyncio.Event()

    def end(self, facts: dict[str, Any] | None) -> None:
        self.exit = facts
        self.answered.set()
        self.over.set()


class Supervision:
    def __init__(self, folder: NodeFolder) -> None:
        self.folder = folder
        self.families = Families(folder.mark)
        self._watches: dict[str, Watch] = {}
        self._writer: asyncio.StreamWriter | None = None
        self._listening: asyncio.Task[None] | None = None
        self._connecting = asyncio.Lock()

    async def connect(self) -> None:
        """Find the supervisor, or start one."""
        if self._writer:
            return
        async with self._connecting:
            for tried in range(_TRIES):
                if self._writer:
                    return
                with suppress(ConnectionError, FileNotFoundError):
                    return await self._greet()
                await asyncio.sleep(0.05 * tried)
                await asyncio.to_thread(self._start)
        raise Unavailable(f"The node's supervisor does not start; see {self.folder.root}/supervisor.log")

    async def _greet(self) -> None:
        with socket.socket(socket.AF_UNIX) as line, short_path(self.folder.supervisor_socket) as address:
            line.setblocking(False)
            line.connect(address)
            reader, writer = await asyncio.open_unix_connection(sock=line.dup(), limit=2**26)
        try:
            if not (greeting := await reader.readline()):
                raise ConnectionResetError("it was just leaving")
            hello = json.loads(greeting)
            if hello["format"] != FORMAT:
                raise Unavailable("Actions of another rayfleet version run on this node; let them end first.")
        except BaseException:
            writer.close()
            raise
        self.families.supervisor = hello["pid"]
        self._watches = {name: Watch(lambda size: None, **facts) for name, facts in hello["live"].items()}
        self._writer = writer
        self._listening = asyncio.create_task(self._listen(reader, writer))

    def _start(self) -> None:
        packages = str(Path(__file__).parents[3])
        with open(f"{self.folder.root}/supervisor.log", "ab") as log:
            subprocess.run(
                [sys.executable, "-I", "-S", "-X", "utf8", "-c", _START, packages, self.folder.state],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env={"RAYFLEET_STATE_DIR": self.folder.state}
                | {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                start_new_session=True,
            )

    async def _listen(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):
            while (line := await reader.readline()).endswith(b"\n"):
                self._hear(json.loads(line))
        writer.close()
        watches, self._watches, self._writer = self._watches, {}, None
        for watch in watches.values():
            watch.end(None)

    def _hear(self, news: dict[str, Any]) -> None:
        if not (watch := self._watches.get(news["name"])):
            return
        if "log_size" in news:
            watch.on_log(news["log_size"])
        if "started_at" in news:
            watch.started_at, watch.pid = news["started_at"], news.get("pid")
            watch.answered.set()
        if "exit" in news:
            self._watches.pop(news["name"]).end(news["exit"])

    def watching(self, name: str, on_log: Callable[[int], None]) -> Watch | None:
        """For an attempt that the supervisor has from an earlier agent."""
        if watch := self._watches.get(name):
            watch.on_log = on_log
        return watch

    async def begin(self, name: str, on_log: Callable[[int], None], **order: Any) -> Watch:
        """Order a `spawn` or an `attach`, and wait for the answer."""
        await self.connect()
        watch = self._watches[name] = Watch(on_log)
        self._send({"name": name, **order})
        await watch.answered.wait()
        return watch

    def end(self, name: str, grace: float) -> None:
        self._send({"do": "end", "name": name, "grace": grace})

    def _send(self, order: dict[str, Any]) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(json.dumps(order).encode() + b"\n")

    async def close(self) -> None:
        if self._listening:
            self._listening.cancel()
        if writer := self._writer:
            self._writer = None
            writer.close()
            with suppress(ConnectionError):
                await writer.wait_closed()
