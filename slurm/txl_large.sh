#!/usr/bin/env bash
# Usage: sbatch [SBATCH OPTIONS] slurm/txl_large.sh [CONFIG] [key=value ...]
#
# Trains enwik8_24l unless CONFIG says otherwise, with one task for each GPU. Options given to
# sbatch override the lines below. Before the time limit, and when preempted, the run saves and
# the job requeues itself. TXL_PYTHON names the interpreter; the default is ./.venv's, or else
# the one on the PATH.
#
#SBATCH --job-name=txl
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

set -u

readonly SAVED_AND_EXITED=75
readonly KILLED_BY_USR1=$((128 + $(kill -l USR1)))
readonly KILLED_BY_TERM=$((128 + $(kill -l TERM)))

if [[ -z ${SLURM_JOB_ID:-} ]]; then
    echo "error: submit this script with sbatch." >&2
    exit 2
fi
if [[ -z ${TXL_PYTHON:-} ]]; then
    [[ -x .venv/bin/python ]] && TXL_PYTHON=$PWD/.venv/bin/python || TXL_PYTHON=python3
fi
if [[ $# -eq 0 || $1 == -* || $1 =~ ^[a-z_.0-9]+= ]]; then
    set -- enwik8_24l "$@"
fi

# Ranks end the job themselves when one dies. Slurm must not kill those that are still saving.
srun --kill-on-bad-exit=0 --wait=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    "$TXL_PYTHON" -m txl_dist train "$@" &
ranks=$!

time_is_up=false
trap 'time_is_up=true; trapped=true; kill -USR1 "$ranks"' USR1
trap 'trapped=true' TERM # the ranks get their own; outlive their save

trapped=true
while $trapped; do # a trap makes `wait` return early
    trapped=false
    wait "$ranks"
    status=$?
done

# A signal that came before the ranks could listen has killed them, at no loss.
if ((status == KILLED_BY_TERM)) || { $time_is_up && ((status == KILLED_BY_USR1)); }; then
    status=$SAVED_AND_EXITED
fi
# The ranks also save on scancel, but by then the job is no longer running.
if ((status == SAVED_AND_EXITED)) &&
    [[ $(squeue --noheader --job="$SLURM_JOB_ID" --format=%T) == RUNNING ]]; then
    echo "Requeueing job $SLURM_JOB_ID." >&2
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
