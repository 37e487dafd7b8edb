"""The launcher of actions without an image."""

import asyncio
import errno
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from rayfleet.protocol.terminals import Terminal
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.units import MIB
from rayfleet_actors.agent.errors import LaunchFailed, is_of_the_node
from rayfleet_actors.agent.launchers import environment
from rayfleet_actors.agent.launchers.command import command_of
from rayfleet_actors.agent.launchers.environments.node_environments import Environments
from rayfleet_actors.agent.launchers.joining import joining
from rayfleet_actors.agent.launchers.launcher import Command, Exit, Job, Limits, Running
from rayfleet_actors.agent.launchers.own_terminal import (
    OwnTerminal,
    first_size,
    on_a_terminal,
    require_terminals,
)
from rayfleet_actors.agent.launchers.ports import LOOPBACK
from rayfleet_actors.agent.launchers.reserved import keeps_work, reserved_by
from rayfleet_actors.agent.launchers.streams import CommandStream
from rayfleet_actors.agent.launchers.terminals import TerminalCommand
from rayfleet_actors.agent.launchers.visitors import Visitors
from rayfleet_actors.agent.supervisor import protocol
from rayfleet_actors.agent.supervisor.clocks import Stamp
from rayfleet_actors.agent.supervisor.family import signal_all
from rayfleet_actors.agent.supervisor.folders import idle_name, read_record
from rayfleet_actors.agent.supervisor.supervision import Supervision
from rayfleet_actors.agent.supervisor.watches import Watch
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.tracker import Container
from rayfleet_actors.agent.workspace import layout
from rayfleet_actors.protocol.messages import AgentConfig, Launch

_LEFTOVER_GRACE = 5.0  # the most that processes get after the command that started them has exited
_IDLE = [sys.executable, "-I", "-S", "-c", "import signal; signal.pause()"]
_IDLE_LOG_BYTES = 4096


def words(command: str | Sequence[str]) -> list[str]:
    """Turn a command into a program's arguments. A string is run by the shell."""
    return ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)


def _arguments_or_line(job: Job) -> str | list[str]:
    command = command_of(job)
    assert command  # only an image has one of its own
    return command


def submitters_folder(launch: Launch, config: AgentConfig) -> str | None:
    """Return the folder where the action was typed, if it is to run there."""
    at_home = config.local_cloud and launch.spec.image is None and launch.spec.code is None
    return launch.submitter.folder if at_home else None


def _real_path_below(path: str, top: str) -> str:
    return os.path.relpath(os.path.realpath(path), os.path.realpath(top))


def _or_root(folder: str) -> str:
    return folder if os.path.isdir(folder) else "/"


def _has_data(spec: ActionSpec) -> bool:
    return bool(spec.inputs) or keeps_work(spec)


def needs_work_folder(launch: Launch, config: AgentConfig) -> bool:
    return _has_data(launch.spec) or not submitters_folder(launch, config)


