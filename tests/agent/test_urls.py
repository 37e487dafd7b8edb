"""Inputs by URL, from a node through the head's code to a real S3 server, a fake of GCS and a web server."""

import asyncio
import gzip
import os
import threading
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from rayfleet.errors import FleetError, NotFound
from rayfleet_actors.agent.urls import fetching, filling
from rayfleet_actors.agent.urls.filling import Source, SourceChanged, fetch_source, list_source
from rayfleet_actors.head.artifacts import source_reader
from rigs import s3
from rigs.gcs import service_account_key
from rigs.sources import Site, head_with, sources_of
from rigs.waiting import until

pytestmark = pytest.mark.slow
LARGE = os.urandom(1_000_000)


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(fetching, "PAUSES", (0, 0))
    monkeypatch.setattr(fetching, "LONG_PAUSES", ())
    monkeypatch.setattr(filling, "RANGE_BYTES", 300_000)
    monkeypatch.setattr(source_reader, "PAGE_FILES", 2)


@contextmanager
def loop_in_thread():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield loop
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def source_at():
    async def made(url, env, head):
        return Source(url, env, head)

    def source_at(url, storage=None, env=None, head=None):
        head = head or head_with(sources_of(storage))
        return asyncio.run_coroutine_threadsafe(made(url, env or {}, head), loop).result()

    with loop_in_thread() as loop:
        yield source_at


@pytest.fixture(params=["s3", "gcs"])
def bucket(request):
    return request.getfixturevalue(f"{request.param}_bucket")


def listed(source):
    return list_source(source, threading.Event())


def fetched(source, folder, listing=None, **options):
    cancelled = options.pop("cancelled", threading.Event())
    content = Path(fetch_source(source, listing or listed(source), str(folder), cancelled, **options))
    if content.is_file():
        return content.read_bytes()
    paths = (path for path in content.rglob("*") if path.is_file() or not any(path.iterdir()))
    return {
        str(path.relative_to(content)): path.read_bytes() if path.is_file() else "folder" for path in paths
    }


@pytest.mark.parametrize("direct", [True, False])
def test_a_folder_or_one_object_arrives_whole(bucket, source_at, tmp_path, direct):
    files = {"a b+%20é?#": b"odd", "deep/er/large": LARGE, "empty": b"", "z.txt": b"text " * 1000}
    for name, data in files.items():
        bucket.put(f"data/{name}", data)
    bucket.put("data-2/other", b"not in it")
    source_at = partial(source_at, storage=bucket.setting | {"direct": direct})
    seen = []

    assert fetched(source_at(f"{bucket.url}/data/"), tmp_path / "1", progress=seen.append) == files
    assert fetched(source_at(f"{bucket.url}/data"), tmp_path / "2") == files
    assert fetched(source_at(f"{bucket.url}/data/deep/er/large"), tmp_path / "3") == LARGE
    assert seen[-1] == sum(map(len, files.values()))
    assert (tmp_path / "1/content/empty").stat().st_mode & 0o777 == 0o444
    with pytest.raises(NotFound, match=r"nothing at .*/dat\b"):
        listed(source_at(f"{bucket.url}/dat"))


def test_markers_of_folders_are_no_files_and_a_gzipped_object_comes_as_stored(
    gcs_bucket, source_at, tmp_path
):
    zipped = gzip.compress(LARGE)
    gcs_bucket.contents |= {"d/": b"", "d/full/": b"", "d/full/a": zipped, "d/full-2": b"x", "d/bare/": b""}
    gcs_bucket.service.gzipped.add("d/full/a")

    found = fetched(source_at("gs://team/d/", gcs_bucket.setting), tmp_path)

    assert found == {"full/a": zipped, "full-2": b"x", "bare": "folder"}


@pytest.mark.parametrize("keys", [["a/../../b"], ["a//b"], ["./a"], ["a", "a/b"]])
def test_keys_that_cannot_be_paths_are_refused_by_name(gcs_bucket, source_at, keys):
    gcs_bucket.contents |= {f"d/{key}": b"x" for key in keys}

    with pytest.raises(FleetError, match="rename") as refusal:
        listed(source_at("gs://team/d/", gcs_bucket.setting))
    assert keys[0] in str(refusal.value)


def test_only_what_has_changed_travels_again(s3_bucket, source_at, tmp_path):
    for name in ("same", "changed", "dropped", "tampered"):
        s3_bucket.put(f"d/{name}", LARGE if name == "same" else b"old")
    source = source_at(f"{s3_bucket.url}/d/", s3_bucket.setting)
    first = listed(source)
    fetched(source, tmp_path / "1", first)
    assert listed(source).version == first.version
    s3_bucket.put("d/changed", b"new")
    s3_bucket.client.delete_object(Bucket=s3_bucket.name, Key="d/dropped")
    (tmp_path / "1/content/tampered").chmod(0o600)
    (tmp_path / "1/content/tampered").write_bytes(b"bad")
    before = s3_bucket.downloaded

    found = fetched(source, tmp_path / "2", earlier=str(tmp_path / "1"))

    assert found == {"same": LARGE, "changed": b"new", "tampered": b"old"}
    assert s3_bucket.downloaded - before < 20_000
    assert listed(source).version != first.version


