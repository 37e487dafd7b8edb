"""The first release, taken from this checkout's git history, for tests of upgrades."""

import atexit
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rigs.hosts import python_without_rayfleet
from rigs.needs import need

COMMIT = "6ff1bc8ca4e6ea1aabbb7b1af5e31d146fd35f2d"
PROJECT = Path(__file__).parents[2]


@functools.cache
def sources():
    """A folder with that commit's files. Its packages are in `.`, `provider` and `actors`."""
    archive = subprocess.run(["git", "archive", COMMIT], cwd=PROJECT, capture_output=True)
    need(archive.returncode == 0, "the whole git history: git fetch --unshallow")
    folder = Path(tempfile.mkdtemp(prefix="first-release-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder


def python_path():
    """A value for PYTHONPATH under which that release is imported, and not the checkout."""
    return os.pathsep.join(str(sources() / folder) for folder in (".", "provider", "actors"))


def install(folder):
    """Install that release into a new environment, and return the folder of its programs.

    The environment borrows this one's other packages, so no index is needed.
    """
    python_without_rayfleet(folder)
    programs = folder / "bin"
    uv = Path(sys.executable).with_name("uv")
    options = ["--quiet", "--offline", "--no-deps", "--no-build-isolation", "--python", programs / "python"]
    subprocess.run([uv, "pip", "install", *options, sources()], check=True)
    return programs
