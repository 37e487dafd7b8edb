"""Asks a replica whether it can serve. Each probe returns if it can, and otherwise raises Broken."""

import asyncio
import os

import httptools

from rayfleet.specs.service import below
from rayfleet_actors.admission.sockets import keep_alive
from rayfleet_actors.gateway.wire import Broken, Wire
from rayfleet_actors.protocol.gateway import Endpoint

_CONNECT_SECONDS = 5
_UNUSED_PATH = "/rayfleet-probe"  # so that none of the program's own work is done
_UNAVAILABLE = (502, 503, 504)  # as from a server that is loading, or a proxy in front of one


async def connect(endpoint: Endpoint) -> Wire:
    """Raises Broken or TimeoutError."""
    host, _, port = endpoint.address.rpartition(":")
    try:
        async with asyncio.timeout(_CONNECT_SECONDS):
            transport, wire = await asyncio.get_running_loop().create_connection(
                lambda: Wire(httptools.HttpResponseParser), host.strip("[]"), int(port)
            )
        keep_alive(transport.get_extra_info("socket"))  # or a lost node would keep its requests for ever
    except TimeoutError:
        raise
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else error
        raise Broken(f"nothing answers on $PORT, at {endpoint.address} ({cause})") from None
    return wire


async def probe_port(endpoint: Endpoint) -> None:
    (await connect(endpoint)).close()


async def probe_for_any_answer(endpoint: Endpoint, prefix: str) -> None:
    """An open port proves nothing: gunicorn and Docker's proxy open it before the program has loaded."""
    path = prefix + _UNUSED_PATH
    try:
        status = await _status(endpoint, "GET", path)
    except Broken:  # a plain server hangs up when its handler fails on a path that it did not expect
        status = await _status(endpoint, "OPTIONS", path)
    if status in _UNAVAILABLE:
        raise Broken(f"GET {path} answers {status}")


async def probe_readiness(endpoint: Endpoint, readiness: str, prefix: str) -> None:
    """Ask below the prefix first. Many a server that has one keeps its health check outside it."""
    refusals = []
    for path in dict.fromkeys([below(prefix, readiness), readiness]):
        status = await _status(endpoint, "GET", path, to_the_end=True)
        if 200 <= status < 400:
            return
        refusals.append(f"GET {path} answers {status}")
        if status != 404:
            break
    raise Broken(", and ".join(refusals))


async def _status(endpoint: Endpoint, method: str, path: str, *, to_the_end: bool = False) -> int:
    wire = await connect(endpoint)
    try:
        await wire.send(
            f"{method} {path} HTTP/1.1\r\nhost: {endpoint.address}\r\n"
            "user-agent: rayfleet-probe\r\nconnection: close\r\n\r\n".encode()
        )
        status = (await wire.head()).status
        while to_the_end and await wire.body():
            pass
    except Broken as error:
        raise Broken(f"$PORT is open, at {endpoint.address}, but gives no answer ({error})") from None
    finally:
        wire.close()
    return status
