"""`LazyLogits`: a strided view of memory that is only a formula, until something needs it whole.

Note [Lazy below autograd]
    Operators are deferred in `__torch_dispatch__`, so autograd records PyTorch's own nodes for
    them, and tracks views and writes as it does for any tensor. The derivative of a deferred
    operator is made of operators on lazy tensors, and so is deferred too. A gradient thus reaches
    the head as a formula, through whatever hooks and Functions lie on the way. Any operator without
    a rule gets real values, which costs memory but is never wrong.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor

from actnn._torch import subclasses
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import torch_functions_off
from actnn._torch.subclasses import tree_leaves, tree_map_only
from actnn.logits.formulas import Dense, Formula, selected
from actnn.logits.host import Host
from actnn.logits.layout import Frame, TokenLayout, layout_of
from actnn.logits.sweeps import evaluate

# Each rule returns NotImplemented for a call that it does not take.
Rule = Callable[..., Any]
FUNCTIONS: dict[Any, Rule] = {}  # above autograd, called as rule(func, *args, **kwargs)
OPERATORS: list[Rule] = []  # below it, called as rule(operator, arguments by name)
# Those that the user has taken steps to keep. See Note [Reading logits late] in head.py.
KEPT: weakref.WeakValueDictionary[int, LazyLogits] = weakref.WeakValueDictionary()

_MOST_DEPTH = 120  # computing a tile recurses, and Python allows a thousand frames
_NO_POINTER = "actnn: lazy logits have no memory to point to; see actnn.logits.materialize"
_POINTERS = {"numpy", "__array__", "__dlpack__", "data_ptr", "untyped_storage", "storage"}
_COPIES = {"tolist", "__repr__", "__format__", "__reduce_ex__", "__deepcopy__"}
_METADATA = {"__get__", "__set__", "size", "dim", "stride", "numel", "__len__", "__hash__"}
_WRITES = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"}


class Memory:
    """What a lazy tensor and its views share. A write replaces the formula."""

    def __init__(self, content: Formula, host: Host) -> None:
        self.content: Formula | Tensor = content
        self.host = host
        self.nbytes = content.height * content.width * content.dtype.itemsize
        self.views: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def values(self, operator: str, keep: bool) -> Tensor:
        """Return the real memory. With `keep` it replaces the formula, and may be written to."""
        if isinstance(self.content, Tensor):
            return self.content
        self.host.note_whole(operator, self.nbytes)
        with torch.inference_mode(False):  # a later write may come from outside that mode
            values = evaluate(self.content, self.host)
        if keep:
            self.content = values
        return values


class LazyLogits(Tensor):
    """A tensor with the shape, strides, type, device and history of the real one."""

    memory: Memory

    @staticmethod
    def of(formula: Formula, frame: Frame, host: Host) -> LazyLogits:
        geometry = frame.shape, frame.strides, 0
        return _view(Memory(formula, host), geometry, formula.dtype)

    def alias(self, like: Tensor) -> LazyLogits:
        """Return a view of the same memory with the geometry and type of `like`."""
        is_other_mode = self.is_inference() != torch.is_inference_mode_enabled()
        with torch.inference_mode(self.is_inference()) if is_other_mode else nullcontext():
            return _view(self.memory, _geometry(like), like.dtype)

    def place(self, steps: int = 0) -> TokenLayout | None:
        """Return where it lies in its formula, or None if that cannot grow by `steps` more."""
        content = self.memory.content
        if isinstance(content, Tensor) or content.dtype is not self.dtype:
            return None
        return layout_of(self, content.width) if content.depth + steps < _MOST_DEPTH else None

    def read(self, operator: str, keep: bool = False) -> Tensor:
        """Return its values, with no history. With `keep`, a write to them is a write to it."""
        content, host, place = self.memory.content, self.memory.host, self.place()
        if keep or place is None or not all(self.stride()):
            return within(self.memory.values(operator, keep), self)
        frame = Frame.of(self.shape, place.axis, self)
        if place.axis < self.dim():
            host.note_whole(operator, self.numel() * self.element_size())
        part = selected(cast(Formula, content), frame.flatten(place.rows), place.columns)
        return frame.unflatten(evaluate(part, host)).view(self.shape)

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with subclasses.subclasses_off():
            if name in _METADATA and func not in FUNCTIONS:
                return func(*args, **kwargs)
            if name in _POINTERS or name in _COPIES:
                return _call_on_values(func, name, *args, **kwargs)
            is_write = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
            targets = tree_leaves(kwargs.get("out") if not is_write else args[:1])
            targets = [x for x in targets if x is not None]
            is_known = all(kind is cls or kind is Tensor for kind in types)
            if is_known and all(isinstance(x, cls) for x in targets):
                return _call_lazily(func, name, args, kwargs, bool(targets))
            # Another subclass must see the call, or an ordinary tensor would get a lazy gradient.
            written = {id(x) for x in targets if isinstance(x, cls)}
            args, kwargs = tree_map_only(
                cls, lambda x: x if id(x) in written else materialize(x, name), (args, kwargs)
            )
            if written:
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs, parameters = kwargs or {}, subclasses.schema_of(func).arguments
        arguments = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
        with torch_functions_off():
            # Without autograd, as in inference mode, composite operators arrive undecomposed.
            if (out := func.decompose(*args, **kwargs)) is not NotImplemented:
                return out
            for rule in OPERATORS:
                if (out := rule(func, arguments)) is not NotImplemented:
                    return out
            name = func.overloadpacket.__name__
            written = tree_leaves([arguments.get(x.name) for x in parameters if x.is_write])
            targets = {id(x): (x, x.read(name, keep=True)) for x in written if isinstance(x, cls)}
            args, kwargs = tree_map_only(
                cls,
                lambda x: targets[id(x)][1] if id(x) in targets else x.read(name),
                (args, kwargs),
            )
            out = func(*args, **kwargs)
            if any(_geometry(x) != _geometry(real) for x, real in targets.values()):
                raise RuntimeError(f"actnn: {name} cannot resize lazy logits; materialize them")
            originals = {id(real): x for x, real in targets.values()}
            return tree_map_only(Tensor, lambda x: originals.get(id(x), x), out)


def _geometry(x: Tensor) -> tuple[Sequence[int], Sequence[int], Any]:
    return x.shape, x.stride(), x.storage_offset()


def _view(memory: Memory, geometry: Any, dtype: torch.dtype) -> LazyLogits:
    device = memory.content.device
    x: LazyLogits = subclasses.wrapper(
        LazyLogits, geometry, dtype, device, memory.nbytes, _NO_POINTER
    )
    x.memory, memory.views[id(x)] = memory, x
    return x


def within(memory: Tensor, x: Tensor) -> Tensor:
    """Return the view of contiguous `memory` that has the geometry and type of `x`."""
    return memory.view(-1).view(x.dtype).as_strided(*_geometry(x))


def formula_of(x: Tensor, frame: Frame) -> Formula | None:
    """Express `x`, lazy or not, as a matrix in `frame`, to whose shape it is broadcast."""
    if isinstance(x, LazyLogits):
        if (place := x.place()) is not None:
            is_column = place.axis == x.dim()
            is_aligned = is_column or place.axis - x.dim() == frame.axis - len(frame.shape)
            if is_aligned and place.columns.stop - place.columns.start == frame.matrix[1]:
                rows = frame.flatten(place.rows[..., 0] if is_column else place.rows)
                return selected(cast(Formula, x.memory.content), rows, place.columns)
        if not isinstance(x.memory.content, Tensor) and x.numel() > frame.matrix[0]:
            return None
        x = x.read("broadcast").clone()  # a write to a lazy tensor leaves no version on its values
    return Dense(x, frame.shape, frame.order) if subclasses.is_plain(x) else None


class _Materialize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: LazyLogits, operator: str) -> Tensor:
        values = x.read(operator)
        return values.clone() if isinstance(x.memory.content, Tensor) else values.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Tensor, None]:
        return grad, None


def materialize(x: Tensor, operator: str = "materialize") -> Tensor:
    """Return lazy logits as an ordinary tensor with their history, and any other tensor as it is.

    The result is a copy. A warning about its size names `operator`.
    """
    if not isinstance(x, LazyLogits):
        return x
    with torch_functions_off():
        return cast(Tensor, _Materialize.apply(x, operator))


def _call_on_values(func: Any, name: str, x: LazyLogits, *args: Any, **kwargs: Any) -> Any:
    """Serve a method that reads memory without going through the dispatcher."""
    values = x.read(name.strip("_"), keep=name in _POINTERS).detach()
    return func(values.requires_grad_(x.requires_grad), *args, **kwargs)


def _with_real_gradient(x: Tensor) -> Tensor:
    """Keep a lazy gradient from leaking into the graph of an ordinary tensor, or into `.grad`."""
    if isinstance(x, LazyLogits) or not x.requires_grad:
        return x
    view = x.view_as(x)
    view.register_hook(lambda grad: materialize(grad, "the gradient of an operand"))
    return view


def _call_lazily(func: Any, name: str, args: Any, kwargs: Any, writes: bool) -> Any:
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    has_operands = any(x.requires_grad and not isinstance(x, LazyLogits) for x in tensors)
    if has_operands and torch.is_grad_enabled() and name not in ("grad", "backward"):
        args, kwargs = tree_map_only(Tensor, _with_real_gradient, (args, kwargs))
    out = NotImplemented
    if func in FUNCTIONS:
        with torch_functions_off():
            out = FUNCTIONS[func](func, *args, **kwargs)
    if out is NotImplemented:
        out = func(*args, **kwargs)
    if not (writes or subclasses.is_inside_function()):
        moves = name == "to" and any(
            isinstance(x, str | torch.device) for x in (*args, *kwargs.values())
        )
        keeps = moves or name in ("clone", "cpu") or any(id(x) in KEPT for x in tensors)
        for x in tree_leaves(out):
            if isinstance(x, LazyLogits) and (keeps or not x.requires_grad):
                KEPT[id(x)] = x
    return out
