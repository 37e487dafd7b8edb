"""What pip was told, as uv is told it."""

import pytest

from rayfleet_actors.agent.launchers.environment import for_installing
from rayfleet_actors.agent.launchers.environments import pip_settings

FILE = "[global]\nindex_url = http://file\nextra-index-url =\n  http://one\n  http://two\n"
OF_THE_FILE = {"UV_DEFAULT_INDEX": "http://file", "UV_INDEX": "http://one http://two"}


def indexes(node=(), own=(), lines=()):
    env = for_installing(dict(node), dict(own))
    settings = pip_settings.read_settings(["not a configuration", FILE], env, dict(lines))
    chosen = env | pip_settings.index_variables(settings, env, dict(lines))
    return {name: value for name, value in chosen.items() if name.startswith("UV_")}


@pytest.mark.parametrize(
    ("given", "index"),
    [
        ({}, "http://file"),
        ({"node": {"PIP_INDEX_URL": "http://node"}}, "http://node"),
        ({"node": {"PIP_INDEX_URL": "http://node", "UV_DEFAULT_INDEX": "http://uv"}}, "http://uv"),
        ({"node": {"UV_DEFAULT_INDEX": "http://node"}, "own": {"PIP_INDEX_URL": "http://own"}}, "http://own"),
        ({"own": {"PIP_INDEX_URL": "/srv/wheels"}}, "file:///srv/wheels"),
    ],
)
def test_the_nearest_setting_chooses_the_index(given, index):
    assert indexes(**given) == OF_THE_FILE | {"UV_DEFAULT_INDEX": index}


def test_an_index_among_the_lines_replaces_all_others_and_an_extra_one_adds_to_them():
    own = {"UV_DEFAULT_INDEX": "http://own"}

    assert indexes(own=own, lines={"index-url": ["http://line"]}) == {"UV_DEFAULT_INDEX": "http://line"}
    assert indexes(lines={"extra-index-url": ["http://three"]})["UV_INDEX"].split()[1:] == [
        "http://two",
        "http://three",
    ]


@pytest.mark.parametrize(
    ("env", "options"),
    [
        ({"PIP_NO_DEPS": "1", "PIP_PRE": "false"}, ["--no-deps"]),
        ({"PIP_NO_BUILD_ISOLATION": "0"}, ["--no-build-isolation"]),  # pip's own quirk
        ({"PIP_NO_BUILD_ISOLATION": "1"}, []),
        ({"PIP_CONSTRAINT": "/a.txt /b.txt"}, ["--constraints=/a.txt", "--constraints=/b.txt"]),
        ({"PIP_CONSTRAINT": "", "PIP_ONLY_BINARY": "a,b"}, ["--only-binary=a", "--only-binary=b"]),
    ],
)
def test_pips_variables_become_options(env, options):
    assert pip_settings.install_options(pip_settings.read_settings([], env, {})) == options


def test_only_what_says_how_to_reach_packages_is_taken_from_the_node():
    node = {
        "PIP_CERT": "/ca.pem",
        "PIP_NO_DEPS": "1",
        "UV_CACHE_DIR": "/cache",
        "AWS_SECRET_ACCESS_KEY": "key",
    }

    assert for_installing(node, {}) == {"PIP_CERT": "/ca.pem"}
