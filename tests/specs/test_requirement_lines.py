"""Lines of `requirements`, judged beside the parser of the pip that is installed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rayfleet.errors import InvalidInput
from rayfleet.specs.requirements import check_requirements, read_line

GOOD = {
    "ruamel.yaml": [],
    "torch[a,b] >= 2, <3 ; python_version < '3.13' and os_name != 'n/t'": [],
    "torch==2.4.0+cu121 --hash=sha256:ab --hash sha256:cd": [],
    "tool @ git+https://host.test/a.git@main#subdirectory=b": [],
    "-e git+https://host.test/a.git#egg=a": [],
    "--extra-index-url https://${TOKEN}@host.test/simple": [],
    "--only-binary=:all:": [],
    "--find-links https://host.test/wheels": [],
    "-f 'my wheels' --no-index": [("my wheels", "find_links")],
    "-c pins.txt": [("pins.txt", "constraint")],
    "-e file:.": [(".", "editable")],
    ".[dev]": [(".", "package")],
    "a-1-py3-none-any.whl ; os_name == 'posix'": [("a-1-py3-none-any.whl", "package")],
    "a @ file:///opt/a%20b": [("/opt/a b", "package")],
}
BAD = {
    "numpy=1.26=py311": "pins a version with ==",
    "torch torchvision": "of its own",
    "pip install torch": "is a command",
    "torch==": "write it like",
    "torch; python_version": "write it like",
    "--no-deps": "PIP_NO_DEPS=1",
    "torch -U": "takes no -U",
    "--index-url": "requires 1 argument",
}


def pip_takes(line, folder):
    from pip._internal.exceptions import PipError
    from pip._internal.req import constructors, parse_requirements

    (folder / "list.txt").write_text(line)
    (folder / "pins.txt").touch()
    try:
        for parsed in parse_requirements(str(folder / "list.txt"), session=None):
            if not any(role in ("package", "editable") for _, role in GOOD.get(line, ())):
                constructors.install_req_from_parsed_requirement(parsed)
    except PipError:
        return False
    return True


@pytest.mark.parametrize(("line", "paths"), GOOD.items())
def test_a_line_that_pip_takes_gives_its_local_paths(line, paths):
    assert list(read_line(line)) == paths


@pytest.mark.parametrize(("line", "fix"), BAD.items())
def test_a_line_that_pip_refuses_is_refused_with_its_fix(line, fix):
    with pytest.raises(InvalidInput, match=fix):
        read_line(line)


def test_pip_agrees_about_each_of_these_lines(tmp_path):
    pytest.importorskip("pip")

    assert [line for line in [*GOOD, *BAD] if pip_takes(line, tmp_path)] == list(GOOD)


@pytest.mark.parametrize(
    ("entry", "fix"),
    [
        ("environment.yml", "is conda's"),
        ("-r deps/uv.lock", "an entry of its own"),
        ("Pipfile", "pipenv requirements"),
        ("uv.lock\nlib/pyproject.toml", "give one uv.lock or one pyproject.toml"),
        ("six @ file:///croot/six_1644875935023/work", "pip list --format=freeze"),
    ],
)
def test_another_tools_file_is_not_taken_for_a_package(entry, fix):
    with pytest.raises(InvalidInput, match=fix):
        check_requirements((entry,))


def test_versions_that_only_an_older_pip_takes_are_left_to_pip():
    assert read_line("torch>=1.8.*") == read_line("torch>=1.8+cu111") == ()


@given(st.lists(st.sampled_from([*"-=<;@#[]'\\ \n./ae1", "-r", "file:", "--hash", "\0"])).map("".join))
def test_any_text_is_read_or_refused(text):
    try:
        check_requirements((text,))
    except InvalidInput as refusal:
        assert ";" in str(refusal)


@pytest.mark.parametrize("option", ["--config-settings", "-C", "--global-option"])
def test_the_value_of_an_option_may_begin_with_a_dash_as_it_may_for_pip(option):
    assert read_line(f'./apex {option} "--build-option=--cuda_ext"') == (("./apex", "package"),)
