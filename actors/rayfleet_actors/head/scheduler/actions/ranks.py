"""Makes a group of an action with `nodes`. The action itself is rank 0, and the others are its parts."""

import json
from dataclasses import replace
from typing import Any

from rayfleet.specs.action import ActionSpec
from rayfleet_actors.head.scheduler.actions.links import Entry
from rayfleet_actors.head.scheduler.actions.part_names import part_name, rank_id


def stored_form(spec: ActionSpec) -> str:
    # Without the id, the actions of a sweep often share one parsed spec.
    return json.dumps({name: value for name, value in spec.dump().items() if name != "id"})


def reachable(spec: ActionSpec) -> ActionSpec:
    """Put ranks in containers on their nodes' network, as they reach each other on ports of their choice."""
    if spec.nodes > 1 and spec.image and not spec.ports and "network" not in spec.model_fields_set:
        return spec.model_copy(update={"network": "host"})
    return spec


def without_idle_network(fields: dict[str, Any]) -> dict[str, Any]:
    """Take back what `reachable` gave, from ranks that are no longer in containers."""
    if fields.get("nodes", 1) != 1 and not fields.get("image") and fields.get("network") == "host":
        return {name: value for name, value in fields.items() if name != "network"}
    return fields


def spec_of_rank(first: str, spec: ActionSpec, rank: int) -> ActionSpec:
    """Give a further rank a name of its own, so that the action's name still means one action."""
    if not rank:
        return spec
    own = {"name": part_name(spec.name or first, f"rank-{rank}"), "profile": spec.sizing_profile or first}
    return spec.model_copy(update=own)


def ranks_of(entry: Entry, group_id: str) -> list[Entry]:
    """Make the whole group. Each member has the action's spec, so it waits for and reads the same."""
    first = replace(entry.action, group_id=group_id, rank=0)
    ranks = [entry._replace(action=first)]
    for rank in range(1, entry.spec.nodes):
        spec = spec_of_rank(first.id, entry.spec, rank)
        id = rank_id(first.id, rank)
        action = replace(first, id=id, spec_json=stored_form(spec), parent=first.id, rank=rank)
        ranks.append(Entry(action, spec))
    return ranks
