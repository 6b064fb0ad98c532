//! Each command's output and exit status.

use std::process::Stdio;

use serde_json::{Value, json};

use crate::{Desk, TINY, TRAIN, assert_mentions, json_lines};

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

#[test]
fn a_plan_adds_up_for_each_batch_size_and_needs_no_card() {
    let desk = Desk::new();
    for model in ["mlp", "lenet", "cnn5", "resnet18"] {
        let plans = desk.lines(&format!("plan --model {model} --batch-size 20,100 --device cuda:99"));
        assert_eq!(plans.iter().map(|plan| number(&plan["batch_size"])).collect::<Vec<_>>(), [20, 100]);
        for plan in plans {
            let rows = ["layers", "other"].into_iter().flat_map(|list| plan[list].as_array().unwrap());
            let sizes = rows.flat_map(|row| row.as_object().unwrap()).filter(|(key, _)| key.ends_with("bytes"));
            assert_eq!(sizes.map(|(_, size)| number(size)).sum::<u64>(), number(&plan["peak_bytes"]), "{model}");
            assert_eq!(plan["micro_batch_size"], plan["batch_size"]);
            let keys = "name output_shape parameter_bytes gradient_bytes optimizer_bytes activation_bytes \
                        workspace_bytes saved_for_backward";
            assert!(keys.split(' ').all(|key| !plan["layers"][0][key].is_null()), "{}", plan["layers"][0]);
        }
    }
    let (table, _) = desk.expect(0, "plan --batch-size 20,100 --device cuda --html plan.html");
    assert_mentions(&table, &["batch 20", "batch 100", "conv2d", "Predicted peak"]);
    assert_mentions(&desk.text("plan.html"), &["batch size 20", "batch size 100", "<svg", "peak: ", "Predicted peak"]);
}

#[test]
fn plans_are_what_bench_and_train_measure() {
    let desk = Desk::new();
    let options = "--model tiny.toml --batch-size 8 --device cpu --threads 2";
    let (plan, bench) = (desk.last(&format!("plan {options}")), desk.last(&format!("bench {options}")));
    assert_eq!([&bench["predicted_peak_bytes"], &bench["measured_peak_bytes"]], [&plan["peak_bytes"]; 2]);
    assert!(bench["step_ms"].as_f64() > Some(0.0) && bench["first_step_s"].as_f64() > Some(0.0));

    let options = format!("{TRAIN} --augment flip,crop --clip-grad-norm 1 --label-smoothing 0.1 --optimizer adamw");
    let (plan, run) = (desk.last(&options.replacen("train", "plan", 1)), desk.last(&options));
    assert_eq!([&run["predicted_peak_bytes"], &run["measured_peak_bytes"]], [&plan["peak_bytes"]; 2]);
    assert_eq!(run["allocations_after_first_step"], 0);
}

#[test]
fn a_budget_is_met_or_refused_and_the_largest_batch_is_told() {
    let desk = Desk::new();
    let plan = desk.last("plan --model cnn5 --device cuda --memory-budget 96MiB");
    assert!(number(&plan["peak_bytes"]) <= 96 << 20 && number(&plan["micro_batch_size"]) < 100);
    assert!(number(&plan["largest_batch_size"]) > 0);
    desk.refuses(1, &format!("{TRAIN} --memory-budget 1KiB --out small"), &["budget"]);
    assert!(!desk.path("small").exists());
    desk.refuses(1, "bench --device cpu --batch-size 4000000000000", &["4000000000000"]);
}

