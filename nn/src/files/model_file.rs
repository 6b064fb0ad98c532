//! Reading a model file's TOML, with errors that name the line.

use tare_core::{ConvOptions, Error, Padding, PoolOptions, Result, error};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::architecture::{Architecture, Layer, Part};
use crate::data::check_shape;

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

/// A table that is being read. The keys asked for are the known ones.
struct Fields<'a> {
    text: &'a Text<'a>,
    table: &'a DeTable<'a>,
    start: usize,
    known: Vec<&'static str>,
    missing: Option<Error>,
}

impl<'a> Fields<'a> {
    fn new(text: &'a Text<'a>, table: &'a DeTable<'a>, start: usize) -> Self {
        Self { text, table, start, known: Vec::new(), missing: None }
    }

    fn take(&mut self, key: &'static str) -> Option<&'a Spanned<DeValue<'a>>> {
        self.known.push(key);
        self.table.get(key)
    }

    fn optional<T>(&mut self, key: &'static str, (wanted, read): Kind<T>) -> Result<Option<T>> {
        let Some(value) = self.take(key) else { return Ok(None) };
        let refusal = || {
            at(
                self.text,
                value.span().start,
                format!("{key} must be {wanted}, not {:.80}", &self.text.source[value.span()]),
            )
        };
        read(value.get_ref()).map(Some).ok_or_else(refusal)
    }

    /// A missing key is reported by `finish`, after any unknown one, which is likely to be the same key misspelt.
    fn required<T: Default>(&mut self, key: &'static str, kind: Kind<T>) -> Result<T> {
        Ok(self.optional(key, kind)?.unwrap_or_else(|| {
            self.missing.get_or_insert(at(self.text, self.start, format!("{key} is missing: give {}", kind.0)));
            T::default()
        }))
    }

    fn finish(self, owner: &str) -> Result<()> {
        if let Some(key) = self.table.keys().find(|key| !self.known.contains(&key.get_ref().as_ref())) {
            let message = format!("unknown key '{:.80}': {owner} takes {}", key.get_ref(), self.known.join(", "));
            return Err(at(self.text, key.span().start, message));
        }
        self.missing.map_or(Ok(()), Err)
    }
}

/// A file's text, and where its lines end.
struct Text<'a> {
    source: &'a str,
    ends: Vec<usize>,
}

fn line(text: &Text, offset: usize) -> usize {
    1 + text.ends.partition_point(|&end| end < offset)
}

fn at(text: &Text, offset: usize, message: impl std::fmt::Display) -> Error {
    error!(Data, "line {}: {message}", line(text, offset))
}

pub(super) fn parse(source: &str) -> Result<Architecture> {
    let text = &Text { source, ends: source.match_indices('\n').map(|(end, _)| end).collect() };
    let table =
        DeTable::parse(source).map_err(|error| at(text, error.span().unwrap_or(0..0).start, error.message()))?;
    let mut fields = Fields::new(text, table.get_ref(), 0);
    let input = fields.required("input", SHAPE)?;
    let mean = fields.optional("mean", MEANS)?;
    let std = fields.optional("std", SPREADS)?;
    let layers = fields.take("layers");
    fields.finish("a model file")?;
    check_shape(&input).map_err(|error| at(text, table.get_ref()["input"].span().start, error))?;
    let per_channel = |key: &str, values: Option<Vec<f32>>| match values {
        Some(values) if values.len() != input[0] => {
            let message = format!("{key} has {} values, but the input has {} channels", values.len(), input[0]);
            Err(at(text, table.get_ref()[key].span().start, message))
        }
        values => Ok(values),
    };
    let parts = parts(text, "layers", layers, 0)?;
    let normalization = match [per_channel("mean", mean)?, per_channel("std", std)?] {
        [None, None] => None,
        [mean, std] => Some([mean.unwrap_or(vec![0.0; input[0]]), std.unwrap_or(vec![1.0; input[0]])]),
    };
    Ok(Architecture { source: source.into(), input, normalization, parts })
}

