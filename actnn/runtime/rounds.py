"""One round of a budget: the forward passes up to a backward pass, and that backward pass."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from actnn._torch.autograd import after_backward_pass, backward_pass_id, retains_graph
from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import ORDINARY_TYPES
from actnn.plan.profiles import ROOMY, Cost, Plan, Profile, Slot, Strategy, cost_of
from actnn.runtime.tensors import tensors_in
from actnn.runtime.watching import Watcher, withdraw_idle_watchers

if TYPE_CHECKING:
    from actnn.runtime.budget import Budget

# Where a loss outside the model is not watched: a cross-entropy takes three tensors like its input.
_TENSORS_OF_A_LOSS = 3


@dataclass
class BlockVisit:
    """One call of a block in a watched round."""

    slot: Slot
    strategy: Strategy
    cost: Cost
    below: int  # the bytes that the earlier blocks hold
    is_traced: bool
    level: int = 0  # what was live when its latest stretch began
    borrowed: Sequence[weakref.ref[Tensor]] = ()  # each dies once nobody else holds that tensor

    def held_by_others(self) -> int:
        return sum(x.nbytes for each in self.borrowed if (x := each()) is not None)


class Round:
    """Hands out each block's strategy, and in a watched round also measures the residuals.

    Args:
        budget: the compressor's.
        kind: names the path through the model, as far as the first call's arguments tell.
        extent: the sizes and the whole numbers among those.
        device: whose memory counts.
    """

    def __init__(self, budget: Budget, kind: str, extent: list[int], device: torch.device) -> None:
        self._budget, self.kind, self.extent, self.device = budget, kind, extent, device
        self.limit = budget.limit
        self.profile: Profile | None = None
        self.plan: Plan | None = None
        self.is_planned = self.has_backward_begun = self.is_measured = self.has_retained = False
        self.watcher: Watcher | None = None
        self.visits: list[BlockVisit] = []
        self.timeline: list[tuple[str, int]] = []  # each stretch, and its measured peak
        self.untried: set[str] = set()  # blocks with no room for trials, until there is a plan
        self.after = self.held = self.head_room = 0
        self.head = 0, 0
        self._turns: Counter[str] = Counter()
        self._pass, self._is_looked_up = -1, False
        self._is_retained = False  # the running backward pass frees nothing as it goes
        self._position = 0  # the number of blocks beneath the code that is running
        self._passed_on = 0  # bytes that the last block has saved, and that are live under any plan
        self._open: BlockVisit | None = None  # the block whose backward is running

    def look_up(self, signature: int) -> None:
        if not self._is_looked_up:
            self._is_looked_up = True
            self.profile, self.plan = self._budget.plan_for(self, signature)
            self.is_planned = self.plan is not None

    def choose(
        self,
        block: str,
        signature: int,
        input_bytes: int,
        strategies: Callable[[], list[Strategy]],
        is_traced: bool,
    ) -> Strategy:
        """Return a block's strategy: the plan's, or the safest if the plan has none for it."""
        self.look_up(signature)
        turn, budget = self._turns[block], self._budget
        self._turns[block] += 1
        slot, strategy, planned = (self.plan.strategies if self.plan else {}).get(
            (block, turn), (None, None, None)
        )
        if not (
            slot and strategy and slot.signature == signature and input_bytes <= slot.input_bytes
        ):
            self.is_planned, slot = False, None
        if self.watcher is None and strategy and planned and self.is_planned:
            self.held += planned.held
            return strategy
        found = slot.strategies if slot and not is_traced else strategies()
        if strategy and self.is_planned:
            strategy = next(x for x in found if x.choice == strategy.choice)
        else:
            strategy = budget.safest(block, found, len(self.visits))
        cost = cost_of(strategy, block, budget.widths(), self.is_measured)
        if not self.is_planned and self.held + cost.backward_peak > ROOMY * self.limit:
            without = cost._replace(backward_peak=cost.ordinary_backward_peak, trial=0)
            # If that is no help, the trials run, and the least budget that is named includes them.
            if without != cost and self.held + without.backward_peak <= self.limit:
                cost = without
                self.untried.add(block)
        self._note_borrowed()
        self.visits.append(
            BlockVisit(
                Slot(block, turn, signature, input_bytes, [*found], choice=strategy.choice),
                strategy,
                cost,
                self.held,
                is_traced,
            )
        )
        self.held += cost.held
        if self.watcher is not None:
            self.visits[-1].slot.before = (
                self._mark(f"the code before {block}") - self.visits[-1].below + self._passed_on
            )
            self.visits[-1].level = self.watcher.live
        return strategy

    def _note_borrowed(self) -> None:
        """Find what the last two blocks have saved and others still hold. See Note [Residuals]."""
        for visit in self.visits[-2:-1]:
            if outliving := visit.held_by_others():
                visit.slot.charge(visit.strategy.borrowed, outliving)
            visit.borrowed = ()
        self._passed_on = sum(x.held_by_others() for x in self.visits[-1:])

    def after_block(
        self,
        outputs: Iterable[Tensor],
        shared_bytes: int = 0,
        borrowed: Sequence[weakref.ref[Tensor]] = (),
    ) -> None:
        """Another plan may share nothing, so `shared_bytes` must not lower the residuals."""
        if self.watcher is None:
            return
        self.held -= shared_bytes
        self.visits[-1].below -= shared_bytes
        self.visits[-1].borrowed = borrowed
        visit, peak = (
            self.visits[-1],
            self._mark(f"the forward pass of {self.visits[-1].slot.block}"),
        )
        if not visit.is_traced:
            held = (
                visit.slot.input_bytes
                if visit.strategy.choice
                else max(self.watcher.live - visit.level, visit.slot.input_bytes)
            )
            self._learn(visit, held=held, forward_peak=peak - visit.level)
        visit.slot.in_forward = peak - visit.below - visit.cost.forward_peak + self._passed_on
        position, self._position = len(self.visits) - 1, len(self.visits)
        for node in {x.grad_fn for x in outputs if x.grad_fn}:
            node.register_prehook(partial(self._before_block, position))
            if call := getattr(node, "call", None) if visit.is_traced else None:
                call.before_backward = partial(self._before_block, position, None)  # trials too
                # A hook after the node would keep its gradients alive, and so raise the peak.
                call.after_backward = partial(self._after_block, position)

    def _learn(self, visit: BlockVisit, **measured: int) -> None:
        """No graph tells the bytes of a block that is not traced, so they are measured too."""
        slot, at = visit.slot, visit.slot.strategies.index(visit.strategy)
        self.held += measured.get("held", visit.cost.held) - visit.cost.held
        visit.strategy = slot.strategies[at] = visit.strategy._replace(**measured)  # type: ignore[arg-type]
        visit.cost = visit.cost._replace(**measured)
        if at and "backward_peak" in measured:
            # Keeping takes at most what recomputing has shown, and recomputing takes some time.
            most = measured["backward_peak"]
            if slot.strategies[0].held >= UNKNOWN:
                peak = most + visit.strategy.forward_peak
                slot.strategies[0] = slot.strategies[0]._replace(
                    held=most, forward_peak=peak, backward_peak=most
                )

    def _mark(self, stretch: str) -> int:
        assert self.watcher is not None
        seen, allowed = self.watcher.mark()
        self.timeline.append((stretch, seen))
        return allowed

    def note_head(self, least: int, usual: int) -> None:
        self.head = max(self.head[0], least), max(self.head[1], usual)
        self.look_up(0)
        if self.plan and self.is_planned:
            self.head_room = self.plan.head_room
        else:
            live = self.watcher.live if self.watcher else self.held
            self.head_room = max(least, min(usual, round((self._budget.limit - live) / 2)))

    @contextmanager
    def forward_pass(self, batch: Iterable[Tensor], outputs: list[Any]) -> Iterator[None]:
        """Run one call of the model, whose results the caller adds to `outputs`."""
        if self.watcher is not None:
            self.watcher.withdraw()
            self.watcher.count(batch, is_batch=True)
        with self.watcher or nullcontext():
            yield
        self._end_pass(tensors_in(outputs))

    def _end_pass(self, outputs: Sequence[Tensor]) -> None:
        self.look_up(0)
        ends = [x for x in outputs if x.grad_fn is not None]
        if self.watcher is not None:
            self._note_borrowed()
            level = self.watcher.live
            loss = max(
                (x.nbytes for x in ends if type(x) in ORDINARY_TYPES and x.layout is torch.strided),
                default=0,
            )
            if sees_loss := bool(ends) and self.watcher.stay_on():
                weakref.finalize(self, self.watcher.stop_waiting)
            unseen = (
                0 if sees_loss or any(x.dim() == 0 for x in ends) else _TENSORS_OF_A_LOSS * loss
            )
            peak = self._mark("the code after the last block") - self.head_room
            self.after = max(self.after, max(peak, level + unseen) - self.held + self._passed_on)
            self.watcher.follow_backward(ends)
        for node in {x.grad_fn for x in ends}:
            node.register_prehook(self._before_backward)  # type: ignore[union-attr]

    # ---- Backward

    @never_compiled
    def _before_backward(self, _: object = None) -> None:
        if self._pass != backward_pass_id():
            self._pass, self.has_backward_begun = backward_pass_id(), True
            self._position = len(self.visits)
            self._budget.begin_backward()
            self._is_retained = retains_graph()
            self.has_retained |= self._is_retained
            after_backward_pass(finish := partial(self._finish, self._is_retained))
            if self.watcher is not None and not torch.is_grad_enabled():  # or the loss is to come
                self.watcher.is_waiting = False
                weakref.finalize(finish, withdraw_idle_watchers)

    def _close_stretch(self) -> None:
        visit, self._open = self._open, None
        if self._is_retained:  # so all of it lies on top of what every block holds
            peak = self._mark("a backward pass that retains its graph")
            self.after = max(self.after, peak - self.held)
        elif visit is not None:
            peak = self._mark(f"the backward pass of {visit.slot.block}")
            if not visit.is_traced:
                self._learn(visit, backward_peak=peak - visit.level + visit.cost.held)
            residual = max(0, peak - visit.below - visit.cost.backward_peak)
            if self.is_measured:
                visit.slot.in_trials = max(visit.slot.in_trials, residual)
            else:
                visit.slot.in_backward = max(visit.slot.in_backward, residual)
        elif self._position == len(self.visits):
            peak = self._mark("the backward pass of the loss and the head") - self.head_room
            self.after = max(self.after, peak - self.held)
        else:
            later = self.visits[self._position]
            peak = self._mark(f"the backward pass of the code before {later.slot.block}")
            later.slot.before = max(later.slot.before, peak - later.below)

    @never_compiled
    def _before_block(self, position: int, _: object) -> None:
        self._before_backward()
        if self.watcher is not None and self._open is not self.visits[position]:
            self._close_stretch()
            self._open, self._position = self.visits[position], position
            self._open.level = self.watcher.live

    @never_compiled
    def _after_block(self, position: int) -> None:
        if self._open is self.visits[position]:
            self._close_stretch()

    @never_compiled
    def _finish(self, goes_on: bool) -> None:
        if self.watcher is not None:
            self._close_stretch()
            if not goes_on:
                self.watcher.close()
        self._budget.end_round(self, goes_on)


UNKNOWN = 2**50  # the bytes of a strategy that has not been measured


def untraced_strategies(input_bytes: int, can_recompute: bool) -> list[Strategy]:
    """Return the strategies of a block that has no graph: the eager path, and a checkpoint."""
    eager = Strategy("eager", 0, UNKNOWN if can_recompute else 0, 0, 0, 0.0, 0.0, {}, {})
    again = Strategy("checkpointed", 1, input_bytes, 0, 0, 0.0, 1e-9 * input_bytes, {}, {})
    return [eager, again] if can_recompute else [eager]
