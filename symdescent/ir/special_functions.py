"""Functions that SymPy lacks. Each stands for a formula that is unstable in float64 as written.

A `SpecialFunction` appears in the gradients that users see, so it prints, evaluates, differentiates and
lambdifies like any SymPy function, and `doit()` expands its definition. A `KernelOnlyFunction` does not.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar

import mpmath
import sympy as sp
from sympy.printing.precedence import PRECEDENCE
from sympy.printing.pretty.stringpict import prettyForm
from sympy.printing.printer import Printer
lazy import numpy as np
lazy from numpy.typing import ArrayLike

lazy from symdescent.ir.code_templates import format_array_call, format_c_call

# Up to this count, argument partial derivative of logaddexp is a sigmoid: accurate, but quadratic in size.
MAX_PAIRWISE_LOGADDEXP_TERMS = 6
_GUARD_BIT_COUNT = 30  # extra working precision, so that the result is correctly rounded


class SpecialFunction(sp.Function):
    text_name: ClassVar[str]
    printed_symbols: ClassVar[tuple[str, str] | None] = None  # LaTeX and Unicode, if not `text_name`
    definition: ClassVar[Callable[..., sp.Expr]]
    compute_partials: ClassVar[Callable[..., Sequence[sp.Expr]]]
    evaluate_precisely: ClassVar[Callable[..., mpmath.mpf]]  # without cancellation

    @classmethod
    def eval(cls, *arguments: sp.Expr) -> sp.Expr | None:
        return cls.definition(*arguments) if all(argument.is_Rational for argument in arguments) else None

    @classmethod
    def _imp_(cls, *arguments: ArrayLike) -> ArrayLike:
        """The numeric implementation that `lambdify` calls."""
        return np.vectorize(cls._evaluate_as_float, otypes=[float])(*arguments)[()]

    @classmethod
    def _evaluate_as_float(cls, *arguments: float) -> float:
        with mpmath.workprec(mpmath.fp.prec + _GUARD_BIT_COUNT):
            value = mpmath.mpmathify(cls.evaluate_precisely(*map(mpmath.mpf, map(float, arguments))))
            return float("nan") if value.imag else float(value.real)

    def fdiff(self, argindex: int = 1) -> sp.Expr:
        return type(self).compute_partials(*self.args)[argindex - 1]

    def doit(self, **hints: object) -> sp.Expr:
        return type(self).definition(*(argument.doit(**hints) for argument in self.args))

    def _eval_expand_func(self, **hints: object) -> sp.Expr:
        return type(self).definition(*self.args)

    def _eval_rewrite(self, rule: object, args: tuple[sp.Expr, ...], **hints: object) -> sp.Expr:
        return type(self).definition(*args).rewrite(rule)

    def _eval_evalf(self, prec: int) -> sp.Expr | None:
        if not all(argument.is_number for argument in self.args):
            return None
        with mpmath.workprec(prec + _GUARD_BIT_COUNT):
            value = type(self).evaluate_precisely(
                *(argument._to_mpmath(prec + _GUARD_BIT_COUNT) for argument in self.args)
            )
            return sp.Expr._from_mpmath(mpmath.mpmathify(value), prec)

    def _ccode(self, printer: Printer) -> str:
        return format_c_call(self.text_name, self.args, printer)

    def _jaxcode(self, printer: Printer) -> str:
        return format_array_call(self.text_name, self.args, printer, "jax.numpy", "jax.scipy.special")

    def _torchcode(self, printer: Printer) -> str:
        return format_array_call(self.text_name, self.args, printer, "torch", "torch.special")

    def _sympystr(self, printer: Printer) -> str:
        return f"{self.text_name}({printer.stringify(self.args, ', ')})"

    def _pretty(self, printer: Printer) -> prettyForm:
        name = self.printed_symbols[1] if self.printed_symbols and printer._use_unicode else self.text_name
        return printer._helper_print_function(self.func, self.args, func_name=name)

    def _latex(self, printer: Printer, exp: str | None = None) -> str:
        name = self.printed_symbols[0] if self.printed_symbols else rf"\operatorname{{{self.text_name}}}"
        text = rf"{name}\left({', '.join(map(printer._print, self.args))}\right)"
        return text if exp is None else f"{text}^{{{exp}}}"


class ExpandedPrintFunction(SpecialFunction):
    """A function with no conventional name, which prints as its definition."""

    def _sympystr(self, printer: Printer) -> str:
        return printer.parenthesize(self._eval_expand_func(), PRECEDENCE["Mul"])

    def _pretty(self, printer: Printer) -> prettyForm:
        return printer._print(sp.UnevaluatedExpr(self._eval_expand_func()))

    def _latex(self, printer: Printer, exp: str | None = None) -> str:
        if exp is None:
            return printer.parenthesize(self._eval_expand_func(), PRECEDENCE["Mul"], strict=True)
        return rf"\left({printer._print(self._eval_expand_func())}\right)^{{{exp}}}"


class Softplus(SpecialFunction):
    text_name = "softplus"
    compute_partials = staticmethod(lambda z: [Sigmoid(z)])
    definition = staticmethod(lambda z: sp.log(1 + sp.exp(z)))
    evaluate_precisely = staticmethod(lambda z: mpmath.log1p(mpmath.exp(z)))


class Sigmoid(SpecialFunction):
    text_name, printed_symbols = "sigmoid", (r"\sigma", "σ")
    compute_partials = staticmethod(lambda z: [Sigmoid(z) * Sigmoid(-z)])
    definition = staticmethod(lambda z: 1 / (1 + sp.exp(-z)))
    evaluate_precisely = staticmethod(lambda z: 1 / (1 + mpmath.exp(-z)))


class Log1p(SpecialFunction):
    text_name = "log1p"
    compute_partials = staticmethod(lambda x: [1 / (1 + x)])
    definition = staticmethod(lambda x: sp.log(1 + x))
    evaluate_precisely = staticmethod(mpmath.log1p)


class Expm1(SpecialFunction):
    text_name = "expm1"
    compute_partials = staticmethod(lambda x: [sp.exp(x)])
    definition = staticmethod(lambda x: sp.exp(x) - 1)
    evaluate_precisely = staticmethod(mpmath.expm1)


class Log1mExp(SpecialFunction):
    text_name = "log1mexp"
    compute_partials = staticmethod(lambda x: [-1 / Expm1(-x)])
    definition = staticmethod(lambda x: sp.log(1 - sp.exp(x)))
    evaluate_precisely = staticmethod(
        lambda x: mpmath.log1p(-mpmath.exp(x)) if x < -1 else mpmath.log(-mpmath.expm1(x))
    )


class LogCosh(SpecialFunction):
    text_name = "logcosh"
    compute_partials = staticmethod(lambda x: [sp.tanh(x)])
    definition = staticmethod(lambda x: sp.log(sp.cosh(x)))
    evaluate_precisely = staticmethod(lambda x: mpmath.log1p(2 * mpmath.sinh(x / 2) ** 2))


class LogAddExp(SpecialFunction):
    text_name = "logaddexp"
    definition = staticmethod(lambda *terms: sp.log(sp.Add(*map(sp.exp, terms))))

    @staticmethod
    def compute_partials(*terms: sp.Expr) -> list[sp.Expr]:
        if len(terms) > MAX_PAIRWISE_LOGADDEXP_TERMS:
            value = LogAddExp(*terms)
            return [sp.exp(term - value, evaluate=False) for term in terms]
        partials = []
        for index, term in enumerate(terms):
            others = terms[:index] + terms[index + 1 :]
            partials.append(Sigmoid(term - (LogAddExp(*others) if len(others) > 1 else others[0])))
        return partials

    @staticmethod
    def evaluate_precisely(*terms: mpmath.mpf) -> mpmath.mpf:
        *others, maximum = sorted(terms)
        return maximum + mpmath.log1p(mpmath.fsum(mpmath.exp(term - maximum) for term in others))


class Hypot(SpecialFunction):
    text_name = "hypot"
    compute_partials = staticmethod(lambda *sides: [side / Hypot(*sides) for side in sides])
    definition = staticmethod(lambda *sides: sp.sqrt(sp.Add(*(side**2 for side in sides))))
    evaluate_precisely = staticmethod(lambda *sides: mpmath.norm(sides))


class XLogX(SpecialFunction):
    text_name = "xlogx"
    compute_partials = staticmethod(lambda x: [sp.log(x) + 1])
    definition = staticmethod(lambda x: x if x == 0 else x * sp.log(x))
    evaluate_precisely = staticmethod(lambda x: x and x * mpmath.log(x))


class XLogY(SpecialFunction):
    text_name = "xlogy"
    compute_partials = staticmethod(lambda x, y: [sp.log(y), x / y])
    definition = staticmethod(lambda x, y: x if x == 0 else x * sp.log(y))
    evaluate_precisely = staticmethod(lambda x, y: x and x * mpmath.log(y))


class LogNormalCdf(SpecialFunction):
    text_name, printed_symbols = "log_ndtr", (r"\log \Phi", "logΦ")
    compute_partials = staticmethod(lambda z: [InverseMills(z)])
    definition = staticmethod(lambda z: sp.log(sp.erfc(-z / sp.sqrt(2)) / 2))
    evaluate_precisely = staticmethod(
        lambda z: mpmath.log1p(-mpmath.ncdf(-z)) if z > 0 else mpmath.log(mpmath.ncdf(z))
    )


class InverseMills(SpecialFunction):
    """The inverse Mills ratio: the normal density divided by the normal distribution function."""

    text_name, printed_symbols = "inverse_mills", (r"\frac{\varphi}{\Phi}", "(φ/Φ)")
    compute_partials = staticmethod(lambda z: [-InverseMills(z) * MillsGap(z)])
    definition = staticmethod(lambda z: sp.sqrt(2 / sp.pi) * sp.exp(-(z**2) / 2) / sp.erfc(-z / sp.sqrt(2)))

    @staticmethod
    def evaluate_precisely(z: mpmath.mpf) -> mpmath.mpf:
        with mpmath.extraprec(4 * max(mpmath.mag(z), 0) if mpmath.isfinite(z) else 0):
            return mpmath.npdf(z) / mpmath.ncdf(z)


class MillsGap(ExpandedPrintFunction):
    """z + φ(z)/Φ(z), whose terms cancel in the left tail."""

    text_name = "mills_gap"
    compute_partials = staticmethod(lambda z: [1 - InverseMills(z) * MillsGap(z)])
    definition = staticmethod(lambda z: z + InverseMills(z))

    @staticmethod
    def evaluate_precisely(z: mpmath.mpf) -> mpmath.mpf:
        with mpmath.extraprec(2 * max(mpmath.mag(z), 0) if mpmath.isfinite(z) else 0):
            return z + InverseMills.evaluate_precisely(z)


class KernelOnlyFunction(sp.Function):
    """A function that only stability transforms and smoothing insert. Its decomposition defines it."""

    is_number = False  # SymPy cannot evaluate it


class CrossEntropy(KernelOnlyFunction):
    """`CrossEntropy(z, y)` is softplus(z) - y*z."""


class SigmoidResidual(KernelOnlyFunction):
    """`SigmoidResidual(z, y)` is sigmoid(z) - y."""


class StableHypot(KernelOnlyFunction):
    """hypot(a, b), with second derivatives that are free of cancellation."""


class DirectionCosine(KernelOnlyFunction):
    """`DirectionCosine(a, b)` is a / hypot(a, b), and 0 at the origin."""


class ZeroSafeProduct(KernelOnlyFunction):
    """A product in which 0 cancels an infinite factor."""


class SmoothedMax(KernelOnlyFunction):
    """`SmoothedMax(a, b, μ, y, offset)` is max(a, b) with width μ and multiplier y, plus offset·μ/4."""


class SmoothedAbs(KernelOnlyFunction):
    """`SmoothedAbs(u, μ, y, offset)` is |u| with smoothing width μ and multiplier y, plus offset·μ/2."""


class HuberOfSqrt(KernelOnlyFunction):
    """s/2 where s is at most 1, and √s - 1/2 beyond."""


class IsZero(KernelOnlyFunction):
    """1 at 0, and 0 elsewhere."""


class LogAbs(KernelOnlyFunction):
    """log |x|."""


class LogAbsGamma(KernelOnlyFunction):
    """log |gamma(x)|."""


class GammaSign(KernelOnlyFunction):
    """The sign of gamma(x)."""


class PowerSign(KernelOnlyFunction):
    """`PowerSign(x, p)` is the sign of x**p: 1 where x is 0, and NaN where the power is not real."""


class FiniteMaxShift(KernelOnlyFunction):
    """The maximum, clamped to be finite. It is a constant for differentiation, as the shift cancels."""


class ApproximateLogAbs(KernelOnlyFunction):
    """log |x| to within log 2, clamped to about ±693."""


class PowerOfTwoScale(KernelOnlyFunction):
    """A power of two near the largest |argument|. It is a constant for differentiation."""


class OpaqueQuotient(KernelOnlyFunction):
    """x / scale, which SymPy cannot expand or cancel. The scale is a constant for differentiation."""


class OpaqueSum(KernelOnlyFunction):
    """a + b, where a and b are argument rounded before the addition."""


class Select(KernelOnlyFunction):
    """`Select(flag, a, b)` is a where the flag is 1, and b where it is 0."""

    @classmethod
    def eval(cls, flag: sp.Expr, a: sp.Expr, b: sp.Expr) -> sp.Expr | None:
        return a if flag == 1 or a == b else b if flag == 0 else None


class ShiftCorrection(KernelOnlyFunction):
    """exp(a - x) - 1, where the constant a is the current value of x: 0, with a nonzero derivative."""


class LogNearOne(KernelOnlyFunction):
    """`LogNearOne(x, s)` is log(s), where x is s - 1 without the rounding error of s."""


class SoftmaxResidual(KernelOnlyFunction):
    """`SoftmaxResidual(x, a, b, y)` is x/(a + b) - y, accurate for a tiny b where x = y*a."""


class NanDerivativeMarker(KernelOnlyFunction):
    """`NanDerivativeMarker(x, order)` is 0. Its derivatives in x are 0 below `order`, and NaN from there."""
