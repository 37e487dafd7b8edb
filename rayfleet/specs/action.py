"""An action: one model for the SDK's keywords, the CLI's flags, files, HTTP and Kafka."""

import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    model_validator,
)
from pydantic_core import PydanticSerializationError, to_json

from rayfleet.errors import InvalidInput
from rayfleet.specs.action_types import (
    Command,
    Env,
    GpuIds,
    GpuLimit,
    GpuMemory,
    GpuModels,
    Gpus,
    Id,
    Label,
    Labels,
    Script,
    Secrets,
)
from rayfleet.specs.container import check_port, check_volume
from rayfleet.specs.container_options import Devices, Entrypoint, Ipc, Runtime, Ulimits, User
from rayfleet.specs.data import DEFAULT_SYNC, Inputs, Outputs, SyncInterval, check_apart, source_problem
from rayfleet.specs.entrypoint import as_arguments, command_problem
from rayfleet.specs.fields import AnyCase, InvalidFields, Many, Mib, Seconds, Spec, Text, Texts
from rayfleet.specs.gpu_ids import deepspeed_problem
from rayfleet.specs.programs import size_problems
from rayfleet.specs.python_version import PythonVersion
from rayfleet.specs.ray_cluster import RayCluster
from rayfleet.specs.requirements import check_requirements
from rayfleet.specs.variables import named_in, why_unset

DEFAULT_PROJECT = "default"
MOST_SPEC_BYTES = 256 * 1024
MOST_IN_A_GROUP = 256
# `code` as the scheduler sees a folder: the SDK uploads it, and names it by its content.
UPLOADED_CODE = re.compile(r"sha256:[0-9a-f]{64}")
CODE_URL = re.compile(r"(https?|s3|gs)://\S+", re.IGNORECASE)

_OF_CONTAINERS = (
    *("pull", "volumes", "network", "shm_size"),
    *("entrypoint", "user", "ipc", "ulimits", "devices", "runtime"),
)


def _too_large() -> InvalidInput:
    return InvalidInput(f"the action is over {MOST_SPEC_BYTES // 1024} KiB; give large data as inputs")


class HealthCheck(Spec):
    """An action that fails `failures` checks in a row is ended as unhealthy."""

    command: Command | None = None
    port: int | None = Field(None, ge=1, le=65535)
    path: Text | None = None  # with it the check is an HTTP GET, without it a TCP connection
    interval: Seconds = Field(10, ge=0.1)
    start_period: Seconds = 60
    failures: int = Field(3, ge=1, le=1000)

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if (self.command is None) == (self.port is None):
            raise InvalidInput("give either command or port")
        return self


