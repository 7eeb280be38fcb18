import bz2
import gzip
import io
import json
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import symdescent as sd
from symdescent import cli
from symdescent.data import Data

CLEAN = "Time (s),T °C,site\n0.5,-1.25,café\n2,1234.5,b\n3.125,7,b\n"
SEMICOLONS = CLEAN.replace(",", ";")
EXPECTED = [[0.5, 2, 3.125], [-1.25, 1234.5, 7], ["café", "b", "b"]]
ROWS = [["Time (s)", "T °C", "site"], *map(list, zip(*EXPECTED, strict=True))]
POINTS = [[1, 2, 4], [3, 5, 9]]


def read_columns(path):
    data = Data(path)
    return [
        data.get_array("Time (s)").tolist(),
        data.get_array("T °C").tolist(),
        data.get_labels("site").tolist(),
    ]


def read_points(path, columns=None):
    data = Data(path, columns)
    return [data.get_array("x").tolist(), data.get_array("y").tolist()]


@pytest.fixture
def write_file(tmp_path):
    def write_file(content, name="table.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_file


@pytest.fixture
def write_workbook(tmp_path):
    def write_workbook(**sheets):
        book = openpyxl.Workbook()
        book.remove(book.active)
        for name, rows in sheets.items():
            sheet = book.create_sheet(name)
            for row in rows:
                sheet.append(row)
        book.save(tmp_path / "book.xlsx")
        return tmp_path / "book.xlsx"

    return write_workbook


def replace_in_archive(path, old, new):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert any(old in content for content in members.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))


DIALECTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "semicolons": SEMICOLONS,
    "aligned": '# "Time (s)"  "T °C" site\n  0.5  -1.25\tcafé\n  2  1234.5  b \n\n3.125  7  b\n',
    "decimal commas": SEMICOLONS.replace(".", ","),
    "decimal commas and tabs": CLEAN.replace(",", "\t").replace(".", ","),
    "thousands points": SEMICOLONS.replace(".", ",").replace("1234", "1.234"),
    "thousands spaces": SEMICOLONS.replace(".", ",").replace("1234", "1\xa0234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "minus sign": CLEAN.replace("-", "−"),
    **{encoding: CLEAN.encode(encoding) for encoding in ["utf-8-sig", "utf-16", "cp1252"]},
    "separate accents": CLEAN.replace("é", "e\u0301"),
    "windows": CLEAN.replace("\n", "\r\n"),
    "old mac": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "empty rows": "\n" + CLEAN.replace("\n2", "\n\n  \n,,\n2") + ",,\n\n",
    "title": "Run 3, in May\n\n" + CLEAN,
    "padded title": "Run 3,,\n" + CLEAN,
    "details": "Operator,Kim\nRate,100\n" + CLEAN,
    "comment": "# time, temperature, place\n" + CLEAN,
    "group names": "Measured,,Place\n" + CLEAN,
    "separator line": "sep=;\n" + SEMICOLONS,
    "spaces": CLEAN.replace(",", " , "),
    "separator at the end": CLEAN.replace("b\n", "b,\n"),
    "notes on some rows": CLEAN.replace("site", "site,note").replace("café", 'café,"see\nlog; 2, 3"'),
    "unnamed index": "".join(f"{index or ''},{line}\n" for index, line in enumerate(CLEAN.splitlines())),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialect_gives_same_values(write_file, dialect):
    assert read_columns(write_file(DIALECTS[dialect])) == EXPECTED


def test_every_float_is_read_exactly(write_file):
    values = np.random.default_rng(0).integers(0, 0x7FF << 52, 5000).view(float)
    text = "k;x\n" + "".join(f"{index};{value!r}\n" for index, value in enumerate(values.tolist()))
    for dialect in (text, text.replace(".", ",")):
        assert np.array_equal(Data(write_file(dialect)).get_array("x"), values)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n1,5\n2,5\n\n", [1.5, 2.5]),
        ("x,y\n1.234,1\n", [1.234]),
        ("x;y\n1.234;0.5\n", [1.234]),
        ("x;y\n1,234;0,5\n", [1.234]),
        ('x,y\n"1,234",0.5\n', [1234]),
        ("x,y\nTRUE,1\nfalse,2\n", [1, 0]),
        ("x,2023,2024\n1,2,3\n4,5,6\n", [1, 4]),
        ("x,y,z\n1,NA,oops\n2,3,4\n5,6,7\n", [1, 2, 5]),
        ("x,y,y\n1,2,3\n", [1]),
        ('x,size\n1,5" nail\n2,6" nail\n', [1, 2]),
    ],
)
def test_unambiguous_column_is_read(write_file, text, expected):
    assert Data(write_file(text)).get_array("x").tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\n\nx,y\n1,2\n\n,3\n", "'x' has a missing value in line 6"),
        ("y,x\n1,2\n3\n4,5\n", "'x' has a missing value in line 3"),
        ("x,y\nNA,NA\n1,2\n", "missing value in line 2"),
        ("x\n1\n\n2\n", "missing value in line 3"),
        ("x\n\n1\n2\n", "missing value in line 2"),
        ("x,y\n1,2\ninf,3\n", "'inf' in line 3"),
        ("x,y\n1,2\n<0.1,3\n", "'<0.1' in line 3"),
        ("x,y\n1,2\nx,y\n3,4\n5,6\n", "repeated in line 3 .* stacked blocks"),
        ("x;y\n1.234;5\n", "'1.234' in line 2 .* decimals or thousands"),
        ("x\ty\n1.234\t0,5\n", "decimals or thousands"),
        ("x\ty\n1,234\t5\n", "decimals or thousands"),
        ("x;y\n1.5;1\n2,5;1\n", "mixes .* line 2 .* line 3"),
        ("x,y\n1,2\n1,5,2,5\n3,4\n", "Line 3 .* 4 cells"),
        ("x,y\n1,5,2,5\n3,5,4,5\n", "Line 2 .* 4 cells, and line 1"),
        ("x y z\n1 2 3\n4 6\n7 8 9\n", "Line 3 .* 2 cells"),
        ('x,y,note\n1,2,"\n3,4,"\n5,6,ok\n', "quote in line 2"),
        ('x,note\n1,ok\n2,"open\n3,ok\n', "quote in line 3"),
        ('note,x,y\nok,1,2\n",2,3\n",3,4\nok,4,5\n', "quote in line 3"),
        ('x,note,y\n1,ok,2\n2,"open,3\n3,ok,4\n', "quote in line 3"),
        ("x,y\ns,m\n1,2\n", "either line 1 .* or line 2"),
        ("name,x\na,1\nb,2\nTotal,3\n", "looks like a total"),
        ("x,x\n1,2\n", "more than once"),
        ("1,2\n3,4\n", "no column names"),
        ("x,y\n", "no rows"),
        ("", "is empty"),
    ],
)
def test_error_names_cause_and_line(write_file, text, message):
    with pytest.raises(sd.Error, match=message):
        Data(write_file(text)).get_array("x")


@pytest.mark.parametrize(
    "labels", [[1, 2], [0.5, 0.0], ["007", "7"], ["1.1", "1.10"], ["NA", "EU"], [2**60, 2**60 + 1]]
)
def test_labels_stay_distinct(write_file, labels):
    assert Data(write_file("x,g\n1,{}\n2,{}\n".format(*labels))).get_labels("g").tolist() == labels


def test_workbook_is_read(write_workbook):
    assert read_columns(write_workbook(data=ROWS)) == EXPECTED
    shifted = [["Run 3"], [], *([None, *row] for row in ROWS)]
    assert read_columns(write_workbook(notes=[["Read me"], ["Version", 2]], data=shifted)) == EXPECTED
    mixed = Data(write_workbook(data=[["x", "y"], [1.234, "0,5"], [2.345, "1,5"]]))
    assert (mixed.get_array("x").tolist(), mixed.get_array("y").tolist()) == ([1.234, 2.345], [0.5, 1.5])
    with pytest.raises(sd.Error, match="'T °C' has a missing value in row 5"):
        read_columns(write_workbook(data=[*ROWS, [4, None, "b"]]))


def test_sheet_is_chosen_by_name(write_workbook):
    path = write_workbook(old=[["x"], [1], [2]], new=ROWS)
    assert read_columns(f"{path}#new") == EXPECTED
    with pytest.raises(sd.Error, match="tables on the sheets 'old', 'new'"):
        Data(path)
    with pytest.raises(sd.Error, match="no sheet 'newer'"):
        Data(f"{path}#newer")


