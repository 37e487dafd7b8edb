"""Builds the library that holds actions to their slices, for each architecture that a node may have.

Hatch runs this for every wheel and editable install. After changing the C in a checkout, run it yourself.
Zig compiles for both architectures on any computer, so the one wheel serves every node.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

ROOT = Path(__file__).resolve().parent
LIMITER = ROOT / "actors/rayfleet_actors/agent/limiter"
SOURCES = LIMITER / "native"
BUILT = LIMITER / "built"
MACHINES = ("x86_64", "aarch64")
OLDEST_GLIBC = "2.17"
FLAGS = (
    "-std=gnu11",
    "-D_GNU_SOURCE",
    "-O2",
    "-Wall",
    "-Wextra",
    "-fPIC",
    "-fvisibility=hidden",
    "-shared",
    "-s",
    "-rtlib=none",  # none of it is used, and compiling it would be most of the build
    "-Wl,--no-undefined",
    "-Wl,-soname,librayfleet.so",  # or the output's path is written into it, and no two builds are alike
    "-Wl,-Bsymbolic",
    "-Wl,--version-script=exports.map",
)


class BuildLibrary(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build()
        # Git ignores them, and so Hatch would too.
        build_data["artifacts"] += [
            f"/{library(machine).relative_to(ROOT).as_posix()}" for machine in MACHINES
        ]


def library(machine: str) -> Path:
    return BUILT / f"librayfleet-{machine}.so"


def build() -> None:
    """Build both libraries, unless they were built from these very sources."""
    stamp = BUILT / ".sources"
    digest = _digest_of_sources()
    is_whole = all(path.exists() for path in (stamp, *map(library, MACHINES)))
    if is_whole and stamp.read_text() == digest:
        return
    BUILT.mkdir(exist_ok=True)
    with ThreadPoolExecutor() as threads:
        list(threads.map(_compile, MACHINES))
    stamp.write_text(digest)


def _digest_of_sources() -> str:
    digest = hashlib.sha256()
    for path in (Path(__file__), *sorted(SOURCES.iterdir())):
        digest.update(path.name.encode() + path.read_bytes())
    return digest.hexdigest()


def _compile(machine: str) -> None:
    # A running program may have the old file mapped, so the new one takes its name and not its bytes.
    with tempfile.TemporaryDirectory(dir=BUILT, prefix=".", ignore_cleanup_errors=True) as scratch:
        draft = Path(scratch, library(machine).name)
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-gnu.{OLDEST_GLIBC}"]
        sources = sorted(path.name for path in SOURCES.glob("*.c"))
        caches = {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch}
        command = [*compiler, *FLAGS, *sources, "-o", str(draft)]
        subprocess.run(command, cwd=SOURCES, env=os.environ | caches, check=True)
        draft.replace(library(machine))


if __name__ == "__main__":
    build()
