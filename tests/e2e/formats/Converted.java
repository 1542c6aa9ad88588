import java.math.BigDecimal;
import java.nio.charset.StandardCharsets;
import java.util.Date;
import java.util.List;
import java.util.Map;
import org.apache.kafka.connect.data.Decimal;
import org.apache.kafka.connect.data.Schema;
import org.apache.kafka.connect.data.SchemaBuilder;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.data.Timestamp;
import org.apache.kafka.connect.json.JsonConverter;

/** Prints JsonConverter's envelope of an order, and then what it reads from the given one. */
final class Converted {
  private Converted() {}

  public static void main(String[] arguments) {
    Schema schema =
        SchemaBuilder.struct()
            .field("id", Schema.INT64_SCHEMA)
            .field("total", Decimal.schema(2))
            .field("at", Timestamp.SCHEMA)
            .field("days", SchemaBuilder.array(org.apache.kafka.connect.data.Date.SCHEMA))
            .field("token", Schema.BYTES_SCHEMA)
            .field("note", Schema.OPTIONAL_STRING_SCHEMA);
    Struct order =
        new Struct(schema)
            .put("id", (1L << 53) + 1)
            .put("total", new BigDecimal("-12345678901234567890.10"))
            .put("at", new Date(1_769_846_400_123L))
            .put("days", List.of(new Date(86_400_000L)))
            .put("token", new byte[] {0, -1});
    try (JsonConverter converter = new JsonConverter()) {
      converter.configure(Map.of(), false);
      byte[] envelope = converter.fromConnectData("topic", schema, order);
      System.out.println(new String(envelope, StandardCharsets.UTF_8));
      byte[] given = arguments[0].getBytes(StandardCharsets.UTF_8);
      System.out.println(converter.toConnectData("topic", given).value());
    }
  }
}
