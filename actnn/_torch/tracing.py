"""Drives Dynamo and AOTAutograd directly, so that the user's caches and settings stay untouched."""

from __future__ import annotations

import collections
import functools
import importlib
import logging
import random
import threading
import types
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import fx

from actnn._torch import features
from actnn._torch.compiler import own_tracing
from actnn._torch.dispatch import without_dispatch_modes
from actnn._torch.rates import drawing_at_any_rate, pass_rates_as_tensors

_NEEDED = {
    "torch._dynamo.convert_frame": ("fullgraph_capture",),
    "torch._dynamo.pgo": ("_CODE_STATE", "CodeState"),
    "torch._dynamo.utils": ("get_metrics_context", "dynamo_timed"),
    "torch._dynamo.variables.torch_function": ("torch_function_mode_stack_state_mgr",),
    "torch._functorch.aot_autograd": ("aot_export_joint_with_descriptors",),
    "torch._subclasses": ("FakeTensor",),
    "torch._guards": ("TracingContext", "tracing"),
}
# By default Dynamo misses hooks that are added later, and weights that are swapped in place.
_DYNAMO_SETTINGS = {
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "automatic_dynamic_shapes": True,
    "assume_static_by_default": True,
    "capture_scalar_outputs": False,
    "capture_dynamic_output_shape_ops": False,
    "suppress_errors": False,
    "use_numpy_random_stream": True,  # or NumPy's draws would become PyTorch's
}
_AOT_SETTINGS = {"backward_pass_autocast": "off", "donated_buffer": False}
# Tracing would replace these by Python formulas, whose last bits or draws are not the kernel's.
_NEVER_DECOMPOSED = (
    "dropout", "native_batch_norm", "cudnn_batch_norm", "hardshrink", "softshrink",
    "multi_margin_loss", "multilabel_margin_loss_forward", "lstm", "gru", "rnn_tanh", "rnn_relu",
    *(f"upsample_{kind}" for kind in (
        "nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d",
    )),
    *(f"_upsample_nearest_exact{rank}d" for rank in (1, 2, 3)),
    "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa",
)  # fmt: skip
_GUARDS_OF_VALUES = "CONSTANT_MATCH", "EQUALS_MATCH", "TENSOR_MATCH"
_CHECKPOINT = "tag_activation_checkpoint"
_lock = threading.RLock()  # Dynamo's state is global


class Captured(NamedTuple):
    """What Dynamo has made of one call."""

    accepts: Callable[[dict[str, Any]], bool]  # its guards, given the call's `locals`
    bind: Callable[[Callable[..., Any]], Callable[..., Any]]  # the call, given its graph's runner
    joint: fx.GraphModule
    sources: Sequence[str]  # of the graph's inputs, such as "L['args'][0]"
    parameters: Sequence[bool]
    reads_state_in_backward: bool  # which the graph would have as it was in forward


@functools.cache
def can_trace() -> bool:
    """Whether this torch has all that is used here. It imports Dynamo, which takes a second."""
    for path, names in _NEEDED.items():
        try:
            module = importlib.import_module(path)
        except ImportError:
            module = None
        for name in (name for name in names if not hasattr(module, name)):
            features.switch_off(features.CAPTURE, f"{path}.{name}")
    features.warn_of_missing()
    return features.is_on(features.CAPTURE)


def new_size_history() -> Any:
    """Return Dynamo's record of the sizes it has seen, which makes those that change symbolic."""
    from torch._dynamo import pgo

    return collections.defaultdict(pgo.CodeState)


@contextmanager
def _own_kernels() -> Iterator[None]:
    keys, removed = torch._C.DispatchKey, []
    for packet in (
        getattr(torch.ops.aten, x) for x in _NEVER_DECOMPOSED if hasattr(torch.ops.aten, x)
    ):
        for op in (getattr(packet, name) for name in packet.overloads()):
            for key in {keys.Autograd, keys.CompositeImplicitAutograd} & op.py_kernels.keys():
                removed.append((op, key, op.py_kernels.pop(key)))
                op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op, key, kernel in removed:
            op.py_kernels[key] = kernel
            op._dispatch_cache.clear()


