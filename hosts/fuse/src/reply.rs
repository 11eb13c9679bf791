//! Answering a request.

use std::io::IoSlice;
use std::os::fd::{AsFd, BorrowedFd};

use wappa::{Errno, Result};
use zerocopy::{Immutable, IntoBytes};

use crate::abi::OutHeader;

/// A thread's buffer for the body of its next answer.
pub struct Answer {
    buffer: Box<[u8]>,
    len: usize,
    /// To check the buffer by.
    capacity: usize,
}

impl Answer {
    pub fn with_capacity(bytes: usize) -> Answer {
        Answer { buffer: vec![0; bytes].into(), len: 0, capacity: bytes }
    }

    /// Between requests it has been lying on a stack.
    pub fn verify(&self) {
        let is_intact = self.len == 0 && self.buffer.len() == self.capacity && self.capacity > 0;
        assert!(is_intact, "a stray write has changed an answer");
    }

    pub fn put<T: IntoBytes + Immutable + ?Sized>(&mut self, value: &T) -> Result<()> {
        let bytes = value.as_bytes();
        self.fill(bytes.len(), |space| {
            space.copy_from_slice(bytes);
            Ok(bytes.len())
        })
    }

    /// Lets `fill` write up to `limit` bytes in place, and say how many it wrote.
    pub fn fill(
        &mut self,
        limit: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Result<()> {
        let space = self.buffer[self.len..].get_mut(..limit).ok_or(Errno::EIO)?;
        self.len += fill(space)?.min(limit);
        Ok(())
    }

    /// The body so far. The next one starts empty.
    pub fn finish(&mut self) -> &[u8] {
        &self.buffer[..std::mem::take(&mut self.len)]
    }
}

/// The duty to answer one request. Dropping it answers `EIO`, so that no caller hangs.
pub struct Reply<'a> {
    /// Until the answer is sent.
    channel: Option<BorrowedFd<'a>>,
    unique: u64,
}

impl<'a> Reply<'a> {
    /// `channel` must be the descriptor that the request was read from.
    pub fn new(channel: &'a impl AsFd, unique: u64) -> Reply<'a> {
        Reply { channel: Some(channel.as_fd()), unique }
    }

    pub fn send(mut self, outcome: Result<&[u8]>) {
        self.answer(outcome);
    }

    /// The request is going to be served again, here or by another server.
    pub fn postpone(mut self) {
        self.channel = None;
    }

    fn answer(&mut self, outcome: Result<&[u8]>) {
        use rustix::io::Errno as Os;

        let Some(channel) = self.channel.take() else { return };
        let error = outcome.map_or_else(|errno| -errno.code(), |_| 0);
        match send(channel, self.unique, error, outcome.unwrap_or_default()) {
            // The mount has ended, and nobody waits any more.
            Ok(()) | Err(Os::NOENT | Os::NODEV) => {}
            Err(Os::BADF | Os::FAULT) => panic!("a stray write has changed an answer"),
            Err(error) => log::error!("the kernel refused an answer: {error}"),
        }
    }
}

impl Drop for Reply<'_> {
    fn drop(&mut self) {
        self.answer(Err(Errno::EIO));
    }
}

/// Writes one message. A notification has `unique` zero, and its code for `error`.
pub fn send(channel: impl AsFd, unique: u64, error: i32, body: &[u8]) -> rustix::io::Result<()> {
    let header = OutHeader { len: (size_of::<OutHeader>() + body.len()) as u32, error, unique };
    rustix::io::writev(channel, &[IoSlice::new(header.as_bytes()), IoSlice::new(body)]).map(drop)
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn every_request_is_answered_exactly_once() {
        let (mut kernel, channel) = std::io::pipe().unwrap();
        Reply::new(&channel, 2).send(Ok(b"hi"));
        drop(Reply::new(&channel, 4));
        drop(channel);
        let mut heard = Vec::new();
        kernel.read_to_end(&mut heard).unwrap();
        let first = OutHeader { len: 18, error: 0, unique: 2 };
        let second = OutHeader { len: 16, error: -5, unique: 4 };
        assert_eq!(heard, [first.as_bytes(), b"hi", second.as_bytes()].concat());
    }

    #[test]
    fn an_answer_that_does_not_fit_is_an_error() {
        let mut answer = Answer::with_capacity(6);
        assert_eq!(answer.put(&1u32), Ok(()));
        assert_eq!(answer.put(&2u32), Err(Errno::EIO));
    }
}
