//! Where AWS credentials come from, the names of role sessions, and proxies on the way to STS and S3.

mod servers;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use serde_json::json;
use shardgate_kinesis_fake::Role;
use shardgate_test_rig::{Rig, S3, Secured, TlsFront, free_port, wait_until};

use self::servers::Server;
use crate::s3_access::{local_pipeline, tool_with};
use crate::{PROGRAM, rig};

const ROLE: &str = "arn:aws:iam::123456789012:role/writer";

/// Hides the static keys that every test process gets, which come first in the AWS chain.
const NO_KEYS: [(&str, &str); 2] = [("AWS_ACCESS_KEY_ID", ""), ("AWS_SECRET_ACCESS_KEY", "")];

/// Writes a file in the rig's folder, and returns its path.
fn file(rig: &Rig, name: &str, content: &str) -> String {
    let path = rig.folder().join(name);
    fs::write(&path, content).unwrap();
    path.display().to_string()
}

/// A pipeline that keeps making MSK tokens. No broker answers, since only MSK would take them.
fn msk_pipeline() -> Rig {
    let mut rig = rig(1);
    let brokers = format!("127.0.0.1:{}", free_port());
    rig.sink(json!({ "brokers": brokers, "auth": { "type": "aws_msk_iam" } }));
    rig
}

#[test]
fn every_role_session_for_msk_has_the_same_name_and_a_name_that_the_user_sets_is_kept() {
    let mut rig = msk_pipeline();
    let token = file(&rig, "token", "a-token");
    let profiles = format!(
        "[profile keys]\naws_access_key_id = id\naws_secret_access_key = secret\n\
         [profile chained]\nrole_arn = {ROLE}\nsource_profile = keys\n\
         [profile web]\nrole_arn = {ROLE}\nweb_identity_token_file = {token}\n\
         [profile named]\nrole_arn = {ROLE}\nsource_profile = keys\nrole_session_name = ours\n"
    );
    let config = file(&rig, "config", &profiles);
    let web_identity = [("AWS_ROLE_ARN", ROLE), ("AWS_WEB_IDENTITY_TOKEN_FILE", &token)];
    let profile = |name| vec![("AWS_CONFIG_FILE", &*config), ("AWS_PROFILE", name)];
    for (source, name) in [
        (web_identity.to_vec(), "shardgate"),
        ([&web_identity[..], &[("AWS_ROLE_SESSION_NAME", "ours")]].concat(), "ours"),
        (profile("chained"), "shardgate"),
        (profile("web"), "shardgate"),
        (profile("named"), "ours"),
        // A profile comes before the web identity in the chain.
        ([&web_identity[..], &profile("named")].concat(), "ours"),
    ] {
        let sts = Server::sts();
        let endpoint = [("AWS_ENDPOINT_URL_STS", &*sts.url)];
        let _worker = rig.start_with(&[&NO_KEYS[..], &endpoint, &source].concat());
        wait_until("the role was assumed twice", || sts.notes().len() >= 2);
        assert_eq!(BTreeSet::from_iter(sts.notes()), [name.to_owned()].into(), "{source:?}");
    }
}

#[test]
fn a_rotation_by_pod_identity_is_explained_once() {
    let (mut rig, agent) = (msk_pipeline(), Server::pod_identity_agent());
    let token = file(&rig, "token", "a-token");
    let pod = [
        ("AWS_CONTAINER_CREDENTIALS_FULL_URI", &*agent.url),
        ("AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE", &token),
    ];
    let worker = rig.start_with(&[NO_KEYS, pod].concat());
    wait_until("the credentials were rotated a few times", || agent.notes().len() >= 5);
    assert!(worker.wait_for_log("Pod Identity").to_string().contains("`auth.assume_role`"));
    assert_eq!(worker.log().matches("Pod Identity").count(), 1);
}

/// Apache Kafka makes the same check as MSK, on the subject of an OAuth token.
#[test]
fn a_worker_recovers_by_itself_when_the_principal_changes_at_a_new_login() {
    let (kafka, broker) = Secured::start();
    let mut rig = Rig::new(PROGRAM, kafka, 1);
    let path = rig.folder().join("token");
    let write_token = |subject: &str| {
        let now = jiff::Timestamp::now();
        let expiry = now + Duration::from_secs(8);
        let claims = json!({ "sub": subject, "iat": now.as_second(), "exp": expiry.as_second() });
        let parts = [json!({ "alg": "none" }), claims];
        let token =
            parts.map(|part| base64_simd::URL_SAFE_NO_PAD.encode_to_string(part.to_string()) + ".");
        fs::write(path.with_extension("new"), token.concat()).unwrap();
        fs::rename(path.with_extension("new"), &path).unwrap();
    };
    write_token("admin");
    let auth = json!({ "type": "oauthbearer", "token_file": path });
    let tls = json!({ "ca_file": broker.file("ca.pem") });
    rig.sink(json!({ "brokers": broker.oauth, "tls": tls, "auth": auth }));
    let worker = rig.start();
    let is_delivered = |rig: &Rig, subject| {
        write_token(subject);
        let count = rig.ledger.count() as f64;
        worker.get("/readyz").0 == 200 && worker.metric("records_committed_total") >= count
    };
    rig.put(10);
    wait_until("the first principal has written", || is_delivered(&rig, "admin"));
    wait_until("the broker has refused the second principal", || {
        write_token("CN=admin");
        rig.put(1);
        worker.log().contains("Cannot change principals")
    });
    rig.put(10);
    wait_until("the second principal has written", || is_delivered(&rig, "CN=admin"));
    rig.finish(worker);
}

