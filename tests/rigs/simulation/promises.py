"""What the scheduler promises of cards, actions, machines and reasons."""

from collections import Counter

from rayfleet.specs.action import ActionSpec

_SAYS_NOTHING = (None, "unknown", "placed", "not_queued")


class SchedulerPromises:
    def __init__(self, world, record):
        self.world = world
        self.record = record

    def check(self):
        self._check_cards()
        self._check_actions()
        self._check_machines()

    def _check_cards(self):
        for vm in self.world.vms.values():
            held = Counter()
            for process in vm.processes.values():
                for slice in process.launch.slices:
                    held[slice["uuid"]] += slice["memory_mib"]
            assert all(held[card.uuid] <= card.capacity_mib for card in vm.cards), f"{vm.id} is overbooked"

    def _check_actions(self):
        world = self.world
        self._forget_unwitnessed_starts()
        assert max(world.starts.values(), default=0) <= 1, "an attempt started twice"
        running = Counter(key.action for _, key in world.processes())
        assert max(running.values(), default=0) <= 1, "an action runs twice at once"
        stored = dict(world.store.rows("SELECT id, state FROM actions"))
        assert stored.keys() >= set(self.record.accepted), "an accepted action is lost"
        if not world.scheduler.is_taking_over:
            assert all(stored.get(id) in ("starting", "running") for id in running), "an action runs unbooked"
        succeeded = {id for id, state in stored.items() if state == "succeeded"}
        assert succeeded <= world.successes, "a success was made up"

    def _forget_unwitnessed_starts(self):
        """An attempt whose head is lost, and whose node is gone or stopped, may be given its number again."""
        witnesses = self.record.only_witnesses
        for key, machine in list(witnesses.items()):
            if machine not in self.world.vms or self.world.vms[machine].stopped:
                self.world.starts[key] -= 1
                del witnesses[key]

    def _check_machines(self):
        world = self.world
        if world.scheduler.is_taking_over:
            return
        orders = world.machine_orders
        known = orders.busy + orders.terminate + orders.stop
        for vm in world.workers():
            if vm.id not in known:
                idle_for = world.now - max(vm.idle_since, vm.launched_at)
                assert not vm.processes, f"{vm.id} is busy, and could be ended as idle"
                assert vm.stopped or idle_for < 300, f"{vm.id} leaked"

    def check_launch(self, launch):
        """What an agent stores must be a spec that a user could have written."""
        reread = ActionSpec.parse(launch.spec.dump())
        assert reread.model_dump() == launch.spec.model_dump(), f"the spec of {launch.key} does not read back"

    def check_nothing_is_left_in_ray(self):
        self.world.tick()
        assert not (self.world.ray.claims() or self.world.ray.agents()), "a claim or an agent is left in Ray"

    def check_waiting(self):
        for view in self.world.scheduler.actions(["pending"]):
            code = view["reason_code"]
            assert code not in _SAYS_NOTHING, f"{view['id']} waits without a code"
            is_member = view["spec"].get("group") or view["spec"].get("nodes")
            assert code != "group" or is_member, f"{view['id']} waits for a group, and has none"

    def check_endings(self):
        """Every ending that was not pruned is still in the events and the attempts."""
        scheduler = self.world.scheduler
        for event in scheduler.events(0, limit=100_000):
            if event["type"] == "action.state" and event["data"]["state"] not in ("starting", "running"):
                code = event["data"]["reason_code"]
                assert code not in _SAYS_NOTHING, f"{event['subject']} waits or has ended without a code"
        for view in scheduler.actions():
            for ended in (view, *view["attempts"]):
                assert ended["reason_code"] not in _SAYS_NOTHING, f"{view['id']} has ended without a code"
