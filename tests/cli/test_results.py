"""What becomes of the results of a process and of a container, from the command line to the node and back."""

import os
from pathlib import Path

import pytest

from rigs.fleet import InProcessFleet
from rigs.images import image
from rigs.repository import files_in, write_files
from rigs.sdk import storage_of
from rigs.waiting import until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.usefixtures("rig"),
    pytest.mark.parametrize(
        ("shared_rig", "launcher"), [("bucket", "process"), ("disk", "container")], indirect=True
    ),
]
SETTINGS = {"linger": "10m", "memory_threshold": 1, "disk_threshold": 1}
COUNTER = """
mkdir -p out; step=$(cat out/step 2>/dev/null || echo 0); echo "from $step"
while sleep 0.2; do step=$((step + 1)); echo $step >> out/train.log; echo $step > out/step; done
"""
LINKER = """
if [ -e out/model ]; then cat out/best "$RAYFLEET_OUTPUT_DIR/latest"; exit; fi
mkdir out; echo model > out/model; ln -s "$PWD/out/model" out/best
ln -s "$PWD/out/model" "$RAYFLEET_OUTPUT_DIR/latest"; exit 1
"""


@pytest.fixture(scope="module")
def shared_rig(request, tmp_path_factory):
    with (
        storage_of(request) as (_, storage),
        InProcessFleet(tmp_path_factory.mktemp("fleet"), fleet=SETTINGS | storage) as rig,
    ):
        yield rig


@pytest.fixture(scope="module")
def launcher(request):
    """The flags that make an action a process or a container."""
    if request.param == "process":
        yield []
    else:
        with image(changes=["WORKDIR /app"]) as name:
            yield ["--image", name]


@pytest.fixture
def submit(cli, launcher):
    write_files(Path("code"), {"src/train.py": ""})
    return lambda *words: cli.out("submit", "--gpu-memory", "1GiB", *launcher, *words)


def fetched(cli, id):
    cli("wait", id)
    cli("get", id, id)
    return files_in(Path(id))


def test_a_model_that_no_output_names_is_kept_with_a_notice(cli, submit, launcher):
    code = [] if launcher else ["--code", "code"]
    save = 'mkdir "$0"; echo model > "$0/model.pt"'

    for folder in ("out", "$RAYFLEET_OUTPUT_DIR"):
        id = submit(*code, "--", "sh", "-c", save, folder)

        assert fetched(cli, id) == {f"{folder}/model.pt": b"model\n"}
        assert "it kept no outputs" in cli.out("show", id)


def test_absolute_links_hold_in_a_retry_a_download_an_input_and_an_action_that_resumes(cli, submit):
    first = submit("--code", "code", "--workdir", "src", "--output", "out", "--retries", "1", LINKER)
    fetched(cli, first)
    reader = submit("--input", f"in=action:{first}", "cat in/out/best in/latest")
    successor = submit("--resume-from", first, LINKER)
    cli("wait", reader, successor)

    assert [cli.out("logs", id) for id in (first, reader, successor)] == ["model\nmodel"] * 3
    assert [os.readlink(f"{first}/{link}") for link in ("out/best", "latest")] == ["model", "out/model"]


def test_outputs_that_a_retry_has_emptied_stay_empty(cli, submit):
    id = submit("--retries", "1", 'cd "$RAYFLEET_OUTPUT_DIR"; rm old || { touch old; exit 1; }')

    assert fetched(cli, id) == {}


def test_a_counter_that_is_overwritten_all_the_time_goes_on_after_its_node_is_lost(cli, rig, submit):
    id = submit("--output", "out", "--sync", "1s", COUNTER)
    until(lambda: cli.json("show", id)["has_outputs"], "a snapshot")

    rig.lose_node(cli.json("show", id)["node"])

    until(lambda: cli.out("logs", id).count("from") > 1, "the next attempt")
    assert int(cli.out("logs", id).split()[3]) > 0
