"""Turns a cut into two straight-line lists of operators, one for each direction."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from actnn._torch.operators import in_place_form
from actnn.graph import Node, Role, Spec, ancestors, nodes_in, users_in
from actnn.plan.cut import Cut, Storage, is_shared_argument, is_small_state, pooling_of
from actnn.plan.fusion import Fuser, Kernel
from actnn.plan.sites import Site, sites_in
from actnn.rules.backward import Backward
from actnn.rules.operators import LOOSELY_LAID_OUT, laid_out, passes
from actnn.rules.values import is_random


@dataclass(frozen=True, eq=False)
class Step:
    """An operator that the runtime supplies: a method of the running call, by its name."""

    method: str
    index: int = -1  # of the site or the kernel


class Saved(NamedTuple):
    """A tensor that the forward function hands to the backward function."""

    value: Node  # of the graph
    storage: Storage
    site: int  # its number, if it is packed
    is_copy: bool  # of a weight or a buffer, which might change before backward
    is_held_anyway: bool  # by the model, or on behalf of all blocks


class Function(NamedTuple):
    """A straight-line function. Its lines read its parameters and earlier lines."""

    parameters: Sequence[Node]
    lines: Sequence[Node]
    results: Sequence[object]


class Schedule:
    """What one cut of a block runs.

    The forward function takes the graph's inputs, and returns its outputs and then the saved
    tensors. The backward function takes those and then the outputs' gradients.

    Args:
        backward: the backward graph.
        cut: the mirrors that are stored.
        fuses: whether elementwise chains of backward become programs.
        stores_last: whether the forward function starts with the graph's operators, unchanged.
    """

    def __init__(self, backward: Backward, cut: Cut, fuses: bool = True, stores_last: bool = False) -> None:
        self.graph, self.mirrors, self.cut, self._fuses = backward.graph, backward, cut, fuses
        sites = sites_in(backward, cut)
        self.sites: list[Site] = [*sites.values()]
        self.site_numbers = {mirror: at for at, mirror in enumerate(sites)}
        self.kernels: list[Kernel] = []
        stored = [x for x, storage in cut.items() if storage is not Storage.ALIAS]
        self.used = self._used(backward.results)
        computed = [x for x in self.used if x not in cut and not x.is_gradient]
        self._draws = [*dict.fromkeys(backward.source[x] for x in computed if is_random(x))]
        # See Note [Weights that change].
        repeated = [x for x in computed if x not in backward.source or backward.source[x] in self.graph.users]
        reread = {backward.source.get(x.root) for node in repeated if not node.is_view for x in node.inputs}
        state = [x for x in self.graph.inputs if x in reread and x.role is not Role.ARGUMENT]
        self._copied = {x for x in state if is_small_state(x, backward)}
        self._copied |= {self.graph.inputs[at] for at in self.graph.mutated}
        self.watched = [at for at, x in enumerate(self.graph.inputs) if x in state and x not in self._copied and backward.exact(x) in cut]
        self._saved_as = {x: self._describe(x) for x in stored}
        self.saved: list[Saved] = [*dict.fromkeys(self._saved_as.values())]
        self.forward = self._stores_after_forward() if stores_last else _with_reuse(self._forward())
        self.backward = self.function_for(backward.results)

    def _used(self, wanted: Sequence[Node | None]) -> list[Node]:
        aliases = [self._target(x) for x, storage in self.cut.items() if storage is Storage.ALIAS]
        return ancestors([*filter(None, wanted), *aliases], self.cut.__contains__)

    def _target(self, alias: Node) -> Node:
        return self.mirrors.exact(self.mirrors.source[alias])

    def _describe(self, mirror: Node) -> Saved:
        value, storage = self.mirrors.source[mirror], self.cut[mirror]
        is_kept = storage is Storage.KEEP
        is_copy = is_kept and value in self._copied
        is_state = value.role in (Role.PARAMETER, Role.BUFFER)
        is_free = is_kept and not is_copy and (is_state or is_shared_argument(value, self.mirrors))
        return Saved(value, storage, self.site_numbers.get(mirror, -1), is_copy, is_free)

    # ---- Forward

    def _store(self, saved: Saved) -> Node:
        value = saved.value
        if saved.storage is Storage.PACK:
            site = self.sites[saved.site]
            statistics = (site.norm.mean, site.norm.inverse) if site.norm else (None, None)
            return Node(Step("pack", saved.site), (value, *statistics, [*site.checks]))
        if saved.storage is Storage.POSITIONS:
            pooled = value.args[0].args[0].tensor.shape
            return Node(Step("pack_positions"), (pooling_of(value), value, [*pooled], [*value.tensor.strides]))
        if saved.storage is Storage.BITS and value.op is passes:
            return Node(Step("mask_between"), (*value.args, [*value.tensor.strides]))
        if saved.storage is Storage.BITS:
            return Node(Step("mask_of"), (value, [*value.tensor.strides]))
        return Node(Step("copy"), (value,), spec=value.spec) if saved.is_copy else value

    def _stores_after_forward(self) -> Function:
        graph, stores = self.graph, [self._store(each) for each in self.saved]
        extra = [x for x in ancestors(stores, graph.users.__contains__) if x not in graph.users]
        return Function(graph.inputs, [*graph.forward, *extra], [*graph.outputs, *stores])

    def _forward(self) -> Function:
        """Each value is stored as late as possible, which is when it would be freed."""
        graph, stores = self.graph, [self._store(each) for each in self.saved]
        place = {x: at for at, x in enumerate(graph.forward)} | dict.fromkeys(graph.inputs, -1)
        last_use = dict(place)
        for node in graph.forward:
            last_use |= dict.fromkeys((x.root for x in node.inputs), place[node])
        after: dict[int, list[Node]] = {}
        for store in stores:
            extra = ancestors([store], place.__contains__)
            moment = max(place[x] for x in extra if x in place) if place.keys() & extra else -1
            value = next((x for x in extra if x in place), None)
            if value and value.op is not None:
                moment = max(moment, last_use[value.root])
            while moment + 1 < len(graph.forward) and graph.forward[moment + 1].is_item:
                moment += 1
            after.setdefault(moment, []).extend(x for x in extra if x not in place)
        states = {x: Node(Step("random_state"), (graph.device,)) for x in self._draws}
        lines = [*after.get(-1, ())]
        for at, node in enumerate(graph.forward):
            lines += [*([states[node]] if node in states else []), node, *after.get(at, ())]
        results = [*graph.outputs, *stores, *states.values()]
        return _fuse_relus(Function(graph.inputs, [*dict.fromkeys(lines)], results))

    # ---- Backward

    def function_for(self, wanted: Sequence[Node | None]) -> Function:
        """Return a function of the saved tensors and the outputs' gradients."""
        return _with_reuse(_BackwardWriter(self, wanted).function, self.kernels)


