"""When outputs count as quiet, and what is kept after a kill. The files are real, and time is a number."""

import json
import os
import shutil
import sqlite3
import struct
import threading
from contextlib import closing
from dataclasses import replace

import pytest

from rayfleet.storage.manifests import Entry, Piece
from rayfleet.storage.uploading import FileChanged
from rayfleet_actors.agent.saving import contents
from rayfleet_actors.agent.saving.capture import Capture
from rayfleet_actors.agent.saving.interrupted import End, judge, moved_aside
from rayfleet_actors.agent.saving.listing import Folders, inner, list_outputs
from rayfleet_actors.agent.saving.quiet import Settling, Watcher
from rayfleet_actors.agent.saving.writers import Writers, open_for_writing
from rayfleet_actors.agent.workspace.patterns import Patterns
from rigs.checkpointers import WRITERS, resume
from rigs.repository import write_files

LARGE = b"\0" * 10_000


class Outputs:
    """An output folder under a clock of its own, with the snapshot that was last taken of it."""

    def __init__(self, path):
        self.path = path
        path.mkdir()
        self.now = 1000.0
        self.watcher = Watcher(Settling(short=10, long=60))
        self.saved = {}
        self.saved_files = {}

    def wait(self, seconds):
        """Give all that was written since the last call the present time, and let time pass."""
        for path in (self.path, *self.path.rglob("*")):
            if path.stat().st_mtime > 10**6:
                os.utime(path, (self.now, self.now))
        self.now += seconds

    def write(self, files, then_wait=0):
        write_files(self.path, files)
        self.wait(then_wait)

    def listed(self):
        scan = list_outputs(Folders(str(self.path)))
        found = [each._replace(changed_ns=each.modified_ns) for each in scan.found]
        return replace(scan, found=found, began_ns=int(self.now * 1e9))

    def writers(self, outlives_term=False):
        return Writers(self.now, dict.fromkeys(open_for_writing(os.getpid()), outlives_term), outlives_term)

    def unsettled(self):
        changes = self.watcher.changes(self.listed(), self.saved, Patterns([]))
        found = self.watcher.too_recent(changes) or self.watcher.unfinished(changes, self.writers())
        return found and inner(found.path)

    def save(self):
        found = self.listed().found
        self.saved_files = self.contents(found)
        self.saved = {
            each.path: Entry(each.path, each.kind, 0, each.modified_ns, "", (Piece("", "", 0, each.size),))
            for each in found
        }

    def contents(self, found):
        def read(each):
            return (self.path / inner(each.path)).read_bytes()[: each.size] if each.kind == "file" else None

        return {inner(each.path): read(each) for each in found if inner(each.path)}

    def after(self, by, writers=None, ordered_at=None):
        """What the next attempt finds."""
        end = End(by, self.now, ordered_at or self.now, writers)
        verdict = judge(self.listed(), self.saved, end, self.watcher)
        self.aside = {inner(each.path) for each in verdict.aside}
        return self.saved_files if verdict.goes_back else self.contents(verdict.kept.found)


@pytest.fixture
def outputs(tmp_path):
    return Outputs(tmp_path / "outputs")


@pytest.mark.parametrize(
    ("pattern", "matched", "not_matched"),
    [
        ("out", ["out", "out/a/b"], ["outer", "a/out"]),
        ("*.ckpt", ["a.ckpt", ".b.ckpt", "c.ckpt/shard", "new\nline.ckpt"], ["runs/a.ckpt", "a.ckpt.tmp"]),
        ("runs/*/best.pt", ["runs/7/best.pt"], ["runs", "runs/7", "runs/7/8/best.pt"]),
        ("**/*.pt", ["a.pt", "a/b/c.pt"], ["a/b"]),
        ("run[1]", ["run[1]", "run1"], ["run2"]),
        (".", ["a", "a/b"], []),
    ],
)
def test_a_pattern_is_read_as_a_shell_reads_it_and_takes_what_is_in_a_folder(pattern, matched, not_matched):
    assert list(filter(Patterns([pattern]).matches, matched + not_matched)) == matched