def test_binary_formats_are_read(tmp_path):
    columns = dict(zip(ROWS[0], EXPECTED, strict=True))
    pd.DataFrame(columns).astype({"site": "category"}).to_parquet(tmp_path / "t.parquet")
    np.savez(tmp_path / "t.npz", **columns, objects=np.array([{}]))
    np.save(tmp_path / "t.npy", np.rec.fromarrays(EXPECTED, names=ROWS[0]))
    for suffix in ("parquet", "npz", "npy"):
        assert read_columns(str(tmp_path / f"t.{suffix}")) == EXPECTED
    np.save(tmp_path / "X.npy", np.eye(2))
    assert Data(tmp_path / "X.npy").get_array("X").tolist() == [[1, 0], [0, 1]]
    with pytest.raises(sd.Error, match="'objects' in .* cannot be read"):
        Data(tmp_path / "t.npz").get_array("objects")


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "npy", "npz", "csv"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04" + bytes(range(256))])
def test_corrupt_file_is_rejected(write_file, suffix, content):
    with pytest.raises(sd.Error, match=f"bad.{suffix}"):
        Data(write_file(content, f"bad.{suffix}"))


def test_missing_file_and_empty_directory_are_rejected(tmp_path):
    with pytest.raises(sd.Error, match="There is no file"):
        Data(tmp_path / "absent.csv")
    with pytest.raises(sd.Error, match="cannot be read"):
        Data(tmp_path)


INSTRUMENT_FILES = {
    "comment above names": "# cooling run\n# x y\n1 3\n2 5\n4 9\n",
    "comment below names": "# x y\n# scan started\n1 3\n2 5\n4 9\n",
    "percent comments": "% run 7 of 9\n%x y\n1 3\n% paused\n2 5\n4 9\n",
    "commented CSV header": "#x,y\n1,3\n2,5\n4,9\n",
    "commas in a commented header": "# x, y\n1 3\n2 5\n4 9\n",
    "commented rows": "# x y\n# 0 70\n1 3\n#3 70\n2 5\n  # 3 70\n4 9\n# 5 70\n",
    "commented CSV rows": "x,y\n#0,70\n1,3\n# 3,70\n2,5\n% a, b, c\n4,9\n",
    "commented labelled row": "well,x,y\nA1,1,3\nA2,2,5\n# A3,3,70\nA4,4,9\n",
    "every label starts with a marker": "color,x,y\n#ff0000,1,3\n#00ff00,2,5\n#0000ff,4,9\n",
    "column named #": "#,x,y\n1,1,3\n2,2,5\n3,4,9\n",
    "unmatched quote in a comment": 'x,y\n1,3\n# see,"log\n2,5\n4,9\n',
    "comment after values": "x y\n1 3\n2 5  # repeated\n4 9\n",
    "label before names": "Points: 3\nData:  y  x\n 3.0E0  1.0E0\n 5.0E0  2.0E0\n 9.0E0  4.0E0\n",
    "label of two words": "# Column names: x y\n1 3\n2 5\n4 9\n",
    "label before CSV names": "# columns: x,y\n1,3\n2,5\n4,9\n",
    "label before tabs": "Data:\tx\ty\n1\t3\n2\t5\n4\t9\n",
    "units in brackets": "x;y\n[nm];[V]\n1;3\n2;5\n4;9\n",
    "units in parentheses": "id,x,y\n,(s),(W/(m K))\na,1,3\nb,2,5\nc,4,9\n",
    "units with spaces": "x y\n[m s-1] [-]\n1 3\n2 5\n4 9\n",
    "start and end markers": "x\ty\n>>>>>Begin Data<<<<<\n1\t3\n2\t5\n4\t9\n<<< end of values >>>\n",
    "marker in its own cell": "#\tx\ty\n1\t3\n2\t5\n4\t9\n",
    "rules": "x y\n---- ----\n1 3\n2 5\n4 9\n---------\n",
    "footer with a word per column": "x y\n1 3\n2 5\n4 9\nscan finished\n",
    "END": "x y\n1 3\n2 5\n4 9\nEND\n",
    "end marker under labels": "id,x,y\na,1,3\nb,2,5\nc,4,9\n[End of data]\n",
    "footer": "x,y\n1,3\n2,5\n4,9\n\nExported on 3 May\nSource: lab\n",
    "quoted delimiter after a space": 'x, note, y\n1, "a, b", 3\n2, "c", 5\n4, d, 9\n',
    "quotes in the header and the data": 'x,"a ""b"", c",y\n1,"d ""e"", f",3\n2,5" nail,5\n4,,9\n',
}


