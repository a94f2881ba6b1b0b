"""Opens and closes the scopes of a thread."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from actnn._torch.compiler import never_compiled
from actnn._torch.dispatch import without_mode
from actnn.run.runner import Runner, thread
from actnn.run.step import Scope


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
def suspended(is_inferring: bool = False) -> Iterator[None]:
    """Plain PyTorch, with the fast paths that it takes only when no mode is on.

    What turns gradients on again while `is_inferring` does so for a derivative, and stays exact.
    """
    outer = thread.runner, thread.is_inferring
    try:
        thread.runner, thread.is_inferring = None, is_inferring or outer[1]
        with without_mode(Runner):
            yield
    finally:
        thread.runner, thread.is_inferring = outer
