"""The node's one detached process, which keeps actions alive and heard while the agent is not.

It spawns processes, follows containers' output, and writes logs and exit codes to disk. It takes orders as
JSON lines from the agent that connected last, and leaves once it has neither an agent nor an attempt.
"""

import ctypes
import fcntl
import json
import os
import resource
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from rayfleet_actors.agent.supervisor.family import TAG_LIMIT, Families, groups_of, signal_all
from rayfleet_actors.agent.supervisor.folders import (
    FORMAT,
    NodeFolder,
    add_to_record,
    begin_record,
    listen_at,
)
from rayfleet_actors.agent.supervisor.frames import Frames
from rayfleet_actors.agent.supervisor.logs import LogWriter

_PR_SET_CHILD_SUBREAPER = 36
_READ_BYTES = 2**16
_SWEEP_SECONDS = 0.05
_FIRST_AGENT_SECONDS = 30
_Message = dict[str, Any]


class _Job:
    def __init__(self, name: str, folder: str, log: LogWriter) -> None:
        self.name, self.folder, self.log = name, folder, log
        self.output: int | None = None
        # Of a process:
        self.pid = self.tag = 0
        self.env: dict[str, str] = {}  # for a later agent, as it holds secrets and so is not on disk
        self.leftover_grace = 0.0
        self.exit_code: int | None = None
        self.told_to_end = False
        self.kill_at = float("inf")
        # Of a container:
        self.frames: Frames | None = None
        self.http_head: bytes | None = None


