"""A bad row in the store costs what it describes, and never the head or a listing."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import httpx
import pytest

from rayfleet.errors import Conflict, NotFound
from rayfleet_actors.backup import open_history
from rayfleet_actors.head.access.secrets import Secrets
from rayfleet_actors.head.store import backup
from rayfleet_actors.head.store.database import HEAD_FOLDER, STORE_FILE, Store
from rigs.fleet import InProcessFleet

HERE = Path(__file__).parent
NO_RECORDS = ["", "{cut", "[]", "{}", "null", "7", '"text"', b"\xff\x00"]
LISTINGS = [
    "/health",
    "/metrics",
    "/v1/actions",
    "/v1/actions?label=a=b",
    "/v1/newest-actions",
    "/v1/counts",
    "/v1/cost",
    "/v1/cost?by=label:a",
    "/v1/events",
    "/v1/nodes",
    "/v1/node-types",
    "/v1/secrets",
    "/v1/services",
    "/v1/tokens",
]


def damaged(text):
    """Texts that are no record, and the record with each of its fields in turn of a wrong type."""
    record = json.loads(text)
    fields = record if isinstance(record, dict) else {}
    wrong = [{name: value} for name in fields for value in ([{"a": []}], {"a": [1]}, "text", None)]
    return [*NO_RECORDS, *(json.dumps(record | field) for field in wrong)]


def one_row(db, table, where):
    cursor = db.execute(f"SELECT * FROM {table} WHERE {where}")
    return dict(zip([column[0] for column in cursor.description], cursor.fetchone(), strict=True))


def insert(db, table, row):
    db.execute(f"INSERT INTO {table} VALUES ({', '.join('?' * len(row))})", list(row.values()))


def add_bad_actions(db, like, table, column):
    action = one_row(db, "actions", f"id = '{like}'")
    attempt = None if like == "waiting" else one_row(db, "attempts", f"action = '{like}'")
    for number, text in enumerate(damaged((action if table == "actions" else attempt)[column])):
        id = f"bad-{number}"
        record = json.dumps(json.loads(action["record"]) | {"id": id})
        rows = {"actions": action | {"seq": None, "id": id, "record": record}}
        if attempt:
            rows["attempts"] = attempt | {"action": id}
        rows[table][column] = text.replace(f'"id": "{like}"', f'"id": "{id}"') if type(text) is str else text
        for name, row in rows.items():
            insert(db, name, row)


def add_bad_entries(db, shelf):
    entry = one_row(db, "shelves", f"shelf = '{shelf}'")
    for number, text in enumerate(damaged(entry["value"])):
        key = f"bad-{number}"
        value = text.replace(f'"{entry["key"]}"', f'"{key}"') if type(text) is str else text
        insert(db, "shelves", entry | {"key": key, "value": value})


@pytest.fixture
def rig(tmp_path, monkeypatch):
    """A head, not yet started, whose store has history, a queue, a node, a secret, a token and a service."""
    monkeypatch.setenv("RAYFLEET_SECRET_KEY", "the key of the format test")
    # Nothing is rented, and nothing is pruned although the stored times are from 1970.
    rig = InProcessFleet(tmp_path, fleet={"max_hourly_cost": 0, "retention": "5000w"})
    (folder := rig.state / HEAD_FOLDER).mkdir(parents=True)
    with closing(sqlite3.connect(folder / STORE_FILE)) as db, closing(sqlite3.connect(":memory:")) as other:
        db.executescript((HERE / "store-1.sql").read_text())
        other.executescript((HERE / "service-1.sql").read_text())
        insert(db, "shelves", one_row(other, "shelves", "shelf = 'services'"))
        db.commit()
    return rig


@pytest.fixture(params=["before the migration", "after it"])
def db(request, rig):
    if request.param == "after it":
        Store(rig.state / HEAD_FOLDER).close()
    with closing(sqlite3.connect(rig.state / HEAD_FOLDER / STORE_FILE)) as db:
        yield db


def assert_the_rest_is_served_and_saved(rig, db):
    db.commit()
    stored = {id for (id,) in db.execute("SELECT id FROM actions")}
    with rig, httpx.Client(base_url=rig.url, headers={"Authorization": f"Bearer {rig.token}"}) as client:
        answers = {path: client.get(path, timeout=60) for path in LISTINGS}
        rig.call(rig.runtime.tokens.roles)

    assert {path: answer.text for path, answer in answers.items() if answer.status_code != 200} == {}
    assert {action["id"] for action in answers["/v1/actions"].json()} == stored
    assert "files" in [service["name"] for service in answers["/v1/services"].json()]
    assert "HF_TOKEN" in [secret["name"] for secret in answers["/v1/secrets"].json()]
    assert "ci" in [token["user"] for token in answers["/v1/tokens"].json()]

    backup.save(rig.state / HEAD_FOLDER, rig.folder / "saved.tar", final=True)
    with open_history(rig.folder / "saved.tar") as history:
        assert {action["id"] for action in history.actions()} == stored


@pytest.mark.slow
@pytest.mark.parametrize(
    ("like", "table", "column"),
    [
        ("done", "actions", "spec"),
        ("done", "actions", "record"),
        ("done", "attempts", "record"),
        ("running", "actions", "record"),
        ("running", "attempts", "record"),
        ("waiting", "actions", "spec"),
        ("waiting", "actions", "record"),
    ],
)
def test_bad_actions_leave_the_head_serving(rig, db, like, table, column):
    add_bad_actions(db, like, table, column)

    assert_the_rest_is_served_and_saved(rig, db)


@pytest.mark.parametrize("shelf", ["nodes", "services", "secrets", "tokens"])
def test_bad_entries_of_a_shelf_leave_the_head_serving(rig, db, shelf):
    add_bad_entries(db, shelf)

    assert_the_rest_is_served_and_saved(rig, db)


@pytest.mark.parametrize(("shelf", "refusal"), [("secrets", NotFound), ("secret-salt", Conflict)])
@pytest.mark.parametrize("text", ["{cut", "[]"])
def test_a_secret_that_a_bad_row_has_cost_can_be_set_again(tmp_path, monkeypatch, shelf, refusal, text):
    monkeypatch.setenv("RAYFLEET_SECRET_KEY", "a key")
    with closing(Store(None)) as store:
        Secrets(store, tmp_path).set("HF", "old")
        store.write("UPDATE shelves SET value = ? WHERE shelf = ?", (text, shelf))
        secrets = Secrets(store, tmp_path)

        with pytest.raises(refusal, match=r"secret set HF|set the secret again"):
            secrets.values(["HF"])
        secrets.delete("HF")
        secrets.set("HF", "new")

        assert secrets.values(["HF"]) == {"HF": "new"}


def test_bad_events_and_marks_leave_the_head_serving(rig, db):
    for number, text in enumerate(NO_RECORDS):
        db.execute("INSERT INTO events VALUES (NULL, 1, 'action.state', 'done', ?)", (text,))
        db.execute("INSERT INTO shelves VALUES ('cursors', ?, ?)", (f"bad-{number}", text))
    db.execute("""INSERT INTO shelves VALUES ('meta', 'pruned_until', '"text"')""")

    assert_the_rest_is_served_and_saved(rig, db)
