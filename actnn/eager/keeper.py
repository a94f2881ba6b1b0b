"""Looks into each new autograd node, and packs what its rule allows of the tensors it has saved."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from actnn._torch import autograd
from actnn._torch.autograd import Hooks, function_of, next_node_number, node_number, saved_argument
from actnn._torch.dispatch import is_ordinary, parts_of
from actnn._torch.modules import forward_modules, running_weights
from actnn._torch.operators import describe
from actnn.codec import masks
from actnn.codec.format import NO_VECTORS
from actnn.codec.layout import DTYPES, copied, flat, is_dense
from actnn.codec.projection import Projection
from actnn.eager import derivations
from actnn.eager.functions import BatchNorm, Convolution, Linear
from actnn.eager.saved import AttentionAgain, Held, SavedTensor, decoded
from actnn.graph import Spec
from actnn.logits import LazyLogits
from actnn.plan.entry import Entry, Size
from actnn.rules import hazards
from actnn.rules.conditioning import LEAST_SAMPLE, is_by_long_rows
from actnn.rules.hazards import Suspicion
from actnn.rules.operators import blank
from actnn.rules.pooling import GEOMETRY, Pooling
from actnn.rules.styles import Statistics, scheme_for, with_options
from actnn.rules.table import (
    ATTENTION,
    LEAST_ELEMENTS,
    Kind,
    Rule,
    Style,
    bounds_for,
    has_smooth_slope,
    linear_part,
    rule_for,
    unread_operands,
)
from actnn.runtime.derivatives import Taker
from actnn.runtime.offers import Offer
from actnn.runtime.step import Step
from actnn.runtime.storages import elements_key, notes_of
from actnn.runtime.usage import Row
from actnn.runtime.weights import is_held_anyway, is_weight

_MOST_TURNS = 256  # in one module; later ones, as of a long loop, share a name
_OF_A_FUNCTION = Rule(("lossy",), kind=Kind.CURVED)  # what it does with the values is not known
# Their backward takes the exponential of this tensor, so what is packed is that: probabilities.
_LOGARITHMS = {"_log_softmax": "result", "logsumexp": "self"}
_PROBABILITIES = Rule(kind=Kind.UNEVEN, style=Style.PROBABILITIES)
_MAGNIFIED = "a later operator could magnify its noise"
Load = Callable[[], Tensor]


class Origin(NamedTuple):
    """The call that has made some nodes."""

    label: str = ""
    operands: tuple[Tensor, ...] = ()  # none if it has overwritten the first
    drop_rate: float | None = None
    hooks: Hooks | None = None  # the user's, which were suspended so that we come first
    result: Tensor | None = None
    offer: Offer | None = None  # by which its first operand can be derived


@functools.cache
def _operator_of(kind: type) -> str:
    """Return the ATen name for one of PyTorch's node classes, such as GeluBackward0."""
    words = re.sub(r"(?<=\d)D", "d", re.sub(r"Backward\d*$", "", kind.__name__))
    name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", words).lower()
    is_private = hasattr(torch.ops.aten, f"_{name}") and (
        rule_for(f"_{name}") or not hasattr(torch.ops.aten, name)
    )
    return f"_{name}" if is_private else name


def _dims_of(node: Node) -> list[int]:
    """Return the dimensions that a node's operator has reduced. Python gets them as unsigned."""
    dims = saved_argument(node, "dim", ())
    return [dim - 2**64 * (dim >= 2**63) for dim in ([dims] if type(dims) is int else dims or ())]