class ProcessLauncher:
    def __init__(
        self, config: AgentConfig, supervision: Supervision, limiter: Limits, environments: Environments
    ) -> None:
        self._config = config
        self._supervision = supervision
        self._limiter = limiter
        self._environments = environments.for_processes
        self._inherited = environment.inherited(os.environ)

    async def choose_working_folder(self, job: Job) -> None:
        """Data never goes into a folder that is not the node's own: it gets one that links to that."""
        spec = job.launch.spec
        work = f"{job.places[0]}/work"
        workdir = job.facts["workdir"] = self._workdir(job, work)
        if workdir == work or workdir.startswith(f"{work}/"):
            if workdir != work and not os.path.isdir(workdir):
                raise LaunchFailed(f"workdir {workdir}: {os.strerror(errno.ENOENT)}")
            job.facts["working_folder"] = "." if workdir == work else _real_path_below(workdir, work)
        elif _has_data(spec):
            inside = job.facts["working_folder"] = layout.PRIVATE if spec.code else "."
            folder = job.facts["workdir"] = os.path.normpath(f"{work}/{inside}")
            os.makedirs(folder, exist_ok=True)
            await on_own_thread(lambda _: layout.link_entries(workdir, folder, reserved_by(spec)))

    async def prepare(self, job: Job) -> None:
        launch = job.launch
        env = dict(self._inherited)
        if self._config.local_cloud and launch.submitter.path:
            env["PATH"] = launch.submitter.path
        workdir = job.facts["workdir"]
        outputs = f"{job.places[0]}/outputs"
        job.env = env | {"PWD": workdir} | environment.of_attempt(job, self._config, outputs, env)
        if launch.spec.requirements or launch.spec.python:
            job.env |= await self._environments.provide(job, _Process(job, self._supervision).run)
        await self._limiter.prepare(job, under={})

    def _workdir(self, job: Job, work: str) -> str:
        base = submitters_folder(job.launch, self._config) or work
        given = job.launch.spec.workdir
        if given is None:
            return base
        if given == "~" or given.startswith("~/"):
            given = self._inherited.get("HOME", "/") + given[1:]
        return os.path.normpath(os.path.join(base, given))

    async def start(self, job: Job, record: dict[str, Any]) -> Running:
        spec = job.launch.spec
        process = _Process(job, self._supervision)
        argv = words(_arguments_or_line(job))
        if "cgroup" in job.facts:
            argv = process.joining(argv)
        if spec.tty:
            await require_terminals(self._supervision)
            job.env = on_a_terminal(job.env)
        if spec.keep_on_failure:  # if it fails while no agent is there, the supervisor forgets them
            secrets = job.facts["secrets"]
            job.facts["variables"] = {name: value for name, value in job.env.items() if name not in secrets}
        process.watch = await self._supervision.begin(
            protocol.SPAWN_ON_TERMINAL if spec.tty else "spawn",
            job.name,
            job.on_log,
            argv=argv,
            env=job.env,
            workdir=job.facts["workdir"],
            tag=process.tag,
            leftover_grace=min(spec.stop_grace, _LEFTOVER_GRACE),
            kill_patience=protocol.KILL_PATIENCE,
            **(first_size(spec)._asdict() if spec.tty else {}),
            secrets=job.secret_values,
            log_bytes=self._config.settings.retention.log_size * MIB,
            record=record,
        )
        process.started_at = process.watch.started_at
        return process

    async def find(self, job: Job, started_at: float | None) -> Running:
        process = _Process(job, self._supervision)
        process.watch = self._supervision.watching(job.name, job.on_log)
        process.started_at = started_at
        if watch := process.watch or self._supervision.watch_of(idle_name(job.name)):
            job.env = watch.env or {}
        return process

    async def end_unrecorded(self, job: Job) -> None:
        """End the processes of an attempt of which only the name is known, and wait until they are gone."""
        if watch := self._supervision.watching(job.name, job.on_log):
            self._supervision.end(job.name, job.launch.spec.stop_grace)
            await watch.over.wait()
        await _Process(job, self._supervision).kill()


