"""One zone of the Cloud TPU API (v2), with the little of Compute Engine's that gcloud's ssh and disks need.

It pages its lists, reports lack of capacity only when the operation ends, counts dead queued resources
against quota, answers 409 while a name is still being deleted, limits external addresses, refuses to delete a
request that is PROVISIONING or to share a Hyperdisk in the wrong mode, and preempts on demand.
"""

import contextlib
import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from ferry_core import accelerators

PROJECT, ZONE = "test-project", "europe-west4-a"
PARENT = f"projects/{PROJECT}/locations/{ZONE}"
COMPUTE = f"https://www.googleapis.com/compute/v1/projects/{PROJECT}"  # only ever text in an answer
ACCOUNT = "1234-compute@developer.gserviceaccount.com"
PAGE = 2
NO_CAPACITY = {"code": 8, "message": f'There is no more capacity in the zone "{ZONE}"'}
NO_ADDRESSES = {"code": 8, "message": "You have reached IN_USE_ADDRESSES limit."}


def _workers(node):
    return accelerators.parse(node["acceleratorType"]).workers


class Refusal(Exception):
    def __init__(self, code, status, message):
        self.error = {"code": code, "status": status, "message": message}


class FakeZone:
    def __init__(self, machines):
        self.machines = machines
        self.nodes, self.requests, self.disks = {}, {}, {}
        self.instances = {}  # internal address -> zone
        self.quota = 100  # in TPUs
        self.address_limit = 1000
        self.slow_creations = 0  # how many outlast gcloud's patience, and are ready three listings later
        self.stockouts = 0  # how many creations fail late
        self.outages = 0  # how many listings of nodes fail
        self.calls = []
        self.lock = threading.RLock()
        self._operations = {}
        self._later = []  # changes that come one with each listing of nodes
        self._ids = itertools.count(1000)

    # What a test does and asks.

    def add(self, name, accelerator_type="v4-8", spot=False, **fields):
        runtime = accelerators.parse(accelerator_type).generation.runtime
        node = {"acceleratorType": accelerator_type, "runtimeVersion": runtime}
        node["networkConfig"] = {"network": "default", "enableExternalIps": True}
        self._boot(name, {**node, "schedulingConfig": {"spot": spot}})
        self.nodes[name].update(fields)

    def later(self, *changes):
        self._later += changes

    def preempt(self, name):
        """A plain node stays, as PREEMPTED. A queued one goes, and leaves its request SUSPENDED."""
        with self.lock:
            if name in self.requests:
                self.remove(name)
                self.requests[name]["state"] = {"state": "SUSPENDED"}
            else:
                self.nodes[name]["state"] = "PREEMPTED"
                self.power_off(name)

    def power_off(self, name):
        """The first minute of a preemption: the VMs are off, and the API has not noticed."""
        for address in self.addresses(name):
            self.machines.destroy(address)

    def remove(self, name):
        self.power_off(name)
        del self.nodes[name]

    def addresses(self, name):
        return [endpoint["ipAddress"] for endpoint in self.nodes[name]["networkEndpoints"]]

    def vm(self, name, worker=0):
        return self.machines.folder(self.addresses(name)[worker])

    def home(self, name, worker=0):
        return self.vm(name, worker) / "home"

    def changes(self):
        """The calls that created or deleted something, as `POST nodes/NAME`."""
        return [call for call in self.calls if call.startswith(("POST", "DELETE")) and ":" not in call]

    # The API.

    def handle(self, method, url, body=None):
        parts = urlsplit(url)
        query = dict(parse_qsl(parts.query))
        prefixes = rf"^/(v2/{PARENT}|compute/v1/projects/{PROJECT}(/zones/{ZONE})?)/?"
        path = re.sub(prefixes, "", parts.path)
        kind, _, name = path.partition("/")
        if method == "POST" and not name:
            name = query.get("nodeId") or query.get("queuedResourceId") or body["name"]
        with self.lock:
            self.calls.append(f"{method} {kind}/{name}".rstrip("/"))
            handler = getattr(self, f"_{method.lower()}_{kind.lower() or 'project'}", None)
            if handler is None:
                raise Refusal(404, "NOT_FOUND", f"the fake has no {method} {parts.path}")
            return json.loads(json.dumps(handler(name, query, body)))

    def _get_nodes(self, name, query, body):
        if name:
            return self._find(self.nodes, name)
        if "pageToken" not in query:
            if self.outages:
                self.outages -= 1
                raise Refusal(503, "UNAVAILABLE", "The service is currently unavailable.")
            if self._later:
                self._later.pop(0)()
        return self._page("nodes", self.nodes, query)

    def _post_nodes(self, name, query, body):
        if name.endswith(":getGuestAttributes"):
            raise Refusal(404, "NOT_FOUND", "no guest attributes")
        self._admit(name, self.nodes)
        if self._out_of_stock():
            return self._operation(error=NO_CAPACITY)
        external = [
            node for node in (*self.nodes.values(), body) if node["networkConfig"]["enableExternalIps"]
        ]
        if sum(map(_workers, external)) > self.address_limit:
            return self._operation(error=NO_ADDRESSES)
        self._check_disks(body)
        self._boot(name, body)
        if self.slow_creations:
            self.slow_creations -= 1
            node = self.nodes[name]
            node["state"] = "CREATING"
            self.later(lambda: None, lambda: None, lambda: node.update(state="READY"))
            return self._operation(done=False)
        return self._operation()

    def _check_disks(self, node):
        for attached in node.get("dataDisks", []):
            mode = self.disks[attached["sourceDisk"].rpartition("/")[2]].get("accessMode")
            if mode == "READ_WRITE_SINGLE" and _workers(node) > 1:
                raise Refusal(400, "INVALID_ARGUMENT", "The disk's access mode allows one instance.")

    def _patch_nodes(self, name, query, body):
        field = {"metadata": "metadata", "data_disks": "dataDisks"}[query["updateMask"]]
        self._find(self.nodes, name)[field] = body[field]
        self._plug(name)
        return self._operation(response={"name": self.nodes[name]["name"]})

    def _delete_nodes(self, name, query, body):
        if self._find(self.nodes, name).get("queuedResource"):
            raise Refusal(400, "FAILED_PRECONDITION", "Delete the queued resource instead.")
        if self.nodes[name]["state"] in ("CREATING", "DELETING"):
            raise Refusal(409, "ABORTED", "Another operation is in progress.")
        self.remove(name)
        return self._operation()

    def _get_queuedresources(self, name, query, body):
        return (
            self._find(self.requests, name) if name else self._page("queuedResources", self.requests, query)
        )

    def _post_queuedresources(self, name, query, body):
        self._admit(name, self.requests)
        request = {
            **body,
            "name": f"{PARENT}/queuedResources/{name}",
            "state": {"state": "WAITING_FOR_RESOURCES"},
        }
        self.requests[name] = request

        def grant():
            if self.requests.get(name) is not request:
                return
            if self._out_of_stock():
                request["state"] = {"state": "FAILED", "failedData": {"error": NO_CAPACITY}}
                return
            [part] = body["tpu"]["nodeSpec"]
            fields = {"queuedResource": request["name"], "schedulingConfig": {"spot": "spot" in body}}
            self._boot(part["nodeId"], {**part["node"], **fields})
            request["state"] = {"state": "ACTIVE"}

        self.later(grant)
        return self._operation()

    def _delete_queuedresources(self, name, query, body):
        if self._find(self.requests, name)["state"]["state"] == "PROVISIONING":
            raise Refusal(
                400, "FAILED_PRECONDITION", "DeleteQueuedResource is not supported when state is PROVISIONING"
            )
        if name in self.nodes:
            if query.get("force", "").lower() != "true":
                raise Refusal(400, "FAILED_PRECONDITION", "The queued resource is ACTIVE.")
            self.remove(name)
        del self.requests[name]
        return self._operation()

    def _get_operations(self, name, query, body):
        return self._find(self._operations, name)

    def _get_project(self, name, query, body):
        return {"name": PROJECT, "defaultServiceAccount": ACCOUNT, "commonInstanceMetadata": {}}

    def _get_aggregated(self, name, query, body):
        items = {}
        for address, zone in self.instances.items():
            link = f"{COMPUTE}/zones/{zone}"
            instance = {"name": "vm", "selfLink": f"{link}/instances/vm", "zone": link}
            items[f"zones/{zone}"] = {
                "instances": [{**instance, "networkInterfaces": [{"networkIP": address}]}]
            }
        return {"items": items}

    def _get_disks(self, name, query, body):
        return self._find(self.disks, name) if name else {"items": list(self.disks.values())}

    def _post_disks(self, name, query, body):
        link = f"{COMPUTE}/zones/{ZONE}"
        self.disks[name] = {**body, "selfLink": f"{link}/disks/{name}", "zone": link}
        if "hyperdisk" in body["type"]:
            self.disks[name].setdefault("accessMode", "READ_WRITE_SINGLE")
        done = {"name": name, "status": "DONE", "operationType": "insert", "zone": link}
        self._operations[name] = {
            **done,
            "selfLink": f"{link}/operations/{name}",
            "targetLink": f"{link}/disks/{name}",
        }
        return self._operations[name]

    def _post_operations(self, name, query, body):
        return self._find(self._operations, name.removesuffix("/wait"))

    def _admit(self, name, taken):
        if name in taken:
            raise Refusal(409, "ALREADY_EXISTS", f"Resource '{PARENT}/nodes/{name}' already exists")
        if len({*self.nodes, *self.requests}) >= self.quota:
            limit = (
                f"Quota limit 'TPUV4sPodPerProjectPerZoneForTPUAPI' has been exceeded. Limit: {self.quota}"
            )
            raise Refusal(429, "RESOURCE_EXHAUSTED", limit)

    def _out_of_stock(self):
        short, self.stockouts = self.stockouts > 0, max(0, self.stockouts - 1)
        return short

    def _boot(self, name, node):
        addresses = [self.machines.boot() for _ in range(_workers(node))]
        self.nodes[name] = {
            **node,
            "name": f"{PARENT}/nodes/{name}",
            "id": str(next(self._ids)),
            "apiVersion": "V2",
            "state": "READY",
            "health": "HEALTHY",
            "networkEndpoints": [{"ipAddress": ip, "accessConfig": {"externalIp": ip}} for ip in addresses],
        }
        self._plug(name)

    def _plug(self, name):
        disks = [disk["sourceDisk"].rpartition("/")[2] for disk in self.nodes[name].get("dataDisks", [])]
        for address in self.addresses(name):
            self.machines.plug(address, disks)

    def _operation(self, **outcome):
        name = f"operation-{next(self._ids)}"
        started = {"name": f"{PARENT}/operations/{name}", "done": False}
        self._operations[name] = {**started, "done": True, **(outcome or {"response": {}})}
        return started

    def _find(self, items, name):
        if name not in items:
            raise Refusal(404, "NOT_FOUND", f"Resource '{name}' was not found")
        return items[name]

    def _page(self, key, items, query):
        start = int(query.get("pageToken", 0))
        more = {"nextPageToken": str(start + PAGE)} if start + PAGE < len(items) else {}
        return {key: list(items.values())[start : start + PAGE], **more}


@contextlib.contextmanager
def serving(zone):
    """Serve a `FakeZone` on loopback, and yield its URL."""

    class Handler(BaseHTTPRequestHandler):
        def answer(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            try:
                code, reply = 200, zone.handle(self.command, self.path, json.loads(sent or "{}"))
            except Refusal as refusal:
                code, reply = refusal.error["code"], {"error": refusal.error}
            data = json.dumps(reply).encode()
            self.send_response(code)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(data)))
            if code == 429:  # gcloud repeats the call by itself, and without this for half a minute
                self.send_header("Retry-After", "1")
            self.end_headers()
            self.wfile.write(data)

        do_GET = do_POST = do_PATCH = do_DELETE = answer

        def log_message(self, *details):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
