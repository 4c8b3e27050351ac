"""horovod.spark.run on real Spark. The programs are in drivers.py."""

import pytest


def test_a_job_trains_as_one_process_and_reports_its_failure(local_spark):
    local_spark("a_job")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["every_argument", "every_ending", "slots_in_use", "executors_without_halay", "a_driver_that_is_killed"]
)
def test_in_local_mode(local_spark, name):
    local_spark(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a_job_on_two_hosts", "gpus_and_dynamic_allocation", "a_host_is_cut_off"])
def test_on_a_standalone_cluster(standalone_spark, name):
    standalone_spark(name)
