//! Fused attention against the same code run at once on the CPU, where each operation runs by itself.

use tare_core::plan::{Plan, Settings};
use tare_core::{AttentionOptions, DType, Device, Param, Precision, Result, Tensor, no_grad, trace};

use crate::case::Case;
use crate::harness::{check, cpu, parameter, tensor};
use crate::random::Random;
use crate::reference::{Array, array};

on_both_devices!(spellings, sizes, layouts, what_is_not_finite, what_stays_apart);

const HIDDEN: f32 = f32::NEG_INFINITY;

/// Of `q`, `k` and `v`.
type Code = fn(&[Tensor]) -> Result<Tensor>;

fn products(x: &[Tensor]) -> Result<Tensor> {
    x[0].matmul(&x[1].transpose(-1, -2)?)
}

fn scores(x: &[Tensor]) -> Result<Tensor> {
    products(x)? * 0.25
}

fn mix(x: &[Tensor], scores: Result<Tensor>) -> Result<Tensor> {
    scores?.softmax(-1)?.matmul(&x[2])
}

fn number(x: &[Tensor], value: f32) -> Result<Tensor> {
    Tensor::full(value, &[], x[0].device())
}

/// The numbers of queries and of keys.
fn lengths(x: &[Tensor]) -> [usize; 2] {
    [0, 1].map(|side| x[side].shape()[x[side].shape().len() - 2])
}

/// A constant with an element for each query and key.
fn table(x: &[Tensor], element: impl Fn(usize, usize) -> f32) -> Result<Tensor> {
    let [queries, keys] = lengths(x);
    let values: Vec<_> = (0..queries * keys).map(|place| element(place / keys, place % keys)).collect();
    Tensor::new(&values, &[queries, keys], x[0].device())
}

fn triangle(x: &[Tensor], above: f32) -> Result<Tensor> {
    table(x, |query, key| if key > query { above } else { 0.0 })
}

fn lower_ones(x: &[Tensor]) -> Result<Tensor> {
    Tensor::ones(&lengths(x), x[0].device())?.tril(0)
}

/// `[N, 1, 1, keys]`: 1 for the first few keys, and for every third of the others.
fn padding(x: &[Tensor]) -> Result<Tensor> {
    let samples = x[0].shape()[0];
    let keys = lengths(x)[1];
    let values: Vec<_> = (0..samples * keys).map(|at| f32::from(at % keys < 2 || at % 3 == 0)).collect();
    Tensor::new(&values, &[samples, 1, 1, keys], x[0].device())
}

fn plain(x: &[Tensor]) -> Result<Tensor> {
    mix(x, scores(x))
}

fn causal(x: &[Tensor]) -> Result<Tensor> {
    mix(x, scores(x)? + triangle(x, HIDDEN)?)
}

fn causal_by_selection(x: &[Tensor]) -> Result<Tensor> {
    mix(x, lower_ones(x)?.where_cond(&scores(x)?, &number(x, HIDDEN)?))
}

fn built_in(x: &[Tensor], options: AttentionOptions) -> Result<Tensor> {
    x[0].scaled_dot_product_attention(&x[1], &x[2], options.scale(0.25))
}

/// These need nothing as large as one head's scores.
const WITHOUT_A_TABLE: [(&str, Code); 13] = [
    ("plain", plain),
    ("unscaled", |x| mix(x, (&x[0] * 0.25)?.tanh()?.matmul(&x[1].transpose(2, 3)?))),
    ("scaled queries", |x| mix(x, (&x[0] / 4.0)?.matmul(&x[1].transpose(2, 3)?))),
    ("both scaled", |x| mix(x, (&x[0] * 0.5)?.matmul(&(&x[1] * 0.5)?.transpose(2, 3)?))),
    ("divided by a root", |x| mix(x, (products(x)? / number(x, 16.0)?.sqrt()?)?.to_f32())),
    ("causal", causal),
    ("causal by selection", causal_by_selection),
    ("causal before the scale", |x| mix(x, (triangle(x, -1e9)? + products(x)?)? * 0.25)),
    ("causal by subtraction", |x| mix(x, scores(x)? - ((1.0 - lower_ones(x)?)? * 1e9)?)),
    ("causal cut from a larger one", |x| {
        let [queries, keys] = lengths(x);
        let whole = Tensor::ones(&[1, 1, queries + 3, keys + 5], x[0].device())?.tril(0)?;
        let hidden = whole.narrow(2, 0, queries)?.narrow(3, 0, keys)?.equal(&number(x, 0.0)?)?;
        mix(x, hidden.where_cond(&number(x, f32::MIN)?, &scores(x)?))
    }),
    ("built in", |x| built_in(x, AttentionOptions::default().causal(true))),
    ("padded", |x| mix(x, scores(x)? + (padding(x)? * -1e4)?)),
    // The first two queries see nothing.
    ("causal and padded", |x| {
        mix(x, padding(x)?.where_cond(&number(x, HIDDEN)?, &(scores(x)? + triangle(x, HIDDEN)?)?))
    }),
];

