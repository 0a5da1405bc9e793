"""run, logs and stop, with the commands really executed in the fake VMs' folders."""

import time

import pytest

from ferry_cloud.tpu import agent, jobs

pytestmark = pytest.mark.servers

ONE_FAILS = 'echo "host $FERRY_HOST_ID"; [ $FERRY_HOST_ID = 1 ] && exit 3; exec sleep 600'


def sleepers(zone, name):
    found = [each for address in zone.addresses(name) for each in zone.machines.processes(address)]
    return [process for process in found if process.name() == "sleep" and process.status() != "zombie"]


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_each_worker_of_a_pod_is_told_its_place_and_its_lines_are_labelled(tpu, zone):
    zone.add("pod", "v4-16")
    lines = tpu(
        "run", "pod", "--", "bash", "-c", "echo $FERRY_HOST_ID/$FERRY_NUM_HOSTS $FERRY_COORDINATOR"
    ).stdout
    first = zone.addresses("pod")[0]
    assert sorted(lines.splitlines()) == [f"[pod/{n}] {n}/2 {first}:8482" for n in (0, 1)]
    assert tpu("logs", "pod", "--worker=1").stdout == f"[pod/1] 1/2 {first}:8482\n"


def test_one_worker_failing_stops_the_rest(tpu, zone):
    zone.add("pod", "v4-16")
    assert "pod/1 ended with status 3" in tpu("run", "pod", "--", "bash", "-c", ONE_FAILS, status=1).stderr
    assert not sleepers(zone, "pod")


def test_one_worker_failing_stops_the_rest_with_nobody_connected(tpu, zone):
    zone.add("pod", "v4-16")
    tpu("run", "pod", "--detach", "--", "bash", "-c", ONE_FAILS)
    eventually((zone.home("pod", 0) / ".ferry/current/status").exists)
    assert not sleepers(zone, "pod")
    result = tpu("logs", "pod", status=1)
    assert (
        "[pod/0] ferry: another worker failed" in result.stdout
        and "pod/1 ended with status 3" in result.stderr
    )


def test_a_worker_that_finishes_early_does_not_stop_the_rest(tpu, zone):
    zone.add("pod", "v4-16")
    script = "[ $FERRY_HOST_ID = 1 ] || { sleep 1.5; echo saved; }"
    assert tpu("run", "pod", "--", "bash", "-c", script).stdout == "[pod/0] saved\n"


def test_a_pod_starts_on_all_workers_or_on_none(tpu, zone):
    zone.add("pod", "v4-16")
    (zone.vm("pod", 1) / "deaf").touch()
    assert "pod/1: cannot connect" in tpu("run", "pod", "--", "sleep", "600", status=1).stderr
    assert not sleepers(zone, "pod")


def test_a_second_job_is_refused_and_the_first_is_left_alone(tpu, zone):
    zone.add("box")
    tpu("run", "box", "--detach", "--", "sleep", "600")
    [first] = sleepers(zone, "box")
    assert "another job is running" in tpu("run", "box", "--", "sleep", "600", status=1).stderr
    assert sleepers(zone, "box") == [first]


def test_stop_waits_for_a_job_to_save_even_under_a_shell(tpu, zone):
    zone.add("box")
    trainer = "trap 'sleep 1; echo saved >state; exit 1' TERM; touch began; sleep 600 & wait"
    tpu("run", "box", "--detach", "--", "bash", "-c", f'bash -c "{trainer}"; echo never')
    eventually((zone.home("box") / "began").exists)
    tpu("stop", "box")
    assert (zone.home("box") / "state").read_text() == "saved\n" and not sleepers(zone, "box")
    assert "the job is stopped" in tpu("logs", "box").stderr


def test_what_a_job_leaves_behind_cannot_keep_the_tpu(tpu, zone):
    zone.add("box")
    tpu("run", "box", "--", "bash", "-c", "sleep 600 &")
    assert not sleepers(zone, "box")


def test_a_job_lost_to_a_reboot_is_a_failure_and_blocks_nothing(tpu, zone):
    zone.add("box")
    tpu("run", "box", "--detach", "--", "sleep", "600")
    zone.machines.power_off(zone.addresses("box")[0])
    eventually(lambda: not zone.machines.processes(zone.addresses("box")[0]))
    assert "lost its job" in tpu("logs", "box", status=1).stderr
    tpu("run", "box", "--", "true")


def test_a_preemption_ends_a_followed_job_with_a_message(tpu, zone, quick, monkeypatch):
    zone.add("box", spot=True)
    monkeypatch.setattr("ferry_cloud.tpu.zone.Clock.sleep", lambda clock, seconds: zone.preempt("box"))
    assert "box is PREEMPTED" in tpu("run", "box", "--", "sleep", "600", status=1).stderr


def test_a_line_of_shell_is_not_run_as_one_and_the_message_says_how(tpu, zone):
    zone.add("box")
    assert "bash -c" in tpu("run", "box", "--", "touch a && touch b", status=1).stdout
    assert not (zone.home("box") / "a").exists()


def test_a_secret_reaches_the_job_but_no_command_line_or_file(tpu, zone, quick, monkeypatch):
    zone.add("box")
    monkeypatch.setenv("HF_TOKEN", "hf_s3cret")
    result = tpu("run", "box", "--env=HF_TOKEN", "--", "bash", "-c", "echo ${HF_TOKEN^^}")
    assert result.stdout == "[box] HF_S3CRET\n"
    stored = [
        path.read_text() for path in zone.machines.root.rglob("*") if path.is_file() and not path.is_symlink()
    ]
    assert "hf_s3cret" not in str([quick.lines, result.stderr, stored])
    assert "abc" not in tpu("run", "box", "--env=KEY=abc", "--", "true", status=2).stderr


def test_logs_show_the_end_of_a_long_log_or_all_of_it(tpu, zone):
    zone.add("box")
    assert "no job has run" in tpu("logs", "box").stderr
    count = agent.MOST_BYTES // 1000 + 100
    program = f"for n in range({count}): print(str(n).ljust(999, '.'))"
    whole = tpu("run", "box", "--", "python3", "-c", program).stdout.splitlines()
    assert whole == [f"[box] {str(n).ljust(999, '.')}" for n in range(count)]
    assert tpu("logs", "box").stdout.splitlines() == whole[-16:]
    assert tpu("logs", "box", "--all").stdout.splitlines() == whole


def test_answers_that_get_mixed_up_are_asked_for_again(tpu, zone, monkeypatch):
    zone.add("pod", "v4-16")
    tpu("run", "pod", "--", "echo", "hello")
    parse = jobs._parse

    def cut_in(output):
        lines = output.split("\n\n")
        return parse(lines[0][:60] + "\n" + lines[1] + lines[0][60:] if len(lines) == 2 else output)

    monkeypatch.setattr(jobs, "_parse", cut_in)
    assert tpu("logs", "pod").stdout == "[pod/0] hello\n[pod/1] hello\n"


def test_a_mistyped_training_flag_is_caught_before_any_call(tpu, quick):
    said = tpu("run", "pod", "--", "ferry", "gpt2", "train", "--batchsize=8", status=2).stderr
    assert "did you mean --batch_size" in said and quick.lines == []
