"""A browser's CORS preflight to a guarded service. test_services.py has a real browser send one."""

import pytest

from rayfleet_actors.protocol.gateway import token_digest
from rigs.gateway import on_a_gateway, response

GUARDED = {"guarded": True, "token": token_digest(b"own")}
ASKS = {
    "origin": "https://app.example",
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization",
}


async def preflight(rig, path="/", **headers):
    async with rig.http.options(rig.url + path, headers=ASKS | headers) as answer:
        return answer.status, answer.headers, await answer.read()


@on_a_gateway
async def test_it_reaches_the_replica_and_nothing_but_cors_passes_either_way(rig):
    answer = response(200, b"a result", access_control_allow_origin="https://app.example", set_cookie="a=b")
    app = await rig.raw_app(lambda _: answer)
    await rig.route(app, **GUARDED)

    status, headers, body = await preflight(rig, "/run?prompt=hi", **{"x-http-method-override": "DELETE"})

    assert (status, headers["access-control-allow-origin"], body) == (200, "https://app.example", b"")
    assert "set-cookie" not in headers
    [seen] = [request for request in app.requests if request.startswith(b"OPTIONS /run ")]
    assert b"origin: https://app.example" in seen and b"DELETE" not in seen


@on_a_gateway
async def test_a_replicas_refusal_stands(rig):
    app = await rig.raw_app(lambda request: response(400 if request.startswith(b"OPTIONS") else 200))
    await rig.route(app, **GUARDED)
    status, headers, _ = await preflight(rig)
    assert (status, headers.get("access-control-allow-origin")) == (400, None)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("OPTIONS", {}),
        ("OPTIONS", {"headers": {"origin": "https://app.example"}}),
        ("OPTIONS", {"headers": ASKS, "data": b"a body"}),
        ("OPTIONS", {"headers": ASKS | {"connection": "upgrade", "upgrade": "websocket"}}),
        ("GET", {"headers": ASKS}),
    ],
)
@on_a_gateway
async def test_whatever_only_resembles_one_needs_the_token(rig, method, options):
    await rig.serve(**GUARDED)
    assert (await rig.ask("/", method, **options))[0] == 401


@on_a_gateway
async def test_the_gateway_answers_for_a_sleeping_service_and_lets_it_sleep(rig):
    await rig.route(**GUARDED)
    before = await rig.traffic()

    status, headers, _ = await preflight(rig)

    assert (status, headers["access-control-max-age"]) == (204, "0")
    assert [headers[f"access-control-allow-{what}"] for what in ("origin", "methods", "headers")] == [
        *ASKS.values()
    ]
    assert not await rig.gateway.news(0)
    assert (await rig.traffic()).idle_since == before.idle_since


@on_a_gateway
async def test_one_that_a_replica_is_slow_with_is_no_load_and_keeps_to_its_concurrency(rig):
    app = await rig.serve(concurrency=1, **GUARDED)
    slow = rig.ask("/wait", "OPTIONS", headers=ASKS)
    await rig.until(lambda _: app.held)

    assert (await preflight(rig, "/wait"))[0] == 204
    traffic = await rig.until(lambda now: len(now.load) > 1)
    assert (app.held, traffic.in_flight, sum(load.concurrency + load.rps for load in traffic.load)) == (
        1,
        0,
        0,
    )
    slow.cancel()
    await rig.until(lambda now: now.endpoints["a"].in_flight == 0)
