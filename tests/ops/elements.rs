//! Functions of elements, views, reductions and matrix products, on operands that lie in memory in any way.

use ndarray::{Axis, Slice, Zip, concatenate};
use tare_core::{Device, Result, Tensor};

use crate::case::{Case, Inputs, Rounding};
use crate::harness::check;
use crate::random::Random;
use crate::reference::{Array, array, log_softmax, reshaped};

on_both_devices!(unary, binary, special_values, views, large_copies, reductions, long_reductions, matmul);

/// A view of a shape, taken from a larger array whose axes are in another order.
#[derive(Clone, Debug)]
struct View {
    shape: Vec<usize>,
    order: Vec<usize>,
    /// The axis that is cut, and the slices before the view.
    cut: Option<(usize, usize)>,
}

fn signed(axes: &[usize]) -> Vec<isize> {
    axes.iter().map(|&axis| axis as isize).collect()
}

impl View {
    fn draw(random: &mut Random, shape: &[usize]) -> Self {
        let order = if random.coin() { random.order(shape.len()) } else { (0..shape.len()).collect() };
        let cut = (!shape.is_empty() && random.coin()).then(|| (random.size(0..=shape.len() - 1), random.size(1..=2)));
        Self { shape: shape.to_vec(), order, cut }
    }

    fn stored_shape(&self) -> Vec<usize> {
        let mut stored = self.shape.clone();
        self.order.iter().zip(&self.shape).for_each(|(&axis, &size)| stored[axis] = size);
        self.cut.inspect(|&(axis, before)| stored[self.order[axis]] += before);
        stored
    }

    fn of_tensor(&self, x: &Tensor) -> Result<Tensor> {
        let x = x.permute(&signed(&self.order))?;
        self.cut.map_or(Ok(x.clone()), |(axis, before)| x.narrow(axis as isize, before, self.shape[axis]))
    }

    fn of_array(&self, x: &Array) -> Array {
        let mut x = x.view().permuted_axes(self.order.clone());
        self.cut.inspect(|&(axis, before)| x.slice_axis_inplace(Axis(axis), Slice::from(before..)));
        x.to_owned()
    }
}

/// A case on random views of these shapes. `domain` moves the values of each input to where the function is defined.
fn viewed(
    random: &mut Random,
    name: &str,
    shapes: &[&[usize]],
    domain: Domain,
    code: impl Fn(&[Tensor]) -> Result<Tensor> + 'static,
    reference: impl Fn(&[Array]) -> Array,
) -> Case {
    let views: Vec<_> = shapes.iter().map(|shape| View::draw(random, shape)).collect();
    let draw = |(input, view): (usize, &View)| random.distinct(&view.stored_shape()).mapv(|x| domain(input, x));
    let (inputs, own) = (views.iter().enumerate().map(draw).collect(), views.clone());
    let code =
        move |x: &Inputs| code(&own.iter().zip(x.iter()).map(|(v, x)| v.of_tensor(x)).collect::<Result<Vec<_>>>()?);
    Case::differenced(format!("{name} of {views:?}"), inputs, code, |x| {
        reference(&views.iter().zip(x).map(|(view, x)| view.of_array(x)).collect::<Vec<_>>())
    })
}

fn any(_: usize, x: f64) -> f64 {
    x
}

/// Multiples of 1/64 from 0.5 to 2.5: exact in `bf16`, and never equal to a value of [`any`].
fn positive(_: usize, x: f64) -> f64 {
    ((x.abs() + 0.5) * 64.0).floor() / 64.0
}

/// By its series, which converges quickly for the values here.
fn erf(x: f64) -> f64 {
    let powers = std::iter::successors(Some((0.0, x)), |(n, term)| Some((n + 1.0, -term * x * x / (n + 1.0))));
    powers.take(30).map(|(n, term)| term / (2.0 * n + 1.0)).sum::<f64>() * std::f64::consts::FRAC_2_SQRT_PI
}

