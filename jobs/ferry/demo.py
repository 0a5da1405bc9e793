"""`ferry demo`: one run that begins on TF 1.15 and goes on, twice, from the same checkpoint."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ferry import parity
from ferry.backends import tf1_runtime
from ferry.data.tokenizing import tokenize
from ferry.gpt2.sample import sample_gpt2
from ferry.gpt2.train import train_gpt2
from ferry.runs.recording import read_metrics
from ferry.weights import models
from ferry_core import events

TEXT = Path(__file__).with_name("demo.txt")
PROMPT = "Of the night crossing. The pilot"
HANDOVER, LAST_STEP = 3, 8
WINDOW = 128
AGREEMENT = 1e-4  # between the two losses at any step


@dataclass(frozen=True)
class Outcome:
    losses: dict[str, dict[int, float]]  # by back end, then by step
    sample: str
    check: parity.Result
    report: Path

    @property
    def largest_gap(self) -> float:
        return max(abs(loss - self.losses["tf1"][step]) for step, loss in self.losses["jax"].items())

    @property
    def curves_agree(self) -> bool:
        return self.largest_gap <= AGREEMENT


def run(out: Path, model_name: str, emit: events.Emit) -> Outcome:
    """Every part resumes, so a second demo in the same folder picks up where the first stopped."""

    def announce(title: str) -> None:
        emit(events.Note(f"\n== {title}"))

    tf1_runtime.ensure(emit)
    n_ctx = models.read_hparams(models.gpt2_folder(model_name, emit)).n_ctx
    dataset, report = out / "text.npz", out / "report"
    runs = {
        backend: out / backend if out.is_absolute() else f"./{out / backend}" for backend in ("tf1", "jax")
    }
    recipe: dict[str, Any] = {"model_name": model_name, "dataset": dataset, "seed": 1}
    recipe |= {"optimizer": "adam", "learning_rate": 1e-4, "sample_ctx": min(WINDOW, n_ctx)}

    def train(backend: str, steps: int, **flags: Any) -> Path:
        flags |= {"backend": backend, "run_name": runs[backend], "steps": steps, "max_to_keep": 1}
        return Path(train_gpt2(on_event=emit, **recipe, **flags))

    announce("Tokenize a short text")
    tokenize(TEXT, dataset, model_name=model_name, on_event=emit)
    announce(f"Fine-tune {model_name} on TensorFlow 1.15 for {HANDOVER} steps")
    begun = train("tf1", HANDOVER)
    announce(f"Continue that run on JAX, to step {LAST_STEP}")
    moved = train("jax", LAST_STEP, restore_from=begun)
    announce(f"Continue it on TensorFlow 1.15 too, to step {LAST_STEP}")
    train("tf1", LAST_STEP)
    announce("Sample from the JAX run")
    prompt = PROMPT[: n_ctx // 2]
    [sample] = sample_gpt2(
        restore_from=moved, prompt=prompt, length=min(48, n_ctx // 2), top_k=40, seed=1, on_event=emit
    )
    announce("Compare the two back ends, tensor by tensor")
    check = parity.check_gpt2(report=report, steps=2, on_event=emit, **recipe)

    def curve(folder: Path) -> dict[int, float]:
        return {line["step"]: line["loss"] for line in read_metrics(folder) if "loss" in line}

    return Outcome({"tf1": curve(begun), "jax": curve(moved)}, sample, check, report / "parity.html")
