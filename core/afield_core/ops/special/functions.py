"""The ops of SciPy's special functions, other than the distribution functions."""

import math
from types import ModuleType
from typing import Any

import numpy as np

from afield_core.op import CONSTANT, Family, Gradient, NotDifferentiable, Op, Recorded
from afield_core.ops.nn.activations import sigmoid_gradient, softmax_gradient, through_log_softmax
from afield_core.ops.reductions import reduced_shape
from afield_core.ops.rules.chain_rule import (
    by_both,
    by_operands,
    by_result,
    floating,
    reduced_axes,
    unreduced,
)
from afield_core.ops.rules.inference import spec_of
from afield_core.ops.rules.scaling import difference
from afield_core.ops.rules.spreading import ALONG, COMBINED
from afield_core.ops.special import derivatives
from afield_core.ops.special.derivatives import (
    ERF_SLOPE,
    bessel_ratio,
    boxcox_by_power,
    log_ratio,
    psi_rise,
    quotient,
)
from afield_core.ops.special.scipy_kernels import from_scipy, result_dtype, scipy_op
from afield_core.spec import Array, Scalar, Shape, Spec

_DEGREE = math.pi / 180
_FIXED = NotDifferentiable("only its last operand has a rule. Use stop_gradient on the others")
_NO_FORMULA = NotDifferentiable("its derivative is not in af.special. Use custom_gradient")


