"""The launcher of actions without an image."""

import errno
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rayfleet.specs.units import MIB
from rayfleet_actors.agent.launchers import environment
from rayfleet_actors.agent.launchers.launcher import Exit, Job, Running, Stream
from rayfleet_actors.agent.launchers.ports import LOOPBACK
from rayfleet_actors.agent.launchers.streams import CommandStream
from rayfleet_actors.agent.supervisor.family import TAG_LIMIT
from rayfleet_actors.agent.supervisor.folders import read_record
from rayfleet_actors.agent.supervisor.supervision import Supervision, Watch
from rayfleet_actors.agent.tracker import Container, Tracker, installed_torch
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.protocol.messages import AgentConfig, Launch

_LEFTOVER_GRACE = 5.0  # the most that processes get after the command that started them has exited
_JOIN_FAMILY = f"""
import os, resource, signal, sys
resource.setrlimit({TAG_LIMIT}, (int(sys.argv[1]), resource.getrlimit({TAG_LIMIT})[1]))
for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):
    signal.signal(number, signal.SIG_DFL)
try:
    os.execvp(sys.argv[2], sys.argv[2:])
except OSError as error:
    print(f"{{sys.argv[2]}}: {{error.strerror}}", file=sys.stderr)
    sys.exit(127 if error.errno == {errno.ENOENT} else 126)
"""


def words(command: str | Sequence[str]) -> list[str]:
    return ["/bin/sh", "-c", command] if isinstance(command, str) else list(command)


def submitters_folder(launch: Launch, config: AgentConfig) -> str | None:
    at_home = config.local_cloud and launch.spec.image is None and launch.spec.code is None
    return launch.submitter.folder if at_home else None


class ProcessLauncher:
    def __init__(self, config: AgentConfig, supervision: Supervision, tracker: Tracker, cache: Cache) -> None:
        self._config, self._supervision, self._tracker, self._cache = config, supervision, tracker, cache
        self._inherited = environment.inherited(os.environ)

    async def prepare(self, job: Job) -> None:
        launch, env = job.launch, dict(self._inherited)
        if self._config.local_cloud and launch.submitter.path:
            env["PATH"] = launch.submitter.path
        workdir = submitters_folder(launch, self._config) or job.workspace.work
        if (given := launch.spec.workdir) is not None:
            if given == "~" or given.startswith("~/"):
                given = env.get("HOME", "/") + given[1:]
            workdir = os.path.normpath(os.path.join(workdir, given))
        job.facts["workdir"] = workdir
        job.env = env | {"PWD": workdir} | environment.of_attempt(job, self._config, job.workspace.outputs)
        if launch.spec.requirements:
            from rayfleet_actors.agent.launchers.requirements import (
                install_for_process,  # loads an HTTP client
            )

            job.env |= await install_for_process(job, self._cache, self._beside(job).run)
        if launch.slices and not launch.whole_cards:
            assert launch.spec.command
            torch = installed_torch(launch.spec.command, job.env, Path(workdir))
            job.env |= self._tracker.caps(launch, job.env, torch)

    def _beside(self, job: Job) -> "_Process":
        return _Process(job, self._supervision, self._supervision.tag_of(job.name))

    async def start(self, job: Job, record: dict[str, Any]) -> Running:
        spec, process = job.launch.spec, self._beside(job)
        assert spec.command
        process.watch = await self._supervision.begin(
            "spawn",
            job.name,
            job.on_log,
            argv=words(spec.command),
            env=job.env,
            workdir=job.facts["workdir"],
            tag=process.tag,
            leftover_grace=min(spec.stop_grace, _LEFTOVER_GRACE),
            secrets=job.secret_values,
            log_bytes=self._config.settings.retention.log_size * MIB,
            record=record,
        )
        process.started_at, process.pid = process.watch.started_at, process.watch.pid
        return process

    async def find(self, job: Job, record: dict[str, Any]) -> Running:
        process = self._beside(job)
        process.watch = self._supervision.watching(job.name, job.on_log)
        process.started_at = record.get("started_at")
        if process.watch:
            process.pid, job.env = process.watch.pid, process.watch.env or {}
        return process


class _Process:
    container: Container | None = None

    def __init__(self, job: Job, supervision: Supervision, tag: int) -> None:
        self._job, self._supervision, self.tag = job, supervision, tag
        self.watch: Watch | None = None
        self.started_at: float | None = None
        self.pid: int | None = None

    async def wait(self) -> Exit:
        if self.watch:
            await self.watch.over.wait()
        facts = self.watch and self.watch.exit
        facts = facts or read_record(self._supervision.folder.attempt(self._job.name)).get("exit")
        if not facts:
            await self._supervision.kill_family(self._job.name)
            return Exit(None, "lost", "the node restarted, or its supervisor was killed")
        if "failure" in facts:
            return self._failure(**facts["failure"])
        if facts["dropped"]:
            self._job.notice(f"{facts['dropped']} bytes of its log were lost, as the node's disk was full")
        if facts["survivors"]:
            self._job.notice(f"processes of another user could not be ended: {facts['survivors']}")
        return Exit(facts["exit_code"], at=facts["at"])

    def _failure(self, step: str, number: int | None, text: str) -> Exit:
        assert self._job.launch.spec.command
        program = words(self._job.launch.spec.command)[0][:200]
        if step == "workdir":
            return Exit(None, "launch_failed", f"workdir {self._job.facts['workdir']}: {text}")
        if step == "record":
            return Exit(None, "launch_failed", f"the node cannot record the attempt: {text}")
        if number == errno.ENOENT:
            hint = "give it as one string, for a shell" if " " in program else "check its name and PATH"
            return Exit(127, "launch_failed", f"command not found: {program!r}; {hint}")
        return Exit(126, "launch_failed", f"cannot run {program!r}: {text}")

    def end(self, grace: float) -> None:
        self._supervision.end(self._job.name, grace)

    async def exec(self, command: list[str]) -> Stream:
        return await self.run(command, self._job.env, self._job.facts["workdir"])

    async def run(self, command: list[str], env: dict[str, str], workdir: str) -> Stream:
        """The command joins the attempt's family, so it ends with the attempt."""
        argv = [sys.executable, "-I", "-S", "-c", _JOIN_FAMILY, str(self.tag), *command]
        return await CommandStream.start(argv, env, workdir if os.path.isdir(workdir) else "/")

    async def address(self, port: int) -> tuple[str, int]:
        return LOOPBACK, port
