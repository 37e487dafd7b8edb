"""Tells the story of `rigs.ray_contract` on the local cluster whose file is given, from outside pytest."""

import asyncio
import sys
import time
from pathlib import Path

import psutil
import ray
import yaml

from rayfleet.errors import Unavailable
from rayfleet_actors.head.claims import agent_name
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.ray import _ray
from rayfleet_actors.ray.calls import RayCalls
from rayfleet_actors.ray.cluster import RayCluster
from rigs.cluster import Cluster
from rigs.ray_contract import FIRST, PREFIX, Story
from rigs.waiting import until

AUTOSCALER_ROUNDS = 3  # seconds, as the local cloud's autoscaler runs once a second


class RealStage:
    def __init__(self, cluster):
        self.cluster = cluster
        home = cluster.head.state.parent / "home"
        self.config = FleetConfig.of(yaml.safe_load((home / "ray_bootstrap_config.yaml").read_bytes()))
        self.ray = RayCalls(self.config, PREFIX)
        self.greeting_seconds = 60

    def step(self):
        time.sleep(0.2)

    def let_the_autoscaler_act(self):
        time.sleep(AUTOSCALER_ROUNDS)

    def workers(self):
        return [node.id for node in self.cluster.workers()]

    def lose(self, machine):
        self._node(machine).kill()

    def _node(self, machine):
        return next(node for node in self.cluster.workers() if node.id == machine)

    def process_of_agent(self, wish):
        place = _ray.process_of(ray.get_actor(agent_name(wish.config.node_id, wish.claim.id)))
        return place and psutil.Process(place[1])

    def agent_runs(self, wish):
        return self.process_of_agent(wish) is not None

    def kill_agent(self, wish):
        self.process_of_agent(wish).kill()

    async def _attach(self, wish):
        agent = await RayCluster(self.ray, self.greeting_seconds).agent(wish, None)
        return agent, await agent.attach("session", {})

    def order(self, wish, orders):
        async def send():
            agent, _ = await self._attach(wish)
            await agent.apply("session", orders)

        asyncio.run(send())

    def phases(self, wish):
        try:
            _, report = asyncio.run(self._attach(wish))
        except Unavailable:
            return None
        return {status.key: status.phase for status in report.attempts}


class RealStory(Story):
    def an_order_is_rebuilt_from_plain_values_and_outlives_its_agent(self):
        super().an_order_is_rebuilt_from_plain_values_and_outlives_its_agent()
        self.a_frozen_agent_is_replaced_and_its_attempt_goes_on()

    def a_frozen_agent_is_replaced_and_its_attempt_goes_on(self):
        wish = self.agent_wish(FIRST)
        before = self.stage.phases(wish)
        frozen = self.stage.process_of_agent(wish)
        frozen.suspend()
        self.stage.greeting_seconds = 1
        assert self.stage.phases(wish) is None
        self.stage.greeting_seconds = 60
        self.wait(lambda: self.stage.phases(wish) == before, "another agent to find the attempt")
        until(lambda: not frozen.is_running(), "the frozen agent's process to end")


def main(file):
    cluster = Cluster(file, Path(file).parent)
    address = cluster.exec("echo AT $RAY_ADDRESS").split("AT ")[-1].split()[0]
    ray.init(address, namespace="contract", logging_level="ERROR", log_to_driver=False)
    RealStory(RealStage(cluster)).tell()


if __name__ == "__main__":
    main(sys.argv[1])
