import subprocess

import pytest

from airflow_provider_distjob.builders import SparkJobBuilder
from tests.support.sites import FRAMEWORKS, assert_nothing_left

SOURCE = """
import java.util.*;
import org.apache.spark.SparkEnv;
import org.apache.spark.api.java.*;

public class Count {
    public static void main(String[] args) {
        try (JavaSparkContext spark = new JavaSparkContext()) {
            JavaRDD<Integer> numbers = spark.parallelize(List.of(1, 20, 300, 4000), 2);
            Set<String> executors = new TreeSet<>(numbers.map(number -> SparkEnv.get().executorId()).collect());
            System.out.println(args[0] + " " + numbers.reduce(Integer::sum) + " " + executors + " "
                + spark.getConf().get("spark.executor.memory") + " " + spark.getConf().get("spark.driver.memory"));
        }
    }
}
"""


@pytest.mark.extended
def test_a_jar_runs_on_real_executors(site, run, python_of, tmp_path):
    (tmp_path / "Count.java").write_text(SOURCE)
    (tmp_path / "app").mkdir()
    (jars,) = (FRAMEWORKS / "spark").glob("lib/*/site-packages/pyspark/jars")
    subprocess.run(["javac", "-proc:none", "-cp", f"{jars}/*", "Count.java"], cwd=tmp_path, check=True)
    subprocess.run(["jar", "cf", "app/count.jar", "Count.class"], cwd=tmp_path, check=True)
    job = SparkJobBuilder(site.job).jar("count.jar").main_class("Count").arguments(["the sum is"]).cpu("250m")
    job.executor_replicas(2).executor_memory_request("500m").driver_memory_request("600m")
    site.task(job=job.build(), code="app", python=python_of("spark"))
    outcome = run()
    outcome.value()
    assert "the sum is 4321 [0, 1] 500m 600m" in outcome.printed("rank 0")
    assert_nothing_left(site)
