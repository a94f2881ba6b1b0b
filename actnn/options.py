"""The options of `compress` and `Compressor`, checked."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from torch import nn

from actnn.codec import arguments
from actnn.codec.layout import ROUNDINGS
from actnn.plan.hardware import PRESETS, preset_in
from actnn.plan.widths import DEFAULT_NOISE, Goal
from actnn.runtime.free_memory import AUTO
from actnn.runtime.step import Settings

Exclusion = str | type[nn.Module]
Exclusions = Exclusion | Iterable[Exclusion] | None

_SHARE = re.compile(r"(\d+\.?\d*)\s*%")
_SIZE = re.compile(
    r"(\d{1,3}(?:[,_]\d{3})+(?=\s*(?:b|bytes)?$)|\d+\.?\d*(?:e\+?\d+)?|\.\d+)\s*(?:([kmgt])(i?))?(?:b|bytes)?"
)


@dataclass(frozen=True)
class Options:
    goal: Goal
    settings: Settings
    exclude: tuple[Exclusion, ...]

    def matching(self, name: str | None, module: nn.Module) -> list[Exclusion]:
        """The entries of `exclude` that name this very module."""
        return [
            each
            for each in self.exclude
            if (
                isinstance(module, each)
                if isinstance(each, type)
                else name is not None and (name == each or fnmatchcase(name, each))
            )
        ]


def bytes_in(budget: object, option: str = "peak_budget") -> int:
    """kB, MB and GB, also written k, M and G, are powers of 1000; KiB, MiB and GiB of 1024."""
    if isinstance(budget, str):
        if not (match := _SIZE.fullmatch(budget.strip().lower())):
            raise ValueError(f'{option}={budget!r} is no size; write it like "6GiB" or "1.5 GB"')
        power = "kmgt".index(match[2]) + 1 if match[2] else 0
        size = float(match[1].replace(",", "")) * (1024 if match[3] else 1000) ** power
    else:
        size = arguments.number(option, budget)
    if not 1 <= size < math.inf:
        raise ValueError(f"{option} must be a positive number of bytes, not {budget!r}")
    return int(size)


def _checked_goal(bits: object, adaptive: bool, max_noise: object) -> Goal:
    arguments.check_flag("adaptive", adaptive)
    width = None if bits is None else arguments.number("bits", bits)
    if width is not None and not 1 <= width <= 8:
        raise ValueError(f"bits must be from 1 to 8, not {bits}")
    noise = None if max_noise is None else arguments.number("max_noise", max_noise)
    if noise is not None and not 0 <= noise < math.inf:
        raise ValueError(f"max_noise must be at least 0 and finite, not {max_noise}")
    other = "max_noise" if noise is not None else None
    if other and not adaptive:
        raise ValueError(f"adaptive=False fixes every width, but {other} needs to choose them")
    if other and width:
        raise ValueError(f"bits and {other} each decide the widths; give one of them")
    if not adaptive and (width is None or width % 1):
        raise ValueError(f"adaptive=False needs a whole number of bits, not {bits}")
    return Goal(width, adaptive, noise if width or other else DEFAULT_NOISE)


def checked_options(
    bits: object, adaptive: bool, max_noise: object, settings: Settings, exclude: Exclusions
) -> Options:
    goal = _checked_goal(bits, adaptive, max_noise)
    arguments.check_group_size(settings.group_size)
    arguments.check_choice("rounding", settings.rounding, [None, *ROUNDINGS])
    arguments.check_projection(settings.project)
    if settings.offload is not None and not isinstance(settings.offload, bool):
        if not (
            isinstance(settings.offload, str) or arguments.number("offload", settings.offload) > 1
        ):
            raise TypeError(f"offload takes True, False or a size, not {settings.offload!r}")
        settings = settings._replace(offload=True, host_limit=bytes_in(settings.offload, "offload"))
    if settings.lazy_logits is not None:
        arguments.check_flag("lazy_logits", settings.lazy_logits)
    if settings.project is not None and goal.bits is None:
        raise ValueError("project needs bits: no choice of widths can bound the projection's noise")
    settings = settings._replace(
        plan_for=checked_hardware(settings.plan_for),
        peak_budget=_checked_peak(settings.peak_budget),
    )
    return Options(goal, settings, _checked_exclusions(exclude))


def _checked_peak(budget: object) -> int | str | None:
    if isinstance(budget, str) and budget.strip().lower() == AUTO:
        return AUTO
    if isinstance(budget, str) and (share := _SHARE.fullmatch(budget.strip())):
        if not 0 < float(share[1]) <= 100:
            raise ValueError(f"peak_budget={budget!r} must be above 0% and at most 100%")
        return f"{float(share[1]):g}%"
    return None if budget is None else bytes_in(budget, "peak_budget")


def checked_hardware(name: object) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise TypeError(f'plan_for takes the name of some hardware, such as "h100", not {name!r}')
    if (preset := preset_in(name)) is None:
        raise ValueError(f"plan_for={name!r} names none of {', '.join(PRESETS)}")
    return preset


def _checked_exclusions(exclude: Exclusions) -> tuple[Exclusion, ...]:
    if exclude is None:
        return ()
    entries = (
        (exclude,)
        if isinstance(exclude, (str, type, nn.Module)) or not isinstance(exclude, Iterable)
        else tuple(exclude)
    )
    for each in entries:
        if not (isinstance(each, str) or (isinstance(each, type) and issubclass(each, nn.Module))):
            raise TypeError(f"exclude takes module names and module types, not {each!r}")
    return entries
