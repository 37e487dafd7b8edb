"""The simulation's Ray, the in-process one and Ray itself keep one contract."""

import os
import sys
from pathlib import Path

import pytest

from rayfleet.errors import Unavailable
from rayfleet_actors.head.claims import Claims, agent_name
from rigs.fleet import InProcessFleet
from rigs.ray_contract import Story
from rigs.ray_model import RayModel
from rigs.world import World

HERE = Path(__file__).parent


class SimulatedStage:
    def __init__(self):
        self.world = World()
        self.ray = self.world.ray
        self.config = self.world.config

    def step(self):
        self.world.now += 5
        self.world.autoscale()

    let_the_autoscaler_act = step

    def workers(self):
        return [vm.id for vm in self.world.workers()]

    def lose(self, machine):
        self.world.destroy(self.world.vms[machine])

    def agent_runs(self, wish):
        return self.ray.is_running(agent_name(wish.config.node_id, wish.claim.id))

    def kill_agent(self, wish):
        self.world.vms[wish.config.node_id].session = None

    def order(self, wish, orders):
        self.world.apply(wish.config.node_id, None, orders)

    def phases(self, wish):
        self.ray.start_agent(wish)
        report = self.world.vms[wish.config.node_id].report(everything=True)
        return {status.key: status.phase for status in report.attempts}


class InProcessStage:
    def __init__(self, rig):
        rig.stop_scheduler()
        self.rig = rig
        self.ray = rig.ray
        self.config = rig.config

    def step(self):
        self.rig.call(self.rig.autoscale)

    let_the_autoscaler_act = step

    def workers(self):
        return [machine.id for machine in self.rig.machines.values() if not machine.type.head]

    def lose(self, machine):
        self.rig.lose_node(machine)

    def agent_runs(self, wish):
        self.step()
        return wish.config.node_id in self.rig.agents

    def kill_agent(self, wish):
        self.rig.restart_agent(wish.config.node_id)

    def _attach(self, wish):
        agent = self.rig.call(self.rig.agent, wish, None)
        return agent, self.rig.call(agent.attach, "session", {})

    def order(self, wish, orders):
        agent, _ = self._attach(wish)
        self.rig.call(agent.apply, "session", orders)

    def phases(self, wish):
        try:
            _, report = self._attach(wish)
        except Unavailable:
            return None
        return {status.key: status.phase for status in report.attempts}


def test_the_simulations_ray_keeps_the_contract():
    Story(SimulatedStage()).tell()


@pytest.mark.slow
def test_the_in_process_ray_keeps_the_contract(tmp_path):
    with InProcessFleet(tmp_path) as rig:
        Story(InProcessStage(rig)).tell()


def test_ray_itself_keeps_the_contract(shared_cluster):
    environment = {
        "PYTHONPATH": os.fspath(HERE.parent),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": shared_cluster.connection.token,
        # Ray's one-machine mode: a driver would otherwise aim a socket at a public address to learn its own.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    shared_cluster.run(sys.executable, HERE / "on_real_ray.py", shared_cluster.file, env=environment)


def test_a_model_that_ends_an_agent_with_its_claim_breaks_the_contract(monkeypatch):
    def remove_claim(self, id):
        self._claims.pop(id, None)
        self._agents = {name: claim for name, claim in self._agents.items() if claim != id}

    monkeypatch.setattr(RayModel, "remove_claim", remove_claim)
    with pytest.raises(AssertionError):
        Story(SimulatedStage()).tell()


def test_a_head_that_leaves_stray_agents_breaks_the_contract(monkeypatch):
    monkeypatch.setattr(Claims, "_end_stray_agents", lambda *_: None)
    with pytest.raises(AssertionError):
        Story(SimulatedStage()).tell()
