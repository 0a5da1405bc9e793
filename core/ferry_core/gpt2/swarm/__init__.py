"""The swarm: independent members train, and a coordinator averages their weights."""
