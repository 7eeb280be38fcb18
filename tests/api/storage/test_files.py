"""What `save_result` and `load_result` restore, and what they reject."""

import datetime
import decimal
import json
import pickle
import zipfile

import dask.array as da
import numpy as np
import pytest
import sympy as sp
from api.storage.cases import CURVE, DECAY, LASSO, MATRIX, TWO_CURVES

import symdescent as sd
from symdescent.api.storage.expressions import decode_expression, encode_expression
from symdescent.cli import main
from symdescent.frontend import parser
from symdescent.ir import primitives


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.symdescent"


@pytest.fixture
def reload(path):
    return lambda result: sd.load_result(sd.save_result(result, path))


def edit_manifest(path, old, new):
    with zipfile.ZipFile(path) as archive:
        manifest = archive.read("result.json").decode()
    assert old in manifest
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("result.json", manifest.replace(old, new))


def list_expressions():
    x, y = sp.symbols("x y")
    n = sp.Symbol("n", integer=True, positive=True)
    i, A, v = sp.Idx("i", n), sp.MatrixSymbol("A", n, n), sp.MatrixSymbol("v", n, 1)
    w = sp.IndexedBase("w", shape=(n,), positive=True)
    yield from (
        sp.Float("0.1", 40) * x - 1e-300,
        sp.Integer(10) ** 400 / 7,
        sp.Float(0),
        -sp.oo,
        sp.Dummy("u"),
    )
    yield from (sp.Sum(w[i] ** 2, i), sp.Product(x, (y, 1, n)), sp.Matrix([[x, 1], [2, y]]).as_immutable())
    yield from (sp.Trace(A.T * A + sp.Identity(n)), (v.T * A**-1 * v)[0, 0], v.applyfunc(sp.exp), A[1:, :2])
    yield from (sp.HadamardProduct(A, A.T), sp.DotProduct(v, v), sp.DiagMatrix(v), sd.sum(A, axis=0))
    yield sp.Piecewise((x, sp.Xor(x > 0, y > 0)), (y, sp.ITE(x > 1, y < 2, y > 3)), (0, True))
    yield parser.parse_expression(
        "where(where(x > 0, x, y) > 1, (x - 1700000000.5)/10, norm((A @ B).T[0], 1))"
    )
    yield parser.parse_expression("where(And(x > 0, Or(y < 1, Not(x == y))), sum(w[j]^2, (j, 0, d-1)), 1)")
    yield from (function(*[x, y][: min(function.nargs)]) for function in primitives.FUNCTION_ALIASES)
    for row in primitives.PRIMITIVES.values():
        if row.text_names and not row.is_user_defined:
            yield row.function(*[x, y][: row.arity[0]], evaluate=False)


def test_every_kind_of_expression_passes_through_json():
    for expression in list_expressions():
        restored = decode_expression(json.loads(json.dumps(encode_expression(expression))))
        assert (restored, sp.srepr(restored)) == (expression, sp.srepr(expression))


def test_loaded_fit_profiles_plots_and_reports(reload, tmp_path):
    result = sd.fit(DECAY, CURVE, {"a": 1, "b": 1})
    loaded = reload(result)
    assert loaded.confint(profile=True) == result.confint(profile=True)
    for actual, expected in zip(loaded.plot().lines, result.plot().lines, strict=True):
        np.testing.assert_array_equal(actual.get_xydata(), expected.get_xydata())
    assert loaded._repr_html_() == result._repr_html_()
    assert loaded.report(tmp_path / "fit.html").stat().st_size > 1000


@pytest.mark.parametrize(
    ("cost", "keywords"),
    [
        (
            "sum((X @ W - Y)^2)",
            {"wrt": "W", "data": {"X": MATRIX, "Y": MATRIX[:, :1]}, "shapes": {"W": "d,1"}},
        ),
        ("sum((X @ W - Y)^2)", {"wrt": "W", "data": {"X": MATRIX[:, :1], "Y": MATRIX}}),
        ("sum((X @ W - Y)^2)", {"wrt": "W", "data": {"X": MATRIX, "Y": MATRIX[:, 1:2]}}),
        ("sum((w - 1)^2)", {"start": {"w": [0.0]}}),
        ("sum((w - 1)^2)", {"start": {"w": np.zeros((2, 3))}}),
        ("sum((X - c - a)^2) + c[0]*a", {"wrt": "a", "data": {"X": MATRIX[:3], "c": MATRIX[:3, 1:2]}}),
        ("sum((X - c)^2) + c[0]^2", {"start": {"c": np.zeros((3, 1))}, "data": {"X": MATRIX[:3]}}),
        ("sum((y - a - c)^2)", {"start": {"a": [0.0]}, "data": {"y": MATRIX[:, 1:2], "c": [2.0]}}),
        ("sum((y - a)^2)/n", {"wrt": "a", "data": CURVE}),
        ("(`$array` - 1)^2", {}),
    ],
)
def test_shapes_and_names_are_restored(cost, keywords, reload):
    result = sd.minimize(cost, **keywords)
    loaded = reload(result)
    np.testing.assert_equal(loaded.params, result.params)
    assert loaded.problem.kernel.value(result.x + 1) == result.problem.kernel.value(result.x + 1)