#[test]
fn a_run_learns_and_its_model_predicts_alone() {
    let desk = Desk::new();
    let lines = desk.lines(&format!("{TRAIN} --lr 0.02"));
    let (run, epochs) = lines.split_last().unwrap();
    assert_eq!(
        (&run["steps"], &run["train_samples"], &run["classes"]),
        (&json!(30), &json!(45), &json!(["0", "1", "2"]))
    );
    assert_eq!(run["test_accuracy"], 1.0);
    assert!(run["train_loss"].as_f64() < epochs[0]["train_loss"].as_f64());
    assert_eq!(json_lines(&desk.text("runs/tiny-1/metrics.jsonl")), epochs);

    desk.write("alone.safetensors", desk.read("runs/tiny-1/model.safetensors"));
    std::fs::remove_file(desk.path("tiny.toml")).unwrap();
    let answers = desk.lines("predict --checkpoint alone.safetensors test.csv --device cpu --batch-size 5");
    assert_eq!(answers.len(), 12);
    let mut loss = 0.0;
    for (sample, answer) in answers.iter().enumerate() {
        let list = |key: &str| serde_json::from_value::<Vec<f64>>(answer[key].clone()).unwrap();
        let total: f64 = list("logits").iter().map(|logit| logit.exp()).sum();
        assert!(
            list("logits").iter().zip(list("probabilities")).all(|(logit, p)| (logit.exp() / total - p).abs() < 1e-5)
        );
        assert_eq!(answer["class"], (sample % 3).to_string());
        assert_mentions(answer["input"].as_str().unwrap(), &["test.csv"]);
        loss -= list("probabilities")[sample % 3].ln() / 12.0;
    }
    assert!((loss - epochs[4]["test_loss"].as_f64().unwrap()).abs() < 1e-5, "prediction preprocesses as training does");
    let (table, _) = desk.expect(0, "predict --checkpoint runs/tiny-1 test.csv --device cpu");
    assert!(table.starts_with("input") && table.lines().count() == 13, "{table}");

    desk.expect(0, "export --checkpoint alone.safetensors --onnx model.onnx");
    assert_mentions(&String::from_utf8_lossy(&desk.read("model.onnx")), &["BatchNormalization", "6.weight", "logits"]);
    desk.refuses(1, "predict --checkpoint runs/tiny-1/resume.safetensors test.csv", &["model.safetensors"]);
    desk.refuses(2, "export --checkpoint alone.safetensors --onnx ./alone.safetensors", &["checkpoint itself"]);
}

#[test]
fn balanced_weights_give_the_mean_of_the_classes_losses() {
    let desk = Desk::new();
    let rows = desk.text("rows.csv");
    let is_kept = |&(line, _): &(usize, &str)| line < 7 || line % 3 == 1;
    desk.write(
        "few.csv",
        rows.lines().enumerate().filter(is_kept).map(|(_, row)| format!("{row}\n")).collect::<String>(),
    );
    let train = TRAIN.replace("rows.csv", "few.csv").replace("test.csv", "few.csv");
    let lines = desk.lines(&format!("{train} --class-weights balanced --epochs 1 --out run"));
    let answers = desk.lines("predict --checkpoint run few.csv --device cpu");
    let mut losses = [vec![], vec![], vec![]];
    for (row, answer) in desk.text("few.csv").lines().skip(1).zip(answers) {
        let class: usize = row[..1].parse().unwrap();
        losses[class].push(-answer["probabilities"][class].as_f64().unwrap().ln());
    }
    assert_eq!(losses.each_ref().map(Vec::len), [15, 2, 2]);
    let mean = losses.iter().map(|class| class.iter().sum::<f64>() / class.len() as f64).sum::<f64>() / 3.0;
    assert!((mean - lines[0]["test_loss"].as_f64().unwrap()).abs() < 1e-5, "{mean} {}", lines[0]);
}

