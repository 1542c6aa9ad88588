import java.util.List;
import java.util.Map;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.connect.connector.Task;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.source.SourceConnector;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.source.SourceTask;

/** The least that gives a real Kafka Connect a connector with a task, a topic and an offset. */
public final class OneRecord extends SourceConnector {
  private Map<String, String> config;

  @Override
  public String version() {
    return "1";
  }

  @Override
  public void start(Map<String, String> given) {
    config = given;
  }

  @Override
  public Class<? extends Task> taskClass() {
    return Writer.class;
  }

  @Override
  public List<Map<String, String>> taskConfigs(int most) {
    return List.of(config);
  }

  @Override
  public void stop() {}

  @Override
  public ConfigDef config() {
    return new ConfigDef().define("topic", ConfigDef.Type.STRING, ConfigDef.Importance.HIGH, "Where to write.");
  }

  /** Writes one record each time that it starts. */
  public static final class Writer extends SourceTask {
    private String topic;

    @Override
    public String version() {
      return "1";
    }

    @Override
    public void start(Map<String, String> config) {
      topic = config.get("topic");
    }

    @Override
    public List<SourceRecord> poll() throws InterruptedException {
      if (topic == null) {
        Thread.sleep(50);
        return List.of();
      }
      SourceRecord record = new SourceRecord(Map.of("split", "a"), Map.of("at", 1), topic, Schema.STRING_SCHEMA, "x");
      topic = null;
      return List.of(record);
    }

    @Override
    public void stop() {}
  }
}
