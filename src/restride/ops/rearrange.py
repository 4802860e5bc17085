"""einops' `rearrange` in one pass.

A pattern splits dimensions, permutes the parts, and merges them. So the source and the result are two layouts of one
tensor whose dimensions are those parts, and the operation is a reorder. For `b (h d) -> (h b) d` with sizes 2, 3 and 4:

    f32[2,3,4]:strides(12,4,1)    to    f32[2,3,4]:strides(4,8,1)
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from restride.dtypes import check_same_in_numpy
from restride.errors import DTypeError, LayoutError
from restride.layout import Layout
from restride.layout.checks import MAX_RANK, checked_shape, integer
from restride.ops.results import Result
from restride.problem import ReorderProblem
from restride.runtime.calls import Request
from restride.runtime.operands import Arguments
from restride.runtime.operation import Operation
from restride.runtime.prepared import Converter, Prepared
from restride.support.forks import unforked
from restride.support.texts import excerpt
from restride.symbolic import example_of, is_symbolic

Shape = tuple[int, ...]


def rearrange(x: Any, pattern: str, /, *, dtype: object = None, out: Any = None, **sizes: int) -> Any:
    """Apply a pattern of `einops.rearrange`, converting to `dtype` in the same pass.

    The result is a new row-major array from the array library of `x`.

    `x` is an array, a view or a `Tensor`. `out` is a `Tensor` or any writable view of the result's shape, and is
    returned.

    >>> import numpy as np
    >>> rearrange(np.arange(6).reshape(1, 6), "b (h d) -> d (b h)", h=2, dtype="f16").tolist()
    [[0.0, 3.0], [1.0, 4.0], [2.0, 5.0]]
    """
    return REARRANGE.call(x, pattern, sizes, dtype, out)


def _request(x: Any, pattern: str, sizes: Mapping[str, int], dtype: object, out: Any) -> Request:
    if isinstance(x, (list, tuple)) or type(out) is int:
        raise DTypeError(
            "rearrange takes one tensor, and out= is where it writes. Concatenate a list first, and give an axis "
            "called out or dtype another name."
        )
    return Request(prepare, (pattern, tuple(sizes.items()), dtype), (x,), () if out is None else (out,))


REARRANGE = Operation(_request, has_handlers=True)


class Recipe(NamedTuple):
    """What a pattern does to a shape. A recipe also poses as an array, so that it can record einops' calls."""

    shape: Shape  # of the result
    parts: Shape  # the sizes of the parts, in the source's order
    order: Shape | None = None  # the order of the parts in the result

    @staticmethod
    def of(pattern: object, shape: Sequence[int], sizes: Iterable[tuple[str, Any]]) -> Recipe:
        with unforked:
            import einops.array_api

        if not isinstance(pattern, str):
            raise DTypeError(f"A pattern is text such as 'b (h d) -> h b d', not a {type(pattern).__name__}.")
        known = {name: integer(size, f"The size {name}=") for name, size in sizes}
        if reserved := known.keys() & {"pattern", "tensor", "reduction"}:
            raise LayoutError(f"einops takes no size called {min(reserved)}. Give that axis another name.")
        if negative := [name for name, size in known.items() if size < 0]:
            raise LayoutError(f"The size {negative[0]}= is negative. Leave out a size that is to be worked out.")
        try:
            recipe: Recipe = einops.array_api.rearrange(Recipe(tuple(shape), tuple(shape)), pattern, **known)
        except (einops.EinopsError, ValueError, ZeroDivisionError, TypeError) as error:
            reason = excerpt(str(error).strip().rpartition("\n")[2].strip())
            raise LayoutError(
                f"The pattern {excerpt(pattern)!r} does not fit the shape {tuple(shape)}: {reason}"
            ) from None
        checked_shape(recipe.shape)
        recipe = recipe._replace(order=recipe.order or tuple(range(len(recipe.parts))))
        return recipe.squeezed() if len(recipe.parts) > MAX_RANK else recipe

    @staticmethod
    def traced(pattern: object, shape: Sequence[int], sizes: Iterable[tuple[str, Any]]) -> Recipe:
        """Return the recipe for symbolic extents, which einops cannot take.

        Each extent is either fixed by the pattern, or proportional to one part and one extent of the result. Doubling
        the extent shows which.
        """
        example = [example_of(size) for size in shape]
        if 0 in shape:
            return Recipe.of(pattern, list(map(int, shape)), sizes)
        recipe = Recipe.of(pattern, example, sizes)
        parts = list(recipe.parts)
        result = list(recipe.shape)
        for dim, size in enumerate(shape):
            try:
                doubled = Recipe.of(pattern, [*example[:dim], 2 * example[dim], *example[dim + 1 :]], sizes)
            except LayoutError:
                int(size)  # This pins the extent to its value.
                continue
            (part,) = [k for k, (old, new) in enumerate(zip(recipe.parts, doubled.parts, strict=True)) if old != new]
            (axis,) = [k for k, (old, new) in enumerate(zip(recipe.shape, doubled.shape, strict=True)) if old != new]
            parts[part], remainder = divmod(size, example[dim] // recipe.parts[part])
            int(remainder)  # This pins the remainder to 0.
            result[axis] = result[axis] // recipe.parts[part] * parts[part]
        return Recipe(tuple(result), tuple(parts), recipe.order)

    def squeezed(self) -> Recipe:
        """Drop the parts of size 1, which move nothing. A tensor that is not empty has fewer than 64 other parts."""
        if 0 in self.parts:
            return Recipe(self.shape, (0,), (0,))
        kept = [k for k, size in enumerate(self.parts) if size > 1]
        order = [kept.index(k) for k in self.order or () if k in kept]
        return Recipe(self.shape, tuple([self.parts[k] for k in kept]), tuple(order))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __array_namespace__(self) -> type[Recipe]:
        return Recipe

    def reshape(self, shape: Sequence[int]) -> Recipe:
        return self._replace(shape=tuple(shape), parts=tuple(shape) if self.order is None else self.parts)

    def permute_dims(self, order: Sequence[int]) -> Recipe:
        return self._replace(shape=tuple([self.shape[k] for k in order]), order=tuple(order))

    def applied(self, src: Layout) -> Layout:
        """Return the source's layout, indexed by the parts in the result's order."""
        return src.reshape(self.parts).transpose(self.order)

    def undone(self, dst: Layout) -> Layout:
        """Return the result's layout, indexed by the parts in the source's order."""
        order = self.order or ()
        return dst.reshape([self.parts[k] for k in order]).transpose(sorted(range(len(order)), key=order.__getitem__))


def prepare(given: Arguments, pattern: object, sizes: Any, dtype: object) -> Prepared:
    check_same_in_numpy(dtype)
    (x,) = given.inputs
    recipe = (Recipe.traced if is_symbolic(x.layout.shape) else Recipe.of)(pattern, x.layout.shape, sizes)
    result = Result.of(given, Layout._strided(recipe.shape, x.layout.dtype), None, dtype, is_array=True)
    if problem := _as_one_reorder(recipe, x.layout, result.layout):
        return result.prepared(problem, given)
    # The pattern cuts across the blocks of both sides, so the source is first made row-major.
    copy = Layout._strided(x.layout.shape, x.layout.dtype.stored_as_bytes)
    problem = ReorderProblem(recipe.applied(copy).reshape(recipe.shape), result.layout)
    return result.prepared(problem, given, preprocess=Converter(x, x.layout.dtype, given.device))


def _as_one_reorder(recipe: Recipe, src: Layout, dst: Layout) -> ReorderProblem | None:
    """Return the pattern as a single reorder, or None if that is impossible.

    A split may cut across the blocks of one operand. That operand then keeps its own shape, which the other takes too.
    """
    attempts: tuple[Callable[[], tuple[Layout, Layout]], ...] = (
        lambda: (src.reshape(recipe.parts), recipe.undone(dst)),
        lambda: (src, recipe.undone(dst).reshape(src.shape)),
        lambda: (recipe.applied(src).reshape(dst.shape), dst),
    )
    for attempt in attempts:
        try:
            source, target = attempt()
        except LayoutError:
            continue
        if target.padding_size == dst.padding_size:
            return ReorderProblem(source, target)
    return None
