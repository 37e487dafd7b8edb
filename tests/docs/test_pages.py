"""What can be checked of every page without a cluster, also in blocks that cannot be run."""

import json
import re
import shlex
from typing import get_args

import click
import pytest
import yaml

from rayfleet.cli.root import root
from rayfleet.protocol.views import ReasonCode
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.service import ServiceSpec
from rayfleet.specs.settings import FleetSettings
from rigs.pages import MANUAL, PAGES, ROOT, blocks, page_id, prose

REFERENCE = ROOT / "docs/reference"
each_page = pytest.mark.parametrize("page", PAGES, ids=page_id)


def links(page):
    """List the path and the anchor of each link within the project."""
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_its_links_lead_somewhere(page):
    for path, anchor in links(page):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


@each_page
def test_its_commands_and_flags_exist(page):
    scripts = [block.text for block in blocks(page) if block.language in ("sh", "console")]
    typed = re.findall(r"(?:^|[ (])rayfleet ([a-z][^)\n#>]*)", "\n".join(scripts), re.MULTILINE)
    for line in typed + re.findall(r"`rayfleet ([a-z][^`]*)`", prose(page)):
        command, context, words = root, click.Context(root), shlex.split(line.partition(" -- ")[0])
        while isinstance(command, click.Group) and words and re.fullmatch(r"[a-z][a-z-]*", words[0]):
            command = command.get_command(context, words.pop(0))
            assert command, line
        known = {
            flag for option in command.get_params(context) for flag in option.opts + option.secondary_opts
        }
        assert {word for word in words if word.startswith("--")} <= known, line


@each_page
def test_its_files_and_snippets_are_valid(page):
    for block in blocks(page):
        if block.language == "python":
            assert compile(block.text, page.name, "exec")
        elif block.language == "json":
            assert json.loads(block.text)
        elif block.language == "yaml":
            data = yaml.safe_load(block.text)
            if isinstance(data, list):
                assert [ActionSpec.parse(action) for action in data]
            elif "provider" in data:
                assert FleetSettings.of(data)
            elif not {"apiVersion", "scrape_configs"} & set(data):  # other programs' files
                assert (ServiceSpec if "autoscaling" in data else ActionSpec).parse(data)


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("settings.md", FleetSettings.model_fields),
        ("actions.md", ActionSpec.model_fields),
        ("reason-codes.md", get_args(ReasonCode)),
    ],
)
def test_the_reference_names_every_setting_field_and_reason_code(page, names):
    text = (REFERENCE / page).read_text()

    assert [name for name in names if f"`{name}`" not in text] == []


def test_the_reference_gives_every_route_its_role():
    published = json.loads((ROOT / "docs/openapi.json").read_text())
    declared = {
        f"{method.upper()} {path}": operation["x-role"]
        for path, operations in published["paths"].items()
        for method, operation in operations.items()
    }
    rows = re.findall(r"^\| (`[A-Z]+ /[^|]+) \| ([a-z-]+) \|", prose(REFERENCE / "http-api.md"), re.MULTILINE)

    assert {route: role for routes, role in rows for route in re.findall(r"`([^`]+)`", routes)} == declared


def test_the_index_lists_every_page():
    index = ROOT / "docs/README.md"
    listed = {index.parent / path for path, _ in links(index)}

    assert set(MANUAL) - listed == {index}


def test_pages_that_messages_and_comments_name_exist():
    folders = ["rayfleet", "provider", "actors", "cluster_configs", "examples", "scripts"]
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.is_file()]
    sources = [file.read_text() for file in files if file.suffix in ("", ".py", ".yaml", ".sh")]
    named = set(re.findall(r"docs/[\w/-]+\.md", "\n".join(sources)))

    assert named
    assert [path for path in named if not (ROOT / path).exists()] == []
