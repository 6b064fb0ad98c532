//! From a user's own table or folder to a tested classifier.

use std::fs;

use serde_json::{Value, json};
use tare::Model;

use crate::{Desk, TRAIN, assert_mentions, bitmap, fixture};

/// Three kinds of plant, told apart by a small measurement that a large and useless one would swamp.
fn plants(rows: std::ops::Range<usize>) -> String {
    let row = |row: usize| {
        let width = (row % 3) as f32 / 100.0 + (row * 7 % 11) as f32 / 4000.0;
        let mass = if row % 17 == 5 { String::new() } else { format!("{}.5", 900 + row * 37 % 400) };
        format!("{row},{mass},{},{width:.4},{}\n", ["sun", "shade"][row % 2], 1 + row % 3)
    };
    ",mass,light,width,target\n".to_owned() + &rows.map(row).collect::<String>()
}

fn desk() -> Desk {
    let desk = Desk::new();
    desk.write("plants.csv", plants(0..90));
    desk
}

const PLANTS: &str = "train --data plants.csv --device cpu";

#[test]
fn a_table_trains_with_no_options_and_says_what_it_understood() {
    let desk = desk();
    let (results, notes) = desk.expect(0, PLANTS);
    assert_mentions(&results, &["Test accuracy 100.00%", "runs/dense-1"]);
    let understood = [
        "column 5, 'target'",
        "light (0 for shade, 1 for sun)",
        "1 (24 + 6), 2 (24 + 6)",
        "72 training + 18",
        "5 in 'mass'",
    ];
    assert_mentions(notes.split("epoch 1:").next().unwrap(), &understood);
    assert_mentions(
        &desk.text("runs/dense-1/report.html"),
        &["How the data was read", "gaps are filled", "charts leave out"],
    );

    let plan = desk.last("plan --data plants.csv --model mlp --device cpu");
    let run = desk.last(&format!("{PLANTS} --model mlp --epochs 1"));
    assert_eq!((&run["measured_peak_bytes"], &run["test_samples"]), (&plan["peak_bytes"], &json!(18)));
    desk.refuses(1, &format!("{PLANTS} --model lenet"), &["plants.csv", "--model"]);
    desk.refuses(2, "bench --model dense", &["--data"]);
}

#[test]
fn a_model_file_gets_the_same_help_on_request() {
    let desk = desk();
    desk.write("own.toml", "input = [2]\nlayers = [{ type = 'linear', out_features = 4 }]");
    let call = format!("{PLANTS} --model own.toml --ignore-column light --lr 0.1 --epochs 100");
    let (results, notes) = desk.expect(0, &call);
    assert_mentions(&(results + &notes), &["Test accuracy unknown", "--standardize"]);
    let run = desk.last(&format!("{call} --standardize --hold-out 0.3"));
    assert_eq!((&run["test_samples"], &run["test_accuracy"]), (&json!(27), &json!(1.0)));
    desk.refuses(1, "train --hold-out 0.2 --device cpu", &["test split already"]);
}

#[test]
fn evaluation_and_prediction_go_by_the_names_of_training() {
    let desk = desk();
    let run = desk.last(&format!("{PLANTS} --classes =fern,moss,oak --out run"));
    desk.write("new.csv", "target,width,light,mass\n1,0.001,sun,1000\n2,0.011,shade,\n2,0.021,sun,1100\n");
    let tested = desk.last("evaluate --checkpoint run new.csv --device cpu");
    let cell = |class, answer| json!({ "class": class, "answer": answer, "samples": 1 });
    assert_eq!(tested["confusion"], json!([cell("=fern", "=fern"), cell("moss", "moss"), cell("moss", "oak")]));
    assert_eq!((&tested["accuracy"], &tested["by_class"][1]["accuracy"]), (&json!(2.0 / 3.0), &json!(0.5)));
    assert_mentions(
        &desk.expect(0, "evaluate --checkpoint run new.csv --device cpu").0,
        &["50.00%", "Confusion matrix"],
    );

    let call = "evaluate --checkpoint run --data plants.csv --device cpu";
    assert_mentions(&desk.expect(0, call).1, &["have been trained on", "--held-out"]);
    assert_eq!(desk.last(&format!("{call} --held-out"))["by_class"], run["by_class"]);

    desk.write("-a,b.csv", "width,light,mass\n0.001,sun,1000\n");
    let (table, _) = desk.expect(0, "predict --checkpoint run --device cpu --csv -- -a,b.csv");
    assert!(
        table.starts_with("input,class,probability,p(=fern),p(moss),p(oak)\n\"'-a,b.csv:2\",'=fern,0.9"),
        "{table}"
    );
    desk.refuses(2, "--json predict --checkpoint run new.csv --csv", &["--csv"]);
    desk.refuses(2, "predict --checkpoint run new.csv --classes a,b,c", &["names already"]);
    assert_mentions(&desk.expect(0, "export --checkpoint run --onnx run.onnx").0, &["[N, 3]", "mass, light"]);
    assert_mentions(&String::from_utf8_lossy(&desk.read("run.onnx")), &["Sub", "\"shade\"", "=fern"]);
}

