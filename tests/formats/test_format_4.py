"""Format 4 adds the holders of rentals, the sets of namesakes, and the counts by state."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rayfleet_actors.head.store.database import STORE_FILE
from rigs.world import World

HERE = Path(__file__).parent


def opened(folder, name):
    with closing(sqlite3.connect(folder / STORE_FILE)) as file:
        file.executescript((HERE / name).read_text())
    return World(folder=folder)


def test_a_store_of_format_4_opens_with_its_namesakes_and_its_bill(tmp_path):
    scheduler = opened(tmp_path, "store-4.sql").scheduler

    assert scheduler.why("reduce") == "Waiting for map-1 to succeed."
    dollars = {line["key"]: line["dollars"] for line in scheduler.cost()["lines"]}
    assert dollars["plain Ray"] == pytest.approx(0.1)


@pytest.mark.parametrize("name", ["store-1.sql", "store-3.sql", "store-4.sql"])
def test_the_counts_begin_with_what_is_stored_and_follow_every_change(tmp_path, name):
    world = opened(tmp_path, name)

    def assert_counts_are_true():
        counted = dict(world.store.rows("SELECT state, count(*) FROM actions GROUP BY state"))
        assert {state: count for state, count in world.scheduler.counts().items() if count} == counted

    assert_counts_are_true()
    stopped, _ = world.submit({}, {})
    world.scheduler.stop(stopped)
    assert_counts_are_true()
    world.now += 10**7
    assert stopped in world.scheduler.prune().actions
    assert_counts_are_true()
