//! The code that passes calls on: to a layer's base, to a layer, or to a boxed file system.

use proc_macro2::TokenStream;
use quote::quote;

use crate::table::{Call, Effect};

pub fn macros(calls: &[Call]) -> TokenStream {
    let defaults = calls.iter().map(layer_default);
    let forwarders = calls.iter().map(|call| {
        let (signature, onward) = (&call.method.sig, pass_to(quote!($target), call));
        quote!(#signature { let $this = self; #onward })
    });
    let having = |effect| calls.iter().filter(move |it| it.effect == effect).map(Call::name);
    let (changes, writes) = (having(Effect::Changes), having(Effect::Writes));
    quote! {
        macro_rules! layer_defaults {
            () => { #(#defaults)* };
        }
        macro_rules! forward_calls {
            (|$this:ident| $target:expr) => { #(#forwarders)* };
        }
        macro_rules! addresses_of {
            (changes, $type:ty as $trait:path) => { [#(<$type as $trait>::#changes as *const ()),*] };
            (writes, $type:ty as $trait:path) => { [#(<$type as $trait>::#writes as *const ()),*] };
        }
        pub(crate) use {addresses_of, forward_calls, layer_defaults};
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
    if call.is_change() && !call.is_forwarded {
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
