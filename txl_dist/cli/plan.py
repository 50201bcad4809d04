"""Show a run's size, memory, time and cost. It needs no data and no GPU."""

import argparse
from typing import Any

import txl_dist
from txl_dist import console
from txl_dist.cli.arguments import add_config, given, print_json, split_config, whole_number
from txl_dist.planning.budget import in_words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument("--gpus", type=whole_number(1), default=1, metavar="N")
    parser.add_argument(
        "--gpu", metavar="NAME", help="v100, a100-40, a100, l40s, h100-pcie, h100 or h200"
    )
    parser.add_argument("--gpus-per-node", type=whole_number(1), metavar="N", help="default: 8")
    parser.add_argument(
        "--network", type=float, metavar="GBIT_S", help="of each node; default: 3200"
    )
    own = parser.add_argument_group("in place of the named GPU's figures, or an H100's")
    own.add_argument("--gpu-memory", type=float, metavar="GIB")
    own.add_argument("--tflops", type=float, metavar="T", help="that a GPU sustains")
    own.add_argument("--bandwidth", type=float, metavar="GB_S", help="of a GPU, within its node")
    parser.add_argument("--price", type=float, metavar="PER_GPU_HOUR", help="to show the cost")
    parser.add_argument("--cpu", action="store_true", help="plan for CPU ranks instead")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> None:
    config, overrides = split_config(args.settings)
    options = given(args, "gpus", "gpu", "gpus_per_node", "network", "gpu_memory", "tflops")
    options |= given(args, "bandwidth", "price", "cpu", "trust_code")
    found = txl_dist.plan(config, *overrides, **options)
    if args.json:
        print_json(found)
    else:
        show(found)


def show(found: dict[str, Any]) -> None:
    hardware = found["hardware"]
    network = f", and {hardware['network']:.4g} Gbit/s for each node" * (found["nodes"] > 1)
    valid = found["valid_gpu_counts"]
    counts = f"any {f'multiple of {valid[0]}' if valid[0] > 1 else 'number'} up to {valid[-1]:,}"
    if len(valid) < valid[-1] // valid[0]:
        counts = f"part of one node, or whole nodes up to {valid[-1]:,} GPUs,"
    replicas = ""
    if other := found["with_replicas"]:
        replicas = (
            f"Replicas        train.replicas=nodes would give {other['step_ms']:,.1f} ms a step "
            f"and {other['hours']:,.2f} hours, at a slightly higher loss\n"
        )
    passes = [f"{in_words(count)} over {name}" for name, count in found["passes"].items()]
    ms = {part: f"{1000 * seconds:,.1f}" for part, seconds in found["estimated_step_s"].items()}
    cost = "" if found["cost"] is None else f", costing {found['cost']:,.2f}"
    console.result(
        f"Parameters      {found['parameters']:,}\n"
        f"GPUs            {found['gpus']} on {found['nodes']} node(s); {counts} works\n"
        f"On a GPU        up to {found['lanes_per_gpu']:,} lanes, "
        f"{found['tokens_per_gpu']:,} tokens\n"
        f"Whole run       {found['steps']:,} steps, {found['total_tokens']:,} tokens, "
        f"{found['total_flops']:.2e} FLOPs\n"
        f"Text            {'; '.join(passes) or 'not prepared here, so the passes are unknown'}\n"
        f"Communication   {found['bytes_per_step']:,} bytes from each GPU in a step, "
        f"at ZeRO {found['zero_stage']}\n"
        f"Disk            {found['checkpoint_gib']:,.2f} GiB a checkpoint, "
        f"{found['disk_gib']:,.2f} GiB at most\n\n"
        f"Estimates, at {hardware['tflops']:.3g} TFLOP/s and {hardware['bandwidth']:.3g} GB/s for "
        f"each GPU{network}\n"
        f"A step          {ms['total']} ms: {ms['compute']} computing, {ms['communication']} "
        f"communicating ({ms['exposed']} not overlapped), {ms['host']} on the host\n"
        f"The run         {found['hours']:,.2f} hours, {found['gpu_hours']:,.1f} GPU-hours{cost}\n"
        f"{replicas}"
        f"More GPUs       hardly help beyond {found['most_useful_gpus']}\n"
        f"Suggested       checkpoint.every={found['suggested_checkpoint_every']} or more, "
        f"the same eval.every, and eval.lanes={found['suggested_eval_lanes']}\n"
    )
    console.table("Estimates by the number of GPUs", found["estimated_scaling"])
    gib = hardware["capacity"] / 2**30
    title = f"Estimated GiB on each GPU of {gib:.3g} GiB, in {found['precision']}"
    rows = [
        {k.removesuffix("_gib"): v for k, v in row.items()} for row in found["estimated_memory"]
    ]
    console.table(title, rows)
    for warning in found["warnings"]:
        console.result(f"Warning: {warning}")
