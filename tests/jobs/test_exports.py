"""An export has the head and the activation that its weights were trained with."""

import dataclasses
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from google.protobuf import text_format
from tensorboard.compat.proto.meta_graph_pb2 import MetaGraphDef

from ferry.backends import tf1_runtime
from ferry.runs import folders
from ferry_convert import configs, heads, open_checkpoint, write_checkpoint
from ferry_core.swag.config import BertConfig
from support import gpt2, tensors
from support.tensors import fingerprint, random_weights

CONFIG = BertConfig(30, 8, 1, 2, 16)
SUPPORT = Path(tensors.__file__).parent


def head(names, *shapes):
    return {name: np.full(shape, 0.5, np.float32) for name, shape in zip(names, shapes, strict=True)}


SPAN = head(heads.SPAN, (2, 8), 2)
CLASSIFIER = head(heads.CLASSIFIER, (3, 8), 3)
MASKED_LM = head(heads.MASKED_LM, 30, (8, 8), 8, 8, 8)
NEXT_SENTENCE = head(heads.NEXT_SENTENCE, (2, 8), 2)
ONLY_THE_ENCODER_TRAINED = head(["bert/encoder/layer_0/output/dense/bias/adam_m"], 8)


def save_bert(extra, without=()):
    weights = {name: value for name, value in random_weights(CONFIG).items() if name not in without}
    write_checkpoint("run/model.ckpt-1", weights | extra, "tf1")
    configs.write(Path("run"), CONFIG)


X = ("Placeholder",)
CUBIC = ("Mul", 0.7978846, ("Add", X, ("Mul", 0.044715, ("Pow", X, 3))))


def save_graph(path, scope, formula):
    """A formula is a number, or an op with its inputs' formulas."""
    nodes = {}

    def add(part):
        if isinstance(part, tuple):
            rest = f'op: "{part[0]}" ' + " ".join(f'input: "{add(each)}"' for each in part[1:])
        else:
            rest = f'op: "Const" attr {{ key: "value" value {{ tensor {{ dtype: DT_FLOAT float_val: {part} }} }} }}'
            rest += ' attr { key: "dtype" value { type: DT_FLOAT } }'
        return nodes.setdefault(rest, f"{scope}/n{len(nodes)}")

    add(formula)
    text = (
        "graph_def { " + " ".join(f'node {{ name: "{name}" {rest} }}' for rest, name in nodes.items()) + " }"
    )
    Path(path).write_bytes(text_format.Parse(text, MetaGraphDef()).SerializeToString())


def exported(cli, source, *flags, to="out"):
    said = cli("convert", source, to, "--to=hf", *flags)
    return json.loads(Path(to, "config.json").read_text()), said.stdout + said.stderr


@pytest.mark.parametrize(
    ("extra", "without", "architecture", "activation"),
    [
        ({}, (), "BertModel", "gelu"),
        ({}, heads.POOLER, "BertModel", "gelu"),
        (SPAN, (), "BertForQuestionAnswering", "gelu_new"),
        (CLASSIFIER | MASKED_LM, (), "BertForSequenceClassification", "gelu_new"),
        (CLASSIFIER | ONLY_THE_ENCODER_TRAINED, (), "BertForTokenClassification", "gelu_new"),
        (head(heads.CLASSIFIER, (1, 8), 1), (), "BertForMultipleChoice", "gelu"),
        (MASKED_LM | NEXT_SENTENCE, (), "BertForPreTraining", "gelu"),
        (MASKED_LM, heads.POOLER, "BertForMaskedLM", "gelu"),
    ],
)
def test_each_head_goes_to_its_class_and_comes_back(cli, extra, without, architecture, activation):
    save_bert(extra, without)
    config, said = exported(cli, "run")
    assert (config["architectures"], config["hidden_act"]) == ([architecture], activation)
    assert architecture in said and f"({activation}) is assumed" in said
    assert ("has no pooler" in said) == bool(without)
    stored = {name: value for name, value in extra.items() if name in heads.WEIGHTS}
    assert fingerprint(open_checkpoint("out").only(stored)) == fingerprint(stored)


def test_a_head_that_needs_the_pooler_misses_it(cli):
    save_bert(NEXT_SENTENCE, without=heads.POOLER)
    assert "lacks 2 weights: bert/pooler" in cli("convert", "run", "out", "--to=hf", status=2).stderr


@pytest.mark.parametrize(
    ("formula", "activation"),
    [
        (("Mul", X, ("Mul", 0.5, ("Add", 1, ("Erf", ("RealDiv", X, ("Sqrt", 2)))))), "gelu"),
        (("Mul", ("Mul", 0.5, X), ("Add", 1, ("Tanh", CUBIC))), "gelu_new"),
        (("Mul", X, ("Mul", 0.5, ("Add", 1, ("Erf", ("RealDiv", X, 1.4142135))))), "gelu"),
        (("Relu", X), "relu"),
        (("Mul", X, ("Sigmoid", ("Mul", 1.702, X))), "quick_gelu"),
    ],
)
def test_a_saved_graph_names_the_activation(cli, formula, activation):
    save_bert(SPAN)
    save_graph("run/model.ckpt-1.meta", "module/bert/encoder/layer_0/intermediate/dense", formula)
    config, said = exported(cli, "run")
    assert (
        config["hidden_act"] == activation and "from run/model.ckpt-1.meta" in said and "assumed" not in said
    )


