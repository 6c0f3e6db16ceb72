"""The record that describes one op to the client and to the worker."""

import enum
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn, Protocol, TypeAlias

from afield_core.spec import Scalar, Shape, Spec

# The system maps and clears each new page, which is most of the time of an op that copies or fills.
_FRESH_MEMORY_NS_PER_BYTE = 0.4


class Effect(enum.Enum):
    """What an op does to storage."""

    # Its results share no memory with its operands or with each other.
    FRESH = enum.auto()
    # Its results may alias the first operand. It runs where that is, even when cancelled.
    VIEW = enum.auto()
    # It reads and changes the first operand in place, and has no result.
    UPDATE = enum.auto()
    # It copies the second operand into part of the first, and has no result.
    ASSIGN = enum.auto()


class Family(enum.Enum):
    """How a large op can be cut into blocks."""

    # Each result element depends on the same element of the broadcast operands alone.
    ELEMENTWISE = enum.auto()
    # One operand, with `axis` (None, an int or a tuple) and `keepdims` among its attributes.
    REDUCTION = enum.auto()
    MATMUL = enum.auto()
    OTHER = enum.auto()


class ZeroD(enum.Enum):
    """Whether an op's 0-d result acts as a NumPy scalar or as an array.

    `+=` rebinds a scalar, but writes to an array.
    """

    # As with NumPy's ufuncs and reductions. For a view, this means LIKE_OPERAND.
    SCALAR = enum.auto()
    ARRAY = enum.auto()
    # Whichever the first operand is.
    LIKE_OPERAND = enum.auto()
    # Whichever the inferred spec says.
    AS_INFERRED = enum.auto()


@dataclass(frozen=True)
class DataDependent:
    """Inferred in place of specs when the values decide the shapes: the caller then waits."""

    results: int = 1
    # What the results take at most, if that is known. A small op is then run as any other.
    most_bytes: int = 0


Inferred: TypeAlias = Spec | list[Spec] | DataDependent
# A label for each axis of a tensor, or None for an axis that the op needs whole.
Term: TypeAlias = tuple[Hashable, ...]


class Labels(NamedTuple):
    """The axes along which an op can run in pieces. Those with one label are cut together.

    The pieces' results are joined along a label that the results have, and summed over another.
    """

    operands: list[Term]
    # Of every result. Trailing axes without a label may be left out.
    results: Term


class Spreading(NamedTuple):
    """How an op runs on tensors that are spread over workers. What neither field serves gathers."""

    # labels(*operands, **attributes) takes what `infer` does.
    labels: Callable[..., Labels] | None = None
    # The name of a rule of the client's, which is tried first.
    rule: str | None = None
    # The places of the results that stay in one piece at any size.
    whole_results: tuple[int, ...] = ()


class Recorded(Protocol):
    """A gradient rule's view of one op that a tape recorded: operands, results and attributes.

    A rule asks only for the values that it needs.
    """

    @property
    def attributes(self) -> Mapping[str, Any]: ...
    @property
    def count(self) -> int:
        """The number of operands."""

    def shape(self, index: int) -> Shape:
        """An operand's shape. A scalar's is ()."""

    def operand(self, index: int) -> Any:
        """A tensor or a scalar. It raises if the tensor has been overwritten since."""

    def result(self, index: int = 0) -> Any:
        """Likewise."""

    def issue(self, op: "Op", /, *operands: Any, **attributes: Any) -> Any:
        """Issues an op that has no public function."""


# rule(xp, at, gradient, index) gives the gradient for one real floating operand, by ops of `xp` so
# that it can be differentiated again, or None where the result does not vary with that operand.
# It gives a NotDifferentiable where this operand, or these attributes, have no rule.
# `gradient` is that of the result: for several results a list, with None for those that have none.
# The tape sums what a rule gives over broadcast axes, and casts it to the operand's dtype.
GradientRule: TypeAlias = Callable[[Any, Recorded, Any, int], Any]


