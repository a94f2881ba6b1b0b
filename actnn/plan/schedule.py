"""Turns a cut into two straight-line lists of operators, one for each direction."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import NamedTuple

from actnn.graph import Node, Role, ancestors, users_in
from actnn.plan.cut import Cut, Storage, is_shared_argument, is_small_state, pooling_of
from actnn.plan.functions import Function, RuntimeCall, fuse_relus, with_reuse
from actnn.plan.fusion import EACH, Fuser, Kernel
from actnn.plan.sites import Site, sites_in
from actnn.plan.slices import Region, in_slices
from actnn.plan.views import with_fewer_views
from actnn.rules.backward import Backward
from actnn.rules.operators import LOOSELY_LAID_OUT, laid_out, passes
from actnn.rules.values import is_random


class Saved(NamedTuple):
    """A tensor that the forward function hands to the backward function."""

    value: Node  # of the graph
    storage: Storage
    site: int  # its number, if it is packed
    is_copy: bool  # of a weight or a buffer, which might change before backward
    is_held_anyway: bool  # by the model, or on behalf of all blocks


class Slicing(NamedTuple):
    """In how many slices each direction runs what treats each token alone."""

    forward: int = 1
    backward: int = 1


class Schedule:
    """What one cut of a block runs.

    The forward function takes the graph's inputs, and returns its outputs and then the saved
    tensors. The backward function takes those and then the outputs' gradients.

    Args:
        backward: the backward graph.
        cut: the mirrors that are stored.
        fuses: whether elementwise chains of backward become programs.
        stores_last: whether the forward function starts with the graph's operators, unchanged.
        slicing: the numbers of slices.
    """

    def __init__(
        self,
        backward: Backward,
        cut: Cut,
        fuses: bool = True,
        stores_last: bool = False,
        slicing: Slicing = Slicing(),
    ) -> None:
        self.graph, self.mirrors, self.cut, self._fuses = (
            backward.graph,
            backward,
            cut,
            fuses and slicing.backward == 1,
        )
        self.stores_last, self.slicing, self.regions = stores_last, slicing, list[Region]()
        self.sent = frozenset[int]()  # the saved tensors that wait on the host, by position
        sites = sites_in(backward, cut)
        self.sites: list[Site] = [*sites.values()]
        self.site_numbers = {mirror: at for at, mirror in enumerate(sites)}
        self.kernels: list[Kernel] = []
        stored = [x for x, storage in cut.items() if storage is not Storage.ALIAS]
        self.used = self._used(backward.results)
        computed = [x for x in self.used if x not in cut and not x.is_gradient]
        self._draws = [*dict.fromkeys(backward.source[x] for x in computed if is_random(x))]
        # See Note [Weights that change].
        repeated = [
            x
            for x in computed
            if x not in backward.source or backward.source[x] in self.graph.users
        ]
        reread = {
            backward.source.get(x.root)
            for node in repeated
            if not node.is_view
            for x in node.inputs
        }
        # An argument that PyTorch would save has to stay as it is without actnn, too.
        trusted = {x.root for node in self.graph.backward for x in node.inputs}
        state = [
            x
            for x, gradient in zip(self.graph.inputs, self.graph.input_gradients, strict=True)
            if x in reread and not (x.role is Role.ARGUMENT and (gradient or x in trusted))
        ]
        self._copied = {x for x in state if is_small_state(x, backward)}
        self._copied |= {self.graph.inputs[at] for at in self.graph.mutated}
        self.watched = [
            at
            for at, x in enumerate(self.graph.inputs)
            if x in state and x not in self._copied and cut.get(backward.exact(x)) is Storage.KEEP
        ]
        self._saved_as = {x: self._describe(x) for x in stored}
        self.saved: list[Saved] = [*dict.fromkeys(self._saved_as.values())]
        weights = backward.weights
        if stores_last:
            self.forward = self._stores_after_forward()
        else:
            self.forward = with_reuse(
                fuse_relus(self._sliced(self._forward(), weights, slicing.forward))
            )
        whole = _BackwardWriter(self, backward.results).function
        weights = {
            x
            for x, saved in zip(whole.parameters, self.saved, strict=False)
            if saved.value in weights
        }
        self.backward = with_reuse(self._sliced(whole, weights, slicing.backward), self.kernels)

    def _sliced(self, function: Function, weights: Collection[Node], count: int) -> Function:
        sizes = self.mirrors.sizes
        if count > 1:
            function = in_slices(function, self.graph.tokens, count, weights, sizes, self.regions)
        return with_fewer_views(function)

    @cached_property
    def offer(self) -> tuple[Kernel, list[tuple[bool, int]]] | None:
        """A kernel that derives the block's one result from what it saves anyway, if there is one.

        Each leaf comes with whether it is a small weight, and with its position: among the inputs
        if it is, and otherwise among the saved tensors.
        """
        graph, mirrors = self.graph, self.mirrors
        mirror = (
            mirrors.tolerant(graph.outputs[-1])
            if len(graph.outputs) == len(graph.mutated) + 1
            else None
        )
        if mirror is None or mirror not in mirrors.lossy or mirror in self.cut:
            return None
        users = users_in(x for x in ancestors([mirror], self.cut.__contains__) if x not in self.cut)
        kernel, places = Fuser(mirrors, self.cut, (), users).for_value(mirror, may_round=True), []
        for leaf in kernel.leaves if kernel else ():
            value, is_small = mirrors.source.get(leaf.node), leaf.repeat != EACH
            if value is not None and value.role is Role.PARAMETER and is_small:
                places.append((True, graph.inputs.index(value)))
            elif (
                leaf.node in self._saved_as
                and self.cut[leaf.node] is leaf.storage
                and (is_small or leaf.storage is not Storage.KEEP)
            ):
                places.append((False, self.saved.index(self._saved_as[leaf.node])))
            else:
                return None
        return (kernel, places) if kernel else None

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
            return Node(RuntimeCall("pack", saved.site), (value, *statistics, [*site.checks]))
        if saved.storage is Storage.POSITIONS:
            pooled = value.args[0].args[0].tensor.shape
            return Node(
                RuntimeCall("pack_positions"),
                (pooling_of(value), value, [*pooled], [*value.tensor.strides]),
            )
        if saved.storage is Storage.BITS and value.op is passes:
            return Node(RuntimeCall("mask_between"), (*value.args, [*value.tensor.strides]))
        if saved.storage is Storage.BITS:
            return Node(RuntimeCall("mask_of"), (value, [*value.tensor.strides]))
        return Node(RuntimeCall("copy"), (value,), spec=value.spec) if saved.is_copy else value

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
        states = {x: Node(RuntimeCall("random_state"), (graph.device,)) for x in self._draws}
        lines = [*after.get(-1, ())]
        for at, node in enumerate(graph.forward):
            lines += [*([states[node]] if node in states else []), node, *after.get(at, ())]
        results = [*graph.outputs, *stores, *states.values()]
        return Function(graph.inputs, [*dict.fromkeys(lines)], results)

    # ---- Backward

    def function_for(self, wanted: Sequence[Node | None]) -> Function:
        """Return a function of the saved tensors and the outputs' gradients."""
        return with_reuse(_BackwardWriter(self, wanted).function, self.kernels)


