//! report.html: one file, with no script and nothing to fetch.

use std::cmp::Reverse;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder};
use serde_json::json;
use tare::{Answer, ClassScore, Dataset, Epoch, Evaluation, Metrics, Result, Tensor, Trained};
use tare_nn::files::write_atomically;

use super::chart::{curves, escape, figures, table};
use super::evaluate::{MATRIX_CLASSES, commonest_mistakes, one_answer};
use super::memory;
use super::output::{duration, percent};
use super::recipe::flag;
use super::run::Run;

const MISTAKES: usize = 24;

pub fn write_page(path: &Path, title: &str, body: &str) -> Result<()> {
    let title = escape(title);
    let style = include_str!("page.css");
    let page = format!(
        "<!doctype html>\n<html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>\n\
         <meta http-equiv=Content-Security-Policy content=\"default-src 'none'; img-src data:; style-src 'unsafe-inline'\">\n\
         <title>{title}</title>\n<style>\n{style}</style>\n<h1>{title}</h1>\n{body}</html>\n"
    );
    write_atomically(path, |file| file.write_all(page.as_bytes()))
}

pub fn counts(data: &Dataset) -> String {
    format!("{} training and {} test samples in {} classes", data.train_len(), data.test_len(), data.classes().len())
}

/// The body of a run's page.
pub fn page(run: &Run, trained: &Trained, evaluation: Option<&Evaluation>, summary: &str) -> String {
    let Run { data, recipe, .. } = run;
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
    if let Some(best) = trained.state.best_epoch().filter(|_| recipe.course.keep_best) {
        page += &format!("<p>The model has the weights of epoch {}, the best on the test samples.</p>", best.number);
    }
    page.extend(evaluation.and_then(one_answer).map(|warning| format!("<p><b>{}</b></p>", escape(&warning))));
    page += &reading(data, summary);
    page.extend((!history.is_empty()).then(|| learning(history)));
    page += &evaluation.map(|evaluation| confusion(evaluation) + &mistakes(evaluation)).unwrap_or_default();
    let mut options = recipe.by_name();
    options.retain(|_, value| ![json!(null), json!(false), json!([])].contains(value));
    let options = options.iter().map(|(name, value)| vec![flag(name), value.to_string().replace(['"', '[', ']'], "")]);
    page + &memory::section(&trained.report) + "<h2>Options</h2>" + &table("option,value", options)
}

fn learning(history: &[Epoch]) -> String {
    let chart = |title, unit, value: fn(&Metrics) -> Option<f64>| {
        let train = history.iter().filter_map(|epoch| Some((epoch.number, value(&epoch.train)?)));
        let test = history.iter().filter_map(|epoch| Some((epoch.number, value(epoch.test.as_ref()?)?)));
        curves(title, unit, &[("training", train.collect()), ("test", test.collect())])
    };
    let loss = chart("Loss", "", |metrics| Some(metrics.loss));
    let accuracy = chart("Accuracy", "%", |metrics| metrics.accuracy.map(|share| 100.0 * share));
    format!("<h2>Learning</h2><div class=pair>{loss}{accuracy}</div>\n")
}

/// What was understood of the data, and what was decided while reading it.
fn reading(data: &Dataset, summary: &str) -> String {
    let row = |(name, text): (&str, &str)| format!("<dt>{}<dd>{}\n", escape(name), escape(text.trim()));
    let rows: String = summary.lines().filter_map(|line| line.split_once(':')).map(row).collect();
    let item = |note: &String| format!("<li>{}\n", note.lines().map(escape).collect::<Vec<_>>().join("<br>"));
    let notes: String = data.notes().iter().map(item).collect();
    format!("<h2>How the data was read</h2><dl>{rows}</dl><ul>{notes}</ul>\n")
}

