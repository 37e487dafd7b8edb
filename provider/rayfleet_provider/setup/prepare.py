"""Turns the cluster file that a user wrote into the one that Ray runs."""

import copy
import math
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from rayfleet.errors import InvalidInput
from rayfleet.protocol.catalog import CATALOG_KEY, NodeType, claim_resource, read_catalog
from rayfleet.specs.cluster import check_cluster
from rayfleet.specs.fields import InvalidFields
from rayfleet.specs.settings import FleetSettings
from rayfleet.specs.units import MIB
from rayfleet_provider.cloud import Cloud, Config, Offering
from rayfleet_provider.clouds import cloud_class
from rayfleet_provider.errors import BadConfig
from rayfleet_provider.node.shell import ACCESS, ON_HEAD, Ports
from rayfleet_provider.setup import cap, shipping
from rayfleet_provider.setup.head import START_COMMAND
from rayfleet_provider.setup.runner import WATCH_COMMAND, power_off_command

SOURCE = "source"  # under `provider`: the file as it came, kept for `rayfleet down`
_TASK_SHARE_OF_MEMORY = 0.7  # the rest is the object store's, as in Ray's own providers

_DEFAULTS: Config = {
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    "file_mounts_sync_continuously": False,
    "initialization_commands": [],
    "rsync_exclude": [],
    "rsync_filter": [],
    "idle_timeout_minutes": 1,  # after the fleet's own linger; Ray's five would be paid for on every node
    "upscaling_speed": 10,  # claims are exact, so nothing is gained by launching one at a time
    "head_start_ray_commands": [
        "ray stop",
        "ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml",
    ],
    "worker_start_ray_commands": ["ray stop", "ray start --address=$RAY_HEAD_IP:6379"],
}


def check(cluster: Config) -> None:
    check_cluster(cluster)
    cloud_class(cluster["provider"]["cloud"]).check(cluster)


def cloud_of(cluster: Config) -> Cloud:
    return cloud_class(cluster["provider"]["cloud"])(cluster["provider"], cluster["cluster_name"])


def check_this_machine(cloud: str) -> None:
    """Refuse to make nodes of a machine that cannot be one."""
    if cloud == "local" and sys.platform != "linux":
        raise InvalidInput(
            "The local cloud needs Linux, as its nodes are this machine. Run it in a Linux VM, "
            "or give `up` a cluster file whose cloud is ssh, aws or gcp."
        )


def check_local_paths(cluster: Config) -> None:
    """Refuse files that this machine lacks. Call it only for `up`, as they must not prevent `down`."""
    paths = {("file_mounts", target): source for target, source in cluster.get("file_mounts", {}).items()}
    paths |= {("auth", key): path for key, path in cluster.get("auth", {}).items() if key.endswith("_key")}
    missing = [(at, path) for at, path in paths.items() if not os.path.exists(os.path.expanduser(path))]
    if missing:
        raise InvalidFields(
            [(at, f"{path} does not exist on this machine; correct it") for at, path in missing]
        )


def outline(cluster: Config) -> Config:
    """Copy the file, with defaults and enough in `provider` to reach the machines. Makes no call."""
    cluster = copy.deepcopy(cluster)
    for key, default in _DEFAULTS.items():
        if cluster.get(key) is None or (key.endswith("start_ray_commands") and not cluster[key]):
            cluster[key] = copy.deepcopy(default)
    note_access(cluster)
    return cluster


def fill_out(cluster: Config) -> Config:
    """Check the file, and add the catalog and the commands that install and start rayfleet.

    Ray has already merged `setup_commands` into the head's and the workers' lists.
    """
    check(cluster)
    check_this_machine(cluster["provider"]["cloud"])
    source = {**copy.deepcopy(cluster), "setup_commands": []}
    cluster = outline(source)
    if key := source.get("auth", {}).get("ssh_private_key"):
        source["auth"]["ssh_private_key"] = os.path.abspath(os.path.expanduser(key))
    cloud = cloud_of(cluster)
    _add_catalog(cluster, cloud)
    if cloud.needs_installation:
        shipping.add_installation(cluster)
    _share_host_with_container(cluster)
    cluster["head_start_ray_commands"].append(START_COMMAND)
    if power_off_command(cloud):
        cluster["worker_start_ray_commands"].insert(0, WATCH_COMMAND)
    cluster["provider"][SOURCE] = source
    return cluster


def catalog_of(cluster: Config) -> dict[str, NodeType]:
    """List the node types that `ray up` would offer. Asks the cloud about them, and creates nothing."""
    check(cluster)
    cluster = outline(cluster)
    _add_catalog(cluster, cloud_of(cluster))
    return read_catalog(cluster)


