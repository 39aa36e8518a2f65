//! Markdown one line at a time, so that a finished line never has to be drawn again.

use nu_ansi_term::Style;
use pulldown_cmark::{Event, Options, Parser, Tag, TagEnd};

use super::theme::Theme;
use crate::text::safe;

/// In front of a line, this keeps the parser from taking it for a block and dropping its marks.
const GUARD: char = '\u{a0}';

#[derive(Default, Clone)]
pub(super) struct Markdown {
    /// The marks that opened the code block that we are in.
    fence: Option<String>,
}

impl Markdown {
    pub(super) fn rows(&mut self, line: &str, theme: &Theme, width: usize) -> Vec<String> {
        let (line, start) = (safe(line.trim_end()).replace('\t', "    "), line.trim());
        let marks: String = start.chars().take_while(|c| matches!(c, '`' | '~')).collect();
        let closes = self.fence.take_if(|fence| start == marks && marks.starts_with(&**fence)).is_some();
        if closes || (self.fence.is_none() && marks.len() >= 3 && !start[marks.len()..].contains('`')) {
            self.fence = (!closes).then_some(marks);
            return vec![theme.dim.paint(line).to_string()];
        }
        // Code and tables are left for the terminal to wrap, so that they can be copied whole.
        if self.fence.is_some() || start.starts_with('|') {
            return vec![if self.fence.is_some() { theme.code.paint(line).to_string() } else { line }];
        }
        let heading =
            line.trim_start_matches('#').strip_prefix(' ').filter(|_| line.starts_with('#') && theme.is_colourful());
        let styled =
            heading.map_or_else(|| inline(&line, Style::new(), theme), |title| inline(title, theme.heading, theme));
        let indent = hanging_indent(&line, width);
        textwrap::wrap(&styled, textwrap::Options::new(width).subsequent_indent(&indent))
            .into_iter()
            .map(String::from)
            .collect()
    }

    /// Where the unfinished `line` can be parted so that its first row, which will not change, can be printed.
    pub(super) fn first_row_end(&self, line: &str, theme: &Theme, width: usize) -> Option<usize> {
        let fits = |text: &str| self.clone().rows(text, theme, width).len() == 1;
        let is_closed = |text: &str| {
            let count = |mark| text.trim_start().trim_start_matches("* ").matches(mark).count();
            count("`") % 2 == 0 && count("**") % 2 == 0 && count("*") % 2 == 0 && count("[") == count("]")
        };
        let words = line
            .trim_end()
            .rsplit_once(' ')
            .map(|(whole, _)| whole)
            .filter(|whole| !fits(whole) && !line.starts_with('#'))?;
        let spaces = words.match_indices(' ').map(|(at, _)| at).filter(|at| (width / 3..4 * width).contains(at));
        spaces.take_while(|at| fits(&line[..*at])).filter(|at| is_closed(&line[..*at])).last().map(|at| at + 1)
    }
}

/// What the later rows of `line` start with.
pub(super) fn hanging_indent(line: &str, width: usize) -> String {
    let is_marker = |word: &&str| {
        matches!(*word, "-" | "*" | ">") || word.strip_suffix('.').is_some_and(|number| number.parse::<u8>().is_ok())
    };
    let marker = line.trim_start().split_once(' ').map(|(word, _)| word).filter(is_marker);
    " ".repeat((line.len() - line.trim_start().len() + marker.map_or(0, |marker| marker.len() + 1)).min(width / 2))
}

/// Without colours the marks stay, since nothing else would show them.
fn inline(line: &str, base: Style, theme: &Theme) -> String {
    if !theme.is_colourful() {
        return line.into();
    }
    let (guarded, mut styles, mut links, mut shown) = (format!("{GUARD}{line}"), vec![base], Vec::new(), String::new());
    for event in Parser::new_ext(&guarded, Options::ENABLE_STRIKETHROUGH) {
        let style = styles.last().copied().unwrap_or(base);
        // Word by word, so that no style is left open at the end of a row.
        let mut add = |style: Style, text: &str| {
            shown.extend(safe(text).split_inclusive(' ').map(|word| {
                format!("{}{}", style.paint(word.trim_end_matches(' ')), &word[word.trim_end_matches(' ').len()..])
            }))
        };
        match event {
            Event::Text(text) | Event::InlineHtml(text) => add(style, text.trim_start_matches(GUARD)),
            Event::Code(code) => add(theme.code, &code),
            Event::Start(Tag::Strong) => styles.push(style.bold()),
            Event::Start(Tag::Emphasis) => styles.push(style.italic()),
            Event::Start(Tag::Strikethrough) => styles.push(style.strikethrough()),
            Event::End(TagEnd::Strong | TagEnd::Emphasis | TagEnd::Strikethrough) => drop(styles.pop()),
            Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => links.push(dest_url),
            Event::End(TagEnd::Link | TagEnd::Image) => {
                links.pop().into_iter().for_each(|url| add(theme.dim, &format!(" ({url})")))
            }
            _ => {}
        }
    }
    shown
}
