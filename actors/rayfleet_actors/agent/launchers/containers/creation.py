"""What Docker is asked to create for an attempt."""

import os
import posixpath
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

import psutil

from rayfleet.specs.action import ActionSpec
from rayfleet.specs.container import parse_volume
from rayfleet.specs.container_options import parse_ulimit
from rayfleet.specs.container_rules import (
    CODE_FOLDER,
    OUTPUT_FOLDER,
    PROGRESS_FOLDER,
    USUAL_SOCKET,
    socket_refusal,
)
from rayfleet.specs.entrypoint import as_arguments
from rayfleet.specs.units import MIB
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.command import command_of, expanded, wrapped
from rayfleet_actors.agent.launchers.containers import devices, prelude
from rayfleet_actors.agent.launchers.containers.cards import Grant, cdi_request
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.launchers.own_terminal import on_a_terminal
from rayfleet_actors.agent.launchers.ports import LOOPBACK
from rayfleet_actors.agent.tracker.jetson import on_jetson
from rayfleet_actors.protocol.messages import AgentConfig, Launch

_LEAST_SHARED_MIB = 1024
_LEAST_MEMORY_MIB = 6  # Docker's
_SHARES_A_CPU = 1024
_LEAST_SHARES = 2
_MOST_SHARES = 262144
_OOM_SCORE = 500  # so that the kernel kills an action before the agent, the supervisor or Ray
_DEFAULT_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"  # Docker's


def variables(config: dict[str, Any]) -> dict[str, str]:
    """Return the environment in the Config of an image or a container."""
    lines = (line.partition("=") for line in config.get("Env") or ())
    return {name: value for name, _, value in lines}


def variables_of_image(config: dict[str, Any]) -> dict[str, str]:
    """Return the environment with which a container of an image begins."""
    return {"PATH": _DEFAULT_PATH} | variables(config)


def volume_binds(job: Job, config: AgentConfig, socket: str) -> list[str]:
    """Turn the action's volumes into Docker's binds. One that exposes Docker's socket may be refused."""
    binds = []
    for source, target, options in map(parse_volume, job.launch.spec.volumes):
        if source is None:
            continue
        if _exposes(source, socket) and not config.settings.docker_socket:
            raise LaunchFailed(f"volumes: {socket_refusal(source)}")
        bind = f"{socket if source == USUAL_SOCKET else source}:{target}"
        binds.append(f"{bind}:{','.join(options)}" if options else bind)
    return binds


def _exposes(source: str, socket: str) -> bool:
    """Whether a volume's source is Docker's socket or a folder above it, by any name."""
    if not source.startswith("/"):
        return False
    sockets = {socket, USUAL_SOCKET, os.path.realpath(socket), os.path.realpath(USUAL_SOCKET)}
    sources = {posixpath.normpath("/" + source.lstrip("/")), os.path.realpath(source)}
    return any(PurePosixPath(each).is_relative_to(path) for each in sockets for path in sources)


def user_of(spec: ActionSpec, image: dict[str, Any]) -> str:
    """Give the container's user as Docker takes it. It is empty for root."""
    return spec.user or image.get("User") or ""


def is_root(user: str) -> bool:
    return user.partition(":")[0] in ("", "0", "root")


def _program(job: Job, image: dict[str, Any]) -> dict[str, Any]:
    """Give the entry point and its arguments. As in Docker, a new entry point drops the image's command."""
    spec = job.launch.spec
    command = as_arguments(spec.command, spec.entrypoint)
    arguments = expanded(command, job) if command else command_of(job)
    if isinstance(arguments, str):
        # A container ends with its first process, so the shell must wait while its child uses the grace.
        arguments = ["/bin/sh", "-c", f"trap exit TERM; {arguments}"]
    if spec.entrypoint is None:
        entrypoint = image.get("Entrypoint")
        arguments = arguments or image.get("Cmd")
    else:
        entrypoint = expanded(spec.entrypoint, job)
    entrypoint = wrapped(job, list(entrypoint or ()))
    if entrypoint or arguments:  # or Docker is to refuse it
        entrypoint = prelude.before(list(entrypoint or ()), job)
    return {"Entrypoint": entrypoint or [""], "Cmd": arguments}  # [""] is how Docker is told "none"


