"""BERT in Flax NNX. `model`, `step`, `optimizers`, `trainer` and `tracing` pair with `ferry_tf1.swag`'s."""
