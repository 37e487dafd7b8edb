"""Starts this node's Ray. In the head it returns once Ray is up, and in a worker once Ray has ended."""

from __future__ import annotations

import os
import re
import sys
from importlib import metadata, util

from . import settings
from .keeper import START, Keeper, say

OLDEST = (2, 40)  # before it, the autoscaler ends idle workers even below the least number
_FIRST_WITH_A_TOKEN = (2, 52)
_FIX = "Add ray[default] to the action's requirements, or install it in its image."
_FAILED = 1


def main() -> int:
    own = settings.load()
    if sys.argv[1] == START:
        from .starting import start

        start(own)
        return 0
    version = _version_of_ray()
    if problem := problem_with(version):
        say(f"{problem} {_FIX}")
        return _FAILED
    if own.head is None:
        return Keeper(own).run(on_ready=lambda: say(f"{own.name} has joined the Ray cluster."))
    if not _start_in_the_background(own):
        return _FAILED
    _welcome(own.head, version or "")
    return 0


def _version_of_ray() -> str | None:
    """Read it without importing Ray, which takes a second."""
    try:
        return metadata.version("ray") if util.find_spec("ray") else None
    except metadata.PackageNotFoundError:
        return None


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def problem_with(version: str | None) -> str | None:
    if version is None:
        return f"`ray` runs the action's own Ray, but {sys.executable} has none."
    if _release(version) < OLDEST:
        return f"`ray` needs Ray {OLDEST[0]}.{OLDEST[1]} or later, but {sys.executable} has {version}."
    return None


def _start_in_the_background(own: settings.Settings) -> bool:
    """Leave a keeper behind that is no child of the command, and that no Ctrl-C of its terminal reaches."""
    reading, writing = os.pipe()
    if os.fork() == 0:
        os.close(reading)
        os.setsid()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        sys.exit(Keeper(own).run(on_ready=lambda: os.write(writing, b".")))
    os.close(writing)
    return bool(os.read(reading, 1))


def _welcome(head: settings.Head, version: str) -> None:
    action = os.environ["RAYFLEET_ACTION_ID"]
    bounds = " to ".join(map(str, sorted({head.least_workers, head.most_workers})))
    say(f"Ray {version} is up. Its workers: {bounds}.")
    has_token = _release(version) >= _FIRST_WITH_A_TOKEN
    if util.find_spec("aiohttp_cors"):  # which only ray[default] brings
        say(f"For its dashboard, run: rayfleet port-forward {action} 8265:{head.dashboard_port}")
        if has_token:
            say(f"To log in there, run: rayfleet exec {action} -- printenv RAY_AUTH_TOKEN")
    else:
        say("It has no dashboard, which needs ray[default].")
    if not has_token:
        say(
            "This Ray checks no token, so whoever reaches the node's ports can use it. Ray 2.52 and later do."
        )
