"""Joins elementwise operators of backward, and the decoding of their operands, into one launch.

A program walks through memory, and knows nothing of shapes. So an operand can join it if it lies in
memory as the result does, or if it is a vector that repeats along the result, as a bias does.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from actnn.codec.layout import DTYPES
from actnn.codec.programs import terms, tiling
from actnn.codec.programs.terms import Term
from actnn.graph import Dim, Node, Sizes, Spec, evaluate
from actnn.plan.cut import Cut, Storage
from actnn.rules.backward import Backward
from actnn.rules.formulas import formula_for
from actnn.rules.table import LEAST_ELEMENTS

_DEEPEST = 24  # operators that are derived within one launch, one upon the other


class Repeat(NamedTuple):
    """Element i of the program reads element `i // inner % channels`. No channels means all."""

    channels: Dim = 0
    inner: Dim = 1


EACH, SCALAR = Repeat(), Repeat(1, 1)


class Leaf(NamedTuple):
    """A tensor that a program reads: plain values, packed codes, or a mask's bits."""

    node: Node
    repeat: Repeat
    storage: Storage = Storage.KEEP


@dataclass(eq=False)
class Expression:
    function: Callable[..., Term]
    args: Sequence[Any]  # leaves, expressions and constants
    kwargs: Mapping[str, Any]
    rounding: torch.dtype = torch.float32


Operand = Expression | Leaf


def _leaves_in(operands: Iterable[Any], seen: set[Expression]) -> Iterable[Leaf]:
    for each in operands:
        if isinstance(each, Leaf):
            yield each
        elif isinstance(each, Expression) and each not in seen:
            seen.add(each)
            yield from _leaves_in(each.args, seen)


class Kernel:
    """One launch, which computes `outputs` from `leaves`."""

    def __init__(self, outputs: Mapping[Node, Operand], count: Dim, sizes: Sizes) -> None:
        self._sizes = sizes
        self.outputs, self._operands, self.count = [*outputs], [*outputs.values()], count
        self.leaves = [*dict.fromkeys(_leaves_in(self._operands, set()))]

    @functools.cached_property
    def layouts(self) -> list[Spec]:
        """Of the outputs, which are dense."""
        return [x.tensor.compacted(self._sizes) for x in self.outputs]

    def last_reads(self) -> list[list[int]]:
        """Return the plain leaves that each output reads last. It may overwrite one of them."""
        reader = {
            x: at for at, each in enumerate(self._operands) for x in _leaves_in([each], set())
        }
        plain = [
            (slot, reader[x]) for slot, x in enumerate(self.leaves) if x[1:] == (EACH, Storage.KEEP)
        ]
        return [[slot for slot, last in plain if last == at] for at in range(len(self.outputs))]

    def values(self, *leaves: Term) -> list[Term]:
        """Return a term for each output, given one for each leaf."""
        known: dict[Any, Term] = dict(zip(self.leaves, leaves, strict=True))

        def term(x: Any) -> Any:
            if isinstance(x, Expression) and x not in known:
                value = x.function(*map(term, x.args), **x.kwargs)
                known[x] = terms.rounded(value, x.rounding)
            return known[x] if isinstance(x, Operand) else x

        return [*map(term, self._operands)]

    def value(self, *leaves: Term) -> Term:
        return self.values(*leaves)[0]

    def results(self, is_clamped: bool, *leaves: Term) -> list[Term]:
        """Return the program's terms, which store those values."""
        pairs = zip(self.values(*leaves), self.outputs, strict=True)
        if is_clamped:  # noise must not carry a value beyond the end of its type
            return [terms.store_finite(x, node.tensor.dtype) for x, node in pairs]
        return [terms.store(x, node.tensor.dtype, -1 - at) for at, (x, node) in enumerate(pairs)]


