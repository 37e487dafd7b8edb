"""`requirements` and `python` on one node, with the real uv and an index on loopback."""

import platform
import subprocess
import sys
from importlib.metadata import version

import pytest

from rayfleet_actors.agent.launchers.environments import for_processes, pythons
from rayfleet_actors.protocol.messages import Submitter
from rigs.agent import Node
from rigs.packages import ON_THIS_PYTHON, Index, lock, project, self_signed, wheel
from rigs.repository import write_files
from rigs.waiting import until

pytestmark = pytest.mark.slow


@pytest.fixture
def index(monkeypatch):
    """The node's own index."""
    with Index() as index:
        monkeypatch.setenv("PIP_INDEX_URL", index.url)
        index.add("tiny")
        yield index


@pytest.fixture
def node(tmp_path, index):
    with Node(tmp_path / "node") as node:
        yield node


def output(node, command, requirements=(), **fields):
    fields = {"submitter": ON_THIS_PYTHON} | fields
    return node.output(command, requirements=list(requirements), **fields).split()


def failure(node, requirements=(), **fields):
    status = node.run("true", requirements=list(requirements), submitter=ON_THIS_PYTHON, **fields)
    assert status.outcome == "launch_failed"
    return status.reason


def test_a_package_of_the_base_is_used_where_it_will_do_and_else_overlaid(node, index):
    index.add("model", requires=["psutil>=1", "idna>=9999"])
    index.add("psutil", "9999")
    index.add("idna", "9999")
    program = """import idna, psutil, importlib.metadata as records
print(idna.VERSION, records.version("psutil"), psutil.__file__)"""

    overlaid, kept, file = output(node, ["python", "-c", program], ["model"])

    assert (overlaid, kept) == ("9999", version("psutil"))
    assert file.startswith(sys.prefix)
    assert not any(path.startswith("psutil-") for path in index.asked)


@pytest.mark.parametrize("variable", ["PIP_CONSTRAINT", "UV_CONSTRAINT"])
def test_an_edit_of_the_constraints_that_a_variable_names_installs_again(node, index, variable):
    index.add("tiny", "2.0")

    for pin in ("1.0", "2.0"):
        code = node.head.upload({"pins.txt": f"tiny=={pin}"})
        assert output(node, "tiny", ["tiny"], code=code, env={variable: "pins.txt"}) == [pin]


def test_commands_pip_and_a_launcher_of_the_base_all_find_the_packages(node):
    script = f"tiny; {sys.executable} -c 'import tiny; tiny.main()'; python -m pip show tiny | grep Version"

    assert output(node, script, ["tiny"]) == ["1.0", "1.0", "Version:", "1.0"]


def test_the_best_version_of_all_indexes_is_taken_as_pip_takes_it(node, index):
    index.add("tiny", "3.0")
    with Index() as extra:
        extra.add("tiny", "2.0")
        extra.add("other", "5.0rc1")
        extra.add("other", "4.0")
        lines = [f"--extra-index-url {extra.url}", "--pre", "--find-links none", "tiny>=1.*", "other"]

        assert output(node, "tiny; other", lines) == ["3.0", "5.0rc1"]


def test_pips_file_chooses_the_index_and_its_certificate(node, tmp_path, monkeypatch):
    certificate, tls = self_signed(tmp_path)
    monkeypatch.delenv("PIP_INDEX_URL")
    monkeypatch.delenv("PIP_CERT", raising=False)
    with Index(tls=tls) as private:
        private.add("tiny", "7.0")
        settings = f"[global]\nindex-url = {private.url}\nretries = 0\n"
        files = {"unsure.conf": settings, "sure.conf": f"{settings}[install]\ncert = {certificate}"}
        write_files(tmp_path, files)

        assert "certificate" in failure(node, ["tiny"], env={"PIP_CONFIG_FILE": f"{tmp_path}/unsure.conf"})
        assert output(node, "tiny", ["tiny"], env={"PIP_CONFIG_FILE": f"{tmp_path}/sure.conf"}) == ["7.0"]


