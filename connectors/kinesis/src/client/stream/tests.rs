use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::SystemTime;

use aws_credential_types::provider::future;
use aws_runtime::static_stability::StaticStabilityCache;
use aws_sdk_kinesis::config::interceptors::{
    BeforeTransmitInterceptorContextMut, BeforeTransmitInterceptorContextRef,
};
use aws_sdk_kinesis::config::{
    AsyncSleep, BehaviorVersion, ConfigBag, Intercept, ProvideCredentials, Region,
    RuntimeComponents, SharedCredentialsProvider, Sleep,
};
use aws_sdk_kinesis::operation::get_records::GetRecordsOutput;
use aws_smithy_runtime_api::client::http::{HttpConnector, HttpConnectorFuture};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_types::body::SdkBody;
use aws_types::SdkConfig;
use aws_types::endpoint_config::AccountIdEndpointMode;
use aws_types::sdk_config::Builder;
use bytes::Bytes;
use jiff::{SignedDuration, Timestamp};
use shardgate_kinesis_fake::{Call, FakeKinesis, Fault, STREAM, Shard as FakeShard};
use tokio::time::timeout;

use super::*;

const ARN: &str = "arn:aws:kinesis:eu-west-1:123456789012:stream/orders";

#[derive(Debug)]
struct TokioSleep;

impl AsyncSleep for TokioSleep {
    fn sleep(&self, duration: Duration) -> Sleep {
        Sleep::new(tokio::time::sleep(duration))
    }
}

fn credentials(account_id: Option<&str>) -> Credentials {
    let mut builder = Credentials::builder()
        .access_key_id("id")
        .secret_access_key("secret")
        .session_token("token")
        .provider_name("test");
    builder.set_account_id(account_id.map(Into::into));
    builder.build()
}

fn sdk_config() -> Builder {
    SdkConfig::builder()
        .behavior_version(BehaviorVersion::latest())
        .credentials_provider(SharedCredentialsProvider::new(credentials(None)))
        .identity_cache(StaticStabilityCache::builder().build())
        .sleep_impl(TokioSleep)
        .region(Region::new("eu-west-1"))
}

fn client_for(config: Builder, endpoint: Option<&str>, stream: &str) -> StreamClient {
    StreamClient::new(Arc::new(ServiceClient::new(&config.build(), endpoint).unwrap()), stream)
}

/// An HTTP client that sends nothing, and returns this response.
#[derive(Debug)]
struct CannedResponse(http::Response<Bytes>);

impl HttpConnector for CannedResponse {
    fn call(&self, _: HttpRequest) -> HttpConnectorFuture {
        HttpConnectorFuture::ready(Ok(self.0.clone().map(SdkBody::from).try_into().unwrap()))
    }
}

fn responding_with(response: http::Response<Bytes>) -> aws_sdk_kinesis::config::Builder {
    Config::builder().http_client(sdk_http_client(CannedResponse(response)))
}

/// A client for [`parse_with_sdk`]. No test may send a request with it.
pub(crate) fn offline_client() -> StreamClient {
    client_for(sdk_config(), Some("http://127.0.0.1:1"), "orders")
}

/// Lets the SDK parse `response` as the result of GetRecords. Nothing is sent.
pub(crate) async fn parse_with_sdk(
    client: &StreamClient,
    response: http::Response<Bytes>,
) -> Result<GetRecordsOutput, CallError> {
    let call = client.service.sdk.get_records().shard_iterator("none").customize();
    let output = call.config_override(responding_with(response)).send().await;
    output.map_err(|error| CallError::new("GetRecords", &client.target, &error))
}

/// Captures the SDK's signed request, and stops the call before it is sent.
#[derive(Clone, Debug, Default)]
struct Capture(Arc<Mutex<Option<HttpRequest>>>);

impl Intercept for Capture {
    fn name(&self) -> &'static str {
        "Capture"
    }

    /// Removes the SDK's usage metrics (`m/...`) from the user agent, because `Signer` sends none.
    fn modify_before_signing(
        &self,
        context: &mut BeforeTransmitInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let headers = context.request_mut().headers_mut();
        for name in ["user-agent", "x-amz-user-agent"] {
            let parts =
                headers.get(name).unwrap().split(' ').filter(|part| !part.starts_with("m/"));
            let value = Vec::from_iter(parts).join(" ");
            headers.insert(name, value);
        }
        Ok(())
    }

    fn read_before_transmit(
        &self,
        context: &BeforeTransmitInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        *self.0.lock().unwrap() = context.request().try_clone();
        Err("captured".into())
    }
}

/// Checks that the SDK and `Signer` build the same request, and returns its URL. Nothing is sent.
async fn assert_same_request_as_sdk(client: &StreamClient) -> String {
    let capture = Capture::default();
    let call = client.service.sdk.get_records().shard_iterator("AAA/+=").limit(250);
    let call = call.set_stream_arn(client.arn.clone()).customize().interceptor(capture.clone());
    call.config_override(responding_with(http::Response::default())).send().await.unwrap_err();
    let theirs = capture.0.lock().unwrap().take().unwrap();
    let time = format!("{}+0000", theirs.headers().get("x-amz-date").unwrap());
    let time = Timestamp::strptime("%Y%m%dT%H%M%SZ%z", time).unwrap();

    let identity = client.service.credentials.get().await.unwrap();
    let endpoint = client.endpoint(&identity).await.unwrap();
    let call =
        GetRecords { shard_iterator: "AAA/+=", limit: 250, stream_arn: client.arn.as_deref() };
    let ours = client.service.signer.sign(&call, &endpoint, &identity, time).unwrap();

    assert_eq!(ours.uri().to_string(), theirs.uri());
    assert_eq!(ours.method(), theirs.method());
    assert_eq!(ours.body().bytes(), theirs.body().bytes());
    // The `amz-sdk-` headers describe the SDK's retries.
    let headers =
        Vec::from_iter(theirs.headers().iter().filter(|(name, _)| !name.starts_with("amz-sdk-")));
    assert_eq!(ours.headers().len(), headers.len());
    for (name, value) in headers {
        assert_eq!(ours.headers()[name], value, "{name}");
    }
    theirs.uri().to_owned()
}

