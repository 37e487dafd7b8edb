"""An action that trains until the book says `enough`, and notes in the book what it finds and is told.

python -m rigs.chaos.trainer KIND
"""

import hashlib
import itertools
import os
import sys
import time
from pathlib import Path

import rayfleet
from rigs import checkpointers

ASKS = "pair_in_place"  # overwrites its files, then calls `rayfleet.checkpoint()`
SYNCS = "trainer"  # writes numbered checkpoints, and leaves the rest to `sync`
_WRITE_SECONDS = 0.04  # at each point where it could be killed
_STEP_SECONDS = {ASKS: 0.5, SYNCS: 3.5}  # the latter is longer than a checkpoint takes to settle


def note(book, *words):
    with open(book / "training", "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


def step_in(kind, folder):
    """Give the step that a folder resumes from, or None if it is torn."""
    files = {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }
    try:
        return checkpointers.resume(kind, files)
    except Exception:  # a torn state can fail in any way
        return None


def digest_of(folder):
    contents = (path.read_bytes() for path in sorted(folder.iterdir()))
    return hashlib.sha256(b"".join(contents)).hexdigest()


def main(kind):
    book = Path(os.environ["BOOK"])
    folder = Path(os.environ["RAYFLEET_OUTPUT_DIR"])
    id = os.environ["RAYFLEET_ACTION_ID"]
    found = step_in(kind, folder)
    if found is None:
        note(book, "torn-start", id, *sorted(path.relative_to(folder) for path in folder.rglob("*")))
        sys.exit(1)
    note(book, "found", id, found)
    for step in itertools.count(found + 1):
        if digest_of(Path("corpus")) != os.environ["CORPUS_DIGEST"]:
            note(book, "torn-input", id, step)
        for _ in checkpointers.WRITERS[kind](folder, step):
            time.sleep(_WRITE_SECONDS)
        if kind == ASKS:
            _checkpoint(book, id, step)
        if (book / "enough").exists():
            note(book, "last", id, step)
            return
        time.sleep(_STEP_SECONDS[kind])


def _checkpoint(book, id, step):
    try:
        if rayfleet.checkpoint():
            note(book, "acknowledged", id, step)
    except rayfleet.FleetError as error:  # as when the bucket is cut off
        print(f"step {step} was not saved: {error}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
