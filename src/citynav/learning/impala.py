"""IMPALA's learner, which takes one gradient step on a batch of rollouts."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor
from itertools import chain
from typing import Any, Literal

import numpy as np
import torch
from pydantic import Field, field_validator
from torch import Tensor, nn

from citynav.agents.actor import ViewIndex, encode
from citynav.agents.devices import autocast, fast_dtype, shards, thread_pool, upload
from citynav.agents.network import CityNav, Outputs
from citynav.envs.world import BIN_DEG, HEADING_BINS
from citynav.learning.auxiliary import AuxiliaryLosses, RewardShaping
from citynav.learning.imitation import Expert, Labels
from citynav.learning.losses import ExtraLoss, impala_losses, label_loss, read_losses, total_loss
from citynav.learning.optimisers import (
    Soap,
    TensorFlowRMSProp,
    adam,
    add_gradients,
    descend,
    trainable,
)
from citynav.learning.rollouts import Rollout
from citynav.settings import Settings
from citynav.user_classes import checked_arguments, checked_name

_CHUNK_VIEWS = 512  # few enough for their maps to stay in the processor's cache


class LearnerSettings(Settings):
    unroll_steps: int = Field(default=50, ge=1, le=1000)
    """Actions of each agent in one update."""
    max_lag: int = Field(default=1, ge=1, le=16)
    """Most updates by which the acting weights may trail the learner's."""
    reuse_features: bool = True
    """Whether a CPU encodes a repeated view only once. This only saves time."""
    optimiser: Literal["rmsprop", "adam", "soap"] = "rmsprop"
    """`rmsprop` (TensorFlow's, with decay 0.99 and epsilon 0.1), `adam` or `soap`."""
    learning_rate: float = Field(default=0.001, gt=0)
    """The initial learning rate, which falls linearly to zero."""
    anneal_steps: int | None = Field(default=None, ge=1)
    """Step at which the learning rate reaches zero; null means the run's end."""
    discount: float = Field(default=0.99, ge=0, le=1)
    """The discount for each step."""
    trace_decay: float = Field(default=1.0, ge=0, le=1)
    """V-trace's lambda. Below 1, returns rest more on the next values."""
    clip_rewards: bool = True
    """Whether the loss clips the task's rewards to between -1 and 1."""
    policy_cost: float = Field(default=1.0, ge=0)
    """Weight of V-trace's policy gradient."""
    value_cost: float = Field(default=0.5, ge=0)
    """Weight of half the squared error against V-trace's targets."""
    entropy_cost: float = Field(default=0.004, ge=0)
    """Weight of the bonus for the policy's entropy."""
    barrier_cost: float = Field(default=0.0, ge=0)
    """Weight of the actions' mean negative log probability, which lets none die out."""
    heading_cost: float = Field(default=1.0, ge=0)
    """Weight of predicting the agent's heading from the goal LSTM."""
    extra_loss: str | None = None
    """A loss of your own, as MODULE:CLASS."""
    extra_loss_arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments of your own loss."""
    extra_cost: float = Field(default=1.0, ge=0)
    """Weight of your own loss."""

    @field_validator("extra_loss", mode="before")
    @classmethod
    def _named(cls, name: Any) -> Any:
        return name if name is None else checked_name("learner.extra_loss", name)

    @field_validator("extra_loss_arguments")
    @classmethod
    def _storable(cls, arguments: Any) -> Any:
        return checked_arguments("learner.extra_loss_arguments", arguments)


class Learner:
    """Updates the network. `experts`, `auxiliary` and `shaping` have one item a city, or none.

    Steps without views leave the encoder as it is, and use the features that the actor saw.
    A pretrained encoder's perceptron learns from the actor's descriptors.
    """

    def __init__(
        self,
        network: CityNav,
        settings: LearnerSettings,
        device: torch.device,
        experts: Sequence[Expert] = (),
        auxiliary: Sequence[AuxiliaryLosses] = (),
        shaping: Sequence[RewardShaping] = (),
    ) -> None:
        self._network, self._settings, self._device = network, settings, device
        self._experts, self._auxiliary, self._shaping = experts, auxiliary, shaping
        self._pool = thread_pool()
        self._costs = {
            "policy": settings.policy_cost,
            "value": settings.value_cost,
            "entropy": -settings.entropy_cost,
            "barrier": settings.barrier_cost,
            "heading": settings.heading_cost,
            **(experts[0].costs if experts else {}),
            **(auxiliary[0].costs if auxiliary else {}),
        }
        name, arguments = settings.extra_loss, settings.extra_loss_arguments
        self.extra_loss = ExtraLoss(name, arguments).to(device) if name else None
        parameters = trainable(network, *experts, *auxiliary, *filter(None, [self.extra_loss]))
        self.optimiser: torch.optim.Optimizer
        if settings.optimiser == "soap":
            self.optimiser = Soap(parameters, settings.learning_rate, self._pool)
        elif settings.optimiser == "adam":
            self.optimiser = adam(parameters)
        else:
            self.optimiser = TensorFlowRMSProp(parameters, settings.learning_rate)

    def update(self, rollouts: Sequence[Rollout], progress: float) -> dict[str, float]:
        """Learn at the rate for `progress`, from 0 to 1. Returns each loss term's mean per step."""
        sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), device=self._device))
        steps = sum(rollout.agent_steps for rollout in rollouts)
        # The encoder's maps take so much memory that rollouts with views go one at a time.
        for together in [[each] for each in rollouts] if rollouts[0].views else [rollouts]:
            for losses in self._take_gradients(together):
                for name, loss in losses.items():
                    sums[name] += loss
        means = {name: float(total) / steps for name, total in read_losses(sums).items()}
        descend(self.optimiser, self._settings.learning_rate * (1 - progress))
        return means

    def _take_gradients(self, rollouts: Sequence[Rollout]) -> list[dict[str, Tensor]]:
        """Add to the parameters' gradients. Returns the sums of the terms, for each shard."""
        encoding, reuse = None, self._settings.reuse_features
        if rollouts[0].views and self._device.type == "cpu":
            views = [np.asarray(each) for each in rollouts[0].views]
            encoding = _Encoding(self._network.encoder, views, self._pool, reuse)
        parameters = self.optimiser.param_groups[0]["params"]
        inputs = [*parameters, encoding.features] if encoding else parameters

        def learn(
            batch: Rollout, labels: Labels | None, agents: slice
        ) -> tuple[dict[str, Tensor], Sequence[Tensor | None]]:
            features = encoding.features[:, agents] if encoding else None
            with autocast(self._device):
                losses = self._losses(batch.of(agents), labels and labels.of(agents), features)
            costs = dict.fromkeys(losses, self._settings.extra_cost) | self._costs
            gradients = torch.autograd.grad(total_loss(losses, costs), inputs, allow_unused=True)
            return {name: loss.detach().sum() for name, loss in losses.items()}, gradients

        # A user's loss may compare agents, and need not be safe in threads.
        in_threads = self._device.type == "cpu" and not self.extra_loss
        count = rollouts[0].action.shape[1]
        parts = shards(count, self._device) if in_threads else 1
        spans = [slice(count * i // parts, count * (i + 1) // parts) for i in range(parts)]
        jobs = [(*batch, span) for batch in map(self._labelled, rollouts) for span in spans]
        run = self._pool.map if in_threads and jobs[1:] else map
        sums, gradients = zip(*run(learn, *zip(*jobs, strict=True)), strict=True)
        add_gradients(inputs, gradients)
        if encoding:
            encoding.backward()
        return list(sums)

    def _labelled(self, rollout: Rollout) -> tuple[Rollout, Labels | None]:
        """The rollout on the device, and its expert's labels. This also updates the shaping."""
        batch, city = rollout.to(self._device), rollout.pathway
        if self._shaping:
            self._shaping[city].learn(batch)
        return batch, self._experts[city].labels(rollout) if self._experts else None

    def _losses(
        self, batch: Rollout, labels: Labels | None, features: Tensor | None = None
    ) -> dict[str, Tensor]:
        settings, shaping = self._settings, self._shaping[batch.pathway] if self._shaping else None
        outputs = self.forward(batch, features)
        reward = batch.reward[1:].clamp(-1, 1) if settings.clip_rewards else batch.reward[1:]
        discount: Tensor | float = settings.discount
        if shaping:
            shaped, discount = shaping.shaped(batch, settings.discount)
            reward = reward + shaped
        losses = impala_losses(
            outputs.logits[:-1],
            outputs.value * ~batch.terminal,
            action=batch.action[:-1],
            actor_log_prob=batch.log_prob[:-1],
            reward=reward,
            valid=~batch.first[1:],
            discount=discount,
            trace_decay=settings.trace_decay,
        )
        pathway = self._network.pathway(batch.pathway)
        if head := pathway.heading:
            heading = (batch.bearing_deg[:-1] // BIN_DEG).long() % HEADING_BINS
            losses["heading"] = label_loss(head(outputs.goal_hidden[:-1]), heading)
        if labels:
            losses |= self._experts[batch.pathway].losses(batch, labels, outputs)
        if self._auxiliary:
            losses |= self._auxiliary[batch.pathway](batch, outputs, pathway, shaping)
        if self.extra_loss:
            losses |= self.extra_loss(batch, outputs)
        return losses

    def forward(self, batch: Rollout, features: Tensor | None = None) -> Outputs:
        """Run the network over the T + 1 steps of a rollout that is on its device."""
        network, first = self._network, batch.first.clone()
        # Nothing bootstraps from a new episode's value, and a reset there would split the kernel.
        first[-1] = False
        features = self._features(batch) if features is None else features
        keep = batch.keep if network.settings.dropout else None
        inputs = batch.inputs()._replace(first=first)
        return network(features, inputs, batch.state, keep, batch.pathway)

    def _features(self, batch: Rollout) -> Tensor:
        """The encoder's features, `[T + 1, B, 256]`."""
        if self._network.descriptor:
            return self._network.encoder(batch.descriptor)
        if batch.views:
            views = torch.cat([upload(each, self._device) for each in batch.views])
            return self._network.encoder(views).unflatten(0, batch.action.shape)
        return batch.features.to(fast_dtype(self._device))


class _Encoding:
    """Encodes a rollout's views in chunks, in `pool`. With `reuse`, repeated views are skipped.

    Take a loss of `features` `[T, B, 256]` backward, then call `backward` to reach the encoder.
    """

    def __init__(
        self, encoder: nn.Module, views: Sequence[np.ndarray], pool: Executor, reuse: bool
    ) -> None:
        self._encoder, self._parameters, self._pool = encoder, trainable(encoder), pool
        if reuse:
            numbers, new = zip(*map(ViewIndex().add, views), strict=True)
            distinct, self._numbers = list(chain(*new)), torch.tensor(numbers)
        else:
            distinct = list(chain(*views))
            self._numbers = torch.arange(len(distinct)).view(len(views), -1)
        chunks = [distinct[i : i + _CHUNK_VIEWS] for i in range(0, len(distinct), _CHUNK_VIEWS)]
        self._chunks = list(pool.map(self._forward, chunks))
        self.features = torch.cat(self._chunks).detach()[self._numbers].requires_grad_()

    def backward(self) -> None:
        assert self.features.grad is not None
        each = self.features.grad.flatten(0, 1).float()
        summed = each.new_zeros(sum(map(len, self._chunks)), each.shape[1])
        summed.index_add_(0, self._numbers.flatten(), each)
        parts = self._pool.map(self._backward, self._chunks, summed.split(_CHUNK_VIEWS))
        add_gradients(self._parameters, parts)

    def _forward(self, views: list[np.ndarray]) -> Tensor:
        with autocast(torch.device("cpu")):
            return encode(self._encoder, views)

    def _backward(self, features: Tensor, gradient: Tensor) -> tuple[Tensor, ...]:
        gradient = gradient.to(features.dtype)
        return torch.autograd.grad(features, self._parameters, gradient, allow_unused=True)
