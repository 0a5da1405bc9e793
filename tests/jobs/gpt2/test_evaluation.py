import codecs
import contextlib
import gzip
import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ferry import backends
from ferry.gpt2 import start
from ferry.gpt2.evaluation import eval_gpt2, perplexity
from ferry_core import events
from ferry_core.errors import JobFailed, UserError
from ferry_core.gpt2 import scoring
from ferry_core.gpt2.member import Scores
from ferry_tokenize.bpe import Bpe
from support import gpt2

BPE = Bpe.load(gpt2.MODEL)
RECORDED = np.load(gpt2.RECORDED / "logits.npz")
QUESTION = {"activity_label": "A", "ctx_a": "x [title] y", "ctx_b": "he", "endings": list("1234"), "label": 0}


def recorded_losses():
    """[row, position - 1], from the logits of the original program."""
    logits = RECORDED["logits"][:, :-1].astype(np.float64)
    chosen = np.take_along_axis(logits, RECORDED["tokens"][:, 1:, None], -1)[..., 0]
    return np.log(np.exp(logits).sum(-1)) - chosen


def evaluate(task, rows, **flags):
    with open("rows.jsonl", "w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)
    return eval_gpt2(model_name=gpt2.MODEL, task=task, dataset="rows.jsonl", **flags).figures


class DigitLover:
    """A model whose loss is 1 and right on a digit, 2 on a space, and 3 on anything else."""

    def __init__(self):
        self.seen = []

    def score(self, tokens, positions):
        self.seen += [
            BPE.decode(row[: chosen.max() + 1]) for row, chosen in zip(tokens, positions, strict=True)
        ]
        return self.marks(np.take_along_axis(tokens, positions, 1))

    def score_branches(self, tokens, branches, sources, labels):
        for ids, branch, last, after in zip(tokens, branches, sources, labels, strict=True):
            end = (branch == 1).nonzero()[0].max(initial=(branch > 0).argmax() - 1)
            self.seen.append(BPE.decode([*ids[: end + 1], after[last == end][0]]))
        return self.marks(labels)

    def marks(self, labels):
        texts = np.vectorize(lambda token: BPE.decode([token]))(labels)
        digit, space = np.char.isdigit(texts), np.char.isspace(texts)
        return Scores(np.select([digit, space], [1.0, 2.0], 3.0), digit | space)


@pytest.fixture
def model(workdir, monkeypatch):
    made = DigitLover()
    monkeypatch.setattr(start, "loaded", lambda *_: contextlib.nullcontext(made))
    return made


def test_the_loss_of_a_dataset_is_the_original_models(cli, backend_name):
    np.savez("two.npz", *RECORDED["tokens"])
    shown = cli(
        "gpt2", "eval", "--model_name", gpt2.MODEL, "--dataset=two.npz", "--backend", backend_name, "--json"
    )
    result, loss = json.loads(shown.stdout), recorded_losses().mean()
    assert (result["backend"], result["figures"]["tokens"]) == (backend_name, 62)
    assert result["figures"]["loss"] == pytest.approx(loss, abs=1e-5)
    assert result["figures"]["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)


def test_padding_and_batching_change_no_score(backend):
    cuts = [(0, 32, 5), (1, 3, 2), (0, 17, 1), (1, 20, 19), (1, 9, 1)]  # row, length, scored
    passages = [scoring.Passage(RECORDED["tokens"][row, :length], scored) for row, length, scored in cuts]
    scored = scoring.score(gpt2.member(backend, batch_size=1), passages, 64, events.ignore)
    wanted = [recorded_losses()[row, length - 1 - count : length - 1].sum() for row, length, count in cuts]
    np.testing.assert_allclose(scored.loss, wanted, rtol=1e-5)


def test_endings_that_share_a_row_score_as_they_do_alone():
    ids, others = RECORDED["tokens"]
    cuts = [(9, 0, 4), (9, 3, 4), (9, 0, 4), (9, 5, 28)]  # context, and the ending's start and end
    cuts += [(1, 0, 1), (1, 1, 2), (1, 2, 9), (2, 0, 3)] + [(20, start, start + 12) for start in range(4)]
    passages = [scoring.Passage(np.append(ids[:n], others[a:b]), b - a) for n, a, b in cuts]
    with backends.start("jax") as backend:
        member = gpt2.member(backend, batch_size=1)
        alone, shared = (scoring.score(member, passages, 128, events.ignore, endings) for endings in (1, 4))
    np.testing.assert_allclose(shared.loss, alone.loss, rtol=1e-5)
    assert shared.loss[0] == shared.loss[2]


@given(st.integers(2, 100), st.integers(1, 20), st.data())
def test_windows_score_every_token_once_with_the_context_promised(length, context, data):
    stride = data.draw(st.integers(1, context))
    windows = list(perplexity.windows(np.arange(length), context, stride))
    assert [token for ids, scored in windows for token in ids[-scored:]] == list(range(1, length))
    assert {len(ids) for ids, _ in windows} == {min(length, context + 1)}
    assert all(scored <= stride for _, scored in windows[1:])


def test_a_thousand_lengths_take_few_shapes_and_little_padding():
    passages = [scoring.Passage(np.ones(length, int), 1) for length in range(2, 1026)]
    batches = [tokens for _, (tokens, _) in scoring.batches(scoring.plain_rows(passages), 1024)]
    assert len({tokens.shape for tokens in batches}) <= 21
    assert sum(tokens.size for tokens in batches) < 1.15 * sum(tokens.sum() for tokens in batches)


def test_words_and_bytes_share_the_same_total_loss(model, workdir):
    (workdir / "text.txt").write_text("0 32 3456 7")
    figures = eval_gpt2(model_name=gpt2.MODEL, dataset="text.txt", context=3).figures
    assert (figures["tokens"], figures["words"], figures["loss"]) == (10, 3, 1.3)
    assert figures["word_perplexity"] == pytest.approx(math.exp(13 / 3))
    assert figures["bits_per_byte"] == pytest.approx(1.3 / math.log(2))
    assert eval_gpt2(model_name=gpt2.MODEL, dataset="text.txt", limit=4).figures["tokens"] == 4


def test_lambada_needs_every_token_of_the_last_word(model):
    figures = evaluate("lambada", [{"text": text} for text in ("a b 32", "a 3#2", "3 2#", "2\n3 4")])
    assert (figures["rows"], figures["accuracy"], figures["last_token_accuracy"]) == (4, 0.5, 0.75)
    assert figures["perplexity"] == pytest.approx(math.exp((4 + 7 + 6 + 3) / 4))


def test_a_long_passage_loses_its_start(model):
    evaluate("lambada", [{"text": "0123456789 42"}], context=5)
    assert model.seen == ["789 42"]


def test_hellaswag_is_worded_as_the_harness_words_it(model):
    evaluate("hellaswag", [{**QUESTION, "endings": ["1 [step] 5", "2", "3", "4"]}])
    assert model.seen[0] == "A: x. y He 1 5"


def test_hellaswag_as_llama_cpp_keeps_it_is_worded_alike(model, workdir):
    (workdir / "val.txt").write_text("A: x. he\r\n1\r\n##\r\n12\r\n###\r\n#\r\n\r\n")
    result = eval_gpt2(model_name=gpt2.MODEL, task="hellaswag", dataset="val.txt")
    assert model.seen == ["A: x. He ##"] and result.figures["accuracy"] == 1
    assert "tags are already gone" in result.protocol
    (workdir / "val.txt").write_text("A: x. he\n1\na\nb\nc\nd\nB: y\n2\na\n")
    with pytest.raises(UserError, match=r"val.txt.*7.*does not begin a question"):
        eval_gpt2(model_name=gpt2.MODEL, task="hellaswag", dataset="val.txt")


@pytest.mark.parametrize(
    ("endings", "label", "plain", "normalized"),
    [
        (["#", "123456", "##", "###"], 0, 1, 0),
        (["#", "123456", "##", "###"], "1", 0, 1),
        (list("1234"), 0, 0, 0),
    ],
)
def test_hellaswag_ranks_by_total_and_by_character_and_a_tie_is_wrong(
    model, endings, label, plain, normalized
):
    figures = evaluate("hellaswag", [{**QUESTION, "endings": endings, "label": label}])
    assert (figures["accuracy"], figures["normalized_accuracy"]) == (plain, normalized)


def test_the_protocol_is_printed_with_the_figures(cli, model, workdir):
    saved = codecs.BOM_UTF16_LE + '{"Text": "a 3 "}\r\n\r\n{"text": "a #"}'.encode("utf-16-le")
    (workdir / "rows.jsonl").write_bytes(gzip.compress(saved))
    shown = cli("gpt2", "eval", "--model_name", gpt2.MODEL, "--task=lambada", "--dataset=rows.jsonl").stdout
    assert "accuracy             50.00% ± 50.00%" in shown
    assert "lambada_openai" in shown


@pytest.mark.parametrize(
    ("task", "rows", "message"),
    [
        ("lambada", [], "holds no rows"),
        ("lambada", [{"text": "a b"}, {"text": "word"}], "rows.jsonl, line 2: has fewer than two words"),
        ("lambada", [QUESTION], 'no text under "text"; check --task'),
        ("lambada", [{"text": "a " + "3" * 40}], "answer of 41 tokens"),
        ("lambada", [{"text": "a " * 60_000}], "longer than the limit"),
        ("hellaswag", [{**QUESTION, "label": ""}], "use the validation set"),
        ("hellaswag", [{**QUESTION, "label": 4}], "from 0 to 3"),
        ("hellaswag", [{**QUESTION, "endings": "abcd"}], "no list of 4"),
    ],
)
def test_a_bad_row_is_refused_before_any_scoring(model, task, rows, message):
    with pytest.raises(UserError, match=message):
        evaluate(task, rows)
    assert not model.seen


@pytest.mark.parametrize(
    ("flags", "message"), [({"context": 33}, "n_ctx, 32"), ({"stride": 33}, "skip tokens")]
)
def test_impossible_windows_are_refused(model, flags, message):
    with pytest.raises(UserError, match=message):
        eval_gpt2(model_name=gpt2.MODEL, dataset=gpt2.DATASET, **flags)


def test_a_model_that_gives_nan_fails_instead_of_scoring(model):
    model.marks = lambda labels: Scores(np.full(labels.shape, np.nan), labels > 0)
    with pytest.raises(JobFailed, match="not finite"):
        evaluate("hellaswag", [QUESTION])