class _BackwardWriter:
    """Emits gradients in PyTorch's order, and every other value when it is first needed."""

    def __init__(self, schedule: Schedule, wanted: Sequence[Node | None]) -> None:
        self._schedule, self._cut, backward = schedule, schedule.cut, schedule.mirrors
        given = [x for x in schedule.graph.output_gradients if x]
        saved = {
            x: Node(spec=x.value.spec if x.storage is Storage.KEEP else None)
            for x in schedule.saved
        }
        self._buffers = {mirror: saved[x] for mirror, x in schedule._saved_as.items()}
        self._states = {x: Node() for x in schedule._draws}
        self._done: dict[Node, Node] = {x: x for x in given}
        self._done |= {x: y for x, y in self._buffers.items() if self._cut[x] is Storage.KEEP}
        self._lines: list[Node] = []
        self._kernels: dict[Node, Kernel | None] = {}
        used = schedule._used(wanted)
        self._users, self._wanted = users_in(x for x in used if x not in self._cut), set(wanted)
        self._fuser = Fuser(backward, self._cut, self._done, self._users)
        gradients = [x for x in backward.gradients.values() if x in self._users and x.op]
        # A comparison or an index that is computed again must come out as it did the first time.
        strict = [
            x
            for x in used
            if x.spec and not (x.is_gradient or x in self._cut or x.spec.dtype.is_floating_point)
        ]
        self._bit_exact = set(ancestors(strict, self._cut.__contains__))
        fused: set[Node] = set()
        for at, node in enumerate(gradients):
            if node in fused or node in self._done or node.is_view:
                continue
            later = [x for x in gradients[at + 1 :] if x not in fused and x not in self._done]
            group = schedule._fuses and self._fuser.for_gradients(
                node, later, self._is_read_outside
            )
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
            may_round = self._schedule._fuses and node not in self._bit_exact
            self._kernels[node] = (
                None if node.is_gradient else self._fuser.for_value(node, may_round)
            )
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
        tensors = [
            (self._done if x.storage is Storage.KEEP else self._buffers)[x.node]
            for x in kernel.leaves
        ]
        self._lines.append(line := Node(RuntimeCall("launch", len(schedule.kernels)), (*tensors,)))
        schedule.kernels.append(kernel)
        for at, (node, spec) in enumerate(zip(kernel.outputs, kernel.layouts, strict=True)):
            self._add(node, Node(operator.getitem, (line, at), spec=spec))

    def _emit(self, node: Node) -> None:
        storage, source = self._cut.get(node), self._schedule.mirrors.source.get(node)
        if storage is Storage.ALIAS:
            self._done[node] = self._done[self._schedule._target(node)]
        elif kernel := self._kernels[node]:
            self._launch(kernel)
        elif storage is Storage.BITS:
            layout = [*node.tensor.shape], [*node.tensor.strides], node.tensor.dtype
            self._add(
                node, Node(RuntimeCall("from_mask"), (self._buffers[node], *layout), spec=node.spec)
            )
        elif storage is Storage.POSITIONS and source is not None:
            sizes = source.args[0].args[0].tensor.shape, node.tensor.shape, node.tensor.strides
            args = pooling_of(source), self._buffers[node], *map(list, sizes)
            self._add(node, Node(RuntimeCall("unpack_positions"), args, spec=node.spec))
        else:
            line = node.with_inputs(self._done.__getitem__)
            if is_replayed := source in self._states and is_random(node):
                state = self._states[source], self._schedule.graph.device
                self._lines.append(present := Node(RuntimeCall("swap_random_state"), state))
            self._add(node, line)
            for item in (x for x in self._users.get(node, ()) if x.is_item):
                self._add(item, item.with_inputs(self._done.__getitem__))
            if is_replayed:
                self._lines.append(Node(RuntimeCall("swap_random_state"), (present, state[1])))
            if node.op in LOOSELY_LAID_OUT:
                layout = [*node.tensor.shape], [*node.tensor.strides], node.tensor.dtype
                self._add(node, Node(laid_out, (line, *layout), spec=node.spec))
