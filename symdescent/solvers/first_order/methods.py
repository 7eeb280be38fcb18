"""The built-in first-order methods. Their equations and defaults are those of `torch.optim`."""

import sympy as sp

from symdescent.errors import Error
from symdescent.solvers.core.method import SolverRun
from symdescent.solvers.core.problem import Problem, SolverOptions
from symdescent.solvers.first_order import display_equations
from symdescent.solvers.first_order.equations import Assignment, parse_update_equations
from symdescent.solvers.first_order.rule import (
    Hyperparameter,
    Rule,
    evaluate_at_first_step,
    format_option,
    parse_number_or_schedule,
)
from symdescent.solvers.first_order.runs import LineSearchRun, UpdateRuleRun
from symdescent.solvers.first_order.sampling import BatchPlan
from symdescent.solvers.first_order.update_codegen import get_compiled_update

_SYMBOL_BY_KEYWORD = {"lr": "alpha", "eps": "epsilon", "momentum_decay": "psi", "weight_decay": "lambda"}
_MOMENT_EQUATIONS = "m = beta1*m + (1 - beta1)*g", "v = beta2*v + (1 - beta2)*g^2"


class BuiltInRule(Rule):
    """A subclass defines its equations and the initial value of each state."""

    lr: float | sp.Expr | None
    _update_equations: tuple[str, ...]
    _initial_state: tuple[tuple[str, float], ...] = ()

    def __init__(self, **keywords: Hyperparameter | None) -> None:
        self._keywords = {name: _validate_hyperparameter(name, value) for name, value in keywords.items()}
        vars(self).update(self._keywords)
        options = {_SYMBOL_BY_KEYWORD.get(name, name): value for name, value in self._keywords.items()}
        super().__init__(self._update_equations, dict(self._initial_state), type(self).__name__, **options)

    def __repr__(self) -> str:
        defaults = type(self)()._keywords
        arguments = (
            f"{name}={format_option(value)}"
            for name, value in self._keywords.items()
            if name == "lr" or value != defaults.get(name)
        )
        return f"{self.name}({', '.join(arguments)})"

    def copy_with_learning_rate(self, lr: Hyperparameter) -> BuiltInRule:
        """The same method with another `lr`."""
        return type(self)(**self._keywords | {"lr": lr})


def _validate_hyperparameter(name: str, value: Hyperparameter | None) -> float | sp.Expr:
    option = parse_number_or_schedule(name, value)
    initial_value = evaluate_at_first_step(option)
    if name.startswith(("beta", "rho")) and not 0 <= initial_value < 1:
        raise Error(f"{name} is a decay factor, so it must be in [0, 1), not {value}.")
    if initial_value < 0 or (name == "lr" and isinstance(option, float) and option == 0):
        raise Error(f"{name} must be positive, not {value}.")
    return option


class GD(BuiltInRule):
    """Gradient descent. Without `lr` it uses a line search, or on mini-batches the automatic rate of SGD.

    >>> import symdescent as sd
    >>> sd.minimize("x^2", {"x": 1}, method=sd.GD(0.25), max_iter=3, tol=0).history.x.ravel()
    array([1.   , 0.5  , 0.25 , 0.125])
    """

    _update_equations = ("theta = theta - alpha*g",)
    _DECAY_EQUATION = "alpha = alpha_0*(1 - (k - 1)/K)^2"

    def __init__(self, lr: Hyperparameter | None = None) -> None:
        super().__init__(lr=1.0 if lr is None else lr)
        if lr is None:
            self.lr, self._keywords = None, {}

    def compute_max_stable_rate(self, curvature: float) -> float:
        return 2 / curvature

    def start_run(self, problem: Problem, options: SolverOptions) -> SolverRun:
        if self.lr is not None:
            return super().start_run(problem, options)
        if (plan := self._plan_minibatches(problem, options)) is None:
            return LineSearchRun(self, problem, options)
        run, values = self._create_auto_rate_run(problem, options, plan)
        run.set_options_and_initial_state(values)
        run.enable_rate_backoff()
        return run

    def build_update_rule(self, problem: Problem, options: SolverOptions) -> list[sp.Eq]:
        if self.lr is not None:
            return super().build_update_rule(problem, options)
        if (plan := self._plan_minibatches(problem, options)) is None:
            options_by_name: dict[str, sp.Expr | float] = {"alpha": display_equations.LINE_SEARCH_RATE_PHRASE}
        else:
            _, values = self._create_auto_rate_run(problem, options, plan)
            options_by_name = {**values, "alpha": self._parse_decaying_rate_equations()[0].value}
        option_equations = [
            display_equations.build_assignment_equation(name, value)
            for name, value in options_by_name.items()
        ]
        return display_equations.build_step_equations(
            self.equations, option_equations, plan, problem.is_bounded
        )

    def _get_hyperparameters_for_display(self) -> dict[str, Hyperparameter]:
        return {"alpha": display_equations.AUTO_RATE_PHRASE if self.lr is None else self.lr}

    def _parse_decaying_rate_equations(self) -> tuple[Assignment, ...]:
        return parse_update_equations((self._DECAY_EQUATION, *self._update_equations), (), ("alpha_0", "K"))

    def _create_auto_rate_run(
        self, problem: Problem, options: SolverOptions, plan: BatchPlan
    ) -> tuple[UpdateRuleRun, dict[str, float]]:
        """The rate starts at the stability estimate and decays to 0, which suppresses the gradient noise."""
        update = get_compiled_update(self._parse_decaying_rate_equations(), (), ("alpha_0", "K"))
        run = UpdateRuleRun(self, problem, options, update, plan)
        assert run.sampler is not None
        return run, {"alpha_0": run.sampler.estimate_stable_rate(problem.start), "K": run.max_iter}


