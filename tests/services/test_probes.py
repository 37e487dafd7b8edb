"""When the gateway takes a replica for ready."""

import asyncio

import pytest

from rayfleet_actors.gateway import replica
from rigs.gateway import on_a_gateway, response

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def quick_probes(monkeypatch):
    monkeypatch.setattr(replica, "_PROBE_SECONDS", 0.2)
    monkeypatch.setattr(replica, "_PROBE_EVERY", 0.01)


def has_problem(words):
    return lambda traffic: words in (traffic.endpoints["a"].problem or "")


@pytest.mark.parametrize(
    ("answer", "problem"),
    [
        (None, "gives no answer within"),
        (b"", "gives no answer (the connection was closed)"),
        (b"SSH-2.0-OpenSSH\r\n", "not valid HTTP"),
        (response(503), "GET /rayfleet-probe answers 503"),
    ],
)
@on_a_gateway
async def test_without_a_readiness_path_an_open_port_is_not_enough(rig, answer, problem):
    answers = [answer]
    await rig.route(await rig.raw_app(lambda _: answers[-1]), readiness=None, ready=False)
    assert not (await rig.until(has_problem(problem))).endpoints["a"].ready

    answers.append(response(404))
    await rig.until(lambda now: now.endpoints["a"].ready_for > 0)


@on_a_gateway
async def test_a_server_that_fails_on_a_path_that_it_does_not_expect_is_ready_and_then_left_alone(rig):
    app = await rig.raw_app(lambda request: b"" if request.startswith(b"GET") else response(501))
    await rig.route(app, readiness=None)
    asked = len(app.requests)
    await rig.until(lambda now: now.endpoints["a"].ready_for > 0.1)
    assert len(app.requests) == asked


@on_a_gateway
async def test_a_replica_that_freezes_is_found_out_once_a_client_has_given_up_on_it(rig):
    answers = [response(404)]
    app = await rig.raw_app(lambda _: answers[-1])
    await rig.route(app, readiness=None)
    answers.append(None)
    request = rig.ask("/work")
    await rig.until(lambda _: b"/work" in app.requests[-1])
    request.cancel()
    await rig.until(has_problem("gives no answer"))


@on_a_gateway
async def test_a_busy_replica_may_leave_probes_unanswered_but_not_for_ever(rig, monkeypatch):
    answers = [response(200)]
    app = await rig.raw_app(lambda _: answers[-1])
    await rig.route(app)
    answers.append(None)
    request = rig.ask("/work")
    await rig.until(lambda now: now.in_flight == 1)
    asked = len(app.requests)
    assert (await rig.until(lambda _: len(app.requests) > asked + 3)).endpoints["a"].ready

    monkeypatch.setattr(replica, "_BUSY_AND_SILENT_SECONDS", 0)
    await rig.until(has_problem("gives no answer"))
    request.cancel()
    await asyncio.wait([request])


@pytest.mark.parametrize(
    ("readiness", "served"),
    [("/health", b"/model/health"), ("/model/health", b"/model/health"), ("/health", b"/health")],
)
@on_a_gateway
async def test_with_keep_prefix_the_readiness_path_may_be_below_the_prefix_or_outside_it(
    rig, readiness, served
):
    statuses = [503]
    app = await rig.raw_app(lambda request: response(statuses[-1] if request.split()[1] == served else 404))
    await rig.route(app, readiness=readiness, keep_prefix=True, ready=False)
    await rig.until(has_problem(f"GET {served.decode()} answers 503"))

    statuses.append(200)
    await rig.until(lambda now: now.endpoints["a"].ready)