#[test]
fn evaluation_needs_no_more_memory_than_prediction() {
    let desk = Desk::new();
    desk.expect(0, &format!("{TRAIN} --steps 1 --out run"));
    let refusal = |command| {
        desk.refuses(1, &format!("{command} --checkpoint run test.csv --device cpu --memory-budget 1KiB"), &["budget"])
    };
    assert_eq!(refusal("evaluate").lines().last(), refusal("predict").lines().last());
    assert_eq!(
        desk.last("predict --checkpoint run test.csv --classes a,b,c --device cpu")["class"].as_str().map(str::len),
        Some(1)
    );
}

#[test]
fn a_table_run_resumes_and_is_continued_on_its_own_split() {
    let desk = desk();
    let call = format!("{PLANTS} --seed 7 --epochs 6 --batch-size 16 --keep-best");
    let whole = desk.lines(&format!("{call} --out whole"));
    desk.expect(0, &format!("{call} --steps 12 --out parts"));
    desk.expect(0, "train --resume --out parts");
    assert!(desk.read("whole/model.safetensors") == desk.read("parts/model.safetensors"));

    let best = &whole[whole[6]["best_epoch"].as_u64().unwrap() as usize - 1];
    let more = "train --init whole --data plants.csv --device cpu --lr 0 --epochs 2 --out more";
    assert_eq!(desk.lines(&format!("{more} --steps 1 --batch-size 16"))[0]["test_loss"], best["test_loss"]);
    assert_eq!(desk.lines("train --resume --out more")[0]["test_loss"], best["test_loss"]);
}

#[test]
fn the_best_epoch_is_saved_and_patience_ends_the_run() {
    let desk = Desk::new();
    // Every test label is wrong, so the test loss grows as the model learns.
    desk.write(
        "test.csv",
        crate::rows(45..57)
            .replace("\n0,", "\n9,")
            .replace("\n1,", "\n0,")
            .replace("\n2,", "\n1,")
            .replace("\n9,", "\n2,"),
    );
    let lines = desk.lines(&format!("{TRAIN} --lr 0.02 --epochs 50 --keep-best --patience 2 --out run"));
    let (run, epochs) = lines.split_last().unwrap();
    let best = run["best_epoch"].as_u64().unwrap() as usize;
    assert_eq!(epochs.len(), best + 2);
    let saved = desk.last("evaluate --checkpoint run test.csv --device cpu");
    assert!((saved["loss"].as_f64().unwrap() - epochs[best - 1]["test_loss"].as_f64().unwrap()).abs() < 1e-5);
    assert_mentions(&desk.expect(0, "train --resume --out run").1, &["Stopped early"]);
    desk.refuses(1, "train --model tiny.toml --data rows.csv --device cpu --keep-best", &["--hold-out"]);
}

/// Images of one shade each, which tells their class.
fn write_photos(desk: &Desk, folder: &str, classes: &[(&str, u8, u8)]) {
    for &(class, shade, count) in classes {
        (0..count).for_each(|at| desk.write(&format!("{folder}/{class}/{at}.bmp"), bitmap(shade + at)));
    }
}

