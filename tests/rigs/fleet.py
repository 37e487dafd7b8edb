"""A whole fleet in this process: the real scheduler, API and agents, with a stand-in for Ray and the cloud.

    with InProcessFleet(tmp_path, fleet={"linger": "1s"}) as rig:
        rig.url, rig.token                  # for the SDK or the CLI; also rig.environment
        rig.call(lambda: rig.scheduler.nodes())   # runs on the scheduler's loop; coroutines are awaited
        rig.restart_scheduler(); rig.restart_agent(node); rig.lose_node(node); rig.shortages["small"] = "why"

A claimed node appears within a tick. For a bucket, pass `fleet={"storage": s3_bucket.setting}`.
"""

import asyncio
import inspect
import itertools
import socket
import threading
import time

from rayfleet.errors import Unavailable
from rayfleet.protocol.exchange import CloudReport, Machine, MachineOrders, Shortage
from rayfleet_actors.agent.checks import check_node
from rayfleet_actors.agent.node import NodeAgent
from rayfleet_actors.agent.teardown import teardown
from rayfleet_actors.head.artifacts.disk import BALLAST_FILE
from rayfleet_actors.head.assembly import assemble
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.scheduler.cluster import ClusterView, PlacedClaim, RayNode
from rayfleet_actors.protocol.calls import Caller, answer
from rayfleet_actors.protocol.messages import Agent, Head
from rigs.catalog import TYPES, cluster_config


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class InProcessFleet:
    def __init__(self, folder, types=TYPES, fleet=None, max_workers=3, gateway=None):
        self.folder = folder
        self.gateway = gateway or _NoTraffic()
        self.config = FleetConfig.of(cluster_config(types, fleet, max_workers))
        self.port = free_port()
        self.token = "token-of-the-test"
        self.url = f"http://127.0.0.1:{self.port}"
        self.environment = {"RAYFLEET_CLUSTER": self.url, "RAYFLEET_TOKEN": self.token}
        self.state = folder / "head"
        self.shortages = {}
        self.agents = {}
        self.assembly = None
        self.loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._numbers = itertools.count(1)
        head = next(type.name for type in self.config.catalog.values() if type.head)
        self._machines = {
            "head-0": Machine("head-0", head, True, False, "127.0.0.1", launched_at=time.time())
        }
        self._claims = {}
        self._dying = set()  # no claim lands on these, or a new agent would watch their teardown

    def __enter__(self):
        self._thread.start()
        self.start_scheduler()
        return self

    def __exit__(self, *_):
        self.stop_scheduler()
        self.call(self.gateway.close)
        self.call(lambda: asyncio.gather(*map(self._terminate, list(self._machines))))
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        (self.state / BALLAST_FILE).unlink(missing_ok=True)  # pytest keeps the folders of past runs

    @property
    def runtime(self):
        return self.assembly.runtime

    @property
    def scheduler(self):
        return self.assembly.runtime.scheduler

    def call(self, function, *arguments, **keywords):
        async def run():
            result = function(*arguments, **keywords)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(run(), self.loop).result(120)

    def start_scheduler(self):
        arguments = (self.config, self.state, self, self.port, self.token, self.gateway)
        self.assembly = self.call(assemble, *arguments, tick_seconds=0.05)

    def stop_scheduler(self):
        assembly, self.assembly = self.assembly, None
        if assembly:
            self.call(assembly.close)

    def restart_scheduler(self):
        self.stop_scheduler()
        self.start_scheduler()

    def restart_agent(self, node):
        self.call(self._close_agent, node)

    def lose_node(self, node):
        self.call(self._terminate, node)

    async def _close_agent(self, node):
        if agent := self.agents.pop(node, None):
            for call in agent.calls:
                call.cancel()
            await agent.real.close()

    async def _terminate(self, node):
        self._dying.add(node)
        self._claims = {name: machine for name, machine in self._claims.items() if machine != node}
        await self._close_agent(node)
        problems = await asyncio.to_thread(teardown, self.folder / node)
        assert problems == []
        self._machines.pop(node, None)
        self._dying.discard(node)

    # What the scheduler asks of Ray.

    async def reconcile(self, claims):
        orders = MachineOrders.read(self.state)
        for node in set(orders.terminate) & self._machines.keys():
            await self._terminate(node)
        for name in self._claims.keys() - claims.keys():
            await self._close_agent(self._claims.pop(name))
        for node in set(orders.stop) & self._machines.keys():
            self._machines[node] = Machine(node, self._machines[node].type, stopped=True)
        self._place(claims, orders)
        for node in self._idle_workers(orders):
            await self._terminate(node)
        self._report()
        return self._view()

    def _place(self, claims, orders):
        for name, wish in claims.items():
            node = self._claims.get(name) or self._find_node(wish, orders)
            if node:
                self._claims[name] = node

    def _find_node(self, wish, orders):
        if wish.machine:
            return wish.machine if wish.machine in self._machines.keys() - self._dying else None
        if wish.type in self.shortages:
            return None
        resumed = [id for id in orders.resume if id in self._machines and self._machines[id].stopped]
        node = resumed[0] if resumed else f"{wish.type}-{next(self._numbers)}"
        self._machines[node] = Machine(node, wish.type, private_ip="127.0.0.1", launched_at=time.time())
        return node

    def _running(self):
        return [machine for machine in self._machines.values() if not machine.stopped]

    def _idle_workers(self, orders):
        in_use = {*orders.busy, *self._claims.values()}
        return [machine.id for machine in self._running() if not machine.head and machine.id not in in_use]

    def _report(self):
        shortages = {type: Shortage(cause, time.time() + 180) for type, cause in self.shortages.items()}
        CloudReport(time.time(), list(self._machines.values()), shortages).write(self.state)

    def _view(self):
        nodes = [RayNode(machine.id, machine.id, machine.type, "127.0.0.1") for machine in self._running()]
        return ClusterView(nodes, {name: PlacedClaim(name, node) for name, node in self._claims.items()})

    async def agent(self, wish, head):
        node = wish.config.node_id
        if node not in self._claims.values():
            raise Unavailable(f"{node} is gone")
        if node not in self.agents:
            (self.folder / node).mkdir(exist_ok=True)
            real = NodeAgent(wish.config, Caller(Head, self._ask_head), self.folder / node)
            await real.start()
            self.agents[node] = _Agent(real, wish.config)
        return self.agents[node]

    async def _ask_head(self, method, arguments):
        if self.assembly is None:
            raise Unavailable("the scheduler is restarting")
        return await answer(Head, self.runtime.head, method, arguments)

    async def check_node(self, agent):
        return await asyncio.to_thread(check_node, agent.config, self.folder / agent.config.node_id)


class _Agent(Caller):
    """As with an actor, a call is plain values, outlives its caller, and fails when the agent dies."""

    def __init__(self, real, config):
        super().__init__(Agent, self._carry)
        self.real = real
        self.config = config
        self.calls = set()

    def _forget(self, task):
        self.calls.discard(task)
        if not task.cancelled():
            task.exception()  # marks it as seen, in case the caller has gone

    async def _carry(self, method, arguments):
        task = asyncio.ensure_future(answer(Agent, self.real, method, arguments))
        self.calls.add(task)
        task.add_done_callback(self._forget)
        await asyncio.wait([task])
        if task.cancelled():
            raise Unavailable("the agent has died")
        return task.result()


class _NoTraffic:
    """Stands for the services' gateway."""

    port = 0

    async def sync(self, routes, load_after):
        return {}

    async def news(self, wait):
        return await asyncio.sleep(wait, False)

    async def close(self):
        pass
