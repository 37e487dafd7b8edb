import pytest

from rayfleet_actors.agent.saving import at_the_end, quiet
from rayfleet_actors.agent.workspace import disks
from rigs.agent import Node
from rigs.images import image


@pytest.fixture(autouse=True)
def var_tmp(tmp_path_factory, monkeypatch):
    """Stands in for /var/tmp, where tests that run at once would meet, as their actions share ids."""
    folder = tmp_path_factory.mktemp("var-tmp")
    monkeypatch.setattr(disks, "ON_EVERY_MACHINE", str(folder))
    return folder


@pytest.fixture(scope="package")
def busybox():
    with image() as name:
        yield name


@pytest.fixture(params=["process", pytest.param("container", marks=pytest.mark.slow)])
def defaults(request):
    """What makes an action one of each launcher."""
    return {"image": request.getfixturevalue("busybox")} if request.param == "container" else {}


@pytest.fixture
def either(tmp_path, defaults):
    with Node(tmp_path / "node", defaults=defaults) as node:
        yield node


@pytest.fixture
def node(tmp_path):
    with Node(tmp_path / "node") as node:
        yield node


@pytest.fixture
def containers(tmp_path, busybox):
    with Node(tmp_path / "node", defaults={"image": busybox}) as node:
        yield node


@pytest.fixture
def haste(monkeypatch):
    """Shortens the waits that decide nothing in a test."""
    monkeypatch.setattr(quiet, "LEAST_SETTLING", 0.1)
    monkeypatch.setattr(at_the_end, "FIRST_RETRY_SECONDS", 0.05)
