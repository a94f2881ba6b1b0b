"""Runs whatever treats each token alone, such as an MLP, on a slice of the tokens at a time.

A region is a run of lines that each work row by row, or add up over the rows as a weight's gradient
does. Its wide temporaries then exist for one slice only. Each rule below is right whatever the rows
mean, so mistaking a weight for an activation could cost time, but never a wrong result.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import sympy
import torch

from actnn.graph import Dim, Node, Sizes, Spec, nodes_in
from actnn.plan.functions import Function, RuntimeCall, is_step, rewritten, with_reuse
from actnn.rules.formulas import FORMULAS
from actnn.rules.norms import ROW_NORMS
from actnn.rules.operators import laid_out
from actnn.rules.values import is_random

ROWS = "rows"  # the symbol for the length of a slice
_ROWS = sympy.Symbol(ROWS, integer=True, positive=True)
# What a line's result is in a slice. A positive number says how many dimensions index the rows.
_SUM, _COLUMNS, _SEVERAL = 0, -1, -2
_RESHAPES = "view", "_unsafe_view", "unsqueeze", "squeeze", "detach"
_ALONG_A_DIMENSION = "slice", "slice_backward", "split", "split_with_sizes", "cat", "sum", "mean"
_STORES = "pack", "mask_of", "mask_between"
aten = torch.ops.aten


class Region(NamedTuple):
    """A function of one slice. A count of leading dimensions is 0 for a tensor that has no rows,
    and -1 for a transposed matrix.
    """

    function: Function
    rows: Dim
    slices: int
    parameters: Sequence[int]  # the leading dimensions of each
    results: Sequence[tuple[Spec, int]]  # each whole, with its leading dimensions


def _in_a_slice(spec: Spec, kind: int) -> Spec:
    if kind == _COLUMNS:
        return spec._replace(shape=(spec.shape[0], _ROWS))
    return spec.contiguous((*[1] * (kind - 1), _ROWS, *spec.shape[kind:])) if kind > 0 else spec


class _RegionBuilder:
    """Gathers consecutive lines. Those that are no members run before the region or after it."""

    def __init__(self, rows: Dim, weights: Collection[Node]) -> None:
        self._rows, self._weights = rows, weights
        self.lines: list[Node] = []
        self._kinds: dict[Node, int] = {}
        self._cut_operands: dict[Node, Collection[Node]] = {}
        self._later: dict[Node, None] = {}

    def _leading(self, x: Node) -> int:
        if x in self._kinds:
            return max(self._kinds[x], 0)
        shape = x.spec.shape if x.spec else ()
        return next((n for n in range(1, len(shape) + 1) if math.prod(shape[:n]) == self._rows), 0)

    def _rule(self, line: Node) -> tuple[int, Collection[Node]] | None:
        """Return what the result is, and the operands that are cut into slices."""
        first, name, given, own = line.inputs[0], line.name, line.arguments, self._leading(line)
        leading = 0 if first in self._weights else self._leading(first)
        if line.is_item:
            is_sum = first.name.endswith("norm_backward") and line.args[1] > 0
            return (_SUM if is_sum else own, [first]) if first in self._kinds else None
        if name == "t" and self._kinds.get(first) == _COLUMNS:
            return 1, [first]
        if name == "t":
            return (_COLUMNS, [first]) if leading == 1 and len(first.tensor.shape) == 2 else None
        if name in ("mm", "addmm"):
            left, right = line.args[name == "addmm" :][:2]
            is_over_rows = self._kinds.get(left) == _COLUMNS or (
                left not in self._kinds and right in self._kinds
            )
            if is_over_rows and self._leading(right) == 1 and name == "mm":
                return _SUM, [left, right]
            is_usual = name == "mm" or len(first.tensor.shape) == 1
            return (
                (1, [left])
                if is_usual
                and right not in self._kinds
                and left not in self._weights
                and self._leading(left) == 1
                else None
            )
        if name in _RESHAPES or name == "expand":
            is_same = name != "expand" or (
                own == leading and len(line.tensor.shape) == len(first.tensor.shape)
            )
            return (own, [first]) if leading and own and is_same and "dtype" not in given else None
        if name in _ALONG_A_DIMENSION and leading and given.get("dim") not in (None, []):
            rank = len(first.tensor.shape)
            dims = {
                x % rank
                for x in (given["dim"] if isinstance(given["dim"], list) else [given["dim"]])
            }
            if min(dims) >= leading:
                return own or _SEVERAL, line.inputs
            is_over_rows = all(
                dim in dims or first.tensor.shape[dim] == 1 for dim in range(leading)
            )
            return (_SUM, [first]) if name == "sum" and is_over_rows else None
        if name.removesuffix("_backward") in ROW_NORMS and leading:
            whole = given["weight"], given.get("bias")
            has_room = len(first.tensor.shape) - len(given["normalized_shape"]) >= leading
            return (_SEVERAL, [x for x in line.inputs if x not in whole]) if has_room else None
        if own and (line.info.is_pointwise or name in FORMULAS or line.op is laid_out):
            shape, cut = line.tensor.shape, []
            for x in line.inputs:
                rank = len(x.tensor.shape)
                if rank == len(shape) and x.tensor.shape[:own] == shape[:own]:
                    cut.append(x)
                elif math.prod(x.tensor.shape[: max(0, rank - len(shape) + own)]) != 1:
                    return None
            return own, cut
        return None

    def take(self, line: Node) -> bool:
        """Return False if the line needs the region to have ended."""
        inside = [x for x in line.inputs if x in self._kinds]
        waits = any(x in self._later or self._kinds.get(x) == _SUM for x in line.inputs)
        is_operator = line.info.namespace in ("aten", "") and not (
            isinstance(line.op, RuntimeCall) or is_random(line)
        )
        found = (
            self._rule(line)
            if is_operator and not (waits or line in self._weights) and line.inputs
            else None
        )
        is_plain = line.is_view or line.spec is None or line.spec.is_contiguous
        if (
            found
            and is_plain
            and all(x in found[1] for x in inside)
            and self._agree(line, found[1])
        ):
            self._kinds[line], self._cut_operands[line] = found
        elif is_step(line, *_STORES) or (
            waits and is_operator and all(self._kinds[x] == _SUM for x in inside)
        ):
            self._later[line] = None
        elif inside or waits:
            return False
        self.lines.append(line)
        return True

    def _agree(self, line: Node, operands: Collection[Node]) -> bool:
        """A transposed slice or a tuple suits only the operators whose rules ask for one."""
        return line.is_item or line.name in ("t", "mm") or all(map(self._leading, operands))

    def finish(
        self, read_later: Collection[Node], count: int, sizes: Sizes, regions: list[Region]
    ) -> dict[Node, Node]:
        """Return the lines to run, each under the line that it stands for."""
        kinds, needed = (
            self._kinds,
            {*read_later, *(x for line in self._later for x in line.inputs)},
        )
        for line in reversed(self.lines):  # a view is taken again, of the whole result
            needed.update(line.inputs if line in needed and line.is_view else ())
        made = [x for x in kinds if x.spec and not x.is_view]
        results = [x for x in made if x in needed]

        def largest(lines: Sequence[Node]) -> int:
            return max((x.tensor.nbytes(sizes) for x in lines if kinds[x] > 0), default=0)

        if largest(made) <= largest(results) or not results:
            return {x: x for x in self.lines}
        inner, parameters = dict[Node, Node](), dict[tuple[Node, int], Node]()

        def operand(line: Node, x: Node) -> Node:
            leading = self._leading(x) if x in self._cut_operands[line] else 0
            leading = (
                _COLUMNS
                if line.name == "mm" and kinds[line] == _SUM and x is line.args[0]
                else leading
            )
            return inner.get(x) or parameters.setdefault(
                (x, leading), Node(spec=_in_a_slice(x.tensor, leading))
            )

        for line, kind in kinds.items():
            inner[line] = _for_a_slice(line.with_inputs(lambda x: operand(line, x)), kind)  # noqa: B023
        function = with_reuse(
            Function([*parameters.values()], [*inner.values()], [inner[x] for x in results])
        )
        call = Node(RuntimeCall("in_slices", len(regions)), (*(x for x, _ in parameters),))
        regions.append(
            Region(
                function,
                self._rows,
                count,
                [x for _, x in parameters],
                [(x.tensor, kinds[x]) for x in results],
            )
        )
        lines = {x: x for x in self.lines if x not in kinds and x not in self._later} | {call: call}
        lines |= {
            x: Node(operator.getitem, (call, at), spec=x.spec) for at, x in enumerate(results)
        }
        return lines | {
            x: x
            for x in self.lines
            if x in self._later or (x in kinds and x.is_view and x in needed)
        }


def _for_a_slice(line: Node, kind: int) -> Node:
    line = replace(line, spec=line.spec and _in_a_slice(line.spec, kind))
    shape: list[Any] = [*line.spec.shape] if line.spec else []
    if line.name in _RESHAPES:
        return replace(line, op=aten.view.default, args=(line.args[0], shape))
    if line.op is laid_out:
        return replace(
            line, op=aten._to_copy.default, args=line.args[:1], kwargs={"dtype": line.tensor.dtype}
        )
    return line.with_arguments({"size": shape, "input_sizes": shape})


def in_slices(
    function: Function,
    rows: Dim,
    count: int,
    weights: Collection[Node],
    sizes: Sizes,
    regions: list[Region],
) -> Function:
    """Return the function with calls of regions, which are added to `regions`.

    Args:
        function: it must not write in place yet.
        rows: the number of tokens.
        count: the number of slices.
        weights: the parameters that do not depend on the batch.
        sizes: typical values of the symbols.
        regions: those that the schedule has so far.
    """
    weights, lines = set(weights), dict[Node, Node]()
    last = {x: at for at, line in enumerate(function.lines) for x in line.inputs}
    last |= dict.fromkeys(nodes_in(function.results), len(function.lines))
    builder = _RegionBuilder(rows, weights)
    for at, line in enumerate([*function.lines, None]):
        if line and weights.issuperset(line.inputs) and not is_random(line):
            weights.add(line)
        if not (line and builder.take(line)):
            lines |= builder.finish(
                [x for x in builder.lines if last.get(x, -1) >= at], count, sizes, regions
            )
            builder = _RegionBuilder(rows, weights)
            if line:
                builder.take(line)
    return rewritten(function._replace(lines=[*lines]), lines)
