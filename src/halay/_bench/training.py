"""Training efficiency: the step time with no communication, divided by the step time with it."""

from collections.abc import Callable
from dataclasses import dataclass

from halay._bench.contest import Contest, rotated
from halay._bench.figures import Figure, ratio, samples_per_turn
from halay._bench.job import Job

MODELS = ("conv", "wide", "deep")


@dataclass(frozen=True)
class TrainingResult:
    contestant: str
    model: str
    seconds_alone: Figure
    seconds_together: Figure
    efficiency: Figure


def measure_training(
    contest: Contest, model: str, repeats: int, turn_seconds: float, on_repeat: Callable[[int], None]
) -> list[TrainingResult]:
    names = contest.entered_in("training")
    history: list[dict[str, tuple[float, float]]] = []

    def prepare(_: str, job: Job) -> int:
        job.ask("prepare_training", model=model)
        return samples_per_turn(_time(job, steps=2, together=False), turn_seconds)

    def turn(name: str, job: Job) -> tuple[float, float]:
        # Which kind of block goes first changes with each repeat, so that a drift favours neither.
        order = (True, False) if len(history) % 2 else (False, True)
        seconds = {together: _time(job, steps[name], together) for together in order}
        return seconds[False], seconds[True]

    steps = contest.take_turns(names, prepare)
    for repeat in range(repeats):
        on_repeat(repeat)
        history.append(contest.take_turns(rotated(names, repeat), turn))
    results = []
    for name in contest.take_turns(names, lambda _, job: job.ask("check_training")):
        alone, together = zip(*(times[name] for times in history), strict=True)
        results.append(TrainingResult(name, model, Figure.of(alone), Figure.of(together), ratio(alone, together)))
    return results


def _time(job: Job, steps: int, together: bool) -> float:
    seconds: list[float] = job.ask("time_training", steps=steps, together=together)
    return max(seconds)
