"""Chooses what crosses from a block's forward pass to its backward pass.

Every value that backward needs is either stored or computed again from its operands. Storing costs
bytes, and computing costs seconds, which a policy prices in bytes. The cheapest choice is a minimum
cut of the graph of mirrors.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping
from typing import NamedTuple

import networkx as nx
import torch

from actnn.graph import Node, Role, ancestors, evaluate, users_in
from actnn.plan.cost import seconds_of
from actnn.plan.hardware import Hardware
from actnn.rules.backward import Backward
from actnn.rules.operators import passes
from actnn.rules.pooling import Pooling
from actnn.rules.table import ATTENTION, LEAST_ELEMENTS, rule_for
from actnn.rules.thresholds import compared_in
from actnn.rules.values import is_random

_TYPICAL_BITS = 4.3  # with a format's tables
_SHARED_BY = 16  # blocks, for an argument such as an attention mask
_SCALE = 16  # capacities are whole numbers, so that the flow has no round-off
_SOURCE, _SINK = -1, -2


class Storage(enum.Enum):
    """How a value waits for backward."""

    KEEP = "exact"
    BITS = "mask"
    POSITIONS = "positions"
    PACK = "packed"
    ALIAS = "shared"  # a lossy mirror whose exact value is at hand anyway


class Recompute(enum.IntEnum):
    """What backward may compute again."""

    NOTHING = 0  # as in plain PyTorch
    CHEAP = 1  # no product with a weight, no exact attention and no random draw
    ANYTHING = 2


class Policy(NamedTuple):
    recompute: Recompute
    bytes_a_second: float  # how many stored bytes one second of backward is worth
    replays_draws: bool = True  # a CUDA graph cannot rewind a random stream


Cut = Mapping[Node, Storage]  # the mirrors that are stored; the others are computed


def pooling_of(node: Node) -> Pooling | None:
    """Return the pooling whose indices the node is, if they can be stored as positions."""
    if not (node.is_item and node.args[1] == 1 and node.args[0].name.startswith("max_pool")):
        return None
    call, spec = node.args[0], node.tensor
    rank = int(call.name[len("max_pool")])
    is_usual = spec.is_dense and (spec.strides[-1] == 1 or spec.strides[-rank - 1] == 1)
    return Pooling.of(rank, call.arguments) if is_usual else None


def is_shared_argument(node: Node, backward: Backward) -> bool:
    """Whether an input is of the kind that all blocks get, such as a mask or a rotary table."""
    graph = backward.graph
    if (
        node.role is not Role.ARGUMENT
        or (at := graph.inputs.index(node)) in graph.arguments[:1]
        or graph.input_gradients[at]
    ):
        return False
    outputs = [x.spec.shape for x in graph.outputs if isinstance(x, Node) and x.spec]
    return node.tensor.shape not in outputs


def is_small_state(node: Node, backward: Backward) -> bool:
    """Whether a weight or a buffer is small enough to be copied for backward."""
    sizes, graph = backward.sizes, backward.graph
    largest = max((x.tensor.nbytes(sizes) for x in graph.output_gradients if x), default=0)
    return len(node.tensor.moving_dims) <= 1 or 32 * node.tensor.nbytes(sizes) <= largest


class _Prices:
    """What it costs to store or to compute each mirror, in bytes. None forbids it."""

    def __init__(self, backward: Backward, policy: Policy, hardware: Hardware) -> None:
        self._backward, self._policy, self._hardware = backward, policy, hardware
        self._sizes, self._in_forward = backward.sizes, backward.graph.users
        self._users = users_in(backward.nodes)

    def _pass_over(self, nbytes: float) -> float:
        seconds = max(nbytes / self._hardware.bandwidth, self._hardware.launch_seconds)
        return self._policy.bytes_a_second * seconds

    def _is_mask(self, node: Node) -> bool:
        is_known = node.op is passes or compared_in(node, self._backward.graph) is not None
        return is_known and node.tensor.dtype is torch.bool

    def to_store(self, mirror: Node) -> tuple[float, Storage] | None:
        backward, is_plain = self._backward, self._policy.recompute is Recompute.NOTHING
        node = backward.source.get(mirror)
        if node is None or node.spec is None or mirror in backward.must_compute:
            return None
        if node.role in (Role.PARAMETER, Role.BUFFER):
            return 0.0, Storage.KEEP
        nbytes, count = node.spec.nbytes(self._sizes), evaluate(node.spec.distinct, self._sizes)
        if is_shared_argument(node, backward):
            nbytes //= _SHARED_BY
        is_extra = node not in self._in_forward  # then the forward pass would have to compute it
        if is_extra and (is_plain or backward.is_excluded(node) or not self._is_mask(node)):
            return None
        options = [] if node.is_view or mirror.is_view else [(float(nbytes), Storage.KEEP)]
        work = self._pass_over(node.spec.nbytes(self._sizes))
        if backward.is_packable(mirror):
            copying = 2 * work * node.is_view
            options.append((count * _TYPICAL_BITS / 8 + work + copying, Storage.PACK))
        if not (is_plain or node.is_view or backward.is_excluded(node) or count < LEAST_ELEMENTS):
            if (node.spec.dtype is torch.bool or node.name == "bernoulli") and node.spec.is_dense:
                options.append((count / 8 + work, Storage.BITS))
            elif pooling := pooling_of(node):
                options.append((count * pooling.bits / 8 + work, Storage.POSITIONS))
        return min(options, key=lambda option: option[0], default=None)

    def to_compute(self, mirror: Node) -> float | None:
        backward, node = self._backward, self._backward.source.get(mirror)
        if mirror.op is None:
            return None
        is_repeated = node in self._in_forward and not (mirror.is_view or mirror.is_item)
        if is_repeated and node is not None and not self._may_repeat(mirror, node):
            return None
        results = [mirror] if mirror.spec else self._users[mirror]
        nbytes = sum(x.spec.nbytes(self._sizes) for x in results if x.spec)
        seconds = seconds_of(mirror, nbytes, backward.sizes, self._hardware)
        return self._policy.bytes_a_second * seconds

    def _may_repeat(self, mirror: Node, node: Node) -> bool:
        backward, recompute, rule = self._backward, self._policy.recompute, rule_for(node.name)
        if recompute is Recompute.NOTHING or backward.is_excluded(node):
            return False
        if rule is ATTENTION and mirror in backward.lossy:
            return True
        if is_random(mirror):
            return recompute is Recompute.ANYTHING and self._policy.replays_draws
        if recompute is Recompute.ANYTHING:
            return True
        if mirror in backward.lossy and any(x.input.root is node for x in backward.norms.values()):
            return False  # only the norm's own statistics keep its input's noise in proportion
        weights = [x.root for x in node.inputs if x in backward.weights]
        if (
            rule is ATTENTION
            or node.info.namespace not in ("aten", "")
            or (weights and rule and rule.is_product)
        ):
            return False
        is_cast = node.name == "_to_copy" and node.args[0].root.role is Role.PARAMETER
        return is_cast or all(x.op is not None or is_small_state(x, backward) for x in weights)


def _minimum_cut(
    mirrors: list[Node],
    needed: set[Node],
    to_store: Mapping[Node, tuple[float, Storage] | None],
    to_compute: Mapping[Node, float | None],
) -> dict[Node, Storage]:
    """Mirror i is computed if vertex 2i is on the sink's side, and is at hand if 2i + 1 is."""
    number = {node: at for at, node in enumerate(mirrors)}
    network = nx.DiGraph()
    network.add_nodes_from([_SOURCE, _SINK])

    def connect(start: int, end: int, cost: float | None) -> None:
        network.add_edge(
            start, end, **({} if cost is None else {"capacity": int(_SCALE * cost) + 1})
        )

    for node, at in number.items():
        stored = to_store[node]
        connect(_SOURCE, 2 * at, to_compute[node])
        connect(2 * at, 2 * at + 1, stored and stored[0])
        for each in node.inputs:
            connect(2 * number[each] + 1, 2 * at, None)
        if node in needed:
            connect(2 * at + 1, _SINK, None)
    flow = nx.algorithms.flow.boykov_kolmogorov
    _, (_, in_backward) = nx.minimum_cut(network, _SOURCE, _SINK, flow_func=flow)

    def is_stored(node: Node) -> bool:
        return 2 * number[node] not in in_backward

    used = ancestors([x for x in mirrors if x in needed], is_stored)
    return {x: stored[1] for x in used if is_stored(x) and (stored := to_store[x])}


