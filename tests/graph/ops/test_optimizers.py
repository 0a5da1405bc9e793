import numpy as np

from ferry_graph.ops import OPS
from support.op_cases import case, variable
from support.op_families import BOTH, compared

ADAM = "beta1_power beta2_power lr beta1 beta2 epsilon"
# For each optimizer: its slots, its scalar inputs, and its flag.
OPTIMIZERS = {
    "GradientDescent": ("", "alpha", None),
    "Momentum": ("accum", "lr momentum", "use_nesterov"),
    "KerasMomentum": ("accum", "lr momentum", "use_nesterov"),
    "Adam": ("m v", ADAM, "use_nesterov"),
    "AdamWithAmsgrad": ("m v vhat", ADAM, None),
    "AdaMax": ("m v", "beta1_power lr beta1 beta2 epsilon", None),
    "RMSProp": ("ms mom", "lr rho momentum epsilon", None),
    "CenteredRMSProp": ("mg ms mom", "lr rho momentum epsilon", None),
    "Ftrl": ("accum linear", "lr l1 l2 lr_power", None),
    "FtrlV2": ("accum linear", "lr l1 l2 l2_shrinkage lr_power", None),
    "Adagrad": ("accum", "lr", "update_slots"),
    "AdagradV2": ("accum", "lr epsilon", "update_slots"),
    "Adadelta": ("accum accum_update", "lr rho epsilon", None),
    "AdagradDA": ("gradient_accumulator gradient_squared_accumulator", "lr l1 l2 global_step", None),
    "ProximalGradientDescent": ("", "alpha l1 l2", None),
    "ProximalAdagrad": ("accum", "lr l1 l2", None),
    "AddSign": ("m", "lr alpha sign_decay beta", None),
    "PowerSign": ("m", "lr logbase sign_decay beta", None),
}


def updates(draw, kind):
    """The ref op and the resource op differ in their settings too, so that two cases cover both sides of each."""
    for name, (slots, scalars, flag) in OPTIMIZERS.items():
        forms = [op for op in (f"{kind}{name}", f"Resource{kind}{name}") if op in OPS]
        for op, second in zip(forms * 2, BOTH, strict=False):
            special = {"global_step": np.int64(3), "lr_power": np.float32(-0.5 if second else -0.3)}
            special |= {"l1": np.float32(0)} if second else {}
            arguments = {each: special.get(each, draw.uniform(0.2, 0.9)) for each in scalars.split()}
            for each in ["var", *slots.split()]:
                value = draw.floats(5, 3) if each in ("var", "m", "linear") else draw.uniform(1, 3, 5, 3)
                arguments[each] = variable(value / 4 if each == "mg" else value)
            if kind == "SparseApply":
                arguments["indices"] = np.int32([3, 0, 3, 1, 3]) if second else np.int64([4, 0, 2])
            gradient = "delta" if "GradientDescent" in name and kind == "Apply" else "grad"
            arguments[gradient] = draw.floats(len(arguments.get("indices", range(5))), 3)
            yield case(op, **arguments, **({flag: second} if flag else {}))


@compared()
def test_dense_updates(draw):
    yield from updates(draw, "Apply")


@compared()
def test_sparse_updates_with_and_without_duplicates(draw):
    yield from updates(draw, "SparseApply")
