"""Inputs and outputs through the command line, on the head's disk and in a bucket."""

import asyncio
import io
import os
import pty
import tarfile
import threading
from pathlib import Path

import pytest

import rayfleet
from rayfleet.cli import progress
from rayfleet.errors import NoRoom
from rayfleet.storage.signed import SignedRepository
from rigs.repository import files_in, noise, write_files
from rigs.sdk import once_there, one_node_fleet, storage_of
from rigs.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("rig")]
on_both_storages = pytest.mark.parametrize("shared_rig", ["disk", "bucket"], indirect=True)

PIPELINE = """
- name: prep
  inputs: [../sets/corpus]
  command: mkdir tokens; cat corpus/*.txt | tr a-z A-Z > tokens/all
  outputs: tokens
- name: train
  inputs:
    data: action:prep
  command: mkdir out; rev data/tokens/all > out/model.pt; echo 0.9 > $RAYFLEET_OUTPUT_DIR/score
  outputs: [out]
- name: report
  inputs: [action:train, action:prep]
  command: cat train/score train/out/model.pt prep/tokens/all > report.txt
  outputs: "*.txt"
"""
TRAINING = "mkdir -p out/logs; echo weights > out/model.pt; echo text > out/logs/run.txt; echo 1 > scratch"


@pytest.fixture(scope="module")
def shared_rig(request, tmp_path_factory):
    with (
        storage_of(request) as (_, settings),
        one_node_fleet(tmp_path_factory.mktemp("fleet"), **settings) as rig,
    ):
        yield rig


def ended(cli, *words):
    id = cli.out("submit", *words)
    cli("wait", id)
    return id


def saving(cli, script):
    """Start an action that saves often, and wait for its first snapshot."""
    id = cli.out("submit", "--output", "out", "--sync", "0.2s", f"mkdir out; {script}; sleep 600")
    until(lambda: cli.json("show", id)["has_outputs"], "a snapshot")
    return id


@on_both_storages
def test_the_steps_of_a_pipeline_in_one_file_pass_files_on(cli):
    write_files(
        Path(), {"jobs/steps.yaml": PIPELINE, "sets/corpus/a.txt": "one\n", "sets/corpus/b.txt": "two\n"}
    )

    ids = cli.out("submit", "-f", "jobs/steps.yaml").split()
    cli("wait", *ids)
    cli("get", ids[2], "results")

    assert files_in(Path("results")) == {"report.txt": b"0.9\nENO\nOWT\nONE\nTWO\n"}


def test_run_takes_inputs_by_flags_and_says_how_to_fetch_what_it_saved(cli):
    write_files(Path(), {"action:x/a": "folder\n", "sets/year=2024": "file\n"})
    inputs = ("--input", "x=./action:x", "--input", "sets/year=2024", "--input", "in/it=sets/year=2024")

    result = cli("run", *inputs, "--output", "all", "cat x/a year=2024 in/it | tee all")

    assert result.stdout == "folder\nfile\nfile\n"
    assert "Fetch its outputs (17B in 1 file) with: rayfleet get " in result.stderr


@pytest.mark.parametrize(
    "command", [("submit",), ("submit", "--input", "extra=corpus"), ("service", "deploy")]
)
def test_a_missing_input_is_refused_with_its_line(cli, command):
    file = "- {name: one, command: a, inputs: corpus}\n- name: two\n  command: b\n  inputs:\n    data: absent"
    write_files(Path(), {"both.yaml": file, "corpus/a": "text"})

    said = cli.error(*command, "-f", "both.yaml")

    assert "both.yaml, line 5: " in said
    assert f"inputs.data: {Path.cwd()}/absent does not exist" in said
    assert cli.json("ps") == cli.json("service", "ls") == []


def test_an_input_may_lie_in_a_folder_whose_name_is_not_unicode(cli):
    folder = write_files(Path(os.fsdecode(b"caf\xe9")), {"menu": "soup"})

    assert cli.out("run", "--input", f"data={folder}", "cat data/menu") == "soup"


@on_both_storages
def test_an_action_resumes_from_anothers_outputs(cli):
    first = ended(cli, "--output", "out", TRAINING)

    assert cli.out("run", "--resume-from", first, "--resumes", "-o", "out", "cat out/model.pt") == "weights"


def test_get_keeps_paths_and_takes_only_what_is_asked_for(cli):
    id = ended(cli, "--output", "out", TRAINING)

    assert sorted(cli.out("get", id, "all").split()) == ["all/out/logs/run.txt", "all/out/model.pt"]
    cli("get", id, "some", "--only", "*.pt", "--only", "*.bin")

    assert files_in(Path("some")) == {"out/model.pt": b"weights\n"}
    assert f"No output of {id} matches '*.bin'" in cli.error("get", id, "none", "--only", "*.bin")
    assert not Path("none").exists()


