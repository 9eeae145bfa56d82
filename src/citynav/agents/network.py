"""The paper's agents: an encoder, a goal pathway for each city, and a policy pathway."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Literal, NamedTuple, cast

import torch
from pydantic import Field, field_validator
from torch import Tensor, nn
from torch.nn import functional

from citynav.agents.route_table import TURN_SECTORS, RouteTable
from citynav.city.projection import PAPER_VIEW, ViewSettings
from citynav.envs.grid import Board
from citynav.envs.world import ACTIONS, HEADING_BINS
from citynav.errors import CitynavError
from citynav.perception.descriptors import Descriptor
from citynav.perception.encoders import (
    PERCEPTRON_WIDTH,
    PRETRAINED,
    BlindEncoder,
    Encoder,
    PretrainedEncoder,
    UserEncoder,
    build_encoder,
    working_dtype,
)
from citynav.perception.retrieval import ViewMemory
from citynav.settings import Settings
from citynav.user_classes import checked_arguments, checked_name

HIDDEN = 256
_BOTTLENECK = 64
_PAST = ACTIONS + 1  # the last action and the last reward
_ADVICE_GAIN = 16.0  # to be heard beside 256 features
STATE_SHAPE = (4, HIDDEN)  # hidden and cell of the goal LSTM, then of the policy LSTM


class NetworkSettings(Settings):
    architecture: Literal["citynav", "goalnav"] = "citynav"
    """`citynav` has a goal LSTM for each city; `goalnav` has one LSTM in all."""
    encoder: str = "paper"
    """`paper`, `resnet18`, `dinov2`, `dinov2_vlad`, `auto`, or your own MODULE:CLASS."""
    encoder_arguments: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments of your own encoder."""
    perceptron_width: int = Field(default=PERCEPTRON_WIDTH, ge=16, le=8192)
    """Hidden units of the perceptron that follows a pretrained encoder."""
    retrieval: bool = True
    """Whether each descriptor is replaced by a blend of the most similar training views."""
    route_table: bool = False
    """Whether a run from an earlier release has a route table. New runs cannot."""
    reward_input: bool = True
    """Whether the last reward is an input of the agent, as in the paper."""
    goal_action: bool = False
    """Whether the last action is an input of the goal LSTM, so it can follow turns."""
    skip: bool = True
    """Whether the policy LSTM reads the encoder too, and not only the goal pathway."""
    heading: bool = True
    """Whether the goal LSTM has a head that learns to predict the heading."""
    vision: bool = True
    """Whether the agent sees. If not, its features are all zero."""
    dropout: float = Field(default=0.5, ge=0, lt=1)
    """Share of the goal LSTM's output dropped before the bottleneck, in training."""
    normalise: bool = False
    """Whether to centre the pixels, layer-normalise the features and whiten the goal code."""

    @field_validator("encoder", mode="before")
    @classmethod
    def _named(cls, name: Any) -> Any:
        return checked_name("network.encoder", name, "paper", *PRETRAINED)

    @field_validator("encoder_arguments")
    @classmethod
    def _storable(cls, arguments: Any) -> Any:
        return checked_arguments("network.encoder_arguments", arguments)


class Inputs(NamedTuple):
    """The network's inputs besides the view. Each field leads with `[T, B]`."""

    goal: Tensor  # [T, B, K]
    last_action: Tensor
    last_reward: Tensor
    first: Tensor  # an episode starts: forget the state, the last action and the last reward
    advice: Tensor | None = None  # [T, B, 32], from `CityNav.retrieve`, if there is a route table

    @classmethod
    def of_step(cls, *fields: Tensor | None) -> "Inputs":
        """Build the inputs of a single step from fields that lead with `[B]`."""
        return cls(*(each[None] for each in fields if each is not None))

    def past(self) -> Tensor:
        """The last action, one-hot, and the last reward: `[T, B, 6]`."""
        action = functional.one_hot(self.last_action, ACTIONS)
        past = torch.cat([action, self.last_reward.clamp(-1, 1)[..., None]], -1)
        return past * ~self.first[..., None]


