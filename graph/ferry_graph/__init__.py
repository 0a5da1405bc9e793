"""Reads any TF1 graph, and runs its step in JAX. It needs no TensorFlow."""