const SHADES: &str = "input = [1, 2, 2]\nlayers = [{ type = 'flatten' }, { type = 'linear', out_features = 3 }]";

#[test]
fn init_brings_its_model_and_each_class_keeps_its_output() {
    let desk = Desk::new();
    desk.write("shades.toml", SHADES);
    write_photos(&desk, "first", &[("bee", 0, 10), ("cow", 120, 10), ("dog", 240, 10)]);
    write_photos(&desk, "second", &[("ant", 240, 10), ("bee", 0, 10), ("cow", 120, 10)]);
    desk.expect(0, "train --model shades.toml --data first --standardize --lr 0.1 --epochs 60 --device cpu --out run");
    let (results, notes) = desk.expect(0, "train --init run --data second --lr 0 --epochs 1 --device cpu --out again");
    assert_mentions(&(results + &notes), &["the classes differ", "Test accuracy 100.00%"]);
    assert_eq!(desk.last("predict --checkpoint again second/bee --device cpu")["class"], "bee");

    write_photos(&desk, "third", &[("elk", 0, 5), ("fox", 200, 5)]);
    let run = desk.last("train --init run --new-head --data third --epochs 1 --device cpu --out narrow");
    assert_eq!(run["classes"], json!(["elk", "fox"]));
    assert_eq!(
        Model::open(desk.path("narrow/model.safetensors")).unwrap().architecture().unwrap().outputs().unwrap(),
        2
    );
}

#[test]
fn one_answer_for_everything_is_a_warning() {
    let desk = Desk::new();
    desk.write("shades.toml", SHADES);
    write_photos(&desk, "photos", &[("a", 0, 200), ("b", 90, 10), ("c", 99, 3)]);
    let (results, notes) = desk.expect(0, "train --model shades.toml --data photos --lr 0.1 --device cpu");
    assert_mentions(&notes, &["unbalanced", "answers 'a' for every sample"]);
    assert!(results.lines().any(|line| line.starts_with("b ") && line.ends_with(" 0.00%")), "{results}");
}

fn copy_run(desk: &Desk, name: &str, files: &[&str]) {
    files.iter().for_each(|file| desk.write(&format!("old/{file}"), fs::read(fixture(name).join(file)).unwrap()));
}

/// The fixture is release 1's run of `--model shades.toml --data photos --seed 7 --lr 0 --epochs 1`.
#[test]
fn a_run_of_version_1_resumes_on_its_old_split() {
    let desk = Desk::new();
    write_photos(&desk, "photos", &[("a", 0, 20), ("b", 100, 20)]);
    copy_run(&desk, "run-v1-folder", &["model.safetensors", "resume.safetensors", "metrics.jsonl"]);
    let loss = |line: &Value| line["test_loss"].as_f64().unwrap();
    let before = loss(&crate::json_lines(&desk.text("old/metrics.jsonl"))[0]);
    assert_mentions(
        &desk.expect(0, "train --init old --data photos --epochs 1 --device cpu").1,
        &["may have been trained on"],
    );
    for epochs in [2, 3] {
        assert!(
            (loss(&desk.lines(&format!("train --resume --out old --data photos --epochs {epochs}"))[0]) - before).abs()
                < 1e-6
        );
    }
}

/// The fixture is a run of `--data plants.csv --classes fern,moss,oak --keep-best --epochs 40 --steps 30`.
#[test]
fn a_run_folder_of_version_2_opens_and_goes_on() {
    let desk = desk();
    copy_run(&desk, "run-v2", &["model.safetensors", "resume.safetensors"]);
    desk.write("new.csv", "width,light,mass\n0.021,sun,\n");
    assert_eq!(desk.last("predict --checkpoint old new.csv --device cpu")["class"], "oak");
    let tested = desk.last("evaluate --checkpoint old plants.csv --held-out --device cpu");
    assert_eq!((&tested["samples"], &tested["accuracy"]), (&json!(18), &json!(1.0)));
    assert_eq!(desk.last("train --resume --out old --data plants.csv")["steps"], 40);
}
