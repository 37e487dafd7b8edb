"""The manual's commands and the examples, run as they are written."""

import re
import sys

import httpx
import pytest

import rayfleet
from rigs.manual import example_fleet, run_page, runnable_pages
from rigs.pages import ROOT, page_id

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


@pytest.fixture
def terminal(tmp_path_factory):
    with example_fleet(tmp_path_factory.mktemp("fleet")) as terminal:
        yield terminal


@pytest.mark.parametrize("page", runnable_pages(with_ray=False), ids=page_id)
def test_a_page_works_as_written(terminal, page, tmp_path):
    run_page(page, terminal, tmp_path)


def test_the_sweep_fetches_its_results(terminal, tmp_path):
    output = terminal.run(sys.executable, EXAMPLES / "sweep" / "sweep.py", cwd=tmp_path).stdout
    cards = re.findall(r"succeeded on card (\S+)", output)
    assert (len(cards), len(set(cards))) == (4, 1)
    assert output.endswith("best rate: 0.3\n")
    assert len(list(tmp_path.glob("results/*/result.json"))) == 4


def test_the_pipeline_ends_with_a_report(terminal, tmp_path):
    ids = terminal.rayfleet("submit", "-f", EXAMPLES / "pipeline" / "pipeline.yaml").stdout.split()
    terminal.rayfleet("wait", *ids)
    terminal.rayfleet("get", "evaluate", tmp_path)
    assert (tmp_path / "report.txt").read_text() == "mean error: 0.1"


def test_the_model_is_served_from_zero(terminal):
    terminal.rayfleet("service", "deploy", "-f", EXAMPLES / "service" / "service.yaml")
    with rayfleet.connect() as fleet:
        service = fleet.services.get("line")
        assert fleet.actions(service="line") == []
        answer = httpx.get(f"{service.url}/predict?x=2", headers=service.headers, timeout=180)
        assert answer.json() == {"y": 7}


@pytest.mark.cluster
@pytest.mark.parametrize("page", runnable_pages(with_ray=True), ids=page_id)
def test_a_page_about_ray_works_as_written(shared_cluster, page, tmp_path):
    run_page(page, shared_cluster, tmp_path)


@pytest.mark.cluster
def test_the_ray_job_gives_its_actor_a_slice(shared_cluster):
    output = shared_cluster.job("python", "job.py", working_dir=EXAMPLES / "ray_job")
    assert "the model has 4096 MiB of GPU-" in output
