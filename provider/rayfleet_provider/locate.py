"""`python -m rayfleet_provider.locate FILE` finds a cluster's head in its cloud and records the way there."""

import sys

from rayfleet.errors import FleetError
from rayfleet.formats import connection
from rayfleet_provider import _ray
from rayfleet_provider.provider import FleetProvider
from rayfleet_provider.setup import head, lifecycle, prepare


def locate(file: str) -> connection.Connection:
    cluster = lifecycle.check(file)
    # Only the cloud's bootstrap knows the key when the file names none.
    if cluster["provider"]["cloud"] in ("aws", "gcp") and "ssh_private_key" not in cluster.get("auth", {}):
        cluster = _ray.bootstrap(cluster)
    else:
        cluster = prepare.outline(cluster)
    name = cluster["cluster_name"]
    found = FleetProvider(cluster["provider"], name).locate()
    if not connection.cluster_file(name).exists():
        head.remember_file(name, lifecycle.check(file))
    return found


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: python -m rayfleet_provider.locate FILE")
    try:
        locate(sys.argv[1])
    except FleetError as error:
        sys.exit(str(error))
