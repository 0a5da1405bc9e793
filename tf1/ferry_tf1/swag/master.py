"""The worker that `--master` or `--tpu_name` names: its address, and whether it is alive."""

from __future__ import annotations

import socket
import threading
import time
from typing import Any
from urllib.parse import urlsplit

import tensorflow as tf

from ferry_core import events
from ferry_core.errors import JobFailed, UserError
from ferry_core.swag.job import Tpu
from ferry_core.swag.plan import WorkerLost

ANSWER_SECONDS = 60
WATCH_SECONDS = 3


def resolve(node: Tpu, service: Any = None) -> str:
    """Empty for this process. `service` stands in for the Cloud TPU API.

    Not `TPUClusterResolver`, which asks the cloud's metadata host even about a literal address.
    """
    if not node.needs_lookup:
        return node.address or ""
    import cloud_tpu_client

    try:
        client = cloud_tpu_client.Client(node.tpu_name, node.tpu_zone, node.gcp_project, service=service)
        first = client.network_endpoints()[0]
    except Exception as error:  # the client passes on whatever its four libraries raise
        cause = f"cannot find the TPU {node.tpu_name} ({' '.join(str(error).split())})"
        raise UserError(cause, hint="check --tpu_zone and --gcp_project, or give its address") from None
    return f"grpc://{first['ipAddress']}:{first['port']}"


def check_cores(master: str, node: Tpu) -> None:
    cores = _device_types(master).count("TPU")
    if node.use_tpu and cores != node.num_tpu_cores:
        hint = f"pass --num_tpu_cores={cores}" if cores else "drop --use_tpu"
        raise UserError(f"{master} has {cores} TPU cores, not {node.num_tpu_cores}", hint=hint)


def watch(master: str, emit: events.Emit) -> None:
    """Ask after the worker from now on. A deadline on each call would not do: a TPU's loop can take hours."""

    def keep_asking() -> None:
        try:
            while True:
                time.sleep(WATCH_SECONDS)
                _device_types(master)
        except JobFailed as error:
            emit(WorkerLost(str(error)))

    threading.Thread(target=keep_asking, daemon=True).start()


def _device_types(master: str) -> list[str]:
    address, config = urlsplit(master), tf.ConfigProto(operation_timeout_in_ms=ANSWER_SECONDS * 1000)
    try:
        # gRPC takes a refused connection for a reason to wait.
        socket.create_connection((address.hostname, address.port or 0), ANSWER_SECONDS).close()
        with tf.Session(master, tf.Graph(), config) as session:
            return [device.device_type for device in session.list_devices()]
    except (OSError, ValueError, tf.errors.OpError) as error:
        reason = getattr(error, "message", str(error)).partition("\n")[0]
        raise JobFailed(f"the worker at {master} does not answer ({reason})") from None
