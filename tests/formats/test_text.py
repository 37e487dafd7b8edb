import pytest

from rayfleet.errors import InvalidInput
from rayfleet.formats.text import decode, decode_document, decode_secret

# A detector that goes by statistics takes some of these for UTF-16, even in UTF-8.
WESTERN = ["a: 5€\n", "a: ±÷\n", "pässwörd", "name: Müller\n"]
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]


@pytest.mark.parametrize("encoding", UNICODE)
@pytest.mark.parametrize("text", [*WESTERN, "a: 名前 😀", ""])
def test_unicode_is_read_with_or_without_its_mark(text, encoding):
    content = text.encode(encoding)

    assert decode(content) == decode_document(content, "a.yaml") == text


@pytest.mark.parametrize("text", WESTERN)
def test_a_document_may_be_in_the_windows_code_page(text):
    assert decode_document(text.encode("cp1252"), "a.yaml") == text


def test_a_stray_byte_in_a_list_of_names_costs_one_character():
    assert decode(b"# caf\xe9\n" + "données/\n".encode()) == "# caf\ufffd\ndonnées/\n"


@pytest.mark.parametrize(
    "content",
    [b"a: \xc3\xa9\nb: \xe9", b"a: 1\nb: \x81", b"a: 1\nb: \xe9\0", "a: 1\nb: 2".encode("utf-16")[:-1]],
    ids=["two encodings", "no such character", "binary", "cut short"],
)
def test_a_document_that_would_be_misread_is_refused_with_its_line(content):
    with pytest.raises(InvalidInput, match=r"a.yaml, line 2: is not text; save it as UTF-8"):
        decode_document(content, "a.yaml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_secret_keeps_every_character(encoding):
    assert decode_secret("pä§§\r\nwörd".encode(encoding)) == "pä§§\r\nwörd"


@pytest.mark.parametrize("content", ["wörd".encode("cp1252"), b"\0\1\2\3", b"k\0ey"])
def test_a_secret_is_never_guessed(content):
    with pytest.raises(UnicodeDecodeError):
        decode_secret(content)
