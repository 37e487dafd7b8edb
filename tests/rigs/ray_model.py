"""What Ray does with claims, agents and messages, for the rigs that run without it.

tests/scheduler/test_ray_contract.py holds it to the same contract as Ray itself.
A machine is anything with `id`, `type.name`, `ray_id`, `alive` and `plain_work`.
"""

import itertools
import pickle
from collections import Counter
from dataclasses import dataclass
from functools import cache

from pydantic import TypeAdapter

from rayfleet_actors.head.claims import agent_name
from rayfleet_actors.head.scheduler.cluster import ClaimWish, RayNode
from rayfleet_actors.protocol.plain import plain

_reader = cache(TypeAdapter)


def copied(value):
    """Plain values as they arrive in another process."""
    return pickle.loads(pickle.dumps(value))


def carried(message):
    """A message as its receiver rebuilds it."""
    return _reader(type(message)).validate_python(copied(plain(message)))


@dataclass
class _Claim:
    name: str
    wish: ClaimWish
    host: str | None = None  # Ray's id of its node


class RayModel:
    """Implements `claims.Ray`."""

    def __init__(self, machines, address="10.0.0.1"):
        self._machines = machines  # gives those that exist now
        self._address = address
        self._numbers = itertools.count(1)
        self._claims = {}  # by id
        self._agents = {}  # by name: the id of its claim
        self._nodes = {}  # by Ray's id: each that has joined this head, as it goes on listing the dead

    # What the head asks.

    def nodes(self):
        self._look_at_machines()
        return list(self._nodes.values())

    def claims(self):
        return {claim.name: id for id, claim in self._claims.items()}

    def create_claim(self, name, wish):
        if name in self.claims():
            raise ValueError(f"There is a placement group {name} already.")
        if wish.machine is not None and wish.machine not in [each.id for each in self._live_machines()]:
            return None
        id = f"{next(self._numbers):036x}"
        self._claims[id] = _Claim(name, wish)
        return id

    def remove_claim(self, id):
        self._claims.pop(id, None)

    def host_of_claim(self, id):
        return self._claims[id].host

    def agents(self):
        return list(self._agents)

    def end_agent(self, name):
        self._agents.pop(name, None)

    def start_agent(self, wish):
        """Start an agent unless it exists, and give its name."""
        name = agent_name(wish.config.node_id, wish.claim.id)
        self._agents[name] = wish.claim.id
        return name

    # What the rigs ask.

    def is_running(self, agent):
        claim = self._claims.get(self._agents.get(agent))
        return claim is not None and claim.host is not None

    def restart(self):
        """Forget everything, as Ray does when its head restarts."""
        self._claims.clear()
        self._agents.clear()
        self._nodes.clear()

    def claimed_nodes(self):
        return {claim.host for claim in self._claims.values()}

    def place_claims(self):
        """Place each claim that has no live node, and count by type those that need a new machine."""
        self._look_at_machines()
        taken = self.claimed_nodes()
        free = [each for each in self._live_machines() if each.ray_id not in taken and not each.plain_work]
        waiting = Counter()
        for claim in self._claims.values():
            if claim.host is not None:
                continue
            if host := next((each for each in free if _suits(each, claim.wish)), None):
                free.remove(host)
                claim.host = host.ray_id
            elif claim.wish.machine is None:
                waiting[claim.wish.type] += 1
        return waiting

    def _live_machines(self):
        return [each for each in self._machines() if each.ray_id and each.alive]

    def _look_at_machines(self):
        """Note the nodes that have joined or died. A dead node's claim is pending again."""
        joined = {each.ray_id: each for each in self._machines() if each.ray_id}
        for id, node in self._nodes.items():
            if node.alive and id not in joined:
                self._nodes[id] = RayNode(id, node.machine, node.type, node.ip, alive=False)
        for id, each in joined.items():
            in_use = each.alive and each.plain_work
            self._nodes[id] = RayNode(id, each.id, each.type.name, self._address, each.alive, in_use)
        for claim in self._claims.values():
            if claim.host is not None and not self._nodes[claim.host].alive:
                claim.host = None


def _suits(machine, wish):
    return machine.type.name == wish.type and wish.machine in (None, machine.id)
