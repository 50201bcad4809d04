"""Every use of a DeepSpeed name that its docs do not promise. Check this file on an upgrade.

`engine` is what `deepspeed.initialize` returns, and `engine.optimizer` its ZeRO optimizer.
"""

from typing import Any, NamedTuple

import deepspeed
from torch import Tensor, nn


def prepare_process() -> None:
    """Call it before `deepspeed.init_distributed`."""
    # Declares none of DeepSpeed's compiled ops available. Otherwise it probes for each, and on a
    # CPU spends a minute compiling a shared-memory op that gloo can do without.
    deepspeed.ops.__compatible_ops__ = {}
    # These may still refer to the process group of an earlier run in this process.
    deepspeed.comm.comm.cdb = None
    deepspeed.utils.groups._WORLD_GROUP = deepspeed.utils.groups.mpu = None


def fp32_shards(engine: Any) -> list[Tensor]:
    """At stages 1 and 2: this rank's part of each parameter group's fp32 weights."""
    return engine.optimizer.single_partition_of_fp32_groups


def turn_off_reduction_and_overflow_check(engine: Any) -> None:
    for hook in engine.optimizer._grad_acc_hooks:
        hook.remove()
    engine.enable_backward_allreduce = False
    engine.optimizer.check_grad_overflow = False  # in fp16 it has no setting


def turn_off_all_gather(engine: Any, rank: int, alone: Any) -> None:
    """Leaves a step to write only this rank's part of the weights. `alone` is a group of one."""
    zero = engine.optimizer
    zero.parallel_partitioned_bit16_groups = [
        [own[rank]] for own in zero.parallel_partitioned_bit16_groups
    ]
    zero.real_dp_process_group = [alone] * len(zero.real_dp_process_group)


def set_reduced_gradients(engine: Any, shards: list[Tensor]) -> None:
    """Gives the next step a gradient for each of `fp32_shards`."""
    engine.optimizer.averaged_gradients.update({i: [shard] for i, shard in enumerate(shards)})


def norm_within_step(engine: Any) -> Tensor | float:
    """The gradient's norm, for a hook that runs before `engine.step` has returned."""
    return engine.optimizer._global_grad_norm


def link_optimizer_state(engine: Any) -> None:
    """DeepSpeed links the state after the first group's step, before the others have any."""
    engine.optimizer._relink_hp_params_optimizer_state()


def go_on_at_least_loss_scale(engine: Any) -> None:
    engine.optimizer.loss_scaler.raise_error_at_min_scale = False


def loss_scale(engine: Any) -> float:
    return engine.optimizer.loss_scaler.cur_scale


def set_loss_scale(engine: Any, scale: float, steps_since_overflow: int) -> None:
    scaler = engine.optimizer.loss_scaler
    if scaler.dynamic:
        scaler.cur_scale = scale
        scaler.cur_iter = steps_since_overflow
        scaler.last_overflow_iter = -1


class Partitioned(NamedTuple):
    """A parameter at stage 3, which pads it so that every rank has an equal part."""

    parameter: nn.Parameter
    elements: int
    on_each_rank: int


def stage_3_shards(engine: Any) -> list[tuple[Tensor, list[Partitioned]]]:
    """Each of this rank's fp32 tensors, and the parameters of which it joins one part each."""
    zero = engine.optimizer
    return [
        (tensor, [Partitioned(own, own.ds_numel, own.partition_numel()) for own in parameters])
        for tensor, parameters in zip(
            zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True
        )
    ]
