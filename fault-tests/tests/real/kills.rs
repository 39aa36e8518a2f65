use oncely_fault_tests::{kill_points, long_run, random_kills};

use super::*;

const WAITING: &str = "echo $$ $PPID > pids; echo partial; mv pids began; until [ -e finish ]; do sleep 0.01; done; echo x >> ledger; echo real";

/// The engine, and the command's shell and keeper.
fn begin(stage: &Stage) -> (std::process::Child, [Pid; 2]) {
    let engine = stage.start(&JOB);
    until(|| !stage.file("began").is_empty());
    let pids: Vec<_> =
        stage.file("began").split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect();
    (engine, [pids[0], pids[1]])
}

fn is_gone(pid: Pid) -> bool {
    !fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

#[test]
fn a_kill_at_every_point_and_again_in_recovery_repeats_and_loses_nothing() {
    assert!(kill_points::visit_all(faulty(), false) > 300);
}

#[test]
fn kills_at_random_times_repeat_and_lose_nothing() {
    assert!((0..3).map(|seed| random_kills::job(faulty(), seed)).sum::<usize>() > 3);
}

#[test]
fn a_long_run_survives_outages_summaries_and_kills() {
    let figures = long_run::run(faulty(), 600, 3);
    assert!(figures.summaries >= 2 && figures.kills == 3, "{figures}");
}

#[test]
fn a_step_that_keeps_crashing_the_process_ends_in_a_hold_but_reattaching_does_not() {
    let stage = stage_of(vec![Response::call("read", json!({"path": "absent"}))]);
    let codes: Vec<_> =
        std::iter::repeat_with(|| stage.run_traced(Some("BeforeOutcomeCommit")).0.code).take(12).collect();
    assert!(codes[..5] == [None; 5] && codes[11] == Some(3), "{codes:?}");
    assert_eq!(stage.run(&["resolve", "job", "--run-again"]).code, Some(0));

    let stage = stage_of(vec![bash(WAITING)]);
    let mut engine = begin(&stage).0;
    for reattached in 1..8 {
        engine.kill().and_then(|()| engine.wait()).unwrap();
        engine = stage.start(&[&["--mode", "json"], &JOB[..]].concat());
        let lines = std::io::BufRead::lines(std::io::BufReader::new(engine.stdout.as_mut().unwrap()));
        assert!(lines.map(Result::unwrap).any(|line| line.contains("tool_execution_start")), "restart {reattached}");
    }
    fs::write(stage.work("finish"), "").unwrap();
    assert_eq!((Ended::of(engine).code, stage.file("ledger")), (Some(0), "x\n".into()));
}

#[test]
fn sigterm_to_the_whole_tree_in_any_order_leaves_the_command_in_doubt() {
    for order in [[0, 1, 2], [2, 1, 0], [1, 0, 2]] {
        let stage = stage_of(vec![bash(WAITING)]);
        let (engine, [shell, keeper]) = begin(&stage);
        let is_spooled = |file: &std::path::PathBuf| {
            file.extension().is_some_and(|end| end == "out") && fs::read(file).is_ok_and(|output| !output.is_empty())
        };
        until(|| Stage::files_in(&stage.home()).iter().any(is_spooled));
        let tree = [Pid::from_child(&engine), shell, keeper];
        for signal in [Signal::STOP, Signal::TERM, Signal::CONT] {
            order.iter().for_each(|at| kill_process(tree[*at], signal).unwrap_or_default());
        }
        Ended::of(engine);
        let ended = stage.run(&JOB);
        assert!(ended.out.starts_with("Outcome unknown") && ended.out.contains("partial"), "{order:?} {ended:?}");
        assert_eq!((states(&stage), stage.file("ledger")), (vec!["in_doubt".into()], String::new()));
    }
}

#[test]
fn a_command_whose_keeper_died_is_ended_before_the_model_hears_of_the_doubt() {
    for engine_dies_too in [false, true] {
        let stage = stage_of(vec![bash(WAITING)]);
        let (mut engine, [shell, keeper]) = begin(&stage);
        if engine_dies_too {
            engine.kill().unwrap();
        }
        kill_process(keeper, Signal::KILL).unwrap();
        Ended::of(engine);
        assert!(stage.run(&JOB).out.starts_with("Outcome unknown") && is_gone(shell));
    }
}

#[test]
fn the_keeper_and_its_spare_shell_leave_when_the_engine_is_gone_and_the_work_done() {
    let stage = stage_of(vec![bash(WAITING)]);
    let (mut engine, [_, keeper]) = begin(&stage);
    engine.kill().and_then(|()| engine.wait()).unwrap();
    fs::write(stage.work("finish"), "").unwrap();
    until(|| is_gone(keeper));
    assert_eq!(stage.run(&JOB).out, "partial\nreal\n");
    let left = Stage::files_in(&stage.home().join("sessions"));
    assert_eq!(left.len(), 2, "{left:?}");
}

#[test]
fn of_several_processes_on_one_session_one_does_the_work() {
    let stage = stage_of(vec![bash(WAITING)]);
    for round in ["creating", "recovering"] {
        let mut rivals: Vec<_> = (0..4).map(|_| stage.start(&JOB)).collect();
        until(|| {
            rivals.iter_mut().filter_map(|rival| rival.try_wait().unwrap()).count() == 3
                && !stage.file("began").is_empty()
        });
        if round == "creating" {
            rivals.iter_mut().for_each(|rival| rival.kill().unwrap());
        } else {
            fs::write(stage.work("finish"), "").unwrap();
        }
        let mut codes: Vec<_> = rivals.into_iter().map(|rival| Ended::of(rival).code).collect();
        codes.sort();
        assert_eq!(codes, [(round == "recovering").then_some(0), Some(5), Some(5), Some(5)]);
    }
    assert_eq!(stage.file("ledger"), "x\n");
}

#[test]
fn a_stopped_owner_is_neither_replaced_nor_waited_for_without_end() {
    let stage = stage_of(vec![bash(WAITING)]);
    let (engine, _) = begin(&stage);
    kill_process(Pid::from_child(&engine), Signal::STOP).unwrap();
    let others = [stage.start(&JOB), stage.start(&["audit", "job"]), stage.start(&["abort", "job"])];
    assert_eq!(others.map(|other| Ended::of(other).code), [Some(5); 3]);
    fs::write(stage.work("finish"), "").unwrap();
    kill_process(Pid::from_child(&engine), Signal::CONT).unwrap();
    assert_eq!((Ended::of(engine).out, stage.file("ledger")), ("partial\nreal\n".into(), "x\n".into()));
}

#[test]
fn an_undo_that_is_killed_at_any_point_is_finished_by_giving_it_again() {
    let points = oncely_tools::points::Point::ALL.iter().map(|point| format!("{point:?}")).collect::<Vec<_>>();
    let kills = oncely_fault_tests::stage::in_parallel(&points, |point| {
        let write = |path: &str| Response::call("write", json!({"path": path, "content": "new"}));
        let stage = stage_of(vec![write("made/file"), write("old")]);
        fs::write(stage.work("old"), "old").unwrap();
        stage.run(&JOB);
        let killed =
            Ended::of(stage.command(&["undo", "job", "--all"]).env("FAULT_AT", point).spawn().unwrap()).code.is_none();
        assert_eq!(stage.run(&["undo", "job", "--all"]).code, Some(0), "{point}");
        assert_eq!((stage.file("old"), fs::read_dir(stage.work("")).unwrap().count()), ("old".into(), 1), "{point}");
        assert!(states(&stage).iter().all(|state| state == "done"), "{point}");
        usize::from(killed)
    });
    assert!(kills.iter().sum::<usize>() >= 10);
}
