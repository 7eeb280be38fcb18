"""Ready-made costs. They are plain expressions: no solver knows them by name."""

from collections.abc import Callable

import sympy as sp

from symdescent.frontend import notation
from symdescent.frontend.notation import ExpressionLike, MatrixProduct, convert_to_expression, entrywise, norm


def _build_linear_model_loss(
    formula: Callable[..., sp.Expr],
    X: ExpressionLike,
    y: ExpressionLike,
    w: ExpressionLike,
    mean: bool,
    intercept: ExpressionLike | None,
) -> sp.Expr:
    """The sum or mean over the rows of `formula(prediction, target)`."""
    X, y, w, intercept = map(convert_to_expression, (X, y, w, 0 if intercept is None else intercept))
    are_matrices = isinstance(X, sp.MatrixExpr) and isinstance(w, sp.MatrixExpr)
    terms = entrywise(
        lambda z, b, t: formula(z + b, t), X * w if are_matrices else MatrixProduct(X, w), intercept, y
    )
    return notation.mean(terms) if mean else notation.sum(terms)


def rss(
    X: ExpressionLike,
    y: ExpressionLike,
    w: ExpressionLike,
    *,
    mean: bool = False,
    intercept: ExpressionLike | None = None,
) -> sp.Expr:
    """The residual sum of squares ‖Xw − y‖², divided by n with `mean=True`.

    >>> import sympy as sp, symdescent as sd
    >>> X, y, w = sp.symbols("X y w")
    >>> sd.Cost(sd.rss(X, y, w), wrt=w).compile({"X": [[1], [2]], "y": [1, 0]}).value([1])
    4.0
    """
    return _build_linear_model_loss(lambda z, t: (z - t) ** 2, X, y, w, mean, intercept)


def ridge(
    X: ExpressionLike,
    y: ExpressionLike,
    w: ExpressionLike,
    lam: ExpressionLike,
    *,
    mean: bool = False,
    intercept: ExpressionLike | None = None,
) -> sp.Expr:
    """`rss` plus λ‖w‖². The intercept is not penalised.

    >>> import sympy as sp, symdescent as sd
    >>> X, y, w = sp.symbols("X y w")
    >>> sd.Cost(sd.ridge(X, y, w, 10), wrt=w).compile({"X": [[1], [2]], "y": [1, 0]}).value([1])
    14.0
    """
    return rss(X, y, w, mean=mean, intercept=intercept) + convert_to_expression(lam) * norm(w) ** 2


def lasso(
    X: ExpressionLike,
    y: ExpressionLike,
    w: ExpressionLike,
    lam: ExpressionLike,
    *,
    mean: bool = False,
    intercept: ExpressionLike | None = None,
    squared: bool = False,
) -> sp.Expr:
    """`rss` plus λ‖w‖₁, or plus λ‖w‖₁² with `squared=True`. The intercept is not penalised.

    >>> import sympy as sp, symdescent as sd
    >>> X, y, w = sp.symbols("X y w")
    >>> sd.Cost(sd.lasso(X, y, w, 10), wrt=w).compile({"X": [[1], [2]], "y": [1, 0]}).value([-1])
    18.0
    """
    penalty = norm(w, 1) ** 2 if squared else norm(w, 1)
    return rss(X, y, w, mean=mean, intercept=intercept) + convert_to_expression(lam) * penalty


def logistic(
    X: ExpressionLike,
    y: ExpressionLike,
    w: ExpressionLike,
    *,
    mean: bool = False,
    intercept: ExpressionLike | None = None,
) -> sp.Expr:
    """The logistic loss Σ log(1 + exp(z)) − yz with z = Xw, for labels 0 and 1.

    >>> import sympy as sp, symdescent as sd
    >>> X, y, w = sp.symbols("X y w")
    >>> sd.Cost(sd.logistic(X, y, w), wrt=w).compile({"X": [[1], [2]], "y": [1, 0]}).gradient([0])
    array([0.5])
    """
    return _build_linear_model_loss(lambda z, t: sp.log(1 + sp.exp(z)) - t * z, X, y, w, mean, intercept)
