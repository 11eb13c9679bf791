//! Bounds a policy's loops and recursion, by adding checks to the compiler's assembly.
//!
//! Every loop has a backward jump, and every recursion enters a function that calls another. Both
//! count the call's steps down, and the second also compares the stack pointer with its limit.
//! `sched/host/module/call.c` sets both numbers. The checks are added after inlining and
//! optimization, so they cover `core` and all dependencies, and code that runs straight pays nothing.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use super::call_graph::demangle;

/// Change it with the checks, so that cached objects are made again.
pub const VERSION: u32 = 1;

/// The function that a failed check calls, with the address and the length of a message.
pub const HANDLER: &str = "wappa_budget_exceeded";

const STEPS: &str = "%gs:wappa_sched_steps_left(%rip)";
const STACK_LIMIT: &str = "%gs:wappa_sched_stack_limit(%rip)";

/// A check in a library lets this many more steps pass, since one in the author's code may follow
/// and name a more useful place.
const GRACE_STEPS: u32 = 1 << 20;

/// Their loops are the kernel's, so a call of one costs a step for every 64 bytes.
const BULK_FUNCTIONS: [&str; 5] = ["memcpy", "memmove", "memset", "memcmp", "bcmp"];

const OUT_OF_STEPS: &str = "endless loop: a call has used up its steps";
const OUT_OF_STACK: &str = "endless recursion: a call has used up its stack";

/// Adds the checks to LLVM's assembly for x86-64. Places are lines below `source_dir`, or else the
/// names of functions.
pub fn add_checks(assembly: &str, source_dir: &Path) -> String {
    let lines: Vec<_> = assembly.lines().map(|line| join_file_name(line.trim())).collect();
    let lines: Vec<_> = lines.iter().map(|line| &**line).collect();
    let own_files = lines.iter().filter_map(|line| own_file(line, source_dir)).collect();
    let mut output = Output::default();
    let mut rest = &lines[..];
    while let Some((before, name, body, after)) = next_function(rest) {
        output.code.extend(before.iter().map(|&line| line.into()));
        match name {
            HANDLER => output.code.extend(body.iter().map(|&line| line.into())),
            _ => Function::new(name, body, &own_files).write(&mut output),
        }
        rest = after;
    }
    output.code.extend(rest.iter().map(|&line| line.into()));
    output.code.push(".section .rodata.wappa_budget,\"a\",@progbits".into());
    for (message, number) in &output.messages {
        let bytes: Vec<_> = message.bytes().map(|byte| byte.to_string()).collect();
        output.code.push(format!(".Lbudget_message{number}: .byte {}", bytes.join(",")));
    }
    output.code.join("\n") + "\n"
}

/// LLVM gives a `.file` directive a directory and a name, where GNU `as` takes one path.
fn join_file_name(line: &str) -> Cow<'_, str> {
    match line.split('"').collect::<Vec<_>>()[..] {
        [directive, dir, _, name, ..] if directive.starts_with(".file") => {
            format!("{directive}\"{}\"", Path::new(dir).join(name).display()).into()
        }
        _ => line.into(),
    }
}

/// The number and the relative path in a `.file` directive, if the file is below `source_dir`.
fn own_file<'a>(line: &'a str, source_dir: &Path) -> Option<(&'a str, String)> {
    let (number, quoted) = line.strip_prefix(".file")?.trim().split_once(' ')?;
    let path = unescape(quoted.trim_matches('"'));
    Some((number, Path::new(&path).strip_prefix(source_dir).ok()?.display().to_string()))
}

/// LLVM writes each byte outside ASCII as a backslash and three octal digits.
fn unescape(text: &str) -> String {
    let mut parts = text.split('\\');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let byte = part.get(..3).and_then(|digits| u8::from_str_radix(digits, 8).ok());
        bytes.extend(byte);
        bytes.extend(&part.as_bytes()[if byte.is_some() { 3 } else { 0 }..]);
    }
    String::from_utf8_lossy(&bytes).into_owned()
}

