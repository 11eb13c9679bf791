//! Reads the calls from the trait, and leaves it as plain Rust.

use syn::meta::ParseNestedMeta;
use syn::{
    Attribute, Error, FnArg, Ident, ItemTrait, LitInt, LitStr, Pat, Result, ReturnType, TraitItem,
    TraitItemFn, Type, Variant, parse_quote,
};

/// See [`calls`](crate::calls).
#[derive(Clone, Copy, PartialEq)]
pub enum Effect {
    Reads,
    Updates,
    Changes,
    Writes,
    Internal,
}

/// One row of the table.
pub struct Call {
    pub method: TraitItemFn,
    pub effect: Effect,
    pub op_number: Option<usize>,
    pub is_tuple: bool,
    pub form: Option<Variant>,
    pub is_forwarded: bool,
    pub bypasses: bool,
    is_detected: bool,
}

impl Call {
    pub fn name(&self) -> &Ident {
        &self.method.sig.ident
    }

    pub fn is_change(&self) -> bool {
        matches!(self.effect, Effect::Changes | Effect::Writes)
    }

    /// All but `self`.
    pub fn arguments(&self) -> impl Iterator<Item = (&Ident, &Type)> {
        self.method.sig.inputs.iter().filter_map(|input| {
            let FnArg::Typed(argument) = input else { return None };
            let Pat::Ident(pattern) = &*argument.pat else { return None };
            Some((&pattern.ident, &*argument.ty))
        })
    }

    pub fn can_fail(&self) -> bool {
        !matches!(self.method.sig.output, ReturnType::Default)
    }

    /// `abilities.rs` tells that a file system implements a call from its address lying outside
    /// this section.
    pub fn section(&self) -> Option<Attribute> {
        (self.is_change() || self.is_detected)
            .then(|| parse_quote!(#[unsafe(link_section = "wappa_defaults")]))
    }

    fn parse(method: &TraitItemFn, attribute: &Attribute) -> Result<Call> {
        let mut call = Call {
            method: method.clone(),
            effect: Effect::Internal,
            op_number: None,
            is_tuple: false,
            form: None,
            is_forwarded: false,
            bypasses: false,
            is_detected: false,
        };
        attribute.parse_nested_meta(|word| call.add(word))?;
        if call.op_number.is_none() && call.effect != Effect::Internal {
            return Err(Error::new_spanned(attribute, "hosts log this call, so it needs `op = N`"));
        }
        Ok(call)
    }

    fn add(&mut self, word: ParseNestedMeta) -> Result<()> {
        match word.path.require_ident()?.to_string().as_str() {
            "reads" => self.effect = Effect::Reads,
            "updates" => self.effect = Effect::Updates,
            "changes" => self.effect = Effect::Changes,
            "writes" => self.effect = Effect::Writes,
            "internal" => self.effect = Effect::Internal,
            "op" => self.op_number = Some(word.value()?.parse::<LitInt>()?.base10_parse()?),
            "tuple" => self.is_tuple = true,
            "form" => self.form = Some(word.value()?.parse()?),
            "forwarded" => self.is_forwarded = true,
            "bypasses" => self.bypasses = true,
            "detected" => self.is_detected = true,
            _ => return Err(word.error("`wappa_macros::calls` lists the words that are known")),
        }
        Ok(())
    }
}

/// Takes the table's attributes off the trait, and adds the index of groups to its documentation.
pub fn read(definition: &mut ItemTrait) -> Result<Vec<Call>> {
    let (mut calls, mut index) = (Vec::new(), String::from("\n\n# Which methods you need"));
    for item in &mut definition.items {
        let TraitItem::Fn(method) = item else { continue };
        let name = method.sig.ident.clone();
        let link = format!("[`{name}`](Self::{name})");
        if let Some(group) = take_attribute(method, "group") {
            let value = &group.meta.require_name_value()?.value;
            let title: LitStr = parse_quote!(#value);
            index += &format!("\n- {}: {link}", title.value());
        } else if !method.attrs.contains(&parse_quote!(#[doc(hidden)])) {
            index += &format!(", {link}");
        }
        if method.sig.receiver().is_some() {
            let missing = || Error::new_spanned(&name, "this method needs a `#[call(…)]`");
            let attribute = take_attribute(method, "call").ok_or_else(missing)?;
            let call = Call::parse(method, &attribute)?;
            method.attrs.extend(call.section());
            calls.push(call);
        }
    }
    definition.attrs.push(parse_quote!(#[doc = #index]));
    check_numbers(&calls).map(|()| calls)
}

fn take_attribute(method: &mut TraitItemFn, name: &str) -> Option<Attribute> {
    method.attrs.extract_if(.., |it| it.path().is_ident(name)).next()
}

/// A variant is encoded as its position in `Op`, so the numbers may have no gap.
fn check_numbers(calls: &[Call]) -> Result<()> {
    let out_of_place = in_op_order(calls).zip(0..).find(|(call, at)| call.op_number != Some(*at));
    match out_of_place {
        Some((call, at)) => Err(Error::new_spanned(call.name(), format!("expected `op = {at}`"))),
        None => Ok(()),
    }
}

/// The calls that are variants of `Op`, by their numbers.
pub fn in_op_order(calls: &[Call]) -> impl Iterator<Item = &Call> {
    let mut numbered: Vec<_> = calls.iter().filter(|call| call.op_number.is_some()).collect();
    numbered.sort_by_key(|call| call.op_number);
    numbered.into_iter()
}
