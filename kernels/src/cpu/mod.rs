//! The CPU back end. This file turns addresses into slices; `docs/cpu-kernels.md` says how the kernels work.

mod ahead;
mod attention;
mod conv;
mod expression;
mod labels;
mod matmul;
mod multiply;
mod norm;
mod pool;
mod recurrence;
mod reduce;
mod simd;
mod source;
mod step;
mod tail;
mod take;
mod team;

pub(crate) use conv::takes_tail;
pub use simd::Variant;
use source::{Epilogue, Mask, Source};
use tail::Tail;
pub(crate) use tail::feed_as_tail;
use team::{Limits, Team};

use crate::columns::Columns;
use crate::geometry::product;
use crate::{Conv, DType, Joined, Kernel, Linear, Norm, Pass, Pool, Processor, Target};

/// The instruction set that [`run`] uses: `avx512`, `avx2`, `neon` or `portable`. It is the fastest that the machine
/// has, unless the environment variable `TARE_SIMD`, which is read once, names another that it has.
pub fn simd_name() -> &'static str {
    Variant::chosen().name
}

fn limits(target: &Target, threads: usize) -> Limits {
    let [floats, spare] = [target.tile_bytes, target.spare_bytes].map(|bytes| bytes / size_of::<f32>());
    Limits { threads: threads.max(1), floats, spare, fast: target.fast }
}

fn scratch_floats(kernel: &Kernel, limits: Limits) -> usize {
    match kernel {
        Kernel::Expression(expression) => expression::scratch_floats(limits, expression),
        Kernel::Matmul(shape) => matmul::scratch_floats(limits, shape),
        Kernel::Linear(linear, pass) => linear_floats(limits, linear, *pass),
        Kernel::Conv(conv, pass) => match conv::as_linear(limits, conv) {
            Some(linear) => linear_floats(limits, &linear, *pass),
            None => conv::scratch_floats(limits, conv, *pass),
        },
        Kernel::Attention(shape) => attention::forward_floats(limits, shape),
        Kernel::AttentionGradient(shape) => attention::gradient_floats(limits, shape),
        Kernel::Recurrence(shape) => recurrence::scratch_floats(shape, false),
        Kernel::RecurrenceGradient(shape) => recurrence::scratch_floats(shape, true),
        Kernel::Moments(norm) => norm::scratch_floats(limits, norm),
        Kernel::NormWeightGradient(norm) => {
            expression::scratch_floats(limits, &Columns::of_norm(kernel, norm).expression())
        }
        Kernel::Joined(joined) => {
            scratch_floats(&joined.main, limits).saturating_add(joined.tail.as_ref().map_or(0, tail::scratch_floats))
        }
        _ => 0,
    }
}

/// As for any number of rows, so that the scratch does not grow with the batch.
fn linear_floats(limits: Limits, linear: &Linear, pass: Pass) -> usize {
    let shape = Linear { rows: usize::MAX, ..*linear }.as_matmul(pass);
    matmul::scratch_floats(limits, &shape).max(Source::sum_floats(limits, linear.outputs))
}

pub(crate) fn scratch_bytes(kernel: &Kernel, target: &Target, threads: usize) -> usize {
    scratch_floats(kernel, limits(target, threads)).saturating_mul(size_of::<f32>())
}

/// Carries out `kernel` on the current rayon pool. The result does not depend on how many threads that has.
///
/// # Safety
/// The arguments are as [`Kernel`] describes, the scratch holds [`Kernel::scratch_bytes`], and nothing else writes any
/// of them, or reads the outputs, until this returns.
pub unsafe fn run(kernel: &Kernel, target: &Target, arguments: &[*mut u8], scratch: *mut u8) {
    // SAFETY: passed on from the caller.
    unsafe { run_with(Variant::chosen(), kernel, target, arguments, scratch) }
}

