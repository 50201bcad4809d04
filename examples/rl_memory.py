"""PPO with a Transformer-XL memory, on any Gymnasium environment with discrete actions.

    pip install -e '.[rl]'
    python examples/rl_memory.py --env popgym-RepeatPreviousMedium-v0
    tensorboard --logdir runs/rl

The agent acts one step at a time. It learns from each rollout as one segment, which starts from
the memory that the rollout began with, so gradients pass through all of its steps.
"""

import argparse
import sys
import time
from collections import deque
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributions import Categorical
from torch.utils.tensorboard import SummaryWriter

from txl_dist import CompressConfig, Memory, MemoryTransformer, ModelConfig, TxlError

try:
    import gymnasium as gym
    import popgym  # noqa: F401 (registers its environments)
except ImportError as missing:
    sys.exit(f"error: {missing}. In the checkout, run: pip install -e '.[rl]'")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__.partition("\n")[0],
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--env", default="popgym-RepeatPreviousMedium-v0", help="a Gymnasium id")
    add("--steps", type=int, default=300_000, help="environment steps in all")
    add("--envs", type=int, default=32, help="environments side by side")
    add("--segment", type=int, default=104, help="steps of each in a rollout")
    add("--mem-len", type=int, default=48, help="0 gives an agent without memory")
    add("--cmem-len", type=int, default=0, help="rows of compressed memory")
    add("--rate", type=int, default=4, help="steps in a compressed row")
    add("--layers", type=int, default=1, help="depth")
    add("--width", type=int, default=64, help="d_model, a multiple of 4")
    add("--gating", choices=["gru", "none"], default="gru", help="none is the pre-norm layer")
    add("--lr", type=float, default=3e-3, help="it falls to 0 over the run")
    add("--gamma", type=float, default=0.99, help="discount")
    add("--gae-lambda", type=float, default=0.5, help="raise it if rewards come late")
    add("--entropy", type=float, default=0.01, help="weight of the entropy bonus")
    add("--epochs", type=int, default=2, help="passes over each rollout")
    add("--minibatches", type=int, default=4, help="in each pass")
    add("--seed", type=int, default=1, help="for weights, actions and environments")
    add("--out", type=Path, default=Path("runs/rl"), help="each run adds a folder here")
    args = parser.parse_args()
    for name in ("steps", "envs", "segment", "epochs", "minibatches"):
        if getattr(args, name) < 1:
            parser.error(f"--{name} must be at least 1")
    if min(args.mem_len, args.cmem_len) < 0:
        parser.error("a memory cannot have a negative length")
    return args


class Agent(nn.Module):
    """A policy and a value function on one memory."""

    def __init__(self, inputs: int, actions: int, args: argparse.Namespace) -> None:
        super().__init__()
        width = args.width
        config = ModelConfig(
            n_layer=args.layers, d_model=width, n_head=4, d_head=width // 4, d_inner=2 * width,
            dropout=0, pre_lnorm=True, final_norm=True, gating=args.gating, init_std=width**-0.5,
        )  # fmt: skip
        self.embedding = nn.Linear(inputs, width)
        self.core = MemoryTransformer(
            config, CompressConfig(cmem_len=args.cmem_len, rate=args.rate)
        )
        self.policy = nn.Linear(width, actions)
        self.value = nn.Linear(width, 1)
        for head in (self.policy, self.value):
            nn.init.normal_(head.weight, std=0.01)
            nn.init.zeros_(head.bias)

    def forward(
        self, observations: Tensor, memory: Memory, reset: Tensor | None = None
    ) -> tuple[Categorical, Tensor, Memory]:
        hidden, memory = self.core(self.embedding(observations), memory, reset)
        policy = Categorical(logits=self.policy(hidden), validate_args=False)
        return policy, self.value(hidden)[..., 0], memory


class Rollout(NamedTuple):
    """A segment of experience. Each tensor starts with the axes [envs, steps]."""

    observations: Tensor
    resets: Tensor
    actions: Tensor
    log_probabilities: Tensor
    advantages: Tensor
    returns: Tensor


