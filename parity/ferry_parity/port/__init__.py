"""Check a user's own JAX port against their TF1 graph. `check.py` has the whole way, top to bottom.

The `reference` and the `candidate` each become a `tape` of primitive operations. `proposal` maps weights by their place
in the flow of the data, and `search` tries other maps where the activations disagree. `matching` pairs activations by
value, and `divergence` finds the first without a partner and says why. `training` compares gradients and updates.

`ejection` writes a port with `ferry_graph.eject`, and `ejected` holds that to the graph before it is kept.
"""
