"""Puts codes, masks or formulas in place of the tensors that one autograd node has saved."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch import autograd
from actnn._torch.dispatch import is_ordinary, parts_of
from actnn._torch.operators import describe
from actnn.codec import masks
from actnn.codec.format import NO_VECTORS
from actnn.codec.layout import DTYPES, copied, flat, is_dense
from actnn.eager import derivations
from actnn.eager.functions import BatchNorm, Convolution, Linear
from actnn.eager.nodes import MAGNIFIED, Origin, SavingNode, dims_of
from actnn.eager.saved import AttentionAgain, Held, SavedTensor, decoded
from actnn.graph import Spec
from actnn.logits import LazyLogits
from actnn.plan.entry import Entry, Size
from actnn.rules import hazards
from actnn.rules.hazards import Suspicion
from actnn.rules.operators import blank
from actnn.rules.pooling import GEOMETRY, Pooling
from actnn.rules.styles import scheme_for, with_options
from actnn.rules.table import (
    ATTENTION,
    LEAST_ELEMENTS,
    Kind,
    Rule,
    Style,
    bounds_for,
    linear_part,
    rule_for,
    unread_operands,
)
from actnn.runtime.offers import Offer
from actnn.runtime.storages import notes_of
from actnn.runtime.usage import Row
from actnn.runtime.weights import is_held_anyway, is_weight

if TYPE_CHECKING:
    from actnn.eager.keeper import Keeper

_OF_A_FUNCTION = Rule(("lossy",), kind=Kind.CURVED)  # what it does with the values is not known
# Their backward takes the exponential of this tensor, so what is packed is that: probabilities.
_LOGARITHMS = {"_log_softmax": "result", "logsumexp": "self"}
_PROBABILITIES = Rule(kind=Kind.UNEVEN, style=Style.PROBABILITIES)
Load = Callable[[], Tensor]


class NodeKeeper(SavingNode):
    """Replaces what its rule allows, and adds a row to the report for each tensor."""

    def __init__(self, keeper: Keeper, node: Node, origin: Origin) -> None:
        module, self._excluded = keeper.locate()
        super().__init__(keeper.step, node, origin, module)
        self._keeper = keeper
        self._entries: list[Entry] = []
        self._loads: dict[str, Load] = {}

    def run(self, why_exact: str = "") -> None:
        node, function, slots = self._node, self._function, autograd.saved_slots(self._node)
        self._excluded = self._excluded or why_exact
        # Neither other people's Functions nor a checkpoint's hooks may run twice.
        is_repeatable = (function is None or bool(self.operator)) and not any(
            autograd.is_hooked(x) for _, x in slots
        )
        names = getattr(node, "actnn_saved", getattr(function, "SAVED", [x for x, _ in slots]))
        found = [
            (name, slot, autograd.tensor_in(slot))
            for name, (_, slot) in zip(names, slots, strict=False)
        ]
        if saved := [(name, slot, x) for name, slot, x in found if x is not None]:
            self._tensors = {name: x for name, _, x in saved}
            is_foreign = function is not None and not self.operator
            self._label = function.__name__ if is_foreign else self._origin.label or self.operator
            self._rule = _OF_A_FUNCTION if hasattr(node, "actnn_saved") else rule_for(self.operator)
            if self._rule is ATTENTION and not self._excluded:
                self._keep_attention()
            for name, slot, x in saved:
                self._keep(name, slot, x)
        if self._loads or self.operator == "relu" or self._step.notices_all:
            entries = dict.fromkeys(self._entries)
            self._step.notice(node, entries if is_repeatable else None, bool(entries))

    def _keep(self, name: str, slot: Any, x: Tensor) -> None:
        reason = ""
        if self.operator == "relu" and self._function:
            self._add_row(vars(self._node).pop("result"), self._step.holder, "mask", 1, x.nbytes)
            self._offer_through(x, 1.0)
        elif name in self._loads:
            pass
        elif not is_ordinary(x):
            kind = (
                "nested" if x.is_nested else "a subclass" if x.layout is torch.strided else "sparse"
            )
            nbytes = sum(part.nbytes for part in parts_of(x))
            row = Row(
                self._module, self._label, (), "exact", 8 * x.element_size(), nbytes, nbytes, kind
            )
            if (
                not isinstance(x, torch.nn.Parameter)
                and not hasattr(x, "to_local")
                and type(x) is not LazyLogits
            ):
                self._step.usage.add(self._step.holder, nbytes, [row].__iter__)
        elif is_held_anyway(x):
            pass
        elif isinstance(found := self._excluded or self._replacement(name, x), str):
            reason = found
        else:
            self._loads[name] = found
        if load := self._loads.pop(name, None) if name == "lossy" else self._loads.get(name):
            autograd.replace_saved(slot, SavedTensor(load, x.device), SavedTensor.load)
        elif self._origin.hooks:
            pack, unpack = self._origin.hooks
            autograd.replace_saved(
                slot, self._step.repeatable(partial(unpack, pack(x))), lambda get: get()
            )
        if reason:
            self._add_row(
                x,
                self._step.holder,
                "exact",
                8 * x.element_size(),
                x.untyped_storage().nbytes(),
                reason,
            )

    def _add_row(
        self,
        x: Tensor,
        holder: object,
        kept: str,
        bits: int,
        nbytes: int,
        reason: str = "",
        entry: Entry | None = None,
    ) -> None:
        notes, before = notes_of(x), x.untyped_storage().nbytes()
        row = Row(
            self._module,
            self._label,
            tuple(x.shape),
            kept,
            bits,
            before,
            nbytes,
            reason,
            entry,
            notes,
        )
        is_counted = kept == "exact" and notes.counted_by is self._step.usage.token
        if kept == "exact":
            notes.counted_by = self._step.usage.token
        self._step.usage.add(holder, 0 if is_counted else nbytes, [row].__iter__)

    def _hold(
        self,
        x: Tensor,
        buffer: Tensor,
        kept: str,
        bits: int,
        entry: Entry | None = None,
        is_shared: bool = False,
    ) -> Held:
        held = Held(buffer, self._step, self._origin.hooks)
        self._add_row(
            x,
            held,
            "shared" if is_shared else kept,
            bits,
            0 if is_shared else buffer.nbytes,
            entry=entry,
        )
        return held

    def _replacement(self, name: str, x: Tensor) -> Load | str:
        """Return how to make the tensor again from less, or the reason why it stays."""
        rule, spec, operator = self._rule, Spec.of(x), self.operator
        if x.numel() < LEAST_ELEMENTS:
            return "small"
        weight = self._tensors.get("weight")
        trains_weight = weight is not None and weight.requires_grad
        unread = unread_operands(operator, self._argument("training", True), trains_weight)
        if name in unread or (name == "other" and self._is_fixed_sparse_product()):
            self._add_row(x, self._step.holder, "nothing", 0, 0)
            return partial(blank, *spec.compacted({}))
        if operator.startswith("max_pool") and name == "result1":
            return self._positions(x)
        if x.dtype not in (*DTYPES, torch.bool):
            return "float64" if x.dtype.is_floating_point else "not floating point"
        if is_dense(x) and (mask := self._mask(name, x)):
            return mask
        if x.dtype is torch.bool:
            return "not floating point"
        if _LOGARITHMS.get(operator) == name:
            return self._why_not_packed(name, x, _PROBABILITIES) or self._logarithms(x)
        if rule is None:
            return "saved exact by its Function" if self._function else "no rule"
        is_result = name == "result" and "output" in rule.reads
        if not (is_result or name in rule.reads) or rule is ATTENTION:
            return "statistics" if rule.style is Style.NORM else "its reader needs it exact"
        if rule.style is Style.PROBABILITIES and "attention" not in self._origin.label:
            return MAGNIFIED
        if is_result and not rule.is_result_packable:
            return self._derived_result(x)
        return self._why_not_packed(name, x, rule) or self._derived(x) or self._pack(x, rule)

    def _mask(self, name: str, x: Tensor) -> Load | None:
        layout, rate = (x.shape, x.stride(), x.dtype), self._origin.drop_rate
        bounds = None if self._function else linear_part(self.operator, self._argument)
        if x.dtype is torch.bool:
            held = self._hold(x, bits := masks.from_bools(x), "mask", 1)
            if rate is not None and rate < 1:
                self._offer_through(bits, 1 / (1 - rate), x)
            return lambda: masks.unpacked(held.get(), *layout)
        if rate is not None and rate < 1 and name == "other" and not x.requires_grad:
            held = self._hold(x, bits := masks.between(x, 0.0), "mask", 1)
            self._offer_through(bits, 1 / (1 - rate), x)
            return lambda: masks.unpacked(held.get(), *layout).div_(1 - rate)
        if bounds is None or (name == "result" and self._step.controller.is_exact):
            return None
        low, high, _ = bounds  # any value on the same side of the bounds gives the same gradient
        held, inside = (
            self._hold(x, masks.between(x.detach(), low, high), "mask", 1),
            (low + high) / 2 if high == high else abs(low) * 2 + 1,
        )
        return lambda: (
            masks.unpacked(held.get(), *layout)
            .mul_(inside - low + abs(low) + 1)
            .add_(low - abs(low) - 1)
        )

    def _offer_through(self, mask: Tensor, factor: float, like: Tensor | None = None) -> None:
        """Pass on an offer through a mask, whose bits are in the memory order of `like`."""
        result, offer = self._origin.result, self._origin.offer
        if offer and result is not None and not self._origin.hooks:
            layouts = result.stride(), (result if like is None else like).stride()
            if {*layouts} == {offer.strides}:
                self._keeper.offers.append(derivations.through_mask(result, offer, mask, factor))

    def _derived(self, x: Tensor) -> Load | None:
        """Return how a layer's input follows from what earlier nodes keep, if it does."""
        is_layer = self._function in (Linear, Convolution) and self._step.settings.project is None
        if not (is_layer and is_dense(x) and (offer := Offer.of(x))):
            return None
        self._entries += offer.entries
        self._add_row(x, self._step.holder, "derived", 0, 0)
        return partial(derivations.derived, self._step, offer, Spec.of(x))

    def _positions(self, indices: Tensor) -> Load | str:
        rank, pooled = int(self.operator[len("max_pool")]), self._tensors["self"].shape
        pooling = Pooling.of(rank, {name: self._argument(name) for name in GEOMETRY})
        if pooling is None or not (
            indices.is_contiguous() or indices.movedim(-rank - 1, -1).is_contiguous()
        ):
            return "not floating point"
        held = self._hold(indices, pooling.pack(indices, pooled), "positions", pooling.bits)
        layout = indices.shape, indices.stride()
        return lambda: pooling.unpack(held.get(), pooled, *layout)

    def _derived_result(self, result: Tensor) -> Load | str:
        x, function = next(iter(self._origin.operands), None), getattr(torch, self.operator)
        is_whole_call = (
            self._origin.label == self.operator and x is not None and x.dtype is result.dtype
        )
        if x is None or not is_whole_call or not is_ordinary(x) or self._step.controller.is_exact:
            return "its reader needs it exact"
        load = self._pack(x, Rule(kind=Kind.CURVED), result)
        return lambda: function(load())

    def _logarithms(self, x: Tensor) -> Load | str:
        """Each row's largest probability stays exact, or it would set the range of its group."""
        if len(dims := dims_of(self._node)) != 1:
            return "no rule"
        dim, dtype = dims[0], x.dtype
        shift: Tensor | float = 0.0
        if self.operator == "logsumexp":
            shift = self._tensors["result"].detach().view(x.narrow(dim, 0, 1).shape)
        largest, place = x.detach().max(dim, keepdim=True)
        load = self._pack(
            (x.detach().float() - shift).exp_().scatter_(dim, place, 0), _PROBABILITIES, x
        )
        return lambda: (
            load().clamp_min_(0).log_().add_(shift).to(dtype).scatter_(dim, place, largest)
        )

    def _pack(
        self,
        x: Tensor,
        rule: Rule,
        counted: Tensor | None = None,
        suspicions: list[Suspicion] | None = None,
    ) -> Load:
        factors = self._tensors.values() if self.operator == "mul" else [x]
        exponentials = [each for each in factors if self._keeper.has_exponential(each.grad_fn)]
        step, settings, view, x = self._step, self._step.settings, Spec.of(x), x.detach()
        counted, projection = x if counted is None else counted, None
        if settings.project is not None and self.operator == "mm" and self._function:
            projection, x = self._keeper.projected(x, settings.project)
            view = Spec.of(x)
        if rule.style is Style.NORM and "batch" not in self.operator:
            x = x.contiguous()  # so that its statistics go by rows
        elif not is_dense(x):
            x = x[tuple(slice(None if stride else 1) for stride in x.stride())]
            x = (
                x.contiguous()
                if rule.style is Style.NORM
                else copied(x, *Spec.of(x).compacted({})[:3])
            )
        layout = Spec.of(x)
        statistics, vectors = (
            self._statistics(x) if rule.style is Style.NORM else (None, NO_VECTORS)
        )
        scheme = with_options(
            scheme_for(rule.style, layout, statistics),
            layout,
            settings.group_size,
            settings.rounding,
        )
        if rule.kind is Kind.CURVED and not self._function:
            scheme = scheme._replace(bounds=bounds_for(self.operator, self._argument))
        if suspicions is None:
            # What a hand-written norm reads is scaled row by row, as a product's operands are.
            is_of_norm = self.is_square() or self._is_scaled()
            is_elementwise = not (rule.is_product or is_of_norm) and rule.style is Style.BY_RANK
            is_checked = is_elementwise and step.runs_checks(x.device)
            suspicions = [hazards.outliers(x)] if is_checked else []
            if exponentials and step.runs_checks(x.device):
                suspicions += (hazards.wide_range(each.detach()) for each in exponentials)
        key, size = (
            self._keeper.key_for(self._module, self._label),
            Size(x.numel(), x.element_size(), rule.kind),
        )
        packed = step.pack(
            flat(x), scheme, key, size, suspicions, vectors if statistics else NO_VECTORS, True
        )
        held = self._hold(
            counted, packed.buffer, "packed", packed.entry.bits, packed.entry, packed.is_shared
        )
        self._entries.append(packed.entry)
        if (
            self._function is BatchNorm
            and statistics
            and (result := self._origin.result) is not None
        ):
            is_free = Offer.may_be_made(step) and not self._origin.hooks
            if is_free and result.stride() == x.stride():
                affine = self._tensors.get("weight"), vars(self._node).pop("bias")
                offer = derivations.of_batch_norm(result, packed, [*vectors, *affine])
                self._keeper.offers.append(offer)
        load = partial(decoded, step, held, packed.format, packed.entry, layout, view)
        return (lambda: projection.up(load())) if projection else load

    def _keep_attention(self) -> None:
        op, tensors = getattr(torch.ops.aten, self.operator).default, self._tensors
        names = [
            *ATTENTION.reads,
            "output",
            "logsumexp" if "logsumexp" in tensors else "log_sumexp",
        ]
        given = [tensors.get(name) for name in names]
        if (
            self._argument("dropout_p")
            or self._step.controller.is_exact
            or any(x is None or not is_ordinary(x) for x in given)
        ):
            return
        query, key, value = operands = [tensors[name] for name in ATTENTION.reads]
        if any(x.dtype not in DTYPES or x.numel() < LEAST_ELEMENTS for x in operands):
            return
        suspicions = []
        if self._step.runs_checks(query.device):
            scale = self._argument("scale")
            suspicions.append(hazards.large_products(query.detach(), key.detach(), scale))
        loads = [
            x.detach
            if is_weight(x)
            else self._pack(x, ATTENTION, None, [] if x is value else suspicions)
            for x in operands
        ]
        options: Mapping[str, Any] = {
            name: tensors[name].detach()
            if name in tensors
            else self._argument(
                name, name == "compute_log_sumexp" or describe(op).defaults.get(name)
            )
            for name in describe(op).names[3:]
        }
        again = AttentionAgain(op, loads, dict(options))
        self._loads |= {name: partial(again.take, at) for at, name in enumerate(names)}
        self._add_row(tensors["output"], self._step.holder, "derived", 0, 0)
