"""Flags are checked and typed before anything runs."""

from __future__ import annotations

import pytest

from ferry_core import options
from ferry_core.errors import UserError
from ferry_core.gpt2.job import Job


@pytest.mark.parametrize(
    ("name", "given", "value"),
    [
        ("run_name", "1.10", "1.10"),
        ("run_name", "a,b#c", "a,b#c"),
        ("fresh_model", "false", False),
        ("fresh_model", "True", True),
        ("steps", "1e3", 1000),
        ("learning_rate", "0.000055", 5.5e-5),
    ],
)
def test_a_value_takes_its_flags_type(name, given, value):
    parsed = options.flatten(options.build(Job, {name: given}))[name]
    assert parsed == value and type(parsed) is type(value)


@pytest.mark.parametrize(
    ("name", "given"),
    [
        ("fresh_model", "maybe"),
        ("steps", "2.5"),
        ("steps", True),
        ("steps", "²"),
        ("learning_rate", "nan"),
        ("dropout", "1"),
    ],
)
def test_a_bad_value_names_its_flag(name, given):
    with pytest.raises(UserError, match=f"--{name} "):
        options.build(Job, {name: given})


def test_changed_flags_rebuild_the_job():
    job = options.build(Job, {"batch_size": 4, "init_tpu": True, "learning_rate": 0.5})
    assert options.to_words(options.changed(job)) == ["--batch_size=4", "--learning_rate=0.5", "--init_tpu"]
    assert options.build(Job, options.flatten(job)) == job


def test_no_two_groups_declare_one_name():
    names = [flag.name for flag in options.declared(Job)]
    assert len(names) == len(set(names))


def test_a_message_names_the_file_the_cause_and_the_hint():
    assert str(UserError("is odd", "a.txt", 3, hint="try another")) == "a.txt, line 3: is odd; try another"
