"""What the provider does on the head besides obeying the autoscaler.

It follows the scheduler's orders, ends machines that are late or left over, and reports to the scheduler.
"""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rayfleet.errors import NewerFormat
from rayfleet.protocol.exchange import ORDERS_FILE, CloudReport, Machine, MachineOrders
from rayfleet.specs.units import format_seconds
from rayfleet_provider import tags
from rayfleet_provider.autoscale.inventory import LIVE, Inventory, is_of_type, is_outdated, is_stopped_by_user
from rayfleet_provider.autoscale.launcher import Launcher
from rayfleet_provider.cloud import Cloud, Instance, State
from rayfleet_provider.errors import CloudError

logger = logging.getLogger(__name__)

_WAIT_FOR_SCHEDULER = 600  # seconds that a new head spares inherited workers, until it hears which are busy
_PAUSE_WHILE_NOT_IN_CHARGE = 2.0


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
        self._born = clock()
        self._inherited: set[str] | None = None
        self._waiting_since: dict[str, float] = {}  # machines that have yet to join
        self._to_readopt: set[str] = set()
        self._errands: dict[str, threading.Thread] = {}
        self._reporting = threading.Lock()

    def orders(self) -> MachineOrders:
        """Read the scheduler's orders. Where they are not known, the machines that may be busy are spared."""
        is_new = self._clock() - self._born < _WAIT_FOR_SCHEDULER
        if is_new and not (self._state / ORDERS_FILE).exists():
            return MachineOrders(busy=sorted(self._inherited or ()))
        try:
            return MachineOrders.read(self._state)
        except (NewerFormat, ValueError) as error:
            logger.warning("Cannot read the scheduler's orders, so no worker counts as idle: %s", error)
            return MachineOrders(busy=[each.id for each in self._inventory.all() if _may_have_work(each)])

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
        workers = [each for each in instances if each.tags.get(tags.KIND) == tags.WORKER]
        self._note_live([each for each in workers if each.state in LIVE])
        self._send_errands(workers)
        self.report()
        hidden = set(self._to_readopt)
        self._to_readopt -= hidden
        return hidden | gone

    def _wait_until_in_charge(self) -> None:
        self.report()  # from which a scheduler that takes over learns of the workers
        while not self._is_in_charge():
            time.sleep(_PAUSE_WHILE_NOT_IN_CHARGE)
        # No machine could join meanwhile, so none may count as late, or as unclaimed.
        self._born = self._clock()
        self._waiting_since = {}
        self._inherited = None

    def _note_live(self, workers: Sequence[Instance]) -> None:
        if self._inherited is None:
            self._inherited = {each.id for each in workers}
        joining = [each.id for each in workers if not _has_joined(each)]
        self._waiting_since = {name: self._waiting_since.get(name, self._clock()) for name in joining}

    def _send_errands(self, workers: Sequence[Instance]) -> None:
        self._errands = {name: thread for name, thread in self._errands.items() if thread.is_alive()}
        orders = self.orders()
        for worker in workers:
            if errand := self._errand_for(worker, orders):
                self._send(worker.id, errand)
        for node_id in self._inventory.unwritten():
            self._send(f"tags of {node_id}", partial(self._inventory.write_tags, node_id))

    def _errand_for(self, worker: Instance, orders: MachineOrders) -> Callable[[], None] | None:
        terminate = partial(self._terminate, [worker])
        if worker.state is State.ENDING:
            return None
        if worker.id in orders.terminate or worker.state is State.DEAD:
            return terminate
        if worker.id in orders.stop and worker.can_stop:
            return partial(self._stop, [worker], orders) if worker.state in LIVE else None
        if worker.state is State.STOPPED:
            return None if self._is_worth_keeping(worker, orders) else terminate
        if self._is_late(worker) and worker.id not in orders.busy:
            self._blame(worker, f"did not join within {format_seconds(self._join_timeout)}")
            return terminate
        return None

    def _is_worth_keeping(self, stopped: Instance, orders: MachineOrders) -> bool:
        is_wanted = stopped.id in orders.resume or is_stopped_by_user(stopped)
        return stopped.can_stop and (is_wanted or self._reuse)

    def _is_late(self, worker: Instance) -> bool:
        since = self._waiting_since.get(worker.id)
        return since is not None and self._clock() - since > self._join_timeout

    def _send(self, name: str, errand: Callable[[], None]) -> None:
        """Run an errand in the background, so that a slow call delays no listing and no other machine."""

        def run() -> None:
            try:
                errand()
            except CloudError as error:
                logger.warning("%s: %s; will try again", name, error)

        if name not in self._errands:
            self._errands[name] = threading.Thread(target=run, name=f"upkeep of {name}", daemon=True)
            self._errands[name].start()

    def wait(self) -> None:
        """Wait until the errands under way are done."""
        for thread in list(self._errands.values()):
            thread.join()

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
            elif self._reuse and each.can_stop and _has_joined(each):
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
                self._send(each.id, partial(self._terminate, [each]))

    def _blame(self, worker: Instance, fault: str) -> None:
        """Pause the worker's type, as the next would most likely fail the same way, at the same cost."""
        cause = f"{worker.id} {fault}; see logs/monitor.* in Ray's session folder on the head"
        self._launcher.refuse(worker.tags.get(tags.TYPE, ""), CloudError(cause))

    def _terminate(self, instances: Sequence[Instance]) -> None:
        if instances:
            self._cloud.terminate([each.id for each in instances])
            self._inventory.note_ended(each.id for each in instances)
            for each in instances:
                if each.state in LIVE:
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
            calls = dict(self._cloud.calls)
            errors = dict(self._cloud.errors)
            try:
                CloudReport(listed_at, machines, self._launcher.shortages(), calls, errors).write(self._state)
            except OSError as error:  # a full disk must not keep machines from being given back
                logger.warning("Could not report to the scheduler: %s", error)


def _has_joined(instance: Instance) -> bool:
    return instance.tags.get(tags.STATUS) == tags.UP_TO_DATE


def _may_have_work(instance: Instance) -> bool:
    """Tell whether a machine has ever joined. Ray may be setting it up again, around its actions."""
    return _has_joined(instance) or tags.RUNTIME_CONFIG in instance.tags


def _machine(instance: Instance) -> Machine:
    return Machine(
        id=instance.id,
        type=instance.tags[tags.TYPE],
        head=instance.tags.get(tags.KIND) == tags.HEAD,
        stopped=instance.state in (State.STOPPED, State.DEAD),
        private_ip=instance.private_ip,
        public_ip=instance.public_ip,
        zone=instance.zone,
        launched_at=instance.launched_at,
    )
