"""What a graph says of itself: its step, inputs, optimizers and layers. Each returns data, and nothing is run."""
