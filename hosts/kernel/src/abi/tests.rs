//! Keeps `generated.rs` in step with `abi.h`, and `abi.h` with the flags that cross as they are.

use std::{env, fs};

use bindgen::callbacks::{EnumVariantValue, IntKind, ItemInfo, ParseCallbacks};
use heck::ToUpperCamelCase;
use wappa::{Features, Mapping, OpenFlags};

use super::*;

const HEADER: &str = "// Generated from module/abi.h by `make snapshots`. Do not edit.";
/// What the kernel's own headers supply.
const PRELUDE: &str = "
    #include <stdbool.h>
    #include <stddef.h>
    #include <stdint.h>
    #define u8 uint8_t
    #define u16 uint16_t
    #define u32 uint32_t
    #define u64 uint64_t
    #define s64 int64_t
";

/// Drops C's prefixes, and spells types as Rust does.
#[derive(Debug)]
struct RustNames;

impl ParseCallbacks for RustNames {
    /// bindgen would take 64 set bits for -1.
    fn int_macro(&self, _: &str, value: i64) -> Option<IntKind> {
        (value == -1).then_some(IntKind::U64)
    }

    fn item_name(&self, ItemInfo { name, .. }: ItemInfo) -> Option<String> {
        let of_type = name
            .strip_prefix("wappa_")
            .or(name.strip_prefix("_"))
            .map(|it| it.to_upper_camel_case());
        of_type.or(name.strip_prefix("WAPPA_").map(Into::into))
    }

    fn enum_variant_name(
        &self,
        _: Option<&str>,
        name: &str,
        _: EnumVariantValue,
    ) -> Option<String> {
        name.strip_prefix("WAPPA_").map(Into::into)
    }
}

#[test]
fn the_snapshot_of_the_header_is_current() {
    let source = format!("{PRELUDE}\n{}", include_str!("../../module/abi.h"));
    let bindings = bindgen::builder()
        .header_contents("abi.h", &source)
        .parse_callbacks(Box::new(RustNames))
        .allowlist_type("wappa_.*")
        .allowlist_var("WAPPA_.*")
        .blocklist_type("wappa_(address|socket|rust_fn)")
        .prepend_enum_name(false)
        .translate_enum_integer_types(true)
        .use_core()
        .derive_copy(false)
        .derive_debug(false)
        .generate_comments(false)
        .layout_tests(false)
        .disable_header_comment()
        .raw_line(HEADER)
        .generate();
    let generated = bindings.expect("this test needs libclang").to_string();
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/src/abi/generated.rs");
    if env::var_os("WAPPA_WRITE_SNAPSHOTS").is_some() {
        fs::write(path, &generated).unwrap();
    }
    assert!(fs::read_to_string(path).unwrap() == generated, "abi.h has changed: make snapshots");
}

#[test]
fn flags_have_the_same_bits_in_c() {
    let pairs = [
        (FEATURE_XATTRS, Features::XATTRS.bits()),
        (FEATURE_INODE_FLAGS, Features::INODE_FLAGS.bits()),
        (FEATURE_WHITEOUT, Features::WHITEOUT.bits()),
        (FEATURE_FLUSH, Features::FLUSH.bits()),
        (FEATURE_ACCESS, Features::ACCESS.bits()),
        (FEATURE_LOCKS, Features::LOCKS.bits()),
        (FEATURE_EXPORT, Features::EXPORT.bits()),
        (FEATURE_COPY_ON_WRITE, Features::COPY_ON_WRITE.bits()),
        (FEATURE_OPEN_FILES, Features::OPEN_FILES.bits()),
        (FEATURE_BACKING_FILES, Features::BACKING_FILES.bits()),
        (FEATURE_OWN_TIMES, Features::OWN_TIMES.bits()),
        (FEATURE_FLOCK, Features::FLOCK.bits()),
        (OPEN_READ, OpenFlags::READ.bits()),
        (OPEN_WRITE, OpenFlags::WRITE.bits()),
        (OPEN_APPEND, OpenFlags::APPEND.bits()),
        (OPEN_DIRECT, OpenFlags::DIRECT.bits()),
        (OPEN_EXECUTE, OpenFlags::EXECUTE.bits()),
        (MAX_INLINE_BYTES, Mapping::MAX_INLINE_BYTES as u32),
    ];
    assert_eq!(pairs.map(|it| it.0), pairs.map(|it| it.1));
}
