"""Format 2 derives as state what the first release stored only as a sentence."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import get_args

import pytest

from rayfleet.protocol.views import EndingCode
from rayfleet_actors.head.scheduler.nodes.transitions import sentence_for
from rayfleet_actors.head.store.database import STORE_FILE
from rayfleet_actors.head.store.migrations import step_2_reason_codes
from rayfleet_actors.head.store.node_records import NodeRecord
from rigs.world import World

FORMAT_1 = (Path(__file__).parent / "store-1.sql").read_text()
FORMAT_2 = (Path(__file__).parent / "store-2.sql").read_text()

# As the first release wrote them.
ENDINGS = {
    "exited with code 0": "completed",
    "exited with code 137": "command_failed",
    "stopped on request": "stop_requested",
    "stopped by ada": "stop_requested",
    "restarted on request": "restart_requested",
    "its service no longer needs it": "replica_retired",
    "its owner is gone": "lease_expired",
    "the cluster was shut down": "cluster_shut_down",
    "prep, which it depends on, failed": "dependency_failed",
    "prep, which it depends on, was stopped": "dependency_stopped",
    "rank0, of its group, failed": "group_member_failed",
    "rank0, of its group, was stopped": "group_member_stopped",
    "rank0, of its group, starts again": "group_restarted",
    "preempted for urgent, which has priority 9": "preempted",
    "moved so that node i-1 can be given back, which saves $0.53 an hour": "consolidated",
    "node i-1 is about to be reclaimed by the cloud (terminate)": "spot_reclaimed",
    "node i-1 is drained": "node_drained",
    "node i-1 is being deleted": "node_drained",
    "node i-1 was lost: the cloud no longer runs it": "node_lost",
    "i-1 is no longer part of the cluster": "node_lost",
    "node dev, which it asks for, is gone": "node_gone",
    "node i-1 no longer knows of it": "attempt_lost",
    "the node restarted, or its supervisor was killed": "attempt_lost",
    "its pod was deleted": "attempt_lost",
    "the cluster file no longer has the pool kubernetes": "pool_removed",
    "There is no secret 'HF_TOKEN'.": "secret_unavailable",
    "it ran past its timeout of 1h": "timeout",
    "asked for 4GiB of GPU memory but used 6GiB": "overrun",
    "it ran out of GPU memory; raise gpu_memory, or set it to auto; retrying with 8GiB": "gpu_out_of_memory",
    "it ran out of its memory limit": "out_of_memory",
    "its health check failed 3 times": "unhealthy",
    "card 0: it has fallen off the bus": "gpu_lost",
    "its outputs could not be saved: no room": "outputs_not_saved",
    "command not found: 'pyton'; check the spelling": "launch_failed",
    "gpu_memory is 20GiB, but the largest card on offer holds 12GiB (node type 'small').": "impossible",
    "It needs a GPU, but no node on offer has a card. Add a node type that has one.": "impossible",
    "The cheapest node type that holds 1 CPU is 'big', whose price is unknown": "impossible",
    "words of Docker's own": "unknown",
}
NODES = [
    ("claiming", None, None, "claiming"),
    ("held", None, "its agent is starting", "joining"),
    ("held", None, None, "ready"),
    ("held", "drain", "drained", "draining"),
    ("held", "restart", "being restarted", "draining"),
    ("held", "delete", "about to be reclaimed by the cloud (terminate (at 12:00))", "draining"),
    ("stopping", "stop", "being stopped", "stopping"),
    ("stopped", "stop", "stopped on request", "stopped"),
    ("terminating", "delete", "being deleted", "terminating"),
    ("terminating", None, "idle, and in the way of a node that is restarting", "terminating"),
    ("terminating", None, "of a type that the cluster file has changed or removed", "terminating"),
    ("terminating", None, "its agent did not answer for 5m", "terminating"),
    ("terminating", None, "it stopped answering", "terminating"),
    ("terminating", None, "uncorrectable {ECC}\nerrors", "terminating"),
]


@pytest.fixture
def db():
    with closing(sqlite3.connect(":memory:", isolation_level=None)) as db:
        db.executescript(FORMAT_1)
        yield db


def migrated(db, table, column, where, **fields):
    """Set fields of one record of format 1, run the step, and give the record."""
    select = f"SELECT {column} FROM {table} WHERE {where}"
    record = json.loads(db.execute(select).fetchone()[0]) | fields
    db.execute(f"UPDATE {table} SET {column} = ? WHERE {where}", (json.dumps(record),))
    step_2_reason_codes.apply(db)
    return json.loads(db.execute(select).fetchone()[0])


def scheduler_on(dump, folder):
    with closing(sqlite3.connect(folder / STORE_FILE)) as file:
        file.executescript(dump)
    return World(folder=folder).scheduler


def test_a_store_of_format_2_opens_with_its_codes_and_causes(tmp_path):
    scheduler = scheduler_on(FORMAT_2, tmp_path)

    assert [(view["id"], view["state"], view["reason_code"]) for view in scheduler.actions()] == [
        ("failed", "failed", "command_failed"),
        ("all-cards", "running", None),
        ("drained", "running", "node_drained"),
        ("waiting", "pending", "dependency"),
    ]
    assert [(node["name"], node["state"], node["reason"]) for node in scheduler.nodes()] == [
        (None, "ready", "reconnecting"),
        ("dev", "draining", "being stopped"),
    ]


def test_the_first_release_s_store_shows_a_code_for_all_that_waits_or_has_ended(tmp_path):
    scheduler = scheduler_on(FORMAT_1, tmp_path)

    views = scheduler.actions()
    assert [view["reason_code"] for view in views] == ["completed", None, "dependency"]
    assert [each["reason_code"] for view in views for each in view["attempts"]] == ["completed", None]
    assert [(node["name"], node["state"]) for node in scheduler.nodes()] == [("dev", "ready")]


@pytest.mark.parametrize(("sentence", "code"), ENDINGS.items())
def test_an_ending_s_sentence_gives_its_code_and_is_kept(db, sentence, code):
    db.execute("UPDATE attempts SET record = json_set(record, '$.reason', ?)", (sentence,))
    action = migrated(db, "actions", "record", "id = 'done'", state="failed", reason=sentence)
    ((attempt,),) = db.execute("SELECT record FROM attempts WHERE action = 'done'")

    assert code in get_args(EndingCode)
    assert (action["reason_code"], action["reason"]) == (code, sentence)
    assert json.loads(attempt)["reason_code"] == code


@pytest.mark.parametrize(
    ("state", "sentence", "code"),
    [
        ("pending", None, "submitted"),
        ("pending", "node i-1 is drained", "node_drained"),
        ("starting", "pulling its image", None),
        ("running", "stopping: stopped by ada", "stop_requested"),
    ],
)
def test_a_live_action_gets_the_code_that_it_would_have_now(db, state, sentence, code):
    action = migrated(db, "actions", "record", "id = 'running'", state=state, reason=sentence)

    assert action["reason_code"] == code


@pytest.mark.parametrize(("phase", "leaving", "sentence", "new_phase"), NODES)
def test_a_node_s_sentence_becomes_state_from_which_it_is_made_again(db, phase, leaving, sentence, new_phase):
    stored = migrated(
        db, "shelves", "value", "shelf = 'nodes'", phase=phase, leaving=leaving, reason=sentence
    )
    node = NodeRecord.load(stored)

    assert "reason" not in stored
    assert (node.phase, node.leaving, sentence_for(node)) == (new_phase, leaving, sentence)


def test_a_need_for_all_cards_is_no_longer_stored_as_a_negative_number(db):
    attempt = migrated(db, "attempts", "record", "action = 'running'", need={"gpus": -1})

    assert attempt["need"] == {"gpus": "all"}


@pytest.mark.parametrize("text", ['{"cut', "[]", "{}", '{"state": "failed", "reason": 5}'])
def test_a_row_that_cannot_be_read_stays_as_it_is_and_the_rest_are_migrated(db, monkeypatch, text):
    monkeypatch.setattr(step_2_reason_codes, "_PAGE", 1)
    db.execute("UPDATE actions SET record = ? WHERE id = 'done'", (text,))

    assert migrated(db, "actions", "record", "id = 'waiting'")["reason_code"] == "submitted"
    assert db.execute("SELECT record FROM actions WHERE id = 'done'").fetchone() == (text,)
