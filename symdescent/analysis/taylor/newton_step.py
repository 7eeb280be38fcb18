"""Newton's step, as the minimizer of the quadratic model of J and the root of the linear model of ∇J."""

import itertools
from typing import NamedTuple

import sympy as sp

from symdescent.analysis.critical_points.normal_equations import build_and_solve_normal_equations
from symdescent.analysis.taylor.design_matrix import Regression, match_multi_term_linear_regression
from symdescent.analysis.taylor.polynomials import OrderedSum
from symdescent.derivation.matrix_algebra import multiply_scalars_and_matrices as multiply
from symdescent.derivation.nodes import Diag, InnerProduct, Nabla, Norm, OrderedMatrixSum, PartialDerivative
from symdescent.derivation.stated_cost import StatedCost, build_cost_formula_for_display
from symdescent.derivation.step_recorder import DerivationStep
from symdescent.derivation.symbolic_derivatives import SymbolicDerivatives
from symdescent.ir.index_form import IndexForm, NameGenerator
from symdescent.ir.polynomial_degree import compute_polynomial_degree

_MAX_SUBSTITUTED_OPERAND_COUNT = 60  # in g and H; longer formulas are not printed a second time
_MAX_ROW_OPERAND_COUNT = 30
_MAX_SOLVED_SCALAR_COUNT = 3  # the symbolic solution grows factorially
_SOLUTION_RULE = "one step solves a quadratic cost"
_MINUS_ONE = sp.S.NegativeOne


class NewtonStepDerivation(NamedTuple):
    steps: list[DerivationStep]
    updates: list[DerivationStep]
    result: sp.MatrixExpr


class _Formulas(NamedTuple):
    """The formulas over the parameter vector `x`. A quadratic cost has a `stationary_point`."""

    x: sp.Expr
    gradient: sp.Expr | None = None
    hessian: sp.Expr | None = None
    stationary_point: sp.Expr | None = None
    definitions: tuple[DerivationStep, ...] = ()


def derive_newton_step(derivatives: SymbolicDerivatives, stated: StatedCost | None) -> NewtonStepDerivation:
    form, symbols = derivatives.index_derivatives.form, derivatives.user_symbols
    J = symbols.convert_index_formula(derivatives.index_derivatives.cost_symbol)
    names = NameGenerator({*form.name_generator.used_names, J.name})
    size = symbols.convert_index_formula(sp.sympify(form.layout.size))
    g, s, linear_model = (
        sp.MatrixSymbol(names.generate_name(*letters), size, 1) for letters in ("g", "sp", "lr")
    )
    H = sp.MatrixSymbol(names.generate_name("H"), size, size)
    q = sp.Symbol(names.generate_name("q", "Q"))
    if regression := match_multi_term_linear_regression(derivatives):
        formulas = _derive_least_squares_newton_formulas(derivatives, regression, J, size, names)
    else:
        formulas = _derive_gradient_hessian_and_solution(derivatives, size, names)
    x, gradient, hessian, stationary_point, definitions = formulas
    newton_step = result = substituted_step = multiply(_MINUS_ONE, sp.Inverse(H), g)
    is_substituted = False
    if gradient is not None and hessian is not None:
        result = substituted_step = _build_negative_inverse_hessian_gradient(gradient, hessian)
        is_short = _count_leaf_nodes(result) <= _MAX_SUBSTITUTED_OPERAND_COUNT and not _has_long_row(hessian)
        is_substituted = is_short and not _is_singular(hessian)

    if derivatives.has_only_scalar_parameters and size == 1 and gradient is not None and hessian is not None:
        g, s, linear_model, H = (sp.Symbol(symbol.name) for symbol in (g, s, linear_model, H))
        x, gradient, hessian = x[0], gradient[0], hessian[0]
        stationary_point = None if stationary_point is None else stationary_point[0, 0]
        derivative_symbols = PartialDerivative(J, x), PartialDerivative(J, x, x), PartialDerivative(q, s)
        quadratic, model_gradient = OrderedSum(J, g * s, H * s**2 / 2), OrderedSum(g, H * s)
        newton_step, substituted_step = -g / H, sp.Mul(_MINUS_ONE, gradient, 1 / hessian)
        add = OrderedSum
    else:
        derivative_symbols = Nabla(J, 1, size, 1), Nabla(J, 2, size, size), Nabla(q, 1, size, 1, s)
        quadratic = OrderedSum(J, InnerProduct(s, g), InnerProduct(s, multiply(H, s)) / 2)
        model_gradient = OrderedMatrixSum(g, multiply(H, s))
        add = OrderedMatrixSum

    cost = build_cost_formula_for_display(form, stated, keep_matrix_products=True)
    steps = [DerivationStep("the cost", J, cost, True), *definitions]
    for order, rule, symbol, formula in ((1, "its gradient", g, gradient), (2, "its Hessian", H, hessian)):
        steps.append(DerivationStep(rule, symbol, derivative_symbols[order - 1], is_definition=True))
        if formula is not None and _has_long_row(formula):
            steps += _list_block_steps(derivatives, J, order, rule)
        elif formula is not None:
            steps.append(DerivationStep(rule, symbol, formula))
    steps += [
        DerivationStep("quadratic model of the cost after a step", q, quadratic, is_definition=True),
        DerivationStep("gradient of the quadratic model", derivative_symbols[2], model_gradient),
        DerivationStep("linear model of the gradient", linear_model, model_gradient, is_definition=True),
        DerivationStep("its root, which minimizes the quadratic model", s, newton_step, is_definition=True),
    ]
    if is_substituted:
        steps.append(DerivationStep(f"substitute {g.name} and {H.name}", s, substituted_step))
    updates = [DerivationStep("Newton's step", x, add(x, newton_step))]
    if stationary_point is not None:
        simplified_step = add(stationary_point, _negate(x))
        if x.is_Matrix or stationary_point - x != substituted_step:
            steps.append(DerivationStep("simplify", s, simplified_step))
        updates.append(DerivationStep(_SOLUTION_RULE, x, stationary_point, is_definition=True))
    elif gradient is None and (solution := _solve_normal_equations(form)) is not None:  # one matrix parameter
        updates.append(
            DerivationStep(_SOLUTION_RULE, _stack_parameters(derivatives), solution, is_definition=True)
        )
    return NewtonStepDerivation(steps, updates, result)


