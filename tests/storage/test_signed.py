"""Transfers by signed URLs: to the file server, to a real S3 server, and to servers that misbehave."""

import logging
import ssl
import threading
from base64 import b64encode
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

from rayfleet.errors import FleetError, NoRoom, NotFound, Unavailable
from rayfleet.specs.listen import ListenSettings
from rayfleet.storage import signed
from rayfleet.storage.downloading import download, read_manifest
from rayfleet.storage.folder_objects import FolderObjects
from rayfleet.storage.manifests import PIECE_BYTES, digest_of
from rayfleet.storage.scanning import scan
from rayfleet.storage.signed import SignedRepository
from rayfleet.storage.transfers import Cancelled
from rayfleet.storage.uploading import upload
from rayfleet_actors.head.access.tls import certificate
from rayfleet_actors.head.artifacts.serving import FileServer
from rigs.repository import PIECE, ServedDesk, files_in, noise, scale_down, write_files

pytestmark = pytest.mark.slow

NAME = digest_of(b"abcdef")
HANG_UP = (0, b"")


@pytest.fixture
def objects(tmp_path):
    return FolderObjects(tmp_path / "stored")


@pytest.fixture(autouse=True)
def _no_pauses(monkeypatch):
    monkeypatch.setattr(SignedRepository, "_pause", lambda self, seconds: self._stop_if_cancelled())


def signer_of(server):
    return lambda method, name, size: server.url(method, name, size, absolute=True)


def there_and_back(files, repository, tmp_path):
    manifest = upload(scan(write_files(tmp_path / "folder", files)), repository)
    download(read_manifest(repository, manifest.tree), repository, tmp_path / "copy")
    return files_in(tmp_path / "copy")