class _BackwardWriter:
    """Emits gradients in PyTorch's order, and every other value when it is first needed."""

    def __init__(self, schedule: Schedule, wanted: Sequence[Node | None]) -> None:
        self._schedule, self._cut, backward = schedule, schedule.cut, schedule.mirrors
        given = [x for x in schedule.graph.output_gradients if x]
        saved = {x: Node(spec=x.value.spec if x.storage is Storage.KEEP else None) for x in schedule.saved}
        self._buffers = {mirror: saved[x] for mirror, x in schedule._saved_as.items()}
        self._states = {x: Node() for x in schedule._draws}
        self._done: dict[Node, Node] = {x: x for x in given}
        self._done |= {x: y for x, y in self._buffers.items() if self._cut[x] is Storage.KEEP}
        self._lines: list[Node] = []
        self._kernels: dict[Node, Kernel | None] = {}
        used = schedule._used(wanted)
        self._users, self._wanted = users_in(x for x in used if x not in self._cut), set(wanted)
        self._fuser = Fuser(backward, self._cut, self._done, self._users) if schedule._fuses else None
        gradients = [x for x in backward.gradients.values() if x in self._users and x.op]
        # A comparison or an index that is computed again must come out as it did the first time.
        strict = [x for x in used if x.spec and not (x.is_gradient or x in self._cut or x.spec.dtype.is_floating_point)]
        self._bit_exact = set(ancestors(strict, self._cut.__contains__))
        fused: set[Node] = set()
        for at, node in enumerate(gradients):
            if node in fused or node in self._done or node.is_view:
                continue
            later = [x for x in gradients[at + 1 :] if x not in fused and x not in self._done]
            group = self._fuser and self._fuser.for_gradients(node, later, self._is_read_outside)
            if group:
                fused.update(group[1])
                self._compute(self._leaves_of(group[0]))
                self._launch(group[0])
            else:
                self._compute([node])
        self._compute([*filter(None, wanted)])
        parameters = [*saved.values(), *self._states.values(), *given]
        self.function = Function(parameters, self._lines, [x and self._done[x] for x in wanted])

    def _is_read_outside(self, node: Node, members: Collection[Node]) -> bool:
        return node in self._wanted or any(
            self._is_read_outside(x, members) if x.is_view else x not in members
            for x in self._users[node]
        )

    @staticmethod
    def _leaves_of(kernel: Kernel) -> list[Node]:
        return [leaf.node for leaf in kernel.leaves if leaf.storage is Storage.KEEP]

    def _needs(self, node: Node) -> list[Node]:
        if self._cut.get(node) is Storage.ALIAS:
            return [self._schedule._target(node)]
        if node not in self._kernels:
            fuser = None if node.is_gradient else self._fuser
            self._kernels[node] = fuser and fuser.for_value(node, node not in self._bit_exact)
        if kernel := self._kernels[node]:
            return self._leaves_of(kernel)
        return [] if node in self._cut else node.inputs

    def _compute(self, nodes: Sequence[Node]) -> None:
        pending = [*nodes][::-1]
        while pending:
            if (node := pending[-1]) in self._done:
                pending.pop()
            elif missing := [x for x in self._needs(node) if x not in self._done]:
                pending += missing[::-1]
            else:
                self._emit(pending.pop())

    def _add(self, node: Node, line: Node) -> None:
        self._lines.append(line)
        self._done[node] = line

    def _launch(self, kernel: Kernel) -> None:
        schedule = self._schedule
        tensors = [(self._done if x.storage is Storage.KEEP else self._buffers)[x.node] for x in kernel.leaves]
        self._lines.append(line := Node(Step("launch", len(schedule.kernels)), (*tensors,)))
        schedule.kernels.append(kernel)
        for at, node in enumerate(kernel.outputs):
            spec = node.tensor.compacted(schedule.mirrors.sizes)
            self._add(node, Node(operator.getitem, (line, at), spec=spec))

    def _emit(self, node: Node) -> None:
        storage, source = self._cut.get(node), self._schedule.mirrors.source.get(node)
        if storage is Storage.ALIAS:
            self._done[node] = self._done[self._schedule._target(node)]
        elif kernel := self._kernels[node]:
            self._launch(kernel)
        elif storage is Storage.BITS:
            layout = [*node.tensor.shape], [*node.tensor.strides], node.tensor.dtype
            self._add(node, Node(Step("from_mask"), (self._buffers[node], *layout), spec=node.spec))
        elif storage is Storage.POSITIONS and source is not None:
            sizes = source.args[0].args[0].tensor.shape, node.tensor.shape, node.tensor.strides
            args = pooling_of(source), self._buffers[node], *map(list, sizes)
            self._add(node, Node(Step("unpack_positions"), args, spec=node.spec))
        else:
            line = node.with_inputs(self._done.__getitem__)
            if is_replayed := source in self._states and is_random(node):
                state = self._states[source], self._schedule.graph.device
                self._lines.append(present := Node(Step("swap_random_state"), state))
            self._add(node, line)
            for item in (x for x in self._users.get(node, ()) if x.is_item):
                self._add(item, item.with_inputs(self._done.__getitem__))
            if is_replayed:
                self._lines.append(Node(Step("swap_random_state"), (present, state[1])))
            if node.op in LOOSELY_LAID_OUT:
                layout = [*node.tensor.shape], [*node.tensor.strides], node.tensor.dtype
                self._add(node, Node(laid_out, (line, *layout), spec=node.spec))


