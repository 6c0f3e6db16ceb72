"""Derivatives of special functions whose textbook forms cancel or overflow. They take float64."""

import math
from collections.abc import Callable
from typing import Any

from afield_core.op import GradientRule
from afield_core.ops.rules.chain_rule import by_both, one_for_zero
from afield_core.ops.rules.scaling import cosine, vanishing

ERF_SLOPE = 2 / math.sqrt(math.pi)
# From here on a few terms of an asymptotic series are more exact than a closed form.
_FAR = 1000.0


def piecewise(
    xp: Any, is_first: Any, first: Callable[..., Any], second: Callable[..., Any], *operands: Any
) -> Any:
    """Each formula sees ones where it is not chosen, so that no NaN reaches a higher derivative."""
    return xp.where(
        is_first,
        first(*(xp.where(is_first, x, 1) for x in operands)),
        second(*(xp.where(is_first, 1, x) for x in operands)),
    )


def _series(coefficients: list[float], x: Any) -> Any:
    """In powers of `1 / x`."""
    value = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = value / x + coefficient
    return value


def psi_rise(xp: Any, a: Any, b: Any) -> Any:
    """`psi(a + b) - psi(a)`."""
    special = xp.special

    def far(a: Any, b: Any) -> Any:
        end = a + b
        return xp.log1p(b / a) + b / a / end * (0.5 + (1 / a + 1 / end) / 12)

    def near(a: Any, b: Any) -> Any:
        return piecewise(
            xp,
            abs(b) < 1e-5 * xp.minimum(abs(a), 1),
            lambda a, b: vanishing(xp, b, special.polygamma(1, a + b / 2)),
            lambda a, b: special.psi(a + b) - special.psi(a),
            a,
            b,
        )

    return piecewise(xp, (a > _FAR) & (a + b > _FAR) & (b / _FAR < a), far, near, a, b)


def rgamma(xp: Any, y: Any, x: Any) -> Any:
    """By reflection below one half, where `psi` has poles and the function has zeros."""
    special = xp.special
    return piecewise(
        xp,
        x < 0.5,
        lambda y, rest, x: special.gamma(rest) * special.cosdg(180 * x) - special.psi(rest) * y,
        lambda y, rest, x: -vanishing(xp, y, special.psi(x)),
        y,
        1 - x,
        x,
    )


def _is_pole(xp: Any, x: Any) -> Any:
    return (x <= 0) & (x == xp.floor(x))


def poch_by_base(xp: Any, y: Any, z: Any, m: Any) -> Any:
    """Where `gamma(z)` has a pole the function is zero, and `psi` infinite."""
    return piecewise(
        xp,
        _is_pole(xp, z) & (y == 0),
        lambda y, z, m: xp.special.gamma(z + m) * rgamma(xp, y, z),
        lambda y, z, m: y * psi_rise(xp, z, m),
        y,
        z,
        m,
    )


def binom(index: int) -> Callable[..., Any]:
    """Where `k` exceeds `n` by a whole number the function is zero, and `psi` infinite."""

    def slope(xp: Any, y: Any, n: Any, k: Any) -> Any:
        def at_zero(y: Any, n: Any, k: Any) -> Any:
            sign = 1 - 2 * (xp.round(k - n + index + 1) % 2)
            return sign * xp.exp(xp.special.betaln(n + 1, k - n))

        def elsewhere(y: Any, n: Any, k: Any) -> Any:
            return y * (psi_rise(xp, k + 1, n - 2 * k) if index else -psi_rise(xp, n + 1, -k))

        return piecewise(xp, _is_pole(xp, n - k + 1) & (n > -1), at_zero, elsewhere, y, n, k)

    return slope


def erfcx(xp: Any, y: Any, x: Any) -> Any:
    def far(y: Any, x: Any) -> Any:
        return -ERF_SLOPE / 2 / x / x * _series([1, 0, -1.5, 0, 3.75], x)

    return piecewise(xp, x > _FAR, far, lambda y, x: 2 * x * y - ERF_SLOPE, y, x)


