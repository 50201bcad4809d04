"""The kernels through the real compiler, which needs no GPU."""

import json
import os

import pytest
import triton

from tests.support.ranks import command
from tests.support.samples import ROOT

CONSTRAINTS = ROOT / "constraints.txt"


@pytest.mark.kernel
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_the_defaults_fit_shared_memory_and_do_not_spill_on_sm_90(target, record_property):
    real_compiler = {
        name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"
    }
    outcome = command("txl", "bench", "kernels", "--target", target, "--json", env=real_compiler)
    rows = [json.loads(line) for line in outcome.ok().out.splitlines()]
    record_property("registers_and_spills", rows)
    assert len(rows) == 4 * 2 * 5
    assert [row for row in rows if not (row["fits"] and 0 < row["registers"] <= 255)] == []
    # Register allocation changes with the compiler, so this holds for the pinned one.
    if target == "sm_90" and f"triton=={triton.__version__}" in CONSTRAINTS.read_text().split():
        assert [row for row in rows if row["spilled_bytes"]] == []
