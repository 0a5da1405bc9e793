"""The host's side of `ferry run`: a user's script, on a TensorFlow whose Estimators hand their steps to ferry."""
