"""Check a user's own JAX port against their TF1 graph. `check.py` has the whole way, top to bottom.

Both sides become a `tape` of primitive operations. `proposal` maps weights by their place in the `flow`, and `search`
tries other `moves` where the activations disagree. `matching` pairs activations by value, `divergence` finds the first
without a partner, and `traps` says why. `training` compares gradients and updates.
"""
