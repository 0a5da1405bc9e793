"""Start a swarm, serve as one of its workers, and look in on one that is running."""
