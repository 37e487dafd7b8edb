"""A flag for each field of an action."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from rayfleet.client.inputs import named_inputs
from rayfleet.errors import InvalidInput
from rayfleet.specs.programs import without_other_program
from rayfleet.specs.spelling import own_variable

_Command = TypeVar("_Command", bound=Callable[..., Any])

# By field: the flag as --help shows it, and its help. `...` marks one that may be repeated.
FLAGS = {
    "command": ("--command TEXT", "A command for `sh -c`, in place of the words after --."),
    "script": ("--script TEXT", "Lines for bash, which stop at the first that fails; instead of a command."),
    "kind": ("--kind NAME", "A preset, such as jupyter or redis."),
    "tty": ("--tty/--no-tty", "Give it a terminal, to which you can attach."),
    "gpu_memory": ("--gpu-memory SIZE", "GPU memory, such as 6GiB, or auto to learn it from earlier runs."),
    "gpu_memory_guess": ("--gpu-memory-guess SIZE", "The first size that auto tries."),
    "profile": ("--profile NAME", "Whose runs auto learns from. Default: the name."),
    "gpus": ("--gpus N|all", "Whole cards; with --gpu-memory, that much on each of N cards."),
    "split": ("--split/--no-split", "Spread the GPU memory over cards when no one card holds it."),
    "gpu_ids": ("--gpu-ids uuid|index", "How CUDA_VISIBLE_DEVICES names its cards. Default: the fleet's."),
    "gpu_limit": ("--gpu-limit hard|soft", "hard refuses what passes the slice. Default: the fleet's."),
    "cpus": ("--cpus N", "A share of CPUs, not a cap. Default: 1, or 0.25 with a slice."),
    "memory": ("--memory SIZE", "Memory to reserve."),
    "gpu_model": ("--gpu-model MODEL...", "Run only on these models, such as A10G,L4."),
    "node": ("--node NODE", "Run only on the node with this id, name or type."),
    "spot": ("--spot/--no-spot", "Run only, or never, on spot machines."),
    "pool": ("--pool kubernetes", "Run as a Kubernetes Job."),
    "image": ("--image IMAGE", "Run in this Docker image, not as a process."),
    "pull": ("--pull missing|always|never", "When to pull the image. Default: missing."),
    "ports": ("-p --port --ports PORT...", "A port to publish, as in Docker."),
    "volumes": ("-v --volume --volumes SOURCE:TARGET...", "A volume to mount, as in Docker."),
    "network": ("--network bridge|host", "The container's network. Default: bridge."),
    "shm_size": ("--shm-size SIZE", "The container's shared memory."),
    "entrypoint": ("--entrypoint PROGRAM", "What runs the command, in place of the image's; '' for none."),
    "user": ("--user USER[:GROUP]", "The container's user, by name or number. Default: the image's."),
    "ipc": ("--ipc private|host", "host shares the node's shared memory. Default: private."),
    "ulimits": ("--ulimits --ulimit NAME=SOFT[:HARD]...", "A limit of the container, such as memlock=-1."),
    "devices": ("--device --devices PATH|CDI-NAME...", "A device of the node to give the container."),
    "runtime": ("--runtime NAME", "The container's runtime, such as nvidia. Default: the node's."),
    "code": ("--code FOLDER|URL", "A folder to upload, or the URL of a zip or tar."),
    "requirements": ("-r --requirements FILE|URL|PACKAGE...", "What is installed first."),
    "python": ("--python VERSION", "The Python to run it on, such as 3.12. Default: the node's."),
    "workdir": ("--workdir FOLDER", "Where the command starts. Default: the unpacked code."),
    "env": ("-e --env NAME[=VALUE]...", "A variable; a name alone passes its value here."),
    "env_file": ("--env-file FILE...", "Variables from a .env file; --env wins."),
    "secrets": ("--secret --secrets [VARIABLE=]NAME...", "A secret to give as a variable."),
    "inputs": ("-i --input --inputs [NAME=]SOURCE...", "A folder, file, URL or action:ID to find at ./NAME."),
    "outputs": ("-o --output --outputs PATH...", "A path or glob to keep from the working folder."),
    "sync": ("--sync DURATION|off", "How often outputs are saved while it runs. Default: 5m."),
    "resume_from": ("--resume-from ID", "Start with that action's outputs."),
    "resumes": ("--resumes/--no-resumes", "It continues from its saved outputs, so it may be moved."),
    "retries": ("--retries N", "Attempts after a failure. Default: 0."),
    "timeout": ("--timeout DURATION", "The longest running time, such as 2h."),
    "stop_grace": ("--stop-grace DURATION", "The time between TERM and KILL. Default: 30s."),
    "on_node_loss": ("--on-node-loss requeue|fail", "What a lost node means. Default: requeue."),
    "keep_running": ("--keep-running/--no-keep-running", "Start it again whenever it ends."),
    "health_check": ("--health-check KEY=VALUE...", "Such as port=8080 and path=/health, or command=..."),
    "keep_warm": ("--keep-warm DURATION", "Keep its node for this long after it ends."),
    "keep_on_failure": ("--keep-on-failure DURATION", "Keep a failed attempt open to exec for this long."),
    "priority": ("--priority N", "Higher goes first. Default: 0."),
    "preemptible": ("--preemptible/--no-preemptible", "It may be stopped and requeued."),
    "after": ("--after ID...", "An action that must succeed first."),
    "group": ("--group NAME", "Actions of one group start together."),
    "nodes": ("--nodes N", "Run a group of N such actions, each on cards of its own."),
    "ray": ("--ray KEY=VALUE...", "A Ray cluster of its own, such as workers=0-8 and gpu_memory=3GiB."),
    "id": ("--id ID", "Your own id; submitting the same action with it again adds nothing."),
    "name": ("-n --name NAME", "A name, which commands accept in place of the id."),
    "project": ("--project NAME", "The project, for quotas, fair share and cost."),
    "labels": ("-l --label --labels KEY=VALUE...", "A label to select it by."),
}
_MAPPINGS = ("env", "secrets", "inputs", "labels", "ulimits", "health_check", "ray")
_TO_COMMA = str.maketrans("|\n", ",,")


class FieldsCommand(click.Command):
    """A command whose switches take `true` or `false`, as in a file.

    Click alone would read `--spot false` as a request for spot and the command `false`.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = {
            name: param for param in self.params if isinstance(param, click.Option) for name in param.opts
        }
        own: list[str] = []
        rest = list(args)
        while rest and rest[0] != "--" and (ctx.allow_interspersed_args or rest[0].startswith("-")):
            _refuse_terminal_as_input(rest, options)
            own += _take_flag(rest, options)
        return super().parse_args(ctx, own + rest)


