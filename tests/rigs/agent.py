"""A real NodeAgent, driven as the scheduler drives it, for tests that are plain functions."""

import asyncio
import hashlib
import io
import itertools
import random
import re
import socket
import tarfile
import tempfile
import threading
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psutil
import uvloop

from rayfleet.errors import Conflict, FleetError, NotFound, Unavailable
from rayfleet.protocol.catalog import CardOffer, NodeType
from rayfleet.protocol.views import SliceView
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.settings import FleetSettings
from rayfleet.storage.manifests import Manifest
from rayfleet.storage.scanning import scan
from rayfleet.storage.snapshots import merged
from rayfleet.storage.uploading import upload
from rayfleet_actors.agent.node import NodeAgent
from rayfleet_actors.agent.teardown import teardown
from rayfleet_actors.head.artifacts.environments import Builders
from rayfleet_actors.protocol.environments import EnvironmentOffer
from rayfleet_actors.protocol.messages import (
    AgentConfig,
    AttemptKey,
    Launch,
    Orders,
    StaleSession,
    StreamTarget,
)
from rigs.repository import MemoryRepository, write_files
from rigs.waiting import until

SIMULATED = NodeType("test", 8, 16384, (CardOffer("T4", 16384),) * 2, simulated=True)
_LAUNCH_FIELDS = (
    "slices",
    "whole_cards",
    "submitter",
    "same_container",
    "replica",
    "lease",
    "snapshot",
    "keepsake",
)


def tar_of(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(text.encode()), 0o755
            archive.addfile(member, io.BytesIO(text.encode()))
    return buffer.getvalue()


class MemoryHead:
    """The head's calls, over a repository in memory whose bytes travel by HTTP."""

    def __init__(self):
        self.code = {}
        self.repository = MemoryRepository()
        self.snapshots = {}  # the latest of each action
        self.saved = defaultdict(list)  # all of each action
        self.down = False
        self.refusals = self.code_reads = 0
        self.before_put = lambda: None
        self.environments = {}  # the tree of each, by its key and the node type that it is for, if any
        self._builders = Builders()
        self._serving = ExitStack()
        self._url = None

    def close(self):
        self._serving.close()

    def upload(self, files):
        """Store files as code."""
        data = tar_of(files)
        digest = hashlib.sha256(data).hexdigest()
        self.code[f"sha256:{digest}"] = self.repository.objects[digest] = data
        return f"sha256:{digest}"

    def store(self, files):
        """Store a folder, or a mapping of names to contents, and give the tree."""
        with tempfile.TemporaryDirectory() as scratch:
            folder = write_files(Path(scratch), files) if isinstance(files, dict) else files
            return upload(scan(folder), self.repository).tree

    def manifest_of(self, snapshot):
        return Manifest.load(self.repository.objects[self.repository.trees[snapshot.tree]])

    def files_in(self, snapshot):
        """The contents of a snapshot's files, as `get` lays them out."""
        objects = self.repository.objects
        return {
            entry.path: b"".join(objects[each.object][each.offset :][: each.size] for each in entry.pieces)
            for entry in merged(self.manifest_of(snapshot)).entries
            if entry.kind == "file"
        }

    def _url_of(self, name):
        self._url = self._url or self._serving.enter_context(web_server(self._serve))
        return f"{self._url}/{name}"

    def _serve(self, request):
        name = request.path[1:]
        try:
            if request.command == "PUT":
                self.before_put()
                self.repository.put(name, request.body)
                return 200, b""
            if span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("Range", "")):
                size = int(span[2]) + 1 - int(span[1]) if span[2] else None
                return 206, self.repository.get(name, int(span[1]), size)
            return 200, self.repository.get(name)
        except FleetError as error:
            return {NotFound: 404, Unavailable: 503}.get(type(error), 400), str(error).encode()

    async def find_tree(self, tree):
        self._check_up()
        return self.repository.find(tree)

    async def offer_objects(self, sizes):
        self._check_up()
        return {name: self._url_of(name) for name in self.repository.missing(sizes)}

    async def locate_objects(self, objects):
        self._check_up()
        if not self.repository.objects.keys() >= set(objects):
            raise NotFound("No such object.")
        self.code_reads += sum(f"sha256:{name}" in self.code for name in objects)
        return {name: self._url_of(name) for name in objects}

    async def commit_tree(self, manifest):
        self._check_up()
        self.repository.commit(manifest)

    async def save_snapshot(self, key, snapshot):
        self._check_up()
        if snapshot.tree not in self.repository.trees:
            raise Conflict("No such tree.")
        before = self.snapshots.get(key.action)
        if not before or (snapshot.attempt, snapshot.sequence) > (before.attempt, before.sequence):
            self.snapshots[key.action] = snapshot
            self.saved[key.action].append(snapshot)

    async def read_small_code(self, digest, most_bytes):
        self._check_up()
        content = self.repository.objects.get(digest.removeprefix("sha256:"))
        if content is None or len(content) > most_bytes:
            return None
        self.code_reads += 1
        return content

    async def claim_environment(self, claim):
        self._check_up()
        for scope in (None, claim.node_type):
            if tree := self.environments.get((claim.key, scope)):
                return EnvironmentOffer(tree)
        return EnvironmentOffer(may_build=self._builders.may_build(claim, time.time()))

    async def release_environment(self, claim, for_all):
        self._check_up()
        self._builders.release(claim, for_all, time.time())

    async def make_room_for_environment(self, size):
        self._check_up()

    offer_environment_objects = offer_objects
    commit_environment_tree = commit_tree

    async def keep_environment(self, claim, tree, for_its_type):
        await self.release_environment(claim, for_all=False)
        if tree not in self.repository.trees:
            raise Conflict("No such tree.")
        self.environments.setdefault((claim.key, claim.node_type if for_its_type else None), tree)

    async def forget_environment(self, tree):
        self._check_up()
        self.environments = {key: kept for key, kept in self.environments.items() if kept != tree}

    def files_of(self, action):
        return self.files_in(self.snapshots[action])

    def _check_up(self):
        if self.down:
            self.refusals += 1
            raise Unavailable("The scheduler is restarting.")


