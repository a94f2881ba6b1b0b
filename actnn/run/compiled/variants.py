"""`Variant`: a program, compiled at fixed widths and with one way for each of its stretches."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from torch import Tensor, fx

from actnn._torch import compiler, dispatch
from actnn.codec import columns, lowering
from actnn.plan.peak import Way
from actnn.run.compiled.program import Program
from actnn.run.compiled.recomputing import recompute_blocks
from actnn.run.compiled.tracing import Setting, Tracer

_variants: weakref.WeakValueDictionary[int, Variant] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def compressed_call(variant: int, number: int, noise: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    """What stands in a graph in place of an operation."""
    found = _variants[variant]
    if dispatch.is_functionalizing():
        return found.tracer.trace(number, noise, args, kwargs)
    return found.program.operations[number].function(*args, **kwargs)


def packed_inputs(variant: int, block: int, noise: Tensor, /, *inputs: Tensor) -> None:
    if dispatch.is_functionalizing():
        _variants[variant].tracer.pack_inputs(block, noise, inputs)


fx.node.has_side_effect(packed_inputs)


class Variant:
    """The nodes from `cut` on are left out: they read lazy logits, which no compiler knows."""

    # Under an activation budget: of the inputs that its widths were for, and if it has missed.
    sizes: tuple[int, ...] = ()
    has_overrun = False

    def __init__(
        self,
        program: Program,
        setting: Setting,
        cut: int | None,
        backend: compiler.Backend,
        inputs: Sequence[Any],
    ) -> None:
        self.program, self.setting, self.cut = program, setting, cut
        self.tracer, self.handed_over = Tracer(program, setting), list[fx.Node]()
        _variants[number := next(_numbers)] = self
        module, copies = compiler.copy_of(program.module)
        graph = module.graph
        if cut is not None:
            self._cut(graph, copies, cut)
        # A tensor on the host, such as a tag, would rule out CUDA graphs.
        self._inputs = [at for at in range(len(inputs)) if at not in program.roots]
        for root in (each for each in program.roots if each is not None):
            graph.erase_node(copies[program.placeholders[root]])
        noise, example = compiler.add_input(graph, "noise", columns.noise_table(0, program.device))
        self._wrap_operations(number, noise, copies)
        module.recompile()
        lowering.register()
        is_replayed = any(way not in (Way.KEEP, Way.PACK) for way, _ in setting.ways)
        with compiler.with_joint_pass(recompute_blocks) if is_replayed else nullcontext():
            examples = [*map(inputs.__getitem__, self._inputs), example]
            self._compiled: Callable[..., Any] = backend(module, examples)
        self.sites = self.tracer.sites()

    def __call__(self, inputs: Sequence[Any], seed: int) -> Sequence[Any]:
        """The graph's outputs, or with a cut the values of `handed_over`."""
        noise = columns.noise_table(seed, self.program.device)
        outputs: Sequence[Any] = self._compiled(*map(inputs.__getitem__, self._inputs), noise)
        return outputs

    def _cut(self, graph: fx.Graph, copies: dict[fx.Node, fx.Node], cut: int) -> None:
        """Both parts get every change of autocast and of the gradient mode."""
        tail = self.program.nodes[cut:]
        read = {x: None for node in tail for x in node.all_input_nodes}
        rest = {*tail, *self.program.placeholders}
        self.handed_over = [x for x in read if x not in rest and not compiler.sets_state(x.target)]
        graph.output_node().args = (tuple(map(copies.__getitem__, self.handed_over)),)
        for node in reversed(tail[:-1]):
            if not compiler.sets_state(node.target):
                graph.erase_node(copies[node])

    def _wrap_operations(self, own: int, noise: fx.Node, copies: dict[fx.Node, fx.Node]) -> None:
        program = self.program
        for number in program.operations:
            if self.cut is None or number < self.cut:
                node = copies[program.nodes[number]]
                node.op, node.target = "call_function", compressed_call
                node.args = own, number, noise, *node.args
        for nth, block in enumerate(program.blocks):
            is_wanted = self.setting.ways[2 * nth + 1][0] is Way.RECOMPUTE_PACKED
            if is_wanted and block.root in self.setting.packs_inputs:
                first = copies[program.nodes[block.nodes.start]]
                with noise.graph.inserting_before(first):
                    inputs = map(copies.__getitem__, block.inputs)
                    noise.graph.call_function(packed_inputs, (own, nth, noise, *inputs))
