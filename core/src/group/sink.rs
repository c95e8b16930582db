//! Where the bytes of a pipe go.

use std::io;

use rankwire_transport_api::{link::Link, span::Span};

/// Takes a known number of bytes, in order.
pub(super) trait Sink {
    /// How many more it wants.
    fn wanted(&self) -> usize;

    /// Is given bytes, never more than it wants, and returns how many it took.
    fn put(&mut self, bytes: Span<'_>) -> usize;

    /// Whether it runs no code but a copy.
    fn only_copies(&self) -> bool {
        false
    }

    /// Takes what has arrived of the link's head frame, and returns how much.
    #[inline]
    fn pull(&mut self, link: &mut dyn Link) -> io::Result<usize> {
        let bytes = link.payload()?.take(self.wanted());
        let len = self.put(bytes);
        link.consume(len);
        Ok(len)
    }
}

/// Copies into a slice. A socket can then be read straight into it.
pub(super) struct Fill<'a> {
    pub destination: &'a mut [u8],
    pub filled: usize,
}

impl Sink for Fill<'_> {
    fn only_copies(&self) -> bool {
        true
    }

    #[inline]
    fn wanted(&self) -> usize {
        self.destination.len() - self.filled
    }

    #[inline]
    fn put(&mut self, bytes: Span<'_>) -> usize {
        bytes.copy_to(&mut self.destination[self.filled..]);
        self.filled += bytes.len();
        bytes.len()
    }

    #[inline]
    fn pull(&mut self, link: &mut dyn Link) -> io::Result<usize> {
        let len = link.read_into(&mut self.destination[self.filled..])?;
        self.filled += len;
        Ok(len)
    }
}

/// Shows whole elements to a function where they lie, with their offset.
pub(super) struct Visit<F> {
    pub visit: F,
    pub len: usize,
    pub element: usize,
    pub visited: usize,
    /// The start of an element that a frame's end cut through.
    pub partial: Vec<u8>,
}

impl<F: FnMut(usize, Span<'_>)> Sink for Visit<F> {
    #[inline]
    fn wanted(&self) -> usize {
        self.len - self.visited - self.partial.len()
    }

    #[inline]
    fn put(&mut self, mut bytes: Span<'_>) -> usize {
        let given = bytes.len();
        if !self.partial.is_empty() {
            let missing = self.element - self.partial.len();
            bytes.take(missing).append_to(&mut self.partial);
            bytes = bytes.skip(missing);
            if self.partial.len() < self.element {
                return given;
            }
            (self.visit)(self.visited, self.partial[..].into());
            self.visited += self.element;
            self.partial.clear();
        }
        let all = bytes.len() == self.wanted();
        let whole = if all { bytes.len() } else { bytes.len() - bytes.len() % self.element };
        if whole > 0 {
            (self.visit)(self.visited, bytes.take(whole));
            self.visited += whole;
        }
        if whole < bytes.len() {
            bytes.skip(whole).append_to(&mut self.partial);
        }
        given
    }
}

/// Takes a short prefix, and goes on to the `body` only if the prefix is accepted.
pub(super) struct Prefixed<S, A, const N: usize> {
    pub prefix: [u8; N],
    pub filled: usize,
    pub accept: A,
    /// `None` once the prefix has been refused.
    pub body: Option<S>,
}

impl<S: Sink, A: FnMut([u8; N]) -> bool, const N: usize> Sink for Prefixed<S, A, N> {
    #[inline]
    fn wanted(&self) -> usize {
        self.body.as_ref().map_or(0, |body| N - self.filled + body.wanted())
    }

    #[inline]
    fn put(&mut self, mut bytes: Span<'_>) -> usize {
        let given = bytes.len();
        if self.filled < N {
            let start = bytes.take(N - self.filled);
            start.copy_to(&mut self.prefix[self.filled..]);
            (self.filled, bytes) = (self.filled + start.len(), bytes.skip(start.len()));
            if self.filled == N && !(self.accept)(self.prefix) {
                self.body = None;
            }
        }
        given - bytes.len() + self.body.as_mut().map_or(0, |body| body.put(bytes))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn elements_are_whole_however_the_frames_are_cut() {
        let stream: Vec<u8> = (0..=239).collect();
        for (element, frame) in
            [1, 3, 8, 24, 120].into_iter().flat_map(|e| (1..50).map(move |f| (e, f)))
        {
            let mut seen = Vec::new();
            let visit = |offset, bytes: Span<'_>| {
                assert_eq!((offset, bytes.len() % element), (seen.len(), 0));
                bytes.append_to(&mut seen);
            };
            let mut sink =
                Visit { visit, len: stream.len(), element, visited: 0, partial: Vec::new() };
            stream.chunks(frame).for_each(|bytes| assert_eq!(sink.put(bytes.into()), bytes.len()));
            assert_eq!(sink.wanted(), 0);
            assert_eq!(seen, stream);
        }
    }
}
