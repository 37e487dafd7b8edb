from pathlib import Path

import pytest

from rayfleet.errors import InvalidInput
from rayfleet.formats.documents import parse_documents


def documents(text):
    return parse_documents(text.encode(), "a.json", Path())


@pytest.mark.parametrize(
    ("text", "data"),
    [
        ('{\n\t"a":\t[1,\t2]\n}', {"a": [1, 2]}),
        ('{\n\t"a": [1, 2,],\n}', {"a": [1, 2]}),
        ('// mine\n{\n  // why\n  "a": "https://b"\n}', {"a": "https://b"}),
        ("{a: 'b', # why\n c: d}", {"a": "b", "c": "d"}),
        (r'{"a": "\ud83d\ude00 \\ud83d \/"}', {"a": "😀 \\ud83d /"}),
        ('{"a": "\x7f\x85\u2028"}', {"a": "\x7f\x85\u2028"}),
        ('{"a": [1.10, 1e3, NaN, 0.5, -3, null]}', {"a": ["1.10", "1e3", "NaN", 0.5, -3, None]}),
        ('{"<<": {"a": 1}}', {"<<": {"a": 1}}),
        ('{"a"\n:\n1}', {"a": 1}),
    ],
)
def test_json_is_read_as_people_write_it(text, data):
    assert [document.data for document in documents(text)] == [data]


def test_each_field_and_item_knows_its_line():
    first, second = documents('{"a": 1}\n\n{\n "GPU-Memory":\n  "1GiB",\n "b": [1,\n  2]\n}')

    assert first.where(("a",)) == "a.json, line 1"
    assert second.where(("gpu_memory",)) == "a.json, line 4"
    assert second.where(("b", 1)) == "a.json, line 7"
    assert second.where(("absent",)) == "a.json, line 3"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{\n"a": 1\n"b": 2\n}', "line 3: is not valid YAML or JSON .*quotes and brackets"),
        ('{"a": 1,\n"b": "\\ud83d"}', "line 2: has half of a surrogate pair .* write the whole character"),
        ("[\n" + '{"a":' * 100_000, "line 2: is nested more than 40 deep; flatten it"),
    ],
    ids=["no comma", "half a character", "too deep"],
)
def test_bad_json_is_refused_with_its_line_and_fix(text, message):
    with pytest.raises(InvalidInput, match=message):
        documents(text)


def test_json_is_bound_by_the_limit_on_values(monkeypatch):
    monkeypatch.setattr("rayfleet.formats.values.MOST_VALUES", 3)

    assert documents("[1, 2]")[0].data == [1, 2]
    with pytest.raises(InvalidInput, match=r"line 2: is over 3 values .* split the file"):
        documents("[1, 2,\n3]")