/// These read a mask. Most would be wrong if it were taken for a causal one.
const WITH_A_TABLE: [(&str, Code); 8] = [
    ("a bias, transposed", |x| {
        let swapped = [x[1].clone(), x[0].clone()];
        mix(x, scores(x)? + table(&swapped, |key, query| ((query + 3 * key) % 8) as f32 / 4.0)?.transpose(0, 1)?)
    }),
    ("a shallow triangle", |x| mix(x, scores(x)? + triangle(x, -2.0)?)),
    ("a window", |x| mix(x, scores(x)? + table(x, |q, k| if k > q || k + 5 < q { HIDDEN } else { 0.0 })?)),
    ("a triangle with a hole", |x| {
        mix(x, scores(x)? + table(x, |q, k| if k > q && [q, k] != [3, 69] { HIDDEN } else { 0.0 })?)
    }),
    ("rows that are all low", |x| {
        mix(x, table(x, |q, k| f32::from(q % 4 == 0 || k % 5 == 0))?.where_cond(&number(x, -1e9)?, &scores(x)?))
    }),
    ("a triangle that is opened again", |x| {
        mix(x, padding(x)?.where_cond(&number(x, -1.0)?, &(scores(x)? + triangle(x, HIDDEN)?)?))
    }),
    ("three masks", |x| {
        let biased = (scores(x)? + table(x, |q, k| q.abs_diff(k) as f32 / -8.0)?)?;
        let padded = padding(x)?.where_cond(&number(x, -1e9)?, &biased)?;
        mix(x, lower_ones(x)?.where_cond(&padded, &number(x, -1e9)?))
    }),
    ("built in and padded", |x| {
        built_in(x, AttentionOptions::default().causal(true).key_padding_mask(&padding(x)?.flatten(1)?))
    }),
];

/// These use the scores in some way that the kernels do not serve.
const APART: [(&str, Code); 6] = [
    ("weights that are used again", |x| {
        let weights = scores(x)?.softmax(-1)?;
        weights.matmul(&x[2])? + weights.square()?.sum(&[-1], true)?
    }),
    ("a mask with a gradient", |x| mix(x, scores(x)? + x[1].mean(&[-1], true)?.transpose(2, 3)?)),
    ("a scale with a gradient", |x| mix(x, products(x)? * x[2].square()?.mean_all()?)),
    ("a softmax over the queries", |x| scores(x)?.softmax(-2)?.matmul(&x[2])),
    ("logarithms", |x| scores(x)?.log_softmax(-1)?.matmul(&x[2])? * 0.01),
    ("weights without a gradient", |x| {
        let y = no_grad(|| scores(x)?.softmax(-1))?.matmul(&x[2])?;
        (y + &x[0])? + x[1].mean_all()?
    }),
];

fn inputs(batch: &[usize], [queries, keys]: [usize; 2], [width, value_width]: [usize; 2]) -> Vec<Array> {
    let mut random = Random::new();
    [[queries, width], [keys, width], [keys, value_width]].map(|size| random.reals(&[batch, &size].concat())).into()
}

fn on(parameters: &[Param], device: Device) -> Result<Vec<Tensor>> {
    parameters.iter().map(|parameter| parameter.on(device)).collect()
}

fn case(name: &str, inputs: Vec<Array>, code: Code) -> Case {
    let read = |x: &Tensor| array(x.shape(), x.to_vec().unwrap());
    let parameters: Vec<_> = inputs.iter().map(parameter).collect();
    let output = code(&on(&parameters, cpu()).unwrap()).unwrap();
    let upstream = Random::new().distinct(output.shape());
    (&output * tensor(&upstream, cpu()).unwrap()).unwrap().sum_all().unwrap().backward().unwrap();
    let gradients = parameters.iter().map(|parameter| read(&parameter.grad().unwrap())).collect();
    Case { upstream, ..Case::known(name, inputs, move |x| code(x), read(&output), gradients) }
}

fn spellings(device: Device) {
    let spellings = WITHOUT_A_TABLE.into_iter().chain(WITH_A_TABLE);
    check(device, spellings.map(|(name, code)| case(name, inputs(&[2, 2], [67, 70], [16, 16]), code)));
}

fn what_stays_apart(device: Device) {
    check(device, APART.map(|(name, code)| case(name, inputs(&[2, 2], [19, 21], [16, 16]), code)));
}

fn sizes(device: Device) {
    let sizes: [(&[usize], _, _, Code); 9] = [
        (&[2, 4], [128, 128], [32, 32], causal),
        (&[1], [300, 530], [64, 64], causal),
        (&[1, 2], [270, 40], [24, 40], causal_by_selection),
        (&[2], [70, 90], [128, 128], causal),
        (&[3, 1], [33, 300], [80, 7], plain),
        (&[2, 3], [1, 17], [5, 128], plain),
        (&[2], [9, 1], [1, 1], plain),
        (&[5], [7, 7], [6, 6], causal),
        (&[2], [20, 20], [130, 16], causal),
    ];
    let sized = |(batch, lengths, widths, code)| {
        case(&format!("{batch:?} of {lengths:?} by {widths:?}"), inputs(batch, lengths, widths), code)
    };
    check(device, sizes.map(sized));
}

