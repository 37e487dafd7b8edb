"""The store changes format all at once or not at all, and the older file is there to go back to."""

import io
import json
import os
import resource
import signal
import sqlite3
import stat
import subprocess
import sys
import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from rayfleet.errors import NewerFormat, StoreError
from rayfleet_actors.backup import open_history
from rayfleet_actors.head.access.secrets import Secrets
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.store import backup, migrations
from rayfleet_actors.head.store.database import HEAD_FOLDER, SEAL_FILE, STORE_FILE, Store
from rayfleet_actors.head.store.history import History
from rayfleet_actors.protocol.messages import AttemptKey
from rigs import first_release

CURRENT = migrations.current_format()
FIRST_COPY = f"{STORE_FILE}.format-1"


@pytest.fixture
def head(tmp_path):
    """A head's folder as the first release left it."""
    folder = tmp_path / "old" / HEAD_FOLDER
    folder.mkdir(parents=True)
    with closing(sqlite3.connect(folder / STORE_FILE)) as db:
        db.executescript((Path(__file__).parent / "store-1.sql").read_text())
        db.execute("PRAGMA journal_mode = WAL")
    return folder


@pytest.fixture
def add_steps(monkeypatch):
    return lambda *steps: monkeypatch.setattr(migrations, "STEPS", [*migrations.STEPS, *steps])


def add_owner(db):
    db.execute("ALTER TABLE actions ADD COLUMN owner TEXT")


def fill_owner(db):
    db.execute("UPDATE actions SET owner = 'ops'")


def fail(db):
    raise KeyError("a bug")


def contents(file):
    with closing(sqlite3.connect(file)) as db:
        return db.execute("PRAGMA user_version").fetchone()[0], list(db.iterdump())


def set_format(file, number):
    with closing(sqlite3.connect(file)) as db:
        db.execute(f"PRAGMA user_version = {number}")


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def schema(store):
    rows = store.rows("SELECT sql FROM sqlite_master WHERE sql NOT NULL")
    return sorted("".join(sql.split()) for (sql,) in rows)


def test_each_module_of_migrations_is_the_step_of_its_number():
    files = Path(migrations.__file__).parent.glob("step_*.py")
    numbered = {int(file.stem.split("_")[1]): f"{migrations.__name__}.{file.stem}" for file in files}

    assert dict(enumerate((step.__module__ for step in migrations.STEPS), start=1)) == numbered


def test_a_new_store_and_a_migrated_one_have_the_same_schema(head, tmp_path):
    with closing(Store(tmp_path / "new")) as new, closing(Store(head)) as migrated:
        assert schema(new) == schema(migrated)
    assert contents(tmp_path / "new" / STORE_FILE)[0] == CURRENT
    assert names(tmp_path / "new") == [STORE_FILE]


def test_pending_steps_run_in_order_and_once_after_a_private_copy_is_kept(head, add_steps):
    before = contents(head / STORE_FILE)
    add_steps(add_owner, fill_owner)

    Store(head).close()
    with closing(Store(head)) as store:
        assert store.rows("SELECT DISTINCT owner FROM actions") == [("ops",)]

    assert contents(head / STORE_FILE)[0] == CURRENT + 2
    assert contents(head / FIRST_COPY) == before
    assert stat.S_IMODE((head / FIRST_COPY).stat().st_mode) == 0o600
    assert names(head) == [STORE_FILE, FIRST_COPY]


def test_the_copy_has_what_a_killed_scheduler_left_in_the_journal(head, add_steps):
    add_steps(add_owner)
    with closing(sqlite3.connect(head / STORE_FILE, isolation_level=None)) as older:
        older.execute("UPDATE actions SET name = 'latest' WHERE id = 'waiting'")
        Store(head).close()

    assert "latest" in str(contents(head / FIRST_COPY))


def test_after_going_back_and_upgrading_again_the_copy_is_the_latest_of_its_format(head, add_steps):
    add_steps(add_owner)
    Store(head).close()
    os.replace(head / FIRST_COPY, head / STORE_FILE)
    (head / FIRST_COPY).write_text("stale")
    before = contents(head / STORE_FILE)

    Store(head).close()

    assert contents(head / FIRST_COPY) == before


