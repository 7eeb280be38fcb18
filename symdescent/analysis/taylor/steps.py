"""The derivation of a Taylor polynomial: the general formula, each derivative at the center, and the sum."""

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import sympy as sp

from symdescent.analysis.taylor import polynomials
from symdescent.analysis.taylor.center import ExpansionCenter
from symdescent.derivation.matrix_algebra import multiply_scalars_and_matrices
from symdescent.derivation.nodes import Nabla, OrderedMatrixSum
from symdescent.derivation.stated_cost import StatedCost, build_cost_formula_for_display
from symdescent.derivation.step_recorder import DerivationStep
from symdescent.errors import Error
from symdescent.ir.index_form import IndexForm, NameGenerator, get_reference_name, get_subscripts
from symdescent.transforms.power_series import Monomial

_MAX_LISTED_DERIVATIVE_COUNT = 56  # order 5 in three variables
_MAX_DERIVATIVE_NODE_COUNT = 120  # a longer derivative is shown only at the center
_FORMULA_RULE, _VALUE_RULE, _POLYNOMIAL_RULE = "Taylor's formula", "at the center", "the polynomial"
_ORDINALS = {1: "first", 2: "second", 3: "third", 4: "fourth", 5: "fifth"}


class SeriesSum(sp.Add):
    """A sum that prints its terms in argument order, and keeps a term such as x - 1 in brackets."""

    func = property(lambda self: sp.Add)

    def __new__(cls, *terms: sp.Expr, **options: object) -> sp.Expr:
        return cls._from_args(terms, is_commutative=True)

    def as_ordered_terms(self, order: str | None = None, data: bool = False) -> list[sp.Expr]:
        return list(self.args)


class TaylorTerm(sp.Expr):
    """`TaylorTerm(derivative, multi_index, monomial)`: derivative · monomial / multi_index!."""

    is_commutative = True
    is_number = False

    def doit(self, **hints: object) -> sp.Expr:
        derivative, multi_index, monomial = self.args
        return (derivative * monomial).doit(**hints) / math.prod(map(math.factorial, multi_index))


class TaylorSteps(NamedTuple):
    steps: list[DerivationStep]
    notes: list[str]


def derive_taylor_polynomial(
    form: IndexForm, center_by_name: Mapping[str, sp.Basic], order: int, stated: StatedCost
) -> TaylorSteps:
    return _TaylorStepBuilder(ExpansionCenter(form, center_by_name), order).build_steps(stated)


