"""Runs a traced block: finds its menu, asks the budget for a strategy, and makes the call."""

from __future__ import annotations

import functools
import math
import zlib
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from actnn._torch.compiler import Backend
from actnn.codec.cuda.cost import instructions_per_element
from actnn.codec.noise import is_capturing
from actnn.graph import Graph, evaluate
from actnn.plan import functions
from actnn.plan.entry import Size
from actnn.plan.footprint import footprint_of, sizes_of_saved
from actnn.plan.hardware import Hardware, hardware_for
from actnn.plan.menu import Choice, Menu
from actnn.plan.profiles import TYPICAL_BITS, Strategy, key_of
from actnn.runtime.binding import code_for
from actnn.runtime.call import Call
from actnn.runtime.rounds import Round
from actnn.runtime.step import Settings, Step


class _Menus:
    """The menus of one graph. Sizes within a factor of four of each other share one."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self._menus = graph, dict[tuple[Any, ...], Menu]()

    def get(self, values: tuple[int, ...], *options: Any) -> Menu:
        examples = self._graph.example_sizes.values()
        key = (
            *[
                int(math.log(max(x, 1) / example, 4))
                for x, example in zip(values, examples, strict=True)
            ],
            *options,
        )
        if (menu := self._menus.get(key)) is None:
            sizes = dict(zip(self._graph.symbols, values, strict=True))
            menu = self._menus[key] = Menu(self._graph, sizes, *options)
        return menu


_menus_of = functools.lru_cache(maxsize=512)(_Menus)


@functools.lru_cache(maxsize=8192)
def _keys(choice: Choice, block: str) -> list[str]:
    return [key_of(block, site.name + choice.key_suffix) for site in choice.schedule.sites]


@functools.lru_cache(maxsize=512)
def _signature(menu: Menu) -> int:
    """Return a number that is the same for the same operators and cuts, also in another process."""
    operators = [x.name for x in (*menu.graph.forward, *menu.graph.backward) if not x.is_view]
    cuts = [(x.name, len(x.schedule.saved)) for x in menu.choices]
    return zlib.crc32(repr((operators, cuts)).encode())


def _strategy(
    choice: Choice, at: int, values: tuple[int, ...], settings: Settings, hardware: Hardware
) -> Strategy:
    schedule = choice.schedule
    binding = code_for(schedule).binding(values, settings)
    packed = binding.typical_bytes
    programs = (
        binding.programs([TYPICAL_BITS] * len(packed)) if hardware.launch_seconds else ((), ())
    )
    instructions = {
        functions.RuntimeCall(method, index): instructions_per_element(x) * x.stop
        for method, each in zip(("pack", "launch"), programs, strict=True)
        for index, x in enumerate(each)
    }
    footprint = footprint_of(schedule, binding.sizes, packed, hardware, instructions)
    sites: list[dict[str, Size]] = [{}, {}]
    for site, (x, size) in enumerate(zip(schedule.sites, binding.site_sizes, strict=True)):
        sites[binding.code.packed_at[site] in schedule.sent][x.name + choice.key_suffix] = size
    trial_bytes = 3 * sum(x.nbytes({}) for x in binding.gradients) + max(packed, default=0)
    extras = footprint.sent, schedule.slicing.forward > 1, trial_bytes, hardware.bus_rate
    saved = sizes_of_saved(schedule, binding.sizes, packed)
    borrowed = sum(saved[each] for each in binding.code.shared)
    fields: list[Any] = [*footprint[:5], *sites, *extras, borrowed]
    return Strategy(choice.name, at, *fields)


@functools.lru_cache(maxsize=256)
def _strategies(menu: Menu, values: tuple[int, ...], settings: Settings) -> list[Strategy]:
    return [_strategy(x, at, values, settings, menu.hardware) for at, x in enumerate(menu.choices)]


def input_bytes(tensors: Sequence[Any]) -> int:
    return sum([x.nbytes for x in tensors if type(x) is Tensor])


def run_graph(
    step: Step,
    graph: Graph,
    block: str,
    excluded: frozenset[str],
    inputs: Sequence[Any],
    backend: Backend | None = None,
) -> Sequence[Any]:
    """Return the outputs of a block's graph.

    Args:
        step: the running step.
        graph: the block's graph.
        block: its name in the model.
        excluded: the modules inside it that keep what PyTorch keeps.
        inputs: the graph's inputs.
        backend: that of the user's `torch.compile`, which then runs the forward operators.
    """
    settings, device = step.settings, graph.device
    values = tuple(
        [inputs[at] if dim is None else inputs[at].shape[dim] for at, dim in graph.symbols.values()]
    )
    options = hardware_for(device, settings.plan_for), not step.controller.is_exact, excluded
    may_offload = settings.offload is not False and settings.is_accelerated(device)
    menu = _menus_of(graph).get(
        values, *options, not (backend or is_capturing(device)), backend is not None, may_offload
    )
    current: Round | None = step.round
    if current is not None and settings.peak_budget is not None:
        menu = menu.for_tokens(
            evaluate(graph.tokens, dict(zip(graph.symbols, values, strict=True)))
        )
        nbytes = sum([inputs[at].numel() * inputs[at].element_size() for at in graph.arguments])
        strategy = current.choose(
            block, _signature(menu), nbytes, partial(_strategies, menu, values, settings), True
        )
        choice = menu.choices[strategy.choice]
    else:
        choice = menu.usual_offloaded if settings.offload and may_offload else menu.usual
        if current is not None and current.watcher is not None:
            current.choose(
                block, 0, 0, lambda: [_strategy(choice, 0, values, settings, menu.hardware)], True
            )
    step.usage.strategies[block] = choice.name
    binding = code_for(choice.schedule).binding(values, settings)
    call = Call(step, binding, block, _keys(choice, block))
    outputs = call.run(inputs, None if current and current.watcher else backend)
    if current is not None and current.watcher is not None:
        current.after_block(
            (x for x in outputs if isinstance(x, Tensor)), call.shared_bytes, call.borrowed
        )
    return outputs
