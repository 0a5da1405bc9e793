"""A TPU system that is never looked for. A program builds its real TPU graph, and ferry's device then plays the TPU."""

from __future__ import annotations

import itertools
import os
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import tpu as tpu_protos
from tensorflow.python.client.session import BaseSession, _DeviceAttributes
from tensorflow.python.distribute import tpu_strategy
from tensorflow.python.distribute.cluster_resolver import tpu_cluster_resolver
from tensorflow.python.eager import context
from tensorflow.python.tpu import session_support, tpu_system_metadata
from tensorflow.python.tpu.ops import tpu_ops
from tensorflow.python.tpu.topology import Topology
from tensorflow_estimator.python.estimator.tpu import tpu_config, tpu_context

from ferry_core.scripts import CORES, CORES_PER_HOST
from ferry_tf1.scripts.patching import around

_MEMORY = 16 << 30


@dataclass
class System:
    """A v3 slice: hosts of 2 x 2 chips with two cores each. Any other number of cores is one host's."""

    cores: int = CORES_PER_HOST
    on_one_host: bool = False

    @property
    def hosts(self) -> int:
        return 1 if self.on_one_host or self.cores % CORES_PER_HOST else self.cores // CORES_PER_HOST

    def topology(self) -> Topology:
        if self.cores % CORES_PER_HOST:
            shape = [self.cores // 2, 1, 2] if self.cores % 2 == 0 else [self.cores, 1, 1]
            return Topology(mesh_shape=shape, device_coordinates=[list(np.ndindex(*shape))])
        boards = self.cores // CORES_PER_HOST
        across = max(size for size in range(1, int(boards**0.5) + 1) if boards % size == 0)
        places = itertools.product(range(boards // across), range(across), *[range(2)] * 3)
        cores = [(2 * column + x, 2 * row + y, core) for row, column, y, x, core in places]
        coordinates = np.reshape(cores, (self.hosts, -1, 3))
        return Topology(mesh_shape=[2 * across, 2 * boards // across, 2], device_coordinates=coordinates)

    def devices(self) -> list[Any]:
        names = [
            "CPU:0",
            "XLA_CPU:0",
            *(f"TPU:{core}" for core in range(self.cores // self.hosts)),
            "TPU_SYSTEM:0",
        ]
        return [
            _DeviceAttributes(
                f"/job:tpu_worker/replica:0/task:{task}/device:{name}", name.partition(":")[0], _MEMORY, 1
            )
            for task in range(self.hosts)
            for name in names
        ]

    def metadata(self) -> Any:
        sizes = self.cores, self.hosts, self.cores // self.hosts
        return tpu_system_metadata._TPUSystemMetadata(*sizes, self.topology().serialized(), self.devices())


def install(system: System) -> None:
    _ask_no_cloud(system)
    _contact_no_worker()
    _answer_system_ops(system)
    _restore_contrib()

    @around(BaseSession, "list_devices")
    def list_devices(original: Any, self: Any) -> list[Any]:
        return system.devices() if getattr(self, "ferry_stands_in", False) else original(self)

    @around(tpu_strategy.TPUExtended, "__init__")
    def construct_strategy(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        self.steps_per_run = 1  # more would be a loop on the host around the TPU's computation

    # These watch over remote workers.
    for name in ("GracefulShutdownHook", "ShutdownLameWorkers", "RestartComputation"):
        setattr(session_support, name, lambda *_, **__: tf.train.SessionRunHook())


def _ask_no_cloud(system: System) -> None:
    """A name resolves to addresses that cannot exist, and to which no session connects."""
    resolver = tpu_cluster_resolver.TPUClusterResolver

    @around(resolver, "__init__")
    def construct(
        original: Any,
        self: Any,
        tpu: Any = None,
        zone: Any = None,
        project: Any = None,
        job_name: str = "worker",
        *_: Any,
        **__: Any,
    ) -> None:
        given = tf.compat.as_text(tf.nest.flatten(tpu or os.environ.get("TPU_NAME", ""))[0])
        hosts = ",".join(f"grpc://tpu-{host}.invalid:8470" for host in range(system.hosts))
        original(self, given if given.startswith("grpc://") else hosts, zone, project, job_name)

    @around(tpu_config.RunConfig, "__init__")
    def configure(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        # With a TPU's workers in it, `train_and_evaluate` would open a server's port, and would not evaluate.
        if self._session_config and self._session_config.HasField("cluster_def"):
            self._cluster_spec = tf.train.ClusterSpec({})
            self._session_config.ClearField("cluster_def")

    resolver.get_job_name = lambda self: self.task_type
    resolver.num_accelerators = lambda *_, **__: {"TPU": system.cores // system.hosts}
    tpu_cluster_resolver.is_running_in_gce = lambda: False
    tpu_system_metadata._query_tpu_system_metadata = lambda *_, **__: system.metadata()


def _contact_no_worker() -> None:
    """The ways to reach a TPU Node without a session."""

    def is_gone(target: Any) -> bool:
        with tf.Session(target, tf.Graph()) as session:
            return getattr(session, "ferry_stands_in", False)

    reset = tf.Session.reset
    tf.Session.reset = staticmethod(
        lambda target, *args, **kwargs: None if is_gone(target) else reset(target, *args, **kwargs)
    )

    @around(context.Context, "set_server_def")
    def connect(original: Any, self: Any, server: Any, *args: Any, **kwargs: Any) -> None:
        """Beneath `experimental_connect_to_cluster`. It would also open a port."""
        others = (x for job in server.cluster.job if job.name != server.job_name for x in job.tasks.values())
        if not all(is_gone(f"grpc://{address}") for address in others):
            original(self, server, *args, **kwargs)


def _answer_system_ops(system: System) -> None:
    def compilation_result() -> tf.Tensor:
        with tf.control_dependencies(None):
            return tf.constant(b"", name="TPUCompilationResult")  # an empty message: no error

    tpu_ops.configure_distributed_tpu = lambda **_: tf.constant(
        system.topology().serialized(), name="topology"
    )
    tpu_ops.shutdown_distributed_tpu = lambda: tf.no_op("ShutdownDistributedTPU")
    tpu_ops.tpu_compilation_result = compilation_result

    @around(tpu_ops, "tpu_replicate_metadata")
    def replicate(original: Any, num_replicas: int, **settings: Any) -> Any:
        metadata = original(num_replicas=num_replicas, **settings)
        if "device_assignment" in settings:
            topology = Topology(settings["topology"])
            firsts = np.reshape(settings["device_assignment"], (num_replicas, -1, 3))[:, 0]
            tasks = map(topology.task_ordinal_at_coordinates, firsts)
            ordinals = map(topology.tpu_device_ordinal_at_coordinates, firsts)
            cores = [int(task * CORES_PER_HOST + ordinal) for task, ordinal in zip(tasks, ordinals)]
            metadata._set_attr(CORES, tf.AttrValue(list={"i": cores}))
        return metadata


def _restore_contrib() -> None:
    """What a program's own copy of TF 1.13's `tpu_estimator.py` imports, and TF 1.15 has moved."""
    sys.modules["tensorflow.contrib.tpu.proto"] = tpu_protos
    tpu_context.__all__ = [name for name in vars(tpu_context) if not name.startswith("__")]
