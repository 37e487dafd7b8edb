"""`cloud: gcp`: Compute Engine and Cloud TPU."""

from rayfleet.errors import require_extra

require_extra("googleapiclient", "gcp")

from rayfleet_provider.clouds.gcp.cloud import GcpCloud  # noqa: E402

__all__ = ["GcpCloud"]
