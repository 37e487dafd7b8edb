"""`ssh`, `ssh-config`, and the proxy that both have OpenSSH start."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import BinaryIO, NoReturn

import click

import rayfleet
from rayfleet.cli import ssh_settings
from rayfleet.cli.action_flags import typed_command
from rayfleet.cli.options import cluster_option, connect
from rayfleet.cli.output import say
from rayfleet.cli.selection import one_action
from rayfleet.client.ssh import carry_ssh, check_open_to_ssh
from rayfleet.errors import InvalidInput
from rayfleet.formats.text import decode

_LONGEST_TOKEN_FILE = 2**12


@click.command("ssh")
@one_action
@click.argument("words", nargs=-1, metavar="[-- COMMAND...]")
@click.option(
    "-L",
    "--forward",
    "forwards",
    multiple=True,
    metavar="PORT:HOST:PORT",
    help="Forward a port of this machine.",
)
@click.option("-D", "--socks", metavar="PORT", help="Serve SOCKS on a port of this machine.")
@click.option("-N", "--only-forward", is_flag=True, help="Only forward; run no shell.")
@click.option("-t", "--tty", is_flag=True, help="Give the command a terminal.")
@click.option(
    "-o", "--option", "options", multiple=True, metavar="NAME=VALUE", help="Any other of OpenSSH's settings."
)
@cluster_option
def ssh(
    id: str,
    words: Sequence[str],
    forwards: Sequence[str],
    socks: str | None,
    only_forward: bool,
    tty: bool,
    options: Sequence[str],
    cluster: str | None,
) -> None:
    """Enter a running action with OpenSSH, and exit with the command's code.

    \b
      rayfleet ssh train
      rayfleet ssh train -N -L 6006:localhost:6006
    """
    program = shutil.which("ssh")
    if program is None:
        raise InvalidInput("There is no ssh on PATH. Install OpenSSH's client, or use `rayfleet exec`.")
    action = connect(cluster).action(id)
    check_open_to_ssh(action)
    settings = ssh_settings.settings(ssh_settings.cluster_words(cluster), f"id:{action.id}")
    settings["ControlPath"] = "none"  # another cluster may have an action of this id
    command = [program]
    # Of two values for one setting, OpenSSH takes the first.
    for option in (*options, *(f"{name}={value}" for name, value in settings.items())):
        command += ["-o", option]
    for forward in forwards:
        command += ["-L", forward]
    command += ["-D", socks] if socks else []
    command += ["-N"] if only_forward else []
    command += ["-tt"] if tty else []
    _become([*command, "--", f"{action.id}.{ssh_settings.USUAL_SUFFIX}", *_for_a_shell(words)])


def _for_a_shell(words: Sequence[str]) -> list[str]:
    """Keep the words apart, as `exec` does. ssh would join them with spaces."""
    if not words:
        return []
    command = typed_command(words)
    return [command if isinstance(command, str) else shlex.join(command)]


def _become(command: list[str]) -> NoReturn:
    if sys.platform != "win32":
        for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and ssh would inherit that
            signal.signal(number, signal.SIG_DFL)
        os.execv(command[0], command)
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for ssh
    sys.exit(subprocess.call(command))  # Windows has no exec


@click.command("ssh-config")
@click.option(
    "--suffix",
    default=ssh_settings.USUAL_SUFFIX,
    show_default=True,
    help="What follows an action's id in a host's name. Give each cluster its own.",
)
@click.option(
    "--token-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="A file with your token, for editors that lack RAYFLEET_TOKEN.",
)
@cluster_option
def ssh_config(suffix: str, token_file: Path | None, cluster: str | None) -> None:
    """Print settings that let ssh, scp, rsync and editors into actions.

    \b
      rayfleet ssh-config >> ~/.ssh/config
      scp data.csv train.rayfleet:
    """
    words = ssh_settings.cluster_words(cluster)
    if token_file:
        words += ["--token-file", str(token_file.absolute())]
    # The empty line keeps it apart from a last line that lacks its end.
    click.echo(f"\n{ssh_settings.config_text(words, suffix)}")
    if os.environ.get("RAYFLEET_TOKEN") and not token_file:
        say("These settings hold no token, so ssh needs RAYFLEET_TOKEN too. For an editor, use --token-file.")


@click.command("ssh-proxy", hidden=True)
@click.argument("host")
@click.option("--suffix")
@click.option("--home")
@click.option("--token-file", type=click.File("rb"))
@cluster_option
def ssh_proxy(
    host: str, suffix: str | None, home: str | None, token_file: BinaryIO | None, cluster: str | None
) -> None:
    """Carry OpenSSH's connection to an action. Users' settings name this command, so its options stay."""
    if sys.stdin.isatty():
        raise InvalidInput("OpenSSH starts this command itself. Use `rayfleet ssh` or `rayfleet ssh-config`.")
    if sys.platform != "win32":
        # ssh sends this as it exits. The end of the input follows, after which the stream is closed in order.
        signal.signal(signal.SIGHUP, lambda *_: None)
    if home:
        os.environ["RAYFLEET_HOME"] = home
    os.chdir(os.sep)  # where no file can be mistaken for the cluster of its name
    token = decode(token_file.read(_LONGEST_TOKEN_FILE)) if token_file else None
    with rayfleet.connect(cluster, token=token) as fleet:
        action = fleet.action(_without_suffix(host, suffix))
        check_open_to_ssh(action)
        code = carry_ssh(
            action, sys.stdin.fileno(), _write_to(sys.stdout.buffer), _write_to(sys.stderr.buffer)
        )
    click.get_current_context().exit(code)


def _without_suffix(host: str, suffix: str | None) -> str:
    has_it = suffix and host.lower().endswith(f".{suffix.lower()}")
    return host[: -len(f".{suffix}")] if has_it else host


def _write_to(file: BinaryIO) -> Callable[[bytes], None]:
    def write(data: bytes) -> None:
        file.write(data)
        file.flush()

    return write
