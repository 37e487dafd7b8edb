"""What users read of the scheduler.

An answer that grows with the fleet, the queue or the history is made in steps. A request runs those with
`in_turns`, so that it holds up no other. The method of the same name without `_in_steps` does all at once.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rayfleet.errors import NotFound
from rayfleet.planning.steps import Steps, finish
from rayfleet.protocol.views import (
    ENDED_STATES,
    LIVE_STATES,
    ActionView,
    CostView,
    DryRunView,
    EventView,
    LeaseView,
    NodeTypeView,
    NodeView,
    SampleView,
    SlowedView,
    State,
)
from rayfleet.specs.gpu_ids import wants_indexes
from rayfleet_actors.head.scheduler.actions.intake import Origin
from rayfleet_actors.head.scheduler.actions.keeping import standing_failure
from rayfleet_actors.head.scheduler.transactions import Transactions
from rayfleet_actors.head.scheduler.views.actions import action_view, describe_state
from rayfleet_actors.head.scheduler.views.families import add_parts, describe_workers
from rayfleet_actors.head.scheduler.views.node_types import node_type_views
from rayfleet_actors.head.scheduler.views.nodes import node_views
from rayfleet_actors.head.scheduler.views.preview import preview
from rayfleet_actors.head.scheduler.views.slowed import slowed_view
from rayfleet_actors.head.store import billing
from rayfleet_actors.head.store.records import Action
from rayfleet_actors.protocol.messages import Submitter


class Reading(Transactions):
    def _find(self, reference: str) -> Action:
        actions = self._parts.actions
        action = actions.live.get(reference) or actions.find(self._books.history.resolve(reference))
        if action is None:
            raise NotFound(f"There is no action {reference!r}.")
        return action

    def id_of(self, reference: str) -> str:
        """Find the id that a reference means, without loading the action."""
        return reference if reference in self._parts.actions.live else self._books.history.resolve(reference)

    def live_state(self, id: str) -> State | None:
        """Give a live action's state, or None for any other. It reads nothing from the store."""
        action = self._parts.actions.live.get(id)
        return action.state if action else None

    def _view(self, action: Action) -> ActionView:
        snapshot = self._books.references.snapshot(action.id)
        view = action_view(action, self._books.history, self._clock(), snapshot)
        if action.state == "pending":
            view["reason_code"], view["reason"] = self._parts.queue.explain(action)
        view["slowed"] = self._slowed(action)
        add_parts(
            view, action, self.store, self._clock(), self._parts.actions.find, self._parts.queue.explain
        )
        return view

    def _slowed(self, action: Action) -> SlowedView | None:
        return slowed_view(action, self._books.contacts.get(action.placed.node)) if action.placed else None

    def action(self, id: str) -> ActionView:
        return self._view(self._find(id))

    def state(self, id: str) -> tuple[State, int]:
        """Give an action's state and the number of its attempt. It is much cheaper than the whole view."""
        action = self._find(id)
        return action.state, action.number

    def is_kept(self, id: str) -> bool:
        """Say whether its command has failed for good, though the attempt is still open."""
        attempt = self._find(id).placed
        return bool(attempt and standing_failure(attempt))

    def actions(self, *filters: Any, **more: Any) -> list[ActionView]:
        return finish(self.actions_in_steps(*filters, **more))

    def actions_in_steps(
        self,
        states: Sequence[str] = (),
        labels: Mapping[str, str] | None = None,
        name: str | None = None,
        project: str | None = None,
        service: str | None = None,
        limit: int = 1000,
        after: str | None = None,
    ) -> Steps[list[ActionView]]:
        columns = {"name": name, "project": project, "service": service}
        views: list[ActionView] = []
        while len(views) < limit:  # a short page means the last, so those that have moved on are made up for
            wanted = limit - len(views)
            ids = yield from self._books.history.select(states, labels or {}, columns, wanted, after)
            views += yield from self._views(ids, states)
            if len(ids) < wanted:
                break
            after = ids[-1]
        return views

    def newest_actions(self, state: State | None, text: str, limit: int) -> Steps[list[ActionView]]:
        """Show the newest actions whose id, name or project contains `text`."""
        ids = yield from self._books.history.newest(state, text, limit)
        return (yield from self._views(ids, [state] if state else []))

    def _views(self, ids: list[str], states: Sequence[str]) -> Steps[list[ActionView]]:
        """Show these actions, but for any that has left the states, or the history, since it was found."""
        views = []
        for id in ids:
            action = self._parts.actions.find(id)
            if action and (not states or action.state in states):
                views.append(self._view(action))
            yield
        return views

    def is_of_executor(self, id: str) -> bool:
        return self._find(id).of_executor

    def live_replicas(self) -> dict[str, str]:
        """Give the service of each live action that has one, by the action's id."""
        return {id: action.service for id, action in self._parts.actions.live.items() if action.service}

    def counts(self) -> dict[State, int]:
        counts = self._books.history.counts()
        return {state: counts.get(state, 0) for state in (*LIVE_STATES, *ENDED_STATES)}

    def why(self, id: str) -> str:
        action = self._find(id)
        queue = self._parts.queue
        if action.state == "pending":
            _, sentence = queue.explain(action)
            return sentence
        sentence = describe_state(action, self._slowed(action))
        if action.placed and action.placed.crew:
            sentence += f" {describe_workers(self._parts.actions.workers(action.id), queue)}"
        for rank in self._parts.actions.ranks(action):
            if rank is not action and rank.placed and rank.placed.kept_until:
                return f"{sentence} Its rank {rank.rank} {rank.reason}."
        return sentence

    def samples(self, id: str) -> list[SampleView]:
        action = self._find(id)
        return action.placed.samples if action.placed else self._books.history.samples(action.id)

    def lease(self, id: str) -> LeaseView:
        action = self._find(id)
        node = self._parts.nodes.on(action.placed.node) if action.placed else None
        placed = self._parts.seen.claims.get(node.claim) if node else None
        view = self._view(action)
        if node is None or placed is None or action.attempt is None or action.state != "running":
            return LeaseView(action=view, claim=None, claim_id=None, cuda_indexes=None, variables={})
        return LeaseView(
            action=view,
            claim=node.claim,
            claim_id=placed.id,
            cuda_indexes=self._cuda_indexes(action),
            variables=action.attempt.env,
        )

    def _cuda_indexes(self, action: Action) -> list[int] | None:
        """Number a placed action's cards, unless it is to have UUIDs or their numbers are not certain."""
        assert action.placed
        uuids = [piece["uuid"] for piece in action.placed.slices]
        status = self._books.contact(action.placed.node).status
        if not (status and wants_indexes(action.spec.gpu_ids or self._books.config.settings.gpu_ids, uuids)):
            return None
        known = {card.uuid: card.cuda_index for card in status.cards if card.cuda_index is not None}
        return [known[uuid] for uuid in uuids] if known.keys() >= set(uuids) else None

    def nodes(self) -> list[NodeView]:
        return finish(self.nodes_in_steps())

    def nodes_in_steps(self) -> Steps[list[NodeView]]:
        return node_views(self._books, self._parts.nodes, self._parts.seen)

    def node_types(self, nodes: list[NodeView] | None = None) -> list[NodeTypeView]:
        """Show the types on offer. Give the `nodes` if they are at hand."""
        nodes = self.nodes() if nodes is None else nodes
        return node_type_views(self._books, self._parts.seen.refusals(), nodes)

    def cost(self, by: str = "action", since: float | None = None) -> CostView:
        return finish(self.cost_in_steps(by, since))

    def cost_in_steps(self, by: str, since: float | None) -> Steps[CostView]:
        return billing.cost_view(self.store, self._clock(), by, since)

    def check(self, specs: Sequence[object]) -> None:
        """Refuse a batch as a dry run would, without working out what it would launch."""
        finish(self._parts.intake.batch(specs, Origin(None, Submitter()), unsent={}))

    def dry_run(
        self, specs: Sequence[object], tree_sizes: Mapping[str, int] | None = None, user: str | None = None
    ) -> DryRunView:
        return finish(self.dry_run_in_steps(specs, tree_sizes or {}, user))

    def dry_run_in_steps(
        self, specs: Sequence[object], tree_sizes: Mapping[str, int], user: str | None
    ) -> Steps[DryRunView]:
        """Say what a batch would do. `tree_sizes` has the bytes of the inputs that are yet to be uploaded."""
        batch = yield from self._parts.intake.batch(specs, Origin(user, Submitter()), unsent=tree_sizes)
        return (yield from preview(self._books, self._parts.actions, self._parts.queue, batch))

    def events(self, after: int, limit: int = 1000) -> list[EventView]:
        return self._books.history.events(self.config.cluster, after, limit)

    def last_event(self) -> int:
        return self._books.history.last_event()
