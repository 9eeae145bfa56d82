"""A run from its survey to its last checkpoint, wherever its steps come from."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from itertools import zip_longest
from statistics import fmean

import torch
from torch import nn

from citynav.agents.checkpoints import save_checkpoint
from citynav.agents.devices import fast_dtype
from citynav.agents.weights import Weights
from citynav.envs.goals import start_nodes
from citynav.envs.roaming import Terrain
from citynav.envs.seeding import Stream, stream_seed
from citynav.errors import CitynavError
from citynav.learning.learner import Learner
from citynav.learning.monitor import Monitor
from citynav.learning.optimisers import optimiser_tensors, restore_optimiser, trainable
from citynav.learning.run import LOG_FOLDER, Run
from citynav.learning.starting import starting_point
from citynav.learning.survey import Survey
from citynav.learning.teacher import Teacher
from citynav.learning.threads import thread_pool
from citynav.learning.trajectories import Collector, Step

_CHECKPOINT_EVERY_S = 45.0


class Trainer:
    """Within `session()`: call `survey`, then `add` steps until `finished`."""

    def __init__(self, run: Run, device: torch.device) -> None:
        self._run, self._device = run, device
        config = self._config = run.config
        self.progress = run.progress
        self._saved_s = self.progress.seconds
        self._updates_before = self.progress.updates
        self.cities = cities = run.open_cities()
        torch.manual_seed(stream_seed(config.seed, Stream.LEARNER))
        network, self._locales, head = starting_point(run, cities)
        self._network = network.to(device)
        self._heads = nn.ModuleDict()
        teachers, self._survey = [], None
        done = self.progress.survey_views + self.progress.steps
        terrains = [
            Terrain(city, start_nodes(city, config.task), config.roaming)
            for city in cities
            if config.roaming
        ]
        if config.teacher:
            self._heads["teacher"] = head.to(device)
            for world, (city, terrain) in enumerate(zip_longest(cities, terrains)):
                pathway = network.pathway(world - len(cities))
                seed = stream_seed(config.world_seed(world), Stream.DRILL, done)
                taught = config.task, config.world.agents, config.teacher
                teachers.append(Teacher(pathway, head, city, *taught, seed, terrain))
        self._learner = Learner(network, config.learner, device, teachers)
        self._optimisers = {"learner": self._learner.optimiser}
        if config.survey:
            seed = stream_seed(config.seed, Stream.SURVEY, done)
            self._survey = Survey(
                network, teachers, cities, config.task, config.survey, seed, terrains
            )
            self._heads["survey"] = self._survey.head
            self._optimisers["survey"] = self._survey.optimiser
        self._collectors = [Collector(config.learner.unroll_steps) for _ in range(config.worlds)]
        if run.checkpoint:
            try:
                self._restore(run.checkpoint)
            except (RuntimeError, IndexError) as error:
                raise CitynavError(
                    f"{run.folder}: config.yaml does not fit the checkpoint"
                ) from error

    @property
    def needs_views(self) -> bool:
        """Not where the encoder stays as it is: then the actor's features serve instead."""
        return self._survey is None and bool(trainable(self._network.encoder))

    @property
    def finished(self) -> bool:
        return self.progress.finished(self._config)

    @contextmanager
    def session(self) -> Iterator[None]:
        """Hold the run's folder, and save at the end. After an error the last save stands."""
        with self._run.locked():
            self._started_s = time.monotonic() - self.progress.seconds
            done = self.progress.of_run(self._config)
            self._monitor = Monitor(self._run.folder / LOG_FOLDER, self.progress, done)
            try:
                yield
                self._save()
            finally:
                self._monitor.close(self.progress.of_run(self._config))

    def survey(self, interrupted: Callable[[], bool]) -> None:
        """Finish the survey, if there is one. No agent moves meanwhile, so it takes every core."""
        config, progress = self._config, self.progress
        if self._survey is None:
            return
        with thread_pool() as pool:
            while (done := progress.of_survey(config)) < 1 and not interrupted():
                losses = self._survey.update(done, pool)
                progress.survey_views += self._survey.batch_views * config.worlds
                self._record({f"survey/{name}": loss for name, loss in losses.items()})
                progress.survey_seconds = progress.seconds
        self._monitor.write()

    def add(self, steps: Sequence[Step]) -> bool:
        """Take the next step of every world. True if that led to new weights."""
        added = [each.add(step) for each, step in zip(self._collectors, steps, strict=True)]
        unrolls = [unroll for unroll in added if unroll]
        if not unrolls:
            return False
        progress = self.progress
        versions = torch.stack([unroll.stack("decision", "version")[:-1] for unroll in unrolls])
        lag = progress.updates - versions.numpy()
        losses = self._learner.update(unrolls, progress.of_schedule(self._config))
        progress.updates += 1
        progress.steps += self._config.batch_steps
        earned = [1000 * u.stack("deliveries", "goal_reward")[1:].mean().item() for u in unrolls]
        measures = {f"loss/{name}": loss for name, loss in losses.items()} | {
            "train/goal_reward": fmean(earned),
            "train/policy_lag": float(lag.mean()),
            "train/policy_lag_max": float(lag.max()),
        }
        if len(earned) > 1:
            measures |= {f"city_{world}/goal_reward": each for world, each in enumerate(earned)}
        self._record(measures)
        return True

    def weights(self) -> Weights:
        """For the actor, with the world's step before which it must wait for newer ones."""
        learner, updates = self._config.learner, self.progress.updates
        unrolls = updates - self._updates_before + learner.max_lag + 1
        return Weights.of(
            self._network,
            fast_dtype(self._device),
            version=updates,
            act_until_step=unrolls * learner.unroll_steps,
        )

    def _record(self, measures: dict[str, float]) -> None:
        self.progress.seconds = time.monotonic() - self._started_s
        self._monitor.record(measures, self.progress.of_run(self._config))
        if self.progress.seconds - self._saved_s >= _CHECKPOINT_EVERY_S:
            self._save()

    def _save(self) -> None:
        checkpoint = Weights.of(
            self._network,
            version=self.progress.updates,
            progress=asdict(self.progress),
            locales=[locale.model_dump(mode="json") for locale in self._locales],
        )
        checkpoint.put("heads.", self._heads.state_dict())
        for name, optimiser in self._optimisers.items():
            checkpoint.put(f"optimisers.{name}.", optimiser_tensors(optimiser))
        save_checkpoint(self._run.folder, checkpoint)
        self._saved_s = self.progress.seconds

    def _restore(self, checkpoint: Weights) -> None:
        checkpoint.copy_into(self._network)
        self._heads.load_state_dict(checkpoint.under("heads."))
        for name, optimiser in self._optimisers.items():
            restore_optimiser(optimiser, checkpoint.under(f"optimisers.{name}."))
