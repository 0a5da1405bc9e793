"""An NNX module, a Linen module or a pytree, as named arrays and a pure function of them."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

from ferry_core.errors import UserError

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

    def loaded(self, arrays: Arrays) -> Any:
        return filled(self.tree, arrays)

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
        module = self.loaded(arrays)
        module.set_attributes(deterministic=True, raise_if_not_found=False)
        with _scoped(module):
            return function(module, batch)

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
        variables = filled(self.tree, arrays)
        return self._module.apply(
            variables, method=lambda x: function(x, batch), mutable=True, rngs=self._rngs()
        )[0]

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
