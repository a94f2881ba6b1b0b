"""One rule for each operator whose backward bears noise. Any other operator stays exact.

The traced path and the eager path both read this table. Operands go by their names in the ATen
schema, which are also the names under which PyTorch's autograd nodes save them.
"""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

# Below this many elements, packing saves too little to pay for its time.
LEAST_ELEMENTS = 1024


class Kind(enum.IntEnum):
    """How a tensor's harm grows at the lowest widths, where trials do not show it."""

    PLAIN = 0
    UNEVEN = 1  # each group has a width of its own, but one bit leaves nothing to share out
    PRODUCT = 2  # it is multiplied by itself, as in a norm over rows, or by another lossy tensor
    CURVED = 3  # a smooth activation reads it, and the errors of its layers compound
    EXPONENTIAL = 4  # attention's scores are made of it
    RECTIFIED = 5  # no rule gives this one, but stored states may name it


class Style(enum.IntEnum):
    """What a value's dimensions mean, which decides how it is evened out for packing.

    If the readers of a value disagree, the later style wins.
    """

    BY_RANK = 0  # channels if it has four dimensions or more, and otherwise features
    FEATURES = 1
    CHANNELS = 2
    HEADS = 3
    NORM = 4  # by the statistics that the norm which reads it has computed
    PROBABILITIES = 5


class Rule(NamedTuple):
    """The terms on which an operator can do with lossy values."""

    reads: tuple[str, ...] = ()  # the operands that its backward may read lossily
    derives_from: tuple[str, ...] = ()  # those that may be lossy if backward computes it again
    kind: Kind = Kind.PLAIN
    style: Style = Style.BY_RANK
    shape_only: tuple[str, ...] = ()  # the operands whose values its backward never reads
    is_product: bool = False
    is_result_packable: bool = True


def _linear(*operands: str) -> Rule:
    return Rule(derives_from=operands)


def _product(*operands: str, style: Style = Style.FEATURES) -> Rule:
    return Rule(operands, operands, style=style, is_product=True)


_CURVE = Rule(("self",), ("self",), Kind.CURVED)
# Backward reads the result, and where that saturates, noise would dwarf the true slope.
_SATURATING = Rule(("output",), ("self",), Kind.CURVED, is_result_packable=False)
_SOFTMAX = Rule(("output",), ("self",), Kind.PRODUCT, Style.PROBABILITIES)
_SHAPE_ONLY = Rule(derives_from=("self",), shape_only=("self",))
_ROW_NORM = Rule(("input",), kind=Kind.PRODUCT, style=Style.NORM)
_BATCH_NORM = Rule(("input",), style=Style.NORM)
_QKV = "query", "key", "value"
ATTENTION = Rule(_QKV, _QKV, Kind.EXPONENTIAL, Style.HEADS)

