"""What the gateway does with clients that are slow, many or without a token."""

import asyncio
import contextlib

import pytest

from rayfleet_actors.admission import failed_logins, seats, sockets
from rayfleet_actors.gateway import proxy, server
from rayfleet_actors.protocol.gateway import Route, Routes, token_digest
from rigs.gateway import on_a_gateway

pytestmark = pytest.mark.slow
UPGRADE = b"Connection: upgrade\r\nUpgrade: websocket\r\n"


async def trickle_until_dropped(reader, writer):
    dropped = asyncio.create_task(reader.read())
    with contextlib.suppress(ConnectionError):
        while not dropped.done():
            writer.write(b"x")
            await asyncio.sleep(0.02)
        await dropped


@pytest.mark.parametrize("is_websocket", [False, True])
@on_a_gateway
async def test_a_client_that_stops_reading_loses_its_place_at_the_replica(rig, monkeypatch, is_websocket):
    monkeypatch.setattr(sockets, "STALL_SECONDS", 0.3)
    await rig.start_gateway(0)
    head = b"HTTP/1.1 101 X\r\n" + UPGRADE if is_websocket else b"HTTP/1.1 200 OK\r\n"
    app = await rig.raw_app(lambda request: head + b"\r\n" + bytes(2**25 if b"/much" in request else 0))
    await rig.route(app, readiness=None if is_websocket else "/")
    _, writer = await rig.connect()
    writer.write(b"GET /model/much HTTP/1.1\r\nHost: h\r\n%s\r\n" % (UPGRADE if is_websocket else b""))
    await rig.until(lambda now: now.in_flight == 1)
    await rig.until(lambda now: now.in_flight == 0)


@on_a_gateway
async def test_a_client_that_reads_slowly_or_waits_for_its_answer_keeps_it(rig, monkeypatch):
    monkeypatch.setattr(sockets, "STALL_SECONDS", 1)
    await rig.start_gateway(0)
    app = await rig.serve()
    waiting = rig.ask("/wait")
    reader, writer = await rig.connect()
    writer.write(b"GET /model/endless HTTP/1.1\r\nHost: h\r\n\r\n")
    for _ in range(30):
        await reader.readexactly(2**18)
        await asyncio.sleep(0.05)
    assert (await rig.traffic()).in_flight == 2
    app.gate.set()
    assert (await waiting)[0] == 200


@pytest.mark.parametrize(
    "start",
    [b"GET /model HTTP/1.1\r\nX: ", b"POST /model HTTP/1.1\r\nHost: h\r\nContent-Length: 9999999\r\n\r\n"],
)
@on_a_gateway
async def test_a_request_that_only_trickles_is_dropped(rig, monkeypatch, start):
    monkeypatch.setattr(server, "IDLE_SECONDS", 0.3 if start.startswith(b"GET") else 75)
    monkeypatch.setattr(proxy, "_LEAST_BYTES_WITHIN", 0.3)
    await rig.serve()
    reader, writer = await rig.connect()
    writer.write(start)
    await trickle_until_dropped(reader, writer)
    await rig.until(lambda now: now.in_flight == 0)


@on_a_gateway
async def test_strangers_push_out_only_each_other(rig, monkeypatch):
    monkeypatch.setattr(seats, "MOST_STRANGERS", 3)
    await rig.start_gateway(0)
    await rig.serve()
    slow_reader, slow_writer = await rig.connect("127.0.0.2")
    crowd = [await rig.connect() for _ in range(10)]

    assert [await reader.read() for reader, _ in crowd[:8]] == [b""] * 8
    slow_writer.write(b"GET /model HTTP/1.0\r\n\r\n")
    assert (await slow_reader.read()).startswith(b"HTTP/1.1 200")


@on_a_gateway
async def test_a_service_that_has_every_connection_leaves_another_its_share(rig, monkeypatch):
    monkeypatch.setattr(server, "MOST_CONNECTIONS", 4)
    await rig.start_gateway(0)
    app = await rig.serve()
    rig.routes = Routes(rig.routes.services | {"other": Route(rig.routes.services["model"].endpoints)})
    for _ in range(4):
        (await rig.connect())[1].write(b"GET /model/wait HTTP/1.1\r\nHost: h\r\n\r\n")
    await rig.until(lambda _: app.held == 4)

    assert (await rig.raw(b"GET /model HTTP/1.0\r\n\r\n")).startswith(b"HTTP/1.1 503")
    assert (await rig.raw(b"GET /other HTTP/1.0\r\n\r\n")).startswith(b"HTTP/1.1 200")
    await rig.until(lambda now: now.in_flight == 3)


@on_a_gateway
async def test_guessing_is_capped_and_the_right_token_still_works(rig, monkeypatch):
    monkeypatch.setattr(failed_logins, "PAUSE_SECONDS", 0)
    await rig.serve(guarded=True, token=token_digest(b"own"))

    async def status(token):
        return (await rig.ask(headers={"authorization": f"Bearer {token}"}))[0]

    assert [await status(f"guess-{number}") for number in range(22)] == [401] * 20 + [429] * 2
    assert await status("own") == 200
