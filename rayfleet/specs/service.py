"""A service: an action with a name, whose replicas follow the load on one address."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rayfleet.errors import InvalidInput
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.action_types import Label
from rayfleet.specs.fields import AnyCase, Seconds, Spec, Text, lowered
from rayfleet.specs.units import parse_mib

MOST_REPLICAS = 1000
_LONGEST_WINDOW = 3600

_NAME = re.compile(r"[a-z]([-a-z0-9]{0,61}[a-z0-9])?")
_UNEXPANDED_PORT = re.compile(r"(\S*[=:])?\$(PORT|\{PORT\})")
_DEFAULT_TARGETS = {"concurrency": 100, "rps": 200, "cpu": 80}
_KNATIVE_CLASSES = ".autoscaling.knative.dev"
_GATEWAY_FIELDS = ("queue_size", "queue_timeout", "drain_timeout")
# A change to a setting needs no new version. A change to any other field does.
_SETTINGS = {"autoscaling", "auth", *_GATEWAY_FIELDS}
_SERVICE_FIELDS = {*_SETTINGS, "port", "readiness", "keep_prefix", "annotations"}
_NOT_FOR_REPLICAS = {
    "id": "each replica gets its own",
    "retries": "a replica that ends is always replaced",
    "timeout": "replicas run for as long as they are needed (see autoscaling.inactivity_ttl)",
    "after": "replicas start whenever they are needed",
    "group": "replicas come and go one by one",
    "ray": "a replica is one server (run Ray Serve as an action with `ray`)",
    "tty": "nobody types into a replica (use `rayfleet exec -it`)",
    "keep_warm": "see autoscaling.scale_down_delay",
    "keep_on_failure": "a replica that ends is replaced at once",
    "resume_from": "replicas start afresh (give an action's outputs as inputs)",
}


def check_service_name(name: str) -> str:
    """Check a service's name, which is part of a URL, and on Kubernetes of a host name."""
    if not _NAME.fullmatch(name):
        raise InvalidInput(
            f"{name[:70]!r} is not a service's name; use up to 63 lowercase letters, digits and '-', "
            "from a letter to a letter or digit"
        )
    return name


def below(prefix: str, path: str) -> str:
    """Put a prefix before a path, unless the path has it already."""
    has_it = f"{path.partition('?')[0]}/".startswith(f"{prefix}/")
    return path if has_it else prefix + path


def _percent(value: object) -> object:
    return value.strip().removesuffix("%") if isinstance(value, str) else value


def _path(text: str) -> str:
    if not re.fullmatch(r"[!-~]{1,1000}", text) or "://" in text.partition("?")[0]:
        raise InvalidInput("must be a path on the replica without spaces, such as /health")
    return "/" + text.removeprefix("/")


def _class(value: object) -> object:
    return value.strip().lower().removesuffix(_KNATIVE_CLASSES) if isinstance(value, str) else value


def _no_flag(value: object) -> object:
    if isinstance(value, bool):
        raise InvalidInput("must be a number")
    return value


def _one_port(value: object) -> object:
    if isinstance(value, bool | list) or (isinstance(value, str) and not value.strip().isdecimal()):
        raise InvalidInput("must be one number, such as 8000: the port on which the container listens")
    return value


ServicePort = Annotated[int, Field(ge=1, le=65535), BeforeValidator(_one_port)]
Readiness = Annotated[Text, AfterValidator(_path)]
_Count = Annotated[int, BeforeValidator(_no_flag), Field(ge=0, le=MOST_REPLICAS)]
_Positive = Annotated[Seconds, Field(gt=0)]


