"""What needs no Spark. Nothing here may make a SparkContext, which would run outside the rig."""

import importlib
import inspect
import subprocess
import sys

import pytest

from tests.launch.drivers import require_modules


@pytest.fixture
def spark():
    require_modules("pyspark")
    return importlib.import_module("horovod.spark")


def test_the_signature_is_horovods(spark):
    assert " ".join(inspect.signature(spark.run).parameters) == (
        "fn args kwargs num_proc start_timeout use_mpi use_gloo extra_mpi_args env stdout stderr verbose nics "
        "prefix_output_with_timestamp executable"
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, RuntimeError, "Could not find an active SparkContext"),
        ({"fn": 3}, TypeError, "fn must be the function"),
        ({"num_proc": 0}, ValueError, "num_proc must be 1 or more"),
        ({"start_timeout": -1}, ValueError, "start_timeout .* is -1"),
        ({"env": {"HOROVOD_GLOO_TIMEOUT_SECONDS": "long"}}, ValueError, "HOROVOD_GLOO_TIMEOUT_SECONDS is 'long'"),
    ],
)
def test_refusals(spark, options, error, message):
    with pytest.raises(error, match=message):
        spark.run(**{"fn": print} | options)


def test_elastic_jobs_are_refused(spark):
    with pytest.raises(NotImplementedError, match=r"elastic jobs on Spark. Use horovod.spark.run\(\)"):
        spark.run_elastic(print, num_proc=2, min_num_proc=1)


@pytest.mark.parametrize("name", ["torch", "keras", "lightning", "common.store", "tensorflow", "data_loaders"])
def test_importing_an_estimator_says_that_there_is_none(spark, name):
    with pytest.raises(ImportError, match=r"none of Horovod's Spark estimators.*horovod.spark.run\(\)"):
        importlib.import_module(f"horovod.spark.{name}")


def test_without_pyspark_the_import_names_the_extra():
    code = "import sys; sys.modules['pyspark'] = None; import horovod.spark.keras"
    errors = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert 'pip install ".[spark]"' in errors and "none of Horovod's Spark estimators" in errors
