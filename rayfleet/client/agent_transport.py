"""The way to the API from inside an action."""

import os
from collections.abc import Callable
from contextlib import closing, suppress
from http import HTTPStatus
from http.client import HTTPException

from rayfleet.client.progress import AgentConnection
from rayfleet.client.session import POLL, Reply, Unreachable
from rayfleet.errors import Unavailable
from rayfleet.protocol.relay import OWN_TOKEN_HEADER, TOKEN_MARK


def is_inside_action() -> bool:
    """Say whether this process belongs to an action whose node's agent passes requests on."""
    token = os.environ.get("RAYFLEET_PROGRESS_TOKEN", "")
    return token.startswith(TOKEN_MARK) and "RAYFLEET_PROGRESS_SOCKET" in os.environ


class AgentTransport:
    """Sends requests through the socket of the node's agent: as the action's user, or with a token.

    It keeps nothing of the attempt, so a pickled one speaks for whichever action loads it.
    """

    def __init__(self, token: str | None) -> None:
        self._credentials = {OWN_TOKEN_HEADER: token} if token else {}

    def send(self, method: str, target: str, headers: dict[str, str], body: bytes, timeout: float) -> Reply:
        if not is_inside_action():
            raise Unavailable("This connection was made inside an action. Call rayfleet.connect() again.")
        attempt = {"authorization": f"Bearer {os.environ['RAYFLEET_PROGRESS_TOKEN']}"}
        is_sent = False
        try:
            with closing(AgentConnection(os.environ["RAYFLEET_PROGRESS_SOCKET"], timeout)) as connection:
                connection.connect()
                is_sent = True
                # An agent that refuses a body does not read it, and its answer says why.
                with suppress(BrokenPipeError, ConnectionResetError):
                    connection.request(method, target, body or None, headers | self._credentials | attempt)
                with connection.getresponse() as response:
                    answer = {name.lower(): value for name, value in response.getheaders()}
                    return Reply(response.status, answer, response.read())
        except (OSError, HTTPException) as error:
            cause = getattr(error, "strerror", None) or type(error).__name__
            raise Unreachable(f"No answer from this node's agent ({cause}).", sent=is_sent) from None

    def keep_lease(self, lease_path: str) -> Callable[[], bool]:
        """Hold the lease for a few seconds, after which the head has its owner ask again."""

        def until_broken() -> bool:
            reply = self.send("POST", f"{lease_path}/hold", {}, b"", POLL)
            return reply.status < HTTPStatus.INTERNAL_SERVER_ERROR

        return until_broken

    def close(self) -> None:
        """Do nothing, as each request has a connection of its own."""
