//! Run folders: resuming, stopping, and never losing a checkpoint.

use std::fs;

use serde_json::Value;
use tare::{Model, TrainingState};

use crate::{Desk, TRAIN, assert_mentions, fixture, json_lines, rows};

const RECIPE: &str = "--schedule one-cycle --lr 0.01 --augment crop,flip --seed 3";

/// A run's metrics, without the times.
fn metrics(desk: &Desk, run: &str) -> Vec<Value> {
    let mut lines = json_lines(&desk.text(&format!("{run}/metrics.jsonl")));
    lines.iter_mut().for_each(|line| line["seconds"] = Value::Null);
    lines
}

#[track_caller]
fn assert_same_run(desk: &Desk, one: &str, other: &str) {
    assert!(desk.read(&format!("{one}/model.safetensors")) == desk.read(&format!("{other}/model.safetensors")));
    assert_eq!(metrics(desk, one), metrics(desk, other));
}

#[test]
fn resuming_gives_the_bytes_of_a_run_that_never_stopped() {
    resume_in_parts(TRAIN);
}

#[test]
#[ignore = "needs a GPU"]
fn resuming_on_a_gpu_gives_the_bytes_of_a_run_that_never_stopped() {
    resume_in_parts(&TRAIN.replace("cpu", "cuda"));
}

fn resume_in_parts(train: &str) {
    let train = format!("{train} --warmup 5 --class-weights balanced");
    let desk = Desk::new();
    desk.expect(0, &format!("{train} {RECIPE} --epochs 3 --out whole"));
    desk.expect(0, &format!("{train} {RECIPE} --epochs 3 --out parts --steps 4"));
    assert_eq!(desk.last(&format!("{train} {RECIPE} --epochs 3 --out parts --steps 6 --resume"))["steps"], 6);
    assert_eq!(desk.last("train --resume --out parts --steps 9")["steps"], 9);
    assert!(desk.read("whole/model.safetensors") != desk.read("parts/model.safetensors"));
    // A kill between two renames leaves the other files behind the state.
    fs::remove_file(desk.path("parts/model.safetensors")).unwrap();
    desk.write("parts/metrics.jsonl", "");
    for _finished_or_not in 0..2 {
        assert_eq!(desk.last("train --resume --out parts")["steps"], 18);
        assert_same_run(&desk, "whole", "parts");
    }
    assert_eq!(desk.last("train --resume --out parts --epochs 4")["steps"], 24);
}

#[test]
fn stored_options_hold_and_conflicts_are_errors() {
    let desk = Desk::new();
    desk.expect(0, &format!("{TRAIN} --steps 2 --out run"));
    let before = desk.read("run/resume.safetensors");
    desk.write("other.csv", rows(1..46));
    for (option, cause) in [
        ("--lr 0.5", "--lr 0.001, not 0.5"),
        ("--batch-size 100", "--batch-size 8"),
        ("--no-shuffle", "without --no-shuffle"),
        ("--memory-budget 1GiB", "--memory-budget"),
        ("--device cuda", "--device cpu"),
        ("--model mlp", "--model"),
        ("--data other.csv", "--data"),
    ] {
        desk.refuses(2, &format!("train --resume --out run {option}"), &[cause]);
    }
    fs::rename(desk.path("rows.csv"), desk.path("moved.csv")).unwrap();
    desk.write("rows.csv", rows(1..46));
    desk.refuses(1, "train --resume --out run", &["--data"]);
    desk.refuses(1, "train --resume --out nowhere", &["resume.safetensors"]);
    assert!(desk.read("run/resume.safetensors") == before);
    desk.expect(
        0,
        "train --resume --out run --data moved.csv --lr 1e-3 --precision tf32 --device auto --optimizer adam",
    );
}

#[test]
fn a_run_is_never_overwritten_unasked() {
    let desk = Desk::new();
    let outs = [0, 1].map(|seed| desk.last(&format!("{TRAIN} --steps 1 --seed {seed}"))["out"].clone());
    assert_ne!(outs[0], outs[1]);
    let first = desk.read("runs/tiny-1/model.safetensors");
    desk.refuses(1, &format!("{TRAIN} --out runs/tiny-1"), &["--resume", "--overwrite"]);
    desk.refuses(1, &format!("{TRAIN} --out runs/tiny-1 --overwrite --memory-budget 1KiB"), &["budget"]);
    assert!(desk.read("runs/tiny-1/model.safetensors") == first && first != desk.read("runs/tiny-2/model.safetensors"));
    desk.expect(0, &format!("{TRAIN} --steps 1 --seed 1 --out runs/tiny-1 --overwrite"));
    assert_same_run(&desk, "runs/tiny-1", "runs/tiny-2");
}

