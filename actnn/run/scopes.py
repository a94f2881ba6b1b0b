"""Opens and closes the scopes of a thread."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import without_mode
from actnn.run.runner import Runner
from actnn.run.step import Scope


class _Thread(threading.local):
    runner: Runner | None = None


thread = _Thread()


@contextmanager
@never_compiled
def opened(scope: Scope) -> Iterator[Runner]:
    outer = thread.runner
    runner = outer or Runner()
    try:
        thread.runner = runner
        runner.scopes.append(scope)
        with nullcontext() if outer else runner:
            yield runner
        runner.checkpoints.settle()
        with without_mode(Runner):
            if outer is None:
                runner.executor.close()
            scope.end_step()
    finally:
        if outer is None:
            runner.executor.forget()
        scope.end_step(has_failed=True)  # nothing is left to end after a success
        thread.runner = outer
        if scope in runner.scopes:
            runner.scopes.remove(scope)


@contextmanager
@never_compiled
def suspended() -> Iterator[None]:
    """Plain PyTorch, with the fast paths that it takes only when no mode is on."""
    outer = thread.runner
    try:
        thread.runner = None
        with without_mode(Runner):
            yield
    finally:
        thread.runner = outer
