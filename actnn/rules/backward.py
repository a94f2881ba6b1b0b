"""Builds a block's backward graph anew, so that it reads lossy values wherever a rule allows.

Note [Mirrors]
The new graph shares no node with the forward pass. Each value that it needs from there has a
mirror: a node that says how backward could compute that value again. A value can have two. Its
exact mirror repeats PyTorch's operator on exact mirrors. Its lossy mirror may read other lossy
mirrors, and may be loaded from a few bits. The cut then chooses, for each mirror that is needed,
whether it is stored or computed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import torch

from actnn.codec.layout import DTYPES
from actnn.graph import Graph, Node, Sizes, ancestors, evaluate, map_nodes, nodes_in
from actnn.rules import hazards, norms
from actnn.rules.conditioning import magnified_in
from actnn.rules.operators import blank, clamp_by_masks, passes, scale_by_mask
from actnn.rules.table import (
    ATTENTION,
    LEAST_ELEMENTS,
    Kind,
    Style,
    has_smooth_slope,
    is_backward,
    linear_part,
    rule_for,
    unread_operands,
)
from actnn.rules.values import is_random, unpackable_in, weights_in

_ATTENTION_RESULTS = "out", "output", "logsumexp"


def slopes_of(node: Node) -> tuple[float, float, float] | None:
    return linear_part(node.name, node.arguments.get)


def masked_value(x: Node, low: float, high: float) -> Node:
    """What works in place reads a copy or its own result. Return the value behind those."""
    is_sign = low == 0 and math.isnan(high) and x.name == "leaky_relu" and slopes_of(x)
    is_same = (x.name == "clone" or is_sign) and x.args[0].spec == x.spec
    return masked_value(x.args[0], low, high) if is_same else x


class Backward:
    """A backward graph over mirrors. See Note [Mirrors].

    Args:
        graph: the traced block.
        sizes: typical values of its symbols.
        is_lossy: whether any value may be lossy.
        reruns_attention: whether attention may read lossy queries, keys and values. Its backward
            must then run its forward again, because all that it reads must agree.
        excluded: the modules that keep what PyTorch keeps.
        uses_masks: whether a ReLU's backward reads a mask in place of the values.
    """

    def __init__(
        self,
        graph: Graph,
        sizes: Sizes,
        is_lossy: bool,
        reruns_attention: bool = True,
        excluded: Collection[str] = (),
        uses_masks: bool = True,
    ) -> None:
        self.graph, self.sizes, self.excluded = graph, sizes, excluded
        self._is_lossy, self._reruns_attention = is_lossy, reruns_attention
        self._uses_masks = uses_masks
        self.weights, self.norms = weights_in(graph), norms.norms_in(graph)
        self._unpackable, self._magnified = (
            unpackable_in(graph),
            magnified_in(graph, sizes, self.weights),
        )
        self.source: dict[Node, Node] = {}  # the forward value that each mirror stands for
        self.lossy: set[Node] = set()
        self.must_compute: set[Node] = set()  # the mirrors that no stored value may replace
        self.readers: dict[Node, list[tuple[Node, Kind, Style]]] = {}  # of each lossy mirror
        self.checks: dict[Node, Node] = {}  # for some readers, a test of the forward values
        self.masks: dict[tuple[Node, float, str], Node] = {}
        self._checks: dict[tuple[Any, ...], Node] = {}
        self._exact: dict[Node, Node] = {}
        self._lossy: dict[Node, Node] = {}
        # In the graph's order, so that no mirror has to be built by a deep recursion.
        for node in (*graph.inputs, *graph.forward, *graph.backward):
            if not node.is_gradient:
                self.exact(node)
                self.tolerant(node)
        self.gradients: dict[Node, Node] = {x: x for x in graph.output_gradients if x}
        for node in graph.backward:
            if node.is_gradient:
                self.gradients[node] = self._gradient(node)
        self.results = [x and self._read(x) for x in graph.input_gradients]
        self.nodes = ancestors(filter(None, self.results))

    def exact(self, node: Node) -> Node:
        """Return the exact mirror of a forward value."""
        if node not in self._exact:
            mirror = node.with_inputs(self.exact)
            if node.name in norms.BATCH_NORMS and node.arguments["training"]:
                mirror = mirror.with_arguments(
                    dict.fromkeys(norms.RUNNING_STATISTICS)
                )  # they move only once
            elif self._is_needless_copy(node):
                mirror = replace(
                    mirror, op=torch.ops.aten.alias.default, args=mirror.args[:1], kwargs={}
                )
            elif node.name.endswith("_like") or node.name.startswith("new_"):
                mirror = mirror.with_arguments({"self": self._blank(node.args[0])})
            self._exact[node], self.source[mirror] = mirror, node
        return self._exact[node]

    def tolerant(self, node: Node) -> Node:
        """Return the lossy mirror of a forward value, or the exact one if it must not be lossy."""
        if node not in self._lossy:
            mirror = self._lossy_mirror(node) if self._may_be_lossy(node) else None
            if mirror is not None:
                self.source[mirror] = node
                self.lossy.add(mirror)
            self._lossy[node] = mirror or self.exact(node)
        return self._lossy[node]

    def is_packable(self, mirror: Node) -> bool:
        node = self.source.get(mirror)
        if node is None or mirror not in self.lossy or node in self._unpackable or not node.spec:
            return False
        return not node.is_view or (
            not node.spec.has_no_gaps and node.spec.distinct == node.spec.numel
        )

    def is_excluded(self, node: Node) -> bool:
        return node.op is not None and node.module in self.excluded

    def _is_needless_copy(self, node: Node) -> bool:
        """Nothing writes to a value of this graph, so a copy of one is as good as the value."""
        is_copy = self._uses_masks and node.name == "clone" and node.args[0].spec == node.spec
        return is_copy and node.args[0].root.op is not None and not self.is_excluded(node)

    def _count(self, node: Node) -> int:
        return evaluate(node.tensor.distinct, self.sizes)

    def _may_be_lossy(self, node: Node) -> bool:
        if not self._is_lossy or node in self.weights or node in self._magnified:
            return False
        if node.spec is None:
            return node.op is not None
        is_of_attention = node.is_item and rule_for(node.args[0].name) is ATTENTION
        return is_of_attention or (
            node.spec.dtype in DTYPES and self._count(node) >= LEAST_ELEMENTS
        )

    def _blank(self, node: Node) -> Node:
        spec = node.tensor.compacted(self.sizes)
        return Node(blank, (list(spec.shape), list(spec.strides), *spec[2:]), spec=spec)

    def _mask(self, x: Node, low: float, high: float, like: Node) -> Node:
        """Return the exact mirror of where `x` lies between the bounds."""
        x = masked_value(x, low, high)
        if (key := (x, low, repr(high))) not in self.masks:
            spec = x.tensor.compacted(self.sizes)._replace(dtype=torch.bool)
            self.masks[key] = replace(like, op=passes, args=(x, low, high), kwargs={}, spec=spec)
        return self.exact(self.masks[key])

    def _lossy_mirror(self, node: Node) -> Node | None:
        """Return a mirror with no operator if the value can only be stored."""
        rule, stored = rule_for(node.name), replace(node, op=None, args=(), kwargs={}, role=None)
        if node.is_view:
            viewed = self.tolerant(node.args[0])
            is_reinterpreted = node.spec and node.root.tensor.dtype is not node.spec.dtype
            if viewed not in self.lossy or is_reinterpreted:
                return None
            return node.with_inputs(lambda x: viewed if x is node.args[0] else self.exact(x))
        if self.is_excluded(node):
            return stored if node.spec else None
        if node.is_item:
            return self._lossy_item(node, stored)
        if node.name in ("relu", "leaky_relu") and (slopes := slopes_of(node)):
            x = node.args[0]
            mask = self._mask(node if node.name == "relu" else x, *slopes[:2], node)
            mirror = replace(node, op=scale_by_mask, args=(self.tolerant(x), mask, 1, slopes[2]))
            return self._noted(mirror, node)
        if node.name == "hardtanh" and (slopes := slopes_of(node)) and math.isfinite(sum(slopes)):
            x, (low, high, _) = node.args[0], slopes
            masks = self._mask(x, low, high, node), self._mask(x, (low + high) / 2, math.nan, node)
            return replace(node, op=clamp_by_masks, args=(self.tolerant(x), *masks, low, high))
        if is_random(node) and rule is not ATTENTION:
            return None  # a dropout's noise takes a bit an element, exactly
        if rule and rule.derives_from and (rule is not ATTENTION or self._reruns_attention):
            mirror = self._relaxed(node, rule.derives_from)
            if not self.lossy.isdisjoint(mirror.inputs):
                return self._noted(mirror, node)
        is_noise = [is_random(x) for x in node.inputs if not x.spec or x.spec.shape] == [True]
        if is_noise or not node.spec:
            return None
        return replace(self.exact(node))  # it can be packed, or computed from exact values

    def _lossy_item(self, node: Node, stored: Node) -> Node | None:
        call, index = node.args
        if call in self.norms and index == 0 and (x := self.tolerant(call.inputs[0])) in self.lossy:
            mirror = norms.derive_result(self.norms[call], node, x, self.exact)
            parts = ancestors([mirror], stop=lambda each: each in self.source)
            self.lossy.update(
                each for each in parts if x in ancestors([each], self.source.__contains__)
            )
            self.readers.setdefault(x, []).append((mirror, Kind.PLAIN, Style.BY_RANK))
            return replace(mirror, module=node.module, label=node.label)
        if call.name == "native_dropout" and index == 0 and call.arguments["train"] is not False:
            mask = next((x for x in self.graph.users[call] if x.args[1] == 1), None)
            if mask is not None and (rate := call.arguments["p"]) < 1:
                operands = self.tolerant(call.args[0]), self.exact(mask), 1 / (1 - rate), 0
                return replace(node, op=scale_by_mask, args=operands)
        if (whole := self.tolerant(call)) in self.lossy:
            mirror = replace(node, args=(whole, index))
            self.must_compute.add(mirror)
            return mirror
        is_statistic = index > 0 or not node.spec or node.spec.dtype not in DTYPES
        return None if is_statistic else replace(self.exact(node))

    def _read(self, node: Node) -> Node:
        return self.gradients[node] if node.is_gradient else self.exact(node)

    def _relaxed(self, node: Node, operands: Collection[str]) -> Node:
        """Return a copy that reads lossy mirrors for those of the operands that bear it."""
        given = node.arguments
        if not has_smooth_slope(node.name, given.get):
            operands = ()
        # A small divisor would magnify the noise, unless the whole row shares it.
        is_by_tensor = node.name == "div" and isinstance(given["other"], Node)
        if is_by_tensor and (self._count(given["other"]) == self._count(node) or node.kwargs):
            operands = ()

        def read(x: Node) -> Node:
            is_joined = node.info.is_pointwise and node.spec and len(node.inputs) > 1
            is_broadcast = is_joined and self._count(x) < self._count(node)
            return self._read(x) if x.is_gradient or is_broadcast else self.tolerant(x)

        changes = {name: map_nodes(read, given[name]) for name in operands if name in given}
        return node.with_inputs(self._read).with_arguments(changes)

    def _noted(self, mirror: Node, node: Node) -> Node:
        """Record how `mirror`, a copy of `node`, reads lossy values, and when that is unsafe."""
        rule, read = rule_for(node.name), [x for x in nodes_in(mirror.args) if x in self.lossy]
        if rule is None or not read:
            return mirror
        kind, style, given = rule.kind, rule.style, node.arguments
        check = self._check
        if len(read) > 1 and rule.reads:
            kind = max(kind, Kind.PRODUCT)
        if rule is ATTENTION and not node.is_gradient:
            operands = given["query"], given["key"], given["scale"]
            self.checks[mirror] = check(hazards.large_products, operands)
        elif style is Style.PROBABILITIES and not node.is_gradient:
            kind, style = Kind.EXPONENTIAL, Style.BY_RANK
            self.checks[mirror] = check(hazards.large_scores, (given["self"], given["dim"]))
        elif kind is Kind.CURVED and (x := given.get("self") or given.get("self_or_result")):
            self.checks[mirror] = check(hazards.outliers, (x,))
        for each in read:
            self.readers.setdefault(each, []).append((mirror, kind, style))
        return mirror

    def _check(self, test: Callable[..., hazards.Suspicion], operands: tuple[Any, ...]) -> Node:
        return self._checks.setdefault((test, *operands), Node(test, operands))

    def _gradient(self, node: Node) -> Node:
        if stack := _as_stack(node):
            return stack.with_inputs(self._read)
        rule, given = rule_for(node.name), node.arguments
        if self.is_excluded(node) or not self._uses_masks:
            rule = None
        elif (
            (slopes := slopes_of(node))
            and is_backward(node.name)
            and not given["self"].is_gradient
            and node.tensor.dtype in DTYPES
            and self._count(node) >= LEAST_ELEMENTS
        ):
            mask = self._mask(given["self"], *slopes[:2], node)
            operands = self._read(node.args[0]), mask, 1, slopes[2]
            return replace(node, op=scale_by_mask, args=operands, kwargs={})
        changes: dict[str, Any] = {}
        if node.name.removesuffix("_backward") in norms.BATCH_NORMS and given.get("train", True):
            changes = dict.fromkeys(
                norms.RUNNING_STATISTICS
            )  # unread, and they change at the next call
        if rule is None:
            return node.with_inputs(self._read).with_arguments(changes)
        reads = rule.reads if is_backward(node.name) else rule.derives_from
        trains_weight = given.get("output_mask", (True, True))[1]
        unread = unread_operands(node.name, given.get("train", True), trains_weight) * is_backward(
            node.name
        )
        reads = tuple(x for x in reads if x not in unread)
        if rule is ATTENTION:
            results = [name for name in _ATTENTION_RESULTS if name in given]
            is_rerun = all(self.tolerant(given[name]) in self.must_compute for name in results)
            reads = (*reads, *results) if is_rerun else ()
        changes |= {name: self._blank(given[name]) for name in unread}
        mirror = self._relaxed(node, reads).with_arguments(changes)
        if node.name == "mm" and (found := self._scaled_afterwards(mirror)):
            self._noted(found.args[0], node)
            return found
        return self._noted(mirror, node)

    def _scaled_afterwards(self, product: Node) -> Node | None:
        """Move a gradient's constant factor, such as LoRA's, to the product's smaller result."""
        for at, operand in enumerate(product.args):
            scaled = operand.root
            is_scaled = scaled.name == "mul" and isinstance(scaled.args[1], (int, float))
            is_same = is_scaled and scaled.is_gradient and scaled.args[0].spec == scaled.spec
            if is_same and 4 * self._count(product) < self._count(scaled):
                args = [*product.args]
                args[at] = _viewing(operand, scaled.args[0])
                inner = replace(product, args=(*args,))
                factor: Node = replace(scaled, args=(inner, scaled.args[1]), spec=product.spec)
                return factor
        return None


def _summands(node: Node) -> list[Node]:
    is_sum = node.name == "add" and not node.kwargs and len(node.inputs) == 2
    return [x for each in node.inputs for x in _summands(each)] if is_sum else [node]


def _as_stack(node: Node) -> Node | None:
    """Dynamo turns `q, k, v = x` into three selections, whose gradients are padded and added."""
    if node.name != "add" or not any(x.name == "select_backward" for x in node.inputs):
        return None
    parts = _summands(node)
    if any(x.name != "select_backward" or x.spec != node.spec for x in parts):
        return None
    dim, by_place = parts[0].args[2], {x.args[2:]: x.args[0] for x in parts}
    places = [(dim, at) for at in range(len(parts))]
    if node.tensor.shape[dim] != len(parts) or by_place.keys() != set(places):
        return None
    return replace(node, op=torch.ops.aten.stack.default, args=([*map(by_place.get, places)], dim))


def _viewing(view: Node, base: Node) -> Node:
    """Return the same view of another tensor with the same layout."""
    return (
        replace(view, args=(_viewing(view.args[0], base), *view.args[1:])) if view.is_view else base
    )
