"""The options that kafka-python's producer and consumer share."""

import os
from typing import Any

from rayfleet.specs.publishing import KafkaSettings
from rayfleet_actors.head.runtime import Runtime

KAFKA_FIX = "check the brokers, their topics and provider.fleet.kafka"


def client_options(runtime: Runtime, settings: KafkaSettings) -> dict[str, Any]:
    """Give the options as they are now. Ask for each connection, as the password may be set or changed."""
    timeout_ms = int(settings.delivery_timeout * 1000)
    options: dict[str, Any] = {
        "bootstrap_servers": settings.bootstrap_servers,
        "client_id": f"rayfleet-{runtime.config.cluster}",
        "security_protocol": settings.security_protocol,
        "bootstrap_timeout_ms": timeout_ms,
        "reconnect_backoff_max_ms": 5000,
        "metrics_enabled": False,
    }
    if settings.api_version:
        options["api_version"] = tuple(map(int, settings.api_version.split(".")))
    if secret := settings.sasl_password_secret:
        options["sasl_mechanism"] = settings.sasl_mechanism
        options["sasl_plain_username"] = settings.sasl_username
        options["sasl_plain_password"] = runtime.secrets.values([secret])[secret]
    for name in ("ssl_cafile", "ssl_certfile", "ssl_keyfile"):
        if path := getattr(settings, name):
            options[name] = os.path.expanduser(path)
    return options