type Lines<'a> = &'a [&'a str];

/// The lines up to the next function's label, its name, its body, and the rest.
fn next_function(lines: Lines<'_>) -> Option<(Lines<'_>, &str, Lines<'_>, Lines<'_>)> {
    let (declared, name) = lines.iter().enumerate().find_map(|(at, line)| {
        let name = line.strip_prefix(".type")?.strip_suffix(",@function")?.trim();
        // An alias has a type, but is only set to another function.
        let is_alias = |next: &&str| next.starts_with(".set") || next.contains(" = ");
        (!lines.get(at + 1).is_some_and(is_alias)).then_some((at, name))
    })?;
    let label =
        declared + lines[declared..].iter().position(|it| it.strip_suffix(':') == Some(name))?;
    let end = label + lines[label..].iter().position(|it| it.starts_with(".Lfunc_end"))?;
    Some((&lines[..=label], name, &lines[label + 1..end], &lines[end..]))
}

#[derive(Default)]
struct Output {
    code: Vec<String>,
    messages: BTreeMap<String, usize>,
    checks: usize,
}

impl Output {
    fn new_label(&mut self) -> String {
        self.checks += 1;
        format!(".Lbudget{}", self.checks)
    }

    fn call_handler(&mut self, cause: &str, place: &str) -> String {
        let (message, next) = (format!("{cause} ({place})"), self.messages.len());
        let len = message.len();
        let number = self.messages.entry(message).or_insert(next);
        format!("movq $.Lbudget_message{number}, %rdi; movl ${len}, %esi; callq {HANDLER}; ud2")
    }
}

struct Function<'a> {
    name: &'a str,
    lines: Lines<'a>,
    /// The index of each label's line.
    labels: HashMap<&'a str, usize>,
    own_files: &'a HashMap<&'a str, String>,
}

impl<'a> Function<'a> {
    fn new(name: &'a str, lines: Lines<'a>, own_files: &'a HashMap<&'a str, String>) -> Self {
        let labels = lines.iter().zip(0..).filter_map(|(it, at)| Some((it.strip_suffix(':')?, at)));
        Self { name, lines, labels: labels.collect(), own_files }
    }

    /// The rare paths go after the function's own code.
    fn write(&self, output: &mut Output) {
        let mut rare = Vec::new();
        let first = self.lines.iter().position(|line| instruction(line).is_some());
        // An indirect call must land on `endbr64`.
        let entry = first.filter(|&at| self.lines[at] == "endbr64").map_or(0, |at| at + 1);
        for (at, &line) in self.lines.iter().enumerate() {
            if at == entry && self.calls_another() {
                let (steps, stack) = (output.new_label(), output.new_label());
                output.code.push(format!("decq {STEPS}; js {steps}; {steps}_pass:"));
                output.code.push(format!("cmpq {STACK_LIMIT}, %rsp; jb {stack}"));
                let place = self.lines.iter().find_map(|line| self.own_line(line));
                let overflow = output.call_handler(OUT_OF_STACK, &self.describe(place.clone()));
                rare.push(format!("{stack}: {overflow}"));
                rare.push(self.out_of_steps(output, &steps, place));
            }
            let (mnemonic, operand) = instruction(line).unwrap_or_default();
            let target = self.labels.get(operand).filter(|_| mnemonic.starts_with('j'));
            if let Some(&target) = target.filter(|&&target| target <= at) {
                let check = output.new_label();
                let (save, restore) =
                    if self.may_read_flags(target) { ("pushfq;", "popfq;") } else { ("", "") };
                output.code.push(format!("{mnemonic} {check}_count"));
                rare.push(format!("{check}_count: {save} decq {STEPS}; js {check}"));
                rare.push(format!("{check}_pass: {restore} jmp {operand}"));
                let place = self.lines[..at].iter().rev().find_map(|line| self.own_line(line));
                rare.push(self.out_of_steps(output, &check, place));
                continue;
            }
            let callee = operand.trim_end_matches("@PLT");
            if matches!(mnemonic, "callq" | "jmp") && BULK_FUNCTIONS.contains(&callee) {
                output.code.push(format!("movq %rdx, %r11; shrq $6, %r11; subq %r11, {STEPS}"));
            }
            output.code.push(line.into());
        }
        output.code.append(&mut rare);
    }

    fn out_of_steps(&self, output: &mut Output, label: &str, place: Option<String>) -> String {
        let grace = match place {
            Some(_) => String::new(),
            None => format!("cmpq $-{GRACE_STEPS}, {STEPS}; jg {label}_pass;"),
        };
        format!("{label}: {grace} {}", output.call_handler(OUT_OF_STEPS, &self.describe(place)))
    }

    fn describe(&self, place: Option<String>) -> String {
        place.unwrap_or_else(|| format!("in {}", demangle(self.name.trim_matches('"'))))
    }

