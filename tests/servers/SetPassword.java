import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.ScramCredentialInfo;
import org.apache.kafka.clients.admin.ScramMechanism;
import org.apache.kafka.clients.admin.UserScramCredentialUpsertion;

/** SetPassword BROKERS USER PASSWORD: changes a user's SCRAM-SHA-512 password. */
public final class SetPassword {
  private SetPassword() {}

  public static void main(String[] arguments) throws Exception {
    var mechanism = new ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096);
    var change = new UserScramCredentialUpsertion(arguments[1], mechanism, arguments[2]);
    try (var admin = Admin.create(Map.<String, Object>of("bootstrap.servers", arguments[0]))) {
      admin.alterUserScramCredentials(List.of(change)).all().get();
    }
  }
}
