//! A real Kafka with production security: TLS, SASL and ACLs.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::process::Command;

use tempfile::TempDir;

use crate::Kafka;
use crate::process::free_port;

/// The password of every user, and of the client's private key.
pub const PASSWORD: &str = "hunter2";

/// The addresses of a broker's secured listeners. The user `admin` may do anything, and so may the
/// test itself on the plain listener. The user `app` may do what it is granted.
pub struct Secured {
    /// TLS, with a client certificate required.
    pub mutual_tls: String,
    pub sasl_tls: String,
    pub sasl_plaintext: String,
    /// TLS with only OAUTHBEARER. This listener requires a new login every two seconds.
    pub oauth: String,
    plain: String,
    folder: TempDir,
}

/// A permission.
#[derive(Clone, Copy, Debug)]
pub enum Acl<'a> {
    ReadTopic(&'a str),
    WriteTopic(&'a str),
    CreateTopic(&'a str),
    DescribeConfigs(&'a str),
    DescribeTopic(&'a str),
    AlterTopic(&'a str),
    ReadGroup(&'a str),
    /// For all ids with this prefix.
    WriteTransactionalIds(&'a str),
}

impl Secured {
    pub fn start() -> (Kafka, Self) {
        let folder = TempDir::new().unwrap();
        make_certificates(&folder);
        let [mutual_tls, sasl_tls, sasl_plaintext, oauth] =
            [(); 4].map(|()| format!("127.0.0.1:{}", free_port()));
        let file = |name: &str| folder.path().join(name).display().to_string();
        let module = "sasl.jaas.config=org.apache.kafka.common.security";
        let oauth_module = format!(
            "{module}.oauthbearer.OAuthBearerLoginModule required unsecuredLoginStringClaim_sub=\"broker\";"
        );
        let mut settings = format!(
            "listeners=SSL://{mutual_tls},SASL_SSL://{sasl_tls},SASL_PLAINTEXT://{sasl_plaintext},OAUTH://{oauth}
            listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL,SASL_PLAINTEXT:SASL_PLAINTEXT,OAUTH:SASL_SSL
            ssl.keystore.type=PEM
            ssl.keystore.location={}
            ssl.truststore.type=PEM
            ssl.truststore.location={}
            listener.name.ssl.ssl.client.auth=required
            sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
            listener.name.oauth.sasl.enabled.mechanisms=OAUTHBEARER
            listener.name.oauth.oauthbearer.connections.max.reauth.ms=2000
            listener.name.oauth.oauthbearer.{oauth_module}
            listener.name.sasl_plaintext.sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512,OAUTHBEARER
            listener.name.sasl_plaintext.oauthbearer.{oauth_module}
            authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
            super.users=User:ANONYMOUS;User:admin;User:CN=admin
            --add-scram=SCRAM-SHA-256=[name=admin,password={PASSWORD}]
            --add-scram=SCRAM-SHA-512=[name=admin,password={PASSWORD}]
            --add-scram=SCRAM-SHA-512=[name=app,password={PASSWORD}]",
            file("broker.pem"),
            file("ca.pem"),
        );
        for listener in ["listener.name.sasl_ssl", "listener.name.sasl_plaintext"] {
            settings += &format!(
                "
                {listener}.plain.{module}.plain.PlainLoginModule required user_admin=\"{PASSWORD}\";
                {listener}.scram-sha-256.{module}.scram.ScramLoginModule required;
                {listener}.scram-sha-512.{module}.scram.ScramLoginModule required;"
            );
        }
        let mut kafka = Kafka::own(&settings.lines().map(str::trim).collect::<Vec<_>>());
        kafka.start();
        let plain = kafka.brokers.clone();
        (kafka, Self { mutual_tls, sasl_tls, sasl_plaintext, oauth, plain, folder })
    }

    /// The path of `ca.pem`, `client.pem`, `client.key`, or `stranger.pem`, a CA that signed nothing.
    pub fn file(&self, name: &str) -> String {
        self.folder.path().join(name).display().to_string()
    }

    /// Changes a user's password for SCRAM-SHA-512.
    pub fn set_password(&self, user: &str, password: &str) {
        let jars = format!("{}/connect/*", crate::required_env("SHARDGATE_SERVERS"));
        let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../servers/SetPassword.java");
        let mut java = Command::new("java");
        java.args(["-XX:TieredStopAtLevel=1", "-cp", &jars, source, &self.plain, user, password]);
        crate::Running::start(&mut java).finish().expect(0, &[]);
    }

    /// Grants `app` a permission, with version 1 of CreateAcls, which the Rust client lacks.
    pub fn grant(&self, acl: Acl<'_>) {
        const TOPIC: u8 = 2;
        const GROUP: u8 = 3;
        const TRANSACTIONAL_ID: u8 = 5;
        const LITERAL: u8 = 3;
        const PREFIXED: u8 = 4;
        const ALLOW: u8 = 3;
        let (resource, name, pattern, operation) = match acl {
            Acl::ReadTopic(name) => (TOPIC, name, LITERAL, 3),
            Acl::WriteTopic(name) => (TOPIC, name, LITERAL, 4),
            Acl::CreateTopic(name) => (TOPIC, name, LITERAL, 5),
            Acl::DescribeTopic(name) => (TOPIC, name, LITERAL, 8),
            Acl::AlterTopic(name) => (TOPIC, name, LITERAL, 7),
            Acl::ReadGroup(name) => (GROUP, name, LITERAL, 3),
            Acl::DescribeConfigs(name) => (TOPIC, name, LITERAL, 10),
            Acl::WriteTransactionalIds(prefix) => (TRANSACTIONAL_ID, prefix, PREFIXED, 4),
        };
        let text = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
        let header = [&[0, 30, 0, 1, 0, 0, 0, 1], &text("test")[..]].concat();
        let request = [
            &header[..],
            &[0, 0, 0, 1, resource],
            &text(name),
            &[pattern],
            &text("User:app"),
            &text("*"),
            &[operation, ALLOW],
        ]
        .concat();
        let mut socket = TcpStream::connect(&self.plain).unwrap();
        socket.write_all(&[&(request.len() as u32).to_be_bytes(), &request[..]].concat()).unwrap();
        // The length, the request's id, the throttle time, the count, and then the error code.
        let mut response = [0; 18];
        socket.read_exact(&mut response).unwrap();
        assert_eq!(response[12..], [0, 0, 0, 1, 0, 0], "granting {acl:?}");
    }
}

fn make_certificates(folder: &TempDir) {
    let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
    for arguments in [
        "-nodes -keyout ca.key -out ca.pem -subj /CN=ca".to_owned(),
        "-nodes -keyout stranger.key -out stranger.pem -subj /CN=stranger".to_owned(),
        format!(
            "-nodes -keyout broker.key -out broker.crt -subj /CN=broker {signed} -addext subjectAltName=IP:127.0.0.1"
        ),
        format!(
            "-passout pass:{PASSWORD} -keyout client.key -out client.pem -subj /CN=admin {signed}"
        ),
    ] {
        let mut command = Command::new("openssl");
        command.args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256".split(' '));
        let made = command.args(arguments.split(' ')).current_dir(folder).output().unwrap();
        assert!(made.status.success(), "{}", String::from_utf8_lossy(&made.stderr));
    }
    let parts =
        ["broker.key", "broker.crt"].map(|name| std::fs::read(folder.path().join(name)).unwrap());
    std::fs::write(folder.path().join("broker.pem"), parts.concat()).unwrap();
}
