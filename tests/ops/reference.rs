//! The layers in plain `f64`, each with the formula of its gradients.

use ndarray::linalg::general_mat_mul;
use ndarray::{Array2, ArrayD, Axis, Ix2, s};

pub type Array = ArrayD<f64>;

/// From the output's gradient to those of the inputs.
pub type Pullback = Box<dyn Fn(&Array) -> Vec<Array>>;

pub fn array(shape: &[usize], values: impl IntoIterator<Item = impl Into<f64>>) -> Array {
    Array::from_shape_vec(shape, values.into_iter().map(Into::into).collect()).unwrap()
}

pub fn reshaped(values: &Array, shape: &[usize]) -> Array {
    values.to_shape(shape).unwrap().into_owned()
}

/// `second` of the output of `first`.
pub fn then(first: (Array, Pullback), second: impl Fn(&Array) -> (Array, Pullback)) -> (Array, Pullback) {
    let (output, pullback) = second(&first.0);
    (output, Box::new(move |dy| first.1(&pullback(dy)[0])))
}

/// `[N, C, ..]` as a matrix with a row for each pixel.
fn pixels(images: &Array) -> Array2<f64> {
    let order: Vec<_> = (0..images.ndim()).filter(|&axis| axis != 1).chain([1]).collect();
    let channels = images.shape()[1];
    let values = images.view().permuted_axes(order).iter().copied().collect();
    Array2::from_shape_vec((images.len() / channels, channels), values).unwrap()
}

/// The inverse of [`pixels`].
fn images(pixels: &Array2<f64>, shape: &[usize]) -> Array {
    let samples = pixels.to_shape((shape[0], pixels.nrows() / shape[0], shape[1])).unwrap();
    array(shape, samples.permuted_axes([0, 2, 1]).iter().copied())
}

#[derive(Clone, Copy, Debug)]
pub struct Window {
    pub size: [usize; 2],
    pub stride: [usize; 2],
    pub padding: [usize; 2],
    pub dilation: [usize; 2],
}

impl Window {
    pub fn square(size: usize, stride: usize, padding: usize) -> Self {
        Self { size: [size; 2], stride: [stride; 2], padding: [padding; 2], dilation: [1; 2] }
    }

    fn output_shape(&self, input: &[usize], channels: usize) -> [usize; 4] {
        let span = |axis: usize| (self.size[axis] - 1) * self.dilation[axis] + 1;
        let side = |axis: usize| (input[2 + axis] + 2 * self.padding[axis] - span(axis)) / self.stride[axis] + 1;
        [input[0], channels, side(0), side(1)]
    }

    /// For each tap in turn, every pair of an output pixel and the input pixel that it sees there.
    fn taps(&self, input: &[usize]) -> Vec<Vec<[usize; 2]>> {
        let [batch, _, height, width] = self.output_shape(input, 1);
        let seen = |axis: usize, position: usize, tap: usize| {
            let padded = position * self.stride[axis] + tap * self.dilation[axis];
            padded.checked_sub(self.padding[axis]).filter(|&pixel| pixel < input[2 + axis])
        };
        let pair = |tap: usize, out: usize| {
            let (y, x) =
                (seen(0, out / width % height, tap / self.size[1])?, seen(1, out % width, tap % self.size[1])?);
            Some([out, (out / width / height * input[2] + y) * input[3] + x])
        };
        let pairs = |tap| (0..batch * height * width).filter_map(|out| pair(tap, out)).collect();
        (0..self.size[0] * self.size[1]).map(pairs).collect()
    }
}

/// A matrix of `rows` rows, zero but for those copied as `[to, from]`.
fn moved(matrix: &Array2<f64>, rows: usize, pairs: impl Iterator<Item = [usize; 2]>) -> Array2<f64> {
    let (width, old) = (matrix.ncols(), matrix.as_slice().unwrap());
    let mut new = vec![0.0; rows * width];
    pairs.for_each(|[to, from]| new[to * width..][..width].copy_from_slice(&old[from * width..][..width]));
    Array2::from_shape_vec((rows, width), new).unwrap()
}

/// Of `x, weight, bias?`: the sum, over the taps, of the shifted image times that tap's weights.
pub fn conv(inputs: &[Array], window: Window, groups: usize) -> (Array, Pullback) {
    let [x_shape, w_shape] = [0, 1].map(|input| inputs[input].shape().to_vec());
    let (x, taps, y_shape) = (pixels(&inputs[0]), window.taps(&x_shape), window.output_shape(&x_shape, w_shape[0]));
    let weight = inputs[1].to_shape((w_shape[0], w_shape[1], taps.len())).unwrap().into_owned();
    let (filters, channels) = (w_shape[0] / groups, w_shape[1]);
    let groups = (0..groups).map(move |g| (g * filters..(g + 1) * filters, g * channels..(g + 1) * channels));
    let mut y = Array2::zeros((y_shape[0] * y_shape[2] * y_shape[3], y_shape[1]));
    for (tap, pairs) in taps.iter().enumerate() {
        let seen = moved(&x, y.nrows(), pairs.iter().copied());
        for (outs, ins) in groups.clone() {
            let weight = weight.slice(s![outs.clone(), .., tap]);
            general_mat_mul(1.0, &seen.slice(s![.., ins]), &weight.t(), 1.0, &mut y.slice_mut(s![.., outs]));
        }
    }
    inputs[2..].iter().for_each(|bias| y += bias);
    let count = inputs.len();
    let pullback = move |dy: &Array| {
        let (dy, mut dx, mut dweight) = (pixels(dy), Array2::zeros(x.dim()), weight.clone());
        for (tap, pairs) in taps.iter().enumerate() {
            let back = moved(&dy, x.nrows(), pairs.iter().map(|&[out, seen]| [seen, out]));
            for (outs, ins) in groups.clone() {
                let (back, place) = (back.slice(s![.., outs.clone()]), s![outs, .., tap]);
                dweight.slice_mut(place).assign(&back.t().dot(&x.slice(s![.., ins.clone()])));
                general_mat_mul(1.0, &back, &weight.slice(place), 1.0, &mut dx.slice_mut(s![.., ins]));
            }
        }
        let gradients =
            [images(&dx, &x_shape), reshaped(&dweight.into_dyn(), &w_shape), dy.sum_axis(Axis(0)).into_dyn()];
        gradients.into_iter().take(count).collect()
    };
    (images(&y, &y_shape), Box::new(pullback))
}

