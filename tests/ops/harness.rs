//! Runs cases in every mode, and reports all that fail.

use std::fmt;
use std::sync::Arc;

use tare_core::plan::{Plan, Settings, Strategy};
use tare_core::trace;
use tare_core::{DType, Device, Init, Param, Precision, Result, Session, Tensor, with_precision};

use crate::case::{Case, Inputs, Rounding};
use crate::reference::Array;

/// An odd number of threads, so that work divides unevenly.
pub fn cpu() -> Device {
    Device::cpu_with_threads(3).unwrap()
}

pub fn gpu() -> Device {
    Device::cuda(0).open().unwrap();
    Device::cuda(0)
}

pub fn precisions(device: Device) -> &'static [Precision] {
    if device.is_cuda() { &[Precision::F32, Precision::Tf32, Precision::Bf16] } else { &[Precision::F32] }
}

pub fn floats(array: &Array) -> Vec<f32> {
    array.iter().map(|&value| value as f32).collect()
}

pub fn tensor(array: &Array, device: Device) -> Result<Tensor> {
    Tensor::new(&floats(array), array.shape(), device)
}

pub fn parameter(array: &Array) -> Param {
    let parameter = Param::new(array.shape(), Init::Constant(0.0));
    parameter.set(floats(array)).unwrap();
    parameter
}

/// The same values in the type of activations, as a layer would hand them on.
pub fn activation(x: &Tensor) -> Result<Tensor> {
    let column = x.reshape(&[x.shape().iter().product(), 1])?;
    column.linear(&Tensor::new(&[1.0], &[1, 1], x.device())?, None)?.reshape(x.shape())
}

/// Records, plans and opens a session.
pub fn open<T>(
    device: Device,
    settings: Settings,
    checking: bool,
    build: impl FnOnce() -> Result<T>,
) -> Result<(Session, T)> {
    let (recorded, built) = trace::record(device, build)?;
    let strategy = if checking { Strategy::Tight } else { Strategy::Fastest };
    Ok((Session::open(Arc::new(Plan::new(&recorded, Settings { strategy, ..settings })?), checking)?, built))
}

/// Describes the worst element, if any is further from its twin than `tolerance` times the largest (at least 1).
pub fn mismatch(found: &[f32], expected: &Array, tolerance: f64) -> Option<String> {
    if found.len() != expected.len() {
        return Some(format!("{} values instead of {}", found.len(), expected.len()));
    }
    let standard = expected.as_standard_layout();
    let wanted = standard.as_slice().unwrap();
    let limit =
        tolerance * wanted.iter().filter(|value| value.is_finite()).fold(1.0, |top, value| value.abs().max(top));
    let error = |place: &usize| match (f64::from(found[*place]), wanted[*place]) {
        (found, wanted) if found == wanted || (found.is_nan() && wanted.is_nan()) => 0.0,
        (found, wanted) => (found - wanted).abs().min(f64::INFINITY),
    };
    let wrong: Vec<_> = (0..found.len()).filter(|place| error(place) > limit).collect();
    let worst = *wrong.iter().max_by(|a, b| error(a).total_cmp(&error(b)))?;
    let shape = expected.shape();
    let index = |place: usize| -> Vec<_> {
        (0..shape.len()).map(|axis| place / shape[axis + 1..].iter().product::<usize>() % shape[axis]).collect()
    };
    let (count, first, last) = (wrong.len(), index(wrong[0]), index(wrong[wrong.len() - 1]));
    let worst = format!("{:?} is {}, not {}", index(worst), found[worst], wanted[worst]);
    Some(format!("{count} of {shape:?} are wrong, from {first:?} to {last:?}; at worst {worst}"))
}

#[track_caller]
pub fn assert_close(what: &str, found: &[f32], expected: &Array, tolerance: f64) {
    if let Some(fault) = mismatch(found, expected, tolerance) {
        panic!("{what}: {fault}");
    }
}

#[derive(Clone, Copy)]
struct Mode {
    device: Device,
    precision: Precision,
    planned: bool,
    fast: bool,
    /// Small tiles, and the checking mode.
    tight: bool,
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let path = if self.fast { "planned fast" } else { "planned general" };
        let (path, tight) = (if self.planned { path } else { "at once" }, if self.tight { " tight" } else { "" });
        write!(f, "{} {} {path}{tight}", self.device, self.precision)
    }
}

/// A case's output, then its gradients.
type Outcome = Vec<Vec<f32>>;

impl Mode {
    /// The output, and a number whose gradient with respect to it is the case's upstream gradient.
    fn forward(self, case: &Case, parameters: &[Param]) -> Result<(Tensor, Tensor)> {
        // Not in fast plans, where each conversion would have a module of its own to compile.
        let narrowed = if self.precision == Precision::Bf16 && !self.fast { case.activations } else { 0 };
        let input = |(place, parameter): (usize, &Param)| {
            parameter.on(self.device).and_then(|x| if place < narrowed { activation(&x) } else { Ok(x) })
        };
        let tensors = parameters.iter().enumerate().map(input).collect::<Result<_>>()?;
        let output = (case.code)(&Inputs { tensors, parameters })?.to_f32()?;
        assert_eq!(output.shape(), case.output.shape(), "{}", case.name);
        let loss = (&output * tensor(&case.upstream, self.device)?)?.sum_all()?;
        Ok((output, loss))
    }

