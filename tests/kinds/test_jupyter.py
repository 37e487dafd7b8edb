"""The kind `jupyter` keeps its notebooks. The image has the user and the home of Jupyter's own."""

import io

import pytest

import rayfleet
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.kinds import Kind, apply_kind
from rayfleet.specs.settings import FleetSettings
from rigs.fleet import InProcessFleet
from rigs.images import image
from rigs.waiting import until
from rigs.world import World

slow = pytest.mark.slow
QUICKLY = {"sync": "0.5s", "health_check": {"command": ["true"]}}


@pytest.fixture(scope="module")
def notebook_image():
    files = {"/home/jovyan/.bashrc": "", "/home/jovyan/work/.keep": ""}
    changes = ["USER 1000", "WORKDIR /home/jovyan", "ENV HOME=/home/jovyan"]
    with image(files=files, changes=changes, command=["sleep", "600"]) as name:
        yield name


@pytest.fixture(scope="module")
def rig(tmp_path_factory, notebook_image):
    with InProcessFleet(tmp_path_factory.mktemp("fleet"), fleet={"linger": "10m"}) as rig:
        yield rig


@pytest.fixture
def fleet(rig):
    with rayfleet.connect(rig.url, token=rig.token) as fleet:
        yield fleet


def inside(action, command, attempt=1):
    until(lambda: (action.state, action.attempt) == ("running", attempt), f"attempt {attempt}")
    printed = io.BytesIO()
    assert action.exec(command, stdout=printed) == 0
    return printed.getvalue().decode().strip()


def fetched(action, folder):
    action.download(folder)
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


@slow
@pytest.mark.parametrize("has_code", [False, True])
def test_a_notebook_is_saved_while_it_runs_and_is_there_after_a_restart(
    fleet, notebook_image, tmp_path, has_code
):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/model.py").write_text("")
    code = {"code": tmp_path / "code"} if has_code else {}
    action = fleet.submit(kind="jupyter", image=notebook_image, **QUICKLY, **code)

    inside(action, "mkdir -p ~/.local; echo token > ~/.local/server.json; echo {} > first.ipynb")
    until(lambda: action.view["saved"] and "first.ipynb" in fetched(action, tmp_path / "early"), "a save")
    action.restart()
    assert inside(action, "echo [] >> first.ipynb; cat first.ipynb", attempt=2) == "{}\n[]"
    action.stop()
    action.wait(120)

    assert fetched(action, tmp_path / "late") == ["first.ipynb", "model.py" if has_code else "work/.keep"]
    assert (tmp_path / "late/first.ipynb").read_text() == "{}\n[]\n"


@slow
def test_notebooks_in_a_volume_stay_there(fleet, notebook_image, tmp_path):
    tmp_path.chmod(0o777)
    action = fleet.submit(
        kind="jupyter", image=notebook_image, volumes=[f"{tmp_path}:/home/jovyan"], **QUICKLY
    )

    assert inside(action, "echo {} > new.ipynb; pwd") == "/home/jovyan"
    action.stop()
    action.wait(120)

    assert (tmp_path / "new.ipynb").exists()


def applied(kinds=None, **fields):
    own = FleetSettings.of({"provider": {"fleet": {"kinds": kinds or {}}}}).kinds
    return apply_kind(ActionSpec.parse({"kind": "jupyter", **fields}), own)


@pytest.mark.parametrize(
    "spec", [applied(pool="kubernetes"), applied({"jupyter": {"pool": "kubernetes"}})], ids=["action", "kind"]
)
def test_in_a_pod_it_asks_for_no_outputs(spec):
    assert not {"outputs", "sync"} & spec.dump().keys()


def test_a_clusters_own_outputs_are_not_dropped_for_a_pod_where_they_are_then_refused():
    assert applied({"jupyter": {"outputs": ["out"]}}, pool="kubernetes").outputs == ["out"]


@pytest.mark.parametrize("changes", [{}, {"retries": 2}])
def test_one_that_was_accepted_without_outputs_restarts_without_them(monkeypatch, changes):
    world = World()
    earlier = Kind.parse({"image": "jupyter"})
    with monkeypatch.context() as patch:
        patch.setattr("rayfleet.specs.kinds.built_in_kinds", lambda: {"jupyter": earlier})
        [old] = world.submit({"kind": "jupyter"})
    [new] = world.submit({"kind": "jupyter"})
    world.restart_scheduler()
    world.run()

    for id in (old, new):
        world.scheduler.restart(id, changes)
    world.run()

    launches = [world.launch_of(id) for id in (old, new)]
    assert [(each.key.number, each.spec.outputs) for each in launches] == [(2, []), (2, ["[!.]*"])]
