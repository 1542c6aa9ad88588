import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Date;
import java.util.HashMap;
import java.util.Map;
import org.apache.kafka.common.record.TimestampType;
import org.apache.kafka.connect.header.Header;
import org.apache.kafka.connect.json.JsonConverter;
import org.apache.kafka.connect.sink.SinkRecord;
import org.apache.kafka.connect.storage.SimpleHeaderConverter;
import org.apache.kafka.connect.transforms.Transformation;
import org.apache.kafka.connect.transforms.predicates.Predicate;

/** Prints what Kafka Connect's own classes make of each case in a file, as one line of JSON. */
final class Oracle {
  private static final ObjectMapper MAPPER = new ObjectMapper();
  private static final JsonConverter JSON = new JsonConverter();
  private static final long DAY = 86_400_000L;

  private Oracle() {}

  public static void main(String[] arguments) throws IOException, ReflectiveOperationException {
    JSON.configure(Map.of("schemas.enable", "false"), false);
    PrintStream out = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    for (String line : Files.readAllLines(Path.of(arguments[0]))) {
      out.println(run(MAPPER.readTree(line)));
    }
  }

  @SuppressWarnings("unchecked")
  private static JsonNode run(JsonNode test) throws ReflectiveOperationException {
    String name = "org.apache.kafka.connect.transforms." + test.get("class").asText();
    Object subject = Class.forName(name).getConstructor().newInstance();
    Map<String, String> config = MAPPER.convertValue(test.get("config"), Map.class);
    SinkRecord record = read(test.get("record"));
    if (subject instanceof Predicate<?> any) {
      any.configure(config);
      return write(((Predicate<SinkRecord>) any).test(record) ? null : record, config);
    }
    Transformation<SinkRecord> transform = (Transformation<SinkRecord>) subject;
    transform.configure(config);
    try {
      record = transform.apply(record);
    } catch (RuntimeException refusal) {
      return MAPPER.createObjectNode().put("rejected", "");
    }
    return write(record, config);
  }

  private static SinkRecord read(JsonNode record) {
    String key = record.path("key").textValue();
    SinkRecord read =
        new SinkRecord(
            record.path("topic").asText("orders"),
            0,
            null,
            key != null && key.startsWith("{") ? parse(key) : key,
            null,
            parse(record.path("value").textValue()),
            0,
            record.path("timestamp").asLong(1_769_846_400_123L),
            TimestampType.CREATE_TIME);
    record
        .path("headers")
        .properties()
        .forEach(header -> read.headers().addString(header.getKey(), header.getValue().asText()));
    return read;
  }

  private static Object parse(String text) {
    return text == null ? null : JSON.toConnectData("", text.getBytes(StandardCharsets.UTF_8)).value();
  }

  private static JsonNode write(SinkRecord record, Map<String, String> config) {
    if (record == null) {
      return MAPPER.nullNode();
    }
    ObjectNode written = MAPPER.createObjectNode();
    written.put("topic", record.topic()).put("timestamp", record.timestamp());
    written.put("key", record.key() instanceof String text ? text : json(record.key(), config));
    written.put("value", json(record.value(), config));
    ObjectNode headers = written.putObject("headers");
    SimpleHeaderConverter converter = new SimpleHeaderConverter();
    for (Header header : record.headers()) {
      headers.put(header.key(), text(converter.fromConnectHeader("", "", header.schema(), header.value())));
    }
    return written;
  }

  private static String json(Object value, Map<String, String> config) {
    return text(JSON.fromConnectData("", null, withoutDates(value, config.get("target.type"))));
  }

  /** The converter writes a date only with a schema, and then as these numbers. */
  private static Object withoutDates(Object value, String type) {
    if (value instanceof Date date) {
      return "Date".equals(type) ? date.getTime() / DAY : date.getTime();
    }
    if (value instanceof Map<?, ?> fields) {
      Map<Object, Object> plain = new HashMap<>();
      fields.forEach((name, field) -> plain.put(name, withoutDates(field, type)));
      return plain;
    }
    return value;
  }

  private static String text(byte[] bytes) {
    return bytes == null ? null : new String(bytes, StandardCharsets.UTF_8);
  }
}
