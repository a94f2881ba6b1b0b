"""Finds the blocks of a model, each of which runs in one way."""

from __future__ import annotations

import sys
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from torch import nn

from actnn.run.weights import initialized

_CONVOLUTIONS = nn.Conv2d, nn.Conv3d
_LEAST_SHARE_OF_A_STAGE = 0.6
_MOST_LAYERS_IN_A_BLOCK = 5


class Block(NamedTuple):
    kind: str
    may_recompute: bool
    has_convolutions: bool


def _elements(module: nn.Module) -> int:
    return sum(x.numel() for x in initialized(module.parameters()))


def _is_one_layer(module: nn.Module) -> bool:
    """Such as a convolution with its norm and its activation."""
    weighted = (x for x in module.modules() if any(True for _ in x.parameters(recurse=False)))
    return sum("Norm" not in type(x).__name__ for x in weighted) <= 1


def _is_series(module: nn.Module) -> bool:
    """As a stage is, and not a block with experts: those are no direct part of it."""
    parts = [module, *(x for name, x in module.named_children() if "expert" not in name)]
    members = [x for part in parts for name, x in part.named_children() if _is_member(name, x)]
    if len(members) <= _MOST_LAYERS_IN_A_BLOCK:
        members = [x for x in members if not _is_one_layer(x)]
    is_most = sum(map(_elements, members)) >= _LEAST_SHARE_OF_A_STAGE * _elements(module)
    are_alike = len({type(x) for x in members}) < len(members)
    return are_alike and is_most


def _is_member(name: str, module: nn.Module) -> bool:
    is_called = type(module).forward is not nn.Module.forward
    return name[-1:].isdigit() and is_called and any(True for _ in module.children())


def blocks_in(model: nn.Module) -> Iterator[nn.Module]:
    """Numbered modules that have children, such as `layers.7`. None lies inside another."""
    for name, child in model.named_children():
        if _is_member(name, child) and not _is_series(child):
            yield child
        else:
            yield from blocks_in(child)


def described(block: nn.Module) -> Block:
    """A replay reads all of the block's weights at once, so none may be gathered on its own."""
    fsdp, inside = sys.modules.get("torch.distributed.fsdp"), [*block.modules()][1:]
    wrappers = (fsdp.FSDPModule, fsdp.FullyShardedDataParallel) if fsdp else ()
    is_split = any(isinstance(x, wrappers) or hasattr(x, "_hf_hook") for x in inside)
    is_split |= any(hasattr(x, "ds_id") for x in block.parameters())
    trained = [(*x.shape, x.requires_grad) for x in initialized(block.parameters())]
    kind = f"{type(block).__name__} {zlib.crc32(repr(trained).encode())}"
    return Block(kind, not is_split, any(isinstance(x, _CONVOLUTIONS) for x in inside))