def _refuse_terminal_as_input(rest: list[str], options: Mapping[str, click.Option]) -> None:
    """Here `-i` is `--input`, so Docker's ways to ask for a terminal would name the input `t` or `-t`."""
    if rest[:2] == ["-i", "-t"] or (rest[0] == "-it" and "-it" not in options):
        raise InvalidInput(
            "-i is --input. For a terminal use `rayfleet run -it`, "
            "or submit with --tty and then use `rayfleet attach`."
        )


def _take_flag(rest: list[str], options: Mapping[str, click.Option]) -> list[str]:
    """Remove the first word from `rest`, with its value if it has one, and spell them as click reads them."""
    word = rest.pop(0)
    name, equals, value = word.partition("=")
    option = options.get(name)
    if option is None:
        return [word]
    value_follows = bool(rest) and not equals
    if value_follows:
        value = rest[0]
    if option.secondary_opts and value.lower() in ("true", "false"):
        if value_follows:
            del rest[0]
        return [name if value.lower() == "true" else option.secondary_opts[0]]
    if value_follows and not option.is_flag:
        return [word, rest.pop(0)]
    return [word]


def action_flags(*, without: Sequence[str] = ()) -> Callable[[_Command], _Command]:
    """Give the command a keyword argument for each field."""

    def decorate(command: _Command) -> _Command:
        for field, (usage, text) in reversed(FLAGS.items()):
            if field in without:
                continue
            *names, metavar = usage.split()
            if names:
                repeated = metavar.endswith("...")
                option = click.option(*names, field, metavar=metavar, multiple=repeated, help=text)
            else:
                option = click.option(usage, field, default=None, help=text)
            command = option(command)
        return command

    return decorate


def given_fields(flags: Mapping[str, Any], words: Sequence[str]) -> dict[str, Any]:
    """Collect the fields that were typed, as a file would have them."""
    fields = {name: value for name, value in flags.items() if value is not None and value != ()}
    if words and "command" in fields:
        raise InvalidInput("The command is given twice; use either --command or the words after --.")
    if words:
        fields["command"] = typed_command(words)
    return {name: _as_in_a_file(name, value) for name, value in fields.items()}


def _as_in_a_file(field: str, value: Any) -> Any:
    if field == "inputs":
        return named_inputs(value, Path())
    if field in _MAPPINGS:
        return dict(_pair(field, item) for item in value)
    if field in ("gpu_model", "after"):
        return _listed(field, value)
    return list(value) if isinstance(value, tuple) else value


def _listed(field: str, items: Sequence[str]) -> list[str]:
    """Split at commas, bars and line ends: `--after "$(rayfleet submit -f steps.yaml)"` has an id a line."""
    parts = ",".join(items).translate(_TO_COMMA).split(",")
    names = [part.strip() for part in parts if part.strip()]
    if not names:
        raise InvalidInput(f"{flag_of(field)} is empty; give it a value or leave it out.")
    return names


def typed_command(words: Sequence[str]) -> str | list[str]:
    """Make a command. One quoted word, such as 'make && ./run', is for a shell unless it names a file."""
    if len(words) == 1 and len(words[0].split()) > 1 and not os.path.exists(words[0]):
        return words[0]
    return list(words)


def overlaid(spec: Mapping[str, Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """Lay flags over a file's fields. They replace those, but add to a mapping such as `env`."""
    merged = {**without_other_program(spec, fields), **fields}
    for name in _MAPPINGS:
        own = spec.get(name)
        if isinstance(own, str) and name in ("env", "secrets", "ulimits"):
            own = [own]
        if isinstance(own, list) and all(isinstance(item, str) for item in own):
            own = dict(_pair(name, item) for item in own)
        if isinstance(own, dict):
            merged[name] = own | fields.get(name, {})
    return merged


def flag_of(field: str) -> str:
    usage, _ = FLAGS[field]
    return next(word for word in usage.replace("/", " ").split() if word.startswith("--"))


def _pair(field: str, item: str) -> tuple[str, str]:
    key, equals, value = item.partition("=")
    if equals:
        return key, value
    if field == "secrets":
        return key, key
    if field != "env":
        raise InvalidInput(f"{field}: write KEY=VALUE, not {item[:60]!r}")
    return key, own_variable(key)
