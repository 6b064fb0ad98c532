//! From a model file's TOML to layers, with errors that name the line.

use std::collections::BTreeMap;
use std::fmt::{Debug, Display};

use tare_core::{Error, Padding, Result, ensure, error};
use toml::de::{DeTable, DeValue};

use super::architecture::Design;
use super::residual::Residual;
use crate::data::check_shape;
use crate::{self as nn, Module, Sequential, output_shape};

const TYPES: &str = "conv2d, linear, max_pool2d, avg_pool2d, global_avg_pool2d, batch_norm, layer_norm, group_norm, \
    dropout, flatten, relu, leaky_relu, gelu, silu, tanh, sigmoid, residual";

/// What a value must be, in words, and how to read it.
type Kind<T> = (&'static str, fn(&DeValue) -> Option<T>);

const COUNT: Kind<usize> = ("a whole number above 0", |value| whole(value).filter(|&count| count > 0));
const SHAPE: Kind<Vec<usize>> = ("a list of whole numbers above 0, such as [1, 28, 28]", |value| list(value, COUNT.1));
const SIZE: Kind<[usize; 2]> = ("a whole number above 0, or [height, width]", |value| pair(value, COUNT.1));
const MARGIN: Kind<[usize; 2]> = ("a whole number, or [height, width]", |value| pair(value, whole));
const PADDING: Kind<Padding> = ("a whole number, [height, width] or \"same\"", |value| match value.as_str() {
    Some("same") => Some(Padding::Same),
    Some("valid") => Some(0.into()),
    _ => MARGIN.1(value).map(Padding::Each),
});
const FLAG: Kind<bool> = ("true or false", |value| value.as_bool());
const TEXT: Kind<String> = ("text in quotes", |value| value.as_str().map(Into::into));
const NUMBER: Kind<f32> = ("a number", number);
const POSITIVE: Kind<f32> = ("a number above 0", |value| number(value).filter(|&number| number > 0.0));
const SHARE: Kind<f32> = ("a number from 0 to 1", |value| number(value).filter(|share| (0.0..=1.0).contains(share)));
const MEANS: Kind<Vec<f32>> = ("a list of numbers, one per channel", |value| list(value, number));
const SPREADS: Kind<Vec<f32>> = ("a list of numbers above 0, one per channel", |value| list(value, POSITIVE.1));

fn whole(value: &DeValue) -> Option<usize> {
    value.as_integer().and_then(|integer| usize::from_str_radix(integer.as_str(), integer.radix()).ok())
}

fn number(value: &DeValue) -> Option<f32> {
    let integer = value.as_integer().and_then(|integer| i64::from_str_radix(integer.as_str(), integer.radix()).ok());
    let number = integer.map(|integer| integer as f32).or_else(|| value.as_float()?.as_str().parse().ok());
    number.filter(|number| number.is_finite())
}

fn list<T>(value: &DeValue, read: fn(&DeValue) -> Option<T>) -> Option<Vec<T>> {
    value.as_array().filter(|items| !items.is_empty())?.iter().map(|item| read(item.get_ref())).collect()
}

fn pair(value: &DeValue, read: fn(&DeValue) -> Option<usize>) -> Option<[usize; 2]> {
    read(value).map(|size| [size; 2]).or_else(|| list(value, read)?.try_into().ok())
}

/// An error in the line that holds the byte at `offset`.
fn at(source: &str, offset: usize, message: impl Display) -> Error {
    error!(Data, "{}: {message}", line(source, offset))
}

fn line(source: &str, offset: usize) -> String {
    format!("line {}", 1 + source.bytes().take(offset).filter(|&byte| byte == b'\n').count())
}

/// A table that is being read. The keys asked for are the known ones.
struct Fields<'a> {
    source: &'a str,
    table: &'a DeTable<'a>,
    start: usize,
    known: Vec<&'static str>,
    missing: Option<Error>,
    /// What each key has come to, be it written or not.
    settings: BTreeMap<&'static str, String>,
}

impl<'a> Fields<'a> {
    fn new(source: &'a str, table: &'a DeTable<'a>, start: usize) -> Self {
        Self { source, table, start, known: Vec::new(), missing: None, settings: BTreeMap::new() }
    }

    /// An error where the value of `key` is, or else where the table begins.
    fn fault(&self, key: &str, message: impl Display) -> Error {
        at(self.source, self.table.get(key).map_or(self.start, |value| value.span().start), message)
    }

