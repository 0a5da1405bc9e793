"""A fake zone, and two ways to reach it: through the real gcloud, or through a quick stand-in."""

import os
import subprocess
from pathlib import Path

import pytest

from ferry_cloud.tpu import gcloud
from ferry_core import network
from support import bucket, fake_tpu_api, fake_vms, get_gcloud, quick_gcloud


@pytest.fixture
def zone(tmp_path_factory, monkeypatch):
    """The fake zone. Any gcloud that is on this machine's PATH is hidden."""
    if not network.loopback_only():
        pytest.skip("runs cloud commands, so it needs a loopback-only network namespace: run `make test`")
    root = tmp_path_factory.mktemp("cloud")
    machines = fake_vms.Machines(root)
    fake_vms.write_program(machines.client_bin / "gcloud", "#!/bin/sh\necho 'no gcloud here' >&2; exit 99\n")
    for name in [name for name in os.environ if name.startswith("CLOUDSDK_")]:
        monkeypatch.delenv(name)
    (root / "home" / ".ssh").mkdir(parents=True)
    monkeypatch.setenv("PATH", f"{machines.client_bin}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(root / "home"))
    monkeypatch.setenv("XDG_STATE_HOME", str(root / "state"))
    monkeypatch.setenv("CLOUDSDK_CORE_PROJECT", fake_tpu_api.PROJECT)
    monkeypatch.setenv("CLOUDSDK_COMPUTE_ZONE", fake_tpu_api.ZONE)
    yield fake_tpu_api.FakeZone(machines)
    machines.close()


@pytest.fixture
def quick(zone, waits, monkeypatch):
    stand_in = quick_gcloud.QuickGcloud(zone)
    monkeypatch.setattr(gcloud, "execute", stand_in)
    (Path.home() / ".ssh" / "google_compute_engine").touch()
    return stand_in


@pytest.fixture
def tpu(cli, quick):
    """Run `ferry tpu WORDS...` against the fake zone."""
    return lambda *words, **options: cli("tpu", *words, **options)


@pytest.fixture
def storage(zone, monkeypatch):
    """gcp-storage-emulator, known to this machine and to every VM."""
    from gcp_storage_emulator.server import create_server

    server = create_server("127.0.0.1", 0, in_memory=True, default_bucket=bucket.NAME)
    server.start()
    server.url = f"http://127.0.0.1:{server._api._httpd.server_port}"
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
    zone.machines.export(STORAGE_EMULATOR_HOST=server.url)
    yield server
    server.stop()


@pytest.fixture
def real_gcloud(zone, storage, monkeypatch):
    """conda-forge's gcloud on PATH, with every API on loopback and no credentials, probes or reports."""
    if not get_gcloud.READY.exists():
        pytest.skip("gcloud is not installed for the tests: run `make setup`")
    program = zone.machines.client_bin / "gcloud"
    program.unlink()
    program.symlink_to(get_gcloud.PREFIX / "bin" / "gcloud")
    key = Path.home() / ".ssh" / "google_compute_engine"
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key], check=True)
    with fake_tpu_api.serving(zone) as url:
        settings = {
            "PYTHON": get_gcloud.PREFIX / "bin" / "python",
            "CONFIG": Path.home() / "gcloud",
            "API_ENDPOINT_OVERRIDES_TPU": f"{url}/",
            "API_ENDPOINT_OVERRIDES_COMPUTE": f"{url}/compute/v1/",
            "API_ENDPOINT_OVERRIDES_OSLOGIN": f"{url}/",
            "API_ENDPOINT_OVERRIDES_STORAGE": f"{storage.url}/storage/v1/",
            "AUTH_DISABLE_CREDENTIALS": "true",
            "COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
            "CORE_DISABLE_USAGE_REPORTING": "true",
            "CORE_DISABLE_PROMPTS": "1",
            "SURVEY_DISABLE_PROMPTS": "true",
            "CORE_CHECK_GCE_METADATA": "false",
            "METRICS_ENVIRONMENT": "ferry-tests",  # else the User-Agent is built by asking the metadata host
        }
        for name, value in settings.items():
            monkeypatch.setenv(f"CLOUDSDK_{name}", str(value))
        monkeypatch.setenv("GCE_METADATA_ROOT", url.removeprefix("http://"))
        yield
