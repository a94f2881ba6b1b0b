"""Finds the trace that serves a call of a block, behind Dynamo's guards, or makes a new one."""

from __future__ import annotations

import functools
import gc
import threading
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from actnn._torch import tracing
from actnn._torch.dispatch import without_dispatch_modes
from actnn.capture.convert import UnsuitableError, to_graph
from actnn.graph import Graph, Role

NOT_YET_BUILT = "its lazy modules have yet to run"
_MOST_TRACES_OF_A_BLOCK = 8
_MOST_FAILURES_OF_A_FAMILY = 2  # the first block of a stack is often unlike the others
_MOST_TRACES_OF_A_FAMILY = 128
_DRAWS = {"bernoulli_", "bernoulli", "rand"}  # by which stochastic depth is written
_running = threading.local()


def _run_graph(*inputs: Any) -> Any:
    return _running.execute(inputs)


def _kernel_choices() -> Hashable:
    """Return the switches by which PyTorch picks kernels, and which Dynamo does not guard."""
    cuda = torch.backends.cuda
    return (
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        bool(torch.backends.cudnn.enabled),
    )


class Trace:
    """One graph of a block, with the Python that gathers its inputs and rebuilds its outputs."""

    def __init__(self, call: dict[str, Any], captured: tracing.Captured, may_nest: bool) -> None:
        if captured.reads_state_in_backward:
            raise UnsuitableError("a hook or a Function's backward reads state that may change")
        roles = [
            Role.PARAMETER if is_parameter
            else Role.ARGUMENT if "L['args']" in source or "L['kwargs']" in source
            else Role.BUFFER
            for source, is_parameter in zip(captured.sources, captured.parameters, strict=True)
        ]  # fmt: skip
        paths = {id(each): name for name, each in call["module"].named_modules()}
        self.graph: Graph = to_graph(captured.joint, roles, paths, may_nest)
        self.kernel_choices, self.accepts = _kernel_choices(), captured.accepts
        self._function = captured.bind(_run_graph)

    def run(self, call: dict[str, Any], execute: Callable[[tuple[Any, ...]], Any]) -> Any:
        """Return the block's result. `execute` computes the graph's outputs from its inputs."""
        _running.execute = execute
        try:
            return self._function(*call.values())
        finally:
            _running.execute = None


class _Family:
    """The traces of all blocks of one class whose weights have the same shapes."""

    def __init__(self) -> None:
        self.traces: list[Trace] = []
        self._history, self._varies_floats = tracing.new_size_history(), True

    def trace(self, call: dict[str, Any], may_nest: bool) -> Trace:
        """Make a new trace. Floats are constants, which fuse, unless they may be drop rates."""
        varies_floats, self._varies_floats = self._varies_floats, False
        is_first = not self._history  # so it takes every float for a constant anyway
        try:
            found = Trace(call, tracing.capture(call, self._history, varies_floats), may_nest)
        except Exception:
            if is_first or not varies_floats:
                raise
            return self.trace(call, may_nest)
        self._varies_floats = varies_floats and (is_first or bool(_DRAWS & found.graph.labels))
        self.traces = [*self.traces[1 - _MOST_TRACES_OF_A_FAMILY :], found]
        return found


@functools.lru_cache(maxsize=128)
def _family(key: Hashable) -> _Family:
    return _Family()


def _family_key(module: nn.Module) -> Hashable:
    kinds = tuple(type(each) for each in module.modules())
    family: tuple[Any, ...] = kinds, tuple(x.shape for x in module.parameters())
    return family


class BlockTracer:
    """Serves one block. `failures` counts them by family, and is shared by a model's blocks."""

    def __init__(self, failures: dict[Hashable, list[str]]) -> None:
        self._failures, self._made = failures, 0
        self._latest: Trace | None = None
        self._refusals: dict[Hashable, str] = {}

    def trace_for(self, call: dict[str, Any], cache: str = "") -> Trace | str:
        """Return the trace for this call, or the reason why there is none.

        `cache` says in what form the call has a key-value cache, if it has one.
        """
        with (
            without_dispatch_modes()
        ):  # they would change the dispatch keys that the guards compare
            return self._find(call, cache)

    def _find(self, call: dict[str, Any], cache: str) -> Trace | str:
        choices, latest, module = _kernel_choices(), self._latest, call["module"]
        if latest is not None and latest.kernel_choices == choices and latest.accepts(call):
            return latest
        if reason := self._refusals.get((module.training, cache)):
            return reason
        if any(map(nn.parameter.is_lazy, module.parameters())):
            return NOT_YET_BUILT
        if not tracing.can_trace():
            return "this torch cannot trace it"
        family = _family(key := _family_key(module))
        for trace in reversed(family.traces):
            if trace is not latest and trace.kernel_choices == choices and trace.accepts(call):
                self._latest = trace
                return trace
        if self._made >= _MOST_TRACES_OF_A_BLOCK:
            return "it would have to be traced again and again"
        failures = self._failures.setdefault((key, module.training, cache), [])
        if len(failures) < _MOST_FAILURES_OF_A_FAMILY:
            try:
                self._made += 1
                self._latest = trace = family.trace(call, bool(cache))
                return trace
            except UnsuitableError as error:
                failures.append(str(error))
            except Exception as error:  # the eager run will raise again if the fault is the model's
                failures.append(
                    f"Dynamo cannot trace it: {str(error).strip().partition(chr(10))[0]}"
                )
            gc.collect()  # the frames of a failed trace are in cycles, and hold the block's inputs
        return self._refusals.setdefault((module.training, cache), failures[-1])