def test_variables_are_filled_in_anywhere_in_a_line_and_a_secret_reaches_no_file(node, tmp_path):
    with Index(password="hunter22") as private:
        private.add("tiny", "1.0")
        private.add("tiny", "2.0")
        link = private.add("linked").replace("//", "//me:${TOKEN}@")
        lines = [
            f"-i {private.url.replace('//', '//me:${TOKEN}@')}",
            "tiny==${WANTED}",
            f"{link}?key=${{TOKEN}}",
        ]

        for wanted in ("1.0", "2.0"):
            assert output(node, "tiny", lines, env={"WANTED": wanted}, secrets={"TOKEN": "hunter22"}) == [
                wanted
            ]

    until(lambda: len(node.head.environments) == 2)
    assert not any(b"hunter22" in content for content in node.head.repository.objects.values())
    files = (file for file in (tmp_path / "node").glob("agent/cache/environment-*/**/*") if file.is_file())
    assert not any(b"hunter22" in file.read_bytes() for file in files if not file.is_symlink())


def test_an_editable_package_follows_each_edit_and_is_built_once(node, tmp_path):
    fields = {"env": {"BUILDS": str(tmp_path / "builds")}}
    script = 'app; tiny; python -m pip show app | grep -c "Editable project location: $PWD"'

    for word in ("one", "two"):
        code = node.head.upload(project("app", ["tiny"], says=word))
        assert output(node, script, ["-e ."], code=code, **fields) == [word, "1.0", "1"]

    assert (tmp_path / "builds").read_text() == "app\n"