@pytest.mark.parametrize(
    "step",
    [fail, lambda db: db.execute("no SQL"), lambda db: db.commit(), lambda db: db.executescript("SELECT 1")],
    ids=["raises", "bad SQL", "commits", "commits unasked"],
)
def test_a_failing_step_undoes_those_before_it(head, add_steps, step):
    before = contents(head / STORE_FILE)
    add_steps(add_owner, step)

    with pytest.raises(StoreError, match=rf"fleet.db could not be migrated from format 1 to {CURRENT + 2}"):
        Store(head)

    assert contents(head / STORE_FILE) == before
    assert names(head) == [STORE_FILE]


def test_a_kill_in_the_middle_leaves_the_older_store_whole(head):
    before = contents(head / STORE_FILE)
    program = """
import os, pathlib, signal, sys
from rayfleet_actors.head.store import database, migrations

def die(db):
    db.execute("PRAGMA cache_size = 1")  # so that the changes reach the disk
    db.execute("UPDATE actions SET record = zeroblob(1000000)")
    os.kill(os.getpid(), signal.SIGKILL)

migrations.STEPS.append(die)
database.Store(pathlib.Path(sys.argv[1]))
"""
    assert subprocess.run([sys.executable, "-c", program, head]).returncode == -signal.SIGKILL

    assert (head / f"{STORE_FILE}-wal").stat().st_size > 1_000_000
    assert contents(head / STORE_FILE) == contents(head / FIRST_COPY) == before
    Store(head).close()
    assert contents(head / STORE_FILE)[0] == CURRENT


@pytest.mark.parametrize("room", [40_000, 200_000], ids=["for the copy", "for a step"])
def test_without_room_the_store_stays_whole_and_is_migrated_once_there_is(head, add_steps, room):
    before = contents(head / STORE_FILE)
    add_steps(lambda db: db.execute("INSERT INTO shelves VALUES ('pad', 'pad', zeroblob(500000))"))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(StoreError, match=r"could not be migrated.*unchanged. Free disk space"):
            Store(head)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    assert contents(head / STORE_FILE) == before
    assert names(head) == [STORE_FILE]
    Store(head).close()
    assert contents(head / STORE_FILE)[0] == CURRENT + 1


def test_a_newer_store_is_named_and_left_untouched(head):
    set_format(head / STORE_FILE, 99)
    before = (head / STORE_FILE).read_bytes()

    with pytest.raises(StoreError, match=rf"fleet.db has format 99, and this rayfleet reads up to {CURRENT}"):
        Store(head)

    assert (head / STORE_FILE).read_bytes() == before
    assert names(head) == [STORE_FILE]


def test_a_sealed_store_is_not_migrated(head, add_steps):
    add_steps(add_owner)
    (head / SEAL_FILE).touch()

    with pytest.raises(StoreError, match="being replaced"):
        Store(head)

    assert contents(head / STORE_FILE)[0] == 1


def saved(head, final=False):
    """Returns the archive, in the state folder of a new head."""
    state = head.parent.parent / "new"
    state.mkdir()
    backup.save(head, state / backup.RESTORE_FILE, final)
    return state / backup.RESTORE_FILE


@pytest.mark.parametrize("final", [False, True])
def test_an_archive_has_the_store_with_its_journal_and_no_kept_copy_or_seal(head, add_steps, final):
    add_steps(add_owner)
    (head / "logs").mkdir()
    with closing(Store(head)):
        archive = saved(head, final)

    with tarfile.open(archive) as tar:
        assert tar.getnames() == [".archive.json", STORE_FILE, f"{STORE_FILE}-wal", "logs"]


def test_reading_a_saved_history_migrates_only_a_scratch_copy(head, add_steps):
    archive = saved(head)
    before = archive.read_bytes()
    add_steps(add_owner, fill_owner)

    with backup.open_store(archive) as store:
        assert store.rows("SELECT DISTINCT owner FROM actions") == [("ops",)]
        assert not list(store.path.parent.glob("*.format-*"))

    assert archive.read_bytes() == before
    assert names(archive.parent) == [archive.name]


