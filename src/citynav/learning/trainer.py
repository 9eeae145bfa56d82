"""Trains a run and saves its checkpoints, whether its steps come from ROS nodes or a loop."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import torch

from citynav.agents.checkpoint import save_checkpoint
from citynav.agents.devices import fast_dtype, thread_pool
from citynav.agents.weights import Weights
from citynav.envs.goals import NO_GOAL
from citynav.envs.seeding import Stream, stream_seed
from citynav.envs.world import ACTIONS
from citynav.errors import CitynavError
from citynav.learning.auxiliary import AuxiliaryLosses, RewardShaping
from citynav.learning.distributed import LearnerLeftError, ProcessGroup
from citynav.learning.feature_store import training_views
from citynav.learning.imitation import Expert, TeacherSettings
from citynav.learning.impala import Learner
from citynav.learning.initialisation import stamped, starting_point
from citynav.learning.monitor import Monitor, rollout_measures
from citynav.learning.optimisers import optimiser_tensors, restore_optimiser, trainable
from citynav.learning.pretraining import Pretraining
from citynav.learning.rollouts import HOME, Group, Step, check_step
from citynav.learning.run import LOG_FOLDER, Run, locked

_CHECKPOINT_EVERY_S = 30.0
_SYNCHRONISE_EVERY = 100  # updates

Callback = Callable[[dict[str, float]], object]
"""Called with the run's progress and the measures of each update."""