class Actor:
    """Plays in several environments, and keeps each one's memory from rollout to rollout."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.envs = gym.vector.SyncVectorEnv(
            [lambda: gym.wrappers.FlattenObservation(gym.make(args.env))] * args.envs,
            autoreset_mode=gym.vector.AutoresetMode.SAME_STEP,
        )
        self.space: Any = self.envs.single_action_space
        if not isinstance(self.space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
            sys.exit(f"error: {args.env} has no discrete actions, but {self.space}.")
        is_single = isinstance(self.space, gym.spaces.Discrete)
        self.choices = np.ravel(getattr(self.space, "n" if is_single else "nvec"))
        self.observation = _as_step(self.envs.reset(seed=args.seed * args.envs)[0])
        self.reset = torch.ones(args.envs, 1, dtype=torch.bool)
        self.agent = Agent(self.observation.size(2), int(self.choices.prod()), args)
        self.memory = self.agent.core.empty_memory(args.envs, args.mem_len)
        self.totals = np.zeros(args.envs)
        self.returns: deque[float] = deque(maxlen=100)  # of the latest episodes

    @torch.no_grad()
    def rollout(self) -> Rollout:
        steps = [self._step() for _ in range(self.args.segment)]
        observations, resets, actions, log_probabilities, values, rewards, ends = (
            torch.cat(column, dim=1) for column in zip(*steps, strict=True)
        )
        following = torch.cat(
            [values[:, 1:], self.agent(self.observation, self.memory, self.reset)[1]], 1
        )
        discounts = self.args.gamma * ~ends
        advantages = rewards + discounts * following - values
        for t in reversed(range(self.args.segment - 1)):
            advantages[:, t] += self.args.gae_lambda * discounts[:, t] * advantages[:, t + 1]
        return Rollout(
            observations, resets, actions, log_probabilities, advantages, advantages + values
        )

    def _step(self) -> tuple[Tensor, ...]:
        observation = self.observation
        reset = self.reset
        policy, value, self.memory = self.agent(observation, self.memory, reset)
        action = policy.sample()
        parts = np.stack(np.unravel_index(action[:, 0].numpy(), self.choices), axis=1)
        chosen = parts.reshape(-1, *self.space.shape) + self.space.start
        seen, reward, terminated, truncated, info = self.envs.step(chosen)
        ended = terminated | truncated
        self.totals += reward
        self.returns.extend(self.totals[ended])
        self.totals[ended] = 0
        self.observation = _as_step(seen)
        self.reset = torch.from_numpy(ended)[:, None]

        rewards = _as_step(reward)
        if len(cut := np.flatnonzero(truncated & ~terminated)):  # more reward would have come
            last = _as_step(np.stack(info["final_obs"][cut]))
            rewards[cut] += self.args.gamma * self.agent(last, self.memory.select(cut))[1]
        return observation, reset, action, policy.log_prob(action), value, rewards, self.reset


def _as_step(values: np.ndarray) -> Tensor:
    return torch.tensor(values, dtype=torch.float32)[:, None]


def learn(
    agent: Agent,
    optimizer: torch.optim.Optimizer,
    rollout: Rollout,
    memory: Memory,
    args: argparse.Namespace,
) -> dict[str, float]:
    """PPO's updates. A minibatch is some environments' whole segments, with their memory."""
    for _ in range(args.epochs):
        for rows in torch.randperm(args.envs).chunk(args.minibatches):
            batch = Rollout(*(column[rows] for column in rollout))
            policy, values, _ = agent(batch.observations, memory.select(rows), batch.resets)
            advantages = batch.advantages - batch.advantages.mean()
            advantages /= advantages.std(correction=0) + 1e-8
            ratio = (policy.log_prob(batch.actions) - batch.log_probabilities).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
            value_error = (values - batch.returns).square().mean()
            entropy = policy.entropy().mean()
            optimizer.zero_grad()
            (0.5 * value_error - gain - args.entropy * entropy).backward()
            nn.utils.clip_grad_norm_(agent.parameters(), 0.5)
            optimizer.step()
    return {"value_error": value_error.item(), "entropy": entropy.item()}


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(args.seed)
    actor = Actor(args)
    optimizer = torch.optim.Adam(actor.agent.parameters(), args.lr, betas=(0.9, 0.99))
    name = f"{args.env}-mem{args.mem_len}-cmem{args.cmem_len}-seed{args.seed}".replace("/", "-")
    folder = args.out / f"{name}-{time.strftime('%Y%m%d-%H%M%S')}"
    started = time.monotonic()
    size = args.envs * args.segment
    with SummaryWriter(folder) as board:
        for number, done in enumerate(range(size, args.steps + size, size)):
            optimizer.param_groups[0]["lr"] = args.lr * (1 - (done - size) / args.steps)
            memory = actor.memory
            values = learn(actor.agent, optimizer, actor.rollout(), memory, args)
            values["return"] = float(np.mean(actor.returns or np.nan))
            for tag, value in values.items():
                board.add_scalar(f"rl/{tag}", value, done)
            if number % 20 == 0 or done >= args.steps:
                seconds = time.monotonic() - started
                print(f"{done:,} steps  {seconds:.0f} s  return {values['return']:.3f}", flush=True)
    save_file(actor.agent.state_dict(), folder / "agent.safetensors")
    print(f"The curves and weights are in {folder}")


if __name__ == "__main__":
    try:
        main()
    except (TxlError, ValueError, gym.error.Error) as error:
        sys.exit(f"error: {error}")
