"""The size of a GPT-2, and the tensors that its checkpoints hold."""

from __future__ import annotations

from dataclasses import dataclass

from ferry_core.errors import UserError

LIMITS = {"n_vocab": 1 << 20, "n_ctx": 1 << 20, "n_embd": 1 << 16, "n_head": 1 << 10, "n_layer": 1 << 10}
MAX_WEIGHTS = 1 << 36  # forty times 1558M
EMBEDDINGS = ("model/wpe", "model/wte")
FINAL_NORM = ("model/ln_f/g", "model/ln_f/b")

# Optimizer state is stored as WEIGHT/SLOT. Adam's two names are those that tf.train.AdamOptimizer gives.
ADAM_MEAN, ADAM_SQUARE = "Adam", "Adam_1"
ADAFACTOR_ROWS, ADAFACTOR_COLUMNS, ADAFACTOR_SQUARE = "adafactor_r", "adafactor_c", "adafactor_v"
OPTIMIZER_STEP = "optimizer_step"  # int64: the updates that the slots have seen


@dataclass(frozen=True)
class Hparams:
    """The contents of OpenAI's `hparams.json`."""

    n_vocab: int = 50257
    n_ctx: int = 1024
    n_embd: int = 768
    n_head: int = 12
    n_layer: int = 12

    def __post_init__(self) -> None:
        for name, limit in LIMITS.items():
            value = getattr(self, name)
            if type(value) is not int or not 1 <= value <= limit:
                raise UserError(f"{name} must be a whole number from 1 to {limit}, not {value!r}")
        if self.n_embd % self.n_head:
            raise UserError(f"n_embd {self.n_embd} does not divide into n_head {self.n_head} heads")
        weights = (self.n_vocab + self.n_ctx + 12 * self.n_layer * self.n_embd) * self.n_embd
        if weights > MAX_WEIGHTS:
            raise UserError(f"these sizes make {weights:,} weights; the limit is {MAX_WEIGHTS:,}")

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight by its TF1 name, in the order of creation."""
        width = self.n_embd
        shapes: dict[str, tuple[int, ...]] = {
            "model/wpe": (self.n_ctx, width),
            "model/wte": (self.n_vocab, width),
        }

        def norm(scope: str) -> None:
            shapes.update({f"{scope}/g": (width,), f"{scope}/b": (width,)})

        def dense(scope: str, inputs: int, outputs: int) -> None:
            # The leading 1 is the kernel width of the convolution that OpenAI's layer was named after.
            shapes.update({f"{scope}/w": (1, inputs, outputs), f"{scope}/b": (outputs,)})

        for layer in range(self.n_layer):
            block = f"model/h{layer}"
            norm(f"{block}/ln_1")
            dense(f"{block}/attn/c_attn", width, 3 * width)
            dense(f"{block}/attn/c_proj", width, width)
            norm(f"{block}/ln_2")
            dense(f"{block}/mlp/c_fc", width, 4 * width)
            dense(f"{block}/mlp/c_proj", 4 * width, width)
        norm("model/ln_f")
        return shapes

    def training_flops(self, context: int) -> int:
        """Per token, forward and back, as model FLOPs utilization counts them (PaLM, appendix B)."""
        in_products = 12 * self.n_layer * self.n_embd**2 + self.n_vocab * self.n_embd
        return 6 * in_products + 12 * self.n_layer * self.n_embd * context


_SMALL, _MEDIUM = Hparams(), Hparams(n_embd=1024, n_head=16, n_layer=24)
STOCK = {
    "117M": _SMALL,
    "124M": _SMALL,
    "345M": _MEDIUM,
    "355M": _MEDIUM,
    "774M": Hparams(n_embd=1280, n_head=20, n_layer=36),
    "1558M": Hparams(n_embd=1600, n_head=25, n_layer=48),
}


def slot_shapes(optimizer: str, shape: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The slots that `optimizer` keeps for a weight of `shape`."""
    if optimizer in ("adam", "adamw", "nanogpt"):
        return {ADAM_MEAN: shape, ADAM_SQUARE: shape}
    if optimizer == "sgd":
        return {}
    if len(shape) < 2:
        return {ADAFACTOR_SQUARE: shape}
    return {ADAFACTOR_ROWS: shape[:-1], ADAFACTOR_COLUMNS: shape[:-2] + shape[-1:]}
