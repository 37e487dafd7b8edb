"""Turns placements into orders for agents, and agents' reports into changes of state."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Protocol

from rayfleet.errors import Conflict, NotFound, StoreError
from rayfleet.planning.model import Placement, Slice
from rayfleet.protocol.views import SampleView, SliceView
from rayfleet.specs.kinds import generate_secrets
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.queue import Queue, request_for
from rayfleet_actors.head.scheduler.books import Books, Contact
from rayfleet_actors.head.store.records import Action, Attempt
from rayfleet_actors.protocol.messages import AttemptKey, AttemptStatus, Launch, Orders, Report, Submitter

_FIRST_GROUP_PORT = 30100
_MOST_SAMPLES = 240


class SecretStore(Protocol):
    def missing(self, names: Iterable[str]) -> list[str]: ...
    def values(self, names: Iterable[str]) -> dict[str, str]: ...


class BlobStore(Protocol):
    def has_code(self, digest: str) -> bool: ...
    def has_outputs(self, action: str) -> bool: ...


class Dispatch:
    def __init__(
        self,
        books: Books,
        queue: Queue,
        lifecycle: Lifecycle,
        logs: Logs,
        secrets: SecretStore,
        blobs: BlobStore,
    ) -> None:
        self._books = books
        self._queue = queue
        self._lifecycle = lifecycle
        self._logs = logs
        self._secrets = secrets
        self._blobs = blobs
        self._cut_logs: set[AttemptKey] = set()

    def restore(self, action: Action, attempt: Attempt) -> None:
        self._books.contact(attempt.node).actions[action.id] = action
        if attempt.node not in self._books.config.pools:
            slices = [Slice(s["uuid"], s["index"], s["memory_mib"]) for s in attempt.slices]
            self._books.planner.restore(request_for(action, action.spec, attempt.need), attempt.node, slices)

    def place(self) -> None:
        books = self._books
        self._lifecycle.settle()
        for id, reason in books.planner.impossible().items():
            self._lifecycle.rule_out(books.live[id], reason)
        self._lifecycle.settle()
        round = books.planner.place(books.now())
        placed = [self._book(placement) for placement in round.placements]
        for action in list(self._queue.for_pools.values()):
            if (pool := action.spec.pool) and pool in books.config.pools:
                need = self._queue.need(action, action.spec)
                placed.append(self._start(action, Attempt(action.number, pool, books.now(), need)))
            else:
                self._lifecycle.interrupt(action, "fail", f"the cluster file no longer has the pool {pool}")
        for first in {action.group_id: action for action in placed if action.group_id}.values():
            self._introduce(books.members(first))
        for action in placed:
            self._launch(action)
        for preemption in round.preemptions:
            self._lifecycle.interrupt(books.live[preemption.id], "requeue", preemption.reason)
        self._lifecycle.settle()

    def _book(self, placement: Placement) -> Action:
        books = self._books
        action, hold = books.live[placement.id], books.hold_on(placement.node)
        assert hold is not None
        type = books.config.catalog.get(hold.type)
        attempt = Attempt(
            action.number,
            placement.node,
            books.now(),
            self._queue.planned[action.id],
            [SliceView(uuid=s.uuid, index=s.index, memory_mib=s.mib) for s in placement.slices],
            placement.share,
            placement.whole_share,
            price=type.price if type else None,
            simulated=bool(type and type.simulated and placement.slices),
        )
        return self._start(action, attempt)

    def _start(self, action: Action, attempt: Attempt) -> Action:
        self._queue.forget(action)
        action.attempt = attempt
        self._books.contact(attempt.node).actions[action.id] = action
        self._books.set_state(action, "starting", None)
        if action.lease:
            attempt.started_at = attempt.placed_at
            self._books.set_state(action, "running", None)
        return action

    def _introduce(self, members: Sequence[Action]) -> None:
        """Tell a group's members their ranks and where to meet, also in the words that torchrun reads."""
        attempts = [member.attempt for member in members if member.attempt]
        hold = self._books.hold_on(attempts[0].node)
        placed = (a.attempt for contact in self._books.contacts.values() for a in contact.actions.values())
        taken = {attempt.env.get("RAYFLEET_GROUP_PORT") for attempt in placed if attempt}
        port = next(port for port in map(str, count(_FIRST_GROUP_PORT)) if port not in taken)
        for rank, attempt in enumerate(attempts):
            for value, names in (
                (rank, ("RAYFLEET_GROUP_RANK", "RANK", "PET_NODE_RANK")),
                (len(attempts), ("RAYFLEET_GROUP_SIZE", "WORLD_SIZE", "PET_NNODES")),
                (hold and hold.ip, ("RAYFLEET_GROUP_ADDRESS", "MASTER_ADDR", "PET_MASTER_ADDR")),
                (port, ("RAYFLEET_GROUP_PORT", "MASTER_PORT", "PET_MASTER_PORT")),
            ):
                attempt.env.update(dict.fromkeys(names, str(value)))

    def _launch(self, action: Action) -> None:
        attempt, spec = action.placed, action.spec
        if attempt is None or action.lease:
            return
        try:
            values = self._secrets.values(spec.secrets.values()) if spec.secrets else {}
        except (NotFound, Conflict) as error:
            self._lifecycle.interrupt(action, "fail", str(error))
            return
        generated = generate_secrets(spec, self._books.config.settings.kinds) if spec.kind else {}
        if spec.gpu_memory == "auto":
            size = attempt.need.gpu_mib
            spec = spec.model_copy(
                update={"gpu_memory": size, "gpus": attempt.need.gpus, "gpu_memory_guess": None}
            )
        launch = Launch(
            action.key,
            spec,
            attempt.slices,
            cpus=attempt.need.milli_cpus / 1000,
            whole_cards=bool(attempt.slices) and attempt.need.gpu_mib is None,
            env={name: value for name, value in attempt.env.items() if name not in spec.env},
            secrets={variable: values[name] for variable, name in spec.secrets.items()} | generated,
            submitter=Submitter(action.folder, action.path),
            restore_outputs=action.number > 1 and self._blobs.has_outputs(action.id),
            same_container=action.same_container,
            replica=action.service is not None,
        )
        self._books.orders(attempt.node).launch.append(launch)

    def attach(self, node: str, report: Report) -> None:
        """Compare all that an agent knows with all that it should, and mend the difference."""
        books, contact = self._books, self._books.contact(node)
        contact.attached, contact.changed_at, contact.orders = True, books.now(), Orders()
        contact.strays = {status.key for status in report.attempts if not _expected(contact, status)}
        books.orders(node).stop.extend(
            s.key for s in report.attempts if s.key in contact.strays and s.phase != "ended"
        )
        known = {status.key for status in report.attempts}
        for action in list(contact.actions.values()):
            if action.lease or (attempt := action.placed) is None:
                continue
            if action.key not in known and action.state == "running":
                self._lifecycle.lose(action, f"node {node} no longer knows of it")
            elif attempt.intent:
                books.orders(node).stop.append(action.key)
            elif action.key not in known:
                self._launch(action)
        self.absorb(node, report)

    def absorb(self, node: str, report: Report) -> None:
        books, contact = self._books, self._books.contact(node)
        for chunk in report.logs:
            if (action := contact.actions.get(chunk.key.action)) and action.key == chunk.key:
                try:
                    self._logs.append(chunk.key, chunk.offset, chunk.data)
                except StoreError:
                    self._cut_logs.add(chunk.key)  # the rest of the report matters more
                books.changes.actions.add(action.id)
        for status in report.attempts:
            if action := _expected(contact, status):
                self._follow(action, status)
            if status.phase == "ended":
                contact.strays.discard(status.key)
                contact.orders.forget.append(status.key)

    def _follow(self, action: Action, status: AttemptStatus) -> None:
        books, attempt = self._books, action.placed
        assert attempt is not None
        if status.phase == "starting" and action.state == "running":
            return
        if (status.container, status.ports) != (attempt.container, attempt.ports):
            books.save(action)
        attempt.container, attempt.ports, attempt.healthy = status.container, status.ports, status.healthy
        attempt.progress, attempt.notices = status.progress or attempt.progress, status.notices
        if action.key in self._cut_logs:
            attempt.notices = [*attempt.notices, "Part of its log is lost, as the head's disk was full."]
        attempt.usage, attempt.used_by_card = status.usage, status.used_by_card
        attempt.peak = status.peak or attempt.peak
        if status.usage and status.phase == "running":
            _add_sample(attempt.samples, SampleView(at=books.now(), usage=status.usage))
        books.changes.actions.add(action.id)
        if action.state == "starting" and (status.phase == "running" or status.started_at is not None):
            attempt.started_at = status.started_at or books.now()
            books.set_state(action, "running", action.reason if attempt.intent else None)
        if status.phase == "ended":
            self._cut_logs.discard(action.key)
            self._lifecycle.finish(action, status)
        elif attempt.intent is None:
            action.reason = status.reason


def _expected(contact: Contact, status: AttemptStatus) -> Action | None:
    action = contact.actions.get(status.key.action)
    return action if action and action.key == status.key else None


def _add_sample(samples: list[SampleView], sample: SampleView) -> None:
    """Keep a bounded, evenly spaced series however long the attempt runs."""
    if samples and sample["at"] - samples[-1]["at"] < (sample["at"] - samples[0]["at"]) / _MOST_SAMPLES:
        return
    samples.append(sample)
    if len(samples) > _MOST_SAMPLES:
        del samples[1::2]