def owner_of(node: Node) -> Node:
    """Return the line that has allocated the memory of a line's result."""
    if node.is_item and (overwritten := node.args[0].kwargs.get("into")) and overwritten[node.args[1]]:
        return owner_of(overwritten[node.args[1]])
    is_alias = node.is_view or node.info.is_mutable or node.op is laid_out
    return owner_of(node.args[0]) if is_alias else node


def last_uses(function: Function) -> dict[Node, int]:
    """Return the last line that reads the memory of each owner. Results outlive all lines."""
    last = {owner_of(x): at for at, x in enumerate(function.lines)}
    for at, line in enumerate(function.lines):
        last |= {owner_of(x): max(at, last.get(owner_of(x), at)) for x in line.inputs}
    return last | dict.fromkeys(map(owner_of, nodes_in(function.results)), len(function.lines))


def _rewritten(function: Function, changes: dict[Node, Node]) -> Function:
    """Put lines in place of others."""
    new: dict[Node, Node] = {}
    for line in function.lines:
        new[line] = changes.get(line, line).with_inputs(lambda x: new.get(x, x))
    results = [new.get(x, x) if isinstance(x, Node) else x for x in function.results]
    return Function(function.parameters, [*new.values()], results)


def _is_spare(x: Node, line: Node, like: Spec, at: int, last: dict[Node, int]) -> bool:
    """Whether an operand is the function's own, is as large as a result, and dies at this line."""
    owner = owner_of(x)
    is_read_again = any(owner_of(each) is owner for each in line.inputs if each is not x)
    is_alike = all(y and y.is_dense and y.numel == like.numel and y.dtype is like.dtype for y in (x.spec, owner.spec))
    return owner.op is not None and owner.name != "constant" and last[owner] == at and is_alike and not is_read_again