def _repeat_of(operand: Spec, result: Spec) -> Repeat | None:
    """Return how an operand is read along a dense result, or None if a program cannot do so."""
    skipped = len(result.shape) - len(operand.shape)
    strides = {dim + skipped: operand.strides[dim] for dim in operand.moving_dims}
    if skipped < 0 or not operand.has_no_gaps:
        return None
    if not strides:
        return SCALAR if result.moving_dims else EACH
    inner = next(result.strides[dim] for dim, stride in strides.items() if stride == 1)
    if any(result.strides[dim] != stride * inner for dim, stride in strides.items()):
        return None
    return EACH if len(strides) == len(result.moving_dims) else Repeat(operand.distinct, inner)


class Fuser:
    """Builds the kernels of one cut. `done` has the gradients that have been computed so far."""

    def __init__(
        self,
        backward: Backward,
        cut: Cut,
        done: Collection[Node],
        users: Mapping[Node, Sequence[Node]],
    ) -> None:
        self._backward, self._cut, self._done = backward, cut, done
        self._users, self._sources = users, dict[Node, tuple[frozenset[Node], bool]]()
        self._members: dict[Node, tuple[Repeat, Operand]] = {}
        self._derived: dict[tuple[Node, Repeat], Operand | None] = {}

    def for_value(self, mirror: Node, may_round: bool) -> Kernel | None:
        """Return a kernel that decodes or derives a value, if that beats ATen's operators.

        A kernel's last bits may differ from theirs, which an exact value bears only if `may_round`.
        """
        self._members, sizes = {}, self._backward.sizes
        if self._cut.get(mirror) is Storage.PACK:
            return Kernel({mirror: Leaf(mirror, EACH, Storage.PACK)}, mirror.tensor.numel, sizes)
        found = self._expression(mirror, EACH, 0) if may_round and mirror not in self._cut else None
        is_worthwhile = found and self._is_large(mirror) and _saves_a_pass([found])
        return (
            Kernel({mirror: found}, mirror.tensor.numel, sizes) if found and is_worthwhile else None
        )

    def for_gradients(
        self,
        first: Node,
        later: Sequence[Node],
        is_read_outside: Callable[[Node, Collection[Node]], bool],
    ) -> tuple[Kernel, Collection[Node]] | None:
        """Return a kernel for `first` and all of `later` that can join it, and its members."""
        for takes_sums in (True, False):
            self._members = {}
            if not self._is_large(first) or not (found := self._expression(first, EACH, 0)):
                return None
            self._members[first], count = (EACH, found), first.tensor.numel
            for node in later:
                self._try_joining(node, count, takes_sums)
            members = self._members
            outputs = {x: each for x, each in members.items() if is_read_outside(x, members)}
            if all(repeat == EACH for repeat, _ in outputs.values()):
                break
        operands = {x: operand for x, (_, operand) in outputs.items()}
        is_worthwhile = _saves_a_pass([*operands.values()]) or len(members) > 1
        return (Kernel(operands, count, self._backward.sizes), members) if is_worthwhile else None

    def _is_large(self, node: Node) -> bool:
        return (
            bool(node.spec) and evaluate(node.tensor.numel, self._backward.sizes) >= LEAST_ELEMENTS
        )

    def _try_joining(self, node: Node, count: Dim, takes_sums: bool) -> None:
        if node.spec is None or node.is_view:
            return
        read = [self._members[x.root][0] for x in node.inputs if x.root in self._members]
        if node.name == "sum":
            if takes_sums and read == [EACH]:
                self._join_row_sum(node)
            return
        repeat = EACH if node.spec.numel == count else next(iter(read), None)
        if repeat is None or (repeat != EACH and node.spec.numel != repeat.channels):
            return
        # A sibling joins too, so that what both read is read once.
        shared = {x.root for member in self._members for x in member.inputs if x.is_gradient}
        is_related = read or not shared.isdisjoint(x.root for x in node.inputs)
        if is_related and (found := self._expression(node, repeat, 0)):
            self._members[node] = repeat, found

    def _join_row_sum(self, node: Node) -> None:
        summed, spec = node.args[0], node.tensor
        is_usual = node.arguments.get("keepdim") and spec.dtype in DTYPES and summed.tensor.is_dense
        repeat = _repeat_of(spec, summed.tensor) if is_usual else None
        if not repeat or type(repeat.inner) is not int or repeat in (EACH, SCALAR):
            return
        sums = [x for member, (x, _) in self._members.items() if member.name == "sum"]
        is_by_row = repeat.channels * repeat.inner == summed.tensor.numel and {*sums} <= {repeat}
        operand = self._operand(summed, summed.tensor, EACH, 0) if is_by_row else None
        if operand and tiling.can_sum(repeat.inner, len(sums) + 1):
            self._members[node] = repeat, Expression(terms.row_sum, (repeat.inner, operand), {})

    def _expression(self, node: Node, repeat: Repeat, depth: int) -> Expression | None:
        formula, spec = formula_for(node), node.spec
        if not (formula and spec and spec.dtype in DTYPES and spec.is_dense and node.inputs):
            return None
        args = [
            self._operand(x, spec, repeat, depth) if isinstance(x, Node) else x for x in node.args
        ]
        if any(
            isinstance(x, Node) and found is None for x, found in zip(node.args, args, strict=True)
        ):
            return None
        backward = self._backward
        is_exact = not backward.lossy or not (node.is_gradient or node in backward.lossy)
        return Expression(formula, args, node.kwargs, spec.dtype if is_exact else torch.float32)

    def _operand(self, node: Node, result: Spec, outer: Repeat, depth: int) -> Operand | None:
        spec = node.spec
        if not spec or spec.device != result.device or not (own := _repeat_of(spec, result)):
            return None
        if outer != EACH and own not in (EACH, SCALAR):
            return None
        repeat = outer if own == EACH else own
        while node.is_view and node not in self._cut:
            viewed = node.args[0].spec
            if not (viewed and viewed.has_no_gaps and viewed.distinct == spec.distinct):
                break
            node = node.args[0]
        if node.tensor.dtype is not spec.dtype:
            return None
        if node in self._members:
            return self._members[node][1] if self._members[node][0] == repeat else None
        if node.is_gradient:
            return self._leaf(node, repeat) if node.root in self._done else None
        if (node, repeat) not in self._derived:
            self._derived[node, repeat] = self._derive(node, repeat, depth)
        return self._derived[node, repeat]

    def _derive(self, mirror: Node, repeat: Repeat, depth: int) -> Operand | None:
        storage = self._cut.get(mirror)
        if storage in (Storage.PACK, Storage.BITS) and repeat == EACH:
            return Leaf(mirror, EACH, storage)
        is_wanted = depth < _DEEPEST and self._sources_of(mirror)[0] != {mirror} and storage is None
        found = self._expression(mirror, repeat, depth + 1) if is_wanted else None
        return found or self._leaf(mirror, repeat)

    def _sources_of(self, mirror: Node) -> tuple[frozenset[Node], bool]:
        """Return the large computed tensors that deriving it reads, and if it alone reads one.

        Deriving `a + b` at each use would keep both alive where the sum alone would do. So such a
        value is computed once, and is then a source itself.
        """
        if mirror not in self._sources:
            found, is_only_reader = frozenset[Node](), False
            if mirror not in self._cut and (self._is_large(mirror) or mirror.is_view):
                is_derivable = mirror.is_view or formula_for(mirror)
                for each in mirror.inputs if is_derivable else ():
                    sources, is_exclusive = self._sources_of(each)
                    found |= sources
                    is_only_reader |= is_exclusive and len(self._users[each]) == 1
                if not is_derivable or (len(found) > 1 and is_only_reader):
                    found, is_only_reader = frozenset([mirror]), True
            self._sources[mirror] = found, is_only_reader
        return self._sources[mirror]

    @staticmethod
    def _leaf(node: Node, repeat: Repeat) -> Leaf | None:
        return Leaf(node, repeat) if node.tensor.is_dense and node.tensor.dtype in DTYPES else None


def _saves_a_pass(operands: Sequence[Operand]) -> bool:
    """Whether ATen would have to write something first: a derived value, or a decoded one."""
    return any(
        isinstance(x, Expression) or (isinstance(x, Leaf) and x.storage is not Storage.KEEP)
        for each in operands
        if isinstance(each, Expression)
        for x in each.args
    )
