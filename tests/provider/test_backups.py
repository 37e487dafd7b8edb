"""A backup as a file: how it travels, what is in it, and when its tokens are trusted."""

import hashlib
import io
import os
import random
import shutil
import tarfile
from contextlib import closing
from types import SimpleNamespace

import pytest
import yaml

from rayfleet.errors import Conflict, NoRoom, StoreError
from rayfleet.formats import connection
from rayfleet.protocol.backups import BEGIN, END
from rayfleet_actors.backup import open_history
from rayfleet_actors.head.store import backup, packing
from rayfleet_actors.head.store.database import HEAD_FOLDER, SEAL_FILE, Store
from rayfleet_provider.errors import CloudError, Unreachable
from rayfleet_provider.node.streaming import Command, stream
from rayfleet_provider.setup import backups, head, transfer
from rigs.cluster import example
from rigs.laptop import write_first_head


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYFLEET_HOME", str(tmp_path / "home"))
    connection.cluster_folder("demo").mkdir(parents=True)
    return connection.cluster_folder("demo")


@pytest.fixture
def archive(folder, tmp_path):
    write_first_head(tmp_path / "old")
    backup.save(tmp_path / "old", folder / "backup.tar", final=False)
    return folder / "backup.tar"


def head_that_says(*chunks):
    return SimpleNamespace(stream=lambda script, silence: (chunk for chunk in chunks))


def bash(script):
    return Command(["bash", "-c", script], "the head", {"start_new_session": True})


@pytest.mark.parametrize("seed", range(10))
def test_the_archive_is_all_between_the_two_lines_however_it_is_cut_up(tmp_path, seed):
    chance = random.Random(seed)
    content = chance.randbytes(chance.randrange(3000)) + f"{BEGIN}1\n{END}".encode()
    digest = hashlib.sha256(content).hexdigest()
    said = io.BytesIO(f"Welcome{BEGIN}3000\n".encode() + content + f"{END}{digest}\n".encode())
    chunks = iter(lambda: said.read(chance.randint(1, 200)), b"")

    assert (
        transfer.fetch(head_that_says(*chunks), tmp_path / "draft", final=True, first_release=False) == digest
    )
    assert (tmp_path / "draft").read_bytes() == content


def test_an_archive_that_would_not_fit_is_refused_before_a_byte_is_written(tmp_path):
    shell = head_that_says(f"{BEGIN}{2**60}\nfirst bytes".encode())

    with pytest.raises(NoRoom, match="Free some space"):
        transfer.fetch(shell, tmp_path / "draft", final=True, first_release=False)

    assert (tmp_path / "draft").read_bytes() == b""


def test_two_downs_do_not_share_a_draft(folder):
    with transfer.draft_in(folder) as draft:
        with pytest.raises(Conflict, match="Wait for it"), transfer.draft_in(folder):
            pass
        assert draft.exists()


def test_a_stream_carries_bytes_both_ways_at_once():
    content = random.Random(1).randbytes(2**20)

    assert b"".join(stream(bash("cat"), 60, [content] * 3)) == content * 3


def test_a_stream_ends_with_silence_or_with_the_commands_own_error():
    with pytest.raises(Unreachable, match="the head was silent"):
        list(stream(bash("sleep 600"), 0.05, []))
    with pytest.raises(CloudError, match="the head: no room"):
        list(stream(bash("echo no room >&2; exit 1"), 60, [bytes(2**20)]))


