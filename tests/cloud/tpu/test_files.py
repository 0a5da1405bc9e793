"""setup, push and pull."""

import io
import tomllib
import zipfile
from pathlib import Path

import pytest

from ferry_cloud.tpu import interface, provision

pytestmark = pytest.mark.servers

ODD = "it's $(touch pwned) -é*"


def test_the_wheel_holds_every_package_of_the_project():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())
    packages = {Path(path).name for path in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]}
    names = zipfile.ZipFile(io.BytesIO(provision.build_wheel()[1])).namelist()
    assert {name.partition("/")[0] for name in names if ".dist-info" not in name} == packages
    assert "ferry_tf1/requirements.txt" in names


def test_the_workers_get_the_ray_and_jax_of_this_machine():
    from importlib.metadata import version

    assert {f"ray=={version('ray')}", f"jax=={version('jax')}"} <= set(provision.constraints().split())


def test_setup_installs_this_ferry_and_puts_the_hub_cache_on_the_data_disk(tpu, zone):
    tpu("disk", "create", "data")
    tpu("create", "box", "--accelerator_type=v4-8", "--data_disk=data")
    tpu("setup", "box")
    tpu("setup", "box")
    program = "import os, ferry_cloud.tpu.interface as w; print(w.__file__, os.environ['HF_HOME'])"
    _, module, hub = tpu("run", "box", "--", "python", "-c", program).stdout.split()
    assert Path(module).is_relative_to(zone.home("box")) and hub == "/mnt/disks/data/huggingface"
    assert Path(module).read_bytes() == Path(interface.__file__).read_bytes()
    assert (zone.home("box") / ".profile").read_text().count(".ferry/environment") == 1


def test_a_failed_install_names_the_worker_and_the_cause(tpu, zone):
    zone.add("box")
    zone.machines.export(UV_EXCLUDE="/dev/null")  # now it needs an index
    said = tpu("setup", "box", status=1).stderr
    assert "ferry: box: " in said and "network" in said.lower()


def test_odd_names_go_to_every_worker_and_come_back(tpu, zone, workdir):
    zone.add("pod", "v4-16")
    (workdir / ODD).mkdir()
    (workdir / "blob").write_bytes(b"\0\xff")
    (workdir / ODD / "link").symlink_to(workdir / "blob")
    tpu("push", "pod", ODD, f"--to=~/-{ODD}")
    for worker in (0, 1):
        copy = zone.home("pod", worker) / f"-{ODD}" / ODD / "link"
        assert copy.read_bytes() == b"\0\xff" and not copy.is_symlink()
    tpu("pull", "pod", f"~/-{ODD}/{ODD}", "--to=back", "--worker=1")
    assert (workdir / "back" / ODD / "link").read_bytes() == b"\0\xff"
    assert not list(zone.machines.root.rglob("pwned"))


def test_pull_replaces_nothing_unless_told_and_only_with_a_whole_download(tpu, zone, workdir):
    zone.add("box")
    (workdir / "run").write_text("mine")
    assert "exists already" in tpu("pull", "box", "run", status=2).stderr
    assert "No such file" in tpu("pull", "box", "run", "--overwrite", status=1).stderr
    assert [path.read_text() for path in workdir.iterdir()] == ["mine"]
    (zone.home("box") / "run").write_text("theirs")
    tpu("pull", "box", "run", "--overwrite")
    assert [path.read_text() for path in workdir.iterdir()] == ["theirs"]


def test_a_damaged_download_is_not_kept(tpu, zone, workdir):
    zone.add("box")
    (zone.home("box") / "run").write_text("x" * 100_000)
    tools = zone.machines.root / "image-bin"
    (tools / "tar").write_text('#!/bin/sh\n/bin/tar "$@" | head -c -4\n')
    (tools / "tar").chmod(0o755)
    assert "damaged" in tpu("pull", "box", "run", status=1).stderr
    assert not list(workdir.iterdir())


def test_an_upload_whose_connection_drops_is_sent_again(tpu, zone, workdir):
    zone.add("box")
    (workdir / "data").write_text("tokens")
    (zone.vm("box") / "drop").touch()
    tpu("push", "box", "data")
    assert (zone.home("box") / "data").read_text() == "tokens"


def test_a_missing_file_is_refused_before_any_call(tpu, quick):
    assert "no such file" in tpu("push", "box", "nope", status=2).stderr
    assert quick.lines == []
