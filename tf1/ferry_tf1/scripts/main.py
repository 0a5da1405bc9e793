"""Run the script as Python would, and end the process with its status."""

from __future__ import annotations

import logging
import os
import runpy
import signal
import site
import sys
import traceback
from typing import Any

from ferry_core import stopping
from ferry_core.scripts import Setup

# Modules whose package has another name.
_PACKAGES = {
    "yaml": "pyyaml",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "bert": "bert-tensorflow",
}


def run(ferry: Any, setup: Setup) -> None:
    """`ferry` is the `Server` in the parent."""
    if setup.layer:
        sys.path.insert(0, setup.layer)
        site.addsitedir(setup.layer)
    _prepare_tensorflow(ferry, setup)
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    os.register_at_fork(after_in_child=_answer_signals)
    is_module = setup.words[0] == "-m"
    sys.argv = list(setup.words[is_module:])
    # The script's own folders come first, but only now: one of them may hold a `tokenize.py`.
    home = os.getcwd() if is_module else os.path.dirname(os.path.realpath(sys.argv[0]))
    extra = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = [home, *map(os.path.abspath, extra)]
    try:
        if is_module:
            runpy._run_module_as_main(sys.argv[0])  # type: ignore[attr-defined]
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except Exception as error:
        _print_traceback(error)
        if isinstance(error, ModuleNotFoundError) and error.name:
            ferry.note(_missing(error.name), True)
        sys.exit(1)
    except SystemExit as end:
        cause = end.__context__  # runpy's way to report that the module after -m is absent
        if is_module and type(cause).__module__ == "runpy":
            ferry.refuse(str(cause), _missing(setup.words[1]))
        raise
    sys.exit(0)


def _prepare_tensorflow(ferry: Any, setup: Setup) -> None:
    from tensorflow.python.util import deprecation, module_wrapper

    from ferry_tf1.scripts import buckets, estimators, tpu

    buckets.install(ferry)
    tpu.install(ferry, setup)
    estimators.install(ferry, setup)
    # The script's log is its own. TensorFlow's notices that version 2 is coming are no part of it.
    deprecation._PRINT_DEPRECATION_WARNINGS, module_wrapper._PER_MODULE_WARNING_LIMIT = False, 0
    logger = logging.getLogger("tensorflow")
    logger.filters[:] = [lambda record: "TensorFlow contrib module will not" not in str(record.msg)]


def _answer_signals() -> None:
    """A pool ends its workers with SIGTERM, which this process leaves to its parent."""
    for number in stopping.SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def _print_traceback(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy", "pkgutil"):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def _missing(module: str) -> str:
    top = module.partition(".")[0]
    package = _PACKAGES.get(top, top.replace("_", "-"))
    return f"if {top} comes from a package, add it before the script's name: --with={package}"
