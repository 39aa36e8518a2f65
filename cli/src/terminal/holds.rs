//! Approvals and doubts, answered in place.

use serde_json::Value;

use super::App;
use crate::{Result, progress};

impl App {
    pub(super) async fn answer_holds(&self) -> Result<()> {
        while let hold @ Value::Object(_) = &self.tell("get_state").await?["holds"][0] {
            let (question, answers) = progress::question(hold);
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
            self.screen.note(format_args!("{}: {label}", progress::label(hold)));
            self.ask(command.clone()).await?;
            self.tell("resume").await?;
            // The run asks again when it comes to rest.
            if self.tell("get_state").await?["isStreaming"] == true {
                break;
            }
        }
        Ok(())
    }
}
