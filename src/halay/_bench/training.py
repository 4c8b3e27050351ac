"""Training efficiency: the step time with no communication, divided by the step time with it."""

from collections.abc import Callable
from dataclasses import dataclass

from halay._bench.contest import Contest, rotated
from halay._bench.figures import Figure, ratio, samples_per_turn
from halay._bench.job import Job

KERAS_MODELS = ("conv", "wide", "deep")
MODELS = (*KERAS_MODELS, "transformer")
STYLES = {"training": "in PyTorch", "tape": "in a TensorFlow tape loop", "fit": "with Keras fit"}
WRAPPERS = {"ddp": "with DDP", "fsdp2": "with FSDP2"}  # the styles of the part `torch-distributed`


@dataclass(frozen=True)
class TrainingResult:
    part: str
    contestant: str
    model: str
    seconds_alone: Figure
    seconds_together: Figure
    efficiency: Figure
    remark: str


def measure_training(
    contest: Contest, part: str, model: str, repeats: int, turn_seconds: float, on_repeat: Callable[[int], None]
) -> list[TrainingResult]:
    history: list[dict[str, tuple[float, float]]] = []
    remarks: dict[str, str] = {}

    def prepare(name: str, job: Job) -> int:
        is_ready, remarks[name] = job.ask("prepare_training", part=part, model=model)[0]
        if not is_ready:
            contest.withdrawals[name, part] = remarks[name]
            return 0
        return samples_per_turn(_time(job, steps=2, together=False), turn_seconds)

    def turn(name: str, job: Job) -> tuple[float, float]:
        # Which kind of block goes first changes with each repeat, so that a drift favours neither.
        order = (True, False) if len(history) % 2 else (False, True)
        seconds = {together: _time(job, steps[name], together) for together in order}
        return seconds[False], seconds[True]

    steps = contest.take_turns(contest.entered_in(part), prepare)
    names = contest.entered_in(part)
    for repeat in range(repeats):
        on_repeat(repeat)
        history.append(contest.take_turns(rotated(names, repeat), turn))
    results = []
    for name in contest.take_turns(names, lambda _, job: job.ask("check_training")):
        alone, together = zip(*(times[name] for times in history), strict=True)
        figures = Figure.of(alone), Figure.of(together), ratio(alone, together)
        results.append(TrainingResult(part, name, model, *figures, remarks[name]))
    return results


def _time(job: Job, steps: int, together: bool) -> float:
    seconds: list[float] = job.ask("time_training", steps=steps, together=together)
    return max(seconds)
