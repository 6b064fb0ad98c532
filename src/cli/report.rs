//! report.html: one file, with no script and nothing to fetch.

use std::collections::BTreeMap;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};
use serde_json::json;
use tare::{DType, Dataset, Epoch, Metrics, Result, Trained};
use tare_nn::data::{Split, test_split};
use tare_nn::files::write_atomically;

use super::chart::{curves, escape, figures, table};
use super::memory;
use super::output::{duration, percent};
use super::predict::{class_name, softmax};
use super::recipe::Recipe;

const MATRIX_CLASSES: usize = 24;
const MISTAKES: usize = 24;

pub fn write_page(path: &Path, title: &str, body: &str) -> Result<()> {
    let (title, style) = (escape(title), include_str!("page.css"));
    let page = format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n\
         <title>{title}</title>\n<style>\n{style}</style>\n<h1>{title}</h1>\n{body}</html>\n"
    );
    write_atomically(path, |file| file.write_all(page.as_bytes()))
}

/// What the model made of one test sample.
struct Answer {
    index: usize,
    label: usize,
    guess: usize,
    confidence: f32,
    /// How far the guess's logit is above the label's.
    margin: f32,
}

pub fn counts(data: &Dataset) -> String {
    format!("{} training and {} test samples in {} classes", data.train_len(), data.test_len(), data.classes().len())
}

/// The body of a run's page.
pub fn run(trained: &Trained, data: &Dataset, recipe: &Recipe) -> Result<String> {
    let history = trained.history();
    let mut page = figures(&[
        ("test accuracy", trained.test.and_then(|test| test.accuracy).map(percent)),
        ("training loss", history.last().map(|epoch| format!("{:.4}", epoch.train.loss))),
        ("steps", Some(trained.steps().to_string())),
        ("of training", Some(duration(history.iter().map(|epoch| epoch.seconds).sum()))),
        ("peak memory", Some(tare::Bytes(trained.report.peak_bytes).to_string())),
    ]);
    page += &format!("<p>{}.</p>\n", counts(data));
    page +=
        if trained.interrupted { "<p>The run was interrupted, so its last weights were not tested.</p>" } else { "" };
    page += &learning(history);
    if let (Some(split), Some(outputs)) = (test_split(data), &trained.test_outputs) {
        let labels = split.targets().map(|targets| targets.ids()).transpose()?.unwrap_or_default();
        let logits = outputs.to_vec()?;
        let answers =
            logits.chunks(logits.len() / split.len()).zip(labels).enumerate().map(|(index, (logits, label))| {
                let guess = (0..logits.len()).rev().max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0);
                let (label, confidence) = (label as usize, softmax(logits)[guess]);
                Answer { index, label, guess, confidence, margin: logits[guess] - logits[label] }
            });
        let answers: Vec<_> = answers.collect();
        page += &(confusion(&answers, data.classes()) + &mistakes(answers, split, data.classes()));
    }
    let options = json!(recipe);
    let options = options
        .as_object()
        .into_iter()
        .flatten()
        .filter(|&(_, value)| ![json!(null), json!(false), json!([])].contains(value));
    let options = options.map(|(name, value)| {
        vec![format!("--{}", name.replace('_', "-")), value.to_string().replace(['"', '[', ']'], "")]
    });
    Ok(page + &memory::section(&trained.report) + "<h2>Options</h2>" + &table("option,value", options))
}

fn learning(history: &[Epoch]) -> String {
    let chart = |title, unit, value: fn(&Metrics) -> Option<f64>| {
        let train = history.iter().filter_map(|epoch| Some((epoch.number, value(&epoch.train)?)));
        let test = history.iter().filter_map(|epoch| Some((epoch.number, value(epoch.test.as_ref()?)?)));
        curves(title, unit, &[("training", train.collect()), ("test", test.collect())])
    };
    let loss = chart("Loss", "", |metrics| Some(metrics.loss));
    let accuracy = chart("Accuracy", "%", |metrics| metrics.accuracy.map(|share| 100.0 * share));
    if history.is_empty() {
        String::new()
    } else {
        format!("<h2>Learning</h2><div class=pair>{loss}{accuracy}</div>\n")
    }
}

