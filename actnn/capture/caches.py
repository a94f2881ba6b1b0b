"""transformers' key-value cache, as seen by one layer, so that all layers share one graph."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn

_LAYER_NUMBER = "layer_idx"


class LayerCache:
    """Stands for a cache in a layer's call. It ignores the number on which Dynamo would guard."""

    def __init__(self, layer: Any) -> None:
        self.layer = layer

    def update(self, keys: Any, values: Any, _: object, *args: Any, **kwargs: Any) -> Any:
        return self.layer.update(keys, values, *args, **kwargs)


def is_cache(thing: object) -> bool:
    module = sys.modules.get("transformers.cache_utils")
    return module is not None and isinstance(thing, module.Cache)


def layer_number(block: nn.Module) -> int | None:
    """Return the one number by which a block's modules address a cache, if they have one."""
    numbers = {vars(x)[_LAYER_NUMBER] for x in block.modules() if _LAYER_NUMBER in vars(x)}
    return number if len(numbers) == 1 and type(number := numbers.pop()) is int else None


def narrowed(cache: Any, number: int | None) -> Any:
    """Return a `LayerCache` if that does all that this cache would do for the layer."""
    is_plain = (
        is_cache(cache)
        and type(cache).__name__ == "DynamicCache"
        and not getattr(cache, "offloading", True)
    )
    has_layer = is_plain and number is not None and number < len(cache.layers)
    return LayerCache(cache.layers[number]) if has_layer else cache
