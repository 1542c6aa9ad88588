//! Reads the bytes of one open file, and decompresses them if the file is gzip.

use std::fs::{File, Metadata};
use std::io::{self, ErrorKind, Read, Seek};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use flate2::read::MultiGzDecoder;

use super::position::{CHECKED_BYTES, FileId, Mark, check_of};

const CHUNK_BYTES: usize = 256 << 10;

pub(super) struct Content {
    /// The file's path when it was opened.
    pub path: PathBuf,
    file: File,
    kind: Kind,
}

enum Kind {
    Plain,
    Gzip(Box<GzipReader>),
    /// A file whose lines cannot be read. The text says what the file is, and what to do about it.
    Unreadable(&'static str),
}

/// Random access to a gzip file. Reading forwards is cheap, and reading backwards restarts
/// decompression.
#[derive(Default)]
struct GzipReader {
    decoder: Option<MultiGzDecoder<File>>,
    /// The decompressed bytes from `start` up to the decoder's position.
    window: Vec<u8>,
    start: u64,
    /// Whether the last read hit the end of an incomplete file, which is still being written.
    is_cut_off: bool,
}

/// How a file relates to a mark.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fit {
    /// The mark was taken in a different file.
    None,
    /// The file begins with the bytes that were read up to the mark.
    Continues,
    /// The file is compressed, and was read to its end.
    Finished,
}

fn read_raw(file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
    let left = file.metadata()?.len().saturating_sub(offset);
    let (mut buffer, mut filled) = (vec![0; left.min(length as u64) as usize], 0);
    while let read @ 1.. = file.read_at(&mut buffer[filled..], offset + filled as u64)? {
        filled += read;
    }
    buffer.truncate(filled);
    Ok(buffer)
}

impl GzipReader {
    fn read(&mut self, file: &File, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        if offset < self.start || self.is_cut_off {
            *self = Self::default();
        }
        let decoder = match &mut self.decoder {
            Some(decoder) => decoder,
            None => {
                let mut copy = file.try_clone()?;
                copy.rewind()?;
                self.decoder.insert(MultiGzDecoder::new(copy))
            }
        };
        let mut has_ended = false;
        loop {
            let passed = (offset - self.start).min(self.window.len() as u64);
            self.window.drain(..passed as usize);
            self.start += passed;
            if has_ended || self.start == offset && self.window.len() >= length {
                let length = if self.start == offset { length.min(self.window.len()) } else { 0 };
                return Ok(self.window[..length].to_vec());
            }
            match decoder.by_ref().take(CHUNK_BYTES as u64).read_to_end(&mut self.window) {
                Err(error) if error.kind() == ErrorKind::UnexpectedEof => {
                    (has_ended, self.is_cut_off) = (true, true);
                }
                read => has_ended = read? < CHUNK_BYTES,
            }
        }
    }
}

