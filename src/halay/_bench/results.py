"""What a run has measured."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from halay._bench.allreduce import AllreduceRatio, AllreduceResult
from halay._bench.collectives import CollectiveRatio, CollectiveResult
from halay._bench.contestants import Absence, Contestant, Role
from halay._bench.dtypes import DtypeResult
from halay._bench.figures import Figure, ratio
from halay._bench.link import LinkShare, StepRatio
from halay._bench.losses import Cost, Loss, find_losses
from halay._bench.plain import PlainResult
from halay._bench.plan import Plan
from halay._bench.recovery import RecoveryResult
from halay._bench.scale import ScaleResult
from halay._bench.sizes import format_size
from halay._bench.startup import StartupResult
from halay._bench.training import STYLES, WRAPPERS, TrainingResult


@dataclass(frozen=True)
class Machine:
    processor: str
    cores: int
    system: str
    python: str

    def describe(self) -> str:
        return f"{self.cores} cores of {self.processor}"


@dataclass(kw_only=True)
class Measurements:
    """Those of one contest."""

    contestants: list[Contestant]
    failures: dict[str, str] = field(default_factory=dict)
    allreduce: list[AllreduceResult] = field(default_factory=list)
    allreduce_ratios: list[AllreduceRatio] = field(default_factory=list)
    collectives: list[CollectiveResult] = field(default_factory=list)
    collective_ratios: list[CollectiveRatio] = field(default_factory=list)
    dtypes: list[DtypeResult] = field(default_factory=list)
    training: list[TrainingResult] = field(default_factory=list)

    def costs(self, where: str) -> Iterator[Cost]:
        for total in self.allreduce:
            yield f"allreduce{where}", format_size(total.size), total.contestant, total.seconds
        for call in self.collectives:
            size = format_size(call.size) if call.size else "no size"
            yield f"{call.collective}{where}", size, call.contestant, call.seconds
        for half in self.dtypes:
            if half.dtype != "float32":
                yield f"allreduce of {half.dtype}{where}", format_size(half.size), half.contestant, half.seconds
        for row in self.training:
            yield f"training {(STYLES | WRAPPERS)[row.part]}{where}", row.model, row.contestant, self._step_cost(row)

    def _step_cost(self, row: TrainingResult) -> Figure:
        """Relative to the step alone, because a peer may run on another version of the framework."""
        return ratio(row.seconds_together.repeats, row.seconds_alone.repeats)


@dataclass(kw_only=True)
class BetweenHosts(Measurements):
    link_shares: list[LinkShare] = field(default_factory=list)
    step_ratios: list[StepRatio] = field(default_factory=list)

    def _step_cost(self, row: TrainingResult) -> Figure:
        return row.seconds_together


@dataclass(kw_only=True)
class BackEnds(Measurements):
    """Those of the part `torch-distributed`."""

    fsdp2_step_ratios: list[StepRatio] = field(default_factory=list)

    def _step_cost(self, row: TrainingResult) -> Figure:
        return row.seconds_together if row.part == "fsdp2" else super()._step_cost(row)


@dataclass(kw_only=True)
class Results(Measurements):
    plan: Plan
    machine: Machine
    absent: list[Absence]
    startup: list[StartupResult] = field(default_factory=list)
    scale: list[ScaleResult] = field(default_factory=list)
    torch_distributed: BackEnds | None = None
    hosts: BetweenHosts | None = None
    recovery: list[RecoveryResult] = field(default_factory=list)
    recovery_versions: dict[str, str] = field(default_factory=dict)
    auto: list[PlainResult] = field(default_factory=list)
    losses: list[Loss] | None = None  # None where no peer has a figure

    def contests(self) -> dict[str, Measurements]:
        """Each by the words that tell it from the others."""
        every = {"": self, " in torch.distributed": self.torch_distributed, " on two hosts": self.hosts}
        return {where: each for where, each in every.items() if each is not None}

    def all_failures(self) -> dict[str, str]:
        return {name + where: why for where, each in self.contests().items() for name, why in each.failures.items()}

    def has_figures(self) -> bool:
        return any(
            (self.contestants, self.startup, self.scale, self.torch_distributed, self.hosts, self.recovery, self.auto)
        )

    def list_losses(self) -> None:
        for where, contest in self.contests().items():
            costs, roles = list(contest.costs(where)), {each.name: each.role for each in contest.contestants}
            if {Role.HALAY, Role.PEER} <= {roles[name] for _, _, name, _ in costs}:
                self.losses = [*(self.losses or ()), *find_losses(costs, roles)]
