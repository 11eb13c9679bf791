//! The key, and its form in a file.

/// The secret that a server and its clients share. It does not implement `Debug`, so that it cannot
/// end up in a log.
#[derive(Clone)]
pub struct Key(pub [u8; 32]);

impl Key {
    /// Reads a key file: 64 hexadecimal digits, with whatever white space or byte order mark a
    /// terminal or an editor has put around them.
    pub fn parse(text: &[u8]) -> Option<Key> {
        let digits = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text).trim_ascii();
        let mut key = Key([0; 32]);
        hex::decode_to_slice(digits, &mut key.0).ok().map(|()| key)
    }

    /// Generates a random key.
    pub fn random() -> Key {
        Key(super::primitives::random_secret())
    }
}
