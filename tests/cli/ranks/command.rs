//! `tare train --distributed`.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::Value;
use tare::{Model, TrainingState};

use super::{LAUNCHERS, assert_close, launch};
use crate::{Desk, TINY, TRAIN, assert_mentions, fixture, json_lines};

/// 45 samples in batches of 11 do not divide among two or three ranks, and the last leaves all but one with nothing.
const PLAIN: &str = "train --model plain.toml --data rows.csv --test-data test.csv --batch-size 11 --device cpu \
    --optimizer sgd --lr 0.05 --momentum 0.9 --augment flip,crop --class-weights balanced --threads 1";
const ENDLESS: &str = "--epochs 1000000";

fn each_launch(test: impl Fn(&Desk, &str, usize)) {
    for (launcher, count) in LAUNCHERS.into_iter().flat_map(|launcher| [(launcher, 2), (launcher, 3)]) {
        println!("{count} ranks under {launcher}");
        let desk = Desk::new();
        desk.write("plain.toml", TINY.replace("  { type = \"batch_norm\" },\n", ""));
        test(&desk, launcher, count);
    }
}

impl Desk {
    /// Each rank notes its process's id in a file, and runs with its own arguments.
    fn ranks(&self, launcher: &str, arguments: &[String]) -> Command {
        let rank = |(rank, arguments): (usize, &String)| {
            let script = format!("echo $$ > {rank}.pid; exec \"$0\" {arguments} --distributed --json");
            ["sh", "-c", &script, env!("CARGO_BIN_EXE_tare")].map(String::from).to_vec()
        };
        let mut command = launch(launcher, &arguments.iter().enumerate().map(rank).collect::<Vec<_>>());
        command.current_dir(&self.0).env("TARE_CACHE_DIR", self.path("cache"));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    #[track_caller]
    fn together(&self, launcher: &str, count: usize, arguments: &str) -> Vec<Value> {
        let output = self.ranks(launcher, &vec![arguments.into(); count]).output().unwrap();
        assert!(output.status.success(), "{arguments}\n{}", String::from_utf8_lossy(&output.stderr));
        json_lines(&String::from_utf8(output.stdout).unwrap())
    }

    /// Sends a signal to one rank of a run that has saved an epoch, and gives what the run then fails with.
    fn signal(&self, ranks: &mut Command, rank: usize, signal: &str) -> String {
        let mut run =
            ranks.stdout(Stdio::null()).stderr(std::fs::File::create(self.path("log")).unwrap()).spawn().unwrap();
        while !self.path("run/metrics.jsonl").exists() {
            assert!(run.try_wait().unwrap().is_none(), "{}", self.text("log"));
            std::thread::sleep(Duration::from_millis(10));
        }
        let kill = format!("kill -s {signal} {}", self.text(&format!("{rank}.pid")));
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
        assert!(!run.wait().unwrap().success());
        self.text("log")
    }

    fn weights(&self, run: &str) -> Vec<f32> {
        let model = Model::open(self.path(run).join("model.safetensors")).unwrap();
        model.parameters().iter().flat_map(|parameter| parameter.to_vec().unwrap()).collect()
    }

    fn steps_saved(&self) -> usize {
        TrainingState::load(self.path("run/resume.safetensors")).unwrap().steps()
    }
}

/// The standard error of a run that must fail.
fn failure(run: Child) -> String {
    let output = run.wait_with_output().unwrap();
    assert!(!output.status.success());
    String::from_utf8(output.stderr).unwrap()
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn mpi_ranks_give_the_weights_and_metrics_of_one_process_in_the_planned_memory() {
    each_launch(|desk, launcher, count| {
        let alone = desk.lines(&format!("{PLAIN} --epochs 3 --out alone"));
        let shared = desk.together(launcher, count, &format!("{PLAIN} --epochs 3 --out shared"));
        assert_close(&desk.weights("shared"), &desk.weights("alone"), "the weights");
        let numbers = |lines: &[Value]| -> Vec<f32> {
            let names = ["train_loss", "train_accuracy", "test_loss", "test_accuracy"];
            lines[..3].iter().flat_map(|line| names.map(|name| line[name].as_f64().unwrap() as f32)).collect()
        };
        assert_close(&numbers(&shared), &numbers(&alone), "the metrics");
        assert_eq!(shared.len(), alone.len());
        assert_eq!((&shared[3]["by_class"], &shared[3]["ranks"]), (&alone[3]["by_class"], &count.into()));
        let plan = desk.last(&format!("{} --ranks {count}", PLAIN.replacen("train", "plan", 1)));
        assert_eq!(shared[3]["measured_peak_bytes"], plan["peak_bytes"]);
        assert_eq!(shared[3]["allocations_after_first_step"], 0);

        // From within an epoch, on another number of ranks each time.
        desk.lines(&format!("{PLAIN} --epochs 3 --steps 3 --out moved"));
        desk.together(launcher, count, "train --resume --out moved --steps 7");
        desk.together(launcher, 5 - count, "train --resume --out moved --steps 12");
        let moved = desk.lines("train --resume --out moved");
        assert_close(&desk.weights("moved"), &desk.weights("alone"), "the weights after resuming");
        assert_eq!(moved[0]["train_accuracy"], alone[2]["train_accuracy"]);
    });
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn mpi_a_signal_to_one_rank_saves_and_stops_all_and_they_resume_bit_for_bit() {
    each_launch(|desk, launcher, count| {
        let mut ranks = desk.ranks(launcher, &vec![format!("{TRAIN} {ENDLESS} --out run"); count]);
        let log = desk.signal(&mut ranks, count - 1, "TERM");
        let steps = desk.steps_saved();
        assert_eq!(log.matches(&format!("Stopped and saved after step {steps}.")).count(), 1, "{log}");
        desk.together(launcher, count, &format!("train --resume --out run --steps {}", steps + 8));
        desk.together(launcher, count, &format!("{TRAIN} {ENDLESS} --out whole --steps {}", steps + 8));
        assert_eq!(desk.read("run/model.safetensors"), desk.read("whole/model.safetensors"));
    });
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn mpi_a_rank_that_is_killed_or_hangs_ends_the_run_and_leaves_a_whole_checkpoint() {
    each_launch(|desk, launcher, count| {
        for (rank, signal) in [(count - 2, "KILL"), (1, "STOP")] {
            let mut ranks = desk.ranks(launcher, &vec![format!("{TRAIN} {ENDLESS} --out run"); count]);
            let log = desk.signal(ranks.env("TARE_TIMEOUT", if signal == "STOP" { "8" } else { "120" }), rank, signal);
            assert_eq!(log.contains("no answer from the other ranks"), signal == "STOP", "{log}");
            let steps = desk.steps_saved() + 1;
            assert_eq!(desk.last(&format!("train --resume --out run --steps {steps}"))["steps"], steps);
            std::fs::remove_dir_all(desk.path("run")).unwrap();
        }
    });
}

#[test]
#[ignore = "needs Open MPI and MPICH"]
fn mpi_ranks_that_differ_or_fail_are_told_so_once() {
    each_launch(|desk, launcher, count| {
        desk.write("other.csv", crate::rows(1..46));
        let last = format!("on rank {}", count - 1);
        for (arguments, causes) in [
            (format!("{TRAIN} --lr 0.5"), ["differ in --lr", "but 0.5", &last]),
            (TRAIN.replace("rows.csv", "other.csv"), ["differ in the data", "45 + 12 samples", &last]),
            (TRAIN.replace("tiny.toml", "plain.toml"), ["differ in the planned step", "the model", &last]),
            (TRAIN.replace("rows.csv", "absent.csv"), ["error", "absent.csv", &last]),
        ] {
            let ranks = [vec![TRAIN.into(); count - 1], vec![arguments]].concat();
            let log = failure(desk.ranks(launcher, &ranks).spawn().unwrap());
            assert_mentions(&log, &causes);
            assert_eq!(log.lines().filter(|line| line.starts_with("error")).count(), 1, "{log}");
            assert!(!desk.path("runs/tiny-1").exists());
        }
    });
}

#[test]
fn a_ranks_plan_and_its_budget_need_no_library() {
    let desk = Desk::new();
    let plan = |options: &str| desk.last(&format!("plan --model cnn5 --device cuda {options}"));
    let bytes = |plan: &Value| plan["peak_bytes"].as_u64().unwrap();
    let shared = plan("--batch-size 100 --ranks 4");
    assert_eq!((&shared["batch_size"], &shared["micro_batch_size"]), (&100.into(), &25.into()));
    assert!(bytes(&shared) < bytes(&plan("--batch-size 50")));
    let split = plan("--batch-size 100 --ranks 4 --memory-budget 80MiB");
    assert!(bytes(&split) <= 80 << 20 && split["micro_batch_size"].as_u64() < Some(25), "{split}");
    desk.refuses(2, "plan --ranks 0", &["--ranks"]);
}

#[test]
fn a_missing_library_is_an_error_with_the_remedy_and_a_launcher_alone_changes_nothing() {
    let desk = Desk::new();
    let run = |arguments: &str| {
        let mut command = desk.command(arguments);
        let output = command.env("TARE_MPI_LIB", desk.path("absent.so")).env("PMI_SIZE", "2").output().unwrap();
        (output.status.code().unwrap(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    for (arguments, status, says) in [
        (format!("{TRAIN} --distributed"), 1, ["MPI was not found", "apt install"]),
        ("doctor".into(), 0, ["MPI     missing", "NCCL"]),
        (format!("{TRAIN} --steps 1"), 0, ["one of 2 processes", "trains alone"]),
    ] {
        let (ended, text) = run(&arguments);
        assert_eq!(ended, status, "{text}");
        assert_mentions(&text, &says);
    }
}

#[test]
fn a_checkpoint_of_two_ranks_resumes_in_one_process() {
    let desk = Desk::new();
    desk.write("run/resume.safetensors", std::fs::read(fixture("run-ranks/resume.safetensors")).unwrap());
    // It began with one thread, which only the same number of ranks must keep to.
    let lines = desk.lines("train --resume --out run --data rows.csv --test-data test.csv --threads 2");
    assert_eq!((&lines[0]["epoch"], &lines[1]["steps"]), (&2.into(), &12.into()));
}
