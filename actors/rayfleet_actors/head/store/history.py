"""Reads and writes actions, attempts and events in the store.

A row that cannot be read never raises. It is logged, and a stand-in is made from its columns.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from rayfleet.errors import Conflict, NotFound
from rayfleet.planning.pricing.cost import attempt_cost
from rayfleet.planning.steps import Steps
from rayfleet.protocol.views import LIVE_STATES, EventView, SampleView, State
from rayfleet.specs.action import ActionSpec
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.naming import own_first
from rayfleet_actors.head.store.records import Action, Attempt
from rayfleet_actors.head.store.rows import LABELS, ActionRow, AttemptRow, json_field, valid_json

EVENT_VERSION = 1
_PAGE = 2000
_STRETCH = 500  # actions that one step of a search looks at
_SHORTEST_PREFIX = 4
_UNREADABLE = (ValueError, TypeError, LookupError)  # not JSON, or JSON of the wrong shape

_WITH_PRESENT_ATTEMPT = f"""
    SELECT seq, id, spec, actions.record, attempts.record FROM actions LEFT JOIN attempts
    ON attempts.action = id AND attempts.number = {json_field("actions.record", "number")}
"""
_ACTION_ROW = f"SELECT {', '.join(ActionRow._fields)} FROM actions WHERE seq = ?"
_LATEST_ATTEMPT_ROWS = f"""
    SELECT {", ".join(AttemptRow._fields)} FROM attempts WHERE action = ? ORDER BY number DESC LIMIT ?
