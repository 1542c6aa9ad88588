//! Formats an SDK error as one line.

use std::error::Error;

use aws_credential_types::provider::error::CredentialsError;
use aws_smithy_types::error::ErrorMetadata;

/// The messages of the SDK's wrapper errors, which carry no information.
const WRAPPER_MESSAGES: [&str; 5] =
    ["dispatch failure", "other", "io error", "service error", "unhandled error"];

/// Formats an error and its causes as one line, for a log or a status message.
///
/// Only the first line of each cause is kept, because a signature error goes on to quote the
/// request, including the session token.
pub fn explain(error: &(dyn Error + 'static)) -> String {
    let mut lines = Vec::<String>::new();
    for cause in std::iter::successors(Some(error), |&cause| cause.source()) {
        let text = if let Some(metadata) = cause.downcast_ref::<ErrorMetadata>() {
            metadata.message().unwrap_or_default().to_owned()
        } else if cause.is::<CredentialsError>() && cause.source().is_some() {
            lines.clear();
            "no AWS credentials".to_owned()
        } else {
            cause.to_string()
        };
        let line = text.lines().next().unwrap_or_default();
        if !WRAPPER_MESSAGES.contains(&line) && !lines.iter().any(|earlier| earlier.contains(line))
        {
            lines.push(line.to_owned());
        }
    }
    lines.join(": ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_follows_an_error_s_first_line_is_left_out() {
        let metadata =
            ErrorMetadata::builder().message("bad signature\nx-amz-security-token:hunter2");
        let error = CredentialsError::provider_error(metadata.build());
        assert_eq!(explain(&error), "no AWS credentials: bad signature");
    }
}
