use aws_sdk_kinesis::config::interceptors::BeforeTransmitInterceptorContextRef as Sending;
use aws_sdk_kinesis::config::{
    BehaviorVersion, ConfigBag, Credentials, Intercept, Region, RuntimeComponents,
};
use aws_sdk_kinesis::error::BoxError;
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use shardgate_kinesis_fake::{FakeKinesis, STREAM, Shard as FakeShard};
use tokio::time::timeout;

use super::*;

/// Nothing may be sent with these.
pub(crate) fn client(stream: &str) -> StreamClient {
    client_for("http://127.0.0.1:1/below", stream)
}

fn client_for(endpoint: &str, stream: &str) -> StreamClient {
    let config = Config::builder()
        .behavior_version(BehaviorVersion::latest())
        .credentials_provider(Credentials::new("id", "secret", Some("token".into()), None, "test"))
        .endpoint_url(endpoint)
        .region(Region::new("eu-west-1"));
    StreamClient::new(Arc::new(ServiceClient::new(config, String::new()).unwrap()), stream)
}

/// Keeps the request in place of sending it.
#[derive(Clone, Debug, Default)]
struct Keep(Arc<Mutex<Option<HttpRequest>>>);

impl Intercept for Keep {
    fn name(&self) -> &'static str {
        "Keep"
    }

    fn read_before_transmit(
        &self,
        sending: &Sending<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        *self.0.lock().unwrap() = sending.request().try_clone();
        Err("kept".into())
    }
}

#[tokio::test]
async fn a_request_after_the_pattern_has_the_body_and_the_signature_of_the_sdk_s_own() {
    for stream in ["orders", "arn:aws:kinesis:eu-west-1:123456789012:stream/orders"] {
        let (client, keep) = (client(stream), Keep::default());
        let call = client.service.sdk.get_records().shard_iterator("AAA/+=").limit(250);
        let call = call.set_stream_arn(client.arn.clone()).customize().interceptor(keep.clone());
        call.send().await.unwrap_err();
        let theirs = keep.0.lock().unwrap().take().unwrap();
        let time = format!("{}+0000", theirs.headers().get("x-amz-date").unwrap());
        let time = jiff::Timestamp::strptime("%Y%m%dT%H%M%SZ%z", time).unwrap();

        let pattern = client.new_pattern().await.unwrap();
        let ours = pattern.request_at(client.records_body("AAA/+=", 250), time).unwrap();
        assert_eq!(ours.uri(), theirs.uri());
        assert_eq!(ours.body().bytes(), theirs.body().bytes());
        for name in ["authorization", "x-amz-security-token", "x-amz-target", "user-agent"] {
            assert_eq!(ours.headers()[name], theirs.headers().get(name).unwrap());
        }
    }
}

pub(crate) fn fake() -> (FakeKinesis, StreamClient) {
    let fake = FakeKinesis::start(1).unwrap();
    fake.add_user("id", "secret", "token");
    let client = client_for(&fake.endpoint(), STREAM);
    (fake, client)
}

#[tokio::test]
async fn a_small_page_of_unknown_length_does_not_wait_for_room_for_the_largest() {
    let (fake, client) = fake();
    fake.omit_content_length();
    let budget = Budget::new(64 << 20);
    let held = budget.reserve(63 << 20).await;
    let iterator = client.iterator(&FakeShard::id(0), None).await.unwrap();
    let page = timeout(Duration::from_secs(60), client.records(&iterator, 1, Some(&budget))).await;
    assert!(page.expect("it waits for memory").unwrap().0.records.is_empty());

    drop(held);
    fake.stream(|stream| stream.put("key", vec![7; 500_000]));
    let (page, reservation, _) = client.records(&iterator, 1, Some(&budget)).await.unwrap();
    assert!(page.records[0].data == vec![7; 500_000] && reservation.is_some());
}
