"""Where clients and workers run: over TLS, in containers, inside an action, and on a real cluster."""

import os
import re
import sys
import sysconfig
from pathlib import Path

import pytest

import rayfleet
from rayfleet.client.functions.launching import OWN_PYTHON
from rayfleet_actors.head.api import listeners
from rigs.fleet import free_port
from rigs.functions import output_of
from rigs.images import image, libraries_of
from rigs.other_systems import SYSTEMS, run_as
from rigs.pages import ROOT
from rigs.sdk import one_node_fleet

pytestmark = pytest.mark.slow
SQUARES = """
import rayfleet
with rayfleet.connect().executor(2, gpu_memory="1GiB") as pool:
    print("squares:", list(pool.map(lambda number: number**2, range(4))))
"""
JOB = """
import ray, rayfleet

def squares():
    with rayfleet.connect().executor(1, cpus=0) as pool:
        return list(pool.map(lambda number: number**2, range(3)))

print("squares:", squares(), ray.get(ray.remote(num_gpus=1)(squares).remote()))
"""


@pytest.mark.parametrize("has_proxy", [False, True], ids=["directly", "as behind a proxy"])
def test_a_laptop_reaches_workers_over_tls(tmp_path, monkeypatch, has_proxy):
    if has_proxy:  # which does not ask for the file server by name
        monkeypatch.setattr(listeners, "FILES_PROTOCOL", "never-offered")
    address = f"127.0.0.1:{free_port()}"
    data = bytes(range(256)) * 2**16
    with one_node_fleet(tmp_path, listen=address) as rig:
        fleet = rayfleet.connect(f"https://{address}", token=rig.fleet.create_token("ada")["token"])
        with fleet.executor(1) as pool:
            assert list(pool.map(bytes.upper, [data, b"a", data])) == [data.upper(), b"A", data.upper()]
        assert pool.workers[0].view["user"] == "ada"


@pytest.mark.parametrize("system", SYSTEMS)
def test_a_laptop_of_another_system_has_an_executor(rig, tmp_path, system):
    (tmp_path / "script.py").write_text(SQUARES)
    done = run_as(system, "script.py", env=os.environ | rig.environment, cwd=tmp_path)
    assert done.stdout == "squares: [0, 1, 4, 9]\n", done.stderr


def test_an_action_has_an_executor_of_its_own(fleet):
    action = fleet.submit([sys.executable, "-c", SQUARES])
    assert action.wait(120).state == "succeeded", action.why()
    assert list(action.logs()) == ["squares: [0, 1, 4, 9]"]


@pytest.fixture(scope="module")
def bare_python():
    """The fields of a container that has this Python's standard library, and no package."""
    program = Path(sys.executable).resolve()
    library = Path(sysconfig.get_path("stdlib"))
    extensions = [
        file for file in (library / "lib-dynload").glob("*.so") if re.match("_hashlib|zlib", file.name)
    ]
    needed = {path: Path(path) for each in extensions for path in libraries_of(each)}
    start = f'#!/bin/sh\nexec {program} -S "$@"\n'
    with image(programs=[str(program)], files={"/usr/local/bin/python3": start, **needed}) as name:
        yield {"image": name, "volumes": [f"{library}:{library}:ro"]}


def test_a_container_needs_nothing_but_python(fleet, bare_python):
    def look():
        import importlib.util

        return Path("/.dockerenv").exists(), importlib.util.find_spec("pydantic")

    with fleet.executor(1, **bare_python) as pool:
        assert pool.submit(look).result() == (True, None)
    assert pool.workers[0].state == "succeeded"


def test_a_call_that_runs_out_of_memory_says_so_and_the_pool_goes_on(fleet, bare_python):
    with fleet.executor(1, memory="100MiB", **bare_python) as pool:
        greedy = pool.submit(lambda: len(b"x" * 2**28))
        assert pool.submit(abs, -1).result() == 1
        assert greedy.exception().reason_code == "out_of_memory"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"python": "3.9"}, f"python: is 3.9, but this is Python {OWN_PYTHON}"),
        ({"python": "<3.10"}, f"python: is <3.10, but this is Python {OWN_PYTHON}"),
        ({"image": "python:3.9-slim"}, f"has Python 3.9, but this is Python {OWN_PYTHON}"),
        ({"gpu_memory": "900GiB"}, "900GiB"),
        ({"gpu_memroy": "1GiB"}, "gpu_memory"),
        ({"command": "true"}, "command: an executor runs functions"),
        ({"code": "/no/such/folder"}, "/no/such/folder"),
        ({"max_workers": 0}, "max_workers: must be a whole number from 1 to 256"),
        ({"idle": "soon"}, "idle: "),
    ],
)
def test_a_mistake_is_named_before_anything_is_submitted(fleet, fields, message):
    before = len(fleet.actions())
    with pytest.raises(rayfleet.InvalidInput, match=re.escape(message)):
        fleet.executor(**fields)
    assert len(fleet.actions()) == before


def test_the_optuna_study_learns_on_workers_that_share_a_card(program, fleet):
    before = set(fleet.actions())
    example = ROOT / "examples" / "optuna"
    script = (
        f"import runpy, sys; sys.path.insert(0, {str(example)!r}); runpy.run_path(sys.path[0] + '/study.py')"
    )

    output = output_of(program(script))

    assert len(re.findall(r"^trial \d+ ", output, re.MULTILINE)) == 24
    assert float(re.search(r"best loss (\S+)", output)[1]) < 0.1  # guessing 0 gives about 0.5
    workers = set(fleet.actions()) - before
    assert 1 <= len(workers) <= 4 and {worker.state for worker in workers} <= {"succeeded", "stopped"}


def test_a_ray_job_and_its_task_on_another_node_have_executors(shared_cluster, tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    assert "squares: [0, 1, 4] [0, 1, 4]" in shared_cluster.job("python", "job.py", working_dir=tmp_path)


def test_a_kind_cannot_give_workers_what_an_executor_refuses(tmp_path):
    kind = {"nodes": 2, "tty": True, "keep_on_failure": "1h", "keep_running": True, "env": {"OURS": "yes"}}
    with one_node_fleet(tmp_path, kinds={"ours": kind}) as rig, rig.fleet.executor(1, kind="ours") as pool:
        assert pool.submit(os.getenv, "OURS").result() == "yes"

        spec = pool.workers[0].view["spec"]
        assert spec["nodes"] == 1
        assert not any(map(spec.get, ("tty", "keep_on_failure", "keep_running")))
