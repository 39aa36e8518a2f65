//! What the model asks for.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use oncely_engine::testing::Response;
use serde_json::json;

use super::{roomy, source};
use crate::stage::Stage;

/// The model's last word, which it says only if the last result is right.
pub(super) const THE_END: &str = "THE-END";

pub(super) struct Job {
    pub name: &'static str,
    pub is_about_the_wire: bool,
    /// Readies the workspace for this scale. Gives the replies, and what the last result must contain.
    plan: fn(&Stage, usize) -> (Vec<Response>, String),
}

fn bash(command: String) -> Response {
    Response::call("bash", json!({"command": command}))
}

pub(super) fn mixed_step(step: usize) -> Response {
    match (step % 4, format!("{}.txt", step / 4)) {
        (0, path) => Response::call("write", json!({"path": path, "content": source(1500) + "<old>"})),
        (1, path) => Response::call("edit", json!({"path": path, "edits": [{"oldText": "<old>", "newText": "<new>"}]})),
        (2, path) => Response::call("read", json!({"path": path})),
        (_, path) => bash(format!("tail -c 5 {path}")),
    }
}

pub(super) const JOBS: [Job; 7] = [
    Job {
        name: "1,000 mixed steps",
        is_about_the_wire: true,
        plan: |_, scale| ((0..100 * scale).map(mixed_step).collect(), "<new>".into()),
    },
    Job {
        name: "Edit and read the end of 100 MB",
        is_about_the_wire: false,
        plan: |stage, scale| {
            let text = source(1_000_000).repeat(10 * scale);
            fs::write(stage.work("big"), text.clone() + "<old>").unwrap();
            let edit =
                Response::call("edit", json!({"path": "big", "edits": [{"oldText": "<old>", "newText": "<new>"}]}));
            (vec![edit, Response::call("read", json!({"path": "big", "offset": text.lines().count()}))], "<new>".into())
        },
    },
    Job {
        name: "1 GB of output",
        is_about_the_wire: false,
        plan: |_, scale| {
            (vec![bash(format!("yes a line of output | head -c {scale}00000000"))], format!("of {scale}00000000 bytes"))
        },
    },
    Job {
        name: "1 MB of arguments",
        is_about_the_wire: true,
        plan: |_, scale| {
            (vec![Response::call("write", json!({"path": "out", "content": source(100_000 * scale)}))], "to out".into())
        },
    },
    Job {
        name: "1 MB of text",
        is_about_the_wire: true,
        plan: |_, scale| {
            (
                vec![Response::say(source(100_000 * scale)).and_call("bash", json!({"command": "echo said"}))],
                "said".into(),
            )
        },
    },
    Job {
        name: "100 calls in a turn",
        is_about_the_wire: false,
        plan: |_, scale| {
            let add = |reply: Response, call| reply.and_call("bash", json!({"command": format!("echo call-{call}")}));
            (vec![(1..=10 * scale).fold(Response::say(""), add)], format!("call-{}", 10 * scale))
        },
    },
    Job {
        name: "200 skills",
        is_about_the_wire: false,
        plan: |stage, scale| {
            for skill in 0..20 * scale {
                let folder = stage.home().join(format!("skills/skill-{skill}"));
                let text = format!("---\nname: skill-{skill}\ndescription: Does task {skill}.\n---\n{}", source(5000));
                fs::create_dir_all(&folder).and_then(|()| fs::write(folder.join("SKILL.md"), text)).unwrap();
            }
            (Vec::new(), String::new())
        },
    },
];

/// A stage whose model gives the replies of `plan` in turn. It parses one request only, so its own cost stays small.
pub(super) fn staged(program: &Path, plan: impl FnOnce(&Stage) -> (Vec<Response>, String)) -> Stage {
    let (planned, served) =
        (std::sync::Arc::new(std::sync::OnceLock::<(Vec<Response>, String)>::new()), AtomicUsize::new(0));
    let known = planned.clone();
    let stage = Stage::new(program, move |request| {
        let (replies, wanted) = known.get().expect("nothing runs before the plan is made");
        replies.get(served.fetch_add(1, SeqCst)).cloned().unwrap_or_else(|| {
            match request.results().pop().unwrap_or_default() {
                last if last.contains(wanted) => Response::say(THE_END),
                last => Response::error(400, &format!("the last result is wrong: {last:.300}")),
            }
        })
    });
    planned.get_or_init(|| plan(&stage));
    roomy(stage)
}

impl Job {
    pub(super) fn stage(&self, program: &Path, api: &str, scale: usize) -> Stage {
        let stage = staged(program, |stage| (self.plan)(stage, scale));
        stage.configure_provider(json!({"api": api}));
        stage
    }
}
