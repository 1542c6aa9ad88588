//! Lists the source's files, and assigns each file to a split.
//!
//! A file belongs to the split under whose name it was first seen, even after it is renamed. A new
//! file whose name is a rotated version of a split's name also belongs to that split.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs::{self, Metadata};
use std::io::ErrorKind;
use std::os::unix::fs::DirEntryExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant, SystemTime};

use shardgate_api::{Error, Origin, Result, Split, SplitId};

use super::config::Settings;
use super::names::originals;
use super::position::{FileId, Mark, Position, RecentPositions};
use super::unreadable;

const MAX_FILES: usize = 10_000;

/// The maximum number of files in a split, because a position holds a mark for each of them.
/// Further files become splits of their own.
const MAX_ROTATED_FILES: usize = 1000;

/// The readers of idle files share a listing until it is this old.
const LISTING_AGE: Duration = Duration::from_secs(1);

/// A listing can miss a file that is being renamed, so its owner is remembered for a while.
const OWNER_KEPT_FOR: Duration = Duration::from_secs(60);

/// With more splits than this, an idle split closes its file.
const MAX_OPEN_FILES: usize = 256;

/// A file's length and modification time, which change when the file is written.
pub(super) type FileState = (u64, Option<SystemTime>);

pub(super) fn state_of(found: &Metadata) -> FileState {
    (found.len(), found.modified().ok())
}

/// One of a split's files, as it was last listed.
#[derive(Clone, PartialEq)]
pub(super) struct SplitFile {
    pub path: PathBuf,
    pub name: Arc<str>,
    pub id: FileId,
    pub state: FileState,
    /// Whether this is the live file, which has the split's name.
    pub is_live: bool,
    /// Whether the settings select a file with this name.
    pub is_selected: bool,
}

pub(super) struct Folder {
    pub settings: Settings,
    pub recent_positions: RecentPositions,
    known: Mutex<FolderState>,
}

#[derive(Default)]
struct FolderState {
    /// Each file's split, and when the file was last seen.
    owners: HashMap<FileId, (Arc<str>, Instant)>,
    /// The stored marks of format 1, by split. In that format, each file name was a separate split.
    old_marks: BTreeMap<Arc<str>, Mark>,
    /// Whether `path` is a folder, once that is known.
    is_folder: Option<bool>,
    listing: Option<(Instant, Arc<Listing>)>,
}

struct Listing {
    folder: PathBuf,
    is_folder: bool,
    /// The names of each split's files.
    splits: BTreeMap<Arc<str>, Vec<Arc<str>>>,
}

pub(super) fn hash_of(split: &str) -> u32 {
    crc32fast::hash(split.as_bytes())
}

impl SplitFile {
    /// The file's modification time, in Unix seconds.
    pub(super) fn modified(&self) -> Option<u64> {
        Some(self.state.1?.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs())
    }

    /// A sort key that orders a split's files from the oldest to the live file.
    pub(super) fn age_order(&self) -> impl Ord + use<> {
        (self.is_live, self.state.1, std::cmp::Reverse(self.name.clone()))
    }
}

impl Folder {
    pub(super) fn new(settings: Settings) -> Self {
        Self { settings, recent_positions: RecentPositions::default(), known: Mutex::default() }
    }