    fn settle<T: Debug>(&mut self, key: &'static str, value: T) -> T {
        self.settings.insert(key, format!("{value:?}"));
        value
    }

    fn optional<T>(&mut self, key: &'static str, (wanted, read): Kind<T>) -> Result<Option<T>> {
        self.known.push(key);
        let Some(value) = self.table.get(key) else { return Ok(None) };
        let refusal = || self.fault(key, format!("{key} must be {wanted}, not {:.80}", &self.source[value.span()]));
        read(value.get_ref()).map(Some).ok_or_else(refusal)
    }

    fn or<T: Debug>(&mut self, key: &'static str, kind: Kind<T>, default: T) -> Result<T> {
        self.optional(key, kind).map(|value| self.settle(key, value.unwrap_or(default)))
    }

    /// A missing key is reported by `check_keys`, after any unknown one, which is likely to be the same key misspelt.
    fn required<T: Debug + Default>(&mut self, key: &'static str, kind: Kind<T>) -> Result<T> {
        if self.missing.is_none() && !self.table.contains_key(key) {
            self.missing = Some(self.fault(key, format!("{key} is missing: give {}", kind.0)));
        }
        self.or(key, kind, T::default())
    }

    fn check_keys(&self, owner: &str) -> Result<()> {
        if let Some(key) = self.table.keys().find(|key| !self.known.contains(&key.get_ref().as_ref())) {
            let message = format!("unknown key '{:.80}': {owner} takes {}", key.get_ref(), self.known.join(", "));
            return Err(at(self.source, key.span().start, message));
        }
        self.missing.clone().map_or(Ok(()), Err)
    }

    /// The layers that `key` lists, which turn samples of `shape` into what it is afterwards. If the last is linear, it
    /// has `outputs`. Each takes its input's width from a trace of the one before, which also finds mistakes of shape.
    fn chain(
        &mut self,
        key: &'static str,
        shape: &mut Vec<usize>,
        outputs: Option<usize>,
        ends_model: bool,
    ) -> Result<Sequential> {
        let example = "[{ type = \"flatten\" }, { type = \"linear\", out_features = 10 }]";
        let refusal = format!("{key} must be a list such as {example}");
        let items = self.table.get(key).and_then(|list| list.get_ref().as_array()).filter(|items| !items.is_empty());
        let items = items.ok_or_else(|| self.fault(key, &refusal))?;
        let mut chain = Sequential::new();
        for (place, item) in items.iter().enumerate() {
            let start = item.span().start;
            let table = item.get_ref().as_table().ok_or_else(|| at(self.source, start, &refusal))?;
            let is_last = place + 1 == items.len();
            let mut fields = Fields::new(self.source, table, start);
            let layer = layer(&mut fields, shape, outputs.filter(|_| is_last))?;
            let locate = |error: Error| error.context(format!("{}: layer {place}", line(self.source, start)));
            *shape = output_shape(&*layer, shape).map_err(locate)?;
            if is_last && ends_model {
                check_flat(shape).map_err(locate)?;
            }
            chain = chain.push(layer);
            let settings = fields.settings.iter().map(|(key, value)| format!("{key} = ({value}) "));
            self.settings.entry(key).or_default().extend(settings.chain(["; ".into()]));
        }
        Ok(chain)
    }
}

fn check_flat(output: &[usize]) -> Result<()> {
    let lens: String = output.iter().map(|len| format!(", {len}")).collect();
    let advice = "put a flatten or a global_avg_pool2d before the linear layers";
    ensure!(output.len() == 1, Shape, "it gives [N{lens}], but a model must give [N, outputs]: {advice}");
    Ok(())
}

/// What a model file says, and its layers. If the last is linear, it has `outputs` in place of its own width.
pub(super) fn assemble(source: &str, outputs: Option<usize>) -> Result<(Design, Sequential)> {
    let table = DeTable::parse(source);
    let table = table.map_err(|error| at(source, error.span().unwrap_or(0..0).start, error.message()))?;
    let mut fields = Fields::new(source, table.get_ref(), 0);
    let input = fields.required("input", SHAPE)?;
    let mean = fields.optional("mean", MEANS)?;
    let std = fields.optional("std", SPREADS)?;
    fields.known.push("layers");
    fields.check_keys("a model file")?;
    check_shape(&input).map_err(|error| fields.fault("input", error))?;
    let channels = input[0];
    let per_channel = |key: &str, values: Option<Vec<f32>>, default| {
        let count = values.as_ref().map_or(channels, Vec::len);
        let refusal = || fields.fault(key, format!("{key} has {count} values, but the input has {channels} channels"));
        (count == channels).then(|| values.unwrap_or_else(|| vec![default; channels])).ok_or_else(refusal)
    };
    let normalization = match (mean, std) {
        (None, None) => None,
        (mean, std) => Some([per_channel("mean", mean, 0.0)?, per_channel("std", std, 1.0)?]),
    };
    let mut shape = input.clone();
    let layers = fields.chain("layers", &mut shape, outputs, true)?;
    Ok((Design { input, normalization, settings: fields.settings.into_values().collect(), outputs: shape[0] }, layers))
}

