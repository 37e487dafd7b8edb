"""`python -m rayfleet_actors.backup FILE [--final]` packs what the head keeps into one archive.

It runs on a head that is about to be terminated. Other releases call it by this name, so it stays here.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from rayfleet.storage.files import state_folder
from rayfleet_actors.head.scheduler.views.saved_history import SavedHistory
from rayfleet_actors.head.store.backup import open_store, save
from rayfleet_actors.head.store.database import HEAD_FOLDER, STORE_FILE


@contextmanager
def open_history(archive: Path) -> Iterator[SavedHistory]:
    """Read the actions and the bill of a cluster that is down. The archive is never changed."""
    with open_store(archive) as store:
        yield SavedHistory(store)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--final", action="store_true")
    arguments = parser.parse_args()
    head = state_folder() / HEAD_FOLDER
    if not (head / STORE_FILE).exists():
        raise SystemExit("This head has no store, so there is nothing to save.")
    save(head, arguments.file.expanduser(), arguments.final)


if __name__ == "__main__":
    main()
