"""Run by TF 1.15: `tf1_heads.py FIXTURE TENSORS OUT.npz ...` gives those tensors of a recorded graph's first batch."""

import sys

import numpy as np
import tensorflow as tf

for fixture, names, out in zip(sys.argv[1::3], sys.argv[2::3], sys.argv[3::3]):
    with tf.Session(graph=tf.Graph()) as session:
        prefix = f"{fixture}/run/model.ckpt-4"
        tf.train.import_meta_graph(f"{prefix}.meta").restore(session, prefix)
        feed = {name: values[0] for name, values in np.load(f"{fixture}/batches.npz").items()}
        np.savez(out, *session.run(names.split(), feed))
