//! An encrypted connection, on which both ends have proved that they have the key.
//!
//! It is `Noise_NNpsk0_25519_ChaChaPoly_BLAKE2s`. Each connection has keys of its own, so recorded
//! traffic stays secret even from someone who gets the shared key later.
//!
//! ```text
//! client: GREETING  handshake              frame         frame  …
//! server: GREETING             handshake          frame         …
//! ```
//!
//! After the greeting come records: two bytes of length, big-endian, and a Noise message. A frame
//! is any number of full records and one that is not full. A server that has another key sends an
//! empty record in place of its handshake.

mod key;
mod primitives;

use alloc::{boxed::Box, sync::Arc, vec::Vec};

use noise_protocol::{CipherState, HandshakeState, patterns::noise_nn_psk0};
use wappa::net::TcpStream;
use wappa::{Errno, Result};

pub use self::key::Key;
use self::primitives::{Blake2s, ChaChaPoly, TAG_BYTES, X25519};
use crate::wire::MAX_FRAME_BYTES;

/// `EKEYREJECTED`: the peer has another key.
pub const KEY_REJECTED: Errno = Errno::new(129);
/// `EPROTONOSUPPORT`: the peer speaks the first version, which has no key.
pub const OLD_VERSION: Errno = Errno::new(93);

/// Names the protocol and its version. It is the handshake's prologue, so it is authenticated too.
const GREETING: [u8; 8] = *b"netfs 2\n";
const OLD_GREETING: [u8; 8] = *b"netfs 1\n";

const HEADER_BYTES: usize = size_of::<u16>();
/// An ephemeral public key, and the tag of an empty payload.
const HANDSHAKE_BYTES: usize = 32 + TAG_BYTES;
const FULL_PAYLOAD_BYTES: usize = u16::MAX as usize - TAG_BYTES;

type Handshake = HandshakeState<X25519, ChaChaPoly, Blake2s>;

/// One end of a connection. After any failure its cipher state no longer matches the peer's, so it
/// must be dropped.
pub struct Channel {
    stream: Arc<TcpStream>,
    outgoing: CipherState<ChaChaPoly>,
    incoming: CipherState<ChaChaPoly>,
}

impl Channel {
    /// Makes the client's end. It fails with [`KEY_REJECTED`], [`OLD_VERSION`], `EPROTO` for a peer
    /// that is no netfs, or the connection's error.
    #[inline(never)]
    pub fn initiate(stream: Arc<TcpStream>, key: &Key) -> Result<Channel> {
        let mut handshake = start_handshake(true, key);
        stream.set_nodelay(true)?;
        // Send both in one write. A busy server then completes the handshake at once, before it
        // would close this connection to make room for others.
        stream.write_all(&[&GREETING[..], &write_handshake(&mut handshake)?].concat())?;
        read_greeting(&stream)?;
        read_handshake(&stream, &mut handshake)?;
        let (outgoing, incoming) = handshake.get_ciphers();
        Ok(Channel { stream, outgoing, incoming })
    }

    /// Makes the server's end, with the same errors as [`initiate`](Self::initiate). A client's
    /// handshake may be a replay, so the client counts as authenticated only when its first frame
    /// has been received.
    pub fn respond(stream: Arc<TcpStream>, key: &Key) -> Result<Channel> {
        let mut handshake = start_handshake(false, key);
        stream.set_nodelay(true)?;
        stream.write_all(&GREETING)?;
        read_greeting(&stream)?;
        if let Err(errno) = read_handshake(&stream, &mut handshake) {
            if errno == KEY_REJECTED {
                stream.write_all(&[0; HEADER_BYTES])?;
            }
            return Err(errno);
        }
        stream.write_all(&write_handshake(&mut handshake)?)?;
        let (incoming, outgoing) = handshake.get_ciphers();
        Ok(Channel { stream, outgoing, incoming })
    }

    /// The underlying TCP stream, for setting timeouts.
    pub fn stream(&self) -> &TcpStream {
        &self.stream
    }

    /// Sends a frame.
    #[inline(never)]
    pub fn send(&mut self, frame: &[u8]) -> Result<()> {
        let (full, last) = frame.as_chunks::<FULL_PAYLOAD_BYTES>();
        let mut records = Vec::new();
        records.try_reserve_exact(frame.len() + (full.len() + 1) * (HEADER_BYTES + TAG_BYTES))?;
        for payload in full.iter().map(|it| &it[..]).chain([last]) {
            let len = payload.len() + TAG_BYTES;
            records.extend((len as u16).to_be_bytes());
            self.outgoing.encrypt(payload, grow(&mut records, len)?);
        }
        self.stream.write_all(&records)
    }

    /// Receives a frame. It fails with `EPROTO` if the frame is too long, or has been tampered
    /// with.
    #[inline(never)]
    pub fn receive(&mut self) -> Result<Vec<u8>> {
        let mut frame = Vec::new();
        loop {
            let len = read_header(&self.stream)?;
            let payload_bytes = len.checked_sub(TAG_BYTES).ok_or(Errno::EPROTO)?;
            if frame.len() + payload_bytes > MAX_FRAME_BYTES {
                return Err(Errno::EPROTO);
            }
            let message = grow(&mut frame, len)?;
            self.stream.read_exact(message)?;
            self.incoming.decrypt_in_place(message, len).map_err(|()| Errno::EPROTO)?;
            frame.truncate(frame.len() - TAG_BYTES);
            if payload_bytes < FULL_PAYLOAD_BYTES {
                return Ok(frame);
            }
        }
    }
}

/// Adds `len` zeros, and returns them.
fn grow(bytes: &mut Vec<u8>, len: usize) -> Result<&mut [u8]> {
    let start = bytes.len();
    bytes.try_reserve_exact(len)?;
    bytes.resize(start + len, 0);
    Ok(&mut bytes[start..])
}

fn read_greeting(stream: &TcpStream) -> Result<()> {
    let mut theirs = [0; GREETING.len()];
    stream.read_exact(&mut theirs)?;
    match theirs {
        GREETING => Ok(()),
        OLD_GREETING => Err(OLD_VERSION),
        _ => Err(Errno::EPROTO),
    }
}

fn read_header(stream: &TcpStream) -> Result<usize> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header).map(|()| u16::from_be_bytes(header).into())
}

/// The state is boxed, since it is large for the kernel's stack.
#[inline(never)]
fn start_handshake(is_initiator: bool, key: &Key) -> Box<Handshake> {
    let mut handshake =
        Box::new(Handshake::new(noise_nn_psk0(), is_initiator, GREETING, None, None, None, None));
    handshake.push_psk(&key.0);
    handshake
}

/// Returns this end's handshake message, as a record.
#[inline(never)]
fn write_handshake(handshake: &mut Handshake) -> Result<Vec<u8>> {
    let mut record = Vec::from((HANDSHAKE_BYTES as u16).to_be_bytes());
    let message = grow(&mut record, HANDSHAKE_BYTES)?;
    handshake.write_message(&[], message).map_err(|_| Errno::EPROTO)?;
    Ok(record)
}

#[inline(never)]
fn read_handshake(stream: &TcpStream, handshake: &mut Handshake) -> Result<()> {
    let mut message = [0; HANDSHAKE_BYTES];
    match read_header(stream)? {
        HANDSHAKE_BYTES => stream.read_exact(&mut message)?,
        0 => return Err(KEY_REJECTED),
        _ => return Err(Errno::EPROTO),
    }
    handshake.read_message(&message, &mut []).map_err(|_| KEY_REJECTED)
}
