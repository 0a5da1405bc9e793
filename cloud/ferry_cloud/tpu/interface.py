"""What ferry needs from a cloud, whichever API provides the TPUs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ferry_core.errors import JobFailed
from ferry_core.faults import Passing


class CloudError(JobFailed):
    """The cloud refused or failed. The subclasses are the cases that callers treat differently."""


class NoCapacity(CloudError, Passing):
    """The zone has no free TPU now."""


class NoQuota(CloudError):
    """The project may not have this TPU."""


class NoAddresses(NoQuota):
    """The project may not have more external addresses in the region."""


class Busy(CloudError, Passing):
    """A rate limit, an outage here or there, or an operation on the resource that is still under way."""


class AlreadyExists(CloudError, Passing):
    """The name is taken, perhaps by something that is still being deleted."""


class NotFound(CloudError):
    """There is no such resource."""


class RemoteError(CloudError):
    """A script failed on a worker. `output` is what it, or the other workers, had printed."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class Unreachable(RemoteError, Passing):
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


class Cloud(Protocol):
    """One zone of one project. Methods raise `CloudError`, and block until the change is made.

    After `Busy` the change may still be made, so look before trying again.
    """

    project: str
    zone: str

    def tpus(self) -> list[Tpu]: ...

    def requests(self) -> list[Request]: ...

    def create(self, name: str, spec: Spec) -> None:
        """Create a TPU or, for a queued spec, only the request for it."""

    def delete(self, name: str) -> None: ...

    def delete_request(self, name: str) -> None:
        """Delete a request together with its TPUs."""

    def shell(
        self,
        tpu: str,
        worker: int | None,
        script: str,
        *,
        stdin: Path | None = None,
        stdout: Path | None = None,
        timeout: float | None = None,
    ) -> str:
        """Run a bash script in the home folder of one worker, or of all, and return what it printed.

        After a dropped connection the script runs again, with what is left of `stdin`, so it must be
        safe to repeat.
        """

    def disks(self) -> list[Disk]: ...

    def create_disk(self, disk: Disk) -> None: ...

    def attach_disk(self, tpu: str, disk: Attachment) -> None: ...

    def bucket_location(self, bucket: str) -> str | None:
        """A region or multi-region, in lower case; None if there is no such bucket."""

    def soft_delete_seconds(self, bucket: str) -> int:
        """For how long the bucket keeps, and bills, what is deleted or overwritten."""

    def create_bucket(self, bucket: str, region: str) -> None:
        """Create one that keeps nothing that is deleted."""

    def grant_bucket(self, bucket: str, service_account: str) -> None: ...

    def default_service_account(self) -> str: ...

    def zones_of_machine(self, internal_ip: str) -> Sequence[str]:
        """The zones in which the project has an ordinary VM with this address."""