fn confusion(evaluation: &Evaluation) -> String {
    let counts = evaluation.confusion();
    let mut shown = evaluation.by_class();
    let all = shown.len();
    shown.sort_by_key(|score| Reverse(score.samples + score.guessed - 2 * score.right));
    shown.truncate(MATRIX_CLASSES);
    shown.sort_by_key(|score| score.class);
    let name = |score: &ClassScore| escape(&evaluation.classes()[score.class]);
    let style = if shown.iter().any(|score| name(score).len() > 3) { "long" } else { "short" };
    let mut matrix = String::from("<thead><tr><th>");
    matrix.extend(shown.iter().map(|score| format!("<th><span class={style} title='{0}'>{0}</span>", name(score))));
    matrix += "<th>right</thead>\n";
    for truth in &shown {
        let Some(accuracy) = truth.accuracy() else { continue };
        matrix += &format!("<tr><th title='{0}'>{0}", name(truth));
        for answer in &shown {
            let Some(&count) = counts.get(&(truth.class, answer.class)) else {
                matrix += "<td>";
                continue;
            };
            // The root lets rare mistakes show.
            let strength = (count as f64 / truth.samples as f64).sqrt();
            let colour = if answer.class == truth.class { "63,157,107" } else { "220,60,70" };
            matrix += &format!("<td style='background:rgba({colour},{:.2})'>{count}", 0.7 * strength);
        }
        matrix += &format!("<th>{}\n", percent(accuracy));
    }
    let mut page = format!(
        "<h2>Confusion matrix</h2><p>A row is the true class, and a column the model's answer.</p>\
         <div class=wide><table class=matrix>{matrix}</table></div>\n"
    );
    if all > shown.len() {
        page += &format!("<p>Of {all} classes, these {} are in the most mistakes.</p>", shown.len());
        page += "<h3>The commonest mistakes</h3>";
        page += &table("true class,answer,samples", commonest_mistakes(evaluation));
    }
    page
}

fn mistakes(evaluation: &Evaluation) -> String {
    let mut wrong: Vec<_> =
        evaluation.answers().iter().enumerate().filter(|(_, answer)| answer.guess != answer.label).collect();
    wrong.sort_by(|(_, a), (_, b)| b.loss.total_cmp(&a.loss));
    let figure = |&(index, answer): &(usize, &Answer)| {
        // An image may have gone since it was tested.
        let (name, input) = evaluation.sample(index).ok()?;
        let [label, guess] = [answer.label, answer.guess].map(|class| escape(&evaluation.classes()[class]));
        let file = escape(name.rsplit(['/', '\\']).next().unwrap_or_default());
        let sure = 100.0 * answer.confidence;
        let caption = format!("<b>{label}</b>, taken for <b>{guess}</b><small>{sure:.0}% sure<br>{file}</small>");
        let picture = picture(&input).unwrap_or_default();
        Some(format!("<figure title='{}'>{picture}<figcaption>{caption}</figcaption></figure>\n", escape(&name)))
    };
    let figures: String = wrong.iter().take(MISTAKES).filter_map(figure).collect();
    let counts = format!("{} of {} test samples are wrong.", wrong.len(), evaluation.answers().len());
    format!("<h2>Worst mistakes</h2><p>{counts}</p><div class=mistakes>{figures}</div>\n")
}

/// A batch of one sample as the model saw it, if it is an image.
fn picture(input: &Tensor) -> Option<String> {
    let &[_, channels, height, width] = input.shape() else { return None };
    let values = input.to_vec().ok()?;
    let low = values.iter().copied().fold(0.0, f32::min);
    let high = values.iter().copied().fold(1.0, f32::max);
    let (shown, colour) = if channels >= 3 { (3, ExtendedColorType::Rgb8) } else { (1, ExtendedColorType::L8) };
    let level =
        |at: usize| (255.0 * (values[at % shown * height * width + at / shown] - low) / (high - low)).round() as u8;
    let pixels: Vec<_> = (0..height * width * shown).map(level).collect();
    let mut png = Vec::new();
    PngEncoder::new(&mut png).write_image(&pixels, width as u32, height as u32, colour).ok()?;
    let style = if width < 64 { "coarse" } else { "fine" };
    Some(format!("<img class={style} alt='' src='data:image/png;base64,{}'>", BASE64_STANDARD.encode(png)))
}
