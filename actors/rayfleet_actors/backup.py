"""`python -m rayfleet_actors.backup FILE [--final]` packs what the head keeps into one archive.

It runs on a head that is about to be terminated. Other releases call it by this name, so it stays here.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import yaml

from rayfleet.errors import FleetError
from rayfleet.formats import connection
from rayfleet.formats.documents import read_document
from rayfleet.protocol import copies
from rayfleet.specs.settings import FleetSettings
from rayfleet.specs.storage import StorageSettings
from rayfleet.storage.files import state_folder
from rayfleet_actors.head.scheduler.views.saved_files import SavedFiles
from rayfleet_actors.head.scheduler.views.saved_history import SavedHistory
from rayfleet_actors.head.store.backup import open_store, save
from rayfleet_actors.head.store.database import HEAD_FOLDER, STORE_FILE


@contextmanager
def open_history(archive: Path) -> Iterator[SavedHistory]:
    """Read the actions, logs, outputs and bill of a cluster that is down. The archive is never changed."""
    storage = partial(_storage_in, archive.with_name(connection.CLUSTER_FILE))
    with (
        open_store(archive, final=archive.name == connection.HISTORY_FILE) as store,
        archive.open("rb") as file,
        tempfile.TemporaryDirectory() as scratch,
    ):
        yield SavedHistory(store, SavedFiles(file, store, Path(scratch), storage))


def _storage_in(cluster_file: Path) -> StorageSettings | None:
    if not cluster_file.exists():
        return None
    return FleetSettings.of(read_document(cluster_file, cluster=True).data).storage


def _mark_copy_final() -> None:
    """Do for the first release's `down` what it cannot know of. The archive is good whatever happens here."""
    from rayfleet.storage.opening import open_storage  # slow to import, and `ps` has no use for it

    try:
        cluster = yaml.safe_load(Path("~/ray_bootstrap_config.yaml").expanduser().read_bytes())
        if storage := FleetSettings.of(cluster).storage:
            copies.mark_final(open_storage(storage, cluster["cluster_name"]), time.time())
    except FileNotFoundError:
        pass
    except FleetError as error:
        print(f"The bucket's copy could not be marked as shut down: {error}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--final", action="store_true")
    arguments = parser.parse_args()
    head = state_folder() / HEAD_FOLDER
    if not (head / STORE_FILE).exists():
        raise SystemExit("This head has no store, so there is nothing to save.")
    try:
        save(head, arguments.file.expanduser(), arguments.final)
        if arguments.final:
            _mark_copy_final()
    except (FleetError, OSError) as error:
        raise SystemExit(f"The head could not be saved: {error}") from None


if __name__ == "__main__":
    main()
