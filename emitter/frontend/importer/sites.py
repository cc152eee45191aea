"""Where an op stands: in the module, and in the user's source."""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from jaxlib.mlir import ir

from jax2tflite.schemas import Source

Frame = tuple[str, int]
Index = tuple[int, ...]
"""An op's position in its block, after the position and region of each op that it is nested in or called by."""
Place = tuple[Index, int]
"""A value: the index of its op and its number among that op's results, or those of a region and of its argument."""

# The parts of a name stack that JAX adds itself: for calls, transformations, control flow and einsum.
_NOT_A_MODULE = re.compile(
    r"p?jit\(.*|\w+\(\)|while|body|cond|body_pred|scan|branch_\d+_fun|closed_call|checkpoint|remat\w*|.*->.*|"
)
_MOST_FUNCTIONS = 3


@dataclasses.dataclass(eq=False)
class Site:
    """One op, reached by one chain of calls. The location is decoded only if somebody asks."""

    op: str
    index: Index
    location: Any
    call: "Site | None"
    """The call that reached the op's function."""
    first_call: "Site | None"
    """The first call of that function. JAX traces a function once, so its ops may carry this call's line."""

    @cached_property
    def frame(self) -> Frame | None:
        """The innermost line of the user's own, or failing that of a library."""
        frames = [frame for _, frame in _frames(self.location)]
        own = (frame for frame in frames if _is_own(frame[0]))
        return next(own, frames[0] if frames else None)

    @cached_property
    def source(self) -> Source:
        name = self.location.name_str if isinstance(self.location, ir.NameLoc) else ""
        name = re.sub(r"\[.*", "", name, flags=re.DOTALL).rstrip(":")  # old releases append the parameters
        file, line = self.frame or (None, None)
        if self.call is None:
            return Source(file=file, line=line, name=name)
        outer = self.call.source
        is_borrowed = self.first_call and self.frame == self.first_call.frame
        if file is None or is_borrowed or (_is_own(outer.file) and not _is_own(file)):
            file, line = outer.file, outer.line
        if not outer.name or name.split("/")[0] == outer.name.split("/")[0]:  # old releases give whole name stacks
            return Source(file=file, line=line, name=name or outer.name)
        return Source(file=file, line=line, name=f"{outer.name}/{name}".rstrip("/"))

    @cached_property
    def module(self) -> tuple[str, ...]:
        """The path of the module that made the op: its named scopes, or else the library's classes or functions."""
        scopes = tuple(name for name in self.source.name.split("/")[:-1] if not _NOT_A_MODULE.fullmatch(name))
        classes = tuple(name.split(".")[-2] for name in self._library_calls if name.endswith(".__call__"))
        return scopes or classes or self._library_calls[:_MOST_FUNCTIONS]

    @cached_property
    def _library_calls(self) -> tuple[str, ...]:
        """The functions between the user's line and the op, outermost first."""
        inside = itertools.takewhile(lambda each: not _is_own(each[1][0]), _frames(self.location))
        names = tuple(name for name, _ in inside if name)[::-1]
        if not (self.call and self.first_call and self.frame in (None, self.first_call.frame)):
            return names
        borrowed = self.first_call._library_calls
        return self.call._library_calls + (names[len(borrowed) :] if names[: len(borrowed)] == borrowed else names)


def _is_own(file: str | None) -> bool:
    return file is not None and not re.search(r"[/\\](site|dist)-packages[/\\]", file)


def _frames(location: Any) -> Iterator[tuple[str, Frame]]:
    """Each frame with its function's name, innermost first."""
    pending, function = [location], ""
    while pending:
        each = pending.pop()
        if isinstance(each, ir.FileLineColLoc):
            yield function, (each.filename, each.start_line)
        elif isinstance(each, ir.NameLoc):
            function = each.name_str
            pending.append(each.child_loc)
        elif isinstance(each, ir.CallSiteLoc):
            pending += [each.caller, each.callee]
        elif isinstance(each, ir.FusedLoc):
            pending += reversed(each.locations)