#[test]
fn init_loads_all_or_all_but_the_head_and_frozen_layers_stay() {
    let desk = Desk::new();
    desk.expect(0, &format!("{TRAIN} --steps 3 --out first"));
    desk.write("tiny.toml", crate::TINY.replace("out_features = 3", "out_features = 5"));
    let call = format!("{TRAIN} --steps 3 --init first --out second");
    desk.refuses(1, &call, &["6.weight", "6.bias", "--new-head"]);
    desk.expect(0, &format!("{call} --new-head --freeze body"));
    let [first, second] = ["first", "second"].map(|run| Model::open(desk.path(run).join("model.safetensors")).unwrap());
    for ((name, old), (_, new)) in first.state_dict().iter().zip(second.state_dict()) {
        assert_eq!(old.to_vec().unwrap() == new.to_vec().unwrap(), !name.starts_with("6."), "{name}");
    }
}

#[test]
fn a_loss_that_is_not_finite_keeps_the_last_good_checkpoint() {
    let desk = Desk::new();
    // Each step multiplies the weights by about -100, and an epoch is one step.
    let call =
        "train --model tiny.toml --data rows.csv --device cpu --optimizer sgd --lr 1 --weight-decay 101 --epochs 99";
    let notes = desk.refuses(1, &format!("{call} --out run"), &["diverged", "last good checkpoint"]);
    let weights = Model::open(desk.path("run/model.safetensors")).unwrap().state_dict();
    assert!(weights.iter().flat_map(|(_, weight)| weight.to_vec().unwrap()).all(f32::is_finite));
    let saved = TrainingState::load(desk.path("run/resume.safetensors")).unwrap().steps();
    assert_eq!(saved, metrics(&desk, "run").len());
    assert!(notes.contains(&format!("of step {saved}, is kept")) && !notes.contains("weights of step"), "{notes}");

    let notes =
        desk.refuses(1, &format!("{TRAIN} --lr 1e30 --steps 2 --out none"), &["diverged", "no file was written"]);
    assert!(!notes.contains("kept") && !desk.path("none").exists(), "{notes}");
}

#[test]
fn a_checkpoint_with_a_checksum_goes_on_unless_it_is_damaged() {
    let desk = Desk::new();
    for (name, call) in [
        ("model.safetensors", "predict --checkpoint run test.csv --device cpu"),
        ("resume.safetensors", "train --resume --out run --data rows.csv --test-data test.csv --steps 9"),
    ] {
        let path = format!("run/{name}");
        let whole = fs::read(fixture("run-checksum").join(name)).unwrap();
        let mean = whole.windows(3).position(|bytes| bytes == b"0.4").unwrap();
        for (place, bytes) in [(whole.len() - 40, &[0; 8][..]), (mean, b"0.5")] {
            desk.write(&path, [&whole[..place], bytes, &whole[place + bytes.len()..]].concat());
            desk.refuses(1, call, &[name, "it is damaged"]);
        }
        desk.write(&path, whole);
        desk.expect(0, call);
    }
}

#[test]
fn brief_epochs_are_all_recorded() {
    let desk = Desk::new();
    desk.expect(0, &format!("{TRAIN} --epochs 150 --keep-best --out run"));
    let state = TrainingState::load(desk.path("run/resume.safetensors")).unwrap();
    assert!(metrics(&desk, "run").iter().map(|line| line["epoch"].as_u64().unwrap()).eq(1..=150));
    let merit = |epoch: &tare::Epoch| epoch.test.map(|test| (test.accuracy, -test.loss));
    assert!(state.history().iter().all(|epoch| merit(epoch) <= merit(state.best_epoch().unwrap())));
}

#[cfg(unix)]
#[test]
fn escape_codes_in_a_path_stay_text() {
    let desk = Desk::new();
    desk.expect(0, &format!("{TRAIN} --steps 1 --out run"));
    for (status, path) in [(0, "\x1b[2J.onnx"), (1, "\x1b[2J/missing/model.onnx")] {
        let (out, notes) = desk.expect(status, &format!("export --checkpoint run --onnx {path}"));
        assert!(!(out.clone() + &notes).contains('\x1b') && (out + &notes).contains("[2J"));
    }
}

#[test]
fn a_run_folder_of_version_1_opens_and_goes_on() {
    let desk = Desk::new();
    for name in ["model.safetensors", "resume.safetensors", "metrics.jsonl"] {
        desk.write(&format!("old/{name}"), fs::read(fixture("run-v1").join(name)).unwrap());
    }
    let answers = desk.lines("predict --checkpoint old/model.safetensors test.csv --device cpu");
    let loss = |(sample, answer): (usize, &Value)| -answer["probabilities"][sample % 3].as_f64().unwrap().ln() / 12.0;
    let before = metrics(&desk, "old");
    assert!(
        (answers.iter().enumerate().map(loss).sum::<f64>() - before[1]["test_loss"].as_f64().unwrap()).abs() < 1e-4
    );

    let resumed = desk.last("train --resume --out old --data rows.csv --test-data test.csv");
    let whole = desk.last(&format!("{TRAIN} {RECIPE} --epochs 2"));
    assert_eq!((&resumed["steps"], &metrics(&desk, "old")[0]), (&whole["steps"], &before[0]));
    // The fixture may come from a processor that rounds differently.
    assert!((resumed["train_loss"].as_f64().unwrap() - whole["train_loss"].as_f64().unwrap()).abs() < 1e-2);
}

