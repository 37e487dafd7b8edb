"""What `cloud: gcp` uses of Ray's private modules."""

from typing import Any

from ray._private.accelerators.tpu import get_num_tpu_visible_chips_per_host as chips_per_host
from ray.autoscaler._private.gcp.config import DEFAULT_SERVICE_ACCOUNT_ID, HAS_TPU_PROVIDER_FIELD
from ray.autoscaler._private.gcp.config import _configure_iam_role as configure_iam_role
from ray.autoscaler._private.gcp.config import _configure_key_pair as configure_key_pair
from ray.autoscaler._private.gcp.config import _configure_subnet as configure_subnet
from ray.autoscaler._private.gcp.config import _validate_tpu_config as validate_tpu_config
from ray.autoscaler._private.gcp.config import tpu_accelerator_config_to_type as accelerator_config_to_type
from ray.autoscaler._private.gcp.node import GCPTPU, GCPTPUNode
from ray.autoscaler._private.gcp.tpu_command_runner import TPUCommandRunner

from rayfleet_provider.cloud import Config

__all__ = [
    "DEFAULT_SERVICE_ACCOUNT_ID",
    "HAS_TPU_PROVIDER_FIELD",
    "accelerator_config_to_type",
    "chips_per_host",
    "configure_iam_role",
    "configure_key_pair",
    "configure_subnet",
    "host_runners",
    "validate_tpu_config",
]


def host_runners(node: Config, arguments: Config) -> list[Any]:
    """Make a command runner for each host of a TPU. Only the first passes on the `TPU-*-head` resource."""
    tpu = GCPTPUNode(node, GCPTPU(None, "", "", ""))
    runners: list[Any] = TPUCommandRunner(tpu, **arguments)._command_runners
    return runners
