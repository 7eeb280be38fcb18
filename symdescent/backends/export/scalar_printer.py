"""Prints scalar bodies in the kernel's order of operations, with the primitives of an export target."""

import abc
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence

import sympy as sp
from sympy.functions.elementary.piecewise import ExprCondPair

from symdescent.backends.cpu.expression_printer import KernelPrinter
from symdescent.errors import Error
from symdescent.ir.primitives import Primitive, build_decomposition, get_primitive, is_evaluable_constant

HELPER_PREFIX = "compute_"  # of the function that is generated from a decomposition
_MAX_INLINE_LENGTH = 100  # characters; a longer chain of branches is bound to a variable
_MAX_STEM_LENGTH = 40


class Identifiers:
    """Maps each name to a unique identifier: the name itself, if the target accepts it."""

    def __init__(self, is_reserved: Callable[[str], bool], names: Iterable[str] = (), *, is_ascii: bool):
        self._is_reserved, self._is_ascii = is_reserved, is_ascii
        self._identifier_by_name: dict[str, str] = {}
        self._used_identifiers: set[str] = set()
        for name in sorted(names, key=lambda name: not self._is_valid(name) or is_reserved(name)):
            self(name)

    def __call__(self, name: str) -> str:
        if name not in self._identifier_by_name:
            self._identifier_by_name[name] = self.create_identifier(name)
        return self._identifier_by_name[name]

    def _is_valid(self, name: str) -> bool:
        is_portable = name.isascii() or (not self._is_ascii and unicodedata.is_normalized("NFKC", name))
        return is_portable and name.isidentifier() and not name.startswith(("_", HELPER_PREFIX))

    def create_identifier(self, name: str) -> str:
        stem = name
        if not self._is_valid(stem):
            stem = re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:_MAX_STEM_LENGTH]
            stem = stem if self._is_valid(stem) else f"v{stem}"
        suffixes = itertools.chain(["", "_"], (f"_{number}" for number in itertools.count(2)))
        identifier = next(
            candidate
            for suffix in suffixes
            if (candidate := stem + suffix) not in self._used_identifiers and not self._is_reserved(candidate)
        )
        self._used_identifiers.add(identifier)
        return identifier


class Target(abc.ABC):
    """The primitives of one language or library, and the helper functions that a file has used so far."""

    def __init__(self, templates: Mapping[sp.FunctionClass, str], definitions: Mapping[str, str]) -> None:
        self.templates = templates  # source with {0}, {1}, ... for the arguments
        self.definitions = dict(definitions)  # the source of each helper function, by name

    @abc.abstractmethod
    def format_constant(self, literal: str, like: str) -> str:
        """`literal` as an argument of a function, with the type of the variable `like`."""

    @abc.abstractmethod
    def format_helper(
        self, name: str, parameters: Sequence[str], bindings: Mapping[str, str], result: str
    ) -> str:
        """A function that assigns each of `bindings`, and returns `result`."""

    def define_helper(self, primitive: Primitive, argument_count: int) -> tuple[str, list[int]]:
        """Define a function from the decomposition. Return its name, and the arguments that it takes."""
        function_name = primitive.function.__name__
        if primitive.is_user_defined:
            raise Error(
                f"{function_name} is a registered function, whose numeric form is Python code, so it cannot "
                "be exported. Write it in terms of built-in functions, or use cost.compile()."
            )
        if primitive.decomposition is None:
            raise Error(f"{function_name} cannot be exported. Use cost.compile() for this cost.")
        parameters, body = build_decomposition(primitive, argument_count)
        positions = [index for index, parameter in enumerate(parameters) if body.has(parameter)] or [0]
        name = HELPER_PREFIX + re.sub(r"(?<=[a-z])(?=[A-Z])", "_", function_name).lower()
        if primitive.arity[0] != primitive.arity[1]:
            name += f"_{argument_count}"
        if name not in self.definitions:
            names = {parameters[position]: f"x{position}" for position in positions}
            bindings: dict[str, str] = {}

            def bind_subexpression(source: str) -> str:
                bindings[variable := f"t{len(bindings)}"] = source
                return variable

            printer = ScalarPrinter(self, names.__getitem__, None, bind_subexpression, f"x{positions[0]}")
            result = printer.format_value(body)
            self.definitions[name] = self.format_helper(name, list(names.values()), bindings, result)
        return name, positions

    def format_power(self, base: str, exponent: str) -> str | None:
        """Source for a power of parenthesised operands, or None for the kernel's function calls."""
        return None

    def collect_definitions(self, source: str) -> list[str]:
        """The definitions on which `source` depends, each after its own dependencies."""
        visited: set[str] = set()
        ordered = []

        def visit_source(text: str) -> None:
            for name in re.findall(r"(?<![\w.'\"])\w+", text):
                if name in self.definitions and name not in visited:
                    visited.add(name)
                    visit_source(self.definitions[name])
                    ordered.append(self.definitions[name])

        visit_source(source)
        return ordered


