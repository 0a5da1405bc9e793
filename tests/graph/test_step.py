"""Finding the step, the choices that are left to the user, and what is refused."""

import numpy as np
import pytest

from ferry_core.errors import JobFailed, UserError
from ferry_graph import Choice, check_safe, definition, find_step, forbidden
from ferry_graph.engine import Session, initial_state
from ferry_graph.engine.coverage import check_runnable
from support import programs

pytestmark = pytest.mark.tf1


@pytest.fixture
def saved(tf1, tmp_path):
    return lambda name, v2=False: programs.save(tf1, tmp_path, "runs", name, v2)


def session_of(graph, **options):
    return Session(graph, initial_state(graph), **options)


def test_a_step_that_nothing_marks_is_found(saved):
    step = find_step(saved("unmarked"))
    assert (step.loss, step.train_ops, step.global_step) == ("total:0", ("train",), "global_step")
    assert [(each.name, each.dtype, each.shape) for each in step.inputs] == [
        ("x:0", np.float32, (None, None, 3)),
        ("ids:0", np.int32, (None, None)),
    ]
    (optimizer,) = step.optimizers
    assert (optimizer.name, optimizer.variables) == ("Momentum", ("w",))
    assert optimizer.settings == {"learning_rate": 0.1, "momentum": 0.5, "nesterov": True}


def test_a_hand_written_optimizer_gives_up_its_settings(saved):
    (optimizer,) = find_step(saved("hand_written_adam")).optimizers
    assert optimizer.name == "hand-written Adam"
    assert optimizer.settings == {
        "learning_rate": 0.03,
        "beta1": 0.8,
        "beta2": 0.95,
        "epsilon": 1e-5,
        "weight_decay": 0.02,
    }


def test_inputs_carry_their_features_names(saved):
    step = find_step(graph := saved("pipeline"))
    assert [(each.feature, each.shape) for each in step.inputs] == [("b", (None, 3)), ("a", (None,))]
    (feeds,) = step.feeds({"a": [0, 1], "b": np.zeros((2, 3))})
    assert [(name, value.dtype) for name, value in feeds.items()] == [
        ("IteratorGetNext:0", "f4"),
        ("IteratorGetNext:1", "i4"),
    ]
    assert not forbidden(graph, graph.of_type("OneShotIterator"))


@pytest.mark.parametrize("resources", [False, True])
def test_real_choices_are_listed_and_flags_decide(saved, tf1, resources):
    graph = saved("two_players", resources)
    with pytest.raises(Choice, match="--train_op") as raised:
        find_step(graph)
    assert raised.value.choices == ("one", "other")
    with pytest.raises(Choice, match="--loss") as raised:
        find_step(graph, train_ops=["one", "other"])
    assert raised.value.choices == ("error:0", "gain:0")
    with pytest.raises(UserError, match="did you mean other"):
        find_step(graph, train_ops=["others"])

    step = find_step(graph, "error", ["one", "other+one"], learning_rate=0)
    session = session_of(graph)
    assert session.train(step, programs.batch(tf1), 0).scalar(step.learning_rate) == 0
    for name in ("w", "table", "rate"):
        np.testing.assert_array_equal(session.variables[name], initial_state(graph)[name])
    assert session.variables["beta1_power"] == 0.5**3


def test_each_call_may_have_its_own_batch(saved, tf1):
    graph, batches = saved("unmarked"), [programs.batch(tf1, number) for number in range(2)]
    together, apart = session_of(graph), session_of(graph)
    together.train(
        find_step(graph, train_ops=["train"] * 2),
        {key: np.stack([x[key] for x in batches]) for key in batches[0]},
        0,
    )
    for batch in batches:
        apart.train(find_step(graph), batch, 0)
    np.testing.assert_allclose(together.variables["w"], apart.variables["w"], 1e-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x:0": None}, "needs a value for x:0"),
        ({"x:0": np.zeros((4, 6, 2))}, r"takes x:0 in shape \(any, any, 3\), not \(4, 6, 2\)"),
        ({"ids:0": np.full((4, 6), 0.5)}, "takes ids:0 as int32"),
        ({"ids:0": np.full((4, 6), 2**40)}, "takes ids:0 as int32"),
        ({"ids:0": np.zeros((4, 5), int)}, r"cannot be run: sub \(Sub\)"),
    ],
)
def test_a_batch_that_does_not_fit_is_refused(saved, tf1, change, message):
    graph = saved("hand_written_adam")
    batch = {key: value for key, value in (programs.batch(tf1) | change).items() if value is not None}
    with pytest.raises(UserError, match=message):
        session_of(graph).train(find_step(graph), batch, 0)


def test_all_that_cannot_run_is_named_at_once(saved, tf1, workdir):
    step = find_step(graph := saved("unrunnable"))
    with pytest.raises(UserError, match=r"PyFunc .*calls Python.*Timestamp .*WriteFile .*writes files"):
        check_runnable(graph, step.nodes)
    with pytest.raises(UserError, match=r"PyFunc \([^)]*\), WriteFile"):
        check_safe(graph, step.nodes)
    with pytest.raises(UserError, match="PyFunc"):
        session_of(graph).train(step, programs.batch(tf1), 0)
    with pytest.raises(UserError, match=r"band \(MatrixBandPart\): the size of an input depends on the data"):
        session_of(graph).run(["band"], programs.batch(tf1))


def test_reports_are_passed_over_and_assertions_hold(saved, tf1):
    step = find_step(graph := saved("reporting"), "Print")
    session, batch = session_of(graph), programs.batch(tf1)
    loss = session.train(step, batch, 0).scalar(step.loss)
    with pytest.raises(JobFailed, match=r"assertion failed: \[too long\]"):
        session.train(step, programs.batch(tf1, 2), 1).scalar(step.loss)
    with pytest.raises(JobFailed, match="GatherV2: an index is not in"):
        session.train(step, batch | {"ids:0": batch["ids:0"] + 1}, 1).scalar(step.loss)

    silenced = definition(graph, graph.needed([step.loss]))
    assert not {"PrintV2", "Print"} & {node.op for node in silenced.node}
    weights = {f"{name}:0": value for name, value in initial_state(graph).items()}
    on_tf1 = tf1.call(
        "tf1_recording.run_definition", silenced.SerializeToString(), step.loss, batch | weights
    )
    assert on_tf1 == pytest.approx(loss)
