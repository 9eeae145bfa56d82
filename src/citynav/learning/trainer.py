"""A run from its survey to its last checkpoint, wherever its steps come from."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict

import numpy as np
import torch
from torch import nn

from citynav.agents.checkpoints import save_checkpoint
from citynav.agents.devices import fast_dtype
from citynav.agents.network import CityNav
from citynav.agents.weights import Weights
from citynav.envs.courier import start_nodes
from citynav.envs.goal_codes import LandmarkCode
from citynav.envs.seeding import Stream, stream_seed
from citynav.errors import CitynavError
from citynav.learning.learner import Learner
from citynav.learning.monitor import Monitor
from citynav.learning.optimisers import optimiser_tensors, restore_optimiser
from citynav.learning.run import Run
from citynav.learning.survey import Survey
from citynav.learning.teacher import Teacher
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
        self.city = run.open_city()
        torch.manual_seed(stream_seed(config.seed, Stream.LEARNER))
        self._network = self._new_network().to(device)
        self._heads = nn.ModuleDict()
        teacher, self._survey = None, None
        done = self.progress.survey_views + self.progress.steps
        if config.teacher:
            teacher = Teacher(
                self._network.pathway,
                self.city,
                config.task,
                config.world.agents,
                config.teacher,
                stream_seed(config.seed, Stream.DRILL, done),
            )
            self._heads["teacher"] = teacher.head
        self._learner = Learner(self._network, config.learner, device, teacher)
        self._optimisers = {"learner": self._learner.optimiser}
        if config.survey:
            nodes = start_nodes(self.city, config.task.goal_radius_m)
            seed = stream_seed(config.seed, Stream.SURVEY, done)
            self._survey = Survey(self._network, teacher, self.city, nodes, config.survey, seed)
            self._heads["survey"] = self._survey.head
            self._optimisers["survey"] = self._survey.optimiser
        self._collector = Collector(config.learner.unroll_steps)
        if run.checkpoint:
            try:
                self._restore(run.checkpoint)
            except (RuntimeError, IndexError) as error:
                raise CitynavError(
                    f"{run.folder}: config.yaml does not fit the checkpoint"
                ) from error

    @property
    def needs_views(self) -> bool:
        """After a survey the encoder stays as it is, and the actor's features serve instead."""
        return self._survey is None

    @property
    def finished(self) -> bool:
        return self.progress.finished(self._config)

    @contextmanager
    def session(self) -> Iterator[None]:
        """Hold the run's folder, and save at the end. After an error the last save stands."""
        with self._run.locked():
            self._started_s = time.monotonic() - self.progress.seconds
            done = self.progress.of_run(self._config)
            self._monitor = Monitor(self._run.folder / "tensorboard", self.progress, done)
            try:
                yield
                self._save()
            finally:
                self._monitor.close(self.progress.of_run(self._config))

    def survey(self, interrupted: Callable[[], bool]) -> None:
        """Finish the survey, if there is one. No agent moves meanwhile, so it takes every core."""
        config, progress = self._config, self.progress
        if self._survey is None or config.survey is None:
            return
        with self._survey.pool() as pool:
            while (done := progress.of_survey(config)) < 1 and not interrupted():
                losses = self._survey.update(done, pool)
                progress.survey_views += config.survey.batch_views
                self._record({f"survey/{name}": loss for name, loss in losses.items()})
                progress.survey_seconds = progress.seconds
        self._monitor.write()

    def add(self, step: Step) -> bool:
        """Take the next step of the agents. True if that led to new weights."""
        unroll = self._collector.add(step)
        if unroll is None:
            return False
        progress = self.progress
        lag = progress.updates - unroll.stack("decision", "version")[:-1].numpy()
        losses = self._learner.update(unroll, progress.of_schedule(self._config))
        progress.updates += 1
        progress.steps += self._config.batch_steps
        goal_reward = unroll.stack("deliveries", "goal_reward")[1:].mean().item()
        self._record(
            {f"loss/{name}": loss for name, loss in losses.items()}
            | {"train/goal_reward": 1000 * goal_reward}
            | {"train/policy_lag": float(lag.mean()), "train/policy_lag_max": float(lag.max())}
        )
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

    def _new_network(self) -> CityNav:
        code = LandmarkCode(self.city, self._config.task.landmark_alpha_per_m)
        network = CityNav(code.size, self._config.network)
        if self._config.network.normalise:
            network.pathway.fit_whitening(torch.as_tensor(code(np.arange(len(self.city.graph)))))
        if self._config.teacher:
            network.pathway.start_forgetful()
        return network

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
            cities=[self.city.fingerprint],
            city_names=[self.city.path.name],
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
