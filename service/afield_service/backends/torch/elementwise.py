"""Elementwise kernels. NumPy chooses the dtype to compute in, and PyTorch promotes nothing."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

from afield_core import ops
from afield_core.dtypes import DType
from afield_service.backends.resident import Resident
from afield_service.backends.torch import tensors
from afield_service.backends.torch.tensors import BOOL, dtype_of
from afield_service.backends.torch.torch_call import Kernel, TorchCall, converted, require

Function: TypeAlias = Callable[..., torch.Tensor]


def _by_parts(function: Function) -> Function:
    """PyTorch scales a complex addend by 1 + 0j, which turns an infinity into a NaN."""

    def kernel(*operands: torch.Tensor) -> torch.Tensor:
        if not operands[0].is_complex():
            return function(*operands)
        return torch.view_as_complex(function(*map(torch.view_as_real, operands)).contiguous())

    return kernel


def _of_floats(function: Function) -> Function:
    return lambda x: function(x) if x.is_floating_point() else x


def _within(bound: float, function: Function) -> Function:
    """PyTorch's vector code overflows a little earlier than NumPy."""

    def kernel(x: torch.Tensor) -> torch.Tensor:
        require(not (x.abs() > bound).any())
        return function(x)

    return kernel


def _divisor(x2: torch.Tensor) -> torch.Tensor:
    """Dividing by 0, or the lowest integer by -1, would trap."""
    return torch.where((x2 == 0) | (x2 == -1) if x2.is_signed() else x2 == 0, 1, x2)


def _floor_divide(x1: torch.Tensor, x2: torch.Tensor) -> torch.Tensor:
    if x1.dtype == torch.float16:
        return _floor_divide(x1.float(), x2.float()).half()
    if x1.is_floating_point():
        _require_modest_quotient(x1, x2)
        return torch.where(x1.isinf() | x2.isinf(), x1 / x2, torch.floor_divide(x1, x2))
    quotient = torch.floor_divide(x1, _divisor(x2))
    return torch.where(
        x2 == 0, 0, torch.where(x2 == -1, -x1, quotient) if x2.is_signed() else quotient
    )


def _remainder(x1: torch.Tensor, x2: torch.Tensor) -> torch.Tensor:
    if not x1.is_floating_point():
        return torch.remainder(x1, _divisor(x2))
    _require_modest_quotient(x1, x2)
    rest = torch.remainder(x1, x2)
    return torch.where(rest == 0, rest.copysign(x2), rest)


def _require_modest_quotient(x1: torch.Tensor, x2: torch.Tensor) -> None:
    """PyTorch's `fmod` gives a NaN where the quotient overflows."""
    require(not ((x1 / x2).isinf() & x1.isfinite() & (x2 != 0)).any())


def _pow(x1: torch.Tensor, x2: torch.Tensor) -> torch.Tensor:
    if not x1.is_floating_point():
        require(not (x2 < 0).any())
    elif not x2.ndim and x2 == 2:
        return x1 * x1
    elif (x2 == 0.5).any():
        # NumPy takes a square root for some dtypes and strides, which shows at -0.0 and -inf.
        require(not (x1.signbit() & (x1.isinf() | (x1 == 0))).any())
    return torch.pow(x1, x2)


def _sign(x: torch.Tensor) -> torch.Tensor:
    return torch.where(x.isnan(), x, x.sign()) if x.is_floating_point() else x.sign()