type Domain = fn(usize, f64) -> f64;
type Unary = fn(&Tensor) -> Result<Tensor>;
type Binary = fn(&Tensor, &Tensor) -> Result<Tensor>;
type PlainUnary = fn(f64) -> f64;
type PlainBinary = fn(f64, f64) -> f64;
type Named<F, R> = (&'static str, Domain, F, R);

fn unary(device: Device) {
    let functions: &[Named<Unary, PlainUnary>] = &[
        ("abs", any, Tensor::abs, f64::abs),
        ("exp", any, Tensor::exp, f64::exp),
        ("log", positive, Tensor::log, f64::ln),
        ("sqrt", positive, Tensor::sqrt, f64::sqrt),
        ("sin", any, Tensor::sin, f64::sin),
        ("cos", any, Tensor::cos, f64::cos),
        ("tanh", any, Tensor::tanh, f64::tanh),
        ("sigmoid", any, Tensor::sigmoid, |x| 1.0 / (1.0 + (-x).exp())),
        ("softplus", any, Tensor::softplus, |x| x.exp().ln_1p()),
        ("gelu", any, Tensor::gelu, |x| x * (1.0 + erf(x / 2f64.sqrt())) / 2.0),
        ("silu", any, Tensor::silu, |x| x / (1.0 + (-x).exp())),
        ("relu", any, Tensor::relu, |x| x.max(0.0)),
        ("leaky_relu", any, |x| x.leaky_relu(0.25), |x| x.max(0.25 * x)),
        ("square", any, Tensor::square, |x| x * x),
        ("pow 0", any, |x| x.pow(0.0), |_| 1.0),
        ("pow 2", any, |x| x.pow(2.0), |x| x * x),
        ("pow 3", any, |x| x.pow(3.0), |x| x.powi(3)),
        ("pow -1.5", positive, |x| x.pow(-1.5), |x| x.powf(-1.5)),
        ("clamp", any, |x| x.clamp(-0.5, 1.25), |x| x.clamp(-0.5, 1.25)),
        ("negation", any, |x| -x, |x| -x),
        ("numbers on the right", any, |x| (((x + 2.0)? * 3.0)? - 1.0)? / 4.0, |x| ((x + 2.0) * 3.0 - 1.0) / 4.0),
        ("numbers on the left", positive, |x| 1.0 - (2.0 * (3.0 / (1.0 + x)?)?)?, |x| 1.0 - 6.0 / (1.0 + x)),
        ("two uses", any, |x| x.sin()? * (x.exp()? + x)?, |x| x.sin() * (x.exp() + x)),
    ];
    let (mut random, mut cases) = (Random::new(), Vec::new());
    for &(name, domain, code, reference) in functions {
        for shape in [random.shape(0..=3), vec![3, 8]] {
            cases.push(viewed(&mut random, name, &[&shape], domain, move |x| code(&x[0]), |x| x[0].mapv(reference)));
        }
    }
    check(device, cases);
}

fn broadcast(a: &Array, b: &Array, function: PlainBinary) -> Array {
    let mut result = a + b;
    Zip::from(&mut result).and_broadcast(a).and_broadcast(b).for_each(|result, &a, &b| *result = function(a, b));
    result
}

fn binary(device: Device) {
    let apart: Domain = |input, x| if input == 0 { x } else { x.signum() * positive(input, x) };
    let functions: &[Named<Binary, PlainBinary>] = &[
        ("add", any, |a, b| a + b, |a, b| a + b),
        ("sub", any, |a, b| a - b, |a, b| a - b),
        ("mul", any, |a, b| a * b, |a, b| a * b),
        ("div", apart, |a, b| a / b, |a, b| a / b),
        ("maximum", apart, Tensor::maximum, f64::max),
        ("minimum", apart, Tensor::minimum, f64::min),
        ("greater", apart, |a, b| a.greater(b)? * (a + b)?, |a, b| f64::from(a > b) * (a + b)),
    ];
    let (mut random, mut cases) = (Random::new(), Vec::new());
    for &(name, domain, code, reference) in functions {
        let drawn = [(); 3].map(|()| {
            let shape = random.shape(1..=3);
            [(); 2].map(|()| {
                let kept = &shape[random.pick(&[0, 0, 1])..];
                kept.iter().map(|&size| random.pick(&[size, size, 1])).collect::<Vec<_>>()
            })
        });
        for [a, b] in drawn.into_iter().chain([[vec![3, 8], vec![3, 8]], [vec![3, 1], vec![8]]]) {
            let code = move |x: &[Tensor]| code(&x[0], &x[1]);
            cases.push(viewed(&mut random, name, &[&a, &b], domain, code, |x| broadcast(&x[0], &x[1], reference)));
        }
    }
    check(device, cases);
}

/// Kinks, ties, NaN and values that could overflow, as PyTorch treats them.
fn special_values(device: Device) {
    const NAN: f64 = f64::NAN;
    const INFINITY: f64 = f64::INFINITY;
    let vector = |values: &[f64]| array(&[values.len()], values.iter().copied());
    let one = |name, code: Unary, x: &[f64], y: &[f64], dx: Option<&[f64]>| {
        Case::known(
            name,
            vec![vector(x)],
            move |x: &Inputs| code(&x[0]),
            vector(y),
            dx.map(vector).into_iter().collect(),
        )
    };
    let two = |name, code: Binary, y: &[f64], gradients: &[&[f64]]| {
        let inputs = vec![vector(&[1.0, 2.0, 3.0, NAN, 0.0]), vector(&[2.0, 2.0, 2.0, 0.0, NAN])];
        let code = move |x: &Inputs| code(&x[0], &x[1])?.narrow(0, 0, if name == "tie" { 3 } else { 5 });
        Case::known(name, inputs, code, vector(y), gradients.iter().map(|values| vector(values)).collect())
    };
    let far = [-1024.0, 1024.0];
    let cases = [
        one("relu", Tensor::relu, &[-INFINITY, 0.0, NAN], &[0.0, 0.0, NAN], Some(&[0.0, 0.0, 1.0])),
        one("abs", Tensor::abs, &[0.0], &[0.0], Some(&[0.0])),
        one("leaky_relu", |x| x.leaky_relu(0.5), &[0.0], &[0.0], Some(&[0.5])),
        one("clamp", |x| x.clamp(0.0, 1.0), &[0.0, 1.0, NAN], &[0.0, 1.0, NAN], Some(&[1.0, 1.0, 0.0])),
        one("pow", |x| x.pow(0.0), &[0.0], &[1.0], Some(&[0.0])),
        one("log", Tensor::log, &[0.0, -1.0], &[-INFINITY, NAN], None),
        one("sigmoid", Tensor::sigmoid, &far, &[0.0, 1.0], Some(&[0.0, 0.0])),
        one("tanh", Tensor::tanh, &far, &[-1.0, 1.0], Some(&[0.0, 0.0])),
        one("softplus", Tensor::softplus, &far, &[0.0, 1024.0], Some(&[0.0, 1.0])),
        one("gelu", Tensor::gelu, &far, &[0.0, 1024.0], Some(&[0.0, 1.0])),
        one("silu", Tensor::silu, &far, &[0.0, 1024.0], Some(&[0.0, 1.0])),
        one("softmax", |x| x.softmax(0), &[1024.0, 1024.0, -INFINITY], &[0.5, 0.5, 0.0], None),
        one("max of ties", |x| x.max(&[0], true), &[3.0, 1.0, 3.0], &[3.0], Some(&[0.5, 0.0, 0.5])),
        one("max of NaN", |x| x.max(&[0], true), &[3.0, NAN, 4.0], &[NAN], None),
        one("argmax of NaN", |x| x.argmax(0)?.reshape(&[1]), &[3.0, NAN, INFINITY, NAN], &[1.0], None),
        one("argmax of nothing finite", |x| x.argmax(0)?.reshape(&[1]), &[-INFINITY; 9], &[0.0], None),
        two("maximum", Tensor::maximum, &[2.0, 2.0, 3.0, NAN, NAN], &[]),
        two("minimum", Tensor::minimum, &[1.0, 2.0, 2.0, NAN, NAN], &[]),
        two("equal", Tensor::equal, &[0.0, 1.0, 0.0, 0.0, 0.0], &[]),
        two("greater", Tensor::greater, &[0.0, 0.0, 1.0, 0.0, 0.0], &[]),
        two("tie", Tensor::maximum, &[2.0, 2.0, 3.0], &[&[0.0, 0.5, 1.0, 0.0, 0.0], &[1.0, 0.5, 0.0, 0.0, 0.0]]),
    ];
    check(device, cases);

    // Integers survive a copy even where their bits spell a NaN or a subnormal.
    let indices: Vec<u32> = (0..90).map(|index| [1, u32::MAX, 0x7f80_0001][index % 3] - (index % 2) as u32).collect();
    for shape @ [rows, columns] in [[2, 45], [9, 10]] {
        let turned = Tensor::from_indices(&indices, &shape, device).unwrap().transpose(0, 1).unwrap();
        let expected: Vec<_> = (0..90).map(|place| indices[place % rows * columns + place / rows]).collect();
        assert_eq!(turned.to_indices().unwrap(), expected);
    }
}

fn views(device: Device) {
    let (mut random, mut cases) = (Random::new(), Vec::new());
    for _ in 0..5 {
        let shape = random.shape(1..=3);
        let (axis, len) = (random.size(0..=shape.len() - 1), shape.iter().product::<usize>());
        let [mut other, mut wide] = [shape.clone(), [&[2], &shape[..]].concat()];
        (other[axis], wide[axis + 1]) = (1, 3);
        let (reversed, target): (Vec<_>, _) = (shape.iter().rev().copied().collect(), wide.clone());
        let (own, from_end) = (reversed.clone(), axis as isize - shape.len() as isize);
        let random = &mut random;
        cases.extend([
            viewed(random, "itself", &[&shape], any, |x| Ok(x[0].clone()), |x| x[0].clone()),
            viewed(random, "reshape", &[&shape], any, move |x| x[0].reshape(&own), |x| reshaped(&x[0], &reversed)),
            viewed(random, "flatten", &[&shape], any, |x| x[0].flatten(0), |x| reshaped(&x[0], &[len])),
            viewed(
                random,
                "squeeze",
                &[&other],
                any,
                move |x| x[0].squeeze(from_end)?.unsqueeze(0),
                |x| x[0].clone().remove_axis(Axis(axis)).insert_axis(Axis(0)),
            ),
            viewed(
                random,
                "expand",
                &[&other],
                any,
                move |x| x[0].expand(&target),
                |x| x[0].broadcast(&wide[..]).unwrap().to_owned(),
            ),
            viewed(
                random,
                "cat",
                &[&shape, &other],
                any,
                move |x| Tensor::cat(&[&x[0], &x[1], &x[0]], from_end),
                |x| concatenate(Axis(axis), &[x[0].view(), x[1].view(), x[0].view()]).unwrap(),
            ),
        ]);
    }
    check(device, cases);
}

/// Copies that take several blocks, and one with every axis that a tensor can have.
fn large_copies(device: Device) {
    let mut random = Random::new();
    let permutations: [(&[usize], &[usize]); 6] = [
        (&[70, 45], &[1, 0]),
        (&[5, 64, 7, 7], &[0, 2, 3, 1]),
        (&[3, 4, 4, 136], &[0, 3, 1, 2]),
        (&[2, 3, 40, 50], &[0, 2, 3, 1]),
        (&[9, 10, 12], &[1, 0, 2]),
        (&[2, 3, 2, 3, 2, 3, 2, 4], &[7, 5, 3, 1, 6, 4, 2, 0]),
    ];
    let case = |(shape, order): (&[usize], &'static [usize])| {
        let inverse: Vec<_> = (0..order.len()).map(|axis| order.iter().position(|&o| o == axis).unwrap()).collect();
        let turned: Vec<_> = order.iter().map(|&axis| shape[axis]).collect();
        let code = move |x: &Inputs| x[0].permute(&signed(order))?.flatten(0);
        Case::layer(format!("{shape:?} as {order:?}"), vec![random.distinct(shape)], Rounding::None, code, |x| {
            let (turned, inverse) = (turned.clone(), inverse.clone());
            let y = reshaped(&x[0].clone().permuted_axes(order), &[x[0].len()]);
            (y, Box::new(move |dy| vec![reshaped(dy, &turned).permuted_axes(inverse.clone())]))
        })
    };
    check(device, permutations.map(case));
}

fn fold(x: &Array, axes: &[usize], keepdim: bool, start: f64, function: PlainBinary) -> Array {
    axes.iter().rev().fold(x.clone(), |x, &axis| {
        let folded = x.fold_axis(Axis(axis), start, |&a, &b| function(a, b));
        if keepdim { folded.insert_axis(Axis(axis)) } else { folded }
    })
}

fn argmax(x: &Array, axis: usize) -> Array {
    x.map_axis(Axis(axis), |lane| (0..lane.len()).fold(0, |best, i| if lane[i] > lane[best] { i } else { best }) as f64)
}

fn reductions(device: Device) {
    let (mut random, mut cases) = (Random::new(), Vec::new());
    for _ in 0..8 {
        let (shape, keep, random) = (random.shape(1..=3), random.coin(), &mut random);
        let (axis, len) = (random.size(0..=shape.len() - 1), shape.iter().product::<usize>() as f64);
        let axes: Vec<_> = (0..shape.len()).filter(|&other| other == axis || random.coin()).collect();
        let count: f64 = axes.iter().map(|&axis| shape[axis] as f64).product();
        let sum = |x: &[Array]| fold(&x[0], &axes, keep, 0.0, |a, b| a + b);
        let over = |function: fn(&Tensor, &[isize], bool) -> Result<Tensor>| {
            let axes = signed(&axes);
            move |x: &[Tensor]| function(&x[0], &axes, keep)
        };
        let (shapes, along) = (&[&shape[..]], axis as isize);
        let name = |operation| format!("{operation} over {axes:?} or {axis}");
        let x = random.integers(&shape);
        cases.extend([
            viewed(random, &name("sum"), shapes, any, over(Tensor::sum), sum),
            viewed(random, &name("mean"), shapes, any, over(Tensor::mean), |x| sum(x) / count),
            viewed(random, &name("max"), shapes, any, over(Tensor::max), |x| fold(&x[0], &axes, keep, -9.0, f64::max)),
            viewed(random, "mean_all", shapes, any, |x| x[0].mean_all(), |x| array(&[], [x[0].sum() / len])),
            viewed(
                random,
                &name("log_softmax"),
                shapes,
                any,
                move |x| x[0].log_softmax(along),
                |x| log_softmax(&x[0], axis),
            ),
            viewed(
                random,
                &name("softmax"),
                shapes,
                any,
                move |x| x[0].softmax(along),
                |x| log_softmax(&x[0], axis).exp(),
            ),
            Case::known(
                name("argmax"),
                vec![x.clone()],
                move |x: &Inputs| x[0].argmax(along),
                argmax(&x, axis),
                vec![],
            ),
        ]);
    }
    check(device, cases);
}

/// Shapes `[outer, len, inner]` that are shared among threads in different ways.
fn long_reductions(device: Device) {
    let (mut random, mut cases) = (Random::new(), Vec::new());
    for shape in [[1, 40_001, 1], [3, 9000, 1], [700, 10, 1], [2, 1100, 12], [1, 600, 70], [5, 49, 72], [1, 2, 1030]] {
        // Few enough values that the largest is tied, and enough that it comes late.
        let x = random.reals(&shape).mapv(|x| (x * 127.0).round());
        let case = |name, code: Unary, output, gradients| {
            let case = Case::known(
                format!("{name} of {shape:?}"),
                vec![x.clone()],
                move |x: &Inputs| code(&x[0]),
                output,
                gradients,
            );
            Case { rounding: Rounding::None, ..case }
        };
        cases.extend([
            case("sum", |x| x.sum(&[1], false), x.sum_axis(Axis(1)), vec![Array::ones(&shape[..])]),
            case("max", |x| x.max(&[1], false), fold(&x, &[1], false, -999.0, f64::max), vec![]),
            case("argmax", |x| x.argmax(1), argmax(&x, 1), vec![]),
        ]);
    }
    check(device, cases);
}

fn matmul(device: Device) {
    let product = |x: &[Array]| {
        let a = if x[0].ndim() == 1 { x[0].clone().insert_axis(Axis(0)) } else { x[0].clone() };
        let b = if x[1].ndim() == 1 { x[1].clone().insert_axis(Axis(1)) } else { x[1].clone() };
        let terms = &a.view().insert_axis(Axis(a.ndim())) * &b.view().insert_axis(Axis(b.ndim() - 2));
        let product = terms.sum_axis(Axis(terms.ndim() - 2));
        let (rank, mut shape) = (product.ndim(), product.shape().to_vec());
        [(1, rank - 1), (0, rank - 2)]
            .into_iter()
            .filter(|&(i, _)| x[i].ndim() == 1)
            .for_each(|(_, at)| _ = shape.remove(at));
        reshaped(&product, &shape)
    };
    let (mut random, mut cases) = (Random::new(), Vec::new());
    for _ in 0..2 {
        let [m, n, k] = [(); 3].map(|()| random.size(1..=4));
        let pairs: [[&[usize]; 2]; 8] = [
            [&[m, k], &[k, n]],
            [&[k], &[k, n]],
            [&[2, m, k], &[k]],
            [&[k], &[k]],
            [&[3, m, k], &[3, k, n]],
            [&[3, m, k], &[k, n]],
            [&[m, k], &[2, k, n]],
            [&[2, 1, m, k], &[2, k, n]],
        ];
        cases.extend(pairs.map(|shapes| viewed(&mut random, "matmul", &shapes, any, |x| x[0].matmul(&x[1]), product)));
    }
    let inputs = vec![random.reals(&[70, 130]), random.reals(&[45, 130])];
    let code = |x: &Inputs| x[0].matmul(&x[1].transpose(0, 1)?);
    cases.push(Case::layer("a large product", inputs, Rounding::Small, code, crate::reference::linear));
    check(device, cases);
}
