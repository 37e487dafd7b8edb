"""What every kind of `Objects` promises, and what is special to each."""

import errno
import os
import stat
import threading
import time
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest

from rayfleet.errors import Conflict, InvalidInput, NoRoom, NotFound, Unavailable
from rayfleet.specs.storage import StorageSettings
from rayfleet.storage import bucket_objects
from rayfleet.storage.bucket_objects import Forbidden, NoSuchBucket
from rayfleet.storage.connections import Access
from rayfleet.storage.folder_objects import FolderObjects
from rayfleet.storage.opening import open_bucket, open_storage
from rigs import s3
from rigs.gcs import access_token

slow = pytest.mark.slow


@pytest.fixture(params=["folder", pytest.param("s3", marks=slow), pytest.param("gcs", marks=slow)])
def objects(request, tmp_path):
    if request.param == "folder":
        return FolderObjects(tmp_path / "objects")
    return request.getfixturevalue(f"{request.param}_bucket").objects("some/prefix")


def test_an_object_is_read_whole_or_by_range(objects):
    objects.write("a/b c+%é", b"0123456789")
    objects.write("empty", b"")

    assert objects.read("a/b c+%é") == b"0123456789"
    spans = [(2, 3), (7, None), (8, 50), (10, 5), (12, None), (3, 0)]
    assert [objects.read("a/b c+%é", *span) for span in spans] == [b"234", b"789", b"89", b"", b"", b""]
    assert objects.read("empty") == objects.read("empty", 0, 9) == b""
    assert (objects.size("a/b c+%é"), objects.size("empty"), objects.size("absent")) == (10, 0, None)
    with pytest.raises(NotFound):
        objects.read("absent")


def test_a_large_file_is_stored(objects, tmp_path):
    file = tmp_path / "large"
    file.write_bytes(os.urandom(2**20) * 17)

    objects.write("large", file)

    assert objects.read("large") == file.read_bytes()


def test_a_name_is_created_only_once(objects):
    objects.create("lease/1", b"first")

    with pytest.raises(Conflict):
        objects.create("lease/1", b"second")
    assert objects.read("lease/1") == b"first"


def test_a_listing_has_one_folder_at_any_depth_and_versions_follow_content(objects):
    for name in ("log/1", "log/deep/2", "logs", "other/3"):
        objects.write(name, b"one")
    before = {found.name: found.version for found in objects.listing("log")}
    objects.write("log/1", b"two")
    after = {found.name: found.version for found in objects.listing("log/")}

    assert {name: after[name] == before[name] for name in after} == {"log/1": False, "log/deep/2": True}
    assert len(list(objects.listing(""))) == 4
    assert list(objects.listing("absent")) == []


def test_deleting_passes_over_what_is_absent(objects):
    for name in "abc":
        objects.write(name, b"x")

    objects.delete(iter(["a", "absent", "c"]))
    objects.delete([])

    assert [found.name for found in objects.listing("")] == ["b"]


@pytest.mark.parametrize("name", ["../out", "a/../../out", "a//b"])
def test_a_name_cannot_leave_its_place(objects, name):
    with pytest.raises(InvalidInput):
        objects.write(name, b"x")


def test_a_folder_is_private_and_a_full_disk_leaves_nothing_half_written(tmp_path, monkeypatch):
    objects = FolderObjects(tmp_path / "objects")
    objects.write("a/b", b"old")

    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(NoRoom):
        objects.write("a/b", b"new")

    assert objects.read("a/b") == b"old"
    modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in tmp_path.rglob("*")}
    assert modes == {"objects": 0o700, ".drafts": 0o700, "a": 0o700, "b": 0o600}


@slow
def test_a_signed_link_serves_its_own_method_and_object_alone(s3_bucket):
    objects = open_storage(s3_bucket.storage, "one")
    [put], [get] = objects.sign("PUT", ["a b"], 60), objects.sign("GET", ["a b"], 60)

    assert httpx.put(put, content=b"data").status_code == 200
    assert httpx.get(get).content == b"data"
    assert httpx.put(get, content=b"other").status_code == 403
    assert httpx.get(get.partition("?")[0]).status_code == 403
    assert s3_bucket.keys() == ["fleet/one/a b"]
    assert (
        open_storage(StorageSettings.parse(s3_bucket.setting | {"direct": False}), "one").sign(
            "GET", ["a"], 9
        )
        is None
    )


