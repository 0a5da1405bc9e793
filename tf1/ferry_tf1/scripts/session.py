"""A session whose steps run on ferry's device. All else runs here, on variables that are fetched back when needed."""

from __future__ import annotations

import contextlib
import functools
import math
import threading
import time
from dataclasses import dataclass, field
from typing import Any, Mapping, Sequence

import numpy as np
import tensorflow as tf

from ferry_core.scripts import Program, Setup, Split
from ferry_tf1.graph.loading import portable
from ferry_tf1.scripts.prefetching import Prefetcher
from ferry_tf1.scripts.variables import Variables

Values = Mapping[str, Any]


@dataclass
class Call:
    """One call of train, evaluate or predict."""

    mode: str
    model_dir: str
    seed: int | None  # of the graph, if it is ferry's
    spec: Any = None
    hooks: Sequence[Any] = ()
    host_calls: set[str] = field(default_factory=set)


class Session(tf.Session):
    def __init__(self, ferry: Any, setup: Setup, call: Call, graph: tf.Graph, config: Any) -> None:
        self._ferry, self._setup, self._call = ferry, setup, call
        self._number: int | None = None
        self._prefetchers: dict[tuple[str, ...], Prefetcher] = {}
        operations = graph.get_operations()
        self._outfeeds = [op for op in operations if op.type == "OutfeedDequeueTuple"]
        self._enqueued = [x.name for op in operations if op.type == "OutfeedEnqueueTuple" for x in op.inputs]
        self._tpu = next((op for op in operations if op.type == "TPUReplicateMetadata"), None)
        self._is_split = setup.backend == "jax" or self._tpu is not None
        super().__init__("", graph, _on_this_host(config, self._is_split))
        self._trains = call.mode == tf.estimator.ModeKeys.TRAIN
        if setup.shards and self._tpu is None and self._trains:
            ferry.note("--shards has no effect, since the script does not set use_tpu=True", True)
        self._number, self._rate = ferry.open(_describe(call, graph), self._is_split)
        self._device = functools.partial(ferry.device, self._number)
        self._variables = Variables(graph, self._device, self._in_tensorflow)
        self._splits: dict[Any, tuple[Split, str]] = {}
        self._thread = threading.local()  # queue runners and some hooks have threads of their own
        self._count: int | None = None  # decides the random draws
        self._waited = math.nan

    def global_step(self) -> int:
        return int(self.run(tf.train.get_global_step(self.graph)))

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        # This is how a MonitoredSession joins its caller's fetches with those of the hooks.
        self._thread.is_step = isinstance(fetches, dict) and "caller" in fetches
        return super().run(fetches, feed_dict, options, run_metadata)

    def _do_run(
        self, handle: Any, targets: Any, fetches: Any, feeds: Any, options: Any, metadata: Any
    ) -> Any:
        is_step = vars(self._thread).pop("is_step", False)
        wanted = [each.name for each in (*fetches, *targets)]
        fed = {tensor.name: value for tensor, value in feeds.items()}
        if not is_step:
            with (
                self._variables.used_by(wanted, fed) if self._count is not None else contextlib.nullcontext()
            ):
                return super()._do_run(handle, targets, fetches, feeds, options, metadata)

        def step(names: Sequence[str]) -> Values:
            return (
                self._on_device(names, fed)
                if self._is_split
                else self._in_tensorflow(names, fed, options, metadata)
            )

        if self._count is None:
            self._begin()
        values = self._train(step, wanted) if self._trains else step(wanted)
        return [values[tensor.name] for tensor in fetches]

    def _begin(self) -> None:
        start = self.global_step() if self._trains else 0
        if self._trains and not self._setup.compared_steps:
            ends = [x._last_step for x in self._call.hooks if isinstance(x, tf.train.StopAtStepHook)]
            self._ferry.begin(start, int(min(ends)) if ends else None)
        self._count, self._must_stop = start, False

    def _train(self, step: Any, wanted: Sequence[str]) -> Values:
        if self._must_stop:  # now, so that the hooks have seen the last step
            self._save_and_stop()
        loss, before = (
            self._call.spec.loss.name,
            self.graph.get_collection("global_step_read_op_cache")[0].name,
        )
        if self._setup.compared_steps:  # without what the hooks ask for
            wanted = [_train_op(self._call)]
        values = step([*wanted, loss, before, *filter(None, [self._rate])])
        # TensorFlow may read the step before or after it has counted it.
        number = int(values[before]) + 1 if self._is_split else self.global_step()
        rate = float(np.mean(portable(values[self._rate]))) if self._rate else math.nan
        self._must_stop = self._ferry.report(
            number, float(np.mean(portable(values[loss]))), rate, self._waited
        )
        return values

    def _save_and_stop(self) -> None:
        step, prefix = self.global_step(), f"{self._call.model_dir}/model.ckpt"
        if not tf.train.checkpoint_exists(f"{prefix}-{step}"):
            self._call.spec.scaffold.saver.save(self, prefix, step)
        tf.summary.FileWriterCache.clear()
        self._ferry.stopped(step)

    def _on_device(self, wanted: Sequence[str], fed: Values) -> Values:
        key = (frozenset(wanted), frozenset(fed))
        if key not in self._splits:
            split = self._device("split", list(dict.fromkeys(wanted)), list(fed))
            self._splits[key] = split, self._detach(split)
        split, scope = self._splits[key]
        known, batch = self._draw(split, fed)
        assert self._count is not None
        with self._variables.on_device(split.variables, split.written):
            if self._setup.compared_steps and self._trains:
                self._compare(split, fed, batch)
            computed = self._device("step", split.number, batch, self._count, split.outputs)
        self._count += 1
        if computed is None:
            with self._variables.used_by(wanted, known):
                return self._in_tensorflow(wanted, known)
        for name, value in computed.items():
            known[name] = self._typed(name, value[0] if self._is_replicated(name) else value)
        for shard, outfeed in enumerate(self._outfeeds):
            for tensor, name in zip(outfeed.outputs, self._enqueued):
                if name in computed:
                    known[tensor.name] = self._typed(name, computed[name][shard])
        rest = [name for name in wanted if ":" in name and name not in known] + list(split.host_targets)
        if rest:
            copied = {x: scope + x if x.partition(":")[0] in split.host_nodes else x for x in rest}
            with self._variables.used_by(rest, known):
                values = self._in_tensorflow(list(copied.values()), known)
            known.update({name: values[copy] for name, copy in copied.items()})
        return known

    def _draw(self, split: Split, fed: Values) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """What the host knows before the step, and of that the device's inputs."""
        began, drawn = time.monotonic(), tuple(sorted(split.drawn))
        if drawn and drawn not in self._prefetchers:
            self._prefetchers[drawn] = Prefetcher(lambda: self._in_tensorflow(drawn, {}))
        known = {**(self._prefetchers[drawn].next() if drawn else {}), **fed}
        rest = [name for names in split.inputs.values() for name in names if name not in known]
        known.update(self._in_tensorflow(rest, known) if rest else {})
        batch = {
            name: np.stack([portable(known[x]) for x in each]) if len(each) > 1 else portable(known[each[0]])
            for name, each in split.inputs.items()
        }
        self._waited = time.monotonic() - began
        return known, batch

    def _compare(self, split: Split, fed: Values, first: Values) -> None:
        """Hand over the first batches. The parent then ends this process."""
        batches = [first]
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while len(batches) < self._setup.compared_steps:
                batches.append(self._draw(split, fed)[1])
        self._ferry.compare(self._number, split.number, batches, self._count, self._rate)

    def _detach(self, split: Split) -> str:
        """A feed cuts no control edge, so host nodes that wait for the device's are copied without those edges.

        Returns the prefix of the copies' names.
        """
        names = set(split.host_nodes)
        nodes = [self._element(name).node_def for name in split.host_nodes]
        if all(x[1:] in names for node in nodes for x in node.input if x.startswith("^")):
            return ""
        outside = {}
        for node in nodes:
            node.input[:] = [x for x in node.input if not x.startswith("^") or x[1:] in names]
            node.attr.pop("_class", None)
            for name in node.input:
                if name.lstrip("^").partition(":")[0] not in names:
                    outside[name] = self._element(name if ":" in name else f"{name}:0")
        scope = f"ferry_host_{len(self._splits)}"
        self.graph._unsafe_unfinalize()
        with self.graph.as_default(), self.graph.name_scope(None):
            tf.import_graph_def(
                tf.GraphDef(node=nodes, versions=self.graph.graph_def_versions), outside, name=scope
            )
        self.graph.finalize()
        return f"{scope}/"

    def _in_tensorflow(
        self, names: Sequence[str], fed: Values, options: Any = None, metadata: Any = None
    ) -> Values:
        elements = [self._element(name) for name in dict.fromkeys(names)]
        tensors = [each for each in elements if isinstance(each, tf.Tensor)]
        targets = [each for each in elements if isinstance(each, tf.Operation)]
        feeds = {
            self._element(name): np.asarray(value, self._element(name).dtype.as_numpy_dtype)
            for name, value in fed.items()
            if not self._is_replicated(name)
        }
        values = super()._do_run(None, targets, tensors, feeds, options, metadata)
        return {**{op.name: None for op in targets}, **{x.name: value for x, value in zip(tensors, values)}}

    def _element(self, name: str) -> Any:
        return self.graph.as_graph_element(name)

    def _is_replicated(self, tensor: str) -> bool:
        return self._tpu is not None and "_tpu_replicate" in self._element(tensor).op.node_def.attr

    def _typed(self, name: str, value: Any) -> Any:
        return np.asarray(value, self._element(name).dtype.as_numpy_dtype)[()]

    def close(self) -> None:
        for prefetcher in self._prefetchers.values():
            prefetcher.stop()
        super().close()
        number, self._number = self._number, None
        if number is not None:
            self._ferry.close_session(number)

    def __del__(self) -> None:
        self._number = None  # the collector may run in the middle of another call to the parent
        super().__del__()


