"""A stand-in for a TPU Node: a real `tf.train.Server`, with CPU devices for cores.

A script for the TF1 interpreter, which imports nothing of ferry's: `python -I server.py PORT CORES [--attached]`.
It prints its target once it listens. Port 0 is any free one. With `--attached` it ends when its input does.
"""

from __future__ import annotations

import logging
import os
import signal
import sys
import warnings


def serve(port: int, cores: int, attached: bool) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: os._exit(0))  # a started server cannot be stopped
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    import tensorflow as tf

    try:
        server = tf.train.Server(
            {"worker": [f"localhost:{port}"]}, config=tf.ConfigProto(device_count={"CPU": cores})
        )
    except tf.errors.OpError:
        print(f"ferry: cannot listen on port {port}; choose another --port", file=sys.stderr)
        sys.exit(2)
    print(tf.compat.as_str(server.target).replace("localhost", "127.0.0.1"), flush=True)
    while not attached:
        signal.pause()
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    serve(int(sys.argv[1]), int(sys.argv[2]), "--attached" in sys.argv)
