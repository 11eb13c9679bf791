//! The code that passes calls on: to a layer's base, to a layer, or to a boxed file system.

use proc_macro2::TokenStream;
use quote::quote;
use syn::parse_quote;

use crate::table::{Call, Effect};

pub fn macros(calls: &[Call]) -> TokenStream {
    let defaults = calls.iter().map(layer_default);
    let forwarders = calls.iter().map(|call| {
        let (signature, onward) = (&call.method.sig, pass_to(quote!($target), call));
        quote!(#signature { let $this = self; #onward })
    });
    let translators = calls.iter().map(translator);
    let having = |effect| calls.iter().filter(move |it| it.effect == effect).map(Call::name);
    let (changes, writes) = (having(Effect::Changes), having(Effect::Writes));
    quote! {
        macro_rules! layer_defaults {
            () => { #(#defaults)* };
        }
        macro_rules! forward_calls {
            (|$this:ident| $target:expr) => { #(#forwarders)* };
        }
        macro_rules! translate_calls {
            () => { #(#translators)* };
        }
        macro_rules! addresses_of {
            (changes, $type:ty as $trait:path) => { [#(<$type as $trait>::#changes as *const ()),*] };
            (writes, $type:ty as $trait:path) => { [#(<$type as $trait>::#writes as *const ()),*] };
        }
        pub(crate) use {addresses_of, forward_calls, layer_defaults, translate_calls};
    }
}

/// A call of the same method on `target`.
pub fn pass_to(target: TokenStream, call: &Call) -> TokenStream {
    let (name, arguments) = (call.name(), call.arguments().map(|(name, _)| name));
    quote!(#target.#name(#(#arguments),*))
}

/// A change that is not `forwarded` keeps the default that it has in `FileSystem`.
fn layer_default(call: &Call) -> TokenStream {
    let (signature, section) = (&call.method.sig, call.section());
    let see = format!("See [`FileSystem::{}`].", call.name());
    let onward = pass_to(quote!(self.base()), call);
    if call.bypasses || (call.is_change() && !call.is_forwarded) {
        let body = &call.method.default;
        quote! {
            #[doc = #see]
            /// It has the same default here, and reaches the base only if the layer passes it on.
            #section #signature { if Self::FORWARDS_ALL { #onward } else #body }
        }
    } else {
        quote!(#[doc = #see] #section #signature { #onward })
    }
}

/// See `Translated` in the crate `wappa`, whose methods this calls.
fn translator(call: &Call) -> TokenStream {
    let (signature, onward) = (&call.method.sig, pass_to(quote!(self.fs), call));
    let mut steps = Vec::new();
    for (name, given) in call.arguments() {
        if *given == parse_quote!(Ino) {
            steps.push(quote!(let #name = self.own_number(cx, #name)?;));
        } else if *given == parse_quote!(Handle) {
            steps.push(quote!(let #name = self.own_handle(cx, #name)?;));
        }
    }
    if steps.is_empty() {
        return quote!(#signature { #onward });
    }
    steps.push(quote!(let cx = &self.own_context(cx)?;));
    steps.extend(call.is_change().then(|| quote!(Self::mark_request(cx);)));
    match call.can_fail() {
        true => quote!(#signature { #(#steps)* #onward }),
        false => quote!(#signature {
            let call = || -> Result<()> { #(#steps)* #onward; Ok(()) };
            let _ = call();
        }),
    }
}