def scaled_bessel(order: int, closed: Callable[..., Any], *, grows: bool) -> GradientRule:
    """The rule for `i0e` and `i1e`, whose unscaled functions grow, and for `k0e` and `k1e`."""
    term, coefficients = 1 / math.sqrt(2 * math.pi) if grows else math.sqrt(math.pi / 2), []
    for k in range(1, 6):
        coefficients.append((0.5 - k) * term)
        term *= (4 * order**2 - (2 * k - 1) ** 2) / (-8 * k if grows else 8 * k)

    def slope(xp: Any, y: Any, x: Any) -> Any:
        def far(y: Any, x: Any) -> Any:
            return _series(coefficients, abs(x)) / xp.sqrt(abs(x)) / (abs(x) if order else x)

        is_far = (abs(x) if grows else x) > _FAR
        return piecewise(xp, is_far, far, lambda y, x: closed(xp, y, x), y, x)

    return by_both(slope)


def bessel_ratio(xp: Any, y: Any, x: Any) -> Any:
    """`y / x` for a Bessel function of order 1, with its limit at zero."""
    return piecewise(xp, abs(x) < 1e-100, lambda y, x: 0.5, lambda y, x: y / x, y, x)


def boxcox_by_power(xp: Any, log_x: Any, power: Any) -> Any:
    def near(log_x: Any, power: Any) -> Any:
        return 0.5 * log_x * log_x * xp.special.hyp1f1(2, 3, power * log_x)

    def far(log_x: Any, power: Any) -> Any:
        z = power * log_x
        return vanishing(xp, xp.exp(z), (log_x - 1 / power) / power) + 1 / power / power

    return piecewise(xp, abs(power * log_x) > 1, far, near, log_x, power)


def _log_inv_boxcox(xp: Any, x: Any, power: Any) -> Any:
    return piecewise(
        xp,
        abs(x * power) < 1e-5,
        lambda x, power: x * (1 - x * power * (0.5 - x * power / 3)),
        lambda x, power: xp.log1p(x * power) / power,
        x,
        power,
    )


def inv_boxcox(xp: Any, x: Any, power: Any) -> Any:
    """Also of `inv_boxcox1p`, which differs by a constant."""
    return xp.exp((1 - power) * _log_inv_boxcox(xp, x, power))


def inv_boxcox_by_power(xp: Any, x: Any, power: Any) -> Any:
    return -inv_boxcox(xp, x, power) * boxcox_by_power(xp, _log_inv_boxcox(xp, x, power), power)


def expn(xp: Any, n: Any, x: Any) -> Any:
    return -piecewise(
        xp,
        n < 1,
        lambda n, x: xp.exp(-x) / x * (1 + 1 / x),
        lambda n, x: xp.special.expn(n - 1, x),
        n,
        x,
    )


def sinc(xp: Any, y: Any, x: Any) -> Any:
    # Near zero the closed form cancels, and two terms of the series are more exact.
    return piecewise(
        xp,
        abs(x) < 1e-3,
        lambda y, x: math.pi**2 * x * (math.pi**2 * x * x / 30 - 1 / 3),
        lambda y, x: (xp.cos(math.pi * (x % 2)) - y) / x,
        y,
        x,
    )


def log_ratio(xp: Any, p: Any, q: Any) -> Any:
    """`log(p / q)`, also where the quotient is out of range."""
    is_far = abs(xp.log(p / q)) > 700
    return piecewise(
        xp, is_far, lambda p, q: xp.log(p) - xp.log(q), lambda p, q: xp.log(p / q), p, q
    )


def quotient(xp: Any, x: Any, y: Any) -> Any:
    """With 0 / 0 as 0, since the entropies take 0 log 0 as 0."""
    return x / xp.where(x == 0, one_for_zero(xp, y), y)


def pseudo_huber_by_delta(xp: Any, delta: Any, r: Any) -> Any:
    """`(h - delta)**2 / h`, where `h = hypot(delta, r)`."""
    share = cosine(xp, r, delta)
    tangent = share / (1 + cosine(xp, delta, r))
    return r * share * tangent * tangent


def pseudo_huber_by_residual(xp: Any, delta: Any, r: Any) -> Any:
    """`delta * r / hypot(delta, r)`, with the larger of the two in the quotient."""
    return piecewise(
        xp,
        abs(r) < delta,
        lambda delta, r: r * cosine(xp, delta, r),
        lambda delta, r: delta * cosine(xp, r, delta),
        delta,
        r,
    )


def log_ndtr(xp: Any, x: Any) -> Any:
    special = xp.special
    return piecewise(
        xp,
        x < 0,
        lambda x: math.sqrt(2 / math.pi) / special.erfcx(-x / math.sqrt(2)),
        lambda x: xp.exp(-0.5 * x * x) / math.sqrt(2 * math.pi) / special.ndtr(x),
        x,
    )
