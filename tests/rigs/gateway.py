"""The gateway in front of real HTTP servers, on the event loop that it uses in production."""

import asyncio
import contextlib
import functools
import inspect
import time
from types import SimpleNamespace

import aiohttp
import uvloop

from rayfleet_actors.gateway.server import Gateway
from rayfleet_actors.protocol.gateway import Endpoint, Route, Routes, token_digest
from rigs.web_app import WebApp

FLEET_TOKENS = {token_digest(b"cluster"): True, token_digest(b"reader"): False}


class Rig:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack

    async def open(self):
        await self.start_gateway(0)
        self.http = await self.stack.enter_async_context(aiohttp.ClientSession())
        return self

    @property
    def url(self):
        return f"http://127.0.0.1:{self.gateway.port}/model"

    async def start_gateway(self, port):
        self.gateway = Gateway(port, self.folder, sample_seconds=0.05)
        await self.gateway.start()
        self.stack.push_async_callback(self.gateway.close)

    async def app(self, name="a"):
        app = await WebApp(name).start()
        self.stack.push_async_callback(app.stop)
        return app

    async def raw_app(self, respond):
        """Start a server that sends what `respond` makes of a request, and hangs up. None keeps it silent."""
        app = SimpleNamespace(name="a", requests=[])

        async def converse(reader, writer):
            with contextlib.closing(writer):
                if request := await reader.read(2**16):
                    app.requests.append(request)
                    if (response := respond(request)) is None:
                        await reader.read()
                    else:
                        writer.write(response)

        server = await self.stack.enter_async_context(await asyncio.start_server(converse, "127.0.0.1", 0))
        app.port = server.sockets[0].getsockname()[1]
        return app

    async def route(self, *apps, ready=True, readiness="/health", keep_prefix=False, **settings):
        endpoints = [
            Endpoint(app.name, f"127.0.0.1:{app.port}", readiness, keep_prefix=keep_prefix) for app in apps
        ]
        self.routes = Routes({"model": Route(endpoints, **settings)}, FLEET_TOKENS)
        await self.traffic()
        if ready:
            await self.until(lambda now: all(now.endpoints[app.name].ready for app in apps))

    async def serve(self, **settings):
        app = await self.app()
        await self.route(app, **settings)
        return app

    async def traffic(self):
        return (await self.gateway.sync(self.routes, 0))["model"]

    async def until(self, condition):
        deadline = time.monotonic() + 60
        while not condition(traffic := await self.traffic()):
            assert time.monotonic() < deadline, traffic
            await asyncio.sleep(0.005)
        return traffic

    def ask(self, path="/", method="GET", **options):
        async def request():
            async with self.http.request(method, self.url + path, **options) as response:
                return response.status, await response.json()

        return asyncio.create_task(request())

    async def connect(self, source="127.0.0.1"):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.gateway.port, local_addr=(source, 0))
        self.stack.callback(writer.close)
        return reader, writer

    async def raw(self, data):
        reader, writer = await self.connect()
        writer.write(data)
        return await reader.read()


def response(status, body=b"", **headers):
    """Make the bytes of a response, for `raw_app`."""
    lines = "".join(f"{name.replace('_', '-')}: {value}\r\n" for name, value in headers.items())
    return (
        f"HTTP/1.1 {status} X\r\n{lines}content-length: {len(body)}\r\nconnection: close\r\n\r\n".encode()
        + body
    )


def on_a_gateway(test):
    @functools.wraps(test)
    def run(tmp_path, **arguments):
        async def main():
            async with contextlib.AsyncExitStack() as stack, asyncio.timeout(120):
                await test(await Rig(tmp_path, stack).open(), **arguments)

        uvloop.run(main())

    rig, *others = inspect.signature(test).parameters.values()
    run.__signature__ = inspect.Signature([rig.replace(name="tmp_path"), *others])
    return run