@pytest.mark.parametrize("command", [("sample",), ("train", "--dataset", gpt2.DATASET)])
def test_an_edited_gpt2_is_not_run_as_a_stock_one(cli, command):
    weights, words = dict(open_checkpoint(gpt2.MODEL)), ("gpt2", *command, "--model_name", gpt2.MODEL)
    write_checkpoint("untied/model-1", weights | {"model/lm_head": weights["model/wte"]}, "tf1")
    assert "lacks: model/lm_head" in cli(*words, "--restore_from=untied", status=2).stderr
    write_checkpoint("relu/model-1", weights, "tf1")
    save_graph("relu/model-1.meta", "model/h0/mlp", ("Relu", X))
    assert "model-1.meta: has relu" in cli(*words, "--restore_from=relu", status=2).stderr
    assert not Path("checkpoint").exists()


def test_an_activation_that_transformers_lacks_is_not_exported_as_another(cli):
    write_checkpoint("run/model-1", open_checkpoint(gpt2.MODEL), "tf1")
    save_graph("run/model-1.meta", "model/h0/mlp", ("Selu", X))
    assert "made of Selu" in cli("convert", "run", "out", "--to=hf", "--n_head=2", status=2).stderr
    assert exported(cli, "run", "--n_head=2", "--gelu=erf")[0]["activation_function"] == "gelu"


@pytest.mark.parametrize(("stated", "activation"), [("gelu", "gelu_new"), ("relu", "relu")])
def test_ferrys_own_job_knows_better_than_an_older_graph(cli, stated, activation):
    save_bert({})
    configs.write(Path("run"), dataclasses.replace(CONFIG, hidden_act=stated))
    save_graph(
        "run/model.ckpt-0.meta",
        "bert/encoder/layer_0/intermediate/dense",
        ("Mul", X, ("Mul", 0.5, ("Add", 1, ("Erf", ("RealDiv", X, ("Sqrt", 2)))))),
    )
    Path("run/job.json").write_text("another program's")
    assert exported(cli, "run", to="before")[0]["hidden_act"] == "gelu"
    folders.save_job(Path("run"), folders.SavedJob("swag", "jax", {"gelu": "tanh"}))
    assert exported(cli, "run")[0]["hidden_act"] == activation


def test_a_chosen_gelu_outlasts_every_folder_format(cli):
    save_bert({})
    assert exported(cli, "run", "--gelu=tanh")[0]["hidden_act"] == "gelu_new"
    cli("convert", "out", "second", "--to=orbax")
    cli("convert", "second", "third", "--to=tf1")
    config, said = exported(cli, "third", to="fourth")
    assert config["hidden_act"] == "gelu_new" and "assumed" not in said


@pytest.fixture
def peer():
    python = os.environ.get("FERRY_PEERS_PYTHON") or pytest.skip("set FERRY_PEERS_PYTHON, with transformers")

    def run(**inputs):
        for folder, arrays in inputs.items():
            np.savez(f"{folder}/inputs.npz", **arrays)
        subprocess.run([python, "-I", SUPPORT / "transformers_heads.py", *inputs], check=True)
        return {folder: np.load(f"{folder}/outputs.npz") for folder in inputs}

    return run


@pytest.mark.tf1
def test_transformers_computes_what_tf_did_for_each_head(cli, case, graphs, peer):
    case("squad-head-dropped")
    squad = np.load("expected.npz")
    exported(cli, "out", to="span")
    tagger = head(heads.CLASSIFIER, (3, 8), 3) | {
        "output_weights": np.linspace(-1, 1, 24, dtype="f4").reshape(3, 8)
    }
    body = {
        name: value
        for name, value in open_checkpoint("out").items()
        if not name.startswith(("cls", "bert/pooler"))
    }
    write_checkpoint("out/tagger", body | tagger, "tf1")
    exported(cli, "out/tagger", to="tagger")
    inputs = {name: {"input_ids": squad["input_ids"]} for name in ("span", "tagger")}

    batches = {}
    for name, segments in (("bert_classifier", 4), ("bert_pretraining", 6)):
        exported(cli, graphs / name / "run", to=name)
        batches[name] = [values[0] for values in np.load(graphs / name / "batches.npz").values()]
        chosen = [batches[name][index] for index in (0, 1, segments)]
        inputs[name] = dict(zip(("input_ids", "attention_mask", "token_type_ids"), chosen, strict=True))
    wanted = [graphs / "bert_classifier", "loss/BiasAdd:0", "classifier.npz", graphs / "bert_pretraining"]
    wanted += ["cls/predictions/BiasAdd:0 cls/seq_relationship/BiasAdd:0", "pretraining.npz"]
    subprocess.run(
        [tf1_runtime.ensure(), "-I", SUPPORT / "tf1_heads.py", *wanted], check=True, capture_output=True
    )

    forks = ("fork_stock", "fork_relu_lneps", "fork_untied_head")
    for name in forks:
        exported(
            cli, graphs / name / "checkpoint/run1", "--model_name", graphs / name / "models/tiny", to=name
        )
        inputs[name] = dict.fromkeys(("input_ids", "labels"), np.load(graphs / name / "batches.npy")[0])

    theirs = peer(**inputs)
    words, sentences = np.load("pretraining.npz").values()
    masked = np.take_along_axis(
        theirs["bert_pretraining"]["prediction_logits"], batches["bert_pretraining"][3][..., None], 1
    )
    pairs = [
        (theirs["span"]["start_logits"], squad["start_logits"]),
        (theirs["span"]["end_logits"], squad["end_logits"]),
        (
            theirs["tagger"]["logits"],
            squad["sequence_output"] @ tagger["output_weights"].T + tagger["output_bias"],
        ),
        (theirs["bert_classifier"]["logits"], np.load("classifier.npz")["arr_0"]),
        (masked.reshape(words.shape), words),
        (theirs["bert_pretraining"]["seq_relationship_logits"], sentences),
        *(
            (theirs[name]["loss"], json.loads((graphs / name / "expected.json").read_text())["losses"][0])
            for name in forks
        ),
    ]
    for found, expected in pairs:
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-5)
