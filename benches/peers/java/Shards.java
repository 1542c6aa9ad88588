import java.net.URI;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Executors;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import software.amazon.awssdk.services.kinesis.KinesisClient;
import software.amazon.awssdk.services.kinesis.model.GetRecordsResponse;
import software.amazon.awssdk.services.kinesis.model.Record;
import software.amazon.awssdk.services.kinesis.model.ShardIteratorType;

/** Reads every shard from its start, at the worker's pace. It knows no reshards and no errors. */
final class Shards {
  private static final String STREAM = "orders";
  private static final long IDLE_MILLIS = 1000;
  private static final long BYTES_PER_SECOND = 2 << 20;
  private static final int THREADS = Math.max(2, Work.SHARDS / 100);

  private final BlockingQueue<Page> pages = new LinkedBlockingQueue<>();

  /** For the records of 16 full pages. */
  private final Semaphore room = new Semaphore(16 * Work.PAGE_RECORDS);

  private final ScheduledExecutorService threads = Executors.newScheduledThreadPool(THREADS);

  Shards() {
    KinesisClient client =
        KinesisClient.builder().endpointOverride(URI.create(Work.ENDPOINT)).build();
    for (int number = 0; number < Work.SHARDS; number++) {
      String shard = String.format("shardId-%012d", number);
      threads.execute(() -> poll(client, shard, open(client, shard)));
    }
  }

  /** Null if none comes in this time. */
  Page next(long millis) throws InterruptedException {
    Page page = pages.poll(millis, TimeUnit.MILLISECONDS);
    room.release(page == null ? 0 : page.records().size());
    return page;
  }

  private static String open(KinesisClient client, String shard) {
    ShardIteratorType start = ShardIteratorType.TRIM_HORIZON;
    return client
        .getShardIterator(call -> call.streamName(STREAM).shardId(shard).shardIteratorType(start))
        .shardIterator();
  }

  private void poll(KinesisClient client, String shard, String iterator) {
    GetRecordsResponse page =
        client.getRecords(call -> call.shardIterator(iterator).limit(Work.PAGE_RECORDS));
    long bytes = 0;
    for (Record record : page.records()) {
      bytes += record.data().asByteArrayUnsafe().length + record.partitionKey().length();
    }
    offer(shard, page.records());
    long wanted = page.records().isEmpty() ? IDLE_MILLIS : Work.POLL_MILLIS;
    long pause = Math.max(page.millisBehindLatest() > 0 ? 0 : wanted, bytes * 1000 / BYTES_PER_SECOND);
    String next = page.nextShardIterator();
    threads.schedule(() -> poll(client, shard, next), pause, TimeUnit.MILLISECONDS);
  }

  private void offer(String shard, List<Record> records) {
    if (!records.isEmpty()) {
      room.acquireUninterruptibly(records.size());
      pages.add(new Page(shard, records));
    }
  }
}
