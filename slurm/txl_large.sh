#!/usr/bin/env bash
# Usage: sbatch [SBATCH OPTIONS] slurm/txl_large.sh [CONFIG] [key=value ...]
#
# Trains enwik8_24l unless CONFIG says otherwise, with one task for each GPU. Options given to
# sbatch override the lines below. After a failure the run goes on at once, on the nodes that still
# answer. Before the time limit, and when preempted, it saves and the job requeues itself.
# In a job array, %a in an argument stands for the task's index.
#
# If the submit folder has a txl_site.sh, it is sourced first. It can load modules, and set these:
#
#   TXL_PYTHON        the interpreter; ./.venv's, or else the one on the PATH
#   TXL_SRUN_ARGS     more options for srun, split at spaces
#   TXL_MAX_RESTARTS  restarts in a row that are not for a lost node; 3
#   TXL_MIN_NODES     with fewer nodes left, the job requeues instead; 1
#   TXL_SHARD_CACHE   where each node keeps the shards of a URL; its own temporary folder
#
#SBATCH --job-name=txl
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=4
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@120
#SBATCH --no-kill
#SBATCH --requeue
#SBATCH --open-mode=append

# Before `set -u`, which module systems do not survive.
[[ -z $SLURM_JOB_ID || ! -f txl_site.sh ]] || source ./txl_site.sh || exit 2
set -u

readonly MISTAKE=2
readonly FINAL=3 # such as divergence or a full disk, which a restart would only repeat
readonly SAVED_AND_EXITED=75
readonly KILLED_BY_USR1=$((128 + $(kill -l USR1)))
readonly KILLED_BY_TERM=$((128 + $(kill -l TERM)))
readonly HEALTHY_SECONDS=3600 # a start that lasts this long resets the count of restarts
readonly ONE_TASK=(--overlap --nodes=1 --ntasks=1)

if [[ -z ${SLURM_JOB_ID:-} ]]; then
    echo "error: submit this script with sbatch." >&2
    exit $MISTAKE
fi
if [[ -z ${TXL_PYTHON:-} ]]; then
    [[ -x .venv/bin/python ]] && TXL_PYTHON=$PWD/.venv/bin/python || TXL_PYTHON=python3