#[test]
fn a_web_identity_that_is_denied_or_has_no_token_is_named_with_its_variables() {
    let (s3, sts) = (S3::start(), Server::sts());
    let rig = local_pipeline(&s3);
    let (token, denied) = (file(&rig, "token", "hunter2"), format!("{ROLE}-denied"));
    let missing = format!("{token}-missing");
    for (role, token, cause) in
        [(&*denied, &token, "trust policy"), (ROLE, &missing, "No such file")]
    {
        let identity = [
            ("AWS_ENDPOINT_URL_STS", &*sts.url),
            ("AWS_ROLE_ARN", role),
            ("AWS_WEB_IDENTITY_TOKEN_FILE", token),
        ];
        let printed = tool_with(&rig, &["check"], &[&NO_KEYS[..], &identity].concat())
            .expect(1, &[role, "AWS_WEB_IDENTITY_TOKEN_FILE", cause]);
        assert!(!format!("{printed:?}").contains("hunter2"));
    }
}

#[test]
fn a_profile_made_by_aws_login_gives_credentials_and_an_expired_one_is_named() {
    let s3 = S3::start();
    s3.set_rules(json!({ "access_key": "of-login" }));
    let rig = local_pipeline(&s3);
    let profiles = format!(
        "[profile me]\nlogin_session = arn:aws:iam::123456789012:user/me\n\
         [profile role]\nrole_arn = {ROLE}\nsource_profile = me\n\
         [profile expired]\nlogin_session = arn:aws:iam::123456789012:user/old\n"
    );
    let config = file(&rig, "config", &profiles);
    let cli = r#"#!/bin/sh
        case "$*" in
          "configure export-credentials --format process --profile expired") printf '\nYour session has expired.\n' >&2; exit 255 ;;
          "configure export-credentials --format process --profile "*) echo '{"Version": 1, "AccessKeyId": "of-login", "SecretAccessKey": "s"}' ;;
        esac"#;
    fs::set_permissions(file(&rig, "aws", cli), fs::Permissions::from_mode(0o755)).unwrap();
    let path = format!("{}:{}", rig.folder().display(), std::env::var("PATH").unwrap());
    let sts = Server::sts();
    let check = |profile| {
        let login = [
            ("AWS_CONFIG_FILE", &*config),
            ("AWS_PROFILE", profile),
            ("AWS_ENDPOINT_URL_STS", &sts.url),
            ("PATH", &path),
        ];
        tool_with(&rig, &["check"], &[&NO_KEYS[..], &login].concat())
    };
    check("me").expect(0, &[]);
    check("role").expect(0, &[]);
    check("expired").expect(1, &["Your session has expired", "Run `aws login`"]);
}

#[test]
fn calls_to_s3_and_sts_obey_https_proxy_and_no_proxy_and_an_unreachable_proxy_is_named() {
    let (s3, proxy) = (S3::start(), Server::proxy());
    let (mut rig, sts_folder) = (local_pipeline(&s3), tempfile::tempdir().unwrap());
    // The fake's STS speaks HTTP/2, which the SDK chooses over TLS.
    rig.kinesis.add_role(Role {
        arn: ROLE.into(),
        external_id: None,
        life: Duration::from_hours(1),
    });
    let fronts = [
        TlsFront::start(&s3.endpoint(), rig.folder()),
        TlsFront::start(&rig.kinesis.endpoint(), sts_folder.path()),
    ];
    let certificates =
        fronts.each_ref().map(|front| fs::read_to_string(&front.certificate).unwrap());
    let trusted = file(&rig, "trusted.pem", &certificates.concat());
    let [s3_url, sts_url] = fronts.each_ref().map(|front| &*front.endpoint);
    let check = |rig: &Rig, https_proxy: &str, no_proxy: &str| {
        let environment = [
            ("SSL_CERT_FILE", &*trusted),
            ("AWS_ENDPOINT_URL_STS", sts_url),
            ("HTTPS_PROXY", https_proxy),
            ("NO_PROXY", no_proxy),
        ];
        let printed = tool_with(rig, &["check"], &environment);
        assert!(!format!("{printed:?}").contains("hunter2"));
        printed
    };
    let down = format!("127.0.0.1:{}", free_port());
    let (down_url, advice) =
        (format!("http://user:hunter2@{down}"), format!("the proxy {down}: check HTTPS_PROXY"));

    rig.sink(json!({ "endpoint": s3_url, "assume_role": { "arn": ROLE } }));
    check(&rig, &proxy.url, "").expect(0, &[]);
    let tunnels = proxy.notes().into_iter().map(|target| format!("https://{target}"));
    assert_eq!(BTreeSet::from_iter(tunnels), [s3_url.to_owned(), sts_url.to_owned()].into());
    check(&rig, &down_url, "127.0.0.1").expect(0, &[]);
    check(&rig, &down_url, "").expect(1, &["the call to STS failed", "refused", &advice]);
    rig.sink(json!({ "assume_role": null }));
    check(&rig, &down_url, "").expect(1, &["cannot list", "refused", &advice]);
}
