"""Describes each value that a cut packs: its format, its readers, and when it must stay exact."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from actnn.codec.format import Scheme
from actnn.graph import Graph, Node, Sizes, Spec, ancestors, evaluate, users_in
from actnn.plan.cut import Cut, Storage
from actnn.rules.backward import Backward
from actnn.rules.conditioning import exponentials_at
from actnn.rules.hazards import outliers, wide_range
from actnn.rules.norms import Norm
from actnn.rules.styles import Statistics, scheme_for
from actnn.rules.table import Kind, Style, bounds_for, rule_for


class Site(NamedTuple):
    """A forward value that is packed."""

    value: Node
    name: str  # unique within the block, and the same in every graph that has this value
    layout: Spec  # of the dense values that are packed
    view: Spec  # the same memory, as the reader that has chosen the style sees it
    style: Style
    kind: Kind
    norm: Norm | None
    checks: tuple[Node, ...]  # if one of these holds, it is stored exactly
    bounds: tuple[float, float] | None  # beyond which no reader tells one value from another

    def scheme(self, sizes: Sizes) -> Scheme:
        statistics = self.norm and Statistics(
            evaluate(self.norm.count, sizes),
            evaluate(self.norm.inner, sizes),
            self.norm.is_by_row,
        )
        return scheme_for(self.style, self.view.at(sizes), statistics)._replace(bounds=self.bounds)


def _names(backward: Backward) -> dict[Node, str]:
    turns, names = Counter[str](), {}
    for node in (*backward.graph.inputs, *backward.graph.forward):
        if node.spec and node not in backward.weights:
            turns[name := f"{node.module}:{node.label or 'input'}"] += 1
            names[node] = f"{name}:{turns[name]}"
    return names


def _bounds_of(value: Node, graph: Graph) -> tuple[float, float] | None:
    if value in graph.outputs:
        return None
    found = {
        _bounds_of(x, graph) if x.is_view else bounds_for(x.name, x.arguments.get)
        for x in graph.users.get(value, ())
    }
    return found.pop() if len(found) == 1 else None


def sites_in(backward: Backward, cut: Cut) -> dict[Node, Site]:
    """Return the site of each mirror that the cut packs."""
    used = ancestors(filter(None, backward.results), cut.__contains__)
    users = users_in(x for x in used if x not in cut)
    names, sites = _names(backward), {}
    for mirror in (x for x in used if cut.get(x) is Storage.PACK):
        value = backward.source[mirror]
        layout = view = value.tensor.compacted(backward.sizes)
        style, kind, checks = Style.BY_RANK, Kind.PLAIN, dict[Node, None]()
        pending, seen, gradients, mixed = [mirror], {mirror}, [], set[Node]()
        while pending:
            node = pending.pop()
            is_same = (
                node.root is mirror
                and node.spec
                and node.spec.is_dense
                and node.spec.numel == layout.numel
            )
            for reader, its_kind, its_style in backward.readers.get(node, ()):
                if reader in users.get(node, ()):
                    kind = max(kind, its_kind)
                    # An outlier that a product makes is not among the values that are packed.
                    if (check := backward.checks.get(reader)) and not (
                        node in mixed and check.op is outliers
                    ):
                        checks[check] = None
                    if is_same and its_style > style:
                        style, view = its_style, node.tensor
            gradients += [x for x in users.get(node, ()) if x.is_gradient]
            further = [x for x in users.get(node, ()) if not x.is_gradient and x not in seen]
            seen.update(further)
            mixed.update(
                x
                for x in further
                if node in mixed or getattr(rule_for(x.name), "is_product", False)
            )
            pending += further
        if kind < Kind.PRODUCT and _follow_one_another(gradients):
            kind = Kind.PRODUCT
        if value.name in ("_softmax", "_safe_softmax") or style is Style.PROBABILITIES:
            style = Style.PROBABILITIES
        norms = (
            x
            for x in backward.norms.values()
            if x.input.root is value and x.input.tensor.numel == layout.numel
        )
        norm = next(norms, None) if value.tensor.is_dense else None
        view = norm.input.tensor if norm else view
        if not norm:  # only an outlier of its own drowns others, and not one of its cube
            own = Node(outliers, (value,))
            checks = dict.fromkeys(own if x.op is outliers else x for x in checks)
        checks |= {Node(wide_range, (x,)): None for x in exponentials_at(value, backward.graph)}
        sites[mirror] = Site(
            value,
            names[value],
            layout,
            view,
            style,
            kind,
            norm,
            (*checks,),
            _bounds_of(value, backward.graph),
        )
    return sites


def _follow_one_another(gradients: list[Node]) -> bool:
    """Whether one reader's result reaches another by pointwise steps, which squares the noise."""
    for node in gradients:
        before = ancestors(
            node.inputs, lambda x: not (x.info.is_pointwise or x.is_view or x.name == "sum")
        )
        if node.info.is_pointwise and not set(gradients).isdisjoint(before):
            return True
    return False
