"""The swarm on TF 1.15: a member is a session on a server."""