@pytest.mark.parametrize("name", INSTRUMENT_FILES)
def test_instrument_file_is_read(write_file, name):
    assert read_points(write_file(INSTRUMENT_FILES[name])) == POINTS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("well,x,y\nA1,1,3\nA2,2,5\n#A3,3,70\nA4,4,9\n", "line 4 .* could be a comment or a data row"),
        ("x,y\n1,3\n#N/A,#N/A\n4,9\n", "missing value in line 3 .*#N/A"),
        ("x,y\n1,3\n4,9\n#DIV/0!,2\n", "missing value in line 4 .*#DIV/0!"),
        ("id,x,y\na,1,3\nb,2,5\nc\n", "missing value in line 4"),
        ("x,y\n1,3\nEND\n2,5\n4,9\n", "'END' in line 3"),
        ("x,y\n(5),(3)\n2,5\n4,9\n", r"\(5\)"),
        ("# y vs x\n1 3 0.1\n2 5 0.1\n4 9 0.1\n", "no column names"),
        ("y against x\n1 3 0.1\n2 5 0.1\n4 9 0.1\n", "no column names"),
        ("# x y\n1 1 3\n2 2 5\n3 4 9\n", "no column names"),
        ("# x y\n1 3\n2 5\n\n# y x\n9 4\n11 5\n", "line 5 .* stacked blocks"),
        ("Run 1\nx,y\n1,3\n2,5\n\nRun 2\nx,y\n4,9\n5,11\n", "line 7 .* stacked blocks"),
        ("x\ty\n500\t1\n750\t2\n1.000\t3\n1.500\t4\n", "'1.000' in line 4 .* decimals or thousands"),
        ("x,y\n512,1\n1.024,2\n2.048,3\n", "decimals or thousands"),
        ("x,y\n500,0.5\n1.000,1.5\n", "decimals or thousands"),
        ("1 1:0.5 3:2\n-1 2:1.5\n", "libsvm"),
        ("1\t1:0.5\t3:2\n-1\t2:1.5\n", "libsvm"),
        ('[{"x": 1, "y": 3}]', "JSON"),
        ("<?xml version='1.0'?>\n<x>1</x>\n", "XML"),
        (b"\x89HDF\r\n\x1a\n\0\0\0", "binary"),
    ],
)
def test_ambiguous_or_unsupported_file_is_rejected(write_file, text, message):
    with pytest.raises(sd.Error, match=message):
        read_points(write_file(text))


@pytest.mark.parametrize("cells", [[1, 1.125, 2, 2.375], [250, 1.125, 0.5], ["1.000", "1.500"]])
def test_three_decimals_are_not_thousands(write_file, cells):
    text = "x,y\n" + "".join(f"{cell},1\n" for cell in cells)
    assert Data(write_file(text)).get_array("x").tolist() == list(map(float, cells))


@pytest.mark.parametrize(
    ("text", "line_number"),
    [
        ("sample,x,y\na,1,3\nb,2,5\nc,4,9\nd,5,11\nMean,3,7\nSD,1.83,3.65\n", 6),
        ("Probe;x;y\na;1,5;3\nb;2;5\nc;4;9\nSumme;7,5;17\n", 5),
        ("g,x,y\nlow,1,3\nlow,2,5\nhigh,4,9\nhigh,5,11\nn,4,4\nmean,3,7\n", 6),
        ("g,x,y\nAnn,1,3\nBob,2,5\nEve,4,9\nDan,5,11\nmean,3,7\nsd,1.83,3.65\n", 6),
        ("x,y\n1,3\n2,5\n4,9\n\n7,17\n", 6),
        ("x,y\n1,3\n2,5\n4,9\n合計,17\n", 5),
        ("id,x,y\nS1,1,3\nS2,3,5\nMean,2,4\nSD,1.4,1.4\nS3,5,9\nS4,7,5\nMean,6,7\nSD,1.4,2.8\n", 4),
        ("id,x,y\nS1,1,3\nS2,2,5\nS3,4,9\n,2.3,5.7\n", 5),
        ("name,x,y\nAnn,1,3\nBob,2,5\nEve,4,9\nÉcart type,1.528,3.055\n", 5),
        ("id,x,y\na,10,0.5\nb,20,0.1\nc,45,0.2\nd,12,0.9\nAll,87,0.31\n", 6),
    ],
)
def test_summary_row_is_rejected(write_file, text, line_number):
    with pytest.raises(sd.Error, match=f"line {line_number} .* looks like a total"):
        Data(write_file(text))


