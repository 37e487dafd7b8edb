"""A real S3 server, SeaweedFS, that checks every signature. It listens on loopback and reports to nobody.

Tests take the fixture `s3_bucket`. A script writes:

    with S3Server(folder) as server, server.bucket() as bucket: ...
"""

import json
import os
import pwd
import select
import socket
import socketserver
import subprocess
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, Self

import pytest

from rayfleet.specs.storage import StorageSettings
from rayfleet.storage.bucket_objects import BucketObjects
from rayfleet.storage.connections import Access
from rayfleet.storage.opening import open_bucket
from rigs.needs import need

_CACHE = os.environ.get("XDG_CACHE_HOME") or Path(pwd.getpwuid(os.getuid()).pw_dir, ".cache")
PROGRAMS = Path(os.environ.get("RAYFLEET_DATA_RIG") or Path(_CACHE, "rayfleet/data-rig"), "bin")

# The keys that every test has in its environment may do anything.
KEYS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing"}
# These may only read and list.
READER_KEYS = {"AWS_ACCESS_KEY_ID": "reader", "AWS_SECRET_ACCESS_KEY": "reader-secret"}
# The server knows these, and allows them nothing.
STRANGER_KEYS = {"AWS_ACCESS_KEY_ID": "stranger", "AWS_SECRET_ACCESS_KEY": "stranger-secret"}
PUBLIC_BUCKET = "public"  # anyone may read and list it
_PARTS = ("s3", "master", "volume", "filer")


def _identity(keys: dict[str, str], *actions: str) -> dict[str, Any]:
    pair = {"accessKey": keys["AWS_ACCESS_KEY_ID"], "secretKey": keys["AWS_SECRET_ACCESS_KEY"]}
    return {"name": keys["AWS_ACCESS_KEY_ID"], "credentials": [pair], "actions": actions}


_IDENTITIES = [
    _identity(KEYS, "Admin", "Read", "List", "Tagging", "Write"),
    _identity(READER_KEYS, "Read", "List"),
    _identity(STRANGER_KEYS, "Read:nothing"),
    {"name": "anonymous", "actions": [f"Read:{PUBLIC_BUCKET}", f"List:{PUBLIC_BUCKET}"]},
]


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


