"""`cloud: aws`: EC2."""

from rayfleet.errors import require_extra

require_extra("boto3", "aws")

from rayfleet_provider.clouds.aws.cloud import AwsCloud  # noqa: E402

__all__ = ["AwsCloud"]