@contextmanager
def answering(objects, *answers, server_tls=None, **options):
    """Give a repository whose server gives these answers in turn and then the last, and its requests."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("content-length", 0)))
            requests.append(self)
            status, body = answers[min(len(requests), len(answers)) - 1]
            if status:
                self.send_response_only(status)
                self.end_headers()
                self.wfile.write(body.replace(b"TARGET", self.path.encode()))

        do_PUT = do_CONNECT = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if server_tls:
            server.socket = server_tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        origin = f"{'https' if server_tls else 'http'}://127.0.0.1:{server.server_port}"
        desk = ServedDesk(objects, lambda *_: f"{origin}/object?X-Amz-Signature=secret{len(requests)}")
        try:
            with SignedRepository(desk, **options) as repository:
                yield repository, requests
        finally:
            server.shutdown()


def test_a_tree_travels_by_the_file_server_with_its_urls_asked_for_together(objects, tmp_path, monkeypatch):
    scale_down(monkeypatch)
    files = {"large": noise(9 * PIECE + 1), "small": b"small"}
    with closing(FileServer(objects, tmp_path / "drafts")) as server:
        desk = ServedDesk(objects, signer_of(server))
        with SignedRepository(desk) as repository:
            assert there_and_back(files, repository, tmp_path) == files

    assert [count for call, count in desk.calls if call == "locate"] == [1, 10]


def test_a_transfer_goes_on_with_a_new_scheduler_whose_port_and_key_differ(objects, tmp_path):
    with closing(FileServer(objects, tmp_path)) as old, closing(FileServer(objects, tmp_path)) as new:
        desk = ServedDesk(objects, signer_of(old))
        with SignedRepository(desk) as repository:
            assert repository.missing({NAME: 6}) == {NAME}
            old.close()
            desk.sign = signer_of(new)
            repository.put(NAME, b"abcdef")

            assert repository.get(NAME, 2, 3) == b"cde"


def test_a_full_head_is_raised_as_no_room_with_its_own_words(objects, tmp_path):
    def check_room(size):
        raise NoRoom("Remove some actions.")

    with (
        closing(FileServer(objects, tmp_path, check_room)) as server,
        SignedRepository(ServedDesk(objects, signer_of(server))) as repository,
        pytest.raises(NoRoom, match="Remove some actions"),
    ):
        repository.put(digest_of(bytes(PIECE_BYTES)), bytes(PIECE_BYTES))


def test_a_desk_is_asked_about_a_thousand_objects_at_most(objects):
    desk = ServedDesk(objects, lambda *_: "/files/")
    sizes = {f"{number:064x}": 1 for number in range(1001)}

    assert SignedRepository(desk).missing(sizes) == set(sizes)
    assert desk.calls == [("offer", 1000), ("offer", 1)]


def test_a_url_without_a_host_goes_the_heads_way_with_time_for_a_slow_line(objects):
    sent = []

    def head(method, target, headers, body, timeout):
        sent.append((method, target, timeout > 600))
        return 204, {}, b""

    SignedRepository(ServedDesk(objects, lambda *_: "/files/a"), head=head).put(NAME, bytes(PIECE_BYTES))

    assert sent == [("PUT", "/files/a", True)]


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_breaks_throttling_and_refusals_are_tried_again_with_fresh_urls(objects, method):
    troubles = [HANG_UP, (503, b""), (429, b""), (403, b""), (400, b"<Code>RequestTimeout</Code>")]
    with answering(objects, *troubles, (200, b"abcdef")) as (repository, requests):
        if method == "GET":
            assert repository.get(NAME, 1, 2) == b"bc"  # though this server ignores ranges
        else:
            repository.put(NAME, b"abcdef")

    assert [request.path[-1] for request in requests] == list("012345")
    assert not any("authorization" in request.headers for request in requests)


@pytest.mark.parametrize(
    ("answer", "error", "says", "tries"),
    [
        ((403, b"<Error><Code>AccessDenied</Code><S>secret</S></Error>"), FleetError, "AccessDenied", 3),
        ((301, b"See TARGET"), FleetError, "status 301", 3),
        ((404, b""), NotFound, "status 404", 1),
        ((502, b"Cannot reach TARGET"), Unavailable, "Cannot reach", 1),
        (HANG_UP, Unavailable, "broke off", 1),
    ],
)
def test_a_lasting_failure_is_named_and_no_signature_is_shown(objects, caplog, answer, error, says, tries):
    caplog.set_level(logging.DEBUG)
    with (
        answering(objects, answer, patience=0) as (repository, requests),
        pytest.raises(error, match=says) as raised,
    ):
        repository.get(NAME)

    assert len(requests) == tries
    assert "secret" not in str(raised.value) + caplog.text


def test_a_bucket_under_tls_is_reached_through_the_proxy_of_the_environment(objects, monkeypatch):
    with answering(objects, (407, b"")) as (plain, requests):
        proxy = urlsplit(plain._desk.sign()).netloc
        monkeypatch.setenv("https_proxy", f"http://me:p%40ss@{proxy}")
        monkeypatch.setenv("no_proxy", "")
        desk = ServedDesk(objects, lambda *_: f"https://{proxy}/a?signature=secret")
        with pytest.raises(Unavailable, match="407"):
            SignedRepository(desk, patience=0).get(NAME)

    (request,) = requests
    assert request.command == "CONNECT"
    assert request.headers["proxy-authorization"] == f"Basic {b64encode(b'me:p@ss').decode()}"


def test_a_server_under_tls_must_have_a_trusted_certificate(objects, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    own = certificate(ListenSettings.parse({"host": "127.0.0.1", "port": 8443}), tmp_path)
    with answering(objects, (200, b"abcdef"), server_tls=own.server_context(), patience=0) as (wary, _):
        with pytest.raises(Unavailable, match="certificate"):
            wary.get(NAME)
        with SignedRepository(wary._desk, tls=ssl.create_default_context(cafile=own.cert)) as trusting:
            assert trusting.get(NAME) == b"abcdef"


def test_requests_share_a_connection(objects, tmp_path):
    objects.write(f"objects/{NAME}", b"abcdef")
    with (
        closing(FileServer(objects, tmp_path / "drafts")) as server,
        SignedRepository(ServedDesk(objects, signer_of(server))) as repository,
    ):
        assert [repository.get(NAME, start, 1) for start in range(3)] == [b"a", b"b", b"c"]
        (manager,) = repository._carrier._pools.values()
        pool = manager.connection_from_url(signer_of(server)("GET", NAME, None))
        assert (pool.num_connections, pool.num_requests) == (1, 3)
        assert len(server._running._connections._state.connections) == 1


def test_retries_end_on_cancellation(objects):
    with answering(objects, HANG_UP, cancelled=lambda: True) as (repository, _), pytest.raises(Cancelled):
        repository.get(NAME)


def test_a_long_download_asks_for_its_urls_again_so_that_its_tree_is_kept(objects, monkeypatch):
    with answering(objects, (200, b"abcdef")) as (repository, requests):
        repository.get(NAME)
        repository.get(NAME)
        monkeypatch.setattr(signed, "RENEW_SECONDS", 0)
        repository.get(NAME)

    assert [request.path[-1] for request in requests] == list("002")


@pytest.mark.parametrize("bucket_signs", [True, False])
def test_a_tree_travels_to_a_real_bucket_and_back_over_a_broken_connection(s3_bucket, tmp_path, bucket_signs):
    objects = s3_bucket.objects("fleet")
    files = {"large": noise(PIECE_BYTES + 2**21), **{f"small/{seed}": noise(900, seed) for seed in range(50)}}
    s3_bucket.break_after(2**22)

    def by_the_bucket(method, name, size):
        return objects.sign(method, [f"objects/{name}"], 60)[0]

    with closing(FileServer(objects, tmp_path / "drafts")) as server:
        desk = ServedDesk(objects, by_the_bucket if bucket_signs else signer_of(server))
        with SignedRepository(desk) as repository:
            assert there_and_back(files, repository, tmp_path) == files
