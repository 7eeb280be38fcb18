import numpy as np
import pytest
import sympy as sp
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge, lasso_path
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import symdescent as sd
from symdescent.backends.cpu.compiled_program import get_compiled_program
from symdescent.sklearn import Classifier, Regressor

rng = np.random.default_rng(0)
X = rng.normal(size=(90, 7))
y = X[:, :3] @ [1, -0.5, 0.25] + 0.5 * rng.normal(size=90)
LASSO = "mean((X@w - y)^2)/2 + lambda*norm(w, 1)"


def test_path_matches_scikit_learn_and_starts_from_the_last_minimum():
    values, expected, _ = lasso_path(X, y, alphas=np.geomspace(2, 0.01, 12), tol=1e-14)
    path = sd.path(LASSO, over={"lambda": values}, data={"X": X, "y": y}, wrt="w")
    assert path.success and np.array_equal(path.params["w"] == 0, expected.T == 0)
    np.testing.assert_allclose(path.x, expected.T, atol=1e-10)
    np.testing.assert_array_equal([result.history.x[0] for result in path[1:]], path.x[:-1])
    assert list(path.to_frame().columns[:4]) == ["lambda", "status", "fun", "w[0]"]


def test_path_over_a_parameter_profiles_the_cost():
    path = sd.path("(a - b)^2 + (b - 2)^2", over={"a": [0, 2, 6]})
    np.testing.assert_allclose([path.params["a"], path.params["b"]], [[0, 2, 6], [1, 2, 4]])


@pytest.mark.parametrize(
    ("over", "message"),
    [
        ({"mu": [1]}, "mu, which is not in the cost"),
        ({"y": [1]}, "also in data"),
        ({"lambda": 1}, "lists of one length"),
    ],
)
def test_invalid_path_values_raise(over, message):
    with pytest.raises(sd.Error, match=message):
        sd.path(LASSO, over=over, data={"X": X, "y": y}, wrt="w")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [Regressor(), Classifier()])
def test_scikit_learn_estimator_checks_pass(estimator):
    check_estimator(estimator)


def test_the_defaults_are_ridge_and_logistic_regression():
    np.testing.assert_allclose(Regressor(alpha=0.1).fit(X, y).coef_, Ridge(alpha=9).fit(X, y).coef_)
    reference = LogisticRegression(C=1 / 9, tol=1e-12, solver="newton-cholesky").fit(X, y > 0)
    for loss in ("log(1 + exp(-y*z))", "log(1 + exp(z)) - y*z"):
        estimator = Classifier(loss, alpha=0.1).fit(X, y > 0)
        np.testing.assert_allclose(estimator.predict_proba(X), reference.predict_proba(X), atol=1e-8)


def test_a_sympy_loss_with_its_own_prediction():
    (t, z, w), counts = sp.symbols("y z w"), np.floor(np.exp(y))
    estimator = Regressor(sp.exp(z) - t * z, sd.norm(w) ** 2 / 2, 0.1, prediction=sp.exp(z)).fit(X, counts)
    reference = PoissonRegressor(alpha=0.1, tol=1e-12, solver="newton-cholesky").fit(X, counts)
    np.testing.assert_allclose(estimator.predict(X), reference.predict(X), rtol=1e-7)


def test_a_grid_search_compiles_nothing_after_the_first_fit():
    pipeline = make_pipeline(StandardScaler(), Regressor(penalty="norm(w, 1)")).fit(X, y)
    miss_count = get_compiled_program.cache_info().misses
    search = GridSearchCV(pipeline, {"regressor__alpha": [10, 0.03, 0.5]}, cv=4).fit(X, y)
    assert search.best_params_ == {"regressor__alpha": 0.03}
    assert get_compiled_program.cache_info().misses == miss_count


def test_estimator_errors_name_their_cause():
    with pytest.raises(sd.Error, match="formula in z"):
        Regressor("(y - p)^2").fit(X, y)
    with pytest.raises(sd.Error, match="alpha"):
        Regressor(alpha=-1).fit(X, y)
    with pytest.raises(sd.Error, match="negative_label"):
        Classifier("log(1 + exp(z)) - 3*y*z").fit(X, y > 0)
    with pytest.warns(ConvergenceWarning, match="unbounded"):
        Classifier(alpha=0).fit(X, X[:, 0] > 0)
