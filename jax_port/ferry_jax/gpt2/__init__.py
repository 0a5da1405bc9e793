"""GPT-2 in Flax NNX. `model`, `step`, `optimizers`, `sampling`, `member` and `tracing` pair with `ferry_tf1.gpt2`'s."""
