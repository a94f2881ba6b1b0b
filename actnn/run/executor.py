"""Runs one operator that has a rule: checks its guard, then carries out its prepared action.

All here runs for every operator of every step, so it is written for few calls and few objects.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from actnn._torch.autograd import lazy_zeros_behind
from actnn._torch.dispatch import is_lazy, is_ordinary, stream_of
from actnn.codec.format import AFFINE, INVERSE_SCALES
from actnn.codec.geometry import Geometry, geometry_of
from actnn.codec.layout import DTYPES
from actnn.plan.actions import DEFERRED, LOSSY, Keep, Result
from actnn.rules.rule import Computed, Operand, Pieces, Rule
from actnn.run import function, storing
from actnn.run.activations import Activation, Memories, Memory, Origin, Unchanged, View
from actnn.run.deferred import Deferrals
from actnn.run.exact import ExactTensors, plain_of
from actnn.run.fills import FillTracker
from actnn.run.nodes import Nodes
from actnn.run.replay.free_values import FreeValues, Lineage, Recomputed
from actnn.run.step import Scope, Step
from actnn.run.tapes import Cursor, Recorded
from actnn.run.unwatched import Unwatched
from actnn.run.usage import Row
from actnn.run.weights import is_held_anyway, is_parameter, role_of
from actnn.saved.buffers import Saved
from actnn.saved.derived import is_aligned
from actnn.saved.reading import Holdings, Kept, history_of
from actnn.saved.sources import Codes, Constant, Original, Unpacked
from actnn.tape import LEAST_ELEMENTS, Fills, Role

_OWN_FRAMES = 4  # from the mode down to `Executor.replace`
_MOST_BETWEEN_READERS = 1  # nodes of ours, during whose backward a rebuilt tensor may wait
_ACTIVATION = Role.ACTIVATION
Views = list[Any]  # a `View` for each operand that is followed, else None
Tensors = tuple[Tensor, ...]


class UnusualTensorError(RuntimeError):
    """No rule applies beside this tensor."""


def _without_graph(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with torch.no_grad():
        return func(*args, **kwargs)


def _without_cached_weights(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Autocast would hold a copy of each to the end of the forward pass, where the peak is."""
    was_enabled = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        return func(*args, **kwargs)
    finally:
        torch.set_autocast_cache_enabled(was_enabled)


