"""A script for the TF1 interpreter: take the SWAG trainer's TPU path as far as a CPU can. Prints JSON."""

import json
import select
import socket
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import tensorflow as tf
from tensorflow.python.tpu import tpu_system_metadata
from tensorflow.python.tpu.ops import tpu_ops
from tensorflow.python.training import monitored_session

from ferry_core.errors import UserError
from ferry_core.swag.job import Tpu
from ferry_core.swag.plan import Start
from ferry_tf1.gpt2 import model as gpt2
from ferry_tf1.saving import Bundle
from ferry_tf1.swag import estimator, master, optimizers, records, step
from ferry_tf1.swag import model as bert
from support import swag

FOLDER = Path(sys.argv[1])
START = Start(swag.MODEL / "bert_model.ckpt", {})
TRAIN = swag.features("default_train")
RECORDS = str(FOLDER / "train.tf_record")
LISTENER = socket.socket()  # the graphs need a master's address; this one is ours, and must stay uncalled
LISTENER.bind(("127.0.0.1", 0))
LISTENER.listen()
MASTER = f"grpc://127.0.0.1:{LISTENER.getsockname()[1]}"


class Built(Exception):
    """Raised in place of connecting."""


def tpu_graph(mode, cores, **flags):
    def stop_before_connecting(creator):
        creator._scaffold.finalize()
        raise Built(tf.get_default_graph(), creator._scaffold.saver)

    sizes = {"train_batch_size": 32, "predict_batch_size": 16}
    plan = swag.plan(layers=1, use_tpu=True, num_tpu_cores=cores, dropout=None, **sizes, **flags)
    system = tpu_system_metadata._TPUSystemMetadata(cores, cores // 8, 8, topology=None, devices=[])
    built = estimator.make_estimator(plan, START, str(FOLDER), MASTER, mode)
    metadata = mock.patch.object(tpu_system_metadata, "_query_tpu_system_metadata", return_value=system)
    session = mock.patch.object(
        monitored_session.ChiefSessionCreator, "create_session", stop_before_connecting
    )
    try:
        with metadata, session:
            if mode == "train":
                built.train(records.training_input(RECORDS, plan, TRAIN.lengths(), 0, 2), max_steps=2)
            else:
                next(built.predict(records.scoring_input(RECORDS, plan, len(TRAIN))))
    except Built as stopped:
        graph, saver = stopped.args
    operations = graph.get_operations()
    (replicate,) = (op for op in operations if op.type == "TPUReplicateMetadata")
    on_tpu = [op for op in operations if "_tpu_replicate" in op.node_def.attr]
    return {
        "replicas": replicate.get_attr("num_replicas"),
        "on_tpu": sorted({op.type for op in on_tpu}),
        "sums": sum(op.type == "CrossReplicaSum" for op in on_tpu),
        "feeding_hosts": sorted({op.device for op in operations if op.type == "InfeedEnqueueTuple"}),
        "saved": sorted(variable.op.name for variable in saver._var_list),
    }


def host_batches():
    """The rows and places that each of two hosts feeds to its cores in two steps."""
    plan = swag.plan(train_batch_size=8, shuffle=True)
    row_of = {ids.tobytes(): row for row, ids in enumerate(TRAIN.input_ids)}
    fed = []
    for host in range(2):
        params = {"batch_size": 2, "context": mock.Mock(current_host=host, num_hosts=2)}
        with tf.Graph().as_default(), tf.Session() as session:
            dataset = records.training_input(RECORDS, plan, TRAIN.lengths(), 4, 6)(params).batch(100)
            got = session.run(dataset.make_one_shot_iterator().get_next())
        rows = [row_of[ids.tobytes()] for ids in got["input_ids"].reshape(8, 4, 40)]
        fed.append({"rows": rows, "places": got[records.KEY][..., 2].ravel().tolist()})
    return fed


def as_inputs(features):
    parts = (features.input_ids, features.input_mask, features.segment_ids, features.labels)
    return step.Inputs(*(tf.constant(part, tf.int32) for part in parts))


def weights(plan):
    stored = Bundle(START.checkpoint)
    return {name: tf.constant(stored[name]) for name in plan.weight_shapes()}


def xla_run():
    """The TPU's model function, compiled by XLA, on one core, where a cross-replica sum changes nothing."""
    plan = swag.plan(use_tpu=True, num_tpu_cores=1, accumulate_gradients=2, train_batch_size=2)
    shapes = {**dict.fromkeys(records.SEQUENCES, (4, 4, 40)), records.LABEL: (4,), records.KEY: (4, 5)}
    specs = []

    def one_step(features):
        specs.append(estimator.model_fn(features, "train", plan, START))
        return specs[0].loss, specs[0].train_op

    alone = mock.patch.object(tpu_ops.gen_tpu_ops, "cross_replica_sum", lambda x, *_, **__: tf.identity(x))
    with tf.Graph().as_default() as graph, alone:
        estimator.tpu_estimator._create_global_step(graph)
        fed = {name: tf.placeholder(tf.int32, shape) for name, shape in shapes.items()}
        (loss,) = tf.xla.experimental.compile(one_step, [fed])
        scaffold = specs[0].scaffold_fn()
        with tf.train.MonitoredSession(tf.train.ChiefSessionCreator(scaffold)) as session:
            losses = []
            for rows in plan.batches(0, 20):
                batch = TRAIN[rows]
                feed = {fed[name]: getattr(batch, name) for name in records.SEQUENCES}
                feed.update({fed[records.LABEL]: batch.labels, fed[records.KEY]: np.zeros((4, 5))})
                losses.append(float(session.run(loss, feed)))
            ring = session.run(graph.get_collection(estimator.HISTORY)[0])
            final = session.run({variable.op.name: variable for variable in tf.trainable_variables()})
    gap = swag.largest_gap(final, np.load(swag.RECORDED / "final_onehot.npz"))
    return {"losses": losses, "ring": ring[:20].tolist(), "weight_gap": float(gap)}


def shared_shard():
    """Two replicas of one shard, fed alike, against that shard on its own."""
    plan = swag.plan(shards=1)
    doubled = mock.patch.object(tpu_ops.gen_tpu_ops, "cross_replica_sum", lambda x, *_, **__: 2 * x)
    with tf.Graph().as_default(), tf.Session() as session, doubled:
        arguments = weights(plan), as_inputs(TRAIN[:4]), tf.zeros([4, 5], tf.int32), plan
        alone, half = session.run([step.gradients(*arguments), step.gradients(*arguments, replicas=2)])
    twice = {name: 2 * part for name, part in half[2].items()}
    return {"norms": [float(alone[1]), float(2 * half[1])], "gap": float(swag.largest_gap(twice, alone[2]))}


def forward():
    """The logits in bfloat16, and one update from a gradient of 1."""
    plan = swag.plan(dtype="bfloat16")
    with tf.Graph().as_default(), tf.Session() as session:
        rounded = step.logits(weights(plan), as_inputs(swag.features("default_val")), plan)
        zero, one = tf.zeros([]), tf.ones([])
        moved = optimizers.update(
            {"bias": zero, "bias/adam_m": zero, "bias/adam_v": zero}, {"bias": one}, one
        )
        rounded, moved = session.run([rounded, moved])
    return {"bfloat16": rounded.tolist(), "first_update": float(moved["bias"])}


def own_variables():
    """What each model makes by itself, with no getter to hand it weights."""
    with tf.Graph().as_default():
        gpt2.model(tf.zeros([1, 4], tf.int32), gpt2.GPT2Config(n_layer=1))
        bert.multiple_choice(*as_inputs(TRAIN[:1])[:3], bert.BERTConfig(num_hidden_layers=1))
        return [[variable.op.name, variable.shape.as_list()] for variable in tf.trainable_variables()]


def lookups():
    def resolve(answer):
        service = mock.Mock()
        get = service.projects().locations().nodes().get
        get.return_value.execute.side_effect = [answer]
        node = Tpu(use_tpu=True, tpu_name="my-tpu", tpu_zone="us-central1-b", gcp_project="my-project")
        try:
            return [master.resolve(node, service), get.call_args[1]["name"]]
        except UserError as error:
            return str(error)

    ready = {"state": "READY", "networkEndpoints": [{"ipAddress": "127.0.0.2", "port": 8470}]}
    return {
        "ready": resolve(ready),
        "preempted": resolve({"state": "PREEMPTED"}),
        "absent": resolve(OSError("404")),
        "address": master.resolve(Tpu(use_tpu=True, tpu_name="127.0.0.2:8470")),
    }


if __name__ == "__main__":
    records.write(RECORDS, TRAIN)
    with mock.patch.object(socket, "getaddrinfo", side_effect=OSError) as looked_up:
        found = {
            "train": tpu_graph("train", cores=16, dtype="bfloat16"),
            "predict": tpu_graph("infer", cores=8),
            "pod_predict": tpu_graph("infer", cores=16),
            "lookups": lookups(),
        }
    found.update(
        hosts_asked=looked_up.call_count + len(select.select([LISTENER], [], [], 0)[0]),
        hosts=host_batches(),
        xla=xla_run(),
        own_variables=own_variables(),
    )
    print(json.dumps({**found, "shared_shard": shared_shard(), "forward": forward()}))
