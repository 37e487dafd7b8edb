"""Sizes `gpu_memory: auto`, from the peaks of the earlier runs of the same profile.

A *sweep* is the queued actions that are bound to get the same size. A new peak is judged once for each
sweep, and not once for each action.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace

from rayfleet.planning.model import Need
from rayfleet.planning.needs import need_of
from rayfleet.planning.placement import sizing
from rayfleet.specs.action import ActionSpec
from rayfleet_actors.head.scheduler.books import Books

# The planner can resize only lanes that a sweep has to itself. Many small sweeps would make many lanes, so
# the first few actions of each share theirs with others, and are queued again one by one.
_MOST_LOOSE = 8


@dataclass(eq=False, slots=True)
class Sweep:
    key: Hashable
    spec: ActionSpec  # of any of its actions
    need: Need  # which they have now, but for their data
    size: int = 0  # in actions
    loose: dict[str, None] = field(default_factory=dict)


@dataclass
class SweepNotes:
    by_profile: dict[str, dict[Hashable, Sweep]] = field(default_factory=dict)
    by_action: dict[str, Sweep] = field(default_factory=dict)


class Sweeps:
    def __init__(self, books: Books, notes: SweepNotes) -> None:
        self._books = books
        self._peaks = books.store.shelf("peaks")
        self._notes = notes

    def need(self, spec: ActionSpec) -> Need:
        """Choose the size for a first attempt."""
        peaks = self._peaks_of(spec.sizing_profile or "")
        return need_of(spec, sizing.auto_size(peaks, spec.gpu_memory_guess, self.largest_slice(spec)))

    def largest_slice(self, spec: ActionSpec) -> int | None:
        """Give the most memory that any card could give to this spec."""
        return self._books.planner.largest_slice(replace(need_of(spec, 1), gpu_mib=1))

    def join(self, id: str, spec: ActionSpec, profile: str) -> Sweep:
        key = (need_of(spec, 1), spec.cpus, spec.gpu_memory_guess, self.largest_slice(spec))
        sweep = self._notes.by_profile.get(profile, {}).get(key) or Sweep(key, spec, self.need(spec))
        self._notes.by_profile.setdefault(profile, {})[key] = sweep
        self._notes.by_action[id] = sweep
        if sweep.size < _MOST_LOOSE:
            sweep.loose[id] = None
        sweep.size += 1
        return sweep

    def leave(self, id: str) -> None:
        sweep = self._notes.by_action.pop(id, None)
        if sweep is None:
            return
        sweep.loose.pop(id, None)
        sweep.size -= 1
        if sweep.size == 0:
            profile = sweep.spec.sizing_profile or ""
            del self._notes.by_profile[profile][sweep.key]
            if not self._notes.by_profile[profile]:
                del self._notes.by_profile[profile]

    def of(self, id: str) -> Sweep | None:
        return self._notes.by_action.get(id)

    def remember(self, profile: str, peak_mib: int) -> None:
        self._peaks.put(profile, [*self._peaks_of(profile), peak_mib][-sizing.RUNS_REMEMBERED :])

    def resize(self, profile: str) -> list[str]:
        """Bring a profile's sweeps in line with its peaks. Names the actions that must be queued again."""
        sweeps = self._notes.by_profile.get(profile, {}).values()
        needs = {sweep: self.need(sweep.spec) for sweep in sweeps}  # first, as reading may fail
        loose: list[str] = []
        for sweep, need in needs.items():
            if need != sweep.need:
                sweep.need = need
                self._books.planner.resize(sweep, like=need)
                loose += sweep.loose
        return loose

    def _peaks_of(self, profile: str) -> list[int]:
        """Read a profile's peaks. What cannot be read is simply learnt again."""
        stored = self._peaks.get(profile)
        if not isinstance(stored, list):
            return []
        return [peak for peak in stored if isinstance(peak, int) and peak > 0]
