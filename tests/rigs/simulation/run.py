"""One run: seeded steps with faults, then calm until all work is done."""

from collections import Counter
from contextlib import closing
from dataclasses import replace
from itertools import zip_longest

from rayfleet.errors import StoreError
from rayfleet.protocol.views import LIVE_STATES
from rayfleet_actors.head.artifacts.inventory import STRAYS_KEPT
from rayfleet_actors.head.store.profiles import Figure, Profiles
from rigs.catalog import HEAD, worker_type
from rigs.simulation.agents import Agents
from rigs.simulation.data_promises import DataPromises
from rigs.simulation.failure_promises import FailurePromises
from rigs.simulation.families import Families
from rigs.simulation.faults import Faults
from rigs.simulation.head import SteppedWorld
from rigs.simulation.promises import SchedulerPromises
from rigs.simulation.record import Record
from rigs.simulation.stepping import Dice
from rigs.simulation.troubles import Troubles
from rigs.simulation.users import Users

TYPES = (
    HEAD,
    worker_type("small", [16], 0.5),
    worker_type("spot", [16, 16], 0.6, spot=True),
    worker_type("big", [24, 24], 2.0, max_workers=1),
)
DISK_MIB = {"head": 12, "small": 12, "spot": 20, "big": 40}  # a tree has 1 to 12
STEPS = 250
_CALM = [4] * 40 + [30] * 30 + [60] * 500  # the seconds of each round after the steps
_ROUNDS_WITH_TROUBLES = 20
_PATIENCE = 4 * 3600  # with a bad type: long enough to see that it is not rented without bound


class BrokenPromise(AssertionError):
    pass


def _nothing():
    pass


def _some_settings(dice, may_prune):
    retention = {
        "size": dice.choice([None, "24MiB", "48MiB"]),
        "age": 60 if dice.chance(0.3) and may_prune else "30d",
        "unsaved": 60,
    }
    return {
        "policy": dice.choice(["least-waste", "best-fit", "spread", "whole-gpu"]),
        "linger": 3,
        "join_timeout": 200,
        "orphan_timeout": 300,
        "max_losses": 3,
        "max_hourly_cost": dice.choice([None, 2.7]),
        "storage": "s3://team" if dice.chance(0.5) else None,
        "retention": retention,
    }


