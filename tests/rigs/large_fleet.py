"""Stands in for Ray, the cloud and the agents of hundreds of nodes, around a real head. Nothing is run.

An action's command says how it behaves: `["work"]` never ends, and `["work", SECONDS]` succeeds after that
long. Like a real agent, each of these reports a change at once, and its samples of usage once a second.
"""

import asyncio
import itertools
import random
import time
from dataclasses import replace

from rayfleet.protocol.exchange import CloudReport, Machine
from rayfleet_actors.head.scheduler.cluster import ClusterView, PlacedClaim, RayNode
from rayfleet_actors.protocol.messages import AttemptStatus, CardStatus, NodeStatus, Report
from rayfleet_actors.waiting import happened

_SAMPLE_SECONDS = 1
_LISTING_SECONDS = 5


class ModelCluster:
    """Gives each claim a machine at once, and never takes one away."""

    def __init__(self, config, state):
        self._state = state
        head = next(type.name for type in config.catalog.values() if type.head)
        self._machines = [Machine("head-0", head, True)]
        self._claims = {}
        self._agents = {}
        self._numbers = itertools.count(1)
        self._listed_at = 0.0
        self._dice = random.Random(1)

    async def reconcile(self, claims):
        new = claims.keys() - self._claims.keys()
        for name in sorted(new):
            machine = Machine(f"{claims[name].type}-{next(self._numbers)}", claims[name].type)
            self._machines.append(machine)
            self._claims[name] = PlacedClaim(name, machine.id)
        if new or time.time() - self._listed_at > _LISTING_SECONDS:
            self._listed_at = time.time()
            await asyncio.to_thread(CloudReport(self._listed_at, self._machines).write, self._state)
        nodes = [RayNode(machine.id, machine.id, machine.type, "127.0.0.1") for machine in self._machines]
        return ClusterView(nodes, dict(self._claims))

    async def agent(self, wish, head):
        node = wish.config.node_id
        if node not in self._agents:
            self._agents[node] = ModelAgent(node, wish.config.node_type, self._dice)
        return self._agents[node]


class ModelAgent:
    def __init__(self, node, type, dice):
        cards = [
            CardStatus(f"{node}/{index}", index, card.model, card.memory_mib, used_mib=0, utilization=50.0)
            for index, card in enumerate(type.cards)
        ]
        self._node = NodeStatus(type.cpus, type.memory_mib, cards)
        self._dice = dice
        self._attempts = {}
        self._changed = asyncio.Event()

    async def attach(self, session, log_offsets):
        return self._report()

    async def poll(self, session, wait):
        await happened(self._changed, _SAMPLE_SECONDS * self._dice.uniform(0.8, 1.2))
        return self._report()

    def _report(self):
        self._changed.clear()
        report = Report(list(self._attempts.values()), node=self._node)
        self._attempts = {key: status for key, status in self._attempts.items() if status.phase != "ended"}
        return report

    async def apply(self, session, orders):
        for launch in orders.launch:
            # Now and then a higher peak comes, so the size of `auto` keeps changing.
            usage = {"cpus": 0.5, "card_memory_mib": round(self._dice.lognormvariate(8.2, 0.15))}
            status = AttemptStatus(launch.key, "running", started_at=time.time(), usage=usage, peak=usage)
            self._attempts[launch.key] = status
            self._changed.set()
            for seconds in launch.spec.command[1:]:
                lasts = float(seconds) * self._dice.uniform(0.5, 1.5)
                asyncio.get_running_loop().call_later(lasts, self._end, launch.key, "exited", 0)
        for key in orders.stop:
            self._end(key, "stopped", 143)

    def _end(self, key, outcome, exit_code):
        if status := self._attempts.get(key):
            self._attempts[key] = replace(status, phase="ended", outcome=outcome, exit_code=exit_code)
            self._changed.set()


def add_history(store, like, count, machines, until):
    """Copy one ended action `count` times, as if they had run for a minute each on these (id, type) pairs."""
    each = -(-count // len(machines))
    with store.transaction():
        for number in range(count):
            id = f"past-{number}"
            ended_at = until - 60 * (each - number // len(machines))
            store.write(
                "INSERT INTO actions (id, name, project, state, ended_at, spec, record) "
                "SELECT ?1, ?1, project, state, ?2, spec, replace(record, id, ?1) FROM actions WHERE id = ?3",
                (id, ended_at, like),
            )
            store.write(
                "INSERT INTO attempts SELECT ?1, number, ?2, ?3 - 60, ?3, share, whole_share, price, record, "
                "samples FROM attempts WHERE action = ?4",
                (id, machines[number % len(machines)][0], ended_at, like),
            )
        for machine, type in machines:
            rental = (machine, type, until - 60 * (each + 1), until)
            store.write("INSERT INTO rentals VALUES (?, ?, 2.0, ?, ?, 0, 'fleet')", rental)