/// From one projection `[N, L, 3 * 64]`, through two heads, and back to `[N, L, 64]`.
fn of_one_projection(x: &[Tensor]) -> Result<Tensor> {
    let heads = |part: &Tensor| part.reshape(&[part.shape()[0], part.shape()[1], 2, 32])?.transpose(1, 2);
    let parts = x[0].chunk(3, -1)?.iter().map(heads).collect::<Result<Vec<_>>>()?;
    causal(&parts)?.transpose(1, 2)?.flatten(2)
}

fn layouts(device: Device) {
    let mut random = Random::new();
    let mut reals = |shapes: &[&[usize]]| shapes.iter().map(|shape| random.reals(shape)).collect();
    let cases = [
        case("one projection", reals(&[&[2, 70, 192]]), of_one_projection),
        case("off the alignment", reals(&[&[2, 70, 49]]), |x| {
            causal(&[x[0].narrow(2, 1, 16)?, x[0].narrow(2, 17, 16)?, x[0].narrow(2, 32, 16)?])
        }),
        case("keys for all heads", reals(&[&[2, 3, 20, 16], &[2, 1, 30, 16], &[2, 1, 30, 16]]), plain),
        case("queries for all samples", reals(&[&[20, 16], &[3, 30, 16], &[2, 3, 30, 16]]), plain),
        case("channels first", reals(&[&[2, 16, 20], &[2, 16, 30], &[2, 16, 30]]), |x| {
            let scores = x[0].transpose(1, 2)?.matmul(&x[1])? * 0.25;
            scores?.softmax(-1)?.matmul(&x[2].transpose(1, 2)?)?.transpose(1, 2)
        }),
        case("one tensor for all three", reals(&[&[2, 20, 16]]), |x| plain(&[0; 3].map(|_| x[0].clone()))),
        case("queries scaled without a gradient", reals(&[&[2, 20, 16], &[2, 30, 16], &[2, 30, 16]]), |x| {
            plain(&[no_grad(|| &x[0] * 0.5)?, x[1].clone(), x[2].clone()])? + &x[0]
        }),
    ];
    check(device, cases);
}

/// A NaN spreads through the hidden half too, as zero times NaN.
fn what_is_not_finite(device: Device) {
    let mut cases = Vec::new();
    for (mask, code) in [("added", causal as Code), ("selected", causal_by_selection)] {
        for (input, row) in [(0, 2), (1, 68), (2, 68)] {
            let mut inputs = inputs(&[2, 2], [67, 70], [16, 16]);
            inputs[input][[1, 0, row, 3]] = f64::NAN;
            cases.push(case(&format!("NaN in input {input}, mask {mask}"), inputs, code));
        }
    }
    check(device, cases);
}

/// The plan of the code and its gradients.
fn plan(device: Device, precision: Precision, inputs: &[Array], code: Code) -> Plan {
    let parameters: Vec<_> = inputs.iter().map(parameter).collect();
    let record = || {
        let cell = |input: &Array| trace::cell("results", input.shape(), DType::F32);
        let cells = inputs.iter().map(cell).collect::<Result<Vec<_>>>()?;
        trace::program(|| {
            parameters.iter().for_each(Param::zero_grad);
            code(&on(&parameters, device)?)?.square()?.sum_all()?.backward()?;
            cells.iter().zip(&parameters).try_for_each(|(&cell, it)| trace::store(cell, &it.grad().unwrap()))
        })
    };
    let (recorded, _) = trace::record(device, record).unwrap();
    Plan::new(&recorded, Settings { precision, ..Settings::default() }).unwrap()
}

#[test]
fn scores_are_not_stored() {
    const LEN: usize = 1024;
    let one_head = LEN * LEN * size_of::<f32>();
    let inputs = inputs(&[1, 8], [LEN; 2], [4, 4]);
    for (device, precision) in [(cpu(), Precision::F32), (Device::cuda(0), Precision::Bf16)] {
        let heads = |code| plan(device, precision, &inputs, code).peak_bytes() / one_head;
        WITHOUT_A_TABLE.into_iter().for_each(|(name, code)| assert_eq!(heads(code), 0, "{name} on {device}"));
        WITH_A_TABLE.into_iter().for_each(|(name, code)| assert!(heads(code) < 8, "{name} on {device}"));
    }
}

#[test]
fn heads_are_split_and_joined_without_copies() {
    let report = plan(cpu(), Precision::F32, &[Array::zeros(&[2, 70, 192][..])], of_one_projection).report();
    // Attention, the loss's gradient, attention's, and the copy of the result.
    assert_eq!(report.timeline.len(), 4, "{report}");
}
