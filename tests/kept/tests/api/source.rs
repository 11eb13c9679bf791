//! A crate's modules as written, and what a name means in each.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use quote::ToTokens;
use syn::{Attribute, Ident, Item, UseTree, Visibility};

/// From the top of the crate.
pub type Place = Vec<String>;

/// Each module's items, but for those that only tests have.
#[derive(Default)]
pub struct Source(pub BTreeMap<Place, Vec<Item>>);

impl Source {
    pub fn read(dir: &Path) -> Source {
        let mut source = Source::default();
        source.add(Vec::new(), parse(&dir.join("lib.rs")), dir, dir);
        source
    }

    /// `beside` holds the module's file, and `below` those of its children.
    fn add(&mut self, module: Place, mut items: Vec<Item>, beside: &Path, below: &Path) {
        items.retain(|item| !header(item).is_some_and(|(attrs, ..)| has(attrs, "cfg (test)")));
        for item in &items {
            let Item::Mod(child) = item else { continue };
            let name = child.ident.to_string();
            let (place, dir) = (join(&module, &name), below.join(&name));
            if let Some((_, items)) = &child.content {
                self.add(place, items.clone(), &dir, &dir);
                continue;
            }
            // A `path` attribute, also one under `cfg_attr`, names a file for some target.
            let texts = child.attrs.iter().map(|attr| attr.meta.to_token_stream().to_string());
            let named = texts.filter_map(|it| {
                Some(beside.join(it.split_once("path = \"")?.1.split('"').next()?))
            });
            let files = named.chain([dir.with_extension("rs"), dir.join("mod.rs")]);
            for file in files.filter(|file| file.is_file()) {
                self.add(place.clone(), parse(&file), file.parent().unwrap(), &dir);
            }
        }
        self.0.entry(module).or_default().extend(items);
    }

    /// Where what `path` means in `module` is defined. `None` is in another crate.
    pub fn resolve(&self, module: &Place, path: &[String]) -> Option<Place> {
        let mut place = module.clone();
        for (index, name) in path.iter().enumerate() {
            match name.as_str() {
                "crate" => place.clear(),
                "super" => drop(place.pop()),
                "self" => {}
                _ => {
                    let items = self.0.get(&place)?;
                    let is_local = items.iter().any(|item| defines(item, name));
                    let import = items.iter().flat_map(imports).find(|(alias, _)| alias == name);
                    place = match import.filter(|_| !is_local) {
                        Some((_, target)) if target[0] == *name => return None,
                        Some((_, target)) => self.resolve(&place, &target)?,
                        // If it is not there to see, a macro makes it.
                        None if is_local || index + 1 == path.len() => join(&place, name),
                        None => return None,
                    };
                }
            }
        }
        Some(place)
    }
}

fn parse(file: &Path) -> Vec<Item> {
    syn::parse_file(&fs::read_to_string(file).unwrap()).unwrap().items
}

pub fn join(module: &[String], name: &str) -> Place {
    [module, &[name.to_owned()]].concat()
}

pub fn has(attrs: &[Attribute], text: &str) -> bool {
    attrs.iter().any(|attr| attr.meta.to_token_stream().to_string() == text)
}

pub fn is_public(attrs: &[Attribute], visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_)) && !has(attrs, "doc (hidden)")
}

pub fn defines(item: &Item, name: &str) -> bool {
    header(item).is_some_and(|(.., ident)| ident == name)
}

pub fn header(item: &Item) -> Option<(&[Attribute], &Visibility, &Ident)> {
    Some(match item {
        Item::Const(it) => (&it.attrs, &it.vis, &it.ident),
        Item::Enum(it) => (&it.attrs, &it.vis, &it.ident),
        Item::Fn(it) => (&it.attrs, &it.vis, &it.sig.ident),
        Item::Mod(it) => (&it.attrs, &it.vis, &it.ident),
        Item::Static(it) => (&it.attrs, &it.vis, &it.ident),
        Item::Struct(it) => (&it.attrs, &it.vis, &it.ident),
        Item::Trait(it) => (&it.attrs, &it.vis, &it.ident),
        Item::Type(it) => (&it.attrs, &it.vis, &it.ident),
        _ => return None,
    })
}

/// Each name that a `use` brings in, with its path.
pub fn imports(item: &Item) -> Vec<(String, Place)> {
    fn leaves(tree: &UseTree, prefix: &[String]) -> Vec<(String, Place)> {
        let below = |name: &Ident| join(prefix, &name.to_string());
        match tree {
            UseTree::Path(it) => leaves(&it.tree, &below(&it.ident)),
            UseTree::Name(it) if it.ident == "self" => {
                vec![(prefix.last().unwrap().clone(), prefix.to_vec())]
            }
            UseTree::Name(it) => vec![(it.ident.to_string(), below(&it.ident))],
            UseTree::Rename(it) => vec![(it.rename.to_string(), below(&it.ident))],
            UseTree::Glob(_) => vec![("*".to_owned(), join(prefix, "*"))],
            UseTree::Group(it) => it.items.iter().flat_map(|it| leaves(it, prefix)).collect(),
        }
    }
    if let Item::Use(it) = item { leaves(&it.tree, &[]) } else { Vec::new() }
}
