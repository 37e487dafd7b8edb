"""Whatever happens, in whatever order, no card is overbooked and no action is lost."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from rayfleet.errors import ActionTooLarge
from rayfleet.planning.state import POLICIES
from rigs.planning import GIB, Fleet, kind

QUOTA, CAP, MAX_WORKERS = 40, 6, 4


class Storm:
    def __init__(self, seed, longest_step=15):
        self.longest_step = longest_step
        self.random = random.Random(seed)
        self.fleet = Fleet(
            kind("small", 16, price=0.5, cpus=4, most=3),
            kind("mixed", 8, 24, price=1.5, model="A10G", most=2),
            kind("big", 24, 24, 24, 24, price=4, cpus=16, model="L4", most=1, spot=True),
            max_workers=MAX_WORKERS,
            max_hourly_cost=CAP,
            quotas={"rationed": f"{QUOTA}GiB"},
            policy=list(POLICIES)[seed % len(POLICIES)],
        )
        self.waiting: set[str] = set()
        self.groups: list[set[str]] = []
        self.history = []
        if seed % 3:
            self.fleet.planner.learn_utilization("a", 90)

    def submit(self):
        pick, fleet = self.random.choice, self.fleet
        fields = pick(
            [{"gpu_memory": size} for size in (1, 3, 5, 10, 20)]
            + [{}, {"gpus": 1}, {"gpus": 2}, {"gpus": "all"}, {"gpu_memory": 6, "gpus": 2}]
            + [{"gpu_memory": 30, "split": True}, {"gpu_memory": 4, "gpu_model": "A10G"}]
        ) | pick([{}, {}, {}, {"cpus": 3}, {"memory": "40GiB"}, {"spot": False}, {"node": "mixed"}])
        fields |= {"priority": pick([0, 0, 1, 2]), "preemptible": pick([True, False])}
        fields["project"] = pick(["a", "b", "rationed"])
        fields["profile"] = fields["project"]
        requests = [
            fleet.request(f"a{len(fleet.requests)}", **fields) for _ in range(pick([1, 1, 1, 1, 2, 3]))
        ]
        if self.random.random() < 0.3:
            requests = self.in_a_team(requests)
        try:
            fleet.planner.check(*requests)
        except ActionTooLarge:
            return
        fleet.planner.enqueue(*requests)
        self.waiting |= {request.id for request in requests}
        self.groups.append({request.id for request in requests})

    def in_a_team(self, requests):
        """Make ranks of a group, and of a lone request one of a Ray cluster's workers."""
        is_group = len(requests) > 1
        team = requests[0].id if is_group else self.random.choice("xy")
        apart = is_group or self.random.random() < 0.5
        for request in requests:
            self.fleet.requests[request.id] = replace(
                request, need=replace(request.need, team=team, apart=apart)
            )
        return [self.fleet.requests[request.id] for request in requests]

    def finish(self):
        if self.fleet.running:
            self.end(self.random.choice(list(self.fleet.running)))

    def stop_a_victim(self):
        if self.fleet.preempted:
            self.end(id := self.fleet.preempted[0])
            self.requeue(id)

    def end(self, id):
        del self.fleet.running[id]
        self.fleet.planner.release(id, self.fleet.now)
        self.forget(id)

    def forget(self, id):
        self.fleet.preempted = [other for other in self.fleet.preempted if other != id]
        self.groups = [group - {id} for group in self.groups]

    def requeue(self, id):
        self.fleet.planner.enqueue(self.fleet.requests[id])
        self.waiting.add(id)

    def withdraw(self):
        if self.waiting:
            self.fleet.planner.withdraw(id := self.random.choice(sorted(self.waiting)))
            self.waiting.remove(id)
            self.forget(id)

    def arrive(self):
        if self.fleet.claims:
            self.fleet.arrive(self.random.choice(list(self.fleet.claims)))

    def lose_a_node(self):
        if self.fleet.nodes:
            for id in self.fleet.lose(self.random.choice(list(self.fleet.nodes))):
                self.forget(id)
                self.requeue(id)

    def disturb_a_node(self):
        if self.fleet.nodes:
            old = self.random.choice(list(self.fleet.nodes.values()))
            first = replace(old.cards[0], foreign_mib=self.random.choice([0, 300, 6 * GIB]))
            closed = self.random.choice([None, None, "about to be reclaimed"])
            self.fleet.add(replace(old, cards=(first, *old.cards[1:]), closed=closed))

    def decide(self):
        fleet = self.fleet
        result = fleet.place()
        started = {placement.id for placement in result.placements}
        assert started <= self.waiting and len(started) == len(result.placements)
        assert all(group <= started for group in self.groups if group & started)
        self.waiting -= started
        self.history += [result, fleet.buy()]
        assert len(set(fleet.preempted)) == len(fleet.preempted)
        assert all(fleet.requests[id].preemptible and id in fleet.running for id in fleet.preempted)
        assert not fleet.planner.impossible()
        for placement in result.placements:
            self.check_node_of(placement)
        types = Counter([*fleet.claims.values(), *(node.type for node in fleet.nodes.values())])
        assert types.total() <= MAX_WORKERS
        assert all(count <= fleet.catalog[name].max_workers for name, count in types.items())
        assert sum(fleet.catalog[name].price * count for name, count in types.items()) <= CAP
        rationed = [one for one in fleet.running.values() if fleet.requests[one.id].project == "rationed"]
        assert sum(piece.mib for one in rationed for piece in one.slices) <= QUOTA * GIB

    def check_node_of(self, placement):
        fleet, node = self.fleet, self.fleet.nodes[placement.node]
        neighbours = [one for one in fleet.running.values() if one.node == node.id]
        needs = {one.id: fleet.requests[one.id].need for one in neighbours}
        need = needs[placement.id]
        assert node.closed is None and need.node in (None, node.type)
        assert need.spot in (None, fleet.catalog[node.type].spot)
        assert sum(one.milli_cpus for one in needs.values()) <= node.cpus * 1000
        assert sum(one.memory_mib for one in needs.values()) <= node.memory_mib
        assert sum(piece.mib for piece in placement.slices) >= (need.gpu_mib or 0) * abs(need.gpus)
        for piece in placement.slices:
            card = node.cards[piece.index]
            held = [
                (one.id, other.mib) for one in neighbours for other in one.slices if other.uuid == card.uuid
            ]
            assert sum(mib for _, mib in held) + card.foreign_mib <= card.mib
            assert len(held) == 1 or all(needs[id].gpu_mib for id, _ in held)
            teammates = [needs[id] for id, _ in held if need.team and needs[id].team == need.team]
            assert len(teammates) <= 1 or not any(one.apart for one in teammates)
            assert not need.models or card.model in need.models

    def rage(self, steps):
        events = [self.submit] * 5 + [self.finish, self.arrive, self.stop_a_victim] * 3
        events += [self.withdraw, self.lose_a_node, self.disturb_a_node]
        for _ in range(steps):
            self.fleet.now += self.random.choice([0, 0.1, 2, self.longest_step])
            for event in self.random.choices(events, k=self.random.choice([1, 1, 3])):
                event()
            self.decide()
            if self.waiting:
                assert self.fleet.why(self.random.choice(sorted(self.waiting))).endswith(".")

    def calm(self):
        fleet = self.fleet
        for node in list(fleet.nodes.values()):
            fleet.add(
                replace(node, closed=None, cards=tuple(replace(one, foreign_mib=0) for one in node.cards))
            )
        for _ in range(3 * len(self.waiting) + 10):
            fleet.now += max(11, self.longest_step // 10)
            for id in list(fleet.running):
                self.end(id)
            for id in list(fleet.claims):
                fleet.arrive(id)
            self.decide()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("seed", "longest_step"), [(seed, 15) for seed in range(12)] + [(seed, 2000) for seed in range(0, 16, 4)]
)
def test_nothing_is_overbooked_and_in_the_end_all_has_run_and_no_node_is_left(seed, longest_step):
    storm = Storm(seed, longest_step)
    storm.rage(150)
    storm.calm()

    assert {id: storm.fleet.why(id) for id in storm.waiting} == {}
    assert not storm.fleet.nodes and not storm.fleet.claims


def test_the_same_events_give_the_same_decisions():
    first, second = Storm(0), Storm(0)
    first.rage(60)
    second.rage(60)

    assert first.history == second.history
    assert any(result.placements for result in first.history[::2])
