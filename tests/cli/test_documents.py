import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from rayfleet.errors import InvalidInput
from rayfleet.formats.documents import MOST_BYTES, parse_documents, read_document
from rayfleet.specs.action import ActionSpec

ACTION = "name: café\ncommand:\n  - echo\nenv:\n  A: b\n"
READ = {"name": "café", "command": ["echo"], "env": {"A": "b"}}


def read(content, **options):
    content = content.encode() if isinstance(content, str) else content
    return [document.data for document in parse_documents(content, "a.yaml", Path(), **options)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_any_usual_encoding_and_line_end_reads_the_same(encoding, end):
    assert read(ACTION.replace("\n", end).encode(encoding)) == [READ]


@pytest.mark.parametrize("indent", ["\t", "\xa0\xa0"])
def test_tabs_or_no_break_spaces_may_indent(indent):
    assert read(ACTION.replace("  ", indent)) == [READ]


def test_what_is_pasted_from_a_web_page_is_read():
    assert read("```yaml\n" + ACTION.replace(": ", ":\xa0") + "```\n") == [READ]
    assert read('// mine\n{\n  // why\n  "a": "https://b",\n}') == [{"a": "https://b"}]


def test_a_tab_inside_a_script_is_kept():
    assert read("command: |\n  all:\n  \tcc a.c\n") == [{"command": "all:\n\tcc a.c\n"}]


def test_words_that_yaml_would_reinterpret_reach_a_command_as_typed():
    words = ["echo", "no", "True", "22:22", "007", "1.10", "1e-3", "0x1F", "1_000", "2024-01-01", "3", "0.5"]
    [data] = read(f"command: [{', '.join(words)}]\npreemptible: yes\ncpus: 0.50")

    spec = ActionSpec.parse(data)

    assert (spec.command, spec.preemptible, spec.cpus) == (words, True, 0.5)


def test_a_cluster_file_has_rays_types_outside_the_fleets_settings():
    text = "a: [True, no, 0.50, 2024-13-01]\nprovider: {fleet: {ports: [22:22], overrun: off}}"

    assert read(text, cluster=True) == [
        {"a": [True, False, 0.5, "2024-13-01"], "provider": {"fleet": {"ports": ["22:22"], "overrun": "off"}}}
    ]


def test_anchors_and_merges_work_as_in_yaml():
    text = "- &a {x: 1, y: [2]}\n- &b {x: 3, z: 4}\n- {<<: [*a, *b], y: 5}\n- *a"
    assert read(text) == [yaml.safe_load(text)]


@pytest.mark.parametrize("text", ["---\na: 1\n---\na: 2\n---\n", '{"a": 1}\n\n{"a":\t2}\n'])
def test_several_documents_are_read_in_order(text):
    assert read(text) == [{"a": 1}, {"a": 2}]


@settings(max_examples=40)
@given(st.dictionaries(st.text(), st.text() | st.lists(st.text() | st.booleans())), st.booleans())
def test_json_is_read_as_json(data, escaped):
    assert read(json.dumps(data, ensure_ascii=escaped, indent="\t")) == [data]


BOMB = "a0: &a0 '" + "x" * 10**5 + "'\n"
BOMB += "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))
REFUSED = {
    "line 3: 'a' is given twice": "a: 1\nb: 2\na: 3",
    "line 2: 'a' is given twice": '{"a": 1,\n"a": 2}',
    "line 3: .* indent with spaces": "a:\n  b: 1\n\tc: 2",
    "line 1: .* put quotes around": "command: echo a: b",
    "line 2: .* quotes and brackets": "a: 1\nb: 'open\nc: 2\n",
    "line 2: has a control character": "a: é\nb: \x07",
    "line 1: is not text": b"PK\x03\x04\x81\x00\xff",
    "names no earlier anchor": "a: &a [*a]",
    "tag .* is not supported": "a: !!python/name:os.system",
    "name must be text": "a: {{ template }}",
    "nested more than 40": "[" * 50 + "]" * 50,
    "nest": "[" * 100_000,
    "aliases expanded": BOMB,
    "over 16 MiB": b" " * (MOST_BYTES + 1),
    "is empty": "# nothing\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_file_is_refused_with_its_place_and_cause(message):
    with pytest.raises(InvalidInput, match=message):
        read(REFUSED[message])


@settings(max_examples=60)
@given(st.binary() | st.text("a1:-[]{}&*!|>'\"<,#%?\\u\n\t ").map(str.encode))
def test_any_bytes_are_read_or_refused_but_never_crash(content):
    try:
        assert read(content, cluster=True)
    except InvalidInput as error:
        assert "a.yaml" in str(error)


def test_a_misspelt_field_is_given_its_line_and_the_right_name(tmp_path):
    (file := tmp_path / "a.yaml").write_text("- command: a\n- command: b\n  GPU-Memry: 1GiB\n")
    document = read_document(file)

    with (
        pytest.raises(InvalidInput, match=r"a.yaml, line 3: .*did you mean 'gpu_memory'"),
        document.located(),
    ):
        ActionSpec.parse(document.data[1], at=(1,))