#[tokio::test]
async fn a_request_has_the_same_url_headers_body_and_signature_as_the_sdk_s() {
    let with_account = || {
        sdk_config()
            .credentials_provider(SharedCredentialsProvider::new(credentials(Some("222222222222"))))
    };
    for stream in ["orders", ARN] {
        for (config, endpoint) in [
            (sdk_config(), None),
            (sdk_config().use_fips(true), None),
            (sdk_config().use_dual_stack(true), None),
            (sdk_config().app_name(aws_types::app_name::AppName::new("app").unwrap()), None),
            (sdk_config().endpoint_url("http://127.0.0.1:1"), None),
            (sdk_config().endpoint_url("http://127.0.0.1:1"), Some("http://127.0.0.1:2/below")),
            (sdk_config(), Some("http://127.0.0.1:1/a%20b/?query")),
            (with_account(), None),
            (with_account().account_id_endpoint_mode(AccountIdEndpointMode::Disabled), None),
        ] {
            assert_same_request_as_sdk(&client_for(config, endpoint, stream)).await;
        }
    }
    let url = assert_same_request_as_sdk(&client_for(with_account(), None, "orders")).await;
    assert!(url.contains("222222222222"), "{url}");
}

#[tokio::test]
async fn an_error_response_is_classified_as_the_sdk_classifies_it() {
    let client = offline_client();
    for (header, body) in [
        (None, r#"{"__type":"ExpiredIteratorException","message":"old"}"#),
        (None, r#"{"__type":"com.amazon#ThrottlingException","Message":"slow down"}"#),
        (None, r#"{"code":"KMSAccessDeniedException","__type":"Other","errorMessage":"no"}"#),
        (Some("AccessDeniedException:http://internal/"), r#"{"__type":"Other"}"#),
        (Some("ResourceNotFoundException"), ""),
        (Some("ThrottlingException"), "<html>"),
        (None, "<html>"),
        (None, "[]"),
        (None, ""),
    ] {
        let mut response = http::Response::builder().status(400);
        if let Some(code) = header {
            response = response.header("x-amzn-errortype", code);
        }
        let response = response.body(Bytes::from(body)).unwrap();
        let theirs = parse_with_sdk(&client, response.clone()).await.unwrap_err();
        match ErrorResponse::parse(&response) {
            Some(error) => {
                let ours =
                    CallError::refused("GetRecords", &client.target, &error.code, &error.message);
                assert_eq!((ours.cause, ours.to_string()), (theirs.cause, theirs.to_string()));
            }
            None => assert_eq!(theirs.cause, Cause::Other, "{body}"),
        }
    }
}

#[tokio::test]
async fn signatures_follow_the_service_s_clock() {
    let (fake, client) = fake();
    let iterator = client.iterator(&FakeShard::id(0), None).await.unwrap();
    fake.set_clock_back(Duration::from_secs(3600));
    let error = client.records(&iterator, 1, None).await.err().unwrap();
    assert!(error.to_string().contains("InvalidSignatureException"), "{error}");
    assert!(client.service.http1.clock.skew() < SignedDuration::from_mins(-59));
    assert!(client.records(&iterator, 1, None).await.is_ok());
}

/// Counts how often credentials are fetched.
#[derive(Clone, Debug, Default)]
struct CountingProvider(Arc<AtomicUsize>);

impl ProvideCredentials for CountingProvider {
    fn provide_credentials<'a>(&'a self) -> future::ProvideCredentials<'a>
    where
        Self: 'a,
    {
        self.0.fetch_add(1, Ordering::Relaxed);
        let expiry = SystemTime::now() + Duration::from_secs(3600);
        let credentials =
            Credentials::new("id", "secret", Some("token".into()), Some(expiry), "test");
        future::ProvideCredentials::ready(Ok(credentials))
    }
}

#[tokio::test]
async fn credentials_are_shared_with_the_sdk_and_fetched_again_once_rejected() {
    let (fake, _) = fake();
    let provider = CountingProvider::default();
    let config =
        sdk_config().credentials_provider(SharedCredentialsProvider::new(provider.clone()));
    let client = client_for(config, Some(&fake.endpoint()), STREAM);
    let iterator = client.iterator(&FakeShard::id(0), None).await.unwrap();
    assert!(client.records(&iterator, 1, None).await.is_ok());
    assert_eq!(provider.0.load(Ordering::Relaxed), 1);

    fake.inject(Call::GetRecords, None, Fault::Exception("ExpiredTokenException"), 1);
    assert!(client.records(&iterator, 1, None).await.is_err());
    assert!(client.records(&iterator, 1, None).await.is_ok());
    assert_eq!(provider.0.load(Ordering::Relaxed), 2);
}

pub(crate) fn fake() -> (FakeKinesis, StreamClient) {
    let fake = FakeKinesis::start(1).unwrap();
    fake.add_user("id", "secret", "token");
    let client = client_for(sdk_config(), Some(&fake.endpoint()), STREAM);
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
