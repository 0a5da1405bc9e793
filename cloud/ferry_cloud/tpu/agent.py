"""The part of `ferry tpu run` that is copied to each worker, as ~/.ferry/agent.py.

It runs on the image's own python3 (3.8 or later) with the standard library alone, so it needs no `setup`.
Each launch has a folder under ~/.ferry/jobs, and ~/.ferry/current points at the latest:

    job.json   what was asked for          log       the command's output
    alive      locked while it runs        group     its process group
    stopped    present if told to stop     status    its exit status, once it has ended
"""

from __future__ import annotations

import argparse
import base64
import contextlib
import fcntl
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
import zlib
from pathlib import Path
from typing import Any

ROOT = Path(__file__).absolute().parent
CURRENT = ROOT / "current"
REPORT_MARK = "ferry-report-1 "
OCCUPIED = "another job is running; see `ferry tpu logs`, or end it with `ferry tpu stop`"
TAIL_BYTES, MOST_BYTES = 16 << 10, 4 << 20

# A worker whose command fails sends the launch's id to the others, which then stop theirs. So a pod does not
# stall even if nobody is connected. It goes on sending for a while, since the others may start later.
ALARM_PORT, ALARM_SECONDS = 8479, 120
SAVE_SECONDS = 120  # for a stopped job to save
HOPELESS_SECONDS = 15  # when a peer is gone, and a pod cannot save


