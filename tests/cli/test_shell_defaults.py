"""What a shell is, whatever its image, its kind or the user's settings on the node say."""

import pytest

from rayfleet.cli.by_hand import as_a_shell
from rayfleet.specs.action import ActionSpec
from rayfleet.specs.kinds import apply_kind
from rigs.openssh import need_openssh
from rigs.repository import write_files
from rigs.sdk import one_node_fleet
from rigs.terminal import Window


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    with one_node_fleet(tmp_path_factory.mktemp("fleet")) as rig:
        yield rig


@pytest.mark.parametrize("kind", ["redis", "jupyter"])
def test_a_kind_neither_starts_a_shell_again_nor_checks_it_for_a_server(kind):
    spec = apply_kind(ActionSpec.parse(as_a_shell({"kind": kind})), {})

    assert (spec.keep_running, spec.retries, spec.health_check) == (False, 0, None)


def test_another_program_is_no_argument_of_the_images_entry_point():
    assert ActionSpec.parse(as_a_shell({"image": "server", "command": ["zsh"]})).entrypoint == []


@pytest.mark.slow
@pytest.mark.parametrize("way_in", ["exec", "ssh"])
def test_a_bashrc_is_read_but_does_not_hide_the_actions_environment(rig, tmp_path, way_in):
    write_files(tmp_path, {".bashrc": "PATH=/conda/bin:$PATH; VIRTUAL_ENV=/other; WORD=read"})
    env = {"HOME": str(tmp_path), "SHELL": "/bin/bash", "VIRTUAL_ENV": "/its", "PATH": "/its/bin:/bin"}
    action = rig.fleet.submit(["sleep", "600"], env=env)
    action.wait(60, until="running")
    if way_in == "ssh":
        need_openssh()
    words = ["exec", "-it"] if way_in == "exec" else ["ssh"]

    with Window("-m", "rayfleet", *words, action.id) as shell:
        shell.type('echo "$WORD $VIRTUAL_ENV ${PATH%%:*}"; exit\r')

        assert shell.exit_code() == 0
    action.stop()
    assert "read /its /its/bin" in shell.text


def test_a_lease_says_that_it_cannot_be_entered(rig, cli):
    with rig.fleet.reserve(gpu_memory="1GiB") as lease:
        assert "is a lease" in cli.error("exec", lease.id, "--no-stdin", "--", "true")
