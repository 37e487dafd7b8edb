"""What the services' controller and the gateway say to each other.

Each message states the whole present situation, so either side may restart at any time. Both run on
the head, and a time is that machine's `time.monotonic()`.
"""

import hashlib
import logging
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple, Protocol

from pydantic import TypeAdapter

from rayfleet.errors import NewerFormat
from rayfleet.storage.versions import Format

_FORMAT = Format("gateway's routes")

logger = logging.getLogger(__name__)


def token_digest(token: bytes) -> str:
    return hashlib.sha256(token).hexdigest()


@dataclass(frozen=True)
class Endpoint:
    id: str  # of one attempt of a replica
    address: str  # host:port
    readiness: str | None = None
    serving: bool = True  # otherwise it is only watched until it is ready
    keep_prefix: bool = False


@dataclass(frozen=True)
class Route:
    """A replica that is left out takes no new request, and finishes those that it has."""

    endpoints: list[Endpoint] = field(default_factory=list)
    token: str | None = None  # the digest of the service's own
    guarded: bool = False
    concurrency: int = 0
    queue_size: int = 1000
    queue_timeout: float = 600
    refusal: str | None = None  # why no replica will come


@dataclass(frozen=True)
class PublicListener:
    host: str
    port: int
    certificate: str  # paths
    key: str


@dataclass(frozen=True)
class Routes:
    services: dict[str, Route] = field(default_factory=dict)
    # The digests of all the fleet's tokens, which no replica may see, and whether each opens every service.
    tokens: dict[str, bool] = field(default_factory=dict)
    public: PublicListener | None = None

    def write(self, path: Path) -> None:
        _FORMAT.write(path, asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Routes":
        """Read the saved routes. If they cannot be read there are none, until the controller sends them."""
        try:
            return TypeAdapter(cls).validate_python(_FORMAT.read(path))
        except FileNotFoundError:
            return cls()
        except (ValueError, NewerFormat) as error:  # the former after a power cut
            logger.warning("Waiting for the scheduler's routes, as the saved ones cannot be read: %s", error)
            return cls()


class Load(NamedTuple):
    """Means over the `seconds` before `at`. Queued requests count."""

    at: float
    seconds: float
    concurrency: float
    rps: float


@dataclass(frozen=True)
class EndpointStatus:
    ready: bool
    in_flight: int
    problem: str | None = None  # why it is not ready
    ready_for: float = 0  # seconds, without a break


@dataclass(frozen=True)
class Traffic:
    """An endpoint that has left the route is listed until its last request ends."""

    endpoints: dict[str, EndpointStatus]
    in_flight: int
    queued: int
    idle_since: float  # the end of the last request, or when the gateway learnt of the service
    load: list[Load]


class GatewayLink(Protocol):
    """The gateway as the controller sees it. While it restarts, calls raise Unavailable."""

    port: int  # on the head's loopback

    async def sync(self, routes: Routes, load_after: float) -> dict[str, Traffic]:
        """Route as told from now on, and report on each service."""

    async def news(self, wait: float) -> bool:
        """Whether, since the last sync or within `wait` seconds, something happened that needs another."""
