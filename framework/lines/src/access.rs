//! Whether a file or a folder could be written.

use std::path::Path;

use rustix::fs::{Access, access};
use shardgate_api::{Checklist, Error};

/// Notes whether `path` could be written to, or else created. It creates nothing.
pub fn try_writing(path: &Path, list: &mut Checklist) {
    let nearest = path.ancestors().find(|each| each.exists()).unwrap_or(Path::new("."));
    let result = match access(nearest, Access::WRITE_OK) {
        _ if nearest != path && !nearest.is_dir() => {
            Err(format!("{} is no folder", nearest.display()))
        }
        allowed => allowed.map_err(|error| format!("{}: {error}", nearest.display())),
    };
    list.tried(format_args!("write to {}", path.display()), result.map_err(Error::retry));
}
