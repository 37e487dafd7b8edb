"""All of a node's environments, as the rest of the agent sees them."""

from collections.abc import Callable

from rayfleet_actors.agent.launchers.environments.for_processes import ProcessEnvironments
from rayfleet_actors.agent.launchers.environments.sharing import Sharing
from rayfleet_actors.agent.launchers.launcher import Job
from rayfleet_actors.agent.workspace.cache import Cache
from rayfleet_actors.protocol.messages import AgentConfig, Head

_MOST_NAMED = 64  # in each report of the node


class Environments:
    def __init__(
        self, config: AgentConfig, head: Head, cache: Cache, live_jobs: Callable[[], list[Job]]
    ) -> None:
        self.cache = cache
        self.sharing = Sharing(config, head, live_jobs)
        self.for_processes = ProcessEnvironments(cache, self.sharing)
        self.names_of_images: dict[str, str] = {}  # by the id of each derived image that this agent has used

    def names(self) -> list[str]:
        """Name the latest ones, for the planner."""
        kinds = (self.for_processes.names(), list(self.names_of_images.values()))
        return sorted({name for names in kinds for name in names[-_MOST_NAMED:]})
