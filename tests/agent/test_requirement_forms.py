"""Lines that must mean to uv what they mean to pip, and members of uv's workspaces."""

import pytest

from rigs.agent import Node
from rigs.packages import ON_THIS_PYTHON, Index, project, wheel

pytestmark = pytest.mark.slow


@pytest.fixture
def index(monkeypatch):
    with Index() as index:
        monkeypatch.setenv("PIP_INDEX_URL", index.url)
        index.add("tiny")
        yield index


@pytest.fixture
def node(tmp_path, index):
    with Node(tmp_path / "node") as node:
        yield node


def output(node, command, requirements, **fields):
    return node.output(command, requirements=requirements, submitter=ON_THIS_PYTHON, **fields).split()


def test_an_option_of_the_whole_list_is_ignored_on_a_packages_line(node, index):
    line = f"tiny --index-url {index.root}/empty --no-binary tiny -c absent.txt"

    assert output(node, "tiny", [line]) == ["1.0"]


def test_a_hash_in_quotes_is_checked_too(node):
    line = f'tiny==1.0 --hash="sha256:{"0" * 64}"'

    status = node.run("true", requirements=[line], submitter=ON_THIS_PYTHON)

    assert "Hash mismatch" in str(status.reason)


def test_a_folder_of_links_may_have_a_comma_in_its_name(node, tmp_path):
    folder = tmp_path / "wheels, old"
    folder.mkdir()
    name, content = wheel("linked")
    (folder / name).write_bytes(content)

    assert output(node, "linked", [f"-f '{folder}'", "linked"]) == ["1.0"]


@pytest.mark.parametrize("entry", ["libs/app/pyproject.toml", "./libs/app"])
def test_a_member_of_a_workspace_follows_the_dependencies_of_another(node, entry):
    workspace = '[tool.uv.workspace]\nmembers = ["libs/*"]\n[tool.uv.sources]\nlib = { workspace = true }'
    files = project("root", more=workspace) | project("app", ["lib"], folder="libs/app")

    for dependencies, said in (([], ["hello"]), (["tiny"], ["hello", "1.0"])):
        code = node.head.upload(files | project("lib", dependencies, folder="libs/lib"))
        assert output(node, "lib; tiny 2>/dev/null; true", [entry], code=code) == said
