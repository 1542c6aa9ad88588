//! A checkpoint store in a local folder, with one SQLite database for each pipeline.
//!
//! The store fences workers on the same machine. Network file systems do not provide the locks that
//! SQLite needs.

mod database;
mod dead_letter_files;
mod dead_letter_reader;

use std::fs::{File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use shardgate_api::config::ConfigError;
use shardgate_api::{
    Checklist, CheckpointStore, Claim, Context, DeadLetter, Entry, EntryTable, Error, Holder,
    LetterPlace, LetterReader, Need, NeedKind, Result, TableLog, Transaction, async_trait,
};
use tokio::sync::watch;

use self::database::Database;

/// The checkpoint store of one pipeline.
pub struct FolderStore(Arc<StoreState>);

struct StoreState {
    file: PathBuf,
    pipeline: String,
    /// The pipeline names that this pipeline's dead letters can carry.
    letter_owners: Vec<String>,
    letters: Option<PathBuf>,
    database: Mutex<Option<Database>>,
    commits: watch::Sender<()>,
}

impl FolderStore {
    /// Creates the store without touching the file system. `path` is the value of the config key
    /// `path`.
    pub fn new(path: &str, context: &Context) -> Result<Self, ConfigError> {
        let folder = context.path(path).map_err(|error| error.under("path"))?;
        let letters = context.dead_letter_path.as_deref().map(|path| context.path(path));
        Ok(Self(Arc::new(StoreState {
            file: folder.join(format!("{}.{}.sqlite", context.cluster, context.pipeline)),
            pipeline: context.pipeline.clone(),
            letter_owners: context.letter_owners(),
            letters: letters.transpose().map_err(|error| error.under(LetterPlace::Path.key()))?,
            database: Mutex::default(),
            commits: watch::Sender::new(()),
        })))
    }
}

impl StoreState {
    fn folders(&self) -> impl Iterator<Item = &Path> {
        self.file.parent().into_iter().chain(self.letters.as_deref())
    }

    /// The file on which each running task holds a shared lock. It cannot be the database, because closing
    /// that would release SQLite's own locks.
    fn lock_file(&self) -> PathBuf {
        self.file.with_extension("lock")
    }

    /// Runs `work` on a blocking thread. `work` continues even if this future is dropped.
    async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Database, &Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let this = Arc::clone(self);
        let run = move || {
            let mut slot = this.database.lock().unwrap_or_else(PoisonError::into_inner);
            slot.take_if(|database| !database.is_at(&this.file));
            let done = match &mut *slot {
                Some(database) => work(database, &this),
                none => Database::open(&this.file).and_then(|new| work(none.insert(new), &this)),
            };
            done.map_err(|error| error.context(this.file.display()))
        };
        tokio::task::spawn_blocking(run).await.map_err(Error::retry)?
    }
}

#[async_trait]
impl CheckpointStore for FolderStore {
    async fn set_up(&self) -> Result<()> {
        self.0
            .run(|_, this| this.letters.as_deref().map_or(Ok(()), dead_letter_files::create_folder))
            .await
    }

    async fn claim(&self, holder: Holder) -> Result<Claim> {
        let claim = move |database: &mut Database, this: &StoreState| {
            let epoch = database.fence(holder)?;
            if matches!(holder, Holder::Task(_) | Holder::Replay) {
                database.write_dead_letters(this.letters.as_deref())?;
            }
            Ok(epoch)
        };
        let (epoch, state) = (self.0.run(claim).await?, Arc::clone(&self.0));
        let log = TableLog::new(Arc::new(Self(Arc::clone(&state))), state.commits.subscribe());
        Ok(Claim::new(
            Box::new(FolderTransaction { state, holder, epoch, letters: Vec::new() }),
            Box::new(log),
        ))
    }

    async fn fence(&self, holder: Holder) -> Result<()> {
        self.0.run(move |database, _| database.fence(holder).map(drop)).await
    }

    fn letter_place(&self) -> Option<LetterPlace> {
        Some(LetterPlace::Path)
    }

    fn location(&self) -> String {
        format!("the file {}", self.0.file.display())
    }

    async fn exists(&self) -> Result<bool> {
        self.0.file.try_exists().map_err(|error| Error::retry(error).context(self.0.file.display()))
    }

    async fn mark_running(&self) -> Result<Box<dyn Send + Sync>> {
        let lock = |_: &mut Database, this: &StoreState| {
            let path = this.lock_file();
            // Another user may have created the file, and a lock needs only the permission to read.
            let create = |_| File::options().append(true).create(true).open(&path);
            let opened = File::open(&path).or_else(create);
            let locked = opened.and_then(|file| file.lock_shared().map(|()| file));
            locked.map_err(|error| Error::retry(error).context("cannot lock its `.lock` file"))
        };
        Ok(Box::new(self.0.run(lock).await?))
    }

    async fn has_running_task(&self) -> Result<bool> {
        let path = self.0.lock_file();
        match File::open(&path).map_err(TryLockError::Error).and_then(|file| file.try_lock()) {
            Ok(()) => Ok(false),
            Err(TryLockError::WouldBlock) => Ok(true),
            Err(TryLockError::Error(error)) if error.kind() == ErrorKind::NotFound => Ok(false),
            Err(TryLockError::Error(error)) => Err(Error::retry(error).context(path.display())),
        }
    }

    async fn letters(&self) -> Result<Box<dyn LetterReader>> {
        let folder =
            self.0.letters.as_ref().ok_or(Error::fail("the pipeline has no dead-letter path"))?;
        Ok(Box::new(dead_letter_reader::DeadLetterReader::open(folder, &self.0.letter_owners)?))
    }

    async fn check(&self, list: &mut Checklist) {
        self.0.folders().for_each(|folder| shardgate_lines::try_writing(folder, list));
    }

    fn needs(&self) -> Vec<Need> {
        let need = |folder: &Path| {
            Need::new(
                NeedKind::Other,
                format!("the folder {}", folder.display()),
                &["read", "write"],
            )
        };
        self.0.folders().map(need).collect()
    }
}

#[async_trait]
impl EntryTable for FolderStore {
    async fn rows(&self, after: i64, limit: usize) -> Result<Vec<(i64, Entry)>> {
        self.0.run(move |database, _| database.rows(after, limit)).await
    }
}

/// Buffers dead letters until the commit. The database is locked only during the commit, so a
/// frozen worker rarely blocks another worker.
struct FolderTransaction {
    state: Arc<StoreState>,
    holder: Holder,
    epoch: i64,
    letters: Vec<u8>,
}

#[async_trait]
impl Transaction for FolderTransaction {
    async fn set_aside(&mut self, letters: Vec<DeadLetter>) -> Result<()> {
        letters.iter().for_each(|letter| shardgate_lines::write_letter(letter, &mut self.letters));
        Ok(())
    }

    async fn commit(&mut self, checkpoint: Vec<Entry>) -> Result<()> {
        let (holder, epoch, lines) = (self.holder, self.epoch, std::mem::take(&mut self.letters));
        let commit = move |database: &mut Database, this: &StoreState| {
            let folder = this.letters.as_ref().filter(|_| !lines.is_empty());
            let file = folder.map(|folder| folder.join(dead_letter_files::name(&this.pipeline)));
            let epoch = database.commit(
                holder,
                epoch,
                &checkpoint,
                file.as_deref().map(|file| (file, &lines[..])),
            )?;
            this.commits.send_replace(());
            if file.is_some() {
                database.write_dead_letters(this.letters.as_deref())?;
            }
            Ok(epoch)
        };
        self.epoch = self.state.run(commit).await?;
        Ok(())
    }
}
