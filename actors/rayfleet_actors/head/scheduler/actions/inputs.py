"""Works out which stored data an action starts with, from its submission to each launch."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from rayfleet.errors import NotFound
from rayfleet.planning.model import Dataset
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.data import MOST_INPUTS, SNAPSHOT_INPUT, UPLOADED_INPUT, source_actions
from rayfleet.specs.fields import InvalidFields
from rayfleet.specs.units import MIB
from rayfleet.storage.snapshots import Snapshot
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.part_names import rank_id
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.head.store.references import InputRow
from rayfleet_actors.protocol.data import Input
from rayfleet_actors.protocol.environments import environment_name


class InputGone(NotFound):
    """The outputs that an action is to read do not exist."""


class StartingData(NamedTuple):
    """What is stored with a new action."""

    inputs: Sequence[InputRow] = ()
    snapshot: Snapshot | None = None  # from `resume_from`


class Inputs:
    def __init__(self, books: Books, actions: Actions, size_of_url: Callable[[str], int]) -> None:
        self._books = books
        self._references = books.references
        self._actions = actions
        self._size_of_url = size_of_url

    # Checks, which change nothing.

    def check(
        self,
        action: Action,
        spec: ActionSpec,
        sources: Mapping[str, Sequence[str]],
        unsent: Mapping[str, int] | None,
    ) -> StartingData:
        """Check a new action's data. `sources` has, for each `action:` input, the ids that it means.

        In a dry run its trees need not be on the head, and `unsent` has the sizes of those that are not.
        """
        rows = []
        for name, source in spec.inputs.items():
            if name in sources:
                rows += self._rows_of_outputs(name, sources[name])
            else:
                rows.append(self._row_of(name, source, unsent))
        check_input_count(len(rows))
        return StartingData(rows, self._resumed(spec.resume_from, action) if spec.resume_from else None)

    def _row_of(self, name: str, source: str, unsent: Mapping[str, int] | None = None) -> InputRow:
        tree = _tree_of(source)
        if tree is None:
            return InputRow(name, None, None, self._size_of_url(source))
        size = self._references.tree_size(tree)
        if size is not None:
            return InputRow(name, None, tree, size)
        if unsent is None:
            raise _bad_input(name, "that data is not on the head; submit it again with the SDK or CLI")
        return InputRow(name, None, tree, unsent.get(tree, 0))

    def _rows_of_outputs(self, name: str, ids: Sequence[str]) -> list[InputRow]:
        """Where several actions share a name, each one's outputs get a folder named by its id."""
        for source in filter(None, map(self._actions.find, ids)):
            if source.state == "succeeded" and self._references.snapshot(source.id) is None:
                raise _bad_input(name, describe_no_outputs(source.id))
        if len(ids) == 1:
            return [InputRow(name, ids[0], None, 0)]
        return [InputRow(f"{name}/{id}", id, None, 0) for id in ids]

    def _resumed(self, reference: str, action: Action) -> Snapshot:
        """Find the outputs to start with. A further rank takes those of the same rank, if that saved any."""
        try:
            source = self._books.history.resolve_for(reference, action.user)
        except NotFound:
            problem = f"there is no action {reference!r}; `rayfleet ps -a` lists them"
            raise InvalidFields([(("resume_from",), problem)]) from None
        own = self._references.snapshot(rank_id(source, action.rank)) if action.rank else None
        snapshot = own or self._references.snapshot(source)
        if snapshot is None:
            problem = f"{source} has no saved outputs; `rayfleet show {source}` says when there are any"
            raise InvalidFields([(("resume_from",), problem)])
        return replace(snapshot, attempt=0, sequence=0)

    def check_restart(self, action: Action, spec: ActionSpec) -> list[InputRow]:
        """Give the inputs of a restarted action. It reads each source's latest outputs, if there are any."""
        sources = source_actions(spec.inputs)
        if sources != source_actions(action.spec.inputs):
            problem = "those from other actions cannot change in a restart; submit a new action instead"
            raise InvalidFields([(("inputs",), problem)])
        earlier = self._references.inputs(action.id) if action.spec.inputs else []
        rows = [self._renewed(row) for row in earlier if row.source]
        others = {name: source for name, source in spec.inputs.items() if name not in sources}
        return rows + [self._row_of(name, source) for name, source in others.items()]

    def _renewed(self, row: InputRow) -> InputRow:
        assert row.source
        if self._actions.find(row.source):
            return row._replace(tree=None, size=0)
        if row.tree is None:
            raise _bad_input(row.name, f"{row.source} was removed with its outputs; submit both again")
        return row

    # What is stored.

    def store(self, action: str, data: StartingData) -> None:
        """Replace an action's inputs. Outputs to start with never replace any that it has saved."""
        self._references.put_inputs(action, data.inputs)
        if data.snapshot and self._references.snapshot(action) is None:
            self._references.put_snapshot(action, data.snapshot)

    def rows(self, action: Action) -> list[InputRow]:
        return self._references.inputs(action.id) if action.spec.inputs else []

    def snapshot(self, action: Action) -> Snapshot | None:
        """Give the outputs that its next attempt starts with."""
        return self._references.snapshot(action.id)

    def datasets(self, action: Action, spec: ActionSpec, data: StartingData | None) -> tuple[Dataset, ...]:
        """List what its node must have room for, were it to start now. Give `data` if that is not stored."""
        rows, snapshot = data or (self.rows(action), self.snapshot(action))
        inputs = [self._input(spec, self._settled(row)) for row in rows]
        sizes = {each.cache_key: each.size for each in inputs}
        if snapshot and not action.worker:  # which is tried with its parent's data
            sizes[f"outputs of {action.id}"] = snapshot.size
        datasets = [Dataset(key, math.ceil(size / MIB)) for key, size in sizes.items() if size >= MIB]
        if environment := environment_name(spec, action.user):
            datasets.append(Dataset(environment, 0))
        return tuple(datasets)

    def settle(self, action: Action) -> list[Input]:
        """List the inputs for a launch. Every later attempt gets the same, until the action is restarted."""
        stored = self.rows(action)
        rows = [self._settled(row) for row in stored]
        for row in rows:
            if row.source and row.tree is None:
                raise InputGone(f"inputs.{row.name}: {describe_no_outputs(row.source)}")
        if rows != stored:
            self._references.put_inputs(action.id, rows)
        return [self._input(action.spec, row) for row in rows]

    def _settled(self, row: InputRow) -> InputRow:
        snapshot = self._references.snapshot(row.source) if row.source and row.tree is None else None
        return row._replace(tree=snapshot.tree, size=snapshot.size) if snapshot else row

    def _input(self, spec: ActionSpec, row: InputRow) -> Input:
        if row.source:
            return Input(row.name, row.tree, is_snapshot=True, size=row.size)
        source = spec.inputs.get(row.name, "")
        if row.tree is None:
            return Input(row.name, url=source, size=row.size)
        return Input(row.name, row.tree, is_snapshot=bool(SNAPSHOT_INPUT.fullmatch(source)), size=row.size)

    def left_without(self, source: Action, dependents: Iterable[Action]) -> list[Action]:
        """Find those that were to read the outputs of an action which has succeeded without any."""
        if self._references.snapshot(source.id):
            return []
        readers = self._references.awaiting_outputs(source.id)
        return [dependent for dependent in dependents if dependent.id in readers] if readers else []


def check_input_count(count: int) -> None:
    if count > MOST_INPUTS:
        message = f"they name {count} actions and sources, and the limit is {MOST_INPUTS}; use fewer"
        raise InvalidFields([(("inputs",), message)])


def describe_no_outputs(source: str) -> str:
    return f"{source} kept no outputs; list them in its `outputs`, or write them to $RAYFLEET_OUTPUT_DIR"


def _tree_of(source: str) -> str | None:
    match = UPLOADED_INPUT.fullmatch(source) or SNAPSHOT_INPUT.fullmatch(source)
    return match[1] if match else None


def _bad_input(name: str, problem: str) -> InvalidFields:
    return InvalidFields([(("inputs", name), problem)])
