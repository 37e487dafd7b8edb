"""The routes that move trees, delete actions and restart what is downstream."""

import hashlib

import pytest
from prometheus_client.parser import text_string_to_metric_families

import rayfleet
from rigs.sources import Site

pytestmark = pytest.mark.slow
ABSENT = "0" * 64


def member(rig, user):
    return rayfleet.connect(rig.url, token=rig.fleet.create_token(user)["token"])


def stopped(fleet, **fields):
    action = fleet.submit("true", gpu_memory="1GiB", **fields)
    action.stop()
    return action


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("objects/offer", {"sizes": {"../keys": 1}}, 400),
        ("objects/offer", {"sizes": {f"{ABSENT}\n": 1}}, 400),
        ("objects/offer", {"sizes": {ABSENT: -1}}, 400),
        ("objects/offer", {"sizes": {ABSENT: 2**40}}, 400),
        ("objects/offer", {"sizes": {f"{number:064}": 1 for number in range(1001)}}, 400),
        ("objects/locate", {"objects": [ABSENT] * 1001}, 400),
        ("objects/locate", {"objects": [ABSENT]}, 404),
        ("trees", {"manifest": ABSENT}, 409),
        ("delete", {"ids": ["nobody"]}, 404),
    ],
)
def test_a_wrong_request_is_refused(rig, path, body, status):
    assert rig.http.post(f"/v1/{path}", json=body).status_code == status


def test_an_unknown_tree_has_no_manifest(rig):
    assert rig.http.get(f"/v1/trees/{ABSENT}").json() == {"manifest": None}
    assert rig.http.get("/v1/trees/short").status_code == 400


def test_the_bytes_kept_are_a_metric(rig):
    def kept():
        families = text_string_to_metric_families(rig.http.get("/metrics").text)
        return next(family.samples[0].value for family in families if family.name == "rayfleet_storage_bytes")

    before = kept()
    code = bytes(5000)

    rig.http.put(f"/v1/code/sha256:{hashlib.sha256(code).hexdigest()}", content=code).raise_for_status()

    assert kept() == before + 5000


def test_a_member_deletes_only_their_own_actions_and_all_or_none(rig):
    with member(rig, "ann") as ann, member(rig, "bob") as bob:
        hers = stopped(ann)
        his = stopped(bob)

        with pytest.raises(rayfleet.Unauthorized, match="belongs to bob"):
            ann.delete([hers, his])

        assert ann.delete([hers, hers.id]) == [hers.id]
    assert rig.http.delete(f"/v1/actions/{his.id}").status_code == 204
    assert rig.http.get(f"/v1/actions/{his.id}").status_code == 404
    removals = [event["data"]["user"] for event in rig.fleet.events() if event["type"] == "action.removed"]
    assert removals == ["ann", None]


def test_a_member_restarts_only_their_own_actions_downstream_and_an_admin_everyones(rig):
    with member(rig, "ann") as ann, member(rig, "bob") as bob:
        first = ann.submit("true", gpu_memory="1GiB")
        hers, his = (fleet.submit("true", after=first) for fleet in (ann, bob))
        first.stop()

        assert first.restart(downstream=True) == [hers]

        first.stop()
    assert set(rig.fleet.action(first).restart(downstream=True)) == {hers, his}


def test_a_url_input_that_is_missing_is_refused_by_every_way_in(rig):
    fleet = rig.fleet
    action = stopped(fleet)
    with Site(b"data") as site:
        spec = {"command": "true", "inputs": f"{site.url}/absent"}
        for way_in in (
            lambda: fleet.submit(**spec),
            lambda: fleet.dry_run([spec]),
            lambda: action.restart(**spec),
            lambda: fleet.services.dry_run(spec, name="reader"),
            lambda: fleet.services.deploy(spec, name="reader"),
        ):
            with pytest.raises(rayfleet.InvalidInput, match=r"inputs\.absent: .*404"):
                way_in()
