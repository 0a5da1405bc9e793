"""`watch` through seeded random histories of states, health, API errors and outages of the watching machine.

The API is the usual fake. Time is virtual and the VMs are a model of the agent, so that a day takes a moment.
"""

import base64
import itertools
import json
import random
import re
import zlib

import pytest

from ferry_cloud.tpu import agent, gcloud
from ferry_core.faults import Clock
from support.fake_tpu_api import FakeZone, Refusal
from support.quick_gcloud import QuickGcloud

STORM_SECONDS = 6 * 3600
CALM_SECONDS = 3 * 3600  # for the last trouble to end, and then the job to resume


class Vms:
    def __init__(self):
        self.jobs = {}  # address -> the state of its latest launch, if it has had one
        self._numbers = itertools.count(2)

    def boot(self):
        address = f"127.0.1.{next(self._numbers)}"
        self.jobs[address] = None
        return address

    def destroy(self, address):
        self.jobs.pop(address, None)

    def plug(self, address, disks):
        pass


class Weather(QuickGcloud):
    """gcloud, between any two of whose calls something may happen."""

    def __init__(self, seed):
        super().__init__(FakeZone(Vms()))
        self.random, self.vms = random.Random(seed), self.zone.machines
        self.now, self.losses, self.is_done = 0.0, 0, False
        self._agenda, self._listed = [], None
        self._deaf = self._lossy = False

    def begin(self):
        troubles = [self.preempt, self.crash, self.hang, self.go_away, self.disconnect, self.run_short]
        for _ in range(12):
            self.after(self.random.uniform(60, STORM_SECONDS), self.random.choice(troubles))

    def after(self, seconds, happening):
        self._agenda.append((self.now + seconds, happening))
        self._agenda.sort(key=lambda entry: entry[0])

    def sleep(self, seconds):
        end = self.now + seconds
        assert end < STORM_SECONDS + CALM_SECONDS, "the job was never resumed"
        while self._agenda and self._agenda[0][0] <= end:
            self.now, happening = self._agenda.pop(0)
            happening()
        self.now = end

    def for_a_while(self, owner, name, value, usual, longest=4000):
        setattr(owner, name, value)
        self.after(self.random.uniform(5, longest), lambda: setattr(owner, name, usual))

    def healthy_node(self):
        node = self.zone.nodes.get("box", {})
        is_healthy = (node.get("state"), node.get("health")) == ("READY", "HEALTHY")
        return node if is_healthy and self.zone.addresses("box")[0] in self.vms.jobs else None

    def while_it_lasts(self, node, seconds, happening):
        self.after(seconds, lambda: self.zone.nodes.get("box") is node and happening())

    def preempt(self):
        """The job is told first, then the VM goes, and the API hears last."""
        if node := self.healthy_node():
            self.crash(counts=False)
            self.losses += 1
            self.while_it_lasts(node, 0, lambda: self.zone.power_off("box"))
            state = self.random.choice(["TERMINATED", "UNKNOWN", None, None])
            notice = (lambda: node.update(state=state)) if state else (lambda: self.zone.preempt("box"))
            self.while_it_lasts(node, self.random.uniform(0, 90), notice)

    def crash(self, counts=True):
        if self.healthy_node() and (job := self.vms.jobs[self.zone.addresses("box")[-1]]):
            self.losses += counts
            job.update(state="failed", status=self.random.choice([1, 137]))

    def hang(self):
        if node := self.healthy_node():
            self.losses += 1
            node["health"] = "TIMEOUT"
            if self.random.random() < 0.5:
                self.zone.power_off("box")
            else:
                self.while_it_lasts(node, self.random.uniform(5, 2000), lambda: node.update(health="HEALTHY"))

    def go_away(self):
        if node := self.healthy_node():
            states = [{"state": state} for state in ("REPAIRING", "RESTARTING", "HIDDEN")]
            node.update(self.random.choice([*states, *[{"health": "UNHEALTHY_MAINTENANCE"}] * 3]))
            back = self.random.uniform(5, 5000)
            self.while_it_lasts(node, back, lambda: node.update(state="READY", health="HEALTHY"))

    def disconnect(self):
        self.for_a_while(self, self.random.choice(["offline", "_deaf", "_lossy"]), True, False)

    def run_short(self):
        name, value, usual = self.random.choice([("stockouts", 999, 0), ("outages", 999, 0), ("quota", 0, 9)])
        self.for_a_while(self.zone, name, value, usual, longest=1500 if name == "quota" else 4000)
        self.preempt()

    def __call__(self, words, *streams):
        self.sleep(1)
        if "delete" in words and not self.is_done:
            seen_at, node = self._listed
            is_lost = not node or node["state"] in ("PREEMPTED", "TERMINATED", "UNKNOWN")
            assert is_lost or node["health"] == "TIMEOUT", f"deleted a TPU that was {node}"
            assert self.now - seen_at < 10 or is_lost, "deleted a TPU on old news"
        return super().__call__(words, *streams)

    def _tpus(self, kind, rest, flags):
        answer = super()._tpus(kind, rest, flags)
        if (kind, rest) == ("nodes", ["list"]):
            self._listed = self.now, answer and answer[0]
        elif rest != ["list"] and self._lossy and self.random.random() < 0.5:
            raise Refusal(503, "UNAVAILABLE", "The answer was lost.")
        return answer

    def _ssh(self, name, flags, stdin, stdout, stderr):
        node = self.zone.handle("GET", f"nodes/{name}")
        workers = list(enumerate(self.zone.addresses(name)))
        if flags["worker"] != "all":
            workers = [workers[int(flags["worker"])]]
        is_up = (node["state"], node["health"]) == ("READY", "HEALTHY") and workers[0][1] in self.vms.jobs
        if self._deaf or not is_up:
            self.sleep(self.random.choice([50, 250]))  # gcloud's ten attempts
            return 255
        action, launch = re.search(r"agent\.py (start|stop|report) (\S+)", flags["command"]).groups()
        for worker, address in workers:
            self._agent(action, launch.strip("'"), worker, address, stdout)
        return 255 if self._lossy and self.random.random() < 0.5 else 0

    def _agent(self, action, launch, worker, address, stdout):
        job = self.vms.jobs[address]
        is_running = job and job["state"] == "running"
        if action == "start":
            assert not is_running, "a second copy of the job"
            self.vms.jobs[address] = {"launch": launch, "state": "running", "status": None}
        elif action == "stop" and is_running and job["launch"].startswith(launch):
            job.update(state="stopped", status=143)
        elif action == "report" and job:
            if is_running and not self._agenda:
                job.update(state="done", status=0)
                self.is_done = True
            facts = json.dumps({**job, "worker": worker, "text": "", "offset": 0, "more": False})
            stdout.write(agent.REPORT_MARK.encode() + base64.b64encode(zlib.compress(facts.encode())) + b"\n")


