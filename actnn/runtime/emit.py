"""Writes a schedule's function as Python source, so that a step runs no interpreter of ours."""

from __future__ import annotations

import itertools
import linecache
from collections.abc import Callable, Collection
from typing import Any

from actnn._torch.operators import python_source, quickest_call
from actnn.graph import SIZE_FUNCTIONS, Node, is_symbolic, nodes_in
from actnn.plan.functions import Function, RuntimeCall
from actnn.rules import hazards

_numbers = itertools.count()


def emit(
    function: Function, symbols: Collection[str], is_traceable: bool = False
) -> Callable[..., list[Any]]:
    """Return `f(call, given)`, which empties the list of its parameters and frees each in time.

    One that `is_traceable` is for a compiler, and takes the sizes in place of the call.
    """
    scope: dict[str, Any] = dict(SIZE_FUNCTIONS, __name__=__name__)
    names = {x: f"v{at}" for at, x in enumerate((*function.parameters, *function.lines))}

    def constant(value: object, stem: str = "c") -> str:
        scope[name := f"{stem}_{len(scope)}"] = value
        return name

    def text(x: Any) -> str:
        if isinstance(x, Node):
            return names[x]
        if type(x) in (list, tuple):
            return f"[{', '.join(map(text, x))}]"
        if is_symbolic(x):
            return python_source(x)
        return repr(x) if x is None or type(x) in (int, bool) else constant(x)

    def call(line: Node) -> str:
        args = [*map(text, line.args), *(f"{key}={text(x)}" for key, x in line.kwargs.items())]
        if line.is_item:
            return f"{args[0]}[{args[1]}]"
        if line.name in ("alias", "detach") and not is_traceable:
            return args[0]
        if isinstance(line.op, RuntimeCall):
            index = [str(line.op.index)] if line.op.index >= 0 else []
            return f"call.{line.op.method}({', '.join([*index, *args])})"
        callee = quickest_call(line.op, bool(line.args) and isinstance(line.args[0], Node))
        callee = line.op if is_traceable else callee
        is_check = getattr(line.op, "__module__", "") == hazards.__name__
        name = constant(callee, line.name.rpartition(":")[2] or "f")
        return f"{'call.runs_checks and ' * is_check}{name}({', '.join(args)})"

    last = {x: at for at, line in enumerate(function.lines) for x in (line, *line.inputs)}
    dying: dict[int, list[str]] = {}
    for node in names.keys() - set(nodes_in(function.results)):
        dying.setdefault(last.get(node, -1), []).append(names[node])
    body = [f"{name} = call{'' if is_traceable else '.sizes'}[{name!r}]" for name in symbols]
    body += [
        f"[{', '.join(names[x] for x in function.parameters)}] = given",
        *["given.clear()"] * (not is_traceable),
    ]
    for at, line in enumerate([None, *function.lines], -1):
        body += [f"{names[line]} = {call(line)}"] if line else []
        body += [f"del {', '.join(sorted(dying[at]))}"] if at in dying else []
    body.append(f"return {text([*function.results])}")
    source = "def block(call, given):\n" + "".join(f"    {line}\n" for line in body)
    # Tracebacks and `inspect.getsource` then show the generated lines.
    filename = f"<actnn block {next(_numbers)}>"
    linecache.cache[filename] = len(source), None, source.splitlines(True), filename
    exec(compile(source, filename, "exec"), scope)
    return scope["block"]  # type: ignore[no-any-return]
