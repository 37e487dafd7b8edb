"""Runs `ray start`, with no port, socket or folder that another Ray on the machine could have."""

from __future__ import annotations

import json
import os
import site
import socket
import sys
import time
from pathlib import Path
from typing import Any

from . import agent_line
from ._ray import Cluster, ray_start
from .settings import HEAD_NAME, Head, Settings

_WORKER_TYPE = "worker"
_PLACES = "places"
_ANY_PORT = ("object-manager", "node-manager", "min-worker", "max-worker", "dashboard-agent-listen")
_TRIES = 60
_FOR_EVER = str(10**9)
_OF_THE_AUTOSCALER = {
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    # A worker may wait in the fleet's queue for days. Asking again would lose its place there.
    "RAY_AUTOSCALER_RECONCILE_ALLOCATE_STATUS_TIMEOUT_S": _FOR_EVER,
    "AUTOSCALER_METRIC_PORT": "0",
}
_OF_EVERY_NODE = {
    "RAY_enable_autoscaler_v2": "1",  # the first one knows nodes by their address, which workers share
    "DASHBOARD_METRIC_PORT": "0",
}
_UNLESS_SET = {
    # The autoscaler also calls a task infeasible that only waits for one of the most workers.
    "RAY_enable_infeasible_task_early_exit": "0",
    # Serve's proxies would all share port 8000, and so get the requests of other clusters on the machine.
    "SERVE_SOCKET_REUSE_PORT_ENABLED": "0",
    "RAY_SERVE_WORKER_PROXY_HTTP_PORT": "0",
    "TEST_WORKER_NODE_HTTP_PORT": "0",  # its earlier name
}


def start(own: Settings) -> None:
    os.environ.update({**_UNLESS_SET, **os.environ, **_OF_EVERY_NODE})
    os.environ["RAY_CLOUD_INSTANCE_ID"] = own.name
    os.environ["RAY_NODE_TYPE_NAME"] = HEAD_NAME if own.head else _WORKER_TYPE
    if own.head:
        _start_head(own, own.head)
    else:
        _start_worker(own)


def _start_ray(own: Settings, options: list[str], only_for: dict[str, dict[str, str]]) -> None:
    common = [
        f"--num-cpus={own.resources['CPU']}",
        f"--num-gpus={own.resources['GPU']}",
        f"--memory={own.resources['memory']}",
        f"--object-store-memory={own.resources['object_store_memory']}",
        *(f"--{name}-port=0" for name in _ANY_PORT),
    ]
    host = socket.gethostbyname(own.host)  # a cluster file may list its machines by name
    ray_start([*common, *options], host, own.temp, only_for)


def _start_head(own: Settings, head: Head) -> None:
    config = _autoscaling_config(own, head)
    file = Path(own.temp, "ray_bootstrap_config.yaml")
    file.write_text(json.dumps(config))
    options = [
        "--head",
        f"--port={own.address.rpartition(':')[2]}",
        "--dashboard-host=127.0.0.1",
        f"--dashboard-port={head.dashboard_port}",
        f"--autoscaling-config={file}",
        f"--temp-dir={own.temp}",
    ]
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), sys.argv[0]]))
    only_for = {
        # Unless that file is in its home, the dashboard asks the clouds' metadata addresses where it runs.
        "start_api_server": {"HOME": own.temp, "PYTHONUSERBASE": site.getuserbase()},
        "start_monitor": {**_OF_THE_AUTOSCALER, "PYTHONPATH": search_path},
    }
    _start_ray(own, options, only_for)
    cluster = Cluster(own.address)
    cluster.put(_PLACES, json.dumps(head.places))
    cluster.describe(config["available_node_types"])


def _autoscaling_config(own: Settings, head: Head) -> dict[str, Any]:
    def node_type(resources: dict[str, int], least: int, most: int) -> dict[str, Any]:
        present = {name: amount for name, amount in resources.items() if amount}
        return {"resources": present, "node_config": {}, "min_workers": least, "max_workers": most}

    return {
        "cluster_name": "action",
        "provider": {
            "type": "external",
            "module": f"{__package__}.provider.Workers",
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
        },
        "available_node_types": {
            HEAD_NAME: node_type(own.resources, 0, 0),
            _WORKER_TYPE: node_type(head.worker, head.least_workers, head.most_workers),
        },
        "head_node_type": HEAD_NAME,
        "max_workers": head.most_workers,
        "upscaling_speed": max(1, head.most_workers),
        "idle_timeout_minutes": max(1, head.idle_timeout) / 60,
        "file_mounts": {},
        "cluster_synced_files": [],
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
        "head_start_ray_commands": [],
        "worker_start_ray_commands": [],
    }


def _start_worker(own: Settings) -> None:
    _borrow_places(Cluster(own.address))
    _start_ray(own, [f"--address={own.address}"], only_for={})


def _borrow_places(cluster: Cluster) -> None:
    """Have the paths of the head's folders lead to this worker's, as the program passes such paths on."""
    problem = "its head has not finished starting"
    for _ in range(_TRIES):
        try:
            if places := cluster.get(_PLACES):
                agent_line.ask("/ray/places", json.loads(places))
                return
        except agent_line.NoAnswer as error:
            problem = str(error)
        time.sleep(1)
    sys.exit(f"This worker cannot join: {problem}")
