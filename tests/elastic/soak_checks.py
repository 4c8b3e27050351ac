"""The soak's judgement: of the steps that the workers report, and of what its long-lived processes hold."""

import statistics
from collections import defaultdict
from typing import NamedTuple

from tests.elastic import soak_model as model

# No recovery goes back further than this.
_REMEMBERED_STEPS = 16
# Allocators keep some of what is freed, and a checkpoint that is being written holds an older commit.
_SLACK = {"memory": 4 << 20, "threads": 0, "files": 0}
# With few samples at each end, chance may put a checkpoint or a failed step's arrays in all the late ones.
_MANY_SAMPLES = 8
_SLACK_OF_FEW = {"memory": 16 << 20, "threads": 2, "files": 2}


class SoakFailure(AssertionError):
    pass


class _Point(NamedTuple):
    """The replay's state before a step."""

    weights: object
    epoch: int
    trained: tuple[int, ...]


class Replay:
    """Trains in one process on the samples that all the ranks took, going back wherever they do."""

    def __init__(self, is_padded=False):
        self.steps = self.epochs = self.redone = 0
        self._is_padded = is_padded
        self._points = {0: _Point(model.first_weights(), 0, ())}
        self._begun = defaultdict(dict)
        self._digests = {}

    def begin(self, record):
        if record["step"] < record["committed"]:
            raise SoakFailure(f"a commit is lost: {record}")
        self._begun[record["generation"], record["step"]][record["rank"]] = record

    def end(self, record):
        key = record["generation"], record["step"]
        if key not in self._digests:
            self._digests[key] = record["digest"]
            if record["digest"] != self._replay(record, list(self._begun.pop(key, {}).values())):
                raise SoakFailure(f"the weights differ from those of the replay: {record}")
        elif record["digest"] != self._digests[key]:
            raise SoakFailure(f"the weights differ between the ranks: {record}")

    def _replay(self, record, begun):
        step = record["step"]
        if len(begun) != record["size"] or step not in self._points:
            raise SoakFailure(f"a step has ended that not all ranks began, or that follows no other: {record}")
        weights, epoch, trained = self._points[step]
        if begun[0]["epoch"] != epoch:
            if len(set(trained)) < model.SAMPLES:
                raise SoakFailure(f"epoch {epoch} left out the samples {set(range(model.SAMPLES)) - set(trained)}")
            epoch, trained = epoch + 1, ()
        samples = [sample for each in begun for sample in each["samples"]]
        trained += tuple(samples)
        # A sampler fills the epoch's last step up, so that every rank has as many samples.
        is_last = len(set(trained)) == model.SAMPLES
        if len(trained) - len(set(trained)) > (record["size"] - 1 if self._is_padded and is_last else 0):
            raise SoakFailure(f"epoch {epoch} repeats some of the samples {samples}")
        weights = model.updated(weights, model.message(step, model.gradient(weights, samples)))
        self.redone += step + 1 in self._points
        self._points = {n: point for n, point in self._points.items() if step - _REMEMBERED_STEPS < n <= step}
        self._points[step + 1] = _Point(weights, epoch, trained)
        self.steps, self.epochs = step + 1, epoch
        return model.digest(weights)


def private_memory(process):
    memory = process.memory_info()
    return memory.rss - memory.shared


class Usage:
    def __init__(self):
        self._samples = defaultdict(list)

    @property
    def has_enough(self):
        return min(map(len, self._samples.values()), default=0) >= 8

    def sample(self, name, process, memory=None):
        self.add(name, memory=memory or private_memory(process), threads=process.num_threads(), files=process.num_fds())

    def add(self, name, **amounts):
        for kind, amount in amounts.items():
            self._samples[name, kind].append(amount)

    def medians(self):
        return {key: tuple(map(statistics.median_low, self._ends(key))) for key in self._samples}

    def check(self):
        """Checkpoints and newcomers come and go, so it is growth if all late samples lie above all early ones."""
        for name, kind in self._samples:
            early, late = self._ends((name, kind))
            slack = (_SLACK_OF_FEW if len(late) < _MANY_SAMPLES else _SLACK)[kind]
            if min(late) > max(early) + slack:
                raise SoakFailure(f"the {name} has grown in {kind}, from {max(early):,} to {min(late):,}")

    def _ends(self, key):
        """The second quarter and the last. In the first, caches fill."""
        samples = self._samples[key]
        quarter = len(samples) // 4
        return samples[quarter : 2 * quarter], samples[-quarter:]