@pytest.mark.parametrize(
    "labels",
    [
        np.array(["p", "é"], np.dtypes.StringDType()),
        np.array(["2020-01", "2020-02"], "datetime64[M]"),
        np.fromiter([(1, "p"), b"q"], object),
        np.array([decimal.Decimal("0.1"), np.int32(2)], object),
        np.array([datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC), datetime.timedelta(1, 2, 3)], object),
    ],
)
def test_group_labels_are_restored(labels, reload):
    result = sd.fit(DECAY, TWO_CURVES, {"a": 1, "b": 1}, by=np.repeat(labels, 12))
    loaded = reload(result)
    assert (loaded.groups.tolist(), loaded.groups.dtype) == (labels.tolist(), result.groups.dtype)


def test_dask_data_are_saved_as_numbers_and_pickled_lazily(reload):
    result = sd.fit(
        DECAY, {name: da.from_array(column, 5) for name, column in CURVE.items()}, {"a": 1, "b": 1}
    )
    np.testing.assert_equal(reload(result).data, CURVE)
    assert isinstance(pickle.loads(pickle.dumps(result)).data["x"], da.Array)


def test_path_stores_its_data_once(path):
    X = np.random.default_rng(0).normal(size=(4000, 3))
    sd.save_result(sd.path(LASSO, {"lambda": [9, 7, 5, 3]}, wrt="w", data={"X": X, "y": X[:, 0]}), path)
    assert X.nbytes < path.stat().st_size < 2 * X.nbytes


def test_damaged_file_is_rejected_or_loads_unchanged(path):
    column = np.linspace(0, 1, 300)
    result = sd.minimize("sum((y - a)^2)", wrt="a", data={"y": column})
    content, rng = sd.save_result(result, path).read_bytes(), np.random.default_rng(0)
    for length in (0, 3, len(content) // 2, len(content) - 1):
        path.write_bytes(content[:length])
        with pytest.raises(sd.Error, match="damaged"):
            sd.load_result(path)
    for index in rng.integers(len(content), size=200):
        path.write_bytes(content[:index] + bytes([content[index] ^ 0x11]) + content[index + 1 :])
        try:
            loaded = sd.load_result(path)
        except sd.Error:
            continue
        np.testing.assert_equal([loaded.x, loaded.problem.kernel.values["y"]], [result.x, column])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2, "extra": {"$future": 0}', "newer"),
        ('"type": "minimize"', '"type": "maximize"', "damaged"),
        ('"start": {"$array": ["float64", [1], [0.0]]}', '"start": []', "damaged"),
        ('"rational"', '"print"', "damaged"),
        ('"power"', '{"$function": "absent_function"}', "absent_function.*register_function"),
    ],
)
def test_invalid_manifest_is_rejected(old, new, message, path):
    sd.save_result(sd.minimize((sp.Symbol("a") - 3) ** 2), path)
    edit_manifest(path, old, new)
    with pytest.raises(sd.Error, match=message):
        sd.load_result(path)


def test_pickle_is_not_run_without_the_flag(path, capsys):
    class Printing:
        def __reduce__(self):
            return print, ("unpickled",)

    path.write_bytes(pickle.dumps(Printing()))
    with pytest.raises(sd.Error, match="allow_pickle=True"):
        sd.load_result(path)
    assert capsys.readouterr().out == ""


def test_failed_save_leaves_the_previous_file(path):
    content = sd.save_result(sd.Cost("a^2"), path).read_bytes()
    with pytest.raises(sd.Error, match="besselj"):
        sd.save_result(sd.Cost(sp.besselj(0, sp.Symbol("a"))), path)
    assert (list(path.parent.iterdir()), path.read_bytes()) == ([path], content)


def test_invalid_arguments_are_rejected(path):
    cost = sd.Cost("a^2")
    for arguments in [(path, cost), ([1], path), (cost, None), (cost, path.parent), (cost, path / "absent")]:
        with pytest.raises(sd.Error):
            sd.save_result(*arguments)
    with pytest.raises(sd.Error, match="Cannot read"):
        sd.load_result(path)


def test_command_line_saves_and_never_overwrites_its_data(path, tmp_path):
    table = tmp_path / "table.csv"
    table.write_text("x,y\n1,2\n2,4\n")
    assert main(["fit", "y = a*x", str(table), "--save", str(table)]) == 2
    assert main(["fit", "y = a*x", str(table), "--save", str(path)]) == 0
    assert sd.load_result(path).predict({"x": [5]}) == pytest.approx([10])
