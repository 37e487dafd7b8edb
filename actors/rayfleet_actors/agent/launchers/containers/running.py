"""An attempt's container, from its start to its end."""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any
from urllib.parse import urlencode

import tenacity

from rayfleet.errors import Unavailable
from rayfleet.protocol.terminals import Terminal
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.units import format_mib
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.containers import prelude
from rayfleet_actors.agent.launchers.containers.addresses import address_of
from rayfleet_actors.agent.launchers.containers.commands import (
    NO_DETACHING,
    ContainerCommand,
    ContainerTerminal,
    runs_in,
    sizing,
)
from rayfleet_actors.agent.launchers.containers.copying import rescue_new_files
from rayfleet_actors.agent.launchers.containers.creation import variables
from rayfleet_actors.agent.launchers.containers.engine import (
    Engine,
    EngineError,
    upgrade_request,
)
from rayfleet_actors.agent.launchers.containers.opening import open_workspace
from rayfleet_actors.agent.launchers.containers.own_terminal import ContainersOwnTerminal
from rayfleet_actors.agent.launchers.containers.ownership import make_readable, take_files_back
from rayfleet_actors.agent.launchers.containers.stopping import tell_in_turn
from rayfleet_actors.agent.launchers.launcher import Command, Exit, Job
from rayfleet_actors.agent.launchers.own_terminal import first_size, require_terminals
from rayfleet_actors.agent.launchers.streams import run_beside
from rayfleet_actors.agent.supervisor import protocol
from rayfleet_actors.agent.supervisor.clocks import boot_id
from rayfleet_actors.agent.supervisor.processes import is_exiting
from rayfleet_actors.agent.supervisor.supervision import Supervision
from rayfleet_actors.agent.tracker import Container
from rayfleet_actors.waiting import cancel_all, first_of, happened

NEVER = "0001-01-01T00:00:00Z"  # the StartedAt of a new container
_LOOK_SECONDS = 5.0
_REATTACH_SECONDS = 0.2
_SILENT_SECONDS = 60.0


def while_docker_restarts(still_runs: Callable[[], bool] = lambda: False) -> tenacity.AsyncRetrying:
    """Retry a call for a minute, and after that for as long as its container is seen to run."""
    return tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(EngineError),
        wait=tenacity.wait_fixed(1),
        stop=lambda state: (state.seconds_since_start or 0) >= _SILENT_SECONDS and not still_runs(),
        reraise=True,
    )


def _what_is_missing(spec: ActionSpec) -> str | None:
    """Explain the exit code of a program that was not found."""
    if spec.script:
        return "exit code 127; a script needs bash in the image, and each command that it names"
    words = spec.entrypoint or spec.command
    if isinstance(words, list):
        return f"exit code 127; is {words[0][:200]!r} in the image?"
    return None


def _seconds(time: str) -> float:
    return datetime.fromisoformat(time).timestamp()


