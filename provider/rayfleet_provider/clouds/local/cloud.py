"""Nodes on this machine behind the Cloud interface."""

import contextlib
import os
import secrets
import shutil
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

from rayfleet.formats.connection import cluster_folder
from rayfleet.formats.text import decode
from rayfleet.specs.cluster import Problems
from rayfleet.specs.fields import InvalidFields
from rayfleet.specs.units import MIB
from rayfleet_provider import tags as tag
from rayfleet_provider.cloud import Cloud, Config, Instance, Offering, State, Tags
from rayfleet_provider.clouds.local import ports
from rayfleet_provider.clouds.local.records import NodeRecord, Records
from rayfleet_provider.clouds.local.runner import LocalRunner
from rayfleet_provider.clouds.local.shell import LOOPBACK, LocalShell
from rayfleet_provider.clouds.machines import MachineConfig
from rayfleet_provider.errors import CloudError, InstanceNotFound, NoCapacity, try_all
from rayfleet_provider.node.commands import end_node
from rayfleet_provider.node.processes import bears, mark_of

_FILES_ON_THE_HEAD = {"kubernetes": ["kubeconfig"], "listen": ["cert", "key"]}  # under `fleet`
_LONGEST_TEMP_FOLDER = 16  # characters: Ray's sockets lie deep below it, and a socket's path takes 107


class LocalConfig(MachineConfig):
    out_of_capacity: bool = False
    spot: bool = False


def _usable_cpus() -> int:
    if sys.platform == "linux":
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1  # for `simulate`, which reads such a file on any computer


