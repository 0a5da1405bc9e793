"""Single ops on awkward data: out of range, NaN, empty. Each case is a function and its inputs. Python 3.7."""

import numpy as np
import tensorflow as tf

NAN, INF, raw = np.nan, np.inf, tf.raw_ops


def f(*values):
    return np.array(values, np.float32)


def i(*values):
    return np.array(values, np.int32)


def _gradient(y, x):
    return tf.convert_to_tensor(tf.gradients(y, x)[0])


def _sparse(indices, values, shape):
    return tf.SparseTensor(tf.cast(indices, tf.int64), values, shape)


def _variable():
    return tf.Variable(f(1, 2, 3), name="v")


def _positive(x):
    return tf.boolean_mask(x, x > 0)


def _sparse_step(ids):
    accumulator = tf.Variable(f(1, 2, 3), name="accumulator")
    return raw.SparseApplyAdagrad(var=_variable(), accum=accumulator, lr=0.1, grad=f(1), indices=ids)


_WIDE = np.where(np.arange(600).reshape(3, 200) % 7 == 0, NAN, np.sin(np.arange(600).reshape(3, 200))).astype(
    "f"
)

RAISING = {
    "gather": (tf.gather, f(1, 2, 3), i(0, 3)),
    "gather_from_padding": (lambda x, at: tf.gather(_positive(x), at), f(1, -2, 3), i(2)),
    "gather_nd_from_padding": (lambda x, at: tf.gather_nd(_positive(x), at), f(1, -2, 3), i([2])),
    "scatter_nd": (lambda at, x: tf.scatter_nd(at, x, [3]), i([3], [0]), f(1, 2)),
    "scatter_nd_of_open_size": (lambda at, n: tf.scatter_nd(at, f(1), n), i([3]), i(3)),
    "tensor_scatter": (tf.tensor_scatter_update, f(1, 2), i([-1]), f(5)),
    "scatter_add": (lambda at: tf.scatter_add(_variable(), at, f(1)), i(3)),
    "scatter_update": (lambda at: tf.scatter_update(_variable(), at, f(1)), i(-1)),
    "sparse_optimizer": (_sparse_step, i(3)),
    "slice_assign": (lambda at: _variable()[at[0]].assign(1.0), i(3)),
    "unsorted_segments": (lambda x, ids: tf.unsorted_segment_sum(x, ids, 2), f(1, 2), i(0, 2)),
    "segments_out_of_order": (tf.segment_sum, f(1, 2, 3), i(0, 2, 1)),
    "partition": (lambda x, at: tf.dynamic_partition(x, at, 2), f(1, 2), i(0, 2)),
    "sparse_to_dense": (lambda at, x: tf.sparse.to_dense(_sparse(at, x, [2, 2])), i([0, 2]), f(1)),
    "sparse_product": (
        lambda at, x: tf.sparse.sparse_dense_matmul(_sparse(at, f(1), [2, 1]), x),
        i([0, 1]),
        f([1]),
    ),
    "bincount": (lambda x: tf.bincount(x, minlength=4, maxlength=4), i(1, -1)),
    "slice": (lambda x: tf.slice(tf.placeholder_with_default(x, [None]), [1], [5]), f(1, 2, 3)),
    "reverse_sequence": (lambda x, n: tf.reverse_sequence(x, n, 1), f([1, 2, 3]), i(5)),
    "floor_divide": (tf.floordiv, i(1), i(0)),
    "divide": (tf.truncatediv, i(1), i(0)),
    "floor_modulo": (tf.floormod, i(1), i(0)),
    "modulo": (tf.truncatemod, i(1), i(0)),
    "negative_power": (tf.pow, i(2), i(-1)),
    "singular": (tf.linalg.inv, f([1, 2], [2, 4])),
}
GIVING = {
    "negative_segments": (lambda x, ids: tf.unsorted_segment_sum(x, ids, 2), f(1, 2), i(0, -1)),
    "segment_gaps": (lambda x, ids: [tf.segment_sum(x, ids), tf.segment_max(x, ids)], f(1, 2), i(0, 20)),
    "lookup_with_empty_rows": (
        lambda table, at, ids: tf.nn.embedding_lookup_sparse(
            table, _sparse(at, ids, [4, 1]), None, combiner="sum"
        ),
        f([1], [2]),
        i([0, 0], [3, 0]),
        i(0, 1),
    ),
    "padding_is_no_divisor": (lambda x: [12 // _positive(x), 7 % _positive(x)], i(2, 0, 3)),
    "padding_is_no_index": (lambda x, at: tf.gather(_positive(x), _positive(at)), f(-1, -2), i(0, 0)),
    "maximum": (lambda x, y: [tf.maximum(x, y), tf.minimum(x, y), tf.maximum(1.0, x)], f(NAN, 1), f(1, NAN)),
    "reductions": (
        lambda x: [
            g(x, axis) for g in (tf.reduce_max, tf.reduce_min, tf.argmax, tf.argmin) for axis in (0, 1)
        ],
        _WIDE,
    ),
    "sign": (tf.sign, f(NAN, -2, 0)),
    "pool": (
        lambda x: [tf.nn.max_pool(x, 2, 2, "VALID"), _gradient(tf.nn.max_pool(x, 2, 2, "VALID"), x)],
        f(1, NAN, 2, 3).reshape(1, 2, 2, 1),
    ),
    "casts": (
        lambda x: [tf.cast(x, each) for each in (tf.uint8, tf.int16, tf.int32, tf.int64)],
        f(-1.9, 256, 300.7, 7e4, 3e9, NAN),
    ),
    "top_k_of_zeros": (lambda x: tf.nn.top_k(x, 2)[1], f(-0.0, 0, -1)),
    "nothing_to_draw": (lambda x: tf.random.categorical(x, 1), f([-INF, -INF])),
    "no_columns": (
        lambda x, w: [tf.matmul(x, w), _gradient(tf.concat([x, x], 1) @ tf.tile(w, [2, 1]), w)],
        np.ones((2, 0), "f"),
        np.ones((0, 3), "f"),
    ),
}
# Only a GPU's kernels give these, so they are not run.
ON_A_GPU = {
    "gather": (tf.gather, f([1, 2], [3, 4]), i(1, -1, 2)),
    "gather_gradient": (lambda x, at: _gradient(tf.gather(x, at), x), f(1, 2), i(1, -1, 2)),
    "gather_nd": (tf.gather_nd, f(1, 2), i([1], [-1], [2])),
    "scatter_nd": (lambda at, x: tf.scatter_nd(at, x, [2]), i([2], [0]), f(1, 2)),
    "pool": (
        lambda x: _gradient(tf.nn.max_pool3d(x, 2, 2, "VALID"), x)[0, 0, 0, :, 0],
        np.ones((1, 2, 2, 2, 1), "f"),
    ),
}


def _twice(x):
    noisy = tf.function(lambda x: x * tf.random.uniform([4], seed=1))
    return noisy(x), noisy(x + 0)


def _on_a_tpu(x):
    with x.graph._attr_scope({"_tpu_replicate": tf.AttrValue(s=b"cluster")}):
        return [tf.random.uniform([4], seed=1) for _ in range(2)]


DRAWING = {"two_calls": (_twice, f(1)), "one_seed_on_a_tpu": (_on_a_tpu, f(1))}


def record(table):
    """For each case: its graph, its feeds, its outputs' names, and their values or else None if TensorFlow raises."""
    recorded = {}
    for name, (function, *values) in globals()[table].items():
        with tf.Graph().as_default(), tf.device("/gpu:0" if table == "ON_A_GPU" else None):
            feeds = {tf.placeholder(value.dtype, value.shape): value for value in values}
            outputs = [tf.identity(each) for each in tf.nest.flatten(function(*feeds))]
            graph = tf.train.export_meta_graph().SerializeToString()
            results = _run(outputs, feeds) if table in ("RAISING", "GIVING") else None
        recorded[name] = (
            graph,
            {x.name: value for x, value in feeds.items()},
            [x.name for x in outputs],
            results,
        )
    return recorded


def _run(outputs, feeds):
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        try:
            return session.run(outputs, feeds)
        except tf.errors.OpError:
            return None
