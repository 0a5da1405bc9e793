"""Cuts a call into stages for TensorFlow and for the engine, by what the engine can run."""
