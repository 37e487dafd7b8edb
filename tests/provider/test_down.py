"""What `down`, and the `up` after it, do for results. Ray's part is in the end-to-end tests."""

import os

import pytest
import yaml
from click.testing import CliRunner

from rayfleet.cli.root import root
from rayfleet.errors import Conflict, FleetError
from rayfleet.formats import connection
from rayfleet.specs.units import MIB
from rayfleet.storage.opening import open_storage
from rayfleet_actors.backup import open_history
from rayfleet_actors.head.claims import Claims
from rayfleet_actors.head.scheduler.cluster import ClusterView
from rayfleet_actors.head.store.database import HEAD_FOLDER
from rayfleet_provider.setup import stopping, transfer
from rayfleet_provider.setup.stopping import Stopper
from rigs import first_release
from rigs.cluster import Terminal
from rigs.disks import fill
from rigs.heads import copy_is_final
from rigs.laptop import NAME, SAVES_ON_TERM, Laptop, write_first_head
from rigs.memory_cloud import worker_tags
from rigs.waiting import until

pytestmark = pytest.mark.slow

IGNORES_TERM = "trap '' TERM; echo ready; sleep 600"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_HOME", str(tmp_path / "home"))
    monkeypatch.delenv("RAYFLEET_CLUSTER", raising=False)


@pytest.fixture
def laptop(tmp_path):
    with Laptop(tmp_path) as laptop:
        yield laptop


