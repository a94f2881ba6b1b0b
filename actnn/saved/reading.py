"""What one node keeps, and its backward's way of reading that."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from actnn._torch.autograd import lazy_zeros_behind, retains_graph
from actnn._torch.dispatch import is_traced, stream_of
from actnn.codec.geometry import Geometry
from actnn.codec.layout import ceil_div, flat, with_strides
from actnn.codec.programs.terms import Formula
from actnn.saved.buffers import Saved
from actnn.saved.entry import Entry
from actnn.saved.fusion import Fusion
from actnn.saved.sources import Codes, Context, Original, Source, fused

_MOST_SLICES = 16


History = Callable[[], Tensor]


def history_of(x: Tensor) -> History | None:
    """Gives zeros that take no memory and have the autograd history of `x`.

    An unpacked value has none, so a second derivative would miss all that flows through it.
    Adding these zeros mends that.
    """
    return lazy_zeros_behind(x) if x.requires_grad and not is_traced(x) else None


class Part(NamedTuple):
    """A stretch of one dimension."""

    dim: int
    start: int
    stop: int

    def of(self, x: Tensor) -> Tensor:
        return x.narrow(self.dim, self.start, self.stop - self.start)


def split(dim: int, length: int, nbytes: int, slice_bytes: int) -> list[Part]:
    """Even parts of a dimension of a tensor of `nbytes`."""
    count = max(1, min(nbytes // slice_bytes, _MOST_SLICES, length))
    size = max(1, ceil_div(length, count))
    return [Part(dim, start, min(start + size, length)) for start in range(0, length, size)]


class Kept:
    """A tensor that backward reads: a view of a source, or without one, the original."""

    __slots__ = (
        "__weakref__",
        "geometry",
        "history",
        "is_own",
        "next_reader",
        "original",
        "rebuilt",
        "source",
    )

    def __init__(self, source: Source | None, geometry: Any, history: History | None) -> None:
        self.source, self.geometry, self.history = source, geometry, history
        self.original: Any = None  # an `Original`, or what else can `get` the tensor
        self.is_own = False  # it was packed for this node, with this node's statistics
        # A node whose backward comes next and reads the same, and what this one was left by such.
        self.next_reader: Callable[[], Kept | None] | None = None
        self.rebuilt: tuple[Tensor, int | None] | None = None  # with its stream

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.source.entries if self.source else ()

    def forbid_trials(self) -> None:
        """For a backward that is not ours: it may have side effects, so it must run only once."""
        for entry in self.entries:
            entry.is_measurable = False

    def without_history(self) -> Kept:
        return Kept(self.source, self.geometry, None)

    def load(self, context: Context | None = None, part: Part | None = None) -> Tensor:
        """Rebuilds the tensor, or a part of it. Nothing is cached, so it is freed after use."""
        source, geometry = self.source, self.geometry
        if part is not None and source is not None:
            geometry = geometry.narrowed(*part)
        if source is None:
            assert self.original is not None
            x = self.original.get() if part is None else part.of(self.original.get())
        elif source.original is None:
            x = source.read(context or Context(), geometry)
        else:
            x = _view_of(source.original.get(), source, geometry)
        if self.history is not None and torch.is_grad_enabled():
            x = x + (self.history() if part is None else part.of(self.history()))
        return x


def _view_of(original: Tensor, source: Source, geometry: Geometry) -> Tensor:
    dense = with_strides(original, source.layout.strides)
    if is_traced(dense):
        return geometry.within(flat(dense))
    shape, strides, offset = geometry
    return dense.as_strided(shape, strides, dense.storage_offset() + offset)


class Holdings:
    """All that one of our nodes holds, beside the exact tensors that autograd saves for it."""

    output: Original | None = None  # replaces reads and extras, if another node keeps it anyway
    is_hooked = False  # someone looks at its gradients, so it takes part in no shortcut
    stream: int | None = None  # on which it runs, if a shortcut may pass it

    def __init__(
        self,
        rule: Any,
        step: Any,
        reads: Sequence[Kept | None],
        extras: Sequence[Any],
        unwatched: set[int],
    ) -> None:
        self.rule, self.step = rule, step
        self.unwatched = unwatched  # the numbers of nodes whose gradient nobody can ask for
        # By backward pass, the gradients that later nodes have worked out for this one.
        self.handed: dict[int, list[Sequence[Tensor | None]]] = {}
        self.reads = reads  # None where the tensor is exact
        self.extras = extras  # what the rule's forward has made, each `Saved` or a list of `Kept`

    def replace_by(self, output: Original) -> None:
        for kept in self._all_kept():
            if kept.source is not None:
                kept.source.make_spare()
            kept.source = None
        for each in self.extras:
            if isinstance(each, Saved) and each.counted is not None:
                each.counted.is_spare = True
        self.output = output
        self.extras = [None if isinstance(each, Saved | list) else each for each in self.extras]

    def entries(self) -> list[Entry]:
        """The packed tensors that may be measured."""
        found = (entry for kept in self._all_kept() for entry in kept.entries)
        return [entry for entry in dict.fromkeys(found) if entry.is_measurable]

    def _all_kept(self) -> Iterable[Kept]:
        pieces = (kept for each in self.extras if isinstance(each, list) for kept in each)
        return filter(None, (*self.reads, *pieces))


class Reading(Context):
    """What a rule's backward gets. It names a tensor by the number of its read."""

    node: Any = None  # the running one, if it may take shortcuts
    may_hand_over = False  # and do the work of earlier nodes

    def __init__(
        self,
        holdings: Holdings,
        exact: Sequence[Tensor],
        needs: tuple[bool, ...],
        is_simple: bool,
        slice_bytes: int,
    ) -> None:
        self.holdings, self.exact, self.slice_bytes = holdings, exact, slice_bytes
        self.disturbed = None
        self.needs = needs  # for each input, whether it wants a gradient
        self.is_simple = is_simple  # no graph is built and no vmap runs: kernels may work in place

    def for_trial(self, disturbed: Entry | None, needs: tuple[bool, ...]) -> Reading:
        other = Reading(self.holdings, self.exact, needs, self.is_simple, self.slice_bytes)
        other.disturbed, other.stand_ins, other.node = disturbed, {}, self.node
        return other

    def load(self, read: int, part: Part | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """`dtype` is that of the gradient, which autocast may have chosen."""
        kept = self.holdings.reads[read]
        if kept is None:
            x = self.exact[read] if part is None else part.of(self.exact[read])
        elif part is None and self.is_simple and (source := kept.source) and not source.original:
            is_cast = (
                dtype is not None and dtype is not source.dtype and self.fusion(read) is not None
            )
            cast = fused(source, self, kept.geometry, dtype) if dtype and is_cast else None
            x = source.read(self, kept.geometry) if cast is None else cast
        else:
            x = kept.load(self, part)
        return x if dtype is None or x.dtype is dtype else x.to(dtype)

    def load_shared(self, read: int, dtype: torch.dtype) -> Tensor:
        """For a backward that only reads it: one rebuild serves readers that follow each other."""
        kept = self.holdings.reads[read]
        if kept is None or not self.is_simple or self.disturbed:
            return self.load(read, dtype=dtype)
        (x, stream), kept.rebuilt = kept.rebuilt or (None, None), None
        if x is None or x.dtype is not dtype or stream != stream_of(x):
            x = self.load(read, dtype=dtype)
        # A retained graph would hold it for good if that node were not to run.
        if kept.next_reader and (reader := kept.next_reader()) and not retains_graph():
            reader.rebuilt = x, stream_of(x)
        return x

    def fusion(self, read: int) -> Fusion | None:
        """For a launch in the memory order of a read that is all of a stored value."""
        kept = self.holdings.reads[read]
        if kept is None or not self.is_simple or self.is_traced:
            return None
        source, geometry = kept.source, kept.geometry
        is_whole = (
            source
            and not source.original
            and geometry.is_dense
            and geometry.numel == source.layout.numel
        )
        return Fusion(self, geometry) if is_whole else None

    def formula(self, read: int, fusion: Fusion) -> Formula | None:
        kept = self.holdings.reads[read]
        if kept is None or kept.source is None or kept.source.original:
            return fusion.tensor(self.load(read))
        return kept.source.formula_in(fusion, kept.geometry)

    def extra(self, index: int) -> Tensor:
        tensor: Tensor = self.holdings.extras[index].get()
        return tensor

    def output(self) -> Tensor | None:
        """The operator's own result, if that has replaced all else."""
        return None if self.holdings.output is None else self.holdings.output.get()

    def history(self, read: int) -> Tensor | None:
        kept = self.holdings.reads[read]
        return None if kept is None or kept.history is None or self.is_simple else kept.history()

    def geometry(self, read: int) -> Geometry | None:
        """Of a tensor that is rebuilt."""
        kept = self.holdings.reads[read]
        return kept.geometry if kept is not None and kept.source is not None else None

    def is_scratch(self, read: int) -> bool:
        """Whether `load` makes it in new memory that a kernel may overwrite, and little else."""
        kept = self.holdings.reads[read]
        if kept is None or not self.is_simple or self.is_traced:
            return False
        source, geometry = kept.source, kept.geometry
        if source is None or not (source.entries and geometry.is_dense):
            return False
        is_small = geometry.numel * source.dtype.itemsize < 2 * self.slice_bytes
        return is_small or isinstance(source, Codes)

    def parts(self, read: int, but: Iterable[int] = (), beside: int = 0) -> Sequence[Part | None]:
        """Slices along the outermost dimension in memory, or None for the whole at once.

        Dimensions in `but` are not cut. `beside` is the size of another tensor that is cut too.
        """
        kept = self.holdings.reads[read]
        if kept is None or kept.source is None or not self.is_simple or self.is_traced:
            return (None,)
        source, geometry = kept.source, kept.geometry
        nbytes = max(beside, geometry.numel * source.dtype.itemsize)
        if nbytes < 2 * self.slice_bytes or not (source.is_sliceable and geometry.moving_dims):
            return (None,)
        dim = geometry.moving_dims[0]
        may_cut = all((dim - other) % len(geometry.shape) for other in but)
        parts = split(dim, geometry.shape[dim], nbytes, self.slice_bytes) if may_cut else []
        return parts if len(parts) > 1 else (None,)