class Retrieval(NamedTuple):
    """The output of a pretrained encoder's frozen layers for B views."""

    descriptor: Tensor  # [B, 128], after retrieval; the encoder's perceptron reads it
    advice: Tensor | None  # [B, 32], the route table's


class Outputs(NamedTuple):
    """The network's outputs for T steps of B agents."""

    logits: Tensor  # float32 [T, B, 5]
    value: Tensor  # float32 [T, B]
    goal_hidden: Tensor  # [T, B, 256], which the heading head reads
    message: Tensor  # [T, B, message_size], from the goal pathway to the policy
    state: Tensor  # [B, 4, 256], after the last step
    features: Tensor  # [T, B, F], the encoder's


class GoalPathway(nn.Module):
    """The layers that belong to one city. In GoalNav their LSTM is the policy's as well."""

    code_mean: Tensor
    code_whitening: Tensor

    def __init__(self, features: int, goal_size: int, settings: NetworkSettings) -> None:
        super().__init__()
        alone = settings.architecture == "goalnav"
        self.past_size = _PAST if alone else settings.goal_action * ACTIONS
        self.register_buffer("code_mean", torch.zeros(goal_size))
        self.register_buffer("code_whitening", torch.eye(goal_size))
        self.advice_size = settings.route_table * TURN_SECTORS
        self.lstm = nn.LSTM(features + goal_size + self.past_size + self.advice_size, HIDDEN)
        self.narrowing = None if alone else nn.Linear(HIDDEN, _BOTTLENECK)
        self.dropout = settings.dropout
        self.heading = decoder(HEADING_BINS) if settings.heading else None

    def forward(
        self, features: Tensor, inputs: Inputs, past: Tensor, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The LSTM's outputs `[T, B, 256]` and last state, from `inputs.past()` and `state`."""
        parts = [features, self.whiten(inputs.goal).to(features.dtype)]
        if self.past_size:
            parts.append(past[..., : self.past_size].to(features.dtype))
        if self.advice_size:
            if inputs.advice is None:
                raise CitynavError("this network has a route table: give it `retrieve`'s advice")
            parts.append(_ADVICE_GAIN * inputs.advice.to(features.dtype))
        return unroll_lstm(self.lstm, torch.cat(parts, -1), state, inputs.first)

    def bottleneck(self, hidden: Tensor, keep: Tensor | None = None) -> Tensor:
        """The message `[..., 64]` to the policy. `keep` `[..., 256]` is a dropout mask."""
        if self.narrowing is None:
            return hidden
        hidden = hidden.tanh()
        if keep is not None:
            hidden = hidden * keep / (1 - self.dropout)
        return self.narrowing(hidden).tanh()

    def first_step(self, features: Tensor, goals: Tensor, asked: Tensor) -> Tensor:
        """The LSTM's output `[B, G, 256]` after one step from a zero state, for G goals a view.

        `features` is `[B, 256]`, and `asked` `[B, G]` picks rows of the codes `goals` `[P, K]`.
        The gates are sums of a view's term and a goal's, so each term is computed only once.
        """
        input_weight, _, input_bias, hidden_bias = self.lstm.parameters()
        weights, biases = input_weight.chunk(4), (input_bias + hidden_bias).chunk(4)
        goals, gates = self.whiten(goals), []
        for gate in (0, 2, 3):  # the forget gate has nothing to forget
            ends = [features.shape[-1], features.shape[-1] + goals.shape[-1]]
            of_view, of_goal, _ = weights[gate].tensor_split(ends, dim=1)
            view_term = functional.linear(features, of_view, biases[gate])
            goal_term = functional.embedding(asked, functional.linear(goals, of_goal))
            gates.append(goal_term.add_(view_term[:, None]))
        input_gate, candidate, output_gate = gates
        return output_gate.sigmoid_() * (input_gate.sigmoid_() * candidate.tanh_()).tanh_()

    @torch.no_grad()
    def start_forgetful(self) -> None:
        """Weaken the untrained memory, so that what `first_step` learns holds at every step."""
        _, hidden_weight, input_bias, _ = self.lstm.parameters()
        hidden_weight.mul_(0.1)
        input_bias.chunk(4)[1].sub_(1)

    def fit_whitening(self, codes: Tensor) -> None:
        """Fit `whiten` to a city's goal `codes` `[N, K]`, which are nearly alike without it."""
        if (codes == codes[0]).all():
            return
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
    """The network, with a pathway for each of `goal_sizes`. With a `board` it sees GridWorld."""

    def __init__(
        self,
        goal_sizes: Sequence[int],
        settings: NetworkSettings,
        board: Board | None = None,
        view: ViewSettings = PAPER_VIEW,
    ) -> None:
        super().__init__()
        self.goal_sizes, self.settings, self.board = list(goal_sizes), settings, board
        self.view = view
        self.encoder = _encoder(settings, board, view)
        # Once a user holds it, they may change it or hook into it between any two steps.
        self.held_by_user = False
        features = self.encoder.out_features
        self.pathways = nn.ModuleList(GoalPathway(features, size, settings) for size in goal_sizes)
        self.route_tables = nn.ModuleList()
        self.lstm, self.message_size = None, HIDDEN
        if settings.architecture == "citynav":
            self.lstm = nn.LSTM(_BOTTLENECK + settings.skip * features + _PAST, HIDDEN)
            self.message_size = _BOTTLENECK
        self.policy = nn.Linear(HIDDEN, ACTIONS)
        self.value = nn.Linear(HIDDEN, 1)

    @property
    def view_shape(self) -> tuple[int, ...]:
        return self.encoder.view_shape

    @property
    def runs_user_code(self) -> bool:
        return self.held_by_user or isinstance(self.encoder, UserEncoder)

    @property
    def descriptor(self) -> Descriptor | None:
        """The frozen part of a pretrained encoder."""
        return self.encoder.descriptor if isinstance(self.encoder, PretrainedEncoder) else None

    def remember(self, memories: Iterable[ViewMemory], tables: Iterable[RouteTable] = ()) -> None:
        """Add the stored views and route tables of further cities, if the encoder is pretrained."""
        if isinstance(self.encoder, PretrainedEncoder):
            self.encoder.memories.extend(memories)
            self.route_tables.extend(tables)
            for memory, table in zip(self.encoder.memories, self.route_tables, strict=False):
                if len(cast(RouteTable, table).view_ways) != len(cast(ViewMemory, memory).vectors):
                    raise ValueError("its route table does not fit its memory")

    def retrieve(self, seen: Tensor, goal: Tensor, pathway: int = -1) -> Retrieval | None:
        """Run retrieval on B views, or their descriptors, in that pathway's city.

        `goal` `[B, K]` is for a route table. Without a pretrained encoder the result is None.
        """
        if not isinstance(self.encoder, PretrainedEncoder):
            return None
        blend, retrieved = self.encoder.retrieve(seen, pathway)
        table = self.route_table(pathway)
        return Retrieval(blend, table(retrieved, goal) if table and retrieved else None)

    def pathway(self, index: int) -> GoalPathway:
        return cast(GoalPathway, self.pathways[index])

    def route_table(self, pathway: int) -> RouteTable | None:
        return cast(RouteTable, self.route_tables[pathway]) if self.route_tables else None

    def forward(
        self,
        features: Tensor,
        inputs: Inputs,
        state: Tensor,
        keep: Tensor | None = None,
        pathway: int = -1,
    ) -> Outputs:
        """Unroll from `state` `[B, 4, 256]` over the encoder's `features` `[T, B, 256]`.

        Dropout applies only through `keep` `[T, B, 256]`, so a learner can use its actor's mask.
        """
        local = self.pathway(pathway)
        inputs = inputs._replace(last_reward=inputs.last_reward * self.settings.reward_input)
        past = inputs.past().to(features.dtype)
        goal_hidden, goal_state = local(features, inputs, past, state[:, :2])
        message = local.bottleneck(goal_hidden, keep)
        hidden, policy_state = message, torch.zeros_like(goal_state)
        if self.lstm:
            parts = [message, features, past] if self.settings.skip else [message, past]
            joined = torch.cat(parts, -1)
            hidden, policy_state = unroll_lstm(self.lstm, joined, state[:, 2:], inputs.first)
        return Outputs(
            self.policy(hidden).float(),
            self.value(hidden).float().squeeze(-1),
            goal_hidden,
            message,
            torch.cat([goal_state, policy_state], 1),
            features,
        )


def decoder(classes: int) -> nn.Module:
    """Build the paper's decoder of a goal LSTM's output, for the heading and for the probes."""
    return nn.Sequential(nn.Linear(HIDDEN, 128), nn.ReLU(), nn.Linear(128, classes))


def unroll_lstm(lstm: nn.LSTM, x: Tensor, state: Tensor, first: Tensor) -> tuple[Tensor, Tensor]:
    """Run over `x` `[T, B, F]` from `state` `[B, 2, H]`, zeroing it before each `first` `[T, B]`.

    The fused kernel cannot reset, so it runs once for each stretch in which no episode starts.
    """
    if len(x) == 1:
        return _step_lstm(lstm, x[0], state.to(x.dtype) * ~first[0, :, None, None])
    starts = (first[1:].any(dim=1).nonzero()[:, 0] + 1).tolist()
    if x.is_cuda and torch.is_autocast_enabled("cuda"):
        # Autocast can run cuDNN's LSTM in float16, where small gradients would round to zero.
        with torch.autocast("cuda", enabled=False):
            output, last = _run_lstm(lstm, x.float(), state, first, starts)
        return output.to(x.dtype), last.to(x.dtype)
    return _run_lstm(lstm, x, state, first, starts)


def _run_lstm(
    lstm: nn.LSTM, x: Tensor, state: Tensor, first: Tensor, starts: list[int]
) -> tuple[Tensor, Tensor]:
    hidden, cell = state.to(x.dtype).transpose(0, 1).contiguous().split(1)
    outputs = []
    for start, stop in pairwise([0, *starts, len(x)]):
        carried = ~first[start, None, :, None]
        output, (hidden, cell) = lstm(x[start:stop], (hidden * carried, cell * carried))
        outputs.append(output)
    return torch.cat(outputs), torch.stack([hidden[0], cell[0]], 1)


def _step_lstm(lstm: nn.LSTM, x: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """One step, without the fused kernel, which would repack its weights at every call."""
    hidden, cell = torch.lstm_cell(x, state.unbind(1), *lstm.parameters())
    return hidden[None], torch.stack([hidden, cell], 1)


def _encoder(settings: NetworkSettings, board: Board | None, view: ViewSettings) -> Encoder:
    if not settings.vision:
        return BlindEncoder((board.surroundings_size,) if board else view.shape)
    if board:
        return _GridEncoder(board)
    width, arguments = settings.perceptron_width, settings.encoder_arguments
    return build_encoder(
        settings.encoder, view.shape, settings.normalise, width, arguments, settings.retrieval
    )


class _GridEncoder(Encoder):
    """Encodes a board's state. Each number is one-hot, since cell codes have no order."""

    def __init__(self, board: Board) -> None:
        super().__init__((board.surroundings_size,))
        self._values = board.surroundings_values
        self.linear = nn.Linear(board.surroundings_size * len(self._values), self.out_features)

    def forward(self, surroundings: Tensor) -> Tensor:
        """Features `[B, 256]` of whole numbers `[B, S]`."""
        values = torch.arange(self._values.start, self._values.stop, device=surroundings.device)
        one_hot = (surroundings[..., None] == values).flatten(1)
        return self.linear(one_hot.to(working_dtype(surroundings))).relu()
