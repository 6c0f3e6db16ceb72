"""SciPy's special functions. Only a worker that runs one needs SciPy."""

import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from afield_core.dtypes import DType
from afield_core.op import Family, Op
from afield_core.ops.inference import spec_of
from afield_core.ops.reductions import reduced_shape
from afield_core.spec import Array, Scalar, Shape, Spec


def _from_scipy(name: str) -> Callable[..., Any]:
    try:
        special = importlib.import_module("scipy.special")
    except ImportError as error:
        raise ImportError(
            f"af.special.{name} needs SciPy on the worker. Install afield[special] there."
        ) from error
    function: Callable[..., Any] = getattr(special, name)
    return function


def _result_dtype(*operands: Any) -> DType:
    """Single precision stays, and all else is computed in double.

    SciPy's own choice for small integers and float16 differs from function to function, and the
    client has no SciPy to ask.
    """
    promoted = np.result_type(*(getattr(operand, "dtype", operand) for operand in operands))
    return promoted if promoted.char in "fFD" else np.dtype(np.float64)


def _elementwise(name: str, arity: int, cost: float, *complex_at: int, scipy_name: str = "") -> Op:
    """`complex_at` are the positions of the operands that may be complex."""

    def infer(*operands: Spec | Scalar) -> Spec:
        if len(operands) != arity:
            raise TypeError(f"{name} takes {arity} operands, not {len(operands)}")
        specs = [spec_of(operand) for operand in operands]
        for position, spec in enumerate(specs):
            if spec.dtype.kind == "c" and position not in complex_at:
                raise TypeError(f"operand {position + 1} of {name} must be real")
        return Spec(np.broadcast_shapes(*(spec.shape for spec in specs)), _result_dtype(*operands))

    def kernel(xp: ModuleType, *operands: Array | Scalar) -> Any:
        dtype = _result_dtype(*operands)
        real = np.finfo(dtype).dtype
        arrays = [xp.asarray(x, dtype=dtype if xp.iscomplexobj(x) else real) for x in operands]
        return xp.asarray(_from_scipy(scipy_name or name)(*arrays), dtype=dtype)

    return Op(f"special.{name}", infer, kernel, family=Family.ELEMENTWISE, cost=cost)