class _Process:
    """Implements `Running` for an attempt that is the supervisor's child."""

    container: Container | None = None

    def __init__(self, job: Job, supervision: Supervision, name: str | None = None) -> None:
        self._job = job
        self._name = name or job.name  # the supervisor's
        self.terminal = OwnTerminal(supervision, job.name) if job.launch.spec.tty else None
        self._supervision = supervision
        self.tag: int | None = supervision.tag_of(job.name)
        self._visitors = Visitors(job.launch.key.action, supervision.tag_of(job.name))
        self.watch: Watch | None = None
        self.started_at: float | None = None

    async def wait(self) -> Exit:
        facts = None
        if self.watch:
            await self.watch.over.wait()
            facts = self.watch.exit
        if not facts:  # it may have ended while no agent listened
            facts = read_record(self._supervision.folder.attempt(self._name)).get("exit")
        had_visitors = await self._visitors.close()
        if not facts or (had_visitors and not facts.get("stuck")):
            await self.kill()
        if not facts:
            return Exit(None, "lost", "the node restarted, or its supervisor was killed")
        if "failure" in facts:
            failure = facts["failure"]
            return self._failure(failure["step"], failure["number"], failure["text"])
        if facts["dropped"]:
            self._job.notice(f"{facts['dropped']} bytes of its log were lost, as the node's disk was full")
        if facts["survivors"]:
            self._job.notice(f"processes of another user could not be ended: {facts['survivors']}")
        self._note_stuck(facts.get("stuck", []))
        stamp = Stamp(*facts["stamp"]) if "stamp" in facts else None
        return Exit(facts["exit_code"], at=facts["at"], stamp=stamp)

    async def kill(self) -> None:
        """Kill its processes without the supervisor, and wait until they are gone or count as stuck."""
        deadline = time.monotonic() + protocol.KILL_PATIENCE
        while True:
            families = await asyncio.to_thread(self._supervision.families.scan)
            pids = families.get(self._supervision.tag_of(self._job.name), [])
            if signal_all(pids, signal.SIGKILL) == pids:  # none is left that may be signalled
                return
            if time.monotonic() >= deadline:
                self._note_stuck(pids)
                return
            await asyncio.sleep(0.02)

    def _note_stuck(self, pids: list[int]) -> None:
        if pids:
            self._job.notice(f"its process {pids[0]} survived KILL, so its node takes no more work")
            self._supervision.faults.note(f"process {pids[0]} of {self._job.launch.key.action}", pids)

    def _failure(self, step: str, number: int | None, text: str) -> Exit:
        program = words(_arguments_or_line(self._job))[0][:200]
        if step == "record":
            return Exit(None, "node_fault", f"the node cannot record the attempt: {text}")
        if is_of_the_node(number):
            return Exit(None, "node_fault", f"the node cannot start {program!r}: {text}")
        if step == "workdir":
            return Exit(None, "launch_failed", f"workdir {self._job.facts['workdir']}: {text}")
        if number == errno.ENOENT:
            hint = "give it as one string, for a shell" if " " in program else "check its name and PATH"
            return Exit(127, "launch_failed", f"command not found: {program!r}; {hint}")
        return Exit(126, "launch_failed", f"cannot run {program!r}: {text}")

    def end(self, grace: float) -> None:
        self._supervision.end(self._name, grace)

    async def exec(
        self, command: list[str], terminal: Terminal | None = None, env: Mapping[str, str] | None = None
    ) -> Command:
        variables = {**self._job.env, **(env or {})}
        workdir = self._job.facts["workdir"]
        if terminal is None:
            return await self.run(command, variables, workdir)
        variables["TERM"] = terminal.term
        argv = self.joining(command)
        start = partial(TerminalCommand.start, argv, variables, _or_root(workdir), terminal.size)
        return await self._visitors.admit(start)

    async def run(self, command: list[str], env: dict[str, str], workdir: str) -> Command:
        """Start a command that bears the attempt's tag, so that it is measured and ended with it."""
        start = partial(CommandStream.start, self.joining(command), env, _or_root(workdir))
        return await self._visitors.admit(start)

    def joining(self, command: list[str]) -> list[str]:
        return joining(command, self.tag, self._job.facts.get("cgroup", ""))

    async def reopen(self) -> Running:
        """Have the supervisor keep the attempt's variables, and end all that bears its tag afterwards."""
        job = self._job
        name = idle_name(job.name)
        has_secrets = bool(job.env)
        job.env = job.env or job.facts.get("variables", {})
        idle = _Process(job, self._supervision, name)
        idle.watch = self._supervision.watch_of(name) or await self._supervision.begin(
            "spawn",
            name,
            lambda log_size: None,
            argv=_IDLE,
            env=job.env,
            workdir="/",
            tag=self.tag,
            leftover_grace=0,
            kill_patience=protocol.KILL_PATIENCE,
            secrets=[],
            log_bytes=_IDLE_LOG_BYTES,
            record={},
        )
        if idle.watch.over.is_set():  # the supervisor starts nothing twice
            await self.kill()
            raise LaunchFailed("its node has restarted, or its supervisor was killed")
        if not has_secrets:
            job.notice("it is kept without its secrets, as it failed while its node's agent was away")
        return idle

    async def address(self, port: int) -> tuple[str, int]:
        return LOOPBACK, port
