"""`provider.fleet`: all of rayfleet's own settings in a cluster file."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from rayfleet.errors import InvalidInput
from rayfleet.specs.action_types import GpuIds, GpuLimit
from rayfleet.specs.container import PortSettings
from rayfleet.specs.fields import Mib, Seconds, Spec, Text, one_or_many
from rayfleet.specs.kinds import Kinds
from rayfleet.specs.kubernetes import KubernetesSettings
from rayfleet.specs.listen import Listen
from rayfleet.specs.publishing import KafkaSettings, Webhook
from rayfleet.specs.storage import Storage

_DAY = 86400


def _dollars(value: object) -> object:
    return value.strip().removeprefix("$") if isinstance(value, str) else value


def _overrun(value: object) -> object:
    return "off" if value is False else value  # YAML reads a bare `off` as false


def _bare_age(value: object) -> object:
    return value if isinstance(value, Mapping) else {"age": value}


Dollars = Annotated[float, BeforeValidator(_dollars), Field(ge=0)]
Fraction = Annotated[float, Field(gt=0, le=1)]


class Retention(Spec):
    """Ended actions, with their logs and outputs, are dropped past either limit."""

    age: Seconds = Field(30 * _DAY, gt=0)
    actions: int = Field(200_000, ge=1)
    log_size: Mib = Field(64, ge=1)  # of one attempt; the oldest lines go first
    size: Annotated[Mib, Field(ge=1)] | None = None  # of all stored code, inputs and outputs
    unsaved: Seconds = _DAY  # how long a node is kept for outputs that could not be saved


class FleetSettings(Spec):
    prices: dict[Text, Dollars] = {}
    linger: Seconds = 10
    policy: Literal["least-waste", "best-fit", "spread", "whole-gpu"] = "least-waste"
    max_hourly_cost: Dollars | None = None
    quotas: dict[Text, Mib] = {}  # GPU memory held at once, by project

    gpu_ids: GpuIds | None = None  # without it, the command and the machine decide
    gpu_limit: GpuLimit = "soft"
    overrun: Annotated[Literal["stop", "warn", "off"], BeforeValidator(_overrun)] = "stop"
    overrun_grace: Seconds = 10
    # The indexes of the cards to use, by node type. The others are left out.
    cards: dict[Text, Annotated[list[int], BeforeValidator(one_or_many)]] = {}
    memory_threshold: Fraction = 0.95
    disk_threshold: Fraction = 0.95

    ports: PortSettings = Field(default_factory=PortSettings)
    listen: Listen = None
    kinds: Kinds = {}
    docker_socket: bool = False
    code_signer: Text | None = None  # an endpoint that signs an expired `code` link afresh
    storage: Storage = None
    retention: Annotated[Retention, BeforeValidator(_bare_age)] = Field(default_factory=Retention)

    kubernetes: KubernetesSettings | None = None
    kafka: KafkaSettings | None = None
    webhook: Webhook = None

    join_timeout: Seconds = Field(20 * 60, gt=0)
    orphan_timeout: Seconds = Field(30 * 60, gt=0)
    lost_node_timeout: Seconds = Field(2 * 60, gt=0)
    max_losses: int = Field(5, ge=1, strict=True)  # in a row and without notice, before an action fails

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.webhook and self.webhook.only_while_kafka_is_down and not self.kafka:
            raise InvalidInput("webhook.only_while_kafka_is_down needs kafka; add that, or remove this")
        return self

    @classmethod
    def of(cls, cluster_config: Mapping[str, Any]) -> "FleetSettings":
        return cls.parse(cluster_config["provider"].get("fleet") or {}, at=("provider", "fleet"))
