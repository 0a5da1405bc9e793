"""Run by an interpreter that has transformers: `transformers_heads.py FOLDER...`.

Each export is loaded as the class that it names, and run on its `inputs.npz`. The results go to its `outputs.npz`.
"""

import sys
from pathlib import Path

import numpy as np
import torch
import transformers

for folder in map(Path, sys.argv[1:]):
    [name] = transformers.AutoConfig.from_pretrained(folder).architectures
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    inputs = {key: torch.tensor(value).long() for key, value in np.load(folder / "inputs.npz").items()}
    with torch.no_grad():
        outputs = model.eval()(**inputs)
    np.savez(
        folder / "outputs.npz", **{key: value for key, value in outputs.items() if torch.is_tensor(value)}
    )
