"""The survey under a pretrained encoder: routes are learned on places, and not on views."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import zip_longest
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from citynav.agents.devices import upload
from citynav.agents.networks.citynav import CityNav
from citynav.city.store import City
from citynav.envs.roaming import Terrain
from citynav.envs.tasks.runner import TaskRunner
from citynav.envs.tasks.task import TaskSettings
from citynav.learning.imitation.drill import Questions
from citynav.learning.imitation.place_coder import PlaceCoder
from citynav.learning.imitation.poses import PoseSampler, Standpoints
from citynav.learning.imitation.survey import Shard, Survey, SurveySettings, warm_then_cool
from citynav.learning.imitation.teacher import Teacher
from citynav.learning.optimisers import trainable
from citynav.learning.soap import Soap
from citynav.perception.encoders import PretrainedEncoder
from citynav.perception.features import quantise
from citynav.perception.training_views import TrainingViews
from citynav.perception.view_memory import ViewMemory

_STREET_DIFFICULTY = 0.1
_PLACES_SHARE = 0.75  # of the survey
_COSTS = {"drill": 1.0, "teacher": 0.5}
_STORED_AT_ONCE = 2048


class _Ground(NamedTuple):
    teacher: Teacher
    sampler: PoseSampler
    coder: PlaceCoder
    memory: ViewMemory
    views: TrainingViews | None  # not once agents drive


class PlaceSurvey(Survey):
    """First a `PlaceCoder` stands in for the encoder's memory, while the goal pathway is drilled.

    Its code of each training view then becomes that view's value in the memory. From there on the
    drill is of what the memory recalls on bad days, and the policy learns its first step.
    """

    def __init__(
        self,
        network: CityNav,
        teachers: Sequence[Teacher],
        cities: Sequence[City],
        task: TaskSettings,
        settings: SurveySettings,
        seed: int,
        terrains: Sequence[Terrain] = (),
        views: Sequence[TrainingViews] = (),
    ) -> None:
        super().__init__(network.policy.weight.device)
        self._network, self._is_stored = network, False
        memories = cast(PretrainedEncoder, network.encoder).memories
        self._settings, self._rng = settings, np.random.default_rng(seed)
        self._batch_views = settings.batch_for(max(len(city.graph) for city in cities))
        self._grounds: list[_Ground] = []
        each_city = zip_longest(cities, teachers, terrains, views)
        for pathway, (city, teacher, terrain, seen) in enumerate(each_city, -len(cities)):
            sampler = PoseSampler(
                city, task, terrain, seen.seen if seen else None, _STREET_DIFFICULTY
            )
            code = TaskRunner(city, task).goal_code
            coder = PlaceCoder(city.graph, code, network.pathway(pathway)).to(self._device)
            memory = cast(ViewMemory, memories[pathway])
            self._grounds.append(_Ground(teacher, sampler, coder, memory, seen))
        self.head = nn.ModuleList(ground.coder for ground in self._grounds)
        heads = [head for teacher in teachers for head in teacher.heads]
        tables = [ground.coder.table for ground in self._grounds]
        self.optimiser = Soap(trainable(network, self.head, *heads), tables)

    def update(self, progress: float, seen: int, pool: Executor) -> tuple[int, dict[str, float]]:
        if progress >= _PLACES_SHARE:
            self.finish()
        learning_rate = self._settings.learning_rate * warm_then_cool(progress)
        return self._step(self._draw, learning_rate, pool)

    def finish(self) -> None:
        if not self._is_stored:
            for ground in self._grounds:
                _store_codes(ground)
            self._is_stored, self._drawn = True, []

    def _draw(self) -> list[Shard]:
        return [self._shard(ground) for ground in self._grounds for _ in range(self._parts)]

    def _shard(self, ground: _Ground) -> Shard:
        poses = ground.sampler.draw(self._batch_views // self._parts, self._rng)
        questions = ground.teacher.drill.ask(poses.node, poses.bearing_deg, poses.ways)
        count, note = len(poses.node), partial(ground.sampler.note, poses.node)
        if not self._is_stored:
            return Shard(count, partial(self._place_losses, ground, poses, questions), _COSTS, note)
        assert ground.views
        days = ground.views.draw_days(count)
        return Shard(count, partial(self._view_losses, ground, poses, days, questions), _COSTS)

    def _place_losses(
        self, ground: _Ground, poses: Standpoints, asked: Questions
    ) -> dict[str, Tensor]:
        features = self._network.encoder(ground.coder(ground.coder.read(poses)))
        return {"drill": ground.teacher.mark(features, asked)}

    def _view_losses(
        self, ground: _Ground, poses: Standpoints, days: np.ndarray, asked: Questions
    ) -> dict[str, Tensor]:
        assert ground.views and ground.views.noisy
        teacher, regrets = ground.teacher, asked.turn_regrets
        seen = upload(ground.views.noisy.at(days, *poses[:3]), self._device)
        features = self._network.encoder(ground.memory(seen))
        message = teacher.answer(features, asked)
        logits = self._network.first_logits(features, message[:, 0])
        return {
            "drill": teacher.mark_directions(message, regrets),
            "teacher": teacher.mark_actions(logits, regrets[:, 0]),
        }


@torch.no_grad()
def _store_codes(ground: _Ground) -> None:
    assert ground.views and ground.views.features
    poses = ground.views.features.indexed_poses
    codes = np.empty(ground.memory.values.shape, np.int8)
    by_node = np.argsort(poses[0])
    for rows in np.array_split(by_node, -(-len(by_node) // _STORED_AT_ONCE)):
        places = ground.coder.read(ground.sampler.at(*(each[rows] for each in poses)))
        codes[rows] = quantise(ground.coder(places).numpy(force=True))
    ground.memory.values.copy_(torch.from_numpy(codes))
