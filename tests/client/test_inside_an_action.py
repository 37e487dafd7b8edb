"""`rayfleet.connect()` and the command inside an action, which reach the API through the node's agent."""

import json
import os
import subprocess
import sys

import pytest

import rayfleet
from rayfleet_actors.agent import progress
from rayfleet_actors.protocol.messages import AttemptKey
from rigs.images import image
from rigs.waiting import until

SAVE_VARIABLES = (
    "env | grep ^RAYFLEET_ > {0}.new; mv {0}.new {0}; echo $RAYFLEET_PROGRESS_TOKEN; exec sleep 600"
)


@pytest.fixture
def member(rig, fleet, request):
    user = request.node.name[-40:]
    with rayfleet.connect(rig.url, token=fleet.create_token(user)["token"]) as member:
        yield member


@pytest.fixture
def enter(tmp_path, monkeypatch):
    """Starts an action, and gives this process its variables."""

    def enter(fleet):
        file = tmp_path / "variables"
        action = fleet.submit(SAVE_VARIABLES.format(file))
        until(file.exists, "its variables")
        for name in ("RAYFLEET_CLUSTER", "RAYFLEET_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        for line in file.read_text().splitlines():
            monkeypatch.setenv(*line.split("=", 1))
        return action

    return enter


def test_a_program_submits_with_data_and_fetches_the_result_as_its_user(member):
    program = """
import pathlib, rayfleet
pathlib.Path("code").mkdir()
pathlib.Path("code/run.sh").write_text("tr a-z A-Z < word > $RAYFLEET_OUTPUT_DIR/loud")
pathlib.Path("text").write_text("hello")
child = rayfleet.connect().submit("sh run.sh", code="code", inputs={"word": pathlib.Path("text")})
print(child.wait().view["user"], child.download("got")[0].read_text())
"""
    parent = member.submit([sys.executable, "-c", program], outputs=["got"])

    assert parent.wait(120).state == "succeeded", parent.why()
    assert list(parent.logs()) == [f"{parent.view['user']} HELLO"]


def test_it_has_its_users_rights_but_never_an_admins(rig, fleet, member, enter):
    others = member.submit("sleep 600")
    enter(fleet)
    inside = rayfleet.connect()

    assert inside.submit("true").view["user"] is None
    with pytest.raises(rayfleet.Unauthorized, match="belongs to"):
        inside.action(others.id).stop()
    with pytest.raises(rayfleet.Unauthorized, match="admin"):
        inside.create_token("for-ever", "admin")
    assert rayfleet.connect(token=rig.token).tokens() == fleet.tokens()


def test_its_token_is_masked_and_is_in_no_view_and_opens_no_port(rig, member, enter):
    action = enter(member)
    token = os.environ["RAYFLEET_PROGRESS_TOKEN"]

    assert next(action.logs(follow=True)) == "***"
    assert token not in json.dumps(action.view)
    with pytest.raises(rayfleet.Unauthorized):
        rayfleet.connect(rig.url, token=token)


def test_it_outlasts_the_scheduler_and_the_agent_but_not_its_attempt(rig, member, enter):
    action = enter(member)
    action.wait(until="running")
    inside = rayfleet.connect()

    rig.restart_scheduler()
    rig.restart_agent(action.node)
    assert inside.action(action.id).attempt == 1

    action.restart()
    assert action.wait(60, until="running").attempt == 2
    with pytest.raises(rayfleet.Unauthorized, match="live attempt"):
        inside.counts()
    status, _, _ = rig.call(rig.runtime.head.relay, AttemptKey(action.id, 1), "GET", "/v1/counts", {}, b"")
    assert status == 401  # as from a node that was cut off, and given up


def test_it_loses_what_its_user_loses(fleet, member, enter):
    user = enter(member).view["user"]
    inside = rayfleet.connect()

    fleet.revoke_token(user)
    with pytest.raises(rayfleet.Unauthorized, match="no valid token"):
        inside.counts()

    fleet.create_token(user, "read-only")
    assert inside.counts()
    with pytest.raises(rayfleet.Unauthorized, match="read-only"):
        inside.submit("true")


def test_a_forged_token_and_too_large_a_request_are_refused(member, enter, monkeypatch):
    enter(member)
    inside = rayfleet.connect()
    monkeypatch.setattr(progress, "MOST_RELAYED_BYTES", 2**20)

    with pytest.raises(rayfleet.LimitExceeded, match="1 MiB"):
        inside._session.send("PUT", "/v1/code/x", bytes(2**21))
    monkeypatch.setenv("RAYFLEET_PROGRESS_TOKEN", os.environ["RAYFLEET_PROGRESS_TOKEN"] + "0")
    with pytest.raises(rayfleet.Unauthorized):
        inside.counts()


def test_a_lease_is_held_and_released(member, enter):
    enter(member)

    with rayfleet.connect().reserve(gpu_memory="1GiB", timeout=60) as lease:
        assert member.action(lease.id).state == "running"

    assert member.action(lease.id).state == "stopped"


def test_the_command_stops_all_of_its_users_actions_but_the_one_that_asks(member, enter):
    asking = enter(member)
    other = member.submit("sleep 600")

    stopped = subprocess.check_output([sys.executable, "-m", "rayfleet", "stop", "--all"], text=True)

    assert stopped.split() == [other.id] and asking.wait(until="running").state == "running"


@pytest.mark.slow
def test_a_container_reaches_the_api_too(member):
    ask = (
        'curl -sS --unix-socket $RAYFLEET_PROGRESS_SOCKET -H "Authorization: Bearer $RAYFLEET_PROGRESS_TOKEN"'
    )
    with image(programs=["curl"]) as name:
        action = member.submit(f"{ask} http://localhost/v1/cluster", image=name)
        assert action.wait(120).state == "succeeded", action.why()

    assert json.loads(next(action.logs()))["user"] == action.view["user"]