    fn at_once(self, case: &Case, parameters: &[Param]) -> Result<Outcome> {
        with_precision(self.precision, || {
            let (output, loss) = self.forward(case, parameters)?;
            if !case.gradients.is_empty() {
                parameters.iter().for_each(Param::zero_grad);
                loss.backward()?;
            }
            let tensors = [Some(output)].into_iter().chain(parameters.iter().map(Param::grad));
            tensors.map(|tensor| tensor.map_or(Ok(Vec::new()), |tensor| tensor.to_vec())).collect()
        })
    }

    /// All cases share one program. Outside the checking mode it runs twice, and must repeat bit for bit.
    fn in_a_plan(self, cases: &[&(Case, Vec<Param>)], faults: &mut Vec<String>) -> Result<Vec<Outcome>> {
        let tile_bytes = if self.tight { 48 << 10 } else { Settings::default().tile_bytes };
        let settings = Settings { precision: self.precision, fast: self.fast, tile_bytes, ..Settings::default() };
        let (mut session, (program, results)) = open(self.device, settings, self.tight, || {
            let cells = |(case, _): &&(Case, _)| {
                let cell = |array: &Array| Ok((trace::cell("results", array.shape(), DType::F32)?, array.len()));
                [&case.output].into_iter().chain(&case.gradients).map(cell).collect::<Result<Vec<_>>>()
            };
            let results = cases.iter().map(cells).collect::<Result<Vec<_>>>()?;
            type Cells = Vec<(usize, usize)>;
            let record_one = |((case, parameters), cells): (&&(Case, Vec<Param>), &Cells)| {
                let (output, loss) = self.forward(case, parameters).map_err(|error| error.context(&case.name))?;
                if !case.gradients.is_empty() {
                    parameters.iter().for_each(Param::zero_grad);
                    loss.backward()?;
                }
                let tensors = [Some(output)].into_iter().chain(parameters.iter().map(Param::grad));
                cells.iter().zip(tensors).try_for_each(|(&(cell, _), tensor)| trace::store(cell, &tensor.unwrap()))
            };
            Ok((trace::program(|| cases.iter().zip(&results).try_for_each(record_one))?, results))
        })?;
        let mut run = || {
            session.run(program)?;
            let outcome = |cells: &Vec<_>| cells.iter().map(|&(cell, len)| session.read(cell, len)).collect();
            results.iter().map(outcome).collect::<Result<Vec<Outcome>>>()
        };
        let (first, second) = (run()?, if self.tight { Vec::new() } else { run()? });
        for (((case, _), first), second) in cases.iter().zip(&first).zip(&second) {
            let bits = |values: &Vec<f32>| bytemuck::cast_slice::<_, u32>(values).to_vec();
            if let Some(place) = first.iter().zip(second).position(|(first, second)| bits(first) != bits(second)) {
                faults.push(format!("{} [{self}] {}: a second run differs", case.name, result_name(place)));
            }
        }
        Ok(first)
    }

    fn judge(self, case: &Case, outcome: &Outcome, faults: &mut Vec<String>) {
        let tolerance = match (case.rounding, self.precision) {
            (Rounding::None, _) => 1e-6,
            (_, Precision::F32) => 2e-5,
            (_, Precision::Tf32) => 3e-3,
            _ => 3e-2,
        };
        for (place, (found, expected)) in
            outcome.iter().zip([&case.output].into_iter().chain(&case.gradients)).enumerate()
        {
            let fault = mismatch(found, expected, tolerance);
            faults.extend(fault.map(|fault| format!("{} [{self}] {}: {fault}", case.name, result_name(place))));
        }
    }
}

/// A layer's inputs are `x`, the weight and the bias, in that order.
fn result_name(place: usize) -> String {
    if place == 0 { "forward".into() } else { format!("gradient of input {}", place - 1) }
}

pub fn check(device: Device, cases: impl IntoIterator<Item = Case>) {
    let wanted = std::env::var("TARE_TEST_CASE").unwrap_or_default();
    let with_parameters = |case: Case| {
        let parameters: Vec<_> = case.inputs.iter().map(parameter).collect();
        (case, parameters)
    };
    let cases: Vec<_> = cases.into_iter().filter(|case| case.name.contains(&wanted)).map(with_parameters).collect();
    let mut faults = Vec::new();
    for &precision in precisions(device) {
        let suits = |(case, _): &&(Case, _)| case.rounding != Rounding::Decisive || precision == Precision::F32;
        let cases: Vec<_> = cases.iter().filter(suits).collect();
        let mode = Mode { device, precision, planned: false, fast: false, tight: false };
        for (case, parameters) in &cases {
            match mode.at_once(case, parameters) {
                Ok(outcome) => mode.judge(case, &outcome, &mut faults),
                Err(error) => faults.push(format!("{} [{mode}]: {error}", case.name)),
            }
        }
        for (fast, tight) in [(false, true), (true, false), (true, true)].into_iter().filter(|_| !cases.is_empty()) {
            let mode = Mode { planned: true, fast, tight, ..mode };
            match mode.in_a_plan(&cases, &mut faults) {
                Ok(outcomes) => {
                    cases.iter().zip(&outcomes).for_each(|(case, found)| mode.judge(&case.0, found, &mut faults))
                }
                Err(error) => faults.push(format!("the plan of {} and more [{mode}]: {error}", cases[0].0.name)),
            }
        }
    }
    assert!(faults.is_empty(), "{} faults:\n{}", faults.len(), faults.join("\n"));
}