@contextmanager
def _keeping_unused_operators() -> Iterator[None]:
    """A dropout whose result is unused still draws, and such a batch norm still learns."""
    original = fx.Graph.eliminate_dead_code
    fx.Graph.eliminate_dead_code = lambda *_, **__: False  # type: ignore[method-assign]
    try:
        yield
    finally:
        fx.Graph.eliminate_dead_code = original  # type: ignore[method-assign]


@contextmanager
def _quietly() -> Iterator[None]:
    """A block that cannot be traced is no error, so Dynamo must not log it as one."""
    level = logging.root.manager.disable
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        logging.disable(logging.ERROR)
        try:
            yield
        finally:
            logging.disable(level)


def _known(config: Any, settings: dict[str, Any]) -> Any:
    return config.patch({key: x for key, x in settings.items() if hasattr(config, key)})


def _detach_where_gradients_stop(module: fx.GraphModule) -> None:
    """Mark what `no_grad` and `.data` cut off, of which the ATen operators would show nothing."""

    def needs_gradient(node: fx.Node) -> bool | None:
        x = node.meta.get("example_value")
        return x.requires_grad if isinstance(x, torch.Tensor) and x.is_floating_point() else None

    for node in [*module.graph.nodes]:
        if needs_gradient(node) is False and any(map(needs_gradient, node.all_input_nodes)):
            users = [*node.users]
            with module.graph.inserting_after(node):
                detached = module.graph.call_method("detach", (node,))
            for user in users:
                user.replace_input_with(node, detached)
    module.recompile()


def joint_graph(module: fx.GraphModule, examples: Sequence[Any]) -> fx.GraphModule:
    """Return the forward and backward operators of one of Dynamo's graphs, undecomposed."""
    from torch._functorch import aot_autograd, config

    _detach_where_gradients_stop(module)
    with ExitStack() as stack:
        for context in (
            _lock,
            _own_kernels(),
            _keeping_unused_operators(),
            _known(config, _AOT_SETTINGS),
            fx.traceback.preserve_node_meta(),
        ):
            stack.enter_context(context)
        exported = aot_autograd.aot_export_joint_with_descriptors(stack, module, tuple(examples))
    exported.graph_module.meta[_CHECKPOINT] = _CHECKPOINT in _targets_in(module)
    return exported.graph_module


def _targets_in(module: fx.GraphModule) -> set[str]:
    graphs = (x.graph for x in module.modules() if isinstance(x, fx.GraphModule))
    return {str(node.target) for graph in graphs for node in graph.nodes}


def _call(forward: Any, module: Any, args: Any, kwargs: Any) -> Any:
    return forward(module, *args, **kwargs)


def _under_the_users_modes(trace: Callable[[], Any]) -> Any:
    """Return `trace()`, which must know of torch function modes, such as a default device."""
    from torch._dynamo import utils
    from torch._dynamo.variables.torch_function import torch_function_mode_stack_state_mgr

    modes = utils.get_torch_function_mode_stack()
    try:
        with torch_function_mode_stack_state_mgr:
            found = trace()
            is_nested = len(torch_function_mode_stack_state_mgr.stack) < len(modes)
    finally:
        utils.set_torch_function_mode_stack(modes)
    # Torch 2.11 enters that manager by itself, and entering it twice hides the modes.
    return trace() if is_nested else found


