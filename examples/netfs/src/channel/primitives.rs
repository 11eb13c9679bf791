//! RustCrypto's and dalek's algorithms, in the shape that `noise_protocol` asks for.
//!
//! `snow` has these built in, but its stack frames are too large for the kernel. The tests use it as
//! the peer, to show that this is standard Noise.

use blake2::{Blake2s256, Digest};
use chacha20poly1305::aead::inout::InOutBuf;
use chacha20poly1305::{AeadInOut, ChaCha20Poly1305, KeyInit, Nonce};
use curve25519_dalek::{MontgomeryPoint, constants::X25519_BASEPOINT};
use noise_protocol::{Cipher, DH, Hash};
use wappa::{Caller, Context};

pub const TAG_BYTES: usize = 16;

pub fn random_secret() -> [u8; 32] {
    // Use a fresh context. The random numbers of a call's context are recorded in its trace.
    let (cx, mut secret) = (Context::current(Caller::default()), [0; 32]);
    secret.as_chunks_mut().0.fill_with(|| cx.random().to_le_bytes());
    secret
}

pub enum X25519 {}

impl DH for X25519 {
    type Key = [u8; 32];
    type Pubkey = [u8; 32];
    type Output = [u8; 32];

    fn name() -> &'static str {
        "25519"
    }

    fn genkey() -> [u8; 32] {
        random_secret()
    }

    fn pubkey(secret: &[u8; 32]) -> [u8; 32] {
        // `mul_base_clamped` would keep a table on the stack.
        X25519_BASEPOINT.mul_clamped(*secret).0
    }

    fn dh(secret: &[u8; 32], public: &[u8; 32]) -> Result<[u8; 32], ()> {
        Ok(MontgomeryPoint(*public).mul_clamped(*secret).0)
    }
}

pub enum ChaChaPoly {}

fn nonce(count: u64) -> Nonce {
    let mut bytes = [0; 12];
    bytes[4..].copy_from_slice(&count.to_le_bytes());
    bytes.into()
}

impl Cipher for ChaChaPoly {
    type Key = [u8; 32];

    fn name() -> &'static str {
        "ChaChaPoly"
    }

    fn encrypt(key: &[u8; 32], count: u64, ad: &[u8], plain: &[u8], out: &mut [u8]) {
        out[..plain.len()].copy_from_slice(plain);
        Self::encrypt_in_place(key, count, ad, out, plain.len());
    }

    fn encrypt_in_place(
        key: &[u8; 32],
        count: u64,
        ad: &[u8],
        bytes: &mut [u8],
        len: usize,
    ) -> usize {
        let (text, room) = bytes.split_at_mut(len);
        let cipher = ChaCha20Poly1305::new(key.into());
        let tag = cipher.encrypt_inout_detached(&nonce(count), ad, text.into());
        room[..TAG_BYTES].copy_from_slice(&tag.expect("a record is far shorter than 256 GiB"));
        len + TAG_BYTES
    }

    fn decrypt(
        key: &[u8; 32],
        count: u64,
        ad: &[u8],
        sealed: &[u8],
        out: &mut [u8],
    ) -> Result<(), ()> {
        let (text, tag) = sealed.split_last_chunk::<TAG_BYTES>().ok_or(())?;
        let buffer = InOutBuf::new(text, out).map_err(drop)?;
        let cipher = ChaCha20Poly1305::new(key.into());
        cipher.decrypt_inout_detached(&nonce(count), ad, buffer, tag.into()).map_err(drop)
    }

    fn decrypt_in_place(
        key: &[u8; 32],
        count: u64,
        ad: &[u8],
        bytes: &mut [u8],
        len: usize,
    ) -> Result<usize, ()> {
        let (text, tag) = bytes[..len].split_last_chunk_mut::<TAG_BYTES>().ok_or(())?;
        let cipher = ChaCha20Poly1305::new(key.into());
        cipher
            .decrypt_inout_detached(&nonce(count), ad, text.into(), (&*tag).into())
            .map_err(drop)?;
        Ok(len - TAG_BYTES)
    }
}

#[derive(Default)]
pub struct Blake2s(Blake2s256);

impl Hash for Blake2s {
    type Block = [u8; 64];
    type Output = [u8; 32];

    fn name() -> &'static str {
        "BLAKE2s"
    }

    fn input(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    fn result(&mut self) -> [u8; 32] {
        core::mem::take(&mut self.0).finalize().into()
    }
}