def _has_long_row(formula: sp.Expr) -> bool:
    """Whether `formula` is an explicit or block matrix with a long row, which cannot be wrapped."""
    entries = formula.blocks if isinstance(formula, sp.BlockMatrix) else formula
    return isinstance(entries, sp.MatrixBase) and any(
        sum(map(_count_leaf_nodes, row)) > _MAX_ROW_OPERAND_COUNT for row in entries.tolist()
    )


def _list_block_steps(
    derivatives: SymbolicDerivatives, J: sp.Symbol, order: int, rule: str
) -> list[DerivationStep]:
    steps = []
    for names in itertools.combinations_with_replacement(derivatives.parameter_names, order):
        block = derivatives.build_derivative_block(*names)
        variables = map(derivatives.user_symbols.get_symbol, names)
        lhs = (
            Nabla(J, order, *block.shape, *variables) if block.is_Matrix else PartialDerivative(J, *variables)
        )
        steps.append(DerivationStep(rule, lhs, block))
    return steps


def _negate(value: sp.Expr) -> sp.Expr:
    return multiply(_MINUS_ONE, value) if value.is_Matrix else -value


def _build_negative_inverse_hessian_gradient(
    gradient: sp.MatrixExpr, hessian: sp.MatrixExpr
) -> sp.MatrixExpr:
    """−H⁻¹g. The scalar factor of g stays beside its matrices, so that g is recognizable."""
    return sp.MatMul(
        _MINUS_ONE, sp.Inverse(hessian), OrderedMatrixSum(gradient) if gradient.is_MatMul else gradient
    )


def _count_leaf_nodes(expr: sp.Basic) -> int:
    if expr.is_symbol or not expr.args:
        return 1
    return sum(map(_count_leaf_nodes, expr.args[:1] if isinstance(expr, sp.Sum) else expr.args))


def _stack_blocks(blocks: list[list[sp.Expr]]) -> sp.MatrixExpr:
    if not any(block.is_Matrix for row in blocks for block in row):
        return sp.ImmutableMatrix(blocks)
    if len(blocks) == 1:
        return blocks[0][0]
    return sp.BlockMatrix(
        [[block if block.is_Matrix else sp.ImmutableMatrix([block]) for block in row] for row in blocks]
    )


