"""The flags of `ferry gpt2 train`. Those of the old `train_multi.py` keep their names and defaults."""

from __future__ import annotations

from dataclasses import dataclass

from ferry_core.errors import UserError
from ferry_core.gpt2.swarm_options import Swarm
from ferry_core.hardware import DTYPES, Placement, masks_option
from ferry_core.options import group, option

OPTIMIZERS = ("adam", "adamw", "sgd", "ada", "adaw", "nanogpt")
MAX_BATCH = 1 << 20
MAX_POSITION = 2**31 - 1  # a schedule counts in int32
MAX_SEED = 2**32 - 1  # NumPy's RandomState, which the original drew its windows with


@dataclass(frozen=True)
class Model:
    """The model."""

    model_name: str = option(
        "117M", "A name under models/, a folder, or a name to download. Gives weights only.", remembered=False
    )
    restore_from: str = option(
        "latest",
        "Where a new run starts: `fresh` for the model's weights; `latest` for an old trainer's checkpoint in the "
        "run folder, else the same; or any checkpoint, whose step, optimizer state and data position carry over.",
        remembered=False,
    )
    fresh_model: bool = option(False, "Start from random weights.", remembered=False)
    truncate_weights: bool = option(
        False, "Cut or repeat weights whose shape does not fit, instead of refusing.", remembered=False
    )
    fill_missing: bool = option(
        False, "Take weights that the checkpoint lacks from --model_name.", remembered=False
    )
    n_ctx: int = option(-1, "Positions; -1 keeps the model's.", minimum=-1, remembered=False)
    n_embd: int = option(-1, "Width; -1 keeps the model's.", minimum=-1, remembered=False)
    n_head: int = option(-1, "Attention heads; -1 keeps the model's.", minimum=-1, remembered=False)
    n_layer: int = option(-1, "Blocks; -1 keeps the model's.", minimum=-1, remembered=False)
    dtype: str = option(
        "float32",
        "Precision of matrix products. Weights stay float32.",
        choices=DTYPES,
        displaces=["precision"],
    )


@dataclass(frozen=True)
class Data:
    """The data."""

    dataset: str | None = option(
        None,
        "Text or token files: a file, folder, glob, comma list or hf://datasets/OWNER/NAME.",
        displaces=["batches", "encoding"],
    )
    batches: str | None = option(
        None,
        "Train on exactly the [step, row, token] batches of this .npy or .npz instead.",
        displaces=["dataset", "steps", "batch_size", "sample_ctx"],
    )
    combine: int = option(
        50000, "Join small text files into chunks of at least this many characters.", minimum=0
    )
    encoding: str | None = option(None, "The encoding of text datasets, if it is not UTF-8.")
    batch_size: int = option(
        1, "Windows per step for each member, over all its cores.", minimum=1, maximum=MAX_BATCH
    )
    sample_ctx: int = option(-1, "Tokens per training window; -1 is n_ctx.", minimum=-1)
    shifted_targets: bool = option(
        False, "Draw one more token, so that every position has a target (nanoGPT)."
    )
    seed: int = option(
        -1, "Seeds windows, dropout, noise and new weights; -1 picks one.", minimum=-1, maximum=MAX_SEED
    )


@dataclass(frozen=True)
class Regularization:
    """Dropout and noise."""

    dropout: float = option(
        0.0, "Dropout of attention weights and of both residual branches.", minimum=0, maximum=0.99
    )
    attn_dropout: float | None = option(
        None, "Overrides --dropout for attention weights.", minimum=0, maximum=0.99
    )
    res_dropout: float | None = option(
        None, "Overrides --dropout for residual branches.", minimum=0, maximum=0.99
    )
    embd_dropout: float = option(0.0, "Dropout of the embeddings.", minimum=0, maximum=0.99)
    noise: float = option(
        0.0, "Chance that an input token is swapped for a random one.", minimum=0, maximum=1
    )

    @property
    def attention(self) -> float:
        return self.dropout if self.attn_dropout is None else self.attn_dropout

    @property
    def residual(self) -> float:
        return self.dropout if self.res_dropout is None else self.res_dropout


