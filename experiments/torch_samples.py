"""PyTorch's own OpInfo and ModuleInfo samples, tiled until they pack, against plain PyTorch.

    python experiments/torch_samples.py                  # everything
    python experiments/torch_samples.py 'nn.Conv*' addmm
    python experiments/torch_samples.py --subjects 40 --samples 1 --seed 3

Importing this freezes torch's back-end flags and seeds its generators, so give it a process.
"""

from __future__ import annotations

import argparse
import copy
import gc
import math
import random
import re
import resource
import sys
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext, suppress
from fnmatch import fnmatchcase
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_leaves, tree_map_only

import actnn
from actnn.rules.table import LEAST_ELEMENTS, RULES

DTYPES = torch.float32, torch.bfloat16
MOST_ELEMENTS, MOST_BYTES = 2**19, 2**32
# Eight bits leave noise of 0.7% in a tensor, so a gradient may be off by 2% of its norm, plus the
# round-off of the incoming gradients. Where it cancels, saturates or has a kink, no 8-bit copy can
# give that. Such a "sensitive" one may be off by three times the most that PyTorch's own moves, in
# 16 draws, under that noise: in the incoming gradients, and in the inputs if any value was packed.
NOISE, TOLERANCE, ROUND_OFF, MARGIN, DRAWS = 0.007, 0.02, 1e-7, 3, 16
COUNTS = "run", "compressed", "sensitive", "disagree", "skipped"

Repeats = list[tuple[int, ...]]  # for each tensor, along each dimension


class Sample(NamedTuple):
    variants: dict[str, Callable[..., Any]]
    arguments: Any  # (args, kwargs)


class Subject(NamedTuple):
    name: str
    samples: Callable[[torch.dtype], Iterator[Sample]]


class Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    layout: str
    is_chained: bool  # products read the inputs and the outputs, so that outputs are derived


class Outcome(NamedTuple):
    outputs: list[Tensor]  # with the arguments and buffers, which a call may overwrite
    gradients: list[Tensor]
    incoming: list[Tensor]


# ---- The samples


def operator_samples(info: Any, dtype: torch.dtype) -> Iterator[Sample]:
    if dtype not in info.supported_backward_dtypes("cpu"):
        return
    variants = {"function": info.op, "method": info.method_variant}
    variants["in place"] = info.inplace_variant if info.supports_inplace_autograd else None
    variants = {name: each for name, each in variants.items() if each is not None}
    for each in info.sample_inputs_func(info, "cpu", dtype, True):
        yield Sample(variants, ((each.input, *each.args), each.kwargs))


def module_samples(info: Any, dtype: torch.dtype) -> Iterator[Sample]:
    for mode, training in (("train", True), ("eval", False)):
        options = {"device": "cpu", "dtype": dtype, "requires_grad": True, "training": training}
        for each in info.module_inputs_func(info, **options):
            made, call = each.constructor_input, each.forward_input
            module = info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
            if info.is_lazy:
                module(*call.args, **call.kwargs)
            yield Sample({mode: module}, (call.args, call.kwargs))


def all_subjects() -> list[Subject]:
    operators = [each for each in op_db if each.supports_autograd]
    return [
        *(Subject(each.full_name, partial(operator_samples, each)) for each in operators),
        *(Subject(each.name, partial(module_samples, each)) for each in module_db),
    ]


def stem(name: str) -> str:
    """What a function and its modules share, as `batch_norm` and `nn.BatchNorm2d` do."""
    last = re.sub(r"^nn\.(functional\.|Lazy)?", "", name).split(".")[0]
    return re.sub(r"_|\dd$|loss$|forward$|^\w+(?=pad\dd)", "", last.lower())


RULED = {stem(re.sub("^native_|_with_indices$", "", name)) for name in RULES}
RULED |= {"linear", "conv", "convtranspose", "matmul", "crossentropy", "dropout", "rmsnorm"}
RULED |= {"scaleddotproductattention", "multiheadattention"}


def has_rule(name: str) -> bool:
    return stem(name) in RULED or name.startswith("nn.Transformer")


# ---- Tiling


