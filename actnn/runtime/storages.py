"""Notes on a tensor's memory: who has packed it, and who relies on it staying as it is."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor

from actnn._torch.autograd import copy_saved, version_of

_ATTRIBUTE = "actnn_notes"


class Notes:
    """They live as long as the memory does, and also stand for it in the report's rows."""

    __slots__ = "borrowers", "copies", "counted_by", "offer", "packed"

    def __init__(self) -> None:
        self.counted_by: object = None  # the latest step in which some node holds it exact
        self.offer: Callable[[], Any] = type(None)  # a weak reference to how it can be derived
        self.packed: dict[Hashable, Any] = {}
        self.borrowers: list[tuple[weakref.ref[Any], int]] = []
        self.copies: list[weakref.ref[Any]] = []  # that must `finish` before it is overwritten


def notes_of(x: Tensor) -> Notes:
    attributes = vars(x.untyped_storage())
    return attributes.get(_ATTRIBUTE) or attributes.setdefault(_ATTRIBUTE, Notes())  # type: ignore[no-any-return]


def elements_key(dense: Tensor) -> Hashable:
    """Return a key that is equal for all views of the same elements with the same values."""
    return dense.storage_offset(), dense.numel(), dense.dtype, version_of(dense)


def borrow(x: Tensor, node: Any, index: int, step: object) -> int:
    """Note that a block has saved `x`, which the model may still overwrite, as in `x += f(x)`.

    Return its bytes, unless another node of the step has counted them.
    """
    notes = notes_of(x)
    notes.borrowers = [*(each for each in notes.borrowers if each[0]()), (weakref.ref(node), index)]
    was_counted, notes.counted_by = notes.counted_by is step, step
    return 0 if was_counted else x.nbytes


def before_write(x: Tensor) -> None:
    """Give each borrower a copy of its own, and let no one share the codes of the old values."""
    if (notes := vars(x.untyped_storage()).get(_ATTRIBUTE)) is not None:
        notes.packed, notes.offer = {}, type(None)
        while notes.copies:
            if (copy := notes.copies.pop()()) is not None:
                copy.finish()
        while notes.borrowers:
            reference, index = notes.borrowers.pop()
            if (node := reference()) is not None:
                copy_saved(node, index)
