"""`submit`, `run`, `shell` and `attach`."""

import signal
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from rayfleet import Action, Fleet, FleetError, InvalidInput
from rayfleet.cli import by_hand
from rayfleet.cli.action_files import Batch
from rayfleet.cli.action_flags import FieldsCommand, action_flags, given_fields
from rayfleet.cli.following import await_actions, noting_requeues, print_log
from rayfleet.cli.options import cluster_option, connect, json_option
from rayfleet.cli.output import dollars, duration, print_fields, print_json, say, size
from rayfleet.cli.parts import exit_code_of
from rayfleet.cli.progress import Progress
from rayfleet.cli.selection import one_action
from rayfleet.cli.warmth import keep_warm_by_default
from rayfleet.cli.wording import extent_of, place_of, seconds_of
from rayfleet.client.local_terminal import require_terminal
from rayfleet.client.terminals import check_attachable
from rayfleet.protocol.views import ActionView, DryRunView
from rayfleet.protocol.wire import kept_failure_of
from rayfleet.specs.cautions import cautions
from rayfleet.specs.units import counted

# All that follows the command's first word is its own.
_OWN_FLAGS_FIRST = {"allow_interspersed_args": False}
_words = click.argument("words", nargs=-1, metavar="[-- COMMAND...]", type=click.UNPROCESSED)
_files = click.option(
    "-f",
    "--file",
    "files",
    metavar="FILE...",
    multiple=True,
    type=click.Path(readable=False, allow_dash=True),
    help="Actions in YAML or JSON; - is standard input. Flags override their fields.",
)


