"""Inputs by URL and of services, from submission to the running command, on a fleet in this process."""

import json
import sys
import time

import httpx
import pytest

import rayfleet
from rayfleet.errors import InvalidInput
from rayfleet_actors.gateway.server import Gateway
from rayfleet_actors.head.artifacts import sources
from rayfleet_actors.head.publishing.operations import Received, carry_out, look_up
from rigs import s3, small_server
from rigs.fleet import InProcessFleet
from rigs.sources import Site

pytestmark = pytest.mark.slow


@pytest.fixture
def rig(tmp_path, s3_bucket):
    gateway = Gateway(0, tmp_path, sample_seconds=0.05)
    with InProcessFleet(tmp_path, fleet={"storage": s3_bucket.setting}, gateway=gateway) as rig:
        yield rig


@pytest.fixture
def fleet(rig):
    with rayfleet.connect(rig.url, token=rig.token) as fleet:
        yield fleet


def test_a_command_reads_a_folder_of_a_bucket_and_a_link(rig, fleet, s3_bucket):
    s3_bucket.put("corpus/a/one", b"from the bucket, ")
    with Site(b"from the web") as site:
        inputs = {"corpus": f"{s3_bucket.url}/corpus/", "notes": f"{site.url}/file?signature=1"}

        action = fleet.submit("cat corpus/a/one notes", inputs=inputs)
        action.wait(120)

    assert list(action.logs()) == ["from the bucket, from the web"]
    assert [rig.scheduler.size_of_url(url) for url in inputs.values()] == [17, 12]


def test_what_is_missing_or_forbidden_is_refused_by_name_and_nothing_is_accepted(fleet, s3_bucket):
    s3_bucket.put("corpus/one", b"x")
    with Site(b"x") as site:
        refusals = {
            f"{s3_bucket.url}/corpsu/": "nothing at",
            "s3://absent/corpus": "does not exist",
            "s3:///corpus": "names no bucket",
            f"{s3_bucket.url}/fleet/other-cluster/": "its own data",
            f"{s3_bucket.url}/": "its own data",
            f"{site.url}/404?signature=hunter2": "404 Not Found",
            f"{site.url}/403?signature=hunter2": "has expired",
        }
        for url, words in refusals.items():
            with pytest.raises(InvalidInput, match=rf"\[1\]\.inputs\.data: .*{words}") as refusal:
                fleet.submit_many([{"command": "true"}, {"command": "true", "inputs": {"data": url}}])
            assert "hunter2" not in str(refusal.value)
    with pytest.raises(InvalidInput, match="must be able to reach"):
        fleet.submit("true", inputs={"data": f"{site.url}/file"})
    for name, value in s3.STRANGER_KEYS.items():
        fleet.set_secret(name, value)
    with pytest.raises(InvalidInput, match=r"(?i)denied"):
        fleet.submit("true", inputs={"data": f"{s3_bucket.url}/corpus"}, secrets=list(s3.STRANGER_KEYS))

    assert fleet.actions() == []


def test_what_cannot_be_known_yet_is_accepted_and_each_url_is_asked_for_once(rig, monkeypatch, s3_bucket):
    def check(*specs):
        rig.call(rig.runtime.sources.check, [{"command": "true", **spec} for spec in specs])

    with Site(b"x") as site:
        check(*[{"inputs": {"data": f"{site.url}/file"}}] * 50)
        assert site.requests == 1
        check({"inputs": {"data": f"{s3_bucket.url}/later/"}, "after": ["prepare"]})
        check({"inputs": {"data": f"{site.url}/503"}})
        site.silent_from = 0
        monkeypatch.setattr(sources, "LOOK_UP_SECONDS", 0.1)
        check({"inputs": {"data": f"{site.url}/file"}})


def test_once_its_data_is_gone_a_repeat_is_still_answered_and_a_restart_is_refused(fleet, s3_bucket):
    s3_bucket.put("one", b"x")
    fields = {"id": "once", "inputs": {"data": f"{s3_bucket.url}/one"}}
    fleet.submit("true", **fields).wait(120)
    s3_bucket.objects().delete(["one"])

    again = fleet.submit("true", **fields)

    with pytest.raises(InvalidInput, match=r"inputs\.data: There is nothing"):
        again.restart()


def test_an_operation_from_kafka_is_refused_in_its_result(rig, s3_bucket):
    action = {"command": "true", "inputs": {"data": f"{s3_bucket.url}/absent"}}
    message = {"cluster": rig.config.cluster, "operation": "submit", "action": action}
    received = Received("operations", 0, 0, json.dumps(message).encode())

    refusal = rig.call(look_up, rig.runtime, received)
    rig.call(carry_out, rig.scheduler, received, refusal)

    [result] = [each for each in rig.call(rig.scheduler.events, 0) if each["type"] == "operation.result"]
    assert not result["data"]["ok"] and "inputs.data: There is nothing" in result["data"]["error"]
    assert rig.call(rig.scheduler.actions) == []


def test_a_sleeping_service_keeps_its_inputs_though_the_action_that_made_them_is_removed(
    rig, fleet, tmp_path
):
    (tmp_path / "vocabulary").write_text("words")
    trained = fleet.submit('echo weights > "$RAYFLEET_OUTPUT_DIR/model"')
    trained.wait(120)
    server = f"{sys.executable} {small_server.__file__}"
    serve = f"grep words vocabulary && grep weights trained/model && exec {server}"
    inputs = {"vocabulary": str(tmp_path / "vocabulary"), "trained": f"action:{trained.id}"}
    fields = {"name": "model", "command": serve, "auth": "none", "autoscaling": {"initial_scale": 0}}
    service = fleet.services.deploy(fields | {"inputs": inputs})
    service.wait(60)

    trained.delete()
    rig.restart_scheduler()
    rig.runtime.library.inventory.now = lambda: time.time() + 7 * 86400
    rig.call(rig.runtime.library.tidy)

    assert httpx.get(f"{fleet.services.get('model').url}/health", timeout=120).status_code == 200


@pytest.mark.parametrize(
    ("source", "words"),
    [("tree:" + "0" * 64, "not on the head"), ("action:absent", "no action"), ("s3://absent/a", "not exist")],
)
def test_a_service_whose_input_is_missing_is_not_deployed(fleet, source, words):
    with pytest.raises(InvalidInput, match=f"inputs.weights: .*{words}"):
        fleet.services.deploy({"name": "model", "command": "true", "inputs": {"weights": source}})

    assert fleet.services.list() == []
