//! Approvals and doubts, answered in place.

use serde_json::{Value, json};

use super::App;
use crate::{Result, progress};

impl App {
    pub(super) async fn answer_holds(&self) -> Result<()> {
        while let hold @ Value::Object(_) = &self.controller.state().await?["holds"][0] {
            let resolve = |verdict| json!({"type": "resolve", "verdict": verdict});
            let (question, answers) = match hold["reason"].as_str() {
                Some("approval") => (
                    "Allow this call?",
                    vec![("yes, run it", json!({"type": "approve"})), ("no, refuse it", json!({"type": "deny"}))],
                ),
                Some("crash_loop") => (
                    "The process has died five times at this step.",
                    vec![("run it again", resolve("run_again")), ("abort", json!({"type": "abort"}))],
                ),
                Some("incomplete") => (
                    "This session was salvaged, and calls that it does not show may have had effects.",
                    vec![("go on", resolve("run_again"))],
                ),
                _ => (
                    "Whether this call took effect cannot be proved. Find out: did it?",
                    vec![
                        ("yes, it happened", resolve("happened")),
                        ("no, it did not", resolve("did_not_happen")),
                        ("run it again", resolve("run_again")),
                    ],
                ),
            };
            if let Some(tool) = hold["toolName"].as_str() {
                // In full, since the answer is bound to these exact arguments.
                let show = |value: &Value| value.as_str().map_or_else(|| format!("{value:#}"), String::from);
                let fields = hold["args"]
                    .as_object()
                    .into_iter()
                    .flatten()
                    .map(|(name, value)| format!("\n{name}: {}", show(value)));
                let known = hold["known"].as_str().filter(|known| !known.is_empty()).map(|known| format!("\n{known}"));
                self.screen.paragraph(
                    self.screen.theme.warning,
                    format_args!("\n{tool}{}", fields.chain(known).collect::<String>()),
                );
            }
            // First, so that a stray Enter decides nothing.
            let options: Vec<_> = ["later"].into_iter().chain(answers.iter().map(|(label, _)| *label)).collect();
            let Some((label, command)) =
                self.screen.choose(question, &options, 0).await.and_then(|choice| answers.get(choice.checked_sub(1)?))
            else {
                self.screen.note("The session is held. /continue asks again.");
                break;
            };
            let mut command = command.clone();
            command["key"] = hold["key"].clone();
            self.screen.note(format_args!("{}: {label}", progress::label(hold)));
            self.ask(command).await?;
            self.ask(json!({"type": "resume"})).await?;
            // The run asks again when it comes to rest.
            if self.controller.session().activity().await?.0 {
                break;
            }
        }
        Ok(())
    }
}
