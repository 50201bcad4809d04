"""Test the devices, the network, the run folder and the fast paths, before a long job.

Start it as you would start training, under the same launcher and with the same config. It trains
nothing and leaves nothing behind. If a check fails, it names the rank and node, and exits with 1.
On several ranks it ends with `txl plan` for the speeds that it has measured.
"""

import argparse

from txl_dist import console
from txl_dist.cli.arguments import add_config, add_local_rank, split_config
from txl_dist.cli.plan import show
from txl_dist.cli.ranks import ranks
from txl_dist.config.resume import request_run
from txl_dist.console import log
from txl_dist.errors import RunError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    add_local_rank(parser)


def run(args: argparse.Namespace) -> None:
    from txl_dist.api.check import plan_for, run_checks

    config = request_run(*split_config(args.settings), trust_code=args.trust_code).config
    with ranks(config.run.timeout_s) as group:
        reports = []
        for report in run_checks(config, group):
            reports.append(report)
            verdict = "FAILED" if report.faults else "slow" if report.warnings else "ok"
            console.result(f"{report.check:<18}{verdict:<8}{report.summary}")
            for warning in report.warnings:
                log.warning(f"{report.check}: {warning}")
        if report.faults:
            raise RunError("\n  ".join([f"The check of {report.check} failed.", *report.faults]))
        if group.world_size > 1:
            console.result("")
            show(plan_for(config, group, reports))
        console.result(f"All checks passed on {group.world_size} rank(s).")
