"""Which protocol this release speaks, and what its scheduler and its agents can do.

The head is upgraded before its workers, so a scheduler meets agents of every earlier release. A new field
with a default needs nothing here. What the other side would get wrong by ignoring it needs a new ability.
"""

from collections.abc import Iterable
from dataclasses import dataclass

# 1 was the first release's: pickled classes, and no greeting. 3 has `programs`, 4 `frameworks`, 5 the rest.
PROTOCOL = 5

FIRST_RELEASE_ABILITIES = ("processes", "containers", "outputs", "streams", "checks")
# `data` is inputs and snapshots, which travel as trees.
# `programs` is `script`, and the expansion of variables in a command's words and in `env`.
# `frameworks` is `gpu_limit`, `gpu_ids`, a service's `port`, and `entrypoint` with the like fields of Docker.
# `environments` is `python` and lock files.
# `terminals` is `tty`, `keep_on_failure`, and streams with a terminal or for SSH.
# `ray` is an action's own Ray cluster, and the measuring of leases.
AGENT_ABILITIES = (
    *FIRST_RELEASE_ABILITIES,
    *("data", "programs", "frameworks"),
    *("environments", "terminals", "ray"),
)
SCHEDULER_ABILITIES = ("code", "outputs", "data")


@dataclass(frozen=True)
class Greeting:
    """What each side says of itself, before anything else."""

    protocol: int
    abilities: tuple[str, ...]


SCHEDULER_GREETING = Greeting(PROTOCOL, SCHEDULER_ABILITIES)
AGENT_GREETING = Greeting(PROTOCOL, AGENT_ABILITIES)


def missing_abilities(abilities: Iterable[str], wanted: Iterable[str] = AGENT_ABILITIES) -> list[str]:
    """What this release relies on, and the other side cannot do. By default that side is an agent."""
    return sorted(set(wanted).difference(abilities))
