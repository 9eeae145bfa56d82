"""One gradient step on a batch of rollouts."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from citynav.agents.devices import autocast, fast_dtype, upload
from citynav.agents.networks.citynav import CityNav, Outputs
from citynav.envs.streets import BIN_DEG, HEADING_BINS
from citynav.learning.imitation.teacher import Labels, Teacher
from citynav.learning.impala.encoding import Encoding
from citynav.learning.impala.extra_loss import ExtraLoss
from citynav.learning.impala.losses import impala_losses, label_loss, read_losses, total_loss
from citynav.learning.impala.rollouts import Rollout
from citynav.learning.impala.settings import LearnerSettings
from citynav.learning.optimisers import TensorFlowRMSProp, adam, add_gradients, descend, trainable
from citynav.learning.threads import shards, thread_pool


class Learner:
    """IMPALA, with the losses of `teachers` added if there are any: one for each city.

    Steps without views leave the encoder as it is, and use the features that the actor saw.
    A pretrained encoder's perceptron learns from the actor's descriptors.
    """

    def __init__(
        self,
        network: CityNav,
        settings: LearnerSettings,
        device: torch.device,
        teachers: Sequence[Teacher] = (),
    ) -> None:
        self._network, self._settings, self._device = network, settings, device
        self._teachers, self._pool = teachers, thread_pool()
        self._costs = {
            "policy": settings.policy_cost,
            "value": settings.value_cost,
            "entropy": -settings.entropy_cost,
            "heading": settings.heading_cost,
            **(teachers[0].costs if teachers else {}),
        }
        heads = [head for teacher in teachers for head in teacher.heads]
        name, arguments = settings.extra_loss, settings.extra_loss_arguments
        self.extra_loss = ExtraLoss(name, arguments).to(device) if name else None
        parameters = trainable(network, *heads, *filter(None, [self.extra_loss]))
        self.optimiser: torch.optim.Optimizer = (
            adam(parameters)
            if settings.optimiser == "adam"
            else TensorFlowRMSProp(parameters, settings.learning_rate)
        )

    def update(self, rollouts: Sequence[Rollout], progress: float) -> dict[str, float]:
        """Learn at the rate for `progress`, from 0 to 1. Returns each loss term for one step."""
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

    def losses(self, rollout: Rollout) -> dict[str, Tensor]:
        """The terms of the loss, the plain way: in one thread, and with every view encoded."""
        return self._losses(rollout.to(self._device), self._labels(rollout))

    def _take_gradients(self, rollouts: Sequence[Rollout]) -> list[dict[str, Tensor]]:
        """Add to the parameters' gradients. Returns the sums of the terms, for each shard."""
        encoding, reuse = None, self._settings.reuse_features
        if rollouts[0].views and self._device.type == "cpu":
            views = [np.asarray(each) for each in rollouts[0].views]
            encoding = Encoding(self._network.encoder, views, self._pool, reuse)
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
        batches = [(each.to(self._device), self._labels(each)) for each in rollouts]
        jobs = [(*batch, span) for batch in batches for span in spans]
        run = self._pool.map if in_threads and jobs[1:] else map
        sums, gradients = zip(*run(learn, *zip(*jobs, strict=True)), strict=True)
        add_gradients(inputs, gradients)
        if encoding:
            encoding.backward()
        return list(sums)

    def _labels(self, rollout: Rollout) -> Labels | None:
        return self._teachers[rollout.pathway].labels(rollout) if self._teachers else None

    def _losses(
        self, batch: Rollout, labels: Labels | None, features: Tensor | None = None
    ) -> dict[str, Tensor]:
        outputs = self.forward(batch, features)
        losses = impala_losses(
            outputs.logits[:-1],
            outputs.value * ~batch.terminal,
            action=batch.action[:-1],
            actor_log_prob=batch.log_prob[:-1],
            reward=batch.reward[1:],
            valid=~batch.first[1:],
            discount=self._settings.discount,
            clip_rewards=self._settings.clip_rewards,
        )
        if head := self._network.pathway(batch.pathway).heading:
            heading = (batch.bearing_deg[:-1] // BIN_DEG).long() % HEADING_BINS
            losses["heading"] = label_loss(head(outputs.goal_hidden[:-1]), heading)
        if labels:
            drilled = outputs.features if self._network.descriptor else outputs.features.detach()
            losses |= self._teachers[batch.pathway].losses(batch, labels, outputs, drilled)
        if self.extra_loss:
            losses |= self.extra_loss(batch, outputs)
        return losses

    def forward(self, batch: Rollout, features: Tensor | None = None) -> Outputs:
        """What the network now makes of the T + 1 steps of a rollout that is on its device."""
        network, first = self._network, batch.first.clone()
        # Nothing bootstraps from a new episode's value, and a reset there would split the kernel.
        first[-1] = False
        features = self._features(batch) if features is None else features
        keep = batch.keep if network.settings.dropout else None
        inputs = batch.inputs()._replace(first=first)
        return network(features, inputs, batch.state, keep, batch.pathway)

    def _features(self, batch: Rollout) -> Tensor:
        """`[T + 1, B, 256]`."""
        if self._network.descriptor:
            return self._network.encoder(batch.descriptor)
        if batch.views:
            views = torch.cat([upload(each, self._device) for each in batch.views])
            return self._network.encoder(views).unflatten(0, batch.action.shape)
        return batch.features.to(fast_dtype(self._device))
