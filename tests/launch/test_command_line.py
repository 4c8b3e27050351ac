import pytest

from halay._launch.command_line import parse
from halay._launch.job import LaunchError

# Horovod 0.28.1's flags, by the number of values that they take.
HOROVOD_FLAGS = {
    0: """-h --help -v --version -cb --check-build --disable-cache --verbose --hierarchical-allreduce
        --no-hierarchical-allreduce --hierarchical-allgather --no-hierarchical-allgather --torus-allreduce
        --no-torus-allreduce --autotune --no-autotune --timeline-mark-cycles --no-timeline-mark-cycles
        --no-stall-check --stall-check --mpi-threads-disable --no-mpi-threads-disable --tcp
        --log-with-timestamp --log-without-timestamp -prefix-timestamp --prefix-output-with-timestamp
        --log-hide-timestamp --no-log-hide-timestamp --gloo --mpi --jsrun""",
    1: """-np --num-proc --start-timeout --network-interfaces --network-interface --output-filename
        --config-file -p --ssh-port -i --ssh-identity-file --fusion-threshold-mb --cycle-time-ms
        --cache-capacity --autotune-log-file --autotune-warmup-samples --autotune-steps-per-sample
        --autotune-bayes-opt-max-samples --autotune-gaussian-process-noise --min-np --min-num-proc --max-np
        --max-num-proc --slots-per-host --elastic-timeout --reset-limit --timeline-filename
        --stall-check-warning-time-seconds --stall-check-shutdown-time-seconds --mpi-args --binding-args
        --num-nccl-streams --thread-affinity --gloo-timeout-seconds --log-level -H --hosts -hostfile
        --hostfile --host-discovery-script""",
    2: "--blacklist-cooldown-range",
}


def values_of(words):
    return {key: choice.value for key, choice in parse(words)[0].items()}


def test_every_horovod_flag_takes_as_many_values_as_in_horovod():
    for arity, names in HOROVOD_FLAGS.items():
        for name in names.split():
            value = "INFO" if name == "--log-level" else "1"
            choices, command = parse([name, *[value] * arity, "1", "x"])
            assert [choice.spelling for choice in choices.values()] == [name]
            assert command == ["1", "x"], name


@pytest.mark.parametrize(
    "spelling", ["-np 2", "-np=2", "-np2", "-n 2", "--num-proc=2", "--num-p 2", "--np 2", "\N{EN DASH}np 2"]
)
def test_spellings_of_one_flag(spelling):
    assert values_of([*spelling.split(), "x"]) == {"--num-proc": 2}


def test_values_may_be_attached_or_look_like_flags():
    words = ["-Hlocalhost:2", "-p22", "--mpi-args", "-x A=1", "--binding-args=--bind-to=none", "x"]
    assert values_of(words) == {
        "--hosts": "localhost:2",
        "--ssh-port": 22,
        "--mpi-args": ["-x", "A=1"],
        "--binding-args": ["--bind-to=none"],
    }


def test_words_after_the_command_belong_to_it():
    command = ["python", "train.py", "--log", "-np", "9", "--help", "--", "--no", ""]
    assert parse(["-np", "2", *command])[1] == parse(["-np", "2", "--", *command])[1] == command
    assert values_of(["-np", "2", *command]) == {"--num-proc": 2}


def test_the_last_of_two_opposite_switches_wins():
    assert values_of(["--stall-check", "--no-stall-check"]) == {"--stall-check": False}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-np 0 x", "-np takes a whole number of 1 or more, not '0'"),
        ("-np python x", "-np takes a whole number of 1 or more, not 'python'"),
        ("-np", "-np takes a whole number"),
        ("-H -np 2 x", "-H takes a value"),
        ("--start-timeout nan x", "--start-timeout takes a number"),
        ("--verbose=1 x", "--verbose takes no value"),
        ("--log-level LOUD x", "one of TRACE"),
        ("--log-with x", "could be any of --log-with-timestamp, --log-without-timestamp"),
        ("--hostsfile f x", "Did you mean --hostfile?"),
        ("--epochs 3 x", "go after the script's name"),
        ("--nproc_per_node=2 x", "a flag of torchrun. .* -np 4"),
        ("- x", "is not a flag"),
    ],
)
def test_mistakes_are_named(line, message):
    with pytest.raises(LaunchError, match=message):
        parse(line.split())