def start(job: dict[str, Any]) -> None:
    """Start a launch, unless this very launch was started before the connection dropped."""
    folder = ROOT / "jobs" / job["id"]
    with open(ROOT / "start.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        secrets = _take_secrets()
        if folder.exists():
            return
        if _state(CURRENT) == "running":
            sys.exit(OCCUPIED)
        if secrets is None:
            sys.exit("the upload was cut short; try again")
        if job["needs"]:
            _reach(job["needs"])
        folder.mkdir(parents=True)
        _write(folder / "job.json", json.dumps(job))
        with open(folder / "log", "ab") as log:
            supervisor = subprocess.Popen(
                [sys.executable, __file__, "supervise", job["id"]],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **secrets, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
        assert supervisor.stdout is not None
        supervisor.stdout.readline()  # the command is running, or has its status
        (folder / "link").symlink_to(folder)
        (folder / "link").replace(CURRENT)


def supervise(folder: Path) -> None:
    job = json.loads((folder / "job.json").read_text())
    with open(folder / "alive", "w") as alive, socket.socket(type=socket.SOCK_DGRAM) as alarm:
        fcntl.flock(alive, fcntl.LOCK_EX)
        if job["peers"]:
            try:
                alarm.bind((job["peers"][job["worker"]], ALARM_PORT))
            except OSError as error:
                print(f"ferry: this worker will not hear if another fails: {error}", file=sys.stderr)
        status = _run(folder, job, alive.fileno(), alarm)
        alarm.close()
        _write(folder / "status", str(status))
    if job["peers"] and _state(folder) == "failed":
        _sound_alarm(folder, job)


def _run(folder: Path, job: dict[str, Any], alive: int, alarm: socket.socket) -> int:
    try:
        command = subprocess.Popen(job["command"], stdout=2, pass_fds=[alive], start_new_session=True)
    except OSError as error:
        hint = "the words are run without a shell; for one, use: bash -c '...'"
        print(f"ferry: cannot run {job['command'][0]!r}: {error.strerror} ({hint})", file=sys.stderr)
        print(flush=True)
        return 127
    _write(folder / "group", str(command.pid))
    print(flush=True)
    while command.poll() is None:
        if select.select([alarm], [], [], 0.2)[0] and alarm.recv(256) == job["id"].encode():
            print("ferry: another worker failed, so this one stops", file=sys.stderr, flush=True)
            (folder / "stopped").touch()
            _end_group(command.pid, HOPELESS_SECONDS)
    if (folder / "stopped").exists():
        _await_group(command.pid, SAVE_SECONDS)  # a shell ends at once, while its child is saving
    _end_group(command.pid, HOPELESS_SECONDS)  # a leftover process would keep the TPU from the next job
    return command.returncode if command.returncode >= 0 else 128 - command.returncode


def _sound_alarm(folder: Path, job: dict[str, Any]) -> None:
    with socket.socket(type=socket.SOCK_DGRAM) as sender:
        for _ in range(ALARM_SECONDS):
            for peer in job["peers"]:
                with contextlib.suppress(OSError):
                    sender.sendto(job["id"].encode(), (peer, ALARM_PORT))
            time.sleep(1)
            if not CURRENT.exists() or CURRENT.resolve() != folder.resolve():
                return


def stop(prefix: str, seconds: float) -> None:
    """End the current launch, if its id starts with `prefix`."""
    folder = CURRENT.resolve()
    if _state(folder) == "running" and folder.name.startswith(prefix) and (folder / "group").exists():
        (folder / "stopped").touch()
        _end_group(int((folder / "group").read_text()), seconds)
        deadline = time.monotonic() + HOPELESS_SECONDS
        while _state(folder) == "running" and time.monotonic() < deadline:
            time.sleep(0.05)


def report(launch: str, offsets: list[int], whole: bool) -> None:
    """Print the state and the new output as one line, whose checksum shows if other workers' lines cut in."""
    if not CURRENT.exists():
        return
    folder = CURRENT.resolve()
    job = json.loads((folder / "job.json").read_text())
    state = _state(folder)  # before the log is read, so that an ended job's log is complete
    size = (folder / "log").stat().st_size
    offset = offsets[job["worker"]] if launch == job["id"] else -1
    with open(folder / "log", "rb") as log:
        if offset >= 0:
            log.seek(offset)
        elif not whole and size > TAIL_BYTES:
            log.seek(size - TAIL_BYTES)
            log.readline()
        offset, data = log.tell(), log.read(MOST_BYTES)
    more = len(data) == MOST_BYTES
    if state == "running" or more:
        data = data[: max(data.rfind(b"\n"), data.rfind(b"\r")) + 1] or (data if more else b"")
    facts = {
        "launch": job["id"],
        "worker": job["worker"],
        "state": state,
        "status": None if state in ("running", "lost") else int((folder / "status").read_text()),
        "text": data.decode(errors="replace"),
        "offset": offset + len(data),
        "more": more,
    }
    sys.stdout.write(
        f"\n{REPORT_MARK}{base64.b64encode(zlib.compress(json.dumps(facts).encode())).decode()}\n"
    )


def _state(folder: Path) -> str:
    """running, done, failed, stopped, or lost (to a reboot). A lock cannot mislead as a reused pid can."""
    locked = False
    with contextlib.suppress(FileNotFoundError), open(folder / "alive") as alive:
        try:
            fcntl.flock(alive, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            locked = True
    if not (folder / "status").exists():
        return "running" if locked else "lost"
    if (folder / "stopped").exists():
        return "stopped"
    return "done" if (folder / "status").read_text() == "0" else "failed"


def _end_group(group: int, seconds: float) -> None:
    for number, patience in ((signal.SIGTERM, seconds), (signal.SIGKILL, HOPELESS_SECONDS)):
        if _group_lives(group):
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(group, number)
            _await_group(group, patience)


def _await_group(group: int, seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while _group_lives(group) and time.monotonic() < deadline:
        time.sleep(0.1)


def _group_lives(group: int) -> bool:
    for path in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError, ValueError):
            state, _, its_group = (path / "stat").read_bytes().rpartition(b")")[2].split()[:3]
            if int(its_group) == group and state != b"Z":
                return True
    return False


def _take_secrets() -> dict[str, str] | None:
    path = ROOT / "secrets.json"
    try:
        return json.loads(path.read_text())
    except (OSError, ValueError):
        return None
    finally:
        path.unlink(missing_ok=True)


def _reach(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host, int(port)), timeout=20).close()
    except OSError as error:
        sys.exit(f"cannot reach {address} ({error}); both must be on one network, with its firewall open")


def _write(path: Path, text: str) -> None:
    path.with_suffix(".new").write_text(text)
    path.with_suffix(".new").replace(path)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("action", choices=["start", "supervise", "stop", "report"])
    parser.add_argument("id")
    parser.add_argument("--worker", type=int, default=0)
    parser.add_argument("--peers", type=lambda text: text.split(","), default=[])
    parser.add_argument("--needs")
    parser.add_argument("--offsets", type=lambda text: [int(n) for n in text.split(",")], default=[])
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--now", action="store_true")
    end = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    given = parser.parse_args(sys.argv[1:end])
    if given.action == "start":
        facts = {name: getattr(given, name) for name in ("id", "worker", "peers", "needs")}
        start({**facts, "command": sys.argv[end + 1 :]})
    elif given.action == "supervise":
        supervise(ROOT / "jobs" / given.id)
    elif given.action == "stop":
        stop(given.id, HOPELESS_SECONDS if given.now else SAVE_SECONDS)
    else:
        report(given.id, given.offsets, given.whole)


if __name__ == "__main__":
    main()
