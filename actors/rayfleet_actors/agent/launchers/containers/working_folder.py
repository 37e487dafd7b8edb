"""Gives a container a working folder that the node can read and fill, without hiding its image's files.

A folder in the code is the node's already. One in the image is copied out and mounted in its old place.
Neither `/` nor a volume can be treated so: there the action works in a folder of links to their entries.
That also serves a `user` who could not write in `/`.
"""

import os
import posixpath
import shutil
import threading
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from rayfleet.specs.container import parse_volume
from rayfleet.specs.container_rules import CODE_FOLDER
from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.containers import creation, helpers
from rayfleet_actors.agent.launchers.containers.copying import TooLarge, copy_out
from rayfleet_actors.agent.launchers.containers.engine import TIMEOUT, Engine, EngineError
from rayfleet_actors.agent.launchers.containers.failures import EngineFault
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.launchers.reserved import keeps_work, may_stay_in_volume, reserved_by
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.workspace import layout

LINKED_FOLDER = "/rayfleet/work"
_MOST_COPIED_BYTES = 20 * 2**30


class WorkingFolders:
    def __init__(self, engine: Engine, mark: str) -> None:
        self._engine = engine
        self._mark = mark

    async def choose(self, job: Job, image: dict[str, Any], volumes: list[str]) -> None:
        """Note where a job works, in `workdir` and `working_folder`. `volumes` are its own binds."""
        spec = job.launch.spec
        workdir = job.facts["workdir"] = creation.workdir_of(spec, image)
        path = PurePosixPath(workdir)
        targets = [PurePosixPath(volume.target) for volume in map(parse_volume, spec.volumes)]
        is_in_volume = any(map(path.is_relative_to, targets))
        has_own_user = not creation.is_root(spec.user or "")
        if spec.code and path.is_relative_to(CODE_FOLDER) and not is_in_volume:
            self._choose_in_code(job, str(path.relative_to(CODE_FOLDER)))
        elif is_in_volume and may_stay_in_volume(spec):
            job.notice(f"{workdir} is in a volume, so its files stay there, and are not kept as outputs")
        elif keeps_work(spec) or (has_own_user and workdir == "/"):
            job.facts |= {"working_folder": layout.PRIVATE if spec.code else ".", "mounts_workdir": True}
            assert job.working_folder
            os.makedirs(job.working_folder, exist_ok=True)
            job.say("preparing its working folder")
            async with self._helper(job, workdir, volumes) as helper:
                if workdir == "/" or is_in_volume or path.is_relative_to("/rayfleet"):
                    await self._link_entries(job, helper, workdir, job.working_folder)
                    job.facts["workdir"] = LINKED_FOLDER
                else:
                    await on_own_thread(partial(self._copy_folder, helper, workdir, job.working_folder))
        elif has_own_user and not is_in_volume and not path.is_relative_to("/rayfleet"):
            job.facts["opens_workdir"] = True

    def _choose_in_code(self, job: Job, inside: str) -> None:
        work = os.path.realpath(job.workspace.work)
        folder = os.path.realpath(f"{work}/{inside}")  # the code's links all stay within it
        job.facts["working_folder"] = os.path.relpath(folder, work)
        try:
            os.makedirs(folder, exist_ok=True)  # as Docker would
        except OSError as error:
            raise LaunchFailed(f"workdir {job.facts['workdir']}: {error.strerror}") from None

    def _helper(self, job: Job, workdir: str, volumes: list[str]) -> AbstractAsyncContextManager[str]:
        """Make a container that has the action's files, and lists the folder if it is started."""
        config = {
            "Image": job.facts["image"],
            "User": "0",
            "Entrypoint": ["ls", "-A", workdir],
            "HostConfig": {"Binds": volumes, "NetworkMode": "none", "LogConfig": {"Type": "json-file"}},
        }
        return helpers.helper(self._engine, job, self._mark, config)

    async def _link_entries(self, job: Job, helper: str, workdir: str, folder: str) -> None:
        spec = job.launch.spec
        try:
            await self._engine.call("start", helper)
            await self._engine.call("wait", helper, timeout=TIMEOUT)
            listing: bytes = await self._engine.call("logs", helper, stderr=False)
        except EngineFault:
            raise
        except EngineError:
            job.notice(f"its image has no ls, so the entries of {workdir} are only at their absolute paths")
            return
        is_taken = reserved_by(spec).is_taken
        with_data_below = {path.partition("/")[0] for path in (*spec.inputs, *spec.outputs) if "/" in path}
        for name in map(os.fsdecode, filter(None, listing.split(b"\n"))):
            source = posixpath.join(workdir, name)
            if "/" in name or name in (".", "..") or is_taken(name) or os.path.lexists(f"{folder}/{name}"):
                continue
            if name in with_data_below:
                await on_own_thread(partial(self._copy, helper, source, folder))
            else:
                os.symlink(source, f"{folder}/{name}")

    def _copy_folder(self, helper: str, workdir: str, folder: str, cancelled: threading.Event) -> None:
        self._copy(helper, f"{workdir}/.", folder, cancelled)

    def _copy(self, helper: str, source: str, folder: str, cancelled: threading.Event) -> None:
        most_bytes = min(_MOST_COPIED_BYTES, shutil.disk_usage(folder).free // 3)
        try:
            copy_out(self._engine, helper, source, folder, most_bytes, cancelled)
        except TooLarge:
            raise LaunchFailed(
                f"outputs: its working folder, {source.removesuffix('/.')}, is too large to copy "
                "out of the image; give a smaller workdir, or write to $RAYFLEET_OUTPUT_DIR"
            ) from None
