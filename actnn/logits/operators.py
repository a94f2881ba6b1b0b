"""The rules below autograd: whatever treats each token alone becomes part of a formula.

Each takes an ATen operator and its arguments by name, and returns NotImplemented if the call is not
of its kind. See Note [Lazy below autograd] in tensor.py.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from actnn._torch.autograd import base_of
from actnn._torch.dispatch import is_fake
from actnn._torch.subclasses import dispatch_off, is_in_backward, is_plain, tree_leaves
from actnn.logits import log_probs
from actnn.logits.formulas import Constant, Formula, Pointwise, Rows, Rowwise, patched, selected
from actnn.logits.layout import Frame, TokenLayout
from actnn.logits.sweeps import Sweep, computing, evaluate
from actnn.logits.tensor import OPERATORS, LazyLogits, Rule, formula_of, within

Arguments = dict[str, Any]
aten = torch.ops.aten

# PyTorch tags most pointwise operators. These lack the tag, or are so only with no reduction.
_POINTWISE = {"copy", "fill", "zero", "masked_fill", "where", "floor_divide", "softplus_backward"}
_POINTWISE |= {"mse_loss", "smooth_l1_loss", "huber_loss", "binary_cross_entropy_with_logits"}
_POINTWISE |= {"mse_loss_backward", "smooth_l1_loss_backward", "huber_loss_backward"}
_POINTWISE |= {"gelu", "leaky_relu", "leaky_relu_backward", "hardtanh_backward", "elu_backward"}
# These work along their argument `dim`, and on each line along it alone.
_SOFTMAXES = {"_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"}
_ASSOCIATIVE = {"sum", "any", "all", "amax", "amin", "max", "min", "logsumexp"}
_ALONG_A_DIM = (
    _SOFTMAXES | _ASSOCIATIVE | {"argmax", "argmin", "topk", "sort", "kthvalue", "median"}
)
_ALONG_A_DIM |= {"mean", "var", "std", "linalg_vector_norm", "count_nonzero", "prod", "cumsum"}
_ALONG_A_DIM |= {"logcumsumexp", "gather", "scatter", "scatter_add", "index_fill"}
_MOST_STACKED = 8  # a reduction over so few logits, as for a mixture, stays lazy
_FILLS = {"zeros_like": 0, "empty_like": 0, "ones_like": 1, "full_like": None}


def rule(function: Rule) -> Rule:
    OPERATORS.append(function)
    return function


def _name(func: Any) -> str:
    return str(func.overloadpacket.__name__)


def _call(func: Any, arguments: Arguments) -> Any:
    rest = dict(arguments)
    return func(rest.pop(next(iter(rest))), **rest)  # `self` cannot be passed by name


def _on_tiles(func: Any, arguments: Arguments, names: Sequence[str]) -> Callable[..., Any]:
    """Bind all but the named arguments. An operator that writes gets a copy to write to."""
    others = {name: None if name in names else value for name, value in arguments.items()}
    others = {name: x.clone() if isinstance(x, Tensor) else x for name, x in others.items()}
    writes = _name(func).endswith("_")

    def function(*tiles: Tensor) -> Any:
        if writes:
            tiles = tiles[0].clone(memory_format=torch.contiguous_format), *tiles[1:]
        return _call(func, others | dict(zip(names, tiles, strict=True)))

    return function


def _placed(x: Any) -> TokenLayout | None:
    """Return the layout of a lazy tensor that has a dimension of classes."""
    place = x.place() if isinstance(x, LazyLogits) else None
    return place if place is not None and place.axis < x.dim() else None


def _write(x: LazyLogits, rows: Rows, columns: slice, formula: Formula) -> Any:
    if len(np.unique(rows)) < len(rows):
        return NotImplemented
    x.memory.content = patched(cast(Formula, x.memory.content), [(rows, columns, formula)])
    return x


@rule
def _view(func: Any, arguments: Arguments) -> Any:
    """A view needs no values: a meta tensor tells its geometry."""
    x, is_in_place = next(iter(arguments.values()), None), torch.Tag.inplace_view in func.tags
    is_view = func.is_view or _name(func) in ("_unsafe_view", "unsafe_split")
    if not (is_view or is_in_place) or not isinstance(x, LazyLogits):
        return NotImplemented
    # Autograd derives a subclass's view by replaying it on the base, so neither may be reshaped.
    if is_in_place and x.requires_grad and _name(func) != "detach_":
        views = (y for y in x.memory.views.values() if base_of(y) is not y)
        if any(y is x or base_of(y) is x for y in views):
            raise RuntimeError(f"actnn: {_name(func)} cannot reshape lazy logits that share memory")
    if _name(func) in ("set_", "resize_", "resize_as_"):
        raise RuntimeError(f"actnn: {_name(func)} cannot give lazy logits other memory")
    with dispatch_off():  # a mode that counts memory must not see this stand-in
        meta = within(torch.empty(x.memory.nbytes, dtype=torch.uint8, device="meta"), x)
        out = _call(func, arguments | {next(iter(arguments)): meta})
    if is_in_place:
        with dispatch_off():
            return x.as_strided_(out.shape, out.stride(), out.storage_offset())
    return x.alias(out) if isinstance(out, Tensor) else [x.alias(each) for each in out]


@rule
def _copy(func: Any, arguments: Arguments) -> Any:
    x, name = arguments.get("self"), _name(func)
    if name not in ("clone", "_to_copy", *_FILLS) or (place := _placed(x)) is None:
        return NotImplemented
    assert isinstance(x, LazyLogits)
    order = arguments.get("memory_format") or torch.preserve_format
    frame = Frame.of(x.shape, place.axis, x if order is torch.preserve_format else None)
    is_last = math.prod(x.shape[place.axis + 1 :]) == 1
    if order is not torch.preserve_format and not (order is torch.contiguous_format and is_last):
        return NotImplemented
    dtype, device = arguments.get("dtype") or x.dtype, arguments.get("device") or x.device
    if name in _FILLS:
        value = arguments.get("fill_value", _FILLS[name])
        formula: Formula = Constant(frame.matrix, dtype, x.device, value)
    else:
        formula = cast(Formula, formula_of(x, frame)).cast(dtype)
    if device != x.device:
        return frame.unflatten(evaluate(formula, x.memory.host, device))
    return LazyLogits.of(formula, frame, x.memory.host)


@rule
def _new(func: Any, arguments: Arguments) -> Any:
    """Autograd makes the gradient of a view or of an index by writing into new memory."""
    x, size, name = arguments.get("self"), arguments.get("size", ()), _name(func)
    if not name.startswith("new_") or not isinstance(x, LazyLogits):
        return NotImplemented
    is_blank = name in ("new_zeros", "new_empty_strided") and is_in_backward()
    if is_blank and size and math.prod(size) and arguments.get("device") in (None, x.device):
        strides = arguments.get("stride") or Frame.of(size, len(size) - 1).strides
        order = sorted(range(len(size)), key=lambda dim: (size[dim] > 1, -strides[dim]))
        frame = Frame(tuple(size), tuple(order))
        if all(n == 1 or a == b for n, a, b in zip(size, strides, frame.strides, strict=True)):
            zeros = Constant(frame.matrix, arguments.get("dtype") or x.dtype, x.device)
            return LazyLogits.of(zeros, frame, x.memory.host)
    return _call(func, arguments | {"self": torch.empty(0, dtype=x.dtype, device=x.device)})


@functools.cache
def _is_pointwise(func: Any) -> bool:
    name, overload = _name(func).removesuffix("_"), func.__name__.partition(".")[2]
    tags = getattr(getattr(aten, name, None), overload, func).tags
    is_random = torch.Tag.nondeterministic_seeded in tags  # it would draw again for every read
    is_listed = torch.Tag.pointwise in tags or name in _POINTWISE
    return is_listed and func.namespace == "aten" and not is_random and name != "clone"


@rule
def _pointwise(func: Any, arguments: Arguments) -> Any:
    is_reduced = "loss" in _name(func) or "entropy" in _name(func)
    if not _is_pointwise(func) or (is_reduced and arguments.get("reduction", 1)):
        return NotImplemented
    tensors = {name: x for name, x in arguments.items() if isinstance(x, Tensor)}
    shape = np.broadcast_shapes(*(x.shape for x in tensors.values()))
    first, writes = next(iter(tensors.values())), _name(func).endswith("_")
    x: Tensor
    if "out" in tensors or "grad_input" in tensors:
        return NotImplemented
    if writes:
        if not isinstance(first, LazyLogits) or first.shape != shape:
            return NotImplemented
        x, place = first, first.place()
    else:
        x, place = next(((x, p) for x in tensors.values() if (p := _placed(x))), (first, None))
    if place is None or not math.prod(shape):
        return NotImplemented
    assert isinstance(x, LazyLogits)
    frame = Frame.of(shape, place.axis + len(shape) - x.dim(), first)
    # A tensor with no dimensions stays one, since it takes part in type promotion as a number.
    names = [name for name, y in tensors.items() if y.dim() or isinstance(y, LazyLogits)]
    operands = [tensors[name] for name in names]
    if any(y.device != x.device or not (y.dim() or y is x) for y in operands):
        return NotImplemented
    if place.axis == x.dim():  # a write to one column
        operands = [y.unsqueeze(-1) for y in operands]
    sources = [formula_of(y, frame) for y in operands]
    if None in sources:
        return NotImplemented
    function = _on_tiles(func, arguments, names)
    empty = function(*(torch.empty(0, 1, dtype=y.dtype, device=x.device) for y in operands))
    if not isinstance(empty, Tensor):
        return NotImplemented
    formula: Formula = Pointwise(function, cast(list[Formula], sources), empty.dtype)
    if not writes:
        return LazyLogits.of(formula, frame, x.memory.host)
    if _name(func) == "copy_" and len(sources) == 2:
        formula = formula.sources[1]
    return _write(x, frame.flatten(place.rows), place.columns, formula)


def _dims(x: Tensor, dim: Any) -> list[int]:
    dims = [dim] if isinstance(dim, int) else dim or range(x.dim())
    if not all(-x.dim() <= each < x.dim() for each in dims):
        raise IndexError(f"Dimension out of range (got {dim} for {x.dim()} dimensions)")
    return sorted(each % x.dim() for each in dims)


@rule
def _log_softmax_backward(func: Any, arguments: Arguments) -> Any:
    """Take the tuned path if only some log-probabilities were read."""
    if _name(func) != "_log_softmax_backward_data":
        return NotImplemented
    grad, out, dim, dtype = arguments.values()
    if (place := _placed(out)) is None or _dims(out, dim) != [place.axis] or not _placed(grad):
        return NotImplemented
    frame, host = Frame.of(out.shape, place.axis, out), out.memory.host
    result, incoming = formula_of(out, frame), formula_of(grad, frame)
    if not (isinstance(result, log_probs.LogSoftmax) and incoming and incoming.is_separable):
        return NotImplemented
    if (logits := result.sources[0]).narrowest().statistics is None:
        return NotImplemented
    formula: Formula
    if isinstance(incoming, log_probs.Points) and incoming.are_labels:
        sums, labels = incoming.values[:, None], incoming.columns[:, None]
        formula = log_probs.SoftmaxGradient(logits, sums, labels, dtype)
    else:
        sums = grad.sum(dim, keepdim=True, dtype=log_probs.wide(dtype)).permute(frame.order)
        rest = log_probs.SoftmaxGradient(logits, sums.reshape(-1, 1), None, sums.dtype)
        formula = Pointwise(torch.add, [rest, incoming], sums.dtype).cast(dtype)
    return LazyLogits.of(formula, frame, host)


@rule
def _along_classes(func: Any, arguments: Arguments) -> Any:
    """A result as wide as the logits stays lazy, and a narrower one is computed now."""
    name, writes = _name(func).removesuffix("_"), _name(func).endswith("_")
    tensors = {key: x for key, x in arguments.items() if isinstance(x, Tensor)}
    if name == "index_fill":  # its index and its value are the same for every token
        tensors = {"self": tensors["self"]}
    x = next((x for x in tensors.values() if _placed(x)), None)
    if name not in _ALONG_A_DIM or x is None or {"out", "values", "max", "min"} & set(tensors):
        return NotImplemented
    assert isinstance(x, LazyLogits)
    place, host = cast(TokenLayout, x.place()), x.memory.host
    dim = arguments.get("dim", -1 if name in ("topk", "sort", "kthvalue") else None)
    if dim is None or _dims(x, dim) != [place.axis] or (writes and x is not tensors["self"]):
        return NotImplemented
    frame, sources = Frame.of(x.shape, place.axis), []
    for y in tensors.values():
        own = frame.with_width(y.shape[place.axis]) if y.dim() == x.dim() and y.numel() else frame
        if y.shape != own.shape or y.device != x.device or not (source := formula_of(y, own)):
            return NotImplemented
        sources.append(source)
    on_rows = arguments | {"dim": 1 if isinstance(dim, int) else [1]}
    function = _on_tiles(func, on_rows, [*tensors])
    empty = function(*(torch.zeros(1, y.width, dtype=y.dtype, device=x.device) for y in sources))
    blanks, scratch = tree_leaves(empty), 0 if name in _SOFTMAXES else 16 if name == "sort" else 8
    if all(y.dim() == 2 and y.shape[1] == frame.matrix[1] for y in blanks):
        formulas = [
            Rowwise(functools.partial(_nth, function, nth), sources, y.shape[1], y.dtype, scratch)
            for nth, y in enumerate(blanks)
        ]
        if name == "_log_softmax":
            formulas = [log_probs.LogSoftmax(sources[0], empty.dtype, host)]
        if writes:
            return _write(x, frame.flatten(place.rows), place.columns, formulas[0])
        outs: list[Tensor] = [LazyLogits.of(formula, frame, host) for formula in formulas]
    else:
        # The sweep is sized for all operands at once, through a formula that is never computed.
        operands = Rowwise(function, sources, frame.matrix[1], x.dtype, scratch)
        outs = [y.new_empty(frame.matrix[0], *y.shape[1:]) for y in blanks]
        with computing(x.device):
            for rows, tile in Sweep(operands, host).tiles():
                for out, part in zip(outs, tree_leaves(operands.apply(tile)), strict=True):
                    out[rows] = part
        lead = [n for each, n in enumerate(x.shape) if each != place.axis]
        outs = [y.view(lead) if y.dim() == 1 else frame.unflatten(y).contiguous() for y in outs]
    return outs[0] if isinstance(empty, Tensor) else tuple(outs)


def _nth(function: Callable[..., Any], nth: int, *tiles: Tensor) -> Tensor:
    return cast(Tensor, tree_leaves(function(*tiles))[nth])


@rule
def _across_tokens(func: Any, arguments: Arguments) -> Any:
    """Reduce the classes first if they are among the dimensions, or else add up the slices."""
    x, name = arguments.get("self"), _name(func)
    if name not in _ASSOCIATIVE or (place := _placed(x)) is None:
        return NotImplemented
    assert isinstance(x, LazyLogits)
    has_indices = name in ("max", "min") and len(arguments) > 1
    if has_indices or "out" in arguments:
        return NotImplemented
    dims = _dims(x, arguments.get("dim"))
    reduce = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))
    dtype = arguments.get("dtype") or (x.dtype if x.is_floating_point() else torch.int64)
    options = {"dtype": log_probs.wide(dtype) if dtype.is_floating_point else dtype}
    options = options if name == "sum" else {}
    shape = [1 if dim in dims else n for dim, n in enumerate(x.shape)]
    if place.axis in dims:
        out = reduce(reduce(x, place.axis, keepdim=True, **options), dims, keepdim=True)
    elif len(dims) == 1 and x.shape[dims[0]] <= _MOST_STACKED:
        frame, parts = Frame.of(shape, place.axis), x.chunk(x.shape[dims[0]], dims[0])
        sources = [cast(Formula, formula_of(y, frame)) for y in parts]
        kind = reduce(x.new_empty(0, 1), 1, **options).dtype
        stacked = Pointwise(lambda *y: reduce(torch.stack(y), 0, **options), sources, kind)
        stacked.scratch += 2 * len(parts) * kind.itemsize
        out = LazyLogits.of(stacked, frame, x.memory.host)
    elif name == "sum":
        frame = Frame.of(x.shape, place.axis)
        result, formula = Frame.of(shape, place.axis), cast(Formula, formula_of(x, frame))
        groups = torch.arange(result.matrix[0], device=x.device).view(result.with_width(1).shape)
        groups = groups.expand(frame.with_width(1).shape).reshape(-1)
        out = torch.zeros(result.matrix, dtype=options["dtype"], device=x.device)
        with computing(x.device):
            for rows, tile in Sweep(formula, x.memory.host, out.element_size()).tiles():
                part, total = tile.of(formula).to(out.dtype), out[:, tile.columns]
                total.add_(part.sum(0)) if len(out) == 1 else total.index_add_(
                    0, groups[rows], part
                )
                del part
        out = result.unflatten(out).contiguous()
    else:
        return NotImplemented
    out = out.to(dtype) if name == "sum" else out
    return out if arguments.get("keepdim") else out.squeeze(dims)


@rule
def _joined(func: Any, arguments: Arguments) -> Any:
    """Place tensors in a larger one: `cat`, padding, and the gradient of a slice."""
    name, x = _name(func), next(iter(arguments.values()))
    pieces: list[tuple[Tensor, dict[int, slice]]] = []
    if name in ("cat", "stack") and "out" not in arguments:
        parts = arguments["tensors"]
        dim = arguments.get("dim", 0) % (parts[0].dim() + (name == "stack") or 1)
        if name == "stack":  # a write to an ordinary part would not show in a view made here
            parts = [(y.clone() if is_plain(y) else y).unsqueeze(dim) for y in parts]
        others = {(y.dtype, y.dim(), y.shape[:dim], y.shape[dim + 1 :]) for y in parts}
        if len(others) > 1:
            return NotImplemented
        shape, ends = [*parts[0].shape], np.cumsum([y.shape[dim] for y in parts]).tolist()
        pieces = [(y, {dim: slice(n - y.shape[dim], n)}) for y, n in zip(parts, ends, strict=True)]
        shape[dim] = ends[-1]
    elif name == "constant_pad_nd":
        shape, spans, pad = [*x.shape], {}, arguments["pad"]
        for dim, before, after in zip(range(x.dim())[::-1], pad[::2], pad[1::2], strict=False):
            x = x.narrow(dim, max(-before, 0), shape[dim] + min(before, 0) + min(after, 0))
            spans[dim] = slice(max(before, 0), max(before, 0) + x.shape[dim])
            shape[dim] += before + after
        pieces = [(x, spans)]
    elif name == "slice_backward":
        shape, span = arguments["input_sizes"], (arguments[k] for k in ("start", "end", "step"))
        pieces = [(x, {arguments["dim"] % len(shape): slice(*span)})]
    elif name == "select_backward":
        shape = arguments["input_sizes"]
        dim = arguments["dim"] % len(shape)
        at = arguments["index"] % shape[dim]
        pieces = [(x.unsqueeze(dim), {dim: slice(at, at + 1)})]
    lazy, axis = next(((y, p.axis) for y, _ in pieces if (p := _placed(y))), (x, None))
    if axis is None and "backward" in name and pieces:  # the gradient of one class
        (axis,) = pieces[0][1]
    if not isinstance(lazy, LazyLogits) or axis is None:
        return NotImplemented
    frame, patches = Frame.of(shape, axis), []
    numbers = np.arange(frame.matrix[0]).reshape(frame.with_width(1).shape)
    for y, spans in pieces:
        start, stop, step = spans.pop(frame.axis, slice(None)).indices(frame.matrix[1])
        if y.numel():
            formula = formula_of(y, Frame.of(y.shape, frame.axis))
            if formula is None or step != 1 or y.device != lazy.device:
                return NotImplemented
            rows = numbers[tuple(spans.get(dim, slice(None)) for dim in range(len(shape)))]
            patches.append((rows.reshape(-1), slice(start, stop), formula))
    if frame.axis != len(shape) - 1 and "backward" not in name:  # PyTorch's would be contiguous
        return NotImplemented
    base = Constant(frame.matrix, lazy.dtype, lazy.device, arguments.get("value", 0))
    return LazyLogits.of(patched(base, patches), frame, lazy.memory.host)


@rule
def _indexed(func: Any, arguments: Arguments) -> Any:
    """Read or write the tokens that a mask or an index chooses, or write to chosen classes."""
    x, name = arguments.get("self"), _name(func).strip("_").removesuffix("_impl")
    is_known = (
        name in ("index", "index_select", "index_put", "index_add") and "out" not in arguments
    )
    if not is_known or (place := _placed(x)) is None or arguments.get("alpha", 1) != 1:
        return NotImplemented
    assert isinstance(x, LazyLogits)
    indices = arguments.get("indices") or [None] * _dims(x, arguments["dim"])[0] + [
        arguments["index"]
    ]
    given = [each for each in indices if each is not None]
    if place.axis != x.dim() - 1 or not all(is_plain(each) and each.dim() for each in given):
        return NotImplemented
    values: Any = arguments.get("values", arguments.get("source"))
    if values is not None and not _name(func).endswith("_"):
        return _indexed(getattr(aten, f"{name}_").default, arguments | {"self": x.clone()})
    if sum(1 if y is None or y.dtype is not torch.bool else y.dim() for y in indices) >= x.dim():
        is_fill = name == "index_put" and is_plain(values) and values.numel() == 1
        if not (is_fill and len(given) == 1 and given[0].dim() == 1):
            return NotImplemented
        on_rows = arguments | {"indices": [None, given[0].clone()], "values": values.view(())}
        frame = Frame.of(x.shape, place.axis)
        source = cast(Formula, formula_of(x, frame))
        filled = Rowwise(_on_tiles(func, on_rows, ["self"]), [source], source.width, x.dtype)
        return _write(x, frame.flatten(place.rows), place.columns, filled)
    if any(is_fake(each) for each in given):
        return NotImplemented
    # This reads the index on the host, as PyTorch itself does for a mask.
    rows = place.rows[tuple(slice(None) if y is None else y.cpu().numpy() for y in indices)]
    if not rows.size:
        return NotImplemented
    frame, rows = Frame.of((*rows.shape[:-1], x.shape[-1]), rows.ndim - 1), rows.reshape(-1)
    old = selected(cast(Formula, x.memory.content), rows, place.columns)
    if values is None:
        return LazyLogits.of(old, frame, x.memory.host)
    if (new := formula_of(values.to(x.device), frame)) is None:
        return NotImplemented
    if name == "index_add" or arguments.get("accumulate"):
        new = Pointwise(torch.add, [old, new.cast(x.dtype)], x.dtype)
    return _write(x, rows, place.columns, new)