#[test]
fn warmup_and_nesterov_change_the_steps() {
    let desk = Desk::new();
    let train = format!("{TRAIN} --optimizer sgd --momentum 0.5 --lr 0.1 --epochs 2");
    let rates = desk.lines(&format!("{train} --warmup 10 --out warm"));
    let rate = |epoch: usize| rates[epoch]["learning_rate"].as_f64().unwrap();
    assert!((rate(0) - 0.06).abs() < 1e-9 && (rate(1) - 0.1).abs() < 1e-9, "{rates:?}");
    // The first step of Nesterov's method is the plain one times 1 + momentum.
    desk.expect(0, &format!("{train} --nesterov --steps 1 --out ahead"));
    desk.expect(0, &format!("{} --steps 1 --out plain", train.replace("0.1", "0.15")));
    let weights = |run: &str| {
        tare::Model::open(desk.path(run).join("model.safetensors")).unwrap().parameters()[0].to_vec().unwrap()
    };
    assert!(weights("ahead").iter().zip(weights("plain")).all(|(ahead, plain)| (ahead - plain).abs() < 1e-6));
}

#[test]
fn the_first_command_needs_nothing() {
    let (results, notes) = Desk::new().expect(0, "train --steps 2 --batch-size 20 --device cpu --precision bf16");
    assert_mentions(&results, &["Test accuracy", "after 2 steps", "Measured peak", "lenet-1"]);
    assert_mentions(&notes, &["bundled MNIST sample", "10000 training", "The CPU works in f32"]);
    assert!(!notes.contains(['\r', '\x1b']), "{notes}");
}

#[test]
fn a_wrong_call_exits_with_2() {
    let desk = Desk::new();
    for (call, cause) in [
        ("", "Usage"),
        ("train --batch-size 0", "--batch-size"),
        ("plan --batch-size 20,x", "--batch-size"),
        ("plan --device gpu", "cuda:N"),
        ("plan --model lenett", "lenet, cnn5"),
        ("plan --memory-budget lots", "128MiB"),
        ("plan --freeze nothing", "0, 3, 7, 9"),
        ("plan --freeze body,9", "nothing to train"),
        ("bench --momentum 1", "--momentum"),
        ("train --lr -1", "--lr"),
        ("train --lr nan", "--lr"),
        ("train --threads 0", "--threads"),
        ("train --momentum 0.9", "sgd"),
        ("train --nesterov", "--momentum"),
        ("train --class-weights 1,2", "balanced"),
        ("train --augment rotate", "flip, crop"),
        ("train --resume", "--out"),
        ("train --download --data rows.csv", "--data"),
        ("predict rows.csv", "--checkpoint"),
    ] {
        desk.refuses(2, call, &[cause]);
    }
    assert!(!desk.path("runs").exists());
}

#[test]
fn mistakes_are_errors_before_any_work() {
    let desk = Desk::new();
    desk.write("wide.toml", TINY.replace("kernel_size = 2", "kernel_size = 7"));
    desk.refuses(1, "train --model wide.toml", &["wide.toml: line 8: layer 3", "[7, 7]", "4, 6, 6]"]);
    desk.write("narrow.toml", TINY.replace("out_features = 3", "out_features = 2"));
    desk.refuses(1, "train --model narrow.toml --data rows.csv --device cpu --out run", &["label", "2", "rows.csv"]);
    desk.refuses(1, "train --data nowhere --device cpu --out run", &["nowhere"]);
    desk.write("bare.toml", "input = [4]\nlayers = [{ type = 'relu' }]");
    desk.refuses(1, "plan --model bare.toml", &["bare.toml", "no layer has weights"]);
    desk.refuses(1, "plan --model absent.toml", &["absent.toml"]);
    desk.refuses(1, "predict --checkpoint rows.csv test.csv", &["rows.csv", "safetensors"]);
    for command in ["train --out run", "bench"] {
        assert_eq!(desk.refuses(1, &format!("{command} --device cuda:99"), &["error"]).lines().count(), 1);
    }
    assert!(!desk.path("run").exists());
}

