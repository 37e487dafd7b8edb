"""The gateway in front of real HTTP servers, on the event loop that it uses in production."""

import asyncio
import hashlib
import socket
from dataclasses import replace

import aiohttp
import pytest

from rayfleet.errors import Unavailable
from rayfleet_actors.gateway import replica, server
from rayfleet_actors.protocol.gateway import Route, Routes, token_digest
from rigs.gateway import on_a_gateway

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("path", "seen"), [("", "/"), ("/", "/"), ("?q=1", "/?q=1"), ("/v1/a%2Fb/?q=%26&r", "/v1/a%2Fb/?q=%26&r")]
)
@on_a_gateway
async def test_a_replica_sees_the_path_below_the_service(rig, path, seen):
    await rig.serve()
    answer = await rig.raw(
        b"GET /model%s HTTP/1.1\r\nHost: h\r\nX-Forwarded-For: 1.2.3.4\r\nConnection: close\r\n\r\n"
        % path.encode()
    )
    assert f'"target": "{seen}"'.encode() in answer
    assert b'"x-forwarded-for": "127.0.0.1"' in answer
    assert b'"x-forwarded-prefix": "/model"' in answer


@pytest.mark.parametrize("options", [{}, {"chunked": True}, {"expect100": True}])
@on_a_gateway
async def test_a_large_body_arrives_whole(rig, options):
    await rig.serve()
    body = bytes(range(256)) * 4000
    for _ in range(2):
        _, echo = await rig.ask("/", "POST", data=body, **options)
        assert echo["sha256"] == hashlib.sha256(body).hexdigest()


@on_a_gateway
async def test_an_offer_of_http2_is_declined_and_its_body_kept(rig):
    await rig.serve()
    answer = await rig.raw(
        b"POST /model HTTP/1.1\r\nHost: h\r\nConnection: Upgrade, close\r\nUpgrade: h2c\r\n"
        b"Content-Length: 5\r\n\r\nhello"
    )
    assert hashlib.sha256(b"hello").hexdigest().encode() in answer


@on_a_gateway
async def test_pipelined_requests_are_answered_in_order_and_head_has_no_body(rig):
    await rig.serve()
    answer = await rig.raw(
        b"GET /model/sleep?seconds=0.02 HTTP/1.1\r\nHost: h\r\n\r\n"
        b"HEAD /model/second HTTP/1.1\r\nHost: h\r\n\r\n"
        b"GET /model/third HTTP/1.0\r\n\r\n"
    )
    first, second, third = answer.split(b"HTTP/1.1 200 OK")[1:]
    assert b"/sleep" in first and second.endswith(b"\r\n\r\n") and b"/third" in third


@on_a_gateway
async def test_a_body_that_ends_with_its_connection_is_passed_on(rig):
    old = await rig.raw_app(
        lambda request: b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n[1, 2]"
    )
    await rig.route(old, readiness=None)
    assert [await rig.ask(), await rig.ask()] == [(200, [1, 2])] * 2


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"hello there\r\n\r\n", 400),
        (b"POST /model HTTP/1.1\r\nContent-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n", 400),
        (b"POST /model HTTP/1.1\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", 501),
        (b"GET /model HTTP/1.1\r\nX: " + b"x" * 70_000 + b"\r\n\r\n", 431),
        (b"GET /model HTTP/1.1\r\nX: " + b"x" * 700_000, 431),
        (b"GET /other HTTP/1.1\r\n\r\n", 404),
        (b"OPTIONS * HTTP/1.1\r\n\r\n", 404),
    ],
    ids=lambda value: str(value)[:30],
)
@on_a_gateway
async def test_a_bad_request_is_refused_and_the_gateway_goes_on(rig, data, status):
    await rig.serve()
    assert (await rig.raw(data)).startswith(b"HTTP/1.1 %d" % status)
    assert (await rig.ask())[0] == 200


@on_a_gateway
async def test_an_early_answer_to_a_large_upload_reaches_the_client(rig):
    await rig.serve()
    for path, status in ((b"/model/early", 413), (b"/other", 404)):
        answer = await rig.raw(
            b"POST %s HTTP/1.1\r\nHost: h\r\nContent-Length: 9000000\r\n\r\n" % path + bytes(10**6)
        )
        assert answer.startswith(b"HTTP/1.1 %d" % status)


