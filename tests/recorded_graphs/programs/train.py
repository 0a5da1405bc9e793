"""Fine-tune GPT-2 for 20 steps, leaving the folder that nshepperd's trainer would: weights only, and a counter."""

import argparse
import json
from pathlib import Path

import tensorflow as tf
from gpt_2_simple.src import load_dataset, model, sample

STEPS = 20
# What a fork may replace.
Optimizer = tf.train.AdamOptimizer
gradients = tf.gradients
STARTS_AS = {}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    for name, kind in dict(
        dataset=str, model_name=str, run_name=str, batch_size=int, learning_rate=float
    ).items():
        parser.add_argument("--" + name, type=kind, required=True)
    args = parser.parse_args(argv)
    base, run = Path("models", args.model_name), Path("checkpoint", args.run_name)
    hparams = model.HParams(**json.loads((base / "hparams.json").read_text()))

    context = tf.placeholder(tf.int32, [args.batch_size, None])
    logits = model.model(hparams, context)["logits"]
    loss = tf.reduce_mean(
        tf.nn.sparse_softmax_cross_entropy_with_logits(labels=context[:, 1:], logits=logits[:, :-1])
    )
    sample.sample_sequence(hparams=hparams, length=16, context=context, batch_size=args.batch_size, top_k=40)
    weights = tf.trainable_variables()
    update = Optimizer(args.learning_rate).apply_gradients(zip(gradients(loss, weights), weights))
    tf.summary.scalar("loss", loss)
    saver = tf.train.Saver(weights)

    start = tf.train.load_checkpoint(str(base))
    sampler = load_dataset.Sampler(load_dataset.load_dataset(None, args.dataset, combine=0))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        for weight in weights:
            weight.load(start.get_tensor(STARTS_AS.get(weight.op.name, weight.op.name)))
        for _ in range(STEPS):
            session.run(update, {context: [sampler.sample(hparams.n_ctx) for _ in range(args.batch_size)]})
        counter = STEPS + 1
        run.mkdir(parents=True)
        saver.save(session, str(run / "model"), global_step=counter)
        (run / "counter").write_text(f"{counter}\n")


if __name__ == "__main__":
    main()