def test_only_what_is_named_is_listed_and_never_an_input_or_what_is_behind_a_link(tmp_path):
    files = ["runs/1/best.pt", "runs/2/other", "data/set/best.pt", "data/made/best.pt", "elsewhere/x/best.pt"]
    work = write_files(tmp_path / "work", dict.fromkeys(files, ""))
    (work / "link").symlink_to(work / "elsewhere")
    patterns = ["runs/*/best.pt", "data/*/best.pt", "link/*/best.pt"]

    listed = list_outputs(Folders(str(tmp_path / "gone"), str(work), patterns, ["data/set"]))

    paths = {each.path for each in listed.found}
    folders = {"outputs", "work", "work/runs", "work/runs/1", "work/data", "work/data/made"}
    assert paths == folders | {"work/runs/1/best.pt", "work/data/made/best.pt"}


def safetensors(size):
    header = json.dumps({"__metadata__": {}, "w": {"data_offsets": [0, size]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(size)


@pytest.mark.parametrize(
    ("name", "data"),
    [("model.safetensors", safetensors(100)), ("state.json", b'{"history": [{"loss": 1}, {"loss": "{"}]}')],
)
def test_a_file_of_a_known_format_shows_that_it_lacks_its_end(outputs, name, data):
    def is_whole(size):
        outputs.write({name: data[:size]})
        return contents.is_whole(outputs.listed().found[-1])

    assert [size for size in range(len(data), 12, -3) if is_whole(size)] == [len(data)]


@pytest.mark.parametrize("kind", WRITERS)
def test_outputs_are_never_quiet_in_the_middle_of_a_checkpoint_and_always_between_two(outputs, kind):
    # The Trainer's pauses are longer than the short settling time, as when a large model is gathered.
    pause = 25 if kind == "trainer" else 4
    for step in (1, 2, 3):
        for _ in WRITERS[kind](outputs.path, step):
            outputs.wait(pause)
            if not outputs.unsettled():
                assert resume(kind, outputs.contents(outputs.listed().found)) == step
        outputs.wait(100)
        assert outputs.unsettled() is None
        outputs.save()


@pytest.mark.parametrize("is_seen", [True, False], ids=["stopped", "out-of-memory"])
@pytest.mark.parametrize("kind", WRITERS)
def test_a_kill_at_any_moment_leaves_a_state_that_resumes_from_the_last_save_or_later(outputs, kind, is_seen):
    def checkpoint(step):
        for _ in WRITERS[kind](outputs.path, step):
            outputs.wait(0.5)
            yield
        outputs.wait(100)

    list(checkpoint(1))
    outputs.save()
    list(checkpoint(2))

    steps = [
        resume(kind, outputs.after("term", outputs.writers()) if is_seen else outputs.after("kill"))
        for _ in checkpoint(3)
    ]

    # A series keeps the checkpoint before the torn one, although that was never saved.
    assert min(steps) >= (2 if kind in ("trainer", "numbered_pair", "renamed") else 1)
    assert resume(kind, outputs.after("kill")) == 3


@pytest.mark.parametrize("kind", ["trainer", "in_place", "raw_in_place", "renamed"])
def test_a_kill_in_the_very_first_checkpoint_leaves_nothing_that_a_retry_would_crash_on(outputs, kind):
    for _ in WRITERS[kind](outputs.path, 1):
        outputs.wait(0.5)
        assert resume(kind, outputs.after("term", outputs.writers())) in (0, 1)


@pytest.mark.parametrize("kind", WRITERS)
def test_what_a_program_writes_on_term_is_kept(outputs, kind):
    list(WRITERS[kind](outputs.path, 1))
    outputs.wait(100)
    outputs.save()
    ordered_at = outputs.now
    writers = outputs.writers(outlives_term=True)

    list(WRITERS[kind](outputs.path, 2))
    outputs.wait(0.01)

    assert resume(kind, outputs.after("term", writers, ordered_at)) == 2 and not outputs.aside


def test_a_checkpoint_is_finished_once_it_has_the_files_of_the_one_before_even_if_that_is_gone(outputs):
    outputs.write({"step_1/.tmpAb": LARGE}, then_wait=1)
    outputs.unsettled()
    (outputs.path / "step_1/.tmpAb").rename(outputs.path / "step_1/rank0")
    outputs.write({"step_1/rank1": LARGE}, then_wait=20)
    assert outputs.unsettled()
    shutil.rmtree(outputs.path / "step_1")

    outputs.write({"step_2/rank0": LARGE}, then_wait=20)
    assert outputs.unsettled() == "step_2/rank0"
    outputs.write({"step_2/rank1": LARGE}, then_wait=20)
    assert outputs.unsettled() is None


def test_a_program_that_crashes_in_a_checkpoint_leaves_the_one_before(outputs):
    list(WRITERS["trainer"](outputs.path, 1))
    outputs.wait(100)
    outputs.write({"checkpoint-2/model.bin": LARGE, "notes": LARGE})

    assert resume("trainer", outputs.after("failure")) == 1
    assert outputs.aside == {"checkpoint-2/model.bin"}


def test_results_logs_markers_and_locks_are_kept_in_place_whenever_the_kill_comes(outputs):
    outputs.write({"step": "6\n"}, then_wait=100)
    outputs.save()
    outputs.write({"old.bin": LARGE}, then_wait=20)
    files = {"step": "7\n", "done": "", "train.txt": "a line\n" * 1000, "events.out.tfevents.1": LARGE}
    outputs.write(files)

    with open(outputs.path / "run.lock", "w"), open(outputs.path / "unflushed.txt", "w"):
        outputs.wait(0.001)
        kept = [outputs.after("kill"), outputs.after("term", outputs.writers())]

    assert [set(each) for each in kept] == [{*files, "old.bin", "run.lock", "unflushed.txt"}] * 2


def test_a_table_loses_the_half_row_that_its_writer_was_killed_in(outputs):
    outputs.write({"closed.csv": "a\nb"})
    with open(outputs.path / "results.jsonl", "wb", buffering=0) as table:
        table.write(b'{"id": 1}\n{"id"')
        outputs.wait(0.1)

        assert outputs.after("term", outputs.writers()) == {
            "results.jsonl": b'{"id": 1}\n',
            "closed.csv": b"a\nb",
        }


def test_files_that_are_set_aside_keep_apart_even_if_both_folders_have_their_name(outputs):
    outputs.write({"a": "", "b/c": ""})
    a, c = (each for each in outputs.listed().found if each.kind == "file")
    files = [a, c, a._replace(path="work/a/x"), a._replace(path="work/b")]

    assert sum(each.kind == "file" for each in moved_aside(files)) == 4


@pytest.mark.parametrize("name", ["loss.csv", "events.out.tfevents.17", "metrics/loss", "result.json"])
def test_a_log_that_grows_all_the_time_does_not_count(outputs, name):
    outputs.write({name: ""}, then_wait=100)
    with open(outputs.path / name, "a", buffering=1) as log:
        verdicts = []
        for _ in range(2):
            print('{"loss": 1}', file=log)
            outputs.wait(0.01)
            verdicts.append(outputs.unsettled())

    assert verdicts[-1] is None


@pytest.mark.parametrize("name", ["model.bin", "weights", "checkpoint-1/vocab.txt"])
def test_another_file_that_only_grows_does_count(outputs, name):
    outputs.write({name: ""}, then_wait=100)
    with open(outputs.path / name, "ab", buffering=0) as file:
        for _ in range(12):
            file.write(b"word\n" if name.endswith("txt") else LARGE[:10])
            outputs.wait(8)
            assert outputs.unsettled() == name


def test_a_file_that_is_held_open_counts_only_until_it_has_been_left_alone_for_long(outputs):
    with open(outputs.path / "data.h5", "wb", buffering=0) as file:
        file.write(LARGE)
        outputs.wait(59)
        assert outputs.unsettled() == "data.h5"
        outputs.wait(2)
        assert outputs.unsettled() is None


def test_an_open_database_needs_only_the_short_time(outputs):
    with closing(sqlite3.connect(outputs.path / "study.db")) as database:
        database.execute("CREATE TABLE trials (loss)")
        outputs.wait(11)

        assert outputs.unsettled() is None


def test_a_file_that_is_rewritten_more_often_than_the_settling_time_is_taken_in_its_pauses(outputs):
    quiet_at = []
    for beat in range(12):
        outputs.write({"status.bin": LARGE})
        outputs.wait(4)
        quiet_at += [] if outputs.unsettled() else [beat]
        outputs.wait(2)

    assert quiet_at == [10, 11]

    outputs.write({"model.bin": LARGE}, then_wait=2)
    assert outputs.unsettled() == "model.bin"


def quiet_after(outputs, steps):
    """Look after each step of a writer, and give the steps after which the outputs were quiet."""
    return [step for step in steps if outputs.unsettled() is None]


@pytest.mark.parametrize("by_rename", [False, True], ids=["small", "renamed"])
def test_files_that_are_replaced_all_the_time_are_soon_taken_but_never_between_the_two(outputs, by_rename):
    def replace_file(name):
        outputs.write({"draft": LARGE} if by_rename else {name: "7"})
        if by_rename:
            os.link(outputs.path / "draft", outputs.path.parent / f"{outputs.now}")  # so no inode comes twice
            (outputs.path / "draft").rename(outputs.path / name)

    def writer():
        for tick in range(20):
            if tick % 5 < 2:
                replace_file(("model", "optimizer")[tick % 5])
            outputs.wait(0.5)
            yield tick

    outputs.write({"model": "", "optimizer": ""}, then_wait=100)

    assert quiet_after(outputs, writer()) == [13, 14, 18, 19]


@pytest.mark.parametrize("name", ["model.bin", "shard-{}.bin"])
def test_a_checkpoint_of_many_writes_is_no_habit_until_the_long_time_and_then_stays_one(outputs, name):
    def writer(ticks):
        for tick in ticks:
            outputs.write({name.format(tick): b"\0" * (tick + 1)}, then_wait=3)
            yield tick

    assert quiet_after(outputs, writer(range(21))) == [20]
    outputs.watcher.begin()
    assert quiet_after(outputs, writer(range(21, 24))) == [23]


@pytest.mark.parametrize("name", ["last.ckpt", "loss.csv"])
def test_a_file_that_is_met_in_its_truncation_must_settle_although_its_times_are_old(outputs, name):
    outputs.write({name: LARGE}, then_wait=100)
    outputs.save()
    os.truncate(outputs.path / name, 0)
    os.utime(outputs.path / name, (1000, 1000))

    assert outputs.unsettled() == name
    outputs.wait(11)
    assert outputs.unsettled() is None


def test_a_busy_counter_is_not_taken_while_it_is_empty(outputs):
    outputs.write({"step.txt": "0\n"}, then_wait=100)

    def writer():
        for text in ("1\n", "2\n", "3\n", "4\n", "", "", "5\n"):
            outputs.write({"step.txt": text}, then_wait=2)
            yield text

    assert quiet_after(outputs, writer()) == ["4\n", "5\n"]


@pytest.mark.parametrize("listed_as", ["", "6\n"])
def test_a_counter_that_is_overwritten_during_a_look_is_not_taken_for_a_log(outputs, listed_as):
    outputs.write({"step": listed_as}, then_wait=1)
    listed = outputs.listed()
    outputs.write({"step": "7\n"}, then_wait=1)
    outputs.watcher.changes(listed, {}, Patterns([]))

    assert outputs.watcher.changes(outputs.listed(), {}, Patterns([])).logs == set()


def test_a_folder_that_is_being_emptied_is_no_habit(outputs):
    outputs.write(dict.fromkeys("abcdefgh", LARGE), then_wait=100)
    outputs.save()

    def remover():
        for path in list(outputs.path.iterdir()):
            path.unlink()
            outputs.wait(3)
            yield path

    assert quiet_after(outputs, remover()) == []


def test_a_deletion_must_settle_too(outputs):
    outputs.write({"last.ckpt": LARGE}, then_wait=100)
    outputs.save()
    (outputs.path / "last.ckpt").unlink()
    outputs.wait(5)

    assert outputs.unsettled() == ""


@pytest.mark.parametrize("size", [10, 2**20], ids=["copied", "held"])
def test_a_captured_file_outlives_its_deletion_and_a_change_is_never_read(tmp_path, size):
    folder = write_files(tmp_path / "outputs", dict.fromkeys(("deleted", "rewritten", "known"), b"a" * size))
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    files = list_outputs(Folders(str(folder))).found[1:]

    def read(found):
        try:
            with capture.open(found) as file:
                return os.pread(file.fileno(), size, 0)
        except FileChanged:
            return None

    with closing(Capture()) as capture:
        capture.take(files, {str(folder / "known")}, str(tmp_path), threading.Event())
        (folder / "deleted").unlink()
        write_files(folder, dict.fromkeys(("rewritten", "known"), b"b" * size))

        assert list(map(read, files)) == [b"a" * size, b"a" * size, b"a" * size if size == 10 else None]
