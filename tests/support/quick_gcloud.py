"""gcloud's part, played in-process against a `FakeZone`, since the real program takes a second per call.

tests/cloud/tpu/test_real_gcloud.py sends the same command lines through the real one.
"""

import json
import subprocess

from support.fake_tpu_api import Refusal

SSH_ATTEMPTS = 10
WEEK = 604800
OFFLINE = (
    "There was a problem refreshing your current auth tokens: HTTPSConnectionPool(port=443): "
    "Max retries exceeded with url: /token"
)


class QuickGcloud:
    """Takes the place of `ferry_cloud.tpu.gcloud.execute`."""

    def __init__(self, zone):
        self.zone = zone
        self.lines = []  # every command line
        self.settings = {}
        self.buckets = {}  # name -> location
        self.soft_delete = {}  # name -> seconds, where it is not Google's default
        self.grants = []
        self.offline = False  # this machine, that is

    def __call__(self, words, stdin, stdout, stderr, timeout):
        self.lines.append(list(words))
        path = [word for word in words if not word.startswith("--")]
        pairs = [word[2:].partition("=")[::2] for word in words if word.startswith("--")]
        flags = {**dict(pairs), "data-disk": [value for flag, value in pairs if flag == "data-disk"]}
        try:
            if self.offline:
                raise Refusal(0, "", OFFLINE)
            if path[2:4] == ["tpu-vm", "ssh"]:
                return self._ssh(path[4], flags, stdin, stdout, stderr)
            answer = self._answer(path, flags)
        except Refusal as refusal:
            error = refusal.error
            text = f"{error['status']}: {error['message']}" if error["status"] else error["message"]
            stderr.write(f"ERROR: (gcloud.{'.'.join(path[:4])}) {text}\n".encode())
            return 1
        stdout.write((answer if isinstance(answer, str) else json.dumps(answer)).encode())
        return 0

    def _answer(self, path, flags):
        match path:
            case ["config", "get-value", name]:
                return self.settings.get(name, "")
            case ["compute", "tpus", group, *rest]:
                return self._tpus("nodes" if group == "tpu-vm" else "queuedResources", rest, flags)
            case ["compute", "disks", "list"]:
                return self.zone.handle("GET", "disks")["items"]
            case ["compute", "disks", "create", name]:
                disk = {"name": name, "sizeGb": flags["size"].removesuffix("GB"), "type": flags["type"]}
                return self.zone.handle("POST", "disks", disk)
            case ["compute", "project-info", "describe"]:
                return self.zone.handle("GET", "")
            case ["compute", "instances", "list"]:
                zones = self.zone.handle("GET", "aggregated/instances")["items"].values()
                return [instance for zone in zones for instance in zone["instances"]]
            case ["storage", "buckets", "describe", url]:
                if url[5:] not in self.buckets:
                    raise Refusal(404, "", f"{url} not found: 404.")
                policy = {"retentionDurationSeconds": str(self.soft_delete.get(url[5:], WEEK))}
                return {"location": self.buckets[url[5:]].upper(), "soft_delete_policy": policy}
            case ["storage", "buckets", "create", url]:
                self.soft_delete[url[5:]] = int(flags.get("soft-delete-duration", WEEK))
                return self.buckets.setdefault(url[5:], flags["location"])
            case ["storage", "buckets", "add-iam-policy-binding", url]:
                return self.grants.append((url, flags["member"], flags["role"]))
        raise AssertionError(f"unexpected gcloud command: {path}")

    def _tpus(self, kind, rest, flags):
        match rest:
            case ["list"]:
                pages = [self.zone.handle("GET", kind)]
                while token := pages[-1].get("nextPageToken"):
                    pages.append(self.zone.handle("GET", f"{kind}?pageToken={token}"))
                return [item for page in pages for item in page[kind]]
            case ["create", name] if kind == "nodes":
                started = self.zone.handle("POST", f"nodes?nodeId={name}", _node(flags))
            case ["create", name]:
                request = {"tpu": {"nodeSpec": [{"nodeId": flags["node-id"], "node": _node(flags)}]}}
                request.update({"spot": {}} if "spot" in flags else {})
                started = self.zone.handle("POST", f"{kind}?queuedResourceId={name}", request)
            case ["update", name]:
                disks = self.zone.handle("GET", f"nodes/{name}").get("dataDisks", [])
                change = {"dataDisks": [*disks, _disk(flags["attach-disk"])]}
                started = self.zone.handle("PATCH", f"nodes/{name}?updateMask=data_disks", change)
            case ["delete", name]:
                started = self.zone.handle("DELETE", f"{kind}/{name}?force={'force' in flags}")
        operation = self.zone.handle("GET", f"operations/{started['name'].rpartition('/')[2]}")
        if not operation["done"]:
            raise Refusal(0, "", f"Operation {operation['name']} has not finished in 1800 seconds.")
        if "error" in operation:
            raise Refusal(0, "", json.dumps(operation["error"], indent=2))
        return ""

    def _ssh(self, name, flags, stdin, stdout, stderr):
        node = self.zone.handle("GET", f"nodes/{name}")
        if node["state"] != "READY":
            raise Refusal(0, "", f'This TPU has terminal state "{node["state"]}".')
        addresses = [endpoint["ipAddress"] for endpoint in node["networkEndpoints"]]
        ssh = [self.zone.machines.client_bin / "ssh"]
        statuses = []
        for address in addresses if flags["worker"] == "all" else [addresses[int(flags["worker"])]]:
            for _ in range(SSH_ATTEMPTS):
                command = [*ssh, f"me@{address}", "--", flags["command"]]
                if (status := subprocess.call(command, stdin=stdin, stdout=stdout, stderr=stderr)) != 255:
                    break
            statuses.append(status)
        return next(filter(None, statuses), 0)


def _disk(text):
    fields = dict(pair.split("=") for pair in text.split(","))
    return {"sourceDisk": fields["source"], "mode": fields["mode"].upper().replace("-", "_")}


def _node(flags):
    network = {"network": flags.get("network", "default"), "subnetwork": flags.get("subnetwork")}
    return {
        "acceleratorType": flags["accelerator-type"],
        "runtimeVersion": flags.get("version") or flags["runtime-version"],
        "schedulingConfig": {kind: kind in flags for kind in ("spot", "preemptible", "reserved")},
        "networkConfig": {**network, "enableExternalIps": "internal-ips" not in flags},
        "serviceAccount": {"email": flags.get("service-account")},
        "dataDisks": [_disk(text) for text in flags["data-disk"]],
    }
