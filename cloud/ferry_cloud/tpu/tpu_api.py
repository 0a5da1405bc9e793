"""Version 2 of the Cloud TPU API, through gcloud's commands."""

from __future__ import annotations

import dataclasses
import json
import re
import threading
from pathlib import Path
from typing import Any

from ferry_cloud.tpu import gcloud, interface
from ferry_cloud.tpu.interface import Attachment, Disk, Request, Spec, Tpu, Worker

SSH_KEY = "~/.ssh/google_compute_engine"
_TPU_VM = ["compute", "tpus", "tpu-vm"]
_QUEUED = ["compute", "tpus", "queued-resources"]
_SSH_FAILED = 255
_KEEP_ALIVE = "--ssh-flag=-oConnectTimeout=20 -oServerAliveInterval=15"  # a dead VM must not hang us
_SSH_CHATTER = re.compile(
    r"Using ssh batch size|SSH: Attempting|SSH key found|Propagating SSH|Warning: Permanently added"
    r"|##### Command execution|Retrying: SSH|Failed to execute command on multiple|\.*done\.$"
)


class TpuApi:
    """One zone of one project. Methods raise `CloudError`, and block until the change is made.

    After `Busy` the change may still be made, so look before trying again.
    """

    def __init__(self, program: gcloud.Gcloud, project: str, zone: str) -> None:
        self.project, self.zone = project, zone
        self._gcloud = program
        self._in_project = [f"--project={project}", "--quiet"]
        self._in_zone = [f"--zone={zone}", *self._in_project]
        self._making_key = threading.Lock()

    def tpus(self) -> list[Tpu]:
        return [_tpu(node) for node in self._gcloud.read([*_TPU_VM, "list", *self._in_zone]) or []]

    def requests(self) -> list[Request]:
        return [_request(each) for each in self._gcloud.read([*_QUEUED, "list", *self._in_zone]) or []]

    def create(self, name: str, spec: Spec) -> None:
        """Create a TPU or, for a queued spec, only the request for it."""
        if spec.queued:
            words = [*_QUEUED, "create", name, f"--node-id={name}", f"--runtime-version={spec.version}"]
        else:
            words = [*_TPU_VM, "create", name, f"--version={spec.version}"]
        values = {
            "accelerator-type": spec.accelerator_type,
            "network": spec.network,
            "subnetwork": spec.subnetwork,
            "range": spec.range,
            "service-account": spec.service_account,
        }
        words += [f"--{flag}={value}" for flag, value in values.items() if value]
        words += [] if spec.capacity == "on-demand" else [f"--{spec.capacity}"]
        words += ["--internal-ips"] if spec.internal_ips else []
        words += [f"--data-disk={self._disk_flag(disk)}" for disk in spec.disks]
        self._gcloud.change([*words, *self._in_zone])

    def delete(self, name: str) -> None:
        self._gcloud.change([*_TPU_VM, "delete", name, *self._in_zone])

    def delete_request(self, name: str) -> None:
        """Delete a request together with its TPUs."""
        self._gcloud.change([*_QUEUED, "delete", name, "--force", *self._in_zone])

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
        ssh = [*_TPU_VM, "ssh", tpu, f"--worker={'all' if worker is None else worker}", *self._in_zone]
        with self._making_key:  # gcloud makes the key on first use: not many at once, nor into our streams
            if not self._gcloud.dry_run and not Path(SSH_KEY).expanduser().exists():
                self._gcloud.run([*ssh, "--dry-run", "--command=true"], None, None, gcloud.READ_SECONDS)
        finished = self._gcloud.run([*ssh, _KEEP_ALIVE, f"--command={script}"], stdin, stdout, timeout)
        if finished.status == 0:
            return finished.output
        if finished.status == _SSH_FAILED or re.search(r"ERROR: \(?gcloud", finished.errors):
            cause = gcloud.complaint(finished.errors)[-500:]
            raise interface.Unreachable(f"cannot connect: {cause}", finished.output)
        said = [line for line in finished.errors.splitlines() if line and not _SSH_CHATTER.match(line)]
        raise interface.RemoteError("\n".join(said[-15:]) or f"status {finished.status}", finished.output)

    def disks(self) -> list[Disk]:
        found = self._gcloud.read(["compute", "disks", "list", f"--zones={self.zone}", *self._in_project])
        return [
            Disk(disk["name"], _last(disk["type"]), int(disk["sizeGb"]), disk.get("accessMode"))
            for disk in found or []
        ]

    def create_disk(self, disk: Disk) -> None:
        flags = [f"--size={disk.size_gb}GB", f"--type={disk.type}", *self._in_zone]
        self._gcloud.change(["compute", "disks", "create", disk.name, *flags])

    def attach_disk(self, tpu: str, disk: Attachment) -> None:
        self._gcloud.change(
            [*_TPU_VM, "update", tpu, f"--attach-disk={self._disk_flag(disk)}", *self._in_zone]
        )

    def bucket_location(self, bucket: str) -> str | None:
        """A region or multi-region, in lower case; None if there is no such bucket."""
        try:
            found = self._bucket(bucket)
        except interface.NotFound:
            return None
        return found["location"].lower() if found else None

    def soft_delete_seconds(self, bucket: str) -> int:
        """For how long the bucket keeps, and bills, what is deleted or overwritten."""
        return int(self._bucket(bucket).get("soft_delete_policy", {}).get("retentionDurationSeconds", 0))

    def create_bucket(self, bucket: str, region: str) -> None:
        """Create one that keeps nothing that is deleted."""
        flags = [f"--location={region}", "--uniform-bucket-level-access", "--soft-delete-duration=0"]
        self._gcloud.change(["storage", "buckets", "create", f"gs://{bucket}", *flags, *self._in_project])

    def grant_bucket(self, bucket: str, service_account: str) -> None:
        bind = ["storage", "buckets", "add-iam-policy-binding", f"gs://{bucket}"]
        # Storage clients read the bucket's own metadata too, which the first role does not allow.
        for role in ("objectAdmin", "legacyBucketReader"):
            grant = [f"--member=serviceAccount:{service_account}", f"--role=roles/storage.{role}"]
            self._gcloud.change([*bind, *grant, *self._in_project])

    def default_service_account(self) -> str:
        found = self._gcloud.read(["compute", "project-info", "describe", *self._in_project])
        return found["defaultServiceAccount"] if found else "DEFAULT_SERVICE_ACCOUNT"

    def zones_of_machine(self, internal_ip: str) -> list[str]:
        """The zones in which the project has an ordinary VM with this address."""
        return [
            _last(machine["zone"])
            for machine in self._gcloud.read(["compute", "instances", "list", *self._in_project]) or []
            if any(card.get("networkIP") == internal_ip for card in machine.get("networkInterfaces", []))
        ]

    def _bucket(self, name: str) -> dict[str, Any]:
        return self._gcloud.read(["storage", "buckets", "describe", f"gs://{name}", *self._in_project]) or {}

    def _disk_flag(self, disk: Attachment) -> str:
        mode = "read-only" if disk.read_only else "read-write"
        return f"source=projects/{self.project}/zones/{self.zone}/disks/{disk.name},mode={mode}"


