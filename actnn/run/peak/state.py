"""What a peak budget has learnt, as plain data and back. docs/format.md describes it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from actnn.plan.footprints import Footprint, Replaying
from actnn.run.peak.forecasts import Forecasts, Profile, Signature
from actnn.run.schema import Items, Maybe, Number, check
from actnn.run.state import SIZES, plain_sizes, sizes_from

_BY_TYPE = {"str": str, "bool": bool, "int": Number(int, -(2**62)), "float": Number(float, 0, 1e9)}
_BY_TYPE |= {"list[Replaying]": Items((Number(int), _BY_TYPE["float"]))}
_FOOTPRINT = {each.name: _BY_TYPE.get(str(each.type)) for each in fields(Footprint)}
_FOOTPRINT |= {"packed": Maybe(SIZES), "input_sizes": SIZES}
_PROFILE = {"kind": str, "sizes": Items(Number(int)), "footprints": Items(_FOOTPRINT)}
_PROFILE |= {"is_final": bool}
_FORECASTS = {"profiles": Items(_PROFILE), "rounds": Items(Items(str))}


def _plain(footprint: Footprint) -> dict[str, Any]:
    plain = vars(footprint) | {"replays": [*map(list, footprint.replays)]}
    plain["packed"] = None if footprint.packed is None else plain_sizes(footprint.packed)
    return plain | {"input_sizes": plain_sizes(footprint.input_sizes)}


def _footprint(plain: dict[str, Any]) -> Footprint:
    found: dict[str, Any] = plain | {"replays": [Replaying(*x) for x in plain["replays"]]}
    found["packed"] = None if plain["packed"] is None else sizes_from(plain["packed"])
    found["input_sizes"] = sizes_from(plain["input_sizes"])
    return Footprint(**found)


def plain_forecasts(forecasts: Forecasts) -> dict[str, Any]:
    profiles = [
        {"kind": x.signature.kind, "sizes": [*x.signature.sizes], "is_final": x.is_final}
        | {"footprints": [*map(_plain, x.footprints)]}
        for x in forecasts.profiles
    ]
    return {"profiles": profiles, "rounds": [*map(list, forecasts.rounds)]}


def forecasts_from(state: Mapping[str, Any]) -> Forecasts:
    """Of a compressor's whole state, which need not have any."""
    forecasts, plain = Forecasts(), state.get("peak", {"profiles": [], "rounds": []})
    try:
        check(plain, _FORECASTS, "peak")
    except ValueError as error:
        raise ValueError(f"this Compressor state is damaged: {error}") from None
    forecasts.rounds += map(list, plain["rounds"])
    for each in plain["profiles"]:
        signature = Signature(each["kind"], (*each["sizes"],))
        forecasts.profiles.append(
            Profile(signature, [*map(_footprint, each["footprints"])], each["is_final"])
        )
    return forecasts