def container_config(
    job: Job, config: AgentConfig, image: dict[str, Any], socket: str, progress: str, cards: Grant
) -> dict[str, Any]:
    """Describe an attempt's container to Docker.

    `image` is the Config of the image that the action names, and `progress` a folder of the node.
    """
    spec = job.launch.spec
    published = _published_ports(job)
    workdir = job.facts.get("workdir") or workdir_of(spec, image)
    env = job.env | {"NVIDIA_VISIBLE_DEVICES": cards.visible}  # always, as CUDA's images say `all`
    if spec.tty:
        env = on_a_terminal(env)
    if spec.tty or spec.script is not None or isinstance(as_arguments(spec.command, spec.entrypoint), str):
        env["TINI_KILL_PROCESS_GROUP"] = "1"  # for a stop by Docker itself, as the shell passes nothing on
    return {
        "Image": job.facts["image"],
        **_program(job, image),
        "User": user_of(spec, image),
        "Env": [f"{name}={value}" for name, value in env.items()],
        "WorkingDir": workdir,
        "Tty": spec.tty,
        "OpenStdin": spec.tty,
        "ExposedPorts": {port: {} for port in published},
        "Volumes": {each.target: {} for each in map(parse_volume, spec.volumes) if each.source is None},
        "HostConfig": {
            "Init": True,  # a command that is process 1 would ignore TERM
            "OomScoreAdj": _OOM_SCORE,
            "Binds": _own_binds(job, progress) + volume_binds(job, config, socket),
            "Mounts": _data_mounts(job, workdir) + _fleet_mounts(job),
            "NetworkMode": spec.network,
            "PortBindings": published,
            **_limits(job.launch),
            "CgroupParent": _cgroup_parent(job),
            "IpcMode": spec.ipc or "",
            "Runtime": cards.runtime,
            "Ulimits": _ulimits(spec),
            "Devices": devices.device_mappings(spec),
            "GroupAdd": _groups(job, image),
            "DeviceRequests": _device_requests(spec, cards),
            # The supervisor keeps the log: Docker's would contain secrets, and mangle what is not UTF-8.
            "LogConfig": {"Type": "none"},
        },
    }


def workdir_of(spec: ActionSpec, image: dict[str, Any]) -> str:
    base = CODE_FOLDER if spec.code else image.get("WorkingDir")
    return posixpath.normpath(posixpath.join(base or "/", spec.workdir or "."))


def _own_binds(job: Job, progress: str) -> list[str]:
    binds = [f"{job.workspace.outputs}:{OUTPUT_FOLDER}", f"{progress}:{PROGRESS_FOLDER}:ro"]
    if job.launch.spec.code:
        binds.append(f"{job.workspace.work}:{CODE_FOLDER}")
    return binds


def _data_mounts(job: Job, workdir: str) -> list[dict[str, Any]]:
    """Mount the inputs and a private working folder. Unlike a bind, a mount may have a colon in its path."""
    mounts = [
        {"Type": "bind", "Source": content, "Target": posixpath.join(workdir, name), "ReadOnly": True}
        for name, content in job.input_contents.items()
    ]
    if job.facts.get("mounts_workdir"):
        mounts.append({"Type": "bind", "Source": job.working_folder, "Target": workdir})
    return mounts


def _fleet_mounts(job: Job) -> list[dict[str, Any]]:
    return [
        {"Type": "bind", "Source": mount.source, "Target": mount.target, "ReadOnly": mount.read_only}
        for mount in job.mounts
    ]


def _published_ports(job: Job) -> dict[str, list[dict[str, str]]]:
    published = defaultdict(list)
    if job.launch.spec.network == "bridge":
        for port in job.ports:
            on_the_node = {"HostIp": port.address, "HostPort": str(port.host_port)}
            published[f"{port.port}/{port.protocol}"].append(on_the_node)
        check = job.launch.spec.health_check
        if check and check.port and job.facts.get("rootless"):  # the only way in; Docker picks the port
            published.setdefault(f"{check.port}/tcp", [{"HostIp": LOOPBACK, "HostPort": ""}])
    return published


def _cgroup_parent(job: Job) -> str:
    """Name the cgroup that the limiter has made, if any. systemd takes a slice's name, and not a path."""
    name = os.path.basename(job.facts.get("cgroup", ""))
    return f"/{name}" if name and job.facts.get("cgroup_driver") != "systemd" else name


def _ulimits(spec: ActionSpec) -> list[dict[str, Any]]:
    limits = {name: parse_ulimit(text) for name, text in spec.ulimits.items()}
    return [{"Name": name, "Soft": limit.soft, "Hard": limit.hard} for name, limit in limits.items()]


def _device_requests(spec: ActionSpec, cards: Grant) -> list[dict[str, Any]]:
    own = devices.cdi_devices(spec)
    return [*cards.requests, *([cdi_request(own)] if own else [])]


def _groups(job: Job, image: dict[str, Any]) -> list[str]:
    """Give a user who is not root the groups of its devices. Under a rootless engine they have no number."""
    spec = job.launch.spec
    if is_root(user_of(spec, image)) or job.facts.get("rootless"):
        return []
    of_its_card = devices.OF_A_JETSONS_CARD if job.launch.slices and on_jetson() else ()
    return devices.groups_of([*devices.device_paths(spec), *of_its_card])


def _limits(launch: Launch) -> dict[str, int]:
    spec = launch.spec
    memory = max(_LEAST_MEMORY_MIB, spec.memory) * MIB if spec.memory else 0
    # Shared memory is only a ceiling, and PyTorch's loaders pass every batch through it.
    shared_mib = max(_LEAST_SHARED_MIB, spec.memory or psutil.virtual_memory().total // MIB // 2)
    return {
        "CpuShares": min(max(_LEAST_SHARES, round(launch.cpus * _SHARES_A_CPU)), _MOST_SHARES),
        "Memory": memory,
        "MemorySwap": memory,
        "ShmSize": (spec.shm_size or shared_mib) * MIB,
    }
