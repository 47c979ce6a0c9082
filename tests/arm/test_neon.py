"""What only the cross-compiled NEON library can show. `make test-arm` runs these."""

import os
import re
import subprocess

import jax
import pytest

import jaxops
from jaxops._core.native import BACKENDS
from jaxops.diagnostics import self_check
from tests.support import kernel_runs

LIBRARY = os.environ.get("JAXOPS_ARM_KERNELS")
PRODUCTS = "fmla", "bfdot"
pytestmark = pytest.mark.skipif(not LIBRARY, reason="needs the emulator: run `make test-arm`")


@pytest.mark.as_shipped
def test_every_op_runs_on_the_emulated_kernels():
    assert jaxops.backends()["cpu"]["instruction_sets"] == ["neon_emulated"]
    with kernel_runs() as runs:
        rows = list(self_check.check(jax.devices("cpu")[0]))
    assert [row for row in rows if row[1] != "ok"] == []
    assert {target for target, _ in runs} == BACKENDS["cpu"].targets - {"jaxops_pack_kernel"}


def functions():
    """Each function's instructions, by address."""
    command = ["aarch64-linux-gnu-objdump", "-d", "-C", "--no-show-raw-insn", LIBRARY]
    for text in subprocess.check_output(command, text=True).split("\n\n"):
        found = re.findall(r"^ +([0-9a-f]+):\t(.*)", text, re.MULTILINE)
        yield text.partition("\n")[0], {int(address, 16): line for address, line in found}


def multiplying_loops(instructions):
    """The innermost loops that hold a multiply-add."""
    spans = []
    for end, line in instructions.items():
        jump = re.match(r"(?:b|b\.\w+|cbn?z|tbn?z)\t.*?([0-9a-f]+) <", line)
        span = range(int(jump[1], 16), end + 4, 4) if jump else ()
        if any(instructions.get(address, "").startswith(PRODUCTS) for address in span):
            spans.append(span)
    for span in spans:
        if not any(other != span and other[0] in span and other[-1] in span for other in spans):
            yield [instructions[address] for address in span]


def test_the_products_inner_loops_multiply_by_every_lane_and_never_spill():
    full_tiles = {name: body for name, body in functions() if "multiply_tiles<6, 4, " in name}
    assert len(full_tiles) == 8  # three forms of the left matrix in two types, and two in pairs
    for name, instructions in full_tiles.items():
        lanes = set()
        for loop in multiplying_loops(instructions):
            products = [line for line in loop if line.startswith(PRODUCTS)]
            assert len(products) % 24 == 0
            lanes |= {re.search(r"\.(?:s|d|2h)\[(\d)\]$", line)[1] for line in products}
            spills = [line for line in loop if re.match(r"(st\w+\t|mov\tv|ld\w+\t.*\[sp)", line)]
            assert spills == []
        assert len(lanes) == (1 if "LeftColumns" in name else 4 if "float" in name else 2)