def choose_cut(backward: Backward, policy: Policy, hardware: Hardware) -> Cut:
    """Return the mirrors to store, and how, at the least cost in bytes and priced seconds."""
    mirrors = [x for x in backward.nodes if not x.is_gradient]
    needed = {x for node in backward.nodes if node.is_gradient for x in node.inputs}
    needed = {x for x in (*needed, *backward.results) if x and not x.is_gradient}
    prices = _Prices(backward, policy, hardware)
    to_store = {x: prices.to_store(x) for x in mirrors}
    to_compute = {x: prices.to_compute(x) for x in mirrors}
    cut = _minimum_cut(mirrors, needed, to_store, to_compute)
    # One cut cannot know that a value's exact mirror makes its lossy one free, so cut again.
    used = ancestors([x for x in mirrors if x in needed], cut.__contains__)
    exact = {backward.source[x] for x in used if x in backward.source and x not in backward.lossy}
    free = [x for x in mirrors if x in backward.lossy and backward.source.get(x) in exact]
    if not (
        free := [x for x in free if x not in backward.must_compute and x.spec and not x.is_view]
    ):
        return cut
    to_store |= dict.fromkeys(free, (0.0, Storage.ALIAS))
    needed |= {backward.exact(backward.source[x]) for x in free}
    return _minimum_cut(mirrors, needed, to_store, to_compute)
