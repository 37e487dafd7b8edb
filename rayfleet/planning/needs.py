"""Makes a Need from what a user asks for, compares needs, and puts them back into words."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

from rayfleet.planning.model import ALL_CARDS, Need
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.units import format_mib

ANY_MODEL = "*"  # of a card that nobody has seen yet
_BRANDS = {"nvidia", "tesla", "geforce"}


def need_of(spec: ActionSpec, auto_mib: int | None = None) -> Need:
    """Make an action's need. `auto_mib` is the size chosen for `gpu_memory: auto`; None is a whole card."""
    gpu_mib = auto_mib if spec.gpu_memory == "auto" else spec.gpu_memory
    usual_cpus = 1 if gpu_mib is None else 0.25
    cpus = usual_cpus if spec.cpus is None else spec.cpus
    return Need(
        gpus=_card_count(spec),
        gpu_mib=gpu_mib,
        split=spec.split,
        milli_cpus=milli(cpus),
        memory_mib=spec.memory or 0,
        models=tuple(sorted(set(spec.gpu_model))),
        node=spec.node,
        spot=spec.spot,
    )


def resized(need: Need, like: Need) -> Need:
    """Give a need all that depends on the size which is chosen for `gpu_memory: auto`."""
    return replace(need, gpu_mib=like.gpu_mib, milli_cpus=like.milli_cpus, exclusive=like.exclusive)


def _card_count(spec: ActionSpec) -> int:
    if spec.gpus == "all":
        return ALL_CARDS
    if spec.gpus:
        return spec.gpus
    return 0 if spec.gpu_memory is None else 1


def milli(cpus: float) -> int:
    return round(cpus * 1000)


@lru_cache(maxsize=4096)
def model_matches(wanted: tuple[str, ...], model: str) -> bool:
    """Say whether a card's model is one of those wanted, or none is asked for.

    Whole words are compared, in any case: `a100 80gb` names `NVIDIA A100-SXM4-80GB`, but `A10` is not `A10G`.
    """
    if model == ANY_MODEL or not wanted:
        return True
    words = _words(model)
    runs = {"".join(words[start:end]) for end in range(len(words) + 1) for start in range(end)}
    return any(asked and ("".join(asked) in runs or runs.issuperset(asked)) for asked in map(_words, wanted))


def _words(model: str) -> list[str]:
    """Split a model's name, with one spelling for sizes and, unless it is all there is, no brand."""
    text = re.sub(r"(?<![a-z0-9])([0-9]+) ?(?:gib|gb|g)\b", r"\1gb", model.lower())
    words = re.findall(r"[^\W_]+", text)
    return [word for word in words if word not in _BRANDS] or words


def bulk(need: Need) -> tuple[bool, bool, float, int, int]:
    """Give a sort key that is highest for what is hardest to find room for."""
    cards = 1024 if need.gpus == ALL_CARDS else need.gpus
    gpu = cards * (need.gpu_mib or 2**20)
    return need.node is not None, bool(need.models), gpu, need.milli_cpus, need.memory_mib


def hardest_first(needs: Sequence[Need]) -> list[int]:
    """Give the positions of the needs, in the order in which to find room for them."""
    return sorted(range(len(needs)), key=lambda at: bulk(needs[at]), reverse=True)


def data_mib(need: Need) -> int:
    return sum(dataset.mib for dataset in need.data)


def describe_cards(need: Need) -> str:
    kind = f"{' or '.join(need.models)} card".lstrip()
    if need.gpus == ALL_CARDS:
        each = f", with {format_mib(need.gpu_mib)} on each" if need.gpu_mib else ""
        return f"all the {kind}s of a node{each}"
    if need.gpu_mib is None or need.exclusive:
        size = f" of at least {format_mib(need.gpu_mib)}" if need.gpu_mib else ""
        return f"a whole {kind}{size}" if need.gpus == 1 else f"{need.gpus} whole {kind}s{size} on one node"
    size = format_mib(need.gpu_mib)
    if need.split:
        return f"{size} across the {kind}s of one node"
    return f"{size} on one {kind}" if need.gpus == 1 else f"{size} on each of {need.gpus} {kind}s of one node"


def describe_cpus(milli_cpus: int) -> str:
    return f"{milli_cpus / 1000:g} CPU{'' if milli_cpus == 1000 else 's'}"


def describe(need: Need) -> str:
    parts = [describe_cards(need)] if need.gpus else []
    parts.append(describe_cpus(need.milli_cpus))
    if need.memory_mib:
        parts.append(f"{format_mib(need.memory_mib)} of memory")
    if data_mib(need):
        parts.append(f"{format_mib(data_mib(need))} of disk")
    *others, last = parts
    return f"{', '.join(others)} and {last}" if others else last
