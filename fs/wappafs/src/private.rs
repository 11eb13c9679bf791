//! The layers' private storage, whose changes join the transactions of the calls that they wrap.

use core::ops::{ControlFlow, RangeInclusive};

use wappa::{Attr, Context, Errno, PrivateChange, Result};
use wappa_store::{Key, Transaction, Tree};

use crate::format::FIRST_PRIVATE_KEY;
use crate::volume::Volume;

const _: () = assert!(FIRST_PRIVATE_KEY.bits() + PrivateChange::MAX_KEY == Key::MAX.bits());
const _: () = assert!(PrivateChange::MAX_VALUE_BYTES <= Transaction::MAX_VALUE_BYTES);

fn key(private: u128) -> Key {
    Key::from_bits(FIRST_PRIVATE_KEY.bits() + private.min(PrivateChange::MAX_KEY))
}

impl Volume {
    /// Applies a durable change together with what the call carries for a layer.
    #[inline]
    pub(crate) fn apply(&self, cx: &Context, transaction: &mut Transaction) -> Result<()> {
        self.apply_making(cx, transaction, None)
    }

    /// The same, for a change that may make an inode.
    #[inline]
    pub(crate) fn apply_making(
        &self,
        cx: &Context,
        transaction: &mut Transaction,
        made: Option<&Attr>,
    ) -> Result<()> {
        if !cx.private().is_empty() {
            add_private(transaction, cx.private(), made)?;
        }
        self.store.apply(cx, transaction)
    }

    pub(crate) fn scan_private(
        &self,
        keys: RangeInclusive<u128>,
        visit: &mut dyn FnMut(u128, &[u8]) -> ControlFlow<()>,
    ) -> Result<()> {
        if *keys.start() > PrivateChange::MAX_KEY {
            return Ok(());
        }
        let visit = |key: Key, value: &[u8]| visit(key.bits() - FIRST_PRIVATE_KEY.bits(), value);
        self.store.scan(Tree::Durable, key(*keys.start())..=key(*keys.end()), visit).map(drop)
    }
}

fn add_private(
    transaction: &mut Transaction,
    changes: &[PrivateChange],
    made: Option<&Attr>,
) -> Result<()> {
    if changes.len() > PrivateChange::MAX_PER_CALL {
        return Err(Errno::E2BIG);
    }
    let bytes = changes.iter().map(|change| 32 + change.value.map_or(0, <[u8]>::len)).sum();
    transaction.reserve(Tree::Durable, bytes);
    for change in changes {
        match (change.value, made.filter(|_| change.ends_with_new_inode)) {
            _ if change.key > PrivateChange::MAX_KEY => return Err(Errno::EINVAL),
            (Some(value), None) => transaction.put(Tree::Durable, key(change.key), value),
            (Some(value), Some(attr)) => {
                let inode = PrivateChange::inode_bytes(attr);
                transaction.put_joined(Tree::Durable, key(change.key), value, &inode);
            }
            (None, _) => transaction.delete(Tree::Durable, key(change.key)),
        }
    }
    Ok(())
}