class Keeper:
    """Serves one step. `locate` returns the running module's name, and why it stays exact."""

    def __init__(self, step: Step, locate: Callable[[], tuple[str, str]]) -> None:
        self.step, self.locate = step, locate
        self.unseen = next_node_number()  # nodes from this number on have not been looked into
        self._turns: dict[str, int] = {}
        self._projected: tuple[object, Projection, Tensor] | None = None
        self.offers: list[Offer] = []  # they last until the forward pass ends
        self._square: _NodeKeeper | None = None  # the latest node, if it waits to see its reader

    def key_for(self, module: str, label: str) -> str:
        """Return the name of the next tensor there. It depends on no shape."""
        key = f"{module}:{label}:"
        turn = self._turns[key] = self._turns.get(key, 0) + 1
        return f"{key}{min(turn, _MOST_TURNS)}"

    def catch_up(
        self, nodes: Iterable[Node | None], origin: Origin = Origin(), first: int = 0
    ) -> None:
        """Look into these nodes and unseen ones behind. `origin` made those from `first` on."""
        found: dict[Node, None] = {}
        pending, stop = [*nodes], next_node_number()
        while pending:
            node = pending.pop()
            if node is not None and node not in found and self.unseen <= node_number(node) < stop:
                found[node] = None
                pending += (each for each, _ in node.next_functions)
        self.unseen = stop
        for node in sorted(found, key=node_number):
            self.settle(node)
            keeper = _NodeKeeper(self, node, origin if node_number(node) >= first else Origin())
            if keeper.is_square():
                self._square = keeper
            else:
                keeper.run()

    def projected(self, x: Tensor, share: float) -> tuple[Projection, Tensor]:
        """Return a random projection and its result, which consecutive readers of `x` share."""
        key = notes_of(x), elements_key(x), x.shape, x.stride()
        if self._projected is None or self._projected[0] != key:
            projection = Projection.of(x.shape[-1], share, self.step.next_seed())
            self._projected = key, projection, projection.down(x).contiguous()
        return self._projected[1:]

    def before_reading_gradient(self, x: Tensor) -> None:
        """Refuse if a forward pass reads a derivative that its own `backward()` has made lossy."""
        key, is_weight = self.step.lossy_read, isinstance(x, torch.nn.Parameter)
        if key and not is_weight and (module := next(forward_modules(), None)) is not None:
            raise Taker.of(module).refusal(key)

    def settle(self, reader: Node | None = None) -> None:
        """A square's operand is packed only if long rows of it are summed. See conditioning.py."""
        square, self._square = self._square, None
        if square is not None:
            square.run("" if reader and square.is_summed_by(reader) else _MAGNIFIED)