def capture(call: dict[str, Any], history: Any, varies_floats: bool) -> Captured:
    """Trace `forward(module, *args, **kwargs)`, whose four parts `call` has by name.

    Sizes that `history` has seen change become symbols, and if `varies_floats`, floats inputs.
    """
    from torch._dynamo import config, convert_frame, pgo, utils

    # Dynamo writes into the globals of the function that it traces, so each trace has its own.
    names: dict[str, Any] = {"__builtins__": __builtins__, "__name__": __name__}
    function = types.FunctionType(_call.__code__.replace(), names)
    with _lock, ExitStack() as stack:
        stack.callback(setattr, pgo, "_CODE_STATE", pgo._CODE_STATE)
        stack.callback(random.setstate, random.getstate())  # Dynamo really draws from it
        stack.callback(setattr, own_tracing, "is_on", False)
        pgo._CODE_STATE, own_tracing.is_on = history, True
        for context in (
            _quietly(),
            without_dispatch_modes(),
            torch.random.fork_rng(devices=[]),
            _known(config, _DYNAMO_SETTINGS | {"specialize_float": not varies_floats}),
            drawing_at_any_rate(),
            utils.get_metrics_context(),
            utils.dynamo_timed("actnn"),
        ):
            stack.enter_context(context)
        found = _under_the_users_modes(
            partial(convert_frame.fullgraph_capture, function, (*call.values(),))
        )
        given, output = found.backend_input, found.graph_capture_output
        if given is None:
            raise NotImplementedError("it runs no operator")
        pass_rates_as_tensors(given.graph_module)
        inputs = given.graph_module.graph.find_nodes(op="placeholder", sort=True)
        context = torch._guards.TracingContext(given.fake_mode)
        context.tensor_to_context = given.tensor_to_context
        with torch._guards.tracing(context):
            joint = joint_graph(given.graph_module, [x.meta["example_value"] for x in inputs])
        # Only now, because deriving the backward graph may have assumed more of the sizes.
        guards = output.build_guards(function.__code__).guard_manager
        by_position = output.output_graph.export_metadata.graph_input_idx_to_local_source
    sources = [_name_of(by_position[at]) for at in range(len(inputs))]
    parameters = [isinstance(x, torch.nn.Parameter) for x in given.example_inputs]
    bytecode, runner = output.bytecode, given.backend_id

    def bind(run_graph: Callable[..., Any]) -> Callable[..., Any]:
        names[runner] = run_graph
        return types.FunctionType(bytecode, names)

    has_hooks = any("register_hook" in x for x in _targets_in(given.graph_module))
    is_late = has_hooks or any(map(_is_read_in_backward, output.output_graph.guards))
    return Captured(guards.check, bind, joint, sources, parameters, is_late)


def _is_read_in_backward(guard: Any) -> bool:
    """Whether it guards a value that a Function's backward was first to read.

    The settings of a quantized weight and the defaults of a function do not count.
    """
    return (
        any(frame.name == "backward" for frame in guard.user_stack or ())
        and guard.create_fn_name() in _GUARDS_OF_VALUES
        and not any(x in guard.name for x in ("._parameters[", "defaults__", ".torch."))
    )


def _name_of(source: Any) -> str:
    return str(source.name() if callable(source.name) else source.name)


def is_in_backward(node: fx.Node) -> bool:
    return "backward" in node.meta.get("partitioner_tag", "")


def has_checkpoints(joint: fx.GraphModule) -> bool:
    """Whether the code that `joint_graph` has traced calls `torch.utils.checkpoint`."""
    return bool(joint.meta[_CHECKPOINT])


def origin_of(node: fx.Node) -> tuple[list[int], str]:
    """Return the ids of the modules that a node belongs to, innermost first, and its function."""
    meta = node.meta
    modules = meta.get("fwd_nn_module_stack") or meta.get("nn_module_stack") or {}
    functions = meta.get("fwd_source_fn_stack") or meta.get("source_fn_stack") or [("", "")]
    keys = [key.partition("@")[0] for key in reversed(modules)]
    function = functions[-1][1]
    return [int(key) for key in keys if key.isdigit()], str(getattr(function, "__name__", function))


def description_of(node: fx.Node) -> Any:
    """Return what AOTAutograd says an input is, or a list of the same for the outputs."""
    return node.meta["desc"]
