"""Lends the node's uv to a container, whose image need not have pip, uv or even the same C library."""

import hashlib
import os
import shutil
import subprocess
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from rayfleet_actors.agent.errors import LaunchFailed
from rayfleet_actors.agent.launchers.environments.workshop import StepFailed, Workshop, uv_of_the_node
from rayfleet_actors.agent.threads import on_own_thread
from rayfleet_actors.agent.workspace.cache import Cache

FOLDER = "/rayfleet/tools"
# `uv sync` takes a folder, in which it looks for bin/python. An image's own may lack that, or have another.
PREFIX = f"{FOLDER}/prefix"
PYTHON = "RAYFLEET_PYTHON_OF_IMAGE"  # the variable that says which Python that one starts
_UV = f"{FOLDER}/uv"
_WITH_THE_NODES_LIBRARIES = (f"{FOLDER}/loader", "--library-path", FOLDER, _UV)
_FOR_NAMES = ("libnss_dns.so.2", "libnss_files.so.2", "libresolv.so.2")  # an older glibc loads these late


@asynccontextmanager
async def lent(cache: Cache) -> AsyncIterator[str]:
    """Give a folder with uv and its libraries, to be mounted at FOLDER."""
    program = uv_of_the_node()
    status = os.stat(program)
    name = hashlib.sha256(repr((program, status.st_size, status.st_mtime_ns)).encode()).hexdigest()[:16]

    async def fill(folder: str) -> None:
        await on_own_thread(lambda _: _copy(program, folder))

    async with cache.entry(f"tools-{name}", fill) as folder:
        yield folder


def with_certificates(kit: str, env: dict[str, str]) -> dict[str, str]:
    """Bring along the certificates that the node's PIP_CERT names, which an image would not have."""
    bundle = os.environ.get("PIP_CERT")
    if not bundle or env.get("PIP_CERT") != bundle or not os.path.isfile(bundle):
        return env
    content = Path(bundle).read_bytes()
    name = f"{hashlib.sha256(content).hexdigest()[:16]}.pem"
    if not os.path.exists(f"{kit}/{name}"):
        Path(kit, name).write_bytes(content)
    return env | {"PIP_CERT": f"{FOLDER}/{name}"}


async def program_in(workshop: Workshop) -> tuple[str, ...]:
    """Give the words that start uv there: on the image's libraries if it has them, and else on the node's."""
    failure = None
    for program in ((_UV,), _WITH_THE_NODES_LIBRARIES):
        try:
            await replace(workshop, uv_program=program).uv("--version")
        except StepFailed as error:
            failure = error
        else:
            return program
    raise LaunchFailed(
        f"requirements: the node's uv does not run in this image ({failure}); install them in it"
    )


def _copy(program: str, folder: str) -> None:
    shutil.copy(program, f"{folder}/uv")
    python = Path(folder, "prefix/bin/python")
    python.parent.mkdir(parents=True)
    python.write_text(f'#!/bin/sh\nexec "${PYTHON}" "$@"\n')
    python.chmod(0o755)
    with suppress(OSError):  # without ldd, uv can still run in the usual images
        listing = subprocess.run(["ldd", program], capture_output=True, text=True).stdout
        libraries = [Path(word) for word in listing.split() if word.startswith("/")]
        late = {library.with_name(name) for library in libraries for name in _FOR_NAMES}
        for library in (*libraries, *filter(Path.exists, late)):
            shutil.copy(library, Path(folder, "loader" if library.name.startswith("ld-") else library.name))
