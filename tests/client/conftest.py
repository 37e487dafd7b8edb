import pytest

from rigs.sdk import one_node_fleet


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("RAYFLEET_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with one_node_fleet(tmp_path_factory.mktemp("fleet")) as rig:
        yield rig


@pytest.fixture
def fleet(rig):
    yield rig.fleet
    live = rig.fleet.actions(["pending", "starting", "running"])
    for action in live:
        action.stop()
    rig.fleet.wait(live, 60)
