"""Actions as people write them, through the command line, the SDK and HTTP, on real agents."""

import sys
import zipfile
from pathlib import Path

import httpx
import pytest

import rayfleet
from rigs.images import image


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(text.encode())


def wheel(folder, text):
    Path(folder).mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(f"{folder}/tiny-1.0-py3-none-any.whl", "w") as archive:
        info = "tiny-1.0.dist-info"
        archive.writestr("tiny.py", f"print({text!r})")
        archive.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{info}/RECORD", "")


def post(rig, **fields):
    headers = {"authorization": f"Bearer {rig.token}"}
    return httpx.post(f"{rig.url}/v1/actions", json={"actions": [fields]}, headers=headers, trust_env=False)


def test_a_script_is_run_by_bash_and_stops_at_the_first_line_that_fails(cli, rig):
    write({"settings": "WORDS=(one two)"})
    script = "#!/bin/bash\r\nsource settings\r\necho ${WORDS[1]}\r\n(exit 3) | cat\r\necho never\r\n"

    assert cli.out("run", "--name", "lines", "--script", script, code=3) == "two"
    assert "source settings" in cli.out("show", "lines")


def test_the_longest_script_that_is_accepted_starts(rig):
    with rayfleet.connect() as fleet:
        action = fleet.submit(script="echo ran #".ljust(127 * 1024, "x"))

        assert action.wait(60).state == "succeeded"


def test_a_script_and_a_command_replace_each_other_in_a_restart_and_over_a_file(cli, rig):
    write({"a.yaml": "id: swap\nscript:\n  - echo one\n  - echo two\n"})
    assert cli.out("run", "-f", "a.yaml", "--", "echo", "three") == "three"

    for flag, gone in (("script", "command"), ("command", "script")):
        cli("restart", "swap", f"--{flag}", f"echo by {flag}")
        [view] = cli.json("wait", "swap")

        assert gone not in view["spec"]
        assert cli.out("logs", "swap").endswith(f"by {flag}")


def test_several_lines_of_a_command_run_as_before_with_one_warning_that_names_script(cli, rig):
    result = cli("run", "--id", "many", "--command", "false\necho after")

    assert result.stdout == "after\n"
    assert result.stderr.count("write them as `script`") == 1
    assert "`script`" in cli.json("show", "many")["notices"][0]
    with rayfleet.connect() as fleet, pytest.warns(UserWarning, match="`script`"):
        fleet.dry_run([{"command": "false\ntrue"}])


def test_a_list_gets_the_fleets_variables_and_all_else_as_typed(cli, rig):
    words = ["$(RAYFLEET_ACTION_ID).$(RAYFLEET_ATTEMPT)", "$$(RAYFLEET_ATTEMPT)", "$(HOME)", "$HOME", "$$"]

    assert cli.out("run", "--id", "x1", "--", "echo", *words) == "x1.1 $(RAYFLEET_ATTEMPT) $(HOME) $HOME $$"


def test_a_health_checks_list_is_expanded_too(cli, rig):
    write({"a.yaml": 'health_check: {command: [touch, "$(RAYFLEET_OUTPUT_DIR)/checked"]}\ntimeout: 0:01:00'})

    cli("run", "-f", "a.yaml", "until [ -e $RAYFLEET_OUTPUT_DIR/checked ]; do sleep 0.05; done")


def test_env_files_are_found_beside_the_actions_file_and_env_wins(cli, rig):
    action = "id: dotenv\nscript: echo $A $B $C; hello\nenv_file: [.env, more.env]\nenv: {A: env}"
    write(
        {"job/a.yaml": action, "job/more.env": "C=${C}+more", "new.env": "A=new", "bin/hello": "echo hello"}
    )
    write({"job/.env": f"A=file\nB=file\nC=file\nCUDA_VISIBLE_DEVICES=0\nPATH={Path.cwd()}/bin:${{PATH}}"})
    Path("bin/hello").chmod(0o755)

    result = cli("run", "-f", "job/a.yaml")
    cli("restart", "dotenv", "--env-file", "new.env")
    cli("wait", "dotenv")

    assert result.stdout == "env file file+more\nhello\n"
    assert "CUDA_VISIBLE_DEVICES is left out" in result.stderr
    assert cli.out("logs", "dotenv").endswith("new file file+more\nhello")


def test_a_files_value_for_a_secret_or_a_services_port_is_not_sent(cli, rig):
    write({".env": "TOKEN=in the open\nPORT=8000\nA=1"})
    cli("secret", "set", "TOKEN", input="hidden")

    with rayfleet.connect() as fleet, pytest.warns(UserWarning, match="PORT is left out"):
        action = fleet.submit("true", env_file=Path(".env"), secrets=["TOKEN"])
        fleet.services.dry_run(name="web", command=["serve", "$(PORT)"], env_file=".env")

        assert action.view["spec"]["env"] == {"PORT": "8000", "A": "1"}


def test_over_http_a_file_of_ones_own_is_refused_with_what_to_send(rig):
    assert "give the variables as env" in post(rig, command="true", env_file=".env").text


def test_threads_follow_cpus_only_where_it_was_given(cli, rig):
    script = "echo ${OMP_NUM_THREADS-unset}"

    assert cli.out("run", "--cpus", 2, script) == "2"
    assert cli.out("run", "--cpus", 2, "--env", "OMP_NUM_THREADS=7", script) == "7"
    assert cli.out("run", script) == "unset"


