"""Format 5 adds the parts of an action, and warm nodes."""

import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from rayfleet_actors.head.store.database import STORE_FILE
from rayfleet_actors.protocol.messages import AttemptKey
from rayfleet_actors.protocol.workers import WantedWorker, WorkersWish
from rigs.world import World


@pytest.fixture
def scheduler(tmp_path):
    with closing(sqlite3.connect(tmp_path / STORE_FILE)) as file:
        file.executescript((Path(__file__).parent / "store-5.sql").read_text())
    return World(folder=tmp_path).scheduler


def roles(scheduler, id):
    return [(part["role"], part["state"]) for part in scheduler.action(id)["parts"]]


def test_its_workers_are_found_again_by_their_numbers(scheduler):
    wish = WorkersWish("10.0.0.5:6380", [WantedWorker(1), WantedWorker(2)])

    statuses = scheduler.set_workers(AttemptKey("tune", 1), wish)

    assert [status.state for status in statuses] == ["failed", "running"]
    assert roles(scheduler, "tune") == [("worker 1", "failed"), ("worker 2", "running")]


def test_its_ranks_and_its_warm_node_are_there(scheduler):
    assert roles(scheduler, "train") == [("rank 1", "running")]
    assert any(node["keep_until"] for node in scheduler.nodes())