def elements_for(name: str) -> int:
    if stem(name) == "crossentropy":  # it packs no fewer
        return 2**14
    if name in ("nn.RNN", "nn.GRU", "nn.LSTM"):  # they pack nothing, and 1,000 steps take seconds
        return 64
    is_quadratic = name.startswith(("nn.Transformer", "nn.MultiheadAttention"))
    return LEAST_ELEMENTS if is_quadratic else 2 * LEAST_ELEMENTS


def tensors_in(things: Any) -> list[Tensor]:
    """Each once."""
    return list({id(x): x for x in tree_leaves(things) if isinstance(x, Tensor)}.values())


def replaced(things: Any, tensors: Sequence[Tensor]) -> Any:
    new = dict(zip(map(id, tensors_in(things)), tensors, strict=True))
    return tree_map_only(Tensor, lambda x: new[id(x)], things)


def ways_to_tile(shapes: list[torch.Size]) -> Iterator[list[list[bool]]]:
    """Which dimensions of each tensor grow together. One more than it has is a new batch."""
    tests: list[Callable[[torch.Size, int], bool]] = [lambda s, d: s[d] > 1]
    for at, size in enumerate(shapes[0]):
        tests += [
            lambda s, d, size=size: s[d] == size,
            lambda s, d, at=at: d == at,
            lambda s, d, at=at: len(s) - d == len(shapes[0]) - at,
            lambda s, d, at=at, size=size: d == at and s[d] == size,
        ]
    tests += [lambda s, d: True, lambda s, d: d != 1]
    everyone = range(len(shapes))
    for chosen in (everyone, everyone[:1], everyone[:2], everyone[:3], everyone[1:]):
        for test in tests:
            yield [
                [i in chosen and test(s, d) for d in range(len(s))] for i, s in enumerate(shapes)
            ]
        yield [[True] * (i in chosen) + [False] * len(s) for i, s in enumerate(shapes)]
    for count in (1, 2, 3):  # sequences with the batch second, and their masks with it first
        yield [[d == (i < count) for d in range(len(s))] for i, s in enumerate(shapes)]


def tilings(tensors: list[Tensor], elements: int) -> list[Repeats]:
    """Those that make the most tensors large come first."""
    found: dict[tuple[tuple[int, ...], ...], int] = {}
    for way in ways_to_tile([x.shape for x in tensors]):
        pairs = [(x, sum(grows)) for x, grows in zip(tensors, way, strict=True)]
        wanted = [(x.numel(), n) for x, n in pairs if n and x.numel() and x.is_floating_point()]
        for times in sorted({math.ceil((elements / size) ** (1 / n)) for size, n in wanted}):
            sizes = [(x, x.numel() * times**n) for x, n in pairs]
            if max(size for _, size in sizes) <= 16 * elements or times == 1:
                repeats = tuple(tuple(times if each else 1 for each in grows) for grows in way)
                found[repeats] = sum(size >= elements and x.requires_grad for x, size in sizes)
    return [list(each) for each in sorted(found, key=lambda each: -found[each])]


def tiled(sample: Sample, elements: int) -> Any:
    """The arguments in the first tiling that PyTorch accepts, or else as they are."""
    tensors, function = tensors_in(sample.arguments), next(iter(sample.variants.values()))
    if tensors and all(x.layout is torch.strided for x in tensors):
        for repeats in tilings(tensors, elements):
            pairs = zip(tensors, repeats, strict=True)
            larger = [x.detach().repeat(n).requires_grad_(x.requires_grad) for x, n in pairs]
            arguments = replaced(sample.arguments, larger)
            with suppress(Exception):
                run(Call(function, arguments, "contiguous", False))
                return arguments
    return sample.arguments


# ---- One run


def with_gaps(x: Tensor) -> Tensor:
    """As OpInfo's non-contiguous samples are, with NaN where nothing may read."""
    gaps = torch.full_like(x, math.nan if x.is_floating_point() else 1)
    return torch.stack([gaps, x], -1)[..., 1]


def permuted(x: Tensor) -> Tensor:
    """Channels last, or a transposed matrix."""
    dim = 1 if x.dim() > 2 else 0
    return x.movedim(dim, -1).contiguous().movedim(-1, dim).clone() if x.dim() else x.clone()


# Each gives a copy with a history, because a leaf is never packed.
LAYOUTS = {"contiguous": Tensor.clone, "gaps": with_gaps, "permuted": permuted}


