"""What the provider uses of Ray. Its commands are imported late, as the autoscaler needs none of them."""

import logging
import traceback
from typing import Any, Literal

from ray._private.event import event_logger
from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.node_provider import NodeProvider

__all__ = [
    "NodeLaunchException",
    "NodeProvider",
    "bootstrap",
    "hurry_teardown",
    "hush_legacy_warning",
    "teardown_under_way",
    "tell_jobs",
]


def bootstrap(cluster: dict[str, Any]) -> dict[str, Any]:
    """Prepare a cluster file as `ray exec` does."""
    from ray.autoscaler._private import commands

    prepared: dict[str, Any] = commands._bootstrap_config(cluster)
    return prepared


def hush_legacy_warning() -> None:
    """Silence Ray's warning, on each pass, of two empty fields that it added to the file itself."""
    logger = logging.getLogger("ray.autoscaler._private.util")
    logger.addFilter(lambda record: "Dropping the empty legacy field" not in record.getMessage())


def tell_jobs(text: str) -> None:
    """Print a warning in the output of every Ray job, among the autoscaler's own messages."""
    if events := event_logger._event_logger.get("AUTOSCALER"):  # only the autoscaler's process has one
        events.warning(text)


def hurry_teardown() -> None:
    """Shorten the five seconds that `ray down` waits for machines, for clouds that end them at once."""
    from ray.autoscaler._private import commands

    commands.POLL_INTERVAL = 0.1


def teardown_under_way() -> Literal["cluster", "workers"] | None:
    """Say what the `ray down` that has called us is ending, if one has. Ray does not tell a provider."""
    for frame, _ in traceback.walk_stack(None):
        is_rays = frame.f_globals.get("__name__") == "ray.autoscaler._private.commands"
        if is_rays and frame.f_code.co_name == "teardown_cluster":
            return "workers" if frame.f_locals["workers_only"] else "cluster"
    return None
