//! Logins, and the credentials that a catalog vends.

use std::time::Duration;

use serde_json::json;
use shardgate_test_rig::{IcebergCatalog, S3, Tap, TokenEndpoint};

use super::{TABLE, assert_ids, into_catalog, put};

#[test]
fn each_login_is_sent_and_files_are_written_with_the_vended_credentials() {
    let (s3, tokens) = (S3::start(), TokenEndpoint::start(Duration::from_secs(600)));
    let catalog = IcebergCatalog::start(Some(&s3));
    let tap = Tap::start(s3.endpoint().trim_start_matches("http://"));
    let vend = json!({
        "s3.endpoint": format!("http://{}", tap.address), "client.region": "eu-north-1",
        "s3.access-key-id": "vended", "s3.secret-access-key": "vended-secret", "s3.session-token": "vended-token",
    });
    let oauth = json!({ "token_endpoint": tokens.url, "client_id": "app", "scope": "kafka", "client_secret": shardgate_test_rig::PASSWORD });
    let logins = [
        (json!({ "token": "fixed-token" }), "Bearer fixed-token"),
        (oauth, "Bearer ey"),
        (
            json!({ "type": "sigv4", "service": "glue", "region": "eu-west-1" }),
            "/eu-west-1/glue/aws4_request",
        ),
    ];
    let mut rig = into_catalog(&catalog, 1, json!({ "storage": null }));
    // Nothing listens there.
    rig.environment.push(("AWS_ENDPOINT_URL", "http://127.0.0.1:1".into()));
    for (id, (auth, header)) in logins.into_iter().enumerate() {
        rig.sink(json!({ "catalog": { "url": catalog.url(), "auth": auth } }));
        catalog.set_rules(json!({ "authorization": "something else" }));
        put(&rig, [json!({ "id": id })]);
        let worker = rig.start();
        worker.wait_for_error("(HTTP 401): check `catalog.auth`");
        catalog.set_rules(json!({ "authorization": header, "vend": vend }));
        worker.wait_for_metric("records_committed_total", 1);
        assert!(![header, "vended-"].iter().any(|secret| worker.log().contains(secret)));
        worker.stop();
    }
    assert_ids(catalog.rows(TABLE), 3);
    let sent = tap.sent().concat();
    assert!(
        sent.contains("Credential=vended/")
            && sent.contains("/eu-north-1/s3/")
            && sent.contains("vended-token")
    );
    assert!(!sent.contains("Credential=fake"));
}
