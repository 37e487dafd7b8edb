"""The file server, by its own port and by the API's."""

import asyncio
import errno
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from http.client import HTTPConnection, HTTPSConnection
from urllib.parse import urlsplit

import pytest
from starlette.responses import PlainTextResponse

from rayfleet.errors import NoRoom, Unauthorized, Unavailable
from rayfleet.specs.listen import ListenSettings
from rayfleet.storage.folder_objects import FolderObjects
from rayfleet.storage.manifests import digest_of
from rayfleet.storage.repository import FILES_PROTOCOL
from rayfleet_actors.head.access.tls import certificate
from rayfleet_actors.head.api.listeners import Listeners
from rayfleet_actors.head.artifacts.serving import FileServer, app
from rayfleet_actors.head.artifacts.serving.signing import URL_SECONDS, Signer
from rigs.fleet import free_port
from rigs.repository import noise
from rigs.waiting import until

pytestmark = pytest.mark.slow

DATA = noise(5 * 2**20 + 3)
NAME = digest_of(DATA)


@pytest.fixture
def objects(tmp_path):
    return FolderObjects(tmp_path / "stored")


@pytest.fixture
def drafts(tmp_path):
    return tmp_path / "drafts"


@pytest.fixture
def server(objects, drafts):
    with closing(FileServer(objects, drafts)) as server:
        yield server


def connect(url):
    parts = urlsplit(url)
    return closing(HTTPConnection(parts.netloc, timeout=60)), f"{parts.path}?{parts.query}"


def exchange(connection, method, target, body=None, **headers):
    connection.request(method, target, body, headers)
    response = connection.getresponse()
    return response.status, response.read()


def ask(method, url, body=None, **headers):
    opened, target = connect(url)
    with opened as connection:
        return exchange(connection, method, target, body, **headers)


def test_an_object_that_was_put_is_given_back_whole_and_by_ranges(server, objects, drafts):
    assert ask("PUT", server.url("PUT", NAME, len(DATA), absolute=True), DATA) == (204, b"")

    url = server.url("GET", NAME, absolute=True)
    assert objects.read(f"objects/{NAME}") == DATA
    assert ask("GET", url) == (200, DATA)
    assert ask("GET", url, range="bytes=5-3000004") == (206, DATA[5:3000005])
    assert ask("GET", url, range="bytes=5242880-") == (206, DATA[-3:])
    assert ask("GET", url, range="bytes=5242880-9999999") == (206, DATA[-3:])
    assert ask("GET", url, range="bytes=9999999-")[0] == 400
    assert list(drafts.iterdir()) == []


@pytest.mark.parametrize(
    "body", [b"abd", b"ab", b"abcd", iter([b"abc"])], ids=["other", "short", "long", "unsized"]
)
def test_other_bytes_than_were_signed_for_are_not_stored(server, objects, drafts, body):
    status, _ = ask("PUT", server.url("PUT", digest_of(b"abc"), 3, absolute=True), body)

    assert status == 400
    assert list(objects.listing("objects")) == []
    assert list(drafts.glob("*")) == []


def test_a_url_allows_only_its_own_method_object_and_size(server, objects):
    name = digest_of(b"abc")
    objects.write(f"objects/{name}", b"abc")
    to_get = server.url("GET", name, absolute=True)
    to_put = server.url("PUT", name, 3, absolute=True)

    refused = [
        ask("GET", to_put),
        ask("DELETE", to_get),
        ask("PUT", to_get, b""),
        ask("GET", to_get.replace(name, NAME)),
        ask("GET", to_get.replace("expires=", "expires=9")),
        ask("GET", to_get.replace("signature=", "signature=%C3%A9")),
        ask("GET", to_get.partition("?")[0]),
        ask("PUT", to_put.replace("size=3", "size=0"), b""),
    ]

    assert [status for status, _ in refused] == [403] * len(refused)


def test_a_url_expires_and_dies_with_its_scheduler():
    now = 1000.0
    signer = Signer(lambda: now)
    path, _, query = signer.target("PUT", NAME, 7).partition("?")
    assert signer.check("PUT", path, query.encode()) == (NAME, 7)

    with pytest.raises(Unauthorized, match="runs now"):
        Signer(lambda: now).check("PUT", path, query.encode())
    now += URL_SECONDS + 1
    with pytest.raises(Unauthorized, match="expired"):
        signer.check("PUT", path, query.encode())


def test_the_more_readers_there_are_the_less_each_holds_in_memory(server, objects, monkeypatch):
    objects.write(f"objects/{NAME}", DATA * 4)
    monkeypatch.setattr(app, "_ALL_CHUNKS_BYTES", 2**20)
    sizes = []
    read = objects.read
    monkeypatch.setattr(
        objects, "read", lambda name, start, size: sizes.append(size) or read(name, start, size)
    )

    with ExitStack() as slow_readers:
        for _ in range(4):
            opened, target = connect(server.url("GET", NAME, absolute=True))
            connection = slow_readers.enter_context(opened)
            connection.request("GET", target)
            slow_readers.enter_context(connection.getresponse())

        assert (max(sizes), min(sizes)) == (2**20, 2**18)


