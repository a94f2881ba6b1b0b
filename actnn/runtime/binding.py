"""A schedule as code, and as the formats and programs that it needs at given sizes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from actnn._torch.compiler import Backend
from actnn.codec.format import EXACT, VALUE, Format, format_for
from actnn.codec.programs import terms
from actnn.codec.programs.inputs import Inputs
from actnn.codec.programs.program import Program, program_for
from actnn.codec.programs.terms import Formula
from actnn.graph import Node, Role, Sizes, ancestors, evaluate, nodes_in
from actnn.plan.cut import Storage
from actnn.plan.entry import Size
from actnn.plan.footprint import saved_bytes, sizes_of_saved
from actnn.plan.functions import Function, is_step
from actnn.plan.fusion import EACH, Kernel
from actnn.plan.offloading import window_for
from actnn.plan.profiles import TYPICAL_BITS
from actnn.plan.schedule import Schedule
from actnn.plan.slices import ROWS
from actnn.rules.styles import with_options
from actnn.runtime.emit import emit
from actnn.runtime.step import Form

_MOST_BINDINGS = 256  # of one schedule, one for each set of sizes


class Code:
    """The two functions of a schedule, and what a call must know of their arguments."""

    def __init__(self, schedule: Schedule) -> None:
        graph, self.schedule = schedule.graph, schedule
        outputs = {x.root: at for at, x in enumerate(graph.outputs) if isinstance(x, Node)}
        kept = {at: x.value for at, x in enumerate(schedule.saved) if x.storage is Storage.KEEP and at not in schedule.sent}
        # Saved in the form of the output, they share its version, and autograd sees writes to it.
        self.saved_outputs = {at: outputs[x] for at, x in kept.items() if x in outputs}
        # The saved tensors that others may hold too, each with its place among inputs and outputs.
        places = {graph.inputs[at]: at for at in graph.arguments} | {x: len(graph.inputs) + at for x, at in outputs.items()}
        self.shared = {at: places[x] for at, x in kept.items() if x in places and not schedule.saved[at].is_copy}
        self.visible = {x: at for x, at in places.items() if x.op is None or graph.output_gradients[at - len(graph.inputs)]}
        self.fetched = [x.op.index for x in schedule.backward.lines if is_step(x, "fetch")]
        self.packed_at = {x.site: at for at, x in enumerate(schedule.saved) if x.site >= 0}
        self.trained = [at for at, x in enumerate(graph.input_gradients) if x]
        positions = {x.value: at for at, x in enumerate(schedule.saved)}
        self.watched_at = [positions[graph.inputs[at]] for at in schedule.watched]
        self.is_sampled = [graph.inputs[at].role is Role.PARAMETER for at in schedule.watched]
        self.differentiable = [at for at, x in enumerate(graph.output_gradients) if x]
        self.constant_outputs = [
            at for at, x in enumerate(graph.outputs) if isinstance(x, Node) and at not in self.differentiable
        ]
        self._compiled: Any = None
        self.binding = functools.lru_cache(_MOST_BINDINGS)(functools.partial(Binding, self))

    @functools.cached_property
    def forward(self) -> Callable[..., list[Any]]:
        return emit(self.schedule.forward, self.schedule.graph.symbols)

    @functools.cached_property
    def backward(self) -> Callable[..., list[Any]]:
        return emit(self.schedule.backward, self.schedule.graph.symbols)

    @functools.cached_property
    def regions(self) -> list[Callable[..., list[Any]]]:
        return [emit(x.function, [*self.schedule.graph.symbols, ROWS]) for x in self.schedule.regions]

    def compiled(self, backend: Backend) -> tuple[Callable[..., list[Any]], Callable[..., list[Any]]]:
        """Return the forward function in two parts: the compiled operators, and then the stores."""
        if self._compiled is None:
            graph, (inputs, lines, results) = self.schedule.graph, self.schedule.forward
            stores, inside = lines[len(graph.forward) :], set(graph.forward)
            read = [x for x in nodes_in([results, *(x.inputs for x in stores)]) if x in inside]
            read = [*dict.fromkeys(read)]
            first = emit(Function(inputs, graph.forward, read), graph.symbols, is_traceable=True)
            rest = emit(Function([*inputs, *read], stores, results), graph.symbols)
            self._compiled = torch.compile(first, backend=backend, fullgraph=True), rest
        return self._compiled

    @functools.cached_property
    def reached_by(self) -> list[set[int]]:
        """For each input, the outputs whose gradients its own depends on."""
        graph = self.schedule.graph
        found = [set(ancestors([x] if x else [])) for x in graph.input_gradients]
        return [{at for at in self.differentiable if graph.output_gradients[at] in each} for each in found]

    @functools.cached_property
    def rebuild(self) -> tuple[list[Node], Callable[..., list[Any]]]:
        """The forward values that backward can see, and a function that returns them."""
        schedule, mirrors = self.schedule, self.schedule.mirrors
        used = ancestors(filter(None, mirrors.results), schedule.cut.__contains__)
        seen = [x for x in used if x in mirrors.source and x.spec and not x.is_gradient]
        seen.sort(key=lambda x: x not in mirrors.lossy or x in mirrors.must_compute)
        function = emit(schedule.function_for(seen), schedule.graph.symbols)
        return [mirrors.source[x] for x in seen], function


code_for = functools.lru_cache(maxsize=1024)(Code)


class Launch:
    """A kernel at given sizes."""

    def __init__(self, kernel: Kernel, schedule: Schedule, sizes: Sizes) -> None:
        self._kernel, self._count = kernel, evaluate(kernel.count, sizes)
        self._outputs = [x.tensor.compacted(sizes).at(sizes) for x in kernel.outputs]
        self._sites = [schedule.site_numbers[x.node] for x in kernel.leaves if x.storage is Storage.PACK]
        self._leaves = [
            (schedule.site_numbers.get(x.node, -1), *(evaluate(size, sizes) for size in x.repeat))
            for x in kernel.leaves
        ]
        self._layouts = [
            (at, x.node.tensor.at(sizes)) for at, x in enumerate(kernel.leaves) if x.storage is Storage.KEEP
        ]
        self._programs: dict[tuple[Any, ...], Program] = {}

    def run(self, tensors: list[Tensor], into: Sequence[Tensor | None], formats: Sequence[Format]) -> list[Tensor]:
        for at, spec in self._layouts:
            # A kernel's true result may be laid out otherwise than tracing has predicted.
            if (x := tensors[at]).stride() != spec.strides and not _is_laid_out(x, spec.strides):
                tensors[at] = x.new_empty_strided(spec.shape, spec.strides).copy_(x)
        outputs = [
            torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=x.device)
            if spare is None or spare.dtype is not x.dtype else spare.as_strided(x.shape, x.strides)
            for x, spare in zip_longest(self._outputs, into)
        ]
        # Tracing also mispredicts some types, as that of a norm's statistics under autocast.
        key, inputs = (*[formats[site] for site in self._sites], *[x.dtype for x in tensors]), Inputs(tensors)
        if (program := self._programs.get(key)) is None:
            formula = self._formula(inputs, formats)
            program = program_for(formula, len(inputs) + len(outputs), len(outputs), 0, self._count)
            if len(inputs) == len(tensors) == len({*map(id, tensors)}):  # else it has decoded some apart
                self._programs[key] = program
        inputs.launch(program, outputs)
        return outputs

    def _formula(self, inputs: Inputs, formats: Sequence[Format]) -> Formula:
        kernel, leaves = self._kernel, list[Formula]()
        for slot, (leaf, (site, channels, inner)) in enumerate(zip(kernel.leaves, self._leaves, strict=True)):
            if leaf.storage is Storage.PACK:
                leaves.append(formats[site].formula(inputs, inputs[slot], VALUE, 0, self._count))
            elif leaf.storage is Storage.BITS:
                leaves.append((terms.masked, 1, slot))
            elif leaf.repeat == EACH:
                leaves.append((terms.dense, slot, 0, inputs[slot].dtype))
            else:
                leaves.append((terms.vector, slot, 0, inputs[slot].dtype, channels, inner))
        is_noisy = bool(self._sites) and all(formats[x].bits != EXACT for x in self._sites)
        return Kernel.results, kernel, is_noisy and not kernel.outputs[0].is_gradient, *leaves


def _is_laid_out(x: Tensor, strides: Sequence[int]) -> bool:
    return all(size == 1 or a == b for size, a, b in zip(x.shape, x.stride(), strides, strict=True))


class Binding:
    """A schedule at given sizes."""

    def __init__(self, code: Code, values: tuple[int, ...], form: Form) -> None:
        schedule = self.schedule = code.schedule
        self.code, self.sizes = code, dict(zip(schedule.graph.symbols, values, strict=True))
        sizes = self.sizes
        self.layouts = [x.layout.at(sizes) for x in schedule.sites]
        self.schemes = [
            with_options(x.scheme(sizes), x.view.at(sizes), form.group_size, form.rounding)
            for x in schedule.sites
        ]
        self.site_sizes = [
            Size(layout.numel, layout.dtype.itemsize, site.kind)
            for site, layout in zip(schedule.sites, self.layouts, strict=True)
        ]
        self.gradients = [x.tensor.at(sizes) for x in schedule.graph.output_gradients if x]
        others = [x for at, x in enumerate(schedule.saved) if x.site < 0 and not x.is_held_anyway and at not in code.shared]
        self.unpacked_bytes = sum(saved_bytes(x, sizes, ()) for x in others)
        self._launches: dict[int, Launch] = {}

    @functools.cached_property
    def window(self) -> int:
        """The bytes that may be on their way to the host, or back."""
        packed = [format_for(x, TYPICAL_BITS, self.schedule.graph.device).nbytes for x in self.schemes]
        each = sizes_of_saved(self.schedule, self.sizes, packed)
        return window_for([each[at] for at in self.schedule.sent])

    def launch(self, index: int) -> Launch:
        if (found := self._launches.get(index)) is None:
            found = self._launches[index] = Launch(self.schedule.kernels[index], self.schedule, self.sizes)
        return found
