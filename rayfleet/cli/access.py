"""`secret` and `token`."""

import sys

import click

from rayfleet.cli.options import DURATION, cluster_option, connect, json_option
from rayfleet.cli.output import moment, print_json, print_table, say
from rayfleet.errors import InvalidInput
from rayfleet.formats.text import decode_secret
from rayfleet.protocol.wire import MOST_SECRET_BYTES, Role, TokenView
from rayfleet.specs.units import counted


@click.group()
def secret() -> None:
    """Keep secrets on the head, for actions to use by name."""


@secret.command("set")
@click.argument("name")
@click.argument("value", required=False)
@cluster_option
def set_secret(name: str, value: str | None, cluster: str | None) -> None:
    """Store a secret, from a prompt or standard input.

    VALUE, or NAME=VALUE, also works, but then shows in your shell's history and the process list.

    \b
      rayfleet secret set HF_TOKEN
      rayfleet secret set SSH_KEY < key.pem
    """
    if value is None and "=" in name:
        name, value = name.split("=", 1)
    fleet = connect(cluster)
    if value is None:
        value = click.prompt("Value", hide_input=True, err=True) if sys.stdin.isatty() else _piped_value()
    if not value:
        raise InvalidInput(f"The value of {name} is empty; pipe one in, or type it at the prompt.")
    fleet.set_secret(name, value)
    say(f"Stored {name}. Give it to an action with: --secret {name}")


def _piped_value() -> str:
    content = sys.stdin.buffer.read(MOST_SECRET_BYTES + 1)
    if len(content) > MOST_SECRET_BYTES:
        raise InvalidInput(
            f"A secret holds at most {MOST_SECRET_BYTES // 1024} KiB; send large data as code."
        )
    try:
        text = decode_secret(content)
    except UnicodeDecodeError:
        raise InvalidInput("A secret is text; encode other data first, as with base64.") from None
    # `echo` adds a line end that is no part of a token, but a PEM key needs its last one.
    line = text.rstrip("\r\n")
    return text if "\n" in line else line


@secret.command("ls")
@cluster_option
@json_option
def list_secrets(cluster: str | None, as_json: bool) -> None:
    """List the secrets' names. A value is never read back."""
    views = connect(cluster).secrets()
    if as_json:
        print_json(views)
    else:
        print_table(("NAME", "UPDATED"), ((view["name"], moment(view["updated_at"])) for view in views))


@secret.command("rm")
@click.argument("names", metavar="NAME...", nargs=-1, required=True)
@cluster_option
def remove_secrets(names: tuple[str, ...], cluster: str | None) -> None:
    """Remove secrets."""
    fleet = connect(cluster)
    for name in names:
        fleet.delete_secret(name)
        say(f"Removed {name}.")


@click.group()
def token() -> None:
    """Give each person or CI job a token of their own."""


@token.command()
@click.argument("user")
@click.option(
    "--role", type=click.Choice(["admin", "submit", "read-only"]), default="submit", help="Default: submit."
)
@click.option("--expires-in", type=DURATION, help="Its lifetime, such as 90d. Default: until revoked.")
@cluster_option
@json_option
def create(user: str, role: Role, expires_in: float | None, cluster: str | None, as_json: bool) -> None:
    """Make a token, and print it this once."""
    view = connect(cluster).create_token(user, role, expires_in=expires_in)
    if as_json:
        print_json(view)
    else:
        click.echo(view["token"])
        say(f"Made {role} token {view['id']} for {user}. It is shown only now; use it as RAYFLEET_TOKEN.")


@token.command("ls")
@cluster_option
@json_option
def list_tokens(cluster: str | None, as_json: bool) -> None:
    """List the tokens."""
    views = connect(cluster).tokens()
    if as_json:
        print_json(views)
    else:
        print_table(("ID", "USER", "ROLE", "CREATED", "EXPIRES"), map(_token_row, views))


def _token_row(view: TokenView) -> tuple[object, ...]:
    return view["id"], view["user"], view["role"], moment(view["created_at"]), moment(view["expires_at"])


@token.command()
@click.argument("id_or_user", metavar="ID|USER")
@cluster_option
@json_option
def revoke(id_or_user: str, cluster: str | None, as_json: bool) -> None:
    """Revoke one token, or all of a user's."""
    views = connect(cluster).revoke_token(id_or_user)
    if as_json:
        print_json(views)
    say(f"Revoked {counted(len(views), 'token')}.")
