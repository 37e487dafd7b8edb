"""What a token must not reach through the routes for data."""

import hashlib

import pytest

import rayfleet
from rigs.sources import Site

pytestmark = pytest.mark.slow


def test_a_read_only_dry_run_makes_the_head_send_no_request_and_no_secret(rig):
    rig.fleet.set_secret("HUB", "hunter2")
    token = rig.fleet.create_token("guest", "read-only")["token"]
    with Site(b"") as site, rayfleet.connect(rig.url, token=token) as guest:
        spec = {
            "command": "true",
            "inputs": {"link": f"{site.url}/file", "data": "s3://team/corpus"},
            "env": {"AWS_ENDPOINT_URL": site.url, "AWS_REGION": "us-east-1"},
            "secrets": {"AWS_ACCESS_KEY_ID": "HUB", "AWS_SECRET_ACCESS_KEY": "HUB"},
        }

        guest.dry_run([spec])
        guest.services.dry_run(spec, name="reader")

        assert site.requests == 0


def test_uploaded_code_cannot_be_fetched_through_the_api(rig):
    code = b"PASSWORD=hunter2"
    digest = hashlib.sha256(code).hexdigest()
    rig.http.put(f"/v1/code/sha256:{digest}", content=code).raise_for_status()

    assert rig.http.post("/v1/objects/locate", json={"objects": [digest]}).status_code == 404


def test_deleting_an_action_twice_does_not_delete_one_whose_id_or_name_is_alike(rig):
    specs = [{"id": "run-1"}, {"id": "run-10"}, {"id": "eval-1"}, {"id": "other", "name": "eval-1"}]
    actions = [rig.fleet.submit("true", gpu_memory="1GiB", **spec) for spec in specs]
    for action in actions:
        action.stop()

    for action in actions[::2]:
        action.delete()
        with pytest.raises(rayfleet.NotFound, match="whole id"):
            action.delete()
        assert rig.http.delete(f"/v1/actions/{action.id}").status_code == 404

    assert {"run-10", "other"} <= {action.id for action in rig.fleet.actions()}
