"""Lines for sh that some containers run first. The shell then becomes the entry point, and leaves no trace.

They size the terminal of one with `tty`. And as Docker starts a container again only with the same command,
they make a failed one idle instead, so that `keep_on_failure` can open it.
"""

import os
import shlex
from contextlib import suppress
from pathlib import Path

from rayfleet.specs.container_rules import PROGRESS_FOLDER
from rayfleet_actors.agent.launchers.containers.commands import sizing
from rayfleet_actors.agent.launchers.launcher import ImageHas, Job
from rayfleet_actors.agent.launchers.own_terminal import first_size

_SHELL = "/bin/sh"
_FOR_EVER = 2**31 - 1  # seconds; not every `sleep` knows "infinity"


async def choose(job: Job, progress: str, under: dict[str, str], image_has: ImageHas) -> None:
    """Note whether an attempt gets a prelude. `progress` is a folder of the node that it will see."""
    spec = job.launch.spec
    if not (spec.tty or spec.keep_on_failure):
        return
    are_passed_on = all(name.isidentifier() and name.isascii() for name in under | job.env)  # by every sh
    if are_passed_on and await image_has(_SHELL):
        job.facts["prelude"] = progress
    elif spec.keep_on_failure:
        why = f"its image has no {_SHELL}" if are_passed_on else "sh would drop one of its variables"
        job.notice(f"keep_on_failure does not apply, as {why}")


def before(entrypoint: list[str], job: Job) -> list[str]:
    """Put an attempt's prelude, if it has one, before its entry point."""
    if "prelude" not in job.facts:
        return entrypoint
    flag = shlex.quote(f"{PROGRESS_FOLDER}/{_flag_name(job)}")
    lines = [f"[ -e {flag} ] && exec sleep {_FOR_EVER}"]
    if job.launch.spec.tty:
        lines.append(sizing(first_size(job.launch.spec)))
    return [_SHELL, "-c", "; ".join([*lines, 'exec "$@"']), "sh", *entrypoint]


def make_idle(job: Job) -> None:
    """Have the container do nothing when it is next started."""
    Path(job.facts["prelude"], _flag_name(job)).touch()


def make_busy(job: Job) -> None:
    if "prelude" in job.facts:
        with suppress(OSError):
            os.unlink(f"{job.facts['prelude']}/{_flag_name(job)}")


def _flag_name(job: Job) -> str:
    return f"idle-{job.known_as}"