@dataclass(frozen=True)
class NotDifferentiable:
    """Stands in place of a gradient rule. A tape that needs the rule raises, with this reason."""

    reason: str


# For an op whose results are not floating, or do not vary with its operands. A tape passes it by.
CONSTANT = NotDifferentiable("its result is constant")
Gradient: TypeAlias = GradientRule | NotDifferentiable


def supplied_by_worker(*operands: Any, **attributes: Any) -> NoReturn:
    """The kernel of a stateful op, which needs the worker's containers, processes or files."""
    raise NotImplementedError("only a worker can run this op")


@dataclass(frozen=True, eq=False)
class Op:
    """One op. Operands are tensors and scalars; everything else is a keyword attribute.

    Attributes are None, bools, numbers, strings, dtypes, slices, Ellipsis and tuples of these.
    """

    # Unique among the built-in ops. Errors and profiles show it.
    name: str
    # infer(*operands, **attributes) sees a Spec for each tensor, and raises what NumPy would. It
    # gives a list for several results, and an empty one for a write. It is cached, so of a scalar
    # operand it may use only the type, and of an integer also the sign and the bit length.
    infer: Callable[..., Inferred]
    # kernel(xp, *operands, **attributes) gives an array, or a sequence of them for a list.
    kernel: Callable[..., Any]
    effect: Effect = Effect.FRESH
    family: Family = Family.OTHER
    # The caller waits for it, so that a `try` around the call catches its failure.
    checked: bool = False
    # A `GradientRule`, or the reason why there is none.
    gradient: Gradient | None = None
    # Its effects can outlive the context, so `close` waits for it.
    outlives: bool = False
    # It changes variables, or tensors that `effect` does not tell of, so Ctrl-C spares it.
    assigns: bool = False
    # How many shared variables it assigns.
    shared_assignments: int = 0
    # The NumPy ufunc that the kernel is, which can write into a buffer that it is given.
    ufunc: str | None = None
    # Roughly the nanoseconds that one core needs: a number for each element of the largest operand
    # or result, or a function of the same arguments as `infer` that gives the total. An op that
    # cannot be cut into blocks is charged at least for its results' memory, unless its cost is 0.
    cost: float | Callable[..., float] = 10.0
    zero_d: ZeroD = ZeroD.SCALAR
    # For `+=` and its kin: the op that gives the same values in a new array, which a tape follows.
    out_of_place: "Op | None" = None
    # For a write: the errors that its kernel raises only before it has changed anything.
    early_errors: tuple[type[Exception], ...] = ()
    # Attributes in which a NumPy integer keeps its dtype. In others it becomes an `int`.
    typed_attributes: tuple[str, ...] = ()
    # It works on variables, which lie in the worker's own process. So at any size it runs whole on
    # the executor's thread, where a cancel cannot split it.
    on_variables: bool = False
    # bind(**attributes) gives a function of the operands that does what `kernel` does with NumPy,
    # in fewer calls, or None for attributes that it does not serve.
    bind: Callable[..., Callable[..., Any] | None] | None = None
    # Without it, an op gathers, unless its family tells along which axes it can run in pieces.
    spreading: Spreading | None = None

    @property
    def is_stateful(self) -> bool:
        return self.kernel is supplied_by_worker

    def estimate_ns(
        self, operands: Sequence[Spec | Scalar], attributes: Mapping[str, Any], inferred: Inferred
    ) -> float:
        results = inferred if isinstance(inferred, list) else [inferred]
        if callable(self.cost):
            work_ns = self.cost(*operands, **attributes)
        elif self.effect is Effect.VIEW or self.on_variables or not self.cost:
            return 0.0
        else:
            sizes = (spec.size for spec in (*operands, *results) if isinstance(spec, Spec))
            work_ns = self.cost * max(sizes, default=0)
        if self.family is not Family.OTHER or self.effect is not Effect.FRESH:
            return work_ns
        result_bytes = sum(spec.nbytes for spec in results if isinstance(spec, Spec))
        return max(work_ns, _FRESH_MEMORY_NS_PER_BYTE * result_bytes)