class ActionSpec(Spec):
    """What to run, and what it needs. Sizes are kept in MiB, and durations in seconds."""

    command: Command | None = None
    script: Script | None = None
    kind: Id | None = None
    tty: bool = False

    gpu_memory: GpuMemory | None = None
    gpu_memory_guess: Annotated[Mib, Field(gt=0)] | None = None
    profile: Label | None = None
    gpus: Gpus | None = None
    split: bool = False
    gpu_ids: GpuIds | None = None
    gpu_limit: GpuLimit | None = None
    cpus: float | None = Field(None, ge=0, le=100_000)
    memory: Mib | None = None

    gpu_model: GpuModels = []
    node: Label | None = None
    spot: bool | None = None
    pool: Annotated[Literal["kubernetes"], AnyCase] | None = None

    image: Label | None = None
    pull: Annotated[Literal["missing", "always", "never"], AnyCase] = "missing"
    ports: Many[Annotated[Text, AfterValidator(check_port)]] = []
    volumes: Many[Annotated[Text, AfterValidator(check_volume)]] = []
    network: Annotated[Literal["bridge", "host"], AnyCase] = "bridge"
    shm_size: Mib | None = None
    entrypoint: Entrypoint | None = None  # an empty list removes the image's
    user: User | None = None
    ipc: Ipc | None = None
    ulimits: Ulimits = {}
    devices: Devices = []
    runtime: Runtime | None = None

    code: Text | None = None
    requirements: Texts = []
    python: PythonVersion | None = None
    workdir: Text | None = None
    env: Env = {}
    env_file: Texts = []  # the client moves their variables to `env`
    secrets: Secrets = {}

    inputs: Inputs = {}
    outputs: Outputs = []
    sync: SyncInterval = DEFAULT_SYNC
    resume_from: Label | None = None
    resumes: bool = False

    retries: int = Field(0, ge=0, le=10_000)
    timeout: Annotated[Seconds, Field(gt=0)] | None = None
    stop_grace: Seconds = 30
    on_node_loss: Annotated[Literal["requeue", "fail"], AnyCase] = "requeue"
    keep_running: bool = False
    health_check: HealthCheck | None = None
    keep_warm: Seconds | None = None
    keep_on_failure: Seconds | None = None

    priority: int = Field(0, ge=-1_000_000, le=1_000_000)
    preemptible: bool = False
    after: Many[Label] = []
    group: Label | None = None
    nodes: int = Field(1, ge=1, le=MOST_IN_A_GROUP)
    ray: RayCluster | None = None

    id: Id | None = None
    name: Label | None = None
    project: Label | None = None
    labels: Labels = {}

    @model_validator(mode="before")
    @classmethod
    def _not_huge(cls, data: Any) -> Any:
        """Refuse by size first, as checking each field of a huge action takes seconds."""
        with suppress(PydanticSerializationError):  # a field's own check will name what is no JSON
            if len(to_json(data, fallback=str, inf_nan_mode="null")) > MOST_SPEC_BYTES:
                raise _too_large()
        return data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.command is not None and self.script is not None:
            raise InvalidInput("command and script both say what to run; keep one")
        if self.gpu_memory is not None and self.gpus == 0:
            raise InvalidInput("gpu_memory needs a card, but gpus is 0; remove one of them")
        if self.split and (not isinstance(self.gpu_memory, int) or self.gpus is not None):
            raise InvalidInput("split spreads a gpu_memory size over cards; give that size, and no gpus")
        if self.gpu_memory_guess is not None and self.gpu_memory != "auto":
            raise InvalidInput("gpu_memory_guess is the first size for gpu_memory: auto; set that too")
        if self.id is not None and self.id in self.after:
            raise InvalidInput("after names the action's own id; remove it")
        if self.inputs:
            check_apart(self.inputs, self.outputs)
        if len(json.dumps(self.dump())) > MOST_SPEC_BYTES:
            raise _too_large()
        return self

    @property
    def sizing_profile(self) -> str | None:
        return self.profile or self.name

    def check_runnable(self) -> None:
        """Check what can only be judged once the action's kind has filled in its part."""
        problems = self._image_problems() | self._card_problems() | self._word_problems()
        problems |= self._deepspeed_problems()
        problems |= size_problems(self.command, self.script, self.env, self.entrypoint)
        if self.code and not (UPLOADED_CODE.fullmatch(self.code) or CODE_URL.fullmatch(self.code)):
            problems["code"] = "a folder must be sent by the SDK or CLI; from elsewhere give an archive's URL"
        try:
            check_requirements(tuple(self.requirements))
        except InvalidInput as error:
            problems["requirements"] = str(error)
        if self.env_file:
            problems["env_file"] = "only the SDK and CLI can read your files; give the variables as env"
        if problem := source_problem(self.inputs):
            problems["inputs"] = problem
        if problems:
            raise InvalidFields([((name,), message) for name, message in problems.items()])

    def _image_problems(self) -> dict[str, str]:
        if self.image is not None:
            return self._entrypoint_problems()
        problems = {}
        if self.command is None and self.script is None:
            problems["command"] = "is required, unless there is a script, or an image or a kind supplies it"
        for name in _OF_CONTAINERS:
            if getattr(self, name) != type(self).model_fields[name].default:
                problems[name] = "applies to containers only; give an image too"
        return problems

    def _entrypoint_problems(self) -> dict[str, str]:
        if self.entrypoint == [] and self.command is None and self.script is None:
            return {"command": "is required, since an empty entrypoint drops the image's command too"}
        problem = command_problem(self.command, self.entrypoint)
        return {"command": problem} if problem else {}

    def _word_problems(self) -> dict[str, str]:
        is_split = self.image is not None and not command_problem(self.command, self.entrypoint)
        commands = {
            "command": as_arguments(self.command, self.entrypoint) if is_split else self.command,
            "entrypoint": self.entrypoint,
            "health_check": self.health_check and self.health_check.command,
        }
        in_group = self.group is not None or self.nodes > 1
        problems = {}
        for field, command in commands.items():
            names = [name for name in named_in(command) if name not in self.env and name not in self.secrets]
            if why := why_unset(names, in_group=in_group, in_pod=self.pool is not None):
                problems[field] = why
        return problems

    def _card_problems(self) -> dict[str, str]:
        problems = {}
        if self.gpu_model and not (self.gpu_memory or self.gpus):
            problems["gpu_model"] = "chooses a card, but none is asked for; add gpu_memory or gpus"
        if self.gpu_memory == "auto" and self.sizing_profile is None:
            problems["gpu_memory"] = "auto learns from earlier runs of a profile; give a name or a profile"
        return problems

    def _deepspeed_problems(self) -> dict[str, str]:
        if not (self.gpu_memory or self.gpus):
            return {}
        cards = None if self.split or self.gpus == "all" else self.gpus or 1
        program = [self.entrypoint, self.script or self.command]
        problem = deepspeed_problem(program, cards, in_container=self.image is not None)
        return {"script" if self.script else "command": problem} if problem else {}
