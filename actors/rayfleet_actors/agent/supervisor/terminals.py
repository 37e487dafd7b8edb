"""Carries out the orders that concern the terminal of an attempt with `tty`."""

from base64 import b64decode, b64encode
from collections.abc import Callable, Mapping

from rayfleet_actors.agent.supervisor.jobs import Job, Tty
from rayfleet_actors.agent.supervisor.line import AgentLine, Poller
from rayfleet_actors.agent.supervisor.protocol import READ_TERMINAL, RESIZE_TERMINAL, WRITE_TERMINAL, Message
from rayfleet_actors.agent.supervisor.ptys import set_size


class Terminals:
    def __init__(self, jobs: Mapping[str, Job], poller: Poller, agent: AgentLine) -> None:
        self._jobs = jobs
        self._poller = poller
        self._agent = agent
        self.handlers: dict[str, Callable[[Message], None]] = {
            READ_TERMINAL: self._on_read,
            WRITE_TERMINAL: self._on_write,
            RESIZE_TERMINAL: self._on_resize,
        }

    def pass_keys_on(self, job: Job) -> None:
        """Give a terminal the keys that wait for it, and have the rest wait until it has room."""
        if job.tty and job.tty.keyboard.waiting and job.output is not None:
            job.tty.keyboard.pass_on(job.output)
            self._poller.wake_when_writable(job.output, bool(job.tty.keyboard.waiting))

    def _on_read(self, order: Message) -> None:
        job, tty = self._find(order)
        if order["offset"] is None:
            skipped, output = 0, tty.screen.replay()
        else:
            skipped, output = tty.screen.since(int(order["offset"]))
        self._answer(
            order,
            output=b64encode(output).decode(),
            skipped=skipped,
            offset=tty.screen.end,
            log_offset=job.log.size + job.log.held_back,
        )

    def _on_write(self, order: Message) -> None:
        job, tty = self._find(order)
        offset = tty.keyboard.take(str(order["typist"]), int(order["offset"]), b64decode(order["keys"]))
        self.pass_keys_on(job)
        self._answer(order, offset=offset)

    def _on_resize(self, order: Message) -> None:
        job, _ = self._find(order)
        if job.output is not None:
            set_size(job.output, int(order["columns"]), int(order["rows"]))
        self._answer(order)

    def _find(self, order: Message) -> tuple[Job, Tty]:
        job = self._jobs.get(order["name"])
        if job is None or job.tty is None:
            raise ValueError("that attempt has no terminal")
        return job, job.tty

    def _answer(self, order: Message, **answer: object) -> None:
        self._agent.send({"name": order["name"], "answers": order["question"], **answer})
