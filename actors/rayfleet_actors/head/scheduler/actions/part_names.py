"""The ids and names of an action's parts. A restored head that lacks a part arrives at the same id."""

import hashlib
import json

from rayfleet_actors.head.store.records import Action

_ID_DIGITS = 12  # as many as in a generated id
_LONGEST_STEM = 180  # of a name, which has at most 200 characters


def part_name(stem: str, role: str) -> str:
    return f"{stem[:_LONGEST_STEM]}-{role}"


def cluster_key(parent: Action) -> str:
    """Name the cluster of its present attempt. The time tells it from a removed action with the same id."""
    return f"{parent.id}/{parent.submitted_at!r}/{parent.number}"


def worker_id(parent: Action, number: int) -> str:
    return _derived_id(cluster_key(parent), number)


def rank_id(first: str, rank: int) -> str:
    return _derived_id(first, "rank", rank)


def _derived_id(*words: object) -> str:
    return hashlib.sha256(json.dumps(words).encode()).hexdigest()[:_ID_DIGITS]
