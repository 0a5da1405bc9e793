"""PyTorch's side of `swag_seeds.py`. Arguments: MODEL_FOLDER FEATURES.npz SEED LEARNING_RATE bert|adamw"""

import json
import sys

import numpy as np
import torch
from transformers import BertForMultipleChoice, get_linear_schedule_with_warmup


def transformers_adamw(model, rate, steps):
    """With the defaults of transformers' Trainer."""
    optimizer = torch.optim.AdamW(model.parameters(), rate, weight_decay=0, fused=True)
    return optimizer, get_linear_schedule_with_warmup(optimizer, steps // 10, steps)


def berts_adam(model, rate, steps):
    groups = [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decays], "weight_decay": 0.01 * decays}
        for decays in (True, False)
    ]
    optimizer, warm_up = torch.optim.AdamW(groups, rate, eps=1e-6, fused=True), steps // 10
    for p in model.parameters():  # after this many steps, the bias correction is 1
        optimizer.state[p] = {
            "step": torch.tensor(1e6),
            "exp_avg": torch.zeros_like(p),
            "exp_avg_sq": torch.zeros_like(p),
        }
    return optimizer, torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: step / warm_up if step < warm_up else 1 - step / steps
    )


def main(folder, features, seed, rate, optimizer_name):
    torch.manual_seed(int(seed))
    stored = {name: torch.tensor(value) for name, value in np.load(features).items()}
    model = BertForMultipleChoice.from_pretrained(folder)
    model.classifier.load_state_dict({"weight": stored["head"], "bias": torch.zeros(1)})

    def forward(split, rows):
        ids, mask, segments, labels = (
            stored[f"{split}/{name}"][rows].long()
            for name in ("input_ids", "input_mask", "segment_ids", "labels")
        )
        ids, mask, segments = (x[..., : mask.sum(-1).max()].contiguous() for x in (ids, mask, segments))
        return model(ids, attention_mask=mask, token_type_ids=segments, labels=labels), labels

    make = {"bert": berts_adam, "adamw": transformers_adamw}[optimizer_name]
    optimizer, schedule = make(model.train(), float(rate), len(stored["batches"]))
    for rows in stored["batches"]:
        forward("train", rows)[0].loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    model.eval()
    with torch.inference_mode():
        scored = [forward("val", rows) for rows in torch.arange(len(stored["val/labels"])).split(50)]
    right = torch.cat([output.logits.argmax(-1) == labels for output, labels in scored])
    print(json.dumps({"val_accuracy": right.float().mean().item()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
