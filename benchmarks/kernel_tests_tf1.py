"""Records the `Session.run` calls of TensorFlow's own kernel tests, for `kernel_tests.py`. Python 3.7, TF 1.15.

    python benchmarks/kernel_tests_tf1.py tensorflow/python/kernel_tests OUT

Each file of tests runs in a fork. Tests are sampled evenly, and each is stopped after a few different calls.
"""

import os
import pickle
import re
import resource
import runpy
import signal
import sys
import unittest
from pathlib import Path

import tensorflow as tf
from tensorflow.python.client import session
from tensorflow.python.platform import googletest, test

TESTS_PER_FILE, CALLS_PER_TEST, RUNS_PER_TEST, CPU_SECONDS_PER_FILE = 60, 3, 30, 10
MAX_NODES, MAX_BYTES = 600, 1 << 20
VARIABLES = ("Variable", "VariableV2", "VarHandleOp")
# Files on text, queues, input and output, which ferry leaves to TensorFlow, and those that only test size or speed.
LEFT_OUT = re.compile(
    "string|unicode|regex|substr|base64|_join_|decode_|pars(e|ing)_|proto|queue|barrier|stage_|accumulator|summary|logging"
    "|io_ops|reader|record_input|save_restore|checkpoint|lookup|py_func|boosted_trees|eager|benchmark|huge|large"
)


class Enough(BaseException):
    """Ends a test, past any handler of its own."""


def ancestors(ops):
    seen, todo = set(), list(ops)
    while todo:
        op = todo.pop()
        if op not in seen:
            seen.add(op)
            todo += [*(tensor.op for tensor in op.inputs), *op.control_inputs]
    return sorted(seen, key=lambda op: op._id)


def is_numbers(tensor):
    dtype = tensor.dtype.base_dtype
    return dtype.is_floating or dtype.is_integer or dtype.is_complex or dtype.is_bool


def encoded(values):
    return {name: tf.make_tensor_proto(value).SerializeToString() for name, value in values.items()}


class Recorder:
    def __init__(self, file):
        self.file, self.do_run = file, session.BaseSession._do_run
        self.name, self.seen, self.calls, self.runs = "", set(), 0, 0

    def variables(self, running, ops):
        """Those that have a value."""
        graph = running.graph
        known = {
            each.op: each
            for each in graph.get_collection("variables") + graph.get_collection("local_variables")
        }
        values = {}
        for op in ops:
            if op.type in VARIABLES and (op in known or op.type != "VarHandleOp"):
                tensor = known[op]._graph_element if op.type == "VarHandleOp" else op.outputs[0]
                try:
                    values[op.name] = self.do_run(running, None, [], [tensor], {}, None, None)[0].copy()
                except tf.errors.OpError:
                    continue
        return values

    def run(self, running, handle, targets, fetches, feeds, *options):
        self.runs += 1
        if self.calls >= CALLS_PER_TEST or self.runs > RUNS_PER_TEST:
            raise Enough
        ops = ancestors([*targets, *(each.op for each in fetches)])
        attributes = {
            (op.type, *sorted(f"{k}{v}" for k, v in op.node_def.attr.items() if k != "value"))
            for op in ops[-8:]
        }
        kind = frozenset(attributes), frozenset(op.type for op in ops)
        initializes = not fetches and all(op.type in ("NoOp", "Assign", "AssignVariableOp") for op in targets)
        if (
            handle
            or initializes
            or kind in self.seen
            or len(ops) > MAX_NODES
            or not all(map(is_numbers, [*fetches, *feeds]))
        ):
            return self.do_run(running, handle, targets, fetches, feeds, *options)
        self.seen.add(kind)
        self.calls += 1
        meta = tf.MetaGraphDef()
        meta.graph_def.node.extend(op.node_def for op in ops)
        meta.graph_def.versions.CopyFrom(running.graph.graph_def_versions)
        meta.graph_def.library.function.extend(each.definition for each in running.graph._functions.values())
        call = {
            "test": self.name,
            "graph": meta.SerializeToString(),
            "targets": [op.name for op in targets],
            "fetches": [each.name for each in fetches],
            "feeds": encoded({tensor.name: value for tensor, value in feeds.items()}),
            "before": encoded(self.variables(running, ops)),
        }
        try:
            results = self.do_run(running, handle, targets, fetches, feeds, *options)
        except tf.errors.OpError as error:
            self.keep(dict(call, error=f"{type(error).__name__}: {error.message}"))
            raise
        after = encoded(self.variables(running, ops))
        self.keep(dict(call, results=encoded(dict(zip(call["fetches"], results))), after=after))
        return results

    def keep(self, call):
        data = pickle.dumps(call, 4)
        if len(data) <= MAX_BYTES:
            self.file.write(data)
            self.file.flush()

    def main(self, *_):
        suites = unittest.defaultTestLoader.loadTestsFromModule(sys.modules["__main__"])
        tests = [each for suite in suites for each in suite if not each.id().endswith("test_session")]
        for each in tests[:: -(-len(tests) // TESTS_PER_FILE) or 1]:
            self.name, self.calls, self.runs = each.id().partition(".")[2], 0, 0
            each.run(unittest.TestResult())


def record(path, out):
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS_PER_FILE, CPU_SECONDS_PER_FILE))
    signal.alarm(30 * CPU_SECONDS_PER_FILE)  # a test's own threads may wait for one that was stopped
    with out.open("wb") as file:
        recorder = Recorder(file)
        session.BaseSession._do_run = lambda *arguments: recorder.run(*arguments)
        test.main = googletest.main = recorder.main
        runpy.run_path(str(path), run_name="__main__")


def main(tests, out):
    out.mkdir(parents=True, exist_ok=True)
    tf.flags.FLAGS(sys.argv[:1])
    for path in sorted(tests.rglob("*_test.py"), key=lambda path: (len(path.parts), path)):
        target = out / f"{'.'.join(path.relative_to(tests).with_suffix('').parts)}.calls"
        if not target.exists() and not LEFT_OUT.search(target.name):
            if not os.fork():
                try:
                    record(path, target)
                finally:
                    os._exit(0)
            os.wait()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
