//! Builds GetRecords requests and signs them with Signature Version 4.
//!
//! A call through the SDK costs several times the CPU of its HTTP round trip, and each shard makes
//! up to five GetRecords calls a second. So GetRecords bypasses the SDK's client.

use std::time::{Duration, SystemTime};

use aws_runtime::user_agent::{ApiMetadata, AwsUserAgent};
use aws_sdk_kinesis::error::BoxError;
use aws_sdk_kinesis::meta::PKG_VERSION;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_runtime_api::client::identity::Identity;
use aws_smithy_types::body::SdkBody;
use aws_types::SdkConfig;
use aws_types::os_shim_internal::Env;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE, USER_AGENT};
use http::{HeaderMap, HeaderValue, Method, Request, Uri};
use jiff::{SignedDuration, Timestamp};
use serde::Serialize;

const SERVICE: &str = "kinesis";

/// The body of a GetRecords request.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct GetRecords<'a> {
    pub shard_iterator: &'a str,
    pub limit: usize,
    #[serde(rename = "StreamARN", skip_serializing_if = "Option::is_none")]
    pub stream_arn: Option<&'a str>,
}

/// An endpoint in the two forms that each request needs.
pub(crate) struct Endpoint {
    uri: Uri,
    url: String,
}

impl From<Uri> for Endpoint {
    fn from(uri: Uri) -> Self {
        Self { url: uri.to_string(), uri }
    }
}

pub(crate) struct Signer {
    region: String,
    /// The headers that are the same in every request.
    headers: HeaderMap,
    corrects_clock_skew: bool,
}

impl Signer {
    pub(crate) fn new(aws: &SdkConfig) -> Result<Self, BoxError> {
        let mut user_agent =
            AwsUserAgent::new_from_environment(Env::real(), ApiMetadata::new(SERVICE, PKG_VERSION));
        if let Some(name) = aws.app_name() {
            user_agent.set_app_name(name.clone());
        }
        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-amz-json-1.1"));
        headers.insert("x-amz-target", HeaderValue::from_static("Kinesis_20131202.GetRecords"));
        // `from_bytes`, because the environment can put characters beyond ASCII into these.
        headers.insert(USER_AGENT, HeaderValue::from_bytes(user_agent.ua_header().as_bytes())?);
        headers.insert(
            "x-amz-user-agent",
            HeaderValue::from_bytes(user_agent.aws_ua_header().as_bytes())?,
        );
        Ok(Self {
            region: aws.region().ok_or("the AWS configuration has no region")?.to_string(),
            headers,
            corrects_clock_skew: aws.disable_clock_skew_correction() != Some(true),
        })
    }

    /// The time to sign with, when the service's clock is `skew` ahead of the local one.
    pub(crate) fn signing_time(&self, skew: SignedDuration) -> Timestamp {
        let now = Timestamp::now();
        if self.corrects_clock_skew { now.checked_add(skew).unwrap_or(now) } else { now }
    }

    pub(crate) fn sign(
        &self,
        call: &GetRecords<'_>,
        endpoint: &Endpoint,
        identity: &Identity,
        time: Timestamp,
    ) -> Result<Request<SdkBody>, BoxError> {
        let body = serde_json::to_vec(call)?;
        let mut headers = self.headers.clone();
        headers.insert(CONTENT_LENGTH, body.len().into());

        let text_headers =
            headers.iter().filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let signable =
            SignableRequest::new("POST", &endpoint.url, text_headers, SignableBody::Bytes(&body))?;
        let params = SigningParams::builder()
            .identity(identity)
            .region(&self.region)
            .name(SERVICE)
            .time(SystemTime::UNIX_EPOCH + Duration::try_from(time.as_duration())?)
            .settings(SigningSettings::default())
            .build()?;
        let (signature, _) = sign(signable, &params.into())?.into_parts();

        let mut request = Request::new(SdkBody::from(body));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = endpoint.uri.clone();
        *request.headers_mut() = headers;
        signature.apply_to_request_http1x(&mut request);
        Ok(request)
    }
}
