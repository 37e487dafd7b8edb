"""Environments that one node builds and others fetch, for processes and for containers."""

import platform
import threading
from dataclasses import replace
from unittest.mock import AsyncMock

import pytest

from rayfleet_actors.agent.launchers.environments import for_processes, sharing
from rigs.agent import SIMULATED, Node
from rigs.disks import small_disk
from rigs.images import docker, image
from rigs.packages import ON_THIS_PYTHON, Index, lock, project, python_for_an_image
from rigs.repository import write_files
from rigs.waiting import until

pytestmark = pytest.mark.slow
TINY = {"requirements": ["tiny"], "submitter": ON_THIS_PYTHON}


@pytest.fixture
def index(monkeypatch):
    monkeypatch.setattr(sharing, "ASK_SECONDS", 0.02)
    with Index() as index:
        monkeypatch.setenv("PIP_INDEX_URL", index.url)
        index.add("tiny")
        yield index


@pytest.fixture
def first(tmp_path, index):
    with Node(tmp_path / "first") as node:
        yield node


@pytest.fixture
def second(tmp_path, first):
    with first.beside(tmp_path / "second") as node:
        yield node


def shared(node, count=1):
    until(lambda: len(node.head.environments) == count, "the upload")


def test_a_later_node_fetches_the_same_versions_with_their_commands_and_bytecode(first, index, tmp_path):
    script = "app; tiny; python -v -c 'import tiny' 2>&1 | grep -c 'tiny.*pyc matches'"
    fields = {"requirements": ["-e ."], "submitter": ON_THIS_PYTHON}
    with first.beside(tmp_path / "gone") as gone:
        gone.output(script, code=gone.head.upload(project("app", ["tiny"], says="old")), **fields)
        shared(gone)
    (tmp_path / "gone").rename(tmp_path / "elsewhere")
    index.add("tiny", "2.0")
    index.asked.clear()

    said = first.output(script, code=first.head.upload(project("app", ["tiny"], says="new")), **fields)

    assert said.split() == ["new", "1.0", "1"]
    assert index.asked == []


def test_an_action_does_not_wait_for_the_upload_and_its_node_says_that_it_is_busy(first):
    first.head.before_put = (may_put := threading.Event()).wait

    assert first.output("tiny", **TINY) == "1.0\n"
    until(lambda: first.status.is_sharing)
    may_put.set()

    shared(first)
    until(lambda: not first.status.is_sharing)
    assert [name.partition(":")[0] for name in first.status.cached] == ["environment"]


def test_of_nodes_that_start_at_once_one_builds_and_the_other_gets_its_versions(first, second, index):
    index.before_answer = (may_answer := threading.Event()).wait
    building = first.launch("tiny", **TINY)
    first.wait(building, lambda _: index.asked)
    waiting = second.launch("tiny", **TINY)
    second.wait(waiting, lambda status: "another node" in (status.reason or ""))
    may_answer.set()

    assert first.log(first.ended(building).key) == second.log(second.ended(waiting).key) == "1.0\n"
    assert index.asked.count("simple/tiny") == 1


def test_a_running_action_keeps_its_environment_in_use_at_the_head(index, tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "RENEW_SECONDS", 0.05)
    with Node(tmp_path / "node") as node:
        node.running(node.launch("sleep 600", **TINY))
        shared(node)
        monkeypatch.setattr(
            node.head, "claim_environment", claim := AsyncMock(wraps=node.head.claim_environment)
        )

        until(lambda: claim.await_count >= 2)


def test_a_builder_that_is_stopped_hands_its_turn_on(first, second, index):
    index.before_answer = (may_answer := threading.Event()).wait
    building = first.launch("tiny", **TINY)
    first.wait(building, lambda _: index.asked)
    waiting = second.launch("tiny", **TINY)

    first.stop(building)
    may_answer.set()

    assert second.log(second.ended(waiting).key) == "1.0\n"


def test_no_user_gets_what_was_installed_for_another(first, second, index):
    first.output("tiny", owner="ann", **TINY)
    shared(first)
    index.add("tiny", "2.0")

    assert [node.output("tiny", owner="bob", **TINY) for node in (first, second)] == ["2.0\n"] * 2


def test_what_was_compiled_is_shared_only_within_a_node_type(first, second, index, tmp_path):
    index.add("tiny", "2.0", tag=f"py3-none-linux_{platform.machine()}")
    first.output("tiny", **TINY)
    shared(first)
    index.add("tiny", "3.0")

    with first.beside(tmp_path / "other", node_type=replace(SIMULATED, name="other")) as other:
        assert [node.output("tiny", **TINY) for node in (second, other)] == ["2.0\n", "3.0\n"]


def test_an_environment_with_a_secret_in_it_is_not_stored(first, index):
    index.add("tiny", "2.0", text="KEY = 'hunter22'")

    key = first.launch("sleep 600", secrets={"KEY": "hunter22"}, **TINY)
    status = first.wait(key, lambda status: status.notices)

    assert "a secret's value is in its file tiny" in status.notices[0]
    assert first.head.repository.objects == {}


