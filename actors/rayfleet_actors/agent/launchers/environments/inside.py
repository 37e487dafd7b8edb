"""Runs in the Python that packages are installed for, which may be an image's, and as old as 3.7.

It takes a step's name as its argument and that step's keywords as JSON on its input, and prints JSON.
So it imports nothing of rayfleet.
"""

from __future__ import annotations

import glob
import json
import os
import platform
import re
import site
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from typing import Any

_STAND_IN = "rayfleet-stand-in"
_RECORDS = (".dist-info", ".egg-info")
_VALID_NAME = re.compile(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?")
_VALID_VERSION = re.compile(
    r"(\d+!)?\d+(\.\d+)*([._-]?(a|b|rc|post|dev)[._-]?\d*)*(\+[a-z0-9]+([._-][a-z0-9]+)*)?"
)
_REMOVED = "rayfleet-removed.json"


def describe() -> dict[str, Any]:
    own = site.getsitepackages() if hasattr(site, "getsitepackages") else [sysconfig.get_path("purelib")]
    wheel_folders = [sysconfig.get_path("stdlib") + "/ensurepip/_bundled", "/usr/share/python-wheels"]
    return {
        "executable": sys.executable,
        "version": ".".join(map(str, sys.version_info[:3])),
        "abi": sysconfig.get_config_var("SOABI") or sys.implementation.name,
        "libc": "".join(platform.libc_ver()),
        "sites": [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + own,
        "path": [folder for folder in sys.path if folder],
        "pip_wheels": [wheel for each in wheel_folders for wheel in glob.glob(each + "/pip-*.whl")],
    }


def read_pip_configs() -> list[str]:
    """Give the texts of pip's configuration files, the weakest first."""
    chosen = os.environ.get("PIP_CONFIG_FILE", "")
    if chosen == os.devnull:
        return []
    files = [each + "/pip/pip.conf" for each in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    files.append("/etc/pip.conf")
    if not os.path.exists(chosen):
        files += ["~/.pip/pip.conf", (os.environ.get("XDG_CONFIG_HOME") or "~/.config") + "/pip/pip.conf"]
    files += [sys.prefix + "/pip.conf", chosen]
    return [_read(os.path.expanduser(file)) for file in files]


def missing(paths: list[str]) -> list[str]:
    return [path for path in paths if not os.path.exists(path)]


def lend(only: list[list[str]] | None) -> float:
    """Show uv the packages that this Python sees elsewhere than in its own folder, which uv would not notice.

    Each gets a record there without any files. `only` limits them to these names and versions.
    Returns the time, for `settle`.
    """
    seen = {name for folder in _own_folders() for name, _, _ in _packages_in(folder)}
    for folder in filter(None, sys.path):
        for name, version, metadata in _packages_in(folder):
            if name not in seen and (only is None or [name, version] in only):
                _write_stand_in(name, version, metadata)
            seen.add(name)
    return time.time()


def _write_stand_in(name: str, version: str, metadata: str) -> None:
    record = f"{name.replace('-', '_')}-{version.replace('-', '_')}.dist-info"
    files = {"METADATA": metadata, _STAND_IN: "", "RECORD": ""}
    files["RECORD"] = "".join(f"{record}/{file},,\n" for file in files)  # so that uv can replace it
    folder = f"{sysconfig.get_path('purelib')}/{record}"
    os.makedirs(folder)
    for file, text in files.items():
        with open(f"{folder}/{file}", "w", encoding="utf-8") as opened:
            opened.write(text)


def settle(since: float, secrets: list[str]) -> list[dict[str, Any]]:
    """Take back what was lent, and describe each package that was installed."""
    import shutil

    installed = []
    for record in (
        path for folder in _own_folders() for path in glob.glob(glob.escape(folder) + "/*.dist-info")
    ):
        if os.path.exists(f"{record}/{_STAND_IN}"):
            shutil.rmtree(record)
        elif os.path.exists(f"{record}/RECORD") and os.path.getmtime(f"{record}/RECORD") >= since - 1:
            origin = _read(f"{record}/direct_url.json")
            if any(secret in origin for secret in secrets):
                os.unlink(f"{record}/direct_url.json")
            installed.append(_facts_of(record, json.loads(origin or "{}")))
    return installed


def _facts_of(record: str, origin: dict[str, Any]) -> dict[str, Any]:
    import csv

    is_editable = origin.get("dir_info", {}).get("editable")
    rows = csv.reader(_read(f"{record}/RECORD").splitlines() if is_editable else [])
    return {
        "record": os.path.basename(record),
        # An index's wheels are for manylinux or musllinux, and one that was compiled here is for plain linux.
        "is_compiled": bool(re.search(r"^Tag: .*-linux_", _read(f"{record}/WHEEL"), re.MULTILINE)),
        "is_direct": bool(origin),
        "editable_url": origin["url"] if is_editable else None,
        "files": [row[0] for row in rows if row],
    }


def pack(archive: str, changed: list[str], removed: list[str]) -> None:
    """Put what an installation changed in a container into a tar."""
    import io
    import tarfile

    listing = json.dumps(removed).encode()
    first = tarfile.TarInfo(_REMOVED)
    first.size = len(listing)
    with tarfile.open(archive, "w") as tar:
        tar.addfile(first, io.BytesIO(listing))
        for path in changed:
            tar.add(path, recursive=False)
    os.chmod(archive, 0o644)


def unpack(archive: str) -> None:
    """Repeat in this container the changes that `pack` has recorded."""
    import shutil
    import tarfile

    with tarfile.open(archive) as tar:
        first, *members = tar.getmembers()
        listing = tar.extractfile(first)
        assert listing
        for path in json.load(listing):
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            elif os.path.lexists(path):
                os.unlink(path)
        tar.extraction_filter = lambda member, _: member  # links and owners are as the installation left them
        tar.extractall("/", members, numeric_owner=True)


def _own_folders() -> set[str]:
    return {os.path.realpath(sysconfig.get_path(name)) for name in ("purelib", "platlib")}


def _packages_in(folder: str) -> Iterator[tuple[str, str, str]]:
    """Yield the name, the version and the metadata of each package that uv would not reject."""
    for entry in sorted(os.listdir(folder)) if os.path.isdir(folder) else []:
        if entry.endswith(_RECORDS):
            path = f"{folder}/{entry}"
            metadata = _read(f"{path}/METADATA") or _read(f"{path}/PKG-INFO") or _read(path)
            name = _header(metadata, "Name")
            version = _header(metadata, "Version").lower()
            if _VALID_NAME.fullmatch(name) and _VALID_VERSION.fullmatch(version):
                yield re.sub(r"[-_.]+", "-", name).lower(), version, metadata


def _header(metadata: str, name: str) -> str:
    match = re.search(rf"^{name}: *(\S+)", metadata, re.MULTILINE)
    return match[1] if match else ""


def _read(path: str) -> str:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except OSError:
        return ""


if __name__ == "__main__":
    steps: list[Callable[..., Any]] = [describe, read_pip_configs, missing, lend, settle, pack, unpack]
    step = next(each for each in steps if each.__name__ == sys.argv[1])
    # On a line of its own, as a `.pth` file may print too.
    print("\n" + json.dumps(step(**json.load(sys.stdin))))
