import java.io.IOException;
import java.math.BigDecimal;
import java.nio.ByteBuffer;
import java.time.temporal.Temporal;
import java.util.ArrayList;
import java.util.Base64;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import java.util.UUID;
import org.apache.iceberg.DataFile;
import org.apache.iceberg.FileScanTask;
import org.apache.iceberg.ManifestFile;
import org.apache.iceberg.PartitionKey;
import org.apache.iceberg.RewriteFiles;
import org.apache.iceberg.Snapshot;
import org.apache.iceberg.Table;
import org.apache.iceberg.data.IcebergGenerics;
import org.apache.iceberg.data.InternalRecordWrapper;
import org.apache.iceberg.data.Record;
import org.apache.iceberg.data.parquet.GenericParquetReaders;
import org.apache.iceberg.data.parquet.GenericParquetWriter;
import org.apache.iceberg.expressions.Expressions;
import org.apache.iceberg.io.CloseableIterable;
import org.apache.iceberg.io.DataWriter;
import org.apache.iceberg.parquet.Parquet;
import org.apache.iceberg.types.Comparators;
import org.apache.iceberg.types.Types;

/** Reads and maintains a table with Iceberg's Java library. */
class IcebergJobs {
  static Object run(String job, Table table) throws IOException {
    Snapshot current = table.currentSnapshot();
    switch (job) {
      case "rows" -> {
        return plain(all(IcebergGenerics.read(table).build()));
      }
      case "files" -> {
        return files(table);
      }
      case "manifests" -> {
        return current.allManifests(table.io()).size();
      }
      case "audit" -> audit(table);
      case "rewrite" -> rewrite(table, current);
      case "drop-and-add-again" -> {
        // Hadoop spells a rewritten file's URL differently, so the sink would spare that file anyway.
        DataFile file = all(table.newScan().includeColumnStats().planFiles()).stream().map(FileScanTask::file)
            .filter(each -> !each.location().contains("rewritten-")).findFirst().orElseThrow();
        table.newDelete().deleteFile(file).commit();
        table.newAppend().appendFile(file).commit();
      }
      case "expire" -> table.expireSnapshots().expireOlderThan(Long.MAX_VALUE).retainLast(1).commit();
      case "roll-back" -> table.manageSnapshots().rollbackTo(current.parentId()).commit();
      case "tag" -> table.manageSnapshots().createTag("kept", current.snapshotId()).commit();
      case "tagged-rows" -> {
        return all(IcebergGenerics.read(table).useSnapshot(table.snapshot("kept").snapshotId()).build()).size();
      }
      default -> throw new IllegalArgumentException(job);
    }
    return true;
  }

  private static <T> List<T> all(CloseableIterable<T> items) throws IOException {
    try (items) {
      List<T> list = new ArrayList<>();
      items.forEach(list::add);
      return list;
    }
  }

  /** The names of all files that any snapshot uses. */
  private static Set<String> files(Table table) throws IOException {
    Set<String> names = new TreeSet<>();
    for (Snapshot snapshot : table.snapshots()) {
      names.add(snapshot.manifestListLocation());
      snapshot.allManifests(table.io()).stream().map(ManifestFile::path).forEach(names::add);
      for (FileScanTask task : all(table.newScan().useSnapshot(snapshot.snapshotId()).planFiles())) {
        names.add(task.file().location());
        task.deletes().forEach(file -> names.add(file.location()));
      }
    }
    return names;
  }

  /** Checks that each row is in its partition, and that a search for any of its values finds its file. */
  private static void audit(Table table) throws IOException {
    InternalRecordWrapper wrapper = new InternalRecordWrapper(table.schema().asStruct());
    for (FileScanTask task : all(table.newScan().planFiles())) {
      DataFile file = task.file();
      List<Record> rows = all(Parquet.read(table.io().newInputFile(file.location())).project(table.schema())
          .createReaderFunc(type -> GenericParquetReaders.buildReader(table.schema(), type)).<Record>build());
      require(rows.size() == file.recordCount(), "the count of " + file);
      PartitionKey key = new PartitionKey(task.spec(), table.schema());
      for (Record row : rows) {
        key.partition(wrapper.wrap(row));
        require(Comparators.forType(task.spec().partitionType()).compare(key, file.partition()) == 0,
            key + " in " + file.partition());
        for (Types.NestedField column : table.schema().columns()) {
          Object value = table.schema().accessorForField(column.fieldId()).get(wrapper);
          if (column.type().isPrimitiveType() && !"NaN".equals(String.valueOf(value))) {
            var search = value == null ? Expressions.isNull(column.name()) : Expressions.equal(column.name(), value);
            List<FileScanTask> found = all(table.newScan().filter(search).planFiles());
            require(found.stream().anyMatch(each -> each.file().location().equals(file.location())), search + " in " + file);
          }
        }
      }
    }
  }

  private static void require(boolean holds, String what) {
    if (!holds) {
      throw new AssertionError("wrong: " + what);
    }
  }

  /** Replaces all data files with one for each partition, as a compaction does. */
  private static void rewrite(Table table, Snapshot base) throws IOException {
    RewriteFiles rewrite = table.newRewrite().validateFromSnapshot(base.snapshotId()).dataSequenceNumber(base.sequenceNumber());
    all(table.newScan().useSnapshot(base.snapshotId()).planFiles()).forEach(task -> rewrite.deleteFile(task.file()));
    Map<PartitionKey, List<Record>> partitions = new HashMap<>();
    for (Record row : all(IcebergGenerics.read(table).useSnapshot(base.snapshotId()).project(table.schema()).build())) {
      PartitionKey key = new PartitionKey(table.spec(), table.schema());
      key.partition(new InternalRecordWrapper(table.schema().asStruct()).wrap(row));
      partitions.computeIfAbsent(key, unused -> new ArrayList<>()).add(row);
    }
    for (var partition : partitions.entrySet()) {
      String location = table.locationProvider().newDataLocation("rewritten-" + UUID.randomUUID() + ".parquet");
      DataWriter<Record> writer = Parquet.writeData(table.io().newOutputFile(location)).forTable(table)
          .createWriterFunc(GenericParquetWriter::create).withPartition(partition.getKey()).build();
      try (writer) {
        partition.getValue().forEach(writer::write);
      }
      rewrite.addFile(writer.toDataFile());
    }
    rewrite.commit();
  }

  /** The value in JSON's types. Bytes become base64, and decimals and times become text. */
  private static Object plain(Object value) {
    Map<Object, Object> fields = new LinkedHashMap<>();
    if (value instanceof Record record) {
      record.struct().fields().forEach(field -> fields.put(field.name(), plain(record.getField(field.name()))));
      return fields;
    } else if (value instanceof Map<?, ?> map) {
      map.forEach((key, item) -> fields.put(key, plain(item)));
      return fields;
    } else if (value instanceof List<?> list) {
      return list.stream().map(IcebergJobs::plain).toList();
    } else if (value instanceof ByteBuffer buffer) {
      return plain(org.apache.iceberg.util.ByteBuffers.toByteArray(buffer));
    } else if (value instanceof byte[] bytes) {
      return Base64.getEncoder().encodeToString(bytes);
    } else if (value instanceof BigDecimal decimal) {
      return decimal.toPlainString();
    }
    return value instanceof Temporal ? value.toString() : value;
  }
}