/// The layers in the list at `key` of the table that begins at `start`.
fn parts(text: &Text, key: &str, list: Option<&Spanned<DeValue>>, start: usize) -> Result<Vec<Part>> {
    let example = "[{ type = \"flatten\" }, { type = \"linear\", out_features = 10 }]";
    let refusal = |offset| at(text, offset, format!("{key} must be a list such as {example}"));
    let items = list.and_then(|list| list.get_ref().as_array()).filter(|items| !items.is_empty());
    let items = items.ok_or_else(|| refusal(list.map_or(start, |list| list.span().start)))?;
    let parts = items.iter().enumerate().map(|(index, item)| {
        let start = item.span().start;
        let table = item.get_ref().as_table().ok_or_else(|| refusal(start))?;
        let layer = layer(Fields::new(text, table, start))?;
        Ok(Part { name: index.to_string(), layer, line: Some(line(text, start)) })
    });
    parts.collect()
}

fn residual(mut fields: Fields) -> Result<Layer> {
    let [body, shortcut] = ["layers", "shortcut"].map(|key| fields.take(key));
    let Fields { text, start, .. } = fields;
    fields.finish("residual")?;
    let group = |key: &str, list| -> Result<_> {
        Ok(vec![Part { name: key.into(), layer: Layer::Group(parts(text, key, list, start)?), line: None }])
    };
    let shortcut = if shortcut.is_some() { group("shortcut", shortcut)? } else { Vec::new() };
    Ok(Layer::Residual { body: group("layers", body)?, shortcut, relu: false })
}

fn layer(mut fields: Fields) -> Result<Layer> {
    let kind = fields.optional("type", TEXT)?;
    let kind = kind.ok_or_else(|| at(fields.text, fields.start, format!("a layer needs a type: one of {TYPES}")))?;
    let pool = |fields: &mut Fields| -> Result<_> {
        let size = fields.required("kernel_size", SIZE)?;
        let stride = fields.optional("stride", SIZE)?.unwrap_or(size);
        Ok(PoolOptions::new(size).stride(stride).padding(fields.optional("padding", MARGIN)?.unwrap_or([0; 2])))
    };
    let layer = match kind.as_str() {
        "conv2d" => Layer::Conv2d {
            outputs: fields.required("out_channels", COUNT)?,
            kernel: fields.required("kernel_size", SIZE)?,
            options: ConvOptions::default()
                .stride(fields.optional("stride", SIZE)?.unwrap_or([1; 2]))
                .padding(fields.optional("padding", PADDING)?.unwrap_or(0.into()))
                .dilation(fields.optional("dilation", SIZE)?.unwrap_or([1; 2]))
                .groups(fields.optional("groups", COUNT)?.unwrap_or(1)),
            init: None,
            bias: fields.optional("bias", FLAG)?.unwrap_or(true),
        },
        "linear" => Layer::Linear {
            outputs: fields.required("out_features", COUNT)?,
            bias: fields.optional("bias", FLAG)?.unwrap_or(true),
        },
        "max_pool2d" => Layer::MaxPool2d(pool(&mut fields)?),
        "avg_pool2d" => Layer::AvgPool2d(pool(&mut fields)?),
        "global_avg_pool2d" => Layer::GlobalAvgPool2d,
        "batch_norm" => Layer::BatchNorm {
            eps: fields.optional("eps", POSITIVE)?.unwrap_or(1e-5),
            momentum: fields.optional("momentum", SHARE)?.unwrap_or(0.1),
        },
        "layer_norm" => Layer::LayerNorm { eps: fields.optional("eps", POSITIVE)?.unwrap_or(1e-5) },
        "group_norm" => Layer::GroupNorm {
            groups: fields.required("num_groups", COUNT)?,
            eps: fields.optional("eps", POSITIVE)?.unwrap_or(1e-5),
        },
        "residual" => return residual(fields),
        "dropout" => Layer::Dropout(fields.optional("p", SHARE)?.unwrap_or(0.5)),
        "flatten" => Layer::Flatten,
        "relu" => Layer::Relu,
        "leaky_relu" => Layer::LeakyRelu(fields.optional("negative_slope", NUMBER)?.unwrap_or(0.01)),
        "gelu" => Layer::Gelu,
        "silu" => Layer::Silu,
        "tanh" => Layer::Tanh,
        "sigmoid" => Layer::Sigmoid,
        _ => {
            return Err(at(
                fields.text,
                fields.start,
                format!("unknown layer type '{kind:.80}': the types are {TYPES}"),
            ));
        }
    };
    fields.finish(&kind).map(|()| layer)
}
