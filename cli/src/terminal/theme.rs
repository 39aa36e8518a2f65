//! Colours: the terminal's own, those of one of Pi's theme files, or none.

use nu_ansi_term::{Color, Style};
use serde_json::Value;

use crate::config::settings::Settings;
use crate::config::{Home, read_json};
use crate::{Error, Result};

#[derive(Default, PartialEq)]
pub(super) struct Theme {
    pub accent: Style,
    pub dim: Style,
    pub success: Style,
    pub warning: Style,
    pub error: Style,
    pub heading: Style,
    pub code: Style,
    pub added: Style,
    pub removed: Style,
}

impl Theme {
    pub(super) fn load(home: &Home, settings: &Settings) -> Result<Self> {
        if std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty()) {
            return Ok(Self::default());
        }
        let name = settings.theme.as_deref().unwrap_or("dark");
        let [own, file] = [home.folder.join("themes"), format!("{name}.json").into()];
        let packaged =
            crate::extensions::packages::resources(home, "themes").into_iter().map(|folder| folder.join(&file));
        let path = [own.join(&file)].into_iter().chain(packaged).find(|path| path.exists()).unwrap_or(own.join(&file));
        let file: Value = read_json(&path)?;
        if file.is_null() && !name.split('/').all(|part| ["dark", "light", "system"].contains(&part)) {
            crate::text::say(format_args!("there is no theme {}", path.display()));
        }
        let style = |key: &str, default: Style| {
            let written = &file["colors"][key];
            let value = written.as_str().and_then(|name| file["vars"].get(name)).unwrap_or(written);
            let unreadable = || {
                Error::Usage(format!(
                    "{}: `{key}` must be \"#rrggbb\", a number up to 255 or the name of a variable",
                    path.display()
                ))
            };
            match value.as_str() {
                _ if value.is_null() => Ok(default),
                Some("") => Ok(Style::new()),
                _ => colour(value).map(Color::normal).ok_or_else(unreadable),
            }
        };
        let (accent, warning) =
            if name == "light" { (Color::Blue, Color::Purple) } else { (Color::Cyan, Color::Yellow) };
        Ok(Self {
            accent: style("accent", accent.normal())?,
            dim: style("dim", Style::new().dimmed())?,
            success: style("success", Color::Green.normal())?,
            warning: style("warning", warning.normal())?,
            error: style("error", Color::Red.normal())?,
            heading: style("mdHeading", Style::new())?.bold(),
            code: style("mdCode", accent.normal())?,
            added: style("toolDiffAdded", Color::Green.normal())?,
            removed: style("toolDiffRemoved", Color::Red.normal())?,
        })
    }

    pub(super) fn is_colourful(&self) -> bool {
        *self != Self::default()
    }
}

fn colour(value: &Value) -> Option<Color> {
    let Some(text) = value.as_str() else { return Some(Color::Fixed(value.as_u64()?.try_into().ok()?)) };
    let [_, red, green, blue] =
        u32::from_str_radix(text.strip_prefix('#').filter(|digits| digits.len() == 6)?, 16).ok()?.to_be_bytes();
    Some(Color::Rgb(red, green, blue))
}
