"""What both ends agree on about a traced function. `Program` in stream.proto has the rest."""

# The op that calls one. Its first operand is a tensor of the Program's bytes.
CALL = "function"
# A client's own ids never get this far.
FIRST_LOCAL_ID = 2**62