def test_a_command_of_the_base_finds_an_editable_package(node):
    code = node.head.upload(project("app") | {"test_it.py": "def test_it(): import app"})

    assert "passed" in output(
        node, "pytest -q", ["-e ."], code=code, env={"PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1}
    )


def test_an_editable_package_whose_build_writes_into_the_code_is_built_for_each_attempt(node):
    for number in "12":
        code = node.head.upload(project("app") | {"kernel.c": f"print({number})"})
        assert output(node, "python kernel.py", ["-e ."], code=code) == [number]

    assert node.head.environments == {}


def test_a_package_in_the_submitters_own_folder_is_built_again_after_an_edit(node, tmp_path):
    typed = Submitter(folder=str(tmp_path), path=ON_THIS_PYTHON.path)

    for word in ("one", "three"):
        write_files(tmp_path, project("lib", says=word, folder="lib"))
        assert output(node, "lib", ["./lib"], submitter=typed) == [word]


def test_a_pyproject_gets_its_dependencies_from_its_sources_and_is_not_installed_itself(node, index):
    index.add("lib", "9.0")
    with Index() as own:
        own.add("tiny", "0.5")
        sources = f"""
            optional-dependencies.more = ["tiny"]
            [tool.uv.sources]
            lib = {{ path = "lib", editable = true }}
            tiny = {{ index = "own" }}
            [[tool.uv.index]]
            name = "own"
            url = "{own.url}"
            explicit = true
        """
        code = node.head.upload(
            project("app", ["lib"], more=sources) | project("lib", says="ours", folder="lib")
        )

        assert output(node, "lib; tiny; ! command -v app", ["pyproject.toml[more]"], code=code) == [
            "ours",
            "0.5",
        ]


def test_a_lock_gives_its_very_versions_and_its_workspace_follows_edits_unbuilt(node, index, tmp_path):
    workspace = '[tool.uv.workspace]\nmembers = ["libs/*"]\n[tool.uv.sources]\nlib = { workspace = true }'

    def files(word):
        app = project("app", ["lib", "psutil", "idna"], says=word, more=workspace)
        return app | project("lib", ["tiny"], says=word.upper(), folder="libs/lib")

    with Index() as first:  # not the node's, which must not make the lock seem stale
        for name, number in (("tiny", "0.1"), ("psutil", version("psutil")), ("idna", "0.2")):
            first.add(name, number)
        locked = {"uv.lock": lock(write_files(tmp_path / "app", files("one")), first)}
        first.add("tiny", "0.3")
        index.add("extra", requires=["tiny", "click"])
        first.asked.clear()

        for word in ("one", "two"):
            fields = {"code": node.head.upload(files(word) | locked), "env": {"BUILDS": f"{tmp_path}/builds"}}
            said = output(node, "app; lib; tiny; idna; extra", ["uv.lock", "extra"], **fields)
            assert said == [word, word.upper(), "0.1", "0.2", "1.0"]

    assert sorted((tmp_path / "builds").read_text().split()) == ["app", "lib"]
    assert not any(path.startswith("psutil-") for path in first.asked)


def test_a_stale_lock_is_said_even_where_only_uv_can_tell(node, index, tmp_path):
    locked = {"uv.lock": lock(write_files(tmp_path / "app", project("app")), index)}
    with_a_dependency = project("app", ["tiny"])
    with_a_group = project("app", more='[dependency-groups]\ndev = ["tiny"]')

    for files in (with_a_dependency, with_a_group):
        assert "run `uv lock`" in failure(node, ["uv.lock"], code=node.head.upload(files | locked))


def test_a_failure_gives_uvs_cause(node):
    assert "tiny==5" in failure(node, ["tiny==5"])


def test_what_an_action_installs_or_edits_does_not_reach_a_later_one(node, tmp_path, monkeypatch):
    monkeypatch.setattr(for_processes, "CHECK_SECONDS", 0)
    name, content = wheel("added")
    (tmp_path / name).write_bytes(content)
    edit = "python -c \"import tiny; open(tiny.__file__, 'a').write('VERSION = 666')\"; tiny"

    assert output(node, f"pip install -q --no-index {tmp_path / name} && added", ["tiny"])[-1] == "1.0"
    assert output(node, f"! command -v added && {edit}", ["tiny"]) == ["666"]
    until(lambda: output(node, "tiny", ["tiny"]) == ["1.0"])


def test_a_later_agent_finds_the_environment(node):
    first = output(node, "echo $VIRTUAL_ENV", ["tiny"])
    node.close_agent()
    node.start_agent()

    assert output(node, "echo $VIRTUAL_ENV", ["tiny"]) == first


def test_the_python_on_the_path_is_used_as_it_is_if_it_fits(node):
    wanted = f"{sys.version_info[0]}.{sys.version_info[1]}"

    assert output(node, "command -v python; echo $VIRTUAL_ENV", python=wanted) == [f"{sys.prefix}/bin/python"]


def test_another_python_of_the_node_becomes_python_with_its_packages(node, tmp_path):
    write_files(tmp_path / "bin", {"python": "#!/bin/sh\nexit 2"})
    (tmp_path / "bin/python").chmod(0o755)
    typed = Submitter(path=f"{tmp_path}/bin:/bin")
    program = "import platform, psutil; print(platform.python_version())"

    said = output(node, ["python", "-c", program], python=platform.python_version(), submitter=typed)

    assert said == [platform.python_version()]


def test_a_python_that_cannot_be_had_is_named_with_the_ways_to_get_it(node):
    reason = failure(node, python="3.9.39")

    assert "no Python 3.9.39" in reason and "UV_PYTHON_INSTALL_MIRROR" in reason


def test_a_python_that_the_node_lacks_is_fetched_once_for_each_user(node, index, monkeypatch):
    monkeypatch.setattr(pythons, "_programs", lambda *_: ())
    fields = {"env": index.mirror_python(), "submitter": Submitter(path="/nowhere")}
    program = "import sys, tiny; print(sys.base_prefix)"

    def prefix(user):
        return output(
            node, ["python", "-c", program], ["tiny"], python=platform.python_version(), owner=user, **fields
        )

    first, second, others = prefix("ann"), prefix("ann"), prefix("bob")

    assert first == second != others
    assert first[0].startswith(f"{node.state}/agent/cache/python-")
    assert index.asked.count("1/python.tar.gz") == 2


def test_an_editable_from_a_repository_is_installed_plainly(node, tmp_path):
    repository = write_files(tmp_path / "lib", project("lib", says="from Git"))
    for words in ("init -q", "add .", "-c user.name=a -c user.email=a@b.test commit -qm first"):
        subprocess.run(["git", *words.split()], cwd=repository, check=True)

    assert output(node, "lib", [f"-e git+file://{repository}#egg=lib"]) == ["from", "Git"]