def for_head(cluster: Config, cloud: Cloud) -> Config:
    cluster["provider"].pop(SOURCE, None)
    cluster = cloud.prepare_for_head(cluster)
    cluster["provider"][ON_HEAD] = True
    note_access(cluster)
    return cluster


def note_access(cluster: Config) -> None:
    """Copy into `provider` what it takes to reach a node, since Ray gives a provider nothing else."""
    commands = " ".join(cluster["head_start_ray_commands"])
    options = {"ray": "--port", "dashboard": "--dashboard-port"}
    found = {name: re.search(rf"{option}[= ]+(\d+)", commands) for name, option in options.items()}
    ports = replace(Ports(), **{name: int(match[1]) for name, match in found.items() if match})
    sections = {"auth": cluster["auth"], "docker": cluster.get("docker", {}), "ports": vars(ports)}
    cluster["provider"][ACCESS] = copy.deepcopy(sections)
    cloud_class(cluster["provider"]["cloud"]).outline(cluster)


def _add_catalog(cluster: Config, cloud: Cloud) -> None:
    types = cluster["available_node_types"]
    prices = FleetSettings.of(cluster).prices

    def describe(name: str) -> Offering:
        try:
            return cloud.describe_type(cluster, name)
        except BadConfig as error:
            raise InvalidFields([(("available_node_types", name, "node_config"), str(error))]) from None

    with ThreadPoolExecutor(8) as pool:
        offerings = dict(zip(types, pool.map(describe, types), strict=True))
    catalog = {}
    for name, offering in offerings.items():
        entry = types[name]
        is_head = name == cluster["head_node_type"]
        resources = _resources(name, offering, entry.get("resources") or {})
        entry["resources"] = resources
        if offering.claimable and not is_head:
            resources[claim_resource(name)] = 1
        catalog[name] = NodeType(
            name=name,
            cpus=resources.get("CPU", 0),
            memory_mib=offering.memory_mib,
            cards=offering.cards[: resources.get("GPU", 0)],
            price=prices.get(name, offering.price),
            spot=offering.spot,
            min_workers=entry.get("min_workers", 0),
            max_workers=entry.get("max_workers", 0 if is_head else cluster["max_workers"]),
            head=is_head,
            simulated=offering.simulated,
            claimable=offering.claimable,
            notice=offering.notice,
        ).dump()
    cluster["provider"][CATALOG_KEY] = catalog
    cap.lower_min_workers(cluster)


def _resources(name: str, offering: Offering, given: Config) -> Config:
    """Work out a type's resources for Ray. What the file says wins, as with Ray's providers."""
    resources: Config = {"GPU": len(offering.cards), **offering.resources}
    if offering.cpus is not None:
        resources["CPU"] = math.ceil(offering.cpus)
    if offering.memory_mib is not None:
        resources["memory"] = int(offering.memory_mib * MIB * _TASK_SHARE_OF_MEMORY)
    resources |= given
    if "CPU" not in resources and offering.claimable:
        problem = "the cloud does not say how many CPUs this type has; add them, like {CPU: 8}"
        raise InvalidFields([(("available_node_types", name, "resources"), problem)])
    return resources


def _share_host_with_container(cluster: Config) -> None:
    """Give Ray's container the host's state folder, container engine and process ids.

    State then outlives the container, images run beside it, and NVML's process ids mean something in it.
    """
    docker = cluster.get("docker") or {}
    if not docker.get("container_name"):
        return
    nodes = '"$HOME/.rayfleet/nodes"'
    # Its first process is a shell that ignores the signal to stop, so waiting for it is in vain.
    options = [f"-v {nodes}:{nodes}", f"-e RAYFLEET_NODES={nodes}", "--stop-timeout=0"]
    given = " ".join(
        option for key, value in docker.items() if key.endswith("run_options") for option in value
    )
    if not re.search(r"--pid[= ]", given):
        options.append("--pid=host")
    if not docker.get("use_podman") and "docker.sock" not in given:
        # The engine that runs this very command, which may be a rootless one.
        socket = "\"$(docker context inspect -f '{{.Endpoints.docker.Host}}' | sed 's|^unix://||')\""
        options += [f"-v {socket}:/var/run/docker.sock", f'--group-add "$(stat -c %g {socket})"']
    docker["run_options"] = [*docker.get("run_options", []), *options]
    # The container's user may be anyone; on the host, the folder above keeps others out.
    opening = f"mkdir -p {nodes} && chmod 700 ~/.rayfleet && chmod 1777 {nodes}"
    for section in (cluster, *cluster["available_node_types"].values()):
        if "initialization_commands" in section:
            section["initialization_commands"] = [*section["initialization_commands"], opening]
