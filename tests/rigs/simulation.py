"""Drives the real scheduler through a seeded run of faults, checking its promises after every step."""

import random
import sqlite3
from collections import Counter
from contextlib import suppress

from rayfleet.errors import Conflict, InvalidInput, NotFound, StoreError
from rayfleet.protocol.views import LIVE_STATES
from rayfleet_actors.protocol.messages import StaleSession
from rigs.catalog import HEAD, worker_type
from rigs.world import World

TYPES = (
    HEAD,
    worker_type("small", [16], 0.5),
    worker_type("spot", [16, 16], 0.6, spot=True),
    worker_type("big", [24, 24], 2.0, max_workers=1),
)
STEPS = 250
_SAYS_NOTHING = (None, "unknown", "placed", "not_queued")


class BrokenPromise(AssertionError):
    pass


class FailingDisk:
    """Stands in for the store's connection, and fails one statement when told to."""

    def __init__(self, connection):
        self.connection = connection
        self.writes_left = None

    def __getattr__(self, name):
        return getattr(self.connection, name)

    def execute(self, sql, values=()):
        if self.writes_left is not None and not sql.lstrip().startswith(("SELECT", "ROLLBACK")):
            self.writes_left -= 1
            if self.writes_left < 0:
                self.writes_left = None
                raise sqlite3.OperationalError("database or disk is full")
        return self.connection.execute(sql, values)