class Node:
    """A context manager. Keywords are `provider.fleet`'s; `defaults` go into every action."""

    def __init__(self, state, *, node_type=SIMULATED, local_cloud=True, defaults=None, ips=(), **fleet):
        self.state, self.head, self.defaults = state, MemoryHead(), defaults or {}
        self.config = AgentConfig("test", "node-1", node_type, FleetSettings.parse(fleet), local_cloud, *ips)
        self.statuses, self.history = {}, defaultdict(list)
        self.logs, self.offsets = defaultdict(bytes), {}
        self.agent = self.status = self.survey = None
        self._closes_head = True
        self._numbers = itertools.count()
        self._loop = uvloop.new_event_loop()  # as in a Ray actor
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)

    def __enter__(self):
        self._thread.start()
        self.start_agent()
        return self

    def __exit__(self, *_):
        self.close_agent()
        self.call(self._loop.shutdown_default_executor())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
        if self._closes_head:
            self.head.close()
        assert teardown(self.state) == []

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)

    def beside(self, state, **options):
        """Another node with the same head, to be entered like this one."""
        other = Node(state, defaults=self.defaults, **options)
        other.config = replace(other.config, node_id=state.name)
        other.head = self.head
        other._closes_head = False
        other._numbers = self._numbers
        return other

    def start_agent(self):
        self.agent, self.session = NodeAgent(self.config, self.head, self.state), str(next(self._numbers))
        self.call(self.agent.start())
        self.statuses = {}
        self._take(self.call(self.agent.attach(self.session, dict(self.offsets))))
        self._polling = asyncio.run_coroutine_threadsafe(self._poll(self.agent, self.session), self._loop)

    def close_agent(self):
        self.call(self.agent.close())
        self._polling.result(60)

    async def _poll(self, agent, session):
        with suppress(StaleSession):
            while True:
                self._take(await agent.poll(session, 30))
                await asyncio.sleep(0)

    def _take(self, report):
        for chunk in report.logs:
            assert chunk.offset >= self.offsets.get(chunk.key, 0), "a part of the log came twice"
            assert chunk.key not in self.statuses or self.statuses[chunk.key].phase != "ended"
            self.logs[chunk.key] += chunk.data
            self.offsets[chunk.key] = chunk.offset + len(chunk.data)
        for status in report.attempts:
            self.history[status.key].append(status)
            self.statuses[status.key] = status
        self.status = report.node or self.status
        self.survey = report.survey or self.survey

    def slice(self, mib, card=0):
        return SliceView(uuid=self.status.cards[card].uuid, index=card, memory_mib=mib)

    def order(self, command=None, *, key=None, secrets=None, **fields):
        """A Launch. Keywords are its own fields or the action's; `secrets` holds the values.

        `inputs` is a list of Input.
        """
        own = {"slices": []} | {name: fields.pop(name) for name in _LAUNCH_FIELDS if name in fields}
        own["user"] = fields.pop("owner", None)  # the field `user` is a container's
        if isinstance(fields.get("inputs"), list):
            own["inputs"] = fields["inputs"]
            fields["inputs"] = {
                each.name: each.url or f"tree:{each.tree or '0' * 64}" for each in own["inputs"]
            }
        spec = ActionSpec.parse({"command": command, **self.defaults, **fields})
        key = key or AttemptKey(f"action-{next(self._numbers)}", 1)
        return Launch(key, spec, cpus=spec.cpus or 1, secrets=secrets or {}, **own)

    def apply(self, **orders):
        self.call(self.agent.apply(self.session, Orders(**orders)))

    def launch(self, command=None, **fields):
        self.apply(launch=[launch := self.order(command, **fields)])
        return launch.key

    def wait(self, key, condition, what="a status"):
        def met():
            status = self.statuses.get(key)
            if status and status.phase == "ended":
                assert condition(status), f"it ended first: {status}\n{self.log(key)}"
            return status if status and condition(status) else None

        return until(met, f"{what} of {key}", every=0.005)

    def running(self, key):
        return self.wait(key, lambda status: status.phase == "running", "the start")

    def ended(self, key):
        return self.wait(key, lambda status: status.phase == "ended", "the end")

    def printed(self, key, text):
        return self.wait(key, lambda _: text in self.log(key), f"{text!r} in the log")

    def run(self, command=None, **fields):
        return self.ended(self.launch(command, **fields))

    def output(self, command=None, **fields):
        status = self.run(command, **fields)
        assert (status.outcome, status.exit_code) == ("exited", 0), f"{status}\n{self.log(status.key)}"
        return self.log(status.key)

    def stop(self, key):
        self.apply(stop=[key])
        return self.ended(key)

    def log(self, key):
        return self.logs[key].decode(errors="replace")

    def talk(self, key, send=b"", **target):
        """Through a stream, to its end: what came as output and as errors, and the exit code."""
        stream, out, err = self.call(self.agent.open_stream(key, StreamTarget(**target))), b"", b""
        for data in dict.fromkeys([send, b""]):
            self.call(self.agent.write_stream(stream, data))
        while True:
            piece = self.call(self.agent.read_stream(stream, 30))
            out, err = out + piece.out, err + piece.err
            if piece.closed:
                self.call(self.agent.close_stream(stream))
                return out, err, piece.exit_code


def unique_sleep():
    """A command that no other process on the machine has."""
    return f"sleep {random.SystemRandom().randrange(10**8, 10**9)}"


def pids_of(command):
    """Containers' processes too, as they are this machine's."""
    wanted = "".join(f"{word}\0" for word in command.split()).encode()
    found = []
    for pid in psutil.pids():  # not process_iter, which is several times slower, and this is polled
        with suppress(OSError), open(f"/proc/{pid}/cmdline", "rb", buffering=0) as file:
            if file.read() == wanted:
                found.append(pid)
    return found


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def web_server(answer):
    """Yields its URL. `answer(request)` gives a status and a body; the request has its `body` read."""

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length") or 0))
            status, body = answer(self)
            self.send_response(status)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body if self.command != "HEAD" else b"")

        do_GET = do_PUT = do_POST = do_HEAD = respond

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