/// [`run`] with a given instruction set.
///
/// # Safety
/// As for [`run`].
pub unsafe fn run_with(simd: Variant, kernel: &Kernel, target: &Target, arguments: &[*mut u8], scratch: *mut u8) {
    let Processor::Cpu { threads } = target.processor else { unreachable!("a GPU's kernel was sent to the CPU") };
    let awake = Limits { threads: threads.clamp(1, rayon::current_num_threads()), ..limits(target, threads) };
    let team = Team { limits: limits(target, threads), awake, simd };
    // SAFETY: the caller vouches for the scratch and the arguments.
    unsafe {
        Arguments(arguments).run(team, kernel, Arguments(&[scratch]).output(0, scratch_floats(kernel, team.limits)))
    }
}

/// A kernel's arguments. Every method requires that they be as [`run`] demands, and have the type and length asked for.
struct Arguments<'a>(&'a [*mut u8]);

impl<'a> Arguments<'a> {
    /// Empty if the argument is absent.
    unsafe fn input<T>(&self, index: usize, len: usize) -> &'a [T] {
        // SAFETY: see the type.
        if self.0[index].is_null() { &[] } else { unsafe { std::slice::from_raw_parts(self.0[index].cast(), len) } }
    }

    /// Empty if the argument is absent.
    unsafe fn output<T>(&self, index: usize, len: usize) -> &'a mut [T] {
        if self.0[index].is_null() || len == 0 {
            return &mut [];
        }
        // SAFETY: see the type.
        unsafe { std::slice::from_raw_parts_mut(self.0[index].cast(), len) }
    }

    /// The mask that a backward pass has as its second argument.
    unsafe fn mask(&self, relu: bool, pool: bool, len: usize) -> Mask<'a> {
        // SAFETY: see the type.
        unsafe {
            match (pool, relu) {
                (true, _) => Mask::Pool(self.input(1, len)),
                (false, true) => Mask::Relu(self.input(1, len)),
                (false, false) => Mask::None,
            }
        }
    }

    unsafe fn run(&self, team: Team, kernel: &Kernel, scratch: &mut [f32]) {
        let pooled = |pool: &Pool| {
            [pool.window.input, pool.window.output].map(|[height, width]| pool.batch * height * width * pool.channels)
        };
        // SAFETY: each argument is taken with the type and the length that `Kernel` gives it.
        unsafe {
            match *kernel {
                Kernel::Expression(ref expression) => expression::run(team, expression, self.0, scratch),
                Kernel::Sweep(ref sweep) => expression::sweep(team, sweep, self.0),
                Kernel::Matmul(ref shape @ crate::Matmul { batch, m, n, k, .. }) => {
                    let (a, b) =
                        ((self.input(0, batch * m * k), Mask::None), (self.input(1, batch * k * n), Mask::None));
                    matmul::run(team, shape, a, b, Epilogue::default(), self.output(2, batch * m * n), scratch);
                }
                Kernel::Linear(ref linear, pass) => self.linear(team, linear, pass, Mask::None, None, scratch),
                Kernel::Conv(ref conv, pass) => self.conv(team, conv, pass, Mask::None, None, scratch),
                Kernel::PackWeights(_) => unreachable!("no pass on the CPU takes a packed weight"),
                Kernel::Joined(ref joined) => self.joined(team, joined, scratch),
                Kernel::Attention(ref attention) => {
                    attention::Arguments { attention, addresses: self }.forward(team, scratch)
                }
                Kernel::AttentionGradient(ref attention) => {
                    attention::Arguments { attention, addresses: self }.gradient(team, scratch)
                }
                Kernel::Recurrence(ref shape) => recurrence::run(team, shape, false, self, scratch),
                Kernel::RecurrenceGradient(ref shape) => recurrence::run(team, shape, true, self, scratch),
                Kernel::MaxPool(ref pool) => {
                    let [inputs, outputs] = pooled(pool);
                    let (x, y) = (self.input(0, inputs), self.output(1, outputs));
                    match pool.index_dtype() {
                        DType::U8 => pool::max::<u8>(team, pool, x, y, self.output(2, outputs)),
                        _ => pool::max::<u32>(team, pool, x, y, self.output(2, outputs)),
                    }
                }
                Kernel::MaxPoolGradient(ref pool) => {
                    let [inputs, outputs] = pooled(pool);
                    let (dy, dx) = (self.input(0, outputs), self.output(2, inputs));
                    match pool.index_dtype() {
                        DType::U8 => pool::max_gradient::<u8>(team, pool, dy, self.input(1, outputs), dx),
                        _ => pool::max_gradient::<u32>(team, pool, dy, self.input(1, outputs), dx),
                    }
                }
                Kernel::AvgPool(ref pool) => {
                    pool::average(team, pool, self.input(0, pooled(pool)[0]), self.output(1, pooled(pool)[1]));
                }
                Kernel::AvgPoolGradient(ref pool) => {
                    pool::average_gradient(team, pool, self.input(0, pooled(pool)[1]), self.output(1, pooled(pool)[0]));
                }
                Kernel::Moments(ref norm @ Norm { rows, channels, .. }) => {
                    let outputs = [1, 2].map(|index| self.output(index, channels));
                    norm::moments(team, norm, self.input(0, rows * channels), outputs, scratch);
                }
                Kernel::Normalize(ref norm)
                | Kernel::NormWeightGradient(ref norm)
                | Kernel::NormInputGradient(ref norm) => {
                    let columns = Columns::of_norm(kernel, norm);
                    expression::run(team, &columns.expression(), &columns.addresses(self.0), scratch);
                }
                Kernel::CrossEntropy { shape, smoothing, .. } => {
                    let (logits, dlogits) = (self.input(0, product(shape)), self.output(3, product(shape)));
                    self.output(2, 1)[0] =
                        labels::cross_entropy(team, smoothing.0, logits, self.input(1, shape[0]), dlogits);
                }
                Kernel::Tally { shape, .. } => {
                    let (logits, labels) = (self.input(1, product(shape)), self.input(2, shape[0]));
                    labels::tally(shape, self.input(0, 1)[0], logits, labels, self.output(3, 3));
                }
                Kernel::Lookup { shape: [entries, count, width] } => {
                    let (table, rows) = (self.input(0, entries * width), self.output(2, count * width));
                    labels::lookup(team, width, table, self.input(1, count), rows);
                }
                Kernel::LookupGradient { shape: [entries, count, width] } => {
                    let (drows, dtable) = (self.input(0, count * width), self.output(2, entries * width));
                    labels::lookup_gradient(team, width, drows, self.input(1, count), dtable);
                }
                Kernel::Take(ref take) => {
                    let x = self.input(0, take.input_len());
                    take::forward(team, take, x, self.input(1, take.indices_len()), self.output(2, take.output_len()));
                }
                Kernel::TakeGradient(ref take) => {
                    let dy = self.input(0, take.output_len());
                    take::gradient(team, take, dy, self.input(1, take.indices_len()), self.output(2, take.input_len()));
                }
                Kernel::Gather(ref gather) => {
                    let (len, row) = (product(gather.sample), step::current_row(gather.table, self.0[1].cast()));
                    let inputs = (row, self.input(2, 2 * gather.sample[2]));
                    let batch = self.output(3, gather.batch * len);
                    // The data's length is not known, but it reaches at least to the last sample that is named.
                    let last = row[gather.table.head_words()..].iter().step_by(2).take(gather.batch).max();
                    let reach = last.map_or(0, |&last| (last as usize + 1) * len);
                    match gather.from {
                        DType::U8 => step::gather(
                            team,
                            gather,
                            self.input(0, reach),
                            |x: u8| f32::from(x) / 255.0,
                            inputs,
                            batch,
                        ),
                        _ => step::gather(team, gather, self.input(0, reach), |bits: f32| bits, inputs, batch),
                    }
                }
                Kernel::AllReduce(_) => unreachable!("a sum over the ranks is the device layer's to run"),
                Kernel::NextRow(table) => {
                    let row = step::current_row(table, self.0[0].cast());
                    self.output(1, table.head_words()).copy_from_slice(&row[..table.head_words()]);
                    self.output::<u32>(0, 1)[0] += 1;
                }
            }
        }
    }

    unsafe fn joined(&self, team: Team, joined: &Joined, scratch: &mut [f32]) {
        let tail = joined.tail.as_ref().expect("only a tail is joined on the CPU");
        let (inputs, own) = self.0.split_at(joined.feed_inputs());
        let (room, scratch) = scratch.split_at_mut(tail::scratch_floats(tail));
        let output = if matches!(joined.main, Kernel::Linear(..)) { 3 } else { 4 };
        // SAFETY: as in `run`.
        unsafe {
            let source = inputs[tail.source];
            let tail = &Tail::new(team, tail, inputs, own[output], room);
            match (&joined.main, &joined.feed) {
                (Kernel::Linear(linear, pass), None) => {
                    Arguments(own).linear(team, linear, *pass, Mask::None, Some(tail), scratch)
                }
                (Kernel::Conv(conv, pass), None) => {
                    Arguments(own).conv(team, conv, *pass, Mask::None, Some(tail), scratch)
                }
                (Kernel::Conv(conv, pass), &Some((fed, _))) => {
                    let mut own = own.to_vec();
                    own[fed] = source;
                    Arguments(&own).conv(team, conv, *pass, Mask::Tail(tail), None, scratch);
                }
                _ => unreachable!("only a layer has a tail"),
            }
        }
    }

    unsafe fn linear(
        &self,
        team: Team,
        linear: &Linear,
        pass: Pass,
        feed: Mask,
        tail: Option<&Tail>,
        scratch: &mut [f32],
    ) {
        let shape @ crate::Matmul { m, n, k, .. } = linear.as_matmul(pass);
        // SAFETY: as in `run`.
        unsafe {
            let (a, c) = (self.input(0, m * k), self.output(3, m * n));
            if pass == Pass::Forward {
                let epilogue = Epilogue { bias: self.input(2, n), relu: linear.relu, tail, first: 0 };
                return matmul::run(team, &shape, (a, feed), (self.input(1, k * n), Mask::None), epilogue, c, scratch);
            }
            let mask = self.mask(linear.relu, false, m * k);
            matmul::run(team, &shape, (a, mask), (self.input(2, k * n), feed), Epilogue::default(), c, scratch);
            if pass == Pass::WeightGradient {
                Source::matrix(a, m, mask).sum_channels(team, self.output(4, m), scratch);
            }
        }
    }

    unsafe fn conv(&self, team: Team, conv: &Conv, pass: Pass, feed: Mask, tail: Option<&Tail>, scratch: &mut [f32]) {
        if let Some(linear) = conv::as_linear(team.limits, conv) {
            // A dense layer has no packed weight among its arguments.
            let arguments = [0, 1, 2, if pass == Pass::WeightGradient { 3 } else { 4 }, 4].map(|index| self.0[index]);
            // SAFETY: the others are the same.
            return unsafe { Arguments(&arguments).linear(team, &linear, pass, feed, tail, scratch) };
        }
        let inputs = conv.batch * product(conv.window.input) * conv.in_channels;
        let outputs = conv.batch * product(conv.stored_output()) * conv.out_channels;
        let weights = conv.out_channels * conv.patch_len();
        // SAFETY: as in `run`.
        unsafe {
            let x = |index| conv::input(conv, self.input(index, inputs), feed);
            let dy = || conv::gradient(conv, self.input(0, outputs), self.mask(conv.relu, conv.pool, outputs));
            match pass {
                Pass::Forward => {
                    let epilogue = Epilogue { bias: self.input(2, conv.out_channels), relu: conv.relu, tail, first: 0 };
                    let results = (self.output(4, outputs), self.output(5, if conv.pool { outputs } else { 0 }));
                    conv::forward(team, conv, x(0), self.input(1, weights), epilogue, results, scratch);
                }
                Pass::InputGradient => {
                    conv::input_gradient(team, conv, dy(), self.input(2, weights), self.output(4, inputs), scratch);
                }
                Pass::WeightGradient => {
                    conv::weight_gradient(team, conv, dy(), x(2), self.output(3, weights), scratch);
                    dy().sum_channels(team, self.output(4, conv.out_channels), scratch);
                }
            }
        }
    }
}