fi
if [[ $# -eq 0 || $1 == -* || $1 =~ ^[a-z_.0-9]+= ]]; then
    set -- enwik8_24l "$@"
fi
job=$SLURM_JOB_ID
if [[ -n ${SLURM_ARRAY_TASK_ID:-} ]]; then
    job=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID # one task's plain id names the whole array
    for argument; do
        shift
        [[ $argument == *://* ]] || argument=${argument//%a/$SLURM_ARRAY_TASK_ID}
        set -- "$@" "$argument"
    done
fi
export SLURM_EXPORT_ENV=ALL # or srun would inherit sbatch's --export, and drop these variables
unset SLURM_PTY_PORT        # of an interactive shell that submitted the job
read -ra own_options <<<"${TXL_SRUN_ARGS:-}"
# Of a total from --gpus, Slurm would give a step fewer on some nodes than they hold.
[[ -z ${SLURM_GPUS:-} ]] || own_options=(--gpus-per-node="$SLURM_GPUS_ON_NODE" "${own_options[@]}")
# Without these a step gets all that the job has on its nodes, however few of them are left.
unset SLURM_GPUS SLURM_GPUS_PER_NODE SLURM_GPUS_PER_TASK SLURM_MEM_PER_GPU
export TXL_SHARD_CACHE=${TXL_SHARD_CACHE:-${SLURM_TMPDIR:-${TMPDIR:-/tmp}}/txl_dist-$UID}

# With --no-kill, Slurm leaves a job idle if the node of this very script dies. So this function
# runs on another node, and requeues the job ($2) once that node ($1) has left it.
outlive() {
    while sleep 10; do
        local left
        left=$(squeue --noheader --job="$2" --format=%N) &&
            left=$(scontrol show hostnames "$left") &&
            ! grep -qxF "$1" <<<"$left" &&
            scontrol requeue "$2" && return
    done
}

# Sets $options and MASTER_ADDR for a step with the ranks on $nodes.
prepare_step() {
    options=(
        --nodelist="$(IFS=,; echo "${nodes[*]}")" --nodes=${#nodes[@]}
        --ntasks=$((${#nodes[@]} * tasks_per_node)) --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}"
        --gpu-bind=none # NCCL must see a task's neighbours on the node
        --overlap       # a step that lost a node may still hold the others
        # Ranks end the job themselves when one dies, and exit together. Only a frozen one stays.
        --kill-on-bad-exit=0 --wait=15
        "${own_options[@]}"
    )
    # Set here, since ranks in a container have no scontrol. A node's name need not resolve.
    MASTER_ADDR=$(scontrol show node "${nodes[0]}" | grep -oP 'NodeAddr=\K\S+')
    [[ -n $given_address && ${nodes[0]} == "${allocated[0]}" ]] && MASTER_ADDR=$given_address
    export MASTER_ADDR=${MASTER_ADDR:-${nodes[0]}}
}

# Runs the ranks on $nodes, and sets $status.
train() {
    prepare_step
    local other watcher=
    other=$(printf '%s\n' "${nodes[@]}" | grep -vxF -m 1 "$SLURMD_NODENAME")
    if [[ -n $other ]]; then
        srun "${ONE_TASK[@]}" --nodelist="$other" --gres=none --mem=0 --job-name=watch \
            bash -c "$(declare -f outlive); outlive \"\$@\"" - "$SLURMD_NODENAME" "$job" &>/dev/null &
        watcher=$!
    fi
    srun "${options[@]}" "$TXL_PYTHON" -m txl_dist train "$@" &
    ranks=$!
    trapped=true
    while $trapped; do # a trap makes `wait` return early
        trapped=false
        wait "$ranks"
        status=$?
    done
    ranks=
    [[ -z $watcher ]] || kill "$watcher" 2>/dev/null
}

# Prints the job's nodes that start a task, see the submit folder and still have their GPUs.
# Slurm takes minutes to drop a silent node.
working_nodes() {
    local test='[[ -d $SLURM_SUBMIT_DIR ]]' gpus=${SLURM_GPUS_ON_NODE:-0}
    ((gpus)) && hash nvidia-smi 2>/dev/null && test+=" && ((\$(nvidia-smi -L | grep -c UUID) >= $gpus))"
    for node in "${allocated[@]}"; do
        timeout --kill-after=2 15 srun "${ONE_TASK[@]}" --nodelist="$node" bash -c "$test" \
            </dev/null &>/dev/null && echo "$node" & # srun would consume the caller's input
    done
    wait
}

# The ranks also save on scancel, but by then the job is no longer running.
is_running() {
    local state
    for _ in {1..6}; do # the controller is busiest just after a node has failed
        state=$(squeue --noheader --job="$job" --format=%T) && break
        sleep 10
    done
    [[ $state == RUNNING ]]
}

requeue() {
    if is_running; then
        echo "Requeueing job $job." >&2
        scontrol requeue "$job"
    fi
    exit $SAVED_AND_EXITED
}

mapfile -t allocated < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
nodes=("${allocated[@]}")
tasks_per_node=$((SLURM_NTASKS / ${#allocated[@]}))
given_address=${MASTER_ADDR:-}
if ${TXL_ONLY_CHECK:-false}; then # for check.sh
    prepare_step
    exec srun "${options[@]}" "$TXL_PYTHON" -m txl_dist check "$@"
fi

export TXL_MARK_FINAL_ERRORS=1
ranks=
must_stop=false
trap 'must_stop=true; trapped=true; [[ -n $ranks ]] && kill -USR1 "$ranks"' USR1
trap 'must_stop=true; trapped=true' TERM # the ranks get their own; outlive their save

fewest=${#nodes[@]}
restarts=0
has_failed=false
until $must_stop; do
    started=$SECONDS
    train "$@"
    case $status in
    0) exit 0 ;;
    "$FINAL") exit 1 ;;
    # After a failure it may be a node's fault instead: a missing GPU or mount, or a stale lock.
    "$MISTAKE") $has_failed || exit "$status" ;;
    # A signal that came before the ranks could listen has killed them, at no loss.
    "$SAVED_AND_EXITED" | "$KILLED_BY_TERM" | "$KILLED_BY_USR1") requeue ;;
    esac
    has_failed=true
    $must_stop && break
    is_running || exit "$status"

    mapfile -t nodes < <(printf '%s\n' "${allocated[@]}" | grep -xFf <(working_nodes))
    ((${#nodes[@]} >= ${TXL_MIN_NODES:-1})) || break
    ((SECONDS - started < HEALTHY_SECONDS)) || restarts=0
    if ((${#nodes[@]} < fewest)); then
        fewest=${#nodes[@]}
    elif ((++restarts > ${TXL_MAX_RESTARTS:-3})); then
        exit "$status"
    fi
    echo "The ranks exited with status $status. Going on with ${#nodes[@]} node(s): ${nodes[*]}" >&2
done
requeue