BETALN = scipy_op(
    "betaln",
    2,
    60.0,
    by_operands(
        lambda xp, a, b: -psi_rise(xp, a, b),
        lambda xp, a, b: -psi_rise(xp, b, a),
    ),
)
BINOM = scipy_op("binom", 2, 60.0, by_both(derivatives.binom(0), derivatives.binom(1)))
BOXCOX = scipy_op(
    "boxcox",
    2,
    20.0,
    by_operands(
        lambda xp, x, power: x ** (power - 1),
        lambda xp, x, power: boxcox_by_power(xp, xp.log(x), power),
    ),
)
BOXCOX1P = scipy_op(
    "boxcox1p",
    2,
    20.0,
    by_operands(
        lambda xp, x, power: xp.exp(xp.special.xlog1py(power - 1, x)),
        lambda xp, x, power: boxcox_by_power(xp, xp.log1p(x), power),
    ),
)
CBRT = scipy_op("cbrt", 1, 15.0, by_result(lambda xp, y: 1 / (3 * y * y)))
COSDG = scipy_op("cosdg", 1, 10.0, by_operands(lambda xp, x: -_DEGREE * xp.special.sindg(x)))
COSM1 = scipy_op("cosm1", 1, 10.0, by_operands(lambda xp, x: -xp.sin(x)))
COTDG = scipy_op("cotdg", 1, 15.0, by_result(lambda xp, y: -_DEGREE * (1 + y * y)))
ELLIPK = scipy_op("ellipk", 1, 15.0, _NO_FORMULA)
ELLIPKM1 = scipy_op("ellipkm1", 1, 15.0, _NO_FORMULA)
ENTR = scipy_op("entr", 1, 8.0, by_operands(lambda xp, x: -1 - xp.log(x)))
ERF = scipy_op("erf", 1, 10.0, by_operands(lambda xp, x: ERF_SLOPE * xp.exp(-x * x)), 0)
ERFC = scipy_op("erfc", 1, 10.0, by_operands(lambda xp, x: -ERF_SLOPE * xp.exp(-x * x)), 0)
ERFCINV = scipy_op("erfcinv", 1, 20.0, by_result(lambda xp, y: -xp.exp(y * y) / ERF_SLOPE))
ERFCX = scipy_op("erfcx", 1, 10.0, by_both(derivatives.erfcx), 0)
ERFINV = scipy_op("erfinv", 1, 20.0, by_result(lambda xp, y: xp.exp(y * y) / ERF_SLOPE))
EXP1 = scipy_op("exp1", 1, 100.0, by_operands(lambda xp, x: -xp.exp(-x) / x), 0)
EXP10 = scipy_op("exp10", 1, 10.0, by_result(lambda xp, y: math.log(10) * y))
EXP2 = scipy_op("exp2", 1, 10.0, by_result(lambda xp, y: math.log(2) * y))
EXPI = scipy_op("expi", 1, 100.0, by_operands(lambda xp, x: xp.exp(x) / x), 0)
EXPIT = scipy_op("expit", 1, 8.0, sigmoid_gradient)
EXPN = scipy_op("expn", 2, 100.0, by_operands(_FIXED, derivatives.expn))
EXPREL = scipy_op(
    "exprel", 1, 10.0, by_operands(lambda xp, x: boxcox_by_power(xp, xp.ones_like(x), x))
)
GAMMA = scipy_op("gamma", 1, 20.0, by_both(lambda xp, y, x: y * xp.special.psi(x)), 0)
GAMMALN = scipy_op("gammaln", 1, 15.0, by_operands(lambda xp, x: xp.special.psi(x)))
GAMMASGN = scipy_op("gammasgn", 1, 5.0, CONSTANT)
HUBER = scipy_op(
    "huber",
    2,
    5.0,
    by_operands(
        lambda xp, delta, r: xp.maximum(abs(r) - delta, 0),
        lambda xp, delta, r: xp.clip(r, -delta, delta),
    ),
)
HYP1F1 = scipy_op(
    "hyp1f1",
    3,
    500.0,
    by_operands(_FIXED, _FIXED, lambda xp, a, b, x: a / b * xp.special.hyp1f1(a + 1, b + 1, x)),
    2,
)
I0 = scipy_op("i0", 1, 45.0, by_operands(lambda xp, x: xp.special.i1(x)))
I0E = scipy_op(
    "i0e",
    1,
    45.0,
    derivatives.scaled_bessel(0, lambda xp, y, x: xp.special.i1e(x) - xp.sign(x) * y, grows=True),
)
I1 = scipy_op("i1", 1, 45.0, by_both(lambda xp, y, x: xp.special.i0(x) - bessel_ratio(xp, y, x)))
I1E = scipy_op(
    "i1e",
    1,
    45.0,
    derivatives.scaled_bessel(
        1, lambda xp, y, x: xp.special.i0e(x) - xp.sign(x) * y - bessel_ratio(xp, y, x), grows=True
    ),
)
_INV_BOXCOX_RULE = by_operands(derivatives.inv_boxcox, derivatives.inv_boxcox_by_power)
INV_BOXCOX = scipy_op("inv_boxcox", 2, 20.0, _INV_BOXCOX_RULE)
INV_BOXCOX1P = scipy_op("inv_boxcox1p", 2, 20.0, _INV_BOXCOX_RULE)
J0 = scipy_op("j0", 1, 20.0, by_operands(lambda xp, x: -xp.special.j1(x)))
J1 = scipy_op("j1", 1, 20.0, by_both(lambda xp, y, x: xp.special.j0(x) - bessel_ratio(xp, y, x)))
K0 = scipy_op("k0", 1, 60.0, by_operands(lambda xp, x: -xp.special.k1(x)))
K0E = scipy_op(
    "k0e",
    1,
    60.0,
    derivatives.scaled_bessel(0, lambda xp, y, x: y - xp.special.k1e(x), grows=False),
)
K1 = scipy_op("k1", 1, 60.0, by_both(lambda xp, y, x: -xp.special.k0(x) - y / x))
K1E = scipy_op(
    "k1e",
    1,
    60.0,
    derivatives.scaled_bessel(1, lambda xp, y, x: y - xp.special.k0e(x) - y / x, grows=False),
)
KL_DIV = scipy_op(
    "kl_div",
    2,
    10.0,
    by_operands(lambda xp, p, q: log_ratio(xp, p, q), lambda xp, p, q: 1 - quotient(xp, p, q)),
)
LOG_EXPIT = scipy_op("log_expit", 1, 20.0, by_operands(lambda xp, x: xp.special.expit(-x)))
LOGGAMMA = scipy_op("loggamma", 1, 20.0, by_operands(lambda xp, x: xp.special.psi(x)), 0)
LOGIT = scipy_op("logit", 1, 10.0, by_operands(lambda xp, x: 1 / (x * (1 - x))))
LPMV = scipy_op("lpmv", 3, 200.0, _NO_FORMULA)
POCH = scipy_op(
    "poch",
    2,
    50.0,
    by_both(
        derivatives.poch_by_base,
        lambda xp, y, z, m: y * xp.special.psi(z + m),
    ),
)
POLYGAMMA = scipy_op(
    "polygamma", 2, 300.0, by_operands(_FIXED, lambda xp, n, x: xp.special.polygamma(n + 1, x))
)
PSEUDO_HUBER = scipy_op(
    "pseudo_huber",
    2,
    20.0,
    by_operands(derivatives.pseudo_huber_by_delta, derivatives.pseudo_huber_by_residual),
)
PSI = scipy_op("psi", 1, 15.0, by_operands(lambda xp, x: xp.special.polygamma(1, x)), 0)
RADIAN = scipy_op("radian", 3, 3.0, lambda xp, at, g, index: g * (_DEGREE / 60**index))
REL_ENTR = scipy_op(
    "rel_entr",
    2,
    10.0,
    by_operands(lambda xp, p, q: 1 + log_ratio(xp, p, q), lambda xp, p, q: -quotient(xp, p, q)),
)
RGAMMA = scipy_op("rgamma", 1, 30.0, by_both(derivatives.rgamma), 0)
SINC = scipy_op("sinc", 1, 20.0, by_both(derivatives.sinc), 0)
SINDG = scipy_op("sindg", 1, 10.0, by_operands(lambda xp, x: _DEGREE * xp.special.cosdg(x)))
SPENCE = scipy_op(
    "spence", 1, 20.0, by_operands(lambda xp, x: -1 / xp.special.exprel(xp.log(x))), 0
)
TANDG = scipy_op("tandg", 1, 15.0, by_result(lambda xp, y: _DEGREE * (1 + y * y)))
XLOG1PY = scipy_op(
    "xlog1py",
    2,
    12.0,
    by_operands(lambda xp, x, y: xp.log1p(y), lambda xp, x, y: quotient(xp, x, 1 + y)),
    0,
    1,
)
XLOGY = scipy_op(
    "xlogy",
    2,
    6.0,
    by_operands(lambda xp, x, y: xp.log(y), lambda xp, x, y: quotient(xp, x, y)),
    0,
    1,
)
Y0 = scipy_op("y0", 1, 25.0, by_operands(lambda xp, x: -xp.special.y1(x)))
Y1 = scipy_op("y1", 1, 25.0, by_both(lambda xp, y, x: xp.special.y0(x) - y / x))
YN = scipy_op(
    "yn",
    2,
    60.0,
    by_both(_FIXED, lambda xp, y, n, x: xp.trunc(n) * y / x - xp.special.yn(xp.trunc(n) + 1, x)),
)
ZETAC = scipy_op("zetac", 1, 30.0, _NO_FORMULA)
RIEMANN_ZETA = scipy_op("riemann_zeta", 1, 50.0, _NO_FORMULA, 0, scipy_name="zeta")
HURWITZ_ZETA = scipy_op(
    "hurwitz_zeta",
    2,
    300.0,
    by_operands(_FIXED, lambda xp, s, q: -s * xp.special.zeta(s + 1, q)),
    0,
    scipy_name="zeta",
)


