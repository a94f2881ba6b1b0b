"""The modelled time of an operator: its bytes at the memory's speed, or its arithmetic."""

from __future__ import annotations

import math

import torch

from actnn.graph import Node, Sizes, evaluate
from actnn.plan.hardware import Hardware
from actnn.rules.operators import blank
from actnn.rules.table import ATTENTION, is_backward, rule_for

_ATTENTION_SHARE = 0.55  # of the rate of a plain product
_SECONDS_A_DRAW_ON_A_CPU = 5e-9  # its generator runs on one core


def _numel(node: Node, sizes: Sizes) -> int:
    return evaluate(node.tensor.numel, sizes)


def operations(node: Node, sizes: Sizes) -> float:
    """Return the floating-point operations of a product or of attention, and otherwise 0."""
    rule, given = rule_for(node.name), node.arguments
    if rule is ATTENTION:
        scores = _numel(given["query"], sizes) * evaluate(given["key"].tensor.shape[-2], sizes)
        passes = 10 if is_backward(node.name) else 4
        return passes * scores / (2 if given.get("is_causal") else 1) / _ATTENTION_SHARE
    if rule is None or not rule.is_product:
        return 0.0
    if node.name.startswith("convolution"):
        output, weight = given.get("grad_output", node), given["weight"].tensor.at(sizes)
        count = sum(given.get("output_mask", [True])[:2])
        positions = _numel(given["input"] if given["transposed"] else output, sizes)
        return 2.0 * count * positions * math.prod(weight.shape[1:])
    left = given[rule.reads[0]].tensor.at(sizes)
    if "weight" in given:  # transformers' product by groups, whose backward is one operator too
        passes = 4 if is_backward(node.name) else 2
        return float(passes * left.numel * evaluate(given["weight"].tensor.shape[-1], sizes))
    if node.name == "_grouped_mm":  # each row meets one group's matrix
        return float(2 * left.numel * evaluate(node.tensor.shape[-1], sizes))
    return float(2 * _numel(node, sizes) * left.shape[-1])


def seconds_of(node: Node, result_bytes: int, sizes: Sizes, hardware: Hardware) -> float:
    """Return the time of one operator, whose results have so many bytes in all."""
    if node.op in (None, blank) or node.is_view or node.is_item or node.name.startswith("empty"):
        return 0.0
    operands = [x.spec for x in node.inputs if x.spec]
    seconds = (result_bytes + sum(x.nbytes(sizes) for x in operands)) / hardware.bandwidth
    if count := operations(node, sizes):
        is_wide = (
            operands[-1].dtype in (torch.float32, torch.float64)
            and rule_for(node.name) is not ATTENTION
        )
        seconds = max(seconds, count / hardware.rate_for(is_wide))
    if node.info.is_seeded and node.spec and not hardware.launch_seconds:
        seconds += _SECONDS_A_DRAW_ON_A_CPU * _numel(node, sizes)
    return max(seconds, hardware.launch_seconds)
