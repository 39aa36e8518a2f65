//! `grep`, `find` and `ls`, on ripgrep's crates.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use grep_regex::RegexMatcherBuilder;
use grep_searcher::{BinaryDetection, Searcher, SearcherBuilder, Sink, SinkContext, SinkMatch};
use ignore::{DirEntry, WalkBuilder, WalkState};
use schemars::JsonSchema;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::files::{blocking, cannot, locate, path_subjects};
use crate::output::MAX_BYTES;
use crate::{Call, Effect, FnTool, Output, Tool};

const TIMEOUT: Duration = Duration::from_secs(600);
const MAX_LINE_CHARS: usize = 500;
const MAX_CONTEXT_LINES: usize = 100;
/// No more than this can fit the output.
const MAX_RESULTS: usize = MAX_BYTES / 2;
/// A file with a longer line is reported as unreadable.
const MAX_LINE_BYTES: usize = 64 << 20;

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
struct GrepArgs {
    /// Regular expression
    pattern: String,
    /// File or directory to search
    path: Option<String>,
    /// Only files that match, such as *.rs
    glob: Option<String>,
    ignore_case: Option<bool>,
    /// Take the pattern as plain text
    literal: Option<bool>,
    /// Lines to show around each match
    context: Option<f64>,
    /// Most matches (100)
    limit: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
struct FindArgs {
    /// Glob, such as *.rs or src/**/*.json
    pattern: String,
    /// Directory to search
    path: Option<String>,
    /// Most results (1000)
    limit: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
struct LsArgs {
    /// Directory to list
    path: Option<String>,
    /// Most entries (500)
    limit: Option<f64>,
}

/// The `grep` tool.
pub fn grep() -> impl Tool {
    tool("grep", "Search the contents of files, except ignored ones.", |args: &GrepArgs| &args.path, search_contents)
}

/// The `find` tool.
pub fn find() -> impl Tool {
    tool("find", "Find files by name, except ignored ones.", |args: &FindArgs| &args.path, search_names)
}

/// The `ls` tool.
pub fn ls() -> impl Tool {
    tool("ls", "List a directory.", |args: &LsArgs| &args.path, list)
}

fn tool<A: DeserializeOwned + JsonSchema + Send + Sync + 'static>(
    name: &'static str,
    description: &str,
    path: fn(&A) -> &Option<String>,
    work: fn(&A, &Path, &Call) -> io::Result<String>,
) -> impl Tool {
    let run = move |args: A, call: Call| async move {
        let run = move || {
            let path = path(&args).as_deref().unwrap_or(".");
            let found = call.environment.confined(|| work(&args, &locate(&call.cwd, path).canonicalize()?, &call));
            found.flatten().map_or_else(|error| cannot("search", path, &error), Output::text)
        };
        Ok(blocking(run).await)
    };
    FnTool::new(name, description, run).effect(Effect::ReadOnly).timeout(TIMEOUT).subjects(path_subjects)
}

/// Results on their way in from several threads.
struct Findings {
    limit: usize,
    count: AtomicUsize,
    /// Each result's text, under its file and line.
    results: Mutex<Vec<(PathBuf, u64, String)>>,
    unreadable: AtomicUsize,
}

impl Findings {
    fn up_to(limit: Option<f64>, default: usize) -> Self {
        let limit = limit.map_or(default, |limit| limit as usize).clamp(1, MAX_RESULTS);
        Self { limit, count: 0.into(), results: Mutex::default(), unreadable: 0.into() }
    }

    /// Whether there is room for one more result.
    fn admit(&self) -> bool {
        self.count.fetch_add(1, Relaxed) < self.limit
    }

    fn is_over(&self) -> bool {
        self.count.load(Relaxed) > self.limit
    }

    fn add_path(&self, name: &Path, is_folder: bool) {
        if self.admit() {
            let line = format!("{}{}\n", name.display(), if is_folder { "/" } else { "" });
            self.results.lock().unwrap().push((name.into(), 0, line));
        }
    }

    /// Visits what is under `root` and not ignored, with its path from there. Each thread has a visitor of its own.
    fn walk<V: FnMut(&DirEntry, &Path) -> io::Result<()> + Send>(
        &self,
        root: &Path,
        call: &Call,
        visitor: impl Fn() -> V,
    ) {
        let mut walk = WalkBuilder::new(root);
        walk.hidden(false).require_git(false).filter_entry(|entry| entry.file_name() != ".git");
        walk.build_parallel().run(|| {
            let mut visit = visitor();
            Box::new(move |entry| {
                let visited = entry.map_err(io::Error::other).and_then(|entry| match entry.depth() {
                    0 if entry.path().is_dir() => Ok(()),
                    0 => visit(&entry, entry.file_name().as_ref()),
                    _ => visit(&entry, entry.path().strip_prefix(root).unwrap_or(entry.path())),
                });
                self.unreadable.fetch_add(visited.is_err().into(), Relaxed);
                if self.is_over() || call.cancel.is_cancelled() { WalkState::Quit } else { WalkState::Continue }
            })
        });
    }

