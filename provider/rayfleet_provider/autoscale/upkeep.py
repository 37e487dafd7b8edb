"""What the provider does on the head besides obeying the autoscaler.

It follows the scheduler's orders, ends machines that are late or left over, and reports to the scheduler.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path

from rayfleet.protocol.exchange import CloudReport, Machine, MachineOrders
from rayfleet.specs.units import format_seconds
from rayfleet_provider import tags
from rayfleet_provider.autoscale.errands import Errands
from rayfleet_provider.autoscale.inventory import (
    LIVE,
    SWITCHED_OFF,
    Inventory,
    has_joined,
    is_of_type,
    is_outdated,
    is_stopped_by_user,
)
from rayfleet_provider.autoscale.launcher import Launcher
from rayfleet_provider.autoscale.orders import Orders
from rayfleet_provider.cloud import Cloud, Instance, State
from rayfleet_provider.errors import CloudError

logger = logging.getLogger(__name__)

_PAUSE_WHILE_NOT_IN_CHARGE = 2.0
_LONGEST_WAIT_FOR_RAY = 20  # seconds without a listing, after which the provider lists by itself


class Upkeep:
    """Decides afresh from each listing, so whatever failed is simply tried again."""

    def __init__(
        self,
        cloud: Cloud,
        inventory: Inventory,
        launcher: Launcher,
        clock: Callable[[], float],
        *,
        state: Path,
        join_timeout: float,
        reuse: bool,
        is_in_charge: Callable[[], bool] = lambda: True,
    ) -> None:
        self._cloud = cloud
        self._inventory = inventory
        self._launcher = launcher
        self._clock = clock
        self._state = state
        self._join_timeout = join_timeout
        self._reuse = reuse
        self._is_in_charge = is_in_charge
        self._orders = Orders(state, inventory, clock)
        self._ordered_to_end: set[str] = set()
        self._reviewed_at = clock()
        self._waiting_since: dict[str, float] = {}  # machines that have yet to join
        self._to_readopt: set[str] = set()
        self._errands = Errands()
        self._watching = Errands()
        self._reporting = threading.Lock()

    def orders(self) -> MachineOrders:
        return self._orders.read()

    def after_listing(self, instances: Sequence[Instance]) -> set[str]:
        """Start what a listing calls for, and report it. Returns the machines that Ray must not see in it.

        It does not return while this head is not in charge, which is the one way to pause Ray's autoscaler.
        """
        listed = {each.id for each in instances}
        gone: set[str] = set()
        if not self._is_in_charge():
            self._wait_until_in_charge()
            instances = self._inventory.refresh()
            gone = listed - {each.id for each in instances if each.state in LIVE}
        self._review(instances)
        hidden = set(self._to_readopt)
        self._to_readopt -= hidden
        return hidden | gone

    def _wait_until_in_charge(self) -> None:
        self.report()  # from which a scheduler that takes over learns of the workers
        while not self._is_in_charge():
            self._begin_again()
            time.sleep(_PAUSE_WHILE_NOT_IN_CHARGE)
        self._begin_again()

    def _begin_again(self) -> None:
        """Count no machine as late, or as unclaimed: none can join a head that is not in charge."""
        self._orders.begin_again()
        self._waiting_since = {}
        self._reviewed_at = self._clock()

    def between_listings(self) -> None:
        """Do what must not wait for Ray's autoscaler, which may be stuck, or for a listing, which may fail.

        Call it often. It ends the machines that the scheduler has just ordered to be, and never blocks.
        """
        ordered = set(self.orders().terminate)
        is_overdue = self._clock() - self._reviewed_at > _LONGEST_WAIT_FOR_RAY
        due = ordered if is_overdue else ordered - self._ordered_to_end
        self._ordered_to_end = ordered
        known = filter(None, map(self._inventory.get, due))
        for worker in _workers(known):
            if worker.state is not State.ENDING:
                self._send_to_end(worker)
        if is_overdue:
            self._reviewed_at = self._clock()
            self._errands.send("list the machines", self._list_in_rays_place)

    def watch(self) -> None:
        """Call `between_listings` every second from now on, in a thread of its own."""

        def run() -> None:
            while True:
                time.sleep(1)
                try:
                    self.between_listings()
                except Exception:  # such as no thread to be had; the next second may be better
                    logger.exception("Could not follow the scheduler's orders")

        self._watching.send("follow the scheduler's orders", run)

    def _list_in_rays_place(self) -> None:
        if self._is_in_charge():
            self._review(self._inventory.refresh())

    def _review(self, instances: Sequence[Instance]) -> None:
        self._reviewed_at = self._clock()
        workers = _workers(instances)
        self._note_live([each for each in workers if each.state in LIVE])
        self._launcher.budget.note_listing()
        orders = self.orders()
        for worker in workers:
            self._tend(worker, orders)
        for node_id in self._inventory.unwritten():
            self._errands.send(f"tag {node_id}", partial(self._inventory.write_tags, node_id))
        self.report()

    def _note_live(self, workers: Sequence[Instance]) -> None:
        self._orders.note_live(workers)
        joining = [each.id for each in workers if not has_joined(each)]
        self._waiting_since = {name: self._waiting_since.get(name, self._clock()) for name in joining}

    def _tend(self, worker: Instance, orders: MachineOrders) -> None:
        if worker.state is State.ENDING:
            return
        if worker.id in orders.terminate or worker.state is State.DEAD:
            self._send_to_end(worker)
        elif worker.id in orders.stop and worker.can_stop:
            if worker.state in LIVE:
                self._errands.send(f"stop {worker.id}", partial(self._stop, [worker], orders))
        elif worker.state is State.STOPPED:
            if not self._is_worth_keeping(worker, orders):
                self._send_to_end(worker)
        elif self._is_late(worker) and worker.id not in orders.busy:
            self._blame(worker, f"did not join within {format_seconds(self._join_timeout)}")
            self._send_to_end(worker)

    def _is_worth_keeping(self, stopped: Instance, orders: MachineOrders) -> bool:
        is_wanted = stopped.id in orders.resume or is_stopped_by_user(stopped)
        return stopped.can_stop and (is_wanted or self._reuse)

    def _is_late(self, worker: Instance) -> bool:
        since = self._waiting_since.get(worker.id)
        return since is not None and self._clock() - since > self._join_timeout

    def _send_to_end(self, worker: Instance) -> None:
        self._errands.send(f"terminate {worker.id}", partial(self._terminate, [worker]))

    def wait(self) -> None:
        """Wait until the errands under way are done."""
        self._errands.wait()

    def release(self, instances: Sequence[Instance]) -> None:
        """Stop, end or take back each of the machines that the autoscaler is done with."""
        orders = self.orders()
        to_stop = []
        to_end = []
        for each in instances:
            if each.id in orders.terminate:
                to_end.append(each)
            elif each.id in orders.stop and each.can_stop:
                to_stop.append(each)
            elif each.id in orders.busy and each.state in LIVE:
                # Ray has already left it. Missing from one listing and back in the next, it is taken for a
                # new machine and Ray is started on it again, around its running actions.
                self._to_readopt.add(each.id)
            elif self._reuse and each.can_stop and has_joined(each):
                to_stop.append(each)
            else:
                if each.tags.get(tags.STATUS) == tags.UPDATE_FAILED:
                    self._blame(each, "could not be set up")
                to_end.append(each)
        try:
            self._terminate(to_end)
        finally:
            self._stop(to_stop, orders)

    def drop_outdated(self, new: dict[str, str]) -> None:
        """Terminate the stopped spares of a type whose `node_config` has changed: none will be used again."""
        orders = self.orders()
        for each in self._inventory.all():
            is_wanted = is_stopped_by_user(each) or each.id in (*orders.stop, *orders.resume)
            is_spare = each.state is State.STOPPED and not is_wanted
            if is_spare and is_of_type(each, new) and is_outdated(each, new):
                self._send_to_end(each)

    def _blame(self, worker: Instance, fault: str) -> None:
        """Pause the worker's type, as the next would most likely fail the same way, at the same cost."""
        cause = f"{worker.id} {fault}; see logs/monitor.* in Ray's session folder on the head"
        self._launcher.refuse(worker.tags.get(tags.TYPE, ""), CloudError(cause))

    def _terminate(self, instances: Sequence[Instance]) -> None:
        if instances:
            self._cloud.terminate([each.id for each in instances])
            self._inventory.note_ended(each.id for each in instances)
            for each in instances:
                if each.state is not State.STOPPED:
                    self._launcher.note_freed(each.tags.get(tags.TYPE, ""))

    def _stop(self, instances: Sequence[Instance], orders: MachineOrders) -> None:
        for each in instances:
            if each.id in orders.stop and not is_stopped_by_user(each):
                self._inventory.tag(each.id, {tags.STOPPED_BY_USER: "yes"})
        if instances:
            self._cloud.stop([each.id for each in instances])
            self._inventory.note_ended(each.id for each in instances)

    def report(self) -> None:
        """Tell the scheduler which machines exist, and which types cannot be had."""
        with self._reporting:
            listed_at = self._inventory.listed_at
            if listed_at < 0:
                return  # an empty report would say that every machine is gone
            machines = [_machine(each) for each in self._inventory.all() if tags.TYPE in each.tags]
            report = CloudReport(
                listed_at,
                machines,
                shortages=self._launcher.shortages(),
                calls=dict(self._cloud.calls),
                errors=dict(self._cloud.errors),
                capped=self._launcher.budget.refusals(),
            )
            try:
                report.write(self._state, self._clock())
            except OSError as error:  # a full disk must not keep machines from being given back
                logger.warning("Could not report to the scheduler: %s", error)


def _workers(instances: Iterable[Instance]) -> list[Instance]:
    return [each for each in instances if each.tags.get(tags.KIND) == tags.WORKER]


def _machine(instance: Instance) -> Machine:
    return Machine(
        id=instance.id,
        type=instance.tags[tags.TYPE],
        head=instance.tags.get(tags.KIND) == tags.HEAD,
        stopped=instance.state in SWITCHED_OFF,
        private_ip=instance.private_ip,
        public_ip=instance.public_ip,
        zone=instance.zone,
        launched_at=instance.launched_at,
    )
