"""Sends requests to one cluster, raises its errors here, and rides out its outages."""

import json
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol
from urllib.parse import quote, urlencode

from rayfleet.client.values import to_json
from rayfleet.errors import FleetError, InvalidInput, LimitExceeded, Unavailable, WaitTimeout
from rayfleet.protocol.wire import MOST_BODY_BYTES, PREFER_HEADER, rebuild_error
from rayfleet.specs.units import MIB, parse_seconds

PATIENCE = 60.0  # outlasts a restart of the scheduler
LONG_PATIENCE = 30 * 60.0  # outlasts the replacement of a head
POLL = 25.0  # under the idle limit of common proxies
_ANSWER_TIME = 120.0  # beyond a poll's own wait
_LEAST_ANSWER_TIME = 20.0  # even past the caller's deadline: the scheduler may be busy
_SLOWEST_BYTES_A_SECOND = 50_000
_OUTAGE_STATUSES = (502, 503, 504)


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
        """Send once. Raises Unreachable if another try could help, and a FleetError if none could."""

    def keep_lease(self, lease_path: str) -> Callable[[], bool]:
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
        elif isinstance(timeout, int | float):
            self.seconds = max(0.0, timeout)
        else:
            self.seconds = parse_seconds(timeout)
        self._end = time.monotonic() + self.seconds

    def left(self, most: float = float("inf")) -> float:
        """Give the seconds that remain, but no more than `most`."""
        return max(0.0, min(most, self._end - time.monotonic()))


_NEVER = Deadline(None)


def segment(name: object) -> str:
    """Quote a user's name for something, so that it is one part of a path."""
    text = str(name).strip()
    if not text or "/" in text:
        raise InvalidInput(f"{text[:80]!r} is not an id or a name")
    return quote(text, safe="", errors="replace")


class _Request(NamedTuple):
    method: str
    path: str
    query: dict[str, object]
    headers: dict[str, str]
    data: bytes
    repeatable: bool
    deadline: Deadline

    def target(self) -> str:
        if not self.query:
            return self.path
        return f"{self.path}?{urlencode(self.query, doseq=True, errors='replace')}"

    def timeout(self) -> float:
        """Give the seconds after which one try counts as unanswered."""
        polling = float(str(self.query.get("wait", 0)))
        uploading = len(self.data) / _SLOWEST_BYTES_A_SECOND
        answering = max(self.deadline.left(_ANSWER_TIME), _LEAST_ANSWER_TIME)
        return polling + uploading + answering

    def again(self) -> "_Request":
        """Make the request to repeat. A poll then only looks, as its caller's time has run on meanwhile."""
        return self._replace(query={name: value for name, value in self.query.items() if name != "wait"})


class _Outage(Exception):
    """A try failed, and another may help. The caller gets `error` once patience has run out."""

    def __init__(self, error: FleetError) -> None:
        super().__init__(error)
        self.error = error


class Session:
    def __init__(self, transport: Transport) -> None:
        self.transport = transport

    def json(self, method: str, path: str, body: object = None, **options: Any) -> Any:
        """Send `body` as JSON, and parse the answer. The options are those of `send`."""
        data = b"" if body is None else to_json(body)
        if len(data) > MOST_BODY_BYTES:
            raise LimitExceeded(f"The request is over {MOST_BODY_BYTES // MIB} MiB; send it in parts.")
        reply = self.send(method, path, data, content_type="application/json", **options)
        try:
            return json.loads(reply.body) if reply.body else None
        except ValueError:
            raise _stranger(reply) from None

    def poll(self, method: str, path: str, body: object, deadline: Deadline, **options: Any) -> Any:
        """Send a long poll, which rides out an outage until the caller's deadline."""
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
        as_typed: bool = False,
        patience: float = PATIENCE,
        deadline: Deadline = _NEVER,
    ) -> Reply:
        """Send a request, and go on trying for `patience` seconds from the start of an outage.

        A request that is not `repeatable` is sent again only if it surely never arrived. It names
        actions by their ids, unless they are `as_typed` by the user, whose own then come first.
        """
        given = {name: value for name, value in (query or {}).items() if value is not None}
        headers = {"content-type": content_type} if data else {}
        if not as_typed:
            headers[PREFER_HEADER] = "id"
        request = _Request(method, path, given, headers, data, repeatable, deadline)
        try:
            return self._send_once(request)
        except _Outage as outage:
            error = outage.error
        give_up = Deadline(deadline.left(patience))
        if not give_up.left():
            raise error
        return self._ride_out(request.again(), give_up)

    def _send_once(self, request: _Request) -> Reply:
        try:
            reply = self.transport.send(
                request.method, request.target(), request.headers, request.data, request.timeout()
            )
        except Unreachable as failure:
            if failure.sent and not request.repeatable:
                raise Unavailable(f"{failure} The request may have taken effect; check first.") from None
            raise _Outage(Unavailable(str(failure))) from None
        if reply.status < 300:
            return reply
        if reply.status in _OUTAGE_STATUSES and request.repeatable:
            raise _Outage(_error(reply))
        raise _error(reply)

    def _ride_out(self, request: _Request, give_up: Deadline) -> Reply:
        import tenacity  # only in an outage, so that no ordinary command waits for it to load

        back_off = tenacity.wait_exponential(multiplier=0.02, max=1.0)
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(_Outage),
            wait=lambda tries: give_up.left(back_off(tries)),
            stop=lambda _: not give_up.left(),
            reraise=True,
        )
        try:
            return retrying(self._send_once, request)
        except _Outage as outage:
            raise outage.error from None


def _error(reply: Reply) -> FleetError:
    try:
        return rebuild_error(json.loads(reply.body))
    except (ValueError, KeyError, TypeError, AttributeError):
        return _stranger(reply)


def _stranger(reply: Reply) -> FleetError:
    return Unavailable(
        f"The answer (HTTP {reply.status}, {reply.body[:60]!r}) is not rayfleet's. Check the cluster's URL."
    )