def cli(*words):
    result = CliRunner().invoke(root, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def start_saver(fleet, id="train", **fields):
    action = fleet.submit(SAVES_ON_TERM, id=id, **fields)
    until(lambda: "ready" in list(action.logs()))
    return action


def finish(fleet, id, command="echo kept > $RAYFLEET_OUTPUT_DIR/note"):
    assert fleet.submit(command, id=id).wait(60).state == "succeeded"


def fetched(id, name, folder):
    cli("get", id, folder / id)
    return (folder / id / name).read_bytes()


def users(rig):
    return [view["user"] for view in rig.call(rig.runtime.tokens.views)]


def refused(laptop, capsys):
    """Run a `down` that must fail and end nothing, and give what it said."""
    before = laptop.machines()
    with pytest.raises(SystemExit) as exit:
        laptop.down()
    assert (exit.value.code, laptop.machines()) == (1, before)
    return capsys.readouterr().err


def test_down_lets_actions_save_and_the_next_up_has_their_results_and_the_tokens(laptop, tmp_path, capsys):
    rig = laptop.up()
    rig.call(rig.runtime.tokens.create, "ann", "submit")
    start_saver(rig.fleet, name="tune", keep_running=True)
    rig.fleet.submit("true", id="next", after=["train"])

    laptop.down()

    assert fetched("tune", "model", tmp_path) == b"saved 1\n"
    assert cli("logs", "train", "--tail", 1) == "bye\n"
    with open_history(laptop.folder / "backup.tar") as history:
        endings = {(view["state"], view["reason_code"], view["attempt"]) for view in history.actions()}
    assert endings == {("stopped", "cluster_shut_down", 1)}

    rig = laptop.up()
    assert "Restoring the backup of" in capsys.readouterr().err
    assert users(rig) == ["ann"]
    [file] = rig.fleet.action("train").download(tmp_path / "again")
    assert file.read_text() == "saved 1\n"


def test_a_head_whose_disk_is_quite_full_is_saved_and_fits_on_the_same_disk_again(laptop, tmp_path):
    rig = laptop.up(disk=320 * MIB)
    finish(rig.fleet, "train", "echo kept | tee $RAYFLEET_OUTPUT_DIR/note")
    with (laptop.state / HEAD_FOLDER / "logs/train/1/0").open("wb") as log:
        log.truncate(200 * MIB)
    rig.stop_scheduler()  # so that even SQLite's shared memory finds no room
    fill(laptop.state)

    laptop.down()

    assert fetched("train", "note", tmp_path) == b"kept\n"
    laptop.launch(disk=320 * MIB)
    laptop.restore()
    assert (laptop.state / HEAD_FOLDER / "logs/train/1/0").stat().st_size == 200 * MIB


def test_without_room_on_the_laptop_nothing_is_stopped_unless_down_is_forced(laptop, capsys, monkeypatch):
    rig = laptop.up()
    start_saver(rig.fleet)
    monkeypatch.setattr(transfer, "_SPARE_BYTES", 2**60)

    said = refused(laptop, capsys)

    assert "its backup needs" in said and "Still in use: the head" in said and "down --force" in said
    assert rig.fleet.action("train").state == "running"

    laptop.down(force=True)
    assert "which loses the history, logs and outputs" in capsys.readouterr().err
    assert laptop.machines() == [] and list(laptop.folder.glob("*.tar")) == []


def test_a_backup_that_breaks_off_replaces_nothing_and_the_head_works_again(laptop, capsys, monkeypatch):
    rig = laptop.up()
    (laptop.folder / "backup.tar").write_text("older")
    command = transfer.steps.command
    monkeypatch.setattr(transfer.steps, "command", lambda *words: f"{command(*words)} | head -c -5000")

    assert "did not arrive whole" in refused(laptop, capsys)

    assert (laptop.folder / "backup.tar").read_text() == "older"
    assert not (laptop.folder / ".backup.part").exists()
    finish(rig.fleet, "afterwards")


def test_outputs_that_cannot_be_saved_keep_the_cluster_up(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(stopping, "PATIENCE_SECONDS", 0)
    with Laptop(tmp_path, retention={"size": "1MiB"}) as laptop:
        rig = laptop.up()
        too_much = "head -c 3000000 /dev/urandom > $RAYFLEET_OUTPUT_DIR/model"
        rig.fleet.submit(too_much, id="train")
        until(lambda: rig.fleet.action("train").view["unsaved_until"])

        assert "The outputs of train cannot be saved" in refused(laptop, capsys)
        finish(rig.fleet, "afterwards", "true")


def test_a_node_that_does_not_answer_keeps_the_cluster_up(laptop, capsys, monkeypatch):
    monkeypatch.setattr(stopping, "PATIENCE_SECONDS", 0)
    rig = laptop.up(workers=True)
    deaf = rig.fleet.submit(IGNORES_TERM, id="deaf", gpu_memory="1GiB", stop_grace="1h")
    until(lambda: list(deaf.logs()))
    monkeypatch.setattr(Claims, "reconcile", lambda *_: ClusterView())  # Ray has lost sight of every node
    until(lambda: "unreachable" in [node["state"] for node in rig.fleet.nodes()])

    assert "which has the outputs of deaf, does not answer" in refused(laptop, capsys)


def test_the_wait_for_an_action_is_bounded_and_nothing_is_accepted_meanwhile(laptop, monkeypatch, capsys):
    monkeypatch.setattr(stopping, "SAVING_SECONDS", -3600)
    rig = laptop.up()
    deaf = rig.fleet.submit(IGNORES_TERM, id="deaf", stop_grace="1h")
    until(lambda: list(deaf.logs()))

    with pytest.raises(FleetError, match="deaf had not stopped"):
        Stopper(laptop.shell).stop_all()

    assert "for deaf to stop and be saved" in capsys.readouterr().err
    with pytest.raises(Conflict):
        rig.fleet.submit("true")


def test_a_dead_scheduler_keeps_the_cluster_up_only_if_actions_run(laptop, capsys):
    rig = laptop.up()
    action = start_saver(rig.fleet)
    rig.stop_scheduler()

    assert "running actions (1) cannot be stopped and saved" in refused(laptop, capsys)

    rig.start_scheduler()
    action.stop()
    action.wait(60)
    rig.stop_scheduler()
    laptop.down()
    assert "train" in cli("ps", "--all")


def test_a_stopped_head_is_ended_only_by_force(laptop, capsys):
    laptop.launch()
    laptop.mark_set_up()
    laptop.cloud.stop(laptop.machines())

    said = refused(laptop, capsys)
    laptop.down(force=True)

    assert "is stopped" in said and "the disks of stopped machines" in said
    assert laptop.machines() == []


def test_tokens_outlast_an_up_that_failed_but_not_a_head_that_was_lost(laptop, capsys):
    rig = laptop.up()
    rig.call(rig.runtime.tokens.create, "ann", "submit")
    laptop.down()
    laptop.launch(disk=4096)
    with pytest.raises(FleetError, match="No space left"):
        laptop.restore()
    laptop.down()

    rig = laptop.up()
    rig.call(rig.runtime.tokens.revoke, "ann")  # which would fail if it were gone
    laptop.lose_head()
    capsys.readouterr()

    assert users(laptop.up()) == []
    assert "Make them again with `rayfleet token create`" in capsys.readouterr().err


def test_an_older_backup_is_replaced_by_its_descendant_and_kept_beside_a_stranger(laptop, capsys):
    finish(laptop.up().fleet, "first")
    laptop.down()
    rig = laptop.up()
    rig.fleet.delete(["first"])
    finish(rig.fleet, "second")
    laptop.down()
    assert [file.name for file in laptop.folder.glob("*.tar")] == ["backup.tar"]

    laptop.launch()  # by a teammate, who has no backup
    finish(laptop.serve().fleet, "theirs")
    laptop.down()

    [kept] = laptop.folder.glob("backup-*.tar")
    assert f"It is kept as {kept}" in capsys.readouterr().err
    with open_history(kept) as history:
        assert [view["id"] for view in history.actions()] == ["second"]
    assert "theirs" in cli("ps", "--all")


def test_a_replaced_head_saves_its_own_actions_and_its_queue_dies_with_the_cluster(laptop, tmp_path):
    rig = laptop.up()
    start_saver(rig.fleet)
    Stopper(laptop.shell).save_those_on("head-0")  # the rig's name for it
    rig.call(rig.runtime.tokens.create, "ann", "submit")

    laptop.provider().terminate_node(laptop.shell.instance.id)

    with open_history(laptop.folder / "handover.tar") as history:
        view = history.action("train")
    assert (view["ended_at"], view["attempt"], view["saved"]["attempt"]) == (None, 2, 1)

    laptop.down()  # as no new head could be had
    rig = laptop.up()
    assert (rig.fleet.action("train").state, users(rig)) == ("stopped", ["ann"])


def test_a_refusal_to_restart_an_action_on_the_head_is_not_taken_for_a_dead_scheduler(laptop):
    rig = laptop.up()
    rig.fleet.set_secret("KEY", "hunter2")
    start_saver(rig.fleet, secrets=["KEY"])
    rig.fleet.delete_secret("KEY")

    with pytest.raises(FleetError, match=r"no secret 'KEY'.*rayfleet stop train") as refusal:
        Stopper(laptop.shell).save_those_on("head-0")

    assert not isinstance(refusal.value, stopping.NoScheduler)  # after which the head would be ended


def test_a_head_that_cannot_be_saved_is_not_replaced(laptop, capsys, monkeypatch):
    laptop.up()
    monkeypatch.setattr(transfer, "_SPARE_BYTES", 2**60)

    with pytest.raises(SystemExit):
        laptop.provider().terminate_node(laptop.shell.instance.id)

    assert "The head was kept" in capsys.readouterr().err and laptop.machines()


def test_ending_only_the_workers_saves_and_requeues_their_actions(laptop, tmp_path):
    rig = laptop.up(workers=True)
    start_saver(rig.fleet, gpu_memory="1GiB")

    Stopper(laptop.shell).delete_nodes([rig.fleet.action("train").view["node"]])

    view = rig.fleet.action("train").view
    assert (view["ended_at"], view["attempt"], view["saved"]["attempt"]) == (None, 2, 1)


def test_rays_own_down_of_the_workers_leaves_the_head_at_work(laptop, tmp_path):
    rig = laptop.up()
    start_saver(rig.fleet)
    [head] = laptop.machines()
    laptop.cloud.launch({}, worker_tags("small"), 1, zone="local", key="worker")
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(laptop.source))
    terminal = Terminal(tmp_path, {"RAYFLEET_HOME": os.environ["RAYFLEET_HOME"]})

    terminal.run("ray", "down", "--yes", "--workers-only", "--keep-min-workers", "cluster.yaml")

    assert (laptop.machines(), rig.fleet.action("train").state) == ([head], "running")
    finish(rig.fleet, "afterwards", "true")


def test_a_head_of_the_first_release_is_saved_by_its_own_command(laptop, tmp_path, monkeypatch):
    laptop.launch()
    laptop.mark_set_up()
    write_first_head(laptop.state / HEAD_FOLDER)

    with monkeypatch.context() as on_the_head:
        on_the_head.setenv("PYTHONPATH", first_release.python_path())
        laptop.down()

    assert fetched("done", "model", tmp_path) == b"weights"
    assert cli("logs", "done") == "trained\n"
    assert users(laptop.up()) == ["ci"]


def test_the_first_releases_down_saves_a_head_of_this_one(laptop, tmp_path):
    rig = laptop.up()
    rig.call(rig.runtime.tokens.create, "ann", "submit")
    finish(rig.fleet, "train")
    start_saver(rig.fleet, "live")
    file = '"$RAYFLEET_STATE_DIR/backup.tar"'
    its_script = f"python -m rayfleet_actors.backup {file} --final >&2 && cat {file}"
    with (laptop.folder / "backup.tar").open("wb") as archive:
        laptop.shell.run(its_script, stdout=archive)
    laptop.lose_head()
    connection.forget(NAME)

    assert fetched("train", "note", tmp_path) == b"kept\n"
    rig = laptop.up()
    assert (rig.fleet.action("live").state, users(rig)) == ("stopped", ["ann"])


def test_with_a_bucket_down_leaves_its_copy_final_and_can_do_without_an_idle_head(
    s3_bucket, tmp_path, capsys
):
    bucket = open_storage(s3_bucket.storage, NAME)
    with Laptop(tmp_path, storage=s3_bucket.setting) as laptop:
        start_saver(laptop.up().fleet)
        laptop.down()
        assert copy_is_final(bucket)
        assert fetched("train", "model", tmp_path) == b"saved 1\n"

        rig = laptop.up()
        finish(rig.fleet, "later", "echo kept | tee $RAYFLEET_OUTPUT_DIR/note")
        rig.call(rig.runtime.logs_copied)
        rig.call(rig.runtime.copied)
        laptop.cloud.stop(laptop.machines())
        laptop.down()

    assert "the bucket has its copy" in capsys.readouterr().err and copy_is_final(bucket)
    assert (fetched("later", "note", tmp_path), cli("logs", "later")) == (b"kept\n", "kept\n")


def test_workers_that_a_new_head_could_take_over_are_ended_only_by_force(s3_bucket, tmp_path, capsys):
    with Laptop(tmp_path, storage=s3_bucket.setting) as laptop:
        rig = laptop.up()
        start_saver(rig.fleet)
        rig.call(rig.runtime.copied)
        laptop.lose_head()
        laptop.cloud.launch({}, worker_tags("small"), 1, zone="local", key="worker")

        assert "`rayfleet up`, which takes them over" in refused(laptop, capsys)
        assert not copy_is_final(open_storage(s3_bucket.storage, NAME))

        laptop.down(force=True)
        assert copy_is_final(open_storage(s3_bucket.storage, NAME))
