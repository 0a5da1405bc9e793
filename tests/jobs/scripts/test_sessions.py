"""A program cannot tell ferry's session from TensorFlow's."""

import re
import signal
import subprocess
from pathlib import Path

import pytest

from support import scripts

pytestmark = [pytest.mark.tf1, pytest.mark.servers]

PROGRAMS = re.findall(r"@program\ndef (\w+)", (scripts.HERE / "tf1_script_sessions.py").read_text())
LOOP = """
import os, signal, sys
import numpy as np, tensorflow as tf

steps, x = tf.Variable(0.0), tf.placeholder(tf.float32, [])
loss = -steps + (tf.py_func(lambda y: y, [steps * x], tf.float32) * 0 if "python" in sys.argv else x)
train, session = tf.train.GradientDescentOptimizer(1).minimize(loss), tf.Session()
session.run(steps.initializer)
if "handler" in sys.argv:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(print("handled", session.run(steps) > 0)))
try:
    for number in range(10**9):
        session.run([train, loss], {x: 0})
        number or os.write(1, b"training\\n")  # a handler cannot print in the middle of a print
except KeyboardInterrupt:
    print("interrupted", session.run(steps) - number)
"""


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sessions")
    return *scripts.under_ferry(folder, "sessions"), scripts.on_tensorflow(folder, "sessions")


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_sees_what_it_does_on_tensorflow(seen, name):
    ours, _, theirs = seen
    assert ours[name] == scripts.approx(theirs[name])


def test_only_python_falls_back_and_ferry_says_where_the_calls_ran(seen):
    assert re.findall("WARNING: TF 1.15.*", seen[1]) == [
        "WARNING: TF 1.15 runs PyFunc (PyFunc), since it calls Python"
    ]
    assert re.search(r"x Adam, Mean.*% of the time in JAX", seen[1])


@pytest.mark.parametrize(("first", "count"), [(0, 8), pytest.param(8, 100, marks=pytest.mark.slow)])
def test_random_programs_have_tensorflows_values_and_side_effects(tmp_path, first, count):
    ours, said = scripts.under_ferry(tmp_path, "random", first, count)
    theirs = scripts.on_tensorflow(tmp_path, "random", first, count)
    # TF 1.15 differs from itself on a few: program 69 had other values in 5 runs of 30. One of its runs must agree.
    for seed in [seed for seed in ours for _ in range(4)]:
        if ours[seed] != scripts.approx(theirs[seed]):
            theirs |= scripts.on_tensorflow(tmp_path, "random", seed, 1)
    assert ours == scripts.approx(theirs)
    assert "takes over" not in said and any(len(each["effects"]) > 1 for each in ours.values())


@pytest.mark.parametrize(
    ("words", "number", "status", "printed"),
    [
        (["handler"], signal.SIGTERM, 0, "handled True"),
        pytest.param([], signal.SIGINT, 0, "interrupted [01].0", marks=pytest.mark.slow),
        pytest.param([], signal.SIGTERM, 143, "$", marks=pytest.mark.slow),
    ],
)
def test_a_signal_reaches_the_program(spawn, words, number, status, printed):
    Path("loop.py").write_text(LOOP)
    process = spawn("run", "loop.py", *words, stderr=subprocess.DEVNULL)
    assert process.stdout.readline() == "training\n"
    process.send_signal(number)
    assert re.match(printed, process.communicate()[0]) and process.returncode == status


def test_steps_counts_training_calls_and_lets_the_program_save(spawn):
    Path("loop.py").write_text(LOOP + "    print(number)")
    process = spawn("run", "--steps=3", "loop.py")
    assert process.communicate()[0] == "training\ninterrupted 0.0\n3\n" and process.returncode == 0


def test_strict_refuses_a_fallback_by_name(spawn):
    Path("loop.py").write_text(LOOP)
    process = spawn("run", "--strict", "loop.py", "python")
    printed, said = process.communicate()
    assert (process.returncode, printed) == (2, "") and "--strict forbids this: TF 1.15 runs PyFunc" in said
