"""Ties the actions of one batch together: it forms their groups, and finds what each depends on."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from rayfleet.errors import NotFound
from rayfleet.planning.steps import Steps
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.data import source_actions
from rayfleet.specs.fields import FieldPath, InvalidFields
from rayfleet_actors.head.scheduler.actions.dependencies import token_for
from rayfleet_actors.head.scheduler.actions.inputs import check_input_count
from rayfleet_actors.head.store.history import History
from rayfleet_actors.head.store.records import Action

_MOST_NAMED = 10


class Entry(NamedTuple):
    """An action that is not stored yet, with its parsed spec."""

    action: Action
    spec: ActionSpec
    sources: Mapping[str, Sequence[str]] = {}  # by input: the ids of the actions whose outputs it is


Namesakes = dict[str, list[str]]  # by token: the ids that it stands for


def link(
    entries: Sequence[Entry], history: History, new_id: Callable[[], str]
) -> Steps[tuple[list[Entry], Namesakes]]:
    """Fill in each action's `group_id` and `after`. Raises InvalidFields if one could never start."""
    group_ids: dict[str, str] = defaultdict(lambda: f"group/{new_id()}")
    references = _References(entries, history)
    linked = []
    for entry in entries:
        spec = entry.spec
        if spec.group or spec.after or spec.inputs:
            group_id = group_ids[spec.group] if spec.group else entry.action.group_id
            entry = _linked(entry, group_id, references)
            yield
        linked.append(entry)
    _refuse_circles(linked, references.namesakes)
    return linked, references.namesakes


def _linked(entry: Entry, group_id: str | None, references: "_References") -> Entry:
    """Resolve what it depends on. To read an action's outputs is to wait for it."""
    action, spec, _ = entry
    after = [references.as_one(references.meant(reference, ("after",))) for reference in spec.after]
    sources = {}
    for name, reference in source_actions(spec.inputs).items():
        ids = references.meant(reference, ("inputs", name), but=action.parent or action.id)
        check_input_count(len(ids))
        sources[name] = ids
        after += [references.as_one(ids)] if references.names_just(reference, ids) else ids
    return Entry(replace(action, group_id=group_id, after=tuple(dict.fromkeys(after))), spec, sources)


def units_of(entries: Sequence[Entry]) -> dict[str, list[Entry]]:
    """Gather the entries into what starts together: a group, or an action by itself."""
    units: dict[str, list[Entry]] = defaultdict(list)
    for entry in entries:
        units[_unit_of(entry.action)].append(entry)
    return units


def wrong(field: str, message: str) -> InvalidFields:
    return InvalidFields([((field,), message)])


class _References:
    """Looks up the words that name an action: among the batch's ids, then its names, then the history."""

    def __init__(self, entries: Sequence[Entry], history: History) -> None:
        self._history = history
        self._user = entries[0].action.user if entries else None
        self._submitted_at = entries[0].action.submitted_at if entries else 0.0
        # By id: the action that was submitted, which for a further rank is rank 0.
        self._submitted = {action.id: action.parent or action.id for action, _, _ in entries}
        self._named: dict[str | None, list[str]] = defaultdict(list)
        for entry in entries:
            self._named[entry.spec.name].append(entry.action.id)
        self._tokens: dict[str, str] = {}  # by the first id
        self.namesakes: Namesakes = {}

    def as_one(self, ids: list[str]) -> str:
        """Give one word for all the actions of a name, so that not each who waits for them lists them."""
        if len(ids) == 1:
            return ids[0]
        if ids[0] not in self._tokens:
            self._tokens[ids[0]] = token_for(ids[0], self._submitted_at)
            self.namesakes[self._tokens[ids[0]]] = ids
        return self._tokens[ids[0]]

    def names_just(self, reference: str, ids: list[str]) -> bool:
        """Say whether these, which a word was found to mean, are all the batch's actions of that name."""
        return len(ids) == len(self._named.get(reference, ()))

    def meant(self, reference: str, field: FieldPath, but: str | None = None) -> list[str]:
        """Give the ids that a word means. Leaving an action's ranks out lets it read its earlier run."""
        if reference in self._submitted:
            return [reference]
        named = self._named.get(reference, [])
        if but:
            named = [id for id in named if self._submitted[id] != but]
        if named:
            return named
        try:
            return [self._history.resolve_for(reference, self._user)]
        except NotFound:
            message = f"there is no action {reference!r}; submit it first, or in the same batch"
            raise InvalidFields([(field, message)]) from None


def _unit_of(action: Action) -> str:
    return action.group_id or action.id


def _refuse_circles(entries: Sequence[Entry], namesakes: Namesakes) -> None:
    unit_by_id = {entry.action.id: _unit_of(entry.action) for entry in entries}
    waits_for: dict[str, set[str]] = defaultdict(set)
    for token, ids in namesakes.items():
        waits_for[token].update(unit_by_id[id] for id in ids)
        unit_by_id[token] = token
    for action, _, _ in entries:
        if action.after:
            waits_for[_unit_of(action)].update(unit_by_id[id] for id in action.after if id in unit_by_id)
    try:
        TopologicalSorter(waits_for).prepare()
    except CycleError as error:
        circle = _describe_circle(error.args[1], units_of(entries))
        raise wrong("after", f"these would wait for each other for ever: {circle}; remove one link") from None


def _describe_circle(circle: list[str], units: Mapping[str, list[Entry]]) -> str:
    around = [unit for unit in circle[:-1] if unit in units]  # without the tokens
    specs = [units[unit][0].spec for unit in [*around, around[0]][:_MOST_NAMED]]
    return " -> ".join(spec.group or spec.name or spec.id or "?" for spec in specs)