def _without_hooks(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """They would offload what is about to be dropped."""
    with saved_tensors_hooks(Tensor.detach, Tensor.detach):
        return func(*args, **kwargs)


class Executor:
    """All that is known of the tensors of one thread's forward pass."""

    def __init__(self) -> None:
        self.memories, self.fills = Memories(), FillTracker()
        self.cursor, self.nodes = Cursor(), Nodes()
        self.deferrals = Deferrals(self.memories)
        self.exact = ExactTensors(self.memories, self.deferrals, self.cursor.start)
        self.unwatched, self.free_values = Unwatched(), FreeValues()
        self._latest_reader: Callable[[], Kept | None] | None = None  # of a linear layer
        self._nodes_since = 0

    def close(self) -> None:
        """What no operator has released stays exact."""
        for step, row, x in self.deferrals.still_exact():
            self.exact.count(step, row, x)
        self.deferrals.forget()
        self.memories.clear()  # or what they keep alive would seem to be watched
        self.unwatched.settle()
        self.forget()

    def forget(self) -> None:
        """From now on only the graph holds anything."""
        self.deferrals.forget()
        self.memories.clear()
        self.fills.clear()
        self.free_values.close()
        self.unwatched.start()
        self.cursor.start()

    def start_block(self, inputs: Sequence[Any]) -> None:
        """A new tape, unless the block may yet store an input by what it was made of."""
        for x in inputs:
            if type(x) is Tensor and x.layout is torch.strided:
                memory = self.memories.get(ref(x.untyped_storage()))
                if memory and memory.activations and memory.activations[0].origin:
                    return
        self.cursor.start()

    def note_weights(self, tensors: Sequence[Tensor]) -> None:
        for x in tensors:
            if is_ordinary(x) and not x.is_inference():
                self.memories.of(x).is_weight = True

    # ---- The guard

    def advance(self, rule: Rule, tensors: Tensors, step: Step) -> tuple[Views, Recorded]:
        """Finds the value behind each operand, and moves the cursor on."""
        cursor, memories = self.cursor, self.memories
        if cursor.tapes is not step.tapes:
            cursor.start(step.tapes)
        numbered = cursor.activations
        views: Views = [None] * len(tensors)
        guard: tuple[Any, ...] = (rule.number,)
        for at, operand, geometry in rule.followed:
            x = tensors[at]
            if x.is_neg():  # it shares memory with its opposite
                raise UnusualTensorError
            if offset := x.storage_offset():
                geometry = geometry.at(offset)  # type: ignore[arg-type]
            memory = memories.of(x)
            known = memory.activations
            if not known and geometry.is_dense and not is_lazy(x):
                activation, inner = Activation(geometry, operand.dtype), geometry.within_copy
                memory.activations, activation.storage = (activation,), memory.storage
            elif known and known[0].placement is geometry and known[0].dtype is operand.dtype:
                activation, inner = known[0], geometry.within_copy
            else:
                activation, inner = self._view(x, memory, geometry, operand.dtype)
            views[at] = activation, inner
            number = activation.number - cursor.offset
            if number < 0:
                number = len(numbered)
                activation.number = cursor.offset + number
                numbered.append(activation)
            role = _ACTIVATION
            if operand.needs_role and (not activation.is_no_weight or x.is_leaf):
                role = role_of(x)
                if memory.is_weight and role is _ACTIVATION:
                    role = Role.COMPUTED_WEIGHT
                if role is _ACTIVATION and not x.is_leaf:
                    activation.is_no_weight = True
            value: tuple[Any, ...] = number, role, activation.stored
            if (
                inner is not activation.layout
                or memory.kept
                or activation.origin
                or operand.must_isolate
                or (self.fills and memory.storage[0] in self.fills)
            ):
                value += self._circumstances(x, operand, memory, activation, inner)
            guard += (value,)
        recorded = cursor.next.get(guard) or cursor.record(rule, guard)
        cursor.next = recorded.next
        cursor.path.append(recorded)
        if rule.derivation:
            numbered.append(None)  # the result's place
        if recorded.is_last:
            cursor.tapes = None
        return views, recorded

    @staticmethod
    def _view(x: Tensor, memory: Memory, geometry: Geometry, dtype: torch.dtype) -> View:
        if memory.activations and (view := memory.find(geometry, dtype)):
            return view
        if is_lazy(x):
            raise UnusualTensorError
        return memory.add(Activation(geometry.without_repeats, dtype)), geometry.within_copy

    def _circumstances(
        self, x: Tensor, operand: Operand, memory: Memory, activation: Activation, inner: Geometry
    ) -> tuple[Any, ...]:
        """The fields of a `Value` that mostly have their defaults."""
        slices, origin = operand.must_isolate, activation.origin
        return (
            inner is activation.layout or inner.is_like(activation.layout),
            memory.is_kept(),
            self.fills.get(memory.storage[0], Fills.NO),
            slices is not None and activation.is_isolated(slices),
            origin is not None and origin.first is not None and self._has_operand(origin),
        )

    def _has_operand(self, origin: Origin) -> bool:
        """Whether the operand of a recipe may be packed, and still holds what it held then."""
        if (x := origin.first() if origin.first else None) is None:
            return False
        operand, memory = origin.operands[0][0], self.memories.of(x)
        if operand not in memory.activations or memory.is_kept() or self.fills.of(x) == Fills.YES:
            return False
        assert isinstance(operand, Activation)
        is_large = operand.layout.numel >= LEAST_ELEMENTS and not operand.placement.overlaps
        return bool(is_large and operand.placement.can_view(x) and role_of(x) is _ACTIVATION)

    # ---- The action

    def replace(
        self,
        rule: Rule,
        recorded: Recorded,
        scope: Scope,
        views: Views,
        tensors: Tensors,
        call: tuple[Any, Sequence[Any], dict[str, Any]],
    ) -> tuple[Any, bool]:
        """The result, and whether our Function has taken the place of PyTorch's node."""
        step, module = scope.step, scope.locate(_OWN_FRAMES)[0]
        rows = step.usage.rows
        reads: list[Kept | None] = [None] * len(rule.reads)
        out: Any
        row = extras = result = others = None
        if rule.runs_in_function and rule.plain:
            out = call
        elif not rule.in_place:
            if rule.runs_plainly and rule.setting.has_autocast and not step.is_traced:
                out = _without_cached_weights(*call)
            elif rule.runs_plainly:
                out = call[0](*call[1], **call[2])
            else:
                out, extras, others = self._forward(rule, tensors, call)
                if extras is None:
                    self.cursor.start()
                    return out, False
            if rule.plain is None:
                rule.plain = plain_of(self.nodes.of_operator(out), rule.operands, tensors, out)
        for index, at, keep in recorded.stored:
            rows.append(latest := Row(module, rule.name, rule.operands[at].shape, "shared"))
            row = row or latest
            reads[index] = self.read(rule, index, at, keep, step, latest, views, tensors, extras)
        if rule.in_place:  # what it overwrites had to be stored first
            out, extras, others = self._forward(rule, tensors, call)
        held: Sequence[Any] = ()
        if extras:
            if row is None and not recorded.exact:
                shape = tensors[0].shape if rule.own[0] == "packed" else out.shape
                row = step.usage.add_row(module, rule.name, shape, *rule.own, "")
            held = self._hold_extras(rule, step, extras, row)
        padded = (*tensors, None)
        saved = recorded.saved(padded)
        if recorded.exact:
            saved = self._copy_constants(rule, recorded, step, module, tensors, reads, saved)
            if self.free_values and not rule.setting.has_hooks:
                saved = self._recompute(recorded, tensors, reads, saved)
        holdings = Holdings(rule, step, reads, held, self.unwatched.numbers)
        self._nodes_since += 1
        if rule.pattern is not None:
            holdings.stream, self.unwatched.is_wanted = stream_of(tensors[0]), True
            if rule.detached is not None:
                saved = _detached(rule, rule.detached, tensors, reads, saved)
        elif rule.shares_rebuild and reads[0] is not None:
            self._follow_reader(reads[0])
        out = function.apply((out, holdings, saved), *rule.inputs_of(padded))
        if recorded.result:
            result = self.derive(rule, recorded.result, step, views, tensors, out, extras, held)
        if recorded.reads_result:
            reads[0] = self._read_result(rule, recorded.defers, step, row, result, out, tensors)
        if rule.has_exact_zeros or rule.may_read_result:
            result = self._offer(rule, result, out, holdings, row)
        if result:
            result.is_no_weight = True
            self.attach(result, out)
        if recorded.defers:
            self.deferrals.follow(out, None if recorded.reads_result else tensors[0], result)
        if recorded.exact or not row:  # last: what is kept exact can replace what was stored
            row = self._count_exact(rule, recorded, step, module, tensors, reads, row, out)
        operands, has_result, row.plain_bytes = rule.plain  # type: ignore[misc]
        storages = row.plain_storages = [self.memories.of(out).storage] if has_result else []
        for at in operands:
            if (view := views[at]) and (view[0].is_no_weight or not is_held_anyway(tensors[at])):
                storages.append(view[0].storage)
        return (out, *others) if others else out, True

    def _follow_reader(self, kept: Kept) -> None:
        """Such as the projections to queries, keys and values, whose nodes run in a row."""
        latest, is_near = self._latest_reader, self._nodes_since <= _MOST_BETWEEN_READERS + 1
        earlier = latest() if latest and is_near and kept.source else None
        if earlier and earlier.source is kept.source and earlier.geometry is kept.geometry:
            kept.next_reader = latest
        self._latest_reader, self._nodes_since = ref(kept), 0

    @staticmethod
    def _forward(
        rule: Rule, tensors: Tensors, call: tuple[Any, Sequence[Any], dict[str, Any]]
    ) -> tuple[Any, Sequence[Any] | None, Sequence[Tensor] | None]:
        """The result, the extras, and further results that have no gradient."""
        if rule.in_place:
            run = partial(_without_graph, *call)
        elif rule.setting.has_hooks:
            run = partial(_without_hooks, *call)
        else:
            run = partial(call[0], *call[1], **call[2])
        if rule.forward is None:
            return run(), (), None
        out, extras = rule.forward(run, tensors)
        return (out[0], extras, out[1:]) if type(out) is tuple else (out, extras, None)

    def read(
        self,
        rule: Rule,
        index: int,
        at: int,
        keep: Keep,
        step: Step,
        row: Row,
        views: Views,
        tensors: Tensors,
        extras: Sequence[Any] | None,
    ) -> Kept:
        """Stores an operand, if it is not stored yet, and says where backward finds it."""
        x, reader = tensors[at], rule.readers[index]
        history = lazy_zeros_behind(x) if reader.needs_history else None
        if keep.how is DEFERRED:
            return self.deferrals.add(x, reader.style, step, row, history)
        if keep.how is not LOSSY:
            return Kept(*storing.project(step, row, x, views[at]), history)
        if keep.first:
            job = step, row, rule.kind, reader, tensors, extras
            views[at] = storing.store(job, keep.first, x, views[at], self.cursor, self.memories)
        activation, geometry = views[at]
        source = activation.source
        if not isinstance(source, Codes):
            row.kept = "packed" if row.entries else "derived"
            source.note_reader(rule.kind, True)
        else:
            # PyTorch's own node would not have minded a later write to the original.
            pins = rule.setting.has_hooks or at not in rule.plain.operands  # type: ignore[union-attr]
            if pins or rule.kind:
                source.note_reader(rule.kind, pins)
        kept = Kept(source, geometry, history)
        if keep.first and type(source) is Codes and source.scheme.outer == INVERSE_SCALES:
            kept.is_own = True
        return kept

    def _read_result(
        self,
        rule: Rule,
        defers: bool,
        step: Step,
        row: Any,
        result: Any,
        out: Tensor,
        tensors: Tensors,
    ) -> Kept:
        if defers:
            reader = rule.readers[0]
            style = reader.masked_style if self.fills.of(tensors[0]) else None
            return self.deferrals.add(out, style or reader.style, step, row, None)
        row.kept = "derived"
        result.source.note_reader(rule.kind, True)
        return Kept(result.source, result.layout, None)

    @staticmethod
    def _hold_extras(rule: Rule, step: Step, extras: Sequence[Any], row: Any) -> list[Any]:
        held = []
        for each in extras:
            if isinstance(each, Tensor):
                step.hold(each := Saved(each), row)
            elif type(each) is Pieces:
                each = storing.pack_pieces(step, row, rule.kind, each)
            elif type(each) is Computed:
                each = storing.pack_computed(step, row, rule.kind, each)
            held.append(each)
        return held

    def _copy_constants(
        self,
        rule: Rule,
        recorded: Recorded,
        step: Step,
        module: str,
        tensors: Tensors,
        reads: list[Kept | None],
        saved: Sequence[Tensor | None],
    ) -> Sequence[Tensor | None]:
        """Those that PyTorch would not keep, which the program is therefore free to overwrite."""
        assert rule.plain is not None
        for index, at, keep in recorded.exact:
            operand, x = rule.operands[at], tensors[at]
            if operand.requires_grad or at in rule.plain.operands or operand.is_sparse:
                continue
            if not is_parameter(x) and geometry_of(x).without_repeats.can_view(x):
                bits = 8 * x.element_size()
                row = step.usage.add_row(module, rule.name, x.shape, "exact", bits, keep.reason)
                reads[index] = Kept(*storing.copy_of(x, self.memories, step, row), None)
                saved = [None if place == index else each for place, each in enumerate(saved)]
        return saved

    def _recompute(
        self,
        recorded: Recorded,
        tensors: Tensors,
        reads: list[Kept | None],
        saved: Sequence[Tensor | None],
    ) -> Sequence[Tensor | None]:
        for index, at, _ in recorded.exact:
            if reads[index] is None and (again := self.free_values.recomputed(tensors[at])):
                kept = reads[index] = Kept(None, None, history_of(tensors[at]))
                kept.original = again
        return [x if kept is None else None for x, kept in zip(saved, reads, strict=True)]

    def run_free(
        self,
        call: tuple[Any, Sequence[Any], dict[str, Any]],
        tensors: Sequence[Tensor],
        lineage: Lineage,
        step: Step,
        module: str,
    ) -> Any:
        """Runs a call that backward will run again."""
        (func, args, kwargs), name = call, call[0].__name__.strip("_")
        run = partial(func, *args, **kwargs)
        out, saved = self.free_values.record(run, tensors[0].device, lineage)
        reason = "computes a weight" if lineage.is_weight else "a value is recomputed from it"
        for x in saved:
            if x.dim() and not self.count_recomputed(step, module, name, x):
                self.exact.add(step, module, name, x, reason)
        if self.deferrals.behind:
            self.deferrals.pass_on(tensors, out)
        self.fills.follow(func, args, kwargs, out)
        return out

    def count_recomputed(self, step: Step, module: str, operator: str, x: Tensor) -> Row | None:
        """None if `x` is no free value."""
        if (roots := self.free_values.held_for(x)) is None:
            return None
        row = step.usage.add_row(module, operator, x.shape, "recomputed", 0, "")
        row.plain_storages = [self.memories.of(x).storage]
        for each in roots:
            if not self.memories.of(each).is_counted:
                self.exact.add(step, module, operator, each, "a value is recomputed from it", False)
        return row

    @staticmethod
    def _offer(
        rule: Rule, result: Activation | None, out: Tensor, holdings: Holdings, row: Any
    ) -> Activation:
        """Notes what the result's maker has, which a later operator may want to know."""
        result = result or Activation(geometry_of(out), out.dtype)
        if rule.has_exact_zeros:
            result.zeros = holdings.extras[0]
        if rule.may_read_result and row.kept in ("mask", "packed") and not rule.setting.has_hooks:
            result.maker = ref(holdings), row
        return result

    def _count_exact(
        self,
        rule: Rule,
        recorded: Recorded,
        step: Step,
        module: str,
        tensors: Tensors,
        reads: Sequence[Kept | None],
        row: Row | None,
        out: Tensor,
    ) -> Row:
        """Returns the call's first row."""
        for index, at, keep in recorded.exact:
            if (kept := reads[index]) and type(kept.original) is Recomputed:
                added = self.count_recomputed(step, module, rule.name, tensors[at])
            elif kept is None or kept.source is None:
                added = self.exact.add(step, module, rule.name, tensors[at], keep.reason, False)
            else:
                added = step.usage.rows[-1]
            row = row or added
        return row or step.usage.add_row(module, rule.name, out.shape, *rule.own, "")

    # ---- The result

    def derive(
        self,
        rule: Rule,
        planned: Result,
        step: Step,
        views: Views,
        tensors: Tensors,
        out: Any,
        extras: Sequence[Any] | None = None,
        held: Sequence[Any] = (),
    ) -> Activation | None:
        """The result's activation, with its source or with what it may later be derived from."""
        if out.dtype not in DTYPES or (rule.may_convert and not _is_storable(out, rule)):
            return None
        placement = geometry_of(out)
        if rule.result_layout:
            if not (placement.is_contiguous and placement.offset == 0):
                return None
            placement = rule.result_layout
        cursor, (copies, now, unpacks_affine) = self.cursor, planned
        numbered = cursor.activations
        result = numbered[-1] = Activation(placement, out.dtype)
        result.number = cursor.offset + len(numbered) - 1
        if unpacks_affine:
            root, geometry = views[rule.terms[0]]
            source = root.source
            has_affine = isinstance(source, Codes) and source.scheme.affine_channels
            if has_affine and is_aligned((source, geometry), result.layout, result.dtype):
                result.source, result.stored = Unpacked(source, AFFINE), now.stored  # type: ignore[union-attr]
                return result
        if copies:
            operands = []
            for at, is_copied in zip(rule.terms, copies, strict=False):
                operands.append(
                    storing.copy_of(tensors[at], self.memories, step, None)
                    if is_copied
                    else views[at]
                )
            if rule.constants:
                for x in rule.constants(tensors, extras or ()):
                    step.hold(constant := Constant(x), None)
                    operands.append((constant, constant.layout))
            result.origin = Origin(rule, operands, held[0] if rule.takes_mask else None)
            if now is None and rule.derivation.packs_operand:  # type: ignore[union-attr]
                result.origin.first = Unchanged(tensors[rule.terms[0]])
        if now:
            storing.follow(now, numbered)
        return result

    def attach(self, result: Activation, out: Tensor) -> None:
        """After the operator, and any new version that it has given `out`."""
        memory = self.memories.of(out)
        memory.add(result)
        origin = result.origin
        # An operand that is much smaller than the result is kept alive, to be packed instead.
        if (
            origin
            and origin.first
            and 2 * origin.operands[0][0].layout.numel <= result.layout.numel
        ):
            memory.keeps_alive += (alias := origin.first().detach(),)  # type: ignore[union-attr]
            origin.first = Unchanged(alias)


def _detached(
    rule: Rule,
    index: int,
    tensors: Tensors,
    reads: list[Kept | None],
    saved: Sequence[Tensor | None],
) -> Sequence[Tensor | None]:
    """Keeps an exact read's values but not the tensor, which would seem to be watched."""
    if reads[index] is not None:
        return saved
    x = tensors[rule.reads[index].operand]
    kept = reads[index] = Kept(None, None, lazy_zeros_behind(x))
    kept.original = Original.of(x.detach())
    return [None if place == index else each for place, each in enumerate(saved)]


def _is_storable(out: Tensor, rule: Rule) -> bool:
    return is_ordinary(out) and out.device == rule.operands[0].device
