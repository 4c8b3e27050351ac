"""RayExecutor on a real cluster. The programs are in drivers.py."""

import pytest


def test_a_job_on_two_nodes_trains_as_one_process_and_reports_its_failure(two_nodes):
    two_nodes.drive("a_job_on_two_nodes")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "an_executable_on_one_node",
        "pytorch_on_two_nodes_with_gpus_listed",
        "init_on_one_worker_times_out",
        "too_few_resources",
        "inside_a_placement_group",
        "nothing_outlives_a_job",
        "a_worker_on_its_own",
    ],
)
def test_program(two_nodes, name):
    two_nodes.drive(name)


@pytest.mark.slow
@pytest.mark.parametrize("hosts", [1, 2])
def test_failures_end_every_wait_and_leave_the_workers_usable(two_nodes, hosts):
    two_nodes.drive("failures_end_every_wait", hosts)


@pytest.mark.slow
@pytest.mark.parametrize("is_before_init", [True, False])
def test_a_death_ends_every_wait(two_nodes, is_before_init):
    two_nodes.drive("a_death_ends_every_wait", is_before_init)


@pytest.mark.slow
def test_the_death_of_a_node_ends_the_call(own_two_nodes):
    own_two_nodes.drive("a_node_dies")
