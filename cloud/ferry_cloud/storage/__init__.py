"""`gs://` paths. Jobs and back ends see only local files: inputs are copied down, and a run is copied up."""
