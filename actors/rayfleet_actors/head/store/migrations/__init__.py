"""The numbered steps that bring a store to the current format.

Step N turns format N - 1 into format N, and SQLite's `user_version` records the last one that ran.
To change what is stored, add a module with an `apply(db)` and append it to STEPS. A released step never
changes, so it imports nothing of the head: it spells out the names and values of its own time.
"""

import sqlite3
from collections.abc import Callable

from rayfleet_actors.head.store.migrations import (
    step_1_schema,
    step_2_reason_codes,
    step_3_data,
    step_4_scale,
    step_5_parts,
)

Step = Callable[[sqlite3.Connection], None]

STEPS: list[Step] = [
    step_1_schema.apply,
    step_2_reason_codes.apply,
    step_3_data.apply,
    step_4_scale.apply,
    step_5_parts.apply,
]


def current_format() -> int:
    return len(STEPS)
