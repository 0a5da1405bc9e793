"""GPT-2 on TF 1.15. `model`, `step`, `optimizers`, `sampling`, `member` and `tracing` pair with `ferry_jax.gpt2`'s."""
