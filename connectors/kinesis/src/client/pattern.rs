//! Signs GetRecords after the pattern of a request that the SDK has prepared.
//!
//! A call through the SDK takes several times the CPU of its own round trip, and each shard makes
//! five a second. So the SDK finds the endpoint, the credentials and the clock's error only now and
//! then, and the calls in between differ from its request in nothing but body and time.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, SystemTime};

use aws_runtime::auth::sigv4::{SCHEME_ID, SigV4Signer};
use aws_sdk_kinesis::config::{ConfigBag, RuntimeComponents};
use aws_sdk_kinesis::error::BoxError;
use aws_sigv4::http_request::{SignableBody, SignableRequest, SigningSettings, sign};
use aws_sigv4::sign::v4::SigningParams;
use aws_smithy_runtime_api::client::auth::{
    AuthScheme, AuthSchemeEndpointConfig, AuthSchemeId, Sign,
};
use aws_smithy_runtime_api::client::identity::{Identity, SharedIdentityResolver};
use aws_smithy_runtime_api::client::orchestrator::HttpRequest;
use aws_smithy_runtime_api::client::runtime_components::GetIdentityResolver;
use aws_smithy_types::body::SdkBody;
use http::header::CONTENT_LENGTH;
use http::request::Parts;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use jiff::{SignedDuration, Timestamp};

const LIFE: Duration = Duration::from_secs(60);

/// Credentials this close to their end are left to the SDK, which renews them.
const MARGIN: Duration = Duration::from_secs(30);

pub(crate) struct Pattern {
    /// Before it was signed.
    head: Parts,
    url: String,
    identity: Identity,
    region: String,
    service: String,
    made: SystemTime,
    /// How far the time that the SDK signed with lay ahead of our clock.
    skew: SignedDuration,
}

impl Pattern {
    fn new(unsigned: HttpRequest, signed: &HttpRequest, identity: &Identity) -> Option<Self> {
        // `Credential=KEY/DATE/REGION/SERVICE/aws4_request, ...`
        let (scope, _) = signed.headers().get("authorization")?.split_once("/aws4_request")?;
        let mut scope = scope.rsplit('/').map(str::to_owned);
        let time =
            DateTime::strptime("%Y%m%dT%H%M%SZ", signed.headers().get("x-amz-date")?).ok()?;
        Some(Self {
            url: unsigned.uri().to_owned(),
            head: unsigned.try_into_http1x().ok()?.into_parts().0,
            identity: identity.clone(),
            service: scope.next()?,
            region: scope.next()?,
            made: SystemTime::now(),
            skew: Offset::UTC.to_timestamp(time).ok()?.duration_since(Timestamp::now()),
        })
    }

    pub(crate) fn is_fresh(&self) -> bool {
        self.made.elapsed().is_ok_and(|age| age < LIFE)
            && self.identity.expiration().is_none_or(|end| SystemTime::now() + MARGIN < end)
    }

    pub(crate) fn request(&self, body: Vec<u8>) -> Result<http::Request<SdkBody>, BoxError> {
        self.request_at(body, Timestamp::now().checked_add(self.skew)?)
    }

    pub(crate) fn request_at(
        &self,
        body: Vec<u8>,
        time: Timestamp,
    ) -> Result<http::Request<SdkBody>, BoxError> {
        let time = SystemTime::UNIX_EPOCH + Duration::try_from(time.as_duration())?;
        let mut head = self.head.clone();
        head.headers.insert(CONTENT_LENGTH, body.len().into());
        let headers = head.headers.iter();
        let headers =
            headers.filter_map(|(name, value)| Some((name.as_str(), value.to_str().ok()?)));
        let signable =
            SignableRequest::new("POST", &self.url, headers, SignableBody::Bytes(&body))?;
        let params = SigningParams::builder().identity(&self.identity).time(time);
        let params = params.region(&self.region).name(&self.service);
        let params = params.settings(SigningSettings::default()).build()?.into();
        let (signature, _) = sign(signable, &params)?.into_parts();
        let mut request = http::Request::from_parts(head, body.into());
        signature.apply_to_request_http1x(&mut request);
        Ok(request)
    }
}

/// Stands in for the SDK's signer in one call. It takes the pattern, and stops the call unsent.
#[derive(Clone, Default)]
pub(crate) struct Tracer(Arc<OnceLock<Arc<Pattern>>>);

impl Tracer {
    pub(crate) fn pattern(&self) -> Option<Arc<Pattern>> {
        self.0.get().cloned()
    }
}

impl std::fmt::Debug for Tracer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Tracer")
    }
}

impl AuthScheme for Tracer {
    fn scheme_id(&self) -> AuthSchemeId {
        SCHEME_ID
    }

    fn identity_resolver(&self, all: &dyn GetIdentityResolver) -> Option<SharedIdentityResolver> {
        all.identity_resolver(SCHEME_ID)
    }

    fn signer(&self) -> &dyn Sign {
        self
    }
}

impl Sign for Tracer {
    fn sign_http_request(
        &self,
        request: &mut HttpRequest,
        identity: &Identity,
        endpoint: AuthSchemeEndpointConfig<'_>,
        components: &RuntimeComponents,
        config: &ConfigBag,
    ) -> Result<(), BoxError> {
        let unsigned = request.try_clone().ok_or("the request cannot be copied")?;
        SigV4Signer::new().sign_http_request(request, identity, endpoint, components, config)?;
        let pattern =
            Pattern::new(unsigned, request, identity).ok_or("the signature is no SigV4")?;
        self.0.get_or_init(|| Arc::new(pattern));
        Err("the call was only a pattern".into())
    }
}
