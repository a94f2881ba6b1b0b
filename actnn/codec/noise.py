"""The counter-based hash behind all rounding noise, as arithmetic.h and grids.h define it."""

from __future__ import annotations

import hashlib
import itertools

import torch
from torch import Tensor

from actnn._torch.dispatch import is_faking
from actnn.codec.layout import GROUP, LANES, ceil_div

# As signed numbers: torch has no unsigned 32-bit arithmetic, and the bits come out the same.
_GOLDEN, _MIX_FIRST, _MIX_SECOND = (c - 2**32 for c in (0x9E3779B9, 0x85EBCA6B, 0xC2B2AE35))
_ROOTS = (
    0x6A09E667,
    0xBB67AE85,
    0x3C6EF373,
    0xA54FF53B,
    0x510E527F,
    0x9B05688D,
    0x1F83D9AB,
    0x5BE0CD19,
)
_REPLAY_STRIDE = 0x2545F4914F6CDD1D  # odd, so that 2^64 replays give 2^64 seeds

_replay_counters: dict[torch.device, Tensor] = {}
_unseeded_calls = itertools.count()


def scramble(*numbers: int) -> int:
    """Return a signed 64-bit seed. Neighbouring inputs give unrelated noise."""
    digest = hashlib.blake2b(repr(numbers).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def fresh_seed() -> int:
    """Return a seed that follows from `torch.manual_seed`, but draws from no random stream."""
    return scramble(torch.initial_seed(), next(_unseeded_calls))


def seed_from_group(seed: int, group: int) -> int:
    """Return the seed whose group 0 has the noise that `group` has under `seed`."""
    return (seed >> 32 << 32) | ((seed + LANES * group) & 0xFFFFFFFF)


def is_capturing(device: torch.device | None = None) -> bool:
    """Return whether a CUDA graph is being captured there, or on the current device."""
    if not (torch.cuda.is_initialized() and (device is None or device.type == "cuda")):
        return False
    if device is None or device.index == torch.cuda.current_device():
        return torch.cuda.is_current_stream_capturing()
    with torch.cuda.device(device):
        return torch.cuda.is_current_stream_capturing()


def replay_salt(device: torch.device) -> Tensor | None:
    """Return a number on the device that every replay changes, if a CUDA graph is captured."""
    counter = _replay_counters.get(device)
    if not is_capturing(device):
        if counter is None and not is_faking():
            with torch.inference_mode(False):
                _replay_counters[device] = torch.zeros(1, dtype=torch.int64, device=device)
        return None
    if counter is None:  # made during the capture, it would be reset by every replay
        raise RuntimeError("actnn needs one warm-up step before a CUDA graph is captured")
    return counter.add_(_REPLAY_STRIDE).clone()  # another stream may add while the kernel reads


def _shifted(x: Tensor, bits: int) -> Tensor:
    return (x >> bits) & ((1 << (32 - bits)) - 1)


def _mix(x: Tensor) -> Tensor:
    x = (x ^ _shifted(x, 16)) * _MIX_FIRST
    x = (x ^ _shifted(x, 13)) * _MIX_SECOND
    return x ^ _shifted(x, 16)


def group_keys(seed: Tensor, first: int, end: int) -> Tensor:
    """Return a column of one key for each group. `seed` is one int64."""
    groups = torch.arange(first, end, device=seed.device)[:, None]
    low = _mix(seed.int() + groups.int())
    return _mix(low + (seed >> 32).int() + (groups >> 32).int() * _GOLDEN)


def hashed(seed: Tensor, first: int, end: int, count: int) -> Tensor:
    """Return `count` random int32 for each of these groups."""
    places = torch.arange(count, dtype=torch.int32, device=seed.device)
    return _mix(group_keys(seed, first, end) + places * _GOLDEN)


def fractions(seed: Tensor, start: int, stop: int) -> Tensor:
    """Return the general format's noise: 16 bits for each element, between 0 and 1."""
    words = hashed(seed, start // GROUP, ceil_div(stop, GROUP), GROUP).view(-1)
    return (_shifted(words[start % GROUP :][: stop - start], 16).float() + 0.5) * 2.0**-16


def lane_keys(seed: Tensor, groups: slice) -> Tensor:
    """Return the fast format's keys, as [group, lane, 1]."""
    lanes = torch.arange(LANES * groups.start, LANES * groups.stop, device=seed.device)
    x = (seed.int() + lanes.int()) * _MIX_FIRST + _GOLDEN
    x = (x ^ _shifted(x, 16) ^ (seed >> 32).int()) * _MIX_SECOND
    return (x ^ _shifted(x, 15)).view(-1, LANES, 1)


def lane_noise(keys: Tensor) -> Tensor:
    """Return a byte for each of a lane's 32 elements."""
    wide = keys.long() & 0xFFFFFFFF
    products = torch.cat([wide * (root | 2**31) for root in _ROOTS], -1)
    return (products ^ (products >> 32)).int().view(torch.uint8)