@dataclass(frozen=True)
class Optimizer:
    """The optimizer."""

    optimizer: str = option(
        "adamw",
        "adam is TF's and ada is Adafactor; adamw and adaw first shrink every weight by --weight_decay. nanogpt is "
        "PyTorch's AdamW with betas 0.9 and 0.95, which decays only matrices, in proportion to the rate.",
        choices=OPTIMIZERS,
    )
    weight_decay: float = option(1e-4, "Weight decay of adamw, adaw and nanogpt.", minimum=0, maximum=1)
    clip_norm: float = option(0.0, "Clip the gradient to this global norm; 0 does not clip.", minimum=0)
    accumulate_gradients: int = option(1, "Average this many batches for each step.", minimum=1, maximum=4096)
    sum_gradients: bool = option(False, "Sum those batches' gradients instead, as nshepperd's train.py did.")
    memory_saving_gradients: bool = option(False, "Compute each block again on the way back, to save memory.")
    only_train_transformer_layers: bool = option(False, "Freeze the token and position embeddings.")
    freeze_final_norm: bool = option(False, "Freeze ln_f, as nshepperd's train.py did with the embeddings.")


@dataclass(frozen=True)
class Schedule:
    """The learning rate."""

    learning_rate: float = option(1.5e-4, "The rate, or a schedule's peak.", minimum=0)
    learning_rate_min: float = option(1e-5, "A schedule's floor.", minimum=0)
    learning_rate_cos: bool = option(
        False,
        "The swarm's schedule: warm-up, then a repeating cosine, over examples.",
        displaces=["learning_rate_decay_steps"],
    )
    learning_rate_warmup: int = option(
        100, "Length of a schedule's warm-up.", minimum=0, maximum=MAX_POSITION
    )
    learning_rate_period: int = option(
        100, "Examples in each period of --learning_rate_cos.", minimum=1, maximum=MAX_POSITION
    )
    learning_rate_initial_step: int = option(
        0, "Added to the position in a schedule.", minimum=0, maximum=MAX_POSITION // 2
    )
    learning_rate_decay_steps: int = option(
        0,
        "nanoGPT's schedule, over steps: warm-up, then one cosine that reaches the floor at this step.",
        minimum=0,
        maximum=MAX_POSITION,
        displaces=["learning_rate_cos"],
    )

    def __post_init__(self) -> None:
        if self.learning_rate_cos and self.learning_rate_decay_steps:
            raise UserError(
                "--learning_rate_cos and --learning_rate_decay_steps are two schedules; choose one"
            )


@dataclass(frozen=True)
class Saving:
    """Saving."""

    save_every: int = option(-1, "Save every this many steps; -1 or 0 does not.", minimum=-1)
    save_time: float = option(15.0, "Save every this many minutes; -1 or 0 does not.", minimum=-1)
    max_to_keep: int = option(5, "Checkpoints to keep; -1 or 0 keeps all.", minimum=-1)
    keep_best: bool = option(False, "Also keep the checkpoint with the lowest validation loss, under best/.")
    save_on_ctrlc: bool = option(False, "No effect: Ctrl-C, SIGTERM and SIGHUP always save.")


@dataclass(frozen=True)
class Validation:
    """Validation."""

    val_every: int = option(0, "Validate every this many steps; 0 does not.", minimum=0)
    val_dataset: str | None = option(None, "What to validate on. Default: --dataset.")
    val_batch_size: int = option(1, "Windows in each validation batch.", minimum=1, maximum=MAX_BATCH)
    val_batch_count: int = option(
        80, "Validation batches. They are the same every time.", minimum=1, maximum=MAX_BATCH
    )


@dataclass(frozen=True)
class Samples:
    """Samples during training."""

    sample_every: int = option(100, "Generate text every this many steps; -1 or 0 does not.", minimum=-1)
    sample_length: int = option(-1, "Tokens in a sample; -1 is as many as fit.", minimum=-1)
    sample_num: int = option(1, "Samples each time.", minimum=1, maximum=1024)
    top_k: int = option(40, "Sample from the k likeliest tokens; 0 is all.", minimum=0)
    top_p: float = option(
        0.0, "Above 0, replaces --top_k: sample from this much probability.", minimum=0, maximum=1
    )


