"""Ports and volumes, written as in Docker."""

import ipaddress
import posixpath
import re
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

from pydantic import AfterValidator, model_validator

from rayfleet.errors import InvalidInput
from rayfleet.specs.fields import Spec, Text

_PORT = re.compile(r"(?:(?:([0-9.]+):)?([0-9]{0,5}):)?([0-9]{1,5})(?:/(tcp|udp))?")
_VOLUME_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{1,200}")
_VOLUME_OPTIONS = {"ro", "rw", "z", "Z", "nocopy"}


class Port(NamedTuple):
    port: int
    host_port: int | None = None  # None: one from the cluster file's range
    address: str | None = None
    protocol: str = "tcp"


class Volume(NamedTuple):
    source: str | None  # a path on the node or a volume's name; None for a volume of this container alone
    target: str
    options: tuple[str, ...] = ()


def _number(text: str) -> int:
    if not 1 <= int(text) <= 65535:
        raise InvalidInput(f"{text} is not a port; use 1 to 65535")
    return int(text)


def parse_port(text: str) -> Port:
    if not (match := _PORT.fullmatch(text.strip().lower())):
        raise InvalidInput(
            f"{text[:40]!r} is not a port; write it like 8888, 80:8888, 127.0.0.1::8888 or 53/udp"
        )
    address, host_port, port, protocol = match.groups()
    try:
        address = address and str(ipaddress.IPv4Address(address))
    except ValueError:
        raise InvalidInput(f"{address[:40]!r} is not an IPv4 address; write it like 127.0.0.1") from None
    return Port(_number(port), _number(host_port) if host_port else None, address, protocol or "tcp")


def parse_volume(text: str) -> Volume:
    parts = text.strip().split(":")
    source, target = (None, parts[0]) if len(parts) == 1 else parts[:2]
    options = tuple(parts[2].split(",")) if len(parts) == 3 else ()
    if len(parts) > 3 or not target.startswith("/") or not target.strip("/."):
        raise InvalidInput(
            f"{text[:60]!r} is not a volume; write it like /on/node:/in/container, or name:/data:ro"
        )
    if source is not None and not (source.startswith("/") or _VOLUME_NAME.fullmatch(source)):
        raise InvalidInput(
            f"{source[:60]!r} must be an absolute path on the node or a volume's name; "
            "send a folder of your own as code"
        )
    if unknown := set(options) - _VOLUME_OPTIONS:
        raise InvalidInput(f"{min(unknown)[:20]!r} is not a volume option; use ro, rw, z, Z or nocopy")
    return Volume(source, posixpath.normpath(target), options)


def check_port(text: str) -> str:
    parse_port(text)
    return text


def check_volume(text: str) -> str:
    parse_volume(text)
    return text


def _parse_range(text: str) -> range:
    match = re.fullmatch(r"\s*([0-9]{1,5})\s*(?:[-:]\s*([0-9]{1,5})\s*)?", text)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise InvalidInput(f"{text[:40]!r} is not a range of ports; write it like 20000-29999")
    return range(_number(match[1]), _number(match[2] or match[1]) + 1)


def _check_range(text: str) -> str:
    _parse_range(text)
    return text


class PortSettings(Spec):
    """`provider.fleet.ports`: these fields, or the range alone."""

    range: Annotated[Text, AfterValidator(_check_range)] = "20000-29999"
    open: bool = False  # publish on every address of the node, not on its loopback alone

    @model_validator(mode="before")
    @classmethod
    def _bare_range(cls, data: Any) -> Any:
        if isinstance(data, list) and len(data) == 2:
            return {"range": f"{data[0]}-{data[1]}"}
        return data if isinstance(data, Mapping | cls) else {"range": data}

    @property
    def bounds(self) -> tuple[int, int]:
        """The first port and the last."""
        numbers = _parse_range(self.range)
        return numbers[0], numbers[-1]
