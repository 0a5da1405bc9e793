"""The swarm on JAX: a member is a Ray actor. The coordinator itself never starts JAX."""