def is_differentiable(x: Tensor) -> bool:
    return x.requires_grad and x.layout is torch.strided and x.is_floating_point()


def finite_norm(x: Tensor) -> Tensor:
    return x.where(x.isfinite(), 0).abs().double().norm()


def shaken(x: Tensor, generator: torch.Generator) -> Tensor:
    if not (x.is_floating_point() and x.layout is torch.strided and x.numel()):
        return x
    size = finite_norm(x.detach()) / math.sqrt(x.numel())
    return x + (NOISE * size * torch.randn(x.shape, generator=generator)).to(x.dtype)


def run(
    call: Call,
    scope: actnn.Compressor | None = None,
    on_input: Callable[[Tensor], Tensor] = lambda x: x,
    on_gradient: Callable[[Tensor], Tensor] = lambda x: x,
) -> Outcome:
    function, arguments, layout, is_chained = call
    module = copy.deepcopy(function) if isinstance(function, nn.Module) else None
    given, generator = tensors_in(arguments), torch.Generator().manual_seed(0)
    leaves = [x for x in (*given, *(module.parameters() if module else ())) if x.requires_grad]

    def noise_like(x: Tensor) -> Tensor:
        return torch.randn(x.shape, generator=generator).to(x.dtype)

    def products(tensors: list[Tensor]) -> list[Tensor]:
        read = [x for x in tensors if is_chained and is_differentiable(x) and x.isfinite().all()]
        factors = [noise_like(x).requires_grad_() for x in read]
        leaves.extend(factors)
        return [x * factor.clone() for x, factor in zip(read, factors, strict=True)]

    torch.default_generator.manual_seed(0)
    inputs = [on_input(x) if x.requires_grad else x for x in given]
    with scope or nullcontext():
        inputs = [LAYOUTS[layout](x) if x.layout is torch.strided else x for x in inputs]
        before = products(inputs)
        args, kwargs = replaced(arguments, inputs)
        outputs = tensors_in((function if module is None else module)(*args, **kwargs))
        if any(x.numel() > MOST_ELEMENTS for x in outputs):
            raise MemoryError
        after = products(outputs)
    ends = [x.to_dense() for x in (*before, *(after or outputs)) if x.requires_grad]
    incoming = [on_gradient(noise_like(x)) for x in ends]
    gradients = torch.autograd.grad(ends, leaves, incoming, allow_unused=True)
    pairs = zip(leaves, gradients, strict=True)
    return Outcome(
        [*outputs, *inputs, *(module.buffers() if module else ()), torch.get_rng_state()],
        [torch.zeros(x.shape) if grad is None else grad.to_dense() for x, grad in pairs],
        incoming,
    )


# ---- Agreement


def bits_of(x: Tensor) -> Tensor:
    dense = x.detach().to_dense().resolve_conj().resolve_neg()
    return dense.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)


def form_of(x: Tensor) -> tuple[Any, ...]:
    return x.shape, x.dtype, x.requires_grad, x.stride() if x.layout is torch.strided else x.layout


def distances(found: Outcome, plain: Outcome) -> Tensor:
    """For each gradient, over the elements that are finite in PyTorch's."""
    pairs = zip(found.gradients, plain.gradients, strict=True)
    return torch.stack([(a - b).where(b.isfinite(), 0).abs().double().norm() for a, b in pairs])


def forward_fault(found: Outcome, plain: Outcome) -> str:
    if [*map(form_of, found.outputs)] != [*map(form_of, plain.outputs)]:
        return "the outputs have other shapes, types or strides"
    is_same = all(map(torch.equal, map(bits_of, found.outputs), map(bits_of, plain.outputs)))
    return "" if is_same else "the outputs have other bits"


def backward_fault(call: Call, found: Outcome, plain: Outcome, is_lossy: bool) -> tuple[str, bool]:
    """Also tells whether the gradients agree only as sensitive ones."""
    if all(map(torch.equal, found.gradients, plain.gradients)):
        return "", False
    errors, norms = distances(found, plain), torch.stack([*map(finite_norm, plain.gradients)])
    if not errors.isfinite().all():
        return "a gradient is not finite", False
    allowed = TOLERANCE * norms + ROUND_OFF * sum(map(finite_norm, plain.incoming))
    if (errors <= allowed).all():
        return "", False
    shake = partial(shaken, generator=torch.Generator().manual_seed(1))
    for _ in range(DRAWS):
        moved = run(call, None, shake if is_lossy else lambda x: x, shake)
        allowed = allowed.maximum(MARGIN * distances(moved, plain).nan_to_num(0, 0))
        if (errors <= allowed).all():
            return "", True
    at = int((errors > allowed).nonzero()[0])
    excess = f"{errors[at]:.2g} > {allowed[at]:.2g}"
    return f"gradient {at}, of norm {norms[at]:.2g}, is off by {excess}", False


