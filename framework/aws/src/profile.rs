//! Reads the user's profile from `~/.aws/config` and `~/.aws/credentials`.

use aws_config::meta::region::ProvideRegion;
use aws_config::profile::{ProfileFileRegionProvider, ProfileSet};
use aws_runtime::env_config::file::{EnvConfigFileKind, EnvConfigFiles};
use aws_types::os_shim_internal::{Env, Fs};
use futures_util::FutureExt;

use crate::SESSION_NAME;

/// Returns `None` if the files are invalid. The SDK reports that error when it loads credentials.
pub(crate) async fn read() -> Option<ProfileSet> {
    let files = EnvConfigFiles::default();
    aws_config::profile::load(&Fs::real(), &Env::real(), &files, None).await.ok()
}

/// The user's profile files. If the selected profile assumes a role without a session name, an
/// extra in-memory file adds [`SESSION_NAME`] to that profile.
pub(crate) fn files_with_session_name(profiles: Option<&ProfileSet>) -> EnvConfigFiles {
    let needs_name = |profiles: &&ProfileSet| {
        profiles.get("role_arn").is_some() && profiles.get("role_session_name").is_none()
    };
    let Some(profiles) = profiles.filter(needs_name) else {
        return EnvConfigFiles::default();
    };
    let name = profiles.selected_profile();
    EnvConfigFiles::builder()
        .include_default_config_file(true)
        .include_default_credentials_file(true)
        .with_contents(
            EnvConfigFileKind::Credentials,
            format!("[{name}]\nrole_session_name = {SESSION_NAME}\n"),
        )
        .build()
}

/// Whether `aws login` created the selected profile, or a profile in its `source_profile` chain.
pub(crate) fn uses_login(profiles: &ProfileSet) -> bool {
    let selected = profiles.get_profile(profiles.selected_profile());
    std::iter::successors(selected, |profile| profiles.get_profile(profile.get("source_profile")?))
        // Profiles can name each other in a cycle.
        .take(profiles.profiles().count())
        .any(|profile| profile.get("login_session").is_some())
}

/// The region from the environment or the profile. The instance metadata service is not queried.
pub(crate) fn configured_region() -> Option<String> {
    // The SDK reads the files with blocking calls, so the future is ready at its first poll.
    let provider = ProfileFileRegionProvider::new();
    let from_profile = || tokio::task::unconstrained(provider.region()).now_or_never().flatten();
    let mut variables = ["AWS_REGION", "AWS_DEFAULT_REGION"].into_iter();
    let from_environment = variables.find_map(|name| std::env::var(name).ok());
    from_environment.or_else(|| from_profile().map(|region| region.to_string()))
}