def _can_overwrite(line: Node, at: int, last: dict[Node, int]) -> bool:
    first = line.args[0]
    return isinstance(first, Node) and first.spec == line.spec and _is_spare(first, line, line.tensor, at, last)


def _with_reuse(function: Function, kernels: Sequence[Kernel] = ()) -> Function:
    """Let pointwise operators overwrite an operand that dies, as the model's own code often did."""
    last, changes = last_uses(function), {}
    for at, line in enumerate(function.lines):
        if isinstance(line.op, Step) and line.op.method == "launch":
            kernel = kernels[line.op.index]
            into = [
                next((line.args[x] for x in slots if _is_spare(line.args[x], line, output.tensor, at, last)), None)
                for output, slots in zip(kernel.outputs, kernel.last_reads(), strict=True)
            ]
            changes |= {line: replace(line, kwargs={"into": into})} if any(into) else {}
        elif line.info.is_pointwise and line.spec and _can_overwrite(line, at, last):
            if in_place := in_place_form(line.op):
                changes[line] = replace(line, op=in_place)
    return _rewritten(function, changes)


def _fuse_relus(function: Function) -> Function:
    """Write a ReLU's mask in the same pass as its result."""
    masks = {
        line.args[0]: line
        for line in function.lines
        if isinstance(line.op, Step) and line.op.method == "mask_between" and line.args[0].name == "relu"
        and line.args[1] == 0 and line.args[2] != line.args[2] and line.args[0].tensor.is_dense
    }
    moved = set(masks.values())
    lines = [x for line in function.lines if line not in moved for x in (line, masks.get(line)) if x]
    function = function._replace(lines=lines)
    last, changes = last_uses(function), dict[Node, Node]()
    for at, relu in enumerate(lines):
        if relu in masks:
            x, strides = relu.args[0], [*relu.tensor.strides]
            out = torch.ops.aten.alias.default if _can_overwrite(relu, at, last) else Step("empty_like")
            changes[relu] = replace(relu, op=out)
            changes[masks[relu]] = replace(masks[relu], op=Step("relu_with_mask"), args=(x, relu, strides))
    return _rewritten(function, changes)
