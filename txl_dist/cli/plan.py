"""Show a run's size, memory, time and cost. It needs no data and no GPU."""

import argparse
from typing import Any

import txl_dist
from txl_dist import console
from txl_dist.cli.arguments import add_config, given, print_json, split_config, whole_number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--gpus", type=whole_number(1), default=1, metavar="N")
    parser.add_argument("--gpu-memory", type=float, default=80, metavar="GIB", help="default: 80")
    parser.add_argument(
        "--tflops", type=float, default=400, metavar="T", help="that a GPU sustains; default: 400"
    )
    parser.add_argument(
        "--bandwidth", type=float, default=360, metavar="GB_S", help="of a GPU; default: 360"
    )
    parser.add_argument("--price", type=float, metavar="PER_GPU_HOUR", help="to show the cost")
    parser.add_argument("--cpu", action="store_true", help="plan for CPU ranks instead")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config, overrides = split_config(args.settings)
    options = given(args, "gpus", "gpu_memory", "tflops", "bandwidth", "price", "cpu", "trust_code")
    found = txl_dist.plan(config, *overrides, **options)
    if args.json:
        print_json(found)
    else:
        _show(found, args)


def _show(found: dict[str, Any], args: argparse.Namespace) -> None:
    ms = {part: f"{1000 * seconds:,.1f}" for part, seconds in found["estimated_step_s"].items()}
    cost = "" if found["cost"] is None else f", costing {found['cost']:,.2f}"
    console.result(
        f"Parameters      {found['parameters']:,}\n"
        f"GPUs            {args.gpus}; any number up to {found['valid_gpu_counts'][-1]:,} works\n"
        f"On a GPU        up to {found['lanes_per_gpu']:,} lanes, "
        f"{found['tokens_per_gpu']:,} tokens\n"
        f"Whole run       {found['total_tokens']:,} tokens, {found['total_flops']:.2e} FLOPs\n"
        f"Communication   {found['bytes_per_step']:,} bytes from each GPU in a step, "
        f"at ZeRO {found['zero_stage']}\n"
        f"Disk            {found['checkpoint_gib']:,.2f} GiB a checkpoint, "
        f"{found['disk_gib']:,.2f} GiB at most\n\n"
        f"Estimates, at {args.tflops:g} TFLOP/s and {args.bandwidth:g} GB/s for each GPU\n"
        f"A step          {ms['total']} ms: {ms['compute']} computing, {ms['communication']} "
        f"communicating ({ms['exposed']} not overlapped), {ms['host']} on the host\n"
        f"The run         {found['hours']:,.2f} hours, {found['gpu_hours']:,.1f} GPU-hours{cost}\n"
        f"More GPUs       hardly help beyond {found['most_useful_gpus']}\n"
        f"Suggested       checkpoint.every={found['suggested_checkpoint_every']} or more, "
        f"the same eval.every, and eval.lanes={found['suggested_eval_lanes']}\n"
    )
    console.table("Estimates by the number of GPUs", found["estimated_scaling"])
    title = f"Estimated GiB on each GPU of {args.gpu_memory:g} GiB, in {found['precision']}"
    rows = [
        {k.removesuffix("_gib"): v for k, v in row.items()} for row in found["estimated_memory"]
    ]
    console.table(title, rows)
    for warning in found["warnings"]:
        console.result(f"Warning: {warning}")
