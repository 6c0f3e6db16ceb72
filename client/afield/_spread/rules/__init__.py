"""The rules for ops on spread tensors, by the names that the ops' records give them."""

from afield._spread.call import Rule
from afield._spread.rules import (
    by_name,
    counting,
    creating,
    drawing,
    factoring,
    indexing,
    joining,
    reducing,
    reshaping,
    viewing,
)

RULES: dict[str, Rule] = {
    **by_name.RULES,
    **counting.RULES,
    **creating.RULES,
    **drawing.RULES,
    **factoring.RULES,
    **indexing.RULES,
    **joining.RULES,
    **reducing.RULES,
    **reshaping.RULES,
    **viewing.RULES,
}
