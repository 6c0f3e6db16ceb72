"""Guards: checks that the Python values which a traced function read are still the same.

`stepping` reports each bytecode instruction that the user's code runs, `operand_stack` works out
what it reads and writes, `reads` records that, and `codegen` turns the record into a function that
checks it. `volatile` recognizes the reads that no guard can check, such as the clock's.
"""
