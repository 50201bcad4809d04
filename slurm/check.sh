#!/usr/bin/env bash
# Usage: sbatch [SBATCH OPTIONS] slurm/check.sh [CONFIG] [key=value ...]
#
# Runs `txl check` on the nodes that slurm/txl_large.sh would ask for. Give it the same options,
# arguments and variables. It needs that script beside it.
#
#SBATCH --job-name=txl-check
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --time=00:10:00

set -u

if [[ -z ${SLURM_JOB_ID:-} ]]; then
    echo "error: submit this script with sbatch." >&2
    exit 2
fi
# sbatch runs a copy of this file, so only Slurm knows where it came from.
submitted=$(scontrol show job "$SLURM_JOB_ID" | grep -oP -m 1 '^ *Command=\K.*?(?=/check\.sh)')
TXL_ONLY_CHECK=true exec bash "${submitted:-slurm}/txl_large.sh" "$@"
