"""The folders that attempts work in, on whichever disk has most room."""

import asyncio
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from rayfleet_actors.agent.supervisor.folders import NodeFolder

# Where cloud images and administrators mount disks that are meant for data.
_DATA_MOUNTS = ("/mnt", "/data", "/scratch", "/raid", "/local", "/nvme", "/ephemeral", "/opt/dlami")
_UNSAVED = ".unsaved"


@dataclass(frozen=True)
class Workspace:
    path: str

    @property
    def work(self) -> str:
        return f"{self.path}.work"

    @property
    def outputs(self) -> str:
        return f"{self.path}.outputs"

    async def create(self, with_work: bool) -> None:
        for folder in (self.outputs, self.work) if with_work else (self.outputs,):
            try:
                os.mkdir(folder)
            except FileExistsError:  # left by a start that the agent did not live to finish
                await remove(folder)
                os.mkdir(folder)

    async def take_over(self, fresh: "Workspace", with_work: bool) -> None:
        """Replace the outputs with those of `fresh`, and the work folder too if asked or if it is gone."""
        moves = {fresh.outputs: self.outputs}
        if with_work or not os.path.isdir(self.work):
            moves[fresh.work] = self.work
        for source, target in moves.items():
            await remove(target)
            await asyncio.to_thread(shutil.move, source, target)
        await fresh.remove()

    def set_outputs_aside(self) -> str:
        """Rename the outputs so that no tidying removes them. Returns where they are."""
        aside = f"{self.path}.{time.time_ns():x}{_UNSAVED}"
        try:
            os.rename(self.outputs, aside)
        except OSError:
            return self.outputs
        return aside

    async def remove(self) -> None:
        await remove(self.outputs)
        await remove(self.work)


async def remove(path: str) -> None:
    try:
        os.rmdir(path)  # most are empty, which needs no thread
    except FileNotFoundError:
        pass
    except OSError:
        await asyncio.to_thread(remove_tree, path)


def remove_tree(path: str) -> None:
    """Remove a folder or a file, even what an action made read-only. Links are never followed."""
    if os.path.islink(path) or os.path.isfile(path):
        with suppress(OSError):
            os.unlink(path)
        return
    shutil.rmtree(path, ignore_errors=True)
    if os.path.exists(path):
        _make_writable(path)
        shutil.rmtree(path, ignore_errors=True)


def _make_writable(top: str) -> None:
    with suppress(OSError):
        os.chmod(top, 0o700)
    for parent, names, _ in os.walk(top):
        for name in names:
            folder = os.path.join(parent, name)
            with suppress(OSError):
                if not os.path.islink(folder):
                    os.chmod(folder, 0o700)


def data_disks() -> list[str]:
    """List the disks that are meant for data: those in `RAYFLEET_WORKSPACE_DISKS`, or the usual mounts."""
    if (named := os.environ.get("RAYFLEET_WORKSPACE_DISKS")) is not None:
        return [path for path in named.split(os.pathsep) if path]
    if os.path.exists("/.dockerenv"):  # a sibling container could not mount what we see
        return []
    mounts = {disk.device: disk.mountpoint for disk in psutil.disk_partitions()}
    return [path for path in mounts.values() if path.startswith(_DATA_MOUNTS)]


class Workspaces:
    def __init__(self, folder: NodeFolder, disks: list[str]) -> None:
        self.roots = [f"{folder.root}/workspaces"]
        os.makedirs(self.roots[0], mode=0o700, exist_ok=True)
        for index, disk in enumerate(disks):
            root = os.path.abspath(f"{disk}/rayfleet-{folder.mark}")
            with suppress(OSError):  # not ours to write to
                Path(root).mkdir(mode=0o700, exist_ok=True)
                self.roots.append(root)
                os.makedirs(folder.other_disks, exist_ok=True)
                os.symlink(root, f"{folder.other_disks}/{index}")
        self.roomiest = self.roots[0]

    def measure(self) -> None:
        """Find the disk with most room, for the workspaces to come. Blocks."""
        with suppress(OSError):
            self.roomiest = max(self.roots, key=lambda root: shutil.disk_usage(root).free // 2**30)

    def new(self, name: str) -> Workspace:
        return Workspace(f"{self.roomiest}/{name}")

    def find(self, name: str) -> Workspace:
        """Look for an attempt's workspace on every disk. If there is none, the one returned is empty."""
        candidates = (Workspace(f"{root}/{name}") for root in self.roots)
        return next((each for each in candidates if os.path.isdir(each.outputs)), self.new(name))

    def folders(self) -> Iterator[tuple[str, str]]:
        """Yield each folder that may be tidied away, with the path of the workspace that it is part of."""
        for root in self.roots:
            for name in os.listdir(root):
                if not name.endswith(_UNSAVED):
                    folder = f"{root}/{name}"
                    yield folder, folder.removesuffix(".lifted").rpartition(".")[0]