class _Supervisor:
    def __init__(self, folder: NodeFolder, listener: socket.socket) -> None:
        self._folder, self._listener = folder, listener
        self._families = Families(folder.mark, os.getpid())
        self._own_limit = resource.getrlimit(TAG_LIMIT)
        self._jobs: dict[str, _Job] = {}
        self._leaders: dict[int, _Job] = {}
        self._ending: set[_Job] = set()
        self._grown: set[_Job] = set()
        self._sweep_at = 0.0
        self._agent: socket.socket | None = None
        self._inbox, self._outbox = bytearray(), bytearray()
        self._blocked = False
        self._poller = select.epoll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        self._watch(self._wakeups, self._reap)
        self._watch(listener.fileno(), self._accept)

    def run(self) -> None:
        self._step(_FIRST_AGENT_SECONDS)
        while self._agent or self._jobs:
            self._step(_SWEEP_SECONDS if self._ending else None)

    def _step(self, timeout: float | None) -> None:
        for descriptor, _ in self._poller.poll(timeout):
            if reader := self._readers.get(descriptor):
                with suppress(BlockingIOError):
                    reader()
        if self._ending and time.monotonic() >= self._sweep_at:
            self._sweep()
        self._flush()

    def _watch(self, descriptor: int, reader: Callable[[], object]) -> None:
        self._poller.register(descriptor, select.EPOLLIN)
        self._readers[descriptor] = reader

    def _unwatch(self, descriptor: int) -> None:
        self._poller.unregister(descriptor)
        del self._readers[descriptor]

    def _accept(self) -> None:
        agent, _ = self._listener.accept()
        self._drop_agent()  # with its unread orders, so that what the new one finds on disk is complete
        agent.setblocking(False)
        self._agent = agent
        self._watch(agent.fileno(), self._read_orders)
        live = {job.name: {"pid": job.pid, "env": job.env} for job in self._jobs.values()}
        self._send({"format": FORMAT, "pid": os.getpid(), "live": live})

    def _drop_agent(self) -> None:
        if self._agent:
            self._unwatch(self._agent.fileno())
            self._agent.close()
        self._agent, self._blocked = None, False
        self._inbox.clear()
        self._outbox.clear()

    def _read_orders(self) -> None:
        assert self._agent
        data = b""
        with suppress(ConnectionError):
            data = self._agent.recv(_READ_BYTES)
        if not data:
            return self._drop_agent()
        self._inbox += data
        *lines, self._inbox = self._inbox.split(b"\n")
        for line in lines:
            order = json.loads(line)
            getattr(self, f"_on_{order['do']}")(order)
            self._flush()

    def _send(self, message: _Message) -> None:
        if self._agent:
            self._outbox += json.dumps(message).encode() + b"\n"

    def _flush(self) -> None:
        if not self._blocked:  # so a slow agent is told of each log once, however much it grows
            while self._grown:
                job = self._grown.pop()
                self._send({"name": job.name, "log_size": job.log.size})
        if not (self._agent and self._outbox):
            return
        try:
            del self._outbox[: self._agent.send(self._outbox)]
        except BlockingIOError:
            pass
        except OSError:
            return self._drop_agent()
        if self._blocked != bool(self._outbox):
            self._blocked = not self._blocked
            self._poller.modify(self._agent, select.EPOLLIN | (select.EPOLLOUT if self._blocked else 0))
            self._flush()

    def _job(self, order: _Message, resume: bool) -> _Job:
        folder = self._folder.attempt(order["name"])
        return _Job(order["name"], folder, LogWriter(folder, order["log_bytes"], order["secrets"], resume))

    def _on_spawn(self, order: _Message) -> None:
        job, ends = self._job(order, resume=False), list[int]()
        job.tag, job.leftover_grace, job.env = order["tag"], order["leftover_grace"], order["env"]
        step, started_at = "record", time.time()
        try:
            begin_record(job.folder, order["record"] | {"started_at": started_at})
            ends += os.pipe()
            step = "workdir"
            os.chdir(order["workdir"])
            step = "command"
            job.pid = self._spawn(order["argv"], order["env"], job.tag, ends[1])
        except (OSError, ValueError) as error:
            for end in ends:
                os.close(end)
            cause = {"number": getattr(error, "errno", None), "text": getattr(error, "strerror", str(error))}
            return self._finish(job, failure={"step": step, **cause})
        finally:
            os.chdir("/")
        os.close(ends[1])
        self._leaders[job.pid] = job
        self._follow(job, ends[0])
        self._send({"name": job.name, "started_at": started_at, "pid": job.pid})

    def _spawn(self, argv: list[str], env: dict[str, str], tag: int, output: int) -> int:
        os.putenv("PATH", env["PATH"])  # the search uses ours
        resource.setrlimit(TAG_LIMIT, (tag, self._own_limit[1]))
        try:
            return os.posix_spawnp(
                argv[0],
                argv,
                env,
                file_actions=[(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, output, 2)],
                setsid=True,
                setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),
            )
        finally:
            resource.setrlimit(TAG_LIMIT, self._own_limit)

    def _on_attach(self, order: _Message) -> None:
        if earlier := self._jobs.get(order["name"]):
            self._close(earlier)
        job = self._job(order, resume=True)
        job.frames, job.http_head = Frames(), b""
        try:
            with socket.socket(socket.AF_UNIX) as engine:
                engine.setblocking(False)
                engine.connect(order["socket"])
                engine.sendall(order["request"].encode())
                self._follow(job, engine.detach())
        except OSError:
            self._finish(job)

    def _on_end(self, order: _Message) -> None:
        if not (job := self._jobs.get(order["name"])):
            return
        if job.frames:
            return self._finish(job)
        job.kill_at = min(job.kill_at, time.monotonic() + order["grace"])
        self._ending.add(job)
        self._sweep_at = 0

    def _follow(self, job: _Job, output: int) -> None:
        os.set_blocking(output, False)
        job.output = output
        self._jobs[job.name] = job
        self._watch(output, lambda: self._read_output(job))

    def _read_output(self, job: _Job) -> None:
        if not self._copy_output(job):
            self._stop_reading(job)
            if job.frames:
                self._finish(job)

    def _copy_output(self, job: _Job) -> bool:
        data = b""
        if job.output is not None:
            with suppress(ConnectionError):
                data = os.read(job.output, _READ_BYTES)
        if not data:
            return False
        if job.http_head is not None:
            head, blank, data = (job.http_head + data).partition(b"\r\n\r\n")
            job.http_head = None if blank else head
            if blank and not head.startswith((b"HTTP/1.1 101", b"HTTP/1.1 200")):
                return False
            if blank:
                self._send({"name": job.name, "started_at": time.time()})
        if data:
            job.log.write(b"".join(piece for _, piece in job.frames.feed(data)) if job.frames else data)
            self._grown.add(job)
        return True

    def _stop_reading(self, job: _Job) -> None:
        if job.output is not None:
            self._unwatch(job.output)
            os.close(job.output)
            job.output = None

    def _reap(self) -> None:
        os.read(self._wakeups, _READ_BYTES)
        self._sweep_at = 0
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if job := self._leaders.pop(child[0], None):
                    code = os.waitstatus_to_exitcode(child[1])
                    job.exit_code = code if code >= 0 else 128 - code
                    if job not in self._ending:
                        job.kill_at = time.monotonic() + job.leftover_grace
                        self._ending.add(job)

    def _sweep(self) -> None:
        now, families = time.monotonic(), self._families.scan()
        self._sweep_at = now + _SWEEP_SECONDS
        for job in list(self._ending):
            pids = {*families.get(job.tag, ()), *([job.pid] if job.exit_code is None else [])}
            refused = []
            if now >= job.kill_at:
                refused = signal_all(pids, signal.SIGKILL)
            elif not job.told_to_end:
                job.told_to_end = True
                # By group, which also reaches a child that was forked since the scan.
                groups = [-group for group in groups_of(pids)]
                signal_all(groups, signal.SIGTERM)
                signal_all(groups, signal.SIGCONT)
            if job.exit_code is not None and len(pids) == len(refused):
                self._finish(job, exit_code=job.exit_code, survivors=refused)

    def _close(self, job: _Job) -> None:
        with suppress(BlockingIOError):
            for _ in range(64):  # more than a pipe holds, yet a survivor cannot keep us here
                if not self._copy_output(job):
                    break
        self._stop_reading(job)
        job.log.close()
        self._jobs.pop(job.name, None)
        self._ending.discard(job)
        self._grown.discard(job)

    def _finish(self, job: _Job, **facts: Any) -> None:
        self._close(job)
        facts |= {"at": time.time(), "dropped": job.log.dropped}
        if not job.frames:
            add_to_record(job.folder, exit=facts)
        self._send({"name": job.name, "log_size": job.log.size, "exit": facts})


def main(state: str) -> None:
    """Returns once a supervisor listens, or at once if another holds the lock."""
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
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGPIPE, signal.SIGXFSZ}:
        signal.signal(number, signal.SIG_DFL)
    # Orphans of actions become our children, so they are reaped and we hear of their end at once.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Ray marks its workers as the first to kill and the last to run, which actions should not inherit.
    with suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("0")
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, min(0, os.getpriority(os.PRIO_PROCESS, 0)))
    _Supervisor(folder, listener).run()
