import decimal
import fractions
import subprocess
import sys
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import sympy as sp

import symdescent as sd
from symdescent.data import Data

MATRIX = np.arange(12.0).reshape(4, 3)
TABLE = {"age": [30, 40, 50], "bmi": [20.5, 25.0, 31.25], "note": ["a", None, "c"]}


def make_unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "value",
    [
        MATRIX.tolist(),
        MATRIX.astype(np.uint8),
        MATRIX.astype(np.float32),
        MATRIX.astype(">f8"),
        MATRIX.astype(object),
        make_unaligned(MATRIX),
        np.ma.array(MATRIX, mask=False),
        pd.DataFrame(MATRIX).astype({0: "Int64", 1: "float32"}),
        sp.Matrix(MATRIX.astype(int)),
    ],
)
def test_container_converts_to_aligned_float64(value):
    array = Data({"X": value}).get_array("X")
    assert type(array) is np.ndarray and array.dtype == np.float64 and array.flags.aligned
    assert array.tolist() == MATRIX.tolist()


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (0.1, 0.1),
        (True, 1.0),
        (2**70, 2.0**70),
        (np.float32(0.5), 0.5),
        (sp.pi, np.pi),
        (fractions.Fraction(1, 3), 1 / 3),
        ([decimal.Decimal("0.1")], [0.1]),
        (range(2), [0.0, 1.0]),
        (pd.Series([True, False], index=[5, 2]), [1.0, 0.0]),
        ([1e308, 1e308], [1e308, 1e308]),
    ],
)
def test_numeric_types_convert_to_float64(value, expected):
    assert Data({"v": value}).get_array("v").tolist() == expected


@pytest.mark.parametrize(
    "view", [MATRIX, MATRIX.T, MATRIX[::-2, 1:], MATRIX[:, 1], np.broadcast_to(MATRIX[0], (5, 3))]
)
def test_float64_is_not_copied(view):
    assert Data({"X": view}).get_array("X") is view


def test_finite_check_allocates_no_large_temporary():
    view = np.ones((2000, 1000))[:, ::2]
    tracemalloc.start()
    Data({"X": view}).get_array("X")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < view.size / 4


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1, 2, np.nan], "missing value .* row 2"),
        ([1, None], "missing value .* row 1"),
        (pd.Series([True, None], dtype="boolean"), "missing value .* row 1"),
        (np.array([[1, 2], [np.inf, -np.inf]]), "infinite value in row 1 .* column 0"),
        (pd.DataFrame({"p": [1, 2], "q": [3, None]}), "row 1 .* column 'q'"),
        ([1, 10**400], "infinite value in row 1"),
        (np.inf, "infinite"),
        (np.ma.array([1.0, 2.0], mask=[0, 1]), "masked value in row 1"),
        ([1, 2 + 1j], "complex number .* row 1"),
        (np.array([1, np.complex128(1j)], dtype=object), "complex number .* row 1"),
        ([1, 2, "3"], "text '3' in row 2"),
        (pd.Series(["1", "2"]), "text '1' in row 0"),
        ("0.1", "text '0.1'"),
        ([[1, 2], [3]], "ragged: row 1"),
        (pd.Series([[1, 2], [3]]), "sequence .* row 0"),
        (np.array(["2024-01-01"], "datetime64[ns]"), "datetime64 in row 0"),
        (pd.Series(pd.to_timedelta([1], "s")), "timedelta64 in row 0"),
        (sp.Symbol("q"), "Symbol"),
        ([], "empty"),
        (np.ones((3, 0)), "empty"),
    ],
)
def test_invalid_value_is_rejected_on_access(value, message):
    data = Data({"bad": value, "good": 1})
    assert data.get_array("good") == 1
    with pytest.raises(sd.Error, match=f"'bad' .*{message}"):
        data.get_array("bad")


@pytest.mark.parametrize(
    "table", [TABLE, pd.DataFrame(TABLE), pa.table(TABLE), pd.DataFrame(TABLE).to_records(index=False)]
)
def test_table_columns_are_selected_by_name(table):
    data = Data([table, None, {"lambda": 0.1}], columns={"X": ["bmi", "age"], "y": "age"})
    assert data.names == ("age", "bmi", "note", "lambda", "X", "y")
    assert data.get_array("X").tolist() == [[20.5, 30], [25, 40], [31.25, 50]]
    assert Data(data).get_array("y").tolist() == [30, 40, 50]
    assert "X" in data and "x" not in data


def test_symbol_keys_convert_to_names():
    keys = [sp.Symbol("a", positive=True), sp.MatrixSymbol("X", 2, 2), sp.IndexedBase("w")]
    data = Data(dict.fromkeys(keys, [1]), columns={sp.MatrixSymbol("y", 1, 1): keys[2]})
    assert data.names == ("a", "X", "w", "y")


def test_columns_refer_to_the_table_and_replace_its_names():
    table = Data({"x": [1], "y": [2]})
    table.get_array("x")
    data = Data(table, columns={"x": "y", "y": "x"})
    assert (data.get_array("x"), data.get_array("y"), table.get_array("x")) == (2, 1, 1)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"X": ["age", "bim"]}, "'bim' has no value"),
        ({"X": ["age", "note"]}, "'note' has the text"),
        ({"X": ["age", "short"]}, "'age' has 3 rows and 'short' has 1"),
        ({"X": ["age", "rate"]}, "'rate' has shape"),
        ({"X": []}, "one or more"),
        ({"X": {"age", "bmi"}}, "in order"),
        (["age"], "maps a name"),
    ],
)
def test_invalid_column_selection_is_rejected(columns, message):
    with pytest.raises(sd.Error, match=message):
        Data([TABLE, {"short": [1], "rate": 0.1}], columns).get_array("X")


@pytest.mark.parametrize(
    "source", [[{"x": 1}, {"x": 1}], {"x": 1, sp.Symbol("x"): 2}, pd.DataFrame([[1, 2]], columns=["x", "x"])]
)
def test_duplicate_name_is_rejected(source):
    with pytest.raises(sd.Error, match="'x' more than once"):
        Data(source).get_array("x")


@pytest.mark.parametrize("source", [MATRIX, [1, 2], 3, pd.Series([1])])
def test_unnamed_data_are_rejected(source):
    with pytest.raises(sd.Error, match="must have names"):
        Data(source)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("Dose", "differs from 'dose' only in letter case"),
        ("\u03bc", "look-alike"),
        ("dosee", "Did you mean dose"),
        ("Time", r"Did you mean `Time \(s\)`"),
        ("q", "The data have 'dose', "),
    ],
)
def test_missing_name_error_suggests_matches(name, message):
    with pytest.raises(sd.Error, match=message):
        Data({"dose": 1, "\u00b5": 2, "Time (s)": 3}).get_array(name)


def test_labels_keep_their_types_and_reject_missing_values():
    for labels in (["a", "b"], [1, "1"], [2**60, 2**60 + 1], [True, False]):
        assert Data({"g": labels}).get_labels("g").tolist() == labels
    for labels in (["a", None], [1.0, np.nan], pd.Series(["a", None], dtype="string")):
        with pytest.raises(sd.Error, match="missing value .* row 1"):
            Data({"g": labels}).get_labels("g")
    with pytest.raises(sd.Error, match="one label for each row"):
        Data({"g": MATRIX}).get_labels("g")


def test_mapping_imports_no_optional_library():
    program = (
        "import sys; from symdescent.data import Data; Data({'x': [1.0]}).get_array('x');"
        "assert not {'sympy', 'pandas', 'pyarrow', 'scipy', 'numba'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
