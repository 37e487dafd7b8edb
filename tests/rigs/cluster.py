"""A real Ray cluster on the local cloud, brought up by stock `ray up` in a home of its own."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import yaml

from rayfleet.formats import connection
from rayfleet_provider import setup
from rayfleet_provider.node.processes import kill_all, mark_of, marked_processes


def example(name="demo", *, fleet=None, types=None, **fields):
    """The example file as a dict. `types` maps names to worker types, replacing `small` and `big`."""
    config = {**yaml.safe_load(setup.example()), "cluster_name": name, **fields}
    if types is not None:
        all_types = {"head": config["available_node_types"]["head"], **types}
        config["available_node_types"] = {
            name: {"resources": {}, **entry} for name, entry in all_types.items()
        }
        config["provider"]["fleet"] = {}
    config["provider"]["fleet"].update(fleet or {})
    return config


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@dataclass(frozen=True)
class Node:
    id: str
    type: str
    head: bool
    stopped: bool
    state: Path  # RAYFLEET_STATE_DIR
    logs: Path  # Ray's
    mark: int

    def processes(self, title=""):
        """As psutil's, actions included; only those whose command line contains `title`."""
        found = []
        for process in marked_processes(self.mark):
            with contextlib.suppress(Exception):
                if title in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill(self):
        """Lose the machine: a worker is then gone from the cloud, a head waits for `ray up`."""
        kill_all(self.processes)

    def kill_one(self, title):
        """Kill the only process with this title, and return it."""
        (process,) = self.processes(title)
        process.kill()
        return process


class Terminal:
    """Runs commands as a user would, in a home of their own."""

    def __init__(self, home, env=None):
        self.home = home
        self.prefix = []  # of every command
        self.env = {
            **os.environ,
            "HOME": str(home),
            "RAYFLEET_HOME": str(home / ".rayfleet"),
            "TMPDIR": str(home),  # Ray caches prepared files there
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            **(env or {}),
        }

    def run(self, *command, check=True, timeout=300, env=None, **options):
        options.setdefault("cwd", self.home)
        if "input" not in options:
            options.setdefault("stdin", subprocess.DEVNULL)
        done = subprocess.run(
            [str(part) for part in (*self.prefix, *command)],
            env={**self.env, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
            **options,
        )
        failure = f"{command} exited with {done.returncode}\n{done.stdout[-5000:]}\n{done.stderr[-5000:]}"
        assert done.returncode == 0 or not check, failure
        return done

    def rayfleet(self, *arguments, **options):
        return self.run("rayfleet", *arguments, **options)


class Cluster(Terminal):
    def __init__(self, config, home, env=None):
        super().__init__(home, env)
        self.write(config)

    def write(self, config):
        """Change the cluster file, for the next `up`. `config` is a dict or a file."""
        text = yaml.safe_dump(config) if isinstance(config, dict) else Path(config).read_text()
        self.config = yaml.safe_load(text)
        self.name = self.config["cluster_name"]
        self.file = self.home / f"{self.name}.yaml"
        self.file.write_text(text)
        self.folder = self.home / ".rayfleet" / "clusters" / self.name

    def ray(self, *arguments, **options):
        return self.run("ray", *arguments, **options)

    def rayfleet(self, *arguments, env=None, **options):
        env = {"RAYFLEET_CLUSTER": str(self.file), **(env or {})}
        return super().rayfleet(*arguments, env=env, **options)

    def exec(self, command, **options):
        """The output of `ray exec`."""
        return self.ray("exec", self.file, command, **options).stdout

    def job(self, *command, working_dir=None, **options):
        """The output of `ray job submit`."""
        flags = ["--working-dir", working_dir] if working_dir else []
        return self.ray(
            "job", "submit", "--address", self.dashboard, *flags, "--", *command, **options
        ).stdout

    def up(self, *flags, **options):
        return self.ray("up", "--yes", self.file, *flags, **options)

    def down(self, **options):
        return self.ray("down", "--yes", self.file, **options)

    @property
    def connection(self):
        with mock.patch.dict(os.environ, RAYFLEET_HOME=self.env["RAYFLEET_HOME"]):
            return connection.by_name(self.name)

    @property
    def dashboard(self):
        """Ray's, for `ray job submit --address`."""
        return f"http://127.0.0.1:{self.connection.dashboard_port}"

    def nodes(self):
        """The local cloud's machines, oldest first."""
        records = []
        for file in self.folder.glob("nodes/*/node.json"):
            with contextlib.suppress(FileNotFoundError):
                records.append(json.loads(file.read_text()))
        return [
            Node(
                id=record["id"],
                type=record["tags"]["ray-user-node-type"],
                head=record["tags"]["ray-node-type"] == "head",
                stopped=record["stopped"],
                state=self.folder / "nodes" / record["id"] / "state",
                logs=Path(record["temp"]) / "ray" / "session_latest" / "logs",
                mark=mark_of(self.name, record["id"]),
            )
            for record in sorted(records, key=lambda record: record["launched_at"])
        ]

    @property
    def head(self):
        return next(node for node in self.nodes() if node.head)

    def workers(self):
        return [node for node in self.nodes() if not node.head]

    def out_of_capacity(self, *type_names):
        """For these types and no others. A refusal is remembered for `provider.shortage_memory`."""
        (self.folder / "out_of_capacity").write_text("\n".join(type_names))

    @contextlib.contextmanager
    def shortage(self, *type_names):
        self.out_of_capacity(*type_names)
        try:
            yield
        finally:
            self.out_of_capacity()

    def log_tails(self, size=2500):
        files = [
            file
            for node in self.nodes()
            for pattern in ("monitor.*", "worker-*.err")
            for file in node.logs.glob(pattern)
        ]
        return "\n".join(f"==> {file} <==\n{file.read_text(errors='replace')[-size:]}" for file in files)

    def demolish(self):
        """`ray down`, and by force whatever that leaves."""
        try:
            if self.nodes():
                self.down(check=False, timeout=120, env={"RAYFLEET_FORCE_DOWN": "1"})
        finally:
            for node in self.nodes():
                node.kill()
                shutil.rmtree(node.logs.parents[2], ignore_errors=True)


@contextlib.contextmanager
def temporary_home():
    """In it, `rayfleet.connect(file)` in this process finds the clusters of that home."""
    home = Path(tempfile.mkdtemp(prefix="home-"))
    try:
        with mock.patch.dict(os.environ, RAYFLEET_HOME=str(home / ".rayfleet")):
            yield home
    finally:
        shutil.rmtree(home, ignore_errors=True)


@contextlib.contextmanager
def local_cluster(config=None, *, env=None, home=None, up=True):
    """`config` is a dict or a file; by default the example. With `up=False`, bring it up your own way."""
    with contextlib.nullcontext(home) if home else temporary_home() as home:
        cluster = Cluster(config or example(), home, env)
        try:
            if up:
                cluster.up()
            yield cluster
        except BaseException:
            with contextlib.suppress(OSError):
                print(cluster.log_tails())
            raise
        finally:
            cluster.demolish()
