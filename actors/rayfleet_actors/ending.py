"""`python -m rayfleet_actors.ending VERB` does the steps of `down` and `up` that must know the store.

The provider runs it on the head or on the user's machine. Later releases call it on this one's heads, so its
name and its verbs stay.
"""

import argparse
import hashlib
import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import IO, cast

from rayfleet.errors import FleetError
from rayfleet.protocol import copies
from rayfleet.protocol.backups import BEGIN, END
from rayfleet.protocol.epochs import TENURE_FILE, Tenure
from rayfleet.storage.files import state_folder
from rayfleet.storage.objects import Objects
from rayfleet_actors.head.store import backup, descent, packing, shutdown
from rayfleet_actors.head.store.database import HEAD_FOLDER

_FILES_A_SIGN = 1000


def describe(arguments: argparse.Namespace) -> None:
    """Say how large the backup would be, and how many attempts are on nodes."""
    head = state_folder() / HEAD_FOLDER
    replaced = _has_lost_charge(head.parent)
    placed = None if replaced else shutdown.count_placed(head)
    _answer(size=packing.size_of(head, _listed(head)), placed=placed, replaced=replaced)


def send(arguments: argparse.Namespace) -> None:
    """Seal the store, and write the backup to standard output as `rayfleet.protocol.backups` says."""
    head = state_folder() / HEAD_FOLDER
    with packing.sealed(head):
        entries = _listed(head)
        print(f"{BEGIN}{packing.size_of(head, entries)}", flush=True)
        out = _Digested(sys.stdout.buffer)
        packing.pack(head, entries, cast(IO[bytes], out), time.time(), final=arguments.final)
        sys.stdout.buffer.flush()
        print(f"{END}{out.content.hexdigest()}", flush=True)


def receive(arguments: argparse.Namespace) -> None:
    """Make the backup on standard input this new head's folder."""
    received = backup.receive(
        state_folder(),
        sys.stdin.buffer,
        arguments.shown_as,
        digest=arguments.digest,
        final=arguments.final,
        keep_tokens=not arguments.drop_tokens,
    )
    descent.note_ancestor(state_folder() / HEAD_FOLDER, received.saved_at)
    _answer(dropped_tokens=received.dropped_tokens)


def compare(arguments: argparse.Namespace) -> None:
    """Say what would be lost if the newer backup replaced the older."""
    _answer(loss=descent.only_in(arguments.older, arguments.newer))


def mark_final(arguments: argparse.Namespace) -> None:
    """Mark the bucket's copy as that of a cluster that was shut down."""
    copies.mark_final(_bucket(arguments), arguments.at)
    _answer()


def from_copy(arguments: argparse.Namespace) -> None:
    """Make an archive of the bucket's copy, for a head that could not be saved."""
    from rayfleet_actors.head.recovery import for_down  # slow to import

    fetched = for_down.archive_copy(_bucket(arguments), arguments.file)
    _answer(**(fetched._asdict() if fetched else {}))


def _bucket(arguments: argparse.Namespace) -> Objects:
    from rayfleet.specs.storage import StorageSettings  # slow to import, and most clusters have no bucket
    from rayfleet.storage.opening import open_storage

    return open_storage(StorageSettings.parse(arguments.storage), arguments.cluster)


def _has_lost_charge(state: Path) -> bool:
    """Say whether this head knows that the copy, and with it the workers, may be another head's."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        tenure = Tenure.read(state, json.loads((state / TENURE_FILE).read_bytes())["storage"])
        return tenure.epoch is not None and not tenure.in_charge
    return False


def _listed(head: Path) -> list[packing.Packed]:
    entries = []
    for entry in packing.contents(head):
        entries.append(entry)
        if len(entries) % _FILES_A_SIGN == 0:
            print(flush=True)  # a sign of life
    return entries


class _Digested:
    def __init__(self, out: IO[bytes]) -> None:
        self.content = hashlib.sha256()
        self._out = out

    def write(self, data: bytes) -> int:
        self.content.update(data)
        return self._out.write(data)


def _answer(**fields: object) -> None:
    print(f"\n{json.dumps(fields)}")  # on the last line, as a login script may have printed before it


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    verbs = parser.add_subparsers(required=True)
    steps = {}
    for step in (describe, send, receive, compare, mark_final, from_copy):
        steps[step] = verbs.add_parser(step.__name__.replace("_", "-"), help=step.__doc__)
        steps[step].set_defaults(step=step)
    steps[send].add_argument("--final", action="store_true")
    steps[receive].add_argument("shown_as", type=Path)
    steps[receive].add_argument("--digest")
    steps[receive].add_argument("--final", action="store_true")
    steps[receive].add_argument("--drop-tokens", action="store_true")
    steps[compare].add_argument("older", type=Path)
    steps[compare].add_argument("newer", type=Path)
    for step in (mark_final, from_copy):
        steps[step].add_argument("cluster")
        steps[step].add_argument("storage", type=json.loads)
    steps[mark_final].add_argument("at", type=float)
    steps[from_copy].add_argument("file", type=Path)
    return parser


def main() -> None:
    arguments = _parser().parse_args()
    try:
        arguments.step(arguments)
    except (FleetError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
