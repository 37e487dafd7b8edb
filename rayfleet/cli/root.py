"""The table of commands, and how a failure becomes a message and an exit code."""

import difflib
import importlib
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import click

from rayfleet import errors
from rayfleet.cli.console import prepare_streams
from rayfleet.cli.output import clean_lines
from rayfleet.specs.cautions import Caution

INTERRUPTED = 130
TIMED_OUT = 124
_USERS_MISTAKES = (errors.InvalidInput, errors.NotFound, errors.Conflict, errors.LimitExceeded)

# A command's module is imported only when it is used, which keeps `ps` quick.
_SECTIONS = {
    "Actions": {
        "run": "launch",
        "submit": "launch",
        "shell": "launch",
        "attach": "launch",
        "wait": "control",
        "ps": "reports",
        "show": "reports",
        "why": "reports",
        "logs": "results",
        "get": "fetching",
        "exec": "attach",
        "port-forward": "attach",
        "ssh": "ssh",
        "ssh-config": "ssh",
        "stop": "control",
        "restart": "control",
        "rm": "removal",
    },
    "Services": {"service": "service"},
    "Cluster": {
        "init": "cluster",
        "up": "cluster",
        "down": "cluster",
        "nodes": "nodes",
        "doctor": "doctor",
        "dashboard": "dashboard",
        "cost": "history",
        "events": "history",
        "secret": "access",
        "token": "access",
        "simulate": "simulate",
    },
    "Set-up": {"completion": "tooling", "schema": "tooling"},
}
_MODULES = {name: module for section in _SECTIONS.values() for name, module in section.items()}
_HIDDEN = {"ssh-proxy": "ssh"}  # other programs start these
# The words of other tools, and the commands that are suggested for them.
_ELSEWHERE = {
    "ls": "ps",
    "list": "ps",
    "status": "ps",
    "kill": "stop",
    "cancel": "stop",
    "start": "up",
    "delete": "rm",
    "remove": "rm",
    "download": "get",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = _MODULES.get(cmd_name) or _HIDDEN.get(cmd_name)
        if name is None:
            return None
        module = importlib.import_module(f"rayfleet.cli.{name}")
        commands = (value for value in vars(module).values() if isinstance(value, click.Command))
        return next(command for command in commands if command.name == cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in _MODULES | _HIDDEN and not ctx.resilient_parsing:
            close = difflib.get_close_matches(args[0], [*_MODULES, *_ELSEWHERE], n=1)
            hint = f" Did you mean {_ELSEWHERE.get(close[0], close[0])!r}?" if close else ""
            ctx.fail(f"No such command {args[0]!r}.{hint}")
        return super().resolve_command(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in _SECTIONS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            rows = [(f"{command.name:12}", command.get_short_help_str(90)) for command in commands]
            with formatter.section(title):
                formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with _cautions_as_notes():
                return super().invoke(ctx)
        except KeyboardInterrupt:
            click.echo(err=True)
            ctx.exit(INTERRUPTED)
        except BrokenPipeError:
            raise  # click ends quietly
        except (errors.FleetError, OSError) as error:
            click.echo(f"{click.style('Error:', fg='red', bold=True)} {clean_lines(str(error))}", err=True)
            ctx.exit(_exit_code(error))


@contextmanager
def _cautions_as_notes() -> Iterator[None]:
    """Show each of the SDK's cautions once, without the line of Python that gave it."""
    show_other = warnings.showwarning

    def show(message: Warning | str, *details: Any, **more: Any) -> None:
        if isinstance(message, Caution):
            click.echo(f"Warning: {clean_lines(str(message))}.", err=True)
        else:
            show_other(message, *details, **more)

    with warnings.catch_warnings(action="default", category=Caution):
        warnings.showwarning = show
        yield


def _exit_code(error: Exception) -> int:
    if isinstance(error, errors.WaitTimeout):
        return TIMED_OUT
    return 2 if isinstance(error, _USERS_MISTAKES) else 1


@click.group(
    "rayfleet",
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.option("-c", "--cluster", metavar="FILE|NAME|URL", help="The cluster; it may also follow the command.")
@click.version_option(package_name="rayfleet", message="rayfleet %(version)s")
def root(cluster: str | None) -> None:
    """Ask a Ray cluster for GPU memory instead of GPUs.

    \b
      rayfleet up
      rayfleet run --gpu-memory 6GiB -- python train.py
    """


def main() -> None:
    prepare_streams()
    # On Windows, click would fill in the *, ~ and $NAME that are meant for the node.
    root(prog_name="rayfleet", windows_expand_args=False)
