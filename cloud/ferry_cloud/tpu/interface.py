"""The cloud's TPUs, requests and disks as plain values, and its errors."""

from __future__ import annotations

from dataclasses import dataclass, field

from ferry_core.errors import JobFailed
from ferry_core.faults import TransientError


class CloudError(JobFailed):
    """The cloud refused or failed. The subclasses are the cases that callers treat differently."""


class NoCapacity(CloudError, TransientError):
    """The zone has no free TPU now."""


class NoQuota(CloudError):
    """The project may not have this TPU."""


class NoAddresses(NoQuota):
    """The project may not have more external addresses in the region."""


class Busy(CloudError, TransientError):
    """A rate limit, an outage here or there, or an operation on the resource that is still under way."""


class AlreadyExists(CloudError, TransientError):
    """The name is taken, perhaps by something that is still being deleted."""


class NotFound(CloudError):
    """There is no such resource."""


class RemoteError(CloudError):
    """A script failed on a worker. `output` is what it, or the other workers, had printed."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class Unreachable(RemoteError, TransientError):
    """The connection to a worker failed, so a script may or may not have run."""


@dataclass(frozen=True)
class Attachment:
    """A data disk on a TPU."""

    name: str
    read_only: bool = False

    @property
    def mount_point(self) -> str:
        return f"/mnt/disks/{self.name}"


@dataclass(frozen=True)
class Spec:
    """Enough to create a TPU again."""

    accelerator_type: str
    version: str
    capacity: str = "on-demand"  # or spot, preemptible, reserved
    queued: bool = False
    network: str | None = None
    subnetwork: str | None = None
    range: str | None = None
    internal_ips: bool = False
    service_account: str | None = None
    disks: tuple[Attachment, ...] = ()

    @property
    def interruptible(self) -> bool:
        return self.capacity in ("spot", "preemptible")


@dataclass(frozen=True)
class Worker:
    """One virtual machine of a TPU."""

    index: int
    internal_ip: str
    external_ip: str | None = None


@dataclass(frozen=True)
class Tpu:
    name: str
    id: str  # changes when the name is created again
    state: str
    spec: Spec
    workers: tuple[Worker, ...] = ()
    health: str | None = None

    @property
    def ready(self) -> bool:
        return self.state == "READY" and self.health not in ("TIMEOUT", "UNHEALTHY_MAINTENANCE")

    @property
    def unresponsive(self) -> bool:
        """Whether Google's own checks get no answer from it."""
        return self.state == "READY" and self.health == "TIMEOUT"

    @property
    def dead(self) -> bool:
        """Whether deleting it is all that can be done. UNKNOWN is the state after a failed repair."""
        return self.state in ("PREEMPTED", "TERMINATED", "UNKNOWN")

    def label(self, worker: int) -> str:
        return f"{self.name}/{worker}" if len(self.workers) > 1 else self.name


@dataclass(frozen=True)
class Request:
    """A queued resource: a standing request for TPUs, which holds quota until it is deleted."""

    name: str
    state: str
    tpus: tuple[str, ...]
    spec: Spec
    failure: CloudError | None = None

    @property
    def dead(self) -> bool:
        return self.state in ("FAILED", "SUSPENDED")


@dataclass(frozen=True)
class Disk:
    name: str
    type: str
    size_gb: int
    access_mode: str | None = field(default=None, compare=False)  # only a Hyperdisk has one
