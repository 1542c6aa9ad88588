//! Finds the URL for GetRecords, with the SDK's endpoint resolver and the inputs that the SDK gives it.

use aws_sdk_kinesis::config::endpoint::{DefaultResolver, Params, ParamsBuilder, ResolveEndpoint};
use aws_sdk_kinesis::error::BoxError;
use aws_types::SdkConfig;
use aws_types::service_config::ServiceConfigKey;
use http::Uri;

/// The endpoint override for Kinesis from the environment or the profile, as the SDK looks it up.
pub(crate) fn configured_override(aws: &SdkConfig) -> Result<Option<String>, BoxError> {
    let key = ServiceConfigKey::builder()
        .service_id("Kinesis")
        .env("AWS_ENDPOINT_URL")
        .profile("endpoint_url")
        .build()?;
    let for_kinesis = aws.service_config().and_then(|config| config.load_config(key));
    Ok(for_kinesis.or_else(|| aws.endpoint_url().map(str::to_owned)))
}

pub(crate) struct EndpointResolver {
    resolver: DefaultResolver,
    /// The inputs that depend on neither the stream nor the credentials.
    params: ParamsBuilder,
}

impl EndpointResolver {
    pub(crate) fn new(aws: &SdkConfig, endpoint_override: Option<String>) -> Self {
        let account_mode = aws.account_id_endpoint_mode().cloned().unwrap_or_default();
        let params = Params::builder()
            .set_region(aws.region().map(ToString::to_string))
            .set_use_fips(aws.use_fips())
            .set_use_dual_stack(aws.use_dual_stack())
            .set_endpoint(endpoint_override)
            .account_id_endpoint_mode(account_mode.to_string())
            .operation_type("data");
        Self { resolver: DefaultResolver::new(), params }
    }

    /// `account_id` is the account of the credentials, if they state it. This makes no network call.
    pub(crate) async fn resolve(
        &self,
        stream_arn: Option<&str>,
        account_id: Option<&str>,
    ) -> Result<Uri, BoxError> {
        let params = self
            .params
            .clone()
            .set_stream_arn(stream_arn.map(str::to_owned))
            .set_account_id(account_id.map(str::to_owned))
            .build()?;
        let endpoint: Uri = self.resolver.resolve_endpoint(&params).await?.url().parse()?;

        // Like the SDK, end the path with a slash and drop any query.
        let path = endpoint.path();
        let path = format!("{}/", path.strip_suffix('/').unwrap_or(path));
        let mut parts = endpoint.into_parts();
        parts.path_and_query = Some(path.parse()?);
        Ok(Uri::from_parts(parts)?)
    }
}
