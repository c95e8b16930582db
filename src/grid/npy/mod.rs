//! A distributed array as one file in NumPy's format.

mod files;
mod header;
mod stripes;

use std::{
    io, mem,
    ops::Range,
    path::{Path, PathBuf},
};

use rankwire_base::error::Cause;
use rankwire_codec::fingerprint;
use rankwire_collectives::{Collective, Operation};
use rankwire_core::group::Outcome;

use self::{
    files::{Draft, Saved},
    header::Header,
    stripes::{Piece, Stripes},
};
use super::{Grid, check_agreement};
use crate::{
    DataMut, ErrorKind, HostData, Numeric, Result,
    data::{bytes, bytes_mut},
};

/// The bytes of one write or read.
const RUN: usize = 8 << 20;

/// A failure of a file, which every rank gets and which does not break the group.
type Filed = Result<(), Cause>;

/// One rank's part in writing or reading a file.
struct Checkpoint<const D: usize> {
    collective: Collective,
    path: PathBuf,
    header: Header,
    shape: [usize; D],
    stripes: Stripes<D>,
    element: usize,
    /// This rank's first. It then does no more I/O, but still serves the others.
    failure: Option<io::Error>,
}

impl<const D: usize> Grid<D> {
    /// Writes an array of `shape` as one file that NumPy loads. `block` is this rank's [part](Self::block),
    /// row-major and without ghosts.
    ///
    /// All ranks must see the folder. The file appears whole and on the disk, or what was at `path` stays. An element
    /// that is an array adds its axes to the shape.
    ///
    /// # Errors
    /// `InvalidArgument` if `block` has the wrong length, or NumPy has no such type. If any rank cannot write, every
    /// rank gets `Other` with that rank and its cause, and the group works on. This follows the
    /// [rules for collectives](crate::Comm#collectives) on the grid's group, which give its other errors and cancel safety.
    #[track_caller]
    pub fn write_npy<T: Numeric>(
        &self,
        path: impl AsRef<Path>,
        shape: [usize; D],
        block: &(impl HostData<Element = T> + ?Sized),
    ) -> impl Future<Output = Result<()>> + Send {
        let block = bytes(block);
        let len = block.clone().map(<[u8]>::len);
        let begun = self.begin_checkpoint::<T>(Operation::WriteNpy, path.as_ref(), shape, len);
        async move {
            let mut checkpoint = begun?;
            let outcome = checkpoint.write(block.unwrap_or_default()).await;
            checkpoint.collective.end(outcome)?.map_err(|cause| self.comm.group.error(cause))
        }
    }

    /// Fills `block` with this rank's [part](Self::block) of the array in a `.npy` file, whoever wrote it.
    ///
    /// # Errors
    /// `InvalidArgument` if the file's type, order or shape differs, or it is too short, and `block` is then as it
    /// was. `Other` if it cannot be read. Every rank gets the same, and the group works on. The rest is as for
    /// [`write_npy`](Self::write_npy).
    #[track_caller]
    pub fn read_npy<T: Numeric>(
        &self,
        path: impl AsRef<Path>,
        shape: [usize; D],
        block: &mut (impl HostData<Element = T> + DataMut + ?Sized),
    ) -> impl Future<Output = Result<()>> + Send {
        let block = bytes_mut(block);
        let len = block.as_ref().map(|it| it.len()).map_err(String::clone);
        let begun = self.begin_checkpoint::<T>(Operation::ReadNpy, path.as_ref(), shape, len);
        async move {
            let mut checkpoint = begun?;
            let outcome = checkpoint.read(block.unwrap_or_default()).await;
            checkpoint.collective.end(outcome)?.map_err(|cause| self.comm.group.error(cause))
        }
    }

