"""`provider.fleet.kafka` and `provider.fleet.webhook`."""

import re
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rayfleet.errors import InvalidInput
from rayfleet.specs.action_types import Id
from rayfleet.specs.fields import Seconds, Spec, Text


def _split(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


def _upper(value: object) -> object:
    return value.strip().upper() if isinstance(value, str) else value


def _matching(pattern: str, fix: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise InvalidInput(f"{text[:60]!r} must be {fix}")
        return text

    return AfterValidator(check)


def _url(text: str) -> str:
    parts = urlsplit(text)
    if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
        raise InvalidInput("must be an http:// or https:// URL")
    return text


Broker = Annotated[Text, _matching(r"(\[[0-9a-fA-F:]+\]|[\w.-]+)(:\d{1,5})?", "like host:9092")]
Topic = Annotated[Text, _matching(r"[A-Za-z0-9._-]{1,249}", "letters, digits, '.', '_' or '-'")]
Interval = Annotated[Seconds, Field(ge=0.1)]


class Topics(Spec):
    events: Topic = "compute_events"
    node_resources: Topic = "compute_node_resources"
    action_resources: Topic = "compute_action_resources"
    logs: Topic = "compute_logs"
    operations: Topic = "compute_operations"
    dead_letters: Topic = "compute_operations_dead_letters"

    @model_validator(mode="after")
    def _no_loop(self) -> Self:
        if list(self.model_dump().values()).count(self.operations) > 1:
            raise InvalidInput("operations is read by the fleet, so it must be a topic of its own")
        return self


class KafkaSettings(Spec):
    bootstrap_servers: Annotated[list[Broker], BeforeValidator(_split), Field(min_length=1)]
    topics: Topics = Field(default_factory=Topics)
    group: Topic | None = None
    node_interval: Interval = 60
    action_interval: Interval = 30
    logs: bool = False
    api_version: Annotated[Text, _matching(r"\d\.\d+(\.\d+)?", "like 3.6")] | None = None
    delivery_timeout: Seconds = Field(30, ge=1, le=3600)

    security_protocol: Annotated[
        Literal["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"], BeforeValidator(_upper)
    ] = "PLAINTEXT"
    sasl_mechanism: Annotated[Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"], BeforeValidator(_upper)] = (
        "PLAIN"
    )
    sasl_username: Text | None = None
    sasl_password_secret: Id | None = None  # the name of a secret, so that no password stands in the file
    ssl_cafile: Text | None = None
    ssl_certfile: Text | None = None
    ssl_keyfile: Text | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for layer in ("sasl", "ssl"):
            given = sorted(name for name in self.model_fields_set if name.startswith(layer))
            if given and layer.upper() not in self.security_protocol:
                raise InvalidInput(
                    f"{given[0]} needs a security_protocol with {layer.upper()}, such as SASL_SSL"
                )
        if "SASL" in self.security_protocol and not (self.sasl_username and self.sasl_password_secret):
            raise InvalidInput("SASL needs sasl_username, and sasl_password_secret: the name of a secret")
        return self


class WebhookSettings(Spec):
    url: Annotated[Text, AfterValidator(_url)]
    secret: Id | None = None  # the name of the secret that signs each request
    only_while_kafka_is_down: bool = False


Webhook = Annotated[
    WebhookSettings | None, BeforeValidator(lambda value: {"url": value} if isinstance(value, str) else value)
]
