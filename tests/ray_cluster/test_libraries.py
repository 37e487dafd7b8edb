"""The examples of Ray's four libraries run on slices, with a Ray that is not the fleet's."""

import json
import shutil
import socket
from importlib import metadata

import httpx
import pytest
import yaml

from rigs.fine_tune import RIG, ROOT
from rigs.needs import need
from rigs.own_ray import fleet_with_two_cards, log_of, printed, succeeded
from rigs.waiting import until

pytestmark = [pytest.mark.slow, pytest.mark.cluster]

EXAMPLES = ROOT / "examples" / "ray_libraries"


@pytest.fixture
def submit(tmp_path):
    need((RIG / "bin" / "ray").exists(), "run scripts/install-frameworks-rig")
    code = shutil.copytree(EXAMPLES, tmp_path / "code")
    (tmp_path / "fleet").mkdir()
    with fleet_with_two_cards(tmp_path / "fleet") as rig:

        def submit(name, **changes):
            """The example's own file, with the rig in place of its requirements."""
            fields = yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())
            rigged = {"code": code, "requirements": [], "env": {"PATH": f"{RIG / 'bin'}:$PATH"}}
            return rig.fleet.submit(**fields | rigged | changes)

        yield submit


def cards_of_workers(action):
    workers = action.view["parts"]
    assert {piece["memory_mib"] for worker in workers for piece in worker["gpus"]} == {3072}
    return sorted(worker["gpus"][0]["index"] for worker in workers)


def test_tune_runs_its_trials_on_two_slices_of_one_card_and_its_results_are_kept(submit, tmp_path):
    action = submit("tune")

    log = succeeded(action)

    assert "The best rate is 0.1." in log
    assert "rayfleet: Ray 2.58.2 is up" in log
    assert metadata.version("ray") != "2.58.2"
    first, second = cards_of_workers(action)
    assert first == second
    action.download(tmp_path / "got")
    results = list((tmp_path / "got" / "results" / "rates").glob("*/result.json"))
    assert len(results) == 4
    assert all("loss" in json.loads(file.read_text().splitlines()[-1]) for file in results)


def test_train_gets_a_card_for_each_rank_and_its_checkpoint_is_kept(submit, tmp_path):
    action = submit("train", command="python train.py --backend gloo")

    assert "It has learnt y = 3.0x + 1.0." in succeeded(action)

    assert cards_of_workers(action) == [0, 1]
    action.download(tmp_path / "got")
    assert list((tmp_path / "got" / "results" / "line").glob("checkpoint_*/model.pt"))


def test_data_gives_each_actor_a_slice_of_its_own(submit, tmp_path):
    action = submit("data")

    succeeded(action)

    first, second = cards_of_workers(action)
    assert first == second
    action.download(tmp_path / "got")
    rows = (tmp_path / "got" / "labels.csv").read_text().split()
    assert rows == ["x,y", *(f"{x},{3 * x + 1:.1f}" for x in range(1, 17))]


def test_serve_answers_from_a_slice_and_ends_with_its_action(submit, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # The example's port 8000 may be another program's on this machine.
    on_that_port = (
        f"from ray import serve; serve.start(proxy_location='EveryNode', http_options={{'port': {port}}})"
    )
    action = submit("serve", command=["python", "-c", f"{on_that_port}; import serve"], ports=[port])
    printed(action, "Application 'default' is ready")

    with action.port_forward(port) as forward:
        answer = httpx.get(f"http://127.0.0.1:{forward.port}/?x=2", timeout=60, trust_env=False)
    action.stop()

    assert answer.json() == {"y": 7.0}
    assert action.wait(120).exit_code != 137, log_of(action)
    until(lambda: [worker["reason_code"] for worker in action.view["parts"]] == ["parent_ended"])
