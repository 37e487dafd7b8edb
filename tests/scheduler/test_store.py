import sqlite3
import stat

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfleet.errors import StoreError
from rayfleet_actors.backup import open_history
from rayfleet_actors.head.artifacts.logs import Logs
from rayfleet_actors.head.store import backup
from rayfleet_actors.head.store.database import HEAD_FOLDER, STORE_FILE, Store
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.catalog import TYPES
from rigs.world import World

KEY = AttemptKey("a", 1)


def test_on_a_full_disk_a_submit_is_refused_and_running_actions_go_on(tmp_path):
    world = World(folder=tmp_path)
    (running,) = world.submit({})
    world.run()
    ((pages,),) = world.store.rows("PRAGMA page_count")
    world.store.rows(f"PRAGMA max_page_count = {pages}")
    with pytest.raises(StoreError, match=r"disk is full.*Free some disk space"):
        world.submit({"id": "refused", "env": {"PAD": "x" * 100_000}})
    world.store.rows("PRAGMA max_page_count = 100000")
    world.run()
    assert [(view["id"], view["attempt"]) for view in world.scheduler.actions()] == [(running, 1)]
    assert world.starts.total() == 1


@pytest.mark.parametrize("at", [0, 4096])
def test_a_damaged_store_is_named_and_left_as_it_is(tmp_path, at):
    Store(tmp_path).close()
    file = tmp_path / STORE_FILE
    damaged = file.read_bytes()[:at] + b"\xff" * 4096 + file.read_bytes()[at + 4096 :]
    file.write_bytes(damaged)
    with pytest.raises(StoreError, match=r"fleet.db is damaged.*move it away"):
        Store(tmp_path)
    assert file.read_bytes() == damaged


def test_a_store_of_a_newer_format_is_refused(tmp_path):
    sqlite3.connect(tmp_path / STORE_FILE).execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(StoreError, match="format 99"):
        Store(tmp_path)


def test_only_their_owner_can_read_the_store_and_the_logs(tmp_path):
    world = World(folder=tmp_path / HEAD_FOLDER)
    world.logs.append(KEY, 0, b"x")
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")} == {0o600, 0o700}


def test_history_logs_and_events_are_dropped_past_the_retention_limits(tmp_path):
    world = World(TYPES, {"retention": {"age": "1h", "actions": 2}}, folder=tmp_path)
    *ended, live = world.submit(*[{}] * 4)
    world.run()
    for id in ended:
        world.logs.append(AttemptKey(id, 1), 0, b"line")
        world.finish(id)
    world.now += 601
    assert world.scheduler.prune().actions == ended[:1]
    world.now += 3601
    world.scheduler.prune()
    assert [view["id"] for view in world.scheduler.actions()] == [live]
    assert (list((tmp_path / "logs").iterdir()), len(world.scheduler.events(0))) == ([], 1)


@given(st.binary(min_size=1, max_size=300), st.lists(st.tuples(st.integers(0, 20), st.integers(1, 40))))
def test_a_log_keeps_its_latest_bytes_once_each_however_chunks_repeat(tmp_path_factory, text, steps):
    logs = Logs(tmp_path_factory.mktemp("logs"), most_bytes=128)
    for back, length in steps[:12]:
        offset = max(logs.size(KEY) - back, 0)
        logs.append(KEY, offset, text[offset : offset + length])
    start, kept = logs.read(KEY, 0, 1000)
    assert kept == text[start : logs.size(KEY)]
    assert min(logs.size(KEY), 64) <= len(kept) <= 128


def saved_and_restored(tmp_path, final):
    world = World(folder=tmp_path / "old" / HEAD_FOLDER)
    done, _, _ = world.submit(*[{"gpu_memory": "4GiB"}] * 2, {"id": "last", "gpus": 1, "after": []})
    world.run()
    world.logs.append(KEY, 0, b"kept")
    world.finish(done)
    (tmp_path / "new").mkdir()
    backup.save(tmp_path / "old" / HEAD_FOLDER, tmp_path / "new" / backup.RESTORE_FILE, final)
    with pytest.raises(StoreError, match="being replaced"):
        world.submit({})
    with open_history(tmp_path / "new" / backup.RESTORE_FILE) as history:
        assert len(history.actions()) == 3
        assert history.cost()["total"] > 0
    backup.restore(tmp_path / "new")
    world.store = Store(tmp_path / "new" / HEAD_FOLDER)
    assert Logs(tmp_path / "new" / HEAD_FOLDER / "logs", 100).read(KEY, 0, 100) == (0, b"kept")
    return world


def test_a_replaced_head_takes_over_the_running_actions(tmp_path):
    world = saved_and_restored(tmp_path, final=False)
    world.restart_head()
    world.run()
    assert [view["state"] for view in world.scheduler.actions()] == ["succeeded", "running", "running"]
    assert set(world.starts.values()) == {1} and world.starts.total() == 3


def test_after_down_the_history_is_kept_and_nothing_runs_again(tmp_path):
    world = saved_and_restored(tmp_path, final=True)
    world.restart_scheduler()
    assert [view["state"] for view in world.scheduler.actions()] == ["succeeded", "stopped", "stopped"]
    assert world.scheduler.why("last").endswith("the cluster was shut down.")
    assert world.scheduler.claim_wishes() == {}
