import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.connect.connector.Task;
import org.apache.kafka.connect.source.ExactlyOnceSupport;
import org.apache.kafka.connect.source.SourceConnector;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.source.SourceTask;

/**
 * A source connector with one task. Transactions end only between polls, so a page's records share
 * one offset.
 */
public final class ConnectSource extends SourceConnector {
  private static final Duration WAIT = Duration.ofMillis(20);

  @Override
  public String version() {
    return "1";
  }

  @Override
  public void start(Map<String, String> config) {}

  @Override
  public void stop() {}

  @Override
  public ConfigDef config() {
    return new ConfigDef();
  }

  @Override
  public ExactlyOnceSupport exactlyOnceSupport(Map<String, String> config) {
    return ExactlyOnceSupport.SUPPORTED;
  }

  @Override
  public Class<? extends Task> taskClass() {
    return Work.READS_KAFKA ? FromKafka.class : FromKinesis.class;
  }

  @Override
  public List<Map<String, String>> taskConfigs(int most) {
    return List.of(Map.of());
  }

  private static Page.Output into(List<SourceRecord> records, Object split, Object position) {
    Map<String, Object> partition = Map.of("split", split);
    Map<String, Object> offset = Map.of("position", position);
    return (key, value, time) ->
        records.add(
            new SourceRecord(partition, offset, Work.TOPIC, null, null, key, null, value, time));
  }

  /** It is never restarted, so it reads no offsets. */
  public abstract static class Reader extends SourceTask {
    Reader() {}

    @Override
    public String version() {
      return "1";
    }

    @Override
    public void stop() {}
  }

  public static final class FromKinesis extends Reader {
    private Shards shards;

    @Override
    public void start(Map<String, String> config) {
      shards = new Shards();
    }

    @Override
    public List<SourceRecord> poll() throws InterruptedException {
      List<SourceRecord> records = new ArrayList<>();
      Page page = shards.next(WAIT.toMillis());
      while (page != null) {
        page.emit(into(records, page.shard(), page.position()));
        page = records.size() < 1000 ? shards.next(0) : null;
      }
      return records;
    }
  }

  public static final class FromKafka extends Reader {
    private KafkaConsumer<byte[], byte[]> consumer;

    @Override
    public void start(Map<String, String> config) {
      Map<String, Object> settings =
          Map.of(
              "bootstrap.servers", Work.BROKERS,
              "isolation.level", "read_committed",
              "auto.offset.reset", "earliest");
      ByteArrayDeserializer bytes = new ByteArrayDeserializer();
      consumer = new KafkaConsumer<>(settings, bytes, bytes);
      IntStream numbers = IntStream.range(0, Work.SHARDS);
      consumer.assign(numbers.mapToObj(number -> new TopicPartition(Work.INPUT, number)).toList());
    }

    @Override
    public List<SourceRecord> poll() {
      List<SourceRecord> records = new ArrayList<>();
      ConsumerRecords<byte[], byte[]> polled = consumer.poll(WAIT);
      for (TopicPartition partition : polled.partitions()) {
        List<ConsumerRecord<byte[], byte[]>> page = polled.records(partition);
        long last = page.get(page.size() - 1).offset();
        Page.Output output = into(records, partition.partition(), last);
        page.forEach(record -> output.accept(record.key(), record.value(), record.timestamp()));
      }
      return records;
    }
  }
}
