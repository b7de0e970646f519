//! Sorting any number of rows in a fixed amount of memory.
//!
//! Rows collect in memory. Whenever that is full, they are sorted and appended to an unnamed temporary file as one run.
//! At the end the runs are merged, in several rounds if there are too many to read at once.

use std::cmp::Reverse;
use std::collections::binary_heap::PeekMut;
use std::collections::{BinaryHeap, VecDeque};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::error::Result;
use crate::repeat;
use crate::scratch::ScratchFile;

/// How many rows one step of work deals with.
pub(crate) const STEP_ROWS: usize = 1 << 16;
/// The file is written and read in pieces of at most this size.
const IO_BYTES: usize = 16 << 10;

type Row<const WORDS: usize> = [u64; WORDS];

/// Takes rows in any order. Of those that agree in their first `key_words` words, only the lowest is kept.
pub(crate) struct Sorter<const WORDS: usize> {
    rows: Vec<Row<WORDS>>,
    rows_max: usize,
    key_words: usize,
    dir: PathBuf,
    file: Option<Arc<ScratchFile>>,
    file_bytes: u64,
    /// Where the runs lie in the file.
    runs: VecDeque<Range<u64>>,
    /// Runs that are being merged into a longer one, and where that starts.
    merging: Option<(Sorted<WORDS>, u64)>,
}