@on_a_gateway
async def test_only_the_right_tokens_open_a_service_and_no_replica_sees_one(rig):
    await rig.serve(token=token_digest(b"own"), guarded=True)
    for token, status in (("own", 200), ("cluster", 200), ("reader", 403), ("wrong", 401), ("", 401)):
        for options in (
            {"headers": {"Authorization": f"Bearer {token}"}},
            {"headers": {"X-Rayfleet-Token": token}},
            {"params": {"rayfleet_token": token}},
        ):
            answer = await rig.ask(**options)
            assert answer[0] == status
            assert status != 200 or token not in str(answer[1])
    _, echo = await rig.ask(headers={"X-Rayfleet-Token": "own", "Authorization": "Bearer of-the-app"})
    assert echo["headers"]["authorization"] == "Bearer of-the-app"


@on_a_gateway
async def test_an_open_service_does_not_see_the_clusters_token_either(rig):
    await rig.serve()
    cookies = "ray-authentication-token=cluster; theme=dark; rayfleet=cluster"
    headers = {"Authorization": "Bearer cluster", "X-Ray-Authorization": "Bearer cluster", "Cookie": cookies}
    _, echo = await rig.ask(headers=headers)
    assert "cluster" not in str(echo)
    assert echo["headers"]["cookie"] == "theme=dark"


@on_a_gateway
async def test_a_redirect_stays_within_the_service(rig):
    await rig.serve()
    origin = rig.url.removesuffix("/model")
    for given, passed_on in {
        "/login": "/model/login",
        f"{origin}/docs/": f"{origin}/model/docs/",
        "/model/aware": "/model/aware",
        "//example.com/a": "//example.com/a",
        "https://example.com/a": "https://example.com/a",
    }.items():
        async with rig.http.get(rig.url + "/redirect", params={"to": given}, allow_redirects=False) as answer:
            assert answer.headers["location"] == passed_on


@on_a_gateway
async def test_an_event_arrives_before_its_stream_ends(rig):
    app = await rig.serve()
    async with rig.http.get(rig.url + "/events") as answer:
        assert await answer.content.readuntil(b"\n\n") == b"data: first\n\n"
        app.gate.set()
        assert await answer.content.read() == b"data: last\n\n"


@on_a_gateway
async def test_a_stream_that_breaks_off_does_not_look_complete(rig):
    app = await rig.serve()
    async with rig.http.get(rig.url + "/events?die") as answer:
        app.gate.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await answer.read()


@on_a_gateway
async def test_a_client_that_does_not_read_holds_the_replica_back(rig):
    app = await rig.serve()
    _, writer = await rig.connect()
    writer.write(b"GET /model/endless HTTP/1.1\r\nHost: h\r\n\r\n")
    sent = 0
    while not sent or sent != app.streamed:
        sent = app.streamed
        assert sent < 200 * 2**20
        await asyncio.sleep(0.1)


@on_a_gateway
async def test_a_websocket_carries_messages_and_its_closing_code(rig, monkeypatch):
    await rig.serve()
    async with rig.http.ws_connect(rig.url + "/socket", protocols=["chat"]) as chat:
        assert (chat.protocol, await chat.receive_str()) == ("chat", "a")
        await chat.send_bytes(bytes(10**6))
        assert await chat.receive_bytes() == bytes(10**6)

        idle, _ = await rig.connect()
        monkeypatch.setattr(server, "IDLE_SECONDS", 0)
        assert await idle.read() == b""

        assert (await rig.traffic()).in_flight == 1
        await chat.send_str("bye")
        assert (await chat.receive()).data == 4001
    await rig.until(lambda now: now.in_flight == 0)


@on_a_gateway
async def test_requests_go_to_the_least_busy_replica(rig):
    apps = [await rig.app("a"), await rig.app("b")]
    await rig.route(*apps)
    slow = rig.ask("/wait")
    await rig.until(lambda _: any(app.held for app in apps))
    busy, free = sorted(apps, key=lambda app: -app.held)
    assert {(await rig.ask())[1]["name"] for _ in range(6)} == {free.name}
    busy.gate.set()
    await slow
    assert {(await rig.ask())[1]["name"] for _ in range(6)} == {"a", "b"}


@on_a_gateway
async def test_no_replica_gets_more_than_its_concurrency(rig):
    app = await rig.serve(concurrency=2)
    requests = [rig.ask("/wait") for _ in range(5)]
    traffic = await rig.until(lambda now: now.queued == 3 and app.held == 2)
    assert traffic.in_flight == 2
    await rig.until(lambda now: now.load and now.load[-1].concurrency == pytest.approx(5))
    app.gate.set()
    assert [status for status, _ in await asyncio.gather(*requests)] == [200] * 5
    await rig.until(lambda now: sum(load.rps * load.seconds for load in now.load) == pytest.approx(5))


