"""`init`, `up` and `down`."""

import os
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import click

import rayfleet
from rayfleet.cli.archive import cluster_named
from rayfleet.cli.options import cluster_option, confirm, yes_option
from rayfleet.cli.output import say
from rayfleet.cli.progress import Progress
from rayfleet.client.platforms import require_launcher
from rayfleet.errors import FleetError, InvalidInput, NotFound
from rayfleet.formats import connection
from rayfleet.protocol.notices import PROGRESS
from rayfleet.protocol.views import LIVE_STATES
from rayfleet.specs.units import counted

_USUAL_FILE = "cluster.yaml"
_file = click.argument("file", required=False, type=click.Path(readable=False, allow_dash=True))
_verbose = click.option("-v", "--verbose", is_flag=True, help="Show all of Ray's output.")


@click.command()
@_file
@click.option("--from", "source", type=click.File("rb"), metavar="FILE", help="Convert a Ray cluster file.")
@click.option("--force", is_flag=True, help="Replace FILE if it exists.")
def init(file: str | None, source: BinaryIO | None, force: bool) -> None:
    """Write an example cluster file, or convert one of Ray's.

    FILE is cluster.yaml by default; with --from, or as -, it is standard output.
    """
    if source:
        require_launcher("convert a cluster file")
        from rayfleet.formats.documents import MOST_BYTES
        from rayfleet_provider.setup.convert import convert

        conversion = convert(source.read(MOST_BYTES + 1), getattr(source, "name", "standard input"))
        text = conversion.text
        file = file or "-"
        report = [f"Changed {change}" for change in conversion.changes] or ["Nothing needed a change."]
        report += [f"Note: {note}" for note in conversion.notes]
    else:
        from rayfleet_provider.setup import example

        text = example()
        file = file or _USUAL_FILE
        report = []
    if file == "-":
        click.echo(text.encode(), nl=False)
    else:
        _write(Path(file), text, force)
        report.append(f"Wrote {file}. Start the cluster with: rayfleet up {shlex.quote(file)}")
    for line in report:
        say(line)


def _write(file: Path, text: str, force: bool) -> None:
    if file.is_dir():
        raise InvalidInput(f"{file} is a folder; name a file, such as {file / _USUAL_FILE}")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        if file.exists() and not force and file.read_bytes() != text.encode():
            raise InvalidInput(f"{file} exists; name another file, or add --force to replace it.")
        file.write_bytes(text.encode())
    except OSError as error:
        raise InvalidInput(f"Cannot write {file}: {error.strerror}. Name another file.") from None


@click.command()
@_file
@click.option("--no-restart", is_flag=True, help="Leave Ray running; restart only the scheduler.")
@yes_option
@_verbose
@cluster_option
def up(file: str | None, no_restart: bool, yes: bool, verbose: bool, cluster: str | None) -> None:
    """Start or update a cluster; with no file, one made of this machine.

    Asks first if it would use other machines.
    """
    require_launcher("start a cluster")
    from rayfleet_provider.setup import lifecycle

    path = _file_named(file or cluster) or _this_machine()
    config = lifecycle.check(path)
    name = config["cluster_name"]
    cloud = config["provider"]["cloud"]
    if cloud != "local":
        workers = counted(config["max_workers"], "worker")
        confirm(f"Start cluster {name!r} on {cloud}, with a head and up to {workers}?", yes=yes)
    try:
        with _relaying(f"Starting cluster {name!r}", verbose) as progress:
            lifecycle.up(path, restart=not no_restart, progress=progress)
    except KeyboardInterrupt:
        say(f"\nMachines may be running. End them with: rayfleet down {shlex.quote(str(path))}")
        raise
    say(f"Cluster {name!r} is up. Next:")
    say("  rayfleet nodes\n  rayfleet run -- echo hello\n  rayfleet dashboard\n  rayfleet down")


def _this_machine() -> Path:
    """Write the file of a cluster that is made of this machine, and say which cards it has."""
    from rayfleet_provider.setup.prepare import check_this_machine

    check_this_machine("local")
    from rayfleet.protocol.catalog import CardOffer
    from rayfleet_actors.agent.tracker import local_cards
    from rayfleet_provider.setup.lifecycle import this_machine

    cards, problem = local_cards()
    if problem:
        say(f"Warning: {problem}")
    for card in cards:
        if card.problem:
            say(f"Warning: card {card.index}: {card.problem}")
    usable = [CardOffer(card.model, card.capacity_mib) for card in cards if not card.problem]
    if usable:
        say(f"This machine has {counted(len(usable), 'card')}: {', '.join(card.model for card in usable)}.")
    else:
        say("This machine has no usable card. For simulated ones, see `rayfleet init`.")
    if os.path.isfile(_USUAL_FILE):
        say(f"{_USUAL_FILE} is not used; for that, run: rayfleet up {_USUAL_FILE}")
    return this_machine(usable)


@click.command()
@_file
@click.option("--force", is_flag=True, help="End it even if its results cannot be saved.")
@yes_option
@_verbose
@cluster_option
def down(file: str | None, force: bool, yes: bool, verbose: bool, cluster: str | None) -> None:
    """End a cluster, with its machines and actions. Its results stay here.

    Actions are stopped and saved first. If that or the backup fails, the cluster stays up.
    """
    require_launcher("end a cluster")
    from rayfleet.client.tunnel import close_tunnel
    from rayfleet_provider.setup import lifecycle

    path = _file_named(file or cluster) or connection.cluster_file(connection.last().name)
    name = lifecycle.check(path)["cluster_name"]
    if not yes:
        regardless = ", even if its results cannot be saved" if force else ""
        confirm(f"End cluster {name!r}{_at_stake(name)}{regardless}?", yes=False)
    record = None
    with suppress(NotFound):
        record = connection.by_name(name)
    with _relaying(f"Ending cluster {name!r}", verbose) as progress:
        lifecycle.down(path, force=force, progress=progress)
    if record and record.ssh:
        for port in (record.api_port, record.gateway_port):
            close_tunnel(record.ssh, port)
    say(f"Cluster {name!r} is down.")


def _at_stake(name: str) -> str:
    """Word the live actions that ending the cluster would stop, if it answers at once."""
    with suppress(FleetError), rayfleet.connect(name, timeout=0) as fleet:
        counts = fleet.counts()
        if live := sum(counts.get(state, 0) for state in LIVE_STATES):
            return f" and its {counted(live, 'live action')}"
    return ""


def _file_named(given: str | None) -> str | Path | None:
    """Find the cluster file. A cluster that was brought up from here may be given by its name."""
    given = given or os.environ.get("RAYFLEET_CLUSTER")
    if not given:
        return None
    if given == "-" or "://" in given:
        raise InvalidInput(f"This needs the cluster's file, not {given}; give its path.")
    if os.path.isfile(os.path.expanduser(given)):
        return given
    return connection.cluster_file(str(cluster_named(given)))


@contextmanager
def _relaying(doing: str, verbose: bool) -> Iterator[Callable[[str], None]]:
    """Give a callback for Ray's output, which shows all of it if `verbose`, and else its steps."""
    if verbose:
        yield say
        return
    with Progress(doing) as progress:

        def relay(line: str) -> None:
            number, _, step = line.strip().partition("] ")
            if PROGRESS in line:
                progress.update(line.partition(PROGRESS)[2])
            elif number.startswith("[") and number[1:].replace("/", "").isdigit():
                progress.update(f"{doing}: {number}] {step}")

        yield relay
