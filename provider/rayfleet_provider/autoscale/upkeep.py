"""What the provider does on the head besides obeying the autoscaler: holds, deadlines, leftovers, reports."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from rayfleet.protocol.exchange import CloudReport, Machine, MachineOrders
from rayfleet.specs.units import format_seconds
from rayfleet_provider import tags
from rayfleet_provider.autoscale.inventory import LIVE, Inventory
from rayfleet_provider.autoscale.launcher import Launcher
from rayfleet_provider.cloud import Cloud, Instance, State
from rayfleet_provider.errors import CloudError

logger = logging.getLogger(__name__)

_WAIT_FOR_SCHEDULER = 600  # seconds that a new head spares inherited workers, until it hears which are busy


class Upkeep:
    """Each pass decides afresh from the listing, so whatever failed is simply tried again."""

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
    ) -> None:
        self._cloud = cloud
        self._inventory = inventory
        self._launcher = launcher
        self._clock = clock
        self._state = state
        self._join_timeout = join_timeout
        self._reuse = reuse
        self._born = clock()
        self._inherited: set[str] | None = None
        self._waiting_since: dict[str, float] = {}  # machines that have yet to join
        self._to_readopt: set[str] = set()
        self._errands: dict[str, threading.Thread] = {}
        self._reporting = threading.Lock()

    def holds(self) -> MachineOrders:
        if not (self._state / "holds.json").exists() and self._clock() - self._born < _WAIT_FOR_SCHEDULER:
            return MachineOrders(busy=sorted(self._inherited or ()))
        return MachineOrders.read(self._state)

    def after_listing(self, instances: Sequence[Instance]) -> set[str]:
        """Returns the machines to leave out of this listing."""
        workers = [each for each in instances if each.tags.get(tags.KIND) == "worker"]
        if self._inherited is None:
            self._inherited = {each.id for each in workers if each.state in LIVE}
        self._errands = {name: thread for name, thread in self._errands.items() if thread.is_alive()}
        self._waiting_since = {
            each.id: self._waiting_since.get(each.id, self._clock())
            for each in workers
            if each.state in LIVE and each.tags.get(tags.STATUS) != tags.UP_TO_DATE
        }
        holds = self.holds()
        for worker in workers:
            if errand := self._errand_for(worker, holds):
                self._send(worker.id, errand)
        for node_id in self._inventory.unwritten():
            self._send(f"tags of {node_id}", partial(self._inventory.write_tags, node_id))
        self.report()
        hidden = set(self._to_readopt)
        self._to_readopt -= hidden
        return hidden

    def _errand_for(self, worker: Instance, holds: MachineOrders) -> Callable[[], None] | None:
        terminate = partial(self._terminate, [worker])
        if worker.state is State.ENDING:
            return None
        if worker.id in holds.terminate or worker.state is State.DEAD:
            return terminate
        if worker.id in holds.stop and worker.can_stop:
            return partial(self._stop, [worker], holds) if worker.state in LIVE else None
        if worker.state is State.STOPPED:
            held = worker.id in holds.resume or worker.tags.get(tags.HELD) == "yes"
            return None if worker.can_stop and (held or self._reuse) else terminate
        waited = self._clock() - self._waiting_since.get(worker.id, self._clock())
        if waited > self._join_timeout and worker.id not in holds.busy:
            self._blame(worker, f"did not join within {format_seconds(self._join_timeout)}")
            return terminate
        return None

    def _send(self, name: str, errand: Callable[[], None]) -> None:
        """In the background, so that one slow call holds up neither the listing nor other machines."""

        def run() -> None:
            try:
                errand()
            except CloudError as error:
                logger.warning("%s: %s; will try again", name, error)

        if name not in self._errands:
            self._errands[name] = threading.Thread(target=run, name=f"upkeep of {name}", daemon=True)
            self._errands[name].start()

    def wait(self) -> None:
        """Until the errands under way are done."""
        for thread in list(self._errands.values()):
            thread.join()

    def release(self, instances: Sequence[Instance]) -> None:
        """The autoscaler is done with these."""
        holds, to_stop, to_end = self.holds(), [], []
        for each in instances:
            status = each.tags.get(tags.STATUS)
            if each.id in holds.terminate:
                to_end.append(each)
            elif each.id in holds.stop and each.can_stop:
                to_stop.append(each)
            elif each.id in holds.busy and each.state in LIVE:
                # Ray has already left it. Missing from one listing and back in the next, it is taken for a
                # new machine and Ray is started on it again, around its running actions.
                self._to_readopt.add(each.id)
            elif self._reuse and each.can_stop and status == tags.UP_TO_DATE:
                to_stop.append(each)
            else:
                if status == "update-failed":
                    self._blame(each, "could not be set up")
                to_end.append(each)
        try:
            self._terminate(to_end)
        finally:
            self._stop(to_stop, holds)

    def drop_outdated(self, new: dict[str, str]) -> None:
        """Terminate the stopped spares of a type whose `node_config` has changed: none will be used again."""
        holds = self.holds()
        for each in self._inventory.all():
            held = each.tags.get(tags.HELD) == "yes" or each.id in (*holds.stop, *holds.resume)
            same_type = all(each.tags.get(name) == new.get(name) for name in (tags.KIND, tags.TYPE))
            outdated = each.tags.get(tags.LAUNCH_CONFIG) != new.get(tags.LAUNCH_CONFIG)
            if each.state is State.STOPPED and same_type and outdated and not held:
                self._send(each.id, partial(self._terminate, [each]))

    def _blame(self, worker: Instance, fault: str) -> None:
        """The next of its type would most likely fail the same way, at the same cost."""
        cause = f"{worker.id} {fault}; see logs/monitor.* in Ray's session folder on the head"
        self._launcher.refuse(worker.tags.get(tags.TYPE, ""), CloudError(cause))

    def _terminate(self, instances: Sequence[Instance]) -> None:
        if instances:
            self._cloud.terminate([each.id for each in instances])
            self._inventory.note_ended(each.id for each in instances)
            for each in instances:
                if each.state in LIVE:
                    self._launcher.note_freed(each.tags.get(tags.TYPE, ""))

    def _stop(self, instances: Sequence[Instance], holds: MachineOrders) -> None:
        for each in instances:
            if each.id in holds.stop and each.tags.get(tags.HELD) != "yes":
                self._inventory.tag(each.id, {tags.HELD: "yes"})
        if instances:
            self._cloud.stop([each.id for each in instances])
            self._inventory.note_ended(each.id for each in instances)

    def report(self) -> None:
        with self._reporting:
            listed_at = self._inventory.listed_at
            if listed_at < 0:
                return  # an empty report would say that every machine is gone
            machines = [_machine(each) for each in self._inventory.all() if tags.TYPE in each.tags]
            calls, errors = dict(self._cloud.calls), dict(self._cloud.errors)
            try:
                CloudReport(listed_at, machines, self._launcher.shortages(), calls, errors).write(self._state)
            except OSError as error:  # a full disk must not keep machines from being given back
                logger.warning("Could not report to the scheduler: %s", error)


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