def test_a_folder_that_was_moved_to_another_disk_is_saved_and_drafts_are_not(tmp_path):
    Store(tmp_path / "old").close()
    for name in ("disk/objects/model", "disk/.drafts/half", "old/logs/drafts/1/0"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("bytes")
    (tmp_path / "old/data").symlink_to(tmp_path / "disk")
    (tmp_path / "disk/loop").symlink_to(tmp_path / "old")

    files = [entry.name for entry in packing.contents(tmp_path / "old") if not entry.is_folder]

    assert files == ["data/objects/model", "logs/drafts/1/0"]


def test_a_backup_that_fails_unseals_the_store_unless_a_later_one_has_sealed_it(tmp_path):
    with pytest.raises(BrokenPipeError), packing.sealed(tmp_path):
        raise BrokenPipeError
    assert not (tmp_path / SEAL_FILE).exists()

    with pytest.raises(StoreError, match="came in between"), packing.sealed(tmp_path):
        os.utime(tmp_path / SEAL_FILE, ns=(1, 1))
    assert (tmp_path / SEAL_FILE).exists()


def test_an_archive_that_is_cut_between_two_files_or_has_changed_is_not_restored(archive, tmp_path):
    content = archive.read_bytes()
    with tarfile.open(archive) as tar:
        cut = tar.getmember("logs").offset
    (tmp_path / "new").mkdir()

    with pytest.raises(StoreError, match="cut short"):
        backup.receive(tmp_path / "new", io.BytesIO(content[:cut]), archive)
    with pytest.raises(StoreError, match="has changed"):
        changed = io.BytesIO(content.replace(b"weights", b"weighed"))
        backup.receive(tmp_path / "new", changed, archive, digest=hashlib.sha256(content).hexdigest())

    assert list((tmp_path / "new").iterdir()) == []


def test_a_backup_whose_buckets_copy_is_gone_loses_its_tokens_once(tmp_path, capsys):
    folder = tmp_path / HEAD_FOLDER
    with closing(Store(folder)) as store:
        store.shelf("copy").put("epochs", ["first"])

    def token_outlasts_down(copy_found):
        with closing(Store(folder)) as store:
            store.shelf("tokens").put("digest", {})
        backup.save(folder, tmp_path / backup.RESTORE_FILE, final=True)
        shutil.rmtree(folder)
        backup.restore(tmp_path, copy_found=copy_found)
        with closing(Store(folder)) as store:
            return "digest" in store.shelf("tokens")

    assert list(map(token_outlasts_down, [True, False, False])) == [True, False, True]
    assert capsys.readouterr().out.count("Make them again") == 1


@pytest.mark.parametrize(("last_up", "is_trusted"), [(-60, True), (+60, False), (None, False)])
def test_a_backup_without_a_note_is_trusted_only_if_the_last_up_came_before_it(archive, last_up, is_trusted):
    if last_up:
        at = backups.history("demo").saved_at + last_up
        connection.cluster_file("demo").touch()
        os.utime(connection.cluster_file("demo"), (at, at))

    head.remember_file("demo", example())  # as every `up` begins

    assert backups.history("demo").give_to("new") is is_trusted


def test_a_backup_is_trusted_by_one_head_only_and_never_again_after_a_second(archive, folder):
    saved = backups.keep("demo", archive.rename(folder / "draft"), "digest", "first", final=True)
    saved.note_unchanged_by("first")

    assert [saved.give_to(head) for head in ("second", "second", "third")] == [True, True, False]

    saved.note_unchanged_by("third")
    assert not saved.give_to("fourth")


def test_a_backup_whose_head_was_not_ended_after_all_is_not_trusted(archive, folder):
    saved = backups.keep("demo", archive.rename(folder / "draft"), "digest", "first", final=True)

    assert not saved.give_to("second")


@pytest.mark.slow
def test_outputs_that_the_first_release_moved_to_a_bucket_open_after_down(s3_bucket, folder, tmp_path):
    content = write_first_head(tmp_path / "old", url=f"{s3_bucket.url}/fleet/done/attempt-1-ab.tar")
    s3_bucket.put("fleet/done/attempt-1-ab.tar", content)
    backup.save(tmp_path / "old", folder / "backup.tar", final=True)
    (folder / "cluster.yaml").write_text(yaml.safe_dump(example(fleet={"storage": s3_bucket.setting})))

    with open_history(folder / "backup.tar") as history:
        assert history.action("done")["has_outputs"]
        with tarfile.open(fileobj=history.outputs_archive("done")) as tar:
            assert tar.extractfile("model").read() == b"weights"


@pytest.mark.slow
def test_an_older_backup_that_cannot_be_read_is_kept(archive, folder, capsys):
    newer = archive.rename(folder / "draft")
    archive.write_text("damaged, but perhaps not beyond help")

    backups.keep("demo", newer, "digest", "head", final=True)

    [kept] = folder.glob("backup-*.tar")
    assert kept.read_text().startswith("damaged") and "could not be compared" in capsys.readouterr().err
