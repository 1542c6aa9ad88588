//! One certificate for the broker and the replayed Kinesis, in the form that each program needs.

use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use shardgate_test_rig::{Kafka, free_port, self_signed};
use tempfile::TempDir;
use tokio_rustls::TlsAcceptor;

const STORE_PASSWORD: &str = "changeit";

pub struct Tls {
    /// The address of the broker's TLS listener.
    pub brokers: String,
    folder: TempDir,
}

impl Tls {
    pub fn new() -> Self {
        let brokers = format!("127.0.0.1:{}", free_port());
        let tls = Self { brokers, folder: TempDir::new().unwrap() };
        let pair = String::from_utf8(self_signed("peers")).unwrap();
        std::fs::write(tls.file("pair.pem"), &pair).unwrap();
        std::fs::write(tls.certificate(), &pair[pair.find("-----BEGIN CERT").unwrap()..]).unwrap();
        let mut keytool = Command::new("keytool");
        keytool.args(["-importcert", "-noprompt", "-storepass", STORE_PASSWORD]);
        keytool.arg("-file").arg(tls.certificate()).arg("-keystore").arg(tls.file("trust.p12"));
        assert!(keytool.output().unwrap().status.success());
        tls
    }

    /// Starts a broker that has a plain listener too, for the checker.
    pub fn start_kafka(&self) -> Kafka {
        let mut kafka = Kafka::own(&[
            &format!("listeners=SSL://{}", self.brokers),
            "listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL",
            "ssl.keystore.type=PEM",
            &format!("ssl.keystore.location={}", self.file("pair.pem").display()),
        ]);
        kafka.start();
        kafka
    }

    pub fn acceptor(&self) -> TlsAcceptor {
        let chain = vec![CertificateDer::from_pem_file(self.certificate()).unwrap()];
        let key = PrivateKeyDer::from_pem_file(self.file("pair.pem")).unwrap();
        let provider = Arc::new(rustls::crypto::aws_lc_rs::default_provider());
        let config = ServerConfig::builder_with_provider(provider);
        let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        Arc::new(config.with_single_cert(chain, key).unwrap()).into()
    }

    pub fn certificate(&self) -> PathBuf {
        self.file("certificate.pem")
    }

    /// The options that make Java trust the certificate.
    pub fn java_options(&self) -> [String; 2] {
        [
            format!("-Djavax.net.ssl.trustStore={}", self.file("trust.p12").display()),
            format!("-Djavax.net.ssl.trustStorePassword={STORE_PASSWORD}"),
        ]
    }

    fn file(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }
}
