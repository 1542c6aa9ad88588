//! Checks whether a file or a folder is writable, for `shardgate check`.

use std::path::Path;

use rustix::fs::{Access, access};
use shardgate_api::{Checklist, Error};

/// Records in `list` whether `path` is writable or, if it does not exist, could be created. Creates
/// nothing.
///
/// Call this from [`Sink::check`](shardgate_api::Sink::check).
pub fn try_writing(path: &Path, list: &mut Checklist) {
    let nearest = path.ancestors().find(|each| each.exists()).unwrap_or(Path::new("."));
    let result = match access(nearest, Access::WRITE_OK) {
        _ if nearest != path && !nearest.is_dir() => {
            Err(format!("{} is not a folder", nearest.display()))
        }
        allowed => allowed.map_err(|error| format!("{}: {error}", nearest.display())),
    };
    list.tried(format_args!("write to {}", path.display()), result.map_err(Error::retry));
}
