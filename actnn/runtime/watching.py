"""Counts the memory that a step really allocates, also in code that is not ours.

Note [Between forward and backward]
The loss is often computed outside the model. CUDA's allocator tells what it takes. On other devices
a watcher stays on from the end of the forward pass to the end of backward, or until the graph is
dropped. No mode can be turned off during a backward pass, so `withdraw_idle_watchers` is called by
the finalizer of an object that dies with the pass, and again before each forward pass.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from actnn._torch.autograd import backward_pass_id, running_node
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import (
    ORDINARY_TYPES,
    DispatchMode,
    dispatch_modes,
    dispatch_stack,
    has_own_operators,
)
from actnn._torch.operators import describe
from actnn.runtime.tensors import tensors_in
from actnn.runtime.workspaces import workspace_of

_MARK = "actnn watcher"


class Watcher(DispatchMode):
    """Follows every storage that an operator creates on one device, until it is freed.

    This costs Python for each operator, so only a few steps are watched. What a kernel allocates
    for its own use is not seen. CUDA's allocator tells of that, and a CPU's does not.

    Args:
        device: whose memory counts.
        counts_workspaces: whether to work out what a CPU's kernels allocate for themselves.
    """

    def __init__(self, device: torch.device, counts_workspaces: bool) -> None:
        super().__init__()
        self.device, self.live, self._peak, self._allowed = device, 0, 0, 0
        self._counts_workspaces = counts_workspaces
        self._storages: dict[int, tuple[weakref.ref[Any], int]] = {}
        self._handles: list[RemovableHandle] = []
        self.is_waiting = False  # for backward; see Note [Between forward and backward]
        self._optimizer_hooks: list[RemovableHandle] = []
        self._is_paused, self._mark = False, object()

    def stay_on(self) -> bool:
        """Go on watching after a forward pass, if that is needed and disturbs no other mode."""
        others = (x for x in dispatch_stack() if not isinstance(x, Watcher))
        if self.device.type == "cuda" or any(others) or backward_pass_id() != -1:
            return False
        self.is_waiting = True
        self.push()
        # Another model's optimizer may step meanwhile, as in a GAN. No budget counts its state.
        self._optimizer_hooks = [
            register_optimizer_step_pre_hook(lambda *_: setattr(self, "_is_paused", True)),
            register_optimizer_step_post_hook(lambda *_: setattr(self, "_is_paused", False)),
        ]
        return True

    @property
    def is_idle(self) -> bool:
        return bool(self._optimizer_hooks) and not self.is_waiting

    def withdraw(self) -> None:
        super().withdraw()
        self.is_waiting = self._is_paused = False
        while self._optimizer_hooks:
            self._optimizer_hooks.pop().remove()

    def stop_waiting(self) -> None:
        self.is_waiting = False
        withdraw_idle_watchers()

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(has_own_operators, types)):
            return NotImplemented  # a subclass goes first, and its own operators then come here
        result, info = func(*args, **(kwargs or {})), describe(func)
        if self._is_paused:
            return result
        if (
            self._optimizer_hooks
            and (weight := getattr(running_node(), "variable", None)) is not None
        ):
            self._before_weight(weight, tensors_in(args))  # also of the loss's own layers
        elif not (info.is_view or info.name == "to_host"):
            given = {id(x.untyped_storage()) for x in _plain(tensors_in([args, kwargs]))}
            self.count(
                x for x in _plain(tensors_in([result])) if id(x.untyped_storage()) not in given
            )
        if self._counts_workspaces:
            least, most = workspace_of(info.name, args, result)
            self._peak = max(self._peak, self.live + least)
            self._allowed = max(self._allowed, self.live + most)
        return result

    def count(self, tensors: Iterable[Tensor], is_batch: bool = False) -> None:
        """Count their storages. A batch may be a view of a dataset, whose rest does not count."""
        for x in _plain(tensors):
            storage = x.untyped_storage()
            if x.device == self.device and id(storage) not in self._storages:
                reference = weakref.ref(storage, partial(self._forget, id(storage)))
                nbytes = min(storage.nbytes(), x.nbytes) if is_batch else storage.nbytes()
                self._storages[id(storage)] = reference, nbytes
                self.live += nbytes
        self._peak = max(self._peak, self.live)

    def _forget(self, key: int, _: object = None) -> None:
        self.live -= self._storages.pop(key, (None, 0))[1]

    def mark(self) -> tuple[int, int]:
        """Return the peak since the last mark: as it was seen, and as a plan must allow for."""
        peaks = self._peak, max(self._peak, self._allowed)
        self._peak, self._allowed = self.live, 0
        return peaks

    def follow_backward(self, outputs: Iterable[Tensor]) -> None:
        """Watch each node behind these tensors while it runs."""
        pending: list[Any] = [x.grad_fn for x in outputs]
        while pending:
            # The nodes bear the mark, since a set of them would keep a dropped graph alive.
            if (node := pending.pop()) is not None and node.metadata.get(_MARK) is not self._mark:
                node.metadata[_MARK] = self._mark
                pending += (each for each, _ in node.next_functions)
                if (leaf := getattr(node, "variable", None)) is None:
                    node.register_prehook(self._before_node)
                elif isinstance(leaf, torch.nn.Parameter):  # its node may outlive the graph
                    self._handles.append(node.register_prehook(partial(self._before_weight, leaf)))

    def close(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def __del__(self) -> None:
        self.close()

    @never_compiled
    def _before_node(self, gradients: Sequence[Tensor | None]) -> None:
        self.count(tensors_in(gradients))  # a loss outside the model has made the first
        self.push()

    @never_compiled
    def _before_weight(self, weight: Tensor, gradients: Sequence[Tensor | None]) -> None:
        for x in _plain(tensors_in(gradients)) if weight.grad is None else ():
            self._forget(id(x.untyped_storage()))  # it becomes `.grad`, which no budget counts


def withdraw_idle_watchers() -> None:
    if dispatch_modes() and backward_pass_id() == -1:
        for mode in dispatch_stack():
            if isinstance(mode, Watcher) and mode.is_idle:
                mode.withdraw()


def _plain(tensors: Iterable[Tensor]) -> Iterable[Tensor]:
    return (x for x in tensors if type(x) in ORDINARY_TYPES and x.layout is torch.strided)
