"""The STAR reader accepts what RELION writes beyond CIF, and names the line of an error."""

import pytest

from scipion_mlf import InputError
from scipion_mlf.io.star import read_star, write_star
from scipion_mlf.io.table import PAGE_ROW_COUNT

HEADER = b"data_\nloop_\n_first #1\n_second #2\n"


@pytest.mark.parametrize(
    "value",
    [
        *["é/a.mrcs", "\udce9.mrcs", "data_1/a.mrc", "save_1", "$HOME/a", ";a", "_a", "it's"],
        *["a#b", r"C:\new\x5f", r"\n", ".", "?", "007", "18446744073709551615"],
    ],
)
def test_unquoted_values_survive_reading_and_writing(tmp_path, value):
    path = tmp_path / "particles.star"
    path.write_bytes(HEADER + f'"a b" {value} # comment\n'.encode("utf-8", "surrogateescape"))
    write_star(path, read_star(path))
    table = read_star(path)[""]
    assert table.get_strings("first") == ["a b"]
    assert table.get_strings("second") == [value]


@pytest.mark.parametrize("row_count", [0, 1, PAGE_ROW_COUNT, PAGE_ROW_COUNT + 1])
def test_all_rows_are_read_at_a_page_boundary(tmp_path, row_count):
    path = tmp_path / "particles.star"
    path.write_bytes(HEADER + b"".join(b"%d x\n" % index for index in range(row_count)))
    table = read_star(path)[""]
    assert len(table) == row_count
    assert table.parse_numbers("first").tolist() == list(range(row_count))


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (b"1\n2\n", "1 values for 2 columns"),
        (b"1 2 3\n4\n", "3 values for 2 columns"),
        (b'"1 2\n', "an unclosed quote"),
        (b'"\0" 2\n', "an unclosed quote or a control character"),
    ],
)
def test_malformed_row_is_reported_with_its_line_number(tmp_path, lines, cause):
    path = tmp_path / "particles.star"
    path.write_bytes(HEADER + b"1 2\n" * 5000 + b"\n# comment\n" + lines + b"1 2\n")
    with pytest.raises(InputError, match=f"line 5007 has {cause}"):
        read_star(path)