def test_a_step_may_wait_for_one_whose_name_has_a_space(cli, rig):
    steps = "- {name: get data, command: echo 1 > made}\n- {after: get data, command: cat made, id: second}"
    write({"steps.yaml": steps})

    cli("submit", "-f", "steps.yaml")
    cli("wait", "second")

    assert cli.out("run", "--after", "get data", "cat made") == cli.out("logs", "second") == "1"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("-r app/environment.yml true", "environment.yml is conda's"),
        ("-r app/pins.txt true", "pins.txt, line 3: 'numpy=1.26' is not a requirement"),
        ("-r app/pyproject.toml true", "no list of dependencies under [project]"),
        ("-r requirements.lock true", "cannot read requirements.lock"),
        ("--code app -r ./library true", "requirements: ./library is not in the code"),
        ("--code app -r ../library true", "is outside the code"),
        ("--code app -r dist/a.whl true", "put the line !dist/a.whl in .rayfleetignore"),
        ("--image a -r ./app true", "./app will not be on the node"),
        ("--code app --workdir src true", "workdir: src is not in the code"),
        ("--code app --workdir ../app2 true", "workdir: ../app2 is outside the code"),
        ("--code app python -u trian.py", "command: trian.py is not in the code"),
        ("--code app ./pins.txt", "./pins.txt is not executable"),
        ("--env-file none.env true", "env_file: cannot read none.env"),
    ],
)
def test_a_mistake_that_can_be_known_is_refused_at_once(cli, rig, line, words):
    write({"app/environment.yml": "dependencies: [numpy]", "app/pins.txt": "# pins\ntorch\nnumpy=1.26"})
    write({"app/pyproject.toml": "[tool.poetry]", "app/.gitignore": "*.whl", "app/dist/a.whl": ""})

    assert words in cli.error("submit", *line.split())


def test_a_script_that_is_only_a_files_name_is_warned_of(cli, rig):
    write({"app/run.sh": "true"})

    assert "write ./run.sh" in cli("submit", "--dry-run", "--code", "app", "--script", "run.sh").stderr


def test_on_a_cloud_a_path_without_code_is_refused_or_warned_of(cli, rig, monkeypatch):
    monkeypatch.setattr(type(rig.config), "cloud", property(lambda _: "aws"), raising=False)
    write({"a.whl": ""})

    assert "--code ." in cli.error("submit", "--workdir", "src", "true")
    assert "train.py will not be on the node" in cli("submit", "--dry-run", "python", "train.py").stderr
    assert "is not sent" in cli("submit", "--dry-run", "-r", Path.cwd() / "a.whl", "true").stderr


def test_a_projects_dependencies_and_a_lock_file_are_read_with_their_paths_in_the_code(cli, rig):
    write({"pyproject.toml": '[project]\ndependencies = ["tiny>=1"]', "deps/pins.txt": "tiny==1.0"})
    write({"deps/requirements.lock": "--no-index\n-c pins.txt\n-e file:."})
    wheel("dist", "")
    given = ["pyproject.toml", "deps/requirements.lock", "dist/tiny-1.0-py3-none-any.whl", "ruamel.yaml"]
    blocker = cli.out("submit", "sleep 600")

    id = cli.out("submit", "--after", blocker, "--code", ".", *(f"-r{each}" for each in given), "true")
    view = cli.json("show", id)

    in_the_code = ["-c ./deps/pins.txt", "-e file:.", "dist/tiny-1.0-py3-none-any.whl"]
    assert view["spec"]["requirements"] == ["tiny>=1", "--no-index", *in_the_code, "ruamel.yaml"]


@pytest.mark.slow
def test_only_a_changed_local_package_is_installed_again(cli, rig, monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:/usr/bin:/bin")
    write({"app/requirements.txt": "--no-index\n--only-binary :all:\n--find-links wheels\n-c pins.txt\ntiny"})
    write({"app/pins.txt": "tiny==1.0"})

    def run(edit):
        write({"app/main.py": f"import sys, tiny; print(sys.prefix)  # {edit}"})
        return cli.out("run", "--code", "app", "-r", "requirements.txt", "python", "main.py").split()

    wheel("app/wheels", "old")
    first = run("one")
    assert run("two") == first
    wheel("app/wheels", "new")
    assert (first[0], run("two")[0]) == ("old", "new")


@pytest.mark.slow
def test_in_a_container_a_script_runs_with_the_images_path_extended(cli, rig):
    script = "hello\necho $PATH $OMP_NUM_THREADS\nfalse\necho never"
    fields = ["--script", script, "--cpus", 1, "--env", "PATH=/opt/bin:${PATH}"]
    files = {"/opt/bin/hello": "#!/bin/sh\necho hello"}

    with image(files=files, programs=["bash"], changes=["ENV PATH=/own:/usr/bin:/bin"]) as name:
        assert cli.out("run", "--image", name, *fields, code=1) == "hello\n/opt/bin:/own:/usr/bin:/bin 1"
    with image() as name:
        assert "needs bash in the image" in cli("run", "--image", name, "--script", "true", code=127).stderr
