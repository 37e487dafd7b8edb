"""Serves an ASGI application on accepted sockets, on the running event loop, with uvicorn."""

import asyncio
from collections.abc import Hashable

import uvicorn
from starlette.types import ASGIApp, Scope
from uvicorn.server import ServerState

from rayfleet.errors import Unavailable
from rayfleet_actors.admission.door import Door, HandOver
from rayfleet_actors.admission.seats import Visitor
from rayfleet_actors.head.artifacts.serving.protocol import LimitedProtocol
from rayfleet_actors.head.artifacts.serving.tunnels import Tickets
from rayfleet_actors.waiting import cancel_all

LOOPBACK = "127.0.0.1"
MOST_CONNECTIONS = 10_000
_FIRST_REQUEST_WITHIN = 30  # and each later one, until one of them is let in
_IDLE_CONNECTION_KEPT = 120


class Connections:
    """The connections of one application, on one loop.

    It uses uvicorn's protocol without its Server, which takes over signals and polls all the time.
    """

    def __init__(
        self, app: ASGIApp, hand_over: HandOver | None = None, tickets: Tickets | None = None
    ) -> None:
        self._tickets = tickets
        self._config = uvicorn.Config(
            app,
            http="httptools",
            interface="asgi3",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            timeout_keep_alive=_IDLE_CONNECTION_KEPT,
        )
        self._config.load()
        self._state = ServerState()
        self.door = Door(self._protocol, MOST_CONNECTIONS, hand_over)

    async def close(self) -> None:
        """Stop accepting, and drop long polls as a crash would: clients take up again where they were."""
        await self.door.close()
        for connection in list(self._state.connections):
            connection.transport.abort()
        await asyncio.sleep(0)
        await cancel_all(self._state.tasks)

    def _protocol(self, visitor: Visitor) -> asyncio.Protocol:
        return LimitedProtocol(
            visitor,
            _FIRST_REQUEST_WITHIN,
            _IDLE_CONNECTION_KEPT,
            self._tickets,
            config=self._config,
            server_state=self._state,
            app_state={"visitor": visitor},
        )


def visitor_of(scope: Scope) -> Visitor | None:
    """Give the connection that a request came by. One that came through Ray has none."""
    visitor: Visitor | None = scope.get("state", {}).get("visitor")
    return visitor


def let_in(scope: Scope, party: Hashable) -> None:
    """Note that a request has shown its right to be here, or raise Unavailable if there is no room."""
    visitor = visitor_of(scope)
    if visitor and not visitor.take_seat(party):
        raise Unavailable("The head has all the connections that it takes, and you have your share of them.")
