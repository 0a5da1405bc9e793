"""Tensors whose sizes depend on the data: each is padded to a bound, and ops mask the padding."""