"""


class History:
    def __init__(self, store: Store) -> None:
        self._store = store

    # Writing actions and attempts.

    def insert(self, action: Action, spec: ActionSpec) -> int:
        """Store a new action, and return its place in the order of submission."""
        return self._store.write(
            "INSERT INTO actions (id, name, project, service, group_id, parent, code, state, spec, record) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                action.id,
                spec.name,
                spec.project,
                action.service,
                action.group_id,
                action.parent,
                spec.code,
                action.state,
                action.spec_json,
                action.dump(),
            ),
        )

    def save_spec(self, action: Action) -> None:
        spec = action.spec
        self._store.write(
            "UPDATE actions SET name = ?, project = ?, group_id = ?, code = ?, spec = ? WHERE seq = ?",
            (spec.name, spec.project, action.group_id, spec.code, action.spec_json, action.seq),
        )

    def save(self, action: Action) -> None:
        self._store.write(
            "UPDATE actions SET state = ?, ended_at = ?, record = ? WHERE seq = ?",
            (action.state, action.ended_at, action.dump(), action.seq),
        )
        if action.placed:
            self.save_attempt(action.id, action.placed)

    def save_attempt(self, action: str, attempt: Attempt) -> None:
        has_final_samples = attempt.ended_at is not None and attempt.samples
        self._store.write(
            "REPLACE INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                action,
                attempt.number,
                attempt.node,
                attempt.placed_at,
                attempt.ended_at,
                attempt.share,
                attempt.whole_share,
                attempt.price,
                attempt.dump(),
                json.dumps(attempt.samples) if has_final_samples else None,
            ),
        )

    # Loading them.

    def get(self, id: str) -> Action | None:
        rows = self._store.rows(f"{_WITH_PRESENT_ATTEMPT} WHERE id = ?", (id,))
        return self._load_action(*rows[0]) if rows else None

    def has(self, id: str) -> bool:
        return bool(self._store.rows("SELECT 1 FROM actions WHERE id = ?", (id,)))

    def live(self) -> Iterator[Action]:
        sql = f"{_WITH_PRESENT_ATTEMPT} WHERE state = ? AND seq > ? ORDER BY seq LIMIT {_PAGE}"
        for state in LIVE_STATES:
            last_seq = 0
            while page := self._store.rows(sql, (state, last_seq)):
                yield from (self._load_action(*row) for row in page)
                last_seq = page[-1][0]

    def placed(self) -> list[str]:
        return self._ids("SELECT id FROM actions WHERE state IN ('starting', 'running') ORDER BY seq", ())

    def attempts(self, action: str, most: int) -> list[Attempt]:
        """Load an action's latest attempts, oldest first."""
        rows = self._store.rows(_LATEST_ATTEMPT_ROWS, (action, most))
        return [self._load_attempt(action, AttemptRow(*row)) for row in reversed(rows)]

    def _load_action(self, seq: int, id: str, spec: str, record: str, attempt_record: str | None) -> Action:
        action = self._action_or_stand_in(seq, spec, record, attempt_record)
        # The column is unique, while a bad record could name another action and take its place.
        return action if action.id == id else replace(action, id=id)

    def _action_or_stand_in(self, seq: int, spec: str, record: str, attempt_record: str | None) -> Action:
        try:
            return Action.load(seq, spec, record, attempt_record)
        except _UNREADABLE as error:
            row = ActionRow(*self._store.rows(_ACTION_ROW, (seq,))[0])
            self._store.report_unreadable(f"a record of the action {row.id}", error)
            latest = self.attempts(row.id, 1)
            return Action.stand_in(row, latest[0] if latest else None)

    def _load_attempt(self, action: str, row: AttemptRow) -> Attempt:
        try:
            return Attempt.load(row.record)
        except _UNREADABLE as error:
            self._store.report_unreadable(f"attempt {row.number} of the action {action}", error)
            return Attempt.stand_in(row)

    def samples(self, action: str) -> list[SampleView]:
        sql = "SELECT samples FROM attempts WHERE action = ? ORDER BY number DESC LIMIT 1"
        rows = self._store.rows(sql, (action,))
        if not rows or not rows[0][0]:
            return []
        samples: list[SampleView] = self._load_json(rows[0][0], list, f"the samples of the action {action}")
        return samples

    def _load_json(self, text: str, kind: type, what: str) -> Any:
        """Load a list or a dict, or give an empty one if it cannot be read."""
        try:
            value = json.loads(text)
            if not isinstance(value, kind):
                raise ValueError(f"it is no {kind.__name__}")
        except ValueError as error:
            self._store.report_unreadable(what, error)
            return kind()
        return value

    # Finding them.

    def resolve(self, reference: str) -> str:
        """Find the id meant by an id, a name or the start of an id."""
        if not reference.isprintable():
            raise NotFound(f"There is no action {reference[:100]!a}.")
        if self.has(reference):
            return reference
        found = self._named(reference) or self._starting_with(reference)
        if not found:
            raise NotFound(f"There is no action {reference[:100]!r}. `rayfleet ps -a` lists them.")
        if len(found) > 1:
            raise Conflict(f"{reference!r} fits several actions ({', '.join(found)}); give a whole id.")
        return found[0]

    def resolve_for(self, reference: str, user: str | None) -> str:
        """Find the id that a user means. Their own actions come first."""
        return self.resolve(own_first(self._store, reference, user))

    def _named(self, name: str) -> list[str]:
        """Find the live actions of this name, or else the latest one."""
        live = "SELECT id FROM actions INDEXED BY actions_live_by_name WHERE name = ? AND ended_at IS NULL"
        any_state = "SELECT id FROM actions INDEXED BY actions_by_name WHERE name = ?"
        found = self._ids(f"{live} LIMIT 3", (name,))
        return found or self._ids(f"{any_state} ORDER BY seq DESC LIMIT 1", (name,))

    def _starting_with(self, prefix: str) -> list[str]:
        if len(prefix) < _SHORTEST_PREFIX:
            return []
        return self._ids("SELECT id FROM actions WHERE id > ? AND id < ? LIMIT 3", (prefix, prefix + "~"))

    def select(
        self,
        states: Sequence[str],
        labels: Mapping[str, str],
        columns: Mapping[str, str | None],
        limit: int,
        after: str | None,
    ) -> Steps[list[str]]:
        """List the ids of the actions that match, oldest first. A column of None matches all."""
        tests = []
        values: list[object] = []
        if states:
            tests.append(f"state IN ({', '.join('?' * len(states))})")
            values += states
        for column, value in columns.items():
            if value is not None:
                tests.append(f"{column} = ?")
                values.append(value)
        for label in labels.items():
            tests.append(f"EXISTS (SELECT 1 FROM json_each({LABELS}) WHERE key = ? AND value = ?)")
            values += label
        return self._search(tests, values, limit, self._stretches(after), "seq")

    def newest(self, state: str | None, text: str, limit: int) -> Steps[list[str]]:
        """List the ids of the actions whose id, name or project contains `text`, newest first."""
        words = "id || ' ' || coalesce(name, '') || ' ' || coalesce(project, '')"
        tests = {f"instr(lower({words}), lower(?))": text}
        if state:
            tests["state = ?"] = state
        return self._search(list(tests), list(tests.values()), limit, reversed(self._stretches()), "seq DESC")

    def _stretches(self, after: str | None = None) -> range:
        """Part the actions that follow this one into stretches, and give the first `seq` of each."""
        ((first, last),) = self._store.rows(
            "SELECT coalesce((SELECT seq + 1 FROM actions WHERE id = ?), (SELECT min(seq) FROM actions)), "
            "(SELECT max(seq) FROM actions)",
            (after,),
        )
        return range(first, last + 1, _STRETCH) if last else range(0)

    def _search(
        self, tests: list[str], values: Sequence[object], limit: int, stretches: Iterable[int], order: str
    ) -> Steps[list[str]]:
        """Look through one stretch after another, since few of very many actions may pass the tests."""
        where = " AND ".join(["seq >= ? AND seq < ?", *tests])
        sql = f"SELECT id FROM actions WHERE {where} ORDER BY {order} LIMIT ?"
        ids: list[str] = []
        for start in stretches:
            ids += self._ids(sql, [start, start + _STRETCH, *values, limit - len(ids)])
            if len(ids) >= limit:
                break
            yield
        return ids

    def stopped_by_others(self) -> list[tuple[str, str]]:
        """Pair each action that was stopped because of a dependency with each of its dependencies."""
        return self._store.rows(
            f"SELECT actions.id, value FROM actions, json_each({valid_json('record')}, '$.after') "
            f"WHERE state = 'stopped' AND {json_field('record', 'reason_code')} IN (?, ?) ORDER BY seq",
            ("dependency_failed", "dependency_stopped"),
        )

    def add_namesakes(self, token: str, ids: Iterable[str]) -> None:
        """Store the actions for which a token stands, where it is among an action's `after`."""
        for id in ids:
            self._store.write("REPLACE INTO namesakes VALUES (?, ?)", (id, token))

    def namesakes(self, token: str) -> dict[str, State]:
        """Give the stored state of each action for which a token stands, in order of submission."""
        sql = "SELECT id, state FROM namesakes CROSS JOIN actions ON id = action WHERE token = ? ORDER BY seq"
        return dict(self._store.rows(sql, (token,)))

    def token_of(self, action: str) -> str | None:
        rows = self._store.rows("SELECT token FROM namesakes WHERE action = ?", (action,))
        return rows[0][0] if rows else None

    def group(self, group_id: str) -> list[str]:
        return self._ids("SELECT id FROM actions WHERE group_id = ? ORDER BY seq", (group_id,))

    def _ids(self, sql: str, values: Sequence[object]) -> list[str]:
        return [id for (id,) in self._store.rows(sql, values)]

    # Summing up.

    def counts(self) -> dict[str, int]:
        return dict(self._store.rows("SELECT state, actions FROM state_counts WHERE actions > 0"))

    def cost(self, action: str, now: float) -> float | None:
        """Add up an action's share of each node's price, over all attempts. None if a price is unknown."""
        rows = self._store.rows(
            "SELECT price, share, coalesce(ended_at, ?) - placed_at FROM attempts WHERE action = ?",
            (now, action),
        )
        costs = [attempt_cost(*row) for row in rows]
        return None if None in costs else sum(cost or 0.0 for cost in costs)

    # Events.

    def add_event(self, at: float, type: str, subject: str, data: Mapping[str, Any]) -> None:
        self._store.write(
            "INSERT INTO events (at, type, subject, data) VALUES (?, ?, ?, ?)",
            (at, type, subject, json.dumps(data)),
        )

    def events(self, cluster: str, after: int, limit: int) -> list[EventView]:
        sql = "SELECT number, at, type, subject, data FROM events WHERE number > ? ORDER BY number LIMIT ?"
        return [
            EventView(
                version=EVENT_VERSION,
                number=number,
                at=at,
                cluster=cluster,
                type=type,
                subject=subject,
                data=self._load_json(data, dict, f"the data of event {number}"),
            )
            for number, at, type, subject, data in self._store.rows(sql, (after, limit))
        ]

    def last_event(self) -> int:
        return int(self._store.rows("SELECT coalesce(max(number), 0) FROM events")[0][0])
