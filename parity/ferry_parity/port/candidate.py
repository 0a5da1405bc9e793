"""The port's side of a check: its functions traced, and its parameters under the names that a weight map uses."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sysconfig
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from ferry_core.errors import UserError
from ferry_core.installation import package_folder
from ferry_parity.port import tape
from ferry_parity.port.tape import Flow, Op, Tape
from ferry_parity.port.weightmap import Shape, Source, Sources, squeezed

Function = Callable[[Any, Mapping[str, Any]], Any]
Arrays = Mapping[str, Any]

MODULE = "module:"  # marks the scopes that name an NNX module's path
_PATH = "_ferry_path"


def name_of(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_weight(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _concrete(leaf: Any) -> Any:
    """A model from `jax.eval_shape` has only shapes."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
        return jnp.broadcast_to(jax.random.key(0), leaf.shape)
    return np.zeros(leaf.shape, leaf.dtype)


def filled(tree: Any, arrays: Arrays) -> Any:
    return jax.tree.map_with_path(lambda path, leaf: arrays.get(name_of(path), leaf), tree)


def named(tree: Any) -> dict[str, Any]:
    return {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(tree) if _is_weight(leaf)}


class Model:
    """A pytree, which is also the base of the other two. The user's own object is never changed."""

    kind = "pytree"

    def __init__(self, tree: Any) -> None:
        self.tree = jax.tree.map(_concrete, tree)
        self.arrays = named(self.tree)
        if not self.arrays:
            hint = "give an NNX module, a Linen module, or the pytree of parameters that the function takes"
            raise UserError("the port's model holds no array of real numbers", hint=hint)

    def call(self, function: Function, arrays: Arrays, batch: Arrays) -> Any:
        return function(filled(self.tree, arrays), batch)

    def changed(self, function: Function, arrays: Arrays, batch: Arrays) -> Arrays:
        """The arrays as a call leaves them. A pure function changes none."""
        return arrays

    def loaded(self, arrays: Arrays) -> Any:
        return filled(self.tree, arrays)

    def resumed(self, loaded: Any, optimizer: Any, opt_state: Any, number: int) -> tuple[Any, Any]:
        """The optimizer's state as this kind of model needs it, and the framework's own optimizer, if it has one."""
        return opt_state, None

    def parameters(self, arrays: Arrays) -> Any:
        """The tree that an optimizer is given, with these arrays in it."""
        return filled(self.tree, arrays)

    @property
    def trained(self) -> list[str]:
        """The names of the arrays in `parameters`, in its order."""
        return list(self.arrays)


class _Nnx(Model):
    kind = "NNX module"

    def __init__(self, module: nnx.Module) -> None:
        self._graphdef, self._state = nnx.split(module)
        super().__init__(self._pure(self._state))

    @staticmethod
    def _pure(state: Any) -> Any:
        return jax.tree.map(lambda x: x.get_raw_value(), state, is_leaf=lambda x: isinstance(x, nnx.Variable))

    def loaded(self, arrays: Arrays) -> Any:
        leaves = jax.tree.leaves(filled(self.tree, arrays))
        return nnx.merge(
            self._graphdef, jax.tree.unflatten(jax.tree.structure(self._state), leaves), copy=True
        )

    def call(self, function: Function, arrays: Arrays, batch: Arrays) -> Any:
        module = self._without_dropout(arrays)
        with _scoped(module):
            return function(module, batch)

    def _without_dropout(self, arrays: Arrays) -> Any:
        module = self.loaded(arrays)
        module.set_attributes(deterministic=True, raise_if_not_found=False)
        return module

    def changed(self, function: Function, arrays: Arrays, batch: Arrays) -> Arrays:
        function(module := self._without_dropout(arrays), batch)
        return named(self._pure(nnx.state(module)))

    def resumed(self, loaded: Any, optimizer: Any, opt_state: Any, number: int) -> tuple[Any, Any]:
        """The state has NNX's variables for leaves, so that it serves `nnx.Optimizer` as well as Optax itself."""
        resumed, leaves = nnx.Optimizer(loaded, optimizer, wrt=nnx.Param), jax.tree.leaves(opt_state)
        copies = [jnp.array(leaf) for leaf in leaves]
        resumed.opt_state = jax.tree.unflatten(jax.tree.structure(resumed.opt_state), copies)
        resumed.step[...] += number
        like = jax.eval_shape(optimizer.init, nnx.state(loaded, nnx.Param))
        state = jax.tree.unflatten(jax.tree.structure(like), [jnp.array(leaf) for leaf in leaves])
        wrapped = jax.tree.map(
            lambda x: x if isinstance(x, nnx.Variable) else nnx.OptArray(x),
            state,
            is_leaf=lambda x: isinstance(x, nnx.Variable),
        )
        return wrapped, resumed

    def parameters(self, arrays: Arrays) -> Any:
        return filled(self._pure(nnx.filter_state(self._state, nnx.Param)), arrays)

    @property
    def trained(self) -> list[str]:
        return list(named(self.parameters({})))


