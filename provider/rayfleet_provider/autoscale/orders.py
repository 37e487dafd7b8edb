"""The scheduler's orders, and what stands in for them while they cannot be read."""

import logging
from collections.abc import Callable, Iterable
from pathlib import Path

from rayfleet.errors import NewerFormat
from rayfleet.protocol.exchange import ORDERS_FILE, MachineOrders
from rayfleet_provider import tags
from rayfleet_provider.autoscale.inventory import Inventory, has_joined
from rayfleet_provider.cloud import Instance

logger = logging.getLogger(__name__)

_WAIT_FOR_SCHEDULER = 600  # seconds that a new head spares inherited workers, until it hears which are busy


class Orders:
    def __init__(self, state: Path, inventory: Inventory, clock: Callable[[], float]) -> None:
        self._state = state
        self._inventory = inventory
        self._clock = clock
        self._last = MachineOrders()
        self._complaint: str | None = None
        self.begin_again()

    def begin_again(self) -> None:
        """Count this head as new, and the workers of its next listing as inherited."""
        self._born = self._clock()
        self._inherited: list[str] | None = None

    def note_live(self, workers: Iterable[Instance]) -> None:
        if self._inherited is None:
            self._inherited = sorted(each.id for each in workers)

    def read(self) -> MachineOrders:
        """Read the orders. Where they are not known, the machines that may be busy are spared.

        An order to terminate is never taken back, so the last that were read stand.
        """
        is_new = self._clock() - self._born < _WAIT_FOR_SCHEDULER
        try:
            if is_new and not (self._state / ORDERS_FILE).exists():
                return MachineOrders(busy=self._inherited or [], terminate=self._last.terminate)
            orders = MachineOrders.read(self._state)
        except (NewerFormat, ValueError, OSError) as error:
            self._complain(str(error))
            busy = [each.id for each in self._inventory.all() if _may_have_work(each)]
            return MachineOrders(busy=busy, terminate=self._last.terminate)
        self._last = orders
        self._complaint = None
        return orders

    def _complain(self, cause: str) -> None:
        if cause != self._complaint:
            logger.warning("Cannot read the scheduler's orders, so no worker counts as idle: %s", cause)
        self._complaint = cause


def _may_have_work(instance: Instance) -> bool:
    """Tell whether a machine has ever joined. Ray may be setting it up again, around its actions."""
    return has_joined(instance) or tags.RUNTIME_CONFIG in instance.tags
