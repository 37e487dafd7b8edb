"""What the attempts of a node share."""

from collections.abc import Callable
from dataclasses import dataclass

from rayfleet_actors.agent.account import Account
from rayfleet_actors.agent.fitness import Fitness
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.launchers.ports import Ports
from rayfleet_actors.agent.node_launchers import NodeLaunchers
from rayfleet_actors.agent.preparation import Preparation
from rayfleet_actors.agent.saving.sending import Uplink
from rayfleet_actors.agent.supervisor.folders import NodeFolder
from rayfleet_actors.agent.workspace.workspaces import Workspaces
from rayfleet_actors.protocol.messages import (
    AgentConfig,
    Head,
)


@dataclass(frozen=True)
class Surroundings:
    config: AgentConfig
    head: Head
    folder: NodeFolder
    workspaces: Workspaces
    preparation: Preparation
    ports: Ports
    launchers: NodeLaunchers
    fitness: Fitness
    live_jobs: Callable[[], list[Job]]
    own_env: Callable[[str], dict[str, str]]
    containers_in_use: Callable[[], set[str]]
    changed: Callable[[Account, bool], None]  # and whether its status did, or only its log
    uplink: Uplink