    #[track_caller]
    fn begin_checkpoint<T: Numeric>(
        &self,
        operation: Operation,
        path: &Path,
        shape: [usize; D],
        bytes: Result<usize, String>,
    ) -> Result<Checkpoint<D>> {
        let element = size_of::<T>().max(1);
        let header = bytes.and_then(|bytes| {
            let fits = shape.iter().try_fold(element, |len, &extent| len.checked_mul(extent.max(1))).is_some_and(|len| isize::try_from(len).is_ok());
            let own = self.block(shape).map(|range| range.len());
            match bytes / element {
                _ if !fits => Err(format!("no array has the shape {shape:?}")),
                has if has == own.iter().product() => Header::of::<T>(&shape),
                has => Err(format!("`block` has {has} elements, and must have this rank's {own:?} of the shape {shape:?}, without ghosts")),
            }
        });
        let checked = header.as_ref().map(drop).map_err(String::clone);
        let collective = self.comm.begin_on::<T>(operation, false, checked)?;
        let blocks = (0..self.comm.size()).map(|rank| self.block_of(rank, shape)).collect();
        let stripes =
            Stripes::new(shape, blocks, (self.comm.tuning.chunk.unwrap_or(RUN) / element).max(1));
        Ok(Checkpoint {
            collective,
            path: path.into(),
            header: header.expect("it was checked"),
            shape,
            stripes,
            element,
            failure: None,
        })
    }
}

impl<const D: usize> Checkpoint<D> {
    async fn write(&mut self, block: &[u8]) -> Outcome<Filed> {
        let (rank, start) = (self.collective.call().rank(), self.header.encode());
        let (token, data_start, path) = (self.compare().await?, start.len(), self.path.clone());
        let (mut draft, mut stripe, mut pieces) = (None, Vec::new(), Vec::new());
        for is_first in [true, false] {
            if is_first == (rank == 0) {
                let (path, start) = (path.clone(), start.clone());
                draft = self
                    .blocking(move || {
                        if is_first {
                            Draft::create(&path, token, &start)
                        } else {
                            Draft::open(&path, token)
                        }
                    })
                    .await;
            }
            if let Err(cause) = self.settle("write").await? {
                return Ok(Err(cause));
            }
        }
        for round in 0..self.stripes.rounds() {
            let (run, sent) = (self.stripes.run(rank, round), self.stripes.of_block(rank, round));
            let received = self.stripes.of_run(&run);
            [&mut pieces, &mut stripe]
                .into_iter()
                .for_each(|it| it.resize(run.len() * self.element, 0));
            let outgoing =
                sent.iter().map(|(to, piece)| (*to, &block[self.bytes(piece)])).collect();
            let incoming = self.end_to_end(&received, &mut pieces);
            self.collective.exchange_parts(outgoing, incoming).await?;
            self.rows(&received, &run).for_each(|(in_pieces, in_stripe)| {
                stripe[in_stripe].copy_from_slice(&pieces[in_pieces])
            });
            let offset = (data_start + run.start * self.element) as u64;
            if let Some((mut file, bytes)) = draft.take().map(|it| (it, mem::take(&mut stripe))) {
                let written = self
                    .blocking(move || file.write(offset, &bytes).map(|()| (Some(file), bytes)))
                    .await;
                (draft, stripe) = written.unwrap_or_default();
            }
        }
        for commits in [false, true] {
            if let Some(mut file) = draft.take_if(|_| !commits || rank == 0) {
                draft = self
                    .blocking(move || {
                        if commits { file.commit() } else { file.sync() }.map(|()| file)
                    })
                    .await;
            }
            if let Err(cause) = self.settle("write").await? {
                return Ok(Err(cause));
            }
        }
        Ok(Ok(()))
    }

    async fn read(&mut self, block: &mut [u8]) -> Outcome<Filed> {
        self.compare().await?;
        let (rank, path, header) =
            (self.collective.call().rank(), self.path.clone(), self.header.clone());
        let bytes = (self.shape.iter().product::<usize>() * self.element) as u64;
        let mut saved = self.blocking(move || Saved::open(&path, &header, bytes)).await;
        if let Err(cause) = self.settle("read").await? {
            return Ok(Err(cause));
        }
        let (mut stripe, mut pieces) = (Vec::new(), Vec::new());
        for round in 0..self.stripes.rounds() {
            let (run, received) =
                (self.stripes.run(rank, round), self.stripes.of_block(rank, round));
            let (sent, Range { start, end }) = (self.stripes.of_run(&run), self.bytes(&run));
            if let Some((mut file, mut bytes)) = saved.take().map(|it| (it, mem::take(&mut stripe)))
            {
                bytes.resize(end - start, 0);
                let read = self
                    .blocking(move || {
                        file.read(start as u64, &mut bytes).map(|()| (Some(file), bytes))
                    })
                    .await;
                (saved, stripe) = read.unwrap_or_default();
            }
            [&mut pieces, &mut stripe].into_iter().for_each(|it| it.resize(end - start, 0));
            self.rows(&sent, &run).for_each(|(in_pieces, in_stripe)| {
                pieces[in_pieces].copy_from_slice(&stripe[in_stripe])
            });
            let outgoing = self
                .end_to_end(&sent, &mut pieces)
                .into_iter()
                .map(|(to, bytes)| (to, &*bytes))
                .collect();
            let (mut rest, mut passed) = (&mut *block, 0);
            let incoming = received.iter().map(|(from, piece)| {
                let Range { start, end } = self.bytes(piece);
                let through = rest.split_off_mut(..end - passed).unwrap_or_default();
                (*from, &mut through[start - mem::replace(&mut passed, end)..])
            });
            let incoming = incoming.collect();
            self.collective.exchange_parts(outgoing, incoming).await?;
        }
        self.settle("read").await
    }

