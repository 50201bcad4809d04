#!/usr/bin/env bash
# A small study for 2 cores: a vanilla Transformer, Transformer-XL and a Compressive Transformer.
# Usage: examples/study.sh [FOLDER [key=value ...]]      The text is the demo's unless data.path says.
set -euo pipefail

out=${1:-runs/study}
shift || true
common=(demo train.steps=1500 train.batch_size=32 train.tgt_len=32 eval.every=1500 "$@")

# The two with memory attend to the same number of rows.
txl train "${common[@]}" run.dir="$out/vanilla" train.mem_len=0 \
    model.positions=al_rfou model.max_distance=31
txl train "${common[@]}" run.dir="$out/xl" train.mem_len=64
txl train "${common[@]}" run.dir="$out/compressive" train.mem_len=32 \
    compress.cmem_len=32 compress.rate=4

for model in vanilla xl compressive; do
    echo "$model: $(txl eval "$out/$model" eval.lanes=16 --json)"
done
(cd "$out" && txl recl vanilla xl compressive --step 16 --longest 192 --positions 1000 --out recl)
txl attention "$out/compressive" --out "$out/attention"
