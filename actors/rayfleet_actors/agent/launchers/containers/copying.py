"""Copies files out of a container, as `docker cp` does."""

import os
import posixpath
import tempfile
import threading
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import PurePosixPath
from typing import Any

from rayfleet.errors import FleetError
from rayfleet.storage import archives
from rayfleet.storage.transfers import Cancelled
from rayfleet_actors.agent.launchers.containers.engine import Engine, EngineError
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.workspace import layout

_RULES = archives.Rules(links_may_leave=True, left_out=lambda _: None)
# Docker and its hooks add files to these, and programs keep their scratch there.
_SYSTEM_FOLDERS = {"bin", "dev", "etc", "lib", "lib64", "proc", "run", "sbin", "sys", "tmp", "usr", "var"}
_ADDED = 1  # Docker's word for this kind of change
_PART_BYTES = 2**21
_MOST_RESCUED_BYTES = 2**30
_MOST_RESCUED_PATHS = 200  # each takes a call


class TooLarge(FleetError):
    pass


def copy_out(
    engine: Engine,
    container: str,
    source: str,
    folder: str,
    most_bytes: int,
    cancelled: threading.Event,
    keep_times: bool = True,
) -> int:
    """Copy a path into a folder, and give its size as an archive. An absent one gives nothing. Blocks."""
    with tempfile.TemporaryFile(dir=folder) as file:

        def fetch(client: Any) -> None:
            # Not the SDK's get_archive, which turns the socket's timeout off.
            url = client._url("/containers/{0}/archive", container)
            plain = {"Accept-Encoding": "identity"}
            with client._get(url, params={"path": source}, headers=plain, stream=True) as answer:
                client._raise_for_status(answer)
                for part in answer.iter_content(_PART_BYTES):
                    if cancelled.is_set():
                        raise Cancelled("The copy was cancelled.")
                    if file.tell() > most_bytes:
                        raise TooLarge(f"{source} is too large")
                    file.write(part)

        try:
            engine.using(fetch)
        except EngineError as error:
            if error.status != 404:
                raise
            return 0
        size = file.tell()
        archives.unpack(file, folder, replace(_RULES, keep_times=keep_times), cancelled)
        return size


async def rescue_new_files(engine: Engine, job: Job, container: dict[str, Any]) -> None:
    """Bring what an ended container added to its image's working folder to the node, if it kept no outputs.

    The copies become the job's working folder, from which they are saved as any that were not asked for.
    A failure that was kept open ends twice, and its copies are then renewed.
    """
    is_on_the_node = job.owns_working_folder and "has_copies" not in job.facts
    if is_on_the_node or job.launch.replica or "workdir" not in job.facts:
        return
    with suppress(EngineError):  # the container is gone
        if any(files for _, _, files in os.walk(job.workspace.outputs)):
            return
        changes = await engine.call("diff", container["Id"]) or []
        added = {change["Path"] for change in changes if change["Kind"] == _ADDED}
        mounts = [mount["Destination"] for mount in container["Mounts"]]
        if paths := _own_additions(added, job.facts["workdir"], mounts):
            job.facts |= {"working_folder": layout.PRIVATE, "has_copies": True}
            left = await on_own_thread(partial(_copy_additions, engine, job, container["Id"], paths))
            if left:
                job.notice(
                    f"what it wrote to its working folder, such as {left[0][:200]!r}, was too large or "
                    "too scattered to be saved unasked. Name it in `outputs`"
                )


def _own_additions(added: set[str], workdir: str, mounts: Collection[str]) -> list[str]:
    """Choose the topmost of the added paths that a program wrote by relative names. They are given so."""
    ways_to_mounts = {str(folder) for mount in mounts for folder in PurePosixPath(mount).parents}

    def is_own(path: PurePosixPath) -> bool:
        if str(path) == workdir or not path.is_relative_to(workdir) or str(path) in ways_to_mounts:
            return False
        names = path.relative_to(workdir).parts
        is_cache = any(name.startswith(".") or name == "__pycache__" for name in names)
        is_of_the_system = workdir == "/" and names[0] in _SYSTEM_FOLDERS
        return not (is_cache or is_of_the_system or any(map(path.is_relative_to, mounts)))

    own = set(filter(is_own, map(PurePosixPath, added)))
    return sorted(str(path.relative_to(workdir)) for path in own if path.parent not in own)


def _copy_additions(
    engine: Engine, job: Job, container: str, paths: list[str], cancelled: threading.Event
) -> list[str]:
    """Copy these paths of the working folder, and give those that had to be left. Blocks."""
    assert job.working_folder
    work = job.workspace.work
    room = _MOST_RESCUED_BYTES
    left = []
    for path in paths[:_MOST_RESCUED_PATHS]:
        inside = f"{layout.PRIVATE}/{path}"
        source = posixpath.join(job.facts["workdir"], path)
        try:
            # An earlier copy gives way only to a whole one.
            with tempfile.TemporaryDirectory(prefix=".", dir=work, ignore_cleanup_errors=True) as folder:
                # An archive's times are in whole seconds, and could seem to be from before the start.
                room -= copy_out(engine, container, source, folder, room, cancelled, keep_times=False)
                for name in os.listdir(folder):  # its own, unless it is absent
                    os.rename(f"{folder}/{name}", layout.clear_way(work, inside, within=work))
        except (TooLarge, archives.BadArchive, OSError):
            left.append(path)
    return left + paths[_MOST_RESCUED_PATHS:]
