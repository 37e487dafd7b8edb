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
from dataclasses import dataclass

from rayfleet.errors import Unavailable
from rayfleet.protocol.exchange import CloudReport, Machine, MachineOrders, Shortage
from rayfleet_actors.agent.checks import check_node
from rayfleet_actors.agent.node import NodeAgent
from rayfleet_actors.agent.teardown import teardown
from rayfleet_actors.head.artifacts.disk import BALLAST_FILE
from rayfleet_actors.head.assembly import assemble
from rayfleet_actors.head.claims import Claims
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.protocol.calls import Caller, answer
from rayfleet_actors.protocol.messages import Agent, Head
from rigs.catalog import TYPES, cluster_config
from rigs.ray_model import RayModel, carried, copied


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
        self.machines = {}
        self._boot("head-0", next(type for type in self.config.catalog.values() if type.head))
        self.ray = RayModel(self.machines.values, "127.0.0.1")
        self._claims = Claims(self.ray)

    def __enter__(self):
        self._thread.start()
        self.start_scheduler()
        return self

    def __exit__(self, *_):
        self.stop_scheduler()
        self.call(self.gateway.close)
        self.call(lambda: asyncio.gather(*map(self._terminate, list(self.machines))))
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
        self._claims = Claims(self.ray)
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
        if machine := self.machines.get(node):
            machine.ray_id = None  # so no claim lands on it, whose agent would watch the teardown
        await self._close_agent(node)
        problems = await asyncio.to_thread(teardown, self.folder / node)
        assert problems == []
        self.machines.pop(node, None)

    # What Ray's autoscaler and the provider do.

    async def autoscale(self):
        orders = MachineOrders.read(self.state)
        for node in set(orders.terminate) & self.machines.keys():
            await self._terminate(node)
        for node in set(orders.stop) & self.machines.keys():
            self.machines[node].stop()
        for type in self.ray.place_claims().elements():
            self._rent(type, orders)
        self.ray.place_claims()
        for node in [node for node, agent in self.agents.items() if not self.ray.is_running(agent.name)]:
            await self._close_agent(node)
        for node in self._idle_workers(orders):
            await self._terminate(node)
        shortages = {type: Shortage(cause, time.time() + 180) for type, cause in self.shortages.items()}
        listed = [machine.listed() for machine in self.machines.values()]
        CloudReport(time.time(), listed, shortages).write(self.state)

    def _rent(self, type, orders):
        if type in self.shortages:
            return
        stopped = [each for each in self.machines.values() if each.stopped and each.type.name == type]
        resumed = [each.id for each in stopped if each.id in orders.resume]
        self._boot(resumed[0] if resumed else f"{type}-{next(self._numbers)}", self.config.catalog[type])

    def _boot(self, node, type):
        self.machines[node] = _Machine(node, type, f"ray-{node}-{time.monotonic_ns()}", time.time())

    def _idle_workers(self, orders):
        claimed = self.ray.claimed_nodes()
        workers = [each for each in self.machines.values() if each.ray_id and not each.type.head]
        return [each.id for each in workers if each.ray_id not in claimed and each.id not in orders.busy]

    # What the scheduler asks of Ray.

    async def reconcile(self, claims):
        self._claims.reconcile(claims)
        await self.autoscale()
        return self._claims.reconcile(claims)

    async def agent(self, wish, head):
        node = wish.config.node_id
        name = self.ray.start_agent(wish)
        if not self.ray.is_running(name) or node not in self.machines:
            raise Unavailable(f"{node} is gone")
        if node not in self.agents:
            (self.folder / node).mkdir(exist_ok=True)
            real = NodeAgent(carried(wish.config), Caller(Head, self._ask_head), self.folder / node)
            await real.start()
            self.agents[node] = _Agent(name, real, wish.config)
        return self.agents[node]

    async def _ask_head(self, method, arguments):
        if self.assembly is None:
            raise Unavailable("the scheduler is restarting")
        return copied(await answer(Head, self.runtime.head, method, copied(arguments)))

    async def check_node(self, agent):
        return await asyncio.to_thread(check_node, agent.config, self.folder / agent.config.node_id)


@dataclass
class _Machine:
    id: str
    type: object
    ray_id: str | None
    launched_at: float
    stopped: bool = False
    alive: bool = True
    plain_work: bool = False

    def stop(self):
        self.stopped = True
        self.ray_id = None

    def listed(self):
        if self.stopped:
            return Machine(self.id, self.type.name, stopped=True)
        return Machine(
            self.id, self.type.name, self.type.head, private_ip="127.0.0.1", launched_at=self.launched_at
        )


class _Agent(Caller):
    """As with an actor, a call is plain values, outlives its caller, and fails when the agent dies."""

    def __init__(self, name, real, config):
        super().__init__(Agent, self._carry)
        self.name = name
        self.real = real
        self.config = config
        self.calls = set()

    def _forget(self, task):
        self.calls.discard(task)
        if not task.cancelled():
            task.exception()  # marks it as seen, in case the caller has gone

    async def _carry(self, method, arguments):
        task = asyncio.ensure_future(answer(Agent, self.real, method, copied(arguments)))
        self.calls.add(task)
        task.add_done_callback(self._forget)
        await asyncio.wait([task])
        if task.cancelled():
            raise Unavailable("the agent has died")
        return copied(task.result())


class _NoTraffic:
    """Stands for the services' gateway."""

    port = 0

    async def sync(self, routes, load_after):
        return {}

    async def news(self, wait):
        return await asyncio.sleep(wait, False)

    async def close(self):
        pass