def test_an_older_archive_is_migrated_on_the_new_head_with_a_copy_kept(head, add_steps):
    before = contents(head / STORE_FILE)
    state = saved(head).parent
    add_steps(add_owner)

    backup.restore(state)
    Store(state / HEAD_FOLDER).close()

    assert names(state / HEAD_FOLDER) == [STORE_FILE, FIRST_COPY]
    assert contents(state / HEAD_FOLDER / FIRST_COPY) == before


@pytest.mark.slow
def test_what_the_first_release_saved_at_down_is_restored_whole_and_migrated(head, tmp_path, monkeypatch):
    files = {
        "keys/secrets.key": "the key of the format test",
        "logs/done/1/0": "trained\n",
        "blobs-1/outputs/done@1@ab@5@.tar": "model",
    }
    for name, text in files.items():
        (head / name).parent.mkdir(parents=True)
        (head / name).write_text(text)
    (state := tmp_path / "new").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    old = os.environ | {"PYTHONPATH": first_release.python_path(), "RAYFLEET_STATE_DIR": str(head.parent)}
    command = [sys.executable, "-m", "rayfleet_actors.backup", state / backup.RESTORE_FILE, "--final"]
    subprocess.run(command, env=old, cwd=tmp_path, check=True)

    backup.restore(state)

    restored = state / HEAD_FOLDER
    with closing(Store(restored)) as store:
        assert History(store).counts() == {"succeeded": 1, "stopped": 2}
        assert History(store).get("running").reason_code == "cluster_shut_down"
        assert Secrets(store, restored).values(["HF_TOKEN"]) == {"HF_TOKEN": "value of the secret"}
    assert contents(restored / STORE_FILE)[0] == CURRENT
    assert contents(restored / FIRST_COPY)[0] == 1
    assert Logs(restored / "logs", 1000).read(AttemptKey("done", 1), 0, 100) == (0, b"trained\n")
    assert (restored / "blobs-1/outputs/done@1@ab@5@.tar").read_text() == "model"


def with_a_newer_store(head):
    set_format(head / STORE_FILE, 99)
    return saved(head)


def with_a_newer_layout(head):
    archive = saved(head)
    manifest = json.dumps({"format": 99}).encode()
    member = tarfile.TarInfo(".archive.json")
    member.size = len(manifest)
    with tarfile.open(archive, "w") as tar:
        tar.addfile(member, io.BytesIO(manifest))
    return archive


@pytest.mark.parametrize("newer", [with_a_newer_store, with_a_newer_layout])
def test_a_newer_archive_is_refused_by_name_before_anything_is_deleted(head, newer):
    archive = newer(head)
    before = archive.read_bytes()
    (archive.parent / HEAD_FOLDER).mkdir()
    (archive.parent / HEAD_FOLDER / "secret.key").write_text("kept")

    with pytest.raises(NewerFormat, match=r"restore.tar has format 99"):
        backup.restore(archive.parent)
    with pytest.raises(NewerFormat, match=r"restore.tar has format 99"), open_history(archive):
        pass

    assert archive.read_bytes() == before
    assert names(archive.parent) == [HEAD_FOLDER, archive.name]
    assert names(archive.parent / HEAD_FOLDER) == ["secret.key"]


@pytest.mark.parametrize("length", [0, 700, 9000])
def test_an_archive_that_was_cut_short_is_named_and_kept(head, length):
    archive = saved(head)
    os.truncate(archive, length)

    with pytest.raises(StoreError, match=r"restore.tar is damaged"):
        backup.restore(archive.parent)

    assert names(archive.parent) == [archive.name]


def test_down_saves_a_store_that_it_cannot_open_and_nothing_in_it_runs_again(head, monkeypatch):
    with monkeypatch.context() as broken_release:
        broken_release.setattr(migrations, "STEPS", [*migrations.STEPS, fail])
        archive = saved(head, final=True)

    with open_history(archive) as history:
        assert [action["state"] for action in history.actions()] == ["succeeded", "stopped", "stopped"]
    backup.restore(archive.parent)
    with closing(Store(archive.parent / HEAD_FOLDER)) as store:
        assert store.rows("SELECT id FROM actions WHERE ended_at IS NULL") == []
        assert store.shelf("nodes").items() == []
