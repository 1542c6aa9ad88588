//! Reads one page of lines after a position.

use std::io;

use crc32fast::Hasher;
use shardgate_api::{Batch, Bytes, Record, Rejected};

use super::content::Content;
use super::position::{CHECKED_BYTES, Mark, Position, check_of, origin};

pub(super) const PAGE_BYTES: usize = 256 << 10;
const PAGE_LINES: usize = 2000;
pub(super) const MAX_LINE_BYTES: usize = 16 << 20;

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

pub(super) enum Page {
    /// The position has moved past these lines. There may be more.
    Lines(Box<Batch<Position>>),
    /// No line is complete. This many bytes follow the position.
    End(u64),
    /// The next line is longer than the bytes that were allowed.
    NeedsLargerRead,
    /// The position was taken in a different file.
    Replaced,
}

/// One read of a page, which advances the position.
pub(super) struct PageReader<'a> {
    pub content: &'a mut Content,
    /// The position's current mark must have a `sum`.
    pub at: &'a mut Position,
    /// The hash of the split's name.
    pub split: u32,
    /// A last line needs no line break if it ends at this offset.
    pub finished_at: Option<u64>,
}

impl PageReader<'_> {
    /// Reads up to `max_bytes` bytes.
    pub(super) fn read(mut self, max_bytes: usize) -> io::Result<Page> {
        let Mark { offset, check, .. } = self.at.current;
        let known = offset.min(CHECKED_BYTES as u64) as usize;
        let base = offset - known as u64;
        let buffer = Bytes::from(self.content.read(base, known + max_bytes)?);
        if buffer.len() < known || check.is_some_and(|check| check != check_of(&buffer[..known])) {
            return Ok(Page::Replaced);
        }
        let (mut batch, mut start) = (Batch::empty(), known);
        let is_all = buffer.len() < known + max_bytes;
        let last_byte = buffer[..known].last().filter(|_| check.is_some());
        // A writer that keeps its offset in a truncated file leaves a hole before its next line.
        if offset == 0 || last_byte == Some(&0) {
            start += buffer[start..].iter().take_while(|byte| **byte == 0).count();
        }
        if start >= known + CHECKED_BYTES {
            let carry = std::mem::take(&mut self.at.carry);
            self.advance(&buffer[..start], known);
            self.at.carry = carry;
            return Ok(Page::Lines(Box::new(batch)));
        }
        if base == 0 && start == 0 && buffer.starts_with(BYTE_ORDER_MARK) {
            start = BYTE_ORDER_MARK.len();
        }
        let mut is_rest_of_line = last_byte.is_some_and(|byte| !b"\n\0".contains(byte));
        let (mut passed, mut has_moved) = (known, false);
        while (start < buffer.len() || !self.at.carry.is_empty())
            && batch.records.len() < PAGE_LINES
            && batch.rejected.is_none()
        {
            let end = match buffer[start..].iter().position(|byte| *byte == b'\n') {
                Some(length) => start + length + 1,
                None if self.finished_at == Some(base + buffer.len() as u64) => buffer.len(),
                None if is_all || has_moved => break,
                None if max_bytes < MAX_LINE_BYTES => return Ok(Page::NeedsLargerRead),
                None => return self.pass_long_line(),
            };
            let mut line = buffer.slice(start..end);
            if !self.at.carry.is_empty() {
                line = [&self.at.carry[..], &line].concat().into();
            }
            let text = line.strip_suffix(b"\n").unwrap_or(&line);
            let text = text.strip_suffix(b"\r").unwrap_or(text);
            self.advance(&buffer[..end], passed);
            if !text.is_empty() {
                let record = self.record(Some(line.slice_ref(text)));
                if is_rest_of_line {
                    let reason = "this is the rest of a last line that was read as finished. Raise `last_line_after`";
                    batch.rejected = Some(Rejected::new(record, reason));
                } else {
                    batch.records.push(record);
                }
            }
            (start, passed, has_moved, is_rest_of_line) = (end, end, true, false);
        }
        batch.retained = buffer.len();
        Ok(if has_moved {
            Page::Lines(Box::new(batch))
        } else {
            Page::End((buffer.len() - known) as u64)
        })
    }

    /// Advances the position to the end of `bytes`. The first `passed` bytes are already behind the
    /// position.
    fn advance(&mut self, bytes: &[u8], passed: usize) {
        let Position { current, total, carry, .. } = &mut *self.at;
        let mut hasher = Hasher::new_with_initial(current.sum.unwrap_or(0));
        hasher.update(&bytes[passed..]);
        (current.sum, current.check) = (Some(hasher.finalize()), Some(check_of(bytes)));
        current.offset += (bytes.len() - passed) as u64;
        *total += (bytes.len() - passed + std::mem::take(carry).len()) as u64;
    }

    /// The record that ends at the position.
    fn record(&self, value: Option<Bytes>) -> Record {
        let mut record = Record::new(None, value);
        record.origin = origin(self.at.total, &self.at.current, self.split);
        record
    }

    /// Skips and rejects the next line, which is too long. Does nothing until that line is
    /// complete.
    fn pass_long_line(mut self) -> io::Result<Page> {
        let before = self.at.clone();
        loop {
            let known = self.at.current.offset.min(CHECKED_BYTES as u64) as usize;
            let chunk =
                self.content.read(self.at.current.offset - known as u64, known + PAGE_BYTES)?;
            let rest = chunk.get(known..).unwrap_or_default();
            let line_break = rest.iter().position(|byte| *byte == b'\n');
            if !rest.is_empty() {
                self.advance(&chunk[..line_break.map_or(chunk.len(), |at| known + at + 1)], known);
            }
            if line_break.is_some() || self.finished_at == Some(self.at.current.offset) {
                let reason = format!(
                    "the line is longer than {}MiB, and is left in its file",
                    MAX_LINE_BYTES >> 20
                );
                let mut batch = Batch::empty();
                batch.rejected = Some(Rejected::new(self.record(None), reason));
                return Ok(Page::Lines(Box::new(batch)));
            }
            if rest.is_empty() {
                let unread = self.at.current.offset - before.current.offset;
                *self.at = before;
                return Ok(Page::End(unread));
            }
        }
    }
}

/// Moves the position back to the beginning of the line that it follows. Returns false if that line
/// is too long.
pub(super) fn rewind(content: &mut Content, at: &mut Position) -> io::Result<bool> {
    let end = at.current.offset;
    for length in [PAGE_BYTES, MAX_LINE_BYTES].map(|length| end.min(length as u64)) {
        let bytes = content.read(end - length, length.saturating_sub(1) as usize)?;
        let start = match bytes.iter().rposition(|byte| *byte == b'\n') {
            Some(line_break) => end - length + line_break as u64 + 1,
            None if length == end => 0,
            None => continue,
        };
        at.total = at.total.saturating_sub(end - start);
        let (check, sum) = (content.check_at(start)?, Some(content.sum_to(start)?.0));
        at.current = Mark { offset: start, check, sum, ..at.current };
        return Ok(true);
    }
    Ok(false)
}
