"""Special functions, computed by SciPy on the worker, which needs the extra `afield[special]`.

With `SCIPY_ARRAY_API=1`, `scipy.special` finds these by name when it is given a tensor.
"""

from __future__ import annotations

import math
from typing import Protocol

from afield._array.tensor import Operand, Tensor
from afield._dispatch import apply
from afield._dispatch.arguments import axes
from afield._standard import add
from afield._standard.families import named
from afield_core.op import Op
from afield_core.ops.special import distributions
from afield_core.ops.special import functions as ops
from afield_core.spec import Shape


class _Elementwise(Protocol):
    """The type of a special function of any number of operands, which broadcast."""

    def __call__(self, *operands: Operand) -> Tensor: ...


def _function(op: Op, doc: str) -> _Elementwise:
    def function(*operands: Operand) -> Tensor:
        return apply(op, *operands)

    # The function and its op both have SciPy's name. The prefix keeps the op apart from others.
    return named(function, __name__, op.name.removeprefix("special."), doc)


bdtr = _function(distributions.BDTR, "The binomial distribution function: (k, n, p).")
bdtrc = _function(distributions.BDTRC, "The binomial survival function: (k, n, p).")
bdtri = _function(distributions.BDTRI, "The inverse of `bdtr` in p: (k, n, y).")
betainc = _function(distributions.BETAINC, "The regularized incomplete beta function: (a, b, x).")
betaincc = _function(distributions.BETAINCC, "One minus `betainc`: (a, b, x).")
betaincinv = _function(distributions.BETAINCINV, "The inverse of `betainc` in x: (a, b, y).")
betaln = _function(ops.BETALN, "The logarithm of the beta function's magnitude.")
binom = _function(ops.BINOM, "The binomial coefficient, for real arguments.")
boxcox = _function(ops.BOXCOX, "The Box-Cox transform: (x, lambda).")
boxcox1p = _function(ops.BOXCOX1P, "The Box-Cox transform of 1 + x: (x, lambda).")
cbrt = _function(ops.CBRT, "The cube root.")
chdtr = _function(distributions.CHDTR, "The chi-square distribution function: (df, x).")
chdtrc = _function(distributions.CHDTRC, "The chi-square survival function: (df, x).")
chdtri = _function(distributions.CHDTRI, "The inverse of `chdtrc` in x: (df, p).")
cosdg = _function(ops.COSDG, "The cosine of an angle in degrees.")
cosm1 = _function(ops.COSM1, "cos(x) - 1, accurate near zero.")
cotdg = _function(ops.COTDG, "The cotangent of an angle in degrees.")
ellipk = _function(ops.ELLIPK, "The complete elliptic integral of the first kind.")
ellipkm1 = _function(ops.ELLIPKM1, "`ellipk` of 1 - p, accurate for small p.")
entr = _function(ops.ENTR, "-x log(x), a term of an entropy.")
erf = _function(ops.ERF, "The error function.")
erfc = _function(ops.ERFC, "One minus `erf`.")
erfcinv = _function(ops.ERFCINV, "The inverse of `erfc`.")
erfcx = _function(ops.ERFCX, "exp(x²) erfc(x).")
erfinv = _function(ops.ERFINV, "The inverse of `erf`.")
exp1 = _function(ops.EXP1, "The exponential integral E1.")
exp10 = _function(ops.EXP10, "Ten to the power x.")
exp2 = _function(ops.EXP2, "Two to the power x.")
expi = _function(ops.EXPI, "The exponential integral Ei.")
expit = _function(ops.EXPIT, "The logistic function, 1 / (1 + exp(-x)).")
expn = _function(ops.EXPN, "The generalized exponential integral: (n, x).")
exprel = _function(ops.EXPREL, "(exp(x) - 1) / x, accurate near zero.")
fdtr = _function(distributions.FDTR, "The F distribution function: (dfn, dfd, x).")
fdtrc = _function(distributions.FDTRC, "The F survival function: (dfn, dfd, x).")
fdtri = _function(distributions.FDTRI, "The inverse of `fdtr` in x: (dfn, dfd, p).")
gamma = _function(ops.GAMMA, "The gamma function.")
gammainc = _function(
    distributions.GAMMAINC, "The regularized lower incomplete gamma function: (a, x)."
)
gammaincc = _function(distributions.GAMMAINCC, "One minus `gammainc`: (a, x).")
gammainccinv = _function(distributions.GAMMAINCCINV, "The inverse of `gammaincc` in x: (a, y).")
gammaincinv = _function(distributions.GAMMAINCINV, "The inverse of `gammainc` in x: (a, y).")
gammaln = _function(ops.GAMMALN, "The logarithm of the gamma function's magnitude.")
gammasgn = _function(ops.GAMMASGN, "The sign of the gamma function.")
gdtr = _function(distributions.GDTR, "The gamma distribution function: (rate, shape, x).")
gdtrc = _function(distributions.GDTRC, "The gamma survival function: (rate, shape, x).")
huber = _function(ops.HUBER, "The Huber loss: (delta, r).")
hyp1f1 = _function(ops.HYP1F1, "The confluent hypergeometric function: (a, b, x).")
i0 = _function(ops.I0, "The modified Bessel function of the first kind, of order 0.")
i0e = _function(ops.I0E, "exp(-|x|) i0(x).")
i1 = _function(ops.I1, "The modified Bessel function of the first kind, of order 1.")
i1e = _function(ops.I1E, "exp(-|x|) i1(x).")
inv_boxcox = _function(ops.INV_BOXCOX, "The inverse of `boxcox`: (y, lambda).")
inv_boxcox1p = _function(ops.INV_BOXCOX1P, "The inverse of `boxcox1p`: (y, lambda).")
j0 = _function(ops.J0, "The Bessel function of the first kind, of order 0.")
j1 = _function(ops.J1, "The Bessel function of the first kind, of order 1.")
k0 = _function(ops.K0, "The modified Bessel function of the second kind, of order 0.")
k0e = _function(ops.K0E, "exp(x) k0(x).")
k1 = _function(ops.K1, "The modified Bessel function of the second kind, of order 1.")
k1e = _function(ops.K1E, "exp(x) k1(x).")
kl_div = _function(ops.KL_DIV, "x log(x / y) - x + y.")
log_expit = _function(ops.LOG_EXPIT, "The logarithm of `expit`, accurate in the tails.")
log_ndtr = _function(distributions.LOG_NDTR, "The logarithm of `ndtr`, accurate in the tails.")
loggamma = _function(ops.LOGGAMMA, "The principal branch of the logarithm of the gamma function.")
logit = _function(ops.LOGIT, "The inverse of `expit`.")
lpmv = _function(ops.LPMV, "The associated Legendre function: (order, degree, x).")
nbdtr = _function(distributions.NBDTR, "The negative binomial distribution function: (k, n, p).")
nbdtrc = _function(distributions.NBDTRC, "The negative binomial survival function: (k, n, p).")
nbdtri = _function(distributions.NBDTRI, "The inverse of `nbdtr` in p: (k, n, y).")
ndtr = _function(distributions.NDTR, "The standard normal distribution function.")
ndtri = _function(distributions.NDTRI, "The inverse of `ndtr`.")
pdtr = _function(distributions.PDTR, "The Poisson distribution function: (k, mean).")
pdtrc = _function(distributions.PDTRC, "The Poisson survival function: (k, mean).")
pdtri = _function(distributions.PDTRI, "The inverse of `pdtr` in the mean: (k, y).")
poch = _function(ops.POCH, "The rising factorial: (z, m).")
polygamma = _function(ops.POLYGAMMA, "The n-th derivative of `digamma`: (n, x).")
pseudo_huber = _function(ops.PSEUDO_HUBER, "A smooth form of the Huber loss: (delta, r).")
psi = _function(ops.PSI, "The derivative of the logarithm of the gamma function.")
radian = _function(ops.RADIAN, "An angle in radians: (degrees, minutes, seconds).")
rel_entr = _function(ops.REL_ENTR, "x log(x / y), a term of a relative entropy.")
rgamma = _function(ops.RGAMMA, "One over the gamma function.")
sinc = _function(ops.SINC, "sin(pi x) / (pi x).")
sindg = _function(ops.SINDG, "The sine of an angle in degrees.")
spence = _function(ops.SPENCE, "Spence's function, the dilogarithm.")
stdtr = _function(distributions.STDTR, "Student's t distribution function: (df, t).")
stdtrit = _function(distributions.STDTRIT, "The inverse of `stdtr` in t: (df, p).")
tandg = _function(ops.TANDG, "The tangent of an angle in degrees.")
xlog1py = _function(ops.XLOG1PY, "x log(1 + y), and zero where x is.")
xlogy = _function(ops.XLOGY, "x log(y), and zero where x is.")
y0 = _function(ops.Y0, "The Bessel function of the second kind, of order 0.")
y1 = _function(ops.Y1, "The Bessel function of the second kind, of order 1.")
yn = _function(ops.YN, "The Bessel function of the second kind: (order, x).")
zetac = _function(ops.ZETAC, "Riemann's zeta function minus one.")
digamma = psi


