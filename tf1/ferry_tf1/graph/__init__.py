"""A user's own graph on TensorFlow 1.15: its step, and its input pipeline. The modern side has checked both."""
