"""Finds which cluster is meant, and the way to it."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from rayfleet.client.agent_transport import AgentTransport, is_inside_action
from rayfleet.client.http import Endpoint, HttpTransport
from rayfleet.client.session import Transport, Unreachable
from rayfleet.errors import FleetError, InvalidInput, NotFound
from rayfleet.formats import connection
from rayfleet.formats.text import decode
from rayfleet.specs.spelling import CLUSTER_NAME

_LOOPBACK = "127.0.0.1"
_ASK_CLOUD_EVERY = 30.0


class Address:
    """A cluster at a fixed address."""

    advice = "Check the URL, and that the cluster is up."

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint

    def locate(self) -> Endpoint:
        return self._endpoint


class Recorded:
    """A cluster that was brought up from this machine. Its record is read anew, as `ray up` rewrites it."""

    def __init__(self, name: str, token: str | None) -> None:
        self.name = name
        self.advice = f"If cluster {name!r} is not starting now, start it with: rayfleet up FILE"
        self._token = token
        self._asked_cloud_at = -_ASK_CLOUD_EVERY

    def locate(self) -> Endpoint:
        record = connection.by_name(self.name)
        return Endpoint(_LOOPBACK, self.local_port(record.api_port), self._token or record.token)

    def local_port(self, head_port: int) -> int:
        """Give the port of this machine's loopback that leads to that port of the head's."""
        access = connection.by_name(self.name).ssh
        if access is None:
            return head_port
        from rayfleet.client import tunnel

        try:
            return tunnel.open_tunnel(access, head_port)
        except Unreachable:
            if time.monotonic() - self._asked_cloud_at < _ASK_CLOUD_EVERY:
                raise
            self._asked_cloud_at = time.monotonic()
            with suppress(NotFound):
                _ask_cloud(connection.cluster_file(self.name))
            if connection.by_name(self.name).ssh == access:
                raise
        return self.local_port(head_port)


class _HeadTransport(HttpTransport):
    """The way to the API from a process on the head itself."""

    def __init__(self, port: int, token: str | None) -> None:
        super().__init__(Address(Endpoint(_LOOPBACK, port, token or _ray_token())))
        self._token = token

    def __reduce__(self) -> tuple[Any, ...]:
        """Find the way anew when unpickled: a job may hand its Fleet to a task on another node."""
        return find_transport, (None, self._token)


def find_transport(cluster: str | os.PathLike[str] | None, token: str | None) -> Transport:
    """Choose the way to the cluster, in the order that `connect` describes."""
    token = _checked(token or os.environ.get("RAYFLEET_TOKEN"))
    own = None if cluster else _own_cluster(token)
    if own:
        return own
    given = os.fspath(cluster or os.environ.get("RAYFLEET_CLUSTER", "")).strip()
    if "://" in given:
        return HttpTransport(Address(_endpoint(given, token)))
    if not given and is_inside_action():
        return AgentTransport(token)
    return HttpTransport(Recorded(_name(given) if given else connection.last().name, token))


def local_port(transport: Transport, head_port: int) -> int | None:
    """Give the port of this machine's loopback that leads to that port of the head's, if any does."""
    locator = transport.locator if isinstance(transport, HttpTransport) else None
    if isinstance(locator, Recorded):
        return locator.local_port(head_port)
    if isinstance(locator, Address) and not locator.locate().tls:
        return head_port
    return None


def _own_cluster(token: str | None) -> Transport | None:
    """Find the way to the cluster that this process runs in, if there is one."""
    port = os.environ.get("RAYFLEET_API_PORT", "")
    if port.isdecimal():
        return _HeadTransport(int(port), token)
    on_a_node = "RAYFLEET_STATE_DIR" in os.environ and "RAY_ADDRESS" in os.environ
    if on_a_node or (sys.modules.get("ray") and sys.modules["ray"].is_initialized()):
        from rayfleet.client._ray import ActorTransport

        return ActorTransport.find(token)
    return None


def _name(given: str) -> str:
    """Give the name of a cluster that is up, from its cluster file or from that name itself."""
    file = Path(given).expanduser()
    is_name = CLUSTER_NAME.fullmatch(given) and connection.cluster_folder(given).is_dir()
    if is_name and not os.path.isfile(file):
        return connection.by_name(given).name
    name = connection.name_in_file(file)
    try:
        connection.by_name(name)
    except NotFound:
        _ask_cloud(file)
    return name


def _ask_cloud(file: Path) -> None:
    """Ask the cloud where the head is, and rewrite the cluster's record.

    That takes the provider, which the client may not import, and so a process of its own.
    """
    import subprocess

    from rayfleet.client.platforms import launcher_problem

    if problem := launcher_problem():
        fix = "Or give the cluster's URL in place of its file, and set RAYFLEET_TOKEN."
        raise NotFound(f"Cannot ask the cloud where the head of {file} is. {problem}. {fix}")
    command = [sys.executable, "-m", "rayfleet_provider.locate", os.fspath(file.absolute())]
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=180)
    except subprocess.TimeoutExpired:
        raise NotFound(f"The cloud did not say in time where the head of {file} is. Try again.") from None
    if done.returncode:
        raise NotFound(done.stderr.strip()[-1000:] or f"The cluster is not up. Run: rayfleet up {file}")


def _endpoint(url: str, token: str | None) -> Endpoint:
    try:
        endpoint = _parse_url(url)
    except ValueError:
        raise InvalidInput(f"{url[:100]!r} is not a cluster's URL; write it like https://host:8443") from None
    if not endpoint.tls:
        if not _is_loopback(endpoint.host):
            raise InvalidInput(
                f"{url} would send the token unencrypted; use https://, as fleet.listen serves"
            )
        token = token or _recorded_token(endpoint.port) or _ray_token()
    return endpoint._replace(token=token)


def _parse_url(url: str) -> Endpoint:
    """Make an endpoint without a token, or raise ValueError."""
    parts = urlsplit(url)
    host = (parts.hostname or "").encode("idna").decode()
    if parts.scheme not in ("http", "https") or not host or " " in url or not parts.path.isascii():
        raise ValueError(url)
    tls = parts.scheme == "https"
    port = parts.port or (443 if tls else 80)
    return Endpoint(host, port, None, tls, parts.path.rstrip("/"))


def _is_loopback(host: str) -> bool:
    import ipaddress

    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _recorded_token(port: int) -> str | None:
    for folder in connection.clusters_folder().glob("*"):
        with suppress(FleetError, OSError):
            record = connection.by_name(folder.name)
            if record.ssh is None and record.api_port == port:
                return record.token
    return None


def _ray_token() -> str | None:
    """Read Ray's own token from where Ray looks for it, in Ray's order."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return _checked(token)
    try:
        file = Path(os.environ.get("RAY_AUTH_TOKEN_PATH") or "~/.ray/auth_token").expanduser()
        return _checked(decode(file.read_bytes()))
    except OSError:
        return None


def _checked(token: str | None) -> str | None:
    token = (token or "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidInput("The token has a line break or a character that no token has; copy it again.")
    return token or None
