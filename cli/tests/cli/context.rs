use super::*;

fn system_prompt(scratch: &Scratch) -> String {
    scratch.last_request().json()["messages"][0]["content"].as_str().unwrap().into()
}

fn talker() -> Scratch {
    Scratch::with(ScriptedModel::start(|_| Response::say("ok")))
}

#[test]
fn context_files_come_from_the_top_down_and_a_change_is_appended() {
    let scratch = talker();
    scratch.configure("AGENTS.md", "mine");
    scratch.put("../CLAUDE.md", "above");
    scratch.put("AGENTS.md", "\u{feff}here\r\n");
    scratch.put("CLAUDE.md", "shadowed");
    scratch.job(&["--append-system-prompt", "extra"]).ok();
    let first = system_prompt(&scratch);
    let places = ["\nextra\n", "\nmine\n", "\nabove\n", "\nhere\n"].map(|text| first.find(text).unwrap());
    assert!(places.is_sorted() && !first.contains("shadowed"), "{first}");

    scratch.put("AGENTS.md", "changed");
    scratch.job(&[]).ok();
    assert_eq!(system_prompt(&scratch), first);
    assert!(scratch.last_request().user_messages().concat().contains("\nchanged\n"));
    scratch.run(&["-nc", "--system-prompt", "Bare.", "-p", "hi"]).ok();
    assert!(system_prompt(&scratch).starts_with("Bare.\n\nWorking directory"));
}

#[test]
fn an_untrusted_project_loads_nothing_and_a_trusted_one_cannot_loosen_the_users_guards() {
    let scratch = Scratch::with(ScriptedModel::start(|request| match request.results().len() {
        0 => bash("touch ran"),
        _ => Response::say("ok"),
    }));
    scratch.configure("settings.json", json!({"policy": {"deny": ["bash"]}}));
    scratch.put("../private", "personal");
    std::os::unix::fs::symlink("../private", scratch.path("AGENTS.md")).unwrap();
    scratch.put(".oncely/SYSTEM.md", "Project prompt.");
    let loosening =
        json!({"defaultModel": "other", "notify": "touch ran", "policy": {"deny": [], "allow": ["bash(touch *)"]}});
    scratch.put(".oncely/settings.json", loosening.to_string());
    let skipped = scratch.run(&["-p", "hi"]).ok().err;
    assert!(
        skipped.contains(".oncely, since this project is not trusted") && skipped.contains("AGENTS.md links"),
        "{skipped}"
    );
    assert!(!system_prompt(&scratch).contains("Project") && !system_prompt(&scratch).contains("personal"));

    scratch.configure("trust.json", json!({scratch.root.path().to_str().unwrap(): true}));
    assert!(scratch.run(&["-p", "hi"]).ok().err.contains("notify, policy.allow"));
    assert!(
        system_prompt(&scratch).starts_with("Project prompt.") && scratch.last_request().json()["model"] == "other"
    );
    assert_eq!(scratch.file("ran"), None);
    scratch.run(&["-na", "-p", "hi"]).ok();
    assert_eq!(scratch.last_request().json()["model"], "scripted");
}

#[test]
fn a_skills_body_is_sent_only_on_demand_and_a_broken_skill_is_named() {
    let scratch = talker();
    scratch.configure(
        "skills/a/pdf/SKILL.md",
        "\u{feff}---\r\nname: pdf\r\ndescription: >\r\n  Reads\r\n  PDFs\r\n---\r\nThe body.\r\n",
    );
    scratch.configure("skills/quiet/SKILL.md", "---\ndescription: Hush\ndisable-model-invocation: true\n---\nx");
    scratch.configure("skills/broken/SKILL.md", "---\nname: broken\ndescription: [oops\n---\nx");
    let warnings = scratch.run(&["-p", "/skill:pdf go on"]).ok().err;
    assert!(warnings.contains("broken/SKILL.md:3"), "{warnings}");
    let prompt = system_prompt(&scratch);
    assert!(prompt.contains(">Reads PDFs<") && !prompt.contains("The body") && !prompt.contains("Hush"), "{prompt}");
    assert!(scratch.last_request().user_messages()[0].ends_with("\nThe body.\n</skill>\n\ngo on"));
}

#[test]
fn a_template_takes_its_arguments_once() {
    let scratch = talker();
    scratch.configure(
        "prompts/t.md",
        "---\ndescription: T\n---\n$1|$2|${4:-none}|${@:2}|${@:1:1}|$ARGUMENTS|$HOME $|$5.00",
    );
    scratch.run(&["-p", "/t \"a b\" $1 it's"]).ok();
    assert_eq!(scratch.last_request().user_messages(), ["a b|$1|none|$1 it's|a b|a b $1 it's|$HOME $|$5.00"]);
    scratch.run(&["-np", "-p", "/t x"]).ok();
    assert_eq!(scratch.last_request().user_messages(), ["/t x"]);
}

#[test]
fn completions_and_the_man_page_know_the_commands() {
    for args in [&["completions", "bash"][..], &["completions", "zsh"], &["completions", "fish"], &["man"]] {
        assert!(Scratch::new([]).run(args).ok().out.contains("resolve"));
    }
}
