"""`python`, pyproject.toml and uv.lock at submission."""

import sys
from pathlib import Path

import pytest

from rayfleet.client import submission
from rayfleet.errors import InvalidInput
from rayfleet.specs.action import ActionSpec
from rigs.packages import Index, lock, project
from rigs.repository import write_files

LOCK = """version = 1
requires-python = ">=3.9"

[[package]]
name = "app"
version = "1.0"
source = { editable = "." }

[package.metadata]
requires-dist = [{ name = "tiny", specifier = ">=1,<2" }]
"""
FROM_3_9 = 'requires-python = ">=3.9"'


@pytest.fixture
def submitted(cli, rig):
    """Gives the spec that the head gets for a command line. The action never starts."""
    blocker = cli.out("submit", "sleep 600")
    return lambda *words: cli.json("show", cli.out("submit", "--after", blocker, *words))["spec"]


@pytest.mark.parametrize(("typed", "meant"), [("3.10", "3.10"), ("3.12", "3.12"), ("3.12.1", "3.12.1")])
def test_a_version_without_quotes_keeps_its_digits(submitted, typed, meant):
    write_files(
        Path(), {"a.yaml": f"command: ls\npython: {typed}", "a.json": '{"command": "ls", "python": 3.10}'}
    )

    assert submitted("-f", "a.yaml")["python"] == meant
    assert submitted("-f", "a.json")["python"] == "3.10"


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (3.10, 'write "3.10" in quotes'),
        ("3.7", "choose 3.8 or later"),
        ("3.99", "does not exist yet"),
        ("<3.8", "too old"),
        *((text, "write it like 3.12") for text in ("2.7", 3, "latest", "3.12.1.4", "--help", "", True)),
    ],
)
def test_a_version_that_cannot_be_had_is_refused(given, words):
    with pytest.raises(InvalidInput, match=words):
        ActionSpec.parse({"command": "true", "python": given})


@pytest.mark.parametrize(
    ("files", "flags", "python"),
    [
        ({}, "", ">=3.9"),
        ({".python-version": "\ufeff# ours\r\n3.10\r\n"}, "", "3.10"),
        ({".python-version": "cpython@3.12.1"}, "", "3.12.1"),
        ({".python-version": "an-environment-of-pyenv"}, "", ">=3.9"),
        ({".python-version": "3.10"}, "--python 3.12", "3.12"),
        ({".python-version": "3.10"}, "--image a", None),
        (project("app", ["tiny"], more='requires-python = ">=3.12.4"'), "--python 3.12", "==3.12.*,>=3.12.4"),
    ],
)
def test_a_plain_project_needs_no_code_and_chooses_the_python(submitted, files, flags, python):
    write_files(Path(), project("app", ["tiny"], more=FROM_3_9) | files)

    spec = submitted("-r", "pyproject.toml", *flags.split(), "true")

    assert (spec["requirements"], spec.get("python")) == (["tiny"], python)


def test_an_older_head_is_sent_no_python_that_nobody_typed(submitted, monkeypatch):
    monkeypatch.setattr(submission, "_knows_python", lambda session: False)
    write_files(Path(), project("app", ["tiny"], more=FROM_3_9))

    assert "python" not in submitted("-r", "pyproject.toml", "true")


def test_a_lock_is_left_for_the_node_by_its_path_in_the_code(submitted):
    files = project("app", ["Tiny <2, >=1"], more="optional-dependencies.gpu = []") | {"uv.lock": LOCK}
    write_files(Path("jobs/repo/app"), files)
    write_files(Path("jobs"), {"a.yaml": "command: ls\ncode: repo\nrequirements: repo/app/uv.lock[gpu]"})

    assert submitted("-f", "jobs/a.yaml")["requirements"] == ["./app/uv.lock[gpu]"]
    assert submitted("--code", "jobs/repo/app", "-r", "uv.lock", "true")["requirements"] == ["./uv.lock"]


