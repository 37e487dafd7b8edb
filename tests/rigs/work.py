"""Counts work, so that a test can bound it without a clock."""

import sys
from contextlib import contextmanager
from types import SimpleNamespace

_INSTRUCTIONS_A_UNIT = 10


@contextmanager
def counting(store):
    """Count each function call, and every few instructions that SQLite runs, as one unit."""
    work = SimpleNamespace(units=0)

    def count(*_):
        work.units += 1

    store.db.set_progress_handler(count, _INSTRUCTIONS_A_UNIT)
    sys.setprofile(count)
    try:
        yield work
    finally:
        sys.setprofile(None)
        store.db.set_progress_handler(None, 0)


def work_of(store, function):
    with counting(store) as work:
        function()
    return work.units


def longest_step(store, steps):
    """Give the most work that is done between two pauses."""
    longest = before = 0
    with counting(store) as work:
        for _ in steps:
            longest = max(longest, work.units - before)
            before = work.units
    return max(longest, work.units - before)