    fn report(self, nothing: &str) -> String {
        let (mut over, mut text) = (self.is_over().then(|| format!("{} results", self.limit)), String::new());
        let mut results = self.results.into_inner().unwrap();
        results.sort();
        for (.., line) in results {
            if text.len() + line.len() > MAX_BYTES {
                over = Some("50 KB".into());
                break;
            }
            text += &line;
        }
        let over =
            over.map(|limit| format!("\n[Stopped at {limit}; there is more. Narrow the search or raise limit.]"));
        let unreadable = Some(self.unreadable.into_inner()).filter(|count| *count > 0);
        let unreadable = unreadable.map(|count| format!("\n[{count} files or directories could not be read.]"));
        [if text.is_empty() { nothing } else { text.trim_end() }.into()]
            .into_iter()
            .chain(over)
            .chain(unreadable)
            .collect()
    }
}

/// As in an ignore file, a glob with no folder matches a name at any depth.
fn matcher(glob: &str, root: &Path) -> io::Result<globset::GlobMatcher> {
    let glob = Path::new(glob).strip_prefix(root).ok().and_then(Path::to_str).unwrap_or(glob);
    let anywhere = glob.strip_prefix("./").map_or_else(|| format!("**/{glob}"), String::from);
    let built = globset::GlobBuilder::new(&anywhere).literal_separator(true).build();
    Ok(built.map_err(io::Error::other)?.compile_matcher())
}

fn search_names(args: &FindArgs, root: &Path, call: &Call) -> io::Result<String> {
    let (findings, glob) = (Findings::up_to(args.limit, 1000), matcher(&args.pattern, root)?);
    findings.walk(root, call, || {
        |entry: &DirEntry, name: &Path| {
            if glob.is_match(name) {
                findings.add_path(name, entry.file_type().is_some_and(|kind| kind.is_dir()));
            }
            Ok(())
        }
    });
    Ok(findings.report("No files match."))
}

fn list(args: &LsArgs, folder: &Path, _: &Call) -> io::Result<String> {
    let findings = Findings::up_to(args.limit, 500);
    let mut names = std::fs::read_dir(folder)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort();
    for name in names.iter().take(findings.limit + 1) {
        findings.add_path(name.as_ref(), folder.join(name).is_dir());
    }
    Ok(findings.report("The directory is empty."))
}

fn search_contents(args: &GrepArgs, root: &Path, call: &Call) -> io::Result<String> {
    let mut regex = RegexMatcherBuilder::new();
    regex.case_insensitive(args.ignore_case == Some(true)).fixed_strings(args.literal == Some(true));
    let regex = &regex.multi_line(true).crlf(true).build(&args.pattern).map_err(io::Error::other)?;
    let glob = args.glob.as_deref().filter(|glob| !glob.is_empty()).unwrap_or("*");
    let (wanted, glob) = (!glob.starts_with('!'), &matcher(glob.trim_start_matches('!'), root)?);
    let (findings, context) =
        (Findings::up_to(args.limit, 100), (args.context.unwrap_or(0.0) as usize).min(MAX_CONTEXT_LINES));
    let mut searchers = SearcherBuilder::new();
    searchers.before_context(context).after_context(context).heap_limit(Some(MAX_LINE_BYTES));
    searchers.line_terminator(grep_matcher::LineTerminator::crlf()).binary_detection(BinaryDetection::quit(0));
    findings.walk(root, call, || {
        let (mut searcher, findings) = (searchers.build(), &findings);
        move |entry: &DirEntry, name: &Path| {
            if !entry.file_type().is_some_and(|kind| kind.is_file()) || glob.is_match(name) != wanted {
                return Ok(());
            }
            searcher.search_path(
                regex,
                entry.path(),
                Lines { findings, name, path: entry.path(), call, permitted: None },
            )
        }
    });
    Ok(findings.report("No matches."))
}

struct Lines<'a> {
    findings: &'a Findings,
    name: &'a Path,
    path: &'a Path,
    call: &'a Call,
    permitted: Option<bool>,
}

impl Lines<'_> {
    /// Asked only of files that match, and a refusal is not reported, since that would say that the file matches.
    fn is_permitted(&mut self) -> bool {
        *self.permitted.get_or_insert_with(|| {
            let args = serde_json::json!({"path": self.path.to_string_lossy()}).to_string().into();
            self.call.recorder.may_show(&path_subjects(self.call), &path_subjects(&Call { args, ..self.call.clone() }))
        })
    }

    fn add(&self, number: Option<u64>, mark: char, line: &[u8]) -> bool {
        // Masked first, since half a secret would not be recognised.
        let (number, line) = (number.unwrap_or(0), self.call.environment.secrets.mask(line.trim_ascii_end()));
        let line = String::from_utf8_lossy(&line);
        let (shown, more) =
            line.char_indices().nth(MAX_LINE_CHARS).map_or((&*line, ""), |(end, _)| (&line[..end], "…"));
        let text = format!("{}{mark}{number}{mark} {shown}{more}\n", self.name.display());
        self.findings.results.lock().unwrap().push((self.name.into(), number, text));
        !self.call.cancel.is_cancelled()
    }
}

impl Sink for Lines<'_> {
    type Error = io::Error;

    fn matched(&mut self, _: &Searcher, found: &SinkMatch) -> io::Result<bool> {
        Ok(self.is_permitted() && self.findings.admit() && self.add(found.line_number(), ':', found.bytes()))
    }

    fn context(&mut self, _: &Searcher, near: &SinkContext) -> io::Result<bool> {
        Ok(self.is_permitted() && self.add(near.line_number(), '-', near.bytes()))
    }
}
