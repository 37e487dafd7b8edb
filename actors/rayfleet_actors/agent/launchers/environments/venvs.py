"""A virtual environment in the node's cache: how it is made, and how it is known to be unchanged."""

import hashlib
import importlib.metadata
import os
import re
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from rayfleet.errors import NewerFormat
from rayfleet.storage.scanning import Found, Scan, scan
from rayfleet.storage.versions import Format, from_known_fields
from rayfleet_actors.agent.launchers.environments import editables
from rayfleet_actors.agent.launchers.environments.pythons import Python
from rayfleet_actors.agent.launchers.environments.workshop import Workshop

LAYOUT = 1  # of a stored environment; it is part of each key, so no release fetches what it cannot use
PREFIX = "environment-"

_RECORD = Format("record of an environment")
_BASE = "rayfleet-base.pth"
# These name the node's own Python, so each node writes them for itself.
_OF_THE_NODE = re.compile(
    rf"pyvenv\.cfg|lib64|\.lock|bin/(python|pypy)[0-9.]*t?|lib/[^/]+/site-packages/{_BASE}"
)
_PIP = '#!/bin/sh\nexec "$(dirname -- "$0")/python" -m pip "$@"\n'
# The shell reads its second line as a command, and Python reads it as a string.
_COMMAND = """#!/bin/sh
'''exec' "$(dirname -- "$0")/python" "$0" "$@"
' '''
import importlib, sys
if __name__ == "__main__":
    sys.exit(importlib.import_module("{module}").{function}())
"""


@dataclass(frozen=True)
class Venv:
    """An environment that is whole, and may be lent to further attempts."""

    folder: str  # of the cache's entry
    key: str  # on this node
    name: str | None  # for the planner
    outline: list[int]
    fingerprint: str
    is_compiled: bool = False
    tree: str | None = None  # as which it is stored
    was_built_with_secrets: bool = False

    @property
    def may_have_secrets(self) -> bool:
        """Only the attempt that built it knew them, and it was stored only if they were not in it."""
        return self.was_built_with_secrets and self.tree is None

    @classmethod
    def load(cls, folder: str) -> "Venv | None":
        with suppress(OSError, ValueError, TypeError, NewerFormat):
            return from_known_fields(cls, _RECORD.read(Path(folder, "record.json")) | {"folder": folder})
        return None

    @classmethod
    def seal(cls, folder: str, key: str, name: str | None) -> "Venv":
        """Note how a new environment is. Blocks."""
        return cls(folder, key, name, _outline_of(top_of(folder)), _fingerprint_of(top_of(folder)))

    def save(self) -> None:
        _RECORD.write(Path(self.folder, "record.json"), asdict(self))

    def retire(self) -> None:
        """Have it removed as soon as no attempt uses it."""
        with suppress(OSError):
            Path(self.folder, "record.json").unlink(missing_ok=True)
            os.utime(self.folder, (0, 0))

    def looks_intact(self) -> bool:
        """Say at once whether a package has been installed or removed."""
        return self.outline == _outline_of(top_of(self.folder))

    def is_intact(self) -> bool:
        """Say whether any file but bytecode has changed. Blocks."""
        try:
            return self.fingerprint == _fingerprint_of(top_of(self.folder))
        except OSError:
            return False

    def files_to_share(self) -> Scan:
        return scan(top_of(self.folder), keep=lambda found: not _OF_THE_NODE.fullmatch(found.path))


def top_of(folder: str) -> Path:
    return Path(folder, "venv")


def site_packages_of(top: Path) -> Path:
    return next(top.glob("lib/*/site-packages"))


async def create(workshop: Workshop, python: Python, top: Path) -> None:
    """Make an environment that sees the Python's own packages, around any that were fetched to `top`."""
    options = ("--relocatable", "--allow-existing", "--no-project", "--no-config", "--no-python-downloads")
    await workshop.uv("venv", *options, f"--python={python.executable}", str(top))
    lines = [editables.HOOK, *(f"import site; site.addsitedir({folder!r})" for folder in python.sites)]
    (site_packages_of(top) / _BASE).write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    (site_packages_of(top) / "__pycache__").mkdir(
        exist_ok=True
    )  # or the first import would change the folder


async def add_pip(workshop: Workshop, python: Python, top: Path) -> None:
    """Have `pip` and `python -m pip` work on the environment, for an action that installs more."""
    if any(name.startswith("pip-") for name in python.packages()):
        for program in (top / "bin/pip", top / "bin/pip3"):
            if not program.exists():
                program.write_text(_PIP)
                program.chmod(0o755)
    elif python.pip_wheels and not (top / "bin/pip").exists():
        words = (
            "pip",
            "install",
            "--no-config",
            "--no-index",
            "--link-mode=copy",
            f"--python={top}/bin/python",
        )
        plain = {name: value for name, value in workshop.env.items() if not name.startswith("UV_")}
        await replace(workshop, env=plain).uv(*words, "--no-cache", python.pip_wheels[0])


def add_commands_of_base(python: Python, top: Path) -> None:
    """Have such commands as torchrun start the environment's Python, as only that finds editable packages.

    Blocks.
    """
    for distribution in importlib.metadata.distributions(path=python.path):
        with suppress(OSError, ValueError, TypeError, AttributeError):  # as from a malformed entry
            for entry in distribution.entry_points.select(group="console_scripts"):
                program = top / "bin" / entry.name
                if "/" not in entry.name and entry.attr and not program.exists():
                    program.write_text(_COMMAND.format(module=entry.module, function=entry.attr))
                    program.chmod(0o755)


def _outline_of(top: Path) -> list[int]:
    try:
        return [os.stat(folder).st_mtime_ns for folder in (top / "bin", site_packages_of(top))]
    except (OSError, StopIteration):
        return []


def _fingerprint_of(top: Path) -> str:
    def counts(found: Found) -> bool:
        return not found.path.endswith(("__pycache__", ".lock"))

    digest = hashlib.sha256()
    for found in scan(top, keep=counts).found:
        if found.kind != "folder":
            digest.update(repr((found.path, found.size, found.changed_ns)).encode())
    return digest.hexdigest()
