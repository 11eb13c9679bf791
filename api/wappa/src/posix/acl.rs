//! POSIX access control lists, in the form that Linux gives them as extended attributes.
//!
//! That is a 32-bit version and then entries of a tag, permissions and an id, all little-endian.
//! Three entries mirror the mode: the owner's, the mask (or the group's if there is no mask) and
//! the others'.

use alloc::vec::Vec;

const VERSION: [u8; 4] = 2u32.to_le_bytes();

const OWNER: u16 = 0x01;
const NAMED_USER: u16 = 0x02;
const GROUP: u16 = 0x04;
const NAMED_GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHER: u16 = 0x20;

type Entry = [u8; 8];

/// Where an entry keeps its three permission bits.
const RIGHTS: usize = 2;

pub struct Acl {
    entries: Vec<Entry>,
    /// The indices of the entries that mirror the mode, from its low bits up.
    mirrors: [usize; 3],
}

impl Acl {
    pub fn from_bytes(bytes: &[u8]) -> Option<Acl> {
        let (entries, []) = bytes.strip_prefix(&VERSION)?.as_chunks::<8>() else { return None };
        let find = |tag: u16| entries.iter().position(|entry| entry[..2] == tag.to_le_bytes());
        let mirrors = [find(OTHER)?, find(MASK).or(find(GROUP))?, find(OWNER)?];
        Some(Acl { entries: entries.to_vec(), mirrors })
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        [&VERSION, self.entries.as_flattened()].concat()
    }

    /// The nine bits of the mode that go with this list.
    pub fn permissions(&self) -> u16 {
        let rights = |&index: &usize| u16::from(self.entries[index][RIGHTS] & 7);
        self.mirrors.iter().rev().fold(0, |bits, index| bits << 3 | rights(index))
    }

    pub fn set_permissions(&mut self, permissions: u16) {
        for (class, &index) in self.mirrors.iter().enumerate() {
            self.entries[index][RIGHTS] = (permissions >> (3 * class)) as u8 & 7;
        }
    }

    /// Whether someone other than the owner has the rights `wanted` to an inode of the group `gid`.
    pub fn permits(&self, uid: u32, is_in: impl Fn(u32) -> bool, gid: u32, wanted: u8) -> bool {
        let [other, mask, _] = self.mirrors.map(|index| self.entries[index][RIGHTS]);
        let mut is_member = false;
        for &[t0, t1, rights, _, i0, i1, i2, i3] in &self.entries {
            let (id, suffices) =
                (u32::from_le_bytes([i0, i1, i2, i3]), rights & mask & wanted == wanted);
            // The kernel keeps users before groups.
            match u16::from_le_bytes([t0, t1]) {
                NAMED_USER if id == uid => return suffices,
                tag @ (GROUP | NAMED_GROUP) if is_in(if tag == GROUP { gid } else { id }) => {
                    if suffices {
                        return true;
                    }
                    is_member = true;
                }
                _ => {}
            }
        }
        !is_member && other & wanted == wanted
    }

    /// Whether the list says more than a mode can, and so has to be stored.
    pub fn exceeds_mode(&self) -> bool {
        self.entries.len() > self.mirrors.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn encode(entries: &[(u16, u8)]) -> Vec<u8> {
        let entry = |&(tag, rights): &(u16, u8)| [tag as u8, 0, rights, 0, 9, 0, 0, 0];
        VERSION.into_iter().chain(entries.iter().flat_map(entry)).collect()
    }

    #[test]
    fn the_mask_stands_for_the_group() {
        let list = |owner, mask, other| {
            encode(&[(OWNER, owner), (NAMED_USER, 7), (GROUP, 5), (MASK, mask), (OTHER, other)])
        };
        let mut acl = Acl::from_bytes(&list(6, 7, 0)).unwrap();
        assert_eq!(acl.permissions(), 0o670);
        assert!(acl.exceeds_mode());
        acl.set_permissions(0o4741);
        assert_eq!(acl.to_bytes(), list(7, 4, 1));
    }

    #[test]
    fn the_closest_entry_decides_under_the_mask() {
        let list =
            [(OWNER, 7), (NAMED_USER, 3), (GROUP, 0), (NAMED_GROUP, 6), (MASK, 5), (OTHER, 2)];
        let acl = Acl::from_bytes(&encode(&list)).unwrap();
        let rights = |uid, groups: &[u32]| {
            let permits = |bit: &u8| acl.permits(uid, |gid| groups.contains(&gid), 5, *bit);
            [1, 2, 4].into_iter().filter(permits).sum::<u8>()
        };
        assert_eq!(
            [rights(9, &[9]), rights(1, &[5, 9]), rights(1, &[5]), rights(1, &[])],
            [1, 4, 0, 2]
        );
    }

    #[test]
    fn three_entries_are_only_a_mode() {
        let acl = Acl::from_bytes(&encode(&[(OWNER, 7), (GROUP, 5), (OTHER, 4)])).unwrap();
        assert_eq!((acl.permissions(), acl.exceeds_mode()), (0o754, false));
    }

    #[test]
    fn a_malformed_list_is_refused() {
        let whole = encode(&[(OWNER, 7), (GROUP, 5), (OTHER, 4)]);
        assert!((0..whole.len()).all(|len| Acl::from_bytes(&whole[..len]).is_none()));
    }
}