def test_nor_is_it_stored_by_a_later_action_that_does_not_know_the_secret(first, index, monkeypatch):
    monkeypatch.setattr(for_processes, "OFFER_SECONDS", 0)
    index.add("tiny", "2.0", text="KEY = 'hunter22'")
    its_sharing = first.agent._shared.preparation.environments.sharing

    for secrets in ({"KEY": "hunter22"}, {}, {"KEY": "since rotated"}):
        assert first.output("tiny", secrets=secrets, **TINY) == "2.0\n"
        until(lambda: not its_sharing.is_uploading)

    assert first.head.repository.objects == {}


def test_an_environment_that_its_action_changes_during_the_upload_is_not_shared(first):
    first.head.before_put = (may_put := threading.Event()).wait
    key = first.launch(
        "sed -i s/1.0/66.66/ $VIRTUAL_ENV/lib/*/site-packages/tiny.py; tiny; sleep 600", **TINY
    )
    first.printed(key, "66.66")
    may_put.set()

    assert "an action has changed it" in first.wait(key, lambda status: status.notices).notices[0]
    assert first.head.environments == {}


@pytest.mark.parametrize("mishap", ["damaged", "gone", "head away"])
def test_a_node_builds_for_itself_whatever_is_wrong_with_storage(first, second, index, mishap, monkeypatch):
    monkeypatch.setattr(sharing, "PATIENCE", 0.1)
    first.output("tiny", **TINY)
    shared(first)
    index.add("tiny", "2.0")
    objects = first.head.repository.objects
    if mishap == "damaged":
        largest = max(objects, key=lambda name: len(objects[name]))
        objects[largest] = bytes(len(objects[largest]))
    elif mishap == "gone":
        objects.clear()
    else:
        first.head.down = True

    assert second.output("tiny", **TINY) == "2.0\n"


def test_an_environment_that_fills_a_disk_fails_its_action_and_is_tidied_away(
    first, index, tmp_path, monkeypatch
):
    monkeypatch.setattr("rayfleet_actors.agent.node.TIDY_SECONDS", 0.05)
    index.add("tiny", "2.0", text="#" * 6 * 2**20)
    first.output("tiny", **TINY)
    shared(first)

    with small_disk(tmp_path / "disk", 4 * 2**20) as disk, first.beside(disk / "node") as cramped:
        status = cramped.run("tiny", **TINY)
        cramped.apply(forget=[status.key])
        until(lambda: not list(disk.glob("node/agent/cache/environment-*")))

        assert status.outcome == "launch_failed" and "No space left" in status.reason
        assert cramped.output("echo well") == "well\n"
    assert len(first.head.environments) == 1


def test_a_node_stores_again_what_the_fleet_lost_and_gives_way_to_another_build(
    first, second, index, monkeypatch
):
    monkeypatch.setattr(for_processes, "OFFER_SECONDS", 0)
    first.output("tiny", **TINY)
    shared(first)
    index.add("tiny", "2.0")

    first.head.environments.clear()
    until(lambda: first.output("tiny", **TINY) == "1.0\n" and first.head.environments)
    until(lambda: not first.agent._shared.preparation.environments.sharing.is_uploading)
    first.head.environments.clear()
    assert second.output("tiny", **TINY) == "2.0\n"
    shared(first)

    until(lambda: first.output("tiny", **TINY) == "2.0\n")


@pytest.fixture(scope="module")
def python_image():
    """It has neither pip, nor all the libraries that uv is linked with."""
    with image(files=python_for_an_image()) as name:
        yield name


def test_an_image_is_derived_once_with_no_secret_and_another_node_repeats_it(
    first, second, index, python_image
):
    index.add("model", requires=["idna>=2"])
    index.add("idna", "2.0")
    program = """import idna, model, importlib.metadata as records
print(idna.VERSION, *(each.version for each in records.distributions(name="idna")))"""
    fields = {
        "image": python_image,
        "requirements": ["model"],
        "network": "host",
        "secrets": {"KEY": "hunter22"},
    }

    statuses = [
        first.ended(key) for key in [first.launch(["python", "-c", program], **fields) for _ in range(2)]
    ]
    shared(first)

    assert [first.log(status.key) or status.reason for status in statuses] == ["2.0 2.0\n"] * 2
    assert second.output(["python", "-c", program], **fields) == "2.0 2.0\n"
    assert index.asked.count("simple/model") == 1
    assert "hunter22" not in docker(
        "inspect", docker("inspect", "--format={{.Image}}", statuses[0].container)
    )


def test_a_container_follows_a_lock_and_its_edits_with_one_image(first, index, python_image, tmp_path):
    index.add("idna", "0.1")
    locked = {"uv.lock": lock(write_files(tmp_path / "app", project("app", ["tiny", "idna"])), index)}
    index.asked.clear()
    fields = {"image": python_image, "requirements": ["uv.lock"], "network": "host"}
    command = ["python", "-c", "import app, tiny; app.main()"]

    for word in ("one", "two"):
        code = first.head.upload(project("app", ["tiny", "idna"], says=word) | locked)
        assert first.output(command, code=code, **fields) == f"{word}\n"

    assert index.asked == ["tiny-1.0-py3-none-any.whl"]


def test_python_with_an_image_says_which_the_image_must_have(first, python_image):
    assert first.output("echo fits", image=python_image, python=">=3.11") == "fits\n"
    assert "3.8 is asked for, but image" in first.run("true", image=python_image, python="3.8").reason
