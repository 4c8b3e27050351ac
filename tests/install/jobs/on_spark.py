"""Starts a Spark of its own."""

from pyspark.sql import SparkSession

import horovod.spark


def add_ranks():
    import halay.numpy as hvd

    hvd.init()
    return int(hvd.allreduce(hvd.rank() + 1, op=hvd.Sum))


SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
print(horovod.spark.run(add_ranks, num_proc=2))