@click.command(cls=FieldsCommand, context_settings=_OWN_FLAGS_FIRST)
@_words
@_files
@click.option("--dry-run", is_flag=True, help="Show what would be launched and its cost; submit nothing.")
@action_flags()
@cluster_option
@json_option
def submit(
    words: Sequence[str],
    files: Sequence[str],
    dry_run: bool,
    cluster: str | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Queue actions, and print an id a line.

    \b
      rayfleet submit --gpu-memory 6GiB --code . -- python train.py
      rayfleet submit -f sweep.yaml --label sweep=lr
    """
    batch = _batch(files, flags, words)
    fleet = _connect(cluster, batch)
    if dry_run:
        with batch.located():
            plan = fleet.dry_run(batch.specs)
        if as_json:
            print_json(plan)
        else:
            _print_plan(plan, len(batch.specs))
        return
    actions = _submit(fleet, batch)
    if as_json:
        print_json([action.view for action in actions])
    else:
        click.echo("\n".join(action.id for action in actions))


@click.command(cls=FieldsCommand, context_settings=_OWN_FLAGS_FIRST)
@_words
@_files
@click.option(
    "-it", "-ti", "at_a_terminal", is_flag=True, help="Give it a terminal, and attach this one to it."
)
@action_flags()
@cluster_option
def run(
    words: Sequence[str], files: Sequence[str], at_a_terminal: bool, cluster: str | None, **flags: Any
) -> None:
    """Run one action, stream its log and exit with its code.

    Ctrl-C stops the action. If only the terminal or the network is lost, it runs on.

    \b
      rayfleet run --gpu-memory 6GiB --code . -- python train.py
      rayfleet run -it --gpu-memory 6GiB --code . -- python -m pdb train.py
    """
    if at_a_terminal:
        require_terminal("-it", "Leave it out, or use --tty for a terminal that is only logged.")
        flags["tty"] = True
    batch = _batch(files, flags, words)
    if len(batch.specs) > 1:
        raise InvalidInput(
            f"run takes one action, not {len(batch.specs)}; use `rayfleet submit -f` for several."
        )
    _run(batch, cluster)


@click.command(cls=FieldsCommand, context_settings=_OWN_FLAGS_FIRST)
@_words
@click.option("-it", "-ti", is_flag=True, hidden=True, expose_value=False)  # or it would be the input `t`
@action_flags(without=("tty", "nodes", "group", "retries", "keep_running"))
@cluster_option
def shell(words: Sequence[str], cluster: str | None, **flags: Any) -> None:
    """Open a shell on a new slice.

    It outlives a lost connection. It ends with `exit`, or after 8h unless --timeout says otherwise.

    \b
      rayfleet shell --gpu-memory 6GiB --code .
    """
    require_terminal("A shell", "To run commands without one, use: rayfleet run --script TEXT")
    batch = Batch([], by_hand.as_a_shell(given_fields(flags, words)))
    if flags["inputs"]:  # a mistake should not wait for a long listing
        batch.check()
    _run(batch, cluster)


@click.command()
@one_action
@cluster_option
def attach(id: str, cluster: str | None) -> None:
    """Go back to the terminal of a shell, or of another action with tty.

    Exits with the action's code when that ends, and with 0 after Ctrl-] then d, which detaches.
    """
    require_terminal("attach", f"To follow its output, use: rayfleet logs -f {id}")
    fleet = connect(cluster)
    action = fleet.action(id)
    view = action.view
    check_attachable(view)
    is_waiting = view["state"] != "running"
    if is_waiting:
        [view] = await_actions(fleet, [action.id], until="running")
    _conclude(by_hand.use_terminal(fleet, action, view, from_its_start=is_waiting))


def _run(batch: Batch, cluster: str | None) -> None:
    by_hand.fit_to_terminal(batch.specs[0])
    fleet = _connect(cluster, batch)
    warmth = keep_warm_by_default(fleet, batch.specs[0])
    [action] = _submit(fleet, batch)
    if warmth:
        say(warmth)
    try:
        with _terminated_as_interrupted():
            ended = _follow(fleet, action)
    except KeyboardInterrupt:
        action.stop()
        say(f"\nStopping {action.id}. Another Ctrl-C leaves that to the cluster.")
        await_actions(fleet, [action.id])
        raise
    except (BrokenPipeError, FleetError):
        again = "attach" if batch.specs[0].get("tty") else "logs -f"
        say(f"{action.id} was not stopped. Follow it with: rayfleet {again} {action.id}")
        raise
    _conclude(ended)


def _conclude(ended: ActionView | None) -> None:
    if ended is None:  # the user has detached
        return
    if kept := kept_failure_of(ended):
        say(f"{kept['id']} {kept['reason']}.")  # which says how it has failed, and how to get in
        click.get_current_context().exit(kept["exit_code"] or 1)
    _summarize(ended)
    if ended["state"] != "succeeded":
        click.get_current_context().exit(exit_code_of(ended))


def _batch(files: Sequence[str], flags: dict[str, Any], words: Sequence[str]) -> Batch:
    if words and words[0].lower().endswith((".yaml", ".yml", ".json")):  # also from `-f *.yaml`
        raise InvalidInput(f"{words[0]} is a file of actions, not a command; put -f before each file.")
    fields = given_fields(flags, words)
    if not files and not fields.keys() & {"command", "script", "image", "kind"}:
        raise InvalidInput("Say what to run: a command after --, or -f FILE, --script, --image or --kind.")
    batch = Batch(files, fields)
    _note_late_flag(words, batch)
    if not batch.specs:
        raise InvalidInput(f"{', '.join(files)} lists no action; add one.")
    if files or "inputs" in fields:  # a mistake should not wait for a long listing
        batch.check()
    return batch


def _note_late_flag(words: Sequence[str], batch: Batch) -> None:
    """Point out a GPU flag that follows the command, as the action would silently get no card.

    It may well be the command's own, so it is not refused.
    """
    flags = (word.partition("=")[0] for word in words)
    late = [flag for flag in flags if flag in ("--gpu-memory", "--gpus")]
    if late and not any(spec.keys() & {"gpu_memory", "gpus", "kind"} for spec in batch.specs):
        say(f"Note: {late[0]} follows the command, and so is its own. To ask for a GPU, put it first.")


def _connect(cluster: str | None, batch: Batch) -> Fleet:
    try:
        return connect(cluster)
    except FleetError:
        batch.check()  # otherwise left to the scheduler, which saves loading the models
        raise


def _submit(fleet: Fleet, batch: Batch) -> list[Action]:
    uploading = any(spec.get("code") for spec in batch.specs)
    with batch.located(), Progress("Sending the code" if uploading else "Submitting") as progress:
        return fleet.submit_many(batch.specs, progress=progress.transfer)


def _follow(fleet: Fleet, action: Action) -> ActionView | None:
    say(f"Submitted {action.id}.")
    [view] = await_actions(fleet, [action.id], until="running")
    if view["node"] and view["started_at"]:
        say(f"Running on {place_of(view)}.")
    warned_of = cautions(view["spec"], is_service=False)
    for notice in view["notices"]:
        if notice not in warned_of:
            say(notice)
    if by_hand.can_attach(view):
        return by_hand.use_terminal(fleet, action, view, from_its_start=True)
    with noting_requeues(action):
        print_log(action.log_bytes(follow=True, group=view["role"] is not None))
    return by_hand.await_end_or_keeping(fleet, action)


def _summarize(view: ActionView) -> None:
    took = seconds_of(view)
    peak = view["peak"].get("gpu_memory_mib")
    facts = [
        f"{view['id']} {view['state']}" + ("" if took is None else f" after {duration(took)}"),
        view["reason"] if view["state"] != "succeeded" else None,
        f"peak GPU memory {size(peak)}" if peak else None,
        f"cost {dollars(view['cost'])}" if (view["cost"] or 0) >= 0.001 else None,
    ]
    say("; ".join(fact.removesuffix(".") for fact in facts if fact) + ".")
    if view["advice"]:
        say(view["advice"])
    if view["has_outputs"]:
        saved = view["saved"]
        what = "the files that it made" if saved and saved["unasked"] else "its outputs"
        extent = f" ({extent_of(saved)})" if saved else ""
        say(f"Fetch {what}{extent} with: rayfleet get {view['id']} FOLDER")


def _print_plan(plan: DryRunView, count: int) -> None:
    waiting = [f"{counted(n, 'action')}: {reason}" for reason, n in Counter(plan["waiting"]).most_common()]
    unit = "" if plan["hourly_cost"] is None else " an hour"
    print_fields(
        [
            ("actions", count),
            ("start now", plan["start_now"]),
            ("would launch", [f"{n} x {type}" for type, n in plan["launches"].items()] or "nothing"),
            ("added cost", dollars(plan["hourly_cost"]) + unit),
            ("would wait", waiting),
        ]
    )
    say("Nothing was submitted.")


@contextmanager
def _terminated_as_interrupted() -> Iterator[None]:
    """Treat TERM as Ctrl-C, so that a cancelled CI job does not leave its action spending money."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
