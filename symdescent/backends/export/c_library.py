"""The primitives and the helper functions of the C target."""

import re

import sympy as sp

from symdescent.ir import special_functions as special

_DIRECT_FUNCTION_NAMES = "exp log floor sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc"
TEMPLATES: dict[sp.FunctionClass, str] = {
    **{getattr(sp, name): f"{name}({{0}})" for name in _DIRECT_FUNCTION_NAMES.split()},
    special.Expm1: "expm1({0})",
    special.Log1p: "log1p({0})",
    sp.Abs: "fabs({0})",
    sp.Mod: "floor_modulo({0}, {1})",
    sp.atan2: "atan2({0} + 0.0, {1})",  # the sum turns -0.0 into 0.0
    sp.gamma: "tgamma({0})",
    special.LogAbsGamma: "lgamma({0})",
    sp.polygamma: "polygamma({0}, {1})",
    sp.Max: "select_max({0}, {1})",
    special.Hypot: "hypot({0}, {1})",
    special.ZeroSafeProduct: "multiply_pair({0}, {1})",
    special.OpaqueSum: "({0} + {1})",
    special.OpaqueQuotient: "({0} / {1})",
    # As in a kernel, NaN compares unequal.
    sp.KroneckerDelta: "({0} == {1} ? 1.0 : 0.0)",
    special.IsZero: "({0} == 0.0 ? 1.0 : 0.0)",
    special.Select: "({0} == 0.0 ? {2} : {1})",
}

# Blank lines separate the definitions.
_SOURCE = r"""
static double square(double x) { return x * x; }

static double cube(double x) { return x * x * x; }

static double integer_power(double x, int exponent) { return pow(x, exponent); }

static double power(double x, double exponent) { return pow(x, exponent); }

static double sech_squared(double x) { return square(1.0 / cosh(x)); }

static double select_max(double a, double b) { return a > b || isnan(a) ? a : b; }

static double select_branch(int is_true, double if_true, int is_false, double if_false) {
    return is_true ? if_true : is_false ? if_false : NAN;  // a comparison with NaN is neither
}

static double multiply_pair(double a, double b) {
    return (a == 0.0 && isinf(b)) || (b == 0.0 && isinf(a)) ? 0.0 : a * b;  // in the chain rule, 0 * inf is 0
}

static double multiply_factors(const double *factors, size_t count) {
    double product = factors[0];
    for (size_t k = 1; k < count; k++) product = multiply_pair(product, factors[k]);
    return product;
}

#define zero_safe_product(...) \
    multiply_factors((const double[]){__VA_ARGS__}, sizeof((const double[]){__VA_ARGS__}) / sizeof(double))

static double floor_modulo(double a, double b) {
    const double rest = fmod(a, b);
    return rest != 0.0 && (rest < 0.0) != (b < 0.0) ? rest + b : rest;
}

static double polygamma(double order, double x) {
    // A recurrence raises x to 20, where the asymptotic series has converged (DLMF 5.11.2 and 5.15.9).
    static const double bernoulli[] = {1. / 6, -1. / 30, 1. / 42, -1. / 30, 5. / 66, -691. / 2730, 7. / 6};
    const double s = order + 1.0, parity = fmod(s, 2.0) == 0.0 ? 1.0 : -1.0, scale = parity * tgamma(s);
    if (x <= -20.0) {  // the sum over all integers k of (x + k)^-s has period 1
        const double fraction = x - floor(x);
        const double difference = polygamma(order, 1.0 - fraction) - polygamma(order, 1.0 - x);
        return polygamma(order, fraction) + parity * difference;
    }
    double sum = 0.0;
    for (; x < 20.0; x += 1.0) sum += pow(x, -s);
    sum += (order == 0.0 ? -log(x) : pow(x, -order) / order) + pow(x, -s) / 2.0;
    double factor = s * pow(x, -s - 1.0) / 2.0;
    for (int k = 1; k <= 7; k++) {
        sum += bernoulli[k - 1] * factor;
        factor *= (s + 2 * k - 1) * (s + 2 * k) / ((2 * k + 1) * (2 * k + 2) * x * x);
    }
    return scale * sum;
}

static int64_t min_index(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t max_index(int64_t a, int64_t b) { return a > b ? a : b; }

static int64_t floor_remainder(int64_t a, int64_t b) { return b == 0 ? 0 : (a % b + b) % b; }

static int64_t floor_divide(int64_t a, int64_t b) { return b == 0 ? 0 : (a - floor_remainder(a, b)) / b; }

static int64_t find_min(const int64_t *values, int64_t count) {
    int64_t result = count > 0 ? values[0] : 0;
    for (int64_t k = 1; k < count; k++) result = min_index(result, values[k]);
    return result;
}

static int64_t find_max(const int64_t *values, int64_t count) {
    int64_t result = count > 0 ? values[0] : -1;
    for (int64_t k = 1; k < count; k++) result = max_index(result, values[k]);
    return result;
}

static int is_out_of_bounds(int64_t lower, int64_t upper, int64_t first, int64_t last) {
    return lower <= upper && (lower < first || upper > last);
}

static double *allocate_zeros(int64_t count) { return calloc((size_t)count + 1, sizeof(double)); }

static void fill_array(double *array, int64_t count, double entry) {
    for (int64_t k = 0; k < count; k++) array[k] = entry;
}
"""
DEFINITIONS = {re.findall(r"(\w+)\(", text)[0]: text for text in _SOURCE.strip().split("\n\n")}

# The keywords up to C23, the lowercase macros of the headers and of GNU C, and the names in generated code.
_RESERVED_WORDS = """
    alignas alignof asm auto bool break case char const constexpr continue default do double else enum extern
    false float for goto if inline int long nullptr register restrict return short signed sizeof static
    static_assert struct switch thread_local true typedef typeof typeof_unqual union unsigned void volatile
    while errno fpclassify i386 isfinite isinf isnan isnormal linux math_errhandling signbit unix
    data parameters direction value gradient hessian hvp free inf nan int64_t size_t sqrt
"""
_RESERVED_NAMES = frozenset(_RESERVED_WORDS.split()).union(
    DEFINITIONS, *(re.findall(r"(\w+)\(", template) for template in TEMPLATES.values())
)
_HEADER_MACRO = re.compile(
    r"NAN|NULL|INFINITY|MAXFLOAT|HUGE|DOMAIN|SING|(OVER|UNDER)FLOW|[TP]LOSS|NFDBITS|W[A-Z]{5,}"
    r"|[A-Z][A-Z0-9]*_\w*[A-Z][a-z0-9]*"
)


def is_reserved_identifier(name: str) -> bool:
    return name in _RESERVED_NAMES or bool(_HEADER_MACRO.fullmatch(name))
