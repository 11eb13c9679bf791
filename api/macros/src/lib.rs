//! Derives from the trait `wappa::FileSystem` the code that would otherwise repeat its list of calls.
//!
//! It is private to the crate `wappa`. `table` reads the trait, and `forwarding` and `op` write the code.

mod forwarding;
mod op;
mod table;

use proc_macro::TokenStream;
use quote::quote;
use syn::{ItemTrait, parse_macro_input};

/// Marks the trait that is the table of calls.
///
/// `#[group = "…"]` starts a group of methods in the trait's documentation. Each method that takes
/// `&self` has a `#[call(…)]`, which begins with the call's effect:
///
/// | Effect | Meaning |
/// |---|---|
/// | `reads` | It changes nothing, so a host logs it only in a full trace. |
/// | `updates` | It changes no name, attribute or data, but a host must log it: `open` and `fsync`, say. |
/// | `changes` | It changes the volume. A file system that implements no such call is read-only. |
/// | `writes` | It is a change without which a file system cannot store data. |
/// | `internal` | No application causes it, so no host logs it. |
///
/// These may follow:
///
/// | Word | Meaning |
/// |---|---|
/// | `op = N` | The call is variant `N` of `Op`. Traces hold that number, so a new call takes the next one. |
/// | `tuple` | The variant is a tuple, and not a struct. |
/// | `form = Variant { … }` | The call takes a buffer or a callback, which is not plain data. This is its variant; `op/apply.rs` and `op/observed.rs` convert by hand. |
/// | `bypasses` | The answer lets the host go around the file system, so a layer passes the call on only if it says so. |
/// | `detected` | A host has to know beforehand whether the call is implemented, as it does for every change. |
/// | `forwarded` | A layer passes this change to its base by default. Only calls that are as old as `Layer` may say so, since a layer that has never heard of a change must not be bypassed by it. |
///
/// The trait is followed by these macros, which the rest of the crate expands where it needs them:
///
/// | Macro | Expands to |
/// |---|---|
/// | `layer_defaults!()` | the methods of `Layer` |
/// | `forward_calls!(\|this\| target)` | methods that pass each call to `target` |
/// | `translate_calls!()` | methods that translate each call's inode numbers and handles, and pass it on |
/// | `addresses_of!(changes or writes, Type as Trait)` | the addresses of the calls with that effect |
/// | `define_op! { attributes }` | the enum `Op` |
/// | `apply_op!(op, fs, cx)` | a `match` that makes the call for an `Op` |
/// | `observed_calls!()` | methods that turn each call into its `Op` |
#[proc_macro_attribute]
pub fn calls(_: TokenStream, item: TokenStream) -> TokenStream {
    let mut definition = parse_macro_input!(item as ItemTrait);
    let expansion = table::read(&mut definition).map(|calls| {
        let (forwarding, op) = (forwarding::macros(&calls), op::macros(&calls));
        quote!(#definition #forwarding #op)
    });
    expansion.unwrap_or_else(syn::Error::into_compile_error).into()
}
