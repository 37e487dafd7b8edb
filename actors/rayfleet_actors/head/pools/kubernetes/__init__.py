"""The Kubernetes pool: actions as Jobs, and services as Knative Services or Deployments."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rayfleet_actors.head.runtime import Runtime
    from rayfleet_actors.head.services import ServiceBackend


def start(runtime: "Runtime") -> "ServiceBackend | None":
    """Add the pool, if the cluster file has one."""
    if runtime.config.settings.kubernetes is None:
        return None
    from rayfleet_actors.head.pools.kubernetes.assembly import assemble

    return assemble(runtime, runtime.config.settings.kubernetes)
