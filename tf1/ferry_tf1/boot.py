"""The script that starts the TF1 child: `python3.7 -I boot.py CORE_FOLDER ...`.

It makes `ferry_tf1` and `ferry_core` importable and nothing else. Their parent folder cannot go on
`sys.path`, because in an installed wheel it also holds the modern NumPy and protobuf.
"""

import importlib.util
import logging
import os
import sys
import warnings


def load_package(folder: str) -> None:
    name = os.path.basename(folder)
    spec = importlib.util.spec_from_file_location(name, os.path.join(folder, "__init__.py"))
    assert spec is not None and spec.loader is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


if __name__ == "__main__":
    warnings.simplefilter("ignore")  # TF 1.15 deprecates most of itself
    logging.getLogger("tensorflow").addFilter(lambda record: record.levelno >= logging.ERROR)
    # Even with XLA off, TF looks for clusters to compile before each new kind of run: minutes, on a graph of shards.
    os.environ.setdefault("TF_XLA_FLAGS", "--tf_xla_clustering_fuel=0")
    load_package(sys.argv[1])
    load_package(os.path.dirname(os.path.abspath(__file__)))
    importlib.import_module("ferry_core.serve").main(sys.argv[2:])
