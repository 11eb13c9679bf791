//! What a user can rely on in an item, a fact to a line.

use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};
use quote::{ToTokens, quote};
use syn::{Attribute, Fields, ImplItem, Item, ItemImpl, TraitItem};

use crate::source::{has, header, is_public};

pub fn of_item(item: &Item) -> Vec<String> {
    let mut lines = header(item).map_or(Vec::new(), |(attrs, ..)| of_attributes(attrs));
    match item {
        Item::Const(syn::ItemConst { ty, .. }) => lines.push(text(quote!(const: #ty))),
        Item::Static(syn::ItemStatic { ty, .. }) => lines.push(text(quote!(static: #ty))),
        Item::Fn(it) => lines.push(text(&it.sig)),
        Item::Struct(syn::ItemStruct { generics, fields, .. }) => {
            lines.push(text(quote!(struct #generics)));
            lines.extend(of_fields(fields));
        }
        Item::Enum(syn::ItemEnum { generics, variants, .. }) => {
            lines.push(text(quote!(enum #generics)));
            let shown = variants.iter().filter(|it| !has(&it.attrs, "doc (hidden)"));
            lines.extend(shown.map(|it| format!("variant {}", text(it))));
        }
        Item::Trait(syn::ItemTrait { unsafety, generics, supertraits, items, .. }) => {
            lines.push(text(quote!(#unsafety trait #generics: #supertraits)));
            lines.extend(items.iter().map(|member| match member {
                TraitItem::Fn(it) if it.default.is_some() => format!("provided {}", text(&it.sig)),
                other => format!("required {}", text(other)),
            }));
        }
        other => lines.push(text(other)),
    }
    lines
}

pub fn of_impl(block: &ItemImpl) -> Vec<String> {
    let ItemImpl { generics, self_ty, .. } = block;
    let bounds = &generics.where_clause;
    if let Some((_, name, _)) = &block.trait_ {
        return vec![text(quote!(impl #generics #name for #self_ty #bounds))];
    }
    let head = if generics.params.is_empty() { quote!() } else { quote!(impl #generics #bounds:) };
    let member = |item: &ImplItem| match item {
        ImplItem::Fn(syn::ImplItemFn { attrs, vis, sig, .. }) if is_public(attrs, vis) => {
            Some(text(quote!(#head #sig)))
        }
        ImplItem::Const(syn::ImplItemConst { attrs, vis, ident, ty, .. })
            if is_public(attrs, vis) =>
        {
            Some(text(quote!(#head const #ident: #ty)))
        }
        _ => None,
    };
    block.items.iter().filter_map(member).collect()
}

/// Macros are not expanded, so this is their text without the bodies of functions.
pub fn of_macro(item: &syn::ItemMacro) -> Vec<String> {
    let name = item.ident.as_ref().map_or_else(|| text(&item.mac.path), ToString::to_string);
    let whole = text(&item.mac.tokens);
    let pieces = whole.split([';', '{', '}']).map(str::trim).filter(|it| it.len() > 2);
    pieces.map(|piece| format!("{name}! {piece}")).collect()
}

fn of_attributes(attrs: &[Attribute]) -> Vec<String> {
    let lines =
        |line: String| match line.strip_prefix("derive(").and_then(|it| it.strip_suffix(')')) {
            Some(traits) => traits.split(", ").map(|name| format!("derives {name}")).collect(),
            None if ["non_exhaustive", "repr", "cfg"].iter().any(|it| line.starts_with(it)) => {
                vec![line]
            }
            None => Vec::new(),
        };
    attrs.iter().map(|attr| text(&attr.meta)).flat_map(lines).collect()
}

fn of_fields(fields: &Fields) -> impl Iterator<Item = String> {
    fields.iter().zip(fields.members()).map(|(syn::Field { attrs, vis, ty, .. }, name)| {
        if is_public(attrs, vis) { text(quote!(field #name: #ty)) } else { "private fields".into() }
    })
}

fn text(tokens: impl ToTokens) -> String {
    let spaced = bare(tokens.into_token_stream()).to_string();
    let tight = [" ::", ":: ", " :", " ,", " ;", " (", " <", "< ", " >", "& ", "$ "];
    let text = tight.iter().fold(spaced, |text, it| text.replace(it, it.trim()));
    text.replace(",)", ")").trim_end_matches(',').to_owned()
}

/// Without attributes, and so without documentation, and without the bodies of functions.
fn bare(tokens: TokenStream) -> TokenStream {
    let (mut kept, mut in_function) = (Vec::new(), false);
    let mut tokens = tokens.into_iter();
    while let Some(token) = tokens.next() {
        match token {
            TokenTree::Punct(mark) if mark.as_char() == '#' => drop(tokens.next()),
            TokenTree::Group(it) if in_function && it.delimiter() == Delimiter::Brace => {
                kept.extend(quote!(;));
                in_function = false;
            }
            TokenTree::Group(it) => kept.push(Group::new(it.delimiter(), bare(it.stream())).into()),
            other => {
                let word = other.to_string();
                in_function = word == "fn" || (in_function && word != ";");
                kept.push(other);
            }
        }
    }
    kept.into_iter().collect()
}
