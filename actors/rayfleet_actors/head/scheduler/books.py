"""The scheduler's memory: a copy of what is live in the store, which can be rebuilt at any moment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from rayfleet.planning.planner import Planner
from rayfleet.protocol.views import ENDED_STATES, State
from rayfleet.specs.action import ActionSpec
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.history import History
from rayfleet_actors.head.store.records import Action, Hold
from rayfleet_actors.protocol.messages import AttemptKey, NodeStatus, Orders


@dataclass
class Contact:
    """What passes between the scheduler and the agent of one node or pool."""

    changed_at: float  # when it was last attached or lost
    busy_at: float  # when it last held an action
    attached: bool = False
    status: NodeStatus | None = None
    orders: Orders = field(default_factory=Orders)  # not yet sent
    actions: dict[str, Action] = field(default_factory=dict)
    strays: set[AttemptKey] = field(default_factory=set)  # live there, but given up here


@dataclass
class Changes:
    actions: set[str] = field(default_factory=set)
    orders_for: set[str] = field(default_factory=set)
    events: bool = False


class Books:
    def __init__(self, config: FleetConfig, store: Store, clock: Callable[[], float]) -> None:
        self.config = config
        self.store = store
        self.now = clock
        self.history = History(store)
        self.planner = Planner(config.catalog, config.max_workers, config.settings)
        self.live = {action.id: action for action in sorted(self.history.live(), key=lambda a: a.seq)}
        self.holds = {key: Hold(**data) for key, data in store.shelf("nodes").items()}
        self.contacts: dict[str, Contact] = {}
        self.changes = Changes()
        self._unsaved: dict[str, Action] = {}
        self._group = lru_cache(maxsize=256)(self.history.group)

    def find(self, id: str) -> Action | None:
        return self.live.get(id) or self._unsaved.get(id) or self.history.get(id)

    def members(self, action: Action) -> list[Action]:
        """Its group in order of rank, or itself alone."""
        if action.group_id is None:
            return [action]
        found = (action if id == action.id else self.find(id) for id in self._group(action.group_id))
        return [member for member in found if member]

    def hold_on(self, machine: str) -> Hold | None:
        return next((hold for hold in self.holds.values() if hold.machine == machine), None)

    def contact(self, node: str) -> Contact:
        if node not in self.contacts:
            self.contacts[node] = Contact(changed_at=self.now(), busy_at=self.now())
        return self.contacts[node]

    def orders(self, node: str) -> Orders:
        """To add to. They are sent only once the change that made them is stored."""
        self.changes.orders_for.add(node)
        return self.contact(node).orders

    def add(self, action: Action, spec: ActionSpec) -> None:
        self.history.insert(action, spec)
        self.live[action.id] = action
        self._announce_state(action)

    def set_state(self, action: Action, state: State, reason: str | None) -> None:
        action.state, action.reason = state, reason
        action.ended_at = self.now() if state in ENDED_STATES else None
        if action.ended_at is None:
            self.live[action.id] = action
        else:
            self.live.pop(action.id, None)
        self.save(action)
        self._announce_state(action)

    def _announce_state(self, action: Action) -> None:
        spec, attempt = action.spec, action.attempt
        data = {
            "state": action.state,
            "reason": action.reason,
            "attempt": action.number,
            "exit_code": attempt and attempt.exit_code,
            "node": attempt and attempt.node,
            "name": spec.name,
            "project": spec.project,
            "labels": spec.labels,
            "user": action.user,
        }
        self.announce("action.state", action.id, data)

    def announce(self, type: str, subject: str, data: Mapping[str, Any]) -> None:
        self.history.add_event(self.now(), type, subject, data)
        self.changes.events = True

    def save(self, action: Action) -> None:
        """Written by `flush`, once however often it changes."""
        self._unsaved[action.id] = action
        self.changes.actions.add(action.id)

    def flush(self) -> None:
        for action in self._unsaved.values():
            self.history.save(action)
        self._unsaved.clear()

    def save_hold(self, hold: Hold) -> None:
        self.holds[hold.key] = hold
        self.store.shelf("nodes").put(hold.key, hold.dump())

    def drop_hold(self, hold: Hold) -> None:
        del self.holds[hold.key]
        self.store.shelf("nodes").delete(hold.key)
