"""The node's one detached process, which keeps actions alive and heard while the agent is not.

It spawns processes, follows containers' output, and writes logs and exit codes to disk. It takes orders from
the agent that connected last, and leaves once it has neither an agent nor an attempt.
"""

import ctypes
import errno
import fcntl
import json
import os
import resource
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rayfleet_actors.agent.supervisor.clocks import boot_id, stamp
from rayfleet_actors.agent.supervisor.family import Families
from rayfleet_actors.agent.supervisor.folders import NodeFolder, add_to_record, begin_record, listen_at
from rayfleet_actors.agent.supervisor.jobs import ContainerJob, Job, ProcessJob, TerminalJob, Tty
from rayfleet_actors.agent.supervisor.keyboards import Keyboard
from rayfleet_actors.agent.supervisor.line import READ_BYTES, AgentLine, Poller
from rayfleet_actors.agent.supervisor.processes import set_oom_score
from rayfleet_actors.agent.supervisor.protocol import (
    ATTACH_TO_TERMINAL,
    PING,
    SPAWN_ON_TERMINAL,
    Greeting,
    Message,
)
from rayfleet_actors.agent.supervisor.screens import Screen
from rayfleet_actors.agent.supervisor.terminals import Terminals

_PR_SET_CHILD_SUBREAPER = 36
_SWEEP_SECONDS = 0.05
_FIRST_AGENT_SECONDS = 30
_DESCRIPTORS_A_JOB = 2  # its output and its log
_SPARE_DESCRIPTORS = 32  # without any, it could neither see processes nor greet an agent
_LAST_READS = 64  # more than a pipe's content, yet so few that a survivor cannot keep the supervisor reading


