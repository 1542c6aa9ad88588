import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.node.ObjectNode;
import com.sun.net.httpserver.HttpExchange;
import com.sun.net.httpserver.HttpServer;
import java.io.IOException;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;
import java.nio.charset.StandardCharsets;
import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.hadoop.conf.Configuration;
import org.apache.iceberg.CatalogUtil;
import org.apache.iceberg.catalog.Catalog;
import org.apache.iceberg.catalog.TableIdentifier;
import org.apache.iceberg.rest.RESTCatalogAdapter;
import org.apache.iceberg.rest.RESTCatalogServlet;
import org.eclipse.jetty.ee10.servlet.ServletContextHandler;
import org.eclipse.jetty.ee10.servlet.ServletHolder;
import org.eclipse.jetty.server.Server;

/**
 * Apache Iceberg's REST catalog, behind a front that can inject faults.
 *
 * <p>Arguments: PORT SQLITE_FILE WAREHOUSE [S3_ENDPOINT]. {@code POST /job/NAME/TABLE} runs one of
 * {@link IcebergJobs}. {@code PUT /rules} replaces the rules, a JSON object with these keys:
 *
 * <ul>
 *   <li>{@code authorization}: text that the header of that name must contain.
 *   <li>{@code down}: whether each request gets a 503.
 *   <li>{@code lose_replies}: the number of snapshots to commit without a reply.
 *   <li>{@code hold_commits}: whether a request that adds a snapshot waits until this rule is gone.
 *   <li>{@code vend}: storage settings to add to each table.
 * </ul>
 *
 * {@code GET /held} counts the requests that have met {@code lose_replies} or {@code hold_commits}.
 */
public class IcebergCatalog {
  private static final ObjectMapper JSON = new ObjectMapper();
  private static final HttpClient CLIENT =
      HttpClient.newBuilder().version(HttpClient.Version.HTTP_1_1).build();
  private static final AtomicInteger REPLIES_TO_LOSE = new AtomicInteger();
  private static final AtomicInteger HELD = new AtomicInteger();
  private static volatile JsonNode rules = JSON.createObjectNode();
  private static Catalog catalog;
  private static URI backend;

  public static void main(String[] arguments) throws Exception {
    Map<String, String> settings = new HashMap<>();
    settings.putAll(Map.of("type", "jdbc", "jdbc.schema-version", "V1", "clients", "1"));
    settings.putAll(Map.of("uri", "jdbc:sqlite:" + arguments[1], "warehouse", arguments[2]));
    if (arguments.length > 3) {
      settings.putAll(Map.of("io-impl", "org.apache.iceberg.aws.s3.S3FileIO", "s3.endpoint", arguments[3]));
      settings.putAll(Map.of("s3.access-key-id", "fake", "s3.secret-access-key", "fake"));
      settings.putAll(Map.of("s3.path-style-access", "true", "client.region", "us-east-1"));
    }
    Configuration hadoop = new Configuration();
    hadoop.set("fs.file.impl", "org.apache.hadoop.fs.RawLocalFileSystem");
    catalog = CatalogUtil.buildIcebergCatalog("test", settings, hadoop);

    InetAddress loopback = InetAddress.getLoopbackAddress();
    ServletContextHandler context = new ServletContextHandler();
    context.addServlet(new ServletHolder(new RESTCatalogServlet(new RESTCatalogAdapter(catalog))), "/*");
    Server server = new Server(new InetSocketAddress(loopback, 0));
    server.setHandler(context);
    server.start();
    backend = server.getURI();

    System.setProperty("sun.net.httpserver.nodelay", "true");
    HttpServer front = HttpServer.create(new InetSocketAddress(loopback, Integer.parseInt(arguments[0])), 0);
    front.setExecutor(Executors.newCachedThreadPool());
    front.createContext("/", exchange -> {
      try {
        serve(exchange);
      } catch (Exception | AssertionError error) {
        StringWriter trace = new StringWriter();
        error.printStackTrace(new PrintWriter(trace));
        reply(exchange, 500, trace.toString());
      } finally {
        exchange.close();
      }
    });
    front.start();
  }

  private static void serve(HttpExchange exchange) throws Exception {
    String body = new String(exchange.getRequestBody().readAllBytes(), StandardCharsets.UTF_8);
    String[] path = exchange.getRequestURI().getPath().split("/");
    String login = String.valueOf(exchange.getRequestHeaders().getFirst("Authorization"));
    if (path[1].equals("rules")) {
      rules = JSON.readTree(body);
      REPLIES_TO_LOSE.set(rules.path("lose_replies").asInt());
      reply(exchange, 200, "{}");
    } else if (path[1].equals("held")) {
      reply(exchange, 200, HELD.toString());
    } else if (path[1].equals("job")) {
      Object result = IcebergJobs.run(path[2], catalog.loadTable(TableIdentifier.parse(path[3])));
      reply(exchange, 200, JSON.writeValueAsString(result));
    } else if (rules.path("down").asBoolean()) {
      reply(exchange, 503, "down");
    } else if (!login.contains(rules.path("authorization").asText())) {
      reply(exchange, 401, JSON.writeValueAsString(Map.of("error", Map.of("message", "refused " + login))));
    } else {
      forward(exchange, body);
    }
  }

  private static void forward(HttpExchange exchange, String body) throws Exception {
    boolean addsSnapshot = body.contains("add-snapshot");
    if (addsSnapshot && rules.path("hold_commits").asBoolean()) {
      HELD.incrementAndGet();
      while (rules.path("hold_commits").asBoolean()) {
        Thread.sleep(10);
      }
    }
    HttpRequest request = HttpRequest.newBuilder(backend.resolve(exchange.getRequestURI()))
        .header("Content-Type", "application/json")
        .method(exchange.getRequestMethod(), HttpRequest.BodyPublishers.ofString(body))
        .build();
    HttpResponse<String> response = CLIENT.send(request, HttpResponse.BodyHandlers.ofString());
    if (addsSnapshot && response.statusCode() == 200 && REPLIES_TO_LOSE.getAndDecrement() > 0) {
      HELD.incrementAndGet();
      return;
    }
    String text = response.body();
    if (rules.has("vend") && text.contains("metadata-location")) {
      text = ((ObjectNode) JSON.readTree(text)).set("config", rules.get("vend")).toString();
    }
    reply(exchange, response.statusCode(), text);
  }

  private static void reply(HttpExchange exchange, int status, String text) throws IOException {
    byte[] bytes = text.getBytes(StandardCharsets.UTF_8);
    exchange.getResponseHeaders().add("Content-Type", "application/json");
    exchange.sendResponseHeaders(status, bytes.length == 0 ? -1 : bytes.length);
    exchange.getResponseBody().write(bytes);
  }
}
