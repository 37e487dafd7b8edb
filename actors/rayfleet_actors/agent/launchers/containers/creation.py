"""What Docker is asked to create for an attempt."""

import os
import posixpath
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

import psutil

from rayfleet.specs.container import parse_volume
from rayfleet.specs.units import MIB
from rayfleet_actors.agent.launchers.containers.engine import USUAL_SOCKET
from rayfleet_actors.agent.launchers.launcher import Job, LaunchFailed
from rayfleet_actors.protocol.messages import AgentConfig

CODE_FOLDER, OUTPUT_FOLDER, PROGRESS_FOLDER = "/rayfleet/code", "/rayfleet/outputs", "/rayfleet/progress"
_LEAST_SHARED_MIB = 1024
_LEAST_MEMORY_MIB = 6  # Docker's


def volume_binds(job: Job, config: AgentConfig, socket: str) -> list[str]:
    sockets = {
        PurePosixPath(path) for each in (socket, USUAL_SOCKET) for path in (each, os.path.realpath(each))
    }
    binds = []
    for source, target, options in map(parse_volume, job.launch.spec.volumes):
        if source is None:
            continue
        paths = [posixpath.normpath("/" + source.lstrip("/")), os.path.realpath(source)]
        exposes = source.startswith("/") and any(
            each.is_relative_to(path) for each in sockets for path in paths
        )
        if exposes and not config.settings.docker_socket:
            raise LaunchFailed(
                f"volumes: {source} would give the action the Docker socket, and so the whole node; "
                "set provider.fleet.docker_socket: true in the cluster file to allow that"
            )
        source = socket if source == USUAL_SOCKET else source
        binds.append(":".join([source, target, *([",".join(options)] if options else [])]))
    return binds


def _command(command: str | list[str] | None, image: dict[str, Any]) -> list[str] | None:
    if isinstance(command, str):
        # A container ends with its first process, so the shell must wait while its child uses the grace.
        return ["/bin/sh", "-c", f"trap exit TERM; {command}"]
    return command or image.get("Cmd")


def container_config(
    job: Job, config: AgentConfig, image: dict[str, Any], socket: str, progress: str
) -> dict[str, Any]:
    """`image` is the Config of the image that the action names, and `progress` a folder of the node."""
    launch, spec = job.launch, job.launch.spec
    cards = [] if config.node_type.simulated else [piece["uuid"] for piece in launch.slices]
    binds = [f"{job.workspace.outputs}:{OUTPUT_FOLDER}", f"{progress}:{PROGRESS_FOLDER}:ro"]
    binds += [f"{job.workspace.work}:{CODE_FOLDER}"] if spec.code else []
    published = defaultdict(list)
    for port in job.ports if spec.network == "bridge" else ():
        published[f"{port.port}/{port.protocol}"].append(
            {"HostIp": port.address, "HostPort": str(port.host_port)}
        )
    # Only a ceiling, and PyTorch's loaders pass every batch through it.
    shared = max(_LEAST_SHARED_MIB, spec.memory or psutil.virtual_memory().total // MIB // 2)
    memory = max(_LEAST_MEMORY_MIB, spec.memory) * MIB if spec.memory else 0
    folder = CODE_FOLDER if spec.code else image.get("WorkingDir") or "/"
    env = job.env | {
        # CUDA's images ask for all cards, which a node whose default runtime is NVIDIA's would grant.
        "NVIDIA_VISIBLE_DEVICES": ",".join(cards) or "void",
        "TINI_KILL_PROCESS_GROUP": "1",
    }
    return {
        "Image": job.facts["image"],
        "Entrypoint": image.get("Entrypoint") or [""],  # which is how Docker is told "none"
        "Cmd": _command(spec.command, image),
        "Env": [f"{name}={value}" for name, value in env.items()],
        "WorkingDir": posixpath.normpath(posixpath.join(folder, spec.workdir or ".")),
        "ExposedPorts": {port: {} for port in published},
        "Volumes": {each.target: {} for each in map(parse_volume, spec.volumes) if each.source is None},
        "HostConfig": {
            "Init": True,  # a command that is process 1 would ignore TERM
            "Binds": binds + volume_binds(job, config, socket),
            "NetworkMode": spec.network,
            "PortBindings": published,
            "CpuShares": min(max(2, round(launch.cpus * 1024)), 262144),
            "Memory": memory,
            "MemorySwap": memory,
            "ShmSize": (spec.shm_size or shared) * MIB,
            "DeviceRequests": [{"DeviceIDs": cards, "Capabilities": [["gpu"]]}] if cards else [],
            # The supervisor keeps the log: Docker's would hold secrets, and mangle what is not UTF-8.
            "LogConfig": {"Type": "none"},
        },
    }