@pytest.mark.parametrize(
    "seed", [*range(40), *(pytest.param(n, marks=pytest.mark.slow) for n in range(40, 300))]
)
def test_no_healthy_tpu_is_deleted_none_is_left_over_and_the_job_always_resumes(tpu, monkeypatch, seed):
    weather = Weather(seed)
    monkeypatch.setattr(gcloud, "execute", weather)
    monkeypatch.setattr(Clock, "sleep", lambda clock, seconds: weather.sleep(seconds))
    monkeypatch.setattr(Clock, "now", lambda clock: weather.now)
    monkeypatch.setattr(random, "uniform", weather.random.uniform)
    queued, delete, size = bool(seed & 1), bool(seed & 2), 16 if seed & 4 else 8
    tpu("create", "box", f"--accelerator_type=v4-{size}", "--spot", f"--queued={queued}")
    weather.begin()

    said = tpu(
        "watch", "box", "--retries=12", f"--delete={delete}", "--poll_seconds=120", "--", "train"
    ).stderr

    assert weather.is_done and "the job is done" in said
    assert len(re.findall(r"retry \d+ of", said)) <= weather.losses
    assert len(weather.vms.jobs) == (0 if delete else size // 8)
    assert (len(weather.zone.nodes), len(weather.zone.requests)) == (not delete, queued and not delete)
