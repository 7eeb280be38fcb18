"""scikit-learn estimators for a linear model with any symbolic loss and penalty.

Each minimises  mean(loss) + alpha*penalty,  where the loss is a formula in the target y and the score
z = X @ w + b, and the penalty is a formula in the vector w. Install with `pip install symdescent[sklearn]`.
"""

import functools
import numbers
import warnings
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import sympy as sp
from numpy.typing import ArrayLike
from scipy.sparse import sparray, spmatrix
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from symdescent.analysis.nonsmooth_terms import has_nonsmooth_terms
from symdescent.api.cost import Cost
from symdescent.api.minimization import minimize
from symdescent.api.solver_arguments import MethodLike
from symdescent.errors import Error
from symdescent.frontend import notation, parser
from symdescent.ir.traversal import substitute_subexpressions

type Formula = str | sp.Expr
type Features = ArrayLike | sparray | spmatrix
type Constants = Mapping[str, ArrayLike]

_SYMMETRY_TEST_SCORES = (-1.7, -0.3, 0.1, 0.6, 2.3)  # arbitrary, on both sides of the margins at ±1
_SYMMETRY_TOLERANCE = 1e-9  # relative; well above round-off error
_VALIDATION_OPTIONS: dict[str, Any] = {"accept_sparse": "csr", "dtype": [np.float64, np.float32]}
# The spaces distinguish these from the names in a user's formulas.
_FEATURES, _INTERCEPT, _ALPHA, _SAMPLE_WEIGHT = sp.symbols(
    [r"the\ features", r"the\ intercept", r"the\ strength", r"row\ share"]
)


class _LinearModel(BaseEstimator):
    loss: Formula
    penalty: Formula | None
    alpha: float
    constants: Constants | None
    fit_intercept: bool
    method: MethodLike
    max_iter: int | None
    tol: float | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit_coefficients(
        self, X: Features, y: np.ndarray, sample_weight: ArrayLike | None
    ) -> tuple[np.ndarray, float, int]:
        if not (isinstance(self.alpha, numbers.Real) and 0 <= float(self.alpha) < np.inf):
            raise Error(f"alpha must be a number, 0 or more, not {self.alpha!r}.")
        data = {
            _FEATURES: X,
            "y": y,
            _ALPHA: self.alpha,
            _SAMPLE_WEIGHT: _normalize_sample_weights(sample_weight, len(y)),
        }
        cost = _build_penalized_cost(
            self.loss, self.penalty, bool(self.fit_intercept), sample_weight is not None
        )
        result = minimize(
            cost, data=[data, self.constants], method=self.method, max_iter=self.max_iter, tol=self.tol
        )
        if not result.success:
            warnings.warn(
                f"The fit ended with the status {result.status}. {result.message}", ConvergenceWarning, 3
            )
        return np.ravel(result.params["w"]), result.params.get(_INTERCEPT.name, 0.0), max(result.nit, 1)

    def _compute_linear_scores(self, X: Features) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, **_VALIDATION_OPTIONS) @ self.coef_.T + self.intercept_


class Regressor(RegressorMixin, _LinearModel):
    """Minimises mean(loss) + alpha*penalty. The intercept is not penalised.

    loss        text or SymPy, in the target y and the score z
    penalty     text or SymPy, in the vector w; or None
    constants   the values of any other names in them, as in {"tau": 0.9}
    prediction  what `predict` gives, in terms of z: "exp(z)" for a Poisson loss

    `method`, `max_iter` and `tol` are those of `minimize`. Fitting sets `coef_`, `intercept_` and `n_iter_`.

    >>> from symdescent.sklearn import Regressor
    >>> median = Regressor("abs(y - z)", penalty=None).fit([[0], [1], [2], [3], [4]], [1, 3, 50, 7, 9])
    >>> median.predict([[10]]).round(9)
    array([21.])
    """

    def __init__(
        self,
        loss: Formula = "(y - z)^2/2",
        penalty: Formula | None = "norm(w)^2/2",
        alpha: float = 1e-4,
        *,
        constants: Constants | None = None,
        prediction: Formula = "z",
        fit_intercept: bool = True,
        method: MethodLike = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
    ) -> None:
        self.loss = loss
        self.penalty = penalty
        self.alpha = alpha
        self.constants = constants
        self.prediction = prediction
        self.fit_intercept = fit_intercept
        self.method = method
        self.max_iter = max_iter
        self.tol = tol

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        X, targets = validate_data(self, X, y, y_numeric=True, **_VALIDATION_OPTIONS)
        self.coef_, self.intercept_, self.n_iter_ = self._fit_coefficients(X, targets, sample_weight)
        return self

    def predict(self, X: Features) -> np.ndarray:
        z = self._compute_linear_scores(X)
        if self.prediction == "z":
            return z
        weighted = _build_weighted_row_sum_cost(self.prediction, "prediction", _SAMPLE_WEIGHT.name)
        return weighted.compile([{"z": z}, self.constants], {_SAMPLE_WEIGHT: z}).gradient(z)


