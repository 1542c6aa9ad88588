import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.IOException;
import java.io.UncheckedIOException;

/** The workload, which comes in system properties. */
final class Work {
  static final String BROKERS = System.getProperty("work.brokers");
  static final String TOPIC = System.getProperty("work.topic");
  static final boolean READS_KAFKA = Boolean.getBoolean("work.reads_kafka");
  static final boolean HAS_TLS = Boolean.getBoolean("work.has_tls");
  static final String ENDPOINT = System.getProperty("work.endpoint");
  static final String INPUT = System.getProperty("work.input");
  static final int SHARDS = Integer.getInteger("work.shards");
  static final int PAGE_RECORDS = Integer.getInteger("work.page_records");
  static final int POLL_MILLIS = Integer.getInteger("work.poll_millis");
  static final int COMMIT_MILLIS = Integer.getInteger("work.commit_millis");
  static final boolean MASKS = Boolean.getBoolean("work.masks");

  private static final ObjectMapper JSON = new ObjectMapper();

  private Work() {}

  static byte[] transform(byte[] value) {
    if (!MASKS) {
      return value;
    }
    try {
      return JSON.writeValueAsBytes(((ObjectNode) JSON.readTree(value)).put("status", ""));
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }
}
