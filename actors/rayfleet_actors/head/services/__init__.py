"""Services: replicas that follow the load, behind the gateway."""

from rayfleet_actors.head.services.backend import ServiceBackend
from rayfleet_actors.head.services.pools import Services, start

__all__ = ["ServiceBackend", "Services", "start"]
