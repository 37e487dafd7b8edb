"""Decides who has used more than their slice for too long. It reads no clock and does no I/O."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from rayfleet.specs.settings import FleetSettings
from rayfleet.specs.units import format_mib, format_seconds
from rayfleet_actors.agent.tracker.model import Reading, Watch
from rayfleet_actors.protocol.messages import AttemptKey

# OpenGL and EGL ignore CUDA_VISIBLE_DEVICES, and leave a few MiB on cards that they only list.
STRAY_MIB = 32
# A program may fill a hard limit to the brim, and then load a kernel, which no limit of ours can refuse.
SPILL_MIB = 64


@dataclass(frozen=True)
class Verdict:
    """An attempt stays in `stop` or `warn`, with its reason, for as long as it is over."""

    over_since: Mapping[AttemptKey, float] = field(default_factory=dict)
    stop: Mapping[AttemptKey, str] = field(default_factory=dict)
    warn: Mapping[AttemptKey, str] = field(default_factory=dict)


def judge(
    previous: Verdict,
    watches: Sequence[Watch],
    readings: Mapping[AttemptKey, Reading],
    settings: FleetSettings,
    *,
    now: float,
    hard_limited: Collection[AttemptKey] = (),
) -> Verdict:
    """Follow the previous verdict, or `Verdict()` at first, with the next.

    A reading within the slice, or an unknown one, starts the grace afresh.
    """
    if settings.overrun == "off":
        return Verdict()
    since = {}
    due = {}
    for watch in watches:
        reading = readings.get(watch.key)
        tolerated = SPILL_MIB if watch.key in hard_limited else 0
        excess = _excess(watch, reading, tolerated, settings.overrun_grace) if reading else None
        if excess is None:
            continue
        since[watch.key] = previous.over_since.get(watch.key, now)
        if now - since[watch.key] >= settings.overrun_grace:
            due[watch.key] = excess
    return Verdict(since, stop=due) if settings.overrun == "stop" else Verdict(since, warn=due)


def _excess(watch: Watch, reading: Reading, tolerated: int, grace: float) -> str | None:
    slices = {piece["uuid"]: piece for piece in watch.slices}
    lasting = f" for over {format_seconds(grace)}" if grace else ""
    fix = "raise gpu_memory" if watch.is_lease else "raise gpu_memory, or set it to auto"
    for uuid, used in reading.used_by_card.items():
        piece = slices.get(uuid)
        if piece is None and used > STRAY_MIB:
            return (
                f"asked for no memory on card {uuid} but used {format_mib(used)} there{lasting}; "
                "ask for it with gpu_memory or gpus, and leave CUDA_VISIBLE_DEVICES as it is set"
            )
        if piece is not None and not watch.whole_cards and used > piece["memory_mib"] + tolerated:
            return (
                f"asked for {format_mib(piece['memory_mib'])} of GPU memory but used {format_mib(used)} "
                f"on card {piece['index']}{lasting}; {fix}"
            )
    return None