def is_repeatable(call: Call, plain: Outcome) -> bool:
    """A tiling can be invalid in a way that PyTorch answers by reading stray memory."""
    others = (run(call) for _ in range(DRAWS))
    return not any(forward_fault(each, plain) or distances(each, plain).any() for each in others)


def compare(call: Call) -> tuple[list[str], str]:
    """What the call counts as, and how it disagrees."""
    try:
        plain = run(call)
    except Exception:
        return ["skipped"], ""
    compressor = actnn.Compressor(bits=8, adaptive=False)
    try:
        found = run(call, compressor)
    except Exception as error:
        return ["run", "disagree"], f"raises {error!r:.200}"
    kept = {row["kept"] for row in compressor.report().rows} - {"exact", "shared"}
    fault, is_sensitive = forward_fault(found, plain), False
    if not fault:
        fault, is_sensitive = backward_fault(call, found, plain, "packed" in kept)
    if fault and not is_repeatable(call, plain):
        return ["skipped"], ""
    facts = {"run": True, "compressed": kept, "sensitive": is_sensitive, "disagree": fault}
    return [name for name, holds in facts.items() if holds], fault


def calls_of(subject: Subject, seed: int, most: int | None) -> Iterator[tuple[str, Call]]:
    """Each variant of each sample, contiguous and in one other layout."""
    elements = elements_for(subject.name)
    chains = (False, True) if has_rule(subject.name) else (False,)
    for dtype in DTYPES:
        torch.default_generator.manual_seed(seed)
        random.seed(f"{seed} {subject.name} {dtype}")  # some samples draw from it too
        samples = [(each, random.choice(["gaps", "permuted"])) for each in subject.samples(dtype)]
        for index in sorted(random.sample(range(len(samples)), len(samples))[:most]):
            sample, other = samples[index]
            arguments = tiled(sample, elements)
            shapes = [list(x.shape) for x in tensors_in(arguments)]
            for variant, layout, chained in product(sample.variants, ("contiguous", other), chains):
                label = f"{subject.name} #{index} {shapes}, {variant}, {dtype}, {layout}"
                call = Call(sample.variants[variant], arguments, layout, chained)
                yield label + ", chained" * chained, call


def some_of(subjects: list[Subject], count: int, seed: int) -> list[Subject]:
    """Three quarters of them have rules."""
    shuffled = random.Random(seed).sample(subjects, len(subjects))
    others = [each for each in shuffled if not has_rule(each.name)][: count // 4]
    return [each for each in shuffled if has_rule(each.name)][: count - len(others)] + others


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["*"], help="with globs")
    parser.add_argument("--subjects", type=int, help="only so many operators and modules")
    parser.add_argument("--samples", type=int, help="only so many of each, for each type")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills new memory with NaN
    # A tiling can ask for a huge result, which must raise and not fill the machine.
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    subjects = [s for s in all_subjects() if any(fnmatchcase(s.name, n) for n in options.names)]
    if options.subjects:
        subjects = some_of(subjects, options.subjects, options.seed)
    totals: dict[str, Counter[str]] = defaultdict(Counter)
    for subject in subjects:
        kind = "with a rule" if has_rule(subject.name) else "without a rule"
        for label, call in calls_of(subject, options.seed, options.samples):
            counts, fault = compare(call)
            totals["chained" if call.is_chained else kind].update(counts)
            if fault:
                print(f"{label}: {fault}", flush=True)
    for kind, total in totals.items():
        print(f"{kind}:", ", ".join(f"{total[name]} {name}" for name in COUNTS))
    sys.exit(any(total["disagree"] for total in totals.values()))


if __name__ == "__main__":
    gc.freeze()  # or every collection would walk through all that torch has imported
    main()
