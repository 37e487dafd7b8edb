"""The `ray` field: an action's own Ray cluster, in which one GPU is one slice."""

import re
from typing import Annotated

from pydantic import Field, PlainValidator, WithJsonSchema

from rayfleet.errors import InvalidInput
from rayfleet.specs.action_types import GpuModels
from rayfleet.specs.fields import Mib, Seconds, Spec

MOST_WORKERS = 256
_A_PYTHON = re.compile(r"\s*((?:[\w./-]*/)?python[\d.]*)(?:\s|$)", re.ASCII)


def _bounds(value: object) -> str:
    match = re.fullmatch(r"\s*([0-9]{1,4})\s*(?:-\s*([0-9]{1,4})\s*)?", str(value))
    if not match:
        raise InvalidInput(f"must be a number such as 4, or a range such as 0-8, not {str(value)[:40]!r}")
    least = int(match[1])
    most = int(match[2] or least)
    if not least <= most <= MOST_WORKERS:
        raise InvalidInput(f"must go from the fewer to the more, and up to {MOST_WORKERS}, such as 0-8")
    return f"{least}-{most}"


Bounds = Annotated[str, PlainValidator(_bounds), WithJsonSchema({"type": ["string", "integer"]})]


class RayCluster(Spec):
    """How many workers it may have, and what each of them gets. The action itself is the head."""

    workers: Bounds
    gpu_memory: Annotated[Mib, Field(gt=0)] | None = None
    cpus: float = Field(1, ge=0, le=100_000)
    memory: Mib | None = None
    gpu_model: GpuModels = []
    spot: bool | None = None
    idle_timeout: Seconds = 60
    # NCCL refuses two ranks on one card. By default, workers are parted when Ray asks for several at once.
    share_cards: bool | None = None

    @property
    def least_workers(self) -> int:
        return int(self.workers.partition("-")[0])

    @property
    def most_workers(self) -> int:
        return int(self.workers.partition("-")[2])


def python_named_by(program: str | list[str] | None) -> str | None:
    """Give the Python with which a command begins, if it does, since Ray must run on the very same."""
    if not program:
        return None
    match = _A_PYTHON.match(program if isinstance(program, str) else program[0])
    return match[1] if match else None


def worker_command(program: str | list[str] | None) -> list[str]:
    """Give the command that is shown for a worker. Its agent takes only the Python from it."""
    python = python_named_by(program)
    return [python, "-m", "ray", "start"] if python else ["ray", "start"]