@slow
def test_a_refusal_an_absent_bucket_and_an_outage_are_told_apart(s3_bucket):
    stranger = open_bucket(s3_bucket.url, Access(s3_bucket.endpoint, env=s3.STRANGER_KEYS))
    absent = open_bucket("s3://absent", Access(env=s3_bucket.env))
    objects = s3_bucket.objects()
    objects.write("a", b"x")

    for use in (lambda place: place.read("a"), lambda place: list(place.listing(""))):
        with pytest.raises(Forbidden):
            use(stranger)
        with pytest.raises(NoSuchBucket):
            use(absent)
        with s3_bucket.cut_off(), pytest.raises(Unavailable):
            use(objects)
    assert objects.read("a") == b"x"


def test_a_finished_file_is_moved_in(tmp_path):
    objects = FolderObjects(tmp_path / "objects")
    (tmp_path / "done").write_bytes(b"data")

    objects.move_in("a/b", tmp_path / "done")

    assert objects.read("a/b") == b"data" and not (tmp_path / "done").exists()
    assert stat.S_IMODE(objects.path("a/b").stat().st_mode) == 0o600


@slow
def test_a_given_endpoint_outranks_the_environments(s3_bucket, monkeypatch):
    with s3_bucket.cut_off():
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", s3_bucket.endpoint)
        open_bucket(s3_bucket.url, Access(s3_bucket.client.meta.endpoint_url)).write("a", b"x")

    assert s3_bucket.keys() == ["a"]


@slow
def test_links_are_signed_for_the_region_that_the_bucket_names_even_in_a_refusal():
    class Elsewhere(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response_only(301)
            self.send_header("x-amz-bucket-region", "eu-north-1")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Elsewhere) as server:
        threading.Thread(target=server.handle_request).start()
        objects = open_bucket("s3://team", Access(f"http://127.0.0.1:{server.server_port}"))

        assert "%2Feu-north-1%2Fs3%2F" in objects.sign("GET", ["a"], 60)[0]


@slow
def test_links_to_gcs_serve_both_methods_until_they_expire(gcs_bucket):
    objects = gcs_bucket.objects("fleet")
    [put], [get] = objects.sign("PUT", ["objects/ab"], 60), objects.sign("GET", ["objects/ab"], 60)

    assert httpx.put(put, content=b"data").status_code == 200
    assert httpx.get(get).content == b"data"
    assert httpx.put(get, content=b"other").status_code == 403
    gcs_bucket.service.clock = lambda: time.time() + 90
    assert httpx.get(get).status_code == 400


@slow
def test_a_login_that_cannot_sign_still_works_and_warns_once(gcs_bucket, monkeypatch, caplog):
    from google.oauth2.credentials import Credentials

    monkeypatch.setattr("google.auth.default", lambda scopes: (Credentials(access_token()), None))
    monkeypatch.setattr(bucket_objects, "_SIGN_AGAIN_AFTER", 0)
    objects = open_bucket("gs://team", Access(gcs_bucket.service.url, env={}))

    objects.write("a", b"data")

    assert [objects.sign("GET", ["a"], 60) for _ in range(2)] == [None, None]
    assert caplog.text.count("pass through the head") == 1
    assert gcs_bucket.contents == {"a": b"data"}


@pytest.mark.parametrize(
    "variables",
    [
        {"AWS_ENDPOINT_URL": "127.0.0.1:1"},
        {"AWS_ENDPOINT_URL": "http://127.0.0.1:1/a b"},
        {"AWS_REGION": "eu west"},
        {"AWS_ACCESS_KEY_ID": "hunter2\x01"},
        {"AWS_SESSION_TOKEN": "hunter2\nmore"},
    ],
)
def test_text_that_no_request_can_carry_is_refused_unquoted(variables):
    env = s3.KEYS | {"AWS_ENDPOINT_URL": "http://127.0.0.1:1"} | variables

    with pytest.raises(InvalidInput, match="is not valid") as refusal:
        open_bucket("s3://team", Access(env=env)).read("a")
    assert "hunter2" not in str(refusal.value)


@slow
def test_a_slow_upload_is_not_taken_for_a_silent_server():
    class Slow(BaseHTTPRequestHandler):
        def do_PUT(self):
            time.sleep(0.7)
            received.append(len(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response_only(200)
            self.send_header("ETag", '"1"')
            self.end_headers()

    received = []
    with HTTPServer(("127.0.0.1", 0), Slow) as server:
        threading.Thread(target=server.handle_request).start()
        access = Access(f"http://127.0.0.1:{server.server_port}", "auto", patience=0.2)

        open_bucket("s3://team", access).write("a", bytes(2**21))

    assert received == [2**21]