class SGD(GD):
    """Stochastic gradient descent (Robbins and Monro, 1951), on one row or on `batch_size` rows a step.

    Without `lr`, the rate is estimated from the curvature and decays to 0.

    >>> import symdescent as sd
    >>> result = sd.minimize("sum((y - a)^2)", wrt="a", data={"y": [1, 2, 6]}, method=sd.SGD())
    >>> round(result.params["a"], 3)
    3.0
    """

    _default_batch_size = 1


class Momentum(BuiltInRule):
    """The heavy-ball method (Polyak, 1964).

    >>> velocity, update = Momentum(0.1).equations
    >>> velocity, update.lhs - update.rhs
    (Eq(z, beta*z + g), alpha*z)
    """

    _update_equations = "z = beta*z + g", "theta = theta - alpha*z"
    _initial_state = (("z", 0),)

    def __init__(self, lr: Hyperparameter = 0.001, beta: Hyperparameter = 0.9) -> None:
        super().__init__(lr=lr, beta=beta)

    def compute_max_stable_rate(self, curvature: float) -> float:
        return 2 * (1 + evaluate_at_first_step(self._options["beta"])) / curvature


class Nesterov(Momentum):
    """Nesterov momentum (Nesterov, 1983; Sutskever et al., 2013).

    >>> velocity, update = Nesterov(0.1).equations
    >>> velocity, update.lhs - update.rhs
    (Eq(z, beta*z + g), alpha*(beta*z + g))
    """

    _update_equations = "z = beta*z + g", "theta = theta - alpha*(g + beta*z)"

    def compute_max_stable_rate(self, curvature: float) -> float:
        beta = evaluate_at_first_step(self._options["beta"])
        return super().compute_max_stable_rate(curvature) / (1 + 2 * beta)


class Adagrad(BuiltInRule):
    """Divides each entry's rate by the root of its summed squared gradients (Duchi, Hazan and Singer, 2011).

    >>> accumulator, update = Adagrad().equations
    >>> accumulator, update.lhs - update.rhs
    (Eq(s, g**2 + s), alpha*g/(epsilon + sqrt(s)))
    """

    _update_equations = "s = s + g^2", "theta = theta - alpha*g/(sqrt(s) + epsilon)"
    _initial_state = (("s", 0),)

    def __init__(self, lr: Hyperparameter = 0.01, eps: Hyperparameter = 1e-10) -> None:
        super().__init__(lr=lr, eps=eps)


class RMSProp(BuiltInRule):
    """Adagrad with an exponential moving average in place of the sum (Tieleman and Hinton, 2012).

    >>> RMSProp().equations[0]
    Eq(v, g**2*(1 - rho) + rho*v)
    """

    _update_equations = "v = rho*v + (1 - rho)*g^2", "theta = theta - alpha*g/(sqrt(v) + epsilon)"
    _initial_state = (("v", 0),)

    def __init__(
        self, lr: Hyperparameter = 0.01, rho: Hyperparameter = 0.99, eps: Hyperparameter = 1e-8
    ) -> None:
        super().__init__(lr=lr, rho=rho, eps=eps)


class Adadelta(BuiltInRule):
    """RMSProp, scaled by the root mean square of its recent steps (Zeiler, 2012).

    >>> Adadelta().equations[1]
    Eq(Delta, g*sqrt(epsilon + u)/sqrt(epsilon + v))
    """

    _update_equations = (
        "v = rho*v + (1 - rho)*g^2",
        "Delta = sqrt(u + epsilon)/sqrt(v + epsilon)*g",
        "u = rho*u + (1 - rho)*Delta^2",
        "theta = theta - alpha*Delta",
    )
    _initial_state = ("v", 0), ("u", 0)

    def __init__(
        self, lr: Hyperparameter = 1.0, rho: Hyperparameter = 0.9, eps: Hyperparameter = 1e-6
    ) -> None:
        super().__init__(lr=lr, rho=rho, eps=eps)


