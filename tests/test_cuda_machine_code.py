"""What nvcc makes of the kernels. Needs no GPU."""

import re

import cuda_instructions
import pytest

from actnn.cpp_extension import build

has_tools = build.find_nvcc() and cuda_instructions.find_disassembler()
pytestmark = [
    pytest.mark.toolchain,
    pytest.mark.skipif(not has_tools, reason="needs nvcc and nvdisasm"),
]

# For each file: how many kernels, and the 16-byte accesses that every one of them must have.
EXPECTED = {
    "pack": (3, ["LDG"]),
    "unpack": (3, ["STG"]),
    "masks": (6, ["LDG", "STG"]),
    "positions": (2, ["(LDG|STG)"]),
    "grids": (9, []),
    "scales": (6, []),
    "tables": (1, []),
}


@pytest.mark.parametrize(
    ("file", "architecture"), [*((each, "90") for each in EXPECTED), ("pack", "80")]
)
def test_no_spills_no_local_memory_no_atomics_and_wide_accesses(file, architecture):
    log, kernels = cuda_instructions.compile_and_list(
        build.SOURCES / "cuda" / f"{file}.cu", architecture
    )
    count, wide = EXPECTED[file]
    usage = re.findall(
        r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log
    )
    assert usage == [("0", "0", "0")] * count
    assert "warning" not in log
    assert len(kernels) == count
    for listing in map("\n".join, kernels.values()):
        assert not re.search(r"^(LDL|STL|ATOM|RED\b)", listing, re.MULTILINE)
        assert all(re.search(rf"{access}\.E\.128", listing) for access in wide)


def test_the_plain_format_is_within_the_instruction_budget():
    counts = cuda_instructions.per_element("90")
    for step in ("pack", "unpack"):
        assert 5 < counts[f"{step}_plain"] <= cuda_instructions.BUDGET
        assert counts[f"{step}_plain"] < counts[f"{step}_rotated"]
