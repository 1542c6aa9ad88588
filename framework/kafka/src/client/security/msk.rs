//! Creates tokens for Amazon MSK's IAM access control. A token is a presigned connect request in
//! base64.

use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{
    SignableBody, SignableRequest, SignatureLocation, SigningSettings, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use reqwest::Url;
use shardgate_api::config::ConfigError;
use shardgate_aws::{AssumeRole, explain};

use super::pod_identity::RotationWatch;
use super::token::Token;

const LIFETIME: Duration = Duration::from_secs(900);

/// The region in a name such as `b-1.name.id.c2.kafka.eu-west-1.amazonaws.com`.
pub(crate) fn region_of(brokers: &str) -> Option<String> {
    // The domain's ending depends on the AWS partition: `com`, `com.cn` or `eu`.
    let (before, _) = brokers.split_once(".amazonaws.")?;
    let (before, region) = before.rsplit_once('.')?;
    (before.ends_with(".kafka") || before.ends_with(".kafka-serverless")).then(|| region.to_owned())
}

pub(super) struct Signer {
    region: Option<String>,
    role: Option<AssumeRole>,
    rotation: RotationWatch,
}

impl Signer {
    pub(super) fn new(
        region: Option<String>,
        role: Option<AssumeRole>,
    ) -> Result<Self, ConfigError> {
        region.as_deref().map(shardgate_aws::check_region).transpose()?;
        role.as_ref().map(AssumeRole::check).transpose()?;
        Ok(Self { region, role, rotation: RotationWatch::default() })
    }

    pub(super) async fn fetch(&self) -> Result<Token, String> {
        let aws = Box::pin(shardgate_aws::load(self.region.as_deref(), None, self.role.as_ref()));
        let aws = aws.await.map_err(|error| error.to_string())?;
        let (region, provider) = aws
            .region()
            .zip(aws.credentials_provider())
            .ok_or("no region or no credentials are configured")?;
        let credentials = provider.provide_credentials().await.map_err(|error| explain(&error))?;
        if self.role.is_none() {
            self.rotation.observe(&credentials);
        }
        let now = SystemTime::now();
        // A token is invalid once the credentials that signed it have expired.
        let expires =
            credentials.expiry().map_or(now + LIFETIME, |expiry| expiry.min(now + LIFETIME));
        let url = presign(region.as_ref(), credentials, now).map_err(|error| explain(&*error))?;
        Token::new(&base64_simd::URL_SAFE_NO_PAD.encode_to_string(url.as_str()), Some(expires))
    }
}

fn presign(
    region: &str,
    credentials: Credentials,
    now: SystemTime,
) -> Result<Url, Box<dyn std::error::Error>> {
    let mut url = Url::parse(&format!(
        "https://kafka.{region}.amazonaws.com/?Action=kafka-cluster%3AConnect"
    ))?;
    let mut settings = SigningSettings::default();
    (settings.signature_location, settings.expires_in) =
        (SignatureLocation::QueryParams, Some(LIFETIME));
    let identity = credentials.into();
    let params = SigningParams::builder().identity(&identity).region(region).name("kafka-cluster");
    let params = params.time(now).settings(settings).build()?.into();
    let request =
        SignableRequest::new("GET", url.as_str(), std::iter::empty(), SignableBody::empty())?;
    let (signature, _) = sign(request, &params)?.into_parts();
    url.query_pairs_mut()
        .extend_pairs(signature.params())
        .append_pair("User-Agent", concat!("shardgate/", env!("CARGO_PKG_VERSION")));
    Ok(url)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::time::UNIX_EPOCH;

    use super::*;

    /// The expected values come from AWS's own signer for Python, version 1.0.2, with the same
    /// input.
    #[test]
    fn the_signed_request_is_that_of_aws_s_own_signer() {
        let credentials =
            Credentials::new("AKIDEXAMPLE", "secret", Some("tok/en+=".into()), None, "test");
        let url =
            presign("eu-west-1", credentials, UNIX_EPOCH + Duration::from_secs(1_769_846_400));
        let url = url.unwrap();
        assert!(url.as_str().starts_with("https://kafka.eu-west-1.amazonaws.com/?"));
        let mut query: BTreeMap<_, _> = url.query_pairs().collect();
        assert!(query.remove("User-Agent").is_some());
        let expected = [
            ("Action", "kafka-cluster:Connect"),
            ("X-Amz-Algorithm", "AWS4-HMAC-SHA256"),
            ("X-Amz-Credential", "AKIDEXAMPLE/20260131/eu-west-1/kafka-cluster/aws4_request"),
            ("X-Amz-Date", "20260131T080000Z"),
            ("X-Amz-Expires", "900"),
            ("X-Amz-Security-Token", "tok/en+="),
            ("X-Amz-Signature", "57812d6e347c5f948a91a94e081e143b36d36909e016a58cb99f419dcf1e68ed"),
            ("X-Amz-SignedHeaders", "host"),
        ];
        assert_eq!(query, expected.map(|(name, value)| (name.into(), value.into())).into());
    }

    #[test]
    fn the_region_is_taken_from_the_names_of_msk_s_brokers_only() {
        for (brokers, region) in [
            ("b-1.a.x1.c2.kafka.eu-west-1.amazonaws.com:9098,b-2", Some("eu-west-1")),
            ("boot-x.c1.kafka-serverless.us-east-2.amazonaws.com:9098", Some("us-east-2")),
            ("b-1.a.x1.c2.kafka.eusc-de-east-1.amazonaws.eu:9098", Some("eusc-de-east-1")),
            ("balancer.eu-west-1.elb.amazonaws.com:9098", None),
        ] {
            assert_eq!(region_of(brokers).as_deref(), region);
        }
    }
}