def _last(path: str) -> str:
    return path.rpartition("/")[2]


def _capacity(flags: dict[str, Any]) -> str:
    return next((kind for kind in ("spot", "preemptible", "reserved") if flags.get(kind)), "on-demand")


def _spec(node: dict[str, Any]) -> Spec:
    network = node.get("networkConfig") or (node.get("networkConfigs") or [{}])[0]
    return Spec(
        accelerator_type=node.get("acceleratorType", ""),
        version=node.get("runtimeVersion", ""),
        capacity=_capacity(node.get("schedulingConfig", {})),
        queued=bool(node.get("queuedResource")),
        network=network.get("network"),
        subnetwork=network.get("subnetwork"),
        internal_ips=not network.get("enableExternalIps"),
        service_account=node.get("serviceAccount", {}).get("email"),
        disks=tuple(
            Attachment(_last(disk["sourceDisk"]), disk.get("mode") == "READ_ONLY")
            for disk in node.get("dataDisks", [])
        ),
    )


def _tpu(node: dict[str, Any]) -> Tpu:
    # A worker has one endpoint in each of its networks, and the first is the one that gcloud uses.
    endpoints = node.get("networkEndpoints", [])[:: max(1, len(node.get("networkConfigs", [])))]
    workers = tuple(
        Worker(index, endpoint.get("ipAddress", ""), endpoint.get("accessConfig", {}).get("externalIp"))
        for index, endpoint in enumerate(endpoints)
    )
    state = node.get("state", "STATE_UNSPECIFIED")
    return Tpu(_last(node["name"]), str(node.get("id", "")), state, _spec(node), workers, node.get("health"))


def _request(request: dict[str, Any]) -> Request:
    name = _last(request["name"])
    parts = request.get("tpu", {}).get("nodeSpec") or [{}]
    tpus = []
    for part in parts:
        if slices := part.get("multisliceParams"):
            tpus += [f"{slices.get('nodeIdPrefix') or name}-{n}" for n in range(slices["nodeCount"])]
        else:
            tpus.append(part.get("nodeId") or name)
    capacity = _capacity({"spot": "spot" in request, **request.get("guaranteed", {})})
    spec = dataclasses.replace(_spec(parts[0].get("node", {})), capacity=capacity, queued=True)
    state = request.get("state", {})
    error = state.get("failedData", {}).get("error")
    failure = gcloud.classify(json.dumps(error)) if error else None
    return Request(name, state.get("state", "STATE_UNSPECIFIED"), tuple(tpus), spec, failure)
