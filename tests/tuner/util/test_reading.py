import gzip

import pytest

from spectune.runtime.errors import ConfigError
from spectune.tuner.util.reading import read_text

TEXT = "合计 café\nsecond line\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_line_ends_leave_no_trace(tmp_path, encoding, newline):
    (tmp_path / "a").write_text("\ufeff" + TEXT, encoding, newline=newline)
    assert read_text(tmp_path / "a") == TEXT


@pytest.mark.parametrize("text", ["", "a", "ab", TEXT])
def test_utf_8_of_any_length_needs_no_mark(tmp_path, text):
    (tmp_path / "a").write_text(text, "utf-8")
    assert read_text(tmp_path / "a") == text


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("café au lait".encode("cp1252"), "invalid continuation byte at byte 3"),
        (TEXT.encode("utf-16")[:-1], "truncated data"),
        (gzip.compress(b"text", mtime=0), "invalid start byte at byte 1"),
        (b"GGUF\3\0\0\0", "NUL bytes"),
        (bytes(64), "NUL bytes"),
    ],
    ids=["cp1252", "cut UTF-16", "compressed", "a model", "zeros"],
)
def test_what_is_not_text_is_refused_with_its_name_and_the_cause(tmp_path, content, cause):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(ConfigError, match=rf"a\.txt is not UTF-8.*{cause}.*save it as UTF-8"):
        read_text(tmp_path / "a.txt")
