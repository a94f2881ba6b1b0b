"""What the kernels of a step would cost on a GPU, counted from outside actnn as they are called.

A kernel takes the longest of three times: that of its bytes, that of its arithmetic, and the
shortest launch. Arithmetic is counted for products and for actnn's own kernels. Copies to the host
and back run beside the kernels, one at a time. The device waits if it reads a copy that has not
arrived, or frees one that has not left. The host's time is left out, and so are workspaces.
"""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from actnn.codec.cuda.cost import instructions_per_element
from actnn.codec.programs.program import BY_NUMBER
from actnn.logits.tensor import LazyLogits
from actnn.plan.hardware import Hardware

_ATTENTION_SHARE = 0.55  # of the rate of plain products, for a fused kernel
_GATHERS = "embedding", "gather", "index", "index_select", "nll_loss_forward"


def _tensors(thing: Any) -> list[Tensor]:
    return [*{id(x): x for x in tree_leaves(thing) if isinstance(x, Tensor)}.values()]


def _distinct_bytes(tensors: list[Tensor]) -> int:
    """A broadcast is read once."""
    return sum(min(x.nbytes, x.untyped_storage().nbytes()) for x in tensors)


def _flops(operator: Any, named: dict[str, Any], args: Any, kwargs: Any, result: Any) -> float:
    if "attention" in operator.__name__:
        products = 5 if "backward" in operator.__name__ else 2
        flops = products * 2 * named["query"].numel() * named["key"].shape[-2]
        return flops / (2 if named.get("is_causal") else 1) / _ATTENTION_SHARE
    out_of_place = getattr(torch.ops.aten, operator.__name__.removesuffix("_"), None)
    count = flop_registry.get(out_of_place)
    return count(*args, **kwargs, out_val=result) if count else 0


class CostModel(TorchDispatchMode):
    """`peak` is above the bytes that were alive at `start_step`."""

    def __init__(self, hardware: Hardware) -> None:
        super().__init__()
        self._hardware, self._alive, self._sizes = hardware, 0, dict[Any, int]()
        self._arrivals = weakref.WeakKeyDictionary[torch.UntypedStorage, float]()
        self.start_step()

    def start_step(self) -> None:
        self._before, self.peak, self.seconds, self.launches = self._alive, 0, 0.0, 0
        self._bus_is_free_at, self.bytes_sent = 0.0, 0

    def _wait_until(self, moment: float) -> None:
        self.seconds = max(self.seconds, moment)

    def _start_copy(self, source: Tensor, target: Tensor, is_leaving: bool) -> None:
        start = max(self.seconds, self._bus_is_free_at)
        self._bus_is_free_at = start + target.nbytes / self._hardware.bus_rate
        if is_leaving:
            self.bytes_sent += target.nbytes
            weakref.finalize(source.untyped_storage(), self._wait_until, self._bus_is_free_at)
        else:
            self._arrivals[target.untyped_storage()] = self._bus_is_free_at

    def _arithmetic_seconds(self, func: Any, flops: float, args: Any) -> float:
        if func is torch.ops.actnn.run.default:
            program = BY_NUMBER[args[0]]
            elements = program.stop - program.first
            return self._hardware.seconds_for(instructions_per_element(program) * elements)
        return flops / self._hardware.product_rate

    def _forget(self, reference: Any) -> None:
        self._alive -= self._sizes.pop(reference)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if LazyLogits in types:  # they have no memory, and their own operators come here next
            return NotImplemented
        kwargs, operator, schema = kwargs or {}, func.overloadpacket, func._schema.arguments
        result = func(*args, **kwargs)
        named = {each.name: x for each, x in zip(schema, args, strict=False)} | kwargs
        if func is torch.ops.actnn.to_host.default:
            self._start_copy(args[0], result, is_leaving=True)
            return result
        given = {x.untyped_storage() for x in _tensors(named)}
        new = [x for x in _tensors(result) if x.untyped_storage() not in given]
        for storage in {x.untyped_storage() for x in new}:
            self._sizes[weakref.ref(storage, self._forget)] = storage.nbytes()
            self._alive += storage.nbytes()
        self.peak = max(self.peak, self._alive - self._before)
        if func is torch.ops.actnn.to_device.default:
            self._start_copy(args[0], result, is_leaving=False)
            return result
        changed = _tensors([named.get(each.name) for each in schema if each.is_write])
        name = operator.__name__
        if not (new or changed) or "empty" in name or torch.Tag.inplace_view in func.tags:
            return result
        read, written = _distinct_bytes(_tensors(named)), _distinct_bytes(new + changed)
        if name.endswith("_like") or name.startswith("new_"):
            read = 0
        elif name in _GATHERS:
            read = min(read, written)
        elif func.namespace == "actnn" or name in ("copy_", "fill_", "zero_") or "out" in kwargs:
            read -= _distinct_bytes(changed)
        self._wait_until(max((self._arrivals.pop(x, 0.0) for x in given), default=0.0))
        self.launches += 1
        self.seconds += max(
            (read + written) / self._hardware.bandwidth,
            self._arithmetic_seconds(func, _flops(operator, named, args, kwargs, result), args),
            self._hardware.launch_seconds,
        )
        return result
