"""Makes every change of an action or an attempt. Other modules decide on a change, and ask for it here.

When a cluster is shut down there is no scheduler, so `store.shutdown` stops the actions in the saved store.
"""

from collections.abc import Mapping
from functools import lru_cache
from types import MappingProxyType

from rayfleet.planning.pricing.cost import attempt_cost
from rayfleet.protocol.views import ENDED_STATES, EndingCode, LossView, ReasonCode, SampleView
from rayfleet.specs.action import ActionSpec
from rayfleet_actors.head.scheduler.actions import telling
from rayfleet_actors.head.scheduler.actions.keeping import describe_keeping
from rayfleet_actors.head.scheduler.actions.transitions import Trigger, next_state
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store import families
from rayfleet_actors.head.store.ray_records import Crew
from rayfleet_actors.head.store.records import NO_SETBACKS, Action, Attempt, Intent, Kept, Setbacks
from rayfleet_actors.protocol.messages import AttemptStatus

_MOST_SAMPLES = 240


class Actions:
    """Keeps the live actions in memory, and stores, announces and logs each change.

    An action is named in `books.changes` before anything can fail. A rollback reads only those again.
    """

    def __init__(self, books: Books, live: dict[str, Action]) -> None:
        self._books = books
        self._live = live
        self.live: Mapping[str, Action] = MappingProxyType(self._live)
        self._unsaved: dict[str, Action] = {}
        self._group = lru_cache(maxsize=256)(books.history.group)

    def find(self, id: str) -> Action | None:
        return self._live.get(id) or self._unsaved.get(id) or self._books.history.get(id)

    def members(self, action: Action) -> list[Action]:
        """List its group in order of rank, or itself alone."""
        if action.group_id is None:
            return [action]
        found = (action if id == action.id else self.find(id) for id in self._group(action.group_id))
        # A restored head stores the ranks in the order in which it hears of them.
        return sorted(filter(None, found), key=lambda member: member.rank or 0)

    def ranks(self, action: Action) -> list[Action]:
        """List all that `nodes` has made of one submission, or itself alone."""
        return [action] if action.rank is None else self.members(action)

    def workers(self, parent: str | None = None) -> list[Action]:
        """List the live workers of one action's Ray clusters, or of all."""
        ids = families.live_workers(self._books.store, parent)
        return [self._live[id] for id in ids if id in self._live]

    def flush(self) -> None:
        """Write each action that this transaction has changed, once however often it changed."""
        for action in self._unsaved.values():
            self._books.history.save(action)
        self._unsaved.clear()

    # Changes of state.

    def add(self, action: Action, spec: ActionSpec) -> None:
        self._books.changes.actions.add(action.id)
        _assign(action, seq=self._books.history.insert(action, spec))
        self._live[action.id] = action
        self._announce(action)

    def place(self, action: Action, attempt: Attempt) -> None:
        self._move(action, "placed", attempt=attempt)
        self._books.contact(attempt.node).actions[action.id] = action
        if self._books.decisions.wanted:
            holding = telling.holding(attempt)
            self._books.decisions.note(
                f"placed action {action.id} (attempt {action.number}) on {attempt.node}: {holding}"
            )

    def adopt(self, action: Action, known: Action | None) -> None:
        """Take in an action as it was when an earlier head launched it. It replaces a pending record."""
        attempt = action.attempt
        assert attempt is not None
        self._books.changes.actions.add(action.id)
        self._books.decisions.note(f"adopting action {action.id} from {attempt.node}")
        if known:
            _assign(action, seq=known.seq, state=known.state)
            if known.fingerprint == action.fingerprint:  # submitted again, its group has a new id here
                _assign(action, group_id=known.group_id)
            self._books.history.save_spec(action)
        else:
            _assign(action, state="pending", attempt=None, reason_code="submitted")
            self.add(action, action.spec)
        self._group.cache_clear()
        self.place(action, attempt)

    def start(self, action: Action, at: float) -> None:
        attempt = _present_attempt(action)
        if attempt.intent:
            self._move(action, "started", action.reason_code, action.reason)
        else:
            self._move(action, "started")
        _assign(attempt, started_at=at)

    def end(self, action: Action, trigger: Trigger, code: EndingCode, reason: str) -> None:
        self._move(action, trigger, code, reason)
        if self._books.decisions.wanted:
            self._books.decisions.note(f"ended action {action.id} as {action.state} [{code}]: {reason}")

    def queue_again(self, action: Action, trigger: Trigger, code: EndingCode, reason: str) -> None:
        """Make it pending, as its next attempt."""
        self._move(action, trigger, code, reason, number=action.number + 1, attempt=None)
        self._books.decisions.note(
            f"requeued action {action.id} as attempt {action.number} [{code}]: {reason}"
        )

    def _move(
        self,
        action: Action,
        trigger: Trigger,
        code: ReasonCode | None = None,
        reason: str | None = None,
        **fields: object,
    ) -> None:
        state = next_state(action.id, action.state, trigger)
        if state in ENDED_STATES:
            ended_at = self._books.now()
            self._live.pop(action.id, None)
        else:
            ended_at = None
            self._live[action.id] = action
        _assign(action, state=state, reason_code=code, reason=reason, ended_at=ended_at, **fields)
        self._save(action)
        self._announce(action)

    def _announce(self, action: Action) -> None:
        if action.parent:
            self._books.changes.actions.add(action.parent)  # a wait for it is one for its parts too
        self._books.announce("action.state", action.id, telling.event_data(action))

    def _save(self, action: Action) -> None:
        self._unsaved[action.id] = action
        self._books.changes.actions.add(action.id)

    # Changes of the present attempt.

    def add_variables(self, action: Action, variables: Mapping[str, str]) -> None:
        attempt = _present_attempt(action)
        _assign(attempt, env={**attempt.env, **variables})
        self._save(action)

    def set_crew(self, action: Action, crew: Crew) -> None:
        _assign(_present_attempt(action), crew=crew)
        self._save(action)

    def take_status(self, action: Action, status: AttemptStatus, notices: list[str]) -> None:
        """Take in what its agent has measured. The agent repeats it, so most of it is not saved at once."""
        attempt = _present_attempt(action)
        if status.container != attempt.container or status.ports != attempt.ports:
            self._save(action)
        if status.unsaved_until and not attempt.unsaved_until:
            self._announce_unsaved(action, status)
        _assign(
            attempt,
            gpu_limit=status.gpu_limit or attempt.gpu_limit,
            wanted_mib=status.wanted_mib or attempt.wanted_mib,
            container=status.container,
            ports=status.ports,
            healthy=status.healthy,
            progress=status.progress or attempt.progress,
            notices=notices,
            unsaved_until=status.unsaved_until,
            usage=status.usage,
            used_by_card=status.used_by_card,
            peak=status.peak or attempt.peak,
        )
        if status.usage and status.phase == "running":
            _add_sample(attempt.samples, SampleView(at=self._books.now(), usage=status.usage))
        self._books.changes.actions.add(action.id)

    def _announce_unsaved(self, action: Action, status: AttemptStatus) -> None:
        node = _present_attempt(action).node
        data = {
            "attempt": action.number,
            "node": node,
            "until": status.unsaved_until,
            "reason": status.reason,
        }
        self._books.announce("action.unsaved", action.id, data)
        self._books.decisions.note(f"keeping {node} for the outputs of action {action.id}: {status.reason}")
        self._save(action)

    def show_activity(self, action: Action, activity: str | None) -> None:
        """Show what its agent is busy with, such as a pull, unless the action is being stopped."""
        attempt = _present_attempt(action)
        if not (attempt.intent or attempt.kept) or attempt.unsaved_until:
            self._books.changes.actions.add(action.id)
            _assign(action, reason=activity)

    def keep(self, action: Action, kept: Kept) -> None:
        """Record that its attempt has failed, and is kept open."""
        attempt = _present_attempt(action)
        _assign(attempt, kept=kept, exit_code=kept["exit_code"])
        _assign(action, reason_code=kept["code"], reason=describe_keeping(action.id, kept))
        self._save(action)
        facts = {"until": kept["until"], "reason": kept["reason"], "exit_code": kept["exit_code"]}
        self._books.announce(
            "action.kept", action.id, {"attempt": action.number, "node": attempt.node, **facts}
        )
        self._books.decisions.note(f"keeping action {action.id} open [{kept['code']}]: {kept['reason']}")

    def give_up_outputs(self, action: Action) -> None:
        """Record that its node is not to be kept for outputs that cannot be saved."""
        _assign(_present_attempt(action), discard=True)
        self._save(action)
        self._books.decisions.note(f"giving up any unsaved outputs of action {action.id}, on request")

    def count_loss(self, action: Action) -> None:
        """Record the work that its attempt has done since it last saved its outputs."""
        attempt = _present_attempt(action)
        if attempt.started_at is None or action.lease or attempt.kept:
            return
        self._save(action)
        saved = self._books.references.snapshot(action.id)
        safe_until = saved.taken_at if saved and saved.attempt == attempt.number else attempt.started_at
        seconds = max(self._books.now() - safe_until, 0.0)
        cost = attempt_cost(attempt.price, attempt.share, seconds)
        _assign(attempt, lost=LossView(seconds=seconds, cost=cost))

    def interrupt(self, action: Action, intent: Intent, code: EndingCode, reason: str) -> None:
        """Record that its attempt is to be stopped, and what follows then."""
        attempt = _present_attempt(action)
        _assign(attempt, intent=intent, reason_code=code, reason=reason)
        _assign(action, reason_code=code, reason=f"stopping: {reason}")
        self._save(action)
        self._books.decisions.note(f"stopping action {action.id} on {attempt.node} [{code}]: {reason}")

    def close_attempt(
        self, action: Action, intent: Intent | None, code: EndingCode, reason: str, exit_code: int | None
    ) -> None:
        """Record the end of its attempt and free what that held. The action's own state changes next."""
        self._save(action)
        books = self._books
        attempt = _present_attempt(action)
        now = books.now()
        _assign(attempt, intent=intent, reason_code=code, reason=reason, exit_code=exit_code, ended_at=now)
        _assign(attempt, unsaved_until=None)
        _assign(action, same_container=action.same_container and intent == "restart")
        books.history.save_attempt(action.id, attempt)
        books.planner.release(action.id, books.clock.steady())
        contact = books.contact(attempt.node)
        del contact.actions[action.id]
        contact.activities.pop(action.key, None)
        contact.busy_at = books.clock.steady()

    # Changes that shape the next attempt.

    def replace_spec(self, action: Action, spec_json: str, same_container: bool, changed: bool) -> None:
        self._save(action)
        grown_mib = None if changed else action.grown_mib
        _assign(action, spec_json=spec_json, same_container=same_container, grown_mib=grown_mib)
        self._books.history.save_spec(action)

    def skip_number(self, action: Action, used: int) -> None:
        """Number a pending action's attempt past one that a node would refuse to start again."""
        _assign(action, number=max(action.number, used + 1))
        self._save(action)

    def use_retry(self, action: Action) -> None:
        _assign(action, retries_used=action.retries_used + 1)
        self._save(action)

    def forget_failures(self, action: Action) -> None:
        _assign(action, retries_used=0, quick_ends=0, not_before=0.0, setbacks=NO_SETBACKS)
        self._save(action)

    def note_setbacks(self, action: Action, setbacks: Setbacks) -> None:
        _assign(action, setbacks=setbacks)
        self._save(action)

    def pause(self, action: Action, quick_ends: int, until: float) -> None:
        _assign(action, quick_ends=quick_ends, not_before=until)
        self._save(action)

    def grow(self, action: Action, mib: int) -> None:
        _assign(action, grown_mib=mib)
        self._save(action)


def _assign(record: Action | Attempt, **fields: object) -> None:
    """Change a frozen record. It is done in place, as the queue and the contacts share the one object."""
    for name, value in fields.items():
        object.__setattr__(record, name, value)


def _present_attempt(action: Action) -> Attempt:
    attempt = action.placed
    assert attempt is not None, f"action {action.id} is not placed"
    return attempt


def _add_sample(samples: list[SampleView], sample: SampleView) -> None:
    """Keep a bounded, evenly spaced series however long the attempt runs."""
    if samples:
        spacing = (sample["at"] - samples[0]["at"]) / _MOST_SAMPLES
        if sample["at"] - samples[-1]["at"] < spacing:
            return
    samples.append(sample)
    if len(samples) > _MOST_SAMPLES:
        del samples[1::2]
