"""What the API and the file server do with clients that are slow, many or without a token."""

import json
import select
import socket
import ssl
from contextlib import ExitStack, suppress
from http.client import HTTPResponse
from urllib.parse import urlsplit

import pytest

import rayfleet
from rayfleet.storage.manifests import digest_of
from rayfleet_actors.admission import door, failed_logins, seats, sockets
from rayfleet_actors.head.api import bodies
from rayfleet_actors.head.artifacts.serving import connections
from rigs.fleet import free_port
from rigs.sdk import fleet_without_capacity
from rigs.waiting import until

pytestmark = pytest.mark.slow
BLOB = bytes(2**25)


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    """A head with small caps, which are read when it starts."""
    tls_port = free_port()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(seats, "MOST_STRANGERS", 4)
        patch.setattr(connections, "MOST_CONNECTIONS", 8)
        patch.setattr(sockets, "STALL_SECONDS", 0.5)
        with fleet_without_capacity(tmp_path_factory.mktemp("fleet"), listen=f"127.0.0.1:{tls_port}") as rig:
            rig.tls_port = tls_port
            yield rig


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(connections, "_FIRST_REQUEST_WITHIN", 0.2)
    monkeypatch.setattr(connections, "_IDLE_CONNECTION_KEPT", 0.2)
    monkeypatch.setattr(door, "HANDSHAKE_SECONDS", 0.2)


@pytest.fixture
def connect(rig):
    with ExitStack() as opened:

        def connect(data=b"", port=rig.port, tls=False, source="127.0.0.1"):
            peer = socket.create_connection(("127.0.0.1", rig.tls_port if tls else port), 60, (source, 0))
            if tls:
                trust = ssl.create_default_context(cafile=rig.runtime.state / "keys/tls.crt")
                peer = trust.wrap_socket(peer, server_hostname="localhost")
            opened.enter_context(peer).sendall(data)
            return peer

        yield connect


def head(line, token="", length=0):
    return f"{line} HTTP/1.1\r\nauthorization: Bearer {token}\r\ncontent-length: {length}\r\n\r\n".encode()


def status_of(peer):
    with HTTPResponse(peer) as response:
        response.begin()
        response.read(2**16)
        return response.status


def is_dropped(peer, trickle=b""):
    with suppress(ConnectionError, ssl.SSLError):
        peer.sendall(trickle)
        return bool(select.select([peer], [], [], 0)[0]) and not peer.recv(2**16)
    return True


def signed(rig, method, size=0):
    url = urlsplit(rig.runtime.files.url(method, digest_of(BLOB), size, absolute=True))
    return url.port, f"{method} {url.path}?{url.query}"


@pytest.mark.parametrize("tls", [False, True])
@pytest.mark.parametrize(
    "start",
    [
        b"GET /health HTTP/1.1\r\nx: ",
        head("GET /health") + b"GET /health HTTP/1.1\r\nx: ",
        head("POST /v1/actions", "wrong", length=10**6),
        head("POST /v1/actions", "token-of-the-test", length=10**6),
    ],
    ids=["head", "second head", "refused body", "body"],
)
def test_a_request_that_only_trickles_is_dropped(connect, impatient, start, tls):
    peer = connect(start, tls=tls)
    peer.settimeout(0.05)

    def has_ended():
        with suppress(TimeoutError):  # what came under TLS was no data
            return is_dropped(peer, trickle=b"x")

    until(has_ended, "the connection to be dropped")


def test_half_a_tls_handshake_is_dropped(rig, connect, impatient):
    peer = connect(b"\x16\x03\x01\x00\x04\x01\x00\x01\x00", port=rig.tls_port)
    until(lambda: is_dropped(peer))


def test_an_upload_that_only_trickles_is_dropped_with_its_draft(rig, connect, impatient):
    port, line = signed(rig, "PUT", len(BLOB))
    peer = connect(head(line, length=len(BLOB)), port)
    until(lambda: is_dropped(peer, trickle=b"x"))
    until(lambda: not list(rig.runtime.state.rglob("incoming-*")))