def _stack_parameters(derivatives: SymbolicDerivatives) -> sp.MatrixExpr:
    return _stack_blocks(
        [[derivatives.user_symbols.get_symbol(name)] for name in derivatives.parameter_names]
    )


def _derive_least_squares_newton_formulas(
    derivatives: SymbolicDerivatives,
    regression: Regression,
    J: sp.Symbol,
    size: sp.Expr,
    names: NameGenerator,
) -> _Formulas:
    scale, design_matrix, y, penalty_weight, penalty_mask = regression
    X = sp.MatrixSymbol(names.generate_name("X", "X_tilde"), y.rows, size)
    definitions = [DerivationStep("the design matrix", X, design_matrix, is_definition=True)]
    x = _stack_parameters(derivatives)
    if not x.is_symbol:
        x, stacked = sp.MatrixSymbol(names.generate_name("theta", "theta_tilde"), size, 1), x
        definitions.append(DerivationStep("the parameters", x, stacked, is_definition=True))
    residual, gram = OrderedMatrixSum(multiply(X, x), _negate(y)), multiply(X.T, X)
    cost = scale * Norm(residual, sp.Integer(2)) ** 2
    gradient, hessian = multiply(2 * scale, X.T, residual), multiply(2 * scale, gram)
    if penalty_mask is not None:
        D = sp.MatrixSymbol(names.generate_name("D", "L"), size, size)
        definitions.append(DerivationStep("the penalized entries", D, Diag(penalty_mask), is_definition=True))
        cost = OrderedSum(cost, penalty_weight * InnerProduct(x, multiply(D, x)))
        gradient = OrderedMatrixSum(gradient, multiply(2 * penalty_weight, D, x))
        hessian = OrderedMatrixSum(hessian, multiply(2 * penalty_weight, D))
        gram = OrderedMatrixSum(gram, multiply(penalty_weight / scale, D))
    definitions.append(DerivationStep("in matrix form", J, cost))
    return _Formulas(x, gradient, hessian, multiply(sp.Inverse(gram), X.T, y), tuple(definitions))


def _derive_gradient_hessian_and_solution(
    derivatives: SymbolicDerivatives, size: sp.Expr, names: NameGenerator
) -> _Formulas:
    form, parameter_names = derivatives.index_derivatives.form, derivatives.parameter_names
    if any(len(array.axes) > 1 for array in form.parameters):
        return _Formulas(sp.MatrixSymbol(names.generate_name("theta", "x", "z"), size, 1))
    build_block = derivatives.build_derivative_block
    x = _stack_parameters(derivatives)
    gradient = _stack_blocks([[build_block(name)] for name in parameter_names])
    hessian = _stack_blocks(
        [[build_block(row, column) for column in parameter_names] for row in parameter_names]
    )
    if any(array.axes for array in form.arrays.values()):
        return _Formulas(x, gradient, hessian, _solve_normal_equations(form))
    if _is_quadratic(form) and size <= _MAX_SOLVED_SCALAR_COUNT and not _is_singular(hessian):
        solution = -hessian.inv() * gradient.subs(dict.fromkeys(x, 0))
        return _Formulas(x, gradient, hessian, solution.applyfunc(sp.cancel))
    return _Formulas(x, gradient, hessian)


def _is_quadratic(form: IndexForm) -> bool:
    return compute_polynomial_degree(form.expr, form.parameter_names) == 2


def _is_singular(hessian: sp.Expr) -> bool:
    """Decide this for a zero matrix, and for a small one with no sums. Any other counts as invertible."""
    if (
        isinstance(hessian, sp.MatrixBase)
        and hessian.rows <= _MAX_SOLVED_SCALAR_COUNT
        and not hessian.has(sp.Sum)
    ):
        return bool(hessian.det(method="berkowitz").expand() == 0)
    return bool(hessian.is_zero_matrix if isinstance(hessian, sp.MatrixBase) else hessian.is_ZeroMatrix)


def _solve_normal_equations(form: IndexForm) -> sp.MatrixExpr | None:
    if not _is_quadratic(form) or not (normal_equations := build_and_solve_normal_equations(form)):
        return None
    equation, point = normal_equations
    if form.layout.size == 1 and not form.parameters[0].axes:
        return sp.ImmutableMatrix([equation.rhs[0, 0] / equation.lhs.args[0][0, 0]])
    value = point[form.parameters[0].name]
    return value.parent if len(point) > 1 else value