class Simulation:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        policy = self.random.choice(["least-waste", "best-fit", "spread", "whole-gpu"])
        has_bucket = self.chance(0.5)
        fleet = {"policy": policy, "linger": 3, "join_timeout": 200}
        self.world = World(TYPES, fleet | {"storage": "s3://team" if has_bucket else None}, max_workers=4)
        self.disk = self.world.store.db = FailingDisk(self.world.store.db)
        self.accepted, self.batches, self.in_flight = [], [], []
        self.only_witnesses = {}  # by attempt: its machine, if the restored head did not know of it
        self.weights = {
            self.submit: 8,
            self.time_passes: 30,
            self.listen: 25,
            self.send: 25,
            self.process_ends: 10,
            self.user_steps_in: 3,
            self.late_orders_arrive: 3,
            self.crash: 2,
            self.disk_fills: 2,
            self.node_fault: 3,
            self.cloud_fault: 1,
        }
        if has_bucket:
            self.world.copy_store()
            self.weights |= {self.world.copy_store: 4, self.head_is_lost: 1}

    def run(self):
        try:
            for step in self.random.choices(list(self.weights), list(self.weights.values()), k=STEPS):
                try:
                    step()
                except StoreError:
                    for node in list(self.world.links):
                        self.world.break_link(node)
                self.check()
            self.recover()
            self.check_endings()
        except Exception as error:
            kind = BrokenPromise if isinstance(error, AssertionError) else RuntimeError
            raise kind(
                f"seed {self.seed}: {error!r}. Repeat it with: scripts/simulate-faults --seed {self.seed}"
            ) from error

    def chance(self, share):
        return self.random.random() < share

    def some_vm(self):
        return self.random.choice(self.world.workers() or [None])

    def some_node(self):
        return self.random.choice(sorted({*self.world.links, *self.world.vms}))

    def submit(self):
        if self.batches and self.chance(0.15):  # a client repeats a request whose answer it missed
            specs = self.random.choice(self.batches)
        else:
            group = f"g{len(self.batches)}" if self.chance(0.15) else None
            count = 2 if group else self.random.randint(1, 3)
            specs = [self.spec(f"a{len(self.batches)}-{index}", group) for index in range(count)]
            self.batches.append(specs)
        with suppress(InvalidInput):
            self.accepted += [id for id in self.world.submit(*specs) if id not in self.accepted]

    def spec(self, id, group):
        choice = self.random.choice
        size = choice(
            [{"gpu_memory": f"{self.random.randint(1, 22)}GiB"}] * 5 + [{"gpus": choice([1, 2])}, {}]
        )
        return size | {
            "id": id,
            "group": group,
            "retries": choice([0, 0, 2]),
            "priority": choice([0, 0, 5]),
            "preemptible": self.chance(0.4),
            "on_node_loss": "fail" if self.chance(0.1) else "requeue",
            "after": [choice(self.accepted)] if self.accepted and self.chance(0.15) else [],
        }

    def time_passes(self):
        self.world.now += self.random.choice([0.5, 1, 3, 8])
        if self.chance(0.8):
            self.world.autoscale()
        self.world.tick()
        if self.world.now % 4 == 0:  # explaining the whole queue at each step would double the run's time
            self.check_waiting()

    def listen(self):
        def deliver(node, report, attaching):
            if self.chance(0.08):
                raise StaleSession("the report was lost")
            self.world.scheduler.hear(node, report, attaching)
            if self.chance(0.1):
                self.world.scheduler.hear(node, report)

        self.world.listen(self.some_node(), deliver)

    def send(self):
        def deliver(*message):
            if self.chance(0.2):
                self.in_flight.append(message)
            if self.chance(0.1):
                raise StaleSession("the orders were lost")
            self.world.apply(*message)
            if self.chance(0.08):
                raise StaleSession("their answer was lost")

        self.world.send(self.some_node(), deliver)

    def late_orders_arrive(self):
        if self.in_flight:
            with suppress(StaleSession):
                self.world.apply(*self.random.choice(self.in_flight))

    def process_ends(self):
        if processes := self.world.processes():
            self.world.exit(*self.random.choice(processes), code=int(self.chance(0.2)))

    def user_steps_in(self):
        scheduler, vm = self.world.scheduler, self.some_vm()
        with suppress(Conflict, InvalidInput, NotFound):
            if vm and self.chance(0.3):
                scheduler.operate_node(self.random.choice(["drain", "delete", "restart"]), vm.id)
            elif self.chance(0.15):
                scheduler.add_node(self.random.choice(["small", "big"]), keep_for=30)
            elif self.accepted:
                self.random.choice([scheduler.stop, scheduler.restart])(self.random.choice(self.accepted))

    def crash(self):
        (self.world.restart_head if self.chance(0.25) else self.world.restart_scheduler)()

    def head_is_lost(self):
        """What was accepted since the last copy may be lost, unless a node that is left has started it."""
        world = self.world
        self.disk.writes_left = None
        world.lose_head()
        copied = {id for (id,) in world.store.rows("SELECT id FROM actions")}
        self.accepted = [id for id in self.accepted if id in copied]
        attempts = set(world.store.rows("SELECT action, number FROM attempts"))
        for vm in world.vms.values():
            self.only_witnesses |= {key: vm.id for key in vm.keepsakes if key not in attempts}
        for key in list(world.starts):
            if key not in attempts and key not in self.only_witnesses:
                del world.starts[key]

    def forget_unwitnessed_starts(self):
        """An attempt that was lost with both its head and its node may be given its number again."""
        for key, machine in list(self.only_witnesses.items()):
            if machine not in self.world.vms:
                self.world.starts[key] -= 1
                del self.only_witnesses[key]

    def disk_fills(self):
        self.disk.writes_left = self.random.randint(0, 8)

    def node_fault(self):
        if (vm := self.some_vm()) is None:
            return
        fault = self.random.choice(
            ["agent dies", "vanishes", "is cut off", "heals", "heals", "notice", "reboots"]
        )
        if fault == "agent dies":
            vm.session = None
        elif fault == "vanishes":
            self.world.destroy(vm)
        elif fault == "is cut off":
            vm.cut_off, vm.alive = True, False
        elif fault == "heals":
            vm.cut_off = False
        elif fault == "notice":
            vm.notice = "terminate" if vm.type.spot else None
        else:
            vm.session, vm.alive = None, False
            for key in list(vm.processes):
                vm.end(key, "lost", None)

    def cloud_fault(self):
        world = self.world
        if self.chance(0.5):
            world.shortages = {self.random.choice(["small", "spot", "big"]): "no capacity"}
        elif world.now > world.cloud_down_until + 60:
            # Shorter than lost_node_timeout, past which the promise of one attempt at a time ends.
            world.cloud_down_until = world.now + 40

    def check(self):
        self.check_cards()
        self.check_actions()
        self.check_machines()

    def check_cards(self):
        for vm in self.world.vms.values():
            held = Counter()
            for process in vm.processes.values():
                for slice in process.launch.slices:
                    held[slice["uuid"]] += slice["memory_mib"]
            assert all(held[card.uuid] <= card.capacity_mib for card in vm.cards), f"{vm.id} is overbooked"

    def check_actions(self):
        world = self.world
        self.forget_unwitnessed_starts()
        assert max(world.starts.values(), default=0) <= 1, "an attempt started twice"
        running = Counter(key.action for _, key in world.processes())
        assert max(running.values(), default=0) <= 1, "an action runs twice at once"
        stored = dict(world.store.rows("SELECT id, state FROM actions"))
        assert stored.keys() >= set(self.accepted), "an accepted action is lost"
        if not world.scheduler.is_taking_over:
            assert all(stored.get(id) in ("starting", "running") for id in running), "an action runs unbooked"
        assert all(id in world.successes for id in stored if stored[id] == "succeeded"), (
            "a success was made up"
        )

    def check_machines(self):
        world = self.world
        for vm in world.workers():
            known = vm.id in world.machine_orders.busy + world.machine_orders.terminate
            known = known or world.scheduler.is_taking_over
            assert known or not vm.processes, f"{vm.id} is busy, and could be ended as idle"
            assert known or vm.stopped or world.now - max(vm.idle_since, vm.launched_at) < 300, (
                f"{vm.id} leaked"
            )

    def check_waiting(self):
        for view in self.world.scheduler.actions(["pending"]):
            code = view["reason_code"]
            assert code not in _SAYS_NOTHING, f"{view['id']} waits without a code"
            assert code != "group" or view["spec"]["group"], f"{view['id']} waits for a group, and has none"

    def check_endings(self):
        """Every ending that there ever was is still in the events and the attempts."""
        scheduler = self.world.scheduler
        for event in scheduler.events(0, limit=100_000):
            if event["type"] == "action.state" and event["data"]["state"] not in ("starting", "running"):
                code = event["data"]["reason_code"]
                assert code not in _SAYS_NOTHING, f"{event['subject']} waits or has ended without a code"
        for view in scheduler.actions():
            for ended in (view, *view["attempts"]):
                assert ended["reason_code"] not in _SAYS_NOTHING, f"{view['id']} has ended without a code"

    def recover(self):
        world = self.world
        self.disk.writes_left, world.shortages = None, {}
        for _ in range(400):
            world.now += 4
            world.run(1)
            self.check()
            for process in world.processes():
                world.exit(*process)
            counts = world.scheduler.counts()
            if not any(counts[state] for state in LIVE_STATES) and not world.workers():
                return
        left = [(view["id"], view["state"], view["reason"]) for view in world.scheduler.actions(LIVE_STATES)]
        assert not left, f"work is left undone: {left}"
        raise AssertionError(
            f"nodes have leaked: {[(n['id'], n['state'], n['reason']) for n in world.scheduler.nodes()]}"
        )
