//! Random graphs give the same values and gradients at once, and planned with and without the rewrites.

use approx::relative_eq;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};
use tare::prelude::*;
use tare::{ConvOptions, ErrorKind, Result, StepBuilder};
use tare_core::{batch_norm, random_bits};

use crate::budgets::needed;
use crate::support::*;

const SHAPE: [usize; 4] = [5, 4, 6, 6];
const KINDS: usize = 30;

/// An operation's kind, how far back its two operands are, and a number that sets its arguments.
type Gene = (usize, usize, usize, usize);

struct Weights {
    filter: Param,
    channels: Param,
    shift: Param,
    square: Param,
    columns: Param,
    offset: Param,
    statistics: [Param; 2],
}

impl Weights {
    fn new() -> Result<Self> {
        let drawn = |seed, shape: &[usize]| {
            let parameter = Param::new(shape, Init::Constant(0.0));
            parameter.set(noise(seed, shape)?.iter().map(|value| value / 2.0).collect()).map(|()| parameter)
        };
        Ok(Self {
            filter: drawn(1, &[4, 4, 3, 3])?,
            channels: drawn(2, &[4])?,
            shift: drawn(3, &[4])?,
            square: drawn(4, &[6, 6])?,
            columns: drawn(5, &[6])?,
            offset: drawn(6, &SHAPE[1..])?,
            statistics: [0.0, 1.0].map(|value| Param::buffer(&[4], Init::Constant(value))),
        })
    }

    fn trained(&self) -> [&Param; 6] {
        [&self.filter, &self.channels, &self.shift, &self.square, &self.columns, &self.offset]
    }

    /// Each result has the shape of `a` and `b`, or one that broadcasts to it.
    fn apply(&self, (kind, _, _, number): Gene, narrow: &Tensor, b: &Tensor, shape: &[usize]) -> Result<Tensor> {
        let device = b.device();
        let a = &narrow.expand(shape)?;
        let axis = 1 + (number % 3) as isize;
        let len = shape[axis as usize];
        let channels = || self.channels.on(device)?.reshape(&[4, 1, 1]);
        let conv = || a.conv2d(&self.filter.on(device)?, None, ConvOptions::default().padding(1));
        match kind {
            0 => narrow + b,
            1 => narrow * b,
            2 => b - narrow,
            3 => narrow / (b.square()? + 1.0)?,
            4 => narrow.maximum(&(b * 0.7)?),
            5 => narrow.tanh(),
            6 => narrow.gelu(),
            7 => narrow.relu(),
            8 => (narrow.sigmoid()? + 0.5)?.log(),
            9 => (narrow * 1.5)? - 0.25,
            10 => (narrow.square()? + 0.1)?.pow(-0.5)?.sin(),
            11 => a.mean(&[axis], true),
            12 => a.sum(&[2, 3], false)?.tanh()?.reshape(&[shape[0], 4, 1, 1]),
            13 => a.max(&[axis], true),
            14 => a.softmax(axis),
            15 => a.log_softmax(axis),
            16 => a.transpose(2, 3),
            17 => Tensor::cat(&[&a.narrow(axis, 1, len - 1)?, &b.expand(shape)?.narrow(axis, 0, 1)?], axis),
            18 => a.narrow(axis, number % len, 1)? * a.narrow(axis, 0, 2)?.sum(&[axis], true)?,
            19 => a.flatten(1)?.silu()?.reshape(shape),
            20 => (conv()? + channels()?)?.relu(),
            21 => conv()?.relu()?.max_pool2d(2)?.mean(&[2, 3], true),
            22 => a.linear(&self.square.on(device)?, Some(&self.columns.on(device)?))?.relu(),
            23 => a.matmul(&self.square.on(device)?.transpose(0, 1)?)? + self.columns.on(device)?,
            24 => a.matmul(&b.expand(shape)?)? / 6.0,
            25 => a.dropout(0.3),
            26 => narrow.detach() * channels()?,
            27 => narrow + (Tensor::randn(shape, device)? * Tensor::full(0.2, shape, device)?)?,
            // These two couple the samples.
            28 if number == 0 => narrow - a.mean(&[0, axis], true)?,
            29 if number < 3 => {
                let [mean, variance] = &self.statistics;
                batch_norm(
                    &(a + self.offset.on(device)?)?,
                    [&self.channels, &self.shift, mean, variance],
                    Some(0.1),
                    0.1,
                )?
                .relu()
            }
            _ => narrow.leaky_relu(0.1),
        }
    }

