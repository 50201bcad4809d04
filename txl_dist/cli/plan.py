"""Estimate a run's memory, time and cost before you start it.

It needs no data and no GPU. Unless you name other hardware, it assumes H100s with 8 on a node.
"""

import argparse
import math
from typing import Any

import txl_dist
from txl_dist import console
from txl_dist.cli.arguments import add_config, given, print_json, split_config, whole_number
from txl_dist.planning.budget import as_duration, in_words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_config(parser)
    parser.add_argument(
        "--gpus",
        type=whole_number(1),
        default=1,
        metavar="N",
        help="the number of GPUs, or of ranks with --cpu (default: 1)",
    )
    parser.add_argument(
        "--gpu",
        metavar="NAME",
        help="the card: v100, a100-40, a100 (with 80 GB), l40s, h100-pcie, h100 or h200",
    )
    parser.add_argument(
        "--gpus-per-node",
        type=whole_number(1),
        metavar="N",
        help="the GPUs on each node (default: 8)",
    )
    parser.add_argument(
        "--network",
        type=float,
        metavar="GBIT_S",
        help="each node's link to the others, in Gbit/s (default: 3200, or 10 with --cpu)",
    )
    parser.add_argument(
        "--price",
        type=float,
        metavar="PRICE",
        help="the price of one GPU for one hour, to estimate the cost",
    )
    parser.add_argument(
        "--cpu",
        action="store_true",
        help="plan for ranks on CPUs, which share as much memory as this machine has",
    )
    parser.add_argument("--json", action="store_true", help="print the plan as one JSON object")
    own = parser.add_argument_group("your own figures, in place of the card's")
    own.add_argument("--gpu-memory", type=float, metavar="GIB", help="each GPU's memory, in GiB")
    own.add_argument(
        "--tflops", type=float, metavar="T", help="the TFLOP/s that a GPU sustains in training"
    )
    own.add_argument(
        "--bandwidth",
        type=float,
        metavar="GB_S",
        help="the GB/s that a GPU can send within its node",
    )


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
    unit = "GPU" if found["device"] == "gpu" else "rank"
    hardware = found["hardware"]
    rates = [f"{hardware['tflops']:.3g} TFLOP/s for each {unit}"]
    if math.isfinite(hardware["bandwidth"]):  # `txl check` finds none if a node has one rank
        rates.append(f"{hardware['bandwidth']:.3g} GB/s within a node")
    if found["nodes"] > 1:
        rates.append(f"{hardware['network']:.4g} Gbit/s between nodes")
    _show_lines(_sizes(found, unit))
    console.result(f"Estimates, at {', '.join(rates)}")
    _show_lines(_times(found, unit))
    scaling = [
        {
            f"{unit}s": row["gpus"],
            "nodes": row["nodes"],
            "ms a step": row["step_ms"],
            "computing": f"{row['busy_share']:.0%}",
            "hours": row["hours"],
            f"{unit}-hours": row["gpu_hours"],
            "fits": row["fits"],
        }
        for row in found["estimated_scaling"]
    ]
    console.table(f"Estimates by the number of {unit}s", scaling)
    gib = hardware["capacity"] / 2**30
    headings = {
        "zero_stage": "ZeRO",
        "passes": "micro-batches",
        "micro_batch_size": "lanes in each",
    }
    rows = [
        {heading: row[name] for name, heading in headings.items()}
        | {name.removesuffix("_gib"): row[name] for name in row if name not in headings}
        for row in found["estimated_memory"]
    ]
    console.table(
        f"Estimated GiB on each {unit}, which has {gib:.3g}, in {found['precision']}", rows
    )
    for warning in found["warnings"]:
        console.result(f"Warning: {warning}")


def _show_lines(lines: dict[str, str]) -> None:
    console.result("".join(f"{name:<16}{text}\n" for name, text in lines.items()))


def _sizes(found: dict[str, Any], unit: str) -> dict[str, str]:
    valid = found["valid_gpu_counts"]
    counts = f"any {f'multiple of {valid[0]}' if valid[0] > 1 else 'number'} up to {valid[-1]:,}"
    if len(valid) < valid[-1] // valid[0]:
        counts = f"part of one node, or whole nodes with up to {valid[-1]:,} {unit}s"
    passes = [f"{in_words(count)} over {name}" for name, count in found["passes"].items()]
    return {
        "Parameters": f"{found['parameters']:,}",
        "Hardware": f"{found['gpus']} {unit}(s) on {found['nodes']} node(s); "
        f"the run can use {counts}",
        "Batch": f"up to {found['lanes_per_gpu']:,} lanes, or {found['tokens_per_gpu']:,} tokens, "
        f"on each {unit}",
        "Whole run": f"{found['steps']:,} steps, {found['total_tokens']:,} tokens, "
        f"{found['total_flops']:.2e} FLOPs",
        "Text": "; ".join(passes)
        or "not prepared here, so the number of passes over it is unknown",
        "Communication": f"each {unit} sends {found['bytes_per_step'] / 1e6:,.1f} MB in a step, "
        f"at ZeRO {found['zero_stage']}",
        "Disk": f"{found['checkpoint_gib']:,.2f} GiB for a checkpoint, and at most "
        f"{found['disk_gib']:,.2f} GiB for all that are kept",
    }


def _times(found: dict[str, Any], unit: str) -> dict[str, str]:
    ms = {part: f"{1000 * seconds:,.1f}" for part, seconds in found["estimated_step_s"].items()}
    spent = f"{found['gpu_hours']:,.2f} {unit}-hours"
    cost = "" if found["cost"] is None else f", which cost {found['cost']:,.2f}"
    lines = {
        "A step": f"{ms['total']} ms: {ms['compute']} computing, and {ms['exposed']} waiting for "
        f"communication that takes {ms['communication']} in all",
        "Launching": f"Python needs {ms['host']} ms for a step, however fast the {unit}s are",
        "The run": f"{as_duration(found['hours'])}, or {spent}{cost}",
    }
    if other := found["with_replicas"]:
        lines["Replicas"] = (
            f"train.replicas=nodes would give {other['step_ms']:,.1f} ms a step "
            f"and {as_duration(other['hours'])}, at a slightly higher loss"
        )
    if (enough := found["most_useful_gpus"]) < found["estimated_scaling"][-1]["gpus"]:
        lines["Scaling"] = f"more than {enough} {unit}(s) would hardly shorten the run"
    return lines | {
        "Suggested": f"checkpoint.every={found['suggested_checkpoint_every']} or more, "
        f"the same eval.every, and eval.lanes={found['suggested_eval_lanes']}",
    }
