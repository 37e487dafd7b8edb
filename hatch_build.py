"""Builds the library that holds actions to their slices, and SSH's deputy, for each kind of node.

Hatch runs this for every wheel and editable install. After changing the C in a checkout, run it yourself.
Zig compiles for both architectures on any computer, so the one wheel serves every node.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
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
DEPUTY = ROOT / "actors/rayfleet_actors/agent/ssh"
# It takes only musl's headers. Compiling that library would add a minute to every install.
DEPUTY_FLAGS = (
    "-std=gnu11",
    "-D_GNU_SOURCE",
    "-O2",
    "-Wall",
    "-Wextra",
    "-ffreestanding",
    "-fno-stack-protector",
)
DEPUTY_LINKING = ("-nostdlib", "-rtlib=none", "-static", "-s")


class BuildLibrary(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build()
        # Git ignores them, and so Hatch would too.
        built = (*map(library, MACHINES), *map(deputy, MACHINES))
        build_data["artifacts"] += [f"/{path.relative_to(ROOT).as_posix()}" for path in built]


def library(machine: str) -> Path:
    return BUILT / f"librayfleet-{machine}.so"


def deputy(machine: str) -> Path:
    return DEPUTY / "built" / f"deputy-{machine}.elf"


def build() -> None:
    _build(SOURCES, library, _compile)
    _build(DEPUTY / "native", deputy, _compile_deputy)


def _build(sources: Path, built: Callable[[str], Path], compile: Callable[[str], None]) -> None:
    """Build for both architectures, unless that was done from these very sources."""
    stamp = built(MACHINES[0]).with_name(".sources")
    digest = _digest_of(sources)
    is_whole = all(path.exists() for path in (stamp, *map(built, MACHINES)))
    if is_whole and stamp.read_text() == digest:
        return
    stamp.parent.mkdir(exist_ok=True)
    with ThreadPoolExecutor() as threads:
        list(threads.map(compile, MACHINES))
    stamp.write_text(digest)


def _digest_of(sources: Path) -> str:
    digest = hashlib.sha256()
    for path in (Path(__file__), *sorted(sources.iterdir())):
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


def _compile_deputy(machine: str) -> None:
    """Compile and link in two steps, as Zig gives no headers to what it links without a C library."""
    folder = deputy(machine).parent
    with tempfile.TemporaryDirectory(dir=folder, prefix=".", ignore_cleanup_errors=True) as scratch:
        compiler = [sys.executable, "-m", "ziglang", "cc", "-target", f"{machine}-linux-musl"]
        env = os.environ | {"ZIG_GLOBAL_CACHE_DIR": scratch, "ZIG_LOCAL_CACHE_DIR": scratch}
        objects = {f"{path.stem}.o": path for path in sorted(DEPUTY.glob("native/*.c"))}
        steps = [[*DEPUTY_FLAGS, "-c", str(path), "-o", name] for name, path in objects.items()]
        for step in (*steps, [*DEPUTY_LINKING, *objects, "-o", "deputy"]):
            subprocess.run([*compiler, *step], cwd=scratch, env=env, check=True)
        Path(scratch, "deputy").replace(deputy(machine))


if __name__ == "__main__":
    build()
