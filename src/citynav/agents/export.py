"""One step of an agent as an ONNX model."""

import json
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from citynav.agents.network import STATE_SHAPE, CityNav, Inputs

_INPUTS = ("view", "goal", "last_action", "last_reward", "first", "state")
_OUTPUTS = ("logits", "value", "next_state")


class _Step(nn.Module):
    def __init__(self, network: CityNav, pathway: int) -> None:
        super().__init__()
        self.network, self.pathway = network, pathway

    def forward(
        self,
        view: Tensor,
        goal: Tensor,
        last_action: Tensor,
        last_reward: Tensor,
        first: Tensor,
        state: Tensor,
    ) -> tuple[Tensor, Tensor, Tensor]:
        seen, advice = self.network.retrieve(view, goal, self.pathway) or (view, None)
        inputs = Inputs.of_step(goal, last_action, last_reward, first, advice)
        features = self.network.encoder(seen)[None]
        outputs = self.network(features, inputs, state, None, self.pathway)
        return outputs.logits[0], outputs.value[0], outputs.state


def to_onnx(network: CityNav, pathway: int, metadata: Mapping[str, object]) -> bytes:
    """A float32 model for a batch of any size, with the values of `metadata` stored as JSON."""
    batch, board = 2, network.board
    example = (
        torch.zeros(batch, board.surroundings_size, dtype=torch.int64)
        if board
        else torch.zeros(batch, *network.view_shape, dtype=torch.uint8),
        torch.zeros(batch, network.goal_sizes[pathway]),
        torch.zeros(batch, dtype=torch.int64),
        torch.zeros(batch),
        torch.zeros(batch, dtype=torch.bool),
        torch.zeros(batch, *STATE_SHAPE),
    )
    # The exporter's warnings are about its own workings.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _Step(network, pathway).eval(),
            example,
            input_names=_INPUTS,
            output_names=_OUTPUTS,
            dynamic_shapes=[{0: "batch"}] * len(example),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update({key: json.dumps(value) for key, value in metadata.items()})
    return program.model_proto.SerializeToString()
