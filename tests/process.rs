//! The whole process keeps to its report: its peak of resident memory, as the kernel counts it.
//!
//! A child's count starts from its parent's, so these tests have a program of their own, which holds little.

#![cfg(all(target_os = "linux", target_pointer_width = "64"))]

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;
use tare::prelude::*;
use tare::{InputShapes, MemoryReport, Result, TrainingState};
use tempfile::{TempDir, tempdir};

const MIB: usize = 1 << 20;
/// For the program itself, its threads and its graphs.
const ALLOWANCE: usize = 40 * MIB;
const SIDE: usize = 8;
const CPU: &str = "--device cpu --threads 2";

unsafe extern "C" {
    fn wait4(child: i32, status: &mut i32, options: i32, usage: &mut [usize; 18]) -> i32;
}

struct Ended {
    has_succeeded: bool,
    resident: usize,
    out: String,
    notes: String,
}

#[expect(clippy::zombie_processes, reason = "`wait4` waits for it")]
fn measure(command: &mut Command, folder: &Path) -> Ended {
    const MAX_RSS: usize = 4;
    let [out, notes] = ["out", "notes"].map(|name| File::create(folder.join(name)).unwrap());
    let child = command.current_dir(folder).stdin(Stdio::null()).stdout(out).stderr(notes).spawn().unwrap();
    let mut status = 0;
    let mut usage = [0; 18];
    // SAFETY: `usage` has the size and alignment of `struct rusage`, and nothing else waits for this child.
    assert!(unsafe { wait4(child.id() as i32, &mut status, 0, &mut usage) } > 0);
    let [out, notes] = ["out", "notes"].map(|name| fs::read_to_string(folder.join(name)).unwrap());
    Ended { has_succeeded: status == 0, resident: usage[MAX_RSS] << 10, out, notes }
}

fn tare(folder: &TempDir, arguments: &str) -> Ended {
    measure(Command::new(env!("CARGO_BIN_EXE_tare")).args(arguments.split(' ')), folder.path())
}

impl Ended {
    /// The report may not be far too generous either.
    #[track_caller]
    fn assert_within(&self, reported: usize) {
        let Self { has_succeeded, resident, notes, .. } = self;
        let is_near = (reported * 3 / 4..=reported + ALLOWANCE).contains(resident);
        assert!(*has_succeeded && is_near, "{} MiB resident for {} reported\n{notes}", resident / MIB, reported / MIB);
    }

    /// What it said that it would take: a plan, and more on the host.
    fn announced(&self) -> usize {
        let (plan, host) = self.notes.split_once(" of memory and ").expect(&self.notes);
        let sizes = [plan.rsplit_once(" in ").unwrap().1, host.split_once(" more").unwrap().0];
        sizes.iter().map(|size| size.replace(' ', "").parse::<Bytes>().unwrap().0).sum()
    }
}

/// A folder with `model.toml`, whose linear layers have these widths, and IDX files in `data`.
fn desk(widths: &[usize], train: usize, test: usize) -> TempDir {
    let folder = tempdir().unwrap();
    let layers: String = widths.iter().map(|width| format!("{{ type = 'linear', out_features = {width} }},")).collect();
    let model = format!("input = [1, {SIDE}, {SIDE}]\nlayers = [{{ type = 'flatten' }}, {layers}]");
    fs::write(folder.path().join("model.toml"), model).unwrap();
    fs::create_dir(folder.path().join("data")).unwrap();
    for (split, len) in [("train", train), ("t10k", test)] {
        let begin = |name: &str, shape: &[usize]| {
            let mut file = BufWriter::new(File::create(folder.path().join(format!("data/{split}-{name}"))).unwrap());
            file.write_all(&[0, 0, 8, shape.len() as u8]).unwrap();
            shape.iter().for_each(|&len| file.write_all(&(len as u32).to_be_bytes()).unwrap());
            file
        };
        let mut images = begin("images-idx3-ubyte", &[len, SIDE, SIDE]);
        let mut labels = begin("labels-idx1-ubyte", &[len]);
        for sample in 0..len {
            images.write_all(&(sample as u64 + train as u64).to_le_bytes().repeat(SIDE)).unwrap();
            labels.write_all(&[(sample % 3) as u8]).unwrap();
        }
    }
    folder
}

/// Trains, resumes, evaluates and predicts. It gives the plan of training, and what that had on the host.
#[track_caller]
fn every_command_keeps_to_its_report(folder: &TempDir, options: &str) -> [usize; 2] {
    let plan: Value =
        serde_json::from_str(&tare(folder, &format!("plan --data data {options} {CPU} --json")).out).unwrap();
    let bytes = |value: &Value| value.as_u64().unwrap() as usize;
    let host = plan["host"].as_array().unwrap().iter().map(|row| bytes(&row["bytes"])).sum::<usize>();
    let planned = bytes(&plan["peak_bytes"]);
    tare(folder, &format!("train --data data {options} {CPU} --steps 2 --out run")).assert_within(planned + host);
    tare(folder, "train --resume --out run --steps 3").assert_within(planned + host);
    for command in ["evaluate", "predict"] {
        let ended = tare(folder, &format!("{command} --checkpoint run data {CPU}"));
        ended.assert_within(ended.announced());
    }
    [planned, host]
}