#[cfg(unix)]
mod signals {
    use std::io::{BufRead, BufReader};
    use std::process::{Command, Stdio};

    use super::*;

    /// Whether a child would, whose output goes to no terminal. Under `nohup` it would not.
    fn heeds_hangups() -> bool {
        cfg!(target_os = "linux") && !Command::new("sh").args(["-c", "kill -HUP $$"]).status().unwrap().success()
    }

    #[test]
    fn a_run_under_nohup_goes_on_and_the_hint_to_resume_can_be_pasted() {
        let desk = Desk::new();
        let shell = |line: &str| {
            let mut shell = Command::new("sh");
            shell.args(["-c", line, env!("CARGO_BIN_EXE_tare")]).current_dir(desk.path("")).stderr(Stdio::piped());
            shell
        };
        let call = format!("trap '' HUP; exec \"$0\" {TRAIN} --epochs 100000 --out \"Jo's \\$run\"");
        let mut run = shell(&call).spawn().unwrap();
        let mut notes = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
        for (epoch, signal) in [(1, "HUP"), (100, "TERM")] {
            notes.find(|line| line.starts_with(&format!("epoch {epoch}: "))).unwrap();
            assert!(shell(&format!("kill -{signal} {}", run.id())).status().unwrap().success());
        }
        let last = notes.last().unwrap();
        assert_eq!(run.wait().unwrap().code(), Some(130));
        let hint = last.split_once("To go on: tare ").unwrap().1;
        assert!(shell(&format!("\"$0\" {hint} --steps 1")).output().unwrap().status.success(), "{hint}");
    }

    #[test]
    fn ctrl_c_saves_and_a_kill_leaves_a_whole_checkpoint() {
        for (signal, status) in [("INT", Some(130)), ("HUP", Some(130)), ("KILL", None)]
            .into_iter()
            .filter(|it| it.0 != "HUP" || heeds_hangups())
        {
            let (desk, call) = (Desk::new(), format!("{TRAIN} {RECIPE} --epochs 100000"));
            let mut run = desk.command(&format!("{call} --out parts")).stderr(Stdio::piped()).spawn().unwrap();
            let mut notes = BufReader::new(run.stderr.take().unwrap()).lines().map(Result::unwrap);
            notes.find(|line| line.starts_with("epoch 6: ")).unwrap();
            desk.refuses(1, "train --resume --out parts", &["another run"]);
            assert!(
                Command::new("sh").args(["-c", &format!("kill -{signal} {}", run.id())]).status().unwrap().success()
            );
            let last = notes.last().unwrap_or_default();
            assert_eq!(run.wait().unwrap().code(), status);
            let saved = TrainingState::load(desk.path("parts/resume.safetensors")).unwrap().steps();
            if status.is_some() {
                assert_mentions(&last, &[&format!("after step {saved}"), "--resume --out parts"]);
            }
            desk.expect(0, &format!("train --resume --out parts --steps {}", saved + 5));
            desk.expect(0, &format!("{call} --out whole --steps {}", saved + 5));
            assert_same_run(&desk, "whole", "parts");
            assert_eq!(fs::read_dir(desk.path("parts")).unwrap().count(), 4);
        }
    }

    #[test]
    fn a_save_that_fails_is_an_error_and_the_earlier_one_stays() {
        let desk = Desk::new();
        desk.expect(0, &format!("{TRAIN} --steps 2 --out run"));
        let before = [desk.read("run/resume.safetensors"), desk.read("run/model.safetensors")];
        // No file may grow past one block, as on a disk that has filled up.
        let limited = "trap '' XFSZ; ulimit -f 1; exec \"$0\" train --resume --out run";
        let mut shell = Command::new("sh");
        let failed =
            shell.args(["-c", limited, env!("CARGO_BIN_EXE_tare")]).current_dir(desk.path("")).output().unwrap();
        assert_eq!(failed.status.code(), Some(1));
        assert_mentions(&String::from_utf8_lossy(&failed.stderr), &["error: run/resume.safetensors"]);
        assert!(before == [desk.read("run/resume.safetensors"), desk.read("run/model.safetensors")]);
        assert_eq!(desk.last("train --resume --out run")["steps"], 30);
    }
}