class Adam(BuiltInRule):
    """Bias-corrected moving averages of the gradient and of its square (Kingma and Ba, 2015).

    >>> update = Adam().equations[-1]
    >>> update.lhs - update.rhs
    alpha*mhat/(epsilon + sqrt(vhat))
    """

    _update_equations: tuple[str, ...] = (
        *_MOMENT_EQUATIONS,
        "mhat = m/(1 - beta1^k)",
        "vhat = v/(1 - beta2^k)",
        "theta = theta - alpha*mhat/(sqrt(vhat) + epsilon)",
    )
    _initial_state: tuple[tuple[str, float], ...] = ("m", 0), ("v", 0)

    def __init__(
        self,
        lr: Hyperparameter = 0.001,
        beta1: Hyperparameter = 0.9,
        beta2: Hyperparameter = 0.999,
        eps: Hyperparameter = 1e-8,
    ) -> None:
        super().__init__(lr=lr, beta1=beta1, beta2=beta2, eps=eps)


class AdamW(BuiltInRule):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019), which is not part of the cost.

    >>> AdamW().equations[0]
    Eq(theta, theta*(-alpha*lambda + 1))
    """

    _update_equations = "theta = (1 - alpha*lambda)*theta", *Adam._update_equations
    _initial_state = Adam._initial_state

    def __init__(
        self,
        lr: Hyperparameter = 0.001,
        beta1: Hyperparameter = 0.9,
        beta2: Hyperparameter = 0.999,
        eps: Hyperparameter = 1e-8,
        weight_decay: Hyperparameter = 0.01,
    ) -> None:
        super().__init__(lr=lr, beta1=beta1, beta2=beta2, eps=eps, weight_decay=weight_decay)


class Lion(BuiltInRule):
    """Steps of equal length in every entry, along the sign of a moving average (Chen et al., 2023).

    >>> Lion().equations[0]
    Eq(c, beta1*m + g*(1 - beta1))
    """

    _update_equations = (
        "c = beta1*m + (1 - beta1)*g",
        "theta = theta - alpha*(sign(c) + lambda*theta)",
        "m = beta2*m + (1 - beta2)*g",
    )
    _initial_state = (("m", 0),)

    def __init__(
        self,
        lr: Hyperparameter = 0.0001,
        beta1: Hyperparameter = 0.9,
        beta2: Hyperparameter = 0.99,
        weight_decay: Hyperparameter = 0.0,
    ) -> None:
        super().__init__(lr=lr, beta1=beta1, beta2=beta2, weight_decay=weight_decay)


class AMSGrad(Adam):
    """Adam with the running maximum of the second moment (Reddi, Kale and Kumar, 2018).

    >>> AMSGrad().equations[2]
    Eq(u, Max(u, v))
    """

    _update_equations = (
        *_MOMENT_EQUATIONS,
        "u = max(u, v)",
        "mhat = m/(1 - beta1^k)",
        "vhat = u/(1 - beta2^k)",
        "theta = theta - alpha*mhat/(sqrt(vhat) + epsilon)",
    )
    _initial_state = ("m", 0), ("v", 0), ("u", 0)


class AdaMax(BuiltInRule):
    """Adam with an exponentially weighted infinity norm in place of the second moment (Kingma and Ba, 2015).

    >>> AdaMax().equations[1]
    Eq(u, Max(beta2*u, epsilon + Abs(g)))
    """

    _update_equations = (
        _MOMENT_EQUATIONS[0],
        "u = max(beta2*u, abs(g) + epsilon)",
        "mhat = m/(1 - beta1^k)",
        "theta = theta - alpha*mhat/u",
    )
    _initial_state = ("m", 0), ("u", 0)

    def __init__(
        self,
        lr: Hyperparameter = 0.002,
        beta1: Hyperparameter = 0.9,
        beta2: Hyperparameter = 0.999,
        eps: Hyperparameter = 1e-8,
    ) -> None:
        super().__init__(lr=lr, beta1=beta1, beta2=beta2, eps=eps)


class Nadam(BuiltInRule):
    """Adam with Nesterov momentum, whose coefficient increases towards beta1 (Dozat, 2016).

    >>> Nadam(lr="0.1/k")
    Nadam(lr='0.1/k')
    """

    _update_equations = (
        "mu = beta1*(1 - 0.96^(psi*k)/2)",
        "nu = beta1*(1 - 0.96^(psi*(k + 1))/2)",
        "p = p*mu",
        *_MOMENT_EQUATIONS,
        "mhat = nu*m/(1 - p*nu) + (1 - mu)*g/(1 - p)",
        "vhat = v/(1 - beta2^k)",
        "theta = theta - alpha*mhat/(sqrt(vhat) + epsilon)",
    )
    _initial_state = ("m", 0), ("v", 0), ("p", 1)

    def __init__(
        self,
        lr: Hyperparameter = 0.002,
        beta1: Hyperparameter = 0.9,
        beta2: Hyperparameter = 0.999,
        eps: Hyperparameter = 1e-8,
        momentum_decay: Hyperparameter = 0.004,
    ) -> None:
        super().__init__(lr=lr, beta1=beta1, beta2=beta2, eps=eps, momentum_decay=momentum_decay)