@on_both_storages
def test_a_second_get_fetches_only_what_differs_and_deletes_nothing(cli, monkeypatch):
    id = ended(cli, "--output", "out", f"{TRAINING}; head -c 3000000 /dev/urandom > out/big")
    cli("get", id, "results")
    complete = files_in(Path("results"))
    write_files(Path("results"), {"out/model.pt": "edited", "out/notes": "mine"})
    fetched = []
    get = SignedRepository.get
    monkeypatch.setattr(SignedRepository, "get", lambda *given: fetched.append(get(*given)) or fetched[-1])

    cli("get", id, "results")

    assert files_in(Path("results")) == complete | {"out/notes": b"mine"}
    assert sum(map(len, fetched)) < 2000


def test_get_puts_no_folder_in_the_place_of_a_users_file(cli):
    id = ended(cli, "--output", "out", TRAINING)
    write_files(Path("results"), {"out": "mine"})

    assert "results/out is a file, where a folder belongs" in cli.error("get", id, "results")
    assert files_in(Path("results")) == {"out": b"mine"}


def test_get_mends_a_link_into_the_outputs_and_leaves_out_one_that_escapes(cli):
    id = ended(cli, "--output", "out", f"{TRAINING}; ln -s $PWD/out/model.pt out/best; ln -s /etc out/etc")

    said = cli("get", id, "results").stderr

    assert os.readlink("results/out/best") == "model.pt"
    assert not os.path.lexists("results/out/etc")
    assert "An output was left out: 'out/etc'" in said


@on_both_storages
def test_get_of_a_running_action_says_that_nothing_is_saved_yet_or_how_old_it_is(cli, rig):
    early = cli.out("submit", "--sync", "off", "echo a > $RAYFLEET_OUTPUT_DIR/a; sleep 600")
    assert "has saved no outputs yet" in cli("get", early, "results").stderr
    with pytest.raises(rayfleet.Conflict, match="no outputs yet"):
        rig.fleet.action(early).download("results")

    id = saving(cli, "echo 1 > out/step")

    assert "is still running; these are its outputs as they were" in cli("get", id, "results").stderr
    assert files_in(Path("results")) == {"out/step": b"1\n"}
    with tarfile.open(fileobj=io.BytesIO(rig.http.get(f"/v1/actions/{id}/outputs").content)) as archive:
        assert archive.extractfile("out/step").read() == b"1\n"


@on_both_storages
def test_a_snapshot_that_is_replaced_during_a_download_arrives_whole(cli, rig, monkeypatch, tmp_path):
    script = "echo 1 > a; echo 1 > b; mv a b out; " + once_there(tmp_path / "go", "echo 2 | tee out/a out/b")
    action = rig.fleet.action(saving(cli, script))
    first = until(lambda: (saved := action.view["saved"])["files"] == 2 and saved["tree"])

    def replace_it(_):
        (tmp_path / "go").touch()
        until(lambda: action.view["saved"]["tree"] != first, "a newer snapshot")
        rig.call(rig.runtime.library.tidy)

    action.download("results", progress=replace_it)

    assert files_in(Path("results")) == {"out/a": b"1\n", "out/b": b"1\n"}


def test_show_names_the_inputs_and_what_was_saved(cli):
    write_files(Path(), {"corpus/a": "text"})
    id = ended(cli, "--input", "corpus", "--sync", "off", "echo model > made")

    shown = " ".join(cli.out("show", id).split())

    assert "inputs corpus: uploaded (tree:" in shown
    assert "saved 6B in 1 file, " in shown
    assert "the files that it made, as it kept no outputs" in shown
    assert "sync off" in shown


def test_restart_adds_an_input_to_several_actions(cli):
    write_files(Path(), {"old": "a", "new": "b"})
    ids = [ended(cli, "--input", "first=old", "cat first extra; true") for _ in range(2)]

    cli("restart", *ids, "--input", "./extra=new")
    cli("wait", *ids)

    assert [cli.out("logs", id, "--attempt", "2") for id in ids] == ["ab", "ab"]


def test_a_long_upload_shows_plain_lines_on_stderr_and_only_the_id_on_stdout(cli, monkeypatch):
    write_files(Path(), {"corpus/a": noise(2**20, seed=os.getpid())})
    monkeypatch.setattr(progress, "_QUIET_SECONDS", 0)
    lines = []
    monkeypatch.setattr(progress, "say", lines.append)
    put = SignedRepository.put

    def slow(*given):
        until(lambda: any("Sending corpus: 0B of 1MiB" in line for line in lines), "a line")
        put(*given)

    monkeypatch.setattr(SignedRepository, "put", slow)

    assert cli.out("submit", "--id", "slow", "--input", "corpus", "true") == "slow"


def test_a_long_upload_shows_a_bar_on_a_terminal(rig, spawn, monkeypatch):
    Path("huge").touch()
    os.truncate("huge", 2**30)  # it takes no room
    seen_enough = threading.Event()

    async def slow_offer(*_, **__):
        await asyncio.to_thread(seen_enough.wait, 60)
        raise NoRoom("The test has seen enough.")

    monkeypatch.setattr(rig.runtime.library, "offer_objects", slow_offer)
    screen, terminal = pty.openpty()
    spawn("submit", "--input", "huge", "true", stderr=terminal)
    seen = bytearray()

    while not (b"of 1GiB" in seen and ("━".encode() in seen or b"----" in seen)):
        seen.extend(os.read(screen, 65536))

    seen_enough.set()
    assert b"Sending huge: " in seen
