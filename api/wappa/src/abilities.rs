//! Which kinds of change a file system implements, known before it starts.
//!
//! A host must open the image, and decide whether to cache writes, before it makes any call. So the
//! traits put the defaults of the changing calls in one linker section, and a call whose address
//! lies outside it has been implemented. Linux tells scheduler code apart the same way, in
//! `in_sched_functions`.

/// What a file system has code for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Abilities {
    /// It can store file data.
    pub writes_data: bool,
    /// It can change something, be it only names or attributes.
    pub changes: bool,
    /// It implements `hand_over`.
    pub hands_over: bool,
}

impl Abilities {
    /// `writes` and `changes` are where the code is for the calls with those effects.
    pub(crate) fn from_addresses(
        writes: &[*const ()],
        changes: &[*const ()],
        hand_over: &[*const ()],
    ) -> Abilities {
        let has_any = |calls: &[*const ()]| !calls.iter().copied().all(is_default);
        Abilities {
            writes_data: has_any(writes),
            changes: has_any(writes) || has_any(changes),
            hands_over: has_any(hand_over),
        }
    }

    /// Those of a layer together with its base's. Only the base can take a mount over.
    pub(crate) fn over(self, base: Abilities) -> Abilities {
        Abilities {
            writes_data: self.writes_data || base.writes_data,
            changes: self.changes || base.changes,
            hands_over: base.hands_over,
        }
    }
}

/// The [`Abilities`] of `$type`, by its implementation of `$trait`.
macro_rules! abilities_of {
    ($type:ty as $trait:path) => {
        Abilities::from_addresses(
            &$crate::fs::addresses_of!(writes, $type as $trait),
            &$crate::fs::addresses_of!(changes, $type as $trait),
            &[<$type as $trait>::hand_over as *const ()],
        )
    };
}
pub(crate) use abilities_of;

unsafe extern "C" {
    static __start_wappa_defaults: u8;
    static __stop_wappa_defaults: u8;
}

fn is_default(call: *const ()) -> bool {
    /// Keeps the section, and so its two symbols, in a program that uses no default.
    #[unsafe(link_section = "wappa_defaults")]
    fn anchor() {}

    core::hint::black_box(anchor as fn());
    let section = &raw const __start_wappa_defaults..&raw const __stop_wappa_defaults;
    section.contains(&call.cast())
}

#[cfg(test)]
mod tests {
    use crate::{
        Attr, Context, Declaration, Errno, Failure, FileSystem, Ino, Layer, Layered, Mapping,
        Mount, Name, Result, Span, Streamed,
    };

    macro_rules! file_system {
        ($name:ident { $($calls:item)* }) => {
            struct $name;

            impl FileSystem for $name {
                fn init(_: &Context, _: &Mount) -> Result<Self, Failure> {
                    Ok($name)
                }

                fn getattr(&self, _: &Context, _: Ino) -> Result<Attr> {
                    Err(Errno::ESTALE)
                }

                $($calls)*
            }
        };
    }

    macro_rules! layer {
        ($name:ident { $($calls:item)* }) => {
            struct $name<F>(F);

            impl<F: FileSystem> Layer for $name<F> {
                type Base = F;

                fn wrap(_: &Context, _: &Mount, base: F) -> Result<Self, Failure> {
                    Ok($name(base))
                }

                fn base(&self) -> &F {
                    &self.0
                }

                $($calls)*
            }
        };
    }

    file_system!(Archive {});
    file_system!(NamesOnly {
        fn unlink(&self, _: &Context, _: Ino, _: Name) -> Result<()> {
            Ok(())
        }
    });
    // Its code equals the default's, which must not make the compiler merge the two.
    file_system!(Mapped {
        fn allocate(&self, _: &Context, _: Ino, _: Span) -> Result<Mapping> {
            Err(Errno::EROFS)
        }
    });
    layer!(Passive {});
    layer!(Overlay {
        fn write(&self, _: &Context, _: Ino, _: u64, _: &[u8]) -> Result<()> {
            Ok(())
        }
    });

    /// Whether it is read-only, and whether it writes data.
    fn declared<F: FileSystem>() -> (bool, bool) {
        let declaration = Declaration::new::<F>("test", "1");
        (declaration.is_read_only(), declaration.writes_data())
    }

    #[test]
    fn a_file_system_can_do_what_it_implements() {
        assert_eq!(declared::<Archive>(), (true, false));
        assert_eq!(declared::<NamesOnly>(), (false, false));
        assert_eq!(declared::<Mapped>(), (false, true));
    }

    #[test]
    fn a_layer_adds_to_what_its_base_can_do() {
        assert_eq!(declared::<Layered<Passive<Archive>>>(), (true, false));
        assert_eq!(declared::<Layered<Passive<Mapped>>>(), (false, true));
        assert_eq!(declared::<Layered<Overlay<Archive>>>(), (false, true));
        assert_eq!(declared::<Layered<Streamed<Archive>>>(), (true, false));
        assert_eq!(declared::<Layered<Streamed<Mapped>>>(), (false, true));
    }
}
