"""Reads and writes actions, attempts and events in the store."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rayfleet.errors import Conflict, NotFound
from rayfleet.planning.pricing.cost import attempt_cost
from rayfleet.protocol.views import LIVE_STATES, EventView, SampleView
from rayfleet.specs.action import ActionSpec
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.records import Action, Attempt

EVENT_VERSION = 1
_PAGE = 2000
_SHORTEST_PREFIX = 4
_SELECT = """
    SELECT seq, spec, actions.record, attempts.record FROM actions LEFT JOIN attempts
    ON attempts.action = id AND attempts.number = json_extract(actions.record, '$.number')
"""


class History:
    def __init__(self, store: Store) -> None:
        self._store = store

    def insert(self, action: Action, spec: ActionSpec) -> None:
        action.seq = self._store.write(
            "INSERT INTO actions (id, name, project, service, group_id, code, state, spec, record) "
            "VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                *(action.id, spec.name, spec.project, action.service, action.group_id, spec.code),
                *(action.state, action.spec_json, action.dump()),
            ),
        )

    def save_spec(self, action: Action) -> None:
        spec = action.spec
        self._store.write(
            "UPDATE actions SET name = ?, project = ?, code = ?, spec = ? WHERE seq = ?",
            (spec.name, spec.project, spec.code, action.spec_json, action.seq),
        )

    def save(self, action: Action) -> None:
        self._store.write(
            "UPDATE actions SET state = ?, ended_at = ?, record = ? WHERE seq = ?",
            (action.state, action.ended_at, action.dump(), action.seq),
        )
        if action.placed:
            self.save_attempt(action.id, action.placed)

    def save_attempt(self, action: str, attempt: Attempt) -> None:
        samples = json.dumps(attempt.samples) if attempt.ended_at is not None and attempt.samples else None
        self._store.write(
            "REPLACE INTO attempts VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            (
                *(action, attempt.number, attempt.node, attempt.placed_at, attempt.ended_at),
                *(attempt.share, attempt.whole_share, attempt.price, attempt.dump(), samples),
            ),
        )

    def get(self, id: str) -> Action | None:
        rows = self._store.rows(f"{_SELECT} WHERE id = ?", (id,))
        return Action.load(*rows[0]) if rows else None

    def live(self) -> Iterator[Action]:
        for state in LIVE_STATES:
            last = 0
            while page := self._store.rows(
                f"{_SELECT} WHERE state = ? AND seq > ? ORDER BY seq LIMIT {_PAGE}", (state, last)
            ):
                yield from (Action.load(*row) for row in page)
                last = page[-1][0]

    def resolve(self, reference: str) -> str:
        """The id meant by an id, a name or the start of an id. Of namesakes, the only live or the latest."""
        rows = self._store.rows
        if not reference.isprintable():
            raise NotFound(f"There is no action {reference[:100]!a}.")
        if rows("SELECT 1 FROM actions WHERE id = ?", (reference,)):
            return reference
        named = "SELECT id FROM actions INDEXED BY actions_by_name WHERE name = ?"
        found = rows(f"{named} AND ended_at IS NULL LIMIT 3", (reference,))
        found = found or rows(f"{named} ORDER BY seq DESC LIMIT 1", (reference,))
        if not found and len(reference) >= _SHORTEST_PREFIX:
            found = rows(
                "SELECT id FROM actions WHERE id > ? AND id < ? LIMIT 3", (reference, reference + "~")
            )
        if not found:
            raise NotFound(f"There is no action {reference[:100]!r}. `rayfleet ps -a` lists them.")
        if len(found) > 1:
            ids = ", ".join(id for (id,) in found)
            raise Conflict(f"{reference!r} fits several actions ({ids}); give a whole id.")
        return str(found[0][0])

    def select(
        self,
        states: Sequence[str],
        labels: Mapping[str, str],
        columns: Mapping[str, str | None],
        limit: int,
        after: str | None,
    ) -> list[str]:
        """Ids, oldest first."""
        values: list[object] = [after]
        tests = ["seq > coalesce((SELECT seq FROM actions WHERE id = ?), 0)"]
        if states:
            tests.append(f"state IN ({', '.join('?' * len(states))})")
            values += states
        for column, value in columns.items():
            if value is not None:
                tests.append(f"{column} = ?")
                values.append(value)
        for pair in labels.items():
            tests.append("EXISTS (SELECT 1 FROM json_each(spec, '$.labels') WHERE key = ? AND value = ?)")
            values += pair
        sql = f"SELECT id FROM actions WHERE {' AND '.join(tests)} ORDER BY seq LIMIT ?"
        return [id for (id,) in self._store.rows(sql, [*values, limit])]

    def newest(self, state: str | None, text: str, limit: int) -> list[str]:
        """Ids of those whose id, name or project holds `text`, newest first."""
        rows = self._store.rows(
            f"SELECT id FROM actions WHERE {'state = ?1' if state else '?1 IS NULL'} "
            "AND instr(lower(id || ' ' || coalesce(name, '') || ' ' || coalesce(project, '')), lower(?2)) "
            "ORDER BY seq DESC LIMIT ?3",
            (state, text, limit),
        )
        return [id for (id,) in rows]

    def group(self, group_id: str) -> list[str]:
        rows = self._store.rows("SELECT id FROM actions WHERE group_id = ? ORDER BY seq", (group_id,))
        return [id for (id,) in rows]

    def counts(self) -> dict[str, int]:
        return dict(self._store.rows("SELECT state, count(*) FROM actions GROUP BY state"))

    def attempts(self, action: str, most: int) -> list[Attempt]:
        sql = "SELECT record FROM attempts WHERE action = ? ORDER BY number DESC LIMIT ?"
        return [Attempt.load(record) for (record,) in reversed(self._store.rows(sql, (action, most)))]

    def cost(self, action: str, now: float) -> float | None:
        """Its share of each node's price, over all attempts; None if a price is unknown."""
        rows = self._store.rows(
            "SELECT price, share, coalesce(ended_at, ?) - placed_at FROM attempts WHERE action = ?",
            (now, action),
        )
        costs = [attempt_cost(*row) for row in rows]
        return None if None in costs else sum(cost or 0.0 for cost in costs)

    def samples(self, action: str) -> list[SampleView]:
        sql = "SELECT samples FROM attempts WHERE action = ? ORDER BY number DESC LIMIT 1"
        rows = self._store.rows(sql, (action,))
        return json.loads(rows[0][0]) if rows and rows[0][0] else []

    def code_in_use(self) -> set[str]:
        return {code for (code,) in self._store.rows("SELECT DISTINCT code FROM actions WHERE code NOT NULL")}

    def add_event(self, at: float, type: str, subject: str, data: Mapping[str, Any]) -> None:
        self._store.write(
            "INSERT INTO events (at, type, subject, data) VALUES (?, ?, ?, ?)",
            (at, type, subject, json.dumps(data)),
        )

    def events(self, cluster: str, after: int, limit: int) -> list[EventView]:
        rows = self._store.rows(
            "SELECT * FROM events WHERE number > ? ORDER BY number LIMIT ?", (after, limit)
        )
        return [
            EventView(
                version=EVENT_VERSION,
                number=number,
                at=at,
                cluster=cluster,
                type=type,
                subject=subject,
                data=json.loads(data),
            )
            for number, at, type, subject, data in rows
        ]

    def last_event(self) -> int:
        return int(self._store.rows("SELECT coalesce(max(number), 0) FROM events")[0][0])