/// Of `x, weight, bias?`.
pub fn linear(inputs: &[Array]) -> (Array, Pullback) {
    let matrix = |values: &Array| values.clone().into_dimensionality::<Ix2>().unwrap();
    let (x, weight, count) = (matrix(&inputs[0]), matrix(&inputs[1]), inputs.len());
    let y = inputs[2..].iter().fold(x.dot(&weight.t()).into_dyn(), |y, bias| y + bias);
    let pullback = move |dy: &Array| {
        let gradients = [matrix(dy).dot(&weight).into_dyn(), matrix(dy).t().dot(&x).into_dyn(), dy.sum_axis(Axis(0))];
        gradients.into_iter().take(count).collect()
    };
    (y, Box::new(pullback))
}

pub fn relu(x: &Array) -> (Array, Pullback) {
    let passes = x.mapv(|x| f64::from(x > 0.0));
    (x * &passes, Box::new(move |dy| vec![dy * &passes]))
}

/// Each output is a weighted sum of inputs: of the first largest in its window, or of all.
pub fn pool(x: &Array, window: Window, maximum: bool) -> (Array, Pullback) {
    let (x_shape, channels) = (x.shape().to_vec(), x.shape()[1]);
    let (y_shape, taps, x) = (window.output_shape(&x_shape, channels), window.taps(&x_shape), pixels(x));
    let (values, y_len) = (x.as_slice().unwrap(), y_shape.iter().product());
    let pairs = taps.iter().flatten().flat_map(|pair| (0..channels).map(|c| pair.map(|pixel| pixel * channels + c)));
    let (terms, weight): (Vec<_>, _) = if maximum {
        let mut winners: Vec<Option<[usize; 2]>> = vec![None; y_len];
        for [out, seen] in pairs {
            if winners[out].is_none_or(|[_, best]| values[seen] > values[best]) {
                winners[out] = Some([out, seen]);
            }
        }
        (winners.into_iter().flatten().collect(), 1.0)
    } else {
        (pairs.collect(), 1.0 / taps.len() as f64)
    };
    let spread = move |from: &Array2<f64>, side: usize, shape: &[usize]| {
        let (from, mut to) = (from.as_slice().unwrap(), vec![0.0; shape.iter().product()]);
        terms.iter().for_each(|term| to[term[side]] += weight * from[term[1 - side]]);
        images(&Array2::from_shape_vec((to.len() / channels, channels), to).unwrap(), shape)
    };
    (spread(&x, 0, &y_shape), Box::new(move |dy| vec![spread(&pixels(dy), 1, &x_shape)]))
}

/// Of `x, weight, bias`, with these means and variances or else the batch's own.
pub fn batch_norm(inputs: &[Array], running: Option<&[Array; 2]>, epsilon: f64) -> (Array, Pullback) {
    let (shape, x, weight) = (inputs[0].shape().to_vec(), pixels(&inputs[0]).into_dyn(), inputs[1].clone());
    let own = [x.mean_axis(Axis(0)).unwrap(), x.var_axis(Axis(0), 0.0)];
    let ([mean, variance], coupled) = (running.unwrap_or(&own), running.is_none());
    let deviation = variance.mapv(|variance| (variance + epsilon).sqrt());
    let standard = (&x - mean) / &deviation;
    let restore = move |pixels: Array| images(&pixels.into_dimensionality().unwrap(), &shape);
    let y = restore(&standard * &weight + &inputs[2]);
    let pullback = move |dy: &Array| {
        let dy = pixels(dy).into_dyn();
        let (dweight, dbias) = ((&dy * &standard).sum_axis(Axis(0)), dy.sum_axis(Axis(0)));
        let through_statistics = (&standard * &dweight + &dbias) * (f64::from(coupled) / dy.shape()[0] as f64);
        vec![restore((dy - through_statistics) * (&weight / &deviation)), dweight, dbias]
    };
    (y, Box::new(pullback))
}

pub fn log_softmax(x: &Array, axis: usize) -> Array {
    x - x.mapv(f64::exp).sum_axis(Axis(axis)).mapv(f64::ln).insert_axis(Axis(axis))
}

/// The loss summed over the rows.
pub fn cross_entropy(logits: &Array, labels: &[u32], smoothing: f64) -> (Array, Pullback) {
    let mut targets = Array::from_elem(logits.shape(), smoothing / logits.shape()[1] as f64);
    labels.iter().enumerate().for_each(|(row, &label)| targets[[row, label as usize]] += 1.0 - smoothing);
    let logs = log_softmax(logits, 1);
    (array(&[], [-(&logs * &targets).sum()]), Box::new(move |dy| vec![(logs.mapv(f64::exp) - &targets) * dy]))
}
