"""The manual and the published schemas keep up with the code."""

import json
import re
from pathlib import Path

import click
import jsonschema
import pytest
import yaml

from rayfleet.cli.root import root
from rayfleet.cli.schemas import SCHEMAS

PROJECT = Path(__file__).parents[2]


def commands(group=root, path=()):
    for name in group.list_commands(click.Context(group)):
        command = group.get_command(click.Context(group), name)
        yield " ".join((*path, name)), command
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))


def test_the_manual_names_every_command_and_flag():
    manual = (PROJECT / "docs/reference/cli.md").read_text()
    flags = set(re.findall(r"--[a-z-]+|(?<=`)-[a-z]{2,}", manual))
    missing = []
    for name, command in commands():
        if f"`{name}" not in manual and not isinstance(command, click.Group):
            missing.append(name)
        options = [option for option in command.params if isinstance(option, click.Option)]
        missing += [f"{name} {option.opts[-1]}" for option in options if not flags & set(option.opts)]

    assert missing == []


def test_every_command_explains_itself(cli):
    for name, command in commands():
        assert command.help
        assert "Usage:" in cli.out(*name.split(), "--help")


@pytest.mark.parametrize("kind", SCHEMAS)
def test_the_published_schema_is_current(cli, kind):
    published = json.loads((PROJECT / f"docs/schemas/{kind}.json").read_text())

    fix = f"run: rayfleet schema {kind} > docs/schemas/{kind}.json"
    assert published == json.loads(cli.out("schema", kind)), fix
    jsonschema.Draft202012Validator.check_schema(published)


@pytest.mark.parametrize("file", sorted(PROJECT.glob("cluster_configs/*.yaml")), ids=lambda file: file.name)
def test_the_cluster_schema_admits_each_example(file):
    jsonschema.Draft202012Validator(SCHEMAS["cluster"]()).validate(yaml.safe_load(file.read_text()))


def test_the_action_schema_admits_shorthands_and_marks_mistakes():
    valid = jsonschema.Draft202012Validator(SCHEMAS["action"]()).is_valid
    short = {"command": "a", "ports": [8080], "after": "b", "requirements": "r.txt", "env": {"A": 1}}

    assert valid(short)
    assert valid([short, {"command": ["a"], "gpus": "all", "timeout": "2h", "secrets": "KEY"}])
    assert not valid({"gpu_memry": "1GiB"})
    assert not valid({"gpu_memory": 6})
