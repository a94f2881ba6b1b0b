"""The report's rows for one call of a traced block, read off its graph."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from actnn.codec.format_terms import EXACT
from actnn.graph import Graph, Node, Role, ancestors
from actnn.plan.cut import Storage, pooling_of
from actnn.plan.entry import Entry
from actnn.plan.footprint import saved_bytes
from actnn.plan.schedule import Saved, Schedule
from actnn.rules.table import LEAST_ELEMENTS, rule_for
from actnn.runtime.binding import Binding
from actnn.runtime.usage import Row


def plain_readers(graph: Graph) -> dict[Node, Node]:
    """Return the values that PyTorch would save, each with the first operator that reads it."""
    readers: dict[Node, Node] = {}
    needed = set(ancestors(filter(None, graph.input_gradients), graph.users.__contains__))
    for node in graph.backward:
        for each in node.inputs if node in needed else ():
            if (
                each in graph.users
                and each.spec
                and each.root.role not in (Role.PARAMETER, Role.BUFFER)
            ):
                readers[each.root] = node
    return readers


def _why_exact(value: Node, reader: Node, schedule: Schedule, count: int) -> str:
    mirrors = schedule.mirrors
    if mirrors.is_excluded(reader) or mirrors.is_excluded(value):
        return "excluded"
    if value in mirrors.weights:
        return "a weight"
    if not value.tensor.dtype.is_floating_point:
        return "not floating point"
    if value.is_item and value.args[1] > 0:
        return "statistics"
    if count < LEAST_ELEMENTS:
        return "small"
    if not schedule.sites:
        return "the plan's choice"
    return "its reader needs it exact" if rule_for(reader.name) else "no rule"


def block_rows(
    binding: Binding,
    block: str,
    entries: Sequence[Entry],
    packed_bytes: Sequence[int],
    storages: Mapping[Node, object],
) -> Iterator[Row]:
    """Yield a row for each value that PyTorch would save or that the cut stores."""
    schedule, sizes = binding.schedule, binding.sizes
    readers = plain_readers(schedule.graph)
    stored: dict[Node, list[Saved]] = {}
    for each in schedule.saved:
        if each.is_copy or each.value.role not in (Role.PARAMETER, Role.BUFFER):
            stored.setdefault(each.value, []).append(each)
    derived = {schedule.mirrors.source.get(x) for x in schedule.used if x in schedule.mirrors.lossy}
    derived |= {x.root for x in derived if x}
    seen = {schedule.mirrors.source.get(x) for x in schedule.used}
    order = {x: at for at, x in enumerate(schedule.graph.users)}
    for value in sorted(
        {*readers, *stored},
        key=lambda x: order.get(x, order.get(x.inputs[0] if x.inputs else x, 0)),
    ):
        spec, reader = value.tensor.at(sizes), readers.get(value, value)
        module = ".".join(filter(None, [block.partition("[")[0], reader.module]))
        before = spec.nbytes({}) if value in readers else 0
        row = Row(
            module,
            reader.label or "input",
            spec.shape,
            "",
            before=before,
            storage=storages.get(value),
        )
        if value not in stored:
            yield row._replace(
                kept="derived" if value in derived else "recomputed" if value in seen else "nothing"
            )
        for saved in stored.get(value, ()):
            row = row._replace(
                kept=saved.storage.value, after=saved_bytes(saved, sizes, packed_bytes)
            )
            if saved.storage is Storage.PACK:
                entry = entries[saved.site]
                yield (
                    row._replace(bits=entry.bits, entry=entry)
                    if row.after
                    else row._replace(kept="shared" if entry else "derived")
                )
            elif saved.storage is Storage.KEEP:
                reason = _why_exact(value, reader, schedule, spec.numel)
                yield row._replace(bits=min(8 * spec.dtype.itemsize, 2 * EXACT), reason=reason)
            else:
                yield row._replace(bits=pooling.bits if (pooling := pooling_of(value)) else 1)
            row = row._replace(before=0)
