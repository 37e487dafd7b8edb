"""No request makes the head build a reply of any size."""

import pytest

from rayfleet_actors.head.api import listings
from rigs.sdk import fleet_without_capacity


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    with fleet_without_capacity(tmp_path_factory.mktemp("fleet")) as rig:
        large = {"command": "true", "env": {"TEXT": "x" * 10_000}, "gpu_memory": "1GiB"}
        rig.ids = [action.id for action in rig.fleet.submit_many([large] * 60)]
        yield rig


def test_a_wait_may_repeat_an_action_but_not_without_end(rig):
    first, second = rig.ids[:2]

    few = rig.http.post("/v1/wait", json={"ids": [first, second, first[:8], first]})
    many = rig.http.post("/v1/wait", json={"ids": [first] * 1000})

    assert [view["id"] for view in few.json()] == [first, second, first, first]
    assert many.status_code == 413 and "once" in many.json()["message"]


def test_too_large_a_reply_is_refused_and_the_sdk_asks_for_it_in_parts(rig, monkeypatch):
    monkeypatch.setattr(listings, "MOST_REPLY_BYTES", 200_000)

    assert rig.http.post("/v1/wait", json={"ids": rig.ids}).status_code == 413
    assert rig.http.get("/v1/actions").status_code == 413
    actions = rig.fleet.actions()
    assert [action.id for action in actions] == rig.ids
    for action in actions:
        action.stop()
    assert [result.id for result in rig.fleet.wait(rig.ids, 60)] == rig.ids
