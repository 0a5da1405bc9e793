import json

import numpy as np
import pytest

from ferry_core import options
from ferry_core.errors import UserError
from ferry_core.swag.config import BertConfig
from ferry_core.swag.job import SwagJob
from support import swag


def test_the_tutorials_flags_keep_their_defaults():
    tutorial = {
        "max_seq_length": 128,
        "train_batch_size": 16,
        "predict_batch_size": 16,
        "learning_rate": 2e-5,
        "num_train_epochs": 3,
        "warmup_proportion": 0.1,
        "iterations_per_loop": 1000,
        "num_tpu_cores": 8,
        "num_labels": 4,
        "num_train": -1,
        "vals_per_epoch": 1,
        **dict.fromkeys(["do_train", "predict_val", "predict_test", "use_tpu"], False),
        **dict.fromkeys(["bert_large", "wikihow", "endingonly"], False),
        **dict.fromkeys(["output_dir", "init_checkpoint", "tpu_name", "tpu_zone", "gcp_project", "master"]),
    }
    flags = options.flatten(options.build(SwagJob, {"input_data": "data"}))
    assert {name: flags[name] for name in tutorial} == tutorial


def test_shards_default_to_the_tpus_cores_and_must_divide_the_batch():
    assert swag.plan().job.shards == 1
    assert swag.plan(use_tpu=True, train_batch_size=16).job.shards == 8
    assert swag.plan(use_tpu=True, shards=2).job.shards == 2
    with pytest.raises(UserError, match="--train_batch_size=4 does not divide into --shards=3"):
        swag.plan(shards=3)


def test_unshuffled_batches_are_the_recorded_ones():
    plan = swag.plan()
    assert (plan.steps, plan.warmup_steps) == (20, 2)
    assert plan.batches(0, 20).tolist() == swag.history()["train_example_indices"]


def test_each_epoch_shuffles_the_whole_set_anew_and_any_stretch_continues_it():
    plan = swag.plan(questions=1000, shuffle=True)
    whole = plan.batches(0, 500)
    first, second = whole.reshape(2, -1)
    assert sorted(first) == sorted(second) == list(range(1000))
    assert first[:4].max() > 100 and (first != second).mean() > 0.9
    np.testing.assert_array_equal(plan.batches(249, 252), whole[249:252])
    assert (swag.plan(questions=1000, shuffle=True, seed=1).batches(0, 500) != whole).mean() > 0.9


def test_the_order_is_the_same_under_every_numpy():
    assert swag.plan(shuffle=True).batches(9, 11).tolist() == [[4, 0, 1, 26], [17, 30, 31, 32]]


def test_rounds_drop_no_step():
    rounds = swag.plan(vals_per_epoch=3).rounds()
    assert [each.num_steps for each in rounds] == [3, 6, 10, 13, 16, 20]
    assert [(each.num_epochs, each.val_round) for each in rounds[2:4]] == [(0, 2), (1, 0)]
    assert [each.num_steps for each in swag.plan(vals_per_epoch=99).rounds()] == list(range(1, 21))


def test_the_head_keeps_its_own_dropout_unless_the_flag_is_given():
    assert swag.plan(dropout=None).head_dropout == 0.1
    plan = swag.plan(dropout=0.3)
    assert (
        plan.head_dropout
        == plan.config.hidden_dropout_prob
        == plan.config.attention_probs_dropout_prob
        == 0.3
    )


def test_fewer_questions_than_one_step_takes_are_refused():
    with pytest.raises(UserError, match="one step takes 8 questions, and there are 7"):
        swag.plan(questions=7, accumulate_gradients=2)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_is_read_as_editors_save_it(tmp_path, encoding):
    given = json.loads((swag.MODEL / "bert_config.json").read_text())
    (tmp_path / "c.json").write_bytes(json.dumps({**given, "hidden_size": 32.0, "extra": 1}).encode(encoding))
    assert BertConfig.read(tmp_path / "c.json") == swag.plan().config


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": 10**12}, "hidden_size must be a whole number"),
        ({"hidden_size": 1 << 16, "num_hidden_layers": 1000}, "the limit is"),
        ({"num_attention_heads": 5}, "does not divide"),
        ({"hidden_act": "swish"}, "hidden_act is one of"),
        ({"hidden_dropout_prob": "0.1"}, "hidden_dropout_prob must be a number"),
        ({"vocab_size": None}, "lacks vocab_size"),
    ],
)
def test_a_bad_config_is_refused_by_file_and_field(tmp_path, change, cause):
    given = {**json.loads((swag.MODEL / "bert_config.json").read_text()), **change}
    (tmp_path / "c.json").write_text(json.dumps({k: v for k, v in given.items() if v is not None}))
    with pytest.raises(UserError, match=f"c.json: .*{cause}"):
        BertConfig.read(tmp_path / "c.json")
