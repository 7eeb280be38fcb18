"""The printed update rules of the proximal method."""

import sympy as sp

from symdescent.analysis.penalties import PenalizedCost
from symdescent.solvers.core.rule_symbols import build_assignment, make_phrase, make_text_phrase

_theta, _g, _H, _R, _y, _mu, _u, _t, _c, _z = sp.symbols("theta g H R y mu u t c z")
_SMOOTH_LOSS_DEFINITIONS = [
    (_g, make_text_phrase("the gradient of the smooth loss at #0", "theta")),
    (_H, make_text_phrase("the Hessian of the smooth loss at #0", "theta")),
]
_SOFT_THRESHOLDING = [
    *_SMOOTH_LOSS_DEFINITIONS,
    (_c, make_text_phrase("the weight of each entry in the L1 penalty")),
    (sp.Function("soft")(_u, _t), make_phrase(
        "sign(#0) max(|#0| − #1, 0), which is soft-thresholding",
        r"\operatorname{sign}(#0) \max(|#0| - #1, 0) \text{, which is soft-thresholding}",
        "u t",
    )),
    (_z, _theta),
    (make_phrase("#0ⱼ", "#0_j", "z"), make_phrase(
        "soft(#0ⱼ − (#1 + #2(#0 − #3))ⱼ/#2ⱼⱼ, #4ⱼ/#2ⱼⱼ), for each j in turn until #0 converges",
        r"\operatorname{soft}\left(#0_j - \frac{(#1 + #2(#0 - #3))_j}{#2_{jj}}, \frac{#4_j}{#2_{jj}}\right)"
        r" \text{, for each } j \text{ in turn}",
        "z g H theta c",
    )),
    (_theta, make_text_phrase("#0, or a shorter step if that decreases the cost too little", "z")),
]  # fmt: skip
_PROXIMAL_NEWTON = [
    *_SMOOTH_LOSS_DEFINITIONS,
    (_R, make_text_phrase("the penalty")),
    (_theta, make_phrase(
        "the #0 that minimises #1ᵀ(#0 − #3) + (1/2) (#0 − #3)ᵀ#2(#0 − #3) + #4(#0)",
        r"\arg\min_{#0} #1^T (#0 - #3) + \frac{1}{2} (#0 - #3)^T #2 (#0 - #3) + #4(#0)",
        "z g H theta R",
    )),
]  # fmt: skip
_METHOD_OF_MULTIPLIERS = [
    (
        _theta,
        make_text_phrase("the minimum of the cost, smoothed by the multipliers #0 and the width #1", "y mu"),
    ),
    (_u, make_text_phrase("the arguments of the nonsmooth terms at #0", "theta")),
    (_y, make_text_phrase("the feasible multipliers nearest to #0 + #1/#2", "y u mu")),
    (_mu, _mu / 10),
]


def build_proximal_update_rule(decomposition: PenalizedCost | None) -> list[sp.Eq]:
    if decomposition is None:
        assignments = _METHOD_OF_MULTIPLIERS
    elif decomposition.l1 and not (decomposition.squared_l1 or decomposition.group_l2):
        assignments = _SOFT_THRESHOLDING
    else:
        assignments = _PROXIMAL_NEWTON
    return [build_assignment(target, value) for target, value in assignments]
