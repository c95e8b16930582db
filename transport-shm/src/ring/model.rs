//! The ring under loom, which tries every interleaving and every stale value that a load may see.

use std::{sync::atomic::Ordering, time::Duration};

use loom::{
    cell::UnsafeCell,
    sync::{
        Arc, Notify,
        atomic::{AtomicU64, fence},
    },
    thread,
};

use super::{CELL, Memory, Reader, Record, STAMP, Word, Writer, longest_record, stamp};

const CELLS: usize = 8;

#[derive(Default)]
struct Shared {
    first_words: [AtomicU64; CELLS],
    /// Plain memory: loom fails the test if the two sides race on it.
    rests: [UnsafeCell<Vec<u8>>; CELLS],
    flags: [AtomicU64; 3],
    bells: [Notify; 2],
}

#[derive(Clone)]
struct Model(Arc<Shared>);

// SAFETY: loom checks every access to the cells.
unsafe impl Send for Model {}

impl Model {
    fn word(&self, word: Word) -> &AtomicU64 {
        match word {
            Word::Stamp(cell) => &self.0.first_words[cell],
            Word::Head => &self.0.flags[0],
            Word::ReaderAsleep => &self.0.flags[1],
            Word::WriterAsleep => &self.0.flags[2],
        }
    }

    fn read(&self, record: Record) -> Vec<u8> {
        let (mut bytes, mut cell) = (Vec::new(), record.offset / CELL);
        loop {
            // SAFETY: loom checks that nobody writes meanwhile.
            self.0.rests[cell].with(|rest| bytes.extend_from_slice(unsafe { &*rest }));
            if bytes.len() >= record.len {
                return bytes;
            }
            cell += 1;
            bytes.extend(self.0.first_words[cell].load(Ordering::Relaxed).to_le_bytes());
        }
    }
}

impl Memory for Model {
    const CELLS: usize = CELLS;

    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(word).load(order)
    }

    fn store(&self, word: Word, value: u64, order: Ordering) {
        // Loom lets a read-modify-write miss a plain store, which no hardware does.
        if matches!(word, Word::ReaderAsleep | Word::WriterAsleep) {
            self.word(word).swap(value, order);
        } else {
            self.word(word).store(value, order);
        }
    }

    fn swap(&self, word: Word, value: u64) -> u64 {
        self.word(word).swap(value, Ordering::Relaxed)
    }

    fn fence(&self) {
        fence(Ordering::SeqCst);
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        let (first, later) = bytes.split_at(bytes.len().min(CELL - STAMP));
        let put = |cell: usize, rest: &[u8]| {
            // SAFETY: loom checks that nobody else touches the cell meanwhile.
            self.0.rests[cell].with_mut(|to| unsafe { *to = rest.to_vec() })
        };
        put(offset / CELL, first);
        for (cell, bytes) in (offset / CELL + 1..).zip(later.chunks(CELL)) {
            self.0.first_words[cell]
                .store(bytemuck::pod_read_unaligned(&bytes[..8]), Ordering::Relaxed);
            put(cell, &bytes[8..]);
        }
    }
}

/// A record of one or two cells. The second starts with the stamp that it will need on the next lap.
fn record(index: usize, position: u64, cells: usize) -> Vec<u8> {
    let mut bytes = vec![index as u8; cells * CELL - STAMP];
    if cells == 2 {
        let forged = stamp(position + 1 + CELLS as u64, 8);
        bytes[CELL - STAMP..CELL].copy_from_slice(&forged.to_le_bytes());
    }
    bytes
}

/// Passes records of these sizes. The first `settled` go before the threads start, which moves the
/// race to a later part of the ring.
fn check(sizes: &'static [usize], settled: usize) {
    assert_eq!(longest_record(CELLS), 2 * CELL - STAMP);
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(3);
    let start = std::time::Instant::now();
    model.check(move || {
        assert!(start.elapsed() < Duration::from_secs(120));
        let memory = Model(Arc::default());
        let (mut writer, mut reader) = (Writer::new(memory.clone()), Reader::new(memory));
        let mut position = 0;
        let records: Vec<_> = (0..sizes.len())
            .map(|index| {
                position += sizes[index] as u64;
                record(index, position - sizes[index] as u64, sizes[index])
            })
            .collect();
        let (early, late) = records.split_at(settled);
        early.iter().for_each(|bytes| send(&mut writer, bytes));
        let late = late.to_vec();
        let writing = thread::spawn(move || late.iter().for_each(|bytes| send(&mut writer, bytes)));
        for expected in &records {
            assert_eq!(&receive(&mut reader), expected);
        }
        assert!(reader.peek().unwrap().is_none(), "payload was taken for a stamp");
        writing.join().unwrap();
    });
}

// A lost wake-up leaves a thread waiting for good, which loom reports as a deadlock.
fn send(writer: &mut Writer<Model>, bytes: &[u8]) {
    while !writer.has_room(bytes.len()) {
        if writer.sleep() {
            writer.memory().0.bells[0].wait();
        }
    }
    if writer.push(false, [bytes]) {
        writer.memory().0.bells[1].notify();
    }
}

fn receive(reader: &mut Reader<Model>) -> Vec<u8> {
    loop {
        if let Some(record) = reader.peek().unwrap() {
            let bytes = reader.memory().read(record);
            if reader.pop(record, false) {
                reader.memory().0.bells[0].notify();
            }
            return bytes;
        }
        if reader.sleep() {
            reader.memory().0.bells[1].wait();
        }
    }
}

#[test]
fn a_sleeping_reader_is_woken() {
    check(&[1, 2, 1], 0);
}

#[test]
fn a_full_ring_wakes_its_writer_and_old_payload_is_no_stamp() {
    check(&[2, 2, 2, 1, 1, 1], 4);
}

#[test]
fn a_record_never_wraps() {
    check(&[2, 2, 2, 1, 2, 1], 4);
}