@pytest.mark.parametrize(
    "text",
    [
        "x,y\n1,3\n2,5\n3,8\n",
        "id,x,y\na,1,3\nb,2,5\nc,3,8\n",
        "company,x,y\nShell,1,3\nEni,2,5\nTotal,3,9\n",
        "x,y\n\n1,3\n\n2,5\n\n3,8\n",
    ],
)
def test_data_row_is_not_a_summary(write_file, text):
    assert Data(write_file(text)).get_array("x").tolist() == [1, 2, 3]


@pytest.mark.parametrize("seed", range(20))
def test_random_table_is_rejected_only_with_a_summary(write_file, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(50, 20, (rng.choice([5, 40, 400]), rng.integers(2, 5))).round(1)
    labels = [
        "".join(rng.choice(list("abcdefgh"), 6)) if seed % 2 else f"S{index}" for index in range(len(values))
    ]
    frame = pd.DataFrame(values, labels).add_prefix("c")
    assert np.array_equal(Data(write_file(frame.to_csv())).get_array("c1"), values[:, 1])
    frame.loc["Ergebnis"] = frame.agg(["sum", "mean", "std"][seed % 3]).round(2)
    with pytest.raises(sd.Error, match=f"line {len(values) + 2} "):
        Data(write_file(frame.to_csv()))


@pytest.mark.parametrize(
    ("text", "indices"),
    [
        ("1,3\n2,5\n4,9\n", (0, 1)),
        ("1,0 3,0\n2,0 5,0\n4,0 9,0\n", (0, 1)),
        ("Lamp: on\n>>> start of values <<<\n1\t3\n2\t5\n4\t9\n", (0, 1)),
        ("Rate: 100\n1 3\n2 5\n4 9\n", (0, 1)),
        ("Title\n1.0,3\n2,5\n4,9\n", (0, 1)),
        ("Cooling run\n1 3\n2 5\n4 9\n", (0, 1)),
        ("# y vs x\n3 0 1\n5 0 2\n9 0 4\n", (2, 0)),
        ("a,1,3\nb,2,5\nc,4,9\n", (1, 2)),
        (",u,v\n0,1,3\n1,2,5\n2,4,9\n", (1, 2)),
    ],
)
def test_columns_are_selected_by_index(write_file, text, indices):
    assert read_points(write_file(text), dict(zip("xy", indices, strict=True))) == POINTS


@pytest.mark.parametrize(
    "text", ["Ann,1,2\nBob,2,5\nEve,4,9\n", "0,1,2\n0.5,1.5,3.5\n1.5,2.5,5.5\n", "7,oops,3\n8,2,5\n9,4,9\n"]
)
def test_index_never_drops_a_possible_data_row(write_file, text):
    with pytest.raises(sd.Error, match="line 1 .* column names or data"):
        read_points(write_file(text), {"x": 1, "y": 2})


def test_wide_file_is_read(write_file):
    values = np.random.default_rng(0).integers(0, 10**6, (8, 20_000)) / 16
    rows = [[f"c{index}" for index in range(20_000)], *values.tolist()]
    data = Data(write_file("\n".join(",".join(map(str, row)) for row in rows)))
    assert np.array_equal(data.get_array("c19999"), values[:, -1])


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("bz2", bz2.compress)])
def test_compressed_text_is_read(write_file, suffix, compress):
    content = compress(CLEAN.encode())
    assert read_columns(write_file(content, f"table.csv.{suffix}")) == EXPECTED
    with pytest.raises(sd.Error, match="cannot be read"):
        Data(write_file(content[:-12], f"table.csv.{suffix}"))


