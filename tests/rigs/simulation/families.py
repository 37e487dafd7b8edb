"""Actions with Ray workers or further ranks: what their users and heads do, and what they are promised."""

from collections import Counter, defaultdict
from contextlib import suppress
from itertools import count

from rayfleet.errors import Conflict, Unavailable
from rayfleet.protocol.views import LIVE_STATES
from rayfleet_actors.protocol.workers import WantedWorker, WorkersWish

MOST_WORKERS = 3
# Each live worker that nobody has told to end, with the attempt that it is part of.
_WANTED_WORKERS = """
    SELECT id, parent, actions.record ->> '$.worker.cluster' FROM actions
    LEFT JOIN attempts ON action = id AND attempts.ended_at IS NULL
    WHERE parent NOT NULL AND group_id IS NULL AND actions.ended_at IS NULL
    AND coalesce(attempts.record ->> 'intent', '') NOT IN ('stop', 'fail')
"""
_UNFINISHED_RANKS = """
    SELECT first.id FROM actions AS first JOIN actions AS other ON other.parent = first.id
    WHERE first.state = 'succeeded' AND other.group_id NOT NULL AND other.state != 'succeeded'
"""


class Families:
    def __init__(self, world, record, users):
        self.world = world
        self.dice = world.dice
        self.record = record
        self.users = users
        self._numbers = count(1)
        self._wishes = {}  # by attempt: the workers that its head wants
        self._apart = set()  # the numbers that were asked for so
        self._tokens = {}  # by attempt

    def weights(self):
        return {self.submit_with_ray: 5, self.submit_with_nodes: 1.5, self.cluster_scales: 12}

    def submit_with_ray(self):
        ray = {"workers": f"0-{MOST_WORKERS}", "gpu_memory": f"{self.dice.randint(1, 6)}GiB"}
        small = {"gpu_memory": None, "gpus": None, "priority": 5}  # so that it and its workers often start
        self.users.submit_one(ray=ray, **small, keep_warm=self.dice.choice([None, 40]))

    def submit_with_nodes(self):
        self.users.submit_one(nodes=self.dice.randint(2, 3), keep_warm=self.dice.choice([None, 40]))

    def cluster_scales(self):
        """A head states its wish. It may be one that the scheduler has given up, or a call that is late."""
        heads = [key for vm, key in self.world.processes() if vm.processes[key].launch.spec.ray]
        key = self.dice.one_of(self._wishes if self.dice.chance(0.1) else heads)
        if key is None:
            return
        wanted = [one for one in self._wishes.get(key, ()) if self.dice.chance(0.9)]
        if len(wanted) < MOST_WORKERS:
            wanted.append(WantedWorker(next(self._numbers), apart=self.dice.chance(0.3)))
        self._apart.update(one.number for one in wanted if one.apart)
        self._wishes[key] = wanted
        with suppress(Conflict, Unavailable):
            statuses = self.world.scheduler.set_workers(key, WorkersWish(f"head:{key.number}", wanted))
            live = {status.number for status in statuses if status.state in LIVE_STATES}
            self._wishes[key] = [one for one in wanted if one.number in live]

    def check_launch(self, launch):
        worker_of = launch.worker_of
        if worker_of:
            self.record.counts["workers started"] += 1
            head = (worker_of.action, int(worker_of.address.removeprefix("head:")))
            assert launch.secrets["RAY_AUTH_TOKEN"] == self._tokens[head], f"{launch.key} has another token"
        elif launch.spec.ray:
            self._tokens[launch.key] = launch.secrets["RAY_AUTH_TOKEN"]
        elif launch.spec.nodes > 1:
            self.record.counts["ranks started"] += 1

    def check(self):
        self._check_cards()
        if not self.world.scheduler.is_taking_over:
            self._check_workers()
            assert not self.world.store.rows(_UNFINISHED_RANKS), "an action has succeeded before its ranks"

    def _check_workers(self):
        store = self.world.store
        going_on = set(store.rows("SELECT action, number FROM attempts WHERE ended_at IS NULL"))
        sizes = Counter()
        for id, parent, cluster in store.rows(_WANTED_WORKERS):
            attempt = int(cluster.rpartition("/")[2])
            assert (parent, attempt) in going_on, f"worker {id} outlives its parent's attempt"
            sizes[cluster] += 1
        # A restored head has the workers of its copy and those of the nodes, until it hears the next wish.
        if not self.record.counts["heads lost"]:
            assert max(sizes.values(), default=0) <= MOST_WORKERS, "a cluster has too many workers"

    def _check_cards(self):
        on_card = defaultdict(list)  # by card and team: whether each is to be apart
        for vm, key in self.world.processes():
            launch = vm.processes[key].launch
            for piece in launch.slices:
                if worker_of := launch.worker_of:
                    team = (worker_of.action, worker_of.address)
                    on_card[piece["uuid"], team].append(worker_of.number in self._apart)
                elif launch.spec.nodes > 1:
                    on_card[piece["uuid"], launch.spec.labels["team"]].append(True)
        assert not any(len(each) > 1 and any(each) for each in on_card.values()), "two ranks share a card"
