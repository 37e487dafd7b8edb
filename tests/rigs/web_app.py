"""A real HTTP server to put behind the gateway."""

import asyncio
import hashlib

from aiohttp import web


class WebApp:
    def __init__(self, name):
        self.name = name
        self.healthy = True
        self.gate = asyncio.Event()  # /wait and /events wait for it
        self.held = self.abandoned = self.hung_up = self.streamed = 0

    async def start(self, port=0, host="127.0.0.1"):
        app = web.Application(client_max_size=2**30)
        for path in (
            "health",
            "wait",
            "events",
            "socket",
            "hang-up",
            "redirect",
            "endless",
            "sleep",
            "early",
        ):
            app.router.add_route("*", f"/{path}", getattr(self, path.replace("-", "_")))
        app.router.add_route("*", "/{rest:.*}", self.echo)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1, access_log=None)
        await self._runner.setup()
        await web.TCPSite(self._runner, host, port).start()
        self.port = self._runner.addresses[0][1]
        return self

    async def stop(self):
        await self._runner.cleanup()

    async def echo(self, request):
        body = await request.read()
        return web.json_response(
            {
                "name": self.name,
                "target": request.raw_path,
                "headers": {name.lower(): value for name, value in request.headers.items()},
                "sha256": hashlib.sha256(body).hexdigest(),
            }
        )

    async def health(self, request):
        return web.Response(status=200 if self.healthy else 503)

    async def sleep(self, request):
        await asyncio.sleep(float(request.query["seconds"]))
        return await self.echo(request)

    async def wait(self, request):
        self.held += 1
        try:
            await self.gate.wait()
        except asyncio.CancelledError:
            self.abandoned += 1
            raise
        return await self.echo(request)

    async def events(self, request):
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await response.prepare(request)
        await response.write(b"data: first\n\n")
        await self.gate.wait()
        if "die" in request.query:
            request.transport.close()
        else:
            await response.write(b"data: last\n\n")
        return response

    async def endless(self, request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(bytes(2**16))
            self.streamed += 2**16
            await asyncio.sleep(0)

    async def socket(self, request):
        socket = web.WebSocketResponse(protocols=["chat"], max_msg_size=0)
        await socket.prepare(request)
        await socket.send_str(self.name)
        async for message in socket:
            if message.data == "bye":
                await socket.close(code=4001)
            else:
                await socket.send_bytes(message.data)
        return socket

    async def hang_up(self, request):
        self.hung_up += 1
        request.transport.close()
        return web.Response()

    async def redirect(self, request):
        return web.Response(status=307, headers={"location": request.query["to"]})

    async def early(self, request):
        return web.Response(status=413, text="too large")