RULES: Mapping[str, Rule] = {
    **dict.fromkeys(("add", "sub", "rsub"), _linear("self", "other")),
    **dict.fromkeys(("neg", "clone", "_to_copy", "sum", "mean", "roll", "flip"), _linear("self")),
    **dict.fromkeys(("constant_pad_nd", "repeat", "masked_fill", "pixel_shuffle"), _linear("self")),
    **dict.fromkeys(("index", "index_select"), _linear("self")),
    **dict.fromkeys(("cat", "stack"), _linear("tensors")),
    "where": _linear("self", "other"),
    "mul": Rule(("self", "other"), ("self", "other")),
    "div": Rule(("self",), ("self",)),
    "pow": Rule(("self",), ("self",), Kind.PRODUCT),
    **dict.fromkeys(("mm", "bmm", "_grouped_mm"), _product("self", "mat2")),
    "transformers::grouped_mm_fallback": _product("input"),  # for experts that are not in bfloat16
    "addmm": _product("mat1", "mat2"),
    "baddbmm": _product("batch1", "batch2"),
    "mv": _product("self"),
    "convolution": _product("input", style=Style.CHANNELS),
    **dict.fromkeys(("gelu", "silu", "mish", "softplus", "glu", "hardswish"), _CURVE),
    **dict.fromkeys(("elu", "celu"), _CURVE._replace(reads=("self", "self_or_result"))),
    **dict.fromkeys(("sigmoid", "tanh"), _SATURATING),
    **dict.fromkeys(("_softmax", "_safe_softmax"), _SOFTMAX),
    "_log_softmax": Rule(),  # the eager path packs its exponential
    **dict.fromkeys(("native_layer_norm", "native_group_norm", "_fused_rms_norm"), _ROW_NORM),
    **dict.fromkeys(("native_batch_norm", "cudnn_batch_norm"), _BATCH_NORM),
    **dict.fromkeys(("avg_pool2d", "avg_pool3d", "gather"), _SHAPE_ONLY),
    **dict.fromkeys(("_adaptive_avg_pool2d", "_adaptive_avg_pool3d"), _SHAPE_ONLY),
    **dict.fromkeys(("nll_loss", "nll_loss2d"), Rule(shape_only=("self",))),
    **dict.fromkeys(("index_add", "index_copy"), Rule(shape_only=("source",))),
    **dict.fromkeys(("reflection_pad1d", "reflection_pad2d", "replication_pad2d"), _SHAPE_ONLY),
    **dict.fromkeys(("upsample_nearest2d", "upsample_bilinear2d"), _linear("self")),
    **{f"max_pool{rank}d_with_indices": Rule(shape_only=("self",)) for rank in (2, 3)},
    # ReLU's relatives: backward reads a mask, and the result is derived through that mask.
    **dict.fromkeys(("relu", "leaky_relu", "hardtanh", "native_dropout"), Rule()),
}
_LEVEL_FROM = 32.0  # a slope there is below 1e-12, which even Adam's epsilon hides
_GELU_LEVEL_FROM = 7.6  # likewise; further out its slope is subnormal, which slows a CPU's products
_BACKWARD = re.compile(r"_backward(_data)?$")


def linear_part(name: str, argument: Callable[[str], Any]) -> tuple[float, float, float] | None:
    """For a ReLU or a relative, return the bounds of its linear part and its slope outside.

    The upper bound is NaN if there is none. `argument` returns an argument's value by its name.
    """
    name = _BACKWARD.sub("", name)
    if name in ("relu", "threshold"):
        return argument("threshold") or 0.0, math.nan, 0.0
    if name == "leaky_relu" and argument("negative_slope") >= 0:
        return 0.0, math.nan, argument("negative_slope")
    return (argument("min_val"), argument("max_val"), 0.0) if name == "hardtanh" else None


def is_whole_power(exponent: Any) -> bool:
    return isinstance(exponent, (int, float)) and exponent in (1, 2, 3)


def has_smooth_slope(name: str, argument: Callable[[str], Any]) -> bool:
    """Whether these arguments leave the slope without a jump or a pole, which noise would bias."""
    name = _BACKWARD.sub("", name)
    if name == "elu":
        return math.isclose(argument("alpha") * argument("input_scale"), 1)
    return name != "pow" or is_whole_power(argument("exponent"))


def bounds_for(name: str, argument: Callable[[str], Any]) -> tuple[float, float] | None:
    """For a curve that levels off, return the bounds beyond which its input no longer matters.

    The kernel clamps to them while it packs. An outlier there would otherwise drown its group.
    """
    name = _BACKWARD.sub("", name)
    stretch = {"softplus": "beta", "elu": "input_scale"}.get(name)
    if name == "gelu":
        return -_GELU_LEVEL_FROM, math.inf
    if name in ("silu", "mish", "hardswish") or (stretch and argument(stretch) >= 1):
        return -_LEVEL_FROM, math.inf
    return (-_LEVEL_FROM, _LEVEL_FROM) if name in ("sigmoid", "tanh") else None


def unread_operands(name: str, is_training: bool, trains_weight: bool) -> tuple[str, ...]:
    """Return the operands of which an operator's backward needs only the shape."""
    rule = rule_for(name)
    is_linear = name.startswith("convolution") or (rule is _BATCH_NORM and not is_training)
    return ("input",) if is_linear and not trains_weight else rule.shape_only if rule else ()


def is_backward(name: str) -> bool:
    return bool(_BACKWARD.search(name))


def rule_for(name: str) -> Rule | None:
    """Return the rule of an ATen operator, given its own name or that of its backward."""
    name = _BACKWARD.sub("", name)
    is_attention = name.startswith("_scaled_dot_product") and "math" not in name
    return ATTENTION if is_attention else RULES.get(name)
