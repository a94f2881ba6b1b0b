"""Inductor's lowerings: operators of ours as loops that it fuses with their neighbours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from actnn._torch import features


@dataclass
class _Index:
    """Divides in the ways that Inductor can simplify, which are not sympy's own."""

    expression: Any
    quotient: Any
    modular: Any

    def __add__(self, number: int) -> _Index:
        return replace(self, expression=self.expression + number)

    __radd__ = __add__

    def __floordiv__(self, size: int) -> _Index:
        return replace(self, expression=self.quotient(self.expression, size))

    def __mod__(self, size: int) -> _Index:
        return replace(self, expression=self.modular(self.expression, 1, size))


class Loops:
    """Builds Inductor's nodes. Making one imports Inductor."""

    def __init__(self) -> None:
        import sympy  # type: ignore[import-untyped]
        from torch._inductor import config, ir, lowering, virtualized
        from torch.utils._sympy import functions

        self._pointwise: Any = ir.Pointwise.create
        self._reduction: Any = ir.Reduction.create
        self._kernel_kinds = ir.ExternKernel, ir.TemplateBuffer
        self._register, self._clone = lowering.register_lowering, lowering.clone
        self._fallback: Any = lowering.fallback_handler
        self._state: Any = virtualized.V
        self.ops: Any = virtualized.ops
        self._patched = config.patch
        self._least, self._number = functions.Min, sympy.sympify
        self.quotient, self._modular = functions.FloorDiv, functions.ModularIndexing

    def lower(self, operator: Any, function: Callable[..., Any]) -> None:
        self._register(operator, type_promotion_kind=None)(function)

    def index(self, expression: Any) -> _Index:
        return _Index(self._number(expression), self.quotient, self._modular)

    def late(self, view: Any, x: Any, *arguments: int) -> Any:
        """A view that is made between the kernels, after the latest product or the like.

        So kernels do not depend on its offset, and alike layers share them. And the scheduler
        cannot move its readers forward, where their results would raise the peak.
        """
        graph, kinds = self._state.graph, self._kernel_kinds
        made = vars(graph).setdefault("actnn_views", set())
        earlier = (each for each in reversed(graph.operations) if isinstance(each, kinds))
        names = (getattr(each, "name", None) for each in earlier)
        latest = next((name for name in names if name and name not in made), None)
        count = len(graph.operations)
        result = self._fallback(view, False)(x, *arguments)
        for each in graph.operations[count:]:
            made.add(each.get_name())
            if latest is not None and isinstance(each, kinds):
                graph.additional_buffer_deps[each.get_operation_name()].add(latest)
        return result

    def load_word(self, words: Any, row: Any, column: Any) -> Any:
        ops, load = self.ops, words.make_loader()
        if words.get_device().type != "cpu":
            return load([row, column])
        # With AVX2 a plain load of integers goes through the stack, and takes three times as long.
        place = ops.to_dtype(ops.index_expr(column, torch.int32), torch.float32)
        always = ops.ne(place, ops.constant(0.5, torch.float32))
        return ops.masked(always, lambda: load([row, column]), 0)

    def unchanged(self, x: Any) -> Any:
        """The result of an operator that copies `x`, without a copy unless someone writes to it."""
        pending = [*self._state.graph.current_node.users]
        while pending:
            target = (node := pending.pop()).target
            if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
                return self._clone(x)
            pending += node.users if target.is_view else ()
        return self.late(torch.ops.aten.alias.default, x)

    def each(
        self, like: Any, dtype: torch.dtype, sizes: Sequence[Any], body: Callable[..., Any]
    ) -> Any:
        """`body` takes the indices of one element."""
        return self._pointwise(
            device=like.get_device(),
            dtype=dtype,
            inner_fn=lambda index: body(*index),
            ranges=[*map(self._number, sizes)],
        )

    def over_rows(
        self, like: Any, dtype: torch.dtype, how: str, count: int, body: Callable[..., Any]
    ) -> Any:
        """Reduces `count` rows of a matrix at a time. The last row fills up.

        `body` takes the row, the column, and the row's place among the `count`.
        """
        rows, columns = like.get_size()
        fits = self._state.graph.sizevars.statically_known_multiple_of(rows, count)

        def element(index: Sequence[Any], places: Sequence[Any]) -> Any:
            row = index[0] * count + places[0]
            return body(row if fits else self._least(row, rows - 1), index[1], places[0])

        sizes = [self.quotient(self._number(rows + count - 1), count), columns]
        with self._patched(unroll_reductions_threshold=1):  # unrolled, it compiles far more slowly
            reduced = self._reduction(
                like.get_device(), dtype, dtype, element, sizes, [self._number(count)], how
            )
        reduced.realize()
        return reduced


def find_loops() -> Loops | None:
    """None, with a warning, if this torch lacks a part."""
    try:
        return Loops()
    except (ImportError, AttributeError) as error:
        features.switch_off(features.FUSION, f"a part of Inductor ({error})")
        features.warn_of_missing()
        return None
