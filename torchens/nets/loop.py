"""The one training loop. A method steers it, and every estimator of networks runs it."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from torchens import ranks
from torchens.core import threads
from torchens.data.randomness import seeded
from torchens.data.table import CPU
from torchens.monitor.run import Run
from torchens.nets.checkpoint import Checkpoint
from torchens.nets.curves import Curves
from torchens.nets.grouping import form_stacks
from torchens.nets.methods import Independent
from torchens.nets.stack import Stack
from torchens.nets.trainee import Trainee, diverged
from torchens.trees.rules import draw

type Team = list[Stack]  # Those that take each step together.

_NOISE_STREAM = -2
_BLOWN_UP = 1e5  # Times its first loss.


@dataclass
class Loop:
    method: Independent
    run: Run
    curves: Curves
    batched: bool | None
    offload: bool
    checkpoint: Checkpoint | None
    phase: str  # Its name in the checkpoint.
    stops_together: bool = False  # Whether all keep the epoch at which their mean loss was least.

    def train(self) -> list[Trainee]:
        """Returns those that were trained, which a stop may leave short of all."""
        trainees, finished = self.method.trainees, list[Trainee]()
        saved = self.checkpoint.state.get(self.phase) if self.checkpoint else None
        if saved:
            self.run.history, self.run.step = saved["history"], saved["step"]
        self.is_stopped = False
        for stage in [[t] for t in trainees] if self.method.is_sequential else [trainees]:
            for place, trainee in enumerate(stage, len(finished)):
                self.method.prepare(trainee, place)
            stacks = form_stacks(stage, False if self.offload or ranks.mode() else self.batched)
            going_on = stacks
            if saved and len(finished) < len(saved["trainees"]):
                going_on = _restored(saved, len(finished), stage, stacks)
            self.run.expect(self.run.step + max(t.recipe.epochs - t.n_epochs for t in stage))
            with self.run.keeping_progress():
                self._train_stage(going_on, finished + stage)
            if self.run.interruption and not all(trainee.n_epochs for trainee in stage):
                if not finished:
                    raise self.run.interruption
                break
            for stack in stacks:
                with self._ready([stack], stack.first.key):
                    for trainee in stack.trainees:
                        trainee.settle()
                        self.method.finish(trainee)
            finished += stage
            if self.is_stopped or self.run.interruption:
                break
        return finished

    def _train_stage(self, stacks: list[Stack], so_far: list[Trainee]) -> None:
        is_joint = self.method.is_joint and not self.offload
        is_ours = all(stack.first.network.is_ours and stack.device == CPU for stack in stacks)
        is_shared_out = is_ours and not (self.offload or self.method.is_joint or ranks.mode())
        while stacks and not self.is_stopped:
            teams = [stacks] if is_joint else [[stack] for stack in stacks]
            trained: dict[Trainee, float] = {}
            for losses in (threads.stream if is_shared_out else map)(self._train_epoch, teams):
                trained |= losses
            held = self.curves.held_losses([t for stack in stacks for t in stack.trainees])
            # Once one has ended, the mean of the others is no match for earlier means.
            mean = sum(held.values()) / len(held) if len(held) == len(so_far) else math.inf
            for trainee, loss in held.items():
                trainee.review(mean if self.stops_together else loss)
                if self.offload:
                    trainee.best = [part.to(CPU) for part in trainee.best]
            rates: dict[Trainee, float] = {}
            for stack in stacks:
                rates |= dict.fromkeys(stack.trainees, stack.optimiser.lr)
                stack.optimiser.end_epoch((held or trained)[stack.first])
            stacks = _unfinished(stacks)
            self.is_stopped = self.run.log(self.curves.metrics(trained, held, rates))
            if self.checkpoint:
                self.checkpoint.save(self.phase, self._state(so_far, stacks))

    def _train_epoch(self, team: Team) -> dict[Trainee, float]:
        members = [trainee for stack in team for trainee in stack.trainees]
        epoch, losses = members[0].n_epochs, []
        with self._ready(team, draw(draw(team[0].first.key, _NOISE_STREAM - ranks.rank()), epoch)):
            streams = zip(*(stack.steps(epoch) for stack in team), strict=True)
            for index, steps in enumerate(streams, epoch * team[0].recipe.n_steps):
                losses.append(self.method.backward(list(zip(team, steps, strict=True))))
                for stack in team:
                    stack.learn(index)
            for trainee in members:
                trainee.n_epochs += 1
                if ranks.mode() and (own := list(trainee.module.buffers())):
                    for buffer, first in zip(own, ranks.agreed(own), strict=True):
                        buffer.copy_(first)  # Batch norms saw other rows.
            means = _checked_means(ranks.total(torch.stack(losses)).cpu() / ranks.size(), members)
            for trainee in members:
                self.curves.observe(trainee)
        return means

    @contextmanager
    def _ready(self, team: Team, seed: int) -> Iterator[None]:
        with ExitStack() as context, ranks.reaching():
            if self.offload:
                context.enter_context(team[0].visiting())
            if not all(stack.first.network.is_ours for stack in team):
                context.enter_context(seeded(seed, team[0].device))
            if any(s.first.network.is_large(s.recipe.batch_rows * len(s.trainees)) for s in team):
                context.enter_context(threads.released())
            # The moments of dead units decay into denormals, which are a hundred times as slow.
            was_flushing = not torch.tensor(1e-20, device=CPU).float().square().item()
            context.callback(partial(torch.set_flush_denormal, was_flushing))
            torch.set_flush_denormal(True)
            yield

    def _state(self, trainees: list[Trainee], stacks: list[Stack]) -> dict[str, Any]:
        return {
            "history": self.run.history,
            "step": self.run.step,
            "trainees": [trainee.state() for trainee in trainees],
            "optimisers": [stack.optimiser.state() for stack in stacks],
        }


def _unfinished(stacks: list[Stack]) -> list[Stack]:
    return [s.without_finished() for s in stacks if not all(t.is_done for t in s.trainees)]


def _restored(
    saved: dict[str, Any], first: int, stage: list[Trainee], stacks: list[Stack]
) -> list[Stack]:
    """The stacks that were still training."""
    for trainee, state in zip(stage, saved["trainees"][first:], strict=False):
        trainee.restore(state)
    stacks = _unfinished(stacks)
    for stack, state in zip(stacks, saved["optimisers"], strict=False):
        stack.optimiser.restore(state)
    return stacks


def _checked_means(losses: Tensor, members: list[Trainee]) -> dict[Trainee, float]:
    """From (steps, members). Joint members infect one another, so the earliest is named."""
    for step, place in (~losses.isfinite()).nonzero()[:1].tolist():
        raise diverged(members[place], f"its loss is {float(losses[step, place])}")
    means = dict(zip(members, losses.mean(0).tolist(), strict=True))
    for trainee, first in zip(members, losses[0].tolist(), strict=True):
        trainee.first_loss = trainee.first_loss or max(1.0, abs(first))
        if means[trainee] > _BLOWN_UP * trainee.first_loss:
            raise diverged(trainee, f"its loss has grown to {means[trainee]:.3g}")
    return means
