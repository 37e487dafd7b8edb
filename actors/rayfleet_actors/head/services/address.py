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
        listen = runtime.config.settings.listen
        if listen is None or not listen.public_gateway_port:
            return
        cert, key, _ = certificate(listen, runtime.state)
        self.listener = PublicListener(listen.host, listen.public_gateway_port, str(cert), str(key))
        if listen.name:
            self._host = listen.name
        elif not ipaddress.ip_address(listen.host).is_unspecified:
            self._host = listen.host

    def url(self, loopback_port: int) -> str:
        if self.listener is None:
            return f"http://127.0.0.1:{loopback_port}"
        self._host = self._host or self._head_ip()
        host = self._host or "127.0.0.1"
        if ":" in host:
            host = f"[{host}]"
        return f"https://{host}:{self.listener.port}"

    def _head_ip(self) -> str | None:
        heads = (node for node in self._scheduler.nodes() if node["head"])
        return next((node["public_ip"] or node["private_ip"] for node in heads), None)
