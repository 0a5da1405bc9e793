"""Rewrites: each takes a graph and returns another, which is run and never saved."""
