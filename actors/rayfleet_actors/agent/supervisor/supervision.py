"""The agent's side of the line to the supervisor, which may be of an older or a newer release."""

import asyncio
import json
import logging
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import tenacity

from rayfleet.errors import Unavailable
from rayfleet_actors.agent.errors import NodeFault
from rayfleet_actors.agent.supervisor import protocol
from rayfleet_actors.agent.supervisor.family import Families, tag_of
from rayfleet_actors.agent.supervisor.faults import Faults
from rayfleet_actors.agent.supervisor.folders import NodeFolder, short_path
from rayfleet_actors.agent.supervisor.protocol import PING, Greeting, Message
from rayfleet_actors.agent.supervisor.pulse import Pulse
from rayfleet_actors.agent.supervisor.watches import Watch

_log = logging.getLogger(__name__)
_START = (
    "import sys; sys.path.append(sys.argv[1]); "
    "from rayfleet_actors.agent.supervisor.daemon import main; main(sys.argv[2])"
)
_TRIES = 20
_START_SECONDS = 60.0
_OVERDUE = 1.25  # times the patience, so that a supervisor that has a deadline of its own comes first
_LONGEST_LINE = 2**26  # the greeting carries every live attempt's environment
_NOT_THERE = (ConnectionError, FileNotFoundError)


class OrderRefused(Unavailable):
    """The supervisor was sent an order, and did not carry it out."""


class SupervisorUnusable(Unavailable, NodeFault):
    """The node has no supervisor that could take an order."""


class SupervisorOutdated(SupervisorUnusable):
    """The supervisor has not declared an order, so that order was not sent."""


