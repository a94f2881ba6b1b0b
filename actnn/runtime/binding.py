"""A schedule as code, and as the formats and programs that it needs at given sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from actnn._torch.compiler import Backend
from actnn.codec import backends
from actnn.codec.format import format_for
from actnn.codec.programs.program import Program
from actnn.graph import Node, Role, ancestors, nodes_in
from actnn.plan.cut import Storage
from actnn.plan.entry import Size
from actnn.plan.footprint import saved_bytes, sizes_of_saved
from actnn.plan.functions import Function, is_step
from actnn.plan.offloading import window_for
from actnn.plan.profiles import TYPICAL_BITS
from actnn.plan.schedule import Schedule
from actnn.plan.slices import ROWS
from actnn.rules.styles import with_options
from actnn.rules.values import is_random
from actnn.runtime.emit import emit
from actnn.runtime.launch import Launch
from actnn.runtime.step import Settings

_MOST_BINDINGS = 256  # of one schedule, one for each set of sizes


class Code:
    """The two functions of a schedule, and what a call must know of their arguments."""

    def __init__(self, schedule: Schedule) -> None:
        graph, self.schedule = schedule.graph, schedule
        outputs = {x.root: at for at, x in enumerate(graph.outputs) if isinstance(x, Node)}
        kept = {
            at: x.value
            for at, x in enumerate(schedule.saved)
            if x.storage is Storage.KEEP and at not in schedule.sent
        }
        # Saved in the form of the output, they share its version, and autograd sees writes to it.
        self.saved_outputs = {at: outputs[x] for at, x in kept.items() if x in outputs}
        # The saved tensors that others may hold too, each with its place among inputs and outputs.
        places = {graph.inputs[at]: at for at in graph.arguments} | {
            x: len(graph.inputs) + at for x, at in outputs.items()
        }
        self.shared = {
            at: places[x]
            for at, x in kept.items()
            if x in places and not schedule.saved[at].is_copy
        }
        self.visible = {
            x: at
            for x, at in places.items()
            if x.op is None or graph.output_gradients[at - len(graph.inputs)]
        }
        self.fetched = [x.op.index for x in schedule.backward.lines if is_step(x, "fetch")]
        self.packed_at = {x.site: at for at, x in enumerate(schedule.saved) if x.site >= 0}
        self.draws_in_backward = any(map(is_random, graph.backward))
        self.tensors = [at for at, x in enumerate(graph.inputs) if x.spec]
        self.trained = [at for at, x in enumerate(graph.input_gradients) if x]
        positions = {x: at for at, x in kept.items()}
        self.watched_at = [positions[graph.inputs[at]] for at in schedule.watched]
        self.is_sampled = [graph.inputs[at].role is not Role.BUFFER for at in schedule.watched]
        self.differentiable = [at for at, x in enumerate(graph.output_gradients) if x]
        self.constant_outputs = [
            at
            for at, x in enumerate(graph.outputs)
            if isinstance(x, Node) and at not in self.differentiable
        ]
        self._compiled: tuple[Callable[..., list[Any]], Callable[..., list[Any]]] | None = None
        self.is_compiled = (
            schedule.graph.device.type != "cuda"
        )  # its kernels, which others interpret
        self.binding = functools.lru_cache(_MOST_BINDINGS)(functools.partial(Binding, self))

    @functools.cached_property
    def forward(self) -> Callable[..., list[Any]]:
        return emit(self.schedule.forward, self.schedule.graph.symbols)

    @functools.cached_property
    def backward(self) -> Callable[..., list[Any]]:
        return emit(self.schedule.backward, self.schedule.graph.symbols)

    @functools.cached_property
    def regions(self) -> list[Callable[..., list[Any]]]:
        return [
            emit(x.function, [*self.schedule.graph.symbols, ROWS]) for x in self.schedule.regions
        ]

    def compiled(
        self, backend: Backend
    ) -> tuple[Callable[..., list[Any]], Callable[..., list[Any]]]:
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
        return [
            {at for at in self.differentiable if graph.output_gradients[at] in each}
            for each in found
        ]

    @functools.cached_property
    def affected_by(self) -> list[frozenset[int]]:
        """For each site, the gradients that depend on it, by their positions among the tensors."""
        schedule = self.schedule
        results = [schedule.mirrors.results[at] for at in self.tensors]
        found = [set(ancestors([x] if x else [], schedule.cut.__contains__)) for x in results]
        return [
            frozenset(at for at, each in enumerate(found) if mirror in each)
            for mirror in schedule.site_numbers
        ]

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


class Binding:
    """A schedule at given sizes."""

    def __init__(self, code: Code, values: tuple[int, ...], settings: Settings) -> None:
        schedule = self.schedule = code.schedule
        self.code, self.sizes = code, dict(zip(schedule.graph.symbols, values, strict=True))
        sizes = self.sizes
        self.layouts = [x.layout.at(sizes) for x in schedule.sites]
        self.schemes = [
            with_options(x.scheme(sizes), x.view.at(sizes), settings.group_size, settings.rounding)
            for x in schedule.sites
        ]
        self.site_sizes = [
            Size(layout.numel, layout.dtype.itemsize, site.kind)
            for site, layout in zip(schedule.sites, self.layouts, strict=True)
        ]
        self.gradients = [x.tensor.at(sizes) for x in schedule.graph.output_gradients if x]
        others = [
            x
            for at, x in enumerate(schedule.saved)
            if x.site < 0 and not x.is_held_anyway and at not in code.shared
        ]
        self.unpacked_bytes = sum(saved_bytes(x, sizes, ()) for x in others)
        self._launches: dict[int, Launch] = {}

    @functools.cached_property
    def typical_bytes(self) -> list[int]:
        """Of each site's codes, at the width that plans are made for."""
        device = self.schedule.graph.device
        return [format_for(x, TYPICAL_BITS, device).nbytes for x in self.schemes]

    @functools.cached_property
    def window(self) -> int:
        """The bytes that may be on their way to the host, or back."""
        each = sizes_of_saved(self.schedule, self.sizes, self.typical_bytes)
        return window_for([each[at] for at in self.schedule.sent])

    @functools.cached_property
    def offer(self) -> Launch | None:
        return self.schedule.offer and Launch(self.schedule.offer[0], self.schedule, self.sizes)

    def programs(self, widths: Sequence[int]) -> tuple[list[Program], list[Program]]:
        """Return the programs that pack each site and those of each kernel, at these widths."""
        formats = [
            format_for(x._replace(group=0), bits, self.schedule.graph.device)
            for x, bits in zip(self.schemes, widths, strict=True)
        ]
        return [x.usual_programs()[0] for x in formats], [
            self.launch(at).foreseen(formats) for at in range(len(self.schedule.kernels))
        ]

    def compile_ahead(self, widths: Sequence[int]) -> None:
        """Have a GPU's kernels compiled in parallel, before their first launches wait for them."""
        self.code.is_compiled = True
        backends.prepare(self.schedule.graph.device, itertools.chain(*self.programs(widths)))

    def launch(self, index: int) -> Launch:
        if (found := self._launches.get(index)) is None:
            found = self._launches[index] = Launch(
                self.schedule.kernels[index], self.schedule, self.sizes
            )
        return found
