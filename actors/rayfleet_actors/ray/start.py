"""`python -m rayfleet_actors.start`: the head's last start command, which starts the scheduler."""

import logging
import os
import sys
import time
from pathlib import Path

import ray
import yaml
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayfleet.errors import FleetError
from rayfleet.protocol.catalog import NAMESPACE, SCHEDULER_ACTOR
from rayfleet.storage.files import state_folder
from rayfleet_actors.head.store import backup
from rayfleet_actors.ray import _ray
from rayfleet_actors.ray.scheduler import SchedulerActor

_START_SECONDS = 300


def _end_the_previous() -> None:
    """`ray up --no-restart` leaves Ray running, but the scheduler must read the new cluster file."""
    try:
        ray.kill(ray.get_actor(SCHEDULER_ACTOR))
        for _ in range(100):
            time.sleep(0.1)
            ray.get_actor(SCHEDULER_ACTOR)
    except ValueError:  # there is none
        return


def start() -> str | None:
    """Returns why the scheduler cannot run, if so."""
    config = yaml.safe_load(Path("~/ray_bootstrap_config.yaml").expanduser().read_bytes())
    ray.init("auto", namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    _end_the_previous()
    backup.restore(state_folder())
    options = {
        "name": SCHEDULER_ACTOR,
        "lifetime": "detached",
        "num_cpus": 0,
        "max_restarts": -1,
        "max_concurrency": 10_000,
        "enable_task_events": False,
        "scheduling_strategy": NodeAffinitySchedulingStrategy(
            ray.get_runtime_context().get_node_id(), soft=False
        ),
    }
    port = int(os.environ["RAYFLEET_API_PORT"])
    actor = ray.remote(SchedulerActor).options(**options).remote(config, port, _ray.auth_token())
    problem: str | None = ray.get(actor.problem.remote(), timeout=_START_SECONDS)
    return problem


def main() -> None:
    try:
        problem = start()
    except FleetError as error:
        problem = str(error)
    if problem:
        sys.exit(f"rayfleet: {problem}")
    print("rayfleet's scheduler is running.")
