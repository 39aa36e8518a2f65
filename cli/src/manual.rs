//! The `docs` tool, which gives the model Oncely's own manual.

use oncely_tools::{Effect, FnTool, JsonSchema, Output, Tool};

macro_rules! pages {
    ($($topic:literal),*) => { [$(($topic, include_str!(concat!("../docs/", $topic, ".md")))),*] };
}

const PAGES: &[(&str, &str)] = &pages![
    "commands",
    "terminal",
    "configuration",
    "context",
    "durability",
    "unattended",
    "audit",
    "security",
    "rpc",
    "server",
    "editors",
    "scaling",
    "library",
    "plugins",
    "tools",
    "from-pi"
];

#[derive(serde::Deserialize, JsonSchema)]
#[schemars(crate = "oncely_tools::schemars")]
struct Args {
    topic: String,
}

pub(crate) fn tool() -> impl Tool {
    fn topics() -> String {
        PAGES.iter().map(|(topic, _)| *topic).collect::<Vec<_>>().join(", ")
    }
    let read = |Args { topic }, _| async move {
        let page = PAGES.iter().find(|(name, _)| *name == topic.trim_end_matches(".md"));
        Ok(page.map_or_else(|| Output::error(format!("The topics are {}.", topics())), |(_, page)| Output::text(*page)))
    };
    FnTool::new("docs", format!("Read the manual of Oncely, the program that runs you. Topics: {}.", topics()), read)
        .effect(Effect::ReadOnly)
}
