"""How inputs appear to processes and containers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from rayfleet.storage.snapshots import LINKED_TOP
from rayfleet_actors.agent.workspace import layout
from rayfleet_actors.protocol.data import Input
from rayfleet_actors.protocol.messages import AttemptKey, Submitter
from rigs.images import image
from rigs.repository import files_in, write_files
from rigs.snapshots import snapshot_of
from rigs.sources import Site

ODD = "a b:c,\n'd"


def test_inputs_are_real_folders_and_files_in_the_workdir_and_win_over_the_code(either, tmp_path):
    head = either.head
    code = head.upload({"sub/corpus/old": "code", "sub/data": "a file", "sub/stays": "stays"})
    (tmp_path / "single").write_text("single")
    inputs = [
        Input("corpus", head.store({"deep/one": "1", "two": "2"})),
        Input(f"data/{ODD}", head.store(tmp_path / "single")),
        Input("empty"),
    ]
    look = """find corpus empty -type f | sort
        cat data/"$ODD" corpus/../stays
        stat -c " %a" corpus/deep corpus/two"""

    seen = either.output(look, code=code, workdir="sub", inputs=inputs, env={"ODD": ODD})

    assert seen == "corpus/deep/one\ncorpus/two\nsinglestays 555\n 444\n"


def test_another_actions_outputs_are_one_folder_whose_absolute_links_hold(node, tmp_path):
    saved = write_files(tmp_path / "saved", {"outputs/step-9/model": "model", "work/out/log": "log"})
    (saved / "outputs/latest").symlink_to(f"{LINKED_TOP}/outputs/step-9")
    tree = snapshot_of(node.head, saved).tree
    prep = Input("prep", tree, is_snapshot=True)

    assert node.output("cat prep/latest/model prep/out/log", inputs=[prep]) == "modellog"


def test_an_input_that_is_gone_fails_the_start_by_its_name(node):
    status = node.run("true", inputs=[Input("ok", node.head.store({"a": "a"})), Input("corpus", "f" * 64)])

    assert status.outcome == "launch_failed"
    assert status.reason.startswith("input corpus: ") and "not there" in status.reason


@pytest.mark.slow
def test_a_url_is_fetched_again_only_once_it_has_changed(node):
    with Site(b"1" * 100_000) as site:
        inputs = [Input("weights.bin", url=f"{site.url}/file")]
        assert node.output("head -c 3 weights.bin", inputs=inputs) == "111"
        site.sent = 0
        assert node.output("head -c 3 weights.bin", inputs=inputs) == "111"
        assert site.sent < 100
        assert node.output("date -ur weights.bin +%Y", inputs=inputs) == "2000\n"  # a zip can have that

        site.content = b"2" * 100_000

        assert node.output("head -c 3 weights.bin", inputs=inputs) == "222"
        missing = node.run("true", inputs=[Input("x", url=f"{site.url}/404")])
        assert missing.outcome == "launch_failed" and missing.reason.startswith("input x: ")


@pytest.mark.parametrize("where", ["submitter", "workdir"])
def test_data_never_touches_a_folder_that_is_not_the_nodes_own(node, tmp_path, where):
    files = {
        "train.sh": "",
        "data/train/old": "",
        "data/test": "test",
        "out/old": "",
        "runs/a/notes": "notes",
    }
    home = write_files(tmp_path / "home", files)
    before = files_in(home)
    snapshot = snapshot_of(node.head, tmp_path / "saved", {"work/out/step": "7"})
    place = {"submitter": Submitter(str(home))} if where == "submitter" else {"workdir": str(home)}

    seen = node.output(
        "ls . data/train out; cat data/test runs/a/notes; echo new | tee out/step runs/a/model > b.ckpt",
        inputs=[Input("data/train", node.head.store({"new": ""}))],
        outputs=["out", "runs/*/model", "*.ckpt"],
        snapshot=snapshot,
        **place,
    )

    assert " ".join(seen.split()) == ".: data out runs train.sh data/train: new out: step testnotes"
    assert files_in(home) == before


def test_linking_a_foreign_folder_ends_at_circles_and_at_a_limit(tmp_path, monkeypatch):
    home = write_files(tmp_path / "home", {"a/b/file": "", ".venv/pyvenv.cfg": ""})
    (home / "a/b/up").symlink_to("..")
    everywhere = layout.Reserved(lambda path: False, lambda path: True)

    layout.link_entries(str(home), str(write_files(tmp_path / "own", {})), everywhere)

    links = {
        str(path.relative_to(tmp_path / "own")) for path in (tmp_path / "own").rglob("*") if path.is_symlink()
    }
    assert links == {"a/b/file", "a/b/up", ".venv"}
    monkeypatch.setattr(layout, "MOST_LINKS", 2)
    with pytest.raises(layout.LaunchFailed, match="over 2 entries"):
        layout.link_entries(str(home), str(write_files(tmp_path / "other", {})), everywhere)


def test_making_way_keeps_a_linked_folder_in_sight_and_never_writes_through_it(tmp_path):
    work = write_files(tmp_path / "work", {"real/kept": "kept"})
    outside = write_files(tmp_path / "outside", {"secret": ""})
    (work / "inner").symlink_to("real")
    (work / "outer").symlink_to(outside)

    for name in ("inner/new", "outer/secret"):
        Path(layout.clear_way(str(work), name, within=str(work))).write_text("new")

    assert (work / "inner/kept").read_text() == "kept"
    assert files_in(work / "real") == {"kept": b"kept"} and files_in(outside) == {"secret": b""}


@pytest.mark.slow
def test_even_root_in_a_container_without_code_cannot_write_to_an_input(containers):
    inputs = [Input("corpus", containers.head.store({"a": "a"}))]

    seen = containers.output("exec 2>&1; echo x > corpus/a; touch corpus/b; cat /corpus/a", inputs=inputs)

    assert seen.count("Read-only file system") == 2 and seen.endswith("\na")


@pytest.mark.slow
def test_a_container_without_code_keeps_its_images_files_beside_its_data(node, tmp_path):
    files = {"/app/tool": "#!/bin/sh\necho tool", "/app/out/seed": "seed", "/app/lib/a": "lib"}
    snapshot = snapshot_of(node.head, tmp_path / "saved", {"work/out/step": "7"})
    inputs = [Input("corpus", node.head.store({"a": "a"}))]
    run = "pwd; ./tool; cat lib/a out/seed out/step corpus/a; echo 8 > /app/out/step"

    with image(files=files, changes=["WORKDIR /app", "USER 1000"]) as name:
        key = node.launch(run, image=name, outputs=["out"], inputs=inputs, snapshot=snapshot)
        assert node.ended(key).exit_code == 0, node.log(key)

    assert node.log(key) == "/app\ntool\nlibseed7a"
    assert Path(node.agent._attempts[key].job.working_folder, "out/step").read_text() == "8\n"


@pytest.mark.slow
@pytest.mark.parametrize("workdir", ["/", "/volume"])
def test_a_container_that_works_in_its_root_or_a_volume_gets_a_folder_of_links(containers, tmp_path, workdir):
    volume = write_files(tmp_path / "volume", {"bin/sh": "", "etc/passwd": ""})
    run = "ls bin/sh etc/passwd && mkdir out && echo model | tee out/model > etc/made"

    key = containers.launch(run, outputs=["out", "etc/made"], workdir=workdir, volumes=[f"{volume}:/volume"])

    assert containers.ended(key).exit_code == 0, containers.log(key)
    made = files_in(Path(containers.agent._attempts[key].job.working_folder))
    assert made["out/model"] == made["etc/made"] == b"model\n"
    assert files_in(volume).keys() == {"bin/sh", "etc/passwd"}


@pytest.mark.slow
def test_a_restart_in_the_same_container_has_its_inputs_and_the_latest_outputs(containers, tmp_path):
    head = containers.head
    fields = {
        "code": head.upload({"a": ""}),
        "outputs": ["out"],
        "inputs": [Input("in", head.store({"a": "a"}))],
    }
    run = "cat in/a out/step mine 2> /dev/null; mkdir -p out; echo -n 1 > out/step; echo mine > mine"
    first = containers.run(run, key=AttemptKey("train", 1), **fields)
    elsewhere = snapshot_of(head, tmp_path / "saved", {"work/out/step": "2"}, attempt=2)

    third = containers.run(run, key=AttemptKey("train", 3), same_container=True, snapshot=elsewhere, **fields)
    fields["inputs"] = [Input("in", head.store({"a": "b"}))]
    fourth = containers.run(run, key=AttemptKey("train", 4), same_container=True, **fields)

    assert (third.container, containers.log(third.key)) == (first.container, "a2mine\n")
    assert fourth.container != first.container and containers.log(fourth.key) == "b"


WITHOUT_ROOT = """
import pathlib, shutil, tempfile
from rigs.agent import Node
from rayfleet_actors.agent.inputs import entries
from rigs.without_root import give_up_root
from rayfleet_actors.protocol.data import Input
entries.LARGE_FROM_FILES = 1
def use_input(folder):
    with Node(pathlib.Path(folder, "node")) as node:
        inputs = [Input("in/corpus", node.head.store({"deep/a": "a"}))]
        write = "echo x >> in/corpus/deep/a; touch in/corpus/b; rm -f in/corpus/deep/a"
        first = node.output(write + "; cat in/corpus/deep/a", inputs=inputs)
        return first.count("denied"), node.output("cat in/corpus/deep/a", inputs=inputs)
with tempfile.TemporaryDirectory() as warm:
    with Node(pathlib.Path(warm, "node")) as node:  # loads every module while this Python can still be read
        node.run('echo > "$RAYFLEET_OUTPUT_DIR/a"', inputs=[Input("in", node.head.store({"a": "a"}))])
give_up_root()
tempfile.tempdir = "/tmp"
folder = tempfile.mkdtemp()
print(*use_input(folder))
shutil.rmtree(folder)
"""


@pytest.mark.slow
@pytest.mark.skipif(os.geteuid() != 0, reason="every other test has just run without root")
def test_without_root_an_input_refuses_writes_and_its_node_can_be_removed():
    env = {"PYTHONPATH": str(Path(__file__).parents[1]), "PATH": os.defpath}

    assert subprocess.check_output([sys.executable, "-c", WITHOUT_ROOT], env=env, timeout=200) == b"3 a\n"
