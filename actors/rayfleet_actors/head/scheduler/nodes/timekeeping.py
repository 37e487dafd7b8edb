"""Notes in the store how late it was, so that the next scheduler can tell that the clock was set back.

Added and warm nodes are kept until a stored wall time, and would otherwise be paid for that much longer.
"""

import math

from rayfleet_actors.head.scheduler.clock import Clock
from rayfleet_actors.head.store.database import Store
from rayfleet_actors.head.store.node_records import NodeRecord

NOTED_EVERY = 60  # seconds, while any node is timed
_KEY = "nodes_timed_at"


def is_timed(node: NodeRecord) -> bool:
    return node.keep_until is not None or node.warm_until is not None


def note_time(store: Store, clock: Clock) -> None:
    store.shelf("meta").put(_KEY, clock.before_step())


def resume(store: Store, clock: Clock) -> None:
    """Tell a new clock the time that was last noted."""
    noted = store.shelf("meta").number(_KEY)
    if noted is not None and math.isfinite(noted):
        clock.resume_from(noted)
