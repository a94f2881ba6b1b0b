"""Linear layers and matrix products."""

from __future__ import annotations

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from actnn.codec.autocast import has_autocast
from actnn.ops.call import Call, Gradients
from actnn.ops.registry import rule
from actnn.ops.rerun import Blank, finish_by_rerun
from actnn.ops.slices import cut
from actnn.store import styles
from actnn.store.saved import Kept, Saved
from actnn.store.saver import is_packable
from actnn.store.sources import Recipe
from actnn.store.weights import is_weight
from actnn.torch_internals import GROUPED_MM

# Attention scores are rebuilt from queries and keys, which is cheap only for narrow heads.
_WIDEST_REBUILT = 256


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _linear_backward(
    x: Kept | None, weight: Kept | None, transposed: bool, grad: Tensor, saved: Saved
) -> Gradients:
    grad_x = grad_weight = None
    if x is not None:  # first, so that x is gone before its gradient is made
        for part in saved.parts(x, but=[-1]):
            pair = _rows(cut(grad, part)), _rows(saved.load(x, part)).to(grad.dtype)
            left, right = pair if transposed else pair[::-1]
            grad_weight = (
                left.T @ right if grad_weight is None else grad_weight.addmm_(left.T, right)
            )
            del pair, left, right
    if weight is not None and saved.needs[0]:
        matrix = saved.load(weight).to(grad.dtype)
        grad_x = (_rows(grad) @ (matrix if transposed else matrix.T)).view(*grad.shape[:-1], -1)
    return grad_x, grad_weight, grad if saved.needs[2] else None  # autograd sums a broadcast


def _linear(
    call: Call, x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool
) -> Tensor | None:
    call.release(x)
    # A frozen layer keeps no input, but under autocast it would keep a copy of its weight.
    keeps_copy = has_autocast(x.device) and x.requires_grad
    if weight.dim() != 2 or x.dim() < 2 or not is_packable(x):
        return None
    if not (weight.requires_grad or keeps_copy):
        return None
    out = call.run_to_replace()
    kept_x = call.keep.linear_input(x) if weight.requires_grad else None
    kept_weight = call.keep.exact(weight) if x.requires_grad else None
    backward = partial(_linear_backward, kept_x, kept_weight, transposed)
    return call.finish(out, backward, x, weight, bias)


@rule(F.linear)
def linear(call: Call, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return _linear(call, input, weight, bias, transposed=True)


def _style(x: Tensor) -> styles.Style:
    if x.dim() != 4:
        return styles.features
    return styles.heads(x.shape[0], x.shape[-2 if x.stride(-1) == 1 else -1])


def _product_backward(
    a: Kept | None, b: Kept | None, alpha: float, beta: float, grad: Tensor, saved: Saved
) -> Gradients:
    scaled = grad if alpha == 1 else grad * alpha
    grad_b = None if a is None else saved.load(a).to(grad.dtype).mT @ scaled
    grad_a = None if b is None else scaled @ saved.load(b).to(grad.dtype).mT
    return grad_a, grad_b, (grad if beta == 1 else grad * beta) if saved.needs[2] else None


def _scores(alpha: float, beta: float, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    product = a @ b.to(a.dtype)
    product = product if alpha == 1 else product.mul_(alpha)
    return product if bias is None else product.add_(bias, alpha=beta)


def _derive_scores(call: Call, out: Tensor, recipe: Recipe, *operands: Tensor) -> None:
    if is_packable(out) and all(map(call.recipes.is_stored, operands[:2])):
        value = call.recipes.result(out)
        call.recipes.derive(value, recipe, *operands)
        if value.source is not None:
            value.source.speculative = True


def _product(
    call: Call, a: Tensor, b: Tensor, bias: Tensor | None = None, alpha: float = 1, beta: float = 1
) -> Tensor | None:
    if a.dim() < 2 or b.dim() < 2:
        return None
    if b.dim() == 2 and alpha == beta == 1 and a.requires_grad and is_weight(b):
        return _linear(call, a, b, bias, transposed=False)
    call.release(a)
    call.release(b)
    out = call.run_to_replace()
    kept_a = call.keep.operand(a, _style(a)) if b.requires_grad else None
    kept_b = call.keep.operand(b, _style(b)) if a.requires_grad else None
    out = call.finish(out, partial(_product_backward, kept_a, kept_b, alpha, beta), a, b, bias)
    if a.shape[-1] <= _WIDEST_REBUILT:
        recipe = Recipe(partial(_scores, alpha, beta), False, whole_dims=(-2, -1), cost=4)
        _derive_scores(call, out, recipe, a, b, *([bias] if bias is not None and beta else []))
    return out


@rule("matmul", "__matmul__")
def matmul(call: Call, input: Tensor, other: Tensor) -> Tensor | None:
    return _product(call, input, other) if isinstance(other, Tensor) else None


@rule("mm", "bmm")
def mm(call: Call, input: Tensor, mat2: Tensor) -> Tensor | None:
    return _product(call, input, mat2)


@rule("addmm")
def addmm(
    call: Call, input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    return _product(call, mat1, mat2, input, alpha, beta)


@rule("baddbmm")
def baddbmm(
    call: Call, input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    return _product(call, batch1, batch2, input, alpha, beta)


def _grouped_backward(x: Kept, weights: Kept, ends: Kept, grad: Tensor, saved: Saved) -> Gradients:
    product = partial(GROUPED_MM, offs=saved.load(ends))
    grad, matrices = grad.contiguous(), saved.load(weights)
    if matrices.stride(-1) == 1:  # in the layout of the weights, or it would be copied into that
        grad_weights = product(saved.load(x).T, grad)
    else:
        grad_weights = product(grad.T, saved.load(x)).mT
    return product(grad, matrices.mT) if saved.needs[0] else None, grad_weights


@rule(GROUPED_MM)
def grouped(
    call: Call,
    input: Tensor,
    mat2: Tensor,
    offs: Tensor | None = None,
    bias: None = None,
    out_dtype: None = None,
) -> Tensor | None:
    """The experts of a mixture: each stretch of rows has a weight matrix of its own."""
    is_usual = bias is None and out_dtype is None and input.is_contiguous()
    if offs is None or not (
        is_usual and (input.dim(), mat2.dim()) == (2, 3) and mat2.requires_grad
    ):
        return None
    out = call.run_to_replace()
    kept = (
        call.keep.lossy(input, styles.features),
        call.keep.exact(mat2),
        call.keep.exact(offs, "indices or flags"),
    )
    return call.finish(out, partial(_grouped_backward, *kept), input, mat2)


def _einsum_scores(equation: str, a: Tensor, b: Tensor) -> Tensor:
    return torch.einsum(equation, a, b.to(a.dtype))


@rule(torch.einsum)
def einsum(call: Call, equation: str, *operands: Tensor) -> Tensor | None:
    if len(operands) == 1 and isinstance(operands[0], (list, tuple)):
        operands = tuple(operands[0])
    if not isinstance(equation, str) or len(operands) < 2:
        return None
    for x in operands:
        call.release(x)
    call.run_to_replace()
    wanting = sum(x.requires_grad for x in operands)
    # An operand is read only for the gradients of the others.
    pairs = [
        (x, call.keep.operand(x, styles.features) if wanting > x.requires_grad else Blank.like(x))
        for x in operands
    ]
    out = finish_by_rerun(call, partial(torch.einsum, equation), *pairs)
    if len(operands) == 2:
        recipe = Recipe(partial(_einsum_scores, equation), False, tuple(range(out.dim())), cost=4)
        _derive_scores(call, out, recipe, *operands)
    return out
