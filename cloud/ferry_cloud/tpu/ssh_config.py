"""Entries for ~/.ssh/config, with which ssh, rsync and VS Code reach each worker by name."""

from __future__ import annotations

from ferry_cloud.tpu.interface import Tpu
from ferry_cloud.tpu.jobs import ANSWER_SECONDS
from ferry_cloud.tpu.tpu_api import SSH_KEY
from ferry_cloud.tpu.zone import Zone


def entries(zone: Zone, tpu: Tpu) -> str:
    # Logging in once makes gcloud hand out the key, and shows the user's name, which OS Login may change.
    user = (zone.cloud.shell(tpu.name, 0, "id -un", timeout=ANSWER_SECONDS).split() or [""])[-1]
    return "\n".join(
        f"Host {tpu.label(worker.index).replace('/', '-')}\n"
        f"    HostName {worker.external_ip or worker.internal_ip}\n"
        f"    User {user}\n"
        f"    IdentityFile {SSH_KEY}\n"
        "    IdentitiesOnly yes\n"
        f"    HostKeyAlias tpu.{tpu.id}-{worker.index}\n"  # addresses are reused, and ids are not
        "    UserKnownHostsFile ~/.ssh/google_compute_known_hosts\n"
        "    StrictHostKeyChecking accept-new\n"
        for worker in tpu.workers
    )
