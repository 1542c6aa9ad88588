import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.flink.api.common.eventtime.WatermarkStrategy;
import org.apache.flink.api.common.serialization.SerializationSchema;
import org.apache.flink.api.common.typeinfo.TypeHint;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.api.java.tuple.Tuple2;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.connector.kafka.sink.TransactionNamingStrategy;
import org.apache.flink.connector.kafka.source.KafkaSource;
import org.apache.flink.connector.kafka.source.reader.deserializer.KafkaRecordDeserializationSchema;
import org.apache.flink.streaming.api.checkpoint.ListCheckpointed;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.source.legacy.SourceFunction;
import org.apache.flink.util.Collector;
import org.apache.kafka.clients.consumer.ConsumerRecord;

/** Flink in one process: a source chained to the exactly-once Kafka sink. */
@SuppressWarnings({"deprecation", "serial"})
public final class FlinkJob {
  /** Key and value. */
  private static final TypeInformation<Tuple2<byte[], byte[]>> TYPE =
      TypeInformation.of(new TypeHint<>() {});

  private FlinkJob() {}

  public static void main(String[] arguments) throws Exception {
    Map<String, String> settings = new HashMap<>();
    settings.put("parallelism.default", "1");
    settings.put("pipeline.object-reuse", "true");
    settings.put("restart-strategy.type", "none");
    settings.put("execution.checkpointing.interval", Work.COMMIT_MILLIS + "ms");
    // One chained task needs neither.
    settings.put("taskmanager.memory.network.min", "1m");
    settings.put("taskmanager.memory.network.max", "1m");
    settings.put("taskmanager.memory.managed.size", "1m");
    settings.put("rest.bind-address", "127.0.0.1");
    settings.put("jobmanager.bind-host", "127.0.0.1");
    settings.put("taskmanager.bind-host", "127.0.0.1");
    StreamExecutionEnvironment flink =
        StreamExecutionEnvironment.createLocalEnvironment(Configuration.fromMap(settings));

    DataStream<Tuple2<byte[], byte[]>> records =
        Work.READS_KAFKA
            ? flink.fromSource(fromKafka(), WatermarkStrategy.noWatermarks(), "kafka")
            : flink.addSource(new FromKinesis(), TYPE);
    records.sinkTo(
        KafkaSink.<Tuple2<byte[], byte[]>>builder()
            .setBootstrapServers(Work.BROKERS)
            .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
            .setTransactionalIdPrefix("flink-" + Work.TOPIC)
            .setTransactionNamingStrategy(TransactionNamingStrategy.POOLING)
            .setProperty("transaction.timeout.ms", "60000")
            .setProperty("security.protocol", Work.HAS_TLS ? "SSL" : "PLAINTEXT")
            .setProperty("compression.type", Work.HAS_TLS ? "lz4" : "none")
            .setProperty("linger.ms", "20")
            .setProperty("batch.size", "524288")
            .setProperty("register.producer.metrics", "false")
            .setRecordSerializer(
                KafkaRecordSerializationSchema.<Tuple2<byte[], byte[]>>builder()
                    .setTopic(Work.TOPIC)
                    .setKeySerializationSchema(new Field(0))
                    .setValueSerializationSchema(new Field(1))
                    .build())
            .build());
    flink.execute();
  }

  private static KafkaSource<Tuple2<byte[], byte[]>> fromKafka() {
    return KafkaSource.<Tuple2<byte[], byte[]>>builder()
        .setBootstrapServers(Work.BROKERS)
        .setTopics(Work.INPUT)
        .setProperty("isolation.level", "read_committed")
        .setProperty("commit.offsets.on.checkpoint", "false")
        .setProperty("register.consumer.metrics", "false")
        .setDeserializer(new Unchanged())
        .build();
  }

  private record Field(int index) implements SerializationSchema<Tuple2<byte[], byte[]>> {
    @Override
    public byte[] serialize(Tuple2<byte[], byte[]> record) {
      return record.getField(index);
    }
  }

  private static final class Unchanged
      implements KafkaRecordDeserializationSchema<Tuple2<byte[], byte[]>> {
    @Override
    public void deserialize(
        ConsumerRecord<byte[], byte[]> record, Collector<Tuple2<byte[], byte[]>> out) {
      out.collect(Tuple2.of(record.key(), record.value()));
    }

    @Override
    public TypeInformation<Tuple2<byte[], byte[]>> getProducedType() {
      return TYPE;
    }
  }

  /** It stores its positions, but is never restored. */
  private static final class FromKinesis
      implements SourceFunction<Tuple2<byte[], byte[]>>, ListCheckpointed<String> {
    private final HashMap<String, String> positions = new HashMap<>();

    @Override
    public void run(SourceContext<Tuple2<byte[], byte[]>> context) throws Exception {
      Shards shards = new Shards();
      while (true) {
        Page page = shards.next(Long.MAX_VALUE);
        synchronized (context.getCheckpointLock()) {
          page.emit(
              (key, value, time) -> context.collectWithTimestamp(Tuple2.of(key, value), time));
          positions.put(page.shard(), page.position());
        }
      }
    }

    @Override
    public void cancel() {}

    @Override
    public List<String> snapshotState(long checkpoint, long timestamp) {
      List<String> state = new ArrayList<>();
      positions.forEach((shard, position) -> state.add(shard + " " + position));
      return state;
    }

    @Override
    public void restoreState(List<String> state) {}
  }
}
