import com.amazonaws.services.schemaregistry.deserializers.GlueSchemaRegistryKafkaDeserializer;
import com.amazonaws.services.schemaregistry.deserializers.protobuf.ProtobufSchemaParser;
import com.amazonaws.services.schemaregistry.serializers.GlueSchemaRegistryKafkaSerializer;
import com.amazonaws.services.schemaregistry.serializers.json.JsonDataWithSchema;
import com.google.protobuf.Descriptors;
import com.google.protobuf.DynamicMessage;
import com.google.protobuf.TextFormat;
import java.util.HexFormat;
import java.util.Map;
import org.apache.avro.Schema;
import org.apache.avro.generic.GenericData;
import software.amazon.awssdk.auth.credentials.AwsBasicCredentials;
import software.amazon.awssdk.auth.credentials.StaticCredentialsProvider;

/**
 * AWS Glue's own serializer and deserializer.
 *
 * <pre>
 * GluePeer ENDPOINT write          prints a record of each format, plain and compressed, in hex
 * GluePeer ENDPOINT read HEX...    prints each record on a line
 * </pre>
 */
public final class GluePeer {
  private static final String AVRO =
      "{\"type\":\"record\",\"name\":\"Note\",\"fields\":[{\"name\":\"text\",\"type\":\"string\"},{\"name\":\"id\",\"type\":\"long\"}]}";
  private static final String JSON =
      "{\"type\":\"object\",\"properties\":{\"text\":{\"type\":\"string\"},\"id\":{\"type\":\"integer\"}}}";
  /** Glue numbers messages by their sorted names, so `Note` has neither the index 0 nor 1. */
  private static final String PROTOBUF =
      "syntax = \"proto3\"; package shop; message Note { string text = 1; int64 id = 2; }"
          + " message Basket { message Item { int32 n = 1; } map<string, Item> items = 1; }";
  private static final long ID = 9007199254740993L;

  private GluePeer() {}

  private static Object note(String format) throws Exception {
    if (format.equals("JSON")) {
      return JsonDataWithSchema.builder(JSON, "{\"text\":\"a\",\"id\":" + ID + "}").build();
    }
    if (format.equals("AVRO")) {
      GenericData.Record note = new GenericData.Record(new Schema.Parser().parse(AVRO));
      note.put("text", "a");
      note.put("id", ID);
      return note;
    }
    Descriptors.Descriptor type = ProtobufSchemaParser.parse(PROTOBUF, "note.proto").findMessageTypeByName("Note");
    return DynamicMessage.newBuilder(type)
        .setField(type.findFieldByName("text"), "a")
        .setField(type.findFieldByName("id"), ID)
        .build();
  }

  private static Map<String, Object> settings(String endpoint, String format, String compression) {
    return Map.of(
        "region", "us-east-1", "endpoint", endpoint, "registry.name", "shop", "dataFormat", format,
        "compression", compression, "schemaAutoRegistrationEnabled", true,
        "avroRecordType", "GENERIC_RECORD", "protobufMessageType", "DYNAMIC_MESSAGE");
  }

  public static void main(String[] arguments) throws Exception {
    var credentials = StaticCredentialsProvider.create(AwsBasicCredentials.create("fake", "fake"));
    if (arguments[1].equals("write")) {
      for (String format : new String[] {"AVRO", "PROTOBUF", "JSON"}) {
        for (String compression : new String[] {"NONE", "ZLIB"}) {
          var serializer = new GlueSchemaRegistryKafkaSerializer(credentials, settings(arguments[0], format, compression));
          System.out.println(HexFormat.of().formatHex(serializer.serialize("theirs-" + format, note(format))));
        }
      }
    }
    var deserializer = new GlueSchemaRegistryKafkaDeserializer(credentials, settings(arguments[0], "AVRO", "NONE"));
    for (int index = 2; index < arguments.length; index++) {
      Object read = deserializer.deserialize("ours", HexFormat.of().parseHex(arguments[index]));
      if (read instanceof DynamicMessage message) {
        System.out.println(TextFormat.printer().printToString(message).replace('\n', ' ').trim());
      } else {
        System.out.println(read instanceof JsonDataWithSchema json ? json.getPayload() : read);
      }
    }
    System.exit(0);
  }
}
