"""The flags of `ferry swag run`. Those of the tutorial's `run_bert.py` keep their names and defaults."""

from __future__ import annotations

from dataclasses import dataclass

from ferry_core.errors import UserError
from ferry_core.hardware import Placement, masks_option, precision_for
from ferry_core.options import group, option

BASE, LARGE = "uncased_L-12_H-768_A-12", "uncased_L-24_H-1024_A-16"


@dataclass(frozen=True)
class Data:
    """Questions."""

    input_data: str = option(
        "",
        "A file or folder of SWAG CSV or Parquet, HellaSwag JSONL or the tutorial's JSONL. A new run needs it.",
        displaces=["encoding"],
    )
    encoding: str | None = option(None, "The encoding of those files, if it is not UTF-8.")
    do_lower_case: bool | None = option(
        None, "Lower the case and strip accents. Default: unless the vocabulary is cased."
    )
    max_seq_length: int = option(128, "Pieces in a context and ending together.", minimum=5, maximum=1 << 14)
    num_labels: int = option(4, "Endings in each question.", minimum=2, maximum=256)
    num_train: int = option(-1, "Train on only the first N questions; -1 is all.", minimum=-1)
    wikihow: bool = option(False, "Put ctx in the first segment and the bare ending in the second.")
    endingonly: bool = option(False, "Leave the first segment out.")


@dataclass(frozen=True)
class Actions:
    """What to do, and where to put it."""

    output_dir: str | None = option(
        None, "The run's folder. A run that is already there is resumed.", remembered=False
    )
    do_train: bool = option(False, "Train, and score the val set after each round.", remembered=False)
    predict_val: bool = option(False, "Write val-probs.npy.", remembered=False)
    predict_test: bool = option(
        False, "Write test-probs.npy, and predictions if the set has no labels.", remembered=False
    )
    predict_batch_size: int = option(16, "Questions scored at once.", minimum=1, maximum=1 << 16)
    vals_per_epoch: int = option(1, "Validation rounds in each epoch.", minimum=1)
    save_every: int = option(1000, "Steps between saves. Each round also ends with one.", minimum=1)


@dataclass(frozen=True)
class Model:
    """The model."""

    model_name: str | None = option(
        None,
        "A folder in Google's layout, or a model to download. "
        f"Default: the run's own, else that of --init_checkpoint, else {BASE}.",
        remembered=False,
    )
    bert_large: bool = option(False, f"Short for --model_name={LARGE}.", remembered=False)
    init_checkpoint: str | None = option(
        None, "First weights, in any format; False for random ones. Default: the model's.", remembered=False
    )
    gelu: str | None = option(
        None,
        "The tutorial's erf, or the tanh of Google's later code. Default: the first weights' own, else erf.",
        choices=("erf", "tanh"),
    )
    dtype: str = option(
        "float32",
        "Of matrix products. Weights and their state stay float32.",
        choices=("float32", "bfloat16"),
        displaces=["precision"],
    )

    def __post_init__(self) -> None:
        if self.bert_large and self.model_name not in (None, LARGE):
            raise UserError("--bert_large and --model_name name different models", hint="drop one")


@dataclass(frozen=True)
class Training:
    """Training."""

    train_batch_size: int = option(16, "Questions in a batch, over all devices.", minimum=1)
    accumulate_gradients: int = option(1, "Batches in each update.", minimum=1)
    optimizer: str = option(
        "bert",
        "BERT's Adam, which has no bias correction, or adamw, which is the same with it.",
        choices=("bert", "adamw"),
    )
    learning_rate: float = option(2e-5, "The rate at the end of warm-up; it then falls to 0.", minimum=0)
    num_train_epochs: int = option(3, "Passes over the training set.", minimum=1, maximum=10_000)
    warmup_proportion: float = option(0.1, "The share of steps spent warming up.", minimum=0, maximum=1)
    dropout: float | None = option(
        None, "The rate at every site. Default: the config's, and 0.1 in the head.", minimum=0, maximum=0.99
    )
    dropout_masks: str | None = masks_option()
    shards: int | None = option(
        None,
        "Clip the gradients of N parts of a batch and sum them, as N TPU cores did. "
        "Default: --num_tpu_cores with --use_tpu, else 1.",
        minimum=1,
    )
    shuffle: bool = option(True, "Shuffle the training set each epoch.")
    seed: int = option(0, "Of the order, the dropout and any new weights.", minimum=0, maximum=(1 << 31) - 1)


@dataclass(frozen=True)
class Tpu:
    """TF1 workers and TPU Nodes."""

    use_tpu: bool = option(False, "Run on a TPU. On JAX it must be this machine's.", remembered=False)
    master: str | None = option(None, "A TF1 worker's address, grpc://HOST:PORT.", remembered=False)
    tpu_name: str | None = option(
        None, "A TPU Node's address, or its name in the Cloud TPU API.", remembered=False
    )
    tpu_zone: str | None = option(None, "The zone in which to look up --tpu_name.", remembered=False)
    gcp_project: str | None = option(None, "The project in which to look up --tpu_name.", remembered=False)
    num_tpu_cores: int = option(8, "The cores of the TPU Node.", minimum=1, remembered=False)
    iterations_per_loop: int = option(
        1000, "Steps that a TPU Node takes between reports.", minimum=1, maximum=1_000_000
    )

    @property
    def is_named(self) -> bool:
        return bool(self.use_tpu or self.master or self.tpu_name)

    @property
    def address(self) -> str | None:
        """The worker's `grpc://` address, if it was given and need not be looked up."""
        given = self.master or (self.tpu_name if ":" in (self.tpu_name or "") else None)
        return given and (given if "://" in given else f"grpc://{given}")

    @property
    def needs_lookup(self) -> bool:
        return bool(self.use_tpu and self.tpu_name and not self.address)


@dataclass(frozen=True)
class Machine:
    """The back end."""

    backend: str | None = option(
        None,
        "Default: the run's own, else tf1 if a worker or TPU is named, else jax.",
        choices=("tf1", "jax"),
    )
    max_cores: int | None = option(
        None,
        "On JAX, the most devices to use on a host; on a CPU, how many to make. TF1 draws the masks of as many.",
        minimum=1,
        maximum=1024,
    )


@dataclass(frozen=True)
class SwagJob:
    data: Data = group(Data)
    actions: Actions = group(Actions)
    model: Model = group(Model)
    training: Training = group(Training)
    machine: Machine = group(Machine)
    placement: Placement = group(Placement)
    tpu: Tpu = group(Tpu)

    def __post_init__(self) -> None:
        batch = self.training.train_batch_size
        if self.actions.do_train and batch % self.shards:
            raise UserError(f"--train_batch_size={batch} does not divide into --shards={self.shards}")

    @property
    def precision(self) -> str:
        return precision_for(self.placement.precision, self.model.dtype)

    @property
    def gelu(self) -> str:
        return self.model.gelu or "erf"

    @property
    def shards(self) -> int:
        return self.training.shards or (self.tpu.num_tpu_cores if self.tpu.use_tpu else 1)