@contextlib.contextmanager
def _scoped(root: nnx.Module) -> Iterator[None]:
    """Each method runs in a scope that names its module. The path is an attribute, since transforms copy modules."""

    def in_scope(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def scoped(self: Any, *arguments: Any, **keywords: Any) -> Any:
            with jax.named_scope(MODULE + getattr(self, _PATH, "")):
                return method(self, *arguments, **keywords)

        return scoped

    classes = set()
    for path, module in list(nnx.iter_modules(root)):
        setattr(module, _PATH, "/".join(map(str, path)) or type(module).__name__)
        classes |= set(type(module).__mro__) - set(nnx.Module.__mro__)
    with contextlib.ExitStack() as stack:
        for cls in (each for each in classes if issubclass(each, nnx.Module)):
            for name, method in list(vars(cls).items()):
                if inspect.isfunction(method) and (name == "__call__" or not name.startswith("_")):
                    setattr(cls, name, in_scope(method))
                    stack.callback(setattr, cls, name, method)
        yield


class _Linen(Model):
    """The function is given the module, bound to its variables."""

    kind = "Linen module"

    def __init__(self, module: linen.Module, function: Function, batch: Arrays) -> None:
        if module.scope is None:
            start = functools.partial(module.init, method=lambda bound: function(bound, batch))
            self._module, variables = module, jax.jit(start)(self._rngs())
        else:
            self._module, variables = module.unbind()
        super().__init__(linen.unbox(variables))

    @staticmethod
    def _rngs() -> dict[str, Any]:
        return {"params": jax.random.key(0), "dropout": jax.random.key(1)}

    def call(self, function: Function, arrays: Arrays, batch: Arrays) -> Any:
        return self._apply(function, arrays, batch)[0]

    def changed(self, function: Function, arrays: Arrays, batch: Arrays) -> Arrays:
        return named(self._apply(function, arrays, batch)[1])

    def _apply(self, function: Function, arrays: Arrays, batch: Arrays) -> Any:
        variables = filled(self.tree, arrays)
        return self._module.apply(
            variables, method=lambda x: function(x, batch), mutable=True, rngs=self._rngs()
        )

    def loaded(self, arrays: Arrays) -> Any:
        return self._module.bind(filled(self.tree, arrays))

    def parameters(self, arrays: Arrays) -> Any:
        return filled(self.tree, arrays)["params"]

    @property
    def trained(self) -> list[str]:
        return [name for name in self.arrays if name.startswith("params/")]


def wrap(model: Any, function: Function, batch: Arrays) -> Model:
    if isinstance(model, nnx.Module):
        return _Nnx(model)
    return _Linen(model, function, batch) if isinstance(model, linen.Module) else Model(model)


_LIBRARIES = tuple(
    f"{package_folder(name)}{os.sep}" for name in ("jax", "flax", "optax", "ferry", "ferry_parity")
)
_INSTALLED = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
_CELLS = (os.path.join("nn", "recurrent.py"), os.path.join("linen", "recurrent.py"))


def _frames(op: Op) -> Iterator[Any]:
    """Innermost first. A jitted function is traced once, so the frames above it are those of its first caller."""
    for origin in reversed(op.origins):
        for frame in origin.traceback.frames if origin.traceback else ():
            if frame.function_name.startswith("trace_to_jaxpr"):
                break
            yield frame


def line_of(op: Op) -> tuple[str, int, str] | None:
    """The innermost line that is the user's. A port that is installed as a package counts too."""
    frames = [frame for frame in _frames(op) if not frame.file_name.startswith((*_LIBRARIES, "<frozen"))]
    frame = min(frames, key=lambda frame: frame.file_name.startswith(_INSTALLED), default=None)
    return frame and (frame.file_name, frame.line_num, frame.function_name)


def is_in_flax_cell(op: Op) -> bool:
    """Whether a recurrent cell of Flax's own, and no code of the user's, asked for it."""
    for frame in _frames(op):
        if not frame.file_name.startswith((*_LIBRARIES, *_INSTALLED)):
            return False
        if frame.file_name.endswith(_CELLS):
            return True
    return False


class Batch(dict[str, Any]):
    def __missing__(self, key: str) -> Any:
        raise UserError(f"the port asks for batch[{key!r}]", hint=f"the batch has {', '.join(self)}")


class Candidate:
    """A parameter that stacks layers, for `scan`, counts as one for each: `name[0]`, `name[1]` and so on."""

    def __init__(
        self, model: Any, functions: Sequence[Function], batch: Arrays, known: Collection[Shape]
    ) -> None:
        self.functions = functions
        with _traceable():
            self.model = wrap(model, functions[-1], Batch(batch))
        self._traces: dict[Any, Any] = {}
        self._rows: dict[str, tuple[str, int]] = {}
        whole, arrays = self.tape(batch, self.model.arrays), self.model.arrays
        self.shapes: dict[str, Shape] = {}
        for name, array in arrays.items():
            if squeezed(array.shape) not in known and (rows := _rows(whole, name)):
                self._rows |= {f"{name}[{row}]": (name, row) for row in rows}
                self.shapes |= {f"{name}[{row}]": array.shape[1:] for row in sorted(rows)}
            else:
                self.shapes[name] = array.shape
        self.first_tape = self._unstacked(whole)

    def array_of(self, name: str) -> str:
        return self._rows.get(name, (name,))[0]

    def part(self, arrays: Arrays, name: str) -> np.ndarray:
        array = np.asarray(arrays[self.array_of(name)])
        return array[self._rows[name][1]] if name in self._rows else array

    def load(self, name: str, source: Source | None, variables: Arrays, offsets: bool = True) -> np.ndarray:
        own = self.model.arrays
        if source is None:
            return self.part(own, name)
        return source.make(variables, self.shapes[name], offsets).astype(
            own[self.array_of(name)].dtype, copy=False
        )

    def joined(self, parts: Arrays) -> dict[str, np.ndarray]:
        arrays = {name: part for name, part in parts.items() if name not in self._rows}
        for name in dict.fromkeys(self.array_of(each) for each in parts if each in self._rows):
            arrays[name] = np.stack([parts[f"{name}[{row}]"] for row in range(len(self.model.arrays[name]))])
        return arrays

    def arrays(self, sources: Sources, variables: Arrays) -> dict[str, np.ndarray]:
        return self.joined({name: self.load(name, sources.get(name), variables) for name in self.shapes})

    def result(self, function: Function, arrays: Arrays, batch: Arrays) -> Any:
        """Of a tuple, the first counts, as with `has_aux`."""
        result = self.model.call(function, arrays, Batch(batch))
        result = result[0] if isinstance(result, tuple | list) and result else result
        if not isinstance(result, jax.Array):
            raise UserError(f"the port's function must return a JAX array, not {type(result).__name__}")
        return result

    def tape(self, batch: Arrays, arrays: Arrays) -> Tape:
        if (key := tuple(value.shape for value in batch.values())) not in self._traces:
            with _traceable():
                self._traces[key] = tape.trace(
                    lambda *given: [self.result(function, *given) for function in self.functions],
                    arrays,
                    batch,
                )
        return self._unstacked(tape.record(self._traces[key], arrays, batch))

    def _unstacked(self, whole: Tape) -> Tape:
        weights, ops, types = dict(whole.weights), {op: op for op in whole.ops}, list(whole.types)
        for name in dict.fromkeys(name for name, _ in self._rows.values()):
            for row, readers in _rows(whole, name).items():
                weights[f"{name}[{row}]"] = slot = len(types)
                types.append(
                    jax.ShapeDtypeStruct(self.shapes[f"{name}[{row}]"], types[whole.weights[name]].dtype)
                )
                for op in readers:
                    params = {"new_sizes": types[op.outputs[0]].shape, "dimensions": None}
                    ops[op] = replace(op, name="reshape", function=_reshape, params=params, inputs=(slot,))
            del weights[name]
        return replace(whole, ops=list(ops.values()), types=types, weights=weights)


def _reshape(array: Any, new_sizes: Shape, dimensions: None) -> Any:
    return array.reshape(new_sizes)


def _rows(whole: Tape, name: str) -> dict[int, list[Op]]:
    """If this parameter is only ever read a row at a time: the operations that read each row."""
    slot, rows = whole.weights[name], dict[int, list[Op]]()
    shape = whole.types[slot].shape
    for op in whole.readers[slot]:
        if op.name == "row":
            rows.setdefault(op.params["row"], []).append(op)
        elif op.name == "slice" and whole.types[op.outputs[0]].shape == (1, *shape[1:]):
            rows.setdefault(op.params["start_indices"][0], []).append(op)
        else:
            return {}
    return rows if len(shape) > 1 and len(rows) == shape[0] else {}


@contextlib.contextmanager
def _traceable() -> Iterator[None]:
    try:
        yield
    except (jax.errors.ConcretizationTypeError, jax.errors.TracerArrayConversionError) as error:
        hint = "use jax.numpy on the batch and the weights, as under jax.jit"
        raise UserError(f"the port cannot be traced: {str(error).splitlines()[0]}", hint=hint) from error


def place(flow: Flow, at: int) -> Mapping[str, Any]:
    """The module, file and line of an operation. A port without modules is placed by the nearest parameter."""
    op = flow.tape.ops[at]
    file, line, function = line_of(op) or (None, None, "")
    module = _module(op)
    if not module and flow.uses:
        name, use = min(flow.uses.items(), key=lambda pair: abs(pair[1].at - at))
        is_last = (
            at > max(each.at for each in flow.uses.values() if each.role == "product" or each is use) + 2
        )
        module = function if is_last or _module(flow.tape.ops[use.at]) else name.rpartition("/")[0] or name
    return {"module": module, "file": file, "line": line}


def _module(op: Op) -> str:
    own = [scope.removeprefix(MODULE) for scope in op.scopes if scope.startswith(MODULE)]
    # Linen names scopes after its modules, and einsum after its formula.
    return own[-1] if own else "/".join(scope for scope in op.scopes if not {*",<>"} & {*scope})
