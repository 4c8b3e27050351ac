"""The parts of the benchmark that need no ranks."""

from pathlib import Path

import pytest

from halay._bench import mpi
from halay._bench.allreduce import AllreduceResult, compare_with_first
from halay._bench.contest import rotated
from halay._bench.contestants import Role
from halay._bench.figures import Figure, calls_per_batch, samples_per_turn, slowest_rank_median
from halay._bench.losses import Loss, find_losses
from halay._bench.sizes import format_size, parse_size
from halay._bench.tables import with_range, with_spread
from halay._cli.bench import main
from tests.bench.fake_mpi import HYDRA, install_fake_mpi


def test_ratios_are_taken_within_each_repeat():
    ours = AllreduceResult("ours", 4, Figure.of([1, 10, 4]))
    theirs = AllreduceResult("theirs", 4, Figure.of([2, 20, 3]))
    (row,) = compare_with_first([ours, theirs])
    assert (row.contestant, row.compared_with, row.ratio) == ("theirs", "ours", Figure(2, (2, 2, 0.75)))


def test_a_loss_is_to_a_peer_at_the_same_size():
    roles = {"ours": Role.HALAY, "ours too": Role.HALAY, "peer": Role.PEER, "copy": Role.REFERENCE}
    times = {"4 B": {"ours": 4, "ours too": 1, "peer": 2, "copy": 1}, "8 B": {"ours": 5, "peer": 6, "copy": 1}}
    costs = [("sum", size, name, Figure.of([time])) for size, row in times.items() for name, time in row.items()]
    assert list(find_losses(costs, roles)) == [Loss("sum", "4 B", "ours", "peer", Figure.of([2]))]


def test_figures_show_their_spread():
    figure = Figure.of([2, 1.8, 2.6])
    assert (with_range(figure), with_spread(figure, 1e3)) == ("2.00 (1.80-2.60)", "2,000 ±20%")


def test_each_sample_counts_its_slowest_rank():
    assert slowest_rank_median([[1, 5, 1], [4, 1, 90]]) == 5


def test_quick_calls_are_batched_and_slow_calls_still_get_a_median():
    assert (calls_per_batch(2e-6), calls_per_batch(0.5)) == (pytest.approx(500, abs=1), 1)
    assert (samples_per_turn(0.001, 0.2), samples_per_turn(5, 0.2)) == (200, 3)


def test_everyone_goes_first_in_turn():
    assert ["".join(rotated("abc", repeat)) for repeat in range(4)] == ["abc", "bca", "cab", "abc"]


@pytest.mark.parametrize(
    ("text", "shown"), [("4", "4 B"), ("4096B", "4 KiB"), ("64k", "64 KiB"), (" 1536 MiB", "1536 MiB")]
)
def test_sizes(text, shown):
    assert format_size(parse_size(text)) == shown


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--sizes=6", "multiple of 4"),
        ("--sizes=big", "is not a size"),
        ("--sizes=999999GiB", "more memory"),
        ("--peers=nccl", "not one of gloo, mpich, openmpi, horovod, "),
        ("--horovod=/no/such/python", "is not a program"),
        ("--plot=plot.txt", "must end in .svg"),
        ("--hosts=a.test", "needs two"),
        ("--hostfile=/no/such/file", "/no/such/file"),
        ("--hosts=a.test:2 --parts=scale", "only on this machine"),
        ("--repeats=0", "1 or more"),
        ("--num-proc=1", "2 or more"),
        ("--turn-seconds=nan", "above 0"),
        ("--json=/no/such/folder/out.json", "can't write"),
    ],
)
def test_bad_options_are_refused(arguments, cause, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["--peers=none", *arguments.split()])
    assert cause in capsys.readouterr().err


def test_an_mpi_is_known_by_its_own_words_and_paired_with_its_own_library(tmp_path):
    folders = [
        install_fake_mpi(tmp_path / "a", HYDRA.format("4.3.0"), "libmpi.so.12"),
        install_fake_mpi(tmp_path / "b", "mpiexec (Open MPI) 5.0.7", "libmpi.so.40"),
        install_fake_mpi(tmp_path / "older", "mpiexec (OpenRTE) 4.1.4", "libmpi.so.40"),
        install_fake_mpi(tmp_path / "same again", HYDRA.format("4.3.0"), "libmpi.so.12"),
        install_fake_mpi(tmp_path / "foreign library", HYDRA.format("3.4"), "libmpi.so.40"),
        install_fake_mpi(tmp_path / "unknown", "Intel(R) MPI Library 2021", "libmpi.so.12"),
    ]
    assert [(found.name, found.library) for found in mpi.find_installations(folders)] == [
        ("MPICH 4.3.0", tmp_path / "a/lib/libmpi.so.12"),
        ("Open MPI 5.0.7", tmp_path / "b/lib/libmpi.so.40"),
        ("Open MPI 4.1.4", tmp_path / "older/lib/libmpi.so.40"),
    ]


@pytest.mark.parametrize(("device", "netmod"), [("ch4:ucx,ofi", "ofi"), ("ch4:ucx", None)])
def test_mpich_is_asked_only_for_a_network_module_that_it_has(device, netmod):
    installation = mpi.Installation("mpich", "4", Path("mpiexec"), Path("lib"), f"--with-device={device}")
    _, environment = mpi.settings(installation, ranks=2, crowded=False)
    assert environment.get("MPIR_CVAR_CH4_NETMOD") == netmod
