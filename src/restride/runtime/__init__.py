"""The one way from a call to a back end: read the operands, find the prepared call, allocate and launch."""