fn confusion(answers: &[Answer], classes: &[String]) -> String {
    let (mut counts, mut totals, mut errors) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
    for &Answer { label, guess, .. } in answers {
        *counts.entry((label, guess)).or_insert(0usize) += 1;
        *totals.entry(label).or_insert(0usize) += 1;
        [label, guess].into_iter().for_each(|class| *errors.entry(class).or_insert(0) += usize::from(label != guess));
    }
    let mut shown: Vec<_> = errors.keys().copied().collect();
    shown.sort_by_key(|class| std::cmp::Reverse(errors[class]));
    shown.truncate(MATRIX_CLASSES);
    shown.sort();
    let name = |class: usize| escape(&class_name(classes, class));
    let style = if shown.iter().any(|&class| name(class).len() > 3) { "long" } else { "short" };
    let mut matrix = String::from("<thead><tr><th>");
    matrix.extend(shown.iter().map(|&class| format!("<th><span class={style} title='{0}'>{0}</span>", name(class))));
    matrix += "<th>right</thead>\n";
    for (&label, &total) in shown.iter().filter_map(|label| totals.get_key_value(label)) {
        let count = |guess| counts.get(&(label, guess)).copied().unwrap_or(0);
        matrix += &format!("<tr><th title='{0}'>{0}", name(label));
        for &guess in &shown {
            // The root lets rare mistakes show.
            let (strength, colour) =
                ((count(guess) as f64 / total as f64).sqrt(), if guess == label { "63,157,107" } else { "220,60,70" });
            matrix += &match count(guess) {
                0 => "<td>".into(),
                count => format!("<td style='background:rgba({colour},{:.2})'>{count}", 0.7 * strength),
            };
        }
        matrix += &format!("<th>{}\n", percent(count(label) as f64 / total as f64));
    }
    let mut page = format!(
        "<h2>Confusion matrix</h2><p>A row is the true class, and a column the model's answer.</p><div class=wide><table class=matrix>{matrix}</table></div>\n"
    );
    if errors.len() > shown.len() {
        let mut pairs: Vec<_> = counts.into_iter().filter(|((label, guess), _)| label != guess).collect();
        pairs.sort_by_key(|&(_, count)| std::cmp::Reverse(count));
        let row = |&((label, guess), count): &(_, usize)| {
            vec![class_name(classes, label), class_name(classes, guess), count.to_string()]
        };
        page += &format!("<p>Of {} classes, these {} are in the most mistakes.</p>", errors.len(), shown.len());
        page += &("<h3>The commonest mistakes</h3>".to_owned()
            + &table("true class,answer,samples", pairs.iter().take(15).map(row)));
    }
    page
}

fn mistakes(mut answers: Vec<Answer>, split: &Split, classes: &[String]) -> String {
    answers.retain(|answer| answer.guess != answer.label);
    answers.sort_by(|a, b| b.margin.total_cmp(&a.margin));
    let figure = |answer: &Answer| {
        let [label, guess] = [answer.label, answer.guess].map(|class| escape(&class_name(classes, class)));
        let (picture, name) = (picture(split, answer.index).unwrap_or_default(), split.name(answer.index));
        let file = escape(name.rsplit(['/', '\\']).next().unwrap_or_default());
        let caption = format!(
            "<b>{label}</b>, taken for <b>{guess}</b><small>{:.0}% sure<br>{file}</small>",
            100.0 * answer.confidence
        );
        format!("<figure title='{}'>{picture}<figcaption>{caption}</figcaption></figure>\n", escape(&name))
    };
    let figures: String = answers.iter().take(MISTAKES).map(figure).collect();
    let counts = format!("{} of {} test samples are wrong.", answers.len(), split.len());
    format!("<h2>Worst mistakes</h2><p>{counts}</p><div class=mistakes>{figures}</div>\n")
}

/// The sample as the model saw it, if it is an image that can still be read.
fn picture(split: &Split, index: usize) -> Option<String> {
    let inputs = split.inputs();
    let &[channels, height, width] = inputs.shape() else { return None };
    let mut bytes = vec![0; inputs.sample_bytes()];
    inputs.fill(&[index as u32], &mut bytes).ok()?;
    if inputs.dtype() == DType::F32 {
        let values = bytes.as_chunks().0.iter().map(|&value| f32::from_ne_bytes(value));
        let (low, high) = values.clone().fold((0f32, 0f32), |(low, high), value| (low.min(value), high.max(value)));
        bytes = values.map(|value| (255.0 * (value - low) / (high - low)) as u8).collect();
    }
    let (shown, colour) = if channels >= 3 { (3, ExtendedColorType::Rgb8) } else { (1, ExtendedColorType::L8) };
    let pixels: Vec<_> = (0..height * width * shown).map(|at| bytes[at / shown * channels + at % shown]).collect();
    let mut png = Vec::new();
    PngEncoder::new(&mut png).write_image(&pixels, width as u32, height as u32, colour).ok()?;
    let style = if width < 64 { "coarse" } else { "fine" };
    Some(format!("<img class={style} alt='' src='data:image/png;base64,{}'>", BASE64_STANDARD.encode(png)))
}