def zeta(x: Operand, q: Operand | None = None) -> Tensor:
    """Riemann's zeta function, or with `q` Hurwitz's."""
    return apply(ops.RIEMANN_ZETA, x) if q is None else apply(ops.HURWITZ_ZETA, x, q)


def multigammaln(a: Operand, d: int) -> Tensor:
    """The logarithm of the multivariate gamma function of dimension `d`."""
    if d != int(d) or d < 1:
        raise ValueError(f"the dimension must be a positive whole number, not {d}")
    if not (add(a, 0.0) > (d - 1) / 2).all():
        raise ValueError(f"multigammaln needs values above {(d - 1) / 2}")
    total = gammaln(a)
    for j in range(1, int(d)):
        total = total + gammaln(add(a, -j / 2))
    return total + int(d) * (int(d) - 1) / 4 * math.log(math.pi)


def logsumexp(a: Operand, axis: int | Shape | None = None, *, keepdims: bool = False) -> Tensor:
    """log(sum(exp(a))), without overflow."""
    return apply(ops.LOGSUMEXP, a, axis=axes(axis), keepdims=keepdims)


def softmax(x: Operand, axis: int | Shape | None = None) -> Tensor:
    """exp(x), scaled so that it sums to one over `axis`."""
    return apply(ops.SOFTMAX, x, axis=axes(axis))


def log_softmax(x: Operand, axis: int | Shape | None = None) -> Tensor:
    """The logarithm of `softmax`, accurate where that underflows."""
    return apply(ops.LOG_SOFTMAX, x, axis=axes(axis))
