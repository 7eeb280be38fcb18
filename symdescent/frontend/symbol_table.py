"""The symbol table: the names in the stated expressions, and what the notation determines about them."""

import re
from collections.abc import Collection, Iterator, Mapping

import sympy as sp
from sympy.matrices.expressions.matexpr import MatrixElement

from symdescent.errors import Error
from symdescent.frontend.axis_extents import (
    SymbolLabel,
    get_limits_outermost_first,
    get_symbol_label,
    lower_index_expression,
)
from symdescent.frontend.definitions import CostStatement
from symdescent.frontend.matrix_powers import expand_matrix_powers
from symdescent.frontend.notation import (
    ALL_AXES,
    Aggregate,
    Element,
    MatrixProduct,
    NormOf,
    Transposed,
    is_number,
)
from symdescent.frontend.shape_inference import Shape, iterate_elementwise_symbols
from symdescent.ir.index_form import find_referenced_names

Fact = tuple[str, bool]  # one of SymPy's assumptions, such as ("positive", True)
COST_OUTPUT_NAME = "cost"


def make_natural_sort_key(name: str) -> list[int | str]:
    """A sort key that puts w2 before w10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


class SymbolTable:
    """The names of one scalar cost, or of several named outputs of any shape that share names and sizes."""

    def __init__(
        self,
        source: sp.Basic | Mapping[str, sp.Basic],
        shapes: Mapping[str, Shape],
        array_names: Collection[str] = (),
        *,
        is_parsed: bool = False,
        statement: CostStatement | None = None,
    ) -> None:
        """`source` is a cost, or the outputs by name. `array_names` are known to have axes."""
        self.source = source
        self.statement = statement  # of a cost: its name, its variables and its definitions
        self.is_cost = not isinstance(source, Mapping)
        outputs = source if isinstance(source, Mapping) else {COST_OUTPUT_NAME: source}
        self.outputs = {name: expand_matrix_powers(expr) for name, expr in outputs.items()}
        self.expr: sp.Basic = (
            self.outputs[COST_OUTPUT_NAME] if self.is_cost else sp.Tuple(*self.outputs.values())
        )
        self.user_shapes = shapes
        self.is_parsed = is_parsed  # from text, where e^x is a likely mistake for exp(x)
        self.original_symbols: dict[str, sp.Basic] = {}  # the user's own symbol for each free name
        self.assumptions: dict[str, frozenset[Fact]] = {}  # of the names that have any
        self.declared_shapes = dict(shapes)
        self.matrix_symbol_names: set[str] = set()  # MatrixSymbols, whose entries count from 0
        self.ranks: dict[str, int] = {}  # from the number of subscripts
        self.unsubscripted_names: set[str] = set()  # plain symbols
        self.size_names: set[str] = set().union(
            *(find_referenced_names(sp.Tuple(*shape)) for shape in shapes.values())
        )
        self.length_names = set(self.size_names)  # the sizes in a shape or a limit, not only in subscripts
        self.index_array_names: set[str] = set()  # arrays that occur in subscripts or limits
        self.aggregates: list[Aggregate] = []
        self.matrix_products: list[MatrixProduct] = []
        self.power_base_names: set[str] = set()  # names raised to a symbolic power
        self._visited: set[tuple[sp.Basic, frozenset[SymbolLabel]]] = set()
        self._collect_symbols(self.expr, frozenset())
        if unused := [name for name in shapes if name not in self.original_symbols]:
            raise Error(f"shapes gives {unused[0]}, which is not in the cost.")
        # A subscript that no sum binds is a scalar, or else an index array with an entry for each row.
        self.index_column_names = frozenset(
            name for name in self.size_names - self.length_names if name in array_names or shapes.get(name)
        )
        self.size_names -= self.index_column_names
        self.index_array_names |= self.index_column_names
        self.names = sorted(self.original_symbols.keys() - self.size_names, key=make_natural_sort_key)
        has_columns = any(
            next(iterate_elementwise_symbols(aggregate.args[0]), None) is not None
            for aggregate in self.aggregates
        )
        self.is_scalar = not (
            has_columns or self.matrix_products or self.ranks or any(self.declared_shapes.values())
        )
        self._plain_left_factors = {
            _get_sole_symbol_name(left)
            for left in (product.args[0] for product in self.matrix_products)
            if left.is_Symbol or isinstance(left, Transposed) and left.args[0].is_Symbol
        }
        self.left_factor_names = {_get_sole_symbol_name(product.args[0]) for product in self.matrix_products}

    def reject_unknown_or_size_parameters(self, names: Collection[str]) -> None:
        for name in names:
            if name in self.size_names or name in self.index_array_names:
                raise Error(f"{name} is a size or a subscript, so it cannot be a parameter.")
            if name not in self.original_symbols:
                raise Error(
                    f"The parameter {name} is not in the cost, whose symbols are {', '.join(self.names)}."
                )

    def infer_value_rank(self, name: str, shape: tuple[int, ...]) -> int:
        """The number of axes of a value. An (n, 1) column is a vector, except on the left of @."""
        return 1 if shape[1:] == (1,) and name not in self._plain_left_factors else len(shape)

    def list_ranks_by_likelihood(
        self, unknown_names: Collection[str], parameters: Collection[str]
    ) -> dict[str, tuple[int, ...]]:
        """The ranks that the notation allows for some of `unknown_names`, the likeliest first."""
        choices: dict[str, tuple[int, ...]] = {}
        right_factor_names = {
            _get_sole_symbol_name(product.args[1])
            for product in self.matrix_products
            if not product.args[1].has(Transposed)
        }
        nested_products = {
            nested
            for outer in self._iterate_likely_matrix_operands()
            for nested in outer.atoms(MatrixProduct)
        }
        for product in self.matrix_products:
            for side, operand in enumerate(product.args):
                if (name := _get_sole_symbol_name(operand)) in unknown_names:
                    suggests_matrix = (
                        name[0].isupper() or product in nested_products or operand.has(Transposed)
                    )
                    is_matrix = (
                        suggests_matrix if side else name not in right_factor_names or name[0].isupper()
                    ) and not (side and name in self.left_factor_names and name[0].islower())
                    choices.setdefault(name, (2, 1) if is_matrix else (1, 2))
        for symbol in iterate_elementwise_symbols(self.expr):
            if symbol.name in unknown_names:
                choices.setdefault(symbol.name, (0,))
        for name in parameters:
            if name in unknown_names and name not in choices:
                choices[name] = (self._infer_parameter_rank(name),)
        # In X @ (w/s), the operand's only parameter is an array if the product does not fit with a scalar.
        for operand in (operand for product in self.matrix_products for operand in product.args):
            names = {symbol.name for symbol in iterate_elementwise_symbols(operand)}.intersection(parameters)
            if len(names) == 1 and choices.get(name := names.pop()) == (0,):
                del choices[name]
                choices = {name: (0, 2, 1) if name[0].isupper() else (0, 1)} | choices  # varies slowest
        return choices

    def _iterate_likely_matrix_operands(self) -> Iterator[sp.Basic]:
        yield from (product.args[0] for product in self.matrix_products)
        yield from (aggregate.args[0] for aggregate in self.aggregates if aggregate.args[1] != ALL_AXES)

    def _infer_parameter_rank(self, name: str) -> int:
        """1 or 2 if `name` is the only symbol of an aggregate, as in a penalty. Otherwise 0."""
        enclosing = [
            aggregate
            for aggregate in self.aggregates
            if any(symbol.name == name for symbol in iterate_elementwise_symbols(aggregate.args[0]))
        ]
        exclusive = [
            aggregate
            for aggregate in enclosing
            if list(SymbolTable(aggregate.args[0], {}).original_symbols) == [name]
        ]
        if exclusive and len(exclusive) < len(enclosing) and not isinstance(exclusive[0], NormOf):
            raise Error(
                f"{name} could be a number or a vector in {exclusive[0]}. For a vector, give its shape "
                "or an array as its start. For a number on each of n rows, multiply by n instead of summing."
            )
        return 0 if not exclusive else 1 if exclusive[0].args[1] == ALL_AXES else 2

    def _collect_symbols(self, expr: sp.Basic, bound_labels: frozenset[SymbolLabel]) -> None:
        if (expr, bound_labels) in self._visited:
            return
        self._visited.add((expr, bound_labels))
        parts = expr.args
        if isinstance(expr, sp.Symbol | sp.Idx):
            if get_symbol_label(expr) not in bound_labels:
                self.original_symbols.setdefault(expr.name, expr)
                self.unsubscripted_names.add(expr.name)
                self._record_assumptions(expr)
            return
        if isinstance(expr, sp.MatrixSymbol | sp.IndexedBase):
            self._record_array_symbol_and_shape(expr)
            return
        if isinstance(expr, sp.Sum | sp.Product):
            for index, *span in get_limits_outermost_first(expr):
                self._record_size_and_index_array_names(span, bound_labels)
                bound_labels |= {get_symbol_label(index)}
            parts = [expr.function]
        elif isinstance(expr, sp.Lambda):
            bound_labels, parts = bound_labels | set(map(get_symbol_label, expr.variables)), [expr.expr]
        elif isinstance(expr, sp.Indexed | MatrixElement | Element):
            self._record_size_and_index_array_names(expr.args[1:], bound_labels, are_subscripts=True)
            parts = expr.args[:1]
            if expr.is_Indexed and self.ranks.setdefault(expr.base.name, expr.rank) != expr.rank:
                raise Error(
                    f"{expr.base.name} has {expr.rank} subscripts in {expr}, and another number elsewhere."
                )
        elif isinstance(expr, sp.MatrixExpr) and all(size.is_Atom for size in parts):
            self._record_size_and_index_array_names(parts, bound_labels)
        elif isinstance(expr, Aggregate):
            self.aggregates.append(expr)
        elif isinstance(expr, MatrixProduct):
            self.matrix_products.append(expr)
        elif expr.is_Pow and expr.base.is_Symbol and not is_number(expr.exp):
            self.power_base_names.add(expr.base.name)
        for part in parts:
            self._collect_symbols(part, bound_labels)

    def _record_assumptions(self, symbol: sp.Basic) -> None:
        """Symbols that share a name share a value, which must satisfy the assumptions of all of them."""
        facts = dict(symbol.assumptions0)
        if facts.pop("commutative", False) and facts:
            self.assumptions[symbol.name] = self.assumptions.get(symbol.name, frozenset()).union(
                facts.items()
            )

    def _record_array_symbol_and_shape(self, array: sp.MatrixSymbol | sp.IndexedBase) -> None:
        self.original_symbols[array.name] = array
        self._record_assumptions(array)
        if isinstance(array, sp.MatrixSymbol):
            self.matrix_symbol_names.add(array.name)
        if array.shape is not None:
            self._record_size_and_index_array_names(array.shape, frozenset())
            shape = tuple(lower_index_expression(size) for size in array.shape)
            if self.declared_shapes.setdefault(array.name, shape) != shape:
                raise Error(f"{array.name} has two shapes: {self.declared_shapes[array.name]} and {shape}.")

    def _record_size_and_index_array_names(
        self, parts: Collection[sp.Basic], bound_labels: frozenset[SymbolLabel], are_subscripts: bool = False
    ) -> None:
        """Subscripts, limits and lengths, in which every free scalar is a size."""
        for part in parts:
            self._collect_symbols(part, bound_labels)
            lowered = lower_index_expression(part, dict.fromkeys(bound_labels, sp.Dummy(integer=True)))
            arrays = {entry.base.name for entry in lowered.atoms(sp.Indexed)}
            self.index_array_names |= arrays
            self.size_names |= find_referenced_names(lowered) - arrays
            self.length_names |= set() if are_subscripts else find_referenced_names(lowered)


def _get_sole_symbol_name(expr: sp.Basic) -> str:
    """The only name that gives `expr` its shape, as w in w, w.T, abs(w) or 2*w^2. Empty if there is none."""
    symbols = expr.atoms(sp.Symbol)
    if len(symbols) != 1 or expr.has(Aggregate, MatrixProduct, Element, sp.Indexed, sp.MatrixExpr):
        return ""
    return symbols.pop().name