class _Supervisor:
    def __init__(self, folder: NodeFolder, listener: socket.socket) -> None:
        self._folder = folder
        self._listener = listener
        self._families = Families(folder.mark, os.getpid())
        self._jobs: dict[str, Job] = {}
        self._leaders: dict[int, ProcessJob] = {}  # by the pid of the command itself
        self._ending: set[ProcessJob] = set()
        self._grown: set[Job] = set()  # the agent has yet to hear the size of their logs
        self._sweep_at = 0.0
        self._poller = Poller()
        self._agent = AgentLine(self._poller, self._obey)
        self._terminals = Terminals(self._jobs, self._poller, self._agent)
        self._handlers: dict[str, Callable[[Message], None]] = {
            "spawn": self._on_spawn,
            "attach": self._on_attach,
            "end": self._on_end,
            PING: self._on_ping,
            SPAWN_ON_TERMINAL: self._on_spawn,
            ATTACH_TO_TERMINAL: self._on_attach,
            **self._terminals.handlers,
        }
        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._poller.watch(self._wakeups, self._reap)
        self._poller.watch(listener.fileno(), self._greet)

    def run(self) -> None:
        self._step(_FIRST_AGENT_SECONDS)
        while self._agent.connected or self._jobs:
            self._step(_SWEEP_SECONDS if self._ending else None)

    def _step(self, timeout: float | None) -> None:
        self._poller.poll(timeout)
        if self._ending and time.monotonic() >= self._sweep_at:
            self._sweep()
        self._flush()

    def _greet(self) -> None:
        self._agent.accept(self._listener)
        live = {job.name: {"pid": job.pid, "env": job.env} for job in self._jobs.values()}
        self._agent.send(Greeting(os.getpid(), live, abilities=tuple(self._handlers)).to_message())

    def _flush(self) -> None:
        if self._agent.backed_up:
            self._agent.flush()
        if self._agent.backed_up:
            return  # so that a slow agent is told of each log once, however much it grows
        while self._grown:
            job = self._grown.pop()
            self._agent.send({"name": job.name, "log_size": job.log.size})
        self._agent.flush()

    def _obey(self, line: bytes) -> None:
        """Carry out one order, or refuse it. No order may end the supervisor, and its actions with it."""
        name = kind = None
        answering = {}
        try:
            order = json.loads(line)
            name = _text(order, "name")
            kind = _text(order, "do")
            if kind and "question" in order:
                answering["answers"] = order["question"]
            if kind not in self._handlers:
                raise ValueError("there is no such order")
            if name is None:
                raise ValueError("it names no attempt")
            self._handlers[kind](order)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            self._agent.send({"name": name, "do": kind, "refused": cause[:500], **answering})
        self._flush()

    def _on_spawn(self, order: Message) -> None:
        if order["name"] in self._jobs:
            raise ValueError("that attempt is running already")
        kind = TerminalJob if order["do"] == SPAWN_ON_TERMINAL else ProcessJob
        job = kind(self._folder, order)
        started_at = time.time()
        step = "record"
        try:
            begin_record(job.folder, order["record"] | {"started_at": started_at})
            step = "descriptors"
            self._check_descriptors()
            step = "workdir"
            os.chdir(order["workdir"])
            step = "command"
            job.spawn(order["argv"])
        except (OSError, ValueError) as error:
            number = getattr(error, "errno", None)
            text = getattr(error, "strerror", str(error))
            self._finish(job, failure={"step": step, "number": number, "text": text})
            return
        finally:
            os.chdir("/")
        self._leaders[job.pid] = job
        self._follow(job)
        self._agent.send({"name": job.name, "started_at": started_at, "pid": job.pid})

    def _check_descriptors(self) -> None:
        needed = (len(self._jobs) + 1) * _DESCRIPTORS_A_JOB + _SPARE_DESCRIPTORS
        needed += sum(job.tty is not None for job in self._jobs.values())
        if needed > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))

    def _on_ping(self, order: Message) -> None:
        self._agent.send({"name": order["name"]})

    def _on_attach(self, order: Message) -> None:
        request = order["request"].encode()
        earlier = self._jobs.get(order["name"])
        if isinstance(earlier, ProcessJob):
            raise ValueError("that attempt is a process")
        if earlier:
            self._close(earlier)
        job = ContainerJob(self._folder, order)
        if order["do"] == ATTACH_TO_TERMINAL:
            job.tty = (earlier and earlier.tty) or Tty(Screen(job.log.size), Keyboard())
        try:
            with socket.socket(socket.AF_UNIX) as engine:
                engine.setblocking(False)
                engine.connect(order["socket"])
                engine.sendall(request)
                job.output = engine.detach()
        except OSError:
            self._finish(job)
        else:
            self._follow(job)

    def _on_end(self, order: Message) -> None:
        job = self._jobs.get(order["name"])
        if isinstance(job, ProcessJob):
            job.end_within(float(order["grace"]))
            self._ending.add(job)
            self._sweep_at = 0
        elif job:
            self._finish(job)  # only the following ends here; the agent ends the container

    def _follow(self, job: Job) -> None:
        assert job.output is not None
        self._jobs[job.name] = job
        os.set_blocking(job.output, False)
        self._poller.watch(job.output, lambda: self._on_output(job))

    def _on_output(self, job: Job) -> None:
        self._terminals.pass_keys_on(job)  # which may be what it was woken for
        if self._copy_output(job):
            return
        self._stop_reading(job)
        if isinstance(job, ContainerJob):
            self._finish(job)

    def _copy_output(self, job: Job) -> bool:
        """Move one piece of output to the log. Returns whether more may come."""
        data = b""
        if job.output is not None:
            with suppress(ConnectionError):
                data = os.read(job.output, READ_BYTES)
        if not data:
            return False
        output = self._decode(job, data) if isinstance(job, ContainerJob) else data
        if output:
            job.take_output(output)
            self._grown.add(job)
        return output is not None

    def _decode(self, job: ContainerJob, data: bytes) -> bytes | None:
        was_attached = job.attached
        output = job.decode(data)
        if job.attached and not was_attached:
            self._agent.send({"name": job.name, "started_at": time.time()})
        return output

    def _stop_reading(self, job: Job) -> None:
        if job.output is not None:
            self._poller.unwatch(job.output)
            job.close_output()

    def _reap(self) -> None:
        os.read(self._wakeups, READ_BYTES)
        self._sweep_at = 0
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    return
                if job := self._leaders.pop(pid, None):
                    self._on_exit(job, os.waitstatus_to_exitcode(status))

    def _on_exit(self, job: ProcessJob, code: int) -> None:
        job.exit_code = code if code >= 0 else 128 - code  # 128 + N after signal N, as a shell says it
        if job not in self._ending:
            job.end_within(job.leftover_grace)
            self._ending.add(job)

    def _sweep(self) -> None:
        """Signal the processes of the jobs that are ending, and finish each job that has none left."""
        now = time.monotonic()
        families = self._families.scan(since=min(job.began for job in self._ending))
        self._sweep_at = now + _SWEEP_SECONDS
        for job in list(self._ending):
            if facts := job.signal_family(families.get(job.tag, []), now):
                self._ending.remove(job)
                if job.exit_code is None:
                    del self._leaders[job.pid]  # it is stuck, and must not end the job again
                self._finish(job, **facts)

    def _close(self, job: Job) -> None:
        with suppress(BlockingIOError):
            for _ in range(_LAST_READS):
                if not self._copy_output(job):
                    break
        self._stop_reading(job)
        job.log.close()
        self._jobs.pop(job.name, None)
        self._grown.discard(job)

    def _finish(self, job: Job, **facts: Any) -> None:
        self._close(job)
        facts |= {"at": time.time(), "stamp": stamp(time.monotonic()), "dropped": job.log.dropped}
        if isinstance(job, ProcessJob):
            add_to_record(job.folder, exit=facts)
        self._agent.send({"name": job.name, "log_size": job.log.size, "exit": facts})


def _text(order: object, key: str) -> str | None:
    value = order.get(key) if isinstance(order, dict) else None
    return value if isinstance(value, str) else None


def main(state: str) -> None:
    """Start a detached supervisor. Returns once it listens, or at once if another has the lock."""
    folder = NodeFolder(state)
    lock = os.open(folder.supervisor_lock, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return
    listener = listen_at(folder.supervisor_socket)
    if os.fork():
        os._exit(0)
    os.setsid()
    os.chdir("/")
    os.ftruncate(lock, 0)
    os.write(lock, str(os.getpid()).encode())
    _reset_what_actions_inherit()
    boot_id()  # read once, while there are descriptors to spare
    # Orphans of actions become our children, so they are reaped and we hear of their end at once.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    _Supervisor(folder, listener).run()


def _reset_what_actions_inherit() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    # Ray marks its workers as the first to kill and the last to run.
    set_oom_score(os.getpid(), 0)
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, min(0, os.getpriority(os.PRIO_PROCESS, 0)))
