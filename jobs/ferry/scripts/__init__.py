"""`ferry run`: a user's Estimator script runs on TF 1.15, as a TPU's host did, and this process is its device."""