def test_standard_input_is_read(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    assert read_columns("-") == EXPECTED
    monkeypatch.setattr("sys.stdin", io.StringIO("x y\n1 3\n2 5\n4 9\n"))
    assert sd.fit("y = a + b*x", "-").x == pytest.approx([1, 2])
    monkeypatch.setattr("sys.stdin", io.StringIO("1 3\n2 5\n4 9\n"))
    assert cli.main(["fit", "y = a + b*x", "-", "--columns", "x=0,y=1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["params"] == pytest.approx({"a": 1, "b": 2})


def test_fit_explains_a_missing_header(write_file, capsys):
    path = write_file("1 3\n2 5\n4 9\n")
    with pytest.raises(sd.Error, match="no column names.* columns={'x': 0, 'y': 1}"):
        sd.fit("y = a + b*x", path)
    assert cli.main(["fit", "y = a + b*x", str(path)]) != 0
    assert "--columns x=0,y=1" in capsys.readouterr().err


def test_parquet_directory_is_read_in_order(tmp_path):
    for index in range(12):
        directory = tmp_path / f"run={index // 6}"
        directory.mkdir(exist_ok=True)
        values = np.array([index + 0.1], np.float64) if index else np.zeros(1, np.float32)
        pd.DataFrame({"x": values}).to_parquet(directory / f"part.{index}.parquet")
    (tmp_path / "_SUCCESS").touch()
    data = Data(tmp_path)
    assert data.get_array("x").tolist() == [0, *(index + 0.1 for index in range(1, 12))]
    assert data.get_array("run").tolist() == [0] * 6 + [1] * 6


@pytest.mark.parametrize("row_index", [1, 2, 4])
@pytest.mark.parametrize(
    ("cell", "message"), [("#N/A", "#N/A"), ("#DIV/0!", "#DIV/0!"), ("=1+1", "no stored result")]
)
def test_sheet_row_without_values_is_rejected(write_workbook, row_index, cell, message):
    rows = [["x", "y"], [1, 3], [2, 5], [4, 9]]
    rows.insert(row_index, [cell, cell])
    with pytest.raises(sd.Error, match=message) as error:
        read_points(write_workbook(data=rows))
    assert f"row {row_index + 1}" in str(error.value)


def test_only_evaluated_formulas_are_read(write_workbook):
    path = write_workbook(data=[["x", "y"], [1, 3], [2, "=A3-2"], [4, 9]])
    replace_in_archive(path, b"<v />", b"<v>0</v>")
    with pytest.raises(sd.Error, match="no stored result in row 3"):
        read_points(path)
    replace_in_archive(path, b' fullCalcOnLoad="1"', b"")
    assert read_points(path) == [[1, 2, 4], [3, 0, 9]]


def test_sheet_summary_and_units(write_workbook):
    rows = [["x", "y"], ["[s]", "[V]"], [1, 3], [2, 5], [4, 9]]
    assert read_points(write_workbook(data=rows)) == POINTS
    with pytest.raises(sd.Error, match="row 7 .* looks like a total"):
        Data(write_workbook(data=[*rows, [], [2.333, 5.667]]))


def test_distant_cell_is_rejected_before_allocation(write_workbook):
    path = write_workbook(data=[["x", "y"], [1, 3], [2, 5], [4, 9], ["stray"]], other=ROWS)
    replace_in_archive(path, b'r="A5"', b'r="XFD1048576"')
    with pytest.raises(sd.Error, match="'data' .* row 1048576 and column 16384"):
        Data(path)
    assert read_columns(f"{path}#other") == EXPECTED


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    ("name", "uncommented_name"), [("% fat", "fat"), ("# of cells", "of cells"), ("#n", "n")]
)
def test_first_name_may_start_with_comment_marker(tmp_path, delimiter, name, uncommented_name):
    path = tmp_path / "table.csv"
    path.write_text(f"{name},y\n1,3\n2,5\n4,9\n".replace(",", delimiter))
    data = Data(path, columns={"last": -1, "second": 1})
    assert data.get_array(name).tolist() == data.get_array(uncommented_name).tolist() == [1, 2, 4]
    assert data.get_array("last").tolist() == data.get_array("second").tolist() == [3, 5, 9]


def test_comment_marker_distinguishes_two_names(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("% fat,fat\n1,3\n2,5\n4,9\n")
    assert Data(path).get_array("% fat").tolist() == [1, 2, 4]
    assert Data(path).get_array("fat").tolist() == [3, 5, 9]
