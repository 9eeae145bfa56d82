"""CityNav: a convolutional encoder, a goal pathway and a policy pathway."""

from itertools import pairwise
from typing import NamedTuple

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from citynav.envs.streets import ACTIONS, HEADING_BINS
from citynav.settings import Settings

FEATURES = 256
HIDDEN = 256
BOTTLENECK = 64
STATE_SHAPE = (4, HIDDEN)  # hidden and cell of the goal LSTM, then of the policy LSTM


class NetworkSettings(Settings):
    dropout: float = Field(default=0.5, ge=0, lt=1)
    """Share of the goal LSTM's output dropped before the bottleneck, in training."""
    normalise: bool = False
    """Centre the pixels, layer-normalise the features and whiten the goal code."""


class Inputs(NamedTuple):
    """All that the agent is told besides its view. Each field leads with `[T, B]`."""

    goal: Tensor  # [T, B, K]
    last_action: Tensor
    last_reward: Tensor
    first: Tensor  # an episode starts: forget the state, the last action and the last reward


class Outputs(NamedTuple):
    logits: Tensor  # float32 [T, B, 5]
    value: Tensor  # float32 [T, B]
    goal_hidden: Tensor  # [T, B, 256], which the heading head reads
    message: Tensor  # [T, B, 64], from the goal pathway to the policy
    state: Tensor  # [B, 4, 256], after the last step


class Encoder(nn.Module):
    def __init__(self, normalise: bool) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 16, kernel_size=8, stride=4)
        self.conv2 = nn.Conv2d(16, 32, kernel_size=4, stride=2)
        self.linear = nn.Linear(9 * 9 * 32, FEATURES)
        self.normalise = normalise

    def forward(self, views: Tensor) -> Tensor:
        """Features `[B, 256]` of uint8 views `[B, 84, 84, 3]`."""
        kind = views.device.type
        autocast = torch.is_autocast_enabled(kind)
        pixels = views.to(torch.get_autocast_dtype(kind) if autocast else self.conv1.weight.dtype)
        if self.normalise:
            pixels -= 128
        # Scaling the weights in place of the pixels saves a pass over the batch.
        scale = 1 / 64 if self.normalise else 1 / 255
        maps = _folded_conv(pixels, self.conv1, scale).relu_()
        maps = _folded_conv(maps, self.conv2).relu_()
        features = self.linear(maps.flatten(1))
        if self.normalise:
            features = functional.layer_norm(features, (FEATURES,))
        return features.relu()


def _folded_conv(maps: Tensor, conv: nn.Conv2d, scale: float = 1.0) -> Tensor:
    """`conv` over channels-last `maps` `[B, H, W, C]`, giving `[B, H', W', C']`.

    Each stride's worth of neighbours is read as channels: the same sums, in a faster kernel.
    """
    stride = conv.stride[1]

    def fold(images: Tensor) -> Tensor:
        return images.unflatten(2, (-1, stride)).flatten(3).permute(0, 3, 1, 2)

    weight = fold(conv.weight.permute(0, 2, 3, 1) * scale)
    return functional.conv2d(fold(maps), weight, conv.bias, (stride, 1)).permute(0, 2, 3, 1)


