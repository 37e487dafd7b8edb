import contextlib
import fcntl
import json
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from rayfleet.formats.connection import cluster_folder
from rayfleet.specs.fields import FieldPath, InvalidFields
from rayfleet.specs.units import MIB
from rayfleet.storage.files import private_folder, replace_file
from rayfleet_provider import tags as tag
from rayfleet_provider.cloud import Cloud, Config, Instance, Offering, State, Tags
from rayfleet_provider.clouds.local import ports
from rayfleet_provider.clouds.local.runner import LocalRunner
from rayfleet_provider.clouds.local.shell import LOOPBACK, LocalShell
from rayfleet_provider.clouds.machines import MachineConfig
from rayfleet_provider.errors import BadConfig, CloudError, InstanceNotFound, NoCapacity
from rayfleet_provider.node.commands import end_node
from rayfleet_provider.node.processes import bears, mark_of

_FORMAT = 1
_FILES_ON_THE_HEAD = {"kubernetes": ["kubeconfig"], "listen": ["cert", "key"]}  # under `fleet`
_LONGEST_TEMP_FOLDER = 16  # characters: Ray's sockets lie deep below it, and a socket's path holds 107


class LocalConfig(MachineConfig):
    out_of_capacity: bool = False
    spot: bool = False


class LocalCloud(Cloud):
    rented = False
    needs_installation = False

    def __init__(self, provider: Config, cluster_name: str) -> None:
        super().__init__(provider, cluster_name)
        self._root = cluster_folder(cluster_name).absolute()

    @classmethod
    def check(cls, cluster: Config) -> None:
        problems: list[tuple[FieldPath, str]] = []
        for name, entry in cluster["available_node_types"].items():
            at = ("available_node_types", name, "node_config")
            config = LocalConfig.parse(entry["node_config"], at)
            is_head = name == cluster["head_node_type"]
            if config.gpus and (config.simulated_gpus or not is_head or entry.get("max_workers")):
                problem = "only the head can have this machine's real cards, and then no others"
                problems.append(((*at, "gpus"), f"{problem}; use simulated_gpus"))
        if (cluster.get("docker") or {}).get("container_name"):
            problems.append((("docker",), "the local cloud runs Ray outside containers; remove this section"))
        for target, source in (cluster.get("file_mounts") or {}).items():
            if os.path.isabs(target) and Path(target) != Path(source).expanduser().absolute():
                problem = "would overwrite that path on this machine; use one under ~/, the node's own home"
                problems.append((("file_mounts", target), problem))
        if problems:
            raise InvalidFields(problems)

    def prepare_for_head(self, cluster: Config) -> Config:
        """The head is this machine, but has another home and working folder."""
        fleet = cluster["provider"].get("fleet") or {}
        for name, keys in _FILES_ON_THE_HEAD.items():
            if isinstance(section := fleet.get(name), dict):
                section |= {
                    key: str(Path(section[key]).expanduser().absolute()) for key in keys if section.get(key)
                }
        return cluster

    def describe(self, node_config: Config) -> Offering:
        config = LocalConfig.parse(node_config)
        return Offering(
            cpus=len(os.sched_getaffinity(0)) if config.cpus is None else config.cpus,
            memory_mib=config.memory or psutil.virtual_memory().total // MIB,
            cards=config.cards(),
            simulated=bool(config.simulated_gpus),
            spot=config.spot,
        )

    def zones(self, node_config: Config) -> Sequence[str]:
        return ("local",)

    def launch(self, node_config: Config, tags: Tags, count: int, *, zone: str, key: str) -> list[Instance]:
        self.calls["launch"] += 1
        config = LocalConfig.parse(node_config)
        with self._locked():
            if earlier := [record for record in self._records() if record["key"] == key]:
                return [self._instance(record) for record in earlier]
            self._require_capacity(tags, config.out_of_capacity)
            ports.reserve(self._root)
            return [self._create(tags, key, real_cards=bool(config.gpus)) for _ in range(count)]

    def _require_capacity(self, tags: Tags, told: bool = False) -> None:
        name = tags.get(tag.TYPE, "")
        with contextlib.suppress(FileNotFoundError):
            told = told or name in (self._root / "out_of_capacity").read_text().split()
        if told:
            self.errors[NoCapacity.kind] += 1
            raise NoCapacity(f"the local cloud has been told that it is out of capacity for {name}")

    def _create(self, tags: Tags, key: str, *, real_cards: bool) -> Instance:
        temp = tempfile.gettempdir()
        record = {
            "format": _FORMAT,
            "id": f"local-{secrets.token_hex(4)}",
            "key": key,
            "tags": dict(tags),
            "real_cards": real_cards,
            "temp": tempfile.mkdtemp(
                prefix="rayfleet-", dir=temp if len(temp) <= _LONGEST_TEMP_FOLDER else "/tmp"
            ),
        }
        return self._boot(record)

    def _boot(self, record: Config) -> Instance:
        record |= {"stopped": False, "launched_at": time.time(), "keeper": None}
        if record["tags"].get(tag.KIND) != tag.HEAD:
            record["keeper"] = self._shell(record).start_keeper()
        self._write(record)
        return self._instance(record)

    def instances(self) -> list[Instance]:
        self.calls["list"] += 1
        return [self._instance(record) for record in self._records()]

    def _instance(self, record: Config) -> Instance:
        # A worker whose processes were all killed is lost. A head stays, so that `ray up` finds its store.
        alive = record["keeper"] is None or bears(record["keeper"], mark_of(self.cluster_name, record["id"]))
        state = State.STOPPED if record["stopped"] else State.RUNNING if alive else State.DEAD
        return Instance(
            record["id"], state, record["tags"], LOOPBACK, LOOPBACK, "local", record["launched_at"]
        )

    def tag(self, instance_id: str, tags: Tags) -> None:
        self.calls["tag"] += 1
        with self._locked():
            record = self._read(instance_id)
            record["tags"].update(tags)
            self._write(record)

    def terminate(self, instance_ids: Sequence[str]) -> None:
        self.calls["terminate"] += 1
        with ThreadPoolExecutor(8) as pool:
            endings = [pool.submit(self._delete, instance_id) for instance_id in instance_ids]
        with self._locked():
            if not self._records():
                ports.release(self._root)
        for ending in endings:
            ending.result()

    def _delete(self, instance_id: str) -> None:
        with contextlib.suppress(InstanceNotFound):
            record = self._read(instance_id)
            self._end(instance_id)
            with self._locked():
                (self._folder(instance_id) / "node.json").unlink(missing_ok=True)
            self._end(instance_id)  # a command may have slipped in; none can from now on
            for folder in (record["temp"], self._folder(instance_id)):
                shutil.rmtree(folder, ignore_errors=True)

    def _end(self, instance_id: str) -> None:
        folder = self._folder(instance_id)
        state = folder / "state" if (folder / "node.json").exists() else folder / "gone"
        if survivors := end_node(state, mark_of(self.cluster_name, instance_id)):
            raise CloudError(f"{instance_id}: processes {[each.pid for each in survivors]} would not end")

    def stop(self, instance_ids: Sequence[str]) -> None:
        self.calls["stop"] += 1
        for instance_id in instance_ids:
            with contextlib.suppress(InstanceNotFound):
                with self._locked():
                    self._write(
                        {**self._read(instance_id), "keeper": None}
                    )  # so that it is not taken for lost
                self._end(instance_id)
                with self._locked():
                    self._write({**self._read(instance_id), "stopped": True})

    def resume(self, instance_id: str) -> None:
        self.calls["resume"] += 1
        with self._locked():
            record = self._read(instance_id)
            if record["stopped"]:
                self._require_capacity(record["tags"])
                self._boot(record)

    def shell(self, instance: Instance) -> LocalShell:
        return self._shell(self._read(instance.id), instance)

    def _shell(self, record: Config, instance: Instance | None = None) -> LocalShell:
        return LocalShell(
            self.provider,
            self.cluster_name,
            instance or Instance(record["id"], State.RUNNING, record["tags"]),
            folder=self._folder(record["id"]),
            temp=Path(record["temp"]),
            real_cards=record["real_cards"],
        )

    def command_runner(self, instance: Instance, arguments: Config) -> LocalRunner:
        return LocalRunner(lambda: self.shell(instance))

    def _folder(self, instance_id: str) -> Path:
        return self._root / "nodes" / instance_id

    def _records(self) -> list[Config]:
        records = []
        for file in sorted(self._root.glob("nodes/*/node.json")):
            with contextlib.suppress(InstanceNotFound):
                records.append(self._read(file.parent.name))
        return records

    def _read(self, instance_id: str) -> Config:
        try:
            record: Config = json.loads((self._folder(instance_id) / "node.json").read_bytes())
        except FileNotFoundError:
            raise InstanceNotFound(f"{instance_id} no longer exists") from None
        if record["format"] != _FORMAT:
            raise BadConfig(f"{instance_id} was started by a newer rayfleet; use that one")
        return record

    def _write(self, record: Config) -> None:
        replace_file(self._folder(record["id"]) / "node.json", json.dumps(record).encode(), durable=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Among threads, processes, and this user's clusters, which share the machine's ports."""
        with (private_folder(self._root.parent) / ".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
