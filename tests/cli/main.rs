//! The `tare` program and the files that it reads and writes, tried as a user would.

mod commands;
mod files;
mod ranks;
mod runs;
mod workflow;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

/// Dropout and batch norm, so that a resumed run has more than weights to get right.
const TINY: &str = r#"input = [1, 6, 6]
mean = [0.4]
std = [0.3]
layers = [
  { type = "conv2d", out_channels = 4, kernel_size = 3, padding = "same" },
  { type = "batch_norm" },
  { type = "relu" },
  { type = "max_pool2d", kernel_size = 2 },
  { type = "flatten" },
  { type = "dropout", p = 0.2 },
  { type = "linear", out_features = 3 },
]
"#;

/// Six steps an epoch, the last one short.
const TRAIN: &str = "train --model tiny.toml --data rows.csv --test-data test.csv --batch-size 8 --device cpu";

/// A folder to work in, which has `tiny.toml`, `rows.csv` and `test.csv`.
struct Desk(tempfile::TempDir);

impl Desk {
    fn new() -> Self {
        let desk = Self(tempfile::tempdir().unwrap());
        desk.write("tiny.toml", TINY);
        desk.write("rows.csv", rows(0..45));
        desk.write("test.csv", rows(45..57));
        desk
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    fn text(&self, name: &str) -> String {
        String::from_utf8(self.read(name)).unwrap()
    }

    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_tare"));
        command.args(arguments.split_whitespace()).current_dir(&self.0).env("TARE_CACHE_DIR", self.path("cache"));
        command
    }

    /// Standard output and standard error of a call that must end with `status`.
    #[track_caller]
    fn expect(&self, status: i32, arguments: &str) -> (String, String) {
        let Output { status: ended, stdout, stderr } = self.command(arguments).output().unwrap();
        let (stdout, stderr) = (String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap());
        assert_eq!(ended.code(), Some(status), "tare {arguments}\n{stdout}{stderr}");
        (stdout, stderr)
    }

    #[track_caller]
    fn lines(&self, arguments: &str) -> Vec<Value> {
        json_lines(&self.expect(0, &format!("{arguments} --json")).0)
    }

    #[track_caller]
    fn last(&self, arguments: &str) -> Value {
        self.lines(arguments).pop().unwrap()
    }

    /// The message of a call that must fail with `status`, print no results and name each of `causes`.
    #[track_caller]
    fn refuses(&self, status: i32, arguments: &str, causes: &[&str]) -> String {
        let (stdout, stderr) = self.expect(status, arguments);
        assert_eq!(stdout, "");
        assert_mentions(&stderr, causes);
        stderr
    }
}

/// Each class has its own bright third of the image.
fn rows(samples: std::ops::Range<usize>) -> String {
    let pixel = |sample: usize, at: usize| (sample * 31 + at * 17) % 90 + if at / 12 == sample % 3 { 160 } else { 0 };
    let pixels = |sample| (0..36).map(|at| format!(",{}", pixel(sample, at))).collect::<String>();
    let header: String = (0..36).map(|at| format!(",pixel{at}")).collect();
    format!("label{header}\n")
        + &samples.map(|sample| format!("{}{}\n", sample % 3, pixels(sample))).collect::<String>()
}

/// A BMP file of 4×4 grey pixels.
fn bitmap(level: u8) -> Vec<u8> {
    let header = [102u32, 0, 54, 40, 4, 4, 24 << 16 | 1, 0, 48, 0, 0, 0, 0];
    b"BM".iter().copied().chain(header.into_iter().flat_map(u32::to_le_bytes)).chain([level; 48]).collect()
}

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cli/fixtures").join(name)
}

#[track_caller]
fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "'{part}' is not in:\n{text}");
    }
}
