//! Splitting a command line for policy rules, so that allowing `git *` does not allow `git log; rm -rf .`.
//!
//! This is no shell parser. It errs towards more pieces, and a piece that it cannot vouch for matches no rule
//! that allows.

use crate::Subject;

/// Words that run the rest of the line as a command.
const WRAPPERS: [&str; 20] = [
    "!", "{", "if", "then", "elif", "else", "while", "until", "do", "time", "sudo", "env", "exec", "eval", "command",
    "nohup", "nice", "xargs", "timeout", "-c",
];

pub(super) fn of(command: &str) -> Vec<Subject> {
    let command = command.replace("\\\n", "").replace("2>&1", "").replace("2>/dev/null", "");
    let mut subjects: Vec<_> =
        split(&command).into_iter().filter(|piece| !piece.trim().is_empty()).map(subject).collect();
    subjects.iter_mut().for_each(|subject| subject.hints.push(command.trim().into()));
    subjects
}

/// Cuts at operators outside quotes. Where quoting takes a real parser to follow, it cuts at every operator.
fn split(command: &str) -> Vec<&str> {
    let is_operator = |c: char| ";&|\n()`".contains(c);
    if command.contains(['\\', '#', '`']) || ["$(", "$'", "${", "<<"].iter().any(|tricky| command.contains(tricky)) {
        return command.split(is_operator).collect();
    }
    let mut quote = None;
    let outside_quotes = |c: char| {
        quote = match quote {
            None => Some(c).filter(|c| "'\"".contains(*c)),
            Some(open) => Some(open).filter(|open| *open != c),
        };
        quote.is_none() && is_operator(c)
    };
    command.split(outside_quotes).collect()
}

fn subject(piece: &str) -> Subject {
    let plain = piece.replace(['\'', '"', '\\'], "");
    let words: Vec<_> = plain.split_whitespace().collect();
    let may_start = |at: &usize| {
        words[..*at].iter().any(|word| WRAPPERS.contains(word)) || words[..*at].iter().all(|word| word.contains('='))
    };
    let from = |at: usize| [&[words[at].rsplit('/').next().unwrap_or_default()], &words[at + 1..]].concat().join(" ");
    // A redirection writes where the rule does not say.
    let names = (!piece.contains('>')).then(|| piece.split_whitespace().collect::<Vec<_>>().join(" "));
    Subject {
        names: names.into_iter().collect(),
        hints: (0..words.len().min(16)).filter(may_start).map(from).chain([words.join(" ")]).collect(),
    }
}
