import pytest

from traso import InputError
from traso.texts import read_text

WESTERN = ["é\né\n", "ÉÉÉ;€5\r\nBär;“½”\r\n", "# coding: latin-1\né", ""]
OTHERS = ["ÉÉÉ\n猫\n", "file,label\r\n1.png,قط\r\n2.png,dog\r\n"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_few_names_are_read_as_they_were_saved(tmp_path, encoding):
    for text in WESTERN if encoding == "cp1252" else WESTERN + OTHERS:
        (tmp_path / "a.csv").write_bytes(text.encode(encoding))
        assert read_text(tmp_path / "a.csv") == text


@pytest.mark.parametrize("content", [b"\x81\x8d", b"PK\3\4\0\0"])
def test_what_is_no_text_is_refused(tmp_path, content):
    (tmp_path / "a.csv").write_bytes(content)
    with pytest.raises(InputError, match="UTF-8"):
        read_text(tmp_path / "a.csv")