class Trainer:
    """Trains one run. Within `session()`, call `survey`, and then `add` steps until `finished`."""

    def __init__(self, run: Run, device: torch.device, on_update: Callback | None = None) -> None:
        self._run, self._device, self._on_update = run, device, on_update
        config = self.config = run.config
        if config.method == "mapped":
            raise CitynavError(f"{run.folder} holds the mapped agent, which has nothing to train")
        self.progress = run.progress
        self.faults = {"dropped_messages": 0, "restarts": 0}  # counted by whoever brings the steps
        self._process_group = ProcessGroup(device)
        self.cities = cities = run.open_cities()
        with self._fitting_checkpoint():
            network, self._city_records, heads = starting_point(run, cities)
        self._network, self._heads = network.to(device), heads.to(device)
        self._experts: list[Expert] = []
        self._pretraining: Pretraining | None = None
        self._optimisers: dict[str, torch.optim.Optimizer] = {}
        if config.teacher:
            self._set_up_imitation(config.teacher)
        auxiliary, shaping = [], []
        for world, city in enumerate(cities):
            if config.auxiliary:
                head = heads["direction"]
                own = AuxiliaryLosses(network, head, city, config.task, config.auxiliary)
                auxiliary.append(own.to(device))
                heads[f"auxiliary{world}"] = own.heads
            if config.shaping:
                shaping.append(RewardShaping(city, config.task, config.shaping).to(device))
                heads[f"shaping{world}"] = shaping[-1]
        self._learner = Learner(network, config.learner, device, self._experts, auxiliary, shaping)
        if self._learner.extra_loss:
            self._heads["extra_loss"] = self._learner.extra_loss
        self._optimisers["learner"] = self._learner.optimiser
        for optimiser in self._optimisers.values():
            self._process_group.sum_gradients(optimiser)
        self._groups: dict[str, Group] = {}
        self.admit(HOME)
        if run.checkpoint:
            with self._fitting_checkpoint():
                self._restore(run.checkpoint)

    def _set_up_imitation(self, settings: TeacherSettings) -> None:
        """Build an expert for each city, and the pretraining unless it is over."""
        config, cities, network, heads = self.config, self.cities, self._network, self._heads
        done = self.progress.survey_views + self.progress.steps
        for world, city in enumerate(cities):
            pathway = network.pathway(world - len(cities))
            seed = stream_seed(config.world_seed(world), Stream.GOAL_RELABELLING, done)
            rules = city, config.task, config.world.agents
            self._experts.append(Expert(pathway, heads["teacher"], *rules, settings, seed))
            if place_head := self._experts[-1].place_head:
                heads[f"place{world}"] = place_head
        if config.survey and not self.progress.steps:
            seed = stream_seed(config.seed, Stream.DAYS, done)
            views = [training_views(self._run, city, network.descriptor, seed) for city in cities]
            seed = stream_seed(config.seed, Stream.SURVEY, done)
            self._pretraining = Pretraining(network, self._experts, views, config.survey, seed)
            heads["survey"] = self._pretraining.head
            self._optimisers["survey"] = self._pretraining.optimiser

    @property
    def needs_views(self) -> bool:
        """Whether steps must carry pixels. If not, the actor's features or descriptors serve."""
        return bool(trainable(self._network.encoder)) and not self._network.descriptor

    @cached_property
    def frozen(self) -> Weights | None:
        """A pretrained encoder's tensors, which no update changes."""
        return Weights.of(self._network).frozen_part()

    @property
    def finished(self) -> bool:
        return self.progress.finished(self.config)

    @contextmanager
    def session(self, interrupted: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Hold the run's folder, and save at the end. After an error the last save stands."""
        with locked(self._run.folder), self._process_group.joined("training"):
            for module in (self._network, self._heads):
                self._process_group.broadcast(module.state_dict().values())
            self._started_s = time.monotonic() - self.progress.seconds
            done = self.progress.of_run(self.config)
            folder, quiet = self._run.folder / LOG_FOLDER, self._process_group.rank > 0
            self._monitor = Monitor(folder, self.progress, done, quiet)
            self._saved_s, self._saved = time.monotonic(), replace(self.progress)
            try:
                if self._run.checkpoint is None:
                    self.save()
                yield
                self._save_progress()
                self._monitor.write()
            except LearnerLeftError:
                self._save_progress()
                if not interrupted():
                    raise
            finally:
                self._monitor.close(self.progress.of_run(self.config))

    def survey(self, interrupted: Callable[[], bool]) -> None:
        """Finish the pretraining, if any. No agent moves meanwhile, so it takes every core."""
        config, progress = self.config, self.progress
        if self._pretraining is None:
            return
        with thread_pool() as pool:
            while (done := progress.of_survey(config)) < 1 and not interrupted():
                views, losses = self._pretraining.update(done, progress.survey_views, pool)
                progress.survey_views += self._advance(views)
                self._record({f"survey/{name}": loss for name, loss in losses.items()})
                progress.survey_seconds = progress.seconds
        if done >= 1:  # what only it needs is not saved again
            del self._heads["survey"], self._optimisers["survey"]
            self._pretraining = None
        self._monitor.write()

    def admit(self, group: str) -> None:
        """Start or restart a group of actors, dropping any of its steps that are not learned."""
        self._groups[group] = Group(group, self.config.worlds, self.config.learner.unroll_steps)

    def dismiss(self, group: str) -> None:
        del self._groups[group]
        for expert in self._experts:
            expert.planners.pop(group, None)

    def check(self, steps: Sequence[Step]) -> None:
        """Raise unless the steps, one for each world, could be this run's."""
        config, board = self.config, self.config.gridworld
        sizes = [board.width * board.height] if board else [len(c.graph) for c in self.cities]
        network, agents = self._network, config.world.agents
        goal_sizes = network.goal_sizes[-config.worlds :]
        for step, goal_size, nodes in zip(steps, goal_sizes, sizes, strict=True):
            expected = bool(network.descriptor), network.settings.route_table
            if ("descriptor" in step, "advice" in step) != expected:
                raise CitynavError("the decision is that of another encoder")
            if "views" in step and step["views"].shape != (agents, *network.view_shape):
                raise CitynavError(f"views is {step['views'].shape}, for {network.view_shape} each")
            goals = range(0 if config.task.kind == "courier" else NO_GOAL, nodes)
            ranges = {"node": range(nodes), "goal_node": goals, "action": range(ACTIONS)}
            widths = {"goal": goal_size, "features": network.encoder.out_features}
            check_step(step, agents, widths, ranges)

    def add(self, steps: Sequence[Step], group: str = HOME) -> list[str]:
        """Take the next step of each of a group's worlds. Returns the groups owed new weights.

        The home group sets the pace. Each update takes its rollout, and the oldest of every other
        group that has one waiting, so that a slow or silent group holds nobody up.
        """
        self._groups[group].add(steps)
        if not self._groups[HOME].waiting:
            return []
        ready = [name for name, each in self._groups.items() if each.waiting]
        rollouts = [each for name in ready for each in self._groups[name].take()]
        progress = self.progress
        measures = rollout_measures(rollouts, progress.updates)
        losses = self._learner.update(rollouts, progress.of_schedule(self.config))
        progress.updates += 1
        progress.steps += self._advance(sum(each.agent_steps for each in rollouts))
        if progress.updates % _SYNCHRONISE_EVERY == 0:
            # Different processors round SOAP's axes differently, and their learners drift apart.
            self._process_group.broadcast(self._learner.optimiser.param_groups[0]["params"])
        measures |= {f"faults/{name}": count for name, count in self.faults.items()}
        self._record(measures | {f"loss/{name}": loss for name, loss in losses.items()})
        return ready

    def weights(self, group: str = HOME) -> Weights:
        """Weights for a group's actors, who may use them until `act_until_step` since `admit`.

        They lack the `frozen` tensors, which an actor needs only once.
        """
        learner = self.config.learner
        weights = Weights.of(
            self._network,
            fast_dtype(self._device),
            version=self.progress.updates,
            reuse_features=learner.reuse_features,
            act_until_step=(self._groups[group].taken + learner.max_lag + 1) * learner.unroll_steps,
        )
        weights = weights.without(self.frozen) if self.frozen else weights
        weights.check_finite()
        return weights

    def first_weights(self) -> Weights:
        """The home group's `weights` with the `frozen` tensors, from which an actor is built."""
        return self.weights().joined(self.frozen) if self.frozen else self.weights()

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved_s >= _CHECKPOINT_EVERY_S:
            self._save_progress()

    def _save_progress(self) -> None:
        """Save only after progress, since a launcher takes a new checkpoint as a sign of it."""
        if self.progress != self._saved:
            self.save()

    def _advance(self, count: int) -> int:
        """Sum `count` over the learners. All take the first one's clock, so they stop together."""
        seconds = 0 if self._process_group.rank else time.monotonic() - self._started_s
        total, self.progress.seconds = self._process_group.total(count, seconds)
        return int(total)

    def _record(self, measures: dict[str, float]) -> None:
        progress, done = self.progress, self.progress.of_run(self.config)
        self._monitor.record(measures, done)
        self.save_if_due()
        if self._on_update:
            counts = {name: getattr(progress, name) for name in ("steps", "updates", "seconds")}
            self._on_update(counts | {"done": min(done, 1.0)} | measures)

    def save(self) -> None:
        weights = Weights.of(self._network, extra_loss=self.config.learner.extra_loss)
        checkpoint = stamped(weights, self._run, self._city_records, self.progress)
        checkpoint.put("heads.", self._heads.state_dict())
        for name, optimiser in self._optimisers.items():
            checkpoint.put(f"optimisers.{name}.", optimiser_tensors(optimiser))
        save_checkpoint(self._run.folder, checkpoint)
        self._saved_s, self._saved = time.monotonic(), replace(self.progress)

    @contextmanager
    def _fitting_checkpoint(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, IndexError, KeyError) as error:
            if self._run.checkpoint is None:
                raise
            raise CitynavError(
                f"{self._run.folder}: config.yaml does not fit the checkpoint"
            ) from error

    def _restore(self, checkpoint: Weights) -> None:
        checkpoint.copy_into(self._network)
        for name, head in self._heads.items():
            # A run that has not begun, or that began under another method, lacks some.
            if stored := checkpoint.under(f"heads.{name}."):
                head.load_state_dict(stored)
        for name, optimiser in self._optimisers.items():
            restore_optimiser(optimiser, checkpoint.under(f"optimisers.{name}."))