#[test]
fn doctor_and_auto_say_why_there_is_no_card() {
    let desk = Desk::new();
    let hidden = |call: &str| desk.command(call).env("CUDA_VISIBLE_DEVICES", "").output().unwrap();
    assert_mentions(&String::from_utf8_lossy(&hidden("plan").stderr), &["Using the CPU: "]);
    let doctor = hidden("doctor --json");
    let checks = json_lines(&String::from_utf8_lossy(&doctor.stdout));
    let found = |name: &str| checks.iter().find(|check| check["name"] == name).unwrap()["found"].clone();
    assert!(doctor.status.success() && found("CPU") == true && found("GPU") == false);
    assert_mentions(&desk.expect(0, "doctor").0, &["threads", "cuBLAS", "NVRTC"]);
}

#[test]
fn a_closed_pipe_is_no_failure_and_loses_no_run() {
    let desk = Desk::new();
    for call in [&format!("{TRAIN} --json --out run"), "plan", "doctor", "predict --checkpoint run test.csv", "--help"]
    {
        let closed = || Stdio::from(std::io::pipe().unwrap().1);
        assert_eq!(desk.command(call).stdout(closed()).stderr(closed()).status().unwrap().code(), Some(0), "{call}");
    }
}

#[cfg(unix)]
#[test]
fn names_stay_text_and_damaged_images_are_skipped_only_on_request() {
    let desk = Desk::new();
    let classes = ["<script>alert(1)", "a' onload='x\" &amp;\x1b[2J", "花"];
    for (split, class, file) in
        ["train", "val"].into_iter().flat_map(|split| classes.map(|class| (split, class, "<img src=x>")))
    {
        // Every image is the same, so some answers are wrong.
        desk.write(&format!("photos/{split}/{class}/{file}.bmp"), crate::bitmap(128));
    }
    desk.write("photos/train/花/cut.bmp", &crate::bitmap(128)[..40]);
    let call = "train --model lenet --data photos --epochs 1 --device cpu --out run";
    desk.refuses(1, call, &["cut.bmp", "--skip-damaged"]);
    assert_eq!(desk.last(&format!("{call} --skip-damaged"))["classes"], json!(classes));
    let page = desk.text("run/report.html");
    assert_mentions(&page, &["&#60;script&#62;", "&#60;img src=x&#62;", "花", "data:image/png", "Confusion matrix"]);
    assert!(["<script", "<img src=x", "' onload", "\x1b", "src='http", "href="].iter().all(|raw| !page.contains(raw)));
    let (table, _) = desk.expect(0, "predict --checkpoint run photos/val --device cpu");
    assert!(table.lines().count() == 4 && !table.contains('\x1b'), "{table}");
    assert_eq!(desk.last("predict --checkpoint run photos/val --device cpu")["logits"].as_array().unwrap().len(), 3);
}

#[cfg(target_os = "linux")]
#[test]
fn the_resident_peak_of_bench_is_within_32_mib_of_its_plan() {
    // Large enough that memory outside the plan would show, and with little arithmetic.
    let desk = Desk::new();
    let layers = r#"[{ type = "conv2d", out_channels = 16, kernel_size = 1 }, { type = "relu" },
        { type = "global_avg_pool2d" }, { type = "linear", out_features = 10 }]"#;
    desk.write("large.toml", format!("input = [3, 128, 128]\nlayers = {layers}"));
    let call = "bench --model large.toml --batch-size 50 --device cpu --threads 2 --json";
    let mut bench = desk.command(call).stdout(Stdio::piped()).spawn().unwrap();
    let mut resident = 0;
    while bench.try_wait().unwrap().is_none() {
        let status = std::fs::read_to_string(format!("/proc/{}/status", bench.id())).unwrap_or_default();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.strip_suffix("kB")?.trim().parse().ok());
        resident = resident.max(1024 * peak.unwrap_or(0u64));
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    let line: Value = serde_json::from_slice(&bench.wait_with_output().unwrap().stdout).unwrap();
    let planned = number(&line["predicted_peak_bytes"]);
    assert!(planned > 64 << 20 && resident.abs_diff(planned) < 32 << 20, "{resident} resident, {planned} planned");
}
