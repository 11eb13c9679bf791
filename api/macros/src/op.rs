//! The enum `Op`, and the conversions between it and the calls.

use heck::ToUpperCamelCase;
use proc_macro2::TokenStream;
use quote::{format_ident, quote};
use syn::{Ident, PathArguments, Type, parse_quote};

use crate::forwarding::pass_to;
use crate::table::{Call, Effect, in_op_order};

pub fn macros(calls: &[Call]) -> TokenStream {
    let variants = in_op_order(calls).map(variant);
    let arms = in_op_order(calls).map(apply_arm);
    let is_derived = |call: &&Call| call.effect != Effect::Internal && call.form.is_none();
    let observed = calls.iter().filter(is_derived).map(observed_call);
    quote! {
        macro_rules! define_op {
            ($(#[$attribute:meta])*) => { $(#[$attribute])* pub enum Op<'a> { #(#variants),* } };
        }
        macro_rules! apply_op {
            ($op:expr, $fs:ident, $cx:ident) => { match $op { #(#arms),* } };
        }
        macro_rules! observed_calls {
            () => { #(#observed)* };
        }
        pub(crate) use {apply_op, define_op, observed_calls};
    }
}

/// An argument, as a field of its variant.
struct Field<'a> {
    name: &'a Ident,
    stored_type: Type,
    /// The call takes a reference, and the variant holds a clone.
    is_cloned: bool,
}

fn fields(call: &Call) -> impl Iterator<Item = Field<'_>> {
    call.arguments().filter(|(name, _)| *name != "cx").map(|(name, given)| {
        let (mut stored_type, is_cloned) = match given {
            Type::Reference(it) if matches!(*it.elem, Type::Slice(_)) => (bytes(), false),
            Type::Reference(it) => ((*it.elem).clone(), true),
            value => (value.clone(), false),
        };
        // `Name<'_>` borrows from the same bytes as the rest of the `Op`.
        if let Type::Path(it) = &mut stored_type
            && let Some(last) = it.path.segments.last_mut()
            && let PathArguments::AngleBracketed(lifetime) = &mut last.arguments
        {
            *lifetime = parse_quote!(<'a>);
        }
        Field { name, stored_type, is_cloned }
    })
}

fn bytes() -> Type {
    parse_quote!(&'a [u8])
}

/// The call's variant, with `fill` for each field. It serves as definition, pattern and value.
fn spell(call: &Call, fill: impl Fn(Field) -> TokenStream) -> TokenStream {
    let variant = format_ident!("{}", call.name().to_string().to_upper_camel_case());
    let filled: Vec<_> = fields(call).map(fill).collect();
    match (filled.is_empty(), call.is_tuple) {
        (true, _) => quote!(#variant),
        (false, true) => quote!(#variant(#(#filled),*)),
        (false, false) => quote!(#variant { #(#filled),* }),
    }
}

/// The `name:` before a field, unless its variant is a tuple.
fn label(call: &Call, name: &Ident) -> Option<TokenStream> {
    (!call.is_tuple).then(|| quote!(#name:))
}

fn variant(call: &Call) -> TokenStream {
    let see = format!("See [`FileSystem::{}`].", call.name());
    let derived = spell(call, |Field { name, stored_type, .. }| {
        let encoding = (stored_type == bytes()).then(|| quote!(#[serde(with = "serde_bytes")]));
        let label = label(call, name);
        quote!(#encoding #label #stored_type)
    });
    let variant = call.form.as_ref().map_or(derived, |form| quote!(#form));
    quote!(#[doc = #see] #variant)
}

/// A call with a `form` goes to the function of its name in `op/apply.rs`.
fn apply_arm(call: &Call) -> TokenStream {
    let name = call.name();
    if let Some(form) = &call.form {
        let (variant, fields) = (&form.ident, form.fields.iter().map(|field| &field.ident));
        let fields = quote!(#(#fields),*);
        return quote!(Op::#variant { #fields } => reply(|| #name($fs, $cx, #fields)));
    }
    let pattern = spell(call, |Field { name, is_cloned, .. }| match is_cloned {
        true => quote!(ref #name),
        false => quote!(#name),
    });
    let arguments = fields(call).map(|field| field.name);
    let wrapper = if call.can_fail() { quote!(reply) } else { quote!(done) };
    quote!(Op::#pattern => #wrapper(|| $fs.#name($cx, #(#arguments),*)))
}

fn observed_call(call: &Call) -> TokenStream {
    let op = spell(call, |Field { name, is_cloned, .. }| match (is_cloned, label(call, name)) {
        (true, label) => quote!(#label Clone::clone(#name)),
        (false, _) => quote!(#name),
    });
    let (signature, unobserved) = (&call.method.sig, pass_to(quote!(self.base), call));
    let body = match (call.effect, call.can_fail()) {
        (Effect::Reads, _) => {
            quote!(if self.observer.wants_reads() { self.call(cx, Op::#op) } else { #unobserved })
        }
        (_, true) => quote!(self.call(cx, Op::#op)),
        (_, false) => quote!(let _ = self.call::<()>(cx, Op::#op);),
    };
    quote!(#signature { #body })
}
