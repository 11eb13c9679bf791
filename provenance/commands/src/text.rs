//! Names, commands and times as text, whatever bytes they hold.

use std::borrow::Cow;
use std::ffi::OsStr;
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, UNIX_EPOCH};

use wappa_prov::{History, Run, Standing, Subject, Version};

/// A compiler's command can fill a screen. The JSON forms have all of it.
const MAX_COMMAND_CHARACTERS: usize = 100;

static HERE: LazyLock<Option<PathBuf>> = LazyLock::new(|| std::env::current_dir().ok());

/// For JSON: a byte that is not UTF-8 becomes `\xNN`.
pub fn unicode(text: &(impl AsRef<OsStr> + ?Sized)) -> Cow<'_, str> {
    let bytes = text.as_ref().as_bytes();
    str::from_utf8(bytes).map_or_else(|_| escape(bytes, |_| false).into(), Cow::from)
}

/// For a terminal: also escapes control characters and those that reorder a line, and doubles
/// backslashes.
pub fn visible(text: impl AsRef<OsStr>) -> String {
    escape(text.as_ref().as_bytes(), is_special)
}

fn is_special(character: char) -> bool {
    character.is_control()
        || matches!(character, '\\' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape(bytes: &[u8], is_special: impl Fn(char) -> bool) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        for character in chunk.valid().chars() {
            if is_special(character) {
                let _ = write!(
                    text,
                    "{}",
                    character.encode_utf8(&mut [0; 4]).as_bytes().escape_ascii()
                );
            } else {
                text.push(character);
            }
        }
        let _ = write!(text, "{}", chunk.invalid().escape_ascii());
    }
    text
}

/// Quotes one word for bash.
pub fn quoted(word: impl AsRef<OsStr>) -> String {
    let (word, shown) = (word.as_ref().as_bytes(), visible(&word));
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-+=.,/:@%".contains(byte);
    if !word.is_empty() && word.iter().all(is_plain) {
        shown
    } else if shown.as_bytes() == word && !word.contains(&b'\'') {
        format!("'{shown}'")
    } else {
        format!("$'{}'", shown.replace('\'', "\\'"))
    }
}

pub fn words(words: &[impl AsRef<OsStr>]) -> String {
    words.iter().map(quoted).collect::<Vec<_>>().join(" ")
}

/// The first `limit` items, and how many more there are.
pub fn some_of(items: Vec<String>, limit: usize) -> String {
    match items.split_at_checked(limit) {
        Some((shown, rest @ [_, ..])) => format!("{} and {} more", shown.join(", "), rest.len()),
        _ => items.join(", "),
    }
}

/// A count, with a noun whose plural ends in s.
pub fn count(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The path relative to the current directory, if it lies below that.
pub fn nearby(path: &Path) -> &Path {
    match HERE.as_ref().filter(|here| here.parent().is_some()).map(|here| path.strip_prefix(here)) {
        Some(Ok(rest)) if rest == "" => Path::new("."),
        Some(Ok(rest)) => rest,
        _ => path,
    }
}

pub fn file(path: Option<&PathBuf>, ino: Option<u64>) -> String {
    match (path, ino) {
        (Some(path), _) => visible(nearby(path)),
        (None, Some(ino)) => format!("(inode {ino})"),
        (None, None) => "(unknown)".into(),
    }
}

/// Formats a time as RFC 3339, in UTC.
pub fn time(unix_ms: i64) -> String {
    const END_OF_9999_MS: i64 = 253_402_300_799_999;
    let since_1970 = Duration::from_millis(unix_ms.clamp(0, END_OF_9999_MS) as u64);
    humantime::format_rfc3339_millis(UNIX_EPOCH + since_1970).to_string()
}

pub fn standing(version: &Version) -> &'static str {
    match version.standing {
        Standing::Current => "current",
        Standing::Rewritten => "rewritten",
        Standing::Scratch => "scratch",
        _ => "deleted",
    }
}

/// The command without its program's directory and cut short, or else the process's name.
pub fn short_command(run: &Run) -> String {
    let Some((program, rest)) = run.command.as_ref().and_then(|it| it.arguments.split_first())
    else {
        return quoted(&run.name);
    };
    let mut text = quoted(Path::new(program).file_name().unwrap_or(program));
    for word in rest {
        text = text + " " + &quoted(word);
        if let Some((end, _)) = text.char_indices().nth(MAX_COMMAND_CHARACTERS) {
            return format!("{}…", &text[..end]);
        }
    }
    text
}

/// A node's label, and an optional note with details.
pub fn label(history: &History, subject: &Subject) -> (String, Option<String>) {
    match subject {
        Subject::Version(version) => {
            let others =
                version.paths.iter().skip(1).map(|it| format!("also {}", visible(nearby(it))));
            let mut notes: Vec<_> = others.collect();
            if version.standing != Standing::Current {
                notes.push(format!("version {}, {}", version.number, standing(version)));
            }
            notes.extend(version.written_ms.is_none().then(|| "older than the record".into()));
            (
                file(version.paths.first(), Some(version.ino)),
                (!notes.is_empty()).then(|| notes.join(", ")),
            )
        }
        Subject::Run(id) => {
            let run = history.run(*id);
            let note = format!("pid {}, user {}, {}", run.pid, run.uid, time(run.started_ms));
            (format!("$ {}", short_command(&run)), Some(note))
        }
        Subject::Pipe => ("(a pipe)".into(), None),
        Subject::Terminal => ("(a terminal)".into(), None),
        _ => ("(a file elsewhere)".into(), None),
    }
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn a_shell_reads_a_quoted_word_back_and_a_terminal_obeys_none() {
        let every_byte: Vec<u8> = (1..=255).collect();
        let all = [
            &b""[..],
            b"a.c",
            b"it's",
            b"$(exit) `exit`",
            b"\\xff",
            "ü\u{202e}\u{85}".as_bytes(),
            &every_byte,
        ];
        let line = words(&all.map(OsStr::from_bytes));
        assert!(!line.contains(|it| it != '\\' && is_special(it)), "{line}");
        let output =
            Command::new("bash").arg("-c").arg(format!(r"printf '%s\0' {line}")).output().unwrap();
        assert_eq!(output.stdout, [all.join(&0), vec![0]].concat());
    }

    #[test]
    fn json_keeps_all_that_is_unicode() {
        assert_eq!(unicode(OsStr::from_bytes(b"a\n\\\xff\xc3\xbc")), "a\n\\\\xffü");
    }
}