/// The layer that `fields` describe, for samples of `shape`.
fn layer(fields: &mut Fields, shape: &[usize], outputs: Option<usize>) -> Result<Box<dyn Module>> {
    let channels = shape[0];
    let width = shape[shape.len() - 1];
    let eps = |fields: &mut Fields| fields.or("eps", POSITIVE, 1e-5);
    let kind = fields.optional("type", TEXT)?;
    let kind = kind.ok_or_else(|| fields.fault("type", format!("a layer needs a type: one of {TYPES}")))?;
    let layer: Box<dyn Module> = match fields.settle("type", kind.as_str()) {
        "conv2d" => Box::new(
            nn::Conv2d::new(channels, fields.required("out_channels", COUNT)?, fields.required("kernel_size", SIZE)?)
                .stride(fields.or("stride", SIZE, [1; 2])?)
                .padding(fields.or("padding", PADDING, 0.into())?)
                .dilation(fields.or("dilation", SIZE, [1; 2])?)
                .groups(fields.or("groups", COUNT, 1)?)
                .bias(fields.or("bias", FLAG, true)?),
        ),
        "linear" => {
            let written = fields.required("out_features", COUNT)?;
            let outputs = fields.settle("out_features", outputs.unwrap_or(written));
            Box::new(nn::Linear::new(width, outputs).bias(fields.or("bias", FLAG, true)?))
        }
        "max_pool2d" | "avg_pool2d" => {
            let size = fields.required("kernel_size", SIZE)?;
            let stride = fields.or("stride", SIZE, size)?;
            let padding = fields.or("padding", MARGIN, [0; 2])?;
            match kind == "max_pool2d" {
                true => Box::new(nn::MaxPool2d::new(size).stride(stride).padding(padding)),
                false => Box::new(nn::AvgPool2d::new(size).stride(stride).padding(padding)),
            }
        }
        "global_avg_pool2d" => Box::new(nn::GlobalAvgPool2d),
        "batch_norm" => {
            Box::new(nn::BatchNorm::new(channels).eps(eps(fields)?).momentum(fields.or("momentum", SHARE, 0.1)?))
        }
        "layer_norm" => Box::new(nn::LayerNorm::new([width]).eps(eps(fields)?)),
        "group_norm" => Box::new(nn::GroupNorm::new(fields.required("num_groups", COUNT)?, channels).eps(eps(fields)?)),
        "residual" => Box::new(residual(fields, shape)?),
        "dropout" => Box::new(nn::Dropout::new(fields.or("p", SHARE, 0.5)?)),
        "flatten" => Box::new(nn::Flatten),
        "relu" => Box::new(nn::Relu),
        "leaky_relu" => Box::new(nn::LeakyRelu::new(fields.or("negative_slope", NUMBER, 0.01)?)),
        "gelu" => Box::new(nn::Gelu),
        "silu" => Box::new(nn::Silu),
        "tanh" => Box::new(nn::Tanh),
        "sigmoid" => Box::new(nn::Sigmoid),
        _ => return Err(fields.fault("type", format!("unknown layer type '{kind:.80}': the types are {TYPES}"))),
    };
    fields.check_keys(&kind).map(|()| layer)
}

fn residual(fields: &mut Fields, shape: &[usize]) -> Result<Residual> {
    fields.known.extend(["layers", "shortcut"]);
    fields.check_keys("residual")?;
    let has_shortcut = fields.table.contains_key("shortcut");
    let mut named =
        |key| fields.chain(key, &mut shape.to_vec(), None, false).map(|chain| Sequential::new().push_named(key, chain));
    let body = named("layers")?;
    Ok(Residual { body, shortcut: if has_shortcut { named("shortcut")? } else { Sequential::new() }, relu: false })
}