@on_a_gateway
async def test_requests_wait_in_a_bounded_queue_until_a_replica_is_ready(rig):
    await rig.route(queue_size=2)
    waiting = [rig.ask("/", "POST", data=b"kept") for _ in range(2)]
    assert await rig.gateway.news(60)
    await rig.until(lambda now: now.queued == 2)
    status, refusal = await rig.ask()
    assert status == 503 and "queue_size" in refusal["error"]

    app = await rig.app()
    app.healthy = False
    await rig.route(app, ready=False)
    traffic = await rig.until(lambda now: now.endpoints["a"].problem == "GET /health answers 503")
    assert traffic.queued == 2
    app.healthy = True
    assert {echo["sha256"] for _, echo in await asyncio.gather(*waiting)} == {
        hashlib.sha256(b"kept").hexdigest()
    }


@on_a_gateway
async def test_a_wait_ends_at_its_timeout_or_when_no_replica_will_come(rig):
    await rig.route(queue_timeout=0.01)
    assert (await rig.ask())[0] == 504
    for services, status in (({"model": Route(refusal="failed")}, 503), ({}, 404)):
        await rig.route()
        waiting = rig.ask()
        await rig.until(lambda now: now.queued == 1)
        await rig.gateway.sync(Routes(services), 0)
        assert (await waiting)[0] == status


@on_a_gateway
async def test_a_client_that_gives_up_frees_its_place_and_its_replica(rig):
    app = await rig.serve(concurrency=1)
    requests = [rig.ask("/wait"), rig.ask("/wait")]
    await rig.until(lambda now: now.queued == 1 and app.held == 1)
    for request in requests:
        request.cancel()
    await rig.until(lambda now: now.queued == now.in_flight == 0 and app.abandoned)
    assert (await rig.ask())[0] == 200


@on_a_gateway
async def test_a_replica_that_left_the_route_finishes_its_request_and_takes_no_other(rig):
    old = await rig.serve()
    slow = rig.ask("/wait")
    await rig.until(lambda _: old.held)
    await rig.route(await rig.app("b"))
    assert (await rig.ask())[1]["name"] == "b"
    assert (await rig.traffic()).endpoints["a"].in_flight == 1
    old.gate.set()
    assert (await slow)[1]["name"] == "a"
    await rig.until(lambda now: "a" not in now.endpoints)


@on_a_gateway
async def test_a_replica_on_trial_takes_no_request(rig):
    await rig.route(await rig.app("a"), await rig.app("b"))
    a, b = rig.routes.services["model"].endpoints
    await rig.gateway.sync(Routes({"model": Route([a, replace(b, serving=False)])}), 0)
    assert {(await rig.ask())[1]["name"] for _ in range(4)} == {"a"}


@on_a_gateway
async def test_a_dead_replica_fails_no_request_that_it_never_got(rig):
    dead = await rig.app("a")
    await rig.route(dead, await rig.app("b"))
    await dead.stop()
    assert {(await rig.ask("/", "POST", data=b"x"))[1]["name"] for _ in range(4)} == {"b"}
    assert "nothing answers" in (await rig.traffic()).endpoints["a"].problem


@on_a_gateway
async def test_a_replica_that_stops_being_ready_is_left_out_until_it_recovers(rig, monkeypatch):
    monkeypatch.setattr(replica, "_PROBE_EVERY", 0.01)
    app = await rig.serve()
    app.healthy = False
    await rig.until(lambda now: not now.endpoints["a"].ready)
    waiting = rig.ask()
    await rig.until(lambda now: now.queued == 1)
    app.healthy = True
    assert (await waiting)[0] == 200


@pytest.mark.parametrize(("method", "sent"), [("GET", 2), ("POST", 1)])
@on_a_gateway
async def test_only_a_request_that_is_safe_to_repeat_is_sent_again(rig, method, sent):
    app = await rig.serve()
    assert (await rig.ask("/hang-up", method))[0] == 502
    assert app.hung_up == sent


@on_a_gateway
async def test_a_restarted_gateway_serves_its_last_routes_unprompted(rig):
    await rig.serve(token=token_digest(b"own"), guarded=True)
    await rig.gateway.close()
    await rig.start_gateway(rig.gateway.port)
    assert (await rig.ask())[0] == 401
    assert (await rig.ask(headers={"Authorization": "Bearer own"}))[0] == 200


@on_a_gateway
async def test_a_port_that_is_taken_is_reported_and_tried_again(rig):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        await rig.start_gateway(taken.getsockname()[1])
        with pytest.raises(Unavailable, match=r"cannot listen on .* in use"):
            await rig.gateway.sync(Routes(), 0)
    assert await rig.gateway.sync(Routes(), 0) == {}
