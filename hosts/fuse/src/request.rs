//! Reading a request. Nothing here trusts a length: what does not fit is `EIO`.

use wappa::{Errno, Name, Result, Xattr};
use zerocopy::FromBytes;

use crate::abi::{ExtHeader, FUSE_MAX_NR_SECCTX, InHeader, Secctx};

/// The part of a request that has not been read yet.
#[derive(Clone, Copy)]
pub struct Body<'a>(&'a [u8]);

/// Splits a whole request. Without a sound header there is nobody to answer.
pub fn parse(bytes: &[u8]) -> Option<(InHeader, Body<'_>)> {
    let (header, body) = InHeader::read_from_prefix(bytes).ok()?;
    (header.len as usize == bytes.len()).then_some((header, Body(body)))
}

impl<'a> Body<'a> {
    pub fn take<T: FromBytes>(&mut self) -> Result<T> {
        let (value, rest) = T::read_from_prefix(self.0).map_err(|_| Errno::EIO)?;
        self.0 = rest;
        Ok(value)
    }

    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or(Errno::EIO)
    }

    pub fn rest(&mut self) -> &'a [u8] {
        std::mem::take(&mut self.0)
    }

    /// The bytes up to the next NUL.
    pub fn string(&mut self) -> Result<&'a [u8]> {
        let len = self.0.iter().position(|&byte| byte == 0).ok_or(Errno::EIO)?;
        Ok(&self.bytes(len + 1)?[..len])
    }

    pub fn name(&mut self) -> Result<Name<'a>> {
        Name::new(self.string()?)
    }

    /// The security labels among the extensions that end a creating request.
    pub fn labels(&mut self) -> Result<Vec<Xattr>> {
        let mut labels = Vec::new();
        while !self.0.is_empty() {
            let header: ExtHeader = self.take()?;
            let len = (header.size as usize).checked_sub(size_of::<ExtHeader>());
            let mut extension = Body(self.bytes(len.ok_or(Errno::EIO)?)?);
            // The lowest types stand for that number of labels.
            let count = if header.r#type <= FUSE_MAX_NR_SECCTX { header.r#type } else { 0 };
            for _ in 0..count {
                let before = extension.0.len();
                let label: Secctx = extension.take()?;
                let name = extension.string()?.to_vec();
                labels.push(Xattr { name, value: extension.bytes(label.size as usize)?.to_vec() });
                let used = before - extension.0.len();
                extension.0 = extension.0.get(used.next_multiple_of(8) - used..).unwrap_or(&[]);
            }
        }
        Ok(labels)
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::IntoBytes;

    use super::*;

    #[test]
    fn a_header_must_agree_with_the_length() {
        let header = InHeader { len: 41, ..InHeader::default() };
        let bytes = [header.as_bytes(), &[0; 2]].concat();
        let accepted: Vec<_> = (0..=42).filter(|&len| parse(&bytes[..len]).is_some()).collect();
        assert_eq!(accepted, [41]);
    }

    #[test]
    fn a_name_must_end_and_be_one() {
        assert_eq!(Body(b"abc").name(), Err(Errno::EIO));
        assert_eq!(Body(b"a/b\0").name(), Err(Errno::EINVAL));
        assert_eq!(Body(b"a\xff\0b").name(), Name::new(b"a\xff"));
    }

    #[test]
    fn labels_are_found_among_other_extensions_and_never_past_the_end() {
        let label = [[32u32, 1, 3, 0].as_bytes(), b"security.x\0abc\0\0"].concat();
        let bytes = [[16u32, 32, 1, 99].as_bytes(), &label].concat();
        let expected = Xattr { name: b"security.x".into(), value: b"abc".into() };
        assert_eq!(Body(&bytes).labels(), Ok(vec![expected]));
        assert!((1..label.len()).all(|len| Body(&label[..len]).labels() == Err(Errno::EIO)));
        assert_eq!(Body([0u32, 0].as_bytes()).labels(), Err(Errno::EIO));
    }
}
