"""Makes a returned derivative print correctly in `sympy.lambdify`, without changing SymPy's classes.

A printer first asks a node to print itself. So each outermost matrix, sum and array entry becomes an instance
of a subclass that does, and that otherwise equals, hashes and prints like the plain node.
"""

import functools
from typing import ClassVar

import sympy as sp
from sympy.core.operations import LatticeOp
from sympy.matrices.expressions.matexpr import MatrixElement
from sympy.printing.printer import Printer

from symdescent.derivation.nodes import InnerProduct, Norm
from symdescent.frontend.numpy_printer import format_array_expression
from symdescent.ir.index_form import IndexForm

# The first index along each axis, by array name. An entry has its own, which survive a renaming of the array.
type FirstIndices = tuple[tuple[str, tuple[int, ...]], ...]

_ARRAY_NODE_TYPES = (sp.MatrixExpr, MatrixElement, sp.Sum, sp.Product, InnerProduct, Norm)


class _LambdifiableNode(sp.Basic):
    plain_class: ClassVar[type[sp.Basic]]
    first_indices: ClassVar[FirstIndices]

    @property
    def args(self) -> tuple[sp.Basic, ...]:
        return self._args  # `And` and `Or` would look theirs up in a cache, which may hold plain nodes

    @property  # type: ignore[misc]
    def __class__(self) -> type[sp.Basic]:
        return self.plain_class  # `subs` replaces a node only if its `__class__` is that of the pattern

    @property
    def func(self) -> type[sp.Basic]:
        return type(self)

    def convert_to_plain_node(self) -> sp.Basic:
        return _copy_node(self, self.plain_class, self.args)

    def __eq__(self, other: object) -> bool:
        plain_other = other.convert_to_plain_node() if isinstance(other, _LambdifiableNode) else other
        return bool(self.convert_to_plain_node() == plain_other)

    def __hash__(self) -> int:
        if self._mhash is None:
            self._mhash: int | None = hash(self.convert_to_plain_node())
        return self._mhash

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _convert_node, (self.convert_to_plain_node(), self.first_indices)

    def _numpycode(self, printer: Printer) -> str:
        return format_array_expression(self, printer)


@functools.cache
def _create_subclass(plain_class: type[sp.Basic], first_indices: FirstIndices) -> type[sp.Basic]:
    # Printers and SymPy's order of terms depend on the class name.
    attributes = {
        "plain_class": plain_class,
        "first_indices": first_indices,
        "__module__": plain_class.__module__,
    }
    overrides = ("args", "func", "__class__", "__eq__", "__hash__", "__reduce_ex__", "_numpycode")
    attributes |= {name: vars(_LambdifiableNode)[name] for name in overrides}
    return type(plain_class.__name__, (plain_class, _LambdifiableNode), attributes)


def _copy_node(node: sp.Basic, node_class: type[sp.Basic], arguments: tuple[sp.Basic, ...]) -> sp.Basic:
    """Bypass the constructor, whose cache may return an equal node of another class."""
    copy = sp.Basic.__new__(node_class, *arguments)
    if hasattr(copy, "__dict__"):
        vars(copy).update(getattr(node, "__dict__", {}))
    if isinstance(node, LatticeOp):
        copy._argset = frozenset(arguments)
    elif not node.is_Matrix and isinstance(node, sp.Add | sp.Mul | sp.Pow | sp.Sum | sp.Product):
        copy.is_commutative = node.is_commutative
    if node.is_Indexed:
        copy._assumptions = node._assumptions
    return copy


def _convert_node(node: sp.Basic, first_indices: FirstIndices) -> sp.Basic:
    return _copy_node(
        node, _create_subclass(getattr(node, "plain_class", node.__class__), first_indices), node._args
    )


def make_lambdifiable[T](result: T, form: IndexForm) -> T:
    """`result`, an expression or a container of them in the symbols of `form`, as an equal object."""
    first_indices = tuple(
        (name, tuple(first for first, _ in array.axes))
        for name, array in form.arrays.items()
        if any(first != 0 for first, _ in array.axes)
    )

    @functools.cache
    def convert_expression(node: sp.Basic, is_outermost: bool) -> sp.Basic:
        if not node.args or isinstance(node, sp.IndexedBase | sp.MatrixSymbol | sp.Derivative | sp.Subs):
            return node
        if isinstance(node, sp.MatrixBase):
            return convert_result(node)
        is_array_node = isinstance(node, _ARRAY_NODE_TYPES)
        arguments = tuple(
            convert_expression(child, is_outermost and not is_array_node) for child in node.args
        )
        is_changed = any(new is not old for new, old in zip(arguments, node.args, strict=True))
        converted = _copy_node(node, type(node), arguments) if is_changed else node
        if node.is_Indexed:
            return _convert_node(
                converted, tuple(pair for pair in first_indices if pair[0] == node.base.name)
            )
        if (is_array_node and is_outermost) or (is_changed and isinstance(node, sp.And | sp.Or)):
            return _convert_node(converted, first_indices)
        return converted

    def convert_result[R](value: R) -> R:
        if isinstance(value, dict):
            return type(value)({name: convert_result(block) for name, block in value.items()})
        if isinstance(value, sp.MatrixBase):
            return value.applyfunc(convert_result)
        return convert_expression(value, True)

    return convert_result(result) if any(array.axes for array in form.arrays.values()) else result