@pytest.mark.parametrize(
    ("files", "line", "words"),
    [
        ({}, "-r uv.lock --python 3.8", "python is 3.8, but"),
        ({".python-version": "3.8"}, "-r uv.lock", ".python-version is 3.8, but"),
        ({".python-version": "3.6"}, "-r pyproject.toml", ".python-version: 3.6 is too old"),
        (project("app", ["tiny>=1,<3"]), "-r uv.lock", "says otherwise of tiny; run `uv lock`"),
        (project("app", ["tiny>=1,<2", "more"]), "-r uv.lock", "says otherwise of more"),
        (project("app"), "-r uv.lock", "says otherwise of tiny"),
        (
            project("app") | {"uv.lock": LOCK.replace("\n", " \r\n").replace(" = ", "=")},
            "-r uv.lock",
            "out of date",
        ),
        ({"uv.lock": "<<<<<<< HEAD"}, "-r uv.lock", "is not valid TOML"),
        ({"uv.lock": ""}, "-r uv.lock", "is not a lock of uv's"),
        ({".gitignore": "uv.lock"}, "-r uv.lock", "put the line !uv.lock in .rayfleetignore"),
        ({}, "-r uv.lock[gpu]", "has no extra 'gpu'"),
        ({}, "-r other/uv.lock", "cannot read other/uv.lock"),
        (project("app", more='[tool.uv.sources]\na.path = "../a"'), "-r pyproject.toml", "outside the code"),
        (project("app", more='[tool.uv.sources]\na.path = "a"'), "-r pyproject.toml", "check the path"),
    ],
)
def test_a_projects_mistake_is_refused_at_once(cli, rig, files, line, words):
    write_files(Path("app"), project("app", ["tiny>=1,<2"], more=FROM_3_9) | {"uv.lock": LOCK} | files)

    assert words in cli.error("submit", "--code", "app", *line.split(), "true")


def write_workspace(sources):
    more = f'[tool.uv.workspace]\nmembers = ["libs/*"]\n[tool.uv.sources]\n{sources}'
    members = project("app", ["Our_Lib>=1"], folder="libs/app") | project("our-lib", folder="libs/lib")
    write_files(Path("repo"), project("root", more=more) | members)


def test_a_member_gets_its_workspaces_package_and_not_an_indexs_of_that_name(cli, submitted):
    write_workspace("our-lib.workspace = true")
    entry = ("-r", "repo/libs/app/pyproject.toml")

    assert submitted("--code", "repo", *entry, "true")["requirements"] == ["./libs/app/pyproject.toml"]
    assert "repo as code" in cli.error("submit", "--code", "repo/libs/app", *entry, "true")


def test_a_member_that_needs_nothing_of_its_workspace_is_a_plain_project(submitted):
    write_workspace("app.workspace = true")

    spec = submitted("--code", "repo/libs/app", "-r", "pyproject.toml", "true")

    assert spec["requirements"] == ["Our_Lib>=1"]


def test_a_missing_lock_says_how_to_get_one(cli, rig):
    write_workspace("")

    assert "run `uv lock`" in cli.error("submit", "--code", "repo", "-r", "repo/uv.lock", "true")
    assert "repo/uv.lock" in cli.error("submit", "--code", "repo", "-r", "repo/libs/app/uv.lock", "true")


def test_a_lock_without_its_code_is_refused(cli, rig):
    write_files(Path(), project("app", ["tiny>=1,<2"]) | {"uv.lock": LOCK})

    assert "--code ." in cli.error("submit", "--image", "a", "-r", "uv.lock", "true")


@pytest.mark.slow
def test_a_locked_project_runs_on_one_node_and_then_on_another_without_the_index(cli, rig, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
    words = ("--code", "app", "-r", "uv.lock", "app; tiny")
    with Index() as index:
        monkeypatch.setenv("PIP_INDEX_URL", index.url)
        index.add("tiny")
        lock(write_files(Path("app"), project("app", ["tiny"])), index)

        assert cli.out("run", "--node", "small", *words).split() == ["hello", "1.0"]
    write_files(Path("app"), project("app", ["tiny"], says="edited"))

    assert cli.out("run", "--node", "big", *words).split() == ["edited", "1.0"]


def test_a_mistake_does_not_wait_for_the_upload_of_large_code(cli, rig):
    write_files(Path("app"), {"weights": bytes(5 * 2**20)})
    before = rig.call(rig.runtime.library.usage)

    assert "--python: 3.2 is too old" in cli.error("submit", "--code", "app", "--python", "3.2", "true")
    assert rig.call(rig.runtime.library.usage) == before
    assert cli.out("run", "--code", "app", "ls") == "weights"