    fn bytes(&self, elements: &Range<usize>) -> Range<usize> {
        elements.start * self.element..elements.end * self.element
    }

    fn end_to_end<'a>(
        &self,
        pieces: &[Piece],
        mut room: &'a mut [u8],
    ) -> Vec<(usize, &'a mut [u8])> {
        Vec::from_iter(pieces.iter().map(|(rank, piece)| {
            (*rank, room.split_off_mut(..piece.len() * self.element).unwrap_or_default())
        }))
    }

    /// The bytes of each row, among the `pieces` end to end and in the `run`.
    fn rows(
        &self,
        pieces: &[Piece],
        run: &Range<usize>,
    ) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let mut end = 0;
        pieces.iter().flat_map(|piece| self.stripes.rows(piece)).map(move |row| {
            end += row.len();
            (
                self.bytes(&(end - row.len()..end)),
                self.bytes(&(row.start - run.start..row.end - run.start)),
            )
        })
    }

    /// Checks that the ranks mean the same array, and returns a random number that all share.
    ///
    /// Of the path only the file's name counts, since hosts may mount its folder in different places.
    async fn compare(&mut self) -> Outcome<u64> {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let token = getrandom::u64().expect("joining the job took random numbers too");
        let own = [&self.shape[..], &[fingerprint(name.bytes()) as usize, token as usize]].concat();
        let mut all = vec![0usize; own.len() * self.collective.call().size()];
        self.collective.allgather(&own, &mut all).await?;
        let of_each = |words: Range<usize>| all.chunks(own.len()).map(move |it| &it[words.clone()]);
        check_agreement(&self.collective, "array", of_each(0..D), |shape| {
            format!("the shape {shape:?}")
        })?;
        let show = |word: &[usize]| {
            if word[0] == own[D] { format!("{name:?}") } else { "another name".into() }
        };
        check_agreement(&self.collective, "file", of_each(D..D + 1), show)?;
        Ok(all[D + 1] as u64)
    }

    /// Runs `work` beside the program's runtime, and notes its failure.
    async fn blocking<R: Send + 'static>(
        &mut self,
        work: impl FnOnce() -> io::Result<R> + Send + 'static,
    ) -> Option<R> {
        let working = self.collective.call().group().engine().runtime().spawn_blocking(work);
        let outcome = working.await.unwrap_or_else(|error| Err(error.into()));
        self.collective.call().pause(0).await;
        outcome.map_err(|error| _ = self.failure.get_or_insert(error)).ok()
    }

    /// Gives every rank the failure of the lowest that has one.
    async fn settle(&mut self, verb: &str) -> Outcome<Filed> {
        let group = self.collective.call().group().clone();
        let own = self
            .failure
            .as_ref()
            .map_or(0, |it| 1 + u8::from(it.kind() == io::ErrorKind::InvalidData));
        let mut all = vec![0; group.size()];
        self.collective.allgather(&[own], &mut all).await?;
        let Some(origin) = all.iter().position(|&it| it != 0) else { return Ok(Ok(())) };
        let who = group.describe(group.rank());
        let message = self
            .failure
            .as_ref()
            .map(|error| format!("{who} cannot {verb} {}: {error}", self.path.display()));
        let message =
            self.collective.broadcast_uneven(message.unwrap_or_default().into(), origin).await?;
        let kind = if all[origin] == 1 { ErrorKind::Other } else { ErrorKind::InvalidArgument };
        Ok(Err(Cause::new(kind, group.members()[origin], String::from_utf8_lossy(&message).into())))
    }
}
