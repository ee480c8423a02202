# Both sides of a Spark job.
#   driver COMMAND...   start the master, then the command, which finds the cluster in Spark's configuration
#   executor            offer this node to the master
own=$DISTJOB_SCRATCH/spark-$DISTJOB_ROLE-$DISTJOB_INDEX
master=${DISTJOB_SPARK_MASTER#spark://}

export PATH="${SPARK_HOME:+$SPARK_HOME/bin:}$PATH:/opt/spark/bin"
if ! spark_class=$(command -v spark-class); then
  echo "[distjob] There is no spark-class on the job's PATH or under SPARK_HOME. Install Spark, or pyspark." >&2
  exit 127
fi

mkdir -p "$own/conf" && chmod 700 "$own" || exit
cp -RL "${SPARK_CONF_DIR:-${spark_class%/*}/../conf}/." "$own/conf" 2>/dev/null
chmod -R u+w "$own/conf"
export SPARK_CONF_DIR="$own/conf"
# Without a secret, whoever can reach the master could run code on the executors.
printf '\n%s\nspark.authenticate true\nspark.authenticate.secret %s\n' \
  "$DISTJOB_SPARK_PROPERTIES" "$(cat "${0%/*}/job-key")" >>"$own/conf/spark-defaults.conf"
# The nodes' own chatter would bury the application's lines. Their executors' logs are in files under --work-dir.
printf 'rootLogger.level=warn\nrootLogger.appenderRef.a.ref=a\nappender.a.type=Console\nappender.a.name=a\n' \
  >"$own/quiet.properties"
export SPARK_DAEMON_JAVA_OPTS="-Dlog4j2.configurationFile=$own/quiet.properties $SPARK_DAEMON_JAVA_OPTS"
export SPARK_DAEMON_MEMORY="${SPARK_DAEMON_MEMORY:-256m}" PYSPARK_PYTHON="${PYSPARK_PYTHON:-$DISTJOB_PYTHON}"

if [ "$1" = executor ]; then
  exec spark-class org.apache.spark.deploy.worker.Worker --cores "$DISTJOB_SPARK_CORES" \
    --memory "$DISTJOB_SPARK_MEMORY" --work-dir "$own/work" --webui-port 0 "$DISTJOB_SPARK_MASTER"
fi
shift
spark-class org.apache.spark.deploy.master.Master --host "${master%:*}" --port "${master##*:}" --webui-port 0 &
exec "$@"
