"""Runs one operator that has a rule: checks its guard, then carries out its prepared action."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from actnn._torch.compiler import hint
from actnn._torch.dispatch import ORDINARY_TYPES, is_ordinary
from actnn.codec.geometry import geometry_of
from actnn.codec.layout import DTYPES
from actnn.plan.actions import DEFERRED, EXACT, HELD_ANYWAY, LOSSY, Action, Keep, Result
from actnn.rules import styles
from actnn.rules.rule import Operand, Pieces, Rule, Setting
from actnn.run import deferred, function
from actnn.run.activations import Activation, Memories, Origin
from actnn.run.deferred import Deferred, Unchanged
from actnn.run.exact import ExactTensors, plain_of
from actnn.run.fills import FillTracker
from actnn.run.nodes import Nodes
from actnn.run.signatures import UnusualTensorError, signature_of
from actnn.run.step import Scope, Step
from actnn.run.storing import Storing, copy_of, follow, pack_pieces
from actnn.run.tapes import Cursor
from actnn.run.usage import Row
from actnn.run.weights import is_parameter, role_of
from actnn.saved.buffers import Saved
from actnn.saved.reading import Holdings, Kept, history_of
from actnn.saved.sources import Codes, Constant, Fused, Original, is_aligned
from actnn.tape import LEAST_ELEMENTS, RESULT, Fills, Role, Value

_ACTIVATION, _NO_FILLS = Role.ACTIVATION, Fills.NO
_PARAMETER, _UNFOLLOWED = tuple(Value(-1, Role.PARAMETER)), tuple(Value(-1))
_MOST_DEFERRED = 8  # behind one value

Views = list[Any]  # a `View` for each operand that is followed, else None


def _without_graph(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    with torch.no_grad():
        return func(*args, **kwargs)


def _without_hooks(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """They would offload what is about to be dropped."""
    with saved_tensors_hooks(Tensor.detach, Tensor.detach):
        return func(*args, **kwargs)


class Executor:
    """All that is known of the tensors of one thread's forward pass."""

    def __init__(self) -> None:
        self.memories, self.fills = Memories(), FillTracker()
        self.cursor, self.nodes = Cursor(), Nodes()
        self.exact = ExactTensors(self.memories, self.cursor.start)
        self.deferred: list[Deferred] = []

    def close(self) -> None:
        """What no operator has released stays exact. From now on only the graph holds anything."""
        for each in self.deferred:
            if each.square is None:  # a result: what is done to it outside cannot be seen
                each.restore()
            if (x := each.exact()) is not None:
                self.exact.count(each.step, each.row, x)
        self.forget()

    def forget(self) -> None:
        self.deferred.clear()
        self.memories.clear()
        self.fills.clear()
        self.cursor.start()

    def start_block(self, inputs: Sequence[Any]) -> None:
        """A new tape, unless the block may yet store an input by what it was made of."""
        for x in inputs:
            if type(x) is Tensor and is_ordinary(x) and (memory := self.memories.known(x)):
                if any(each.origin for each in memory.activations):
                    return
        self.cursor.start()

    # ---- The guard

    def look_up(self, rule: Rule, tensors: Sequence[Tensor], step: Step) -> tuple[Views, Action]:
        """Finds the value behind each operand, and moves the cursor on."""
        cursor, memories, fills = self.cursor, self.memories, self.fills
        if cursor.tapes is not step.tapes:
            cursor.start(step.tapes)
        numbered, views, guard = cursor.activations, [], [rule.number]
        for operand in rule.operands:
            if not operand.is_followed:
                views.append(None)
                guard.append(_PARAMETER if operand.is_parameter else _UNFOLLOWED)
                continue
            x = tensors[operand.position]
            geometry = operand.geometry
            if offset := x.storage_offset():
                geometry = geometry.at(offset)
            memory = memories.of(x)
            known = memory.activations
            if known and known[0].placement is geometry and known[0].dtype is operand.dtype:
                view = known[0], geometry.within_copy
            elif not (known and (view := memory.find(geometry, operand.dtype))):  # type: ignore[assignment]
                if not is_ordinary(x):
                    raise UnusualTensorError
                activation = Activation(geometry.without_repeats, operand.dtype)
                view = memory.add(activation), geometry.within_copy
            views.append(view)
            activation, geometry = view
            if (number := activation.number - cursor.offset) < 0:
                number = len(numbered)
                activation.number = cursor.offset + number
                numbered.append(activation)
            role = _ACTIVATION
            if operand.needs_role and (not activation.is_no_weight or x.is_leaf):
                role = role_of(x)
                activation.is_no_weight |= role is _ACTIVATION and not x.is_leaf
            guard.append(
                (
                    number,
                    role,
                    activation.stored,
                    geometry is activation.layout or geometry.is_like(activation.layout),
                    memory.kept is not None and memory.is_kept(),
                    fills.of(x) if fills else _NO_FILLS,
                    operand.must_isolate is not None
                    and activation.is_isolated(operand.must_isolate),
                    activation.origin is not None and self._has_operand(activation.origin),
                )
            )
        return views, cursor.advance(rule, tuple(guard))

    def _has_operand(self, origin: Origin) -> bool:
        """Whether the operand of a recipe may be packed, and still holds what it held then."""
        x = origin.first() if origin.first else None
        if x is None:
            return False
        operand, memory = origin.operands[0][0], self.memories.of(x)
        if operand not in memory.activations or memory.is_kept() or self.fills.of(x) == Fills.YES:
            return False
        assert isinstance(operand, Activation)
        is_large = operand.layout.numel >= LEAST_ELEMENTS and not operand.placement.overlaps
        return bool(is_large and operand.placement.can_view(x) and role_of(x) is _ACTIVATION)

    # ---- The action

    def note_result(
        self,
        rule: Rule,
        planned: Result,
        step: Step,
        views: Views,
        out: Any,
        tensors: Sequence[Tensor],
    ) -> None:
        """After an operator that keeps PyTorch's node has given `out`."""
        if result := self._derive(rule, planned, step, views, out, tensors, (), ()):
            self._attach(result, out)

    def run_replaced(
        self,
        rule: Rule,
        scope: Scope,
        views: Views,
        action: Action,
        call: tuple[Any, Sequence[Any], dict[str, Any]],
        tensors: Sequence[Tensor],
    ) -> tuple[Any, bool]:
        """The result, and whether our Function has taken the place of PyTorch's node."""
        step, (func, args, kwargs) = scope.step, call
        reads: list[Kept | None] = []
        rows: list[Row] = []
        module, extras, others = scope.locate()[0], (), ()
        if rule.in_place:  # what it overwrites must be stored first
            self._read_all(rule, action, step, module, views, tensors, (), reads, rows)
            run = partial(_without_graph, *call)
        elif rule.setting.has_hooks:
            run = partial(_without_hooks, *call)
        else:
            run = partial(func, *args, **kwargs)
        if rule.forward is None:
            out = run()
        else:
            out, extras = rule.forward(run, tensors)  # type: ignore[assignment]
            if extras is None:
                self.cursor.start()
                return out, False
            if type(out) is tuple:
                out, *others = out  # type: ignore[assignment]
        if rule.plain is None:
            rule.plain = plain_of(self.nodes.of_operator(out), tensors, out)
        if not rule.in_place:
            self._read_all(rule, action, step, module, views, tensors, extras, reads, rows)
        reads_result = bool(rule.reads) and rule.reads[0].operand == RESULT
        if not rows and (reads_result or EXACT not in [keep.how for keep in action.keeps]):
            shape = tensors[rule.inputs[0] or 0].shape if rule.own[0] == "packed" else out.shape
            rows.append(step.usage.add_row(module, rule.name, shape, *rule.own))
        held = extras and self._hold_extras(rule, step, extras, rows[0] if rows else None)
        result = None
        if action.result is not None:
            result = self._derive(rule, action.result, step, views, out, tensors, extras, held)
        if reads_result:
            self._read_result(rule, action.keeps[0], step, result, out, tensors, reads, rows[0])
        holdings, exact = Holdings(reads, held), []
        for read, kept in zip(rule.reads, reads, strict=True):
            exact.append(tensors[read.operand] if kept is None else None)
        inputs = [None if at is None else tensors[at] for at in rule.inputs]
        out = function.apply((out, rule, step, holdings, exact), *inputs)
        if rule.has_exact_zeros or rule.may_read_result:
            result = result or Activation(geometry_of(out), out.dtype)
            result.zeros = held[0] if rule.has_exact_zeros else None
            if rule.may_read_result and rows[0].kept in ("mask", "packed"):
                result.maker = None if rule.setting.has_hooks else (weakref.ref(holdings), rows[0])
        if result is not None:
            result.is_no_weight = True
            self._attach(result, out)
        if rule.reads and action.keeps[0].how is DEFERRED:
            self._follow_deferred(out, inputs[0], reads_result, result)
        self._count(rule, action, step, module, views, out, tensors, reads, rows)
        return (out, *others) if others else out, True

    def _read_all(
        self,
        rule: Rule,
        action: Action,
        step: Step,
        module: str,
        views: Views,
        tensors: Sequence[Tensor],
        extras: Sequence[Any],
        reads: list[Kept | None],
        rows: list[Row],
    ) -> None:
        """Appends to `reads` what backward will read, with None for what autograd is to save."""
        for index, keep in enumerate(action.keeps):
            at = rule.reads[index].operand
            if keep.how is HELD_ANYWAY or at == RESULT:
                reads.append(None)
                continue
            x = tensors[at]
            if keep.how is EXACT:
                reads.append(None)
                if self._needs_copy(rule, at, x):
                    bits = 8 * x.element_size()
                    row = step.usage.add_row(module, rule.name, x.shape, "exact", bits, keep.reason)
                    reads[-1] = Kept(*copy_of(x, self.memories, step, row), None)
                    rows.append(row)
                continue
            rows.append(row := step.usage.add_row(module, rule.name, x.shape, "shared"))
            if keep.how is DEFERRED:
                reads.append(self._defer(x, rule.readers[index].style, row, step, history_of(x)))
            else:
                reads.append(self._read(rule, index, keep, step, row, views, tensors, extras))

    @staticmethod
    def _needs_copy(rule: Rule, position: int, x: Tensor) -> bool:
        """PyTorch would not keep this constant, so the program is free to overwrite it."""
        operand = rule.operands[position]
        if operand.requires_grad or operand.is_sparse or rule.in_place or rule.plain is None:
            return False
        if position in rule.plain.operands or is_parameter(x):
            return False
        return geometry_of(x).without_repeats.can_view(x)

    def _read(
        self,
        rule: Rule,
        index: int,
        keep: Keep,
        step: Step,
        row: Row,
        views: Views,
        tensors: Sequence[Tensor],
        extras: Sequence[Any],
    ) -> Kept:
        at = rule.reads[index].operand
        x, kind = tensors[at], rule.kind
        if keep.how is not LOSSY:
            storing = Storing(step, row, kind, rule.readers[index], tensors, extras)
            return Kept(*storing.project(x, views[at]), history_of(x))
        if keep.first:
            storing = Storing(step, row, kind, rule.readers[index], tensors, extras)
            numbered = self.cursor.activations
            views[at] = storing.run(keep.first, x, views[at], numbered, self.memories)
        activation, geometry = views[at]
        source = activation.source
        is_direct = isinstance(source, Codes)
        if not (is_direct or row.entries):
            row.kept = "derived"
        # PyTorch's own node would not have minded a later write to the original.
        pins = not is_direct or rule.setting.has_hooks or at not in rule.plain.operands  # type: ignore[union-attr]
        for entry in source.entries:
            entry.is_pinned |= pins
            if kind > entry.size.kind:
                entry.note_reader(kind)
        return Kept(source, geometry, history_of(x))

    def _read_result(
        self,
        rule: Rule,
        keep: Keep,
        step: Step,
        result: Activation | None,
        out: Tensor,
        tensors: Sequence[Tensor],
        reads: list[Kept | None],
        row: Row,
    ) -> None:
        if keep.how is DEFERRED:
            reader = rule.readers[0]
            style = reader.masked_style if self.fills.of(tensors[0]) else None
            reads[0] = self._defer(out, style or reader.style, row, step, None)
            return
        assert result is not None
        assert result.source is not None
        reads[0], row.kept = Kept(result.source, result.layout, None), "derived"
        for entry in result.source.entries:
            entry.is_pinned = True
            entry.note_reader(rule.kind)

    @staticmethod
    def _hold_extras(rule: Rule, step: Step, extras: Sequence[Any], row: Row | None) -> list[Any]:
        held = []
        for each in extras:
            if isinstance(each, Tensor):
                step.hold(each := Saved(each), row)
            elif type(each) is Pieces and row is not None:
                each = pack_pieces(step, row, rule.kind, each)
            held.append(each)
        return held

    def _count(
        self,
        rule: Rule,
        action: Action,
        step: Step,
        module: str,
        views: Views,
        out: Tensor,
        tensors: Sequence[Tensor],
        reads: Sequence[Kept | None],
        rows: list[Row],
    ) -> None:
        """Last, because a tensor that is kept exact can take the place of what was stored."""
        assert rule.plain is not None
        operands, has_result, before = rule.plain
        for at in operands:
            if not rule.operands[at].is_parameter:
                before += self.exact.plain_bytes(tensors[at])
        if has_result:
            before += self.exact.plain_bytes(out)
        for index, keep in enumerate(action.keeps):
            if keep.how is EXACT and reads[index] is None:
                x = tensors[rule.reads[index].operand]
                if row := self.exact.add(step, module, rule.name, x, keep.reason, False):
                    rows.append(row)
        if not rows:
            rows.append(step.usage.add_row(module, rule.name, out.shape, *rule.own))
        rows[0].bytes_before += before

    # ---- The result

    def _derive(
        self,
        rule: Rule,
        planned: Result,
        step: Step,
        views: Views,
        out: Any,
        tensors: Sequence[Tensor],
        extras: Sequence[Any],
        held: Sequence[Any],
    ) -> Activation | None:
        """The result's activation, with its source or with what it may later be derived from."""
        derivation, recipe, numbered = rule.derivation, rule.recipe, self.cursor.activations
        assert derivation is not None
        assert recipe is not None
        is_usual = type(out) in ORDINARY_TYPES and out.layout is torch.strided
        if not (is_usual and out.dtype in DTYPES and out.device == rule.operands[0].device):
            return None
        placement = geometry_of(out)
        if rule.result_layout is not None:
            if not (placement.is_contiguous and placement.offset == 0):
                return None
            placement = rule.result_layout
        result = numbered[-1] = Activation(placement, out.dtype)
        result.number = self.cursor.offset + len(numbered) - 1
        if planned.unpacks_affine:
            root, geometry = views[derivation.terms[0].operand]
            source = root.source
            is_whole = is_aligned((source, geometry), result.layout, result.dtype)
            if is_whole and isinstance(source, Codes) and source.scheme.affine_channels:
                result.source, result.stored = Fused(source, True), planned.now.stored  # type: ignore[union-attr]
                return result
        if planned.copies:
            operands = []
            for term, is_copied in zip(derivation.terms, planned.copies, strict=True):
                at = term.operand
                operands.append(
                    copy_of(tensors[at], self.memories, step, None) if is_copied else views[at]
                )
            for x in rule.constants(tensors, extras) if rule.constants else ():
                step.hold(constant := Constant(x), None)
                operands.append((constant, constant.layout))
            first = None
            if planned.now is None and derivation.packs_operand:
                first = Unchanged(tensors[derivation.terms[0].operand])
            mask = held[0] if rule.takes_mask else None
            result.origin = Origin(recipe, operands, mask, first, rule.dim)
        if planned.now is not None:
            follow(planned.now, numbered)
        return result

    def _attach(self, result: Activation, out: Tensor) -> None:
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
            result.origin = origin._replace(first=Unchanged(alias))

    # ---- Tensors that stay exact until noise in them is known to be safe

    def _defer(
        self, x: Tensor, style: styles.Style, row: Row, step: Step, history: Tensor | None
    ) -> Kept:
        kept = Kept(None, geometry_of(x), history)
        kept.original = Original.of(x.detach())
        row.kept, row.bits, row.reason = "exact", 8 * x.element_size(), deferred.REASON
        self.deferred.append(Deferred(kept, style, row, step))
        return kept

    def _follow_deferred(
        self, out: Tensor, x: Tensor, is_result: bool, result: Activation | None
    ) -> None:
        latest = self.deferred[-1]
        latest.original = Unchanged(out if is_result else x)
        latest.square = None if is_result else weakref.ref(result or latest)
        self.memories.of(out).deferred = (latest,)

    def _deferred_behind(self, tensors: Sequence[Tensor]) -> list[Deferred]:
        found: list[Deferred] = []
        for x in tensors:
            if x.layout is torch.strided and (memory := self.memories.known(x)):
                found += memory.deferred
        return found

    def pass_deferred_on(self, tensors: Sequence[Tensor], out: Any) -> None:
        """Whatever divides by an elementwise result may in effect divide by its operands."""
        if (behind := self._deferred_behind(tensors)) and isinstance(out, Tensor):
            memory, storage = self.memories.of(out), out.untyped_storage()
            waiting = filter(Deferred.may_change, dict.fromkeys([*behind, *memory.deferred]))
            memory.deferred = tuple(waiting)[-_MOST_DEFERRED:]
            memory.keeps_alive += tuple(
                x
                for x in (each.original() for each in memory.deferred)
                if x is not None
                and hint(x.numel()) == hint(out.numel())
                and x.untyped_storage() is not storage
            )

    def release_deferred(self, rule: Rule, tensors: Sequence[Tensor]) -> None:
        """Before an operator whose backward does not divide by its operands."""
        if rule.reduced is None:
            for each in self._deferred_behind([tensors[at] for at in rule.released]):
                self._release(each, None)
        elif behind := self._deferred_behind(tensors[:1]):
            x, square = tensors[0], behind[0].square and behind[0].square()
            view = self.memories.of(x).find(geometry_of(x), x.dtype)
            if view is not None and view[0] is square and view[1].is_like(square.layout):
                self._release(behind[0], rule.reduced or None)

    def _release(self, each: Deferred, dims: tuple[int, ...] | None) -> None:
        if (x := each.exact()) is not None:
            row = each.row
            before, (row.kept, row.bits, row.reason) = (
                (row.kept, row.bits, row.reason),
                ("shared", 0, ""),
            )
            kept, _ = self.keep(each.step, row, x, _read_released, each.style, dims)
            if kept is None:
                row.kept, row.bits, row.reason = before
            else:
                each.release(kept)

    # ---- For readers that are no operator of ours

    def keep_for_others(
        self,
        step: Step,
        module: str,
        name: str,
        x: Tensor,
        fill_in: Callable[..., None],
        extras: Sequence[Any] = (),
    ) -> tuple[Kept | None, str]:
        """`keep`, with a row of its own."""

        def new_row() -> Row:
            row = step.usage.add_row(module, name, x.shape, "shared")
            row.bytes_before = self.exact.plain_bytes(x)
            return row

        return self.keep(step, new_row, x, fill_in, extras=extras)

    def keep(
        self,
        step: Step,
        row: Row | Callable[[], Row],
        x: Tensor,
        fill_in: Callable[..., None],
        *parameters: Hashable,
        extras: Sequence[Any] = (),
    ) -> tuple[Kept | None, str]:
        """Stores `x` for the one read that `fill_in(rule, operand, *parameters)` declares.

        If it must stay exact, there is a reason instead. A row may be made only when needed.
        """
        parts, tensors = [fill_in, parameters], []
        signature_of([x], parts, tensors)
        signature = None if step.is_traced else tuple(parts)
        if (rule := step.tapes.rules.get(signature)) is None:
            setting = Setting(False, False, step.is_traced, 0)
            rule = Rule(fill_in, [operand := Operand(0, x)], setting)
            fill_in(rule, operand, *parameters)
            rule.replace(lambda *_: (), operand)
            rule.operator = rule.described()
            step.tapes.add_rule(signature, rule)
        views, action = self.look_up(rule, tensors, step)
        if action.left_because or (keep := action.keeps[0]).how is not LOSSY:
            return None, action.left_because or keep.reason
        row = row if isinstance(row, Row) else row()
        return self._read(rule, 0, keep, step, row, views, tensors, extras), ""


def _read_released(rule: Rule, x: Operand, style: styles.Style, dims: Sequence[int] | None) -> None:
    rule.plain_keeps()
    rule.lossy(x, style if dims is None else styles.normalized_rows(x.geometry, dims))
