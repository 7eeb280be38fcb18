"""A row of formulas without stored results in an .ods file is reported, not dropped."""

import zipfile

import pytest

import symdescent as sd
from symdescent.data import Data

NAMESPACES = " ".join(
    f'xmlns:{prefix}="urn:oasis:names:tc:opendocument:xmlns:{prefix}:1.0"'
    for prefix in ("office", "table", "text")
)
UNCACHED_FORMULA = '<table:table-cell table:formula="of:=1+1"/>'
CACHED_FORMULA = '<table:table-cell table:formula="of:=1+1" office:value-type="float" office:value="2"/>'


def format_cell(value):
    if isinstance(value, int):
        return f'<table:table-cell office:value-type="float" office:value="{value}"/>'
    if value.startswith("<"):
        return value
    return f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'


def write_ods(path, rows):
    body = "".join(f"<table:table-row>{''.join(map(format_cell, row))}</table:table-row>" for row in rows)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f"<office:document-content {NAMESPACES}><office:body><office:spreadsheet>"
            f'<table:table table:name="run">{body}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )
    return path


@pytest.mark.parametrize("row_index", [2, 4])
def test_row_of_uncached_formulas_is_rejected(tmp_path, row_index):
    rows = [["x", "y"], [1, 3], [4, 9], [6, 13]]
    rows.insert(row_index, [UNCACHED_FORMULA] * 2)
    with pytest.raises(sd.Error, match=f"row {row_index + 1}"):
        Data(write_ods(tmp_path / "run.ods", rows)).get_array("x")


def test_cached_formula_is_read_beside_an_unused_uncached_one(tmp_path):
    rows = [["x", "y", "z"], [1, 3, 0], [CACHED_FORMULA, 5, UNCACHED_FORMULA], [4, 9, 0]]
    assert Data(write_ods(tmp_path / "run.ods", rows)).get_array("x").tolist() == [1, 2, 4]
