"""The Trainer's callback that gives it the count, schedule and end of a run across sites."""

from __future__ import annotations

from typing import Any

from transformers import TrainerCallback

from hsgd.integrations.course import Course, passes_a_multiple
from hsgd.integrations.run_loader import RunLoader


class FollowingTheRun(TrainerCallback):
    """It comes before all other callbacks, so that they see the run's count."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._epoch = trainer, 0
        self._course: Course | None = None

    def note_plan(self, loader: Any, *, epochs: int, steps_per_epoch: int | None) -> None:
        """Take what the Trainer has worked out for its site alone."""
        self._loader = loader if isinstance(loader, RunLoader) else None
        self._whole_epochs, self._steps_per_epoch = epochs, steps_per_epoch

    @property
    def course(self) -> Course:
        assert self._course is not None
        return self._course

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._course is not None:
            self._course.close()
        self._course = course = Course(
            self._trainer.hsgd,
            self._loader,
            max_steps=args.max_steps if args.max_steps > 0 else None,
            epochs=None if args.max_steps > 0 else args.num_train_epochs,
            steps_per_epoch=self._steps_per_epoch,
        )
        course.pin(self._trainer.lr_scheduler, lambda _: course.scheduled_step)
        state.num_train_epochs = self._whole_epochs
        self.follow(state, control)

    def on_epoch_begin(self, *_: Any, **__: Any) -> None:
        self._epoch = self.course.current_epoch

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        before = state.global_step - 1
        self.follow(state, control)
        if self.course.loader is not None and self.course.current_epoch > self._epoch:
            control.should_epoch_stop = True

        def is_due(strategy: str, interval: float | None) -> bool:
            return strategy == "steps" and passes_a_multiple(before, state.global_step, interval)

        control.should_log |= is_due(args.logging_strategy, state.logging_steps)
        control.should_save |= is_due(args.save_strategy, state.save_steps)
        if args.eval_delay <= state.global_step:
            control.should_evaluate |= is_due(args.eval_strategy, state.eval_steps)

    def follow(self, state: Any, control: Any) -> None:
        """Take the run's count, and stop if the run is over."""
        control.should_training_stop |= (is_over := self.course.is_over())
        self.take_count(state)
        # The Trainer stops, evaluates and saves when its count reaches this.
        expected = int(max(self.course.expected_steps, state.global_step + 1))
        state.max_steps = state.global_step if is_over else expected

    def take_count(self, state: Any) -> None:
        """The Trainer averages its loss over the steps since two marks, which must jump too."""
        jump = self._trainer.hsgd.steps - state.global_step
        state.global_step += jump
        self._trainer._globalstep_last_logged += jump
        if hasattr(self._trainer, "_initial_global_step"):
            self._trainer._initial_global_step += jump
        if self._steps_per_epoch is not None:
            state.epoch = self.course.epoch

    def end(self, state: Any) -> None:
        """Follows ``finish()``, in which the count may have gone on."""
        self.take_count(state)
        self.course.close()
