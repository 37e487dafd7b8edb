"""What the head relies on Ray to do, as one story that is told on Ray and on each rig that stands for it.

A stage offers `ray`, its `config`, and the few things that differ: how time passes, how a machine is lost,
and how an agent is killed and spoken to.
"""

import pytest

from rayfleet.errors import InvalidInput
from rayfleet.specs.action import ActionSpec
from rayfleet_actors.head.claims import Claims, agent_name
from rayfleet_actors.head.scheduler.cluster import AgentWish, ClaimWish
from rayfleet_actors.protocol.messages import AgentConfig, AttemptKey, Launch, Orders
from rigs.waiting import until

PREFIX = "contract-"  # a real scheduler on the same cluster leaves such claims alone
FIRST = f"{PREFIX}first"
PINNED = f"{PREFIX}pinned"
TYPE = "small"


class _UnreadableSpec:
    def dump(self):
        return {"command": "true", "gpus": ["not", "a", "number"]}


class Story:
    def __init__(self, stage):
        self.stage = stage
        self.ray = stage.ray
        self.claims = Claims(stage.ray)
        self.wishes = {}
        self.view = None

    def tell(self):
        self.a_claim_is_pending_and_then_gets_a_new_machine_of_its_type()
        self.a_node_takes_one_claim_and_a_claim_for_a_machine_rents_no_other()
        self.a_new_scheduler_finds_the_same_claim_and_agent()
        self.an_order_is_rebuilt_from_plain_values_and_outlives_its_agent()
        self.a_removed_claim_leaves_its_agent_in_ray_until_that_is_ended()
        self.a_dead_node_stays_listed_and_its_claim_rents_another_machine()
        self.nothing_is_left_once_nothing_is_wished_for()

    def a_claim_is_pending_and_then_gets_a_new_machine_of_its_type(self):
        self.wishes[FIRST] = ClaimWish(TYPE)
        assert self.claims.reconcile(self.wishes).claims == {}
        host = self.wait_for_host(FIRST)
        assert (host.type, host.alive) == (TYPE, True)
        assert self.stage.workers() == [host.machine]

    def a_node_takes_one_claim_and_a_claim_for_a_machine_rents_no_other(self):
        machine = self.host(FIRST).machine
        self.wishes[PINNED] = ClaimWish(TYPE, machine)
        self.wishes[f"{PREFIX}absent"] = ClaimWish(TYPE, "no-such-machine")
        self.claims.reconcile(self.wishes)
        self.stage.let_the_autoscaler_act()
        assert list(self.claims.reconcile(self.wishes).claims) == [FIRST]
        assert sorted(self.ray.claims()) == [FIRST, PINNED]
        assert self.stage.workers() == [machine]
        assert not any(node.in_use for node in self.ray.nodes() if node.machine == machine)
        del self.wishes[f"{PREFIX}absent"]

    def a_new_scheduler_finds_the_same_claim_and_agent(self):
        wish = self.start_agent(FIRST)
        self.claims = Claims(self.ray)
        assert self.claims.reconcile(self.wishes).claims == {FIRST: wish.claim}
        assert self.ray.agents() == [_name_of(wish)]

    def an_order_is_rebuilt_from_plain_values_and_outlives_its_agent(self):
        wish = self.agent_wish(FIRST)
        key = AttemptKey("contract", 1)
        with pytest.raises(Exception, match="cannot be read"):
            self.stage.order(wish, Orders([Launch(AttemptKey("bad", 1), _UnreadableSpec(), [], 1.0)]))

        # The first release's heads sent this for `gpus: all`, and the rules for new input refuse it.
        stored = {"command": "sleep 600", "gpus": -1}
        with pytest.raises(InvalidInput):
            ActionSpec.parse(stored)
        self.stage.order(wish, Orders([Launch(key, ActionSpec.from_store(stored), [], 1.0)]))
        self.wait(lambda: self.stage.phases(wish) == {key: "running"}, "the attempt to run")
        self.stage.kill_agent(wish)
        self.wait(lambda: self.stage.phases(wish) == {key: "running"}, "the next agent to find it")
        assert self.ray.agents() == [_name_of(wish)]

    def a_removed_claim_leaves_its_agent_in_ray_until_that_is_ended(self):
        wish = self.agent_wish(FIRST)
        self.ray.remove_claim(wish.claim.id)
        until(lambda: not self.stage.agent_runs(wish), "the agent to stop with its claim")
        with pytest.raises(KeyError):
            self.ray.host_of_claim(wish.claim.id)
        assert self.ray.agents() == [_name_of(wish)]

        del self.wishes[FIRST]
        assert self.wait_for_host(PINNED).machine == wish.config.node_id
        assert self.ray.agents() == []

    def a_dead_node_stays_listed_and_its_claim_rents_another_machine(self):
        self.wishes = {FIRST: ClaimWish(TYPE)}
        lost = self.wait_for_host(FIRST)
        wish = self.start_agent(FIRST)
        self.stage.lose(lost.machine)
        self.wait(lambda: self.host(FIRST) and self.host(FIRST).ray_id != lost.ray_id, "another machine")
        assert self.view.claims[FIRST].id == wish.claim.id
        assert [node.alive for node in self.view.nodes if node.ray_id == lost.ray_id] == [False]
        assert self.ray.agents() == []

    def nothing_is_left_once_nothing_is_wished_for(self):
        self.start_agent(FIRST)
        self.wishes = {}
        self.wait(lambda: not self.stage.workers(), "the idle machine to go")
        assert (self.ray.claims(), self.ray.agents()) == ({}, [])

    def wait(self, condition, what):
        def step():
            self.stage.step()
            self.view = self.claims.reconcile(self.wishes)
            return condition()

        return until(step, what, timeout=180)

    def wait_for_host(self, name):
        return self.wait(lambda: self.host(name), f"the claim {name} to be placed")

    def host(self, name):
        claim = self.view.claims.get(name)
        return claim and next((node for node in self.view.nodes if node.ray_id == claim.ray_id), None)

    def agent_wish(self, name):
        config = self.stage.config
        host = self.host(name)
        agent = AgentConfig(
            config.cluster, host.machine, config.catalog[TYPE], config.settings, True, host.ip
        )
        return AgentWish(self.view.claims[name], agent)

    def start_agent(self, name):
        wish = self.agent_wish(name)
        self.wait(lambda: self.stage.phases(wish) is not None, "the agent to answer")
        return wish


def _name_of(wish):
    return agent_name(wish.config.node_id, wish.claim.id)
