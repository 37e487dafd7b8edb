"""Long actions with an input and a state of several files, which must never be found torn or gone back."""

import random
import shutil
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

import rayfleet
from rigs.chaos.trainer import ASKS, SYNCS, digest_of, note, step_in
from rigs.waiting import until

_FAULTS = {
    "torn-start": "starts from a torn state",
    "old-start": "starts from before the last acknowledged step",
    "torn-input": "torn inputs",
    "torn-get": "torn results in get",
    "old-get": "results in get from before the last acknowledged step",
    "no-get": "results missing in get",
    "failed": "trainers that did not succeed",
}


class Training:
    def __init__(self, arena, count):
        self.arena = arena
        self.book = arena.book
        self.kinds = {f"t{number}": (ASKS, SYNCS)[number % 2] for number in range(count)}
        (self.book / "training").touch()

    def submit(self, chance):
        corpus = self.arena.cluster.home / "corpus"
        corpus.mkdir()
        for number, size in enumerate((100, 50_000, 3_000_000)):
            (corpus / f"part-{number}").write_bytes(chance.randbytes(size))
        tests = Path(__file__).resolve().parents[2]
        for id, kind in self.kinds.items():
            self.arena.fleet.submit(
                [sys.executable, "-m", "rigs.chaos.trainer", kind],
                id=id,
                gpu_memory="1GiB",
                inputs={"corpus": str(corpus)},
                sync="off" if kind == ASKS else "2s",
                env={"BOOK": str(self.book), "CORPUS_DIGEST": digest_of(corpus), "PYTHONPATH": str(tests)},
            )

    def wait_for_first_saves(self):
        """Until a snapshot has had an action's files, nothing can know that they belong together."""
        for id in self.kinds:
            until(lambda id=id: self.arena.fleet.action(id).view["saved"], f"a save of {id}", 180, 0.5)

    def watch(self, is_over):
        """Fetch results while they are being replaced."""
        while self.kinds and not is_over.wait(1):
            with suppress(rayfleet.Unavailable):
                self._fetch(random.choice(list(self.kinds)))

    def _fetch(self, id):
        """What `get` has given counts as acknowledged, which is all the word that `sync` ever gives."""
        folder = self.arena.cluster.home / "fetched"
        shutil.rmtree(folder, ignore_errors=True)
        promised = max(self._steps(id, "acknowledged", "fetched"), default=0)
        try:
            self.arena.fleet.action(id).download(folder)
        except rayfleet.Unavailable:
            raise
        except rayfleet.FleetError as error:
            note(self.book, "no-get", id, repr(error))
            return None
        step = step_in(self.kinds[id], folder)
        if step is None:
            note(self.book, "torn-get", id, *sorted(path.relative_to(folder) for path in folder.rglob("*")))
        else:
            note(self.book, "old-get" if step < promised else "fetched", id, step)
        return step

    def _notes(self):
        return [line.split(" ", 2) for line in (self.book / "training").read_text().splitlines()]

    def _steps(self, id, *events):
        return [int(rest) for event, about, rest in self._notes() if about == id and event in events]

    def finish(self):
        (self.book / "enough").touch()
        for result in self.arena.fleet.wait(list(self.kinds), 300):
            if result.state != "succeeded":
                note(self.book, "failed", result.id, result)
            elif self._fetch(result.id) != self._steps(result.id, "last")[-1]:
                note(self.book, "no-get", result.id, "its last step")

    def outcome(self):
        """Give a line that says what was done, and the faults."""
        counts = Counter()
        promised = Counter()
        for event, id, rest in self._notes():
            if event in ("acknowledged", "fetched"):
                promised[id] = max(promised[id], int(rest))
            elif event == "found" and int(rest) < promised[id]:
                event, rest = "old-start", f"{rest}, after {promised[id]}"
            elif event == "found" and int(rest):
                event = "resumed"
            counts[event] += 1
            if event in _FAULTS:
                print(event, id, rest, file=sys.stderr)
        done = (
            f"{len(self.kinds)} trainers: {counts['acknowledged']} checkpoints acknowledged, "
            f"{counts['resumed']} starts from a snapshot, {counts['fetched']} results fetched"
        )
        return done, {fault: counts[event] for event, fault in _FAULTS.items()}
