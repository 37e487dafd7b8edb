"""Gives each attempt ports of the node that nobody else has."""

import random
import socket
from collections.abc import Iterable

from rayfleet.protocol.views import PortView
from rayfleet.specs.container import Port, parse_port
from rayfleet_actors.agent.errors import LaunchFailed, NodeFault
from rayfleet_actors.agent.launchers.launcher import Binding
from rayfleet_actors.protocol.messages import AgentConfig, Launch

LOOPBACK = "127.0.0.1"
EVERYWHERE = "0.0.0.0"


def is_free(number: int, protocol: str) -> bool:
    with socket.socket(type=socket.SOCK_DGRAM if protocol == "udp" else socket.SOCK_STREAM) as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, protocol == "tcp")
        try:
            probe.bind((EVERYWHERE, number))  # it never listens
        except PermissionError:
            return True  # below 1024, which Docker can still publish
        except OSError:
            return False
    return True


def _fixed_port(launch: Launch) -> int | None:
    """Read the `port` of a replica's service. It comes as PORT, where a kind may have put any text."""
    text = launch.spec.env.get("PORT", "")
    is_port = text.isdecimal() and len(text) <= 5 and 1 <= int(text) <= 65535
    return int(text) if is_port else None


class Ports:
    def __init__(self, config: AgentConfig) -> None:
        self._config = config
        self._settings = config.settings.ports
        self._users: dict[tuple[int, str], str] = {}  # the attempt's name, by port and protocol

    def take(self, name: str, bindings: Iterable[Binding]) -> None:
        self._users |= {(binding.host_port, binding.protocol): name for binding in bindings}

    def release(self, name: str) -> None:
        self._users = {port: user for port, user in self._users.items() if user != name}

    def available(self, number: int, protocol: str) -> bool:
        return (number, protocol) not in self._users and is_free(number, protocol)

    def assign(self, name: str, launch: Launch) -> list[Binding]:
        """Choose and take the node's ports for an attempt.

        A replica's own port is the first. Those of its Ray's head and of that one's dashboard are the last.
        """
        bindings = []
        mapped = launch.spec.image is not None and launch.spec.network == "bridge"
        if launch.replica:
            number = self._from_range("tcp")
            fixed = _fixed_port(launch) if mapped else None
            bindings.append(Binding(fixed or number, number, self._config.private_ip or LOOPBACK))
            self.take(name, bindings)
        for port in dict.fromkeys(map(parse_port, launch.spec.ports)):
            number = self._number(port, mapped)
            bindings.append(Binding(port.port, number, self._address(port), port.protocol))
            self.take(name, bindings)
        if launch.spec.ray:
            for address in (self._config.private_ip or LOOPBACK, LOOPBACK):
                number = self._from_range("tcp")
                bindings.append(Binding(number, number, address))
                self.take(name, bindings)
        return bindings

    def _number(self, port: Port, mapped: bool) -> int:
        if mapped and port.host_port is None:
            return self._from_range(port.protocol)
        if not mapped and port.host_port not in (None, port.port):
            raise LaunchFailed(
                f"ports: only a container on the bridge network can map {port.host_port} to {port.port}; "
                f"give {port.port} alone"
            )
        number = port.host_port or port.port
        if not self.available(number, port.protocol):
            fix = f"give {port.port} alone, to get a free one" if mapped else "choose another"
            raise LaunchFailed(f"ports: {number} is in use on node {self._config.node_id}; {fix}")
        return number

    def _from_range(self, protocol: str) -> int:
        first, last = self._settings.bounds
        # From anywhere in the range, as the local cloud's nodes share one machine and not their tables.
        count = last - first + 1
        start = random.randrange(count)
        for step in range(count):
            number = first + (start + step) % count
            if self.available(number, protocol):
                return number
        raise NodeFault(f"every port of {first}-{last} is in use; widen provider.fleet.ports.range")

    def _address(self, port: Port) -> str:
        if port.address is None:
            return EVERYWHERE if self._settings.open else LOOPBACK
        if not (self._settings.open or port.address.startswith("127.")):
            raise LaunchFailed(
                f"ports: publishing on {port.address} needs provider.fleet.ports.open: true in the cluster "
                "file; or leave the address out and use rayfleet port-forward"
            )
        return port.address

    def view(self, binding: Binding) -> PortView:
        host = binding.address
        if host == EVERYWHERE:
            host = self._config.public_ip or self._config.private_ip or LOOPBACK
        return PortView(port=binding.port, host_port=binding.host_port, address=f"{host}:{binding.host_port}")