class Classifier(ClassifierMixin, _LinearModel):
    """Like `Regressor`, for classes. Three or more classes are fitted one-vs-rest.

    In the loss, y is 1 for the class and `negative_label` for the rest. Its default is whichever of -1
    and 0 makes the loss symmetric in the two classes. A smooth loss also gives `predict_proba`.

    >>> from symdescent.sklearn import Classifier
    >>> svm = Classifier("max(0, 1 - y*z)").fit([[0], [1], [3], [4]], ["low", "low", "high", "high"])
    >>> svm.predict([[1.9], [2.1]]).tolist()
    ['low', 'high']
    """

    def __init__(
        self,
        loss: Formula = "log(1 + exp(-y*z))",
        penalty: Formula | None = "norm(w)^2/2",
        alpha: float = 1e-4,
        *,
        constants: Constants | None = None,
        negative_label: float | None = None,
        fit_intercept: bool = True,
        method: MethodLike = "auto",
        max_iter: int | None = None,
        tol: float | None = None,
    ) -> None:
        self.loss = loss
        self.penalty = penalty
        self.alpha = alpha
        self.constants = constants
        self.negative_label = negative_label
        self.fit_intercept = fit_intercept
        self.method = method
        self.max_iter = max_iter
        self.tol = tol

    def fit(self, X: Features, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        X, y = validate_data(self, X, y, **_VALIDATION_OPTIONS)
        check_classification_targets(y)
        self.classes_ = classes = np.unique(y)
        if len(classes) < 2:
            raise Error(f"y holds only one class, {classes[0]}. A classifier needs two or more.")
        self.negative_label_ = (
            self._infer_negative_label() if self.negative_label is None else self.negative_label
        )
        fits = [
            self._fit_coefficients(X, np.where(y == label, 1.0, self.negative_label_), sample_weight)
            for label in (classes[1:] if len(classes) == 2 else classes)
        ]
        self.coef_, self.intercept_, self.n_iter_ = map(np.array, zip(*fits, strict=True))
        return self

    def decision_function(self, X: Features) -> np.ndarray:
        z = self._compute_linear_scores(X)
        return z.ravel() if len(self.classes_) == 2 else z

    def predict(self, X: Features) -> np.ndarray:
        z = self.decision_function(X)
        return self.classes_[(z > 0).astype(int) if z.ndim == 1 else z.argmax(axis=1)]

    @available_if(
        lambda self: (
            not has_nonsmooth_terms(
                Cost(_parse_formula_requiring_variable(self.loss, "loss"), "z").lower_to_index_form()
            )
        )
    )
    def predict_proba(self, X: Features) -> np.ndarray:
        """The class probabilities for which each score minimises the expected loss."""
        z = self._compute_linear_scores(X)
        negative_odds, positive_odds = (
            np.maximum(sign * self._compute_loss_derivatives(z, y), 0)
            for sign, y in ((-1, 1.0), (1, self.negative_label_))
        )
        if len(self.classes_) == 2:
            return _normalize_probabilities(np.hstack([negative_odds, positive_odds]))
        return _normalize_probabilities(
            _normalize_probabilities(np.stack([negative_odds, positive_odds], axis=2))[:, :, 1]
        )

    def _compute_loss_derivatives(self, z: np.ndarray, y: float) -> np.ndarray:
        kernel = _build_weighted_row_sum_cost(self.loss, "loss", "z").compile(
            [{"y": y, _SAMPLE_WEIGHT: np.ones(z.size)}, self.constants], {"z": z.ravel()}
        )
        return kernel.gradient(z.ravel()).reshape(z.shape)

    def _infer_negative_label(self) -> float:
        z = np.array(_SYMMETRY_TEST_SCORES)
        for label in (-1.0, 0.0):
            if np.allclose(
                self._compute_loss_derivatives(z, 1.0),
                -self._compute_loss_derivatives(-z, label),
                rtol=_SYMMETRY_TOLERANCE,
                atol=0,
            ):
                return label
        raise Error(
            f"The loss {self.loss} is not symmetric in the two classes, for y in (-1, 1) or for y in (0, 1). "
            "State its encoding with negative_label=-1 or negative_label=0."
        )


@functools.lru_cache(maxsize=64)
def _build_penalized_cost(
    loss: Formula, penalty: Formula | None, has_intercept: bool, is_weighted: bool
) -> Cost:
    formula = _parse_formula_requiring_variable(loss, "loss")
    z = notation.MatrixProduct(_FEATURES, sp.Symbol("w")) + (_INTERCEPT if has_intercept else 0)
    losses = substitute_subexpressions(
        formula, {symbol: z for symbol in formula.free_symbols if symbol.name == "z"}
    )
    expr = notation.sum(_SAMPLE_WEIGHT * losses) if is_weighted else notation.mean(losses)
    if penalty is not None:
        expr += _ALPHA * _parse_formula_requiring_variable(penalty, "penalty", "w")
    return Cost(
        expr, ["w", _INTERCEPT.name] if has_intercept else "w", {_FEATURES: "n,d", "w": "d", "y": "n"}
    )


@functools.lru_cache(maxsize=64)
def _build_weighted_row_sum_cost(source: Formula, role: str, wrt: str) -> Cost:
    """Its gradient in the weights is the formula's value on each row, and in z its derivative."""
    return Cost(notation.sum(_SAMPLE_WEIGHT * _parse_formula_requiring_variable(source, role)), wrt)


def _parse_formula_requiring_variable(source: Formula, role: str, variable: str = "z") -> sp.Expr:
    formula = (
        parser.parse_expression(source) if isinstance(source, str) else notation.convert_to_expression(source)
    )
    if variable not in {getattr(symbol, "name", None) for symbol in formula.free_symbols}:
        raise Error(f"The {role} must be a formula in {variable}, but {source} has no {variable}.")
    return formula


def _normalize_sample_weights(sample_weight: ArrayLike | None, row_count: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (row_count,) or weights.min() < 0 or not weights.any():
        raise Error(
            f"sample_weight needs a number, 0 or more, for each of the {row_count} rows, and not all zero."
        )
    return weights / weights.sum()


def _normalize_probabilities(odds: np.ndarray) -> np.ndarray:
    odds = np.where(odds.any(axis=-1, keepdims=True), odds, 1.0)
    return odds / odds.sum(axis=-1, keepdims=True)