BDTR = _elementwise("bdtr", 3, 200.0)
BDTRC = _elementwise("bdtrc", 3, 200.0)
BDTRI = _elementwise("bdtri", 3, 1000.0)
BETAINC = _elementwise("betainc", 3, 200.0)
BETAINCC = _elementwise("betaincc", 3, 400.0)
BETAINCINV = _elementwise("betaincinv", 3, 1500.0)
BETALN = _elementwise("betaln", 2, 60.0)
BINOM = _elementwise("binom", 2, 60.0)
BOXCOX = _elementwise("boxcox", 2, 20.0)
BOXCOX1P = _elementwise("boxcox1p", 2, 20.0)
CBRT = _elementwise("cbrt", 1, 15.0)
CHDTR = _elementwise("chdtr", 2, 60.0)
CHDTRC = _elementwise("chdtrc", 2, 60.0)
CHDTRI = _elementwise("chdtri", 2, 500.0)
COSDG = _elementwise("cosdg", 1, 10.0)
COSM1 = _elementwise("cosm1", 1, 10.0)
COTDG = _elementwise("cotdg", 1, 15.0)
ELLIPK = _elementwise("ellipk", 1, 15.0)
ELLIPKM1 = _elementwise("ellipkm1", 1, 15.0)
ENTR = _elementwise("entr", 1, 8.0)
ERF = _elementwise("erf", 1, 10.0, 0)
ERFC = _elementwise("erfc", 1, 10.0, 0)
ERFCINV = _elementwise("erfcinv", 1, 20.0)
ERFCX = _elementwise("erfcx", 1, 10.0, 0)
ERFINV = _elementwise("erfinv", 1, 20.0)
EXP1 = _elementwise("exp1", 1, 100.0, 0)
EXP10 = _elementwise("exp10", 1, 10.0)
EXP2 = _elementwise("exp2", 1, 10.0)
EXPI = _elementwise("expi", 1, 100.0, 0)
EXPIT = _elementwise("expit", 1, 8.0)
EXPN = _elementwise("expn", 2, 100.0)
EXPREL = _elementwise("exprel", 1, 10.0)
FDTR = _elementwise("fdtr", 3, 200.0)
FDTRC = _elementwise("fdtrc", 3, 200.0)
FDTRI = _elementwise("fdtri", 3, 1500.0)
GAMMA = _elementwise("gamma", 1, 20.0, 0)
GAMMAINC = _elementwise("gammainc", 2, 60.0)
GAMMAINCC = _elementwise("gammaincc", 2, 60.0)
GAMMAINCCINV = _elementwise("gammainccinv", 2, 500.0)
GAMMAINCINV = _elementwise("gammaincinv", 2, 500.0)
GAMMALN = _elementwise("gammaln", 1, 15.0)
GAMMASGN = _elementwise("gammasgn", 1, 5.0)
GDTR = _elementwise("gdtr", 3, 60.0)
GDTRC = _elementwise("gdtrc", 3, 60.0)
HUBER = _elementwise("huber", 2, 5.0)
HYP1F1 = _elementwise("hyp1f1", 3, 500.0, 2)
I0 = _elementwise("i0", 1, 45.0)
I0E = _elementwise("i0e", 1, 45.0)
I1 = _elementwise("i1", 1, 45.0)
I1E = _elementwise("i1e", 1, 45.0)
INV_BOXCOX = _elementwise("inv_boxcox", 2, 20.0)
INV_BOXCOX1P = _elementwise("inv_boxcox1p", 2, 20.0)
J0 = _elementwise("j0", 1, 20.0)
J1 = _elementwise("j1", 1, 20.0)
K0 = _elementwise("k0", 1, 60.0)
K0E = _elementwise("k0e", 1, 60.0)
K1 = _elementwise("k1", 1, 60.0)
K1E = _elementwise("k1e", 1, 60.0)
KL_DIV = _elementwise("kl_div", 2, 10.0)
LOG_EXPIT = _elementwise("log_expit", 1, 20.0)
LOG_NDTR = _elementwise("log_ndtr", 1, 25.0, 0)
LOGGAMMA = _elementwise("loggamma", 1, 20.0, 0)
LOGIT = _elementwise("logit", 1, 10.0)
LPMV = _elementwise("lpmv", 3, 200.0)
NBDTR = _elementwise("nbdtr", 3, 200.0)
NBDTRC = _elementwise("nbdtrc", 3, 200.0)
NBDTRI = _elementwise("nbdtri", 3, 1000.0)
NDTR = _elementwise("ndtr", 1, 15.0, 0)
NDTRI = _elementwise("ndtri", 1, 15.0)
PDTR = _elementwise("pdtr", 2, 60.0)
PDTRC = _elementwise("pdtrc", 2, 60.0)
PDTRI = _elementwise("pdtri", 2, 500.0)
POCH = _elementwise("poch", 2, 50.0)
POLYGAMMA = _elementwise("polygamma", 2, 300.0)
PSEUDO_HUBER = _elementwise("pseudo_huber", 2, 20.0)
PSI = _elementwise("psi", 1, 15.0, 0)
RADIAN = _elementwise("radian", 3, 3.0)
REL_ENTR = _elementwise("rel_entr", 2, 10.0)
RGAMMA = _elementwise("rgamma", 1, 30.0, 0)
SINC = _elementwise("sinc", 1, 20.0, 0)
SINDG = _elementwise("sindg", 1, 10.0)
SPENCE = _elementwise("spence", 1, 20.0, 0)
STDTR = _elementwise("stdtr", 2, 200.0)
STDTRIT = _elementwise("stdtrit", 2, 400.0)
TANDG = _elementwise("tandg", 1, 15.0)
XLOG1PY = _elementwise("xlog1py", 2, 12.0, 0, 1)
XLOGY = _elementwise("xlogy", 2, 6.0, 0, 1)
Y0 = _elementwise("y0", 1, 25.0)
Y1 = _elementwise("y1", 1, 25.0)
YN = _elementwise("yn", 2, 60.0)
ZETAC = _elementwise("zetac", 1, 30.0)
RIEMANN_ZETA = _elementwise("riemann_zeta", 1, 50.0, 0, scipy_name="zeta")
HURWITZ_ZETA = _elementwise("hurwitz_zeta", 2, 300.0, 0, scipy_name="zeta")


def _along_axes(name: str, family: Family) -> Op:
    def infer(operand: Spec | Scalar, *, axis: int | Shape | None, **attributes: bool) -> Spec:
        x = spec_of(operand)
        reduces = family is Family.REDUCTION
        # Only a sum is defined over an empty axis, and softmax starts by taking a maximum.
        (np.sum if reduces else np.max)(x.miniature(), axis=axis)
        shape = reduced_shape(x.shape, axis, **attributes) if reduces else x.shape
        return Spec(shape, _result_dtype(x))

    def kernel(xp: ModuleType, x: Array, **attributes: Any) -> Any:
        x = xp.asarray(x)
        result = infer(Spec(x.shape, x.dtype), **attributes)
        if not x.size:
            return xp.full(result.shape, -np.inf, dtype=result.dtype)
        computed = _from_scipy(name)(xp.asarray(x, dtype=result.dtype), **attributes)
        return xp.reshape(computed, result.shape)

    return Op(f"special.{name}", infer, kernel, family=family, cost=20.0)


LOGSUMEXP = _along_axes("logsumexp", Family.REDUCTION)
SOFTMAX = _along_axes("softmax", Family.OTHER)
LOG_SOFTMAX = _along_axes("log_softmax", Family.OTHER)
