//! Allow, ask and deny rules.

use std::fmt;
use std::str::FromStr;

use oncely_tools::{Effect, Spec, Subject};
use serde::{Deserialize, Serialize};

/// Which calls may run. The most specific rule that matches decides: one with a pattern before one without, and
/// among those without, one that names the tool before a wildcard. Then deny beats ask and ask beats allow.
/// No rule means allow.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Policy {
    /// Calls that run.
    pub allow: Vec<Rule>,
    /// Calls that wait for a person.
    pub ask: Vec<Rule>,
    /// Calls that are refused.
    pub deny: Vec<Rule>,
    /// Refuses every tool that is not [`Effect::ReadOnly`], whatever the rules say.
    pub read_only: bool,
}

/// What a [`Policy`] says about a call, mildest first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Permission {
    Allow,
    Ask,
    Deny,
}

impl Policy {
    /// The strictest answer for any of the things that the call acts on.
    pub(crate) fn judge(&self, spec: &Spec, subjects: impl FnOnce() -> Vec<Subject>) -> Permission {
        if self.read_only && spec.effect != Effect::ReadOnly {
            return Permission::Deny;
        }
        self.judge_by_name(&spec.name, subjects)
    }

    pub(crate) fn judge_by_name(&self, tool: &str, subjects: impl FnOnce() -> Vec<Subject>) -> Permission {
        let lists = [(&self.allow, Permission::Allow), (&self.ask, Permission::Ask), (&self.deny, Permission::Deny)];
        let rules = lists.into_iter().flat_map(|(rules, permission)| rules.iter().map(move |rule| (rule, permission)));
        let rules: Vec<_> = rules.filter(|(rule, _)| glob(&rule.tool, tool)).collect();
        let subjects = if rules.iter().any(|(rule, _)| rule.pattern.is_some()) { subjects() } else { Vec::new() };
        let judge = |subject: Option<&Subject>| {
            let matching = rules.iter().filter(|(rule, permission)| rule.covers(subject, *permission));
            // The pattern is what was meant, whichever way its tool is written.
            let best = matching
                .map(|(rule, permission)| {
                    (rule.pattern.is_some(), rule.pattern.is_none() && rule.tool == tool, *permission)
                })
                .max();
            best.map_or(Permission::Allow, |(.., permission)| permission)
        };
        subjects.iter().map(|subject| judge(Some(subject))).max().unwrap_or_else(|| judge(None))
    }
}

/// `TOOL` or `TOOL(PATTERN)`, where `*` stands for any text.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Rule {
    tool: String,
    pattern: Option<String>,
}

impl Rule {
    /// The tool's name, or a pattern for it.
    pub fn tool(&self) -> &str {
        &self.tool
    }

    fn covers(&self, subject: Option<&Subject>, permission: Permission) -> bool {
        let Some(pattern) = &self.pattern else { return true };
        let Some(Subject { names, hints }) = subject else { return false };
        let hints = hints.iter().filter(|_| permission != Permission::Allow);
        names.iter().chain(hints).any(|text| glob(pattern, text))
    }
}

/// A [`Rule`] that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("`{0}` is not a rule; write TOOL or TOOL(PATTERN), such as bash(git push*)")]
pub struct BadRule(String);

impl FromStr for Rule {
    type Err = BadRule;

    fn from_str(text: &str) -> Result<Self, BadRule> {
        let (tool, pattern) = match text.trim().strip_suffix(')').and_then(|open| open.split_once('(')) {
            Some((tool, pattern)) => (tool.trim(), Some(pattern.trim().to_owned())),
            None => (text.trim(), None),
        };
        let is_name = !tool.is_empty() && tool.chars().all(|c| c.is_ascii_alphanumeric() || "_-*".contains(c));
        if is_name { Ok(Self { tool: tool.into(), pattern }) } else { Err(BadRule(text.into())) }
    }
}

impl TryFrom<String> for Rule {
    type Error = BadRule;

    fn try_from(text: String) -> Result<Self, BadRule> {
        text.parse()
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match &self.pattern {
            Some(pattern) => write!(out, "{}({pattern})", self.tool),
            None => out.write_str(&self.tool),
        }
    }
}

impl From<Rule> for String {
    fn from(rule: Rule) -> Self {
        rule.to_string()
    }
}

/// Whether all of `text` matches `pattern`, in which `*` stands for any text and nothing else is special.
pub fn glob(pattern: &str, text: &str) -> bool {
    let Some((start, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, end) = rest.rsplit_once('*').unwrap_or(("", rest));
    let between = text.strip_prefix(start).and_then(|text| text.strip_suffix(end));
    between.and_then(|text| middle.split('*').try_fold(text, |text, part| Some(text.split_once(part)?.1))).is_some()
}
