import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.errors.PolicyViolationException;
import org.apache.kafka.common.errors.ThrottlingQuotaExceededException;
import org.apache.kafka.server.policy.AlterConfigPolicy;
import org.apache.kafka.server.policy.CreateTopicPolicy;

/**
 * Makes a broker enforce the published topic rules of a managed service.
 *
 * <p>Files in the broker's folder {@code policy} change the rules while it runs:
 *
 * <ul>
 *   <li>{@code service} holds {@code msk-serverless} (the default), {@code msk-express}, {@code
 *       confluent-cloud} or {@code self-managed};
 *   <li>{@code requests-per-second} limits how many topics are created each second;
 *   <li>{@code exempt-TOPIC} frees that topic from all rules;
 *   <li>{@code no-quota-for-TOPIC} refuses that topic, as a used-up partition quota does.
 * </ul>
 */
public final class ManagedPolicy implements CreateTopicPolicy, AlterConfigPolicy {
  private static final Set<String> SERVERLESS_SETTINGS =
      Set.of(
          "cleanup.policy",
          "compression.type",
          "max.message.bytes",
          "message.timestamp.difference.max.ms",
          "message.timestamp.type",
          "retention.bytes",
          "retention.ms");
  private static final long LARGEST_MESSAGE = 8 << 20;
  private static final long SMALLEST_CONFLUENT_SEGMENT = 52_428_800;

  private final Deque<Long> recentRequests = new ArrayDeque<>();

  @Override
  public void configure(Map<String, ?> settings) {}

  @Override
  public void close() {}

  @Override
  public void validate(CreateTopicPolicy.RequestMetadata topic) {
    if (isExempt(topic.topic())) {
      return;
    }
    throttle();
    if (rule("no-quota-for-" + topic.topic(), null) != null) {
      throw new PolicyViolationException("The partition quota of this cluster is used up");
    }
    checkSettings(topic.configs());
    Short replicas = topic.replicationFactor();
    boolean needsThree = List.of("msk-express", "confluent-cloud").contains(service());
    if (needsThree && replicas != null && replicas != 3) {
      throw new PolicyViolationException("The replication factor must be 3");
    }
  }

  @Override
  public void validate(AlterConfigPolicy.RequestMetadata change) {
    ConfigResource resource = change.resource();
    if (resource.type() == ConfigResource.Type.TOPIC && !isExempt(resource.name())) {
      checkSettings(change.configs());
    }
  }

  private static boolean isExempt(String topic) {
    return topic.startsWith("__") || rule("exempt-" + topic, null) != null;
  }

  private static void checkSettings(Map<String, String> settings) {
    String service = service();
    settings.forEach(
        (name, value) -> {
          if (!isAllowed(service, name, value)) {
            throw new PolicyViolationException(service + " does not allow " + name + "=" + value);
          }
        });
  }

  private static boolean isAllowed(String service, String name, String value) {
    boolean isTooLarge =
        name.equals("max.message.bytes") && Long.parseLong(value) > LARGEST_MESSAGE;
    return switch (service) {
      case "msk-serverless" -> SERVERLESS_SETTINGS.contains(name) && !isTooLarge;
      case "msk-express" -> !name.startsWith("segment.");
      case "confluent-cloud" ->
          !isTooLarge
              && !(name.equals("segment.bytes")
                  && Long.parseLong(value) < SMALLEST_CONFLUENT_SEGMENT);
      case "self-managed" -> true;
      default -> throw new IllegalArgumentException("unknown service " + service);
    };
  }

  private synchronized void throttle() {
    String limit = rule("requests-per-second", null);
    if (limit == null) {
      return;
    }
    long now = System.nanoTime();
    recentRequests.removeIf(time -> now - time > 1_000_000_000L);
    if (recentRequests.size() >= Integer.parseInt(limit)) {
      throw new ThrottlingQuotaExceededException("Too many topic requests");
    }
    recentRequests.add(now);
  }

  private static String service() {
    return rule("service", "msk-serverless");
  }

  private static String rule(String name, String otherwise) {
    Path file = Path.of("policy", name);
    try {
      return Files.exists(file) ? Files.readString(file).trim() : otherwise;
    } catch (IOException error) {
      throw new UncheckedIOException(error);
    }
  }
}
