import sys

import pytest

from rigs import small_server


@pytest.fixture
def model():
    """A service file's fields, for a real HTTP server on a slice."""

    def fields(name="model", env=None, auth="none", **autoscaling):
        return {
            "name": name,
            "command": [sys.executable, "-S", small_server.__file__],
            "gpu_memory": "2GiB",
            "env": env or {},
            "readiness": "/health",
            "auth": auth,
            "autoscaling": autoscaling,
        }

    return fields
