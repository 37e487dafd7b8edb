"""`provider.fleet.listen`: serve the API over TLS, for a team that has no SSH key to the head."""

import ipaddress
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rayfleet.errors import InvalidInput
from rayfleet.specs.fields import Spec, Text


def _ip_address(text: str) -> str:
    if text == "localhost":
        return "127.0.0.1"
    try:
        return str(ipaddress.ip_address(text.strip().strip("[]")))
    except ValueError:
        raise InvalidInput(
            "must be an address of the head, or 0.0.0.0 for all; put a name in `name`"
        ) from None


def _port_or_off(value: object) -> object:
    if value is True:
        raise InvalidInput("must be a port, or false; leave it out for the API's port plus one")
    return value


class ListenSettings(Spec):
    host: Annotated[Text, AfterValidator(_ip_address)] = "0.0.0.0"
    port: int = Field(8443, ge=1, le=65535)
    # For services: port + 1 by default; false keeps them on loopback.
    gateway_port: Annotated[int | None, BeforeValidator(_port_or_off)] = Field(None, ge=0, le=65535)
    name: Text | None = Field(None, pattern=r"^[A-Za-z0-9.:-]{1,253}$")  # by which the team reaches the head
    # PEM files on the head. Without them it signs a certificate of its own.
    cert: Text | None = None
    key: Text | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.cert is None) != (self.key is None):
            raise InvalidInput("give both cert and key, or neither for a self-signed certificate")
        if self.public_gateway_port in (self.port, 65536):
            raise InvalidInput("gateway_port must be a port other than the API's, or false")
        return self

    @property
    def public_gateway_port(self) -> int | None:
        if self.gateway_port is None:
            return self.port + 1
        return self.gateway_port or None


def _expand(value: Any) -> Any:
    """Turn a short form, such as `true`, `8443` or `0.0.0.0:8443`, into the mapping."""
    if isinstance(value, bool):
        return {} if value else None
    if value is None or isinstance(value, Mapping | ListenSettings):
        return value
    text = str(value).strip().removeprefix("https://").rstrip("/")
    if text.startswith("http://"):
        raise InvalidInput("only TLS is served; remove http://")
    if text.isdecimal():
        return {"port": text}
    host, _, port = text.rpartition(":")
    has_port = text.count(":") == 1 or host.endswith("]")
    return {"host": host or None, "port": port} if has_port else {"host": text}


Listen = Annotated[ListenSettings | None, BeforeValidator(_expand)]
