"""What the scheduler and an agent say to each other about the environments that nodes share."""

import hashlib
import json
from dataclasses import dataclass

from rayfleet.specs.action import ActionSpec

CLAIM_SECONDS = 30.0  # after which the claim of a node that has not repeated it is void


@dataclass(frozen=True)
class EnvironmentClaim:
    """A node's wish to have an environment, and to build it if nobody else has."""

    key: str  # a digest of all that makes it valid, its user included
    node: str
    node_type: str


@dataclass(frozen=True)
class EnvironmentOffer:
    """The head's answer. With neither field, another node is building it, so ask again."""

    tree: str | None = None
    may_build: bool = False


def environment_name(spec: ActionSpec, user: str | None) -> str | None:
    """Say how a node names an action's environment in `NodeStatus.cached`.

    It is only a hint for the planner, which knows neither the node's Python nor the files in the code.
    """
    if not spec.requirements:
        return None
    identity = json.dumps([user, spec.requirements, spec.python, spec.image])
    return f"environment:{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