class GoalPathway(nn.Module):
    """All that is particular to one city."""

    code_mean: Tensor
    code_whitening: Tensor

    def __init__(self, goal_size: int, dropout: float) -> None:
        super().__init__()
        self.register_buffer("code_mean", torch.zeros(goal_size))
        self.register_buffer("code_whitening", torch.eye(goal_size))
        self.lstm = nn.LSTM(FEATURES + goal_size, HIDDEN)
        self.narrowing = nn.Linear(HIDDEN, BOTTLENECK)
        self.dropout = dropout
        self.heading = nn.Sequential(
            nn.Linear(HIDDEN, 128), nn.ReLU(), nn.Linear(128, HEADING_BINS)
        )

    def bottleneck(self, hidden: Tensor, keep: Tensor | None = None) -> Tensor:
        """The message `[..., 64]` to the policy. `keep` `[..., 256]` is a dropout mask."""
        hidden = hidden.tanh()
        if keep is not None:
            hidden = hidden * keep / (1 - self.dropout)
        return self.narrowing(hidden).tanh()

    def first_glance(self, features: Tensor, goals: Tensor) -> Tensor:
        """The LSTM's first output `[B, G, 256]` for `features` `[B, 256]` and `goals` `[B, G, K]`.

        From a zero state the two only add up in the gates, so one view's product serves G goals.
        """
        input_weight, _, input_bias, hidden_bias = self.lstm.parameters()
        weights, biases = input_weight.chunk(4), (input_bias + hidden_bias).chunk(4)
        goals, gates = self.whiten(goals), []
        for gate in (0, 2, 3):  # the forget gate has nothing to forget
            of_view, of_goal = weights[gate].split([FEATURES, goals.shape[-1]], dim=1)
            view_term = functional.linear(features, of_view, biases[gate])
            gates.append(view_term[:, None] + functional.linear(goals, of_goal))
        admit, candidate, emit = gates
        return emit.sigmoid_() * (admit.sigmoid_() * candidate.tanh_()).tanh_()

    @torch.no_grad()
    def start_forgetful(self) -> None:
        """Weaken the untrained memory, so that what `first_glance` learns holds at every step."""
        _, hidden_weight, input_bias, _ = self.lstm.parameters()
        hidden_weight.mul_(0.1)
        input_bias.chunk(4)[1].sub_(1)

    def fit_whitening(self, codes: Tensor) -> None:
        """Make goal codes like `codes` `[N, K]` differ: raw, they are nearly all alike."""
        variance, axes = torch.linalg.eigh(torch.cov(codes.double().T))
        # A partial whitening: nearby goals stay alike, and rare directions are not blown up.
        gain = (variance.clamp(min=0) + 1e-4 * variance.max()) ** -0.35
        gain *= (len(gain) / (variance * gain**2).sum()).sqrt()
        self.code_mean.copy_(codes.mean(dim=0))
        self.code_whitening.copy_(axes * gain @ axes.T)

    def whiten(self, goal: Tensor) -> Tensor:
        # In bfloat16 the differences between codes would be lost in rounding.
        with torch.autocast(goal.device.type, enabled=False):
            return (goal - self.code_mean) @ self.code_whitening


class CityNav(nn.Module):
    def __init__(self, goal_size: int, settings: NetworkSettings) -> None:
        super().__init__()
        self.goal_size = goal_size
        self.settings = settings
        self.encoder = Encoder(settings.normalise)
        self.pathway = GoalPathway(goal_size, settings.dropout)
        self.lstm = nn.LSTM(BOTTLENECK + FEATURES + ACTIONS + 1, HIDDEN)
        self.policy = nn.Linear(HIDDEN, ACTIONS)
        self.value = nn.Linear(HIDDEN, 1)
        self.encoder.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(
        self, features: Tensor, inputs: Inputs, state: Tensor, keep: Tensor | None = None
    ) -> Outputs:
        """Unroll from `state` `[B, 4, 256]` over the encoder's `features` `[T, B, 256]`.

        Dropout applies only through `keep` `[T, B, 256]`, so a learner can use its actor's mask.
        """
        goal = self.pathway.whiten(inputs.goal).to(features.dtype)
        goal_hidden, goal_state = unroll_lstm(
            self.pathway.lstm, torch.cat([features, goal], -1), state[:, :2], inputs.first
        )
        action = functional.one_hot(inputs.last_action, ACTIONS)
        past = torch.cat([action, inputs.last_reward.clamp(-1, 1)[..., None]], -1)
        past = (past * ~inputs.first[..., None]).to(features.dtype)
        message = self.pathway.bottleneck(goal_hidden, keep)
        joined = torch.cat([message, features, past], -1)
        hidden, policy_state = unroll_lstm(self.lstm, joined, state[:, 2:], inputs.first)
        return Outputs(
            self.policy(hidden).float(),
            self.value(hidden).float().squeeze(-1),
            goal_hidden,
            message,
            torch.cat([goal_state, policy_state], 1),
        )


def unroll_lstm(lstm: nn.LSTM, x: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Run over `x` `[T, B, F]` from `state` `[B, 2, H]`, zeroing it before each `first` `[T, B]`.

    The fused kernel cannot reset, so it runs once for each stretch in which no episode starts.
    """
    starts = (first[1:].any(dim=1).nonzero()[:, 0] + 1).tolist() if len(x) > 1 else []
    hidden, cell = state.to(x.dtype).transpose(0, 1).contiguous().split(1)
    outputs = []
    for start, stop in pairwise([0, *starts, len(x)]):
        carried = ~first[start, None, :, None]
        output, (hidden, cell) = lstm(x[start:stop], (hidden * carried, cell * carried))
        outputs.append(output)
    return torch.cat(outputs), torch.stack([hidden[0], cell[0]], 1)
