"""`ferry.load_graph`, as a JAX user would call it."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ferry
from support import programs

pytestmark = pytest.mark.tf1


@pytest.fixture(scope="module")
def recurrent(tf1, tmp_path_factory):
    folder = tmp_path_factory.mktemp("recurrent")
    return folder, *tf1.call("tf1_recording.record", "tf1_programs_runs", "recurrent", False, str(folder))[2:]


def test_the_step_is_pure_and_scans(recurrent):
    folder, batches, _, after = recurrent
    graph = ferry.load_graph(folder)
    state, losses = jax.lax.scan(
        graph.step, graph.state, jax.tree.map(lambda *each: jnp.stack(each), *batches)
    )
    np.testing.assert_allclose(state["w"], after["w"], atol=1e-5)
    assert (state["_steps"], graph.state["_steps"]) == (3, 0)
    assert graph.step(graph.state, batches[0])[1] == pytest.approx(losses[0])


def test_grad_and_vmap_go_through_a_loop(recurrent):
    folder, batches, results, _ = recurrent
    graph = ferry.load_graph(folder)
    folded = graph.function("folded")
    gradient = jax.grad(lambda w: folded(graph.state | {"w": w}, batches[0]))(graph.state["w"])
    np.testing.assert_allclose(gradient, results[0][0], atol=1e-5)
    mapped = jax.vmap(folded, (None, 0))(graph.state, {"x": np.stack([each["x:0"] for each in batches])})
    np.testing.assert_allclose(mapped, [folded(graph.state, each) for each in batches], 1e-5)


def test_sizes_from_the_data_are_padded_and_never_cut_short(recurrent):
    folder, (batch, *_), _, _ = recurrent
    graph, ids = ferry.load_graph(folder), batch["ids:0"]
    np.testing.assert_array_equal(
        graph.function("kept/GatherV2")({}, batch), [*ids[ids > 3], *0 * ids[ids <= 3]]
    )
    with pytest.raises(ferry.JobFailed, match="room=2"):
        graph.function("long")({}, batch)
    assert (jax.jit(graph.function("long"))({}, batch) == np.iinfo(np.int32).min).all()
    np.testing.assert_array_equal(
        ferry.load_graph(folder, room=2).function("long")({}, batch), [*range(22), *[0] * 10]
    )


def test_a_failed_check_raises_or_under_jit_gives_nan(tf1, tmp_path):
    programs.save(tf1, tmp_path, "runs", "reporting")
    graph, batch = ferry.load_graph(tmp_path, loss="Print"), programs.batch(tf1, 2)
    with pytest.raises(ferry.JobFailed, match="too long"):
        graph.step(graph.state, batch)
    state, loss = jax.jit(graph.step)(graph.state, batch)
    assert np.isnan(loss)
    np.testing.assert_equal(*jax.device_get((state, graph.state)))


def test_numbers_that_need_64_bits_are_refused_without_them(tf1, tmp_path):
    programs.save(tf1, tmp_path, "variables", "wide_numbers")
    with pytest.raises(ferry.UserError, match="needs 64 bits for seen"):
        _ = ferry.load_graph(tmp_path).state
    with jax.enable_x64(True):
        assert ferry.load_graph(tmp_path).state["seen"] == 2**40


def test_graphs_for_serving_load(tf1, tmp_path):
    x, logits = tf1.call("tf1_recording.export_for_serving", str(tmp_path))
    for run, output, key in (
        ("saved", "scores", "rows"),
        ("frozen", "logits", "x"),
        ("frozen/model.pb", "logits:0", "x:0"),
        ("text", "logits", "x"),
    ):
        graph = ferry.load_graph(tmp_path / run)
        np.testing.assert_allclose(graph.function(output)(graph.state, {key: x}), logits, atol=1e-6)
    assert graph.function("logits")({}, {"Tensordot": x + 1}).sum() == pytest.approx((x + 1).sum())
    with pytest.raises(ferry.UserError, match="did you mean logits"):
        graph.function("logit")
    with pytest.raises(ferry.UserError, match="has no op that trains"):
        ferry.load_graph(tmp_path / "frozen").step({}, {})


def test_the_manuals_example_runs(tf1, workdir):
    programs.save(tf1, workdir / "old" / "run", "runs", "unmarked")
    manual = (Path(__file__).parents[2] / "docs" / "api.md").read_text("utf-8")
    (example,) = [
        block for block in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "load_graph" in block
    ]
    exec(example, found := {"batch": programs.batch(tf1)})
    np.testing.assert_allclose(found["gradients"]["w"][:, 0], found["batch"]["x:0"].sum((0, 1)), 1e-5)