class RunningContainer:
    """Implements `Running` for a container."""

    tag: int | None = None  # its processes are known by their cgroup

    def __init__(self, job: Job, engine: Engine, supervision: Supervision, log_bytes: int) -> None:
        self._job = job
        self._engine = engine
        self._supervision = supervision
        self._log_bytes = log_bytes
        self._id: str = job.facts["container"]
        self._watch = supervision.watching(job.name, job.on_log)
        self._facts: dict[str, Any] | None = None
        self._ender: asyncio.Task[None] | None = None
        self._is_stuck = asyncio.Event()
        self._has_shell = False  # as far as is known
        self._init: int | None = None  # its first process, if the agent can see that
        self.container: Container | None = Container(self._id)
        self.started_at: float | None = None
        self.terminal: ContainersOwnTerminal | None = None
        if job.launch.spec.tty:
            self.terminal = ContainersOwnTerminal(supervision, job.name, engine, self._id)

    async def start_once(self) -> None:
        """Start the container, unless an earlier agent has."""
        facts = await self._inspect()
        self._job.env = variables(facts["Config"]) if facts else {}
        if facts and facts["State"]["StartedAt"] == self._job.facts["started_before"]:
            prelude.make_busy(self._job)
            await self._start()
            if self.terminal:
                await self.terminal.resize(first_size(self._job.launch.spec))
            facts = await self._inspect()
        self._note(facts)

    async def reopen(self) -> "RunningContainer":
        """Start the same container again, which its prelude then keeps idle."""
        job = self._job
        idle = RunningContainer(job, self._engine, self._supervision, self._log_bytes)
        facts = await idle._inspect()
        if facts is None or job.facts["boot"] != boot_id():
            raise LaunchFailed("its container was removed, or its node has restarted")
        if "prelude" not in job.facts:
            raise LaunchFailed("its container can only be started with its own command")
        if not facts["State"]["Running"]:
            await open_workspace(job, facts["Config"])  # its files have been given to the node's user
            prelude.make_idle(job)
            await idle._start()
            facts = await idle._inspect()
        idle._note(facts)
        return idle

    async def _start(self) -> None:
        if self.terminal:
            await require_terminals(self._supervision)
        await self._attach()
        try:
            await self._engine.call("start", self._id)
        except EngineError:
            self._supervision.end(self._job.name, 0)
            with suppress(EngineError):  # it may have started, if only the answer was lost
                await self._engine.remove(self._id)
            raise

    def _note(self, facts: dict[str, Any] | None) -> None:
        if facts:
            self.container = Container(self._id, facts["State"]["Pid"] or None)
            self._init = self.container.pid if runs_in(self.container.pid, self._id) else None
            self.started_at = _seconds(facts["State"]["StartedAt"])

    async def _inspect(self) -> dict[str, Any] | None:
        """Ask Docker about the container. Returns None once it is gone."""
        retrying = while_docker_restarts(lambda: runs_in(self.container and self.container.pid, self._id))
        try:
            self._facts = await retrying(self._engine.unless_gone, "inspect_container", self._id)
        except EngineError:
            return None
        return self._facts

    async def _attach(self) -> None:
        query = {"stream": "1", "stdout": "1", "stderr": "1"}
        if self.terminal:
            query |= {"stdin": "1", "detachKeys": NO_DETACHING}
        self._watch = await self._supervision.begin(
            protocol.ATTACH_TO_TERMINAL if self.terminal else "attach",
            self._job.name,
            self._job.on_log,
            socket=self._engine.socket,
            request=upgrade_request(f"/containers/{self._id}/attach?{urlencode(query)}"),
            secrets=self._job.secret_values,
            log_bytes=self._log_bytes,
        )

    async def wait(self) -> Exit:
        try:
            facts = await first_of(self._until_stopped(), self._until_stuck())
        finally:
            if self.terminal:
                self.terminal.close()
            if self._ender:
                await cancel_all([self._ender])
        prelude.make_busy(self._job)
        if self._is_stuck.is_set():
            return self._give_up()
        if image := facts["Image"] if facts else self._job.facts.get("image"):
            await take_files_back(self._engine, self._job, image, self._supervision.folder.mark)
        if not facts:
            return Exit(None, "lost", "its container was removed, or Docker stopped")
        await rescue_new_files(self._engine, self._job, facts)
        return self._exit(facts["State"])

    async def _until_stuck(self) -> None:
        while not await happened(self._is_stuck, _LOOK_SECONDS):
            # The first process cannot finish its exit before all others have, and Docker says "running".
            if self._init and is_exiting(self._init):
                self.end(0)

    def _give_up(self) -> Exit:
        self._supervision.end(self._job.name, 0)
        self._job.notice("its container survived KILL, so its node takes no more work")
        what = f"the container of {self._job.launch.key.action}"
        self._supervision.faults.note(what, [self._init] if self._init else None)
        return Exit(None, "lost", "its container does not end")

    async def _until_stopped(self) -> dict[str, Any] | None:
        patience = _LOOK_SECONDS
        while True:
            if self._watch:
                await happened(self._watch.over, patience)
            facts = await self._inspect()
            if not (facts and facts["State"]["Running"]):
                break
            patience = _LOOK_SECONDS
            if not self._watch or self._watch.over.is_set():
                self._job.notice("a part of its log may be missing, as Docker or the supervisor restarted")
                with suppress(Unavailable):
                    await self._attach()
                patience = _REATTACH_SECONDS
                await asyncio.sleep(patience)
        if self._watch and not await happened(self._watch.over, patience):
            self._supervision.end(self._job.name, 0)  # it attached just too late, and would wait for ever
            await self._watch.over.wait()
        return facts

    def _exit(self, state: dict[str, Any]) -> Exit:
        code = state["ExitCode"]
        memory = self._job.launch.spec.memory
        if code and self._job.facts["boot"] != boot_id():
            return Exit(None, "lost", "the node restarted")
        at = _seconds(state["FinishedAt"])
        if state["OOMKilled"] and code:
            limit = f"its memory of {format_mib(memory)}; raise memory" if memory else "the node's memory"
            return Exit(code, "out_of_memory", f"it ran out of {limit}", at)
        if state["OOMKilled"]:
            self._job.notice("one of its processes was killed for lack of memory")
        return Exit(code, reason=_what_is_missing(self._job.launch.spec) if code == 127 else None, at=at)

    def end(self, grace: float) -> None:
        self._ender = self._ender or asyncio.create_task(self._end(grace))

    async def _end(self, grace: float) -> None:
        if grace > 0:
            await first_of(self._tell(), asyncio.sleep(grace))
        await first_of(self._keep_killing(), asyncio.sleep(protocol.KILL_PATIENCE))
        self._is_stuck.set()

    async def _tell(self) -> None:
        await tell_in_turn(self)
        await self._signal("SIGTERM")
        await asyncio.Future()  # the rest of the grace

    async def _keep_killing(self) -> None:
        while True:
            await self._signal("SIGKILL")
            await asyncio.sleep(1)

    async def _signal(self, name: str) -> None:
        with suppress(EngineError):  # it has just ended, or Docker is restarting
            await self._engine.call("kill", self._id, name)

    async def exec(
        self, command: list[str], terminal: Terminal | None = None, env: Mapping[str, str] | None = None
    ) -> Command:
        variables = dict(env or {})
        if terminal is None:
            return await ContainerCommand.start(self._engine, self._id, command, environment=variables)
        self._has_shell = self._has_shell or await run_beside(self, ["sh", "-c", ":"]) is not None
        if self._has_shell:
            command = ["sh", "-c", f'{sizing(terminal.size)}; exec "$@"', "sh", *command]
        return await ContainerTerminal.open(self._engine, self._id, command, terminal, variables)

    async def make_readable(self, paths: Sequence[str]) -> None:
        """Open these of its files, named as on the node, to the node's user."""
        await make_readable(self._engine, self._job, self._supervision.folder.mark, paths)

    async def address(self, port: int) -> tuple[str, int]:
        return address_of(self._job, self._facts, port)
