"""Turns the planner's placements into attempts, and into orders for agents."""

from collections.abc import Callable, Sequence
from itertools import count

from rayfleet.errors import Conflict, NotFound
from rayfleet.planning.model import Placement, Request, Slice
from rayfleet.protocol.views import SliceView
from rayfleet_actors.head.scheduler.actions.inputs import InputGone
from rayfleet_actors.head.scheduler.actions.launches import Launches, group_variables
from rayfleet_actors.head.scheduler.actions.lifecycle import Lifecycle
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.actions.queue import Queue
from rayfleet_actors.head.scheduler.actions.reasons import Reason
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.node_records import NodeRecord
from rayfleet_actors.head.store.ray_records import Crew
from rayfleet_actors.head.store.records import Action, Attempt

_FIRST_GROUP_PORT = 30100


class Dispatch:
    def __init__(
        self,
        books: Books,
        actions: Actions,
        queue: Queue,
        lifecycle: Lifecycle,
        launches: Launches,
        node_on: Callable[[str], NodeRecord | None],
    ) -> None:
        self._books = books
        self._actions = actions
        self._queue = queue
        self._lifecycle = lifecycle
        self._launches = launches
        self._node_on = node_on

    def restore(self, action: Action, attempt: Attempt) -> None:
        """Book again, after a restart, what a stored attempt holds."""
        if attempt.node not in self._books.config.pools:
            self.rebook(self._queue.request(action, action.spec, attempt.need), attempt)

    def rebook(self, request: Request, attempt: Attempt) -> None:
        slices = [Slice(each["uuid"], each["index"], each["memory_mib"]) for each in attempt.slices]
        self._books.planner.restore(request, attempt.node, slices)

    def place(self) -> None:
        """Start all that can start now. Every transaction ends with this."""
        self._lifecycle.settle()
        if self._books.pauses:
            return
        self._queue.let_clusters_pass()
        self._rule_out_the_impossible()
        round = self._books.planner.place(self._books.clock.steady())
        self._queue.touched.update(placement.id for placement in round.placements)
        placed = [self._place_on_node(placement) for placement in round.placements]
        placed += self._place_in_pools()
        one_of_each_group = {action.group_id: action for action in placed if action.group_id}
        for action in one_of_each_group.values():
            self._introduce(self._actions.members(action))
        for action in placed:
            self.launch(action)
        for preemption in round.preemptions:
            victim = self._actions.live[preemption.id]
            self._lifecycle.interrupt(victim, "requeue", Reason("preempted", preemption.reason))
        self._lifecycle.settle()

    def _rule_out_the_impossible(self) -> None:
        impossible = self._books.planner.impossible()
        self._queue.touched.update(impossible)
        for id, sentence in impossible.items():
            action = self._actions.live[id]
            # The planner takes a node that is only stopped for gone, but that may come back.
            if self._node_on(self._queue.pinned.get(id, "")) and action.state == "pending":
                self._lifecycle.readmit(action)
            else:
                self._lifecycle.interrupt(action, "fail", Reason("impossible", sentence))
        self._lifecycle.settle()

    def _place_on_node(self, placement: Placement) -> Action:
        action = self._actions.live[placement.id]
        node = self._node_on(placement.node)
        assert node is not None
        type = self._books.config.catalog.get(node.type)
        attempt = Attempt(
            action.number,
            placement.node,
            self._books.now(),
            self._queue.planned_need(action.id),
            [SliceView(uuid=each.uuid, index=each.index, memory_mib=each.mib) for each in placement.slices],
            placement.share,
            placement.whole_share,
            price=type.price if type else None,
            simulated=bool(type and type.simulated and placement.slices),
            spot=bool(type and type.spot),
            placement_note=placement.note,
            crew=Crew() if action.spec.ray else None,
        )
        self._begin(action, attempt)
        return action

    def _place_in_pools(self) -> list[Action]:
        placed = []
        for action in list(self._queue.for_pools.values()):
            pool = action.spec.pool
            if pool and pool in self._books.config.pools:
                need = self._queue.need(action, action.spec)
                self._begin(action, Attempt(action.number, pool, self._books.now(), need))
                placed.append(action)
            else:
                reason = Reason("pool_removed", f"the cluster file no longer has the pool {pool}")
                self._lifecycle.interrupt(action, "fail", reason)
        return placed

    def _begin(self, action: Action, attempt: Attempt) -> None:
        self._queue.forget(action.id)
        self._actions.place(action, attempt)

    def _introduce(self, group: Sequence[Action]) -> None:
        """Tell the members of a group, which are all placed, how to find each other."""
        first = group[0].attempt
        assert first is not None
        node = self._node_on(first.node)
        port = self._free_group_port()
        for rank, member in enumerate(group):
            self._actions.add_variables(
                member, group_variables(rank, len(group), str(node and node.ip), port)
            )

    def _free_group_port(self) -> str:
        taken = {
            attempt.env.get("RAYFLEET_GROUP_PORT")
            for contact in self._books.contacts.values()
            for _, attempt in contact.attempts()
        }
        return next(port for port in map(str, count(_FIRST_GROUP_PORT)) if port not in taken)

    def launch(self, action: Action) -> None:
        """Order its agent to start the attempt."""
        attempt = action.placed
        if attempt is None:
            return
        try:
            launch = self._launches.make(action, attempt)
        except InputGone as error:
            self._lifecycle.interrupt(action, "fail", Reason("input_gone", str(error)))
        except (NotFound, Conflict) as error:
            self._lifecycle.interrupt(action, "fail", Reason("secret_unavailable", str(error)))
        else:
            self._books.orders(attempt.node).launch.append(launch)
