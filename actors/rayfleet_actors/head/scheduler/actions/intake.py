"""Checks submissions and changed specs. Nothing here changes the books."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from rayfleet.errors import ActionTooLarge, Conflict, InvalidInput, LimitExceeded, NotFound
from rayfleet.protocol.wire import MOST_BATCH
from rayfleet.specs import kubernetes
from rayfleet.specs.action import UPLOADED_CODE, ActionSpec
from rayfleet.specs.fields import FieldPath, InvalidFields
from rayfleet.specs.kinds import apply_kind
from rayfleet_actors.head.scheduler.actions.dispatch import BlobStore, SecretStore
from rayfleet_actors.head.scheduler.actions.queue import Queue, request_for
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.protocol.messages import Submitter

MOST_LIVE = 200_000
MOST_IN_A_GROUP = 256
_LEASE_FIELDS = {
    *("gpu_memory", "gpus", "split", "gpu_model", "node", "spot", "cpus", "memory"),
    *("priority", "id", "name", "project", "labels"),
}
_FIXED_FIELDS = ("id", "after", "group", "kind", "pool")


@dataclass(frozen=True)
class Origin:
    user: str | None
    submitter: Submitter
    service: str | None = None
    lease: bool = False


@dataclass(frozen=True)
class Batch:
    ids: list[str]  # one for each spec, in order
    new: list[tuple[Action, ActionSpec]]  # less those that were accepted before


class Intake:
    def __init__(
        self, books: Books, queue: Queue, secrets: SecretStore, blobs: BlobStore, new_id: Callable[[], str]
    ) -> None:
        self._books = books
        self._queue = queue
        self._secrets = secrets
        self._blobs = blobs
        self._new_id = new_id

    def batch(self, specs: Sequence[object], origin: Origin, uploaded: bool = True) -> Batch:
        if len(specs) > MOST_BATCH:
            raise LimitExceeded(f"A batch holds at most {MOST_BATCH} actions; send several.")
        ids, new, now = [], dict[str, tuple[Action, ActionSpec]](), self._books.now()
        for index, data in enumerate(specs):
            at: FieldPath = (index,) if len(specs) > 1 else ()
            given = ActionSpec.parse(data, at)
            id, fingerprint = given.id or self._new_id(), _fingerprint(given)
            ids.append(id)
            if earlier := (new[id][0] if id in new else self._books.find(id)):
                if earlier.fingerprint != fingerprint:
                    raise Conflict(
                        f"id: {id!r} already names an action with another spec; choose another id."
                    )
                continue
            spec = self._complete(given, origin.lease, at, uploaded)
            action = Action(id, _stored(spec), fingerprint, now, user=origin.user, service=origin.service)
            action.lease, action.folder, action.path = (
                origin.lease,
                origin.submitter.folder,
                origin.submitter.path,
            )
            new[id] = action, spec
        if new and len(self._books.live) + len(new) > MOST_LIVE:
            raise LimitExceeded(f"The queue holds at most {MOST_LIVE} actions; wait for some to end.")
        batch = Batch(ids, list(new.values()))
        self._link(batch)
        return batch

    def changed(self, action: Action, changes: Mapping[str, Any]) -> str:
        """The action's spec with these fields replaced."""
        given = ActionSpec.parse(json.loads(action.spec_json) | dict(changes))
        for name in _FIXED_FIELDS:
            if getattr(given, name) != getattr(action.spec, name):
                raise InvalidInput(f"{name}: cannot change in a restart; submit a new action instead")
        spec = self._complete(given, lease=False, at=(), uploaded=True)
        self._check_fit([(m, spec if m.id == action.id else m.spec) for m in self._books.members(action)])
        return _stored(spec)

    def _complete(self, spec: ActionSpec, lease: bool, at: FieldPath, uploaded: bool) -> ActionSpec:
        try:
            if lease:
                return _lease(spec)
            spec = apply_kind(spec, self._books.config.settings.kinds) if spec.kind else spec
            spec.check_runnable()
            self._check_means(spec, uploaded)
        except InvalidFields as error:
            raise InvalidFields([((*at, *path), message) for path, message in error.problems]) from None
        return spec

    def _check_means(self, spec: ActionSpec, uploaded: bool) -> None:
        if spec.pool and spec.pool not in self._books.config.pools:
            raise _wrong("pool", f"there is no such pool; add provider.fleet.{spec.pool} to the cluster file")
        if spec.pool and (pool := self._books.config.settings.kubernetes):
            kubernetes.check(spec, pool)
        if missing := spec.secrets and self._secrets.missing(spec.secrets.values()):
            raise _wrong(
                "secrets", f"there is no secret {missing[0]!r}; run `rayfleet secret set {missing[0]}`"
            )
        if (
            uploaded
            and spec.code
            and UPLOADED_CODE.fullmatch(spec.code)
            and not self._blobs.has_code(spec.code)
        ):
            raise _wrong("code", "that folder is not on the head; submit it again with the SDK or CLI")

    def _link(self, batch: Batch) -> None:
        """Form the groups, resolve `after`, and check that everything could start."""
        units: dict[str, list[tuple[Action, ActionSpec]]] = defaultdict(list)
        group_ids: dict[str, str] = defaultdict(self._new_id)
        named: dict[str | None, list[str]] = defaultdict(list)
        unit_of = {}
        for action, spec in batch.new:
            action.group_id = f"group/{group_ids[spec.group]}" if spec.group else None
            unit_of[action.id] = action.group_id or action.id
            units[unit_of[action.id]].append((action, spec))
            named[spec.name].append(action.id)
        graph: dict[str, set[str]] = defaultdict(set)
        for action, spec in batch.new:
            if spec.after:
                action.after = [
                    *dict.fromkeys(id for name in spec.after for id in self._meant(name, unit_of, named))
                ]
                graph[unit_of[action.id]].update(unit_of[id] for id in action.after if id in unit_of)
        try:
            TopologicalSorter(graph).prepare()
        except CycleError as error:
            specs = [units[unit][0][1] for unit in error.args[1][:10]]
            circle = " -> ".join(spec.group or spec.name or spec.id or "?" for spec in specs)
            raise _wrong(
                "after", f"these would wait for each other for ever: {circle}; remove one link"
            ) from None
        for members in units.values():
            if (group := members[0][1].group) and not 1 < len(members) <= MOST_IN_A_GROUP:
                raise _wrong(
                    "group",
                    f"{group!r} has {len(members)} of the 2 to {MOST_IN_A_GROUP} members that a group takes; "
                    "submit them together, in one file or one submit_many",
                )
            self._check_fit(members, say_which=len(batch.ids) > 1)

    def _meant(
        self, reference: str, in_batch: Mapping[str, str], named: Mapping[str | None, list[str]]
    ) -> list[str]:
        if reference in in_batch:
            return [reference]
        if reference in named:
            return named[reference]
        try:
            return [self._books.history.resolve(reference)]
        except NotFound:
            raise _wrong(
                "after", f"there is no action {reference!r}; submit it first, or in the same batch"
            ) from None

    def _check_fit(self, members: Sequence[tuple[Action, ActionSpec]], say_which: bool = False) -> None:
        first, spec = members[0]
        if any(member.pool for _, member in members):
            if spec.group:
                raise _wrong("group", "is not offered in a pool; remove group or pool")
            return
        try:
            self._books.planner.check(*(request_for(a, s, self._queue.need(a, s)) for a, s in members))
        except ActionTooLarge as error:
            raise (
                ActionTooLarge(f"{spec.group or spec.name or first.id}: {error}") if say_which else error
            ) from None


def _lease(spec: ActionSpec) -> ActionSpec:
    if extra := sorted(spec.model_fields_set - _LEASE_FIELDS):
        raise _wrong(extra[0], "does not apply to a lease, which runs no command; remove it")
    if spec.gpu_memory == "auto":
        raise _wrong("gpu_memory", "a lease is not measured, so it cannot be auto; give a size")
    return spec


def _wrong(field: str, message: str) -> InvalidFields:
    return InvalidFields([((field,), message)])


def _stored(spec: ActionSpec) -> str:
    # Without the id, the actions of a sweep often share one parsed spec.
    return json.dumps({name: value for name, value in spec.dump().items() if name != "id"})


def _fingerprint(spec: ActionSpec) -> str:
    text = json.dumps(spec.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]
