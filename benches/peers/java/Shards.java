import java.net.URI;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.Executors;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.function.Consumer;
import software.amazon.awssdk.services.kinesis.KinesisAsyncClient;
import software.amazon.awssdk.services.kinesis.KinesisClient;
import software.amazon.awssdk.services.kinesis.model.GetRecordsResponse;
import software.amazon.awssdk.services.kinesis.model.Record;
import software.amazon.awssdk.services.kinesis.model.ShardIteratorType;
import software.amazon.awssdk.services.kinesis.model.SubscribeToShardEvent;
import software.amazon.awssdk.services.kinesis.model.SubscribeToShardRequest;
import software.amazon.awssdk.services.kinesis.model.SubscribeToShardResponseHandler;

/** Reads every shard from its start, at the worker's pace. It knows no reshards and no errors. */
final class Shards {
  private static final String STREAM = "orders";
  private static final String CONSUMER =
      "arn:aws:kinesis:us-east-1:123456789012:stream/orders/consumer/peers:1";
  private static final long PAUSE_MILLIS = 200;
  private static final long BYTES_PER_SECOND = 2 << 20;
  private static final int THREADS = Math.max(2, Work.SHARDS / 100);

  private final BlockingQueue<Page> pages = new LinkedBlockingQueue<>();

  /** For the records of 16 full pages. */
  private final Semaphore room = new Semaphore(16 * Work.PAGE_RECORDS);

  private final ScheduledExecutorService threads = Executors.newScheduledThreadPool(THREADS);

  Shards() {
    Consumer<String> read = Work.MODE.equals("fan_out") ? subscriber() : poller();
    for (int shard = 0; shard < Work.SHARDS; shard++) {
      read.accept(String.format("shardId-%012d", shard));
    }
  }

  /** Null if none comes in this time. */
  Page next(long millis) throws InterruptedException {
    Page page = pages.poll(millis, TimeUnit.MILLISECONDS);
    room.release(page == null ? 0 : page.records().size());
    return page;
  }

  private Consumer<String> poller() {
    KinesisClient client =
        KinesisClient.builder().endpointOverride(URI.create(Work.ENDPOINT)).build();
    return shard -> threads.execute(() -> poll(client, shard, open(client, shard)));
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
    long pause = Math.max(PAUSE_MILLIS, bytes * 1000 / BYTES_PER_SECOND);
    String next = page.nextShardIterator();
    threads.schedule(() -> poll(client, shard, next), pause, TimeUnit.MILLISECONDS);
  }

  private Consumer<String> subscriber() {
    KinesisAsyncClient client =
        KinesisAsyncClient.builder().endpointOverride(URI.create(Work.ENDPOINT)).build();
    return shard ->
        client.subscribeToShard(
            SubscribeToShardRequest.builder()
                .consumerARN(CONSUMER)
                .shardId(shard)
                .startingPosition(start -> start.type(ShardIteratorType.TRIM_HORIZON))
                .build(),
            SubscribeToShardResponseHandler.builder()
                .onError(Throwable::printStackTrace)
                .subscriber(event -> offer(shard, ((SubscribeToShardEvent) event).records()))
                .build());
  }

  private void offer(String shard, List<Record> records) {
    if (!records.isEmpty()) {
      room.acquireUninterruptibly(records.size());
      pages.add(new Page(shard, records));
    }
  }
}
