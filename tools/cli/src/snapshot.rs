//! The command line, against its snapshot. The wording of the help is no part of that.

use clap::{Arg, Command, CommandFactory};

fn facts(command: &Command, prefix: &str) -> Vec<String> {
    let name = format!("{prefix}{}", command.get_name());
    let own = command.get_arguments().filter(|arg| arg.get_long() != Some("help"));
    let own = own.flat_map(of_argument).map(|fact| format!("{name}  {fact}"));
    let below = command.get_subcommands().filter(|it| !it.is_hide_set() && it.get_name() != "help");
    let below = below.flat_map(|it| facts(it, &format!("{name} ")));
    own.chain(below).chain([name.clone()]).collect()
}

fn of_argument(arg: &Arg) -> Vec<String> {
    let name = match (arg.get_index(), arg.get_long()) {
        (Some(index), _) => format!("operand {index}"),
        (_, Some(long)) => format!("--{long}"),
        _ => format!("-{}", arg.get_short().unwrap()),
    };
    let mut facts = vec![format!("{:?} {}", arg.get_action(), arg.get_num_args().unwrap())];
    let shorts = arg.get_short().into_iter().chain(arg.get_all_short_aliases().unwrap_or_default());
    facts.extend(shorts.map(|short| format!("or -{short}")));
    facts.extend(arg.get_all_aliases().iter().flatten().map(|long| format!("or --{long}")));
    facts.extend(arg.is_required_set().then(|| "required".to_owned()));
    if arg.get_action().takes_values() {
        facts.extend(arg.get_default_values().iter().map(|it| format!("default {}", it.display())));
        facts.extend(arg.get_possible_values().iter().map(|it| format!("takes {}", it.get_name())));
    }
    facts.iter().map(|fact| format!("{name} {fact}")).collect()
}

#[test]
fn the_command_lines_match_their_snapshot() {
    let commands = [crate::Command::command(), wappa_server::Job::command().name("SERVER")];
    let built = commands.map(|mut command| {
        command.build();
        facts(&command, "")
    });
    wappa_kept::compare("command-line", built.concat());
}
