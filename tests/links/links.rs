//! Every relative link in a Markdown file, and every page of the manual that another file names,
//! must lead to a file that exists, and to one of its headings if the link has an anchor.

#![cfg(test)]

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};
use regex_lite::Regex;
use walkdir::{DirEntry, WalkDir};

#[test]
fn no_link_is_broken() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap();
    let broken = broken_links(root);
    assert!(broken.is_empty(), "these links are broken:\n{}", broken.join("\n"));
}

#[test]
fn broken_links_are_found() {
    let root = tempfile::tempdir().unwrap();
    let docs = root.path().join("docs");
    fs::create_dir(&docs).unwrap();
    let page = "# A `title`, here\n## Twice\n## Twice\n\
                [ok](#a-title-here) [ok](a.md#twice-1) [ok](../code.rs) [ok](https://example.com/x)\n\
                [bad](#twice-2) ![bad](b.png) `[not a link](c.md)`\n\n\
                | In a table |\n|---|\n| [bad](../a.md) |\n";
    fs::write(docs.join("a.md"), page).unwrap();
    // The folder's name is filled in, or the test above would follow these paths too.
    let folder = "docs";
    let code = format!("// See {folder}/a.md#twice.\n// See {folder}/b.md.\n");
    fs::write(root.path().join("code.rs"), code).unwrap();
    let expected = [
        format!("code.rs:2: {folder}/b.md: no such file"),
        format!("{folder}/a.md:5: #twice-2: no such heading"),
        format!("{folder}/a.md:5: b.png: no such file"),
        format!("{folder}/a.md:9: ../a.md: no such file"),
    ];
    assert_eq!(broken_links(root.path()), expected);
}

/// Describes each broken link in the files below `root`.
fn broken_links(root: &Path) -> Vec<String> {
    let manual_page = Regex::new(r"\bdocs/[\w./-]+\.md(#[\w-]+)?").unwrap();
    let is_source =
        |entry: &DirEntry| !["target", ".git"].iter().any(|it| entry.file_name() == *it);
    let mut broken = Vec::new();
    for entry in WalkDir::new(root).sort_by_file_name().into_iter().filter_entry(is_source) {
        let file = &entry.unwrap().into_path();
        // Directories and binary files have no links.
        let Ok(text) = fs::read_to_string(file) else { continue };
        let (base, links) = if is_markdown(file) {
            (file.parent().unwrap(), relative_links(&text))
        } else {
            let paths = manual_page.find_iter(&text);
            (root, paths.map(|path| (path.start(), path.as_str().to_owned())).collect())
        };
        for (offset, link) in links {
            let (path, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if path.is_empty() { file.clone() } else { base.join(path) };
            if let Err(reason) = check_target(&target, anchor) {
                let name = file.strip_prefix(root).unwrap().display();
                let line = text[..offset].matches('\n').count() + 1;
                broken.push(format!("{name}:{line}: {link}: {reason}"));
            }
        }
    }
    broken
}

fn check_target(target: &Path, anchor: &str) -> Result<(), &'static str> {
    if !target.exists() {
        return Err("no such file");
    }
    let needs_heading = is_markdown(target) && !anchor.is_empty();
    if needs_heading && !anchors(&fs::read_to_string(target).unwrap()).contains(anchor) {
        return Err("no such heading");
    }
    Ok(())
}

fn is_markdown(file: &Path) -> bool {
    file.extension().is_some_and(|extension| extension == "md")
}

fn parse(markdown: &str) -> Parser<'_> {
    Parser::new_ext(markdown, Options::ENABLE_TABLES | Options::ENABLE_FOOTNOTES)
}

/// Returns the byte offset and the destination of each link and image that is not a URL.
fn relative_links(markdown: &str) -> Vec<(usize, String)> {
    let links = parse(markdown).into_offset_iter().filter_map(|(event, range)| match event {
        Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
            Some((range.start, dest_url.into_string()))
        }
        _ => None,
    });
    links.filter(|(_, destination)| !destination.contains([':', '@'])).collect()
}

/// Returns the anchors that GitHub gives a page's headings.
fn anchors(markdown: &str) -> HashSet<String> {
    let (mut anchors, mut heading) = (HashSet::new(), String::new());
    for event in parse(markdown) {
        match event {
            Event::Start(Tag::Heading { .. }) => heading.clear(),
            Event::Text(text) | Event::Code(text) => heading += &text,
            Event::End(TagEnd::Heading(_)) => {
                let mut name = heading.to_lowercase().replace(' ', "-");
                name.retain(|letter| letter.is_alphanumeric() || "-_".contains(letter));
                // A repeated heading gets a number.
                let numbered = (1..).map(|number| format!("{name}-{number}"));
                let mut candidates = [name.clone()].into_iter().chain(numbered);
                anchors.insert(candidates.find(|it| !anchors.contains(it)).unwrap());
            }
            _ => {}
        }
    }
    anchors
}
