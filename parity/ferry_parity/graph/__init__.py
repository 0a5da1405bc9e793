"""One step of any graph on two back ends: the search for the first node that differs, and the losses of a run."""
