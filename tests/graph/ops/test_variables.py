from support.op_cases import case, variable
from support.op_families import compared


@compared()
def test_assignments(draw):
    for name in ("Assign", "AssignAdd", "AssignSub"):
        yield case(name, ref=variable(draw.floats(2, 3)), value=draw.floats(2, 3))
        yield case(f"{name}VariableOp", resource=variable(draw.ints(0, 9, 3)), value=draw.ints(0, 9, 3))
