//! Maps a region to its AWS partition: a group of regions with its own ARN prefix and domain.

use aws_sdk_sts::config::endpoint::{DefaultResolver, Params, ResolveEndpoint};
use shardgate_api::{Error, Result};

use crate::{check_region, profile};

/// The region prefix of each partition other than `aws`. The SDK does not expose its own list.
const PARTITIONS: [(&str, &str); 7] = [
    ("cn-", "aws-cn"),
    ("eusc-", "aws-eusc"),
    ("us-gov-", "aws-us-gov"),
    ("us-iso-", "aws-iso"),
    ("us-isob-", "aws-iso-b"),
    ("eu-isoe-", "aws-iso-e"),
    ("us-isof-", "aws-iso-f"),
];

/// The partition of `region`, such as `aws` or `aws-cn`. It is the second field of an ARN.
///
/// If `region` is empty or `*`, the region from the environment or the profile is used.
pub fn partition(region: &str) -> &'static str {
    let configured = matches!(region, "" | "*").then(profile::configured_region).flatten();
    let region = configured.as_deref().unwrap_or(region);
    let found = PARTITIONS.iter().find(|(prefix, _)| region.starts_with(prefix));
    found.map_or("aws", |(_, partition)| partition)
}

/// The domain of the services in `region`, such as `amazonaws.com.cn`. This makes no network call.
///
/// # Errors
///
/// Fails if `region` is not a valid region name.
pub async fn dns_suffix(region: &str) -> Result<String> {
    let unknown =
        || Error::fail(format!("{region:?} is not an AWS region. Check `region` or AWS_REGION"));
    check_region(region).map_err(|_| unknown())?;
    // The SDK exposes its table of domains only through endpoints. So resolve the endpoint of STS,
    // which is `https://sts.REGION.DOMAIN`.
    let params = Params::builder().region(region).build().map_err(|_| unknown())?;
    let sts = DefaultResolver::new().resolve_endpoint(&params).await.map_err(|_| unknown())?;
    let suffix = sts.url().strip_prefix(&format!("https://sts.{region}."));
    suffix.map(str::to_owned).ok_or_else(unknown)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn each_partition_has_its_name_and_its_domain() {
        for (region, name, domain) in [
            ("us-east-1", "aws", "amazonaws.com"),
            ("us-gov-west-1", "aws-us-gov", "amazonaws.com"),
            ("cn-northwest-1", "aws-cn", "amazonaws.com.cn"),
            ("eusc-de-east-1", "aws-eusc", "amazonaws.eu"),
            ("us-iso-east-1", "aws-iso", "c2s.ic.gov"),
            ("us-isob-east-1", "aws-iso-b", "sc2s.sgov.gov"),
            ("eu-isoe-west-1", "aws-iso-e", "cloud.adc-e.uk"),
            ("us-isof-south-1", "aws-iso-f", "csp.hci.ic.gov"),
        ] {
            assert_eq!((partition(region), &*dns_suffix(region).await.unwrap()), (name, domain));
        }
        assert!(dns_suffix("us east").await.unwrap_err().to_string().contains("AWS_REGION"));
    }
}
