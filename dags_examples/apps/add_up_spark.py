"""Adds up the numbers from 0 to its argument, in a stage that can run only on two executors at once."""

import os
import sys

from pyspark import SparkContext

from airflow_provider_distjob import runtime

with SparkContext() as spark:
    numbers = spark.parallelize(range(int(sys.argv[1]) + 1), 2)
    parts = numbers.barrier().mapPartitions(lambda part: [(os.environ["DISTJOB_INDEX"], sum(part))]).collect()
runtime.set_result({"total": sum(part for _, part in parts), "executors": sorted(node for node, _ in parts)})