@dataclass(frozen=True)
class Cores:
    """Cores."""

    max_cores: int | None = option(
        None,
        "Cores for each member. Default: 4 on a TF1 TPU, every accelerator on JAX, 1 on a CPU.",
        minimum=1,
        maximum=1024,
    )
    skip_cores: int | None = option(
        None, "TF1: pass over the first cores. Default: 4 on a TPU, else 0.", minimum=0, maximum=1024
    )
    coreless: bool = option(False, "TF1: one replica, wherever TensorFlow puts it.")
    device: int | None = option(None, "No effect: it never moved the model.")


@dataclass(frozen=True)
class Tf1:
    """TF1 sessions."""

    dropout_masks: str | None = masks_option()
    init_tpu: bool = option(False, "Initialize a target's TPU system first.", remembered=False)
    allow_growth: bool = option(False, "Take GPU memory as it is needed.")
    allow_soft_placement: bool = option(False, "Run an op elsewhere if its core has no kernel for it.")
    disable_layout_optimizer: bool = option(False, "Turn off Grappler's layout pass.")
    colocate_gradients: bool = option(False, "Tie each gradient op to its forward op's device.")
    colocate_sum: bool = option(
        False, "Sum the cores' gradients on every core, instead of once on the first."
    )
    ungate_gradients: bool = option(False, "Let an op's gradients be used before all of them are ready.")
    no_report_tensor_allocations_upon_oom: bool = option(
        False, "Do not list the tensors when memory runs out."
    )


@dataclass(frozen=True)
class Debugging:
    """Debugging."""

    save_graph: bool = option(
        False, "Write the training step to the run folder: a TF graph, or StableHLO.", remembered=False
    )
    debug_before_training: bool = option(False, "Enter pdb before the first step.", remembered=False)
    debug_on_ctrlc: bool = option(False, "Enter pdb on Ctrl-C, after saving.", remembered=False)
    debug_print_all_vars: bool = option(
        False, "List the weights and the optimizer's state.", remembered=False
    )
    debug_print_trainable_vars: bool = option(False, "List the weights that are trained.", remembered=False)


@dataclass(frozen=True)
class Job:
    run_name: str = option(
        "run1",
        "The run's folder under checkpoint/, or a path that starts with /, ./ or gs://.",
        remembered=False,
    )
    backend: str | None = option(
        None,
        "Default: the run's own; for a new run tf1 with --targets, else jax.",
        choices=("tf1", "jax"),
        displaces=["ray_address"],
    )
    steps: int | None = option(
        None, "Stop at this step; None runs until stopped. Default: the run's own, else None.", minimum=0
    )
    config: str | None = option(
        None, "Preset flags: shakespeare, openwebtext-10k, openwebtext, or a .toml file.", remembered=False
    )
    model: Model = group(Model)
    data: Data = group(Data)
    regularization: Regularization = group(Regularization)
    optimizer: Optimizer = group(Optimizer)
    schedule: Schedule = group(Schedule)
    saving: Saving = group(Saving)
    validation: Validation = group(Validation)
    samples: Samples = group(Samples)
    cores: Cores = group(Cores)
    placement: Placement = group(Placement)
    swarm: Swarm = group(Swarm)
    tf1: Tf1 = group(Tf1)
    debugging: Debugging = group(Debugging)

    def __post_init__(self) -> None:
        if self.data.dataset and self.data.batches:
            raise UserError("--batches takes the place of --dataset; give only one")
        if self.data.sample_ctx in (0, 1):
            raise UserError("--sample_ctx must be at least 2, since a window needs a token to predict")
        if self.saving.keep_best and not self.validation.val_every:
            raise UserError("--keep_best needs --val_every")
        if self.model.fresh_model and self.model.restore_from not in ("latest", "fresh"):
            raise UserError("--fresh_model and --restore_from name two different starts; give only one")
        if not self.run_name.strip():
            raise UserError("--run_name is empty")