class Simulation:
    def __init__(self, seed, may_prune=True, often=None):
        """`often` names a step that is to be taken ten times as often."""
        self.seed = seed
        self._often = often
        # They leave less time for work and saving, so half of the runs go without.
        self._has_troubles = seed % 2 == 1 or often is not None
        self._has_families = seed % 5 == 4 or often == "submit_with_ray"
        self.dice = dice = Dice(seed)
        self.record = record = Record()
        self.world = world = SteppedWorld(dice, TYPES, _some_settings(dice, may_prune))
        self.users = Users(world, record)
        self.families = Families(world, record, self.users)
        self.agents = Agents(world, record)
        self.troubles = Troubles(world, record, self.agents)
        self.faults = Faults(world, record, self.agents, self.troubles)
        self.promises = SchedulerPromises(world, record)
        self.data_promises = DataPromises(world, record, self.agents)
        self.failure_promises = FailurePromises(world, record)
        world.disk_mib = DISK_MIB
        world.vms[next(iter(world.vms))].disk_mib = DISK_MIB["head"]
        world.on_start = self._started
        world.on_exit = self.agents.exit
        world.objects.on_delete = self.data_promises.check_deletion
        world.on_release = self.data_promises.check_release
        self._has_busy_cards = seed % 3 == 0
        if self._has_busy_cards:
            Profiles(world.store).record("train", "earlier", Figure(90))
            world.restart_scheduler()

    def _started(self, vm, launch):
        self.agents.start(vm, launch)
        self.promises.check_launch(launch)
        self.families.check_launch(launch)
        self.data_promises.check_launch(vm, launch)
        if self._has_busy_cards:
            self._keep_cards_busy(vm, launch)

    def _keep_cards_busy(self, vm, launch):
        vm.cards = [replace(card, utilization=100) for card in vm.cards]
        usage = {"gpu_utilization": 50, "gpu_utilization_of": "action"}
        vm.note(replace(vm.statuses[launch.key], usage=usage))
        action = self.world.scheduler._parts.actions.live.get(launch.key.action)
        note = action and action.attempt and action.attempt.placement_note
        self.record.counts["starts away from busy actions"] += "kept away" in (note or "")

    def _weights(self):
        weights = {
            self.time_passes: 30,
            self.process_ends: 10,
            self.library_works: 6,
            self.users.submit: 8,
            self.users.step_in: 4,
            self.users.remove: 1.5,
            self.users.begin_or_give_up_shutdown: 1,
            self.agents.save_or_retry: 12,
            self.agents.late_call_arrives: 5,
            self.faults.listen: 25,
            self.faults.send: 25,
            self.faults.late_orders_arrive: 3,
            self.faults.crash: 2,
            self.faults.write_fails: 2,
            self.faults.node_fault: 3,
            self.faults.cloud_fault: 1,
            self.users.delete_node: 0.5,
        }
        if self._has_families:
            weights |= self.families.weights()
        if self._has_troubles:
            weights |= self.troubles.weights() | {
                self.users.submit_killer: 0.4,
                self.troubles.type_goes_bad: 0.2,
                self.troubles.plain_ray_work_comes_or_goes: 0.5,
            }
        if self.world.has_bucket:
            return weights | {self.world.copy_store: 2, self.head_is_lost: 1}
        return weights | {self.faults.room_on_head_changes: 1}

    def run(self):
        try:
            with closing(self.world.loop):
                for step in self._choose(self._weights(), STEPS):
                    self._take(step)
                self._recover()
                self.promises.check_nothing_is_left_in_ray()
                self.promises.check_endings()
                self._collect_everything()
        except Exception as error:
            kind = BrokenPromise if isinstance(error, AssertionError) else RuntimeError
            often = f" --often {self._often}" if self._often else ""
            command = f"scripts/simulate-faults --seed {self.seed}{often}"
            raise kind(f"seed {self.seed}: {error!r}. Repeat it with: {command}") from error

    def _choose(self, weights, count):
        shares = [weight * (10 if step.__name__ == self._often else 1) for step, weight in weights.items()]
        return self.dice.choices(list(weights), shares, k=count)

    def counts(self):
        """Say how often the run has met each thing, which shows that its checks were not idle."""
        return self.record.counts + Counter(attempts=len(self.world.starts))

    def _take(self, step):
        try:
            step()
        except StoreError:
            for node in list(self.world.links):
                self.world.break_link(node)
        self._check()
        if self.world.loop.has_work and self.dice.chance(0.6):
            self.world.loop.step()
            self._check()

    def _check(self):
        self.data_promises.check()  # first, as it notes the actions that were rightly removed
        self.promises.check()
        self.failure_promises.check()
        if self._has_families:
            self.families.check()

    def time_passes(self):
        world = self.world
        world.now += self.dice.choice([0.5, 1, 3, 8])
        if self.dice.chance(0.8):
            world.autoscale()
        world.free_what_was_let_go()
        world.tick()
        self.failure_promises.check_after_tick()
        if world.now % 4 == 0:  # explaining the whole queue at each step would double the run's time
            self.promises.check_waiting()

    def process_ends(self):
        if process := self.dice.one_of(self.world.processes()):
            self.troubles.try_to_end(*process, code=int(self.dice.chance(0.2)))

    def library_works(self):
        world = self.world
        world.library_is_ahead_by += self.dice.choice([0, 0, 700, 4000, 25_000])
        if self.dice.chance(0.15):
            world.on_head(lambda library: library.take_stock())
        elif self.dice.chance(0.3):
            world.scheduler.prune()
        else:
            world.on_head(lambda library: library.tidy())

    def head_is_lost(self):
        self.record.counts["heads lost"] += 1
        self.faults.head_is_lost()
        self.data_promises.look_at_restored_store()

    def _recover(self):
        world = self.world
        self.faults.end()
        world.loop.is_hurried = True
        self.failure_promises.begin_calm()
        # These do not disturb the scheduler itself, so its deadlines can be measured while they go on.
        rounds = _ROUNDS_WITH_TROUBLES if self._has_troubles else 0
        troubles = self._choose(self.troubles.weights() | {self.users.submit_pair: 0.3, _nothing: 4}, rounds)
        patient_until = world.now + _PATIENCE
        for seconds, trouble in zip_longest(_CALM, troubles, fillvalue=_nothing):
            self._calm_round(seconds, trouble)
            if world.now > patient_until:
                self.users.give_up_on_what_needs_a_bad_type()
            counts = world.scheduler.counts()
            has_work = any(counts[state] for state in LIVE_STATES)
            if not (has_work or world.workers() or world.scheduler.is_taking_over):
                return
        left = [(view["id"], view["state"], view["reason"]) for view in world.scheduler.actions(LIVE_STATES)]
        assert not left, f"work is left undone: {left}"
        nodes = [(node["id"], node["state"], node["reason"]) for node in world.scheduler.nodes()]
        raise AssertionError(f"nodes have leaked: {nodes}")

    def _calm_round(self, seconds, trouble):
        world = self.world
        world.now += seconds
        world.run(1)
        self._check()
        self.failure_promises.check_after_tick()
        self.failure_promises.check_states()
        trouble()
        for process in world.processes():
            self.troubles.try_to_end(*process)
        world.loop.settle()
        self._check()
        self.users.clear_up()

    def _collect_everything(self):
        world = self.world
        for work in (lambda library: library.take_stock(), lambda library: library.tidy()):
            world.library_is_ahead_by += STRAYS_KEPT + 1
            call = world.on_head(work)
            world.loop.settle()
            call.result()
        self._check()
        self.data_promises.check_nothing_is_left_over()
