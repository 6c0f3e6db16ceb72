"""The rules for ops on spread tensors, by the names that the ops' records give them."""

from afield._spread.call import Rule
from afield._spread.rules import (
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

_MODULES = counting, creating, drawing, factoring, indexing, joining, reducing, reshaping, viewing
RULES: dict[str, Rule] = {name: rule for each in _MODULES for name, rule in each.RULES.items()}