class S3Server:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        (self._folder / "s3.json").write_text(json.dumps({"identities": _IDENTITIES}))
        names = [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
        ports = dict(zip(names, _free_ports(len(names)), strict=True))
        self._ports = ports
        self.port = ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        command = [
            *("setpriv", "--pdeathsig=KILL", PROGRAMS / "weed", "-logtostderr", "server", "-dir=."),
            *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.ip.bind=127.0.0.1", "-master.telemetry=false"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.iam=false"),
            *("-s3.localSocket=s3.socket", "-filer.localSocket=filer.socket"),
            *("-master.peers=none", "-master.volumeSizeLimitMB=1024", "-volume.max=10000"),
            *("-volume.minFreeSpace=64MiB", "-volume.preStopSeconds=0"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]
        # It would take AWS_ACCESS_KEY_ID as one more identity, so it gets almost no environment.
        env = {"PATH": os.environ["PATH"], "HOME": str(self._folder), "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"}
        with (self._folder / "log").open("ab") as log:
            self._process = subprocess.Popen(command, cwd=self._folder, env=env, stdout=log, stderr=log)
        try:
            self.client = _client(self.endpoint)
            self._await_writes()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._process.kill()
        self._process.wait()
        for part in _PARTS:  # it puts these in /tmp, whatever it is told
            Path(f"/tmp/seaweedfs-{part}-grpc-{self._ports[f'{part}.port.grpc']}.sock").unlink(
                missing_ok=True
            )

    def _await_writes(self) -> None:
        deadline = time.monotonic() + 120
        while self._process.poll() is None and time.monotonic() < deadline:
            with suppress(Exception):
                self.client.create_bucket(Bucket=PUBLIC_BUCKET)
            with suppress(Exception):
                # After its very first write, the server stalls all others until it is 15 seconds old.
                for _ in range(2):
                    self.client.put_object(Bucket=PUBLIC_BUCKET, Key="ready", Body=b"ready")
                return
            time.sleep(0.1)
        raise RuntimeError(f"SeaweedFS did not start:\n{(self._folder / 'log').read_text()[-3000:]}")

    @contextmanager
    def bucket(self, *, relayed: bool = True) -> Iterator["Bucket"]:
        """Make an empty bucket. A benchmark leaves out the relay, which counts and cuts but costs time."""
        name = f"bucket-{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        with _Relay(self.port) as relay:
            threading.Thread(target=relay.serve_forever, args=(0.02,), daemon=True).start()
            try:
                yield Bucket(name, relay.endpoint if relayed else self.endpoint, self.client, relay)
            finally:
                relay.is_cut = True
                relay.shutdown()
                with suppress(Exception):
                    self.client.delete_bucket(Bucket=name)


def _client(endpoint: str) -> Any:
    import botocore.config
    import botocore.session

    return botocore.session.Session().create_client(
        "s3",
        region_name="us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=KEYS["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=KEYS["AWS_SECRET_ACCESS_KEY"],
        config=botocore.config.Config(retries={"total_max_attempts": 1}, signature_version="s3v4"),
    )


class Bucket:
    def __init__(self, name: str, endpoint: str, client: Any, relay: "_Relay") -> None:
        self.name = name
        self.url = f"s3://{name}"
        self.endpoint = endpoint
        self.client = client  # boto's, which is neither counted nor cut off
        self.env = KEYS | {"AWS_ENDPOINT_URL": endpoint}
        self.setting = {"url": f"{self.url}/fleet", "endpoint": endpoint}  # for `fleet.storage`
        self.storage = StorageSettings.parse(self.setting)
        self._relay = relay

    def objects(self, prefix: str = "") -> BucketObjects:
        return open_bucket(f"{self.url}/{prefix}", Access(env=self.env))

    def put(self, key: str, data: bytes) -> None:
        self.client.put_object(Bucket=self.name, Key=key, Body=data)

    def get(self, key: str) -> bytes:
        return bytes(self.client.get_object(Bucket=self.name, Key=key)["Body"].read())

    def keys(self, prefix: str = "") -> list[str]:
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return sorted(found["Key"] for page in pages for found in page.get("Contents", []))

    @property
    def uploaded(self) -> int:
        """The bytes that the server was sent, with those of HTTP itself."""
        return self._relay.uploaded

    @property
    def downloaded(self) -> int:
        return self._relay.downloaded

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Break every connection, and each new one, until the block ends."""
        self._relay.is_cut = True
        try:
            yield
        finally:
            self._relay.is_cut = False

    def break_after(self, size: int) -> None:
        """Break, once, the connection that carries the byte this far from now, in either direction."""
        self._relay.break_at = self.uploaded + self.downloaded + size


class _Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 256

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.endpoint = f"http://127.0.0.1:{self.server_address[1]}"
        self.uploaded = self.downloaded = 0
        self.is_cut = False
        self.break_at: int | None = None
        self._port = port
        self._counting = threading.Lock()

    def finish_request(self, request: Any, client_address: Any) -> None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self._port)) as server:
            other_end = {request: server, server: request}
            waiting = select.poll()
            by_number = {end.fileno(): end for end in other_end}
            for end in other_end:
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                waiting.register(end, select.POLLIN)
            while not self.is_cut:
                for number, _ in waiting.poll(200):
                    source = by_number[number]
                    data = source.recv(2**18)
                    if not data or not self._passes(len(data), is_upload=source is request):
                        return
                    other_end[source].sendall(data)

    def _passes(self, size: int, *, is_upload: bool) -> bool:
        with self._counting:
            if self.is_cut:
                return False
            if self.break_at is not None and self.uploaded + self.downloaded + size > self.break_at:
                self.break_at = None
                return False
            if is_upload:
                self.uploaded += size
            else:
                self.downloaded += size
            return True


@pytest.fixture(scope="session")
def s3_server(tmp_path_factory: pytest.TempPathFactory) -> Iterator[S3Server]:
    need((PROGRAMS / "weed").exists(), "SeaweedFS; run scripts/install-rigs")
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        yield server


@pytest.fixture
def s3_bucket(s3_server: S3Server) -> Iterator[Bucket]:
    with s3_server.bucket() as bucket:
        yield bucket
