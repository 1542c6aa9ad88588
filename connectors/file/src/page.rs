//! Reads the lines that follow a position.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};

use serde::{Deserialize, Serialize};
use shardgate_api::{Batch, Bytes, Origin, Record, Rejected};

pub(crate) const PAGE_BYTES: usize = 256 << 10;
const PAGE_LINES: usize = 2000;
pub(crate) const LONGEST_LINE: usize = 16 << 20;

/// How many bytes before a position its `check` covers.
const CHECKED: usize = 256;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// Part of the stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Position {
    pub offset: u64,
    /// The CRC-32 of the bytes before it, by which a file that was replaced is told from one that grew.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub check: Option<u32>,
}

impl Position {
    /// `before` ends at `offset`.
    fn new(offset: u64, before: &[u8]) -> Self {
        Self {
            offset,
            check: Some(crc32fast::hash(&before[before.len().saturating_sub(CHECKED)..])),
        }
    }

    fn origin(self) -> Origin {
        Origin::new(format!("{}:{}", self.offset, self.check.unwrap_or(0)).into(), None)
    }

    pub(crate) fn after(origin: &Origin) -> Option<Self> {
        let (offset, check) = str::from_utf8(&origin.offset).ok()?.split_once(':')?;
        Some(Self { offset: offset.parse().ok()?, check: Some(check.parse().ok()?) })
    }
}

pub(crate) enum Page {
    /// With a position, unless no line is complete.
    Lines(Box<Batch<Position>>),
    /// The next line is longer than the bytes that were allowed.
    NeedsRoom,
    /// The file is not the one that the position was taken in.
    Replaced,
    /// What the file is, and should not be.
    NotText(&'static str),
}

/// Reads up to `room` bytes. A last line needs no line break if it ends at `finished_at`.
pub(crate) fn read(
    mut file: File,
    at: Position,
    room: usize,
    finished_at: Option<u64>,
) -> io::Result<Page> {
    let known = at.offset.min(CHECKED as u64) as usize;
    let base = at.offset - known as u64;
    let length = file.metadata()?.len().saturating_sub(base).min((known + room) as u64);
    let mut buffer = Vec::with_capacity(length as usize);
    file.seek(SeekFrom::Start(base))?;
    (&file).take(length).read_to_end(&mut buffer)?;
    if buffer.len() < known
        || at.check.is_some() && at != Position::new(at.offset, &buffer[..known])
    {
        return Ok(Page::Replaced);
    }
    let mut start = known;
    if at.offset == 0 {
        match buffer[..] {
            [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
                return Ok(Page::NotText("UTF-16; save it as UTF-8"));
            }
            [0x1f, 0x8b, ..] | [0x28, 0xb5, 0x2f, 0xfd, ..] | [b'P', b'K', 3, 4, ..] => {
                return Ok(Page::NotText("compressed; unpack it"));
            }
            _ if buffer.starts_with(BYTE_ORDER_MARK) => start = BYTE_ORDER_MARK.len(),
            _ => {}
        }
    }

    let (is_all, buffer) = (buffer.len() < known + room, Bytes::from(buffer));
    let mut batch = Batch::empty();
    while start < buffer.len() && batch.records.len() < PAGE_LINES {
        let end = match buffer[start..].iter().position(|byte| *byte == b'\n') {
            Some(length) => start + length + 1,
            None if finished_at == Some(base + buffer.len() as u64) => buffer.len(),
            None if is_all || batch.position.is_some() => break,
            None if room < LONGEST_LINE => return Ok(Page::NeedsRoom),
            None => return pass_long_line(file, base + buffer.len() as u64, finished_at),
        };
        let line = &buffer[start..end];
        let line = line.strip_suffix(b"\n").unwrap_or(line);
        let line = line.strip_suffix(b"\r").unwrap_or(line);
        let position = Position::new(base + end as u64, &buffer[..end]);
        if !line.is_empty() {
            let mut record = Record::new(None, Some(buffer.slice_ref(line)));
            record.origin = position.origin();
            batch.records.push(record);
        }
        (batch.position, batch.retained, start) = (Some(position), buffer.len(), end);
    }
    Ok(Page::Lines(Box::new(batch)))
}

/// `file` stands at `offset`, inside a line that is too long.
fn pass_long_line(mut file: File, mut offset: u64, finished_at: Option<u64>) -> io::Result<Page> {
    let (mut batch, mut before) = (Batch::empty(), [0; CHECKED]);
    offset += BufReader::new(&file).skip_until(b'\n')? as u64;
    file.seek(SeekFrom::Start(offset - CHECKED as u64))?;
    file.read_exact(&mut before)?;
    if finished_at == Some(offset) || before.ends_with(b"\n") {
        let (position, mut record) = (Position::new(offset, &before), Record::new(None, None));
        record.origin = position.origin();
        let reason =
            format!("the line is longer than {}MiB, and is left in its file", LONGEST_LINE >> 20);
        (batch.position, batch.rejected) = (Some(position), Some(Rejected::new(record, reason)));
    }
    Ok(Page::Lines(Box::new(batch)))
}
