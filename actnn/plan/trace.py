"""A trace: the kernels of one forward pass and the memory that they touch. It holds no tensor."""

from __future__ import annotations

from dataclasses import dataclass, field

from actnn.plan.peak import Way
from actnn.saved.entry import Size


@dataclass(eq=False)
class Buffer:
    """One storage."""

    nbytes: int
    itemsize: int  # 0 unless it holds floats
    born: int | None  # the number of its kernel; None if it is older than the pass
    needs_gradient: bool = False
    freed: int | None = None  # the number of the first kernel after that


@dataclass(eq=False)
class Kernel:
    name: str
    inputs: list[tuple[Buffer, int]]  # with the bytes that it reads of each
    outputs: list[Buffer]
    seconds: float
    is_opaque: bool  # it cannot be replayed
    has_node: bool  # autograd has recorded it, or the Function that it is in
    is_ours: bool  # it packs, and may compute a result on the way


@dataclass
class Stretch:
    """A block of the model, or the code between two blocks."""

    name: str
    first: int  # kernel
    way: Way  # in which it ran
    kind: str = ""  # the same for blocks that are alike; empty between blocks
    input_bytes: int = 0
    may_recompute: bool = False
    may_pack_inputs: bool = False
    is_checkpointed: bool = False  # by the user
    packed: dict[str, Size] = field(default_factory=dict)
    packed_bytes: int = 0  # on the device
    plain_bytes: int = 0  # that the rules have replaced
    hazard_bytes: int = 0  # that they have held for the sake of extreme values
    may_offload: bool = False
    row_wise: list[range] = field(default_factory=list)  # the kernels of what can be sliced
    saved: set[Buffer] = field(default_factory=set)  # as a recording has seen
    head_bytes: int = 0  # that the backward of lazy logits needs
    logits: int = 0  # their number
    head_seconds: float = 0.0  # of their product
    head_products: int = 0  # in a plain step


@dataclass
class Trace:
    batch: set[Buffer] = field(default_factory=set)  # which its caller holds all along
    kernels: list[Kernel] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    stretches: list[Stretch] = field(default_factory=list)
    results: list[Buffer] = field(default_factory=list)  # where gradients come in
    head_inputs: list[tuple[int, Buffer]] = field(default_factory=list)  # likewise, and when

    @property
    def batch_bytes(self) -> int:
        return sum(each.nbytes for each in self.batch)
