import runpy
from pathlib import Path

from ferry_graph.ops import OPS


def test_every_op_has_a_case():
    tests = [
        each for path in Path(__file__).parent.glob("test_*.py") for each in runpy.run_path(path).values()
    ]
    tested = {op for test in tests if hasattr(test, "cases") for op, _ in test.cases()}
    on_gpus = {
        name for name, op in OPS.items() if op.function.__module__.endswith(".cudnn")
    }  # see test_gpu_graphs
    assert set(OPS) - tested - on_gpus == {"XlaEinsum"}  # which has no CPU kernel
    assert OPS["XlaEinsum"] == OPS["Einsum"]