def _on_this_host(given: Any, is_split: bool) -> tf.ConfigProto:
    config = tf.ConfigProto()
    config.MergeFrom(given or config.__class__())
    config.ClearField("cluster_def")
    config.ClearField("device_filters")
    config.allow_soft_placement = True
    if is_split:
        config.graph_options.place_pruned_graph = True  # the device's ops may have no kernel here
        config.graph_options.rewrite_options.disable_meta_optimizer = True
    return config


def _train_op(call: Call) -> str:
    """A script may give a tensor or a variable."""
    return getattr(call.spec.train_op, "op", call.spec.train_op).name


def _is_nested(op: tf.Operation) -> bool:
    """A cond's pivots, and the switches of its gradient, are in no context and yet may have no value."""
    return op._control_flow_context is not None or op.type.endswith("Switch") or not op.graph.is_fetchable(op)


def _describe(call: Call, graph: tf.Graph) -> Program:
    operations, spec = graph.get_operations(), call.spec
    definition = graph.as_graph_def(add_shapes=True)
    for node in definition.node:
        # The device draws by the step. With one seed for all starts, a resume draws alike and need not compile again.
        if "seed2" in node.attr and node.attr["seed"].i == call.seed:
            node.attr["seed"].i = 1
    return Program(
        call.mode,
        call.model_dir,
        tf.train.export_meta_graph(graph=graph, graph_def=definition).SerializeToString(),
        {op.name: [x.dtype.base_dtype.name for x in op.outputs] for op in operations},
        frozenset(op.name for op in operations if _is_nested(op)),
        frozenset(call.host_calls),
        _train_op(call) if call.mode == tf.estimator.ModeKeys.TRAIN else None,
        None if spec.loss is None else spec.loss.name,
    )