    /// The last value, the loss, each weight's gradient, and the running statistics.
    fn results(&self, genes: &[Gene], x: &Tensor) -> Result<Vec<Tensor>> {
        let device = x.device();
        let mut values = vec![(x + self.offset.on(device)?)?];
        for &gene in genes {
            let back = |steps: usize| &values[values.len() - 1 - steps % values.len()];
            values.push(self.apply(gene, back(gene.1), back(gene.2), x.shape())?);
        }
        let last = values[values.len() - 1].expand(x.shape())?;
        let loss = ((&last * x)?.mean_all()? + values[values.len() / 2].mean_all()?)?;
        let loss = ((loss + values[0].square()?.mean_all()?)? * 100.0)?;
        self.trained().into_iter().for_each(Param::zero_grad);
        loss.backward()?;
        let gradients = self.trained().into_iter().filter_map(Param::grad);
        let statistics = self.statistics.iter().map(|buffer| buffer.on(device));
        [last, loss].into_iter().chain(gradients).map(Ok).chain(statistics).collect()
    }
}

fn at_once(genes: &[Gene], x: &Tensor) -> Result<Vec<Vec<f32>>> {
    // The key of a planned step's first run.
    tare::manual_seed(u64::from(random_bits(0, 5, 0)) << 32 | u64::from(random_bits(0, 4, 0)));
    Weights::new()?.results(genes, x)?.iter().map(Tensor::to_vec).collect()
}

fn planned(builder: StepBuilder, genes: &[Gene], x: &Tensor) -> Result<Vec<Vec<f32>>> {
    let weights = Weights::new()?;
    let mut step = builder.precision(Precision::F32).build(&[x], |inputs| weights.results(genes, &inputs[0]))?;
    step.run(std::slice::from_ref(x))?;
    step.results()?.iter().map(Tensor::to_vec).collect()
}

fn compare(genes: &[Gene], device: Device) -> Result<Option<String>> {
    let x = Tensor::new(&noise(7, &SHAPE)?, &SHAPE, device)?;
    let expected = at_once(genes, &x)?;
    let mut ways = vec![
        ("without rewrites", Step::builder().rewrites(false)),
        ("without rewrites, checking", Step::builder().rewrites(false).checking(true)),
        ("with rewrites", Step::builder()),
        ("with rewrites, checking", Step::builder().checking(true)),
    ];
    if genes.len().is_multiple_of(3) {
        let refusal =
            assert_refused(planned(Step::builder().memory_budget(Bytes(1)), genes, &x), ErrorKind::Budget, &[]);
        ways.push(("in the least memory", Step::builder().memory_budget(Bytes(needed(&refusal))).checking(true)));
    }
    for (way, builder) in ways {
        let found = planned(builder, genes, &x)?;
        assert_eq!(found.iter().map(Vec::len).collect::<Vec<_>>(), expected.iter().map(Vec::len).collect::<Vec<_>>());
        for (result, (found, expected)) in found.iter().zip(&expected).enumerate() {
            let epsilon = 1e-4 * expected.iter().fold(1.0, |most: f32, value| most.max(value.abs()));
            if let Some(pair) = found.iter().zip(expected).find(|(a, b)| !relative_eq!(**a, **b, epsilon = epsilon)) {
                return Ok(Some(format!("{way}: result {result} has {pair:?}")));
            }
        }
    }
    Ok(None)
}

/// `TARE_TEST_GRAPHS` sets how many are tried. On a GPU each takes many kernels to compile.
fn random_graphs_agree(device: Device) -> Result<()> {
    let usual = if device.is_cuda() { 8 } else { 150 };
    let cases = std::env::var("TARE_TEST_GRAPHS").ok().and_then(|cases| cases.parse().ok()).unwrap_or(usual);
    let max_shrink_iters = if device.is_cuda() { 0 } else { 500 };
    let config =
        Config { cases, max_shrink_iters, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let genes = prop::collection::vec((0..KINDS, 0..3usize, 0..6usize, 0..6usize), 1..20);
    let outcome = TestRunner::new(config).run(&genes, |genes| {
        prop_assert_eq!(compare(&genes, device)?, None);
        Ok(())
    });
    outcome.map_err(|failure| panic!("{failure}"))
}

on_each_device!(random_graphs_agree);