impl Content {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let kind = match read_raw(&file, 0, 10)?[..] {
            [0x1f, 0x8b, ..] => Kind::Gzip(Box::default()),
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => Kind::Unreadable("UTF-16. Save it as UTF-8"),
            [0x28, 0xb5, 0x2f, 0xfd, ..]
            | [b'P', b'K', 3, 4, ..]
            | [0xfd, b'7', b'z', b'X', b'Z', ..]
            | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => {
                Kind::Unreadable("compressed, and not with gzip. Unpack it")
            }
            _ => Kind::Plain,
        };
        Ok(Self { path: path.into(), file, kind })
    }

    pub(super) fn metadata(&self) -> io::Result<Metadata> {
        self.file.metadata()
    }

    pub(super) fn is_plain(&self) -> bool {
        matches!(self.kind, Kind::Plain)
    }

    /// Why the file's lines cannot be read, if they cannot.
    pub(super) fn unreadable_reason(&self) -> Option<&'static str> {
        if let Kind::Unreadable(what) = self.kind { Some(what) } else { None }
    }

    /// Whether the last read showed that a gzip file is incomplete.
    pub(super) fn is_cut_off(&self) -> bool {
        matches!(&self.kind, Kind::Gzip(gzip) if gzip.is_cut_off)
    }

    /// Reads `length` bytes at `offset`. Returns fewer only at the end of the file.
    pub(super) fn read(&mut self, offset: u64, length: usize) -> io::Result<Vec<u8>> {
        match &mut self.kind {
            Kind::Gzip(gzip) => gzip.read(&self.file, offset, length),
            _ => read_raw(&self.file, offset, length),
        }
    }

    /// The checksum of the first line, or of its first [`CHECKED_BYTES`] bytes. `None` until the file has
    /// that much.
    pub(super) fn head(&mut self) -> io::Result<Option<u32>> {
        let bytes = self.read(0, CHECKED_BYTES)?;
        let line = bytes.split_inclusive(|byte| *byte == b'\n').next().unwrap_or_default();
        Ok((line.len() == CHECKED_BYTES || line.ends_with(b"\n")).then(|| crc32fast::hash(line)))
    }

    /// The `check` of a mark at `offset`. `None` if the file is shorter than that.
    pub(super) fn check_at(&mut self, offset: u64) -> io::Result<Option<u32>> {
        let length = offset.min(CHECKED_BYTES as u64) as usize;
        let before = self.read(offset - length as u64, length)?;
        Ok((before.len() == length).then(|| check_of(&before)))
    }

    /// Returns the checksum of the first `limit` bytes, and the number of bytes found.
    pub(super) fn sum_to(&mut self, limit: u64) -> io::Result<(u32, u64)> {
        let (mut hasher, mut offset) = (crc32fast::Hasher::new(), 0);
        loop {
            let chunk = self.read(offset, (limit - offset).min(CHUNK_BYTES as u64) as usize)?;
            if chunk.is_empty() {
                return Ok((hasher.finalize(), offset));
            }
            hasher.update(&chunk);
            offset += chunk.len() as u64;
        }
    }

    /// A mark after the file's last byte. For a compressed file, the mark refers to the compressed
    /// bytes.
    pub(super) fn end_mark(&self) -> io::Result<Mark> {
        let found = self.metadata()?;
        let length = found.len().min(CHECKED_BYTES as u64);
        let check = check_of(&read_raw(&self.file, found.len() - length, length as usize)?);
        Ok(Mark {
            offset: found.len(),
            check: Some(check),
            file: Some(FileId::of(&found)),
            ..Mark::default()
        })
    }

    /// Compares the file with `mark`. Checks the last bytes before the mark, or all of them if
    /// `is_thorough`.
    pub(super) fn fit(&mut self, mark: &Mark, is_thorough: bool) -> io::Result<Fit> {
        if !self.is_plain() {
            let end = self.end_mark()?;
            if (end.offset, end.check) == (mark.offset, mark.check) {
                return Ok(Fit::Finished);
            }
        }
        let fits = self.unreadable_reason().is_none()
            && (mark.head.is_none() || self.head()? == mark.head)
            && self
                .check_at(mark.offset)?
                .is_some_and(|check| mark.check.is_none_or(|own| own == check))
            && (!is_thorough
                || mark.sum.is_none()
                || Some(self.sum_to(mark.offset)?.0) == mark.sum);
        Ok(if fits { Fit::Continues } else { Fit::None })
    }

    /// Whether any process has the file open for writing. `None` if unknown, because Linux tells
    /// only the file's owner and root.
    #[cfg(target_os = "linux")]
    #[allow(unsafe_code)]
    pub(super) fn has_writer(&self) -> Option<bool> {
        use std::os::fd::AsRawFd;
        const F_SETSIG: libc::c_int = 10;
        // SAFETY: these commands take an integer, and the descriptor is open for as long as `self`.
        let fcntl = |command, value: libc::c_int| unsafe {
            libc::fcntl(self.file.as_raw_fd(), command, value)
        };
        // The kernel sends a signal if a writer opens the file during the lease. Choose SIGURG,
        // which is ignored by default.
        if fcntl(F_SETSIG, libc::SIGURG) != 0 {
            return None;
        }
        // A read lease is refused while there is a writer.
        if fcntl(libc::F_SETLEASE, libc::F_RDLCK) != 0 {
            return (io::Error::last_os_error().kind() == ErrorKind::WouldBlock).then_some(true);
        }
        fcntl(libc::F_SETLEASE, libc::F_UNLCK);
        Some(false)
    }

    #[cfg(not(target_os = "linux"))]
    pub(super) fn has_writer(&self) -> Option<bool> {
        None
    }
}
