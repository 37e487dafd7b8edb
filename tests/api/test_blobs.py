import asyncio
import hashlib
import os
import shutil
from types import SimpleNamespace

import pytest

from rayfleet.errors import Conflict, StoreError
from rayfleet.specs.settings import FleetSettings
from rayfleet_actors.head.artifacts.blobs import Blobs
from rayfleet_actors.protocol.messages import CHUNK_BYTES, AttemptKey

FIRST, SECOND = AttemptKey("train", 1), AttemptKey("train", 2)


def blobs_in(folder, **settings):
    return Blobs(folder, FleetSettings.parse(settings))


def write(blobs, key, data, offset=0, last=True):
    asyncio.run(blobs.write_outputs(key, offset, data, last))


def read(blobs):
    data = b""
    while part := asyncio.run(blobs.read_outputs("train", len(data))):
        assert len(part) <= CHUNK_BYTES
        data += part
    return data


def bytes_on_disk(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def test_outputs_are_replaced_only_by_whole_ones_and_repeated_parts_do_no_harm(tmp_path):
    blobs = blobs_in(tmp_path)
    write(blobs, FIRST, b"old")
    for _ in range(2):
        write(blobs, SECOND, b"ne", last=False)
    assert read(blobs) == b"old"

    blobs = blobs_in(tmp_path)
    with pytest.raises(Conflict, match="missing"):
        write(blobs, SECOND, b"w", offset=5)
    for _ in range(2):
        write(blobs, SECOND, b"w", offset=2)
    assert read(blobs) == read(blobs_in(tmp_path)) == b"new"
    assert bytes_on_disk(tmp_path) == 3


def test_a_replaced_attempt_cannot_overwrite_later_outputs(tmp_path):
    blobs = blobs_in(tmp_path)
    write(blobs, SECOND, b"new")
    write(blobs, FIRST, b"stale")
    assert read(blobs) == b"new"


def test_outputs_never_take_the_last_of_the_disk_from_the_store(tmp_path, monkeypatch):
    blobs = blobs_in(tmp_path)
    write(blobs, FIRST, b"old")
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
    with pytest.raises(StoreError, match="nearly full"):
        write(blobs, SECOND, b"new")
    assert read(blobs) == b"old"


def test_code_is_pruned_once_it_is_both_unused_and_old(tmp_path):
    blobs = blobs_in(tmp_path)

    def upload(content):
        async def parts():
            yield content

        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        asyncio.run(blobs.write_code(digest, parts()))
        return digest

    used, unused = upload(b"used"), upload(b"unused")
    for file in tmp_path.rglob("*.tar.gz"):
        os.utime(file, (0, 0))
    fresh = upload(b"fresh")

    blobs.prune_code({used, "https://example.com/code.zip"})

    assert [blobs.has_code(digest) for digest in (used, unused, fresh)] == [True, False, True]
    assert asyncio.run(blobs.read_code(used, 1)) == b"sed"


@pytest.fixture(params=["s3", "gs"])
def bucket(request, monkeypatch):
    """Does not exist until `make()`."""
    if request.param == "gs":
        from rigs.gcs import FakeGcs

        with FakeGcs() as gcs:
            yield SimpleNamespace(
                url="gs://team/runs",
                make=lambda: gcs.buckets.update(team={}),
                names=lambda: list(gcs.buckets["team"]),
            )
        return
    import boto3
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    s3 = boto3.client("s3", "us-east-1")
    yield SimpleNamespace(
        url="s3://team/runs",
        make=lambda: s3.create_bucket(Bucket="team"),
        names=lambda: [entry["Key"] for entry in s3.list_objects_v2(Bucket="team").get("Contents", ())],
    )
    server.stop()


@pytest.mark.slow
def test_outputs_move_to_the_bucket_as_soon_as_it_takes_them(tmp_path, bucket, caplog):
    blobs = blobs_in(tmp_path, storage=bucket.url)
    write(blobs, FIRST, b"early")
    assert read(blobs) == b"early"
    assert "stay on the head" in caplog.text

    async def catch_up():
        mover = asyncio.create_task(blobs.move_to_storage())
        async with asyncio.timeout(60):
            while list(tmp_path.rglob("*.tar")):
                await asyncio.sleep(0.02)
        mover.cancel()

    bucket.make()
    asyncio.run(catch_up())
    assert read(blobs) == b"early"

    large = os.urandom(17 * 2**20)
    write(blobs, SECOND, large)
    assert bytes_on_disk(tmp_path) < 100
    assert [name.startswith("runs/train/attempt-2-") for name in bucket.names()] == [True]
    assert read(blobs_in(tmp_path, storage=bucket.url)) == large

    asyncio.run(blobs.drop_outputs(["train"]))
    assert (bucket.names(), blobs.has_outputs("train")) == ([], False)