_REAL, _ANY = "biuf", "biufc"
_OF_FLOATS = (
    "acos acosh asin asinh atan atanh cos exp expm1 log log1p log2 log10 reciprocal signbit sin "
    "sqrt tan tanh atan2 copysign divide hypot logaddexp nextafter"
)
_OF_REALS = "greater greater_equal less less_equal maximum minimum"
_OF_INTEGERS = "bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift"
# By the name of the op and of its ufunc: the function, and the kinds of dtype that it serves.
_UFUNCS: dict[str, tuple[Function, str]] = {
    **{name: (getattr(torch, name), "f") for name in _OF_FLOATS.split()},
    **{name: (getattr(torch, name), _REAL) for name in _OF_REALS.split()},
    **{name: (getattr(torch, name), "biu") for name in _OF_INTEGERS.split()},
    **{name: (getattr(torch, name), _ANY) for name in ("isfinite", "isinf", "isnan", "multiply")},
    **{
        f"logical_{x}": (getattr(torch, f"logical_{x}"), _REAL) for x in ("and", "or", "xor", "not")
    },
    **{name: (_of_floats(getattr(torch, name)), _REAL) for name in ("ceil", "floor", "trunc")},
    "abs": (torch.abs, "iufc"),
    "add": (_by_parts(torch.add), _ANY),
    "bitwise_invert": (torch.bitwise_not, "biu"),
    "conj": (torch.conj, "iufc"),
    "cosh": (_within(88, torch.cosh), "f"),
    "equal": (torch.eq, _ANY),
    "floor_divide": (_floor_divide, "iuf"),
    "negative": (_by_parts(torch.neg), "iufc"),
    "not_equal": (torch.ne, _ANY),
    "positive": (lambda x: x, "iufc"),
    "pow": (_pow, "iuf"),
    "remainder": (_remainder, "iuf"),
    "sign": (_sign, "iuf"),
    "sinh": (_within(88, torch.sinh), "f"),
    "square": (lambda x: x * x, "iufc"),
    "subtract": (_by_parts(torch.sub), "iufc"),
}


def _loop(name: str, operands: tuple[Any, ...]) -> tuple[DType, ...]:
    """The dtypes of the ufunc's inputs and output. A Python number adapts to the other operand."""
    require(any(type(x) is Resident for x in operands))
    given = [type(x) if type(x) in (int, float, complex) else dtype_of(x) for x in operands]
    loop: tuple[DType, ...] = getattr(np, name).resolve_dtypes((*given, None))
    return loop


def _evaluate(name: str, call: TorchCall, operands: tuple[Any, ...]) -> tuple[torch.Tensor, DType]:
    function, kinds = _UFUNCS[name]
    *inputs, output = _loop(name, operands)
    values = [call.numbers(x, dtype, kinds) for x, dtype in zip(operands, inputs, strict=True)]
    return function(*values), output


def _fresh(name: str) -> Kernel:
    return lambda call, *operands: _evaluate(name, call, operands)[0]


def _in_place(name: str) -> Kernel:
    def kernel(call: TorchCall, target: Resident, other: Any) -> list[torch.Tensor]:
        tensors.write(target, converted(*_evaluate(name, call, (target, other)), target.dtype))
        return []

    return kernel


def _clip(call: TorchCall, x: Any, *bounds: Any, sides: tuple[str, ...]) -> torch.Tensor:
    values = call.numbers(x, call.dtype, "iuf")
    given = dict(zip(sides, bounds, strict=True))
    for side, limit in (("min", torch.maximum), ("max", torch.minimum)):
        if side in given:
            values = limit(values, call.numbers(given[side], call.dtype))
    return values


def _round(call: TorchCall, x: Any, *, decimals: int) -> torch.Tensor:
    require(decimals == 0)
    return _of_floats(torch.round)(call.numbers(x, kinds="iuf"))


def _where(call: TorchCall, condition: Any, x1: Any, x2: Any) -> torch.Tensor:
    choices = call.bits(x1, call.dtype), call.bits(x2, call.dtype)
    return torch.where(call.numbers(condition, BOOL), *choices)


def _tanh_gradient(call: TorchCall, g: Any, x: Any) -> torch.Tensor:
    require(dtype_of(x) == call.dtype)
    cosh = call.numbers(x, kinds="f").cosh()
    return call.numbers(g, call.dtype) / cosh / cosh


KERNELS: dict[str, Kernel] = {
    **{name: _fresh(name) for name in _UFUNCS},
    **{
        op.name: _in_place(op.out_of_place.name)
        for op in ops.table().values()
        if op.out_of_place and op.out_of_place.name in _UFUNCS
    },
    "astype": lambda call, x, *, dtype: call.bits(x, dtype),
    "clip": _clip,
    "round": _round,
    "tanh_gradient": _tanh_gradient,
    "where": _where,
}
