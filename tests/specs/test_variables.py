"""What the fleet expands, in a list's words and in `env`, and what it warns of or refuses."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rayfleet.errors import InvalidInput
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.cautions import cautions
from rayfleet.specs.units import parse_seconds
from rayfleet.specs.variables import expand_word, extended, thread_limits

ENV = {"PORT": "80", "RAYFLEET_ATTEMPT": "$(PORT)", "HOME": "/root"}


def check(**fields):
    ActionSpec.parse(fields).check_runnable()


@pytest.mark.parametrize(
    ("word", "result"),
    [
        ("0.0.0.0:$(PORT)/$(PORT)", "0.0.0.0:80/80"),
        ("$(RAYFLEET_ATTEMPT)", "$(PORT)"),
        ("$$(PORT)", "$(PORT)"),
        ("$$$(PORT)", "$80"),
        ("$$$$(PORT)", "$$(PORT)"),
    ],
)
def test_a_word_is_expanded_once_and_two_dollars_escape_it(word, result):
    assert expand_word(word, ENV) == result


@pytest.mark.parametrize(
    "word", ["$(HOME)", "$$(HOME)", "$$", "$PORT", "${PORT}", "$(PORT", "$(PORTS)", "$(RAYFLEET_OTHER)"]
)
def test_all_else_in_a_word_stays_as_typed(word):
    assert expand_word(word, ENV) == word


@pytest.mark.parametrize(
    ("value", "if_set", "if_unset"),
    [
        ("/a:${P}", "/a:/own", "/a"),
        ("$P:/a", "/own:/a", "/a"),
        ("/a:$(P):/b", "/a:/own:/b", "/a:/b"),
        ("/a${P:+:${P}}", "/a:/own", "/a"),
        ("${P:-/usual}:/a", "/own:/a", "/usual:/a"),
        ("-x $P", "-x /own", "-x "),
        ("$${P}", "${P}", "${P}"),
        ("pa$$word $P2 ${HOME} $", "pa$$word $P2 ${HOME} $", "pa$$word $P2 ${HOME} $"),
    ],
)
def test_a_variable_extends_itself_and_leaves_no_empty_entry(value, if_set, if_unset):
    assert (extended("P", value, "/own"), extended("P", value, "")) == (if_set, if_unset)


@settings(max_examples=30)
@given(st.lists(st.sampled_from(["$P", "${P}", "${P:-x}", "${P:+:$P}", "${P:+${P}:}", "/a", ":", "2", "_"])))
def test_a_variable_that_is_set_is_extended_as_the_shell_would(parts):
    value = "".join(parts).replace("$P2", "").replace("$P_", "")
    shell = subprocess.check_output(["/bin/sh", "-c", f'printf %s "{value}"'], env={"P": "/o\\1"}, text=True)

    assert extended("P", value, "/o\\1") == shell


def test_threads_follow_a_given_cpus_unless_the_user_chose():
    counts = [thread_limits(cpus, {})["OMP_NUM_THREADS"] for cpus in (0, 0.25, 1.5, 2)]

    assert counts == ["1", "1", "2", "2"]
    assert thread_limits(None, {}) == thread_limits(2, {"OMP_NUM_THREADS": "8"}) == {}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"command": ["a", "$(RAYFLEET_OUTPUTDIR)"]}, "did you mean $(RAYFLEET_OUTPUT_DIR)?"),
        ({"command": ["a", "$(RAYFLEET_PORT)"]}, "did you mean $(PORT)?"),
        ({"command": ["a", "$(RAYFLEET_GROUP_RANK)"]}, "only in a group"),
        ({"command": ["$(RAYFLEET_OUTPUT_DIR)"], "image": "a", "pool": "kubernetes"}, "not set with pool"),
        ({"command": "a", "health_check": {"command": ["$(RAYFLEET_ATEMPT)"]}}, "health_check: $(RAYFLEET"),
        ({"command": "a", "script": "b"}, "keep one"),
        ({"script": " \r\n"}, "script: is empty"),
        ({"script": [{"echo a": "b"}]}, "write `script: |`"),
        ({"script": "#!/usr/bin/env python\nprint(1)"}, "is run by bash"),
        ({"script": "é" * 1000 + "x" * 129_000}, "script: has a text of over 127 KiB"),
        ({"command": ["a", "x" * 131_072]}, "command: has a text of over"),
        ({"command": "a", "env": {"A": "x" * 131_072}}, "env: has a text of over"),
        ({"command": "a", "env_file": ".env"}, "env_file: only the SDK and CLI"),
    ],
)
def test_what_would_fail_on_the_node_is_refused_with_its_fix(fields, words):
    with pytest.raises(InvalidInput) as refusal:
        check(**fields)
    assert words in str(refusal.value)


def test_a_variable_of_ones_own_or_an_escaped_one_is_not_taken_for_a_mistake():
    check(command=["a", "$(RAYFLEET_OUTPUTS)", "$$(RAYFLEET_GROUP_RANK)"], env={"RAYFLEET_OUTPUTS": "1"})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"command": "python prepare.py\npython train.py\n"}, "write them as `script`"),
        ({"command": "cat <<END\na\nEND\nmake"}, "write them as `script`"),
        ({"command": "make # it's first\nmake test"}, "write them as `script`"),
        ({"command": "cd app && source bin/activate"}, "no `source`"),
        ({"command": ["serve", "$(PORT)"]}, "only a service"),
        ({"env": {"HF_HOME": "$HOME/hub"}}, "$HOME stays as typed in HF_HOME"),
        ({"env": {"A": "1", "B": "${A}"}}, "$A stays as typed in B"),
    ],
)
def test_what_seldom_does_what_was_meant_is_warned_of(fields, words):
    [caution] = cautions(fields, is_service=False)

    assert words in caution


@pytest.mark.parametrize(
    "fields",
    [
        {"command": "python train.py \\\n  --epochs 3\n"},
        {"command": "# first\nmake &&\n  make test |\n tee log\n\n"},
        {"command": "python -c 'import os\nsource = 1\nprint(source)'"},
        {"command": "python - <<'END'\nimport os\nprint(1)\nEND\n"},
        {"command": "set -eu\nmake\nmake test"},
        {"script": "source a\nmake"},
        {"command": ["serve", "$(PORT)"], "env": {"PORT": 80, "PATH": "/a:$PATH", "KEY": "pa$sword"}},
    ],
)
def test_what_is_sound_gets_no_warning(fields):
    assert cautions(fields, is_service=False) == []


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("1:30:00", 5400), ("100:00:00.5", 360_000.5), ("2-01:00:00", 176_400), ("1 day, 0:00:01", 86_401)],
)
def test_a_duration_may_be_written_as_a_clock_shows_it(text, seconds):
    assert parse_seconds(text) == seconds


def test_two_numbers_with_a_colon_are_refused_as_they_could_be_hours_or_minutes():
    with pytest.raises(InvalidInput, match="write 1h30m or 1m30s"):
        parse_seconds("1:30")
