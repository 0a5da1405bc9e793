"""Sessions on a target, and the choice of its cores."""

from __future__ import annotations

import tensorflow as tf

from ferry_core.errors import UserError
from ferry_core.gpt2.job import Job
from ferry_core.gpt2.member import cores_for
from ferry_core.gpt2.swarm.connection import first_call_seconds
from ferry_core.gpt2.swarm.fleet import MemberLost

TPU_DEFAULT = 4  # of both --skip_cores and --max_cores: the second half of a TPU's eight cores
CONNECT_SECONDS = 30


def cpus_needed(job: Job) -> int:
    return (job.cores.skip_cores or 0) + (job.cores.max_cores or 1)


def session_config(job: Job) -> tf.ConfigProto:
    config = tf.ConfigProto(
        allow_soft_placement=job.tf1.allow_soft_placement,
        device_count={"CPU": cpus_needed(job)},  # a server has its own
        isolate_session_state=True,  # or variables outlive the client, and clash with the next one's
    )
    # Long after the coordinator has given up on a target that never returns, TF should too.
    if job.swarm.targets:
        config.operation_timeout_in_ms = round(2000 * first_call_seconds(job.swarm.member_timeout))
    config.gpu_options.allow_growth = job.tf1.allow_growth
    rewrites = config.graph_options.rewrite_options
    rewrites.arithmetic_optimization = rewrites.OFF  # it would turn our ordered sums back into AddN
    if job.tf1.disable_layout_optimizer:
        rewrites.layout_optimizer = rewrites.OFF
    return config


def connect(job: Job, target: str) -> list[str | None]:
    """Ready a target ("" is this process), and return the devices to train on."""
    config = session_config(job)
    config.operation_timeout_in_ms = CONNECT_SECONDS * 1000
    try:
        with tf.Session(target, tf.Graph(), config) as session:
            types = [device.device_type for device in session.list_devices()]
            if job.tf1.init_tpu and "TPU" in types:
                session.run(
                    tf.tpu.initialize_system(),
                    options=tf.RunOptions(timeout_in_ms=10 * CONNECT_SECONDS * 1000),
                )
    except tf.errors.OpError as error:
        raise MemberLost(f"no TF 1.15 server answers ({first_line(error)})") from None
    return choose(job, types, target)


def first_line(error: tf.errors.OpError) -> str:
    """Without the dump that gRPC appends."""
    lines = [line for line in error.message.splitlines() if line.strip() and not line.startswith("From /job")]
    return lines[0] if lines else type(error).__name__


def choose(job: Job, types: list[str], target: str) -> list[str | None]:
    """A target's cores are its TPU devices, or else its CPU devices."""
    if job.cores.coreless:
        return [None]
    kind, default_skip, default_max = ("TPU", TPU_DEFAULT, TPU_DEFAULT) if "TPU" in types else ("CPU", 0, 1)
    skip = default_skip if job.cores.skip_cores is None else job.cores.skip_cores
    numbers = range(types.count(kind))[skip:][: job.cores.max_cores or default_max]
    if not numbers:
        raise UserError(
            f"--skip_cores {skip} leaves none of its {types.count(kind)} {kind} cores", target or None
        )
    return [f"/device:{kind}:{number}" for number in numbers[: cores_for(job.data.batch_size, len(numbers))]]
