"""Starts the scheduler. This is the head's last start command."""

import logging
import os
import sys
from pathlib import Path

import ray
import yaml
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rayfleet.errors import FleetError
from rayfleet.protocol.catalog import NAMESPACE, SCHEDULER_ACTOR
from rayfleet.protocol.notices import NOTE
from rayfleet.storage.files import state_folder
from rayfleet_actors.head.claims import AGENT_PREFIX
from rayfleet_actors.head.config import FleetConfig
from rayfleet_actors.head.recovery import succession
from rayfleet_actors.head.store import backup
from rayfleet_actors.ray import _ray, scheduler_actor
from rayfleet_actors.ray.line import end_named_actor, find_named_actor, is_of_first_release

_START_SECONDS = 1800  # a restore of a large store is part of it


def _end_the_previous() -> None:
    """`ray up --no-restart` leaves Ray running, but the scheduler must read the new cluster file and code."""
    # Ray prints a traceback for each actor of an earlier release whose class it cannot load here.
    logging.getLogger("ray._private.function_manager").setLevel(logging.CRITICAL)
    end_named_actor(SCHEDULER_ACTOR)
    # An agent of the first release would take its failure to call the new scheduler for lost outputs. So
    # those go before it starts. Their actions run on, and the scheduler gives each node a new agent.
    for name in ray.util.list_named_actors():
        agent = find_named_actor(name) if name.startswith(AGENT_PREFIX) else None
        if agent and is_of_first_release(agent):
            end_named_actor(name)


def start() -> str | None:
    """Start the scheduler's actor, and return why it cannot run, if it cannot."""
    config = yaml.safe_load(Path("~/ray_bootstrap_config.yaml").expanduser().read_bytes())
    ray.init("auto", namespace=NAMESPACE, log_to_driver=False, logging_level=logging.ERROR)
    copy_found = succession.prepare_for_up(FleetConfig.of(config), state_folder())
    _end_the_previous()
    backup.restore(state_folder(), copy_found=copy_found)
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
    ray.cloudpickle.register_pickle_by_value(scheduler_actor)
    actor_class = ray.remote(scheduler_actor.SchedulerActor)
    actor = actor_class.options(**options).remote(config, port, _ray.auth_token())
    problem: str | None = ray.get(actor.problem.remote(), timeout=_START_SECONDS)
    if problem is None:
        for note in ray.get(actor.notes.remote(), timeout=_START_SECONDS):
            print(f"{NOTE}{note}")
    return problem


def main() -> None:
    try:
        problem = start()
    except FleetError as error:
        problem = str(error)
    if problem:
        sys.exit(f"rayfleet: {problem}")
    print("rayfleet's scheduler is running.")
