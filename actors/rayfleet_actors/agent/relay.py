"""Passes an attempt's requests to the API on to the head, which no action could reach by itself."""

import json
import logging
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from rayfleet.errors import FleetError, Unauthorized, Unavailable
from rayfleet.protocol.wire import describe_error
from rayfleet_actors.protocol.messages import Head, Launch

_log = logging.getLogger(__name__)
MOST_RELAYED_BYTES = 128 * 2**20  # a request passes whole through the memory of the agent and the head
NOT_LIVE = "RAYFLEET_PROGRESS_TOKEN is not a live attempt's. Connect while the action runs, or give a token."

Answer = tuple[int, dict[str, str], bytes]  # the status, headers and body


class ApiRequest(NamedTuple):
    method: str
    target: str
    headers: dict[str, str]
    body: bytes


class _Job(Protocol):
    name: str
    launch: Launch

    @property
    def known_as(self) -> str: ...


class Relay:
    def __init__(self, head: Head, live_jobs: Callable[[], Sequence[_Job]]) -> None:
        self._head = head
        self._live_jobs = live_jobs

    async def ask(self, name: str, request: ApiRequest) -> Answer:
        """Ask on behalf of the attempt that has this name in its token."""
        job = next((job for job in self._live_jobs() if job.known_as == name), None)
        if job is None:
            return refusal(Unauthorized(NOT_LIVE))
        try:
            return await self._head.relay(job.launch.key, *request)
        except FleetError as error:
            return refusal(error)
        except Exception as error:
            _log.exception("The head failed on a request of %s", job.name)
            return refusal(Unavailable(f"The scheduler did not answer ({type(error).__name__})."))


def refusal(error: FleetError) -> Answer:
    """Word an error as the API does."""
    status, view = describe_error(error)
    return status, {"content-type": "application/json"}, json.dumps(view).encode()
