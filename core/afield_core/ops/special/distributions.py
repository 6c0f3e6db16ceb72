"""SciPy's distribution functions, their complements and their inverses."""

import math
import sys
from collections.abc import Callable
from typing import Any

from afield_core.op import GradientRule, NotDifferentiable, Recorded
from afield_core.ops.rules.chain_rule import by_operands, floating
from afield_core.ops.special import derivatives
from afield_core.ops.special.scipy_kernels import scipy_op

_ROOT_TWO_PI = math.sqrt(2 * math.pi)


def _along(
    density: Callable[..., Any], *, falls: bool = False, inverse: bool = False
) -> GradientRule:
    """The rule for the last operand, from `density(xp, *parameters, x)`."""

    def rule(xp: Any, at: Recorded, g: Any, index: int) -> Any:
        if index < at.count - 1:
            return NotDifferentiable("its parameters have no rule. Use stop_gradient on them")
        parameters = [floating(xp, at.operand(each), g) for each in range(index)]
        x = at.result() if inverse else floating(xp, at.operand(index), g)
        slope = density(xp, *parameters, x)
        g = g / slope if inverse else g * slope
        return -g if falls else g

    return rule


def _finite(xp: Any, x: Any) -> Any:
    """A density has its limit by the largest float, and at infinity its formula gives NaN."""
    return xp.clip(x, max=sys.float_info.max)


def _normal(xp: Any, x: Any) -> Any:
    return xp.exp(-0.5 * x * x) / _ROOT_TWO_PI


def _beta(xp: Any, a: Any, b: Any, x: Any) -> Any:
    special = xp.special
    return xp.exp(special.xlogy(a - 1, x) + special.xlog1py(b - 1, -x) - special.betaln(a, b))


def _gamma(xp: Any, a: Any, x: Any) -> Any:
    x = _finite(xp, x)
    return xp.exp(xp.special.xlogy(a - 1, x) - x - xp.special.gammaln(a))


def _gamma_with_rate(xp: Any, rate: Any, a: Any, x: Any) -> Any:
    return rate * _gamma(xp, a, rate * x)


def _chi_square(xp: Any, freedom: Any, x: Any) -> Any:
    return _gamma(xp, freedom / 2, x / 2) / 2


def _f(xp: Any, above: Any, below: Any, x: Any) -> Any:
    a, b, odds = above / 2, below / 2, _finite(xp, above / below * x)
    log_density = xp.special.xlogy(a - 1, odds) - (a + b) * xp.log1p(odds) - xp.special.betaln(a, b)
    return xp.exp(log_density) * (above / below)


def _student(xp: Any, freedom: Any, t: Any) -> Any:
    freedom = _finite(xp, freedom)
    decay = -(freedom + 1) / 2 * xp.log1p(t * t / freedom)
    return xp.exp(decay - xp.special.betaln(0.5, freedom / 2)) / xp.sqrt(freedom)


# The last operand of these three is a probability or a mean, and the counts are whole numbers.
def _binomial(xp: Any, k: Any, n: Any, p: Any) -> Any:
    return _beta(xp, xp.floor(k) + 1, xp.floor(n) - xp.floor(k), p)


def _negative_binomial(xp: Any, k: Any, n: Any, p: Any) -> Any:
    return _beta(xp, xp.floor(n), xp.floor(k) + 1, p)


def _poisson(xp: Any, k: Any, mean: Any) -> Any:
    return _gamma(xp, xp.floor(k) + 1, mean)


# In the order of the densities above.
NDTR = scipy_op("ndtr", 1, 15.0, _along(_normal), 0)
NDTRI = scipy_op("ndtri", 1, 15.0, _along(_normal, inverse=True))
LOG_NDTR = scipy_op("log_ndtr", 1, 25.0, by_operands(derivatives.log_ndtr), 0)

BETAINC = scipy_op("betainc", 3, 200.0, _along(_beta))
BETAINCC = scipy_op("betaincc", 3, 400.0, _along(_beta, falls=True))
BETAINCINV = scipy_op("betaincinv", 3, 1500.0, _along(_beta, inverse=True))

GAMMAINC = scipy_op("gammainc", 2, 60.0, _along(_gamma))
GAMMAINCC = scipy_op("gammaincc", 2, 60.0, _along(_gamma, falls=True))
GAMMAINCCINV = scipy_op("gammainccinv", 2, 500.0, _along(_gamma, falls=True, inverse=True))
GAMMAINCINV = scipy_op("gammaincinv", 2, 500.0, _along(_gamma, inverse=True))
GDTR = scipy_op("gdtr", 3, 60.0, _along(_gamma_with_rate))
GDTRC = scipy_op("gdtrc", 3, 60.0, _along(_gamma_with_rate, falls=True))

CHDTR = scipy_op("chdtr", 2, 60.0, _along(_chi_square))
CHDTRC = scipy_op("chdtrc", 2, 60.0, _along(_chi_square, falls=True))
CHDTRI = scipy_op("chdtri", 2, 500.0, _along(_chi_square, falls=True, inverse=True))

FDTR = scipy_op("fdtr", 3, 200.0, _along(_f))
FDTRC = scipy_op("fdtrc", 3, 200.0, _along(_f, falls=True))
FDTRI = scipy_op("fdtri", 3, 1500.0, _along(_f, inverse=True))

STDTR = scipy_op("stdtr", 2, 200.0, _along(_student))
STDTRIT = scipy_op("stdtrit", 2, 400.0, _along(_student, inverse=True))

BDTR = scipy_op("bdtr", 3, 200.0, _along(_binomial, falls=True))
BDTRC = scipy_op("bdtrc", 3, 200.0, _along(_binomial))
BDTRI = scipy_op("bdtri", 3, 1000.0, _along(_binomial, falls=True, inverse=True))

NBDTR = scipy_op("nbdtr", 3, 200.0, _along(_negative_binomial))
NBDTRC = scipy_op("nbdtrc", 3, 200.0, _along(_negative_binomial, falls=True))
NBDTRI = scipy_op("nbdtri", 3, 1000.0, _along(_negative_binomial, inverse=True))

PDTR = scipy_op("pdtr", 2, 60.0, _along(_poisson, falls=True))
PDTRC = scipy_op("pdtrc", 2, 60.0, _along(_poisson))
PDTRI = scipy_op("pdtri", 2, 500.0, _along(_poisson, falls=True, inverse=True))
