"""Reads the table in a spreadsheet workbook."""

import functools
import posixpath
import re
import zipfile
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from python_calamine import CalamineError, CalamineWorkbook, CellError

from symdescent.data import layout, tables
from symdescent.data.cells import PADDING, UNCACHED_FORMULA, TableOrigin
from symdescent.data.layout import Row
from symdescent.errors import Error

type CellIndex = tuple[int, int]  # zero-based row and column

# Calamine allocates the whole rectangle from A1 to the last cell, at over 100 bytes per cell in all.
_MAX_SPARSE_AREA = 10**6  # cells in a rectangle that is accepted however empty it is
_MAX_AREA_PER_CELL = 100  # a larger rectangle must have a value in this fraction of its cells

_CELL_WITH_CONTENT = rb'<(?:\w+:)?c\s[^>]*?\br=["\']([A-Z]+)(\d+)["\'][^>]*(?<!/)>\s*(?!</)'
_FORMULA = rb"<(?:\w+:)?f\b[^>]*?(?:/>|>[^<]*</(?:\w+:)?f>)\s*"
_FORMULA_CELL = re.compile(_CELL_WITH_CONTENT + _FORMULA + rb"(?:<(?:\w+:)?v>([^<]*))?")
_ODS_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_ODS_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"


def read_workbook(path: Path, sheet_name: str | None, source: str) -> tables.Columns:
    """The columns of the sheet `sheet_name`, or of the only sheet that holds a table."""
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            if sheet_name is not None and sheet_name not in book.sheet_names:
                raise Error(
                    f"{source} has no sheet {sheet_name!r}. It has {', '.join(map(repr, book.sheet_names))}."
                )
            names = book.sheet_names if sheet_name is None else [sheet_name]
            sheets = {name: _read_sheet(path, book, name, source) for name in names}
    except (CalamineError, ElementTree.ParseError) as error:
        raise ValueError(error) from None
    rows = sheets[_choose_sheet_with_table(sheets, source)]
    origin, sample_rows = TableOrigin(source, "row", ""), rows[: layout.MAX_SAMPLE_ROWS]
    table_layout = tables.require_unambiguous_layout(
        layout.detect_table_layout(sample_rows), sample_rows, origin
    )
    grid = tables.Grid(
        tables.convert_rows_to_arrow_table(rows, table_layout.column_count), np.arange(1, len(rows) + 1), {}
    )
    return tables.extract_data_columns(
        grid.slice_rows(table_layout.body_index), table_layout, sample_rows, origin
    )


def _choose_sheet_with_table(sheets: dict[str, list[Row]], source: str) -> str:
    names = [
        name
        for name, rows in sheets.items()
        if sum(map(layout.has_number, rows[: layout.MAX_SAMPLE_ROWS])) > 1
    ]
    if len(names) > 1:
        raise Error(
            f"{source} has tables on the sheets {', '.join(map(repr, names))}. "
            f"Choose one by adding {'#' + names[0]!r} to the path."
        )
    return names[0] if names else max(sheets, key=lambda name: sum(map(len, sheets[name])))


def _read_sheet(path: Path, book: CalamineWorkbook, name: str, source: str) -> list[Row]:
    description = f"Sheet {name!r} of {source}"
    uncached_formulas = _check_size_and_find_resultless_formulas(path, name, description)
    sheet = book.get_sheet_by_name(name, load_merged_cells=False)
    if sheet.end is not None and (sheet.end[0] + 1) * (sheet.end[1] + 1) > _MAX_SPARSE_AREA:
        _reject_large_sparse_sheet(
            sheet.end, sum(len(row) - row.count("") for row in sheet.iter_rows()), description
        )
    rows = [
        list(map(_convert_cell_to_text, row))
        for row in sheet.to_python(skip_empty_area=False, preserve_errors=True)
    ]
    if uncached_formulas:
        row_count, column_count = (np.max(uncached_formulas, axis=0) + 1).tolist()
        column_count = max(column_count, len(rows[0]) if rows else 0)
        rows += [[] for _ in range(row_count - len(rows))]
        rows = [row + [""] * (column_count - len(row)) for row in rows]
        for row_index, column_index in uncached_formulas:
            rows[row_index][column_index] = UNCACHED_FORMULA
    return rows