def test_a_long_poll_is_no_slow_client(rig, connect, impatient):
    assert status_of(connect(head("GET /v1/events?after=999999&wait=0.6", rig.token))) == 200


def test_a_download_that_is_not_read_is_dropped(rig, connect):
    rig.runtime.objects.write(f"objects/{digest_of(BLOB)}", BLOB)
    port, line = signed(rig, "GET")
    peer = connect(head(line), port)
    assert status_of(peer) == 200
    until(lambda: not rig.runtime.files.app._open_requests, "the download to be given up")
    with pytest.raises(ConnectionResetError):
        while peer.recv(2**20):
            pass


@pytest.mark.parametrize(
    "flood", [b"GET / HTTP/1.1\r\nx: " + b"x" * 200_000, head("GET /health") * 100], ids=len
)
def test_endless_headers_and_a_flood_of_pipelined_requests_are_refused(connect, flood):
    assert status_of(connect(flood)) == 400


@pytest.mark.parametrize("first_bytes", [b"", b"\x16\x03\x01\x00\x04\x01\x00\x01\x00"])
def test_a_crowd_of_strangers_locks_nobody_out(rig, connect, first_bytes):
    member = connect(head("GET /v1/counts", rig.token))
    assert status_of(member) == 200
    slow = connect(source="127.0.0.2")
    crowd = [connect(first_bytes, rig.tls_port) for _ in range(12)]

    until(lambda: sum(map(is_dropped, crowd)) >= 9, "the crowd to be thinned")
    for peer in (member, slow, connect(tls=True)):
        peer.sendall(head("GET /v1/counts", rig.token))
        assert status_of(peer) == 200


def test_a_user_who_has_every_connection_leaves_the_others_room(rig, connect):
    greedy, other = (rig.fleet.create_token(user, "read-only")["token"] for user in ("greedy", "other"))
    statuses = [status_of(connect(head("GET /v1/counts", greedy))) for _ in range(10)]
    assert (statuses[0], statuses[-1]) == (200, 503)
    assert status_of(connect(head("GET /v1/counts", other))) == 200


def test_guessing_is_capped_for_its_address_and_a_valid_token_still_works(rig, connect, monkeypatch):
    monkeypatch.setattr(failed_logins, "PAUSE_SECONDS", 0)
    rig.restart_scheduler()  # for a minute that has only begun

    def status(token, **options):
        return status_of(connect(head("GET /v1/counts", token), **options))

    assert [status(f"guess-{number}") for number in range(21)] == [401] * 20 + [429]
    assert (status(rig.token), status("mistyped", source="127.0.0.2")) == (200, 401)
    with pytest.raises(rayfleet.Unauthorized, match=r"unknown or was revoked.*Too many failed log-ins"):
        rayfleet.connect(rig.url, token="mistyped")


@pytest.mark.parametrize(
    ("line", "status"),
    [
        ("POST /v1/actions", 403),
        ("POST /v1/services", 403),
        ("POST /v1/dry-run/service", 413),
        ("POST /v1/objects/locate", 413),
        ("POST /v1/no-such-route", 403),
        ("GET /v1/counts", 200),
    ],
)
def test_a_reader_who_announces_a_large_body_is_answered_before_sending_it(rig, connect, line, status):
    token = rig.fleet.create_token("reader", "read-only")["token"]
    assert status_of(connect(head(line, token, length=1_500_000))) == status


def test_values_are_counted_before_they_are_parsed_and_commas_in_text_are_none(rig, monkeypatch):
    monkeypatch.setattr(bodies, "MOST_VALUES", 100)
    many = rig.http.post("/v1/dry-run", content=json.dumps({"actions": [{"command": ["a"] * 100}]}))
    assert (many.status_code, "over 100 values" in many.text) == (413, True)
    assert (
        rig.http.post("/v1/dry-run", json={"actions": [{"command": 'echo "\\", [{' * 200}]}).status_code
        == 200
    )
