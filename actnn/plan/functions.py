"""Straight-line functions: when their tensors die, and how operators reuse that memory."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from actnn._torch.operators import in_place_form
from actnn.graph import Node, Spec, nodes_in
from actnn.plan.fusion import Kernel
from actnn.rules.operators import laid_out


@dataclass(frozen=True)
class RuntimeCall:
    """An operator that the runtime supplies: a method of the running call, by its name."""

    method: str
    index: int = -1  # of the site, the kernel, the region or the saved tensor


class Function(NamedTuple):
    """A straight-line function. Its lines read its parameters and earlier lines."""

    parameters: Sequence[Node]
    lines: Sequence[Node]
    results: Sequence[object]


def is_step(line: Node, *methods: str) -> bool:
    return isinstance(line.op, RuntimeCall) and line.op.method in methods


def owner_of(node: Node) -> Node:
    """Return the line that has allocated the memory of a line's result."""
    if (
        node.is_item
        and (overwritten := node.args[0].kwargs.get("into"))
        and overwritten[node.args[1]]
    ):
        return owner_of(overwritten[node.args[1]])
    is_alias = node.is_view or node.info.is_mutable or node.op is laid_out
    return owner_of(node.args[0]) if is_alias else node


def last_uses(function: Function) -> dict[Node, int]:
    """Return the last line that reads the memory of each owner. Results outlive all lines."""
    last = {owner_of(x): at for at, x in enumerate(function.lines)}
    for at, line in enumerate(function.lines):
        last |= {owner_of(x): max(at, last.get(owner_of(x), at)) for x in line.inputs}
    return last | dict.fromkeys(map(owner_of, nodes_in(function.results)), len(function.lines))


def rewritten(function: Function, changes: dict[Node, Node]) -> Function:
    """Put lines in place of others."""
    new: dict[Node, Node] = {}
    for line in function.lines:
        new[line] = changes.get(line, line).with_inputs(lambda x: new.get(x, x))
    results = [new.get(x, x) if isinstance(x, Node) else x for x in function.results]
    return Function(function.parameters, [*new.values()], results)


def _is_spare(x: Node, line: Node, like: Spec, at: int, last: dict[Node, int]) -> bool:
    """Whether an operand is the function's own, is as large as a result, and dies at this line."""
    owner = owner_of(x)
    is_read_again = any(owner_of(each) is owner for each in line.inputs if each is not x)
    is_alike = all(
        y and y.is_dense and y.numel == like.numel and y.dtype is like.dtype
        for y in (x.spec, owner.spec)
    )
    return (
        owner.op is not None
        and owner.name != "constant"
        and last[owner] == at
        and is_alike
        and not is_read_again
    )


def _can_overwrite(line: Node, at: int, last: dict[Node, int]) -> bool:
    first = line.args[0]
    return (
        isinstance(first, Node)
        and first.spec == line.spec
        and _is_spare(first, line, line.tensor, at, last)
    )


def with_reuse(function: Function, kernels: Sequence[Kernel] = ()) -> Function:
    """Let pointwise operators overwrite an operand that dies, as the model's own code often did."""
    last, changes = last_uses(function), dict[Node, Node]()
    for at, line in enumerate(function.lines):
        if is_step(line, "launch"):
            kernel = kernels[line.op.index]
            into = [
                next(
                    (
                        line.args[x]
                        for x in slots
                        if _is_spare(line.args[x], line, output.tensor, at, last)
                    ),
                    None,
                )
                for output, slots in zip(kernel.outputs, kernel.last_reads(), strict=True)
            ]
            changes |= {line: replace(line, kwargs={"into": into})} if any(into) else {}
        elif (
            line.info.is_pointwise
            and line.spec
            and _can_overwrite(line, at, last)
            and (in_place := in_place_form(line.op))
        ):
            changes[line] = replace(line, op=in_place)
    return rewritten(function, changes)


def fuse_relus(function: Function) -> Function:
    """Write a ReLU's mask in the same pass as its result."""
    masks = {
        line.args[0]: line
        for line in function.lines
        if is_step(line, "mask_between")
        and line.args[0].name == "relu"
        and line.args[1] == 0
        and line.args[2] != line.args[2]
        and line.args[0].tensor.is_dense
    }
    moved = set(masks.values())
    lines = [
        x for line in function.lines if line not in moved for x in (line, masks.get(line)) if x
    ]
    function = function._replace(lines=lines)
    last, changes = last_uses(function), dict[Node, Node]()
    for at, relu in enumerate(lines):
        if relu in masks:
            x, strides = relu.args[0], [*relu.tensor.strides]
            out = (
                torch.ops.aten.alias.default
                if _can_overwrite(relu, at, last)
                else RuntimeCall("empty_like")
            )
            changes[relu] = replace(relu, op=out)
            changes[masks[relu]] = replace(
                masks[relu], op=RuntimeCall("relu_with_mask"), args=(x, relu, strides)
            )
    return rewritten(function, changes)
