"""Run the script as Python would, and end the process with its status."""

from __future__ import annotations

import atexit
import itertools
import logging
import math
import os
import random
import runpy
import signal
import site
import sys
import tempfile
import threading
import traceback
from typing import Any, Callable

import numpy as np

from ferry_core.scripts import CORES_PER_HOST, KERNEL, Setup
from ferry_tf1.scripts import signals
from ferry_tf1.scripts.link import Link
from ferry_tf1.scripts.tally import Tally

# Modules whose package has another name.
_PACKAGES = {
    "yaml": "pyyaml",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "cv2": "opencv-python-headless",
    "PIL": "pillow",
    "bert": "bert-tensorflow",
}


def run(parent: Any, setup: Setup) -> None:
    """`parent` is the `Server` in the ferry process."""
    ferry = Link(parent)
    signals.install()
    tempfile.tempdir = None  # what the script leaves there is its own, and may be its only model
    if setup.packages:
        _forget_distutils_shim()
        sys.path.insert(0, setup.packages)
        site.addsitedir(setup.packages)
    # TensorFlow does without this client, which a script's older packages can break.
    sys.modules["googleapiclient"] = None  # type: ignore[assignment]
    finish = _prepare_tensorflow(ferry, setup)
    del sys.modules["googleapiclient"]
    random.seed(setup.seed)
    np.random.seed(setup.seed)  # from which Keras takes its seeds
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    is_module = setup.words[0] == "-m"
    sys.argv = list(setup.words[is_module:])
    # The script's own folders come first, but only now: one of them may hold a `tokenize.py`.
    home = os.getcwd() if is_module else os.path.dirname(os.path.realpath(sys.argv[0]))
    extra = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = [home, *map(os.path.abspath, extra)]
    try:
        try:
            if is_module:
                runpy._run_module_as_main(sys.argv[0])  # type: ignore[attr-defined]
            else:
                runpy.run_path(sys.argv[0], run_name="__main__")
        finally:
            finish()
    except StepsAreDone:
        pass
    except (Exception, KeyboardInterrupt) as error:
        _print_traceback(error)
        if isinstance(error, ModuleNotFoundError) and error.name:
            ferry.note(_missing(error.name), True)
        sys.exit(128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1)
    except SystemExit as end:
        cause = end.__context__  # runpy's way to report that the module after -m is absent
        if is_module and type(cause).__module__ == "runpy":
            ferry.refuse(str(cause), _missing(setup.words[1]))
        raise
    sys.exit(0)


class StepsAreDone(KeyboardInterrupt):
    """`--steps` ends a program as Ctrl-C would, so that its own handler can save."""


def _prepare_tensorflow(ferry: Link, setup: Setup) -> Callable[[], None]:
    """Returns what waits for the last call."""
    from tensorflow.python.util import deprecation, module_wrapper

    from ferry_tf1.scripts import (
        buckets,
        comparing,
        estimators,
        executor,
        gpus,
        horovod,
        notebook,
        session,
        tpu,
        tpu_estimators,
    )

    shared = executor.Shared(ferry, before_training=_counting(ferry, setup.steps))
    if setup.compared_steps:
        comparing.install(shared)
    else:
        session.install(shared)
        atexit.register(_sum_up, ferry, shared.tally, setup.backend)
    buckets.install(ferry)
    gpus.install(setup.devices)
    horovod.install()
    system = tpu.System(setup.shards or CORES_PER_HOST)
    tpu.install(system)
    tpu_estimators.install(ferry, setup, system)
    estimators.install(ferry, setup)
    if tuple(setup.words[:2]) == KERNEL:
        notebook.install(ferry)
    # The script's log is its own. TensorFlow's notices that version 2 is coming are no part of it.
    deprecation._PRINT_DEPRECATION_WARNINGS, module_wrapper._PER_MODULE_WARNING_LIMIT = False, 0
    logger = logging.getLogger("tensorflow")
    logger.filters[:] = [lambda record: "TensorFlow contrib module will not" not in str(record.msg)]
    return shared.finish


def _counting(ferry: Link, steps: int | None) -> Callable[[], None]:
    """What to call ahead of each training call."""
    numbers, limit = itertools.count(), math.inf if steps is None else steps

    def count() -> None:
        number = next(numbers)
        if number < limit:
            return
        ferry.note(f"--steps={steps} is reached, so the program is interrupted as by Ctrl-C")
        if threading.current_thread() is threading.main_thread():
            raise StepsAreDone if number == limit else SystemExit(0)  # if it trains on after all
        if number == limit:
            _interrupt_main()
        raise SystemExit(0)

    return count


def _interrupt_main() -> None:
    """The program's other threads may never end, so the process does not wait for them."""

    def end() -> None:
        atexit._run_exitfuncs()
        sys.stdout.flush()
        os._exit(0)

    threading._shutdown = end  # type: ignore[attr-defined]
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


def _sum_up(ferry: Link, tally: Tally, backend: str) -> None:
    if ferry.is_usable and backend == "jax":
        ferry.sum_up(tally.lines("JAX"))


def _forget_distutils_shim() -> None:
    """The runtime's setuptools leads `distutils` into itself, and an older one among the packages has none there."""
    os.environ["SETUPTOOLS_USE_DISTUTILS"] = "stdlib"
    sys.meta_path[:] = [each for each in sys.meta_path if type(each).__name__ != "DistutilsMetaFinder"]


def _print_traceback(error: BaseException) -> None:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__") in (__name__, "runpy", "pkgutil"):
        frames = frames.tb_next
    traceback.print_exception(type(error), error, frames)


def _missing(module: str) -> str:
    top = module.partition(".")[0]
    package = _PACKAGES.get(top, top.replace("_", "-"))
    return f"if {top} comes from a package, add it before the script's name: --with={package}"
