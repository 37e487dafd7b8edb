import pytest

from rayfleet.errors import InvalidInput
from rayfleet.formats.env_files import read_env_file

AS_TYPED = """\
# the database
export HOST = db.test   # near
URL="postgres://${HOST}/${NAME:-main}"

KEY="first
second\\n"
PASSWORD='p${a}ss # word'
COLOUR=#fff
EMPTY=
PATH=/opt/bin:${PATH}
PATH=${PATH}:/last
CACHE=${MINE}/café
MINE
NOT_SET_HERE
"""


@pytest.mark.parametrize(
    ("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")]
)
def test_a_file_is_read_as_people_write_and_save_it(tmp_path, monkeypatch, encoding, end):
    monkeypatch.setenv("MINE", "/mine")
    monkeypatch.delenv("NAME", raising=False)
    (tmp_path / ".env").write_bytes(AS_TYPED.replace("\n", end).encode(encoding))

    assert read_env_file(tmp_path / ".env", {}) == {
        "HOST": "db.test",
        "URL": "postgres://db.test/main",
        "KEY": "first\nsecond\n",
        "PASSWORD": "p${a}ss # word",
        "COLOUR": "#fff",
        "EMPTY": "",
        "PATH": "/opt/bin:${PATH}:/last",
        "CACHE": "/mine/café",
        "MINE": "/mine",
    }


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('A=1\n\n\nB="hunter2\n', "line 4: is not NAME=VALUE"),
        ("TOKEN: hunter2", "line 1: is not NAME=VALUE"),
        ("my-key=hunter2", "line 1: does not begin with a variable's name"),
        ("A=hunter2${NOT_SET_HERE}", "line 1: ${NOT_SET_HERE} is set neither"),
        ("A=hunter2\n" + "A=${A}${A}${A}${A}\n" * 40, "larger than 256 KiB"),
        ("#" * 300_000, "is over 256 KiB"),
    ],
    ids=range(6),
)
def test_a_mistake_is_refused_by_its_line_and_shows_no_value(tmp_path, text, words):
    (tmp_path / ".env").write_text(text)

    with pytest.raises(InvalidInput) as refusal:
        read_env_file(tmp_path / ".env", {})

    assert words in str(refusal.value)
    assert "hunter2" not in str(refusal.value)