class Supervision:
    """Gives the supervisor orders, hears its news, and replaces one that is silent, or outdated and empty."""

    def __init__(self, folder: NodeFolder) -> None:
        self.folder = folder
        self._mark = folder.mark
        self.families = Families(self._mark)
        self.faults = Faults(folder)
        self._watches: dict[str, Watch] = {}
        self._pulse = Pulse(folder)
        self._start_failure: str | None = None
        self._greeting: Greeting | None = None
        self._writer: asyncio.StreamWriter | None = None
        self._listening: asyncio.Task[None] | None = None
        self._connecting = asyncio.Lock()
        self._dismissed: int | None = None  # the pid of the outdated supervisor that was left to exit

    @property
    def problem(self) -> str | None:
        """Why the node can take no new action for now."""
        if self._pulse.is_late:
            return "its supervisor does not answer; it is replaced if it stays silent"
        if not (self._writer and self._greeting and self._greeting.missing):
            return self._start_failure
        return (
            f"its supervisor is of another rayfleet release, and cannot {', '.join(self._greeting.missing)}; "
            "it is replaced once the actions that it runs have ended"
        )

    @property
    def live(self) -> list[str]:
        """The names of the attempts that the supervisor has."""
        return list(self._watches)

    def tag_of(self, name: str) -> int:
        return tag_of(self._mark, name)

    async def connect(self) -> None:
        """Find the supervisor, or start one."""
        if self._writer:
            return
        async with self._connecting:
            try:
                await self._keep_connecting()
            except (OSError, subprocess.TimeoutExpired) as error:
                log = f"{self.folder.root}/supervisor.log"
                self._start_failure = f"the node's supervisor does not start ({error}); see {log}"
                raise SupervisorUnusable(self._start_failure) from None
            self._start_failure = None

    async def recover(self) -> None:
        """Try again to start a supervisor that did not start, as a closed node gets no launch that would."""
        if self._start_failure:
            with suppress(Unavailable):
                await self.connect()

    async def _keep_connecting(self) -> None:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_NOT_THERE),
            wait=tenacity.wait_incrementing(start=0, increment=0.05),
            stop=tenacity.stop_after_attempt(_TRIES),
            reraise=True,
        )
        async for trial in retrying:
            with trial:
                if trial.retry_state.attempt_number > 1:
                    await asyncio.to_thread(self._start)
                if not self._writer:
                    await self._greet()

    def watching(self, name: str, on_log: Callable[[int], None]) -> Watch | None:
        """Take over an attempt that the supervisor has from an earlier agent, if it has."""
        if watch := self._watches.get(name):
            watch.on_log = on_log
        return watch

    def watch_of(self, name: str) -> Watch | None:
        return self._watches.get(name)

    async def ask(self, do: str, name: str, **order: Any) -> Message | None:
        """Give an order about an attempt's terminal. The answer is None if it has none, or none any more."""
        watch = self._watches.get(name)
        if watch is None or not self.can(do):
            return None
        question, answer = watch.new_question()
        self._send({"do": do, "name": name, "question": question, **order})
        return await answer

    async def begin(self, do: str, name: str, on_log: Callable[[int], None], **order: Any) -> Watch:
        """Order a `spawn` or an `attach`, and wait for the answer."""
        await self.connect()
        # Nothing is awaited from here until the watch is listed, so the supervisor is not dismissed between.
        if not self.can(do):
            raise SupervisorOutdated(f"the node's supervisor is of another release, and cannot {do}")
        watch = self._watches[name] = Watch(on_log)
        self._send({"do": do, "name": name, **order})
        self._pulse.expect()
        await watch.answered.wait()
        if watch.refusal:
            raise OrderRefused(f"the node's supervisor refused to {do} it ({watch.refusal})")
        return watch

    def end(self, name: str, grace: float) -> None:
        """Have a process's family sent TERM, and KILL after the grace; or stop following a container."""
        if self.can("end"):
            self._send({"do": "end", "name": name, "grace": grace})
        if watch := self._watches.get(name):
            overdue = grace + protocol.KILL_PATIENCE * _OVERDUE
            asyncio.get_running_loop().call_later(overdue, self._abandon, name, watch)

    def _abandon(self, name: str, watch: Watch) -> None:
        """Stop waiting for an end that an older supervisor would wait for without limit."""
        if self._watches.get(name) is watch:
            self._watches.pop(name).end(None)

    async def close(self) -> None:
        while self._listening and not self._listening.done():  # one that replaces starts the next
            listening = self._listening
            listening.cancel()
            await asyncio.wait([listening])
        if writer := self._writer:
            self._writer = None
            writer.transport.abort()  # a silent supervisor would never take what is left to send
            with suppress(ConnectionError):
                await writer.wait_closed()

    def can(self, order: str) -> bool:
        return self._greeting is not None and order in self._greeting.abilities

    def _send(self, order: Message) -> None:
        if self._writer and not self._writer.is_closing():
            self._writer.write(json.dumps(order).encode() + b"\n")

    def _start(self) -> None:
        """Run the supervisor's `main`, which does nothing while another one lives. Blocks."""
        packages = str(Path(__file__).parents[3])
        env = {"RAYFLEET_STATE_DIR": self.folder.state}
        if "LD_LIBRARY_PATH" in os.environ:
            env["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"]
        with open(f"{self.folder.root}/supervisor.log", "ab") as log:
            subprocess.run(
                [sys.executable, "-I", "-S", "-X", "utf8", "-c", _START, packages, self.folder.state],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=env,
                start_new_session=True,
                timeout=_START_SECONDS,
            )

    async def _greet(self) -> None:
        with socket.socket(socket.AF_UNIX) as line, short_path(self.folder.supervisor_socket) as address:
            line.setblocking(False)
            line.connect(address)
            reader, writer = await asyncio.open_unix_connection(sock=line.dup(), limit=_LONGEST_LINE)
        self._pulse = Pulse(self.folder)
        beating = asyncio.create_task(self._hang_up_once_stuck(writer))
        try:
            first_line = await reader.readline()
            if beating.done():
                raise TimeoutError("the one before it does not die")
            if not first_line.endswith(b"\n"):
                raise ConnectionResetError("it was just leaving")
            greeting = Greeting.from_message(json.loads(first_line))
            if not greeting.live and self._dismiss(greeting):
                raise ConnectionResetError("it is to be replaced")
        except BaseException:
            beating.cancel()
            writer.close()
            raise
        finally:
            self._pulse.heard()
        self._greeting = greeting
        self.families.supervisor = greeting.pid
        self._watches = {name: Watch(_ignore, facts.get("env")) for name, facts in greeting.live.items()}
        self._writer = writer
        self._listening = asyncio.create_task(self._listen(greeting, reader, writer, beating))

    async def _hang_up_once_stuck(self, writer: asyncio.StreamWriter) -> None:
        self.faults.note("its supervisor", await self._pulse.until_stuck(self._ping))
        writer.transport.abort()

    def _ping(self) -> bool:
        if self.can(PING):
            self._send({"do": PING, "name": ""})
        return self.can(PING)

    def _dismiss(self, greeting: Greeting) -> bool:
        """Decide to hang up on an empty supervisor if it is outdated. With no agent, each release's exits.

        Only one is ever dismissed: if its successor is outdated too, then so are the files on disk.
        """
        if not greeting.outdated or self._dismissed not in (None, greeting.pid):
            return False
        self._dismissed = greeting.pid
        return True

    async def _listen(
        self,
        greeting: Greeting,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        beating: asyncio.Task[None],
    ) -> None:
        dismissed = False
        try:
            while not dismissed and (line := await reader.readline()).endswith(b"\n"):
                self._pulse.heard()
                self._hear(json.loads(line))
                dismissed = not self._watches and self._dismiss(greeting)
        except ConnectionError:
            pass
        finally:
            beating.cancel()
            self._pulse.heard()
        writer.close()
        self._writer = None
        for watch in self._watches.values():
            watch.end(None)
        self._watches = {}
        if dismissed:
            _log.info("Replacing the supervisor, which speaks protocol %s", greeting.protocol)
            with suppress(Unavailable):  # the next launch tries again, and reports it
                await self.connect()

    def _hear(self, news: Message) -> None:
        name = news.get("name", "")
        if "refused" in news and "answers" not in news:  # a question may have crossed its attempt's end
            _log.error("The supervisor refused to %s %s: %s", news.get("do"), name, news["refused"])
        watch = self._watches.get(name)
        if watch is None:
            return
        if "log_size" in news:
            watch.take_output(news["log_size"])
        if "answers" in news:
            watch.take_answer(news["answers"], None if "refused" in news else news)
        if "started_at" in news:
            watch.started_at = news["started_at"]
            watch.answered.set()
        if "exit" in news:
            self._watches.pop(name).end(news["exit"])
        elif "refused" in news and news.get("do") != "end" and not watch.answered.is_set():
            watch.refusal = news["refused"]
            self._watches.pop(name).end(None)


def _ignore(size: int) -> None:
    """Stand in for `on_log` until the attempt is taken over."""
