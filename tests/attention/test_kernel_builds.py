"""The kernels through the real compiler, which needs no GPU."""

import json
import os

import pytest

from tests.support.ranks import command


@pytest.mark.kernel
@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_every_configuration_compiles_within_shared_memory(target, record_property):
    real_compiler = {
        name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"
    }
    outcome = command("txl", "bench", "kernels", "--target", target, "--json", env=real_compiler)
    rows = [json.loads(line) for line in outcome.ok().out.splitlines()]
    record_property("registers_and_spills", rows)
    assert len(rows) == 4 * 2 * 5
    assert [row for row in rows if not (row["fits"] and 0 < row["registers"] <= 255)] == []