    /// `FILE:LINE`, if this is a `.loc` directive for one of the author's files.
    fn own_line(&self, line: &str) -> Option<String> {
        let mut words = line.strip_prefix(".loc")?.split_whitespace();
        let (file, number) = (self.own_files.get(words.next()?)?, words.next()?);
        (number != "0").then(|| format!("{file}:{number}"))
    }

    /// A jump out of the function is a tail call, or else a return through the kernel's thunk.
    fn calls_another(&self) -> bool {
        self.lines.iter().filter_map(|line| instruction(line)).any(|(mnemonic, operand)| {
            let leaves = !self.labels.contains_key(operand) && operand != "__x86_return_thunk";
            mnemonic.starts_with("call") || mnemonic.starts_with('j') && leaves
        })
    }

    /// False only if the code from line `start` on is sure to set all flags before it reads one.
    fn may_read_flags(&self, start: usize) -> bool {
        const SETTING: [&str; 9] = ["cmp", "test", "add", "sub", "and", "or", "xor", "neg", "call"];
        const NOT_READING: [&str; 10] =
            ["mov", "lea", "push", "pop", "inc", "dec", "shl", "shr", "not", "imul"];
        for (mnemonic, _) in self.lines[start..].iter().filter_map(|line| instruction(line)) {
            let stem = mnemonic.strip_suffix(['b', 'w', 'l', 'q']).unwrap_or(mnemonic);
            if SETTING.contains(&stem) {
                return false;
            }
            if !NOT_READING.contains(&stem) && !mnemonic.starts_with("mov") {
                break;
            }
        }
        true
    }
}

/// The mnemonic and the operands, unless the line is a label, a directive or a comment.
fn instruction(line: &str) -> Option<(&str, &str)> {
    if line.is_empty() || line.starts_with(['.', '#']) || line.ends_with(':') {
        return None;
    }
    let (mnemonic, operands) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    Some((mnemonic, operands.trim()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn checked(body: &str) -> String {
        let files = ".file 1 \"/\\303\\251\" \"src/lib.rs\"\n.file 2 \"/rust/core/src/hint.rs\"";
        let function = format!(".type f,@function\nf:\n{}\n.Lfunc_end0:", body.replace(';', "\n"));
        add_checks(&format!("{files}\n{function}"), Path::new("/é"))
    }

    fn names(assembly: &str, place: &str) -> bool {
        let bytes: Vec<_> = place.bytes().map(|byte| byte.to_string()).collect();
        assembly.contains(&bytes.join(","))
    }

    #[test]
    fn straight_code_that_calls_nothing_has_no_check() {
        assert!(!checked("je .L1; incq %rax; .L1:; jmp __x86_return_thunk").contains("%gs"));
    }

    #[test]
    fn a_loop_is_counted_and_named_by_the_author_s_line() {
        let own = checked(".L1:; .loc 1 7 3; cmpq %rax, %rbx; .loc 2 99 1; jne .L1");
        assert!(own.contains("jne .Lbudget1_count") && names(&own, "(src/lib.rs:7)"), "{own}");
        assert!(!own.contains("pushfq") && !own.contains("jg "), "{own}");
        let library = checked(".L1:; .loc 2 99 1; cmpq %rax, %rbx; jne .L1");
        assert!(library.contains("jg ") && names(&library, "(in f)"), "{library}");
    }

    #[test]
    fn flags_that_cross_a_backward_jump_are_kept() {
        for reader in ["adcq %rax, %rbx", "cmovbq %rax, %rbx", "incq %rax; setb %al", "ja .L1"] {
            let code = checked(&format!(".L1:; movq %rcx, %rdx; {reader}; addq $1, %rcx; jmp .L1"));
            assert!(code.contains("pushfq") && code.contains("popfq"), "{code}");
        }
    }

    #[test]
    fn calls_and_tail_calls_check_the_stack_after_the_landing_pad() {
        for call in ["callq f", "jmp g", "jne g", "cs; jmp __x86_indirect_thunk_r11"] {
            let code = checked(&format!("endbr64; {call}"));
            assert!(code.contains("endbr64\ndecq") && code.contains(STACK_LIMIT), "{code}");
        }
    }

    #[test]
    fn a_copy_is_charged_by_its_length() {
        assert!(checked("callq memcpy@PLT").contains("subq %r11"));
    }
}
