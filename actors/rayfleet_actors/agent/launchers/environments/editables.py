"""Lets one environment serve every copy of the code, though an editable package points at a single one.

What points there is moved out of the environment, and each attempt gets it with its own path filled in.
"""

import os
import shutil
from pathlib import Path
from urllib.parse import quote

from rayfleet_actors.agent.launchers.environments.installing import Installed

VARIABLE = "RAYFLEET_EDITABLES"
# A line for a `.pth` file.
HOOK = f"import os, site; {VARIABLE!r} in os.environ and site.addsitedir(os.environ[{VARIABLE!r}])"

_FOLDER = "rayfleet-editables"
_AS_PATH = b"{{rayfleet-work}}"
_AS_URL = b"{{rayfleet-work-url}}"


def move_out(packages: list[Installed], site_packages: Path, venv: Path, work: str) -> None:
    """Set aside the editable packages that are in the attempt's folder `work`."""
    for package in packages:
        if not Path(package.editable_folder or "/").is_relative_to(work):
            continue
        for name in package.files:
            file = site_packages / name
            if not name.startswith("../") and file.is_file():  # its commands stay
                content = (
                    file.read_bytes().replace(_url_of(work), _AS_URL).replace(os.fsencode(work), _AS_PATH)
                )
                _write(venv / _FOLDER / name, content)
                file.unlink()
        shutil.rmtree(site_packages / package.record, ignore_errors=True)


def lay_out(venv: Path, work: str) -> dict[str, str]:
    """Write those packages for an attempt, beside its folder, and give the variable that leads to them."""
    template = venv / _FOLDER
    if not template.is_dir():
        return {}
    folder = Path(work).with_name("editables")
    for parent, _, names in os.walk(template):
        for file in (Path(parent, name) for name in names if not name.endswith(".pyc")):
            content = file.read_bytes().replace(_AS_URL, _url_of(work)).replace(_AS_PATH, os.fsencode(work))
            _write(folder / file.relative_to(template), content)
    return {VARIABLE: str(folder)}


def _url_of(work: str) -> bytes:
    return f"file://{quote(work)}".encode()


def _write(file: Path, content: bytes) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(content)
