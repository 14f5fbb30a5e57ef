"""Text tables are parsed in any common encoding, separator and decimal mark."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from petfit import InputError
from petfit.io.files import InputFileRegistry, parse_json
from petfit.io.settings import load_settings
from petfit.io.tables import parse_table

CSV_TEXT = "time,plasma (µCi/mL)\n0,0\n7.5,1234.5\n60,n/a\n"


def parse_columns(text):
    """Return the time and plasma columns of `text`, with shape (2, row_count)."""
    table = parse_table(text, lambda keys: {"time", "plasma"} <= keys, "time and plasma", 1000)
    return np.array([table.parse_numbers(table.find_column({key})) for key in ("time", "plasma")])


@pytest.mark.parametrize(
    "text",
    [
        CSV_TEXT,
        CSV_TEXT.replace("7.5", "7.5\0"),
        CSV_TEXT.upper().replace("\n", "\r"),
        CSV_TEXT.replace(",", ";").replace(".", ","),
        CSV_TEXT.replace("1234.5", '"1,234.5"'),
        "Subject 1; first scan\n\n" + CSV_TEXT.replace("\n", ",,\n,,\n"),
        "time   plasma\n 0   0\n 7.5  1234.5\n 60  NA\n",
        ",plasma,time\n0,0,0\n1,1234.5,7.5\n2,,60\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_parse_table_reads_dialects_and_encodings(tmp_path, text, encoding):
    (tmp_path / "table").write_bytes(text.encode(encoding))
    actual = parse_columns(InputFileRegistry().read_text(tmp_path / "table"))
    np.testing.assert_array_equal(actual, [[0, 7.5, 60], [0, 1234.5, np.nan]])


@pytest.mark.parametrize("word", ["µCi/mL", "\N{GREEK SMALL LETTER ALPHA}", "Ã©", "cm³"])
@pytest.mark.parametrize("row_count", [0, 3, 30_000])
def test_read_text_decodes_valid_utf8_as_utf8(tmp_path, word, row_count):
    text = "time,plasma\n" + "10,2.25\n" * row_count + f"# {word}"
    (tmp_path / "table").write_bytes(text.encode())
    assert InputFileRegistry().read_text(tmp_path / "table") == text


@pytest.mark.parametrize(
    "text, cause",
    [
        ("time;plasma\n0;0\n5;1,234\n", "line 3.*decimal or thousands"),
        ("time;plasma\n900;2.5\n1.200;2\n", "line 3.*decimal or thousands"),
        ("time;plasma\n0,5;0\n5;1.25\n", "another decimal mark"),
        ("time,plasma\n0,5,0,1\n", "line 2 has a value with no header"),
        ("time,plasma\n0,low\n", "'low' is not a number"),
        ("time,plasma\n#DIV/0!,5\n", "is not a number"),
        ("time,plasma\n", "no rows"),
        ("\n", "is empty"),
    ],
)
def test_parse_table_rejects_ambiguous_or_invalid_text(text, cause):
    with pytest.raises(InputError, match=cause):
        parse_columns(text)


def test_json_syntax_error_quotes_line():
    with pytest.raises(InputError, match="line 2, '// comment'"):
        parse_json('{\n  // comment\n  "Units": "Bq/mL"}')


def test_toml_syntax_error_quotes_line(tmp_path):
    (tmp_path / "a.toml").write_bytes("seed = 1\ndelay =\N{NO-BREAK SPACE}2\n".encode())
    with pytest.raises(InputError, match=r"line 2, 'delay =\\xa02'"):
        load_settings(tmp_path / "a.toml", {})


@given(st.lists(st.floats(-1e9, 1e9), min_size=1), st.sampled_from(";\t"), st.sampled_from(".,"))
def test_parse_table_round_trips_numbers(values, separator, decimal_mark):
    lines = [f"0.5{separator}{value!r}".replace(".", decimal_mark) for value in values]
    _, actual = parse_columns("\n".join([f"time{separator}plasma", *lines]))
    assert actual.tolist() == values


@given(st.text('0123456789.,;-e"\t\n\r\0 x'))
def test_parse_table_accepts_or_rejects_any_body(body):
    with suppress(InputError):
        assert len(parse_columns("time,plasma\n" + body)) == 2
