"""Readies an attempt to be the head or a worker of its action's Ray cluster, and clears up after it."""

import importlib.resources
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from rayfleet.specs.ray_cluster import python_named_by
from rayfleet.storage.files import replace_file
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.launcher import Job, Mount
from rayfleet_actors.agent.launchers.ports import LOOPBACK
from rayfleet_actors.agent.limiter.python_hook import PythonHook
from rayfleet_actors.agent.ray_cluster import paths, sizes, temp
from rayfleet_actors.agent.ray_cluster.in_job.settings import HEAD_NAME, VARIABLE, Head, Settings, worker_name
from rayfleet_actors.agent.supervisor.folders import NodeFolder
from rayfleet_actors.agent.supervisor.stopping import TOLD_LAST
from rayfleet_actors.agent.workspace.workspaces import remove
from rayfleet_actors.protocol.messages import AgentConfig

_IN_A_CONTAINER = "/rayfleet/ray"
_PACKAGE = "rayfleet_ray_node"
_MAIN = f"import sys\nfrom {_PACKAGE}.main import main\nsys.exit(main())\n"
# Its arguments are the folder of the program, the Python that the action names if any, and its command.
_FIND_PYTHON = """\
program=$1
python=$(command -v "${2:-python}" || command -v python3) || {
    echo "rayfleet: \\`ray\\` needs a Python with Ray, and there is none on the action's PATH." >&2
    exit 127
}
shift 2
"""
_AS_HEAD = f"""{_FIND_PYTHON}\
command -v "$1" >/dev/null || {{
    echo "rayfleet: command not found: $1; check its name and PATH" >&2
    exit 127
}}
"$python" "$program" {TOLD_LAST} && exec "$@"
"""
_AS_WORKER = f'{_FIND_PYTHON}exec "$python" "$program" {TOLD_LAST}'
_UNLESS_SET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_SCHEDULER_EVENTS": "0",  # at the most workers, its autoscaler would complain every second
}
_ON_ONE_MACHINE = {
    # In this mode Ray keeps to loopback, and does not find its address by aiming a socket at a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",
}


class RayClusters:
    def __init__(self, config: AgentConfig, state: str, live_jobs: Callable[[], list[Job]]) -> None:
        folder = NodeFolder(state)
        self._config = config
        self._live_jobs = live_jobs
        self._program = Path(folder.root, "ray")
        self._hook = PythonHook(folder)
        self._is_copied = False

    def make_way_for(self, job: Job) -> None:
        """Call this before its workspace moves in, since an earlier attempt's workers may hold its paths."""
        if job.launch.spec.ray:
            paths.take_back(job.launch.key.action, self._live_jobs())

    async def prepare(self, job: Job) -> None:
        """Add to the attempt's variables, mounts and command, once all else is ready."""
        launch = job.launch
        if not (launch.spec.ray or launch.worker_of):
            return
        if job.facts.get("rootless"):
            raise LaunchFailed(
                "ray: a container of rootless Docker has no address that other nodes could reach; "
                "run the action without an image, or on a node whose Docker runs as root"
            )
        own = self._settings_of(job)
        if own.storage:
            await remove(own.storage)  # left by a start that the agent did not live to finish
            os.mkdir(own.storage, 0o700)
        job.facts["ray"] = {"temp": own.temp, "parent": launch.worker_of and launch.worker_of.action}
        job.facts["wrapper"] = self._wrapper_of(job)
        job.env = _UNLESS_SET | job.env
        job.env |= {VARIABLE: own.dump(), "RAY_ADDRESS": own.address, "RAY_AUTH_MODE": "token"}
        if own.host == LOOPBACK:
            job.env |= _ON_ONE_MACHINE
        self._hook.add_to(job, _variables_of_image(job))

    async def finish(self, job: Job) -> None:
        """Call this once its processes are gone, and before its workspace leaves its place."""
        if "ray" not in job.facts or job.launch.spec.image:
            return
        paths.pass_on(job, self._live_jobs())
        with suppress(OSError):
            os.unlink(job.facts["ray"]["temp"])
        await remove(temp.storage_of(job.workspace))

    def _settings_of(self, job: Job) -> Settings:
        launch = job.launch
        spec = launch.spec
        host = self._config.private_ip or LOOPBACK
        short = temp.new_path()
        storage = None if spec.image else temp.storage_of(job.workspace)
        if launch.worker_of:
            resources = sizes.of_worker(spec.cpus or 0, bool(launch.slices), spec.memory, spec.shm_size)
            name = worker_name(launch.worker_of.number)
            return Settings(launch.worker_of.address, host, name, resources, short, storage, head=None)
        assert spec.ray
        head = Head(
            dashboard_port=job.ports[-1].port,
            least_workers=spec.ray.least_workers,
            most_workers=spec.ray.most_workers,
            worker=sizes.of_worker(spec.ray.cpus, bool(spec.ray.gpu_memory), spec.ray.memory, spec.shm_size),
            idle_timeout=spec.ray.idle_timeout,
            share_cards=spec.ray.share_cards,
            places=[] if spec.image else job.places,
        )
        resources = sizes.of_head(spec, len(launch.slices))
        return Settings(address_of(job), host, HEAD_NAME, resources, short, storage, head)

    def _wrapper_of(self, job: Job) -> list[str]:
        if not self._is_copied:
            self._copy_program()
            self._is_copied = True
        spec = job.launch.spec
        program = str(self._program)
        if spec.image:
            job.mounts.append(Mount(program, _IN_A_CONTAINER))
            program = _IN_A_CONTAINER
        script = _AS_WORKER if job.launch.worker_of else _AS_HEAD
        return [
            "/bin/sh",
            "-c",
            script,
            "sh",
            program,
            python_named_by(spec.entrypoint or spec.command) or "",
        ]

    def _copy_program(self) -> None:
        """The node's copy stays in place while an upgrade replaces rayfleet's own."""
        sources = importlib.resources.files(__package__) / "in_job"
        files = {self._program / "__main__.py": _MAIN.encode()}
        for source in sources.iterdir():
            if source.name.endswith(".py"):
                files[self._program / _PACKAGE / source.name] = source.read_bytes()
        for path, content in files.items():
            path.parent.mkdir(exist_ok=True)
            replace_file(path, content)
            path.chmod(0o644)  # a container's user may be anyone
            path.parent.chmod(0o755)


def address_of(head: Job) -> str:
    """Say where a cluster's workers join it."""
    binding = head.ports[-2]
    return f"{binding.address}:{binding.port}"


def _variables_of_image(job: Job) -> Mapping[str, str]:
    if not job.launch.spec.image:
        return {}
    # Imported late, as it loads Docker's SDK.
    from rayfleet_actors.agent.launchers.containers.creation import variables_of_image

    return variables_of_image(job.facts["image_config"])
