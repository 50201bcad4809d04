"""The kernels through the real compiler, which needs no GPU."""

import json
import os
import sys

import pytest
import triton

from tests.support.ranks import command
from tests.support.samples import ROOT

pytestmark = [pytest.mark.kernel, pytest.mark.slow]
CONSTRAINTS = ROOT / "constraints.txt"
REPORT = """
import json
from txl_dist.bench.kernel_report import kernel_report
for row in kernel_report(({},), {}, ("bf16",)):
    print(json.dumps(row))
"""


def compiled_rows(*words):
    real_compiler = {
        name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"
    }
    rows = [json.loads(line) for line in command(*words, env=real_compiler).ok().out.splitlines()]
    assert [row for row in rows if not (row["fits"] and 0 < row["registers"] <= 255)] == []
    return rows


def test_the_defaults_fit_shared_memory_on_sm_80():
    # The widest head needs the most.
    assert len(compiled_rows(sys.executable, "-c", REPORT.format(80, (128,)))) == 6


def test_the_defaults_fit_and_do_not_spill_on_sm_90():
    # fp16 differs from bf16 only in its conversions, so one width has both.
    rows = compiled_rows("txl", "bench", "kernels", "--target=sm_90", "--head-width=64", "--json")
    rows += compiled_rows(sys.executable, "-c", REPORT.format(90, (41, 80, 128)))
    assert len(rows) == (2 + 3) * 6
    # Register allocation changes with the compiler, so this holds for the pinned one.
    if f"triton=={triton.__version__}" in CONSTRAINTS.read_text().split():
        assert [row for row in rows if row["spilled_bytes"]] == []
