"""Has every Python that an attempt starts load the files of `in_python`."""

import importlib.resources
import os
from collections.abc import Mapping
from pathlib import Path

from rayfleet.storage.files import replace_file
from rayfleet_actors.agent.launchers.launcher import Job, Mount
from rayfleet_actors.agent.supervisor.folders import NodeFolder

_IN_A_CONTAINER = "/rayfleet/python"
_FILES = (
    "_rayfleet_caps.py",
    "_rayfleet_deepspeed.py",
    "_rayfleet_imports.py",
    "_rayfleet_lease.py",
    "_rayfleet_ray_driver.py",
    "sitecustomize.py",
)


class PythonHook:
    """The node's copy of the files. It stays in place while an upgrade replaces rayfleet's own."""

    def __init__(self, folder: NodeFolder) -> None:
        self._folder = Path(folder.root, "python")
        self.marks = self._folder / "marks"  # a capped program locks its action's byte of this empty file
        self._is_copied = False

    def add_to(self, job: Job, under: Mapping[str, str]) -> None:
        """Put the files first on the attempt's PYTHONPATH. `under` are the variables of its image, if any."""
        if not self._is_copied:
            self._copy()
            self._is_copied = True
        folder = str(self._folder)
        if job.launch.spec.image:
            mount = Mount(folder, _IN_A_CONTAINER)
            if mount not in job.mounts:
                job.mounts.append(mount)
            folder = _IN_A_CONTAINER
        given = job.env.get("PYTHONPATH", under.get("PYTHONPATH"))
        if not given:
            job.env["PYTHONPATH"] = folder
            job.env["RAYFLEET_PYTHONPATH_WAS_EMPTY"] = "1"
        elif folder not in given.split(os.pathsep):
            job.env["PYTHONPATH"] = folder + os.pathsep + given

    def _copy(self) -> None:
        sources = importlib.resources.files(__package__) / "in_python"
        for name in _FILES:
            content = (sources / name).read_bytes()
            path = self._folder / name
            if not path.exists() or path.read_bytes() != content:
                replace_file(path, content)
        self.marks.touch()
        for name in (*_FILES, self.marks.name):
            (self._folder / name).chmod(0o644)  # a container's user may be anyone
        self._folder.chmod(0o755)
