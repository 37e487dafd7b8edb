"""Checks submissions and changed specs. Nothing here changes the books."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rayfleet.errors import Conflict, InvalidInput, LimitExceeded
from rayfleet.planning.steps import Steps, finish
from rayfleet.protocol.wire import MOST_BATCH
from rayfleet.specs import kubernetes
from rayfleet.specs.action import MOST_SPEC_BYTES, UPLOADED_CODE, ActionSpec
from rayfleet.specs.container_rules import check_for_nodes
from rayfleet.specs.fields import FieldPath, InvalidFields
from rayfleet.specs.kinds import apply_kind
from rayfleet.specs.programs import without_other_program
from rayfleet.specs.units import format_seconds
from rayfleet_actors.head.scheduler.actions import rules
from rayfleet_actors.head.scheduler.actions.inputs import Inputs, StartingData
from rayfleet_actors.head.scheduler.actions.launches import SIZING_BYTES, SecretStore
from rayfleet_actors.head.scheduler.actions.links import Entry, Namesakes, link, units_of, wrong
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.part_names import rank_id
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.actions.ranks import (
    ranks_of,
    reachable,
    spec_of_rank,
    stored_form,
    without_idle_network,
)
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store import removal
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.protocol.messages import Submitter

MOST_LIVE = 200_000
_FIXED_FIELDS = ("id", "after", "group", "nodes", "kind", "pool", "resume_from")


class CodeStore(Protocol):
    def has_code(self, digest: str) -> bool: ...


@dataclass(frozen=True)
class Origin:
    user: str | None
    submitter: Submitter
    service: str | None = None
    lease: bool = False
    of_executor: bool = False


@dataclass(frozen=True)
class Batch:
    ids: list[str]  # one for each spec, in order
    new: list[Entry]  # less those that were accepted before
    data: dict[str, StartingData]  # by id, of those that have any
    namesakes: Namesakes


@dataclass(frozen=True)
class Restart:
    action: Action
    specs: dict[str, str]  # as they are to be stored, by id: its own, and those of its further ranks
    data: dict[str, StartingData]  # by id, for all of its group
    changed: bool
    same_container: bool


class Intake:
    def __init__(
        self,
        books: Books,
        actions: Actions,
        inputs: Inputs,
        queue: Queue,
        secrets: SecretStore,
        code: CodeStore,
        new_id: Callable[[], str],
    ) -> None:
        self._books = books
        self._actions = actions
        self._inputs = inputs
        self._queue = queue
        self._secrets = secrets
        self._code = code
        self._new_id = new_id

    def batch(
        self, specs: Sequence[object], origin: Origin, unsent: Mapping[str, int] | None = None
    ) -> Steps[Batch]:
        """Check a batch whole. A dry run's files need not be on the head: `unsent` has its trees' sizes."""
        if len(specs) > MOST_BATCH:
            raise LimitExceeded(f"A batch takes at most {MOST_BATCH} actions; send several.")
        now = self._books.now()
        ids = []
        new: dict[str, Entry] = {}
        for index, data in enumerate(specs):
            yield
            at: FieldPath = (index,) if len(specs) > 1 else ()
            # A replica comes from its service's stored spec, which was judged when it was deployed.
            given = ActionSpec.from_store(data) if origin.service else ActionSpec.parse(data, at)
            id = given.id or self._new_id()
            ids.append(id)
            fingerprint = _fingerprint(given)
            if not self._is_repeat(id, fingerprint, new):
                spec = self._complete(given, origin, at, uploaded=unsent is None)
                if given.id:
                    self._refuse_resting_id(id, spec.nodes, now)
                new[id] = Entry(_new_action(id, spec, fingerprint, now, origin), spec)
        count = sum(entry.spec.nodes for entry in new.values())
        if count > MOST_BATCH:
            raise LimitExceeded(f"A batch takes at most {MOST_BATCH} actions, and each of `nodes` is one.")
        self._check_room(count)
        with_ranks = yield from self._with_ranks(list(new.values()))
        entries, namesakes = yield from link(with_ranks, self._books.history, self._new_id)
        starting_data = yield from self._starting_data(entries, ids, unsent)
        for members in units_of(entries).values():
            rules.check_group_size(members)
            rules.check_fit(self._books.planner, self._queue, members, starting_data, say_which=len(ids) > 1)
            yield
        return Batch(ids, entries, starting_data, namesakes)

    def _with_ranks(self, entries: list[Entry]) -> Steps[list[Entry]]:
        """Put a group in the place of each action that has `nodes`."""
        given = {entry.action.id for entry in entries}
        expanded = []
        for entry in entries:
            if entry.spec.nodes == 1:
                expanded.append(entry)
                continue
            ranks = ranks_of(entry, f"group/{self._new_id()}")
            for action, _, _ in ranks[1:]:
                if action.id in given or self._books.history.has(action.id):
                    raise Conflict(f"id: one of its ranks would get the id {action.id}, which is taken.")
            expanded += ranks
            yield
        return expanded

    def _check_room(self, count: int) -> None:
        if count and len(self._actions.live) + count > MOST_LIVE:
            raise LimitExceeded(f"The queue takes at most {MOST_LIVE} actions; wait for some to end.")

    def still_holds(self, batch: Batch) -> bool:
        """Say whether a batch would be checked as it was, after others have had their turns."""
        self._check_room(len(batch.new))
        new_ids = {entry.action.id for entry in batch.new}
        history = self._books.history
        codes = {entry.spec.code or "" for entry in batch.new}
        return (
            all(history.has(id) != (id in new_ids) for id in batch.ids)
            and all(map(self._code.has_code, filter(UPLOADED_CODE.fullmatch, codes)))
            and finish(self._starting_data(batch.new, batch.ids, unsent=None)) == batch.data
        )

    def _starting_data(
        self, entries: list[Entry], ids: list[str], unsent: Mapping[str, int] | None
    ) -> Steps[dict[str, StartingData]]:
        data = {}
        for action, spec, sources in entries:
            if not (spec.inputs or spec.resume_from):
                continue
            try:
                data[action.id] = self._inputs.check(action, spec, sources, unsent)
            except InvalidFields as error:
                at = (ids.index(action.parent or action.id),) if len(ids) > 1 else ()
                raise _placed_at(error, at) from None
            yield
        return data

    def _is_repeat(self, id: str, fingerprint: str, new: Mapping[str, Entry]) -> bool:
        earlier = new[id].action if id in new else self._actions.find(id)
        if earlier and earlier.fingerprint != fingerprint:
            raise Conflict(f"id: {id!r} already names an action with another spec; choose another id.")
        return earlier is not None

    def _refuse_resting_id(self, id: str, nodes: int, now: float) -> None:
        ids = [id, *(rank_id(id, rank) for rank in range(1, nodes))]
        wait = max(removal.id_rests_until(self._books.store, each) for each in ids) - now
        if wait > 0:
            raise Conflict(
                f"id: {id!r} named an action that has just been removed, and nodes still remember it; "
                f"choose another id, or submit again in {format_seconds(math.ceil(wait))}."
            )

    def restart(self, action: Action, changes: Mapping[str, Any], same_container: bool) -> Restart:
        """Check the restart of an action with these fields replaced. A further rank stands for rank 0."""
        members = self._actions.members(action)
        if action.rank:
            action = members[0]
        rules.check_restartable(action, changes, same_container)
        rules.check_all_ranks_are_known(members)
        spec = self._changed(action, changes) if changes else self._refreshed(action.spec)
        self._check_means(spec, uploaded=True)
        specs = {one.id: spec_of_rank(action.id, spec, one.rank or 0) for one in self._actions.ranks(action)}
        entries = [Entry(one, specs.get(one.id) or one.spec) for one in members]
        data = {
            entry.action.id: StartingData(self._inputs.check_restart(entry.action, entry.spec))
            for entry in entries
        }
        rules.check_fit(self._books.planner, self._queue, entries, data)
        stored = {id: stored_form(each) for id, each in specs.items()}
        return Restart(action, stored, data, bool(changes), same_container)

    def _refreshed(self, stored: ActionSpec) -> ActionSpec:
        """Apply a stored spec's kind as it is now. The rules for new input cannot refuse such a spec."""
        try:
            return self._runnable(stored, is_restart=True)
        except InvalidInput:
            return stored

    def _changed(self, action: Action, changes: Mapping[str, Any]) -> ActionSpec:
        fields = without_other_program(action.spec.dump(), changes) | dict(changes)
        given = ActionSpec.parse(fields if "network" in changes else without_idle_network(fields))
        for name in _FIXED_FIELDS:
            if getattr(given, name) != getattr(action.spec, name):
                raise InvalidInput(f"{name}: cannot change in a restart; submit a new action instead")
        return self._runnable(given, is_restart=True)

    def _complete(self, spec: ActionSpec, origin: Origin, at: FieldPath, uploaded: bool) -> ActionSpec:
        try:
            if origin.lease:
                rules.check_lease(spec)
                return spec
            kinds = self._books.config.settings.kinds
            spec = apply_kind(spec, kinds) if origin.service else self._runnable(spec)
            self._check_means(spec, uploaded)
        except InvalidFields as error:
            raise _placed_at(error, at) from None
        return spec

    def _runnable(self, spec: ActionSpec, is_restart: bool = False) -> ActionSpec:
        """Apply the spec's kind, and check what can only be judged then."""
        spec = reachable(apply_kind(spec, self._books.config.settings.kinds, is_restart=is_restart))
        spec.check_runnable()
        if spec.gpu_memory == "auto" and len(stored_form(spec)) > MOST_SPEC_BYTES - SIZING_BYTES:
            raise wrong("gpu_memory", "the action is too large to take a size; give large data as inputs")
        return spec

    def _check_means(self, spec: ActionSpec, uploaded: bool) -> None:
        """Check that the cluster has the pool, the secrets and the code that the spec names."""
        rules.check_fields(spec)
        if spec.pool:
            self._check_pool(spec, spec.pool)
        else:
            check_for_nodes(spec, self._books.config.settings)
        missing = self._secrets.missing(spec.secrets.values()) if spec.secrets else []
        if missing:
            raise wrong(
                "secrets", f"there is no secret {missing[0]!r}; run `rayfleet secret set {missing[0]}`"
            )
        code = spec.code if uploaded else None
        if code and UPLOADED_CODE.fullmatch(code) and not self._code.has_code(code):
            raise wrong("code", "that folder is not on the head; submit it again with the SDK or CLI")

    def _check_pool(self, spec: ActionSpec, pool: str) -> None:
        config = self._books.config
        if pool not in config.pools:
            raise wrong("pool", f"there is no such pool; add provider.fleet.{pool} to the cluster file")
        if config.settings.kubernetes:
            kubernetes.check(spec, config.settings.kubernetes)


def _placed_at(error: InvalidFields, at: FieldPath) -> InvalidFields:
    return InvalidFields([((*at, *path), message) for path, message in error.problems])


def _new_action(id: str, spec: ActionSpec, fingerprint: str, now: float, origin: Origin) -> Action:
    return Action(
        id,
        stored_form(spec),
        fingerprint,
        now,
        user=origin.user,
        service=origin.service,
        lease=origin.lease,
        of_executor=origin.of_executor,
        folder=origin.submitter.folder,
        path=origin.submitter.path,
        reason_code="submitted",
    )


def _fingerprint(spec: ActionSpec) -> str:
    text = json.dumps(spec.model_dump(mode="json", exclude_defaults=True), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]
