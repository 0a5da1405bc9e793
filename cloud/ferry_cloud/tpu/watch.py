"""`watch`: check that each TPU's job could be brought back, and give each a `Watcher`."""

from __future__ import annotations

import math
import os
import posixpath
from collections.abc import Sequence

from ferry_cloud.tpu import agent, fleet, jobs, provision, regions
from ferry_cloud.tpu.interface import Spec
from ferry_cloud.tpu.records import Job
from ferry_cloud.tpu.watcher import Policy, Watcher
from ferry_cloud.tpu.zone import Zone
from ferry_core.errors import UserError


def watch(zone: Zone, names: Sequence[str], wanted: Job | None, policy: Policy) -> None:
    """See `wanted`, or else each TPU's recorded job, through to its end."""
    plans = {name: (_spec(zone, name), _job(zone, name, wanted)) for name in names}
    for name, (spec, job) in plans.items():
        jobs.secret_values(job)
        _check_pushes(zone, name)
        _check_run_folder(zone, name, spec, job, policy)
    words = [word for _, job in plans.values() for word in job.command]
    regions.check_command(zone, words, policy.allow_cross_region)
    if zone.dry_run:
        for name, (spec, job) in plans.items():
            _rehearse(zone, name, spec, job, policy)
        return
    for name, (spec, job) in plans.items():
        with zone.records.editing(name) as record:
            record.spec, record.job = spec, job
    deadline = zone.clock.now() + (policy.hours or math.inf) * 3600
    zone.each(lambda name: Watcher(zone, name, policy, deadline).run(), names)


def _spec(zone: Zone, name: str) -> Spec:
    tpu, recorded = zone.find(name), zone.records.read(name).spec
    if recorded and not (tpu and fleet.differences(tpu.spec, recorded)):
        return recorded
    tpu = tpu or zone.ready(name)
    zone.warn(f"{name} was not created from here, so a replacement will lack its labels, tags and metadata")
    return tpu.spec


def _job(zone: Zone, name: str, wanted: Job | None) -> Job:
    recorded = zone.records.read(name).job
    if recorded and (
        wanted is None or (wanted.command, wanted.forwarded) == (recorded.command, recorded.forwarded)
    ):
        return recorded  # so a second `watch` returns to the job, and does not start another
    if wanted is None:
        raise UserError(f"no job was started on {name} from this machine", hint="give its command after --")
    tpu = zone.find(name)
    if recorded and tpu and tpu.ready and jobs.Follower(zone, tpu, shown=()).poll().state == "running":
        raise UserError(f"{name}: {agent.OCCUPIED}")
    return wanted


def _check_pushes(zone: Zone, name: str) -> None:
    for push in zone.records.read(name).pushes:
        for source in push.sources:
            if not os.path.exists(source):
                zone.warn(
                    f"{source} was pushed to {name} and is gone from here, so a replacement will lack it"
                )


def _check_run_folder(zone: Zone, name: str, spec: Spec, job: Job, policy: Policy) -> None:
    folder = policy.run_folder(job.command)
    if policy.allow_any_folder or not (spec.interruptible or policy.delete):
        return
    fate = "when it is preempted" if spec.interruptible else "when --delete deletes it"
    if folder:
        _check_outlives(folder, name, spec, fate)
    elif not job.needs:  # a swarm's run folder is with its coordinator
        zone.warn(f"the job must save to a bucket or a data disk: the boot disk of {name} is lost {fate}")


def _check_outlives(folder: str, name: str, spec: Spec, fate: str) -> None:
    """Refuse a run folder that would be lost with the TPU."""
    path = posixpath.normpath(folder) + "/"
    on_disk = any(path.startswith(f"{disk.mount_point}/") for disk in spec.disks if not disk.read_only)
    if not on_disk and not folder.startswith("gs://"):
        raise UserError(
            f"the run folder {folder} is on the boot disk of {name}, which is lost {fate}",
            hint="use a gs:// path or a writable data disk under /mnt/disks; "
            "for a file server that every new VM mounts by itself, give --allow_any_folder",
        )


def _rehearse(zone: Zone, name: str, spec: Spec, job: Job, policy: Policy) -> None:
    """Show a start, a look, a recovery from preemption, and the end."""
    tpu = zone.ready(name) if zone.find(name) is None else fleet.ensure(zone, name, spec, lambda: False)
    jobs.start(zone, tpu, job)
    jobs.Follower(zone, tpu).poll()
    zone.plan("# after a preemption:")
    (zone.cloud.delete_request if spec.queued else zone.cloud.delete)(name)
    zone.cloud.create(name, spec)
    provision.restore(zone, tpu)
    jobs.start(zone, tpu, job)
    if policy.delete:
        zone.plan("# at the end:")
        fleet.delete(zone, name)