def test_an_absent_object_is_not_found(server):
    assert ask("GET", server.url("GET", NAME, absolute=True))[0] == 404


def test_a_sender_for_whom_there_is_no_room_is_told_why(objects, drafts):
    def check_room(size):
        raise NoRoom(f"No room for {size} bytes.")

    with closing(FileServer(objects, drafts, check_room)) as server:
        answer = ask("PUT", server.url("PUT", NAME, len(DATA), absolute=True), DATA)

    assert answer == (507, b"No room for 5242883 bytes.")


def test_a_disk_that_fills_during_an_upload_refuses_it_and_keeps_none_of_it(server, drafts, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(app._Draft, "add", full)
    status, text = ask("PUT", server.url("PUT", NAME, len(DATA), absolute=True), DATA)

    assert status == 507
    assert b"disk is full" in text
    assert list(drafts.iterdir()) == []


def test_an_upload_that_breaks_off_leaves_nothing(server, objects, drafts):
    opened, target = connect(server.url("PUT", NAME, len(DATA), absolute=True))
    with opened as connection:
        connection.request("PUT", target, DATA[:1000], {"content-length": str(len(DATA))})
        until(lambda: list(drafts.glob("*")), "the draft")

    until(lambda: not list(drafts.glob("*")), "the draft's removal")
    assert objects.size(f"objects/{NAME}") is None


def test_the_drafts_of_a_killed_scheduler_are_removed(objects, drafts):
    drafts.mkdir()
    (drafts / "incoming-abc").touch()
    (drafts / "another-part's").touch()

    FileServer(objects, drafts).close()

    assert [path.name for path in drafts.iterdir()] == ["another-part's"]


def test_it_has_no_thread_until_it_is_used_and_none_once_closed(objects, drafts):
    before = set(threading.enumerate())
    server = FileServer(objects, drafts)
    server.url("GET", NAME, absolute=False)
    assert set(threading.enumerate()) <= before

    server.host = "127.0.0.7"
    url = server.url("GET", NAME, absolute=True)
    assert url.startswith("http://127.0.0.7:")
    assert ask("GET", url)[0] == 404
    server.close()

    until(lambda: set(threading.enumerate()) <= before, "its threads' end")
    with pytest.raises(ConnectionRefusedError):
        ask("GET", url)
    with pytest.raises(Unavailable):
        server.url("GET", NAME, absolute=True)


@contextmanager
def api_port(server, tls=None):
    """Serve an API beside the file server. Gives its port, and the paths that its own loop was asked for."""
    port = free_port()
    asked = []

    class Watched(Listeners):
        async def _answer(self, scope, receive, send):
            asked.append(scope["path"])
            await super()._answer(scope, receive, send)

    listeners = Watched(PlainTextResponse("the API"), server)
    listeners.bind("127.0.0.1", port, tls)
    done = threading.Event()

    async def serve():
        await listeners.serve()
        await asyncio.to_thread(done.wait)
        await listeners.close()

    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(asyncio.run, serve())
        try:
            yield port, asked
        finally:
            done.set()
            serving.result()


def put_and_get(server, connection):
    with closing(connection):
        assert exchange(connection, "PUT", server.url("PUT", NAME, len(DATA), absolute=False), DATA)[0] == 204
        assert exchange(connection, "GET", server.url("GET", NAME, absolute=False)) == (200, DATA)


def test_bytes_sent_to_the_apis_port_do_not_pass_through_its_loop(server):
    with api_port(server) as (port, asked):
        put_and_get(server, HTTPConnection("127.0.0.1", port, timeout=60))
        assert ask("GET", f"http://127.0.0.1:{port}/v1/actions") == (200, b"the API")

    assert asked == ["/v1/actions"]


def test_a_request_whose_first_line_comes_in_parts_still_reaches_the_file_server(server):
    request = f"GET {server.url('GET', NAME, absolute=False)} HTTP/1.1\r\nhost: head\r\n\r\n".encode()
    with api_port(server) as (port, asked), socket.create_connection(("127.0.0.1", port), 60) as peer:
        peer.sendall(request[:6])
        time.sleep(0.05)
        peer.sendall(request[6:])
        assert peer.recv(12) == b"HTTP/1.1 404"

    assert asked == []


@pytest.mark.parametrize("asks_by_name", [True, False])
def test_files_travel_over_tls_and_off_the_loop_if_the_client_asks_by_name(server, tmp_path, asks_by_name):
    own = certificate(ListenSettings.parse({"host": "127.0.0.1", "port": 8443}), tmp_path)
    trust = ssl.create_default_context(cafile=own.cert)
    trust.set_alpn_protocols([FILES_PROTOCOL, "http/1.1"] if asks_by_name else ["http/1.1"])

    with api_port(server, own.server_context()) as (port, asked):
        put_and_get(server, HTTPSConnection("localhost", port, timeout=60, context=trust))

    assert len(asked) == (0 if asks_by_name else 2)