def _along_axes(name: str, family: Family, gradient: Gradient) -> Op:
    def infer(operand: Spec | Scalar, *, axis: int | Shape | None, **attributes: bool) -> Spec:
        x = spec_of(operand)
        reduces = family is Family.REDUCTION
        # Only a sum is defined over an empty axis, and softmax starts by taking a maximum.
        (np.sum if reduces else np.max)(x.miniature(), axis=axis)
        shape = reduced_shape(x.shape, axis, **attributes) if reduces else x.shape
        return Spec(shape, result_dtype(x))

    def kernel(xp: ModuleType, x: Array, **attributes: Any) -> Any:
        x = xp.asarray(x)
        result = infer(Spec(x.shape, x.dtype), **attributes)
        if not x.size:
            return xp.full(result.shape, -np.inf, dtype=result.dtype)
        computed = from_scipy(name)(xp.asarray(x, dtype=result.dtype), **attributes)
        return xp.reshape(computed, result.shape)

    spreading = COMBINED if family is Family.REDUCTION else ALONG
    return Op(
        f"special.{name}",
        infer,
        kernel,
        family=family,
        gradient=gradient,
        cost=20.0,
        spreading=spreading,
    )


def _logsumexp_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    # Not from the result: beside large elements, what it adds to them is rounded away.
    x, axes = floating(xp, at.operand(0), g), reduced_axes(at)
    if not x.size:
        return x
    top = xp.max(xp.stop_gradient(x), axis=axes, keepdims=True)
    return unreduced(xp, at, g) * xp.nn.softmax(difference(xp, x, top), axis=axes)


def _log_softmax_gradient(xp: Any, at: Recorded, g: Any, index: int) -> Any:
    # SciPy rounds the logarithm of a weight near 1 to zero. Normalizing again restores it.
    axes = reduced_axes(at)
    return through_log_softmax(xp, xp.nn.log_softmax(at.result(), axis=axes), g, axes)


LOGSUMEXP = _along_axes("logsumexp", Family.REDUCTION, _logsumexp_gradient)
SOFTMAX = _along_axes("softmax", Family.OTHER, softmax_gradient)
LOG_SOFTMAX = _along_axes("log_softmax", Family.OTHER, _log_softmax_gradient)
