//! The public API of the crates that users write against.
//!
//! It is read from the source, so it is the same under every compiler. An item is listed under the
//! path that users name it by, wherever it is defined.

#![cfg(test)]

mod outline;
mod source;

use std::path::Path;

use syn::{Item, Type};

use crate::source::{Place, Source, defines, header, imports, is_public, join};

const CRATES: [(&str, &str); 7] = [
    ("wappa", "api/wappa"),
    ("wappa-sched", "api/wappa-sched"),
    ("wappa-sched-sim", "tools/sched-sim"),
    ("wappa-store", "fs/store"),
    ("wappa-testkit", "tools/testkit"),
    ("wappa-client", "clients/rust"),
    ("wappa-prov", "provenance/graph"),
];

fn read(dir: &str) -> Source {
    Source::read(&Path::new(wappa_kept::DIR).join("../..").join(dir).join("src"))
}

/// The facts about all that `module` exports, which users reach through `prefix`.
fn exports(source: &Source, module: &Place, prefix: &str) -> Vec<String> {
    let mut facts = Vec::new();
    for item in &source.0[module] {
        let named = match (item, header(item)) {
            (Item::Use(it), _) if is_public(&it.attrs, &it.vis) => imports(item),
            (_, Some((attrs, visibility, name))) if is_public(attrs, visibility) => {
                vec![(name.to_string(), vec![name.to_string()])]
            }
            _ => continue,
        };
        for (name, path) in named {
            let name = format!("{prefix}{name}");
            let lines = match source.resolve(module, &path) {
                Some(place) if source.0.contains_key(&place) => {
                    facts.extend(exports(source, &place, &format!("{name}::")));
                    continue;
                }
                Some(place) if path.len() > 1 || header(item).is_some() => describe(source, &place),
                _ => vec![format!("is {}", path.join("::"))],
            };
            facts.extend(lines.iter().map(|line| format!("{name}  {line}")));
        }
    }
    facts
}

fn describe(source: &Source, place: &Place) -> Vec<String> {
    let (name, module) = place.split_last().unwrap();
    let mut lines = Vec::new();
    for item in &source.0[module] {
        match item {
            Item::Macro(it) => {
                let own = outline::of_macro(it);
                let is_about_it = |line: &String| line.split([' ', ':', '<']).any(|it| it == name);
                let makes_it = |line: &String| line.contains("pub ") && is_about_it(line);
                // A macro of the module's own is given its list elsewhere.
                let is_local = source.0[module].iter().any(|other| {
                    matches!(other, Item::Macro(definition)
                        if definition.ident.as_ref().is_some_and(|made| it.mac.path.is_ident(made))
                            && outline::of_macro(definition).iter().any(is_about_it))
                });
                if is_local || own.iter().any(makes_it) {
                    lines.extend(own);
                }
            }
            _ if defines(item, name) => lines.extend(outline::of_item(item)),
            _ => {}
        }
    }
    for (module, item) in source.0.iter().flat_map(|(at, all)| all.iter().map(move |it| (at, it))) {
        if let Item::Impl(block) = item
            && let Type::Path(own) = &*block.self_ty
            && let path = Vec::from_iter(own.path.segments.iter().map(|it| it.ident.to_string()))
            && source.resolve(module, &path).as_ref() == Some(place)
        {
            lines.extend(outline::of_impl(block));
        }
    }
    assert!(!lines.is_empty(), "cannot find what {place:?} is");
    lines
}

#[test]
fn the_api_matches_its_snapshot() {
    for (name, dir) in CRATES {
        wappa_kept::compare(name, exports(&read(dir), &Vec::new(), ""));
    }
    // The rest of that crate is for the `wappa` command.
    wappa_kept::compare("wappa-server", describe(&read("hosts/server"), &join(&[], "main")));
}
