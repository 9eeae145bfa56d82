"""Running a network one step at a time for a batch of agents."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn
from xxhash import xxh3_128_intdigest

from citynav.agents.devices import autocast, fast_dtype, upload
from citynav.agents.network import HIDDEN, STATE_SHAPE, CityNav, Inputs, Outputs
from citynav.agents.weights import Weights
from citynav.errors import CitynavError
from citynav.perception.encoders import UserEncoder
from citynav.perception.features import DESCRIPTOR_SIZE

_SIZE_STEP = 16
_WARM_UP_CALLS = 3

Views = np.ndarray | Tensor  # a tensor if they were projected on a GPU


class PolicyOutput(NamedTuple):
    """A step's actions, with the outputs that a learner needs in order to learn from them.

    `version` is on the CPU, as is the `action` from `act`. The rest stay on the actor's device.
    """

    action: Tensor  # [B]
    log_prob: Tensor  # [B], of that action
    features: Tensor  # [B, 256], the encoder's
    state: Tensor  # [B, 4, 256], before this step
    keep: Tensor  # bool [B, 256], the dropout mask
    version: Tensor  # [B], the number of updates behind the weights
    descriptor: Tensor | None = None  # [B, 128], a pretrained encoder's, after retrieval
    advice: Tensor | None = None  # [B, 32], from a route table

    @classmethod
    def from_bytes(cls, data: bytes) -> "PolicyOutput":
        return cls(**safetensors.torch.load(data))

    def to_bytes(self) -> bytes:
        fields = {k: v.contiguous() for k, v in self._asdict().items() if v is not None}
        return safetensors.torch.save(fields)


class Policy(ABC):
    """Chooses the actions of B agents, and remembers each agent from one step to the next."""

    def __init__(self, weights: Weights, pathway: int) -> None:
        goal_sizes, board = weights.metadata["goal_sizes"], weights.board
        if not -len(goal_sizes) <= pathway < len(goal_sizes):
            raise CitynavError(f"pathway is {pathway}, of {len(goal_sizes)} in the weights")
        self.goal_size: int = goal_sizes[pathway]
        self.view_shape = (board.surroundings_size,) if board else weights.view.shape
        self._takes_descriptors = False

    @abstractmethod
    def choose(
        self, views: np.ndarray, goal: np.ndarray, reward: np.ndarray, first: np.ndarray
    ) -> np.ndarray:
        """Actions `[B]` from `views` `[B, ...]`, `goal` `[B, K]`, `reward` and `first` `[B]`."""

    def warm_up(self) -> None:
        """Take a step on blank input, since the first step is far slower than the rest."""
        views = np.zeros((1, *self.view_shape), np.uint8)
        self.choose(views, np.zeros((1, self.goal_size)), np.zeros(1), np.ones(1, bool))

    def check(self, views: np.ndarray, goal: np.ndarray, reward: np.ndarray) -> None:
        """Raise unless the inputs have the right shapes and are finite."""
        are_descriptors = self._takes_descriptors and views.dtype == np.float32
        shape = (DESCRIPTOR_SIZE,) if are_descriptors else self.view_shape
        wanted = (len(reward), *shape), (len(reward), self.goal_size)
        if (views.shape, goal.shape) != wanted:
            raise CitynavError(f"views and goals are {(views.shape, goal.shape)}, not {wanted}")
        if not (np.isfinite(goal).all() and np.isfinite(reward).all()):
            raise CitynavError("a goal or a reward is not finite")
        if are_descriptors and not np.isfinite(views).all():
            raise CitynavError("a descriptor is not finite")


class Actor(Policy):
    """Samples actions from a network. Dropout applies if `training`."""

    outputs: Outputs  # of the latest step

    def __init__(
        self, weights: Weights, device: torch.device, seed: int, training: bool, pathway: int = -1
    ) -> None:
        super().__init__(weights, pathway)
        self._device, self._pathway = device, pathway
        self._network = weights.build_network().to(device)
        self._takes_descriptors = self._network.descriptor is not None
        encoder = self._network.requires_grad_(False).encoder.eval()
        # Round the weights once. A user's layers may need float32, so autocast handles those.
        kept = set(encoder.parameters()) if isinstance(encoder, UserEncoder) else set()
        for parameter in set(self._network.parameters()) - kept:
            parameter.data = parameter.data.to(fast_dtype(device))
        self._dropout = self._network.settings.dropout if training else 0.0
        reuses = weights.metadata.get("reuse_features") and device.type == "cpu"
        cannot_cache = weights.board or self._takes_descriptors or self._network.held_by_user
        self._cache = FeatureCache(encoder) if reuses and not cannot_cache else None
        self._cuda_graph: CudaGraph | None = None
        self._generator = torch.Generator(device).manual_seed(seed)
        self._version = weights.metadata["version"]
        self._state = torch.zeros(0)
        self._last_action = torch.zeros(0)

    def load(self, weights: Weights) -> None:
        version = int(weights.metadata["version"])
        weights.copy_into(self._network)
        if self._cache:
            self._cache.clear()
        self._version = version

    def unrounded(self, weights: Weights) -> CityNav:
        """Hand the acting network to a user, with the float32 `weights` and with gradients."""
        weights.copy_into(self._network.float())
        self._network.held_by_user, self._cache = True, None
        return self._network.requires_grad_(True)

    def choose(
        self, views: np.ndarray, goal: np.ndarray, reward: np.ndarray, first: np.ndarray
    ) -> np.ndarray:
        return self.act(views, goal, reward, first).action.numpy()

    def act(
        self, views: Views, goal: np.ndarray, reward: np.ndarray, first: np.ndarray
    ) -> PolicyOutput:
        """Choose actions as `choose` does, and also return all that a learner needs.

        With a pretrained encoder, `views` may be their float32 descriptors `[B, 128]`.
        """
        arrays = views, np.asarray(goal, np.float32), np.asarray(reward, np.float32), first
        before = self._state, self._last_action
        output = self.act_on_device(*(upload(each, self._device) for each in arrays))
        if output.log_prob.isnan().any():
            self._state, self._last_action = before
            raise CitynavError("the policy gives NaN: its input or its weights are not finite")
        return output._replace(action=output.action.cpu())

    @torch.no_grad()
    def act_on_device(
        self, views: Tensor, goal: Tensor, reward: Tensor, first: Tensor
    ) -> PolicyOutput:
        """As `act`, but it never waits for the device, so the learner must find any NaN."""
        agents, device = len(views), self._device
        if len(self._state) != agents:
            self._state = torch.zeros(agents, *STATE_SHAPE, dtype=fast_dtype(device), device=device)
            self._last_action = torch.zeros(agents, dtype=torch.int64, device=device)
        keep = torch.ones(agents, HIDDEN, dtype=torch.bool, device=device)
        if self._dropout:
            keep = torch.rand(keep.shape, generator=self._generator, device=device) >= self._dropout
        inputs = views, goal, reward, first, self._last_action, self._state, keep
        rest = self._step_function(inputs)(*inputs)
        self.outputs = Outputs(*rest[: len(Outputs._fields)])
        log_probs = self.outputs.logits[0].log_softmax(-1)
        # This is how `multinomial` samples, without its check, which would wait for the device.
        race = torch.empty_like(log_probs).exponential_(generator=self._generator)
        action = (log_probs.exp() / race).argmax(dim=1, keepdim=True)
        policy_output = PolicyOutput(
            action[:, 0],
            log_probs.gather(1, action)[:, 0],
            self.outputs.features[0],
            self._state,
            keep,
            torch.full((agents,), self._version),
            *rest[len(Outputs._fields) :],
        )
        self._state, self._last_action = self.outputs.state, action[:, 0]
        return policy_output

    def _step_function(self, inputs: Sequence[Tensor]) -> Callable[..., Sequence[Tensor]]:
        """Return `_forward`, captured as a CUDA graph unless that would skip a user's Python."""
        if self._device.type != "cuda" or self._network.runs_user_code:
            return self._forward
        if not (self._cuda_graph and self._cuda_graph.fits(inputs)):
            self._cuda_graph = CudaGraph(self._forward, inputs)
        return self._cuda_graph

    def _forward(
        self,
        views: Tensor,
        goal: Tensor,
        reward: Tensor,
        first: Tensor,
        last_action: Tensor,
        state: Tensor,
        keep: Tensor,
    ) -> Sequence[Tensor]:
        """The network's outputs, and then the descriptors and the advice, if there are any."""
        with autocast(self._device):
            retrieval = self._network.retrieve(views, goal, self._pathway)
            seen, advice = retrieval or (views, None)
            features = self._cache(seen.numpy()) if self._cache else self._network.encoder(seen)
            inputs = Inputs.of_step(goal, last_action, reward, first, advice)
            mask = keep[None] if self._dropout else None
            outputs = self._network(features[None], inputs, state, mask, self._pathway)
            return *outputs, *(each for each in retrieval or () if each is not None)


