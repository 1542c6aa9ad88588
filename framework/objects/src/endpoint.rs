//! Finds a bucket's URL by the rules of the AWS SDK, which `object_store` does not follow.

use aws_types::SdkConfig;
use shardgate_api::{Error, Result};
use shardgate_aws::{configured_endpoint, dns_suffix, partition};

/// Returns the base URL of the bucket's objects. `endpoint` is the sink's config key.
///
/// A configured endpoint is used unchanged, regardless of the FIPS and dual-stack settings. The
/// bucket then goes into the path, which every S3-compatible server accepts.
pub(crate) async fn bucket_url(
    bucket: &str,
    endpoint: Option<&str>,
    aws: &SdkConfig,
) -> Result<String> {
    let endpoint = match endpoint {
        Some(endpoint) => Some(endpoint.to_owned()),
        None => configured_endpoint(aws, "S3")?,
    };
    if let Some(endpoint) = endpoint {
        return Ok(format!("{}/{bucket}", endpoint.trim_end_matches('/')));
    }
    let region = aws.region().map(AsRef::as_ref).unwrap_or_default();
    let domain = dns_suffix(region).await?;
    let use_fips = aws.use_fips() == Some(true);
    if use_fips && partition(region) == "aws-cn" {
        return Err(Error::fail(format!(
            "S3 has no FIPS endpoint in {region}. Unset AWS_USE_FIPS_ENDPOINT, or the profile's \
             `use_fips_endpoint`"
        )));
    }
    let service = if use_fips { "s3-fips" } else { "s3" };
    let stack = if aws.use_dual_stack() == Some(true) { ".dualstack" } else { "" };
    let host = format!("{service}{stack}.{region}.{domain}");
    if is_host_label(bucket) {
        Ok(format!("https://{bucket}.{host}"))
    } else {
        Ok(format!("https://{host}/{bucket}"))
    }
}

/// Whether the bucket's name can be the first label of a host name. S3's certificates do not cover
/// bucket names with dots.
fn is_host_label(bucket: &str) -> bool {
    let is_legal = |byte: u8| byte.is_ascii_lowercase() || byte.is_ascii_digit() || byte == b'-';
    bucket.len() <= 63
        && bucket.bytes().all(is_legal)
        && !bucket.starts_with('-')
        && !bucket.ends_with('-')
}

#[cfg(test)]
mod tests {
    use aws_types::region::Region;

    use super::*;

    fn config(region: &'static str, options: &str) -> SdkConfig {
        SdkConfig::builder()
            .region(Region::new(region))
            .use_fips(options.contains("fips"))
            .use_dual_stack(options.contains("dual"))
            .build()
    }

    /// The expected URLs are those that botocore 1.45 produces for the same settings.
    #[tokio::test]
    async fn the_url_is_that_of_aws_s_own_sdk() {
        for (bucket, region, options, url) in [
            ("lake", "eu-west-1", "", "lake.s3.eu-west-1.amazonaws.com"),
            ("my.lake", "eu-west-1", "", "s3.eu-west-1.amazonaws.com/my.lake"),
            ("Old_Lake", "us-east-2", "", "s3.us-east-2.amazonaws.com/Old_Lake"),
            ("lake", "cn-north-1", "", "lake.s3.cn-north-1.amazonaws.com.cn"),
            ("lake", "cn-north-1", "dual", "lake.s3.dualstack.cn-north-1.amazonaws.com.cn"),
            ("lake", "eusc-de-east-1", "", "lake.s3.eusc-de-east-1.amazonaws.eu"),
            ("lake", "eusc-de-east-1", "dual", "lake.s3.dualstack.eusc-de-east-1.amazonaws.eu"),
            ("lake", "us-iso-east-1", "", "lake.s3.us-iso-east-1.c2s.ic.gov"),
            ("lake", "us-gov-west-1", "fips", "lake.s3-fips.us-gov-west-1.amazonaws.com"),
            ("lake", "us-east-2", "fips dual", "lake.s3-fips.dualstack.us-east-2.amazonaws.com"),
        ] {
            let found = bucket_url(bucket, None, &config(region, options)).await;
            assert_eq!(found.unwrap(), format!("https://{url}"));
        }
    }

    #[tokio::test]
    async fn fips_is_refused_in_china_and_does_not_change_an_endpoint_that_is_set() {
        let aws = config("cn-north-1", "fips");
        let error = bucket_url("lake", None, &aws).await.unwrap_err();
        assert!(error.to_string().contains("AWS_USE_FIPS_ENDPOINT"), "{error}");
        let url = bucket_url("lake", Some("http://127.0.0.1:9000/"), &aws).await;
        assert_eq!(url.unwrap(), "http://127.0.0.1:9000/lake");
    }
}