class LocalCloud(Cloud):
    rented = False
    needs_installation = False

    def __init__(self, provider: Config, cluster_name: str) -> None:
        super().__init__(provider, cluster_name)
        self._root = cluster_folder(cluster_name).absolute()
        self._records = Records(self._root, cluster_name)

    @classmethod
    def check(cls, cluster: Config) -> None:
        if problems := [*_card_problems(cluster), *_sharing_problems(cluster)]:
            raise InvalidFields(problems)

    def prepare_for_head(self, cluster: Config) -> Config:
        """Make the file's paths absolute, since the head has another home and working folder."""
        fleet = cluster["provider"].get("fleet") or {}
        for name, keys in _FILES_ON_THE_HEAD.items():
            section = fleet.get(name)
            if not isinstance(section, dict):
                continue
            for key in filter(section.get, keys):
                section[key] = str(Path(section[key]).expanduser().absolute())
        return cluster

    def describe(self, node_config: Config) -> Offering:
        config = LocalConfig.parse(node_config)
        return Offering(
            cpus=_usable_cpus() if config.cpus is None else config.cpus,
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
        with self._records.locked():
            if earlier := [record for record in self._records.all() if record.key == key]:
                return [self._instance(record) for record in earlier]
            self._require_capacity(tags, config.out_of_capacity)
            ports.reserve(self._root)
            return [self._create(tags, key, real_cards=bool(config.gpus)) for _ in range(count)]

    def _require_capacity(self, tags: Tags, is_out: bool = False) -> None:
        name = tags.get(tag.TYPE, "")
        if is_out or name in self._types_out_of_capacity():
            self.errors[NoCapacity.kind] += 1
            raise NoCapacity(f"the local cloud has been told that it is out of capacity for {name}")

    def _types_out_of_capacity(self) -> list[str]:
        try:
            return decode((self._root / "out_of_capacity").read_bytes()).split()
        except FileNotFoundError:
            return []

    def _create(self, tags: Tags, key: str, *, real_cards: bool) -> Instance:
        record = NodeRecord(
            id=f"local-{secrets.token_hex(4)}",
            key=key,
            tags=dict(tags),
            real_cards=real_cards,
            temp=_make_temp_folder(),
            stopped=False,
            launched_at=time.time(),
            keeper=None,
        )
        record.keeper = self._start_keeper(record)
        self._records.write(record)
        return self._instance(record)

    def _start_keeper(self, record: NodeRecord) -> int | None:
        """Start a worker's keeper. A head has none and is never lost, so that `ray up` finds its store."""
        if record.tags.get(tag.KIND) == tag.HEAD:
            return None
        return self._shell(record, Instance(record.id, State.RUNNING, record.tags)).start_keeper()

    def instances(self) -> list[Instance]:
        self.calls["list"] += 1
        return [self._instance(record) for record in self._records.all()]

    def _instance(self, record: NodeRecord) -> Instance:
        return Instance(
            id=record.id,
            state=self._state(record),
            tags=record.tags,
            private_ip=LOOPBACK,
            public_ip=LOOPBACK,
            zone="local",
            launched_at=record.launched_at,
        )

    def _state(self, record: NodeRecord) -> State:
        if record.stopped:
            return State.STOPPED
        if record.keeper is None or bears(record.keeper, mark_of(self.cluster_name, record.id)):
            return State.RUNNING
        return State.DEAD  # all its processes were killed

    def tag(self, instance_id: str, tags: Tags) -> None:
        self.calls["tag"] += 1
        with self._records.editing(instance_id) as record:
            record.tags.update(tags)

    def terminate(self, instance_ids: Sequence[str]) -> None:
        self.calls["terminate"] += 1
        with ThreadPoolExecutor(8) as pool:
            endings = [pool.submit(self._delete, instance_id) for instance_id in instance_ids]
        with self._records.locked():
            if not self._records.ids():
                ports.release(self._root)
        for ending in endings:
            ending.result()

    def _delete(self, instance_id: str) -> None:
        with contextlib.suppress(InstanceNotFound):
            record = self._records.read(instance_id)
            self._end_processes(instance_id)
            with self._records.locked():
                self._records.file(instance_id).unlink(missing_ok=True)
            self._end_processes(instance_id)  # a command may have slipped in; none can from now on
            for folder in (record.temp, self._records.folder(instance_id)):
                shutil.rmtree(folder, ignore_errors=True)

    def _end_processes(self, instance_id: str) -> None:
        # Once the record is gone, a state folder that does not exist skips the slow teardown of actions.
        name = "state" if self._records.file(instance_id).exists() else "gone"
        state = self._records.folder(instance_id) / name
        if survivors := end_node(state, mark_of(self.cluster_name, instance_id)):
            raise CloudError(f"{instance_id}: processes {[each.pid for each in survivors]} would not end")

    def stop(self, instance_ids: Sequence[str]) -> None:
        self.calls["stop"] += 1
        try_all(partial(self._stop, instance_id) for instance_id in instance_ids)

    def _stop(self, instance_id: str) -> None:
        with contextlib.suppress(InstanceNotFound):
            with self._records.editing(instance_id) as record:
                record.keeper = None  # so that it is not taken for lost
            self._end_processes(instance_id)
            with self._records.editing(instance_id) as record:
                record.stopped = True

    def resume(self, instance_id: str) -> None:
        self.calls["resume"] += 1
        with self._records.editing(instance_id) as record:
            if record.stopped:
                self._require_capacity(record.tags)
                record.stopped = False
                record.launched_at = time.time()
                record.keeper = self._start_keeper(record)

    def shell(self, instance: Instance) -> LocalShell:
        return self._shell(self._records.read(instance.id), instance)

    def _shell(self, record: NodeRecord, instance: Instance) -> LocalShell:
        return LocalShell(
            self.provider,
            self.cluster_name,
            instance,
            folder=self._records.folder(record.id),
            temp=Path(record.temp),
            real_cards=record.real_cards,
        )

    def command_runner(self, instance: Instance, arguments: Config) -> LocalRunner:
        return LocalRunner(lambda: self.shell(instance))


def _make_temp_folder() -> str:
    usual = tempfile.gettempdir()
    return tempfile.mkdtemp(prefix="rayfleet-", dir=usual if len(usual) <= _LONGEST_TEMP_FOLDER else "/tmp")


def _card_problems(cluster: Config) -> Problems:
    for name, entry in cluster["available_node_types"].items():
        at = ("available_node_types", name, "node_config")
        config = LocalConfig.parse(entry["node_config"], at)
        is_head_alone = name == cluster["head_node_type"] and not entry.get("max_workers")
        if config.gpus and (config.simulated_gpus or not is_head_alone):
            problem = "only the head can have this machine's real cards, and then no others"
            yield (*at, "gpus"), f"{problem}; use simulated_gpus"


def _sharing_problems(cluster: Config) -> Problems:
    """Find what cannot work because the nodes share this machine."""
    if (cluster.get("docker") or {}).get("container_name"):
        yield ("docker",), "the local cloud runs Ray outside containers; remove this section"
    for target, source in (cluster.get("file_mounts") or {}).items():
        if os.path.isabs(target) and Path(target) != Path(source).expanduser().absolute():
            problem = "would overwrite that path on this machine; use one under ~/, the node's own home"
            yield ("file_mounts", target), problem
