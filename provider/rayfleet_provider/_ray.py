"""What the provider uses of Ray. Its commands are imported late, as the autoscaler needs none of them."""

import logging
from typing import Any

from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.node_provider import NodeProvider

__all__ = ["NodeLaunchException", "NodeProvider", "bootstrap", "hurry_teardown", "hush_legacy_warning"]


def bootstrap(cluster: dict[str, Any]) -> dict[str, Any]:
    """Prepare a cluster file as `ray exec` does."""
    from ray.autoscaler._private import commands

    prepared: dict[str, Any] = commands._bootstrap_config(cluster)
    return prepared


def hush_legacy_warning() -> None:
    """Silence Ray's warning, on each pass, of two empty fields that it added to the file itself."""
    logger = logging.getLogger("ray.autoscaler._private.util")
    logger.addFilter(lambda record: "Dropping the empty legacy field" not in record.getMessage())


def hurry_teardown() -> None:
    """Shorten the five seconds that `ray down` waits for machines, for clouds that end them at once."""
    from ray.autoscaler._private import commands

    commands.POLL_INTERVAL = 0.1
