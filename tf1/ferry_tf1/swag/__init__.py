"""BERT under TPUEstimator. `model`, `step`, `optimizers`, `trainer` and `tracing` pair with `ferry_jax.swag`'s."""