impl<const WORDS: usize> Sorter<WORDS> {
    pub(crate) fn new(dir: &Path, bytes_max: usize, key_words: usize) -> Self {
        Self {
            rows: Vec::new(),
            rows_max: (bytes_max / size_of::<Row<WORDS>>()).max(2),
            key_words,
            dir: dir.into(),
            file: None,
            file_bytes: 0,
            runs: VecDeque::new(),
            merging: None,
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rows.is_empty() && self.runs.is_empty()
    }

    pub(crate) fn push(&mut self, row: Row<WORDS>) -> Result<()> {
        if self.rows.len() == self.rows_max {
            self.sort();
            // A topic with few keys never needs the file, however many messages it has.
            if self.rows.len() > self.rows_max / 2 {
                self.spill()?;
            }
        }
        if self.rows.is_empty() {
            self.rows.reserve_exact(self.rows_max);
        }
        self.rows.push(row);
        Ok(())
    }

    pub(crate) async fn finish(self) -> Result<Sorted<WORDS>> {
        let mut sorter = if self.is_empty() { self } else { repeat(self, Self::prepare).await? };
        match sorter.merging.take() {
            Some((merge, _)) => Ok(merge),
            None => Sorted::new(vec![Input::Memory(sorter.rows.into_iter())], sorter.key_words),
        }
    }

    fn sort(&mut self) {
        let key_words = self.key_words;
        self.rows.sort_unstable();
        self.rows.dedup_by(|later, earlier| later[..key_words] == earlier[..key_words]);
    }

    /// Moves the sorted rows to the file, as a run.
    fn spill(&mut self) -> Result<()> {
        let start = self.file_bytes;
        let mut rows = std::mem::take(&mut self.rows);
        rows.chunks(IO_BYTES / size_of::<Row<WORDS>>()).try_for_each(|rows| self.append(rows))?;
        self.runs.push_back(start..self.file_bytes);
        rows.clear();
        self.rows = rows;
        Ok(())
    }

    fn append(&mut self, rows: &[Row<WORDS>]) -> Result<()> {
        let file = match &self.file {
            Some(file) => file,
            None => self.file.insert(Arc::new(ScratchFile::create(&self.dir)?)),
        };
        let words: Vec<[u8; 8]> = rows.as_flattened().iter().map(|word| word.to_le_bytes()).collect();
        file.write(self.file_bytes, words.as_flattened())?;
        self.file_bytes += size_of_val(rows) as u64;
        Ok(())
    }

    /// Does one step towards having all rows either sorted in memory, or in one merge. Gives whether more are needed.
    fn prepare(&mut self) -> Result<bool> {
        self.sort();
        let Some(file) = self.file.clone() else { return Ok(false) };
        if !self.rows.is_empty() {
            self.spill()?;
        }
        self.rows = Vec::new();
        let Some((mut merge, start)) = self.merging.take() else {
            let fan_in = (self.rows_max * size_of::<Row<WORDS>>() / IO_BYTES).max(2);
            // The last round but one merges only as many runs as it must.
            let count =
                if self.runs.len() <= fan_in { self.runs.len() } else { fan_in.min(self.runs.len() - fan_in + 1) };
            let input = |unread| Input::File { file: file.clone(), unread, buffer: Vec::new(), at: 0 };
            let merge = Sorted::new(self.runs.drain(..count).map(input).collect(), self.key_words)?;
            self.merging = Some((merge, self.file_bytes));
            return Ok(!self.runs.is_empty());
        };
        let piece_rows = IO_BYTES / size_of::<Row<WORDS>>();
        for _ in 0..STEP_ROWS / piece_rows {
            let rows = std::iter::from_fn(|| merge.next().transpose()).take(piece_rows).collect::<Result<Vec<_>>>()?;
            if rows.is_empty() {
                self.runs.push_back(start..self.file_bytes);
                return Ok(true);
            }
            self.append(&rows)?;
        }
        self.merging = Some((merge, start));
        Ok(true)
    }
}

/// One sorted run.
enum Input<const WORDS: usize> {
    Memory(std::vec::IntoIter<Row<WORDS>>),
    File { file: Arc<ScratchFile>, unread: Range<u64>, buffer: Vec<u8>, at: usize },
}

impl<const WORDS: usize> Input<WORDS> {
    fn next(&mut self) -> Result<Option<Row<WORDS>>> {
        let row_bytes = size_of::<Row<WORDS>>();
        match self {
            Self::Memory(rows) => Ok(rows.next()),
            Self::File { unread, buffer, at, .. } if *at == buffer.len() && unread.is_empty() => Ok(None),
            Self::File { file, unread, buffer, at } => {
                if *at == buffer.len() {
                    let piece_bytes = (IO_BYTES - IO_BYTES % row_bytes) as u64;
                    buffer.resize(piece_bytes.min(unread.end - unread.start) as usize, 0);
                    file.read(unread.start, buffer)?;
                    unread.start += buffer.len() as u64;
                    *at = 0;
                }
                let words = buffer[*at..].as_chunks().0;
                *at += row_bytes;
                Ok(Some(std::array::from_fn(|index| u64::from_le_bytes(words[index]))))
            }
        }
    }
}

/// The rows of a [`Sorter`], in rising order.
pub(crate) struct Sorted<const WORDS: usize> {
    inputs: Vec<Input<WORDS>>,
    /// The next row of each input that has one, with the input's number.
    heads: BinaryHeap<Reverse<(Row<WORDS>, usize)>>,
    key_words: usize,
}

impl<const WORDS: usize> Sorted<WORDS> {
    fn new(mut inputs: Vec<Input<WORDS>>, key_words: usize) -> Result<Self> {
        let mut heads = BinaryHeap::with_capacity(inputs.len());
        for (number, input) in inputs.iter_mut().enumerate() {
            heads.extend(input.next()?.map(|row| Reverse((row, number))));
        }
        Ok(Self { inputs, heads, key_words })
    }

    pub(crate) fn peek(&self) -> Option<Row<WORDS>> {
        self.heads.peek().map(|Reverse((row, _))| *row)
    }

    /// It may read the file.
    pub(crate) fn next(&mut self) -> Result<Option<Row<WORDS>>> {
        let Some(row) = self.peek() else { return Ok(None) };
        while let Some(mut head) = self.heads.peek_mut() {
            let Reverse((other, number)) = *head;
            if other[..self.key_words] != row[..self.key_words] {
                break;
            }
            match self.inputs[number].next()? {
                Some(next) => *head = Reverse((next, number)),
                None => _ = PeekMut::pop(head),
            }
        }
        Ok(Some(row))
    }
}