class ViewIndex:
    """Numbers views by their contents, in the order in which they first come."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, views: np.ndarray) -> tuple[list[int], list[np.ndarray]]:
        """Return the number of each of `views` `[B, ...]`, and the views that are new."""
        numbers, new = [], []
        for view in np.ascontiguousarray(views):
            count = len(self._numbers)
            numbers.append(self._numbers.setdefault(xxh3_128_intdigest(view.data), count))
            if numbers[-1] == count:
                new.append(view)
        return numbers, new


def encode(encoder: nn.Module, views: Sequence[np.ndarray]) -> Tensor:
    """Features `[N, 256]`. The batch is padded, since each new size has its kernels compiled."""
    padded = np.stack([*views, *[views[0]] * (-len(views) % _SIZE_STEP)])
    return encoder(torch.from_numpy(padded))[: len(views)]


class FeatureCache:
    """Wraps an encoder on the CPU, and encodes each view once. Clear it when the weights change."""

    def __init__(self, encoder: nn.Module, capacity: int = 2**15) -> None:
        self._encoder, self._capacity = encoder, capacity
        self._index = ViewIndex()
        self._features: Tensor | None = None

    def clear(self) -> None:
        self._index = ViewIndex()

    def __call__(self, views: np.ndarray) -> Tensor:
        """Features `[B, 256]` of `views` `[B, ...]`."""
        if len(self._index) + len(views) > self._capacity:
            self.clear()
        numbers, new = self._index.add(views)
        if new:
            features = encode(self._encoder, new)
            if self._features is None:
                self._features = features.new_empty(self._capacity, features.shape[1])
            self._features[len(self._index) - len(new) : len(self._index)] = features
        assert self._features is not None
        return self._features.index_select(0, torch.tensor(numbers))


class CudaGraph:
    """Replays `function` for tensors shaped like `examples`. It must not branch on their values.

    A replay sees changes that are made in place to the weights that it reads.
    """

    def __init__(
        self, function: Callable[..., Sequence[Tensor]], examples: Sequence[Tensor]
    ) -> None:
        self._inputs = [example.clone() for example in examples]
        # Libraries choose kernels and allocate workspaces at first use, which cannot be captured.
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(_WARM_UP_CALLS):
                function(*self._inputs)
        torch.cuda.current_stream().wait_stream(side)
        self._graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graph, stream=side, capture_error_mode="thread_local"):
            self._outputs = function(*self._inputs)

    def fits(self, inputs: Sequence[Tensor]) -> bool:
        """Whether the dtypes and shapes match. Otherwise a replay would silently cast them."""
        pairs = zip(self._inputs, inputs, strict=True)
        return all((old.dtype, old.shape) == (new.dtype, new.shape) for old, new in pairs)

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        for captured, tensor in zip(self._inputs, inputs, strict=True):
            captured.copy_(tensor)
        self._graph.replay()
        return [output.clone() for output in self._outputs]