class ScalarPrinter(KernelPrinter):
    """`like` names a variable of the floating-point type of the result."""

    def __init__(
        self,
        target: Target,
        format_reference: Callable[[sp.Expr], str],
        may_be_infinite: Callable[[sp.Expr], bool] | None,
        bind_subexpression: Callable[[str], str],
        like: str = "like",
    ) -> None:
        super().__init__(format_reference, may_be_infinite, bind_subexpression)
        self._target, self._like = target, like
        self._use_counts: Counter[sp.Basic] = Counter()

    def format_value(self, expr: sp.Expr) -> str:
        """Source for `expr`. A call that occurs twice is bound to a variable."""
        self._count_uses(expr)
        return self._format_typed_argument(expr)

    def _count_uses(self, node: sp.Basic) -> None:
        self._use_counts[node] += 1
        if self._use_counts[node] == 1 and not node.is_Indexed:
            # A comparison is printed twice: as true, and as false.
            for argument in node.args * (2 if node.is_Relational else 1):
                self._count_uses(argument)

    def _format_uncached(self, expr: sp.Expr) -> str:
        source = super()._format_uncached(expr)
        is_shared_call = expr.is_Function and self._use_counts[expr] > 1 and not is_evaluable_constant(expr)
        return self.bind_subexpression(source) if is_shared_call else source

    def _format_typed_argument(self, expr: sp.Expr) -> str:
        source = self._print(expr)
        return self._target.format_constant(source, self._like) if is_evaluable_constant(expr) else source

    def emptyPrinter(self, call: sp.Expr) -> str:
        primitive, template = get_primitive(call), self._target.templates.get(call.func)
        if primitive.needs_binary_decomposition(len(call.args)):
            parameters, body = build_decomposition(primitive, len(call.args))
            operands = dict(zip(parameters, map(self._format_typed_argument, call.args), strict=True))
            tree = ScalarPrinter(
                self._target, operands.__getitem__, None, self.bind_subexpression, self._like
            )
            return tree._print(body)
        if template is None:
            name, positions = self._target.define_helper(primitive, len(call.args))
            return f"{name}({', '.join(self._format_typed_argument(call.args[k]) for k in positions)})"
        is_numeric = all(map(is_evaluable_constant, call.args))
        arguments = (
            self._format_typed_argument(argument)
            if re.search(rf"(\w\(|, )\{{{index}\}}[,)]", template)
            else f"({self._format_typed_argument(argument)})"
            if is_numeric
            else self._format_parenthesized_operand(argument)
            for index, argument in enumerate(call.args)
        )
        return template.format(*arguments, like=self._like)

    def _format_power(self, base: sp.Expr, exponent: sp.Expr) -> str:
        if exponent in (1, sp.S.Half) or (exponent == 2 and base.func is sp.sech):
            return super()._format_power(base, exponent)
        operands = self._print(base), str(exponent) if exponent.is_Integer else self._print(exponent)
        return self._target.format_power(*operands) or super()._format_power(base, exponent)

    def _format_piecewise_branches(self, branches: Sequence[ExprCondPair]) -> str:
        source, is_literal = "nan", True
        for value, condition in (branch.args for branch in reversed(branches)):
            if condition is sp.true:
                source, is_literal = self._format_parenthesized_operand(value), is_evaluable_constant(value)
                continue
            if len(source) > _MAX_INLINE_LENGTH:
                source = self.bind_subexpression(source)
            if_true = self._format_typed_argument(value) if is_literal else self._print(value)
            is_true, is_false = (self._format_condition(condition, expected) for expected in (True, False))
            source, is_literal = f"select_branch({is_true}, {if_true}, {is_false}, {source})", False
        return self._target.format_constant(source, self._like) if is_literal else source

    def _format_condition(self, condition: sp.Basic, expected: bool) -> str:
        if isinstance(condition, sp.logic.boolalg.BooleanAtom):
            return f"({self._format_typed_argument(sp.Integer(bool(condition) == expected))} > 0.0)"
        return super()._format_condition(condition, expected)
