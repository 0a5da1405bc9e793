"""Speed tricks that the trainers pass into the plain models. Each is tested against the plain form."""
