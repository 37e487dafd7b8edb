"""`dashboard`."""

import html
import os
import sys
from urllib.parse import quote

import click

from rayfleet.cli.options import cluster_option, connect, json_option
from rayfleet.cli.output import print_json, say
from rayfleet.formats.connection import cluster_folder
from rayfleet.storage.files import replace_file


@click.command()
@click.option("--no-open", is_flag=True, help="Only print the link.")
@cluster_option
@json_option
def dashboard(no_open: bool, cluster: str | None, as_json: bool) -> None:
    """Open the live web page, and print its link."""
    fleet = connect(cluster)
    endpoint = fleet._endpoint()
    # A browser sends no fragment to the server, so the token reaches no log.
    link = f"{endpoint.url}/" + (f"#token={quote(endpoint.token, safe='')}" if endpoint.token else "")
    if as_json:
        print_json({"url": link})
    else:
        click.echo(link)
    if endpoint.token:
        say("The link holds your token. For a colleague, make one: rayfleet token create NAME")
    if _has_screen() and not no_open:
        import webbrowser

        # By way of a private file, since any user of this machine can read a browser's arguments.
        page = cluster_folder(fleet.name) / "dashboard.html"
        replace_file(page, f'<meta http-equiv="refresh" content="0; url={html.escape(link)}">'.encode())
        webbrowser.open(page.absolute().as_uri())


def _has_screen() -> bool:
    return sys.platform != "linux" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER")))
