"""What every kind of problem has: a signature and a key, both derived from its fields."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self, cast

from restride.dtypes import DType
from restride.errors import DTypeError, LayoutError
from restride.ir.passes import Shape
from restride.ir.signature import Signature
from restride.layout import Layout
from restride.pickling import reduced
from restride.problem import keys, parameters
from restride.problem.parameters import PARAMETERS, working_type
from restride.support.lazy import lazy


@dataclass(frozen=True, repr=False)
class BaseProblem:
    operation: ClassVar[str]
    _outputs: ClassVar[tuple[str, ...]]  # these two name attributes, of which one that is None is absent
    _inputs: ClassVar[tuple[str, ...]] = ()
    _optional: ClassVar[tuple[str, ...]]  # the numbers that a run may be given without the problem saying so

    @lazy
    def signature(self) -> Signature:
        outputs, inputs = self._present(self._outputs), self._present(self._inputs)
        numbers: dict[str, Layout | None] = dict.fromkeys([*self.terms, *self._optional])
        for name in self.varying:
            shape, groups = outputs[self._outputs[0]].shape, vars(self).get("group_shape")
            numbers[name] = parameters.parameter_layout(self.terms[name], shape, groups, self.working)
        return Signature(outputs, inputs, numbers)

    @property
    def operands(self) -> dict[str, Layout]:
        """The tensors, in the order in which a `Plan` takes them: the inputs, and then the outputs."""
        return self.signature.inputs | self.signature.outputs

    def with_inputs(self, layouts: Mapping[str, Layout]) -> Self:
        """Return the same problem with other layouts for some of its inputs."""
        return dataclasses.replace(self, **layouts)

    def _present(self, names: tuple[str, ...]) -> dict[str, Layout]:
        return {name: layout for name in names if (layout := getattr(self, name)) is not None}

    @lazy
    def terms(self) -> dict[str, Shape]:
        """The shape of each number that a run must be given."""
        fields = vars(self)
        shapes = {name: fields[name] for name in PARAMETERS if fields.get(name) is not None}
        return shapes | {"beta": ()} if fields.get("accumulate") else shapes

    @property
    def operands_bytes(self) -> int:
        return sum(layout.dtype.nbytes(layout.size) for layout in self.operands.values())

    @property
    def varying(self) -> tuple[str, ...]:
        return tuple(filter(self.terms.get, self.terms))

    @lazy
    def working(self) -> DType:
        layouts = self._present((*self._inputs, self._outputs[0]))
        return working_type(*[layout.dtype for layout in layouts.values()])

    @property
    def key(self) -> str:
        """Readable text that two problems share exactly when they are equal."""
        return keys.key_of(self.operation, self)

    @classmethod
    def from_key(cls, key: str) -> Self:
        """The problem whose key this is."""
        return cast(Self, keys.problem_from(key, {cls.operation: cls}))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.key}>"

    def __reduce__(self) -> tuple[Any, ...]:
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        return reduced("problem", self.operation, fields)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Only the fields: what was derived from them may be another release's."""
        vars(self).update({name: value for name, value in state.items() if name in self.__dataclass_fields__})

    def _rebase(self) -> None:
        for name in self._inputs + self._outputs:
            layout = getattr(self, name)
            if layout is None and self.__dataclass_fields__[name].default is None:
                continue
            if not isinstance(layout, Layout):
                raise DTypeError(
                    f"{name} must be a Layout, not a {type(layout).__name__}. Layout.of(x) gives an array's."
                )
            vars(self)[name] = layout.rebased()


def check_convertible(src: DType, dst: DType) -> None:
    if src.family == "complex" and dst.family != "complex":
        raise DTypeError(f"{src} to {dst} would drop the imaginary part. Pass x.real, x.imag or abs(x).")


def check_destination(layout: Layout) -> None:
    if layout.is_overlapping:
        raise LayoutError(
            f"The destination {layout} overlaps itself, or is too tangled to show that it does not, so one slot could "
            "get several values. Write to a layout whose strides step over each other, with no broadcast dim."
        )