class _TaylorStepBuilder:
    def __init__(self, center: ExpansionCenter, order: int) -> None:
        self.center, self.order = center, order
        center_names = {str(leaf) for value in center.center_by_name.values() for leaf in value.free_symbols}
        self.generate_name = NameGenerator(
            {*center.form.name_generator.used_names, *center_names}
        ).generate_name
        self.cost_function = sp.Function(center.form.cost_name or self.generate_name("J", "L", "F"))
        self.polynomial_function = sp.Function(self.generate_name(f"T_{order}", f"P_{order}"))
        self.notes: list[str] = []

    def build_steps(self, stated: StatedCost) -> TaylorSteps:
        center = self.center
        variables = [center.user_symbols.get_symbol(name) for name in center.center_by_name]
        if not center.has_symbolic_array:
            variables = list(map(center.convert_to_user_symbols, center.center_by_reference))
            cost, steps = self._derive_by_partial_derivatives(variables)
        elif blocks := polynomials.build_matrix_form_derivatives(center, self.order):
            cost, steps = (
                build_cost_formula_for_display(center.form, stated),
                self._derive_by_blocks(variables, blocks),
            )
        else:
            cost, steps = (
                build_cost_formula_for_display(center.form, stated),
                self._derive_along_line(variables),
            )
        definition = DerivationStep("the cost", self.cost_function(*variables), cost, is_definition=True)
        return TaylorSteps([definition, *steps], self.notes)

    def _derive_by_partial_derivatives(
        self, variables: list[sp.Expr]
    ) -> tuple[sp.Expr, list[DerivationStep]]:
        """The cost in its scalar variables or entries, and the steps."""
        center, order, convert = self.center, self.order, self.center.convert_to_user_symbols
        cost = center.user_symbols.convert_index_formula(center.unroll_explicit_arrays(center.form.expr))
        series = polynomials.expand_series_in_each_scalar_entry(center, order)
        polynomial = self._make_polynomial_step(
            variables, polynomials.convert_series_to_polynomial_terms(center, series)
        )
        derivative_count = math.comb(len(variables) + order, order)
        if derivative_count > _MAX_LISTED_DERIVATIVE_COUNT:
            self.notes.append(f"The {derivative_count:,} derivatives at the center are too many to list.")
            return cost, [polynomial._replace(is_definition=True)]
        general_series = {}
        with contextlib.suppress(Error):  # symbolic coefficients can exceed the limit that numbers meet
            general_series = polynomials.expand_series_in_each_scalar_entry(
                center, order, is_center_generic=True
            )
        symbols = [
            variable if isinstance(variable, sp.Symbol) else _make_entry_symbol(reference)
            for variable, reference in zip(variables, center.center_by_reference, strict=True)
        ]
        point = list(map(convert, center.center_by_reference.values()))
        terms, steps = [], []
        for monomial in _list_monomials(len(variables), order):
            counts = Counter(monomial).values()
            factorial = math.prod(map(math.factorial, counts))
            at_center = self._build_partial_derivative(symbols, monomial, point)
            displacement = sp.Mul(*(variables[index] - point[index] for index in monomial))
            terms.append(TaylorTerm(at_center, sp.Tuple(*counts), displacement))
            if monomial and general_series:
                derivative = convert(factorial * general_series.get(monomial, sp.S.Zero))
                if sum(1 for _ in sp.preorder_traversal(derivative)) <= _MAX_DERIVATIVE_NODE_COUNT:
                    lhs = self._build_partial_derivative(symbols, monomial, variables)
                    steps.append(DerivationStep(_format_derivative_rule(len(monomial)), lhs, derivative))
            steps.append(
                DerivationStep(_VALUE_RULE, at_center, convert(factorial * series.get(monomial, sp.S.Zero)))
            )
        steps.sort(key=lambda step: step.rule == _VALUE_RULE)
        return cost, [self._make_formula_step(variables, terms), *steps, polynomial]

    def _derive_by_blocks(
        self, variables: list[sp.Expr], blocks: Mapping[tuple[str, ...], sp.Expr]
    ) -> list[DerivationStep]:
        """With the gradient and the Hessian in matrix notation."""
        center = self.center
        names = list(center.center_by_name)
        point = list(map(center.convert_center_to_scalar_or_matrix, names))
        symbols = {}
        for block_names, block in blocks.items():
            indices = tuple(map(names.index, block_names))
            if block.is_Matrix:
                subscripts = [variables[index] for index in indices] if len(names) > 1 else []
                symbols[block_names] = Nabla(
                    self.cost_function(*point), len(indices), *block.shape, *subscripts
                )
            else:
                symbols[block_names] = self._build_partial_derivative(
                    list(map(sp.Symbol, names)), indices, point
                )
        return [
            self._make_formula_step(variables, polynomials.list_matrix_form_terms(center, symbols)),
            *(
                DerivationStep(_VALUE_RULE, symbols[block_names], blocks[block_names])
                for block_names in blocks
            ),
            self._make_polynomial_step(variables, polynomials.list_matrix_form_terms(center, blocks)),
        ]

    def _derive_along_line(self, variables: list[sp.Expr]) -> list[DerivationStep]:
        """The term of degree k is the k-th derivative of J(a + t(x - a)) at t = 0, over k!."""
        center = self.center
        line_function = sp.Function(self.generate_name("phi", "psi", "g"))
        t = sp.Symbol(self.generate_name("t", "tau", "s"))
        points = []
        for name, variable in zip(center.center_by_name, variables, strict=True):
            origin, step = center.convert_center_to_scalar_or_matrix(name), center.build_displacement(name)
            if not variable.is_Matrix:
                points.append(origin + t * step)
            else:
                step = multiply_scalars_and_matrices(t, step)
                points.append(step if origin.is_ZeroMatrix else OrderedMatrixSum(origin, step))
        series = polynomials.expand_along_line(center, self.order)
        coefficients = [series.get((0,) * degree, sp.S.Zero) for degree in range(self.order + 1)]
        terms, steps = [], []
        for degree, coefficient in enumerate(coefficients):
            derivative = (
                sp.Subs(sp.Derivative(line_function(t), (t, degree)), t, 0) if degree else line_function(0)
            )
            terms.append(TaylorTerm(derivative, sp.Tuple(degree), sp.S.One))
            value = center.convert_to_user_symbols(math.factorial(degree) * coefficient)
            steps.append(DerivationStep(_VALUE_RULE, derivative, value))
        return [
            DerivationStep(
                "along the line from the center", line_function(t), self.cost_function(*points), True
            ),
            self._make_formula_step(variables, terms),
            *steps,
            self._make_polynomial_step(variables, map(center.convert_to_user_symbols, coefficients)),
        ]

    def _build_partial_derivative(
        self, symbols: list[sp.Symbol], monomial: Monomial, point: Sequence[sp.Expr]
    ) -> sp.Expr:
        if not monomial:
            return self.cost_function(*point)
        derivative = sp.Derivative(self.cost_function(*symbols), *(symbols[index] for index in monomial))
        return derivative if list(point) == symbols else sp.Subs(derivative, tuple(symbols), tuple(point))

    def _make_formula_step(self, variables: list[sp.Expr], terms: list[sp.Expr]) -> DerivationStep:
        return DerivationStep(_FORMULA_RULE, self.polynomial_function(*variables), SeriesSum(*terms), True)

    def _make_polynomial_step(self, variables: list[sp.Expr], terms: Iterable[sp.Expr]) -> DerivationStep:
        polynomial = SeriesSum(*(term for term in terms if term != 0))
        return DerivationStep(_POLYNOMIAL_RULE, self.polynomial_function(*variables), polynomial)


def _list_monomials(variable_count: int, order: int) -> list[Monomial]:
    return [
        monomial
        for degree in range(order + 1)
        for monomial in itertools.combinations_with_replacement(range(variable_count), degree)
    ]


def _make_entry_symbol(entry: sp.Expr) -> sp.Symbol:
    """A symbol that prints like `entry`, to differentiate by."""
    subscripts = get_subscripts(entry)
    separator = "" if all(0 <= subscript <= 9 for subscript in subscripts) else "_"
    return sp.Symbol(f"{get_reference_name(entry)}_{separator.join(map(str, subscripts))}")


def _format_derivative_rule(order: int) -> str:
    return f"{_ORDINALS[order]} derivative" if order in _ORDINALS else "higher derivatives"