class _NodeKeeper:
    def __init__(self, keeper: Keeper, node: Node, origin: Origin) -> None:
        self._keeper, self._step, self._node, self._origin = keeper, keeper.step, node, origin
        self._function: Any = function_of(node)
        self._entries: list[Entry] = []
        self._loads: dict[str, Load] = {}
        self._operator = (
            _operator_of(type(node))
            if self._function is None
            else getattr(self._function, "OPERATOR", "")
        )
        self._module, self._excluded = keeper.locate()

    def is_square(self) -> bool:
        if self._operator == "pow":
            return bool(self._argument("exponent") == 2)
        return self._operator == "mul" and len({*self._node.next_functions}) == 1

    def _is_scaled(self) -> bool:
        """Whether it multiplies or divides by a smaller activation, such as a norm's statistic."""
        other = self._tensors.get("other")
        is_small = other is not None and 1 < other.numel() < autograd.result_numel(self._node)
        return is_small and other is not None and other.requires_grad and not is_weight(other)

    def is_summed_by(self, reader: Node) -> bool:
        if (
            _operator_of(type(reader)) not in ("mean", "sum")
            or reader.next_functions[0][0] is not self._node
        ):
            return False
        if (x := autograd.tensor_in(autograd.saved_slots(self._node)[0][1])) is None:
            return False
        dims = {dim % x.dim() for dim in _dims_of(reader) or range(x.dim())}
        return is_by_long_rows(
            tuple(1 if dim in dims else size for dim, size in enumerate(x.shape)), Spec.of(x)
        )

    def run(self, why_exact: str = "") -> None:
        node, function, slots = self._node, self._function, autograd.saved_slots(self._node)
        self._excluded = self._excluded or why_exact
        # Neither other people's Functions nor a checkpoint's hooks may run twice.
        is_repeatable = (function is None or bool(self._operator)) and not any(
            autograd.is_hooked(x) for _, x in slots
        )
        names = getattr(node, "actnn_saved", getattr(function, "SAVED", [x for x, _ in slots]))
        found = [
            (name, slot, autograd.tensor_in(slot))
            for name, (_, slot) in zip(names, slots, strict=False)
        ]
        if saved := [(name, slot, x) for name, slot, x in found if x is not None]:
            self._tensors = {name: x for name, _, x in saved}
            is_foreign = function is not None and not self._operator
            self._label = function.__name__ if is_foreign else self._origin.label or self._operator
            self._rule = (
                _OF_A_FUNCTION if hasattr(node, "actnn_saved") else rule_for(self._operator)
            )
            if self._rule is ATTENTION and not self._excluded:
                self._keep_attention()
            for name, slot, x in saved:
                self._keep(name, slot, x)
        if self._loads or self._operator == "relu" or self._step.notices_all:
            entries = dict.fromkeys(self._entries)
            self._step.notice(node, entries if is_repeatable else None, bool(entries))

    def _keep(self, name: str, slot: Any, x: Tensor) -> None:
        reason = ""
        if self._operator == "relu" and self._function:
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

    def _argument(self, name: str, default: Any = None) -> Any:
        return saved_argument(self._node, name, default)

    def _replacement(self, name: str, x: Tensor) -> Load | str:
        """Return how to make the tensor again from less, or the reason why it stays."""
        rule, spec, operator = self._rule, Spec.of(x), self._operator
        if x.numel() < LEAST_ELEMENTS:
            return "small"
        weight = self._tensors.get("weight")
        trains_weight = weight is not None and weight.requires_grad
        if name in unread_operands(operator, self._argument("training", True), trains_weight):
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
            return _MAGNIFIED
        if is_result and not rule.is_result_packable:
            return self._derived_result(x)
        return self._why_not_packed(name, x, rule) or self._derived(x) or self._pack(x, rule)

    def _why_not_packed(self, name: str, x: Tensor, rule: Rule) -> str:
        if self._step.controller.is_exact:
            return "max_noise=0"
        if (
            is_weight(x)
            or ".parametrizations." in f".{self._module}."
            or (rule.is_product and self._stands_for_weight(x))
        ):
            return "a weight"
        if notes_of(x).counted_by is self._step.usage.token:
            return "another operator keeps it exact"
        if Spec.of(x).nbytes({}) > x.untyped_storage().nbytes():
            return "its windows overlap"
        if not has_smooth_slope(self._operator, self._argument):
            return "its reader needs it exact"
        if self._operator in ("mul", "div", "pow"):
            count, other = autograd.result_numel(self._node), self._tensors.get("other")
            if Spec.of(x).distinct < count:
                return "broadcast"
            if (
                other is not None
                and self._is_scaled()
                and not is_by_long_rows(other.shape, Spec.of(x))
            ):
                return _MAGNIFIED
            if self._operator == "div" and other is not None and other.numel() == count:
                return _MAGNIFIED
        if (
            rule.is_product
            and not x.requires_grad
            and any(y.requires_grad and not is_weight(y) for y in self._origin.operands)
        ):
            return _MAGNIFIED  # as a graph's adjacency is
        if (
            rule.style is Style.NORM
            and x.numel() < LEAST_SAMPLE * self._tensors.get("result1", x[:0]).numel()
        ):
            return _MAGNIFIED
        return ""

    def _stands_for_weight(self, x: Tensor) -> bool:
        is_layer = self._origin.label.startswith(("linear", "conv"))
        given = [*running_weights(), *self._origin.operands[1:] * is_layer]
        return any(y is not None and autograd.base_of(y) is autograd.base_of(x) for y in given)

    def _mask(self, name: str, x: Tensor) -> Load | None:
        layout, rate = (x.shape, x.stride(), x.dtype), self._origin.drop_rate
        bounds = None if self._function else linear_part(self._operator, self._argument)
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
        rank, pooled = int(self._operator[len("max_pool")]), self._tensors["self"].shape
        pooling = Pooling.of(rank, {name: self._argument(name) for name in GEOMETRY})
        if pooling is None or not (
            indices.is_contiguous() or indices.movedim(-rank - 1, -1).is_contiguous()
        ):
            return "not floating point"
        held = self._hold(indices, pooling.pack(indices, pooled), "positions", pooling.bits)
        layout = indices.shape, indices.stride()
        return lambda: pooling.unpack(held.get(), pooled, *layout)

    def _derived_result(self, result: Tensor) -> Load | str:
        x, function = next(iter(self._origin.operands), None), getattr(torch, self._operator)
        is_whole_call = (
            self._origin.label == self._operator and x is not None and x.dtype is result.dtype
        )
        if x is None or not is_whole_call or not is_ordinary(x) or self._step.controller.is_exact:
            return "its reader needs it exact"
        load = self._pack(x, Rule(kind=Kind.CURVED), result)
        return lambda: function(load())

    def _logarithms(self, x: Tensor) -> Load | str:
        """Each row's largest probability stays exact, or it would set the range of its group."""
        if len(dims := _dims_of(self._node)) != 1:
            return "no rule"
        dim, dtype = dims[0], x.dtype
        shift: Tensor | float = 0.0
        if self._operator == "logsumexp":
            shift = self._tensors["result"].detach().view(x.narrow(dim, 0, 1).shape)
        largest, place = x.detach().max(dim, keepdim=True)
        load = self._pack(
            (x.detach().float() - shift).exp_().scatter_(dim, place, 0), _PROBABILITIES, x
        )
        return lambda: (
            load().clamp_min_(0).log_().add_(shift).to(dtype).scatter_(dim, place, largest)
        )

    def _statistics(self, x: Tensor) -> tuple[Statistics | None, Any]:
        mean, inverse = (self._tensors.get(f"result{at}") for at in (1, 2))
        mean, inverse = (None, mean) if "rms" in self._operator else (mean, inverse)
        if inverse is None or not inverse.numel() or self._argument("training") is False:
            return None, NO_VECTORS
        if "batch" in self._operator:
            return Statistics(x.shape[1], x.stride(1), False) if x.shape[1] > 1 else None, (
                mean,
                inverse,
            )
        by_row = Statistics(
            inverse.numel(), x.numel() // inverse.numel(), "group" not in self._operator
        )
        return by_row if x.is_contiguous() else None, (mean, inverse)

    def _pack(
        self,
        x: Tensor,
        rule: Rule,
        counted: Tensor | None = None,
        suspicions: list[Suspicion] | None = None,
    ) -> Load:
        step, settings, view, x = self._step, self._step.settings, Spec.of(x), x.detach()
        counted, projection = x if counted is None else counted, None
        if settings.project is not None and self._operator == "mm" and self._function:
            projection, x = self._keeper.projected(x, settings.project)
            view = Spec.of(x)
        if rule.style is Style.NORM and "batch" not in self._operator:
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
            scheme = scheme._replace(bounds=bounds_for(self._operator, self._argument))
        if suspicions is None:
            # What a hand-written norm reads is scaled row by row, as a product's operands are.
            is_of_norm = self.is_square() or self._is_scaled()
            is_elementwise = not (rule.is_product or is_of_norm) and rule.style is Style.BY_RANK
            is_checked = is_elementwise and step.runs_checks(x.device)
            suspicions = [hazards.outliers(x)] if is_checked else []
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
        op, tensors = getattr(torch.ops.aten, self._operator).default, self._tensors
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
