import os

from hypothesis import HealthCheck, settings

# Set before Ray or a cloud client is imported, so that nothing leaves this machine.
os.environ.update(
    RAY_USAGE_STATS_ENABLED="0",
    RAY_USAGE_STATS_REPORT_URL="",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="testing",
    AWS_SECRET_ACCESS_KEY="testing",
    NO_GCE_CHECK="true",
    UV_PYTHON_DOWNLOADS="never",
)
for name in ("RAYFLEET_CLUSTER", "RAYFLEET_TOKEN", "RAY_ADDRESS", "AWS_PROFILE", "AWS_SESSION_TOKEN"):
    os.environ.pop(name, None)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

pytest_plugins = ["rigs.shared", "rigs.s3", "rigs.gcs"]
