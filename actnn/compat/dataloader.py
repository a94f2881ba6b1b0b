"""A DataLoader that yields `(indices, batch)`."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from functools import partial
from typing import Any

from torch.utils import data


class _Indexed:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> tuple[Any, Any]:
        return index, self._dataset[index]

    def __getitems__(self, indices: list[Any]) -> tuple[Any, Any]:
        at_once = getattr(self._dataset, "__getitems__", None)
        return indices, at_once(indices) if at_once else [self._dataset[i] for i in indices]

    def __getattr__(self, name: str) -> Any:
        """For code that asks `get_worker_info().dataset`."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._dataset, name)


def _collate(collate_fn: Callable[[Any], Any], fetched: tuple[Any, Any]) -> tuple[Any, Any]:
    return fetched[0], collate_fn(fetched[1])


class DataLoader(data.DataLoader[Any]):
    """torch's, yielding the list of each batch's indices before the batch."""

    def __init__(self, dataset: data.Dataset[Any], *args: Any, **kwargs: Any) -> None:
        if isinstance(dataset, data.IterableDataset):
            raise TypeError("an IterableDataset has no indices; use torch's own DataLoader")
        super().__init__(dataset, *args, **kwargs)
        self._indexed: DataLoader | None = None

    def __iter__(self) -> Any:
        # A copy does the loading, so that `dataset` and `collate_fn` stay what the user gave.
        if self._indexed is None or not self.persistent_workers:
            self._indexed = None  # or each copy would hold on to the one before
            self._indexed = copy(self)
            collate_fn = partial(_collate, self.collate_fn)
            vars(self._indexed).update(dataset=_Indexed(self.dataset), collate_fn=collate_fn)
        return data.DataLoader.__iter__(self._indexed)
