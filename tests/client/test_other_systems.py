"""The SDK and the command line in a Python that lacks Ray, and all that Windows or macOS lacks."""

import json
import os
import textwrap
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from rigs.other_systems import SYSTEMS, run_as
from rigs.repository import write_files

pytestmark = pytest.mark.slow


@pytest.fixture
def laptop(rig, tmp_path):
    """Run a command of the system's in the test's folder, and insist on its exit code."""

    def run(system, *words, code=0, **options):
        done = run_as(system, *words, env=os.environ | rig.environment, cwd=tmp_path, **options)
        assert done.returncode == code, done.stderr
        return done

    return run


@pytest.fixture
def script(laptop, tmp_path):
    def run(system, text):
        (tmp_path / "script.py").write_text(textwrap.dedent(text))
        return laptop(system, "script.py").stdout

    return run


def test_the_rig_hides_what_windows_lacks(script):
    said = script(
        "win32",
        """
        import os, sys
        for name in ("ray", "fcntl"):
            try:
                __import__(name)
            except ImportError:
                print(name)
        print(hasattr(os, "pread"), eval("sys.platform == 'win32'", {"sys": sys, "__name__": "rayfleet.cli"}))
        """,
    )
    assert said.split() == ["ray", "fcntl", "False", "True"]


@pytest.mark.parametrize("system", SYSTEMS)
def test_every_module_of_the_client_can_be_imported(script, system):
    said = script(
        system,
        """
        import pkgutil, rayfleet
        for module in pkgutil.walk_packages(rayfleet.__path__, "rayfleet."):
            try:
                if module.name != "rayfleet.__main__":
                    __import__(module.name)
            except ImportError:
                print(module.name)
        """,
    )
    of_other_systems = {"rayfleet.client.tunnel.master"} if system == "win32" else set()
    assert set(said.split()) == {"rayfleet.client._ray"} | of_other_systems


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_sdk_sends_code_and_inputs_and_fetches_outputs(script, tmp_path, system):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/copy.sh").write_text("#!/bin/sh\ncp -L data/* $RAYFLEET_OUTPUT_DIR; echo copied\n")
    (tmp_path / "project/copy.sh").chmod(0o644 if system == "win32" else 0o755)
    (tmp_path / "data").mkdir()
    content = {"large": os.urandom(17 * 2**20), "lines": b"a\r\nb\n\x1a"}
    for name, data in content.items():
        (tmp_path / "data" / name).write_bytes(data)

    said = script(
        system,
        """
        import rayfleet
        with rayfleet.connect() as fleet:
            action = fleet.submit(["./copy.sh"], code="project", inputs=["data"])
            print(action.wait(60).state, *action.logs())
            for _ in range(2):
                print(len(action.download("back")))
            with fleet.reserve(cpus=1) as lease:
                print(lease.node)
            print(rayfleet.report(step=1))
        """,
    )

    assert said.split() == ["succeeded", "copied", "2", "2", "head-0", "False"]
    assert {file.name: file.read_bytes() for file in (tmp_path / "back").iterdir()} == content


def test_the_command_line_runs_an_action_and_loses_no_output_to_its_name(laptop, fleet, tmp_path):
    program = "cd $RAYFLEET_OUTPUT_DIR; echo 1 >A; echo 2 >a; echo 3 >12:30.log; ln -s a last; echo made"

    def rayfleet(*words, **options):
        return laptop("win32", "-m", "rayfleet", *words, **options)

    assert rayfleet("run", "--name", "odd", "--", program).stdout == "made\n"
    fetched = rayfleet("get", "odd", "back")
    waiting = fleet.submit("sleep 600")
    fleet.wait([waiting], 60, until="running")

    files = [tmp_path / line for line in fetched.stdout.splitlines()]
    assert sorted(file.read_text().strip() for file in files) == ["1", "2", "2", "3"]
    assert len({file.name.lower() for file in files}) == 4
    assert not any(file.is_symlink() or ":" in file.name for file in files)
    assert "The output '12:30.log' is saved as '12_30~" in fetched.stderr
    assert rayfleet("exec", waiting.id, "--", "cat", input="typed").stdout == "typed"
    assert json.loads(rayfleet("doctor", "--json").stdout)["ok"]


@pytest.mark.parametrize(("system", "fix"), [("win32", "use WSL"), ("darwin", "Ray is not installed")])
def test_without_rays_launcher_a_file_is_written_and_up_says_what_to_do(laptop, tmp_path, system, fix):
    laptop(system, "-m", "rayfleet", "init")

    for words in (["up", "cluster.yaml"], ["ps", "-c", "cluster.yaml"]):
        said = laptop(system, "-m", "rayfleet", *words, code=2).stderr
        assert fix in said
        assert "RAYFLEET_TOKEN" in said


@pytest.mark.parametrize(
    ("system", "machine", "left_out"),
    [
        ("linux", "x86_64", set()),
        ("linux", "aarch64", set()),
        ("darwin", "arm64", set()),
        ("darwin", "x86_64", {"ray"}),
        ("win32", "AMD64", {"ray", "uvloop"}),
    ],
)
def test_installation_leaves_out_what_a_system_cannot_have(system, machine, left_out):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    computer = {"sys_platform": system, "platform_machine": machine}
    conditional = [each for each in map(Requirement, project["dependencies"]) if each.marker]

    assert {each.name for each in conditional if not each.marker.evaluate(computer)} == left_out


def test_a_mac_with_ray_packs_what_nodes_need_and_refuses_the_local_cloud(laptop, rig, tmp_path, monkeypatch):
    monkeypatch.setattr(rig, "environment", {})

    def rayfleet(*words, **options):
        return laptop("darwin+ray", "-m", "rayfleet", *words, **options)

    rayfleet("init")
    (tmp_path / "prepare.py").write_text(
        "import rayfleet_actors.ending, rayfleet_provider.provider\n"
        "import rayfleet_provider.clouds.ssh\n"
        "from rayfleet_provider.setup import shipping\n"
        "shipping.pack({'cloud': 'ssh'}, 'packed')\n"
    )

    laptop("darwin+ray", "prepare.py")
    assert "The local cloud needs Linux" in rayfleet("up", code=2).stderr
    assert "The local cloud needs Linux" in rayfleet("up", "cluster.yaml", code=2).stderr
    assert "the local cloud needs Linux" in rayfleet("doctor", "cluster.yaml", code=1).stdout


@pytest.mark.parametrize("command", ["./run.sh", "bash run.sh"])
def test_a_script_with_the_line_ends_of_windows_is_pointed_out(fleet, tmp_path, command):
    (tmp_path / "run.sh").write_bytes(b"#!/bin/sh\r\necho\r\n")
    (tmp_path / "run.sh").chmod(0o755)

    with pytest.warns(UserWarning, match="run.sh has Windows' line ends"):
        fleet.dry_run([{"command": command, "code": tmp_path}])


def test_a_program_outside_the_code_is_not_judged_by_this_machines_file(fleet, tmp_path, recwarn):
    write_files(tmp_path, {"code/train.py": "", "start.sh": "#!/bin/sh\r\n"})

    fleet.dry_run([{"command": [str(tmp_path / "start.sh")], "code": tmp_path / "code"}])

    assert not [warning for warning in recwarn if "line ends" in str(warning.message)]