class Autoscaling(Spec):
    """Knative's fields and defaults. As there, 0 means no limit for `max_scale` and `concurrency`."""

    metric: Annotated[Literal["concurrency", "rps", "cpu", "memory"], AnyCase] = "concurrency"
    # For each replica: requests at once, requests a second, percent of its `cpus`, or MiB.
    target: Annotated[float, BeforeValidator(_no_flag), Field(ge=0.01)] | None = None
    target_utilization: Annotated[float, BeforeValidator(_percent)] = 70
    window: Seconds = Field(60, ge=1, le=_LONGEST_WINDOW)
    panic_window_percentage: Annotated[float, BeforeValidator(_percent)] = Field(10, ge=1, le=100)
    panic_threshold_percentage: Annotated[float, BeforeValidator(_percent)] = Field(200, ge=110, le=1000)
    min_scale: _Count = 0
    max_scale: _Count = 0
    initial_scale: _Count = 1
    concurrency: Annotated[int, BeforeValidator(_no_flag)] = Field(0, ge=0, le=100_000)
    scale_to_zero_pod_retention_period: Seconds = 0
    scale_down_delay: Seconds = 0
    progress_deadline: _Positive = 600
    inactivity_ttl: _Positive | None = None
    autoscaler_class: Annotated[Literal["kpa", "hpa"], BeforeValidator(_class)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _target_with_a_unit(cls, data: Any) -> Any:
        target = data.get("target") if isinstance(data, dict) else None
        if not isinstance(target, str):
            return data
        metric = lowered(data.get("metric"))
        if metric == "memory" and target.strip()[-1:].isalpha():
            return {**data, "target": parse_mib(target)}
        if metric == "cpu":
            return {**data, "target": _percent(target)}
        return data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not 1 < self.target_utilization <= 100:
            raise InvalidInput("target_utilization is a percentage above 1 and up to 100, such as 70")
        self._check_scales()
        self._check_target()
        if not self.follows_requests:
            self._check_for_a_resource_metric()
        wrong_class = "hpa" if self.follows_requests else "kpa"
        if self.autoscaler_class == wrong_class:
            raise InvalidInput(
                f"autoscaler_class {self.autoscaler_class} cannot follow metric {self.metric}: "
                "kpa follows concurrency and rps, and hpa follows cpu and memory"
            )
        return self

    def _check_scales(self) -> None:
        for name in ("min_scale", "initial_scale"):
            count = getattr(self, name)
            if 0 < self.max_scale < count:
                raise InvalidInput(f"{name} ({count}) is above max_scale ({self.max_scale}); change one")

    def _check_target(self) -> None:
        if self.metric == "concurrency" and self.target and 0 < self.concurrency < self.target:
            raise InvalidInput(
                f"target ({self.target:g}) is above concurrency ({self.concurrency}), "
                "which no replica may exceed; lower target or leave it out"
            )
        if self.metric == "memory" and self.target is None:
            raise InvalidInput("metric memory needs a target for each replica, such as 2GiB")

    def _check_for_a_resource_metric(self) -> None:
        """Refuse what only makes sense when requests are counted."""
        given = self.model_fields_set
        for name in ("min_scale", "initial_scale"):
            if name in given and getattr(self, name) == 0:
                raise InvalidInput(
                    f"{name} is 0, but metric {self.metric} needs a replica to measure; "
                    "use metric concurrency or rps to scale to zero"
                )
        for name in sorted(given):
            if name.startswith(("panic_", "target_", "scale_to_zero_")):
                raise InvalidInput(f"{name} does not apply to metric {self.metric}; remove it")

    @property
    def follows_requests(self) -> bool:
        return self.metric in ("concurrency", "rps")

    @property
    def fewest(self) -> int:
        return self.min_scale if self.follows_requests else max(1, self.min_scale)

    @property
    def most(self) -> int:
        return self.max_scale or MOST_REPLICAS

    @property
    def load_per_replica(self) -> float:
        """What the autoscaler aims for, in the metric's unit."""
        limit = self.concurrency if self.metric == "concurrency" else 0
        target = self.target or limit or _DEFAULT_TARGETS[self.metric]
        return target * self.target_utilization / 100 if self.follows_requests else target


class ServiceSpec(ActionSpec):
    name: Annotated[Text, AfterValidator(check_service_name)]
    autoscaling: Autoscaling = Field(default_factory=Autoscaling)
    port: ServicePort | None = None  # in the container; without it, the fleet chooses
    readiness: Readiness | None = None  # without it, any answer will do
    keep_prefix: bool = False
    auth: Annotated[Literal["token", "none"], AnyCase] = "token"

    queue_size: int = Field(1000, ge=1, le=10_000)
    queue_timeout: _Positive | None = None  # by default, the progress deadline
    drain_timeout: Seconds = 300

    annotations: dict[Label, Text] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _fit_to_serve(self) -> Self:
        for name, why in _NOT_FOR_REPLICAS.items():
            if getattr(self, name):
                raise InvalidInput(f"{name} does not apply to a service: {why}; remove it")
        if self.nodes > 1:
            raise InvalidInput("nodes does not apply to a service: see autoscaling.min_scale; remove it")
        if "PORT" in self.env or "PORT" in self.secrets:
            raise InvalidInput(
                "PORT is set by the fleet for each replica; remove it, and listen on $PORT "
                "(a container may name a fixed one as `port`)"
            )
        if self.kind is None:  # else its kind may bring the image
            self.check_port(self)
        for name, words in (("command", self.command), ("entrypoint", self.entrypoint)):
            if isinstance(words, list) and any(map(_UNEXPANDED_PORT.fullmatch, words)):
                raise InvalidInput(f"{name} is a list, in which $PORT stays as it is; write $(PORT)")
        if self.pool == "kubernetes":
            self._check_for_knative()
        elif self.annotations or self.autoscaling.autoscaler_class:
            name = "annotations" if self.annotations else "autoscaling.autoscaler_class"
            raise InvalidInput(f"{name} applies only with pool: kubernetes; remove it")
        return self

    def check_port(self, replica: ActionSpec) -> None:
        """Refuse a fixed port for replicas that have no network of their own."""
        if self.port is None:
            return
        if replica.image is None:
            raise InvalidInput(
                "port is a container's fixed port, but replicas without an image share their node's ports; "
                "remove it, and have the server listen on $PORT, which is $(PORT) in a list"
            )
        if replica.network != "bridge":
            raise InvalidInput(
                "port needs network: bridge, since replicas on the host's network share their node's ports; "
                "use that, or remove port and have the server listen on $PORT"
            )

    def _check_for_knative(self) -> None:
        for name in _GATEWAY_FIELDS:
            if name in self.model_fields_set:
                raise InvalidInput(f"{name} is a setting of the gateway, which pool: kubernetes does not use")
        shortest = {"window": 6, "scale_down_delay": 0, "scale_to_zero_pod_retention_period": 0}
        for name, least in shortest.items():
            seconds = getattr(self.autoscaling, name)
            if seconds % 1 or not least <= seconds <= _LONGEST_WINDOW:
                raise InvalidInput(f"on Kubernetes, autoscaling.{name} is whole seconds from {least}s to 1h")

    @property
    def kept_prefix(self) -> str:
        """What every path that a replica sees begins with."""
        return f"/{self.name}" if self.keep_prefix else ""

    @property
    def may_lack_a_port(self) -> bool:
        """Whether its container is told no port, and so may well listen on one of its own."""
        is_told = self.port is not None or "PORT" in str([self.entrypoint, self.command, self.script])
        return self.image is not None and self.network == "bridge" and not is_told

    def action(self) -> dict[str, Any]:
        """Give the fields that it has in common with an action."""
        return {name: value for name, value in self.dump().items() if name not in _SERVICE_FIELDS}

    def replica(self) -> dict[str, Any]:
        """Give the action that each replica on a node runs. Its agent reads a fixed port from PORT."""
        if self.port is None:
            return self.action()
        return self.action() | {"env": self.env | {"PORT": str(self.port)}}

    def same_replicas(self, other: "ServiceSpec") -> bool:
        """Say whether one can take the other's place without a new version."""
        return self.model_dump(exclude=_SETTINGS) == other.model_dump(exclude=_SETTINGS)

    def rescaled(self, min_scale: int | None, max_scale: int | None) -> "ServiceSpec":
        scaling = self.autoscaling.dump()
        if min_scale is not None:
            scaling["min_scale"] = min_scale
        if max_scale is not None:
            scaling["max_scale"] = max_scale
            if 0 < max_scale < self.autoscaling.initial_scale:
                scaling["initial_scale"] = max_scale
        # Only the scaling is new input: the rest was accepted, perhaps under other rules.
        return self.model_copy(update={"autoscaling": Autoscaling.parse(scaling, at=("autoscaling",))})