def _check_size_and_find_resultless_formulas(path: Path, name: str, description: str) -> list[CellIndex]:
    """Check a sheet's area before calamine allocates it, and find the formulas without a stored result."""
    if not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        if "content.xml" in archive.namelist():
            return _find_resultless_ods_formulas(archive.read("content.xml"), name)
        try:
            workbook = ElementTree.fromstring(archive.read("xl/workbook.xml"))
            content = archive.read(_find_sheet_xml_path(archive, workbook, name))
        except KeyError:  # another zipped format, such as .xlsb
            return []
    references = re.findall(_CELL_WITH_CONTENT, content)
    if references:
        last_row = max(int(row) for _, row in references) - 1
        last_column = max(map(_parse_column_letters, {letters for letters, _ in references}))
        _reject_large_sparse_sheet((last_row, last_column), len(references), description)
    if not re.search(rb"[<:]f[\s>/]", content):
        return []
    # Libraries that write formulas without evaluating them request a recalculation, and store nothing or 0.
    needs_recalculation = workbook.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    return [
        (int(cell[2]) - 1, _parse_column_letters(cell[1]))
        for cell in _FORMULA_CELL.finditer(content)
        if (not cell[3] and (needs_recalculation or b't="str"' not in cell[0]))
        or (cell[3] == b"0" and needs_recalculation)
    ]


def _find_resultless_ods_formulas(content: bytes, name: str) -> list[CellIndex]:
    """The cells of the OpenDocument sheet `name` that have a formula, but neither a value nor text."""
    if b":formula=" not in content:
        return []
    sheets = ElementTree.fromstring(content).iter(f"{_ODS_TABLE}table")
    sheet = next(sheet for sheet in sheets if sheet.get(f"{_ODS_TABLE}name") == name)
    indices, row_index = [], 0
    for row in sheet.iter(f"{_ODS_TABLE}table-row"):
        column_index = 0
        for cell in row:
            if cell.get(f"{_ODS_TABLE}formula") and not cell.get(_ODS_VALUE_TYPE) and len(cell) == 0:
                indices.append((row_index, column_index))
            column_index += int(cell.get(f"{_ODS_TABLE}number-columns-repeated", 1))
        row_index += int(row.get(f"{_ODS_TABLE}number-rows-repeated", 1))
    return indices


def _find_sheet_xml_path(archive: zipfile.ZipFile, workbook: ElementTree.Element, name: str) -> str:
    """The path of a sheet's XML in `archive`."""
    sheets = {sheet.get("name"): sheet for sheet in workbook.iterfind(".//{*}sheet")}
    attributes = {key.rpartition("}")[2]: value for key, value in sheets[name].attrib.items()}
    relationships = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {element.get("Id"): element.get("Target", "") for element in relationships}
    return posixpath.normpath(posixpath.join("/xl", targets[attributes["id"]])).lstrip("/")


def _parse_column_letters(letters: bytes) -> int:
    return functools.reduce(lambda number, letter: 26 * number + letter - ord("A") + 1, letters, 0) - 1


def _reject_large_sparse_sheet(last_cell: CellIndex, cell_count: int, description: str) -> None:
    row_count, column_count = last_cell[0] + 1, last_cell[1] + 1
    if row_count * column_count > max(_MAX_SPARSE_AREA, _MAX_AREA_PER_CELL * cell_count):
        raise Error(
            f"{description} extends to row {row_count} and column {column_count}, "
            f"but only {cell_count} cells have a value. "
            "Delete the cells that are far from the table, or save the table as CSV."
        )


def _convert_cell_to_text(cell: object) -> str:
    """A cell as text. A number keeps all its digits, and is padded if it has an ambiguous three decimals."""
    if isinstance(cell, CellError):
        return cell.value
    if not isinstance(cell, float):
        return str(cell).strip(PADDING)
    text = repr(cell).removesuffix(".0")
    return text + "0" if text[-4:-3] == "." and "e" not in text else text
