"""Has a program that connects to an older Ray attach to its own node, in an action that has `ray`.

Such a Ray takes any node that has the same address. That may be a worker on the same machine, which ends
when it is idle, or whose sockets are in another container.
"""

import json
import os
import sys
from typing import Any


def attach_to_own_node() -> None:
    services: Any = sys.modules["ray._private.services"]
    by_address = services.get_node_to_connect_for_driver
    if by_address.__code__.co_varnames[:2] != ("gcs_address", "node_ip_address"):
        return  # a later Ray, which prefers the head
    own_folder = json.loads(os.environ["RAYFLEET_RAY"])["temp"] + "/"

    def by_folder(gcs_address: str, node_ip_address: str) -> Any:
        tables = sys.modules["ray._private.state"].GlobalState()
        tables._initialize_global_state(services._get_gcs_client_options(gcs_address))
        for node in tables.node_table():
            if node["Alive"] and node["RayletSocketName"].startswith(own_folder):
                return tables.get_node(node["NodeID"])
        return by_address(gcs_address, node_ip_address)

    services.get_node_to_connect_for_driver = by_folder
