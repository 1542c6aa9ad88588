import com.google.protobuf.CodedInputStream;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import software.amazon.awssdk.services.kinesis.model.Record;

/** Some records of one shard. */
record Page(String shard, List<Record> records) {
  private static final byte[] MAGIC = {(byte) 0xF3, (byte) 0x89, (byte) 0x9A, (byte) 0xC2};
  private static final int DIGEST_BYTES = 16;
  private static final int KEY = 1 << 3 | 2;
  private static final int KEY_INDEX = 1 << 3;
  private static final int RECORD = 3 << 3 | 2;

  interface Output {
    void accept(byte[] key, byte[] value, long timestamp);
  }

  String position() {
    return records.get(records.size() - 1).sequenceNumber();
  }

  /** Takes aggregates apart, without the KCL's check of each key's hash. */
  void emit(Output output) {
    for (Record record : records) {
      byte[] data = record.data().asByteArrayUnsafe();
      long timestamp = record.approximateArrivalTimestamp().toEpochMilli();
      try {
        if (isAggregate(data)) {
          unpack(data, timestamp, output);
        } else {
          byte[] key = record.partitionKey().getBytes(StandardCharsets.UTF_8);
          output.accept(key, Work.transform(data), timestamp);
        }
      } catch (IOException | NoSuchAlgorithmException error) {
        throw new UncheckedIOException(new IOException(error));
      }
    }
  }

  private static boolean isAggregate(byte[] data) throws NoSuchAlgorithmException {
    int end = data.length - DIGEST_BYTES;
    if (end <= MAGIC.length || !Arrays.equals(data, 0, MAGIC.length, MAGIC, 0, MAGIC.length)) {
      return false;
    }
    MessageDigest md5 = MessageDigest.getInstance("MD5");
    md5.update(data, MAGIC.length, end - MAGIC.length);
    return Arrays.equals(md5.digest(), 0, DIGEST_BYTES, data, end, data.length);
  }

  private static void unpack(byte[] data, long timestamp, Output output) throws IOException {
    int length = data.length - MAGIC.length - DIGEST_BYTES;
    CodedInputStream in = CodedInputStream.newInstance(data, MAGIC.length, length);
    List<byte[]> keys = new ArrayList<>();
    for (int tag = in.readTag(); tag != 0; tag = in.readTag()) {
      if (tag == KEY) {
        keys.add(in.readByteArray());
      } else if (tag == RECORD) {
        int outer = in.pushLimit(in.readRawVarint32());
        in.readTag();
        in.checkLastTagWas(KEY_INDEX);
        byte[] key = keys.get(in.readUInt32());
        in.readTag();
        output.accept(key, Work.transform(in.readByteArray()), timestamp);
        in.popLimit(outer);
      } else {
        in.skipField(tag);
      }
    }
  }
}
