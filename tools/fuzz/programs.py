"""A program is the text of a function, so that what is run is what is printed."""

import ast
import dataclasses
import inspect
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self, TypeAlias

import jax
import numpy as np

Array: TypeAlias = np.ndarray[Any, Any]
Shape: TypeAlias = tuple[int | str, ...]
Sample: TypeAlias = Mapping[str, Array]

_SYMBOLS: dict[int | str, Any] = dict(zip("bt", jax.export.symbolic_shape("b, t")))


def w(seed: int, *shape: int) -> "Array":
    return np.random.default_rng(seed).normal(0, 0.5, shape).astype(np.float32)


def namespace() -> dict[str, Any]:
    """What a program's text may use. `w` makes its weights."""
    return {"jax": jax, "jnp": jax.numpy, "lax": jax.lax, "nn": jax.nn, "np": np, "w": w}


PRELUDE = f"import jax, jax.numpy as jnp, numpy as np\nfrom jax import lax, nn\n\n{inspect.getsource(w)}"


def symbolic(shape: Shape) -> list[Any]:
    return [_SYMBOLS.get(size, size) for size in shape]


@dataclasses.dataclass(frozen=True)
class Program:
    body: str
    """Statements, of which the last returns a tuple."""
    shapes: Mapping[str, Shape]
    """Of each argument. A letter is a symbolic size."""
    samples: Sequence[Sample]

    @property
    def source(self) -> str:
        return f"def program({', '.join(self.shapes)}):" + "".join(f"\n    {x}" for x in self.body.splitlines())

    @cached_property
    def function(self) -> Any:
        exec(self.source, scope := namespace())
        return jax.jit(scope["program"])

    @property
    def specs(self) -> list[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(symbolic(shape), self.samples[0][name].dtype) for name, shape in self.shapes.items()
        ]

    @property
    def calls(self) -> list[list[Array]]:
        return [[sample[name] for name in self.shapes] for sample in self.samples]

    @cached_property
    def _jaxprs(self) -> dict[tuple[tuple[int, ...], ...], Any]:
        distinct = {tuple(x.shape for x in call): call for call in self.calls}
        return {shapes: self.function.trace(*call).jaxpr for shapes, call in distinct.items()}

    def jaxpr(self, call: Sequence[Array]) -> Any:
        """For the sizes of one of its calls."""
        return self._jaxprs[tuple(x.shape for x in call)]

    def is_valid(self) -> bool:
        """Whether JAX traces it, for its symbolic shapes and for each sample's."""
        try:
            results = self.function.eval_shape(*self.specs)
            return bool(self._jaxprs) and all(isinstance(x, jax.ShapeDtypeStruct) for x in results)
        except Exception:
            return False

    def pruned(self) -> Self:
        """Without the statements and arguments that nothing reads."""
        tree = ast.parse(self.body)
        read = _prune(tree.body)
        shapes = {name: shape for name, shape in self.shapes.items() if name in read}
        return dataclasses.replace(self, body=ast.unparse(tree).replace("\n\n", "\n"), shapes=shapes)

    def __str__(self) -> str:
        shapes = [", ".join(map(str, shape)) for shape in self.shapes.values()]
        calls = (f"program({', '.join(map(_literal, call))})" for call in self.calls)
        return "\n".join([self.source, f"shapes = {shapes}", *calls])


def _prune(statements: list[ast.stmt]) -> set[str]:
    """Returns the names that the remaining ones read."""
    read: set[str] = set()
    for statement in statements[::-1]:
        match statement:
            case ast.Assign(targets=[ast.Name(name)]) | ast.FunctionDef(name=name) if name not in read:
                statements.remove(statement)
            case ast.FunctionDef(body=body):
                read |= _prune(body)
            case _:
                read |= {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    return read


def _literal(x: Array) -> str:
    elements = ", ".join(str(each).replace("nan", "np.nan").replace("inf", "np.inf") for each in x.flat)
    return f"np.array([{elements}], '{x.dtype}').reshape({x.shape})"
