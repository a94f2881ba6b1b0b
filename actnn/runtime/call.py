"""One call of a traced block: the autograd.Function, and the steps that its code calls."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from actnn._torch.autograd import (
    clear_saved,
    direct_apply,
    lazy_zeros_behind,
    retains_graph,
)
from actnn._torch.compiler import Backend, never_compiled
from actnn._torch.dispatch import is_plain_gradient, torch_functions_off
from actnn._torch.operators import below_autograd
from actnn.codec import masks
from actnn.codec.autocast import autocast_off
from actnn.codec.format import NO_VECTORS
from actnn.codec.layout import DTYPES, is_dense, with_strides
from actnn.plan.entry import Entry
from actnn.rules.operators import unused_gradient
from actnn.rules.pooling import Pooling
from actnn.rules.table import Kind
from actnn.runtime import fingerprints, randomness, storages
from actnn.runtime.binding import Binding
from actnn.runtime.differentiable import differentiable_backward
from actnn.runtime.offers import Offer
from actnn.runtime.offloading import Parcel
from actnn.runtime.rows import block_rows
from actnn.runtime.slices import run_region
from actnn.runtime.step import Step


class Call:
    """What one call of a block needs from its forward pass to its backward pass.

    Args:
        step: the running step.
        binding: the cut, at this call's sizes.
        name: the block's name in the model.
        keys: the controller's name for each site.
    """

    def __init__(self, step: Step, binding: Binding, name: str, keys: Sequence[str]) -> None:
        self.step, self.binding, self.name, self.sizes = step, binding, name, binding.sizes
        self._keys, self.runs_checks, self._is_last = keys, False, False
        self.formats: list[Any] = [None] * len(keys)  # a Format or an Offer for each site
        self.entries: list[Entry] = [None] * len(keys)  # type: ignore[list-item]
        self._own_bytes = [0] * len(keys)
        self.shared_bytes = 0  # that its footprint counts, but that earlier nodes hold already
        self.borrowed: list[weakref.ref[Tensor]] = []  # the inputs and outputs that it counts
        self._offer: Offer | None = None
        self._reach: dict[Entry, frozenset[int]] = {}  # also of what its offers read
        self._unpacked: tuple[Any, ...] = ()
        self._parcels: dict[int, Parcel] = {}
        self._fingerprint: Tensor | None = None
        self.histories: dict[int, Callable[[], Tensor]] = {}
        self.parameters: dict[int, Tensor] = {}
        self.before_backward: Callable[[], None] | None = None
        self.after_backward: Callable[[], None] | None = None

    def run(self, inputs: Sequence[Any], backend: Backend | None) -> Sequence[Any]:
        """Return the outputs of Dynamo's graph. A `backend` compiles its operators."""
        self._backend = backend
        binding, code, graph = self.binding, self.binding.code, self.binding.schedule.graph
        self.runs_checks = bool(self._keys) and self.step.runs_checks(graph.device)
        for at in code.trained:  # a double backward needs their history, but not their memory
            if at in graph.arguments or at in graph.mutated:
                self.histories[at] = lazy_zeros_behind(inputs[at])
            else:
                self.parameters[at] = inputs[at]
        if not code.is_compiled:
            binding.compile_ahead([*map(self.step.controller.width_for, self._keys)])
        outputs = _apply(self, *inputs)
        node = outputs[code.differentiable[0]].grad_fn
        tensors, usage = (*inputs, *outputs), self.step.usage
        notes = {value: storages.notes_of(tensors[at]) for value, at in code.visible.items()}
        nbytes = binding.unpacked_bytes + sum(self._own_bytes)
        for at, place in code.shared.items():
            nbytes += (own := storages.borrow(tensors[place], node, at, usage.token))
            if binding.schedule.saved[at].is_held_anyway:
                continue
            if own:
                self.borrowed.append(weakref.ref(tensors[place]))
            else:
                self.shared_bytes += tensors[place].nbytes
        usage.add(
            self,
            nbytes,
            partial(block_rows, binding, self.name, self.entries, self._own_bytes, notes),
        )
        # A plan leaves room for trials only in the blocks that pack something.
        current, has_room = self.step.round, bool(self._reach or not self.step.settings.peak_budget)
        has_room &= not (current and self.name in current.untried)
        self.step.notice(node, self._reach if has_room else None)
        for at, value in zip(graph.mutated, outputs, strict=False):
            storages.before_write(target := inputs[at])
            (target if value.requires_grad or not target.requires_grad else target.detach()).copy_(
                value
            )
        return outputs[len(graph.mutated) :]  # type: ignore[no-any-return]

    def forward(self, ctx: Any, inputs: Sequence[Any]) -> tuple[Any, ...]:
        code, schedule = self.binding.code, self.binding.schedule
        function, given = code.forward, [*inputs]
        if not schedule.sent:  # its plan has no room for what earlier blocks are still sending
            self.step.sender.close()
        if self._backend is not None:
            operators, function = code.compiled(self._backend)
            with autocast_off(schedule.graph.device):
                given += (x.data for x in operators(self.sizes, [*inputs]))
        with below_autograd(), torch_functions_off():
            if schedule.watched:
                self._fingerprint = fingerprints.take(
                    [inputs[at] for at in schedule.watched], code.is_sampled
                )
            results = function(self, given)
            count = len(schedule.graph.outputs)
            outputs, saved = results[:count], results[count:]
            for at, output in code.saved_outputs.items():
                saved[at] = outputs[output]
            self.step.sender.line_up([self._parcels[at] for at in code.fetched])
            if schedule.offer and Offer.may_be_made(self.step):
                self._make_offer(
                    outputs[-1],
                    [
                        inputs[at].clone() if is_weight else saved[at]
                        for is_weight, at in schedule.offer[1]
                    ],
                )
        if self.step.round and self.step.round.watcher:  # so that `borrowed` shows who else has it
            for at in code.shared.keys() - code.saved_outputs.keys():
                saved[at] = saved[at].detach()
        ctx.call, ctx.actnn_listeners = self, []
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        if code.constant_outputs:
            ctx.mark_non_differentiable(*(outputs[at] for at in code.constant_outputs))
        return tuple(outputs)

    def _make_offer(self, result: Tensor, tensors: list[Tensor]) -> None:
        binding = self.binding
        strides = binding.schedule.graph.outputs[-1].tensor.at(self.sizes).strides
        if binding.offer and result.stride() == strides and all(map(is_dense, tensors)):
            self._offer = Offer(result, binding.offer, tensors, self.formats, self.entries)

    def backward(self, ctx: Any, gradients: list[Tensor | None]) -> Sequence[Tensor | None]:
        """Return the inputs' gradients. It empties `gradients`, to free each once it is read."""
        code, step, formats = self.binding.code, self.step, self.formats
        if self.before_backward:
            self.before_backward()
        # The user's unpack hooks may bear only one call, so trials keep the tensors.
        given: list[Any] = [*(self._unpacked or ctx.saved_tensors)]
        self._unpacked = (*given,) if step.is_trial else ()
        self._is_last = not (step.is_trial or retains_graph())
        if self._is_last:  # so that each saved tensor is freed after its last reader
            clear_saved(ctx)
            ctx.call = self._offer = None
        incoming = [gradients[at] for at in code.differentiable]
        used = {at for at in code.differentiable if gradients[at] is not None}
        gradients.clear()
        device = self.binding.schedule.graph.device
        # A trial draws what the real pass will, and leaves the user's stream as it was.
        state = randomness.state_of(device) if step.is_trial and code.draws_in_backward else None
        try:
            with below_autograd(), torch_functions_off():
                self._restore(given)
                is_simple = not torch.is_grad_enabled() and all(
                    x is None or is_plain_gradient(x) for x in incoming
                )
                if is_simple:
                    given += map(_as_traced, incoming, self.binding.gradients)
                    incoming.clear()
                    results = code.backward(self, given)
                else:
                    for at in code.fetched:
                        given[at] = self.fetch(at)
                    values, rebuild = code.rebuild
                    known = dict(
                        zip(values, rebuild(self, given + [None] * len(incoming)), strict=True)
                    )
            if not is_simple:
                return differentiable_backward(self, known, incoming)
        finally:
            self.formats = formats
            if state is not None:
                randomness.swap_state(state, device)
            if self.after_backward and not step.is_trial:
                self.after_backward()
        if len(used) < len(
            code.differentiable
        ):  # an unused output gives no gradient, not a zero one
            return [
                x if used & each else None for x, each in zip(results, code.reached_by, strict=True)
            ]
        return results

    def _restore(self, saved: list[Any]) -> None:
        code, schedule, step = self.binding.code, self.binding.schedule, self.step
        for at in code.saved_outputs:
            spec = schedule.saved[at].value.tensor.at(self.sizes)
            saved[at] = saved[at].as_strided(spec.shape, spec.strides, 0)
        if self._fingerprint is not None and not step.is_trial:
            now = fingerprints.take([saved[at] for at in code.watched_at], code.is_sampled)
            step.controller.weight_checks.compare(self._fingerprint, now, self.name)
        if step.disturbed:
            self.formats = [*self.formats]
            for site, at in code.packed_at.items():
                saved[at] = saved[at] if at in schedule.sent else self._disturbed(site, saved[at])

    def _disturbed(self, site: int, buffer: Tensor) -> Tensor:
        if isinstance(format := self.formats[site], Offer):
            self.formats[site] = format.disturbed(self.step)
        else:
            self.formats[site], buffer = self.step.disturb(format, buffer, self.entries[site])
        return buffer

    # ---- What the generated functions call

    def pack(
        self, site: int, x: Tensor, mean: Tensor | None, inverse: Tensor | None, checks: list[Any]
    ) -> Tensor:
        binding, described = self.binding, self.binding.schedule.sites[site]
        x, is_input = with_strides(x, binding.layouts[site].strides), described.value.op is None
        is_linear = described.kind is Kind.PLAIN and inverse is None
        if is_input and is_linear and (offer := Offer.of(x)):
            self.formats[site] = offer
            self._note_read(site, offer.entries)
            return x.new_empty(0, dtype=torch.uint8)
        packed = self.step.pack(
            x,
            binding.schemes[site],
            self._keys[site],
            binding.site_sizes[site],
            checks if self.runs_checks else (),
            NO_VECTORS if inverse is None else (mean, inverse),
            is_input,
        )
        buffer, self.formats[site], self.entries[site], is_shared = packed
        self._own_bytes[site] = 0 if is_shared else packed.format.nbytes
        self.shared_bytes += packed.format.nbytes * (is_shared and not binding.schedule.sent)
        self._note_read(site, [packed.entry])
        return buffer

    def _note_read(self, site: int, entries: list[Entry]) -> None:
        reach, reached = self._reach, self.binding.code.affected_by[site]
        for entry in entries:
            reach[entry] = reach[entry] | reached if entry in reach else reached

    def launch(
        self, index: int, *tensors: Tensor, into: Sequence[Tensor | None] = ()
    ) -> list[Tensor]:
        return self.binding.launch(index).run([*tensors], into, self.formats)

    def send(self, at: int, x: Tensor) -> None:
        self._parcels[at] = self.step.sender.send(x, self.binding.window)

    def fetch(self, at: int, _: None = None) -> Tensor:
        parcel = self._parcels.pop(at) if self._is_last else self._parcels[at]
        x, site = parcel.fetch(looks_ahead=self._is_last), self.binding.schedule.saved[at].site
        return x if site < 0 else self._disturbed(site, x)

    def in_slices(self, index: int, *tensors: Tensor) -> list[Tensor]:
        binding = self.binding
        return run_region(
            binding.schedule.regions[index], binding.code.regions[index], tensors, self.sizes
        )

    copy = staticmethod(Tensor.clone)
    empty_like = staticmethod(torch.empty_like)
    random_state = staticmethod(randomness.state_of)
    swap_random_state = staticmethod(randomness.swap_state)
    unpack_positions = staticmethod(Pooling.unpack)

    @staticmethod
    def pack_positions(
        pooling: Pooling, x: Tensor, pooled: list[int], strides: list[int]
    ) -> Tensor:
        return pooling.pack(with_strides(x, tuple(strides)), pooled)

    @staticmethod
    def mask_between(x: Tensor, low: float, high: float, strides: list[int]) -> Tensor:
        if x.dtype not in DTYPES:
            return Call.mask_of(~((x <= low) | (x >= high)), strides)
        return masks.between(with_strides(x, tuple(strides)), low, high)

    @staticmethod
    def relu_with_mask(x: Tensor, out: Tensor, strides: list[int]) -> Tensor:
        """Write the ReLU of `x` to `out`, which may be `x` itself, and return the mask."""
        if x.stride() == out.stride() == tuple(strides) and x.dtype in DTYPES:
            return masks.relu(x, out)
        return Call.mask_between(out.copy_(x).relu_(), 0.0, math.nan, strides)

    @staticmethod
    def mask_of(flags: Tensor, strides: list[int]) -> Tensor:
        dense = with_strides(flags, tuple(strides))
        return masks.between(dense, 0.0) if dense.dtype in DTYPES else masks.from_bools(dense)

    from_mask = staticmethod(masks.unpacked)


def _as_traced(gradient: Tensor | None, spec: Any) -> Tensor:
    """Return the gradient of an output with the layout that the backward graph has assumed."""
    return unused_gradient(*spec) if gradient is None else with_strides(gradient, spec.strides)


class TracedBlock(torch.autograd.Function):
    """The one node that a traced block adds to the autograd graph."""

    makes_activations = True
    boxed_grads_call = hasattr(
        torch.autograd.Function, "boxed_grads_call"
    )  # gradients come in a list

    @staticmethod
    def forward(ctx: Any, call: Call, *inputs: Any) -> tuple[Any, ...]:
        return call.forward(ctx, inputs)

    @staticmethod
    @never_compiled
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        if ctx.call is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time, but its saved tensors have "
                "been freed. Pass retain_graph=True to the first backward."
            )
        call, inflow = ctx.call, gradients[0] if TracedBlock.boxed_grads_call else [*gradients]
        listening = [] if call.step.is_trial else [each(inflow) for each in ctx.actnn_listeners]
        results = call.backward(ctx, inflow)
        for each in listening:  # which count only the inputs that are tensors
            each([results[at] for at in call.binding.code.tensors])
        return None, *results


_apply = direct_apply(TracedBlock)
