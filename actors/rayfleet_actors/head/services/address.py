"""Where the gateway listens, and so how a service's address begins."""

import ipaddress

from rayfleet_actors.head.access.tls import certificate
from rayfleet_actors.head.runtime import Runtime
from rayfleet_actors.protocol.gateway import PublicListener


class Address:
    def __init__(self, runtime: Runtime) -> None:
        self._scheduler = runtime.scheduler
        self.listener: PublicListener | None = None
        self._host: str | None = None
        if (listen := runtime.config.settings.listen) and (port := listen.public_gateway_port):
            cert, key, _ = certificate(listen, runtime.state)
            self.listener = PublicListener(listen.host, port, str(cert), str(key))
            self._host = listen.name or (
                None if ipaddress.ip_address(listen.host).is_unspecified else listen.host
            )

    def url(self, loopback_port: int) -> str:
        if self.listener is None:
            return f"http://127.0.0.1:{loopback_port}"
        self._host = self._host or self._head_ip()
        host = self._host or "127.0.0.1"
        return f"https://{f'[{host}]' if ':' in host else host}:{self.listener.port}"

    def _head_ip(self) -> str | None:
        heads = (node for node in self._scheduler.nodes() if node["head"])
        return next((node["public_ip"] or node["private_ip"] for node in heads), None)