    fn known(&self) -> MutexGuard<'_, FolderState> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn position_after(&self, origin: &Origin) -> Result<Position> {
        let position = self.recent_positions.position_after(origin);
        position.ok_or_else(|| Error::fail("a record's origin is not a place in a file"))
    }

    /// Assigns to the split every file in which its stored position has a mark.
    pub(super) fn note_stored(&self, split: &SplitId, position: &Position) {
        if split.stream.split('/').next() != Some(&self.settings.stream) {
            return;
        }
        let mut known = self.known();
        known.is_folder.get_or_insert(split.stream.contains('/'));
        for id in
            position.others.iter().flatten().chain([&position.current]).filter_map(|mark| mark.file)
        {
            let before = known.owners.insert(id, (Arc::clone(&split.name), Instant::now()));
            if before.is_some_and(|(owner, _)| owner != split.name) {
                known.listing = None;
            }
        }
        if position.others.is_none() {
            known.old_marks.insert(Arc::clone(&split.name), position.current);
        } else {
            known.old_marks.remove(&split.name);
        }
    }

    /// The format 1 marks of the splits whose names are rotated versions of `split`.
    pub(super) fn old_marks_of_versions(&self, split: &str) -> Vec<Mark> {
        let known = self.known();
        let versions = known
            .old_marks
            .iter()
            .filter(|(name, _)| originals(name).iter().any(|each| each == split));
        versions.map(|(_, mark)| *mark).filter(|mark| mark.offset > 0).collect()
    }

    pub(super) fn keeps_files_open(&self) -> bool {
        self.known()
            .listing
            .as_ref()
            .is_none_or(|(_, listing)| listing.splits.len() <= MAX_OPEN_FILES)
    }

    /// Lists the splits. Each split of a folder is its own stream, so that the runtime does not
    /// expire a split whose files are gone.
    pub(super) fn splits(&self) -> Result<Vec<Split>> {
        let (listing, stream) = (self.listing(Duration::ZERO)?, &self.settings.stream);
        let split = |name: &Arc<str>| {
            let stream = if listing.is_folder {
                format!("{stream}/{name}").into()
            } else {
                Arc::clone(stream)
            };
            Split::new(SplitId::new(stream, Arc::clone(name)), hash_of(name))
        };
        if !listing.is_folder && listing.splits.is_empty() {
            return Err(unreadable(&self.settings.path, ErrorKind::NotFound.into()));
        }
        Ok(listing.splits.keys().map(split).collect())
    }

    /// The split's files, oldest first, with the live file last. Unless `is_fresh`, a new file may
    /// be missing.
    pub(super) fn members(&self, split: &Arc<str>, is_fresh: bool) -> Result<Vec<SplitFile>> {
        let listing = match self.listing(if is_fresh { Duration::ZERO } else { LISTING_AGE }) {
            Ok(listing) => listing,
            // An error that prevents listing new files must not stop the reading of known files.
            Err(error) => {
                self.known().listing.as_ref().map(|(_, last)| Arc::clone(last)).ok_or(error)?
            }
        };
        let mut names = listing.splits.get(split).cloned().unwrap_or_default();
        // A file may have two names. The split's own name then takes precedence.
        names.sort_by_key(|name| name != split);
        let mut members = Vec::<SplitFile>::new();
        for name in names {
            let path = listing.folder.join(&*name);
            let found = match fs::metadata(&path) {
                Err(error) if error.kind() == ErrorKind::NotFound => continue,
                found => found.map_err(|error| unreadable(&path, error))?,
            };
            let (id, is_live) = (FileId::of(&found), name == *split);
            let is_foreign = self.known().owners.get(&id).is_some_and(|(owner, _)| owner != split);
            if !is_foreign && members.iter().all(|member| member.id != id) {
                let is_selected = is_live || listing.is_folder && self.settings.selects(&name);
                members.push(SplitFile {
                    path,
                    name,
                    id,
                    state: state_of(&found),
                    is_live,
                    is_selected,
                });
            }
        }
        members.sort_by_key(SplitFile::age_order);
        Ok(members)
    }

    /// Assigns to the split a file that it is about to read, and that may not have been listed yet.
    pub(super) fn claim(&self, split: &Arc<str>, id: FileId) {
        self.known().owners.entry(id).or_insert_with(|| (Arc::clone(split), Instant::now()));
    }

    /// A listing that began at most `age` before this call.
    fn listing(&self, age: Duration) -> Result<Arc<Listing>> {
        let asked = Instant::now();
        let mut known = self.known();
        if let Some((_, listing)) =
            known.listing.as_ref().filter(|(began, _)| *began + age >= asked)
        {
            return Ok(Arc::clone(listing));
        }
        let began = Instant::now();
        let listing = Arc::new(self.list(&mut known)?);
        known.listing = Some((began, Arc::clone(&listing)));
        Ok(listing)
    }

    fn list(&self, known: &mut FolderState) -> Result<Listing> {
        let Settings { path, stream, .. } = &self.settings;
        let is_folder = match fs::metadata(path) {
            Ok(found) if found.is_dir() || found.is_file() => found.is_dir(),
            Ok(_) => {
                return Err(Error::fail(format!(
                    "{} is not a regular file, so it has no positions",
                    path.display()
                )));
            }
            // Between two steps of a rotation, the file has another name.
            Err(error) if error.kind() == ErrorKind::NotFound && known.is_folder == Some(false) => {
                false
            }
            Err(error) => return Err(unreadable(path, error)),
        };
        known.is_folder = Some(is_folder);
        let folder = if is_folder { path } else { path.parent().unwrap_or(path) };
        let files =
            if is_folder { self.files_in(folder)? } else { self.files_beside(folder, known) };

        let is_selected =
            |name: &str| if is_folder { self.settings.selects(name) } else { name == &**stream };
        let present = files.iter().map(|(name, _)| name).filter(|name| is_selected(name));
        let mut logs: BTreeSet<Arc<str>> = present.chain(known.old_marks.keys()).cloned().collect();
        logs.extend(known.owners.values().map(|(owner, _)| Arc::clone(owner)));
        logs.retain(|name| is_selected(name));
        let mut splits = BTreeMap::<Arc<str>, Vec<Arc<str>>>::new();
        for (name, id) in files {
            let has_room =
                |log: &&Arc<str>| splits.get(*log).is_none_or(|all| all.len() < MAX_ROTATED_FILES);
            let by_name = || {
                let original =
                    originals(&name).into_iter().find_map(|each| logs.get(&*each).filter(has_room));
                original.cloned().or_else(|| is_selected(&name).then(|| Arc::clone(&name)))
            };
            let Some(owner) =
                known.owners.get(&id).map(|(owner, _)| Arc::clone(owner)).or_else(by_name)
            else {
                continue;
            };
            known.owners.insert(id, (Arc::clone(&owner), Instant::now()));
            if is_selected(&owner) || is_selected(&name) {
                splits.entry(owner).or_default().push(name);
            }
        }
        known.owners.retain(|_, (_, seen)| seen.elapsed() < OWNER_KEPT_FOR);
        let in_use: HashSet<_> = known.owners.values().map(|(owner, _)| hash_of(owner)).collect();
        self.recent_positions.retain(|split| in_use.contains(&split));
        Ok(Listing { folder: folder.to_owned(), is_folder, splits })
    }

    /// The folder's files, sorted by name.
    fn files_in(&self, folder: &Path) -> Result<Vec<(Arc<str>, FileId)>> {
        let (failed, mut files, mut selected) = (|error| unreadable(folder, error), Vec::new(), 0);
        for entry in fs::read_dir(folder).map_err(failed)? {
            let (path, name) =
                entry.map(|entry| (entry.path(), entry.file_name())).map_err(failed)?;
            let Some(found) = fs::metadata(&path).ok().filter(Metadata::is_file) else { continue };
            let is_selected = self.settings.selects(&name.to_string_lossy());
            match name.to_str() {
                Some(name) => files.push((name.into(), FileId::of(&found))),
                None if is_selected => {
                    return Err(Error::retry(format!(
                        "the name of {} is not UTF-8; rename it",
                        path.display()
                    )));
                }
                None => {}
            }
            selected += usize::from(is_selected);
            if selected > MAX_FILES {
                let folder = folder.display();
                return Err(Error::retry(format!(
                    "{folder} has more than {MAX_FILES} files; remove the files that have been read"
                )));
            }
        }
        files.sort_by(|(a, _): &(Arc<str>, _), (b, _)| a.cmp(b));
        Ok(files)
    }

    /// The configured file, and its possible rotated versions. The folder need not be readable.
    fn files_beside(&self, folder: &Path, known: &FolderState) -> Vec<(Arc<str>, FileId)> {
        let own = &self.settings.stream;
        let inodes: HashSet<_> = known.owners.keys().map(|id| id.0).collect();
        let versions = fs::read_dir(folder).into_iter().flatten().flatten().filter_map(|entry| {
            let name = entry.file_name().into_string().ok().filter(|name| **name != **own)?;
            let is_version = inodes.contains(&entry.ino())
                || originals(&name).iter().any(|each| **each == **own);
            is_version.then(|| name.into())
        });
        let with_id = |name: Arc<str>| {
            let found = fs::metadata(folder.join(&*name)).ok().filter(Metadata::is_file)?;
            Some((name, FileId::of(&found)))
        };
        [Arc::clone(own)].into_iter().chain(versions).filter_map(with_id).collect()
    }
}
