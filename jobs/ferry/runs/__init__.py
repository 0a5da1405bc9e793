"""A run's folder, whichever trainer fills it: its lock, its job, its logs and its hosts."""
