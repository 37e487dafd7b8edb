"""Requests to one cluster: JSON in and out, its errors raised here, and outages ridden out."""

import json
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote, urlencode

from rayfleet.client.values import to_json
from rayfleet.errors import FleetError, InvalidInput, LimitExceeded, Unavailable, WaitTimeout
from rayfleet.protocol.wire import MOST_BODY_BYTES, rebuild_error
from rayfleet.specs.units import MIB, parse_seconds

PATIENCE = 60.0  # outlasts a restart of the scheduler
LONG_PATIENCE = 30 * 60.0  # outlasts the replacement of a head
POLL = 25.0  # under the idle limit of common proxies
_ANSWER_TIME = 120.0  # beyond a poll's own wait
_LEAST_ANSWER_TIME = 20.0  # even past the caller's deadline: the scheduler may be busy
_SLOWEST_BYTES_A_SECOND = 50_000


class Reply(NamedTuple):
    status: int
    headers: Mapping[str, str]  # names in lower case
    body: bytes


class Unreachable(Exception):
    """No answer came. Unless `sent` is false, the request may have taken effect."""

    def __init__(self, cause: str, *, sent: bool) -> None:
        super().__init__(cause)
        self.sent = sent


class Transport(Protocol):
    def send(self, method: str, target: str, headers: dict[str, str], body: bytes, timeout: float) -> Reply:
        """One try. Raises Unreachable if another could help, and a FleetError if none could."""

    def hold(self, lease_path: str) -> Callable[[], bool]:
        """Keep a lease for as long as this process lives, with no help from its interpreter.

        The result blocks until that link breaks, and says whether the lease has ended.
        """

    def close(self) -> None: ...


class Deadline:
    """A caller's `timeout`, which is seconds, a timedelta or text such as `10m`."""

    def __init__(self, timeout: object) -> None:
        if hasattr(timeout, "total_seconds"):
            timeout = timeout.total_seconds()
        if timeout is None:
            self.seconds = float("inf")
        else:
            self.seconds = max(0.0, timeout) if isinstance(timeout, int | float) else parse_seconds(timeout)
        self._end = time.monotonic() + self.seconds

    def left(self, most: float = float("inf")) -> float:
        return max(0.0, min(most, self._end - time.monotonic()))


_NEVER = Deadline(None)


def segment(name: object) -> str:
    """A user's name for something, as one part of a path."""
    text = str(name).strip()
    if not text or "/" in text:
        raise InvalidInput(f"{text[:80]!r} is not an id or a name")
    return quote(text, safe="", errors="replace")


class Session:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    def json(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        """`body` is sent as JSON; the options are those of `send`."""
        data = b"" if body is None else to_json(body)
        if len(data) > MOST_BODY_BYTES:
            raise LimitExceeded(f"The request is over {MOST_BODY_BYTES // MIB} MiB; send it in parts.")
        reply = self.send(method, path, data, content_type="application/json", **options)
        try:
            return json.loads(reply.body) if reply.body else None
        except ValueError:
            raise _stranger(reply) from None

    def poll(self, method: str, path: str, body: object, deadline: Deadline, **options: Any) -> Any:
        """A long poll, which rides out an outage until the caller's deadline."""
        try:
            return self.json(method, path, body, patience=LONG_PATIENCE, deadline=deadline, **options)
        except Unavailable as error:
            if deadline.left():
                raise
            raise WaitTimeout(f"The time ran out while the cluster was not answering. {error}") from None

    def send(
        self,
        method: str,
        path: str,
        data: bytes = b"",
        *,
        query: Mapping[str, object] | None = None,
        content_type: str = "application/octet-stream",
        repeatable: bool = True,
        patience: float = PATIENCE,
        deadline: Deadline = _NEVER,
    ) -> Reply:
        """A request that is not `repeatable` is sent again only if it surely never arrived."""
        given = {name: value for name, value in (query or {}).items() if value is not None}
        headers = {"content-type": content_type} if data else {}
        outage: Deadline | None = None
        pause = 0.02
        while True:
            target = f"{path}?{urlencode(given, doseq=True, errors='replace')}" if given else path
            # A poll that is repeated only looks, as its caller's time has run on meanwhile.
            expected = float(str(given.pop("wait", 0))) + len(data) / _SLOWEST_BYTES_A_SECOND
            timeout = expected + max(deadline.left(_ANSWER_TIME), _LEAST_ANSWER_TIME)
            try:
                reply = self.transport.send(method, target, headers, data, timeout)
                if reply.status < 300:
                    return reply
                error = _error(reply)
                if reply.status not in (502, 503, 504) or not repeatable:
                    raise error
            except Unreachable as failure:
                if failure.sent and not repeatable:
                    raise Unavailable(f"{failure} The request may have taken effect; check first.") from None
                error = Unavailable(str(failure))
            outage = outage or Deadline(deadline.left(patience))
            if not outage.left():
                raise error
            time.sleep(outage.left(pause))
            pause = min(2 * pause, 1.0)


def _error(reply: Reply) -> FleetError:
    try:
        return rebuild_error(json.loads(reply.body))
    except (ValueError, KeyError, TypeError, AttributeError):
        return _stranger(reply)


def _stranger(reply: Reply) -> FleetError:
    return Unavailable(
        f"The answer (HTTP {reply.status}, {reply.body[:60]!r}) is not rayfleet's. Check the cluster's URL."
    )