#[test]
fn wide_layers() {
    let folder = desk(&[3500, 3500, 3], 20, 10);
    let [_, host] = every_command_keeps_to_its_report(&folder, "--model model.toml");
    let weights = fs::metadata(folder.path().join("run/model.safetensors")).unwrap().len() as usize;
    assert!(weights > ALLOWANCE && host < weights + MIB);
    tare(&folder, "export --checkpoint run --onnx model.onnx").assert_within(weights);
}

#[test]
fn many_classes() {
    let [planned, host] = every_command_keeps_to_its_report(&desk(&[10_000], 200, 1500), "--model model.toml");
    assert!(planned + host < 32 * MIB);
}

#[test]
fn many_samples() {
    every_command_keeps_to_its_report(&desk(&[3], 800_000, 20_000), "--model model.toml");
}

#[test]
fn cnn5() {
    for batch in [20, 100] {
        every_command_keeps_to_its_report(&desk(&[], 100, 20), &format!("--model cnn5 --batch-size {batch}"));
    }
}

#[test]
fn a_large_file_of_another_kind_is_refused_unread() {
    let folder = tempdir().unwrap();
    let claims = |len: u64| [&len.to_le_bytes()[..], b"{"].concat();
    for start in [Vec::new(), claims(99_000_000), claims(800 << 20)] {
        let mut file = File::create(folder.path().join("zeros")).unwrap();
        file.write_all(&start).and_then(|()| file.set_len(900 << 20)).unwrap();
        let Ended { has_succeeded, resident, notes, .. } = tare(&folder, "export --checkpoint zeros --onnx out.onnx");
        assert!(!has_succeeded && resident < ALLOWANCE && notes.contains("zeros: this is not a whole"), "{notes}");
    }
}

const IS_CHILD: &str = "TARE_TEST_CHILD";

/// Runs a test of this file in a process of its own, which ends with [`tell_parent`].
#[track_caller]
fn child_keeps_to_its_report(test: &str, folder: &TempDir) {
    let mut command = Command::new(std::env::current_exe().unwrap());
    let ended = measure(command.args(["--exact", test]).env(IS_CHILD, "1"), folder.path());
    assert!(ended.has_succeeded, "{}", ended.out);
    ended.assert_within(fs::read_to_string(folder.path().join("reported")).unwrap().parse().unwrap());
}

fn tell_parent(report: &MemoryReport) {
    let bytes = report.peak_bytes + report.host.iter().map(|row| row.bytes).sum::<usize>();
    fs::write("reported", bytes.to_string()).unwrap();
}

#[test]
fn a_loop_that_is_unrolled_many_times() -> Result<()> {
    const POSITIONS: usize = 5000;
    if std::env::var_os(IS_CHILD).is_none() {
        child_keeps_to_its_report("a_loop_that_is_unrolled_many_times", &tempdir().unwrap());
        return Ok(());
    }
    let (cell, mut optimizer) = (Model::new(Linear::new(8, 8)), Sgd::new(0.01));
    let (shape, device) = ([4, POSITIONS, 8], Device::cpu_with_threads(2)?);
    let mut step = Step::builder().device(device).build(InputShapes::new().floats(shape), |inputs| {
        let mut state = Tensor::zeros(&[4, 8], device)?;
        for position in 0..POSITIONS {
            state = (inputs[0].narrow(1, position, 1)?.squeeze(1)? + cell.forward(&state)?)?.tanh()?;
        }
        optimizer.minimize(&state.mean_all()?, &cell).map(|()| [])
    })?;
    let report = step.report();
    step.run(&[Tensor::zeros(&shape, device)?])?;
    tell_parent(&report);
    Ok(())
}

/// The library's result keeps more than the command line's, and says so.
#[test]
fn a_trainer_with_all_that_it_offers() -> Result<()> {
    if std::env::var_os(IS_CHILD).is_none() {
        let folder = desk(&[3500, 3500], 20, 4000);
        for _fresh_then_resumed in 0..2 {
            child_keeps_to_its_report("a_trainer_with_all_that_it_offers", &folder);
        }
        return Ok(());
    }
    let model = Architecture::open("model.toml")?.build()?;
    let data = Dataset::open("data", [1, SIDE, SIDE])?;
    let optimizer = Sgd::new(0.01).momentum(0.9).average_weights(0.9);
    let mut trainer = Trainer::new(model, optimizer).device(Device::cpu_with_threads(2)?).keep_best(true);
    let mut epochs = 1;
    if let Ok(state) = TrainingState::load("state") {
        trainer = trainer.resume(state);
        epochs += 1;
    }
    let plan = trainer.plan(&data)?;
    let trained = trainer.on_checkpoint(|state| state.save("state")).fit(&data, epochs)?;
    assert!(trained.report.host == plan.host && trained.test_outputs.is_some());
    tell_parent(&plan);
    Ok(())
}