def test_a_broken_connection_is_gone_on_from(s3_bucket, source_at, tmp_path):
    s3_bucket.put("large", LARGE)
    source = source_at(f"{s3_bucket.url}/large", s3_bucket.setting)
    listing = listed(source)
    s3_bucket.break_after(600_000)

    assert fetched(source, tmp_path, listing) == LARGE


def test_an_object_that_changes_or_goes_meanwhile_fails_by_name(bucket, source_at, tmp_path):
    bucket.put("d/a", b"one")
    direct = source_at(f"{bucket.url}/d", bucket.setting)
    relayed = source_at(f"{bucket.url}/d", bucket.setting | {"direct": False})
    listing = listed(direct)

    for change in (lambda: bucket.put("d/a", b"two"), lambda: bucket.objects().delete(["d/a"])):
        change()
        with pytest.raises(SourceChanged, match="/d/a changed"):
            fetched(direct, tmp_path, listing)
    bucket.put("d/a", b"two")
    with pytest.raises(SourceChanged, match="/d/a changed"):
        fetched(relayed, tmp_path, listing)


def test_the_actions_own_keys_are_used_and_a_public_bucket_needs_none(s3_bucket, source_at, tmp_path):
    s3_bucket.put("a", b"private")
    keys = tmp_path / "keys"
    keys.write_text("".join(f"{name}={value}\n" for name, value in s3.STRANGER_KEYS.items()))
    source_at = partial(source_at, storage=s3_bucket.setting | {"credentials": str(keys)})

    assert fetched(source_at(f"{s3_bucket.url}/a", env=s3.READER_KEYS), tmp_path / "1") == b"private"
    assert fetched(source_at("s3://public/ready"), tmp_path / "2") == b"ready"
    with pytest.raises(FleetError, match="give the action AWS_ACCESS_KEY_ID"):
        listed(source_at(f"{s3_bucket.url}/a"))


def test_the_heads_keys_never_go_to_an_endpoint_that_the_action_names(s3_bucket, source_at):
    s3_bucket.put("a", b"private")

    with pytest.raises(FleetError, match=r"(?i)denied"):
        listed(source_at(f"{s3_bucket.url}/a", s3_bucket.setting, {"AWS_ENDPOINT_URL": s3_bucket.endpoint}))


def test_gcs_is_read_with_the_actions_key_by_a_fleet_that_has_no_google_login(
    gcs_bucket, source_at, tmp_path
):
    gcs_bucket.put("a", b"private")
    source = source_at("gs://team/a", env={"GOOGLE_SERVICE_ACCOUNT_KEY": service_account_key()})

    assert fetched(source, tmp_path) == b"private"


def test_a_link_that_has_expired_fails_nothing(gcs_bucket, source_at, tmp_path):
    gcs_bucket.put("a", b"data")
    source = source_at("gs://team/a", gcs_bucket.setting)
    listing = listed(source)
    gcs_bucket.service.refuse("GET", 400, "ExpiredToken", times=1)

    assert fetched(source, tmp_path, listing) == b"data"


def test_a_listing_begins_again_when_the_head_restarts(gcs_bucket, source_at):
    gcs_bucket.contents |= {f"d/{number}": b"x" for number in range(5)}
    heads = [sources_of(gcs_bucket.setting), sources_of(gcs_bucket.setting)]

    class Restarting:
        async def list_source(self, url, keys, cursor):
            head = heads.pop() if len(heads) > 1 else heads[0]
            return await head.list_source(url, keys, cursor)

    files = listed(source_at("gs://team/d", head=head_with(Restarting()))).files

    assert [file.name for file in files] == list("01234")


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("has_version", [True, False])
def test_a_link_is_fetched_through_breaks_from_any_kind_of_server(
    source_at, tmp_path, has_ranges, has_version
):
    with Site(LARGE, has_ranges=has_ranges, has_version=has_version) as site:
        source = source_at(f"{site.url}/file?signature=1")
        listing = listed(source)
        site.breaks = [100_000, 150_000]

        assert fetched(source, tmp_path, listing) == LARGE
        assert listing.is_file and listing.size == len(LARGE)
        assert (listed(source).version == listing.version) == has_version
        if has_ranges and has_version:
            assert site.sent < len(LARGE) + 10


def test_a_cancelled_fetch_ends_though_the_server_is_silent_and_keeps_its_finished_ranges(
    source_at, tmp_path
):
    cancelled = threading.Event()
    with Site(LARGE) as site:
        source = source_at(f"{site.url}/file")
        listing = listed(source)
        site.silent_from = 900_000

        def cancel_after_three_ranges():
            until(lambda: len(list(tmp_path.glob("drafts/*-*"))) == 3)
            cancelled.set()

        threading.Thread(target=cancel_after_three_ranges).start()
        with pytest.raises(FleetError, match="cancelled"):
            fetched(source, tmp_path, listing, cancelled=cancelled)
        site.silent_from = None
        site.sent = 0

        assert fetched(source, tmp_path, listing) == LARGE
        assert site.sent == 100_000
