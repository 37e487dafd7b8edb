"""What the scheduler promises when things go wrong: deadlines, bounds, blame and money.

A scheduler that restarts begins its deadlines anew, so they are measured once the crashes have stopped.
"""

import json
from collections import Counter

from rayfleet.planning.pricing.faults import FIRST_PAUSE
from rayfleet.protocol.spending import hourly_cost

_SLACK = 300  # a few rounds of the calm
_STOP_SECONDS = 30 + 600
_ATTEMPTS = "SELECT node, record ->> 'reason_code' FROM attempts WHERE action = ?"
_NO_WORKER = "record ->> 'worker' IS NULL"  # which has but one attempt, whoever is to blame
_FAILED = f"SELECT id, spec, record ->> 'reason_code' FROM actions WHERE state = 'failed' AND {_NO_WORKER}"
_RETRIED = "SELECT id, record ->> 'retries_used' FROM actions WHERE record ->> 'retries_used' > 0"


class FailurePromises:
    def __init__(self, world, record):
        self.world = world
        self.record = record
        self._settings = world.config.settings
        self._began = {}  # by kind of wait and machine
        self._calm_since = None
        self._spoilt = set()  # the machines of a bad type that have failed a launch
        self._spoilt_allowed = 0

    def check(self):
        self._check_cap()
        if self._calm_since is not None:
            self._check_deadlines()
            self._check_bounds()

    def _check_cap(self):
        world = self.world
        cap = self._settings.max_hourly_cost
        billed = Counter(vm.type.name for vm in world.workers() if not vm.stopped)
        assert cap is None or hourly_cost(world.config.catalog, billed) <= cap + 1e-9, "the cap is passed"

    def check_after_tick(self):
        world = self.world
        self.record.counts["rounds in which the cap refused a launch"] += bool(world.capped)
        for id in self.record.forced & world.vms.keys():
            assert id in world.machine_orders.terminate, f"{id} is billed after it was deleted by force"
        self._check_blame()

    # Blame.

    def _check_blame(self):
        store = self.world.store
        for id, retries_used in store.rows(_RETRIED):
            assert retries_used <= self.record.failures[id], f"{id} is charged a retry for another's fault"
        for id, spec, code in store.rows(_FAILED):
            if code == "command_failed":
                assert self.record.failures[id], f"{id} has failed for the loss of a peer"
            elif code == "node_fault" and json.loads(spec).get("on_node_loss") != "fail":
                nodes = {node for node, code in store.rows(_ATTEMPTS, (id,)) if code == "node_fault"}
                assert len(nodes) > 2, f"{id} is charged with the fault of its node"

    # Deadlines and bounds.

    def begin_calm(self):
        world = self.world
        self._calm_since = world.now
        # Two bad nodes pause a type, and two more may be on their way. A sound one that is left forgives it.
        sound = sum(vm.type.name in world.bad_types and not vm.fails_launches for vm in world.workers())
        self._note_spoilt()
        self._spoilt_allowed = len(self._spoilt) + 4 * (1 + sound)

    def _note_spoilt(self):
        for vm in self.world.workers():
            if vm.type.name in self.world.bad_types and vm.fails_launches and vm.keepsakes:
                self._spoilt.add(vm.id)

    def _check_deadlines(self):
        began = {}
        for vm in self.world.workers():
            for wait, deadline in self._waits_of(vm):
                since = began[wait, vm.id] = self._began.get((wait, vm.id), self.world.now)
                assert self.world.now - since <= deadline + _SLACK, f"{vm.id} is {wait} past its deadline"
        self._began = began

    def _waits_of(self, vm):
        if vm.stopped:
            return
        settings = self._settings
        unsaved = settings.retention.unsaved
        # Its other actions are then told to stop, and may ignore that too.
        to_end_a_stuck_node = 2 * (_STOP_SECONDS + unsaved)
        if vm.cut_off:
            yield "cut off", settings.join_timeout
        if vm.agent_is_frozen:
            yield "silent", settings.orphan_timeout + unsaved
        if any(process.stopping for process in vm.processes.values()):
            yield "stopping an attempt", to_end_a_stuck_node
        if vm.id in self.record.deleted:
            yield "deleted, but billed", to_end_a_stuck_node
        if (vm.problem or vm.fault) and not vm.processes:
            yield "closed and empty", 300 + settings.orphan_timeout * vm.agent_is_frozen

    def check_states(self):
        """Nodes that are known to be silent or faulty do not show as ready."""
        for view in self.world.scheduler.nodes():
            vm = self.world.vms.get(view["id"])
            if vm is None or view["state"] != "ready":
                continue
            silent_since = self._began.get(("silent", vm.id), self.world.now)
            assert self.world.now - silent_since <= 30, f"{vm.id} shows as ready, and is silent"
            assert not (vm.problem and vm.id in self.world.links), f"{vm.id} shows as ready, and is closed"

    def _check_bounds(self):
        kills = sum(at > self._calm_since for at in self.record.kills)
        assert kills <= 10 * self._settings.max_losses, "an action kills nodes without bound"
        pauses = (self.world.now - self._calm_since) // FIRST_PAUSE
        self._note_spoilt()
        unexcused = self._spoilt - self.record.troubled
        assert len(unexcused) <= self._spoilt_allowed + 2 * pauses, "bad nodes are replaced without bound"
